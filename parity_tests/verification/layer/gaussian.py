"""The Gaussian-noise baseline (eq. 10): Y - X is the draw, and the gradient passes through unchanged."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from parity_tests.comparison.arrays import compare_arrays
from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.results import Result
from parity_tests.comparison.significance import (
    Finding,
    check_call_independence,
    compute_binomial_p,
    compute_chi_square_p,
    compute_neighbor_p,
    compute_uniformity_p,
    diagnose_sigma,
    evaluate_findings,
)
from parity_tests.diagnosis.mixing import diagnose_malformed_result
from parity_tests.methods.probes import Probe, ProbeCondition, apply_memory_layout, make_random_input
from parity_tests.verification.layer.checker import CallRecord, ExplicitDraws, LayerChecker
from parity_tests.verification.layer.replay import Replay, check_malformed_output

_MAX_DRAW_COUNT = 250_000  # a larger sample would detect the generator's own rounding


class GaussianChecker(LayerChecker):
    def create_probe(self, condition: ProbeCondition) -> Probe:
        # Added to inputs over 1000 σ, the noise would be lost to float32's rounding.
        condition = replace(condition, magnitude=min(condition.magnitude, 1000 * self.distribution.strength))
        x, gy = (apply_memory_layout(make_random_input(condition, self.rng), condition) for _ in range(2))
        return Probe(x, gy, np.empty(0, int))

    def replay_call(self, probe: Probe, y: np.ndarray, draws: ExplicitDraws) -> Replay:
        def check_gradient(gx: np.ndarray | None) -> Result:
            result = compare_arrays(Title.BACKWARD, gx, probe.gy)
            if result.agrees:
                return result
            return replace(result, cause=diagnose_malformed_result(gx, probe.gy) or Cause.NOISE_CHANGES_GRADIENT)

        if malformed := check_malformed_output(y, probe.x):
            return Replay(malformed)
        return Replay(Result(Title.FORWARD, "agrees", y.size), None, check_gradient)

    def check_draws(self, records: Sequence[CallRecord]) -> list[Result]:
        records = records[: max(2, _MAX_DRAW_COUNT // records[0].y.size)]
        x = np.stack([record.probe.x for record in records]).astype(np.float64)
        noise = np.stack([record.y for record in records]) - x
        return [evaluate_findings(Title.GAUSSIAN_NOISE, noise.size, _check_noise(noise, x, self.distribution.strength))]


def _check_noise(noise: np.ndarray, x: np.ndarray, sigma: float) -> list[Finding]:
    """The first axis of `noise` and `x` is that of the calls."""
    if not noise.any():
        return [Finding(0.0, Reason.NO_NOISE_ADDED, Cause.RETURNS_INPUT)]
    measured_sigma = math.sqrt((noise**2).mean())
    noiseless_call_count = int((~noise.reshape(len(noise), -1).any(axis=1)).sum())
    is_normal = not Finding(compute_uniformity_p(special.ndtr(noise / measured_sigma))).is_significant
    distribution_cause = diagnose_sigma(measured_sigma, sigma) if is_normal else Cause.NOISE_NOT_NORMAL
    sign_matches = (noise > 0) == (x > 0)
    magnitude_matches = (abs(noise) > sigma * special.ndtri(0.75)) == (abs(x) > np.median(abs(x)))
    return [
        Finding(
            float(not noiseless_call_count),
            Reason.CALLS_WITHOUT_NOISE(count=noiseless_call_count),
            Cause.NOISE_IN_SOME_CALLS,
        ),
        *check_call_independence(noise, 0.0),
        *(
            Finding(
                compute_neighbor_p(noise, 0.0, axis + 1),
                Reason.NEIGHBORS_CORRELATED(axis=axis),
                Cause.NOISE_SHARED_ALONG_AXIS(axis=axis),
            )
            for axis in range(noise.ndim - 1)
        ),
        Finding(
            compute_binomial_p([sign_matches.sum(), magnitude_matches.sum()], noise.size, 0.5),
            Reason.NOISE_CORRELATED_WITH_INPUT,
            Cause.NOISE_DEPENDS_ON_INPUT,
        ),
        Finding(
            compute_chi_square_p(float((noise**2).sum()) / sigma**2, noise.size),
            Reason.SIGMA_MISMATCH(measured=measured_sigma, sigma=sigma),
            distribution_cause,
        ),
        Finding(compute_uniformity_p(special.ndtr(noise / sigma)), Reason.WRONG_NOISE_DISTRIBUTION, distribution_cause),
    ]
