"""Statistical tests that the recovered partners come from uniform permutations, independent between calls."""

import functools
import math

import numpy as np

from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.significance import Finding, compute_binomial_tail, compute_paired_p
from parity_tests.methods.distributions import CoefficientDistribution
from parity_tests.methods.recovery import DrawSample


def check_unobserved_count(sample: DrawSample, distribution: CoefficientDistribution) -> Finding:
    """Exact two-sided test of the number of samples with no observed partner: fixed points, or b too small."""
    call_count, n = sample.a.shape
    draw_count = call_count * n
    unobserved_count = int((~sample.has_partner).sum())
    pmf = _compute_fixed_point_pmf(n, call_count)
    fixed_counts = np.arange(len(pmf))
    upper_tail = pmf @ compute_binomial_tail(
        unobserved_count - fixed_counts, draw_count - fixed_counts, distribution.unobserved_rate
    )
    lower_tail = pmf @ compute_binomial_tail(
        draw_count - unobserved_count, draw_count - fixed_counts, 1 - distribution.unobserved_rate
    )
    expected_count = call_count + call_count * (n - 1) * distribution.unobserved_rate
    frequency = Title.OFTEN if unobserved_count > expected_count else Title.RARELY
    if distribution.family == "inner":
        cause: Text = Cause.INNER_R_NEAR_ZERO(frequency=frequency, alpha=distribution.strength)
    elif unobserved_count == 0:
        cause = Cause.DERANGEMENT
    else:
        cause = Cause.FIXED_POINT_RATE(frequency=frequency)
    reason = Reason.UNOBSERVED_PARTNER_COUNT(count=unobserved_count, total=draw_count, expected=expected_count)
    return Finding(min(1.0, 2 * upper_tail, 2 * lower_tail), reason, _detect_regular_pattern(sample) or cause)


