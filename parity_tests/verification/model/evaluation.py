"""Turns each scenario into a `ScenarioOutcome`: runs it, compares it and, if it differs, locates the faults."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity_tests.backends.execution import run_model
from parity_tests.backends.records import OptimizerStep, RunOptions
from parity_tests.comparison.codes import Reason, Title
from parity_tests.comparison.results import Result, Stage, has_difference, merge_results
from parity_tests.diagnosis.fault_localization import localize_faults
from parity_tests.errors import UserCodeError
from parity_tests.scenarios.model.comparison import ScenarioComparison
from parity_tests.scenarios.model.coupling import CouplingState, create_coupling_state, run_with_shared_draws
from parity_tests.scenarios.model.dead_layers import find_nonzero_gradients
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.run import Scenario
from parity_tests.verification.model.randomness import (
    check_output_distribution,
    check_reseeding,
    check_unsaved_randomness,
)
from parity_tests.verification.model.sites import check_sites

_OUT_OF_RANGE_REASONS = (Reason.REFERENCE_NOT_FINITE, Reason.REFERENCE_UNDERFLOWS, Reason.ILL_CONDITIONED)
_STAGE_TITLES = {Stage.OUTPUTS: Title.OUTPUTS, Stage.GRADIENTS: Title.GRADIENTS, Stage.STATE: Title.STATE}
FaultLocation = tuple[Stage | None, str | None, str | None]  # a result's stage, layer and tensor


@dataclass(frozen=True)
class ScenarioOutcome:
    """All that later scenarios and the report need from one scenario. It holds arrays only if the models differ."""

    coupling_state: CouplingState
    has_scalar_draws: bool = False
    reference_tensors_used: tuple[str, ...] = ()  # in order of first use
    port_tensors_used: tuple[str, ...] = ()
    steps: tuple[OptimizerStep, ...] = ()  # of both optimisers
    model_results: tuple[Result, ...] = ()  # for whole calls
    site_results: tuple[Result, ...] = ()
    tensor_results: tuple[Result, ...] = ()  # for each gradient and piece of state, with `layer` set
    faults: tuple[Result, ...] = ()  # from fault localisation
    needed_float32_tolerance: bool = False
    has_nonzero_gradient: tuple[Mapping[str, bool], ...] = ()  # by reference tensor, for each call of a basic scenario
    difference: ScenarioComparison | None = None
    blocker: Result | None = None  # if set, no result of this pair can be trusted


def evaluate_scenarios(
    pair: ModelPair, scenario_groups: Iterable[list[Scenario]], previous: Sequence[ScenarioOutcome] = ()
) -> tuple[ScenarioOutcome, ...]:
    """Return `previous` and an outcome for each group of alternatives, up to the first blocker."""
    outcomes = tuple(previous)
    for alternatives in scenario_groups:
        if outcomes and outcomes[-1].blocker:
            break
        outcomes += (_evaluate_alternatives(pair, alternatives, outcomes),)
    return outcomes


def collect_faults(outcomes: Iterable[ScenarioOutcome]) -> dict[FaultLocation, Result]:
    """The latest fault at each location."""
    return {get_fault_location(fault): fault for outcome in outcomes for fault in outcome.faults}


def get_fault_location(result: Result) -> FaultLocation:
    return result.stage, result.layer, result.tensor


def _evaluate_alternatives(
    pair: ModelPair, alternatives: list[Scenario], previous: Sequence[ScenarioOutcome]
) -> ScenarioOutcome:
    """Evaluate the first alternative on which the reference is finite, or else the last."""
    state = previous[-1].coupling_state if previous else create_coupling_state(pair)
    has_scalar_draws, rejection = False, None
    for scenario in alternatives:
        try:
            comparison, is_decisive, state = run_with_shared_draws(pair, scenario, state)
        except UserCodeError as error:
            if not scenario.optional:
                raise
            rejection = _convert_exception_to_result(pair, scenario, state, error)
            if rejection.status == "unchecked" and scenario.workaround is None:
                raise
            continue
        has_scalar_draws |= comparison.run.max_scalar_draw_count > 0
        if not is_decisive or comparison.is_reference_finite:
            rejection = None
            break
        rejection = _create_not_finite_result(pair, scenario) if scenario.workaround else None
    if rejection:
        return ScenarioOutcome(state, has_scalar_draws, model_results=(rejection,))
    outcome = ScenarioOutcome(
        state,
        has_scalar_draws,
        tuple(name for observation in comparison.run.expected for name in observation.used_tensors),
        tuple(name for observation in comparison.run.actual for name in observation.used_tensors),
        tuple(observation.step for observation in comparison.run.observations if observation.step),
    )
    if not is_decisive:
        return _add_unmatched_results(outcome, pair, comparison, previous)
    is_first_difference = comparison.differs and not any(earlier.difference for earlier in previous)
    if is_first_difference and (blocker := check_unsaved_randomness(pair, comparison.run)):
        return replace(outcome, blocker=blocker)
    return _add_matched_results(outcome, pair, comparison, previous)


def _convert_exception_to_result(
    pair: ModelPair, scenario: Scenario, state: CouplingState, error: UserCodeError
) -> Result:
    """A call on which a model raised is skipped only if the reference has no finite result for it."""
    title, framework = scenario.calls[-1].title, pair.reference.name
    options = RunOptions(state.strategies[0].coupling, pair.weight_map.layer_pairs)
    try:
        observations = run_model(pair.reference, scenario.states.reference, scenario.calls, options)
    except UserCodeError as reference_error:
        reason = Reason.REFERENCE_RAISES(framework=framework, error_type=reference_error.cause_type)
        return Result(title, "skipped", reason=reason)
    outputs = (y for observation in observations for y in observation.outputs.values() if y.dtype.kind == "f")
    if not all((y < np.inf).all() for y in outputs):  # −∞ is a masked logit
        return _create_not_finite_result(pair, scenario)
    message = textwrap.shorten(str(error.__cause__), 120)
    reason = Reason.ONLY_PORT_RAISES(
        framework=framework, error_type=error.cause_type, message=message, workaround=scenario.workaround
    )
    return Result(title, "unchecked", reason=reason)


def _create_not_finite_result(pair: ModelPair, scenario: Scenario) -> Result:
    return Result(
        scenario.calls[-1].title, "skipped", reason=Reason.REFERENCE_NOT_FINITE(framework=pair.reference.name)
    )


def _add_unmatched_results(
    outcome: ScenarioOutcome, pair: ModelPair, comparison: ScenarioComparison, previous: Sequence[ScenarioOutcome]
) -> ScenarioOutcome:
    """The models used different random numbers, so only their distributions can be compared."""
    earlier_results = (result for earlier in previous for result in (*earlier.model_results, *earlier.site_results))
    if any(result.status in ("differs", "unchecked") for result in earlier_results):
        return outcome
    run = comparison.run
    if run.scenario.optional:
        result = Result(run.scenario.calls[-1].title, "unchecked", reason=Reason.DRAWS_UNREADABLE_IN_SCENARIO)
        return replace(outcome, model_results=(result,))
    result = check_output_distribution(pair, comparison)
    if result.differs and not any(observation.used_global_rng for observation in run.expected):
        # The reference is deterministic, so the first layer that differs is where the port draws.
        outcome = replace(outcome, faults=tuple(localize_faults(pair, comparison)[:1]), difference=comparison)
    return replace(outcome, model_results=(result,))


def _add_matched_results(
    outcome: ScenarioOutcome, pair: ModelPair, comparison: ScenarioComparison, previous: Sequence[ScenarioOutcome]
) -> ScenarioOutcome:
    run = comparison.run
    earlier_site_results = [result for earlier in previous for result in earlier.site_results]
    site_results = () if earlier_site_results else tuple(check_sites(pair, comparison))
    call_results = list(_summarize_calls(comparison))
    if run.scenario.title and all(result.agrees for result in call_results):
        call_results = [merge_results(run.scenario.title, call_results)]
    reseeding = check_reseeding(run)
    outcome = replace(
        outcome,
        model_results=(reseeding, *call_results) if reseeding else tuple(call_results),
        site_results=site_results,
        tensor_results=tuple(
            replace(result, layer=pair.port.tensors[quantity.name].layer)
            for results in comparison.results
            for quantity, result in results.items()
            if quantity.is_model_tensor
        ),
        needed_float32_tolerance=comparison.needed_float32_tolerance,
        has_nonzero_gradient=() if run.scenario.optional else tuple(map(find_nonzero_gradients, run.expected)),
    )
    if (first_difference := comparison.find_first("differs")) is None:
        return outcome
    # A fault in the activations also changes the gradients, even where it is too small to show in the outputs.
    is_consequence = bool(collect_faults(previous)) and first_difference[1].stage is Stage.GRADIENTS
    is_at_site = run.strategy.recover and has_difference([*earlier_site_results, *site_results])
    if is_consequence or is_at_site:
        return replace(outcome, difference=comparison)
    faults = _select_new_faults(localize_faults(pair, comparison), previous)
    return replace(outcome, difference=comparison, faults=tuple(faults))


def _select_new_faults(faults: Iterable[Result], previous: Sequence[ScenarioOutcome]) -> Iterator[Result]:
    """The first random scenario that shows a fault decides its cause: one that fits only later values is coincidence.

    Once a fault is known, one without a cause from another scenario may be the same fault again.
    """
    has_known_fault = bool(collect_faults(previous))
    decided_locations = {
        get_fault_location(fault)
        for outcome in previous
        for fault in outcome.faults
        if fault.cause or not (outcome.difference and outcome.difference.run.scenario.has_user_weights)
    }
    for fault in faults:
        if (fault.cause or not has_known_fault) and get_fault_location(fault) not in decided_locations:
            if fault.cause:
                decided_locations.add(get_fault_location(fault))
            yield fault


def _summarize_calls(comparison: ScenarioComparison) -> Iterator[Result]:
    """One result for each call that agrees. Any other call gets one for each of its outputs, gradients and state."""
    scenario = comparison.run.scenario
    for call, call_results in zip(scenario.calls, comparison.results, strict=True):
        results = dict(call_results)
        out_of_range = {key: result for key, result in results.items() if result.reason_code in _OUT_OF_RANGE_REASONS}
        if out_of_range and (scenario.optional or call.at_nondifferentiable_points):  # our choice of values caused it
            title = Title.SOME_RESULTS(count=len(out_of_range), total=len(results), call=call.title)
            yield Result(title, "skipped", reason=next(iter(out_of_range.values())).reason)
            results = {key: result for key, result in results.items() if key not in out_of_range}
        else:
            for key, result in out_of_range.items():
                results[key] = replace(result, reason=Reason.NOT_COMPARABLE(reason=result.reason))
        if results and all(result.agrees for result in results.values()):
            yield merge_results(call.title, results.values())
            continue
        for stage in dict.fromkeys(key.stage for key in results):
            title = Title.WHOLE_MODEL(call=call.title, stage=_STAGE_TITLES[stage])
            yield replace(merge_results(title, [results[key] for key in results if key.stage is stage]), stage=stage)
