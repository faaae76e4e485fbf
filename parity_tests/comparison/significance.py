"""Statistical tests whose p-values are exact or upper bounds, so that the false-alarm rate is guaranteed.

A verification makes at most MAX_TEST_COUNT tests, each at the level FALSE_ALARM_RATE / MAX_TEST_COUNT (Bonferroni).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from parity_tests.comparison.codes import Cause, Reason
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result

FALSE_ALARM_RATE = 1e-6
MAX_TEST_COUNT = 1000
SIGNIFICANCE_LEVEL = FALSE_ALARM_RATE / MAX_TEST_COUNT


@dataclass(frozen=True)
class Finding:
    """The outcome of one hypothesis test. `reason` and `cause` are reported if it is significant."""

    p_value: float
    reason: Text = ""
    cause: Text | None = None

    @property
    def is_significant(self) -> bool:
        return not self.p_value >= SIGNIFICANCE_LEVEL  # NaN is significant too


def evaluate_findings(title: Text, draw_count: int, findings: Iterable[Finding]) -> Result:
    """One result, with the reason of the first significant finding."""
    for finding in findings:
        if finding.is_significant:
            code = Reason.SIGNIFICANT if finding.p_value > 1e-300 else Reason.SIGNIFICANT_BEYOND_RANGE
            reason = code(reason=finding.reason, p_value=finding.p_value)
            return Result(title, "differs", draw_count, reason=reason, cause=finding.cause)
    return Result(title, "agrees", draw_count)


def compute_binomial_tail(count: ArrayLike, trials: ArrayLike, rate: ArrayLike) -> np.ndarray:
    """P(Binomial(trials, rate) ≥ count)."""
    count, trials = np.asarray(count), np.asarray(trials)
    tail = special.betainc(np.maximum(count, 1), np.maximum(trials - count + 1, 1), rate)
    return np.where(count <= 0, 1.0, np.where(count > trials, 0.0, tail))


def compute_binomial_p(counts: ArrayLike, trials: int, rate: ArrayLike) -> float:
    """The two-sided p-value of the least likely of `counts`, with Bonferroni's correction."""
    counts = np.asarray(counts)
    upper_tails = compute_binomial_tail(counts, trials, rate)
    lower_tails = compute_binomial_tail(trials - counts, trials, 1 - np.asarray(rate))
    return min(1.0, 2 * counts.size * float(np.minimum(upper_tails, lower_tails).min()))


def compute_chi_square_p(total: float, degrees: int) -> float:
    """The two-sided p-value of a sum of `degrees` squared standard normals."""
    return 2 * float(min(special.chdtr(degrees, total), special.chdtrc(degrees, total))) if degrees else 1.0


def compute_ks_distance(u: np.ndarray) -> float:
    """The Kolmogorov-Smirnov distance between the sample `u` and U(0, 1)."""
    gaps = np.sort(u, axis=None) - (np.arange(u.size) + 0.5) / u.size
    return float(abs(gaps).max()) + 0.5 / u.size if u.size else 0.0


def compute_uniformity_p(u: np.ndarray) -> float:
    """The Dvoretzky-Kiefer-Wolfowitz bound, combined with counts in the tails, where that bound has little power."""
    dkw_bound = 2 * math.exp(-2 * u.size * compute_ks_distance(u) ** 2)
    rates = np.geomspace(0.03, 0.0003, 13)
    counts = [[(u < rate).sum() for rate in rates], [(u > 1 - rate).sum() for rate in rates]]
    return min(1.0, 2 * dkw_bound, 2 * compute_binomial_p(counts, u.size, rates))


def compute_two_sample_p(first: np.ndarray, second: np.ndarray) -> float:
    """The Kolmogorov-Smirnov test for two samples of equal size n, by Gnedenko and Korolyuk's exact one-sided tail.

    That tail is C(2n, n - k) / C(2n, n) for a distance of k / n. Ties only make the test conservative.
    """
    n, pooled = len(first), np.concatenate([first, second])
    first_counts, second_counts = (np.searchsorted(np.sort(values), pooled, "right") for values in (first, second))
    k = int(abs(first_counts - second_counts).max())
    return min(1.0, 2 * math.exp(2 * math.lgamma(n + 1) - math.lgamma(n - k + 1) - math.lgamma(n + k + 1)))


def compute_paired_p(actual: np.ndarray, simulated: np.ndarray) -> float:
    """Test that the statistics of independent calls (one a row) are distributed as those of as many simulated calls.

    If so, each difference is symmetric about 0, whatever the statistic, and Hoeffding's inequality bounds the sum.
    """
    differences = (actual.astype(np.float64) - simulated).reshape(len(actual), math.prod(actual.shape[1:]))
    sum_of_squares = (differences**2).sum(axis=0)
    t_squared = differences.sum(axis=0) ** 2 / np.where(sum_of_squares > 0, sum_of_squares, 1)
    return min(1.0, 2 * t_squared.size * math.exp(-t_squared.max() / 2))


def compute_neighbor_p(noise: np.ndarray, median: float, axis: int) -> float:
    """Test that adjacent elements along `axis` are on the same side of the true `median` half of the time."""
    noise = np.moveaxis(noise, axis, 0)
    even, odd = noise[: len(noise) // 2 * 2 : 2], noise[1::2]
    match_count, fraction_above = ((even > median) == (odd > median)).sum(), (noise > median).mean()
    # The maximum of two p-values is a p-value. The second rate keeps a wrong median from being reported as dependence.
    rates = 0.5, fraction_above**2 + (1 - fraction_above) ** 2
    return max(compute_binomial_p(match_count, even.size, rate) for rate in rates)


def check_call_independence(noise: np.ndarray, median: float) -> list[Finding]:
    """For continuous noise with many values in each call, and the calls along the first axis."""
    repeat_count = len(noise) - len({call.tobytes() for call in noise})
    return [
        Finding(
            0.0 if repeat_count else 1.0,
            Reason.NOISE_REPEATS(repeat_count=repeat_count, call_count=len(noise)),
            Cause.NOISE_REUSED,
        ),
        Finding(compute_neighbor_p(noise, median, 0), Reason.CALLS_CORRELATED, Cause.NOISE_DEPENDS_ON_LAST_CALL),
    ]


def diagnose_sigma(measured: float, sigma: float) -> Text:
    """The likely cause of a wrong standard deviation."""
    if math.isclose(measured, sigma**2, rel_tol=0.03):
        return Cause.VARIANCE_USED_AS_SIGMA(measured=measured, sigma=sigma)
    if math.isclose(measured, math.sqrt(sigma), rel_tol=0.03):
        return Cause.SIGMA_USED_AS_VARIANCE(measured=measured, sigma=sigma)
    return Cause.WRONG_SIGMA(measured=measured, sigma=sigma)
