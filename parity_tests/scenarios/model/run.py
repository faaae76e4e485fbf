"""Runs one scenario in both models."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from parity_tests.backends.execution import run_model
from parity_tests.backends.patching.draws import Coupling, DropoutPairing
from parity_tests.backends.records import LayerHook, ModelCall, Observation, RunOptions
from parity_tests.comparison.messages import Text
from parity_tests.methods.site_detection import SiteFinder, SiteMatch, match_sites
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.states import StatePair


@dataclass(frozen=True)
class Scenario:
    """Calls that both models make in order, from equal states."""

    states: StatePair
    calls: Sequence[ModelCall]
    optional: bool = False  # the values that we chose may be outside the reference's numerical range
    workaround: Text | None = None  # suggested if only the port raises; without one, its exception propagates
    title: Text | None = None  # if set, the calls are reported as one row when all agree
    activation_scale: float = 1.0
    is_resized: bool = False  # the samples have another shape than the user gave
    has_user_weights: bool = False

    def remove_backward(self) -> "Scenario":
        """A training step keeps its backward pass, which the update needs."""
        return replace(self, calls=[replace(call, backward=call.update) for call in self.calls])


class DrawStrategy(NamedTuple):
    """How the two models get the same random numbers."""

    coupling: Coupling
    recover: bool = False  # the port runs first, and the reference replays the MixFeat draws recovered from it
    pair_dropouts: Callable[[Coupling, Sequence[ModelCall]], tuple[DropoutPairing, ...]] | None = None


@dataclass(frozen=True, eq=False)
class ScenarioResult:
    """What the reference (`expected`) and the port (`actual`) did in each call of a scenario."""

    scenario: Scenario
    strategy: DrawStrategy
    reference_options: RunOptions  # to run the reference again with the same draws
    expected: tuple[Observation, ...]
    actual: tuple[Observation, ...]
    site_matches: tuple[SiteMatch, ...]  # for each call, if the draws were recovered

    @property
    def observations(self) -> tuple[Observation, ...]:
        return self.expected + self.actual

    @property
    def used_global_rng(self) -> bool:
        return any(observation.used_global_rng for observation in self.observations)

    @property
    def max_scalar_draw_count(self) -> int:
        """The most single uniforms that either model drew in one call."""
        return max(
            sum(request.is_scalar_uniform for request in observation.draw_requests) for observation in self.observations
        )


def run_scenario(
    pair: ModelPair,
    scenario: Scenario,
    strategy: DrawStrategy,
    record: bool = False,
    layer_hook: LayerHook | None = None,
) -> ScenarioResult:
    """`record` keeps each layer's activations. `layer_hook` applies to the port, unless the draws are recovered."""
    states, calls = scenario.states, scenario.calls
    coupling = strategy.coupling
    if strategy.pair_dropouts:
        coupling = replace(coupling, dropout_pairings=strategy.pair_dropouts(coupling, calls))
    options = RunOptions(coupling, pair.weight_map.layer_pairs, record, output_layouts=pair.output_layouts)
    if not strategy.recover:
        expected = run_model(pair.reference, states.reference, calls, options)
        actual = run_model(pair.port, states.port, calls, replace(options, layer_hook=layer_hook))
        return ScenarioResult(scenario, strategy, options, expected, actual, ())
    batch_size = len(calls[0].args[0])
    port_options = replace(options, create_site_detector=functools.partial(SiteFinder, batch_size))
    actual = run_model(pair.port, states.port, calls, port_options)
    sites = pair.reference_profile.sites
    site_matches = tuple(
        match_sites(sites if call.train else [], observation.sites)
        for call, observation in zip(calls, actual, strict=True)
    )
    options = replace(options, site_draws=[match.get_site_draws(len(sites), batch_size) for match in site_matches])
    expected = run_model(pair.reference, states.reference, calls, options)
    return ScenarioResult(scenario, strategy, options, expected, actual, site_matches)
