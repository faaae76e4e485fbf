"""One trial of weight matching: a forward pass of the port with fixed selections.

When a port layer is first used, it receives the weights of the reference layer that had the same input. Wherever the
port's activations then differ, the reference's replace them, so that one fault does not corrupt the later pairs. Each
such difference is a *mismatch*.
"""

from dataclasses import dataclass

import numpy as np

from parity_tests.backends.execution import run_model
from parity_tests.backends.records import Endpoint, LayerCall, RunOptions
from parity_tests.backends.replacement import ActivationReplacer
from parity_tests.comparison.arrays import are_values_equal
from parity_tests.matching.choices import Choice, Selections
from parity_tests.matching.matcher import WeightMatcher
from parity_tests.matching.task import MATCH_TOLERANCE, MatchingTask
from parity_tests.matching.trace import ReferenceTrace
from parity_tests.matching.weight_map import WeightMap

# An error just below MATCH_TOLERANCE can exceed it at a later layer, whose correct pairing then has a mismatch too.
_LARGE_MISMATCH_TOLERANCE = 1000 * MATCH_TOLERANCE


@dataclass(frozen=True)
class TrialResult:
    weight_map: WeightMap
    selections: Selections
    choices: tuple[Choice, ...]
    mismatch_positions: tuple[int, ...]  # for each mismatch, the number of choices that preceded it
    cost: tuple[int, int]  # the number of mismatches and unpaired learned tensors; then that of large mismatches


def run_trial(task: MatchingTask, trace: ReferenceTrace, selections: Selections) -> TrialResult:
    matcher = WeightMatcher(task, trace, selections)
    matcher.add_known_pairs()
    callbacks = _MatchingCallbacks(task, trace, matcher)
    hook = ActivationReplacer(callbacks.find_reference_call, callbacks.should_replace, callbacks.match_layer)
    port_state = matcher.builder.build_map().to_port(task.state)
    (observation,) = run_model(task.port, port_state, task.calls[:1], RunOptions(record=True, layer_hook=hook))
    # A layer that only training uses is matched before one that nothing uses, which could take its counterpart.
    has_unvisited_layers = len(task.port.layers.keys() - callbacks.visited_layers) > 1
    for layer_name in task.port_layer_order if has_unvisited_layers else task.port.layers:
        callbacks.match_layer(layer_name, None)
    matcher.match_remaining_tensors()

    weight_map, choices = matcher.builder.build_map(), matcher.recorder.choices
    unpaired_count = sum(
        tensor.is_trainable for tensor in (*weight_map.unpaired_reference_tensors, *weight_map.unpaired_port_tensors)
    )
    final_mismatch_count = trace.count_differing_outputs(observation.outputs) + bool(unpaired_count)
    positions = (*callbacks.mismatch_positions, *[len(choices)] * final_mismatch_count)
    cost = len(positions) + unpaired_count, callbacks.large_mismatch_count
    return TrialResult(weight_map, selections, choices, positions, cost)


class _MatchingCallbacks:
    """Connects the port's forward pass to the matcher, and records the mismatches."""

    def __init__(self, task: MatchingTask, trace: ReferenceTrace, matcher: WeightMatcher) -> None:
        self._task, self._trace, self._matcher = task, trace, matcher
        self.visited_layers: set[str] = set()
        self.mismatch_positions: list[int] = []
        self.large_mismatch_count = 0

    def match_layer(self, layer: str, x: np.ndarray | None) -> None:
        if layer in self.visited_layers:
            return
        self.visited_layers.add(layer)
        task, builder, port_layer = self._task, self._matcher.builder, self._task.port.layers[layer]
        unpaired = [tensor for tensor in port_layer.tensors.values() if tensor.name not in builder.entries]
        needs_match = any(map(task.needs_counterpart, unpaired)) and layer not in builder.layer_pairs
        if needs_match and not self._matcher.match_by_input(port_layer, x):
            if x is not None:
                self._record_mismatch()
            self._matcher.match_by_shape(port_layer, has_input=x is not None)
        new_entries = {tensor.name: entry for tensor in unpaired if (entry := builder.entries.get(tensor.name))}
        task.port.load_state(WeightMap(task.reference.tensors, task.port.tensors, new_entries).to_port(task.state))

    def find_reference_call(self, call: LayerCall) -> LayerCall | None:
        return self._trace.calls.get((self._matcher.builder.layer_pairs.get(call.layer, ""), call.index))

    def should_replace(self, call: LayerCall, endpoint: Endpoint, actual: np.ndarray, expected: np.ndarray) -> bool:
        if actual.size != expected.size or are_values_equal(actual, expected, MATCH_TOLERANCE):
            return False
        self._record_mismatch()
        self.large_mismatch_count += not are_values_equal(actual, expected, _LARGE_MISMATCH_TOLERANCE)
        return actual.dtype == expected.dtype

    def _record_mismatch(self) -> None:
        self.mismatch_positions.append(len(self._matcher.recorder.choices))
