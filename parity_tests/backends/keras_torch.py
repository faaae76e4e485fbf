"""Keras on PyTorch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import torch

from parity_tests.backends.base import ForwardPass
from parity_tests.backends.channels_last import Layout, get_image_layout
from parity_tests.backends.keras_engine import KerasEngine
from parity_tests.backends.keras_model import KerasModelAdapter
from parity_tests.backends.keras_torch_tracer import KerasTorchTracer, set_layout
from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.records import ModelCall, RunOptions
from parity_tests.backends.torch_backend import TorchBackend


class TorchEngine(KerasEngine):
    tensor_type = torch.Tensor

    def __init__(self) -> None:
        self._backend = TorchBackend()

    def evaluate_eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return keras.device("cpu")

    def create_tensor(self, array: np.ndarray, is_trainable: bool = False) -> Any:
        return torch.from_numpy(array).requires_grad_(is_trainable)

    def assign_tensor(self, tensor: Any, array: np.ndarray) -> None:
        tensor.data = torch.from_numpy(array)

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return self._backend.to_numpy(tensor)

    def create_input(self, array: np.ndarray, layout: Layout | None) -> tuple[Any, Any | None]:
        if array.dtype.kind != "f":
            x, leaf = torch.from_numpy(array), None
        else:
            leaf = torch.from_numpy(array).requires_grad_()
            x = leaf.clone()  # an in-place operation cannot write to a leaf
        set_layout(x, layout)
        return x, leaf

    def create_tracer(
        self,
        model: KerasModelAdapter,
        call: ModelCall,
        options: RunOptions,
        draws: DrawStream,
        output_orders: Mapping[str, np.ndarray],
    ) -> KerasTorchTracer:
        return KerasTorchTracer(model, call, options, draws, output_orders)

    def run_function(self, function: Callable[..., Any], inputs: Sequence[np.ndarray], grad: bool) -> ForwardPass:
        with self.evaluate_eagerly():
            native = self._backend.forward(function, [_to_channels_last(x).copy() for x in inputs], grad=grad)

        def backward(gy: np.ndarray) -> list[Any]:
            return [gx if gx is None else _to_channels_first(gx) for gx in native.backward(_to_channels_last(gy))]

        return ForwardPass(list(map(_to_channels_first, native.inputs)), _to_channels_first(native.y), backward)

    def create_parameter(self, values: np.ndarray, gradients: dict[str, np.ndarray], name: str) -> Any:
        def add_gradient(gradient: torch.Tensor) -> None:
            gradients[name] = gradients.get(name, 0) + self.to_numpy(gradient)

        parameter = self.create_tensor(values, is_trainable=True)
        parameter.register_hook(add_gradient)
        return parameter


def _to_channels_last(array: np.ndarray) -> np.ndarray:
    return get_image_layout(array.ndim).to_native(array)


def _to_channels_first(array: np.ndarray) -> np.ndarray:
    return get_image_layout(array.ndim).to_canonical(array)
