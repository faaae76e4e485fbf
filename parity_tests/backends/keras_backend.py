"""Keras 3 on PyTorch or JAX. Keras is imported on first use, since a user's file may choose its backend."""

import functools
import importlib
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from parity_tests.backends.base import Backend, ForwardPass, ModelAdapter, Role
from parity_tests.backends.channels_last import get_image_layout
from parity_tests.backends.patching.keras_default import KERAS_BACKENDS, replace_missing_tensorflow
from parity_tests.backends.stock_layers import LayerSpecs, StockLayers
from parity_tests.errors import CouldNotCheck, wrap_user_errors
from parity_tests.loading.targets import Target

if TYPE_CHECKING:
    from parity_tests.backends.keras_engine import KerasEngine
    from parity_tests.backends.patching.keras_random import SeedCounters

_BACKEND_HINT = "Set KERAS_BACKEND=torch or KERAS_BACKEND=jax; a model that uses only keras.ops runs on either."


class KerasBackend(Backend):
    framework, name = "keras", "Keras"
    model_roles = ("port",)
    is_channels_last = True
    checkpoint_suffixes = (".weights.h5",)

    def __init__(self, device: str = "cpu") -> None:
        if device != "cpu":
            raise CouldNotCheck(f"A Keras model is verified on the CPU, so the device cannot be {device!r}.")
        super().__init__(device)

    @functools.cached_property
    def _keras(self) -> Any:
        try:
            with replace_missing_tensorflow(), wrap_user_errors("when it was imported", "Keras"):
                keras = importlib.import_module("keras")
        except CouldNotCheck as error:
            raise CouldNotCheck(f"{error} {_BACKEND_HINT}") from error.__cause__
        if (backend_name := keras.backend.backend()) not in KERAS_BACKENDS:
            raise CouldNotCheck(f"Keras cannot be traced on its {backend_name} backend. {_BACKEND_HINT}")
        if keras.config.is_nnx_enabled():
            raise CouldNotCheck("Keras cannot be traced with its NNX integration. Set KERAS_NNX_ENABLED=false.")
        return keras

    @functools.cached_property
    def engine(self) -> "KerasEngine":
        if self._keras.backend.backend() == "torch":
            from parity_tests.backends.keras_torch import TorchEngine

            return TorchEngine()
        from parity_tests.backends.keras_jax import JaxEngine

        return JaxEngine()

    @property
    def version(self) -> str:  # type: ignore[override]
        return self._keras.__version__

    @property
    def model_type(self) -> type:  # type: ignore[override]
        return self._keras.Layer

    @property
    def tensor_type(self) -> type:  # type: ignore[override]
        return self.engine.tensor_type

    def to_device(self, array: np.ndarray) -> Any:
        array = get_image_layout(array.ndim).to_native(array)
        return self.engine.create_tensor(array.astype(np.int32 if array.dtype.kind == "i" else array.dtype, "C"))

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return self.engine.to_numpy(tensor)

    def forward(
        self, function: Callable[..., Any], inputs: Sequence[np.ndarray], train: bool = True, grad: bool = True
    ) -> ForwardPass:
        from parity_tests.backends.patching.keras_precision import patch_float_dtype

        with patch_float_dtype(inputs[0].dtype.name), self._seed_counters.patch_generators():
            return self.engine.run_function(function, inputs, grad)

    @functools.cached_property
    def _seed_counters(self) -> "SeedCounters":
        from parity_tests.backends.patching.keras_random import SeedCounters

        return SeedCounters(random.getrandbits(32))

    def wrap_layer(self, port: Any) -> Any:
        engine = self.engine  # it imports Keras
        from parity_tests.backends.keras_callables import wrap_layer

        return wrap_layer(engine, port)

    def create_stock_layers(self, port: Any, specs: LayerSpecs, dtype: str) -> StockLayers:
        engine = self.engine
        from parity_tests.backends.keras_callables import KerasStockLayers

        return KerasStockLayers(engine, specs, dtype)

    def is_optimizer(self, value: Any) -> bool:
        return isinstance(value, self._keras.Optimizer)

    def build_user_model(self, factory: Callable[..., Any]) -> Any:
        with self.engine.open_build_scope():
            return factory()

    def _create_model_adapter(self, model: Any, target: Target, optimizer: Any, role: Role) -> ModelAdapter:
        from parity_tests.backends.keras_model import KerasModelAdapter

        return KerasModelAdapter(self, model, target, optimizer, role)
