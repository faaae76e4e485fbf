"""Builds the `GraphNode`s of a JAX model's forward pass, for diagnosis.

One node stands for all the primitives of one call of a library function, such as `jax.nn.gelu`. The function's name
and arguments are read from the stack.
"""

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from parity_tests.backends.channels_last import CANONICAL, Layout
from parity_tests.backends.jax_operations import Operation, is_differentiable
from parity_tests.backends.patching.jax_trace import ConcreteTracer
from parity_tests.backends.records import GraphNode

_LIBRARY_MODULES = (
    *("jax.", "flax.linen.pooling", "flax.linen.stochastic", "flax.nnx.nn.stochastic"),
    *("keras.src.backend.jax.", "parity_tests.backends.jax_", "parity_tests.backends.patching.jax_"),
)
_POOLING_SETTINGS = {"window_shape": "size", "pool_size": "size", "strides": "stride", "padding": "padding"}
# By function: the canonical name, and that of each argument that is a setting.
_DESCRIPTIONS: dict[str, tuple[str, dict[str, str]]] = {
    **{name: (name, {}) for name in ("relu", "relu6", "sigmoid", "silu", "softplus", "selu", "mish", "reshape", "pad")},
    **{name: (name, {"alpha": "alpha"}) for name in ("elu", "celu")},
    **{name: (name, {"axis": "axis"}) for name in ("softmax", "log_softmax")},
    **{f"hard_{name}": (f"hard{name}", {}) for name in ("sigmoid", "tanh")},
    "hard_silu": ("hardswish", {}),
    "leaky_relu": ("leaky_relu", {"negative_slope": "slope"}),
    "gelu": ("gelu", {"approximate": "approximate"}),
    "clip": ("clamp", {"min": "min", "max": "max"}),
    "max_pool": ("max pooling", _POOLING_SETTINGS),
    **dict.fromkeys(("avg_pool", "average_pool"), ("average pooling", _POOLING_SETTINGS)),
    "mean": ("average pooling", {}),
    "_mean": ("average pooling", {}),
    "resize": ("interpolate", {"method": "mode"}),
    "dropout": ("dropout", {"rate": "rate"}),
}
_NAME_BY_PRIMITIVE = {
    **dict.fromkeys(("convert_element_type", "copy"), "to"),
    "transpose": "permute",
    "reduce_sum": "sum",
    "reduce_max": "max pooling",
    "broadcast_in_dim": "broadcast_to",
    "squeeze": "reshape",
    "stop_gradient": "detach",
    "dot_general": "matmul",
}


@dataclass(eq=False)
class _LibraryCall:
    name: str | None
    settings: Mapping[str, Any]


class _Step(NamedTuple):
    """How a tracer was computed. It is stored as `ConcreteTracer.origin`, until a `GraphNode` replaces it."""

    call: _LibraryCall
    operation: Operation
    operands: Sequence[ConcreteTracer]
    output_index: int


class GraphRecorder:
    def __init__(self) -> None:
        self._frame: FrameType | None = None
        self._call = _LibraryCall(None, {})

    def record_operation(
        self, operation: Operation, operands: Sequence[ConcreteTracer], results: Sequence[ConcreteTracer]
    ) -> None:
        frames = _list_library_frames()
        if frames[-1] is not self._frame:
            self._frame, self._call = frames[-1], _LibraryCall(None, {})
        if self._call.name is None:
            self._call.name, self._call.settings = _describe_frames(frames)
        for index, y in enumerate(results):
            y.origin = _Step(self._call, operation, operands, index)


def build_node(x: ConcreteTracer) -> GraphNode:
    """The end of the path from the preceding layers to `x`."""
    stack = [x]  # a recurrence without layers makes a path too long for recursion
    while stack:
        y = stack[-1]
        if isinstance(y.origin, _Step):
            step, inputs = y.origin, _find_call_inputs(y)
            if pending := [operand for operand in inputs if not isinstance(operand.origin, GraphNode)]:
                stack += pending
                continue
            name = step.call.name or _NAME_BY_PRIMITIVE.get(step.operation.name, step.operation.name)
            recompute = functools.partial(_recompute_output, step, inputs, _get_layout(y))
            parents = [operand.origin for operand in inputs]
            y.origin = GraphNode(name, parents, step.call.settings, recompute, _get_layout(y).to_canonical(y.value))
        elif y.origin is None:
            y.origin = GraphNode("constant", value=_get_layout(y).to_canonical(y.value))
        stack.pop()
    return x.origin


def _get_layout(x: ConcreteTracer) -> Layout:
    return x.layout or CANONICAL


def _find_call_inputs(y: ConcreteTracer) -> list[ConcreteTracer]:
    """The float activations that the library call that computed `y` received."""
    inputs: dict[int, ConcreteTracer] = {}
    visited, stack = set(), list(reversed(y.origin.operands))
    while stack:
        if id(x := stack.pop()) in visited or x.is_constant:
            continue
        visited.add(id(x))
        if isinstance(x.origin, _Step) and (x.origin.call is y.origin.call or not is_differentiable(x)):
            stack += reversed(x.origin.operands)
        elif is_differentiable(x):
            inputs.setdefault(id(x.value), x)  # a function with a custom derivative gets copies of its operands
    return list(inputs.values())


def _recompute_output(step: _Step, inputs: Sequence[ConcreteTracer], layout: Layout, *arrays: np.ndarray) -> np.ndarray:
    values = {id(x.value): _get_layout(x).to_native(array) for x, array in zip(inputs, arrays, strict=True)}
    if any(values[id(x.value)].shape != x.value.shape for x in inputs):
        raise ValueError("A recorded operation applies only to arrays of the recorded shapes.")

    def evaluate_step(current: _Step) -> np.ndarray:
        return current.operation.compute_outputs(*map(get_value, current.operands))[current.output_index]

    def get_value(x: ConcreteTracer) -> np.ndarray:
        if id(x.value) not in values:
            values[id(x.value)] = evaluate_step(x.origin) if isinstance(x.origin, _Step) else x.value
        return values[id(x.value)]

    return layout.to_canonical(evaluate_step(step))


def _list_library_frames() -> list[FrameType]:
    """The frames from here up to the model's own code, innermost first."""
    frames = [sys._getframe(1)]
    while (frame := frames[-1].f_back) and frame.f_globals.get("__name__", "").startswith(_LIBRARY_MODULES):
        frames.append(frame)
    return frames


def _describe_frames(frames: Sequence[FrameType]) -> tuple[str | None, dict[str, Any]]:
    for frame in reversed(frames):
        if frame.f_code.co_qualname == "Dropout.__call__":
            return "dropout", {"rate": frame.f_locals["self"].rate}
        if description := _DESCRIPTIONS.get(frame.f_code.co_name.removesuffix("_jvp")):
            name, setting_names = description
            arguments = {setting_names[key]: value for key, value in frame.f_locals.items() if key in setting_names}
            return name, {
                key: value for key, value in arguments.items() if isinstance(value, float | int | str | tuple)
            }
    return None, {}
