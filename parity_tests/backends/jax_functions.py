"""Calls a JAX function for `verify layer`: on channels-last inputs, in their own dtype, with JAX's random numbers."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from parity_tests.backends.base import ForwardPass, get_first_output
from parity_tests.backends.channels_last import get_image_layout
from parity_tests.backends.jax_tape import TapeEdge, TapeNode, compute_leaf_gradients
from parity_tests.backends.patching.jax_trace import (
    GLOBAL_RNG_MESSAGE,
    ConcreteTracer,
    Observer,
    create_tracer,
    evaluate_with_numpy,
    to_tracer,
)
from parity_tests.errors import CouldNotCheck


def create_input(array: np.ndarray, needs_gradient: bool = False) -> ConcreteTracer:
    """A channels-last copy of the channels-first `array`. Integers are int32, as is JAX's default."""
    array = get_image_layout(array.ndim).to_native(array)
    return create_tracer(array.astype(np.int32 if array.dtype.kind == "i" else array.dtype, "C"), needs_gradient)


def create_parameter(values: np.ndarray, gradients: dict[str, np.ndarray], name: str) -> ConcreteTracer:
    """A tracer whose gradient each backward pass adds to `gradients[name]`."""

    def add_gradient(gys: list[np.ndarray]) -> list[Any]:
        gradients[name] = gradients.get(name, 0) + gys[0]
        return []

    return create_tracer(values).copy_with_edge(TapeEdge(TapeNode((), add_gradient)))


def run_function(function: Callable[..., Any], inputs: Sequence[np.ndarray], grad: bool) -> ForwardPass:
    def enable_evaluation() -> contextlib.AbstractContextManager[None]:
        return evaluate_with_numpy(Observer(), upcast=False, enable_x64=any(x.dtype == np.float64 for x in inputs))

    arguments = [create_input(x, grad) for x in inputs]
    rng_state = pickle.dumps(np.random.get_state())
    with enable_evaluation():
        result = get_first_output(function(*arguments))
        if not isinstance(result, jax.Array):
            raise TypeError(f"the port returned {type(result).__name__}, not a JAX array")
        y = to_tracer(result)
    if pickle.dumps(np.random.get_state()) != rng_state:
        raise CouldNotCheck(GLOBAL_RNG_MESSAGE)

    def backward(gy: np.ndarray) -> list[Any]:
        with enable_evaluation():
            gradients = compute_leaf_gradients([(y.edge, get_image_layout(gy.ndim).to_native(gy))] if y.edge else [])
        return [_to_channels_first(gradients[x.edge]) if x.edge in gradients else None for x in arguments]

    return ForwardPass([_to_channels_first(x.value) for x in arguments], _to_channels_first(y.value), backward)


def _to_channels_first(array: np.ndarray) -> np.ndarray:
    return get_image_layout(array.ndim).to_canonical(array)
