"""Presents a Keras layer to `verify layer` as a callable with a training mode, and provides the layers for NCMN."""

import inspect
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

from parity_tests.backends.keras_engine import KerasEngine
from parity_tests.backends.keras_layers import describe_variables, list_direct_variables
from parity_tests.backends.patching.keras_precision import patch_float_dtype
from parity_tests.backends.stock_layers import BatchNormSpec, ConvSpec, LayerSpecs, StockLayers
from parity_tests.comparison.arrays import Arrays
from parity_tests.loading.signatures import get_named_parameters, get_signature

_DECAY = 0.9


class _PaddedConv(keras.layers.Conv2D):
    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        widths = [(size // 2, size // 2) for size in self.kernel_size]
        return super().convolution_op(keras.ops.pad(inputs, [(0, 0), *widths, (0, 0)]), kernel)

    def compute_output_shape(self, input_shape: Any) -> Any:
        lengths = (length and math.ceil(length / self.strides[0]) for length in input_shape[1:3])
        return input_shape[0], *lengths, self.filters


class _UnbiasedBatchNorm(keras.layers.BatchNormalization):
    """`default_training` applies where no enclosing layer passes `training`, as in a port that is a function."""

    default_training = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        training = self.default_training if training is None else training
        decayed_variance = self.momentum * self.moving_variance
        y = super().call(inputs, training=training)
        if training and self.trainable:
            count = math.prod(inputs.shape[:-1])
            self.moving_variance.assign_add((self.moving_variance - decayed_variance) / max(count - 1, 1))
        return y


class KerasStockLayers(StockLayers):
    def __init__(self, engine: KerasEngine, specs: LayerSpecs, dtype: str) -> None:
        self._engine, self._dtype, self._gradients = engine, dtype, dict[str, np.ndarray]()
        with engine.evaluate_eagerly():
            self.layers = {role: _create_stock_layer(spec) for role, spec in specs.items()}
        self._variables = {
            f"{role}.{description.tensors[0].role}": (description.variable, description.tensors[0].layout)
            for role, layer in self.layers.items()
            for description in describe_variables(layer)
        }

    def get_state(self) -> Arrays:
        return {
            name: layout.to_canonical(self._engine.to_numpy(variable._value)).astype(self._dtype)
            for name, (variable, layout) in self._variables.items()
        }

    def set_state(self, state: Arrays) -> None:
        for name, (variable, layout) in self._variables.items():
            values = layout.to_native(state[name]).copy()
            variable._dtype = self._dtype
            if variable.trainable:
                variable._value = self._engine.create_parameter(values, self._gradients, name)
            else:
                variable._value = self._engine.create_tensor(values)

    def get_gradients(self) -> Arrays:
        return {name: self._variables[name][1].to_canonical(gradient) for name, gradient in self._gradients.items()}

    def clear_gradients(self) -> None:
        self._gradients.clear()

    def set_mode(self, train: bool) -> None:
        for layer in self.layers.values():
            vars(layer)["default_training"] = train


def _create_stock_layer(spec: ConvSpec | BatchNormSpec) -> Any:
    with patch_float_dtype("float32"):
        if isinstance(spec, BatchNormSpec):
            layer, channels = _UnbiasedBatchNorm(momentum=_DECAY, epsilon=spec.eps), spec.channels
        else:
            layer = _PaddedConv(spec.out_channels, spec.size, spec.stride, data_format="channels_last", use_bias=False)
            channels = spec.in_channels
        layer.build((None, None, None, channels))
    return layer


class _LayerCaller:
    """Keras passes `training` on to sublayers even if a layer's own `call` lacks it, so every layer is given it."""

    def __init__(self, engine: KerasEngine, layer: Any) -> None:
        self._engine, self._layer, self._gradients = engine, layer, dict[str, np.ndarray]()
        signature = get_signature(layer.call)
        self.__signature__ = signature.replace(
            parameters=[p for p in signature.parameters.values() if p.name != "training"]
        )
        self.training = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        saved_values = [(variable, variable._value) for variable in self._list_variables() if variable.trainable]
        try:
            for variable, value in saved_values:
                values = engine.to_numpy(value).astype(keras.config.floatx())
                variable._value = engine.create_parameter(values, self._gradients, variable.name)
            return self._layer(*args, **kwargs, training=self.training)
        finally:
            for variable, value in saved_values:
                variable._value = value
            for variable in self._list_variables():
                variable._value = engine.release_tensor(variable._value)

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        return ((name, SimpleNamespace(grad=gradient)) for name, gradient in self._gradients.items())

    def _list_variables(self) -> list[Any]:
        """All but those of the stock layers."""
        layers = self._layer._flatten_layers()
        return [
            variable
            for layer in layers
            if not isinstance(layer, _PaddedConv | _UnbiasedBatchNorm)
            for variable in list_direct_variables(layer)
        ]


def wrap_layer(engine: KerasEngine, port: Any) -> Any:
    """A class stays a class, and a function a function. A layer becomes a callable object."""
    if isinstance(port, keras.Layer):
        return _LayerCaller(engine, port)
    if not callable(port):
        return port

    def call_port(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(argument, engine.tensor_type) for argument in (*args, *kwargs.values())):
            return port(*args, **kwargs)
        with engine.evaluate_eagerly():  # it is a class or a factory
            return wrap_layer(engine, port(*args, **kwargs))

    is_class, bound_names = inspect.isclass(getattr(port, "func", port)), getattr(port, "keywords", ())
    parameters = get_named_parameters(port) if is_class else get_signature(port).parameters.values()
    signature = inspect.Signature([p for p in parameters if p.name not in bound_names])
    if is_class:
        attributes = {"__new__": lambda _, *args, **kwargs: call_port(*args, **kwargs), "__signature__": signature}
        return type("Layer", (), attributes)
    call_port.__signature__ = signature  # type: ignore[attr-defined]
    return call_port
