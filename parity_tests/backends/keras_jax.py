"""Keras on JAX."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from parity_tests.backends import jax_functions
from parity_tests.backends.base import ForwardPass
from parity_tests.backends.channels_last import Layout
from parity_tests.backends.jax_tracer import JaxTracer
from parity_tests.backends.keras_engine import KerasEngine
from parity_tests.backends.keras_model import KerasModelAdapter
from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.patching.jax_trace import ConcreteTracer, create_tracer, evaluate_with_numpy, to_numpy
from parity_tests.backends.records import ModelCall, RunOptions


class JaxEngine(KerasEngine):
    tensor_type = jax.Array

    def evaluate_eagerly(self) -> contextlib.AbstractContextManager[None]:
        return evaluate_with_numpy()

    def create_tensor(self, array: np.ndarray, is_trainable: bool = False) -> Any:
        return create_tracer(array)

    def assign_tensor(self, tensor: Any, array: np.ndarray) -> None:
        tensor.value = array

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return to_numpy(tensor)

    def create_input(self, array: np.ndarray, layout: Layout | None) -> tuple[Any, Any | None]:
        x = create_tracer(array)
        x.layout = layout
        return x, x if array.dtype.kind == "f" else None

    def create_tracer(
        self,
        model: KerasModelAdapter,
        call: ModelCall,
        options: RunOptions,
        draws: DrawStream,
        output_orders: Mapping[str, np.ndarray],
    ) -> JaxTracer:
        return JaxTracer(model, model.leaves, model.layouts, call, options, draws, output_orders)

    def run_function(self, function: Callable[..., Any], inputs: Sequence[np.ndarray], grad: bool) -> ForwardPass:
        return jax_functions.run_function(function, inputs, grad)

    def create_parameter(self, values: np.ndarray, gradients: dict[str, np.ndarray], name: str) -> Any:
        return jax_functions.create_parameter(values, gradients, name)

    def release_tensor(self, tensor: Any) -> Any:
        if not isinstance(tensor, ConcreteTracer):
            return tensor
        with evaluate_with_numpy():
            return jax.numpy.asarray(tensor.value)
