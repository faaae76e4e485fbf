"""Statistical tests of recovered draws: every sample is mixed, and the draws are independent and as specified."""

import itertools
import math
from collections.abc import Callable

import numpy as np
from scipy import special

from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result
from parity_tests.comparison.significance import Finding, compute_binomial_tail, compute_paired_p, evaluate_findings
from parity_tests.comparison.tolerances import FLOAT32_EPS
from parity_tests.methods.distributions import CoefficientDistribution
from parity_tests.methods.goodness_of_fit import check_coefficient_distribution, check_coefficient_precision
from parity_tests.methods.permutation_checks import (
    check_permutation_reuse,
    check_permutation_uniformity,
    check_unobserved_count,
)
from parity_tests.methods.recovery import DrawSample


def check_sampler(sample: DrawSample, distribution: CoefficientDistribution, rng: np.random.Generator) -> list[Result]:
    """Run the stages in order until one fails, because their diagnoses assume that earlier stages passed."""
    simulated = DrawSample.from_simulation(distribution, rng, sample.a.shape)
    features = _compute_features(sample, distribution), _compute_features(simulated, distribution)
    stages = {
        Title.ALL_SAMPLES_MIXED: lambda: _check_all_samples_mixed(sample, distribution),
        Title.INDEPENDENT_ACROSS_CALLS: lambda: _check_independence_across_calls(
            sample, simulated, distribution, *features
        ),
        Title.INDEPENDENT_ACROSS_SAMPLES: lambda: _check_independence_across_samples(sample, distribution, *features),
        Title.COEFFICIENT_DISTRIBUTION: lambda: check_coefficient_distribution(sample, distribution),
        Title.COEFFICIENT_PRECISION: lambda: [check_coefficient_precision(sample, distribution)],
        Title.UNIFORM_PERMUTATION: lambda: [
            check_unobserved_count(sample, distribution),
            *check_permutation_uniformity(sample, simulated, features, distribution),
        ],
    }
    results: list[Result] = []
    for title, run_stage in stages.items():
        if all(result.agrees for result in results):
            results.append(evaluate_findings(title, sample.a.size, run_stage()))
        else:
            results.append(Result(title, "skipped", reason=Reason.DEPENDS_ON_EARLIER_CHECKS))
    return results


def _check_all_samples_mixed(sample: DrawSample, distribution: CoefficientDistribution) -> list[Finding]:
    is_unchanged = (sample.a == 0) & (sample.b == 0)
    call_count, n = is_unchanged.shape
    unchanged_call_count = int(is_unchanged.all(axis=1).sum())
    if n == 1:
        cause: Text = Cause.BATCH_OF_ONE_UNCHANGED
    elif unchanged_call_count == call_count:
        cause = Cause.RETURNS_INPUT
    elif unchanged_call_count * n > 0.8 * is_unchanged.sum():
        mixed_fraction = 1 - unchanged_call_count / call_count
        cause = Cause.MIXES_IN_SOME_CALLS(fraction=mixed_fraction)
    elif not sample.has_partner.any():
        cause = Cause.NO_PARTNER
    elif distribution.is_planar and np.allclose(sample.a, -sample.b, 1e-3, 1e-5):
        cause = Cause.ZERO_SUM
    else:
        cause = Cause.SOME_SAMPLES_UNMIXED
    # If a = -b, a fixed point is correctly unchanged, so only an excess of unobserved partners indicates a fault.
    # Otherwise a sample is unchanged only if 1 + a + b rounds to 1, and the density of a + b at 0 is below 10/σ.
    unobserved_count = int((~sample.has_partner).sum())
    if distribution.is_planar:
        p = float(compute_binomial_tail(is_unchanged.sum(), unobserved_count, 80 * FLOAT32_EPS / distribution.strength))
    else:
        p = check_unobserved_count(sample, distribution).p_value if unchanged_call_count and n > 1 else 1.0
    findings = [Finding(p, Reason.SAMPLES_UNCHANGED(count=is_unchanged.sum(), total=is_unchanged.size), cause)]
    if not sample.has_partner.any():
        p = check_unobserved_count(sample, distribution).p_value
        findings.append(Finding(p, Reason.NO_OBSERVED_PARTNER, cause))
    return findings


