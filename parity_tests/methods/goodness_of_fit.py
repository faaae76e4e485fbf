"""Goodness-of-fit tests of the recovered coefficients (a, b), and diagnosis of a distribution that fails them."""

import math

import numpy as np
from scipy import special

from parity_tests.comparison.codes import Cause, Reason
from parity_tests.comparison.messages import Text
from parity_tests.comparison.significance import (
    Finding,
    compute_binomial_p,
    compute_binomial_tail,
    compute_chi_square_p,
    compute_uniformity_p,
    diagnose_sigma,
)
from parity_tests.comparison.tolerances import FLOAT32_EPS
from parity_tests.methods.distributions import CoefficientDistribution
from parity_tests.methods.recovery import DrawSample

_CAUSE_BY_FAMILY = {
    "polar": Cause.POLAR_FAMILY,
    "iid": Cause.IID_FAMILY,
    "line": Cause.LINE_FAMILY,
}
_RADIAL_BIN_COUNT = 6


def check_coefficient_distribution(sample: DrawSample, distribution: CoefficientDistribution) -> list[Finding]:
    a, b = sample.a[sample.has_partner], sample.b[sample.has_partner]
    findings = _check_observed_draws(a, b, distribution)
    if any(finding.is_significant for finding in findings):
        cause = _diagnose_distribution(a, b, distribution)
        return [Finding(finding.p_value, finding.reason, cause) for finding in findings]
    cause = Cause.FIXED_POINT_SPECIAL_CASED
    if not distribution.is_planar:
        return [*findings, _check_zero_sum(sample.a, sample.b, distribution, cause)]
    p = _compute_fixed_point_p_value(sample.a[~sample.has_partner], distribution)
    return [*findings, Finding(p, Reason.FIXED_POINT_SCALE, cause)]


def check_coefficient_precision(sample: DrawSample, distribution: CoefficientDistribution) -> Finding:
    """Test whether b or |r| is representable in float16's 11 bits, which is rare for a random float32 value."""
    # Near 0 and at inner-MixFeat's 0.5, a difference of float32 values has few significant bits anyway.
    is_informative = sample.has_partner & (abs(sample.b) > 0.02) & (abs(sample.b) != 0.5)
    float16_count = 0
    for values in (abs(sample.b[is_informative]), distribution.compute_radius(sample.a, sample.b)[is_informative]):
        float16_count = max(float16_count, int((abs(values.astype(np.float16) - values) < 2 * FLOAT32_EPS).sum()))
    cause = Cause.DRAWS_IN_HALF_PRECISION
    p = 2 * float(
        compute_binomial_tail(float16_count, is_informative.sum(), 0.05)
    )  # above 0.02, float16's spacing exceeds 100 eps
    return Finding(p, Reason.DRAWS_ARE_FLOAT16(count=float16_count, total=is_informative.sum()), cause)


def _compute_fixed_point_p_value(sums: np.ndarray, distribution: CoefficientDistribution) -> float:
    """Return the Chernoff bound for the sum of squares of `sums`, the values of a + b at the fixed points.

    a + b is √2 σ times a standard normal, and in the polar family also times the cosine of a uniform angle.
    """
    variances = np.array([2])
    if distribution.family == "polar":
        variances = 2 * np.cos(np.linspace(0, math.pi, 256, endpoint=False)) ** 2
    chernoff_parameters = np.concatenate([-np.geomspace(0.01, 100, 60), np.linspace(0.01, 0.24, 24)])
    log_mgf = np.log(((1 - 2 * chernoff_parameters[:, None] * variances) ** -0.5).mean(axis=1))
    exponents = sums.size * log_mgf - chernoff_parameters * ((sums / distribution.strength) ** 2).sum()
    return 2 * math.exp(min(0.0, exponents.min()))


