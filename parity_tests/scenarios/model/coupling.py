"""Searches for a `DrawStrategy` under which two models use the same random numbers.

Both models get the same numbers. If the port consumes them in another order or form, its MixFeat draws are recovered
and replayed, or its dropouts are paired with the reference's by their inputs. If that fails too, the models can still
be shown to differ, but not to agree.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from parity_tests.backends.patching.draws import Coupling
from parity_tests.comparison.tolerances import get_max_abs
from parity_tests.scenarios.model.comparison import ScenarioComparison, compare_scenario
from parity_tests.scenarios.model.dropout_pairing import DropoutPairer
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.run import DrawStrategy, Scenario, ScenarioResult, run_scenario

_MATCH_TOLERANCE = 1e-6  # relative; it tells whether two models used the same numbers, and decides no verdict


@dataclass(frozen=True)
class CouplingState:
    """What earlier scenarios have shown about the correspondence of the draws."""

    strategies: tuple[DrawStrategy, ...]  # the one that last worked is first
    all_matched: bool  # the draws were matched in every scenario so far
    has_unprobed_sites: bool  # the reference has MixFeat layers, and no training call has been made yet

    def move_to_front(self, strategy: DrawStrategy | None) -> "CouplingState":
        if strategy is None:
            return self
        others = list(self.strategies)
        others.remove(strategy)
        return replace(self, strategies=(strategy, *others))


class CoupledResult(NamedTuple):
    comparison: ScenarioComparison
    is_decisive: bool  # a difference is due to the models, and not to different random numbers
    state: CouplingState


def create_coupling_state(pair: ModelPair) -> CouplingState:
    flags = itertools.product((False, True), repeat=2)
    couplings = [Coupling(pair.inputs.seed, by_layer, reflected) for reflected, by_layer in flags]
    strategies = [DrawStrategy(coupling) for coupling in couplings]
    strategies += [DrawStrategy(replace(coupling, channels_last=True)) for coupling in couplings[:2]]
    strategies += [DrawStrategy(replace(coupling, time_major=True)) for coupling in couplings]
    has_sites = bool(pair.reference.mixing_layers)
    if has_sites:
        strategies += [DrawStrategy(coupling, recover=True) for coupling in couplings]
    return CouplingState(tuple(strategies), all_matched=True, has_unprobed_sites=has_sites)


def run_with_shared_draws(pair: ModelPair, scenario: Scenario, state: CouplingState) -> CoupledResult:
    """Run and compare `scenario` under the best strategy that can be found."""
    if state.has_unprobed_sites and scenario.calls[0].train:  # MixFeat always draws, so search on one cheap call
        probe = replace(scenario, calls=scenario.calls[:1]).remove_backward()
        state = replace(state.move_to_front(_find_strategy(pair, probe, state.strategies)), has_unprobed_sites=False)
    run = run_scenario(pair, scenario, state.strategies[0])
    compare = functools.cache(functools.partial(compare_scenario, pair))
    if scenario.optional and run.strategy.pair_dropouts and run.used_global_rng and compare(run).differs:
        # Each input has its own pairing, which equal rows can make wrong. A difference must show without it.
        noiseless = _run_without_noise(pair, scenario)
        is_decisive = compare(noiseless).differs and not _is_seed_dependent(pair, noiseless)
        return CoupledResult(compare(noiseless if is_decisive else run), is_decisive, state)
    if scenario.optional:  # at extreme values, rounding alone can separate the outputs, so a search would mislead
        has_draws = not run.strategy.recover or _is_fully_recovered(pair, run) or _are_outputs_close(run)
        is_decisive = has_draws and (state.all_matched or not (run.used_global_rng or _is_seed_dependent(pair, run)))
        return CoupledResult(compare(run), is_decisive, state)
    if decisive := _find_decisive_run(pair, run, state, compare):
        run, state = decisive
        return CoupledResult(compare(run), True, state)
    if state.all_matched and scenario.calls[0].scalar_uniform is not None:
        # A single scalar uniform was tested as both u and 1 - u. Of several, a correct port may reflect only some.
        return CoupledResult(compare(run), run.max_scalar_draw_count <= 1, state)
    return CoupledResult(compare(run), False, replace(state, all_matched=False))


def _find_decisive_run(
    pair: ModelPair,
    run: ScenarioResult,
    state: CouplingState,
    compare: Callable[[ScenarioResult], ScenarioComparison],
) -> tuple[ScenarioResult, CouplingState] | None:
    """`run` itself, or its scenario under another strategy, such that random numbers cause no difference."""
    scenario = run.scenario
    if run.used_global_rng:
        if _are_outputs_close(run):
            return run, state
        strategies = _filter_strategies(run, state.strategies[1:])
        if strategy := _find_strategy(pair, scenario.remove_backward(), strategies):
            return run_scenario(pair, scenario, strategy), state.move_to_front(strategy)
    else:
        agrees = _are_outputs_close(run) and not (compare(run).differs or compare(run).find_first("unchecked"))
        if agrees or not _is_seed_dependent(pair, run):
            return run, state
    if pair.reference.mixing_layers and any(call.train for call in scenario.calls):
        recovered = run_scenario(pair, scenario, DrawStrategy(run.strategy.coupling, recover=True))
        if _is_fully_recovered(pair, recovered):
            return recovered, replace(state, strategies=(recovered.strategy, *state.strategies))
    noiseless = _run_without_noise(pair, scenario)
    kinds = {request.kind for observation in noiseless.observations for request in observation.draw_requests}
    if kinds <= {"dropout", "normal"} and compare(noiseless).differs and not _is_seed_dependent(pair, noiseless):
        return noiseless, replace(state, all_matched=False)
    if "dropout" in kinds and not run.strategy.pair_dropouts:
        pair_calls = DropoutPairer(pair).pair_calls
        strategies = [
            strategy._replace(pair_dropouts=pair_calls)
            for strategy in _filter_strategies(run, state.strategies[: 1 if kinds == {"dropout"} else None])
            if not strategy.recover
        ]
        if strategy := _find_strategy(pair, scenario.remove_backward(), strategies):
            return run_scenario(pair, scenario, strategy), replace(state, strategies=(strategy, *state.strategies))
    if scenario.calls[0].update and (steps := _find_differing_steps(pair, run, state)):
        return steps, replace(state, all_matched=False)
    return None


def _find_differing_steps(pair: ModelPair, run: ScenarioResult, state: CouplingState) -> ScenarioResult | None:
    """A wrong update separates all later losses. The steps before them show it, if their draws can be matched."""
    for strategy in _filter_strategies(run, state.strategies):
        candidate = run_scenario(pair, run.scenario, strategy)
        if step_count := _count_close_calls(candidate):
            steps = run_scenario(pair, replace(run.scenario, calls=run.scenario.calls[:step_count]), strategy)
            if compare_scenario(pair, steps).differs:
                return steps
    return None


def _run_without_noise(pair: ModelPair, scenario: Scenario) -> ScenarioResult:
    return run_scenario(pair, scenario, DrawStrategy(Coupling(pair.inputs.seed, suppress_noise=True)))


def _filter_strategies(run: ScenarioResult, strategies: Sequence[DrawStrategy]) -> list[DrawStrategy]:
    """Omit those whose layout applies to none of the port's draws in `run`."""
    ranks = {len(request.shape) for observation in run.actual for request in observation.draw_requests}
    return [
        strategy
        for strategy in strategies
        if (3 in ranks or not strategy.coupling.time_major) and (4 in ranks or not strategy.coupling.channels_last)
    ]