def check_permutation_reuse(sample: DrawSample, simulated: DrawSample) -> list[Finding]:
    """Test whether any two calls, or successive calls on average, have too many partners in common."""
    call_count, n = sample.partner.shape
    cause = _detect_regular_pattern(sample) or Cause.PERMUTATION_REUSED
    # Unobserved partners are -1 on one side of the comparison and -2 on the other, so that they never match.
    masked_partners = np.where(sample.has_partner, sample.partner, -2).astype(np.int16)
    match_counts = (sample.partner.astype(np.int16)[:, None] == masked_partners).sum(axis=2, dtype=np.int16)
    max_matches = int(np.triu(match_counts, 1).max())

    def count_excess_matches(draws: DrawSample) -> np.ndarray:
        """Return, for each disjoint pair of successive calls, the number of equal partners minus its expectation."""
        first, second = draws.partner[: call_count // 2 * 2 : 2], draws.partner[1::2]
        both_observed = np.minimum(first, second) >= 0
        return (((first == second) - 1 / max(n - 1, 1)) * both_observed).sum(axis=1)

    return [
        # Two uniform permutations agree at m or more indices with probability at most 1/m!.
        Finding(
            call_count**2 / 2 * math.exp(-math.lgamma(max_matches + 1)),
            Reason.CALLS_SHARE_PARTNERS(count=max_matches),
            cause,
        ),
        Finding(
            compute_paired_p(count_excess_matches(sample), count_excess_matches(simulated)),
            Reason.SUCCESSIVE_CALLS_SHARE_PARTNERS,
            cause,
        ),
    ]


def check_permutation_uniformity(
    sample: DrawSample,
    simulated: DrawSample,
    features: tuple[np.ndarray, np.ndarray],
    distribution: CoefficientDistribution,
) -> list[Finding]:
    pattern = _detect_regular_pattern(sample)
    return [
        Finding(
            compute_paired_p(_compute_cycle_statistics(sample), _compute_cycle_statistics(simulated)),
            Reason.WRONG_CYCLE_LENGTHS,
            pattern or Cause.CYCLE_LENGTHS_BIASED,
        ),
        Finding(
            min(
                1.0,
                2 * compute_paired_p(_compute_index_histograms(sample), _compute_index_histograms(simulated)),
                2 * _compute_locality_p_value(sample, distribution),
            ),
            Reason.PARTNER_DEPENDS_ON_INDEX,
            pattern or Cause.SHUFFLE_BIASED,
        ),
        Finding(
            compute_paired_p(
                _compute_index_correlations(sample, features[0]), _compute_index_correlations(simulated, features[1])
            ),
            Reason.COEFFICIENTS_DEPEND_ON_INDEX,
            Cause.PERMUTATION_SHARES_NUMBERS,
        ),
    ]


def _detect_regular_pattern(sample: DrawSample) -> Text | None:
    """Return the cause if every call's permutation is a roll, a reversal or an involution."""
    n, has_partner, partner = sample.partner.shape[1], sample.has_partner, sample.partner
    if n < 8 or has_partner.sum() < 2 * len(has_partner):
        return None
    indices = np.arange(n)
    offset = (partner - indices) % n
    if ((offset == np.where(has_partner, offset, -1).max(axis=1, keepdims=True)) | ~has_partner).all():
        return Cause.BATCH_ROLLED
    if ((partner == n - 1 - indices) | ~has_partner).all():
        return Cause.BATCH_REVERSED
    partner_of_partner = np.take_along_axis(partner, np.maximum(partner, 0), axis=1)
    if (both_observed := has_partner & (partner_of_partner >= 0)).sum() > 8 and (partner_of_partner == indices)[
        both_observed
    ].all():
        return Cause.INVOLUTION
    return None


def _compute_cycle_statistics(sample: DrawSample) -> np.ndarray:
    """Return, per call, the number of samples that perm², perm³ and perm⁴ fix, the cycle count, and its parity."""
    call_count, n = sample.partner.shape
    indices = np.arange(n)
    # Index n is an absorbing state for the samples whose partner is unobserved.
    successor = np.column_stack([np.where(sample.has_partner, sample.partner, n), np.full(call_count, n)])
    position, short_cycle_counts = successor, []
    for _ in range(3):
        position = np.take_along_axis(successor, position, axis=1)
        short_cycle_counts.append((position[:, :n] == indices).sum(axis=1))
    min_index = np.tile(np.append(indices, -1), (call_count, 1))
    for _ in range(n.bit_length()):  # pointer doubling finds the minimum index on each sample's cycle
        min_index = np.minimum(min_index, np.take_along_axis(min_index, successor, axis=1))
        successor = np.take_along_axis(successor, successor, axis=1)
    cycle_count = (min_index[:, :n] == indices).sum(axis=1)
    return np.column_stack([*short_cycle_counts, cycle_count, (cycle_count + (~sample.has_partner).sum(axis=1)) % 2])


def _compute_index_histograms(sample: DrawSample) -> np.ndarray:
    """Return, per call, histograms of (index, partner) by block and parity, of offsets, and of adjacent differences."""
    has_partner, partner = sample.has_partner, sample.partner
    call_count, n = partner.shape
    indices = np.arange(n)
    adjacent_difference = np.where(
        has_partner & np.roll(has_partner, 1, axis=1), (partner - np.roll(partner, 1, axis=1)) % n, -1
    )
    # Each entry is (the bin of each sample, the bin count). Bin -1 excludes the sample.
    binnings = [
        (indices * block_count // n * block_count + partner * block_count // n, block_count**2)
        for block_count in (2, 4, 8)
    ]
    binnings += [
        ((partner - indices) % n, n),
        (partner > indices, 2),
        ((partner + indices) % 2, 2),
        (adjacent_difference, n),
    ]
    binnings += [
        (np.where(adjacent_difference >= 0, adjacent_difference == np.roll(adjacent_difference, 1, axis=1), -1), 2)
    ]
    call_index = np.arange(call_count)[:, None]
    return np.hstack(
        [
            np.bincount(
                (call_index * bin_count + bin_index)[has_partner & (bin_index >= 0)], minlength=call_count * bin_count
            ).reshape(call_count, bin_count)
            for bin_index, bin_count in binnings
        ]
    )


def _compute_locality_p_value(sample: DrawSample, distribution: CoefficientDistribution) -> float:
    """Test the number of partners within n / 4 of their sample, by Chatterjee's bound for sums over a permutation.

    Unlike the paired tests, this has power with only a few calls on large batches.
    """
    call_count, n = sample.partner.shape
    indices = np.arange(n)
    is_near = (abs(indices[:, None] - indices) < n / 4) & (indices[:, None] != indices)
    expected_count = call_count * is_near.sum() / n
    deviation = abs((is_near[indices, sample.partner] & sample.has_partner).sum() - expected_count)
    return (
        2 * math.exp(-(deviation**2) / (4 * expected_count + 2 * deviation))
        if deviation and not distribution.detection_limit
        else 1.0
    )


def _compute_index_correlations(sample: DrawSample, features: np.ndarray) -> np.ndarray:
    """Return, per call, the sums of products of a sample's features, its partner's, and cosines of their indices."""
    n = sample.partner.shape[1]
    sample_features = np.nan_to_num(features)
    partner_features = (
        np.take_along_axis(sample_features, sample.partner[..., None], axis=1) * sample.has_partner[..., None]
    )
    products = [sample_features * partner_features]
    # The second harmonic detects a sort by r: the sign of r is unobservable, so the largest |r| lie at both ends.
    for cosine in np.cos(np.pi * np.outer((1, 2), np.arange(n) + 0.5) / n):
        products += [
            sample_features * cosine[:, None],
            sample_features * cosine[sample.partner][..., None],
            partner_features * cosine[:, None],
        ]
    return np.stack([product.sum(axis=1) for product in products], -1)


@functools.cache
def _compute_fixed_point_pmf(n: int, call_count: int) -> np.ndarray:
    """Return the PMF of the total number of fixed points in `call_count` uniform permutations of `n` elements."""
    inverse_factorials = np.cumprod([1.0, *(1 / np.arange(1, n + 1))])
    derangement_probabilities = np.cumsum(inverse_factorials * (-1.0) ** np.arange(n + 1))
    single_call_pmf = (inverse_factorials * derangement_probabilities[::-1])[:40]
    total_pmf = np.ones(1)
    for _ in range(call_count):
        total_pmf = np.convolve(total_pmf, single_call_pmf)[: 2 * call_count + 100]  # the truncated mass is below 1e-60
    return total_pmf