def _compute_features(sample: DrawSample, distribution: CoefficientDistribution) -> np.ndarray:
    """Return bounded, nearly zero-mean statistics of each draw along a new last axis; NaN where it is unobserved."""
    angle = np.arctan2(sample.b, sample.a)
    harmonics = [trig_function(frequency * angle) for frequency in (1, 2) for trig_function in (np.cos, np.sin)]
    features = [distribution.compute_quantile(sample.a, sample.b) - 0.5]
    if distribution.family != "inner":
        radius = distribution.compute_radius(sample.a, sample.b) / distribution.strength
        squared_radius = np.minimum(radius**2 / distribution.degrees_of_freedom, 16)
        features += [squared_radius - 1, *(harmonics if distribution.is_planar else [np.sign(sample.b)])]
    return np.where(sample.has_partner[..., None], np.stack(features, -1), np.nan)


def _compute_dependence_p_value(
    statistic: Callable[[np.ndarray], np.ndarray], features: np.ndarray, simulated_features: np.ndarray
) -> float:
    # The maximum of two p-values is a valid p-value. The second prevents a wrong marginal from counting as dependence.
    mean = np.nansum(features, (0, 1)) / np.maximum(np.isfinite(features).sum((0, 1)), 1)
    expected = statistic(np.nan_to_num(simulated_features))
    return max(compute_paired_p(statistic(np.nan_to_num(features - centre)), expected) for centre in (0, mean))


def _count_repeats(sample: DrawSample) -> tuple[int, int, int]:
    """Return the number of draws that float32 can distinguish, and their repeats within calls and between calls."""
    max_abs_b = abs(sample.b).max()
    # Correct draws can be concentrated at either end of the range, so both ends are excluded.
    is_distinguishable = (abs(sample.b) > 0.01 * max_abs_b) & (abs(sample.b) < 0.99 * max_abs_b)
    keys = abs(sample.a + sample.b) + 1j * abs(sample.b)
    draw_count = int(is_distinguishable.sum())
    unique_per_call = sum(len(np.unique(row[mask])) for row, mask in zip(keys, is_distinguishable, strict=True))
    unique_overall = len(np.unique(keys[is_distinguishable]))
    return draw_count, draw_count - unique_per_call, unique_per_call - unique_overall


def _compute_repeat_p_value(repeat_count: int, draw_count: int) -> float:
    # The probability that a float32 draw equals an earlier one is far below 0.02.
    return float(compute_binomial_tail(repeat_count, draw_count, min(0.02, draw_count * 1e-5)))


def _compute_autocorrelation_p_value(sample: DrawSample, distribution: CoefficientDistribution) -> float:
    """Likelihood-ratio test for autocorrelation, between successive calls, of normals with unobservable signs.

    For independent draws the ratio has mean 1, so by Markov's inequality its reciprocal is a p-value.
    """

    def compute_p_value(quantiles: np.ndarray) -> float:
        z = special.ndtri(0.5 + 0.5 * quantiles.clip(0, 1 - 1e-12))
        both_observed = sample.has_partner[:-1] & sample.has_partner[1:]
        x, y, rho = z[:-1][both_observed], z[1:][both_observed], np.array([[0.25], [0.4], [0.7]])
        cross_term, residual_variance = rho * x * y / (1 - rho**2), 1 - rho**2
        log_ratios = (
            np.logaddexp(cross_term, -cross_term)
            - rho**2 * (x**2 + y**2) / (2 * residual_variance)
            - np.log(2 * np.sqrt(residual_variance))
        )
        return len(rho) * math.exp(-max(0.0, log_ratios.sum(axis=1).max()))

    # The maximum of two p-values is a valid p-value. The second prevents a wrong marginal from counting as dependence.
    quantiles = distribution.compute_quantile(sample.a, sample.b)
    ranks = np.zeros(quantiles.shape)
    tie_breaker = np.random.default_rng(0).permutation(sample.has_partner.sum())
    order = np.lexsort((tie_breaker, quantiles[sample.has_partner]))
    ranks[sample.has_partner] = order.argsort() / max(len(order), 1)
    return min(1.0, max(compute_p_value(quantiles), compute_p_value(ranks)))


