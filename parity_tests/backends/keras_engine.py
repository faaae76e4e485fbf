"""The interface to the framework on which Keras computes. Keras calls that its backend; here it is the *engine*."""

import abc
import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from keras.src.backend.common import global_state

from parity_tests.backends.base import ForwardPass
from parity_tests.backends.channels_last import Layout
from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.records import ModelCall, RunOptions

_NAME_COUNTERS = "object_name_uids"


class KerasEngine(abc.ABC):
    tensor_type: type

    @abc.abstractmethod
    def evaluate_eagerly(self) -> contextlib.AbstractContextManager[Any]:
        """Within the block, Keras runs untraced on the CPU, and compiles nothing."""

    @contextlib.contextmanager
    def open_build_scope(self) -> Iterator[None]:
        """Keras numbers the default names globally. The counters are restored, so that a rebuilt model has the same."""
        counters = global_state.get_global_attribute(_NAME_COUNTERS)
        global_state.set_global_attribute(_NAME_COUNTERS, copy.copy(counters))
        try:
            with self.evaluate_eagerly():
                yield
        finally:
            global_state.set_global_attribute(_NAME_COUNTERS, counters)

    @abc.abstractmethod
    def create_tensor(self, array: np.ndarray, is_trainable: bool = False) -> Any:
        """A tensor that a tracer can follow. It may share memory with `array`."""

    @abc.abstractmethod
    def assign_tensor(self, tensor: Any, array: np.ndarray) -> None:
        """Give a tensor from `create_tensor` other values, even during a call."""

    @abc.abstractmethod
    def to_numpy(self, tensor: Any) -> np.ndarray: ...

    @abc.abstractmethod
    def create_input(self, array: np.ndarray, layout: Layout | None) -> tuple[Any, Any | None]:
        """`ModelAdapter.convert_input` for an `array` that is already in its native `layout`."""

    @abc.abstractmethod
    def create_tracer(
        self,
        model: Any,
        call: ModelCall,
        options: RunOptions,
        draws: DrawStream,
        output_orders: Mapping[str, np.ndarray],
    ) -> Any:
        """For a `KerasModelAdapter`, a `Tracer` that also has `call_layer` and `layout_tracker`."""

    # For `verify layer`

    @abc.abstractmethod
    def run_function(self, function: Callable[..., Any], inputs: Sequence[np.ndarray], grad: bool) -> ForwardPass:
        """`Backend.forward` for a function of channels-last tensors."""

    @abc.abstractmethod
    def create_parameter(self, values: np.ndarray, gradients: dict[str, np.ndarray], name: str) -> Any:
        """A tensor whose gradient each backward pass adds to `gradients[name]`."""

    def release_tensor(self, tensor: Any) -> Any:
        """`tensor`, which was computed in `run_function`, in a form that is valid outside it."""
        return tensor
