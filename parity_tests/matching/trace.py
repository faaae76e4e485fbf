"""A recording of the reference's forward pass, against which the port's layers are matched."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from parity_tests.backends.execution import run_model
from parity_tests.backends.records import LayerCall, RunOptions
from parity_tests.comparison.alignment import find_exact_layout
from parity_tests.comparison.arrays import Arrays, are_values_equal
from parity_tests.comparison.output_layouts import align_outputs, find_output_layouts
from parity_tests.matching.task import MATCH_TOLERANCE, MatchingTask

_OUTPUT_TOLERANCE = 1e-4  # the rounding error of a float32 constant grows through the layers
_SQUARED_NORM_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ReferenceTrace:
    """The default value is the trace of a reference that has not run."""

    calls: Mapping[tuple[str, int], LayerCall] = field(default_factory=dict)  # by layer name and call index
    input_squared_norms: Mapping[str, float] = field(default_factory=dict)  # of each layer's first call
    tensor_order: tuple[str, ...] = ()  # by first use
    outputs: Arrays = field(default_factory=dict)
    activation_count: int = 0  # elements in all layer outputs

    @property
    def zero_input_layers(self) -> set[str]:
        """The layers that received only zeros, on which any weight matrix gives the same output."""
        live_layers = {call.layer for call in self.calls.values() if call.x is None or call.x.any()}
        return {layer for layer, _ in self.calls} - live_layers

    def get_first_input(self, layer_name: str) -> np.ndarray | None:
        call = self.calls.get((layer_name, 0))
        return None if call is None else call.x

    def has_first_input(self, layer_name: str, x: np.ndarray | None, squared_norm: float) -> bool:
        """Whether the layer received `x`. Comparing `squared_norm`, that of `x`, rejects most layers cheaply."""
        expected = self.get_first_input(layer_name)
        if x is not None and expected is not None and x.size != expected.size:  # padded, or one of several time steps
            return bool(np.any(x) and np.any(expected) and find_exact_layout(expected, x))
        difference = abs(self.input_squared_norms.get(layer_name, np.nan) - squared_norm)
        if not difference <= _SQUARED_NORM_TOLERANCE * squared_norm:
            return False
        return are_values_equal(x, expected, MATCH_TOLERANCE)

    def count_differing_outputs(self, port_outputs: Arrays) -> int:
        layouts = find_output_layouts(self.outputs, port_outputs)
        port_outputs = align_outputs(port_outputs, layouts, is_port=True)
        return sum(
            not are_values_equal(port_outputs.get(name), expected, _OUTPUT_TOLERANCE, any_order=False)
            for name, expected in align_outputs(self.outputs, layouts, is_port=False).items()
        )


def record_trace(task: MatchingTask) -> ReferenceTrace:
    (observation,) = run_model(task.reference, task.state, task.calls[:1], RunOptions(record=True))
    tensor_order = observation.used_tensors
    if any(tensor.is_trainable and name not in tensor_order for name, tensor in task.reference.tensors.items()):
        tensor_order += tuple(task.list_later_tensors(task.reference))
    return ReferenceTrace(
        calls={(call.layer, call.index): call for call in observation.layer_calls},
        input_squared_norms={
            call.layer: compute_squared_norm(call.x) for call in observation.layer_calls if not call.index
        },
        tensor_order=tensor_order,
        outputs=observation.outputs,
        activation_count=sum(call.y.size for call in observation.layer_calls if call.y is not None),
    )


def compute_squared_norm(x: np.ndarray | None) -> float:
    """It is independent of the order of the elements, and so of the layout. NaN for None."""
    return np.nan if x is None else float(np.square(x, dtype=np.float64).sum())