def _check_observed_draws(a: np.ndarray, b: np.ndarray, distribution: CoefficientDistribution) -> list[Finding]:
    """Test the joint distribution of (a, b), for the draws with an observed partner."""
    if not a.size:
        return []
    quantiles, radius = distribution.compute_quantile(a, b), distribution.compute_radius(a, b)
    findings = [] if distribution.is_planar else [_check_zero_sum(a, b, distribution)]
    if distribution.family == "inner":
        is_in_range = (b > 0) & (b <= 0.5 + 4 * FLOAT32_EPS)
        findings.append(Finding(float(is_in_range.all()), Reason.INNER_R_RANGE(low=-b.max(), high=-b.min())))
    else:
        chi_square = float(((radius / distribution.strength) ** 2).sum())
        degrees_of_freedom = distribution.degrees_of_freedom * a.size
        max_radius_tail = special.chdtrc(distribution.degrees_of_freedom, (radius.max() / distribution.strength) ** 2)
        findings += [
            Finding(
                compute_chi_square_p(chi_square, degrees_of_freedom),
                Reason.SIGMA_MISMATCH(measured=_estimate_sigma(a, b, distribution), sigma=distribution.strength),
            ),
            Finding(a.size * max_radius_tail, Reason.OUTLYING_DRAW(distance=radius.max() / distribution.strength)),
        ]
    findings.append(Finding(compute_uniformity_p(quantiles), Reason.WRONG_MAGNITUDE_DISTRIBUTION))
    if distribution.family == "line":
        findings.append(
            Finding(compute_binomial_p((b > 0).sum(), b.size, 0.5), Reason.R_SIGN_BIASED(fraction=(b < 0).mean()))
        )
    if distribution.is_planar:
        angle = _compute_angle(a, b)
        cell_counts = np.histogram2d(quantiles, angle, (_RADIAL_BIN_COUNT, 2 * _RADIAL_BIN_COUNT), ((0, 1), (0, 1)))[0]
        findings += [
            Finding(_compute_angle_p_value(angle), Reason.DIRECTION_NOT_UNIFORM),
            Finding(
                compute_binomial_p(cell_counts, a.size, 1 / cell_counts.size),
                Reason.MAGNITUDE_DEPENDS_ON_DIRECTION,
            ),
        ]
    return findings


def _check_zero_sum(
    a: np.ndarray, b: np.ndarray, distribution: CoefficientDistribution, cause: Text | None = None
) -> Finding:
    max_abs_sum = float(abs(a + b).max())
    return Finding(
        float(max_abs_sum <= 4 * FLOAT32_EPS * (1 + 2 * distribution.coefficient_bound)),
        Reason.SUM_NOT_ZERO(value=max_abs_sum),
        cause,
    )


