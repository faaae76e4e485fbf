"""The checks of `verify_training`: whole steps, clipping, and the schedules or one change of the learning rate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from parity_tests.comparison.codes import Note, Reason, Section, Title
from parity_tests.comparison.results import Result, assign_section
from parity_tests.comparison.schedules import compare_schedule, find_first_change, find_time_scale
from parity_tests.diagnosis.training import diagnose_first_difference
from parity_tests.errors import CouldNotCheck
from parity_tests.scenarios.model import training
from parity_tests.scenarios.model.catalog import LARGE_SCALES
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.states import StatePair
from parity_tests.verification.model.evaluation import ScenarioOutcome, evaluate_scenarios
from parity_tests.verification.model.summary import Summary, summarize_outcomes
from parity_tests.verification.model.tensors import find_pairing_blocker
from parity_tests.verification.model.user_weights import load_user_states

Outcomes = tuple[ScenarioOutcome, ...]


@dataclass(frozen=True)
class TrainingOptions:
    """The arguments of `verify_training` of the same names."""

    steps: int
    constant_lr: bool
    schedule_steps: int | None
    epoch_length: int | None


def check_training(pair: ModelPair, reference_weights: str | Path | None, options: TrainingOptions) -> Summary:
    float_outputs = [y for y in pair.reference_profile.first_run[0].outputs.values() if y.dtype.kind == "f"]
    if not float_outputs or (float_outputs[0].size != 1 and not pair.inputs.returns_predictions):
        raise CouldNotCheck("The model's first output must be the loss, a single number.")
    _validate_schedules(pair, options)
    user_states, _ = load_user_states(pair, reference_weights, None)
    if blocker := find_pairing_blocker(pair):
        return Summary([blocker], [])
    states = user_states or pair.sample_states()
    scenarios = (
        training.create_steps_scenario(pair, states, options.steps),
        training.create_scaled_loss_scenario(pair, states, training.LARGE_LOSS_FACTOR),
    )
    outcomes = evaluate_scenarios(pair, ([scenario] for scenario in scenarios))
    if not _has_difference(outcomes) and any(
        result.reason_code is Reason.WITHIN_FLOAT32_ROUNDING for result in outcomes[0].tensor_results
    ):
        scenario = training.create_scaled_loss_scenario(pair, states, training.SMALL_LOSS_FACTOR)
        outcomes = evaluate_scenarios(pair, [[scenario]], outcomes)
    schedule_results: list[Result] = []
    if not outcomes[-1].blocker and pair.reference.schedule:
        outcomes, schedule_results = _check_schedules(pair, states, outcomes, options)
    elif not (outcomes[-1].blocker or options.constant_lr or _has_difference(outcomes)):
        outcomes, schedule_results = _check_lr_change(pair, states, outcomes)
    if not _has_difference(outcomes):
        alternatives = [training.create_large_activation_scenario(pair, scale) for scale in LARGE_SCALES]
        outcomes = evaluate_scenarios(pair, [alternatives], outcomes)
    results, notes = summarize_outcomes(pair, outcomes, [], check_initial_state=user_states is None)
    if any(result.reason_code is Reason.SCHEDULE_TIME_SCALE for result in schedule_results):
        return Summary(assign_section(Section.SCHEDULE, schedule_results), notes)  # the steps had unequal rates too
    if differences := [outcome.difference for outcome in outcomes if outcome.difference]:
        # The first difference replaces the failures of whole steps, which all follow from it.
        layer_cause = next(
            (result.cause for result in results if result.differs and result.section is Section.LAYERS), None
        )
        others = [result for result in results if not (result.differs and result.section is Section.WHOLE_MODEL)]
        results = [diagnose_first_difference(pair, differences, layer_cause), *others]
    results += assign_section(Section.SCHEDULE, schedule_results)
    if any(result.differs for result in results) and (pair.reference.has_iterator or pair.port.has_iterator):
        results = [Result(Title.TRAINING, "unchecked", reason=Reason.HOOK_USES_ITERATOR)]
    if thresholds := [value for outcome in outcomes for step in outcome.steps for value in step.clipping_thresholds]:
        notes.append(Note.CLIPPING_EPS_OMITTED(relative_error=1e-6 / min(thresholds)))
    return Summary(results, notes)


def _validate_schedules(pair: ModelPair, options: TrainingOptions) -> None:
    schedules = [model.schedule for model in (pair.reference, pair.port) if model.schedule]
    if len(schedules) == 1:
        name = pair.reference.name if pair.reference.schedule else pair.port.name
        raise CouldNotCheck(f"Only the {name} setup returns a schedule. Return one from both setups, or from neither.")
    if schedules and options.constant_lr:
        raise CouldNotCheck("--constant-lr was given, but the setups return schedules.")
    if not schedules and (options.schedule_steps or options.epoch_length):
        raise CouldNotCheck("--schedule-steps and --epoch-length need setups that return (model, optimiser, schedule).")
    explicit_units = {unit for schedule in schedules if not schedule.has_default_trigger for unit in schedule.units}
    has_mixed_units = len(explicit_units) > 1 or any(len(schedule.units) > 1 for schedule in schedules)
    if options.epoch_length is None and has_mixed_units:
        raise CouldNotCheck("The triggers count both epochs and iterations. Give --epoch-length, in iterations.")
    if any(period < 1 for schedule in schedules for period in schedule.periods):
        raise CouldNotCheck("A trigger's period is less than one iteration. Give --epoch-length, in iterations.")


def _has_difference(outcomes: Outcomes) -> bool:
    return any(outcome.difference for outcome in outcomes)


def _is_lr_set_by_hook(outcomes: Sequence[ScenarioOutcome]) -> bool:
    return any(step.changes_lr for outcome in outcomes for step in outcome.steps)


def _check_lr_change(pair: ModelPair, states: StatePair, outcomes: Outcomes) -> tuple[Outcomes, list[Result]]:
    """Add the outcome of one change of lr, or else return a result that says why it cannot be tried."""
    reference_has_lr, port_has_lr = (
        "lr" in model.backend.get_optimizer_settings(model.optimizer) for model in (pair.reference, pair.port)
    )
    if not reference_has_lr:  # as Chainer's AdaDelta
        return outcomes, []
    if not port_has_lr:
        return outcomes, [Result(Title.ANY_LR_CHANGE, "unchecked", reason=Reason.LR_UNREADABLE)]
    if not _is_lr_set_by_hook(outcomes):
        extended = evaluate_scenarios(pair, [[training.create_lr_change_scenario(pair, states)]], outcomes)
        if not _is_lr_set_by_hook(extended):  # a hook undoes the change before the step in one, and after it in another
            return extended, []
    return outcomes, [Result(Title.LATER_LR_CHANGES, "skipped", reason=Reason.LR_SET_BY_HOOK)]


def _check_schedules(
    pair: ModelPair, states: StatePair, outcomes: Outcomes, options: TrainingOptions
) -> tuple[Outcomes, list[Result]]:
    """Compare the schedules' values, and add the outcome of whole steps around their first change."""
    if _is_lr_set_by_hook(outcomes):
        return outcomes, [Result(Title.SCHEDULE, "unchecked", reason=Reason.LR_SET_BY_HOOK)]
    length = options.schedule_steps or training.choose_schedule_length(pair)
    traces = training.trace_schedules(pair, length)
    if not any(trace.setting == "lr" for trace in traces) and all(np.ptp(trace.expected) == 0 for trace in traces):
        return outcomes, [Result(Title.SCHEDULE, "unchecked", reason=Reason.SCHEDULE_UNREADABLE)]
    last_index = length - 1 if options.schedule_steps else training.get_declared_length(pair) or None
    results, change_indices = [], set()
    for trace in traces:
        if trace.setting != "lr" and np.ptp(trace.expected) == 0 == np.ptp(trace.actual):
            continue  # whole steps have tested its effect, which a port may also get from a hook or from its loss
        title = Title.SCHEDULE_OF(setting=trace.setting, parameter=trace.parameter)
        result = compare_schedule(
            title, trace.actual, trace.expected, options.steps, last_index, options.schedule_steps
        )
        change_index = find_first_change(trace.expected[: result.count])
        may_be_rescaled = not result.agrees and pair.port.schedule.has_default_trigger and not options.epoch_length
        if may_be_rescaled and (scale := find_time_scale(trace.actual, trace.expected)):
            result = replace(result, status="unchecked", reason=Reason.SCHEDULE_TIME_SCALE(scale=scale))
        results.append(result)
        if change_index and change_index >= options.steps - 1:
            change_indices.add((change_index, result.count))
    if all(result.agrees for result in results) and not _has_difference(outcomes):
        scenarios = (
            [training.create_scheduled_change_scenario(pair, states, *indices)] for indices in sorted(change_indices)
        )
        outcomes = evaluate_scenarios(pair, scenarios, outcomes)
    return outcomes, results