def _find_strategy(pair: ModelPair, scenario: Scenario, strategies: Sequence[DrawStrategy]) -> DrawStrategy | None:
    """The first of `strategies` under which the outputs match."""
    for strategy in strategies:
        run = run_scenario(pair, scenario, strategy)
        if _are_outputs_close(run):
            return strategy
        if strategy.recover and not any(observation.draw_requests for observation in run.expected):
            break  # the reference draws nothing else, so the remaining couplings would give the same result
    return None


def _are_outputs_close(run: ScenarioResult) -> bool:
    return _count_close_calls(run) == len(run.scenario.calls)


def _count_close_calls(run: ScenarioResult) -> int:
    """The number of calls before the first that draws random numbers and whose float outputs are not close."""
    for index, (call, expected, actual) in enumerate(zip(run.scenario.calls, run.expected, run.actual, strict=True)):
        if not (expected.used_global_rng or actual.used_global_rng or (run.strategy.recover and call.train)):
            continue
        for path, y in expected.outputs.items():
            port_y, is_finite = actual.outputs.get(path, y), np.isfinite(y)
            if port_y.shape != y.shape or y.dtype.kind != "f":
                continue
            if not np.allclose(port_y[is_finite], y[is_finite], 0, _MATCH_TOLERANCE * get_max_abs(y[is_finite])):
                return index
    return len(run.scenario.calls)


def _is_seed_dependent(pair: ModelPair, run: ScenarioResult) -> bool:
    """Whether other seeds give other results. This also detects a model that has a generator of its own."""
    coupling = run.strategy.coupling
    for offset in (1, 2) if run.used_global_rng else (1,):
        reseeded = run_scenario(pair, run.scenario, DrawStrategy(replace(coupling, seed=coupling.seed + offset)))
        for before, after in zip(run.observations, reseeded.observations, strict=True):
            new_arrays = after.outputs | after.input_gradients
            for path, array in (before.outputs | before.input_gradients).items():
                if not np.array_equal(array, new_arrays.get(path, ()), equal_nan=True):
                    return True
    return False


def _is_fully_recovered(pair: ModelPair, run: ScenarioResult) -> bool:
    """Whether each of the reference's draws was either recovered from the port or found to be malformed there."""
    site_count = len(pair.reference_profile.sites)
    for call, match, expected in zip(run.scenario.calls, run.site_matches, run.expected, strict=True):
        detected_count = len(match.mixings) + len(match.malformed) + len(match.extra)
        if expected.draw_requests or match.unreadable or (call.train and detected_count < site_count):
            return False
    return True
