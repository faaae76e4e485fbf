"""Finds the step, the tensor and the stage at which two trainings first differ."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity_tests.backends.recording import Case
from parity_tests.backends.records import Observation
from parity_tests.comparison.arrays import Arrays, compare_arrays
from parity_tests.comparison.codes import Cause, Reason, Section, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, Stage
from parity_tests.comparison.tolerances import get_max_abs
from parity_tests.diagnosis.fallback import suppress_errors
from parity_tests.diagnosis.optimizers import diagnose_trajectory
from parity_tests.diagnosis.registry import fit_scale_factor
from parity_tests.methods.update_rules import RULES, compute_trajectory
from parity_tests.scenarios.model.comparison import Quantity, ScenarioComparison, collect_call_arrays, compare_scenario
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.run import run_scenario
from parity_tests.scenarios.optimizer import get_rule_name

_MAX_DIAGNOSED_TENSORS = 6
_ROUNDING_TOLERANCE = 1e-12  # relative to a tensor's magnitude, or to 1; it decides no verdict


def diagnose_first_difference(
    pair: ModelPair, comparisons: Sequence[ScenarioComparison], layer_cause: Text | None
) -> Result:
    """`comparisons` all differ. `layer_cause` is the cause that fault localisation found, if any."""
    result = _diagnose_comparison(pair, comparisons[0], layer_cause)
    if result.stage is Stage.STATE and "clip" in pair.reference.backend.get_optimizer_settings(
        pair.reference.optimizer
    ):
        # With small gradients, a port that clips otherwise may be indistinguishable from one that does not clip.
        for comparison in comparisons[1:]:
            if comparison.run.scenario.calls[0].loss_factor != 1:
                large_loss_result = _diagnose_comparison(pair, comparison, layer_cause)
                return large_loss_result if large_loss_result.cause else result
    return result


def _diagnose_comparison(pair: ModelPair, comparison: ScenarioComparison, layer_cause: Text | None) -> Result:
    first_difference = comparison.find_first("differs")
    assert first_difference is not None
    step, quantity = first_difference
    result, cause = comparison.results[step][quantity], layer_cause
    if earlier_update := find_earlier_update_difference(pair, comparison):
        step, quantity, result = earlier_update
    code = Title.STEP_GRADIENT if quantity.stage is Stage.GRADIENTS else Title.STEP_FORWARD
    if quantity.stage is Stage.OUTPUTS and (factor := _fit_loss_factor(pair, comparison, step, quantity)):
        code, cause = Title.STEP_LOSS_NORMALIZATION, Cause.LOSS_SCALED(factor=factor)
    elif quantity.stage is Stage.STATE and pair.port.tensors[quantity.name].is_parameter:
        code, cause = Title.STEP_UPDATE, _diagnose_update(pair, comparison, step)
    reason: Text = Reason.OF_SUBJECT(subject=quantity.title, reason=result.reason)
    scenario = comparison.run.scenario
    if (loss_factor := scenario.calls[step].loss_factor) != 1:
        reason = Title.WITH_SCALED_LOSS(call=reason, factor=loss_factor)
    if scenario.title:
        reason = Reason.IN_SCENARIO(scenario=scenario.title, reason=reason)
    title = code(step=scenario.calls[step].iteration + 1)
    return replace(
        result, title=title, reason=reason, cause=cause, section=Section.FIRST_DIFFERENCE, stage=quantity.stage
    )


@suppress_errors(None)
def find_earlier_update_difference(
    pair: ModelPair, comparison: ScenarioComparison
) -> tuple[int, Quantity, Result] | None:
    """The update that explains the first difference in a loss or gradient, though it was within its own tolerance."""
    first_difference = comparison.find_first("differs")
    assert first_difference is not None
    (last_step, last_quantity), run = first_difference, comparison.run
    if not last_step or last_quantity.stage is Stage.STATE or not run.scenario.calls[last_step].update:
        return None
    update = next(_generate_inexact_updates(pair, comparison, last_step), None)
    if update is None:
        return None
    # Repeat the last step from equal parameters: a fault of that step itself would persist.
    states = run.scenario.states
    reference_state = pair.reference.initial_state | states.reference | run.expected[last_step - 1].changed_state
    states = states._replace(reference=reference_state, port=states.port | pair.weight_map.to_port(reference_state))
    scenario = replace(run.scenario, states=states, calls=[run.scenario.calls[last_step]])
    repeated = compare_scenario(pair, run_scenario(pair, scenario, run.strategy))
    return update if repeated.results[0][last_quantity].agrees else None


def _generate_inexact_updates(
    pair: ModelPair, comparison: ScenarioComparison, step_count: int
) -> Iterator[tuple[int, Quantity, Result]]:
    """The parameters that differ beyond float64's rounding, in the steps before any loss or gradient does."""
    for step in range(step_count):
        expected, actual = collect_call_arrays(pair, comparison.run, step)
        for quantity in (key for key in expected if key in actual and expected[key].size):
            tolerance = _ROUNDING_TOLERANCE * max(1.0, get_max_abs(expected[quantity]))
            if (result := compare_arrays(quantity.title, actual[quantity], expected[quantity], tolerance)).differs:
                if quantity.stage is not Stage.STATE:
                    return
                if pair.port.tensors[quantity.name].is_parameter:
                    yield step, quantity, result


