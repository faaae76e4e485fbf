"""The layers that a Flax port of NCMN receives: NNX modules or, for a Linen port, Linen modules."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import linen, nnx

from parity_tests.backends.channels_last import CANONICAL, Layout, get_kernel_layout
from parity_tests.backends.flax_layers import get_role
from parity_tests.backends.jax_functions import create_parameter
from parity_tests.backends.patching.jax_trace import create_tracer, evaluate_with_numpy, to_numpy
from parity_tests.backends.records import get_tensor_role
from parity_tests.backends.stock_layers import BatchNormSpec, ConvSpec, LayerSpecs, StockLayers
from parity_tests.comparison.arrays import Arrays

_DECAY = 0.9


def _compute_unbiased_variance(before: Any, after: Any, x: Any) -> Any:
    """The running variance with Bessel's correction, which the reference applies and Flax does not."""
    count = math.prod(x.shape[:-1])
    return after if after is before else _DECAY * before + (after - _DECAY * before) * count / max(count - 1, 1)


class _NnxBatchNorm(nnx.BatchNorm):
    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        variance = self.var.get_raw_value()
        y = super().__call__(x, *args, **kwargs)
        self.var.set_raw_value(_compute_unbiased_variance(variance, self.var.get_raw_value(), x))
        return y


class _LinenConv(linen.Conv):
    get_stock_variables: Callable[[], Any] = dict


class _LinenBatchNorm(linen.BatchNorm):
    get_stock_variables: Callable[[], Any] = dict

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        variance = self.get_variable("batch_stats", "var")
        y = super().__call__(x, *args, **kwargs)
        if variance is not None:  # it is None in `init`
            self.put_variable(
                "batch_stats", "var", _compute_unbiased_variance(variance, self.get_variable("batch_stats", "var"), x)
            )
        return y


class FlaxStockLayers(StockLayers):
    """The state is in NNX modules, to whose variables the Linen modules refer."""

    def __init__(self, port: Any, specs: LayerSpecs, dtype: str) -> None:
        with evaluate_with_numpy():
            self._nnx_layers = {role: _create_nnx_layer(spec) for role, spec in specs.items()}
        self._dtype, self._gradients = dtype, dict[str, np.ndarray]()
        self._variables = {
            f"{role}.{get_tensor_role(get_role(attribute, collection == 'params'))}": variable
            for role, layer in self._nnx_layers.items()
            for (collection, attribute), variable in _list_variables(layer).items()
        }
        port_class = getattr(port, "func", port)
        is_linen = inspect.isclass(port_class) and issubclass(port_class, linen.Module)
        self.layers = {
            role: _create_linen_layer(specs[role], layer) if is_linen else layer
            for role, layer in self._nnx_layers.items()
        }

    def get_state(self) -> Arrays:
        values = {name: to_numpy(variable.get_raw_value()) for name, variable in self._variables.items()}
        return {name: _get_layout(array).to_canonical(array).astype(self._dtype) for name, array in values.items()}

    def set_state(self, state: Arrays) -> None:
        for name, variable in self._variables.items():
            values = _get_layout(state[name]).to_native(state[name]).copy()
            is_parameter = isinstance(variable, nnx.Param)
            variable.set_raw_value(
                create_parameter(values, self._gradients, name) if is_parameter else create_tracer(values)
            )

    def get_gradients(self) -> Arrays:
        return {name: _get_layout(gradient).to_canonical(gradient) for name, gradient in self._gradients.items()}

    def clear_gradients(self) -> None:
        self._gradients.clear()

    def set_mode(self, train: bool) -> None:
        for layer in self._nnx_layers.values():
            if isinstance(layer, nnx.BatchNorm):
                layer.use_running_average = not train


def _get_layout(array: np.ndarray) -> Layout:
    return get_kernel_layout(array.ndim) if array.ndim > 1 else CANONICAL


def _list_variables(layer: nnx.Module) -> dict[tuple[str, str], nnx.Variable[Any]]:
    """By Linen's collection and name."""
    return {
        ("params" if isinstance(value, nnx.Param) else "batch_stats", name): value
        for name, value in vars(layer).items()
        if isinstance(value, nnx.Variable)
    }


def _create_nnx_layer(spec: ConvSpec | BatchNormSpec) -> nnx.Module:
    if isinstance(spec, BatchNormSpec):
        return _NnxBatchNorm(spec.channels, momentum=_DECAY, epsilon=spec.eps, rngs=nnx.Rngs(0))
    return nnx.Conv(spec.in_channels, spec.out_channels, **_get_conv_options(spec), rngs=nnx.Rngs(0))


def _create_linen_layer(spec: ConvSpec | BatchNormSpec, nnx_layer: nnx.Module) -> linen.Module:
    options: dict[str, Any] = {"get_stock_variables": lambda: _list_variables(nnx_layer)}
    if isinstance(spec, BatchNormSpec):
        return _LinenBatchNorm(momentum=_DECAY, epsilon=spec.eps, **options)
    return _LinenConv(spec.out_channels, **_get_conv_options(spec), **options)


def _get_conv_options(spec: ConvSpec) -> dict[str, Any]:
    return {"kernel_size": (spec.size, spec.size), "strides": spec.stride, "padding": spec.size // 2, "use_bias": False}
