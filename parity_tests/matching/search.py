"""Finding the weight map by running both models, with a local search where several pairings fit."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity_tests.backends.execution import run_model
from parity_tests.backends.records import RunOptions, TensorInfo
from parity_tests.comparison.arrays import are_values_equal
from parity_tests.comparison.output_layouts import find_output_layouts, measure_relative_error
from parity_tests.matching import layouts
from parity_tests.matching.choices import enumerate_alternatives, group_by_input
from parity_tests.matching.matcher import WeightMatcher
from parity_tests.matching.task import MATCH_TOLERANCE, MatchingTask
from parity_tests.matching.trace import ReferenceTrace, record_trace
from parity_tests.matching.trial import TrialResult, run_trial
from parity_tests.matching.weight_map import MapEntry, WeightMap

_TRIAL_LIMIT_BOUNDS = (24, 1000)  # the lower and upper bounds of a search's trial limit
_DECISIVE_ERROR_RATIO = 0.02  # between two pairings' output errors; a milder ratio is often chance
_ELEMENT_BUDGET = 3 * 10**8  # weights and activations, summed over the trials of one search


@dataclass(frozen=True)
class _SearchResult:
    best: TrialResult
    reproduces_outputs: bool
    is_truncated: bool  # the trial limit was too low to try every pairing before the first mismatch


def find_weight_map(
    task: MatchingTask, rescaled_tasks: Iterable[MatchingTask] = (), resampled_tasks: Iterable[MatchingTask] = ()
) -> WeightMap:
    """The other tasks are `task` on other values. They resolve choices that a dead or saturated unit hides.

    Each of `rescaled_tasks` is run, and those of `resampled_tasks` that give a nonzero input to a layer that had none.
    """
    weight_map = _match_statically(task) or _match_by_running(task, rescaled_tasks, resampled_tasks)
    return replace(weight_map, entries=weight_map.entries | _match_remaining_buffers(task, weight_map))


def _match_statically(task: MatchingTask) -> WeightMap | None:
    """Return None unless the known pairs determine the whole map."""
    matcher = WeightMatcher(task, ReferenceTrace(), {})
    matcher.add_known_pairs()
    weight_map = matcher.builder.build_map()
    return (
        None
        if matcher.recorder.choices or any(map(task.needs_counterpart, weight_map.unpaired_port_tensors))
        else weight_map
    )


def _match_by_running(
    task: MatchingTask, rescaled_tasks: Iterable[MatchingTask], resampled_tasks: Iterable[MatchingTask]
) -> WeightMap:
    trace = record_trace(task)
    first_trial = run_trial(task, trace, {})
    if not first_trial.choices:
        return first_trial.weight_map
    result = _find_best_pairing(task, trace, first_trial)
    if not result.reproduces_outputs:
        return replace(result.best.weight_map, is_search_truncated=result.is_truncated)
    best = result.best
    rescaled = ((other, record_trace(other)) for other in rescaled_tasks)
    for other, other_trace in itertools.chain(rescaled, _select_live_tasks(trace.zero_input_layers, resampled_tasks)):
        result = _find_best_pairing(other, other_trace, run_trial(other, other_trace, best.selections))
        if result.reproduces_outputs:
            best = result.best
    return best.weight_map


def _select_live_tasks(
    dead_layers: set[str], tasks: Iterable[MatchingTask]
) -> Iterator[tuple[MatchingTask, ReferenceTrace]]:
    for task in tasks if dead_layers else ():
        trace = record_trace(task)
        if dead_layers - trace.zero_input_layers:
            yield task, trace
        if not (dead_layers := dead_layers & trace.zero_input_layers):
            return


def _find_best_pairing(task: MatchingTask, trace: ReferenceTrace, best: TrialResult) -> _SearchResult:
    """Local search from `best`, one mismatch at a time. One that no pairing removes is attributed to the port."""
    element_count = trace.activation_count + sum(array.size for array in task.state.values())
    trial_limit = int(np.clip(_ELEMENT_BUDGET / (1 + element_count), *_TRIAL_LIMIT_BOUNDS))
    remaining_trials, mismatch_index = trial_limit, 0
    visited = [best.selections]  # the best cost only decreases, so a rejected trial would be rejected again
    is_solved, best_error = _check_outputs(task, trace, best.weight_map)
    while remaining_trials and best.choices and mismatch_index < len(best.mismatch_positions) and not is_solved:
        position = best.mismatch_positions[mismatch_index]
        alternatives = enumerate_alternatives(best.choices[:position], best.selections, visited)
        for selections in itertools.islice(alternatives, remaining_trials):
            remaining_trials -= 1
            trial = run_trial(task, trace, selections)
            is_solved, error = _check_outputs(task, trace, trial.weight_map)
            # A replacement hides a wrong pairing if the activation differs under the correct one too.
            wins_tie = trial.cost == best.cost and error < _DECISIVE_ERROR_RATIO * best_error
            if is_solved or trial.cost < best.cost or wins_tie:
                best, best_error, mismatch_index = trial, error, 0
                break
        else:  # skip to the first mismatch that depends on a later choice
            mismatch_index = sum(other <= position for other in best.mismatch_positions)
    if is_solved or remaining_trials or not best.mismatch_positions:
        return _SearchResult(best, is_solved, is_truncated=False)
    latest_group = next(iter(group_by_input(best.choices[: best.mismatch_positions[0]])), [])
    combination_count = math.prod(choice.option_count for choice in latest_group)
    return _SearchResult(best, is_solved, is_truncated=combination_count > trial_limit)


def _check_outputs(task: MatchingTask, trace: ReferenceTrace, weight_map: WeightMap) -> tuple[bool, float]:
    """Whether the port gives the reference's outputs with no activation replaced, and their relative error.

    It can do so despite mismatches, since two equal models may divide their operations between layers differently.
    """
    (observation,) = run_model(task.port, weight_map.to_port(task.state), task.calls[:1], RunOptions())
    error = measure_relative_error(
        trace.outputs, observation.outputs, find_output_layouts(trace.outputs, observation.outputs)
    )
    return not trace.count_differing_outputs(observation.outputs), error


def _match_remaining_buffers(task: MatchingTask, weight_map: WeightMap) -> dict[str, MapEntry]:
    """Pair the buffers outside any paired layer by their values after three calls in each mode, or else by name."""
    reference_buffers = [tensor for tensor in weight_map.unpaired_reference_tensors if not tensor.is_trainable]
    port_buffers = [tensor for tensor in weight_map.unpaired_port_tensors if not tensor.is_trainable]
    if not reference_buffers or not port_buffers:
        return {}
    reference_changes, port_changes = (
        run_model(model, state, [*task.calls] * 3, RunOptions(reference_names=weight_map.layer_pairs))[-1].changed_state
        for model, state in ((task.reference, task.state), (task.port, weight_map.to_port(task.state)))
    )
    reference_values, port_values = (
        task.reference.initial_state | reference_changes,
        task.port.initial_state | port_changes,
    )

    def are_tensors_equal(reference: TensorInfo, port: TensorInfo) -> bool:
        if (reference.name in reference_changes) != (port.name in port_changes):
            return False
        return are_values_equal(reference_values[reference.name], port_values[port.name], MATCH_TOLERANCE)

    def are_roles_equal(reference: TensorInfo, port: TensorInfo) -> bool:
        return reference.role.strip("_") == port.role.strip("_") and reference.name in reference_changes

    def are_both_changed(reference: TensorInfo, port: TensorInfo) -> bool:
        return reference.name in reference_changes and port.name in port_changes

    entries: dict[str, MapEntry] = {}
    paired_reference_names = set()
    for is_match in (are_tensors_equal, are_roles_equal, are_both_changed):
        for reference, port in itertools.product(reference_buffers, port_buffers):
            if reference.name in paired_reference_names or port.name in entries:
                continue
            if (entry := layouts.make_reshape_entry(reference, port)) and is_match(reference, port):
                entries[port.name] = entry
                paired_reference_names.add(reference.name)
    return entries