def _compute_angle(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the angle of (a, b) as a fraction of a full turn, in [0, 1)."""
    return np.arctan2(b, a) / (2 * math.pi) % 1


def _compute_angle_p_value(angle: np.ndarray) -> float:
    # The angle is also tested modulo π and π/2, because the random sign of r attenuates any non-uniformity of θ.
    histogram_p_value = compute_binomial_p(np.histogram(angle % 0.5, 90, (0, 0.5))[0], angle.size, 1 / 90)
    return min(1.0, 4 * min(histogram_p_value, *(compute_uniformity_p(angle * multiple % 1) for multiple in (1, 2, 4))))


def _estimate_sigma(a: np.ndarray, b: np.ndarray, distribution: CoefficientDistribution) -> float:
    return math.sqrt((distribution.compute_radius(a, b) ** 2).mean() / distribution.degrees_of_freedom)


def _diagnose_distribution(a: np.ndarray, b: np.ndarray, distribution: CoefficientDistribution) -> Text | None:
    def is_consistent_with_draws(candidate: CoefficientDistribution) -> bool:
        return not any(finding.is_significant for finding in _check_observed_draws(a, b, candidate))

    sigma = _estimate_sigma(a, b, distribution)
    if distribution.family != "inner" and is_consistent_with_draws(CoefficientDistribution(distribution.family, sigma)):
        return diagnose_sigma(sigma, distribution.strength)
    if distribution.is_planar and abs(np.median(a) + 1) < 0.1 * min(1, distribution.strength):
        return Cause.IDENTITY_TERM_MISSING
    if distribution.is_planar and (scale := 1 + np.median(a)) > 0.1:
        unscaled_findings = _check_observed_draws((1 + a) / scale - 1, b / scale, distribution)
        if not any(finding.is_significant for finding in unscaled_findings):
            return Cause.OUTPUT_RESCALED(scale=scale)
    for family in ("polar", "iid", "line"):
        if family != distribution.family and is_consistent_with_draws(
            CoefficientDistribution(family, _estimate_sigma(a, b, CoefficientDistribution(family, 1)))
        ):
            return _CAUSE_BY_FAMILY[family]
    is_zero_sum = not _check_zero_sum(a, b, distribution).is_significant
    if not distribution.is_planar and not is_zero_sum:
        return Cause.NOT_ZERO_SUM
    if distribution.family == "inner":
        return _diagnose_inner_mixfeat(b, distribution)
    if distribution.is_planar and (cause := _diagnose_angle(a, b, distribution, is_zero_sum)):
        return cause
    if distribution.family == "line" and min((b > 0).mean(), (b < 0).mean()) < 0.45:
        return Cause.R_NOT_CENTERED
    radius = distribution.compute_radius(a, b) / sigma
    if distribution.degrees_of_freedom == 1 and compute_uniformity_p(radius / radius.max()) > 1e-6:
        return Cause.R_UNIFORM
    if radius.max() < 3.2 and radius.size > 10_000:
        return Cause.R_BOUNDED
    return Cause.DRAWS_NOT_NORMAL if distribution.family == "iid" else Cause.R_NOT_NORMAL


def _diagnose_angle(
    a: np.ndarray, b: np.ndarray, distribution: CoefficientDistribution, is_zero_sum: bool
) -> Text | None:
    if is_zero_sum:
        return Cause.ZERO_SUM
    if not a.any():
        return Cause.A_IS_ZERO
    for larger, smaller, name in ((b, a, "sin"), (a, b, "cos")):
        ratio = abs(smaller) / np.maximum(abs(larger), 1e-30)
        if np.quantile(ratio, 0.99) < 1.001 and compute_uniformity_p(np.arcsin(ratio.clip(max=1)) * 2 / math.pi) > 1e-6:
            return Cause.TRIG_FUNCTION_REPLACED(function=name)
    angle, radius = _compute_angle(a, b), distribution.compute_radius(a, b)
    angular_bins = np.minimum(angle * 72, 71).astype(int)
    counts = np.bincount(angular_bins, minlength=72)
    radial_bins = radius.argsort().argsort() * 24 // radius.size
    # Independent r and θ occupy nearly all 24 radial bins of each occupied angular bin.
    is_sparse = len(np.unique(24 * angular_bins + radial_bins)) < 0.6 * 24 * (counts > 0).sum()
    if a.size > 10_000 and is_sparse and radius.std() > 1e-3 * radius.mean():
        return Cause.R_AND_THETA_DEPENDENT
    if a.size > 2000 and (counts < 0.01 * counts.mean()).any():
        return Cause.THETA_RANGE_PARTIAL(fraction=(counts > 0).mean())
    if Finding(_compute_angle_p_value(angle)).is_significant:
        return Cause.THETA_NOT_UNIFORM
    if not Finding(compute_uniformity_p(distribution.compute_quantile(a, b))).is_significant:
        return Cause.R_AND_THETA_DEPENDENT
    return None


def _diagnose_inner_mixfeat(b: np.ndarray, distribution: CoefficientDistribution) -> Text | None:
    if b.min() < 0:
        return Cause.INNER_R_SIGN
    if b.max() > 0.5 + 4 * FLOAT32_EPS:
        return Cause.BETA_NOT_FOLDED

    candidates = [CoefficientDistribution("inner", alpha) for alpha in np.geomspace(0.002, 50, 120)]
    fitted = min(candidates, key=lambda candidate: abs(candidate.compute_quantile(-b[:4000], b[:4000]).mean() - 0.5))
    if not Finding(compute_uniformity_p(fitted.compute_quantile(-b, b))).is_significant:
        return Cause.WRONG_ALPHA(measured=fitted.strength, alpha=distribution.strength)
    return Cause.INNER_R_DISTRIBUTION
