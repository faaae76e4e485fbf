"""Finds the layers at which two models differ, and the cause at each. Nothing here changes a verdict.

The scenario runs again with each layer's input and output recorded. Where the port's activation differs, the
reference's replaces it, so that one fault does not hide the next. Four rules keep a location true:

- A layer is blamed only if its input was equal in both models, or if a cause is confirmed for it.
- A difference after the first needs a confirmed cause, since a shortcut may carry a fault past a replacement.
- It must also persist when only the first fault is corrected.
- Wrongly ordered rows pass through row-wise layers unnoticed, so an unexplained difference names that layout too.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from parity_tests.backends.records import Endpoint, LayerCall
from parity_tests.backends.replacement import ActivationReplacer
from parity_tests.comparison.arrays import are_values_equal
from parity_tests.comparison.codes import Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, Stage
from parity_tests.diagnosis import models
from parity_tests.diagnosis.activations import (
    ROUNDING_TOLERANCE,
    Activation,
    find_benign_differences,
    find_first_rearranged_layer,
    find_ineffective_replacements,
    pair_layer_calls,
)
from parity_tests.diagnosis.fallback import suppress_errors
from parity_tests.diagnosis.forward_faults import find_activation_faults, find_state_faults
from parity_tests.diagnosis.gradient_faults import find_gradient_faults
from parity_tests.diagnosis.recorded_call import RecordedCall, list_path_nodes
from parity_tests.diagnosis.registry import find_matching_cause
from parity_tests.diagnosis.training import find_earlier_update_difference
from parity_tests.errors import UserCodeError
from parity_tests.matching.weight_map import WeightMap
from parity_tests.scenarios.model.comparison import ScenarioComparison, compare_scenario, uses_float32
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.run import run_scenario

# Relative to a tensor's magnitude. They decide which layers are reported, and no verdict.
_FLOAT64_TOLERANCE, _FLOAT32_TOLERANCE = 1e-10, 1e-6


@suppress_errors([])
def localize_faults(pair: ModelPair, comparison: ScenarioComparison) -> list[Result]:
    """A result for each fault that can be located in the first call that differs, in order of execution."""
    if (first_difference := comparison.find_first("differs")) is None:
        return []
    if find_earlier_update_difference(pair, comparison):  # the layers have unequal weights
        return []
    call_index, quantity = first_difference
    is_gradient_fault = quantity.stage is Stage.GRADIENTS
    output_reasons = [r.reason_code for key, r in comparison.results[call_index].items() if key.stage is Stage.OUTPUTS]
    if is_gradient_fault and Reason.WITHIN_FLOAT32_ROUNDING in output_reasons:
        # A forward fault that is too small to count in the outputs may be larger in the gradients.
        faults = _localize_in_call(pair, comparison, call_index, is_gradient_fault=False)
        if faults and faults[0].cause:
            return faults
    return _localize_in_call(pair, comparison, call_index, is_gradient_fault)


def _localize_in_call(
    pair: ModelPair, comparison: ScenarioComparison, call_index: int, is_gradient_fault: bool
) -> list[Result]:
    run = comparison.run
    scenario = replace(run.scenario, calls=run.scenario.calls[: call_index + 1])
    if not is_gradient_fault:  # a backward pass would fail after a replacement by a value of another shape
        scenario = scenario.remove_backward()
    tolerance = _FLOAT32_TOLERANCE if uses_float32(pair, run) else _FLOAT64_TOLERANCE
    recorded = RecordedCall(pair, run_scenario(pair, scenario, run.strategy, record=True), tolerance)
    with np.errstate(all="ignore"):
        faults = list(find_gradient_faults(recorded)) if is_gradient_fault else _find_forward_faults(recorded)
        if faults and faults[0].cause is None:
            faults[0] = replace(faults[0], cause=_diagnose_whole_model(comparison, recorded, is_gradient_fault))
        if faults and faults[0].cause is None and is_gradient_fault and _has_hidden_forward_fault(recorded):
            return []
        if faults and faults[0].cause is None and faults[0].stage in (Stage.LAYER_INPUT, Stage.OUTPUTS):
            faults[0] = _add_earlier_layout(recorded, faults[0])
    return faults[:1] + [fault for fault in faults[1:] if fault.cause]


def _has_hidden_forward_fault(recorded: RecordedCall) -> bool:
    """Whether activations differ, though the outputs are within float32's tolerance. Any gradient may then differ."""
    return recorded.tolerance == _FLOAT32_TOLERANCE and any(
        not are_values_equal(port.y, reference.y, recorded.tolerance)
        for reference, port in pair_layer_calls(recorded.pair, recorded.run)
        if port.y is not None and reference.y is not None and port.y.size == reference.y.size
    )


