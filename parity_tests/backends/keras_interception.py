"""Passes the calls of a Keras model's layers to a tracer, divided as PyTorch would divide them into layers.

A separable convolution is two layers, NAME.depthwise and NAME.pointwise.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
from keras.src.layers.convolutional.base_conv_transpose import BaseConvTranspose
from keras.src.layers.convolutional.base_separable_conv import BaseSeparableConv

from parity_tests.backends.keras_layers import CONVOLUTION_TYPES, get_layer_settings, has_stock_call

# (name, x, forward, settings). It may replace the values of `x` before it returns `forward()`.
CallLayer = Callable[[str, Any, Callable[[], Any], Mapping[str, Any]], Any]
PADDING_TYPES = (keras.layers.ZeroPadding1D, keras.layers.ZeroPadding2D, keras.layers.ZeroPadding3D)


class _Padding(NamedTuple):
    """A call of a ZeroPadding layer."""

    layer: Any
    x: Any
    y: Any


class LayerInterceptor:
    """An `activation` argument is presented as following its layer, and a ZeroPadding layer as a convolution's own."""

    def __init__(self, call_layer: CallLayer, replaces_inputs: bool) -> None:
        self._call_layer, self._replaces_inputs = call_layer, replaces_inputs
        self._last_padding: _Padding | None = None

    @contextlib.contextmanager
    def intercept_layers(self, layers: Mapping[str, Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, layer in layers.items():
                handler = self._call_padding if isinstance(layer, PADDING_TYPES) else self._call_weighted_layer
                stack.enter_context(
                    _replace_attribute(layer, "call", functools.partial(handler, name, layer, layer.call))
                )
            yield

    def _call_padding(self, name: str, layer: Any, call: Any, inputs: Any) -> Any:
        self._last_padding = _Padding(layer, inputs, call(inputs))
        return self._last_padding.y

    def _call_weighted_layer(self, name: str, layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(layer.call_signature_parameters[0])
        forward = functools.partial(call, *args, **kwargs)
        settings = get_layer_settings(layer, bool(kwargs.get("training")))
        if isinstance(layer, keras.layers.RNN):  # as in PyTorch, its output is no single tensor that could be replaced
            return self._call_layer(name, x, lambda: [forward()], settings)[0]
        is_stock = has_stock_call(layer) and isinstance(
            layer, (*CONVOLUTION_TYPES, keras.layers.Dense, keras.layers.EinsumDense)
        )
        if not is_stock:
            return self._call_layer(name, x, forward, settings)
        with _replace_attribute(layer, "activation", None) as activation:
            if isinstance(layer, CONVOLUTION_TYPES):
                y = self._call_convolution(name, layer, call, x, settings)
            else:
                y = self._call_layer(name, x, forward, settings)
        return y if activation is None else activation(y)

    def _call_convolution(self, name: str, layer: Any, call: Any, x: Any, settings: dict[str, Any]) -> Any:
        if isinstance(layer, BaseConvTranspose):
            return self._call_layer(name, x, lambda: call(x), settings)
        padding = self._last_padding
        if padding and (
            padding.y is not x or layer.padding != "valid" or padding.layer.data_format != layer.data_format
        ):
            padding = None

        def get_padded_input() -> Any:
            return type(padding.layer).call(padding.layer, padding.x) if padding and self._replaces_inputs else x

        settings |= _describe_padding(layer, x.shape, padding)
        presented_x = padding.x if padding else x
        if not isinstance(layer, BaseSeparableConv):
            return self._call_layer(name, presented_x, lambda: call(get_padded_input()), settings)
        h = self._call_layer(
            f"{name}.depthwise", presented_x, lambda: _apply_depthwise(layer, get_padded_input()), settings
        )
        return self._call_layer(f"{name}.pointwise", h, lambda: _apply_pointwise(layer, h), {})


def _apply_depthwise(layer: Any, x: Any) -> Any:
    """Both of Keras's backends define `separable_conv` as this followed by `_apply_pointwise`."""
    return keras.ops.depthwise_conv(
        x, layer.depthwise_kernel, layer.strides, layer.padding, layer.data_format, layer.dilation_rate
    )


def _apply_pointwise(layer: Any, x: Any) -> Any:
    y = keras.ops.conv(x, layer.pointwise_kernel, data_format=layer.data_format)
    bias_shape = (-1,) if layer.data_format == "channels_last" else (-1, *(1,) * layer.rank)
    return y + keras.ops.reshape(layer.bias, bias_shape) if layer.use_bias else y


def _describe_padding(layer: Any, input_shape: tuple[int, ...], padding: _Padding | None) -> dict[str, Any]:
    """A number for each spatial axis or, if any axis is padded unevenly, a pair (before, after) for each."""
    if padding:
        pairs = [padding.layer.padding] if layer.rank == 1 else padding.layer.padding
    elif layer.padding == "valid":
        pairs = [(0, 0)] * layer.rank
    else:
        lengths = input_shape[1:-1] if layer.data_format == "channels_last" else input_shape[2:]
        pairs = []
        for length, size, stride, rate in zip(
            lengths, layer.kernel_size, layer.strides, layer.dilation_rate, strict=True
        ):
            span = (size - 1) * rate + 1
            total = max(span - (length % stride or stride), 0)
            pairs.append((span - 1, 0) if layer.padding == "causal" else (total // 2, total - total // 2))
    is_symmetric = all(before == after for before, after in pairs)
    return {"padding": tuple(pair[0] if is_symmetric else tuple(pair) for pair in pairs)}


@contextlib.contextmanager
def _replace_attribute(layer: Any, name: str, value: Any) -> Iterator[Any]:
    """Shadow an attribute, and yield its value. Keras's and PyTorch's `__setattr__` would track the new one."""
    attributes, original = vars(layer), getattr(layer, name)
    had_attribute, attributes[name] = name in attributes, value
    try:
        yield original
    finally:
        if had_attribute:
            attributes[name] = original
        else:
            del attributes[name]