def _check_batch_centring(sample: DrawSample, distribution: CoefficientDistribution) -> Finding:
    """Test, for batch sizes 2 to 8, whether a batch's r sum to 0 under some assignment of their unobservable signs."""
    n = sample.a.shape[1]
    if distribution.family not in ("polar", "line") or not 2 <= n <= 8:
        return Finding(1.0)
    radii = distribution.compute_radius(sample.a, sample.b)[sample.has_partner.all(axis=1)]
    signs = np.array(list(itertools.product((1, -1), repeat=n)))
    tolerance = 8 * n * FLOAT32_EPS * max(1.0, distribution.strength)
    centred_count = int((abs(radii @ signs.T).min(axis=1) < tolerance).sum())
    # Each signed sum has a density below 1/σ.
    p = float(
        compute_binomial_tail(centred_count, len(radii), min(1.0, len(signs) * tolerance / distribution.strength))
    )
    cause: Text = Cause.R_CENTERED_ON_BATCH
    if centred_count and np.ptp(radii, axis=1).max() < tolerance and n > 2:
        cause = Cause.ONE_DRAW_PER_BATCH(names=["r"])
    return Finding(p, Reason.R_SUMS_TO_ZERO(count=centred_count, total=len(radii)), cause)


def _check_independence_across_calls(
    sample: DrawSample,
    simulated: DrawSample,
    distribution: CoefficientDistribution,
    features: np.ndarray,
    simulated_features: np.ndarray,
) -> list[Finding]:
    draw_count, repeats_within_calls, repeats_between_calls = _count_repeats(sample)

    def compute_successive_correlation(values: np.ndarray) -> np.ndarray:
        return (values[: len(values) // 2 * 2 : 2] * values[1::2]).sum(axis=1)

    return [
        Finding(
            _compute_repeat_p_value(repeats_between_calls, draw_count - repeats_within_calls),
            Reason.DRAWS_REPEAT_ACROSS_CALLS(count=repeats_between_calls, total=draw_count),
            Cause.DRAWS_REUSED,
        ),
        *check_permutation_reuse(sample, simulated),
        Finding(
            _compute_autocorrelation_p_value(sample, distribution),
            Reason.MAGNITUDES_AUTOCORRELATED,
            Cause.DRAWS_PARTLY_KEPT,
        ),
        Finding(
            _compute_dependence_p_value(compute_successive_correlation, features, simulated_features),
            Reason.DRAWS_AUTOCORRELATED,
            Cause.DRAWS_KEPT,
        ),
    ]


def _check_independence_across_samples(
    sample: DrawSample, distribution: CoefficientDistribution, features: np.ndarray, simulated_features: np.ndarray
) -> list[Finding]:
    draw_count, repeats_within_calls, _ = _count_repeats(sample)
    has_several_draws = sample.has_partner.sum(axis=1) > 1
    spread = np.ones((1, 2))
    if has_several_draws.any():
        spread = np.nanmax(features[has_several_draws], axis=1) - np.nanmin(features[has_several_draws], axis=1)
    is_constant = np.median(spread, axis=0) < 1e-3
    shared_variables = ["r"] if is_constant[0] else []
    if distribution.is_planar and is_constant[-2:].all():
        shared_variables.append("θ")
    if shared_variables:
        cause: Text = Cause.ONE_DRAW_PER_BATCH(names=[Title.DRAW] if distribution.family == "iid" else shared_variables)
    else:
        cause = Cause.DRAWS_DEPENDENT_IN_BATCH

    def compute_batch_correlation(values: np.ndarray) -> np.ndarray:
        pairwise_sums = values.sum(axis=1) ** 2 - (values**2).sum(axis=1)
        lagged_sums = [
            (values * np.roll(values, lag, axis=1)).sum(axis=1) for lag in (1, 2, max(1, values.shape[1] // 2))
        ]
        return np.stack([pairwise_sums, *lagged_sums, (values * values[:, ::-1]).sum(axis=1)], -1)

    return [
        Finding(
            _compute_repeat_p_value(repeats_within_calls, draw_count),
            Reason.DRAWS_REPEAT_IN_BATCH(count=repeats_within_calls, total=draw_count),
            cause,
        ),
        Finding(
            _compute_dependence_p_value(compute_batch_correlation, features, simulated_features),
            Reason.DRAWS_CORRELATED_IN_BATCH,
            cause,
        ),
        _check_batch_centring(sample, distribution),
    ]
