"""Checks that a port has the reference's MixFeat sites, and draws correctly at each."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity_tests.backends.execution import run_model
from parity_tests.backends.records import INPUT_LAYER, MixingSite, RunOptions
from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, merge_results
from parity_tests.errors import CouldNotCheck
from parity_tests.methods.distributions import CoefficientDistribution, get_distribution
from parity_tests.methods.recovery import DrawSample, MixingDraws
from parity_tests.methods.sampler_checks import check_sampler
from parity_tests.methods.site_detection import SiteFinder, match_sites
from parity_tests.scenarios.model.comparison import ScenarioComparison
from parity_tests.scenarios.model.pair import ModelPair

_METHOD_BY_CLASS_NAME = {
    "MixFeat": "mixfeat",
    "IIDMixFeat": "iid-mixfeat",
    "MixFeat1D": "1d-mixfeat",
    "InnerMixFeat": "inner-mixfeat",
}
_DRAWS_PER_SITE = 256
_MIN_SHARED_DRAW_COUNT = 48  # equal draws at two sites, from which they count as shared
_MAX_POOLED_CALLS = 1024
DrawsBySite = dict[int, list[MixingDraws]]  # by the index of the reference's site, with one item for each step


def check_sites(pair: ModelPair, comparison: ScenarioComparison) -> Iterator[Result]:
    run = comparison.run
    if run.strategy.recover:
        yield from _check_recovered_sites(pair, comparison)
    elif (
        count := max(len(observation.sites) for observation in run.expected)
    ) and not run.strategy.coupling.suppress_noise:
        yield Result(Title.SITES, "agrees", count, reason=Reason.SITES_SHARE_NUMBERS)


def _check_recovered_sites(pair: ModelPair, comparison: ScenarioComparison) -> Iterator[Result]:
    """The port used its own draws, so their locations and distributions are checked over several more steps."""
    run, sites = comparison.run, pair.reference_profile.sites
    call = replace(next(call for call in run.scenario.calls if call.train), backward=False, update=False)
    batch_size = len(call.args[0])
    create_detector = functools.partial(SiteFinder, batch_size)
    options = RunOptions(run.strategy.coupling, pair.weight_map.layer_pairs, create_site_detector=create_detector)
    calls = [call] * max(8, _DRAWS_PER_SITE // batch_size)
    steps = [
        match_sites(sites, observation.sites)
        for observation in run_model(pair.port, run.scenario.states.port, calls, options)
    ]
    locations = [_describe_location(pair, site) for site in sites]
    malformed = {index: cause for step in steps for index, cause in step.malformed.items()}
    well_formed = [index for index in range(len(sites)) if index not in malformed]
    present = [index for index in well_formed if any(index in step.mixings for step in steps)]
    missing = [sites[index] for index in well_formed if index not in present]
    extra = steps[0].extra if missing or comparison.differs else []
    if len(missing) == len(sites) and not extra:
        yield Result(Title.SITES, "differs", reason=Reason.ALL_SITES_MISSING(count=len(sites)), cause=Cause.NO_MIXFEAT)
        return
    yield from _check_locations(pair, missing, extra, len(steps))
    for index in sorted(malformed):
        yield Result(Title.SITE(location=locations[index]), "differs", reason=Reason.NOT_EQ_1, cause=malformed[index])
    if present:
        yield Result(Title.SITES, "agrees", len(present), reason=Reason.DRAWS_RECOVERED)
        zeros = np.zeros(batch_size)
        identity = MixingDraws(zeros, zeros, np.arange(batch_size), zeros.astype(bool))
        draws = {index: [step.mixings.get(index, identity) for step in steps] for index in present}
        independence = _check_site_independence(draws, locations)
        yield independence
        layers = pair.reference.mixing_layers
        distributions = {index: _get_layer_distribution(layers[sites[index].name]) for index in present}
        yield from _check_draw_distributions(draws, distributions, locations, can_pool=independence.agrees)


def _check_locations(
    pair: ModelPair, missing: Sequence[MixingSite], extra: Sequence[MixingSite], step_count: int
) -> Iterator[Result]:
    """As many of the last missing sites as possible count as moved to the first extra ones."""
    moved_count = min(len(missing), len(extra))
    destinations = [*[None] * (len(missing) - moved_count), *extra[:moved_count]]
    for site, destination in zip(missing, destinations, strict=True):
        location = _describe_location(pair, site)
        cause = Cause.SITE_MISSING(location=location)
        if destination is not None:
            cause = Cause.SITE_MISPLACED(actual=_describe_location(pair, destination), expected=location)
            crossed_layers = {site.after, site.before} & {destination.before, destination.after} - {None, INPUT_LAYER}
            if any(pair.reference.layers[str(name)].kind == "conv" for name in crossed_layers):
                cause = Cause.SITE_COMMUTES(cause=cause)
        yield Result(Title.SITE(location=location), "differs", reason=Reason.NEVER_MIXES(count=step_count), cause=cause)
    for site in extra[moved_count:]:
        location = _describe_location(pair, site)
        cause = Cause.EXTRA_SITE(location=location)
        yield Result(Title.SITE(location=location), "differs", reason=Reason.NOT_IN_REFERENCE, cause=cause)


def _describe_location(pair: ModelPair, site: MixingSite) -> Text:
    def describe_layer(reference_layer: str) -> Text:
        port_layer = pair.weight_map.find_port_layer(reference_layer)
        return reference_layer if port_layer is None else pair.weight_map.describe_layer(port_layer)

    if site.after == INPUT_LAYER:
        return Title.ON_THE_INPUT
    is_named_after_next_layer = site.name.rpartition(".")[2].startswith("before")  # as in our blocks
    if site.after and not is_named_after_next_layer:
        return Title.AFTER_LAYER(layer=describe_layer(site.after))
    return (
        Title.BEFORE_LAYER(layer=describe_layer(site.before)) if site.before else site.name or Title.BETWEEN_OPERATIONS
    )


def _check_site_independence(draws: DrawsBySite, locations: Sequence[Text]) -> Result:
    """Continuous draws do not coincide by chance, nor do whole permutations over several steps."""
    features = {index: _extract_draw_features(mixings) for index, mixings in draws.items()}
    count = sum(len(mixing.a) for mixings in draws.values() for mixing in mixings)
    for first, second in itertools.combinations(draws, 2):
        gaps = {name: abs(values - features[second][name]) for name, values in features[first].items()}
        shared = [
            name
            for name, gap in gaps.items()
            if np.isfinite(gap).sum() >= _MIN_SHARED_DRAW_COUNT and np.nanmax(gap) < 1e-4
        ]
        if shared:
            reason = Reason.SITES_SHARE_DRAWS(first=locations[first], second=locations[second])
            cause = Cause.DRAWS_SHARED_BETWEEN_SITES(draws=shared)
            return Result(Title.SITE_INDEPENDENCE, "differs", count, reason=reason, cause=cause)
    return Result(Title.SITE_INDEPENDENCE, "agrees", count)


def _extract_draw_features(mixings: Sequence[MixingDraws]) -> dict[Text, np.ndarray]:
    """|r|, θ and the partner of each sample over all steps, or NaN where they cannot be recovered."""
    a, b, perm, _ = (np.concatenate(column) for column in zip(*mixings, strict=True))
    has_partner = abs(b) > 1e-3
    angle = np.arctan(a / np.where(has_partner, b, 1))
    features: dict[Text, np.ndarray] = {"r": np.hypot(a, b), "θ": np.where(abs(a + b) > 1e-6, angle, np.nan)}
    if len(mixings[0].a) > 2:  # in a batch of 2, a partner is always the other sample
        features[Title.PERMUTATION] = perm
    return {name: np.where(has_partner, values, np.nan) for name, values in features.items()}


def _check_draw_distributions(
    draws: DrawsBySite, distributions: Mapping[int, CoefficientDistribution], locations: Sequence[Text], can_pool: bool
) -> Iterator[Result]:
    """Test each site alone, to name an outlier, and all sites of one distribution pooled, for more power."""
    rng, indices_by_distribution = np.random.default_rng(0), defaultdict(list)
    for index, distribution in distributions.items():
        indices_by_distribution[distribution].append(index)

    def check_draws(title: Text, mixings: list[MixingDraws], distribution: CoefficientDistribution) -> Result:
        results = check_sampler(DrawSample.from_mixings(mixings, distribution), distribution, rng)
        if failure := next((result for result in results if result.differs), None):
            return replace(failure, title=title, reason=Reason.IN_CHECK(check=failure.title, reason=failure.reason))
        return results[0]

    for distribution, indices in indices_by_distribution.items():
        site_results = [check_draws(Title.SITE_DRAWS(location=locations[i]), draws[i], distribution) for i in indices]
        failures = [result for result in site_results if result.differs]
        if not can_pool or 0 < len(failures) <= len(indices) / 2:
            yield from failures
            continue
        in_call_order = [mixing for step in zip(*(draws[index] for index in indices), strict=True) for mixing in step]
        pooled = check_draws(Title.ALL_SITE_DRAWS, in_call_order[:_MAX_POOLED_CALLS], distribution)
        yield from [pooled] if pooled.differs else failures or [merge_results(Title.ALL_SITE_DRAWS, site_results)]


def _get_layer_distribution(layer: object) -> CoefficientDistribution:
    if (class_name := type(layer).__name__) not in _METHOD_BY_CLASS_NAME:
        raise CouldNotCheck(f"The distribution of a {class_name}'s draws is not known, so it cannot be tested.")
    sigma, alpha = getattr(layer, "sigma", None), getattr(layer, "alpha", None)
    return get_distribution(_METHOD_BY_CLASS_NAME[class_name], sigma, alpha)
