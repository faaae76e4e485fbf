"""Evidence for the known causes of `diagnosis`, from results that a port may have computed in float32.

There a fault such as a wrong eps is only some tens of times the rounding error, so settings are fitted to all elements.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity_tests.cases.layer_formulas import compute_batch_statistic
from parity_tests.diagnosis.layers import OutputEvidence, StateEvidence

_MIN_IMPROVEMENT = 5  # of a prediction's error over the reference's
_FIT_STEP_COUNT = 8


class RoundedOutputEvidence(OutputEvidence):
    def is_port_reproduced_by(self, predicted: np.ndarray) -> bool:
        actual, expected = np.asarray(self.port_call.y), np.asarray(self.reference_call.y)
        if predicted.shape != actual.shape or not abs(predicted - actual).max() <= self.tolerance * abs(actual).max():
            return False
        return bool(_MIN_IMPROVEMENT * np.linalg.norm(predicted - actual) <= np.linalg.norm(expected - actual))

    def estimate_eps(self) -> float | None:
        """The value with the fewest digits that fits about as well as the least-squares one."""
        if self.kind != "norm":
            return None
        mean, variance = self._compute_moments(self.train, 0)
        centered = (self.reference_call.x - mean) * self._broadcast_weight("weight", 1.0)
        actual = self.port_call.y - self._broadcast_weight("bias", 0.0)

        def compute_residual(eps: float) -> np.ndarray:
            return actual - centered / np.sqrt(variance + eps)

        eps = self.reference_call.settings["eps"]
        for _ in range(_FIT_STEP_COUNT):  # Gauss-Newton
            slope = -0.5 * centered / (variance + eps) ** 1.5
            eps = max(0.0, eps + np.vdot(slope, compute_residual(eps)) / np.vdot(slope, slope))
        limit = 1.5 * np.linalg.norm(compute_residual(eps))
        return next(
            (x for x in (0.0, *_round_to_few_digits(eps)) if np.linalg.norm(compute_residual(x)) <= limit), None
        )


@dataclass(kw_only=True)
class RoundedStateEvidence(StateEvidence):
    tolerance: float  # absolute

    def fit_update(self, is_port: bool) -> tuple[float, int] | None:
        assert self.call is not None and self.call.x is not None
        change = (self.actual if is_port else self.expected) - self.before
        for ddof in (1, 0):
            step = compute_batch_statistic(self.role, self.call.x, ddof) - self.before
            for momentum in _round_to_few_digits(np.vdot(step, change) / np.vdot(step, step)):
                if abs(change - momentum * step).max() <= self.tolerance:
                    return momentum, ddof
        return None


def _round_to_few_digits(value: float) -> Iterator[float]:
    return (float(f"{value:.{digit_count}g}") for digit_count in (1, 2, 3))
