"""Flax NNX and Linen, on the CPU."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import flax
import jax
import numpy as np
from flax import linen, nnx

from parity_tests.backends.base import Backend, ForwardPass, ModelAdapter, Role
from parity_tests.backends.flax_arguments import (
    create_random_arguments,
    get_mode_flags,
    list_free_parameters,
    list_parameters,
)
from parity_tests.backends.flax_callables import wrap_layer
from parity_tests.backends.flax_linen import LinenAdapter
from parity_tests.backends.flax_nnx import NnxAdapter
from parity_tests.backends.flax_stock_layers import FlaxStockLayers
from parity_tests.backends.jax_functions import create_input, run_function
from parity_tests.backends.patching.jax_trace import evaluate_with_numpy, to_numpy
from parity_tests.backends.stock_layers import LayerSpecs, StockLayers
from parity_tests.errors import CouldNotCheck
from parity_tests.loading.targets import Target


class _EitherModuleType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, nnx.Module | linen.Module)


class Module(metaclass=_EitherModuleType):
    """A module of NNX or of Linen, which have no common base class."""


class FlaxBackend(Backend):
    framework, name, version = "flax", "Flax", flax.__version__
    model_type, tensor_type = Module, jax.Array
    model_roles = ("reference", "port")
    is_channels_last = True
    checkpoint_suffixes = (".msgpack",)

    def __init__(self, device: str = "cpu") -> None:
        if device != "cpu":
            raise CouldNotCheck(f"A Flax model is verified on the CPU, so the device cannot be {device!r}.")
        super().__init__(device)

    def to_device(self, array: np.ndarray) -> Any:
        return create_input(array)

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return to_numpy(tensor)

    def forward(
        self, function: Callable[..., Any], inputs: Sequence[np.ndarray], train: bool = True, grad: bool = True
    ) -> ForwardPass:
        return run_function(function, inputs, grad)

    def wrap_layer(self, port: Any) -> Any:
        return wrap_layer(port)

    def create_stock_layers(self, port: Any, specs: LayerSpecs, dtype: str) -> StockLayers:
        return FlaxStockLayers(port, specs, dtype)

    def build_user_model(self, factory: Callable[..., Any]) -> Any:
        names = list_free_parameters(factory)
        required = [p.name for p in list_parameters(factory) if p.default is Parameter.empty]
        with evaluate_with_numpy():
            result = factory(**create_random_arguments(names), **get_mode_flags(required, train=True))
        match result:
            case (linen.Module() as module, Mapping() as variables):
                return module.bind(variables)
        return result

    def _create_model_adapter(self, model: Any, target: Target, optimizer: Any, role: Role) -> ModelAdapter:
        adapter_type = NnxAdapter if isinstance(model, nnx.Module) else LinenAdapter
        return adapter_type(self, model, target, optimizer, role)