def _add_earlier_layout(recorded: RecordedCall, fault: Result) -> Result:
    if (layer := find_first_rearranged_layer(recorded.pair, recorded.run, fault.layer)) is None:
        return fault
    title = Title.LOCATION_OR_LAYOUT(location=fault.title, layer=recorded.pair.weight_map.describe_layer(layer))
    return replace(fault, title=title)


def _find_forward_faults(recorded: RecordedCall) -> list[Result]:
    benign = find_benign_differences(recorded.pair, recorded.run, recorded.tolerance)
    if (corrected := _run_with_replacement(recorded, lambda activation: activation not in benign)) is None:
        # Without replacement, only the first activation that differs is a fault of its own.
        return [
            *itertools.islice(find_activation_faults(recorded, benign), 1),
            *find_state_faults(recorded, benign=None),
        ]
    ineffective = find_ineffective_replacements(recorded.run, corrected.run)
    faults = list(find_activation_faults(corrected, benign | ineffective))
    return [*_drop_compensated_faults(recorded, faults), *find_state_faults(corrected, benign)]


def _drop_compensated_faults(recorded: RecordedCall, faults: Sequence[Result]) -> Sequence[Result]:
    """A fault makes all later activations differ, and so hides that a later difference is benign."""
    first_group = list(faults[:1])  # with the layers that have the same cause, as when every BatchNorm has another eps
    first_group += [f for f in faults[1:] if f.stage is Stage.LAYER and f.cause and f.cause == faults[0].cause]
    if not any(fault.cause and fault not in first_group for fault in faults):
        return faults
    faulty_layers = {fault.layer for fault in first_group}
    if (partial := _run_with_replacement(recorded, lambda activation: activation[0] in faulty_layers)) is None:
        return first_group
    benign = find_benign_differences(partial.pair, partial.run, partial.tolerance, faulty_layers)
    calls = pair_layer_calls(partial.pair, partial.run)
    differing_layers = {port.layer for _, port in calls if (port.layer, port.index, "x") not in benign}
    expected, actual = partial.run.expected[-1].outputs, partial.run.actual[-1].outputs

    def is_persistent(fault: Result) -> bool:
        if fault.tensor is None:
            return fault.layer in faulty_layers | differing_layers
        return not are_values_equal(actual[fault.tensor], expected[fault.tensor], partial.tolerance, any_order=False)

    return [fault for fault in faults if fault in first_group or is_persistent(fault)]


def _run_with_replacement(recorded: RecordedCall, is_selected: Callable[[Activation], bool]) -> RecordedCall | None:
    """Replace the selected activations where they differ. Only the last call has any: the earlier ones agreed."""
    pair, run, tolerance = recorded.pair, recorded.run, recorded.tolerance
    if run.strategy.recover:  # a second run would recover other draws
        return None
    reference_calls = {(port.layer, port.index): reference for reference, port in pair_layer_calls(pair, run)}
    last_call_index = len(run.scenario.calls) - 1

    def should_replace(call: LayerCall, endpoint: Endpoint, actual: np.ndarray, expected: np.ndarray) -> bool:
        if call.model_call_index != last_call_index or not is_selected((call.layer, call.index, endpoint)):
            return False
        if not are_values_equal(actual, expected, tolerance):
            return True
        # A difference that is too small to report would grow, and be attributed to a later layer.
        return (
            tolerance != _FLOAT32_TOLERANCE
            and are_values_equal(actual, expected, tolerance, any_order=False)
            and not are_values_equal(actual, expected, ROUNDING_TOLERANCE)
        )

    replacer = ActivationReplacer(lambda call: reference_calls.get((call.layer, call.index)), should_replace)
    with contextlib.suppress(UserCodeError):  # the reference's shape may not fit a shortcut in the port
        return replace(recorded, run=run_scenario(pair, run.scenario, run.strategy, record=True, layer_hook=replacer))
    return None


@suppress_errors(None)
def _diagnose_whole_model(
    comparison: ScenarioComparison, recorded: RecordedCall, is_gradient_fault: bool
) -> Text | None:
    pair, run, first_difference = recorded.pair, comparison.run, comparison.find_first("differs")
    assert first_difference is not None
    call_index, quantity = first_difference

    def is_agreeing_map(weight_map: WeightMap) -> bool:
        remapped_pair, states = replace(pair, weight_map=weight_map), run.scenario.states
        scenario = replace(
            run.scenario, states=states._replace(port=states.port | weight_map.to_port(states.reference))
        )
        repeated = compare_scenario(remapped_pair, run_scenario(remapped_pair, scenario, run.strategy))
        return repeated.results[call_index][quantity].agrees and not repeated.differs

    nodes = list_path_nodes(recorded.run.expected[-1])
    evidence = models.ModelEvidence(pair.weight_map, nodes, is_gradient_fault, is_agreeing_map)
    return find_matching_cause(models.CAUSES, evidence, recorded.context)