@suppress_errors(None)
def _fit_loss_factor(pair: ModelPair, comparison: ScenarioComparison, step: int, loss: Quantity) -> float | None:
    """Return c if the port's loss and all of its gradients are c times the reference's."""
    expected, actual = collect_call_arrays(pair, comparison.run, step)
    gradients = [key for key in expected if key.stage is Stage.GRADIENTS and get_max_abs(expected[key]) > 1e-9]
    if loss not in actual or loss not in expected or not gradients:
        return None
    factor, *others = (fit_scale_factor(actual[key], expected[key]) for key in (loss, *gradients))
    return factor if factor and all(other and np.isclose(other, factor, 1e-6) for other in others) else None


@suppress_errors(None)
def _diagnose_update(pair: ModelPair, comparison: ScenarioComparison, last_step: int) -> Text | None:
    """Turn the steps up to `last_step` into an optimiser's case, and diagnose that."""
    run, entries = comparison.run, pair.weight_map.entries
    expected_steps, actual_steps = zip(*(collect_call_arrays(pair, run, n) for n in range(last_step + 1)), strict=True)
    names = [
        key.name
        for key in expected_steps[0]
        if key.stage is Stage.STATE and all(key._replace(stage=Stage.GRADIENTS) in step for step in expected_steps)
    ]
    differing = [name for name in names if comparison.results[last_step][Quantity(Stage.STATE, name, True)].differs]
    if differing and all(entries[name].is_redundant_bias for name in differing):
        return Cause.REDUNDANT_BIAS_TRAINED(port=pair.port.name, reference=pair.reference.name)
    names = [name for name in names if not entries[name].is_redundant_bias]
    if not names:
        return None
    reference_step, port_step = run.expected[0].step, run.actual[0].step
    assert reference_step and port_step
    settings, initial = dict(reference_step.settings_before), run.scenario.states.port
    if "clip" not in settings:  # each tensor is then updated independently, so a few small ones suffice
        names = sorted(names, key=lambda name: (name not in differing[:1], initial[name].size))[:_MAX_DIAGNOSED_TENSORS]
    reference_rates = _list_candidate_rates(run.expected[: last_step + 1])
    if reference_rates:
        settings["lr"] = reference_rates[0]

    def stack_steps(steps: tuple[dict[Quantity, np.ndarray], ...], stage: Stage) -> dict[str, np.ndarray]:
        return {name: np.stack([step[Quantity(stage, name, True)] for step in steps]) for name in names}

    inputs = {name: initial[name] for name in names}
    inputs |= {f"grad.{name}": array for name, array in stack_steps(actual_steps, Stage.GRADIENTS).items()}
    case = Case("", get_rule_name(pair.reference.optimizer), settings, inputs, stack_steps(expected_steps, Stage.STATE))
    actual, port_settings = stack_steps(actual_steps, Stage.STATE), dict(port_step.settings_before)
    tolerance = _ROUNDING_TOLERANCE * max(1.0, *map(get_max_abs, actual.values()))
    port_rates = _list_candidate_rates(run.actual[: last_step + 1])
    if any(rates[0] != rates[-1] for rates in (reference_rates, port_rates) if rates):
        port_settings.pop("lr", None)  # a hook sets it, so the value before a step need not be the one that is used
    if case.kind in RULES and (rates := _find_used_rates(case, reference_rates, case.expected, tolerance)):
        case = replace(case, settings=settings | {"lr": rates})
        used_rates = _find_used_rates(case, port_rates, actual, tolerance)
        if used_rates and not np.isclose(used_rates[-1], rates[-1], 1e-12, 0):
            return Cause.WRONG_HYPERPARAMETER(name="lr", actual=used_rates[-1], expected=rates[-1])
    return diagnose_trajectory(case, actual, tolerance, port_settings)


def _list_candidate_rates(observations: Sequence[Observation]) -> list[list[float]]:
    """The rates before each step and those after it, since a hook may set lr before or after the update."""
    steps = [observation.step for observation in observations if observation.step]
    if not all("lr" in step.settings_before and "lr" in step.settings_after for step in steps):
        return []
    return [[step.settings_before["lr"] for step in steps], [step.settings_after["lr"] for step in steps]]


def _find_used_rates(
    case: Case, candidates: list[list[float]], trajectory: Arrays, tolerance: float
) -> list[float] | None:
    """The first of `candidates` with which the case's rule reproduces `trajectory`."""
    for rates in candidates:
        predicted = compute_trajectory(replace(case, settings=case.settings | {"lr": rates}))
        if all(get_max_abs(predicted[name] - array) <= tolerance for name, array in trajectory.items()):
            return rates
    return None
