"""Recovery of a layer's draws (a, b, perm) from the matrix that it applied along the batch axis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parity_tests.comparison.codes import Cause
from parity_tests.comparison.messages import Text
from parity_tests.methods.distributions import CoefficientDistribution, compute_coefficients


class MixingDraws(NamedTuple):
    """The draws of one call, with one element for each sample."""

    a: np.ndarray
    b: np.ndarray
    perm: np.ndarray
    has_partner: np.ndarray  # False where no partner is observable: the sample is a fixed point of perm, or its b is 0


class InvalidMixingMatrixError(ValueError):
    """No (a, b, perm) produces the matrix."""

    def __init__(self, cause: Text) -> None:
        super().__init__(cause)
        self.cause = cause


def recover_mixing(matrix: np.ndarray, tolerance: float = 0.0) -> MixingDraws:
    """Return draws such that `build_mixing_matrix(a, b, perm) == matrix`.

    `matrix[i, j]` is the weight of sample j in output i, which is the layer's output for an identity block.
    Off-diagonal entries up to `tolerance` count as zero; the zeros in a layer's direct output are exact. A sample
    with no observable partner gets b = 0, its whole scale in a, and an unused partner index: its own if available.

    >>> recover_mixing(np.array([[1.5, 0.0, 0.25], [0.0, 0.75, 0.0], [-0.5, 0.0, 1.0]]))[:3]
    (array([ 0.5 , -0.25,  0.  ]), array([ 0.25,  0.  , -0.5 ]), array([2, 1, 0]))
    """
    off_diagonal = np.array(matrix, np.float64)
    if not np.isfinite(off_diagonal).all():
        raise InvalidMixingMatrixError(Cause.OUTPUT_NOT_FINITE)
    indices = np.arange(len(off_diagonal))
    a = off_diagonal[indices, indices] - 1
    off_diagonal[indices, indices] = 0
    is_nonzero = abs(off_diagonal) > tolerance
    partner_counts, use_counts = is_nonzero.sum(axis=1), is_nonzero.sum(axis=0)
    if partner_counts.max() > 1:
        raise InvalidMixingMatrixError(Cause.SEVERAL_PARTNERS)
    if use_counts.max() > 1:
        raise InvalidMixingMatrixError(Cause.PARTNERS_WITH_REPLACEMENT)
    has_partner, is_unused = partner_counts == 1, use_counts == 0
    perm = np.where(has_partner, is_nonzero.argmax(axis=1), indices)
    perm[~has_partner & ~is_unused] = indices[has_partner & is_unused]
    return MixingDraws(a, np.where(has_partner, off_diagonal[indices, perm], 0.0), perm, has_partner)


class DrawSample(NamedTuple):
    """The draws of many calls with one batch size. Each array has shape (call_count, batch_size)."""

    a: np.ndarray
    b: np.ndarray
    partner: np.ndarray  # the partner's index, or -1 where it is unobserved

    @property
    def has_partner(self) -> np.ndarray:
        return self.partner >= 0

    @classmethod
    def from_mixings(cls, mixings: Sequence[MixingDraws], distribution: CoefficientDistribution) -> "DrawSample":
        a, b, perm, _ = (np.stack(field_values) for field_values in zip(*mixings, strict=True))
        return cls(a, b, np.where(abs(b) > distribution.detection_limit, perm, -1))

    @classmethod
    def from_simulation(
        cls, distribution: CoefficientDistribution, rng: np.random.Generator, shape: tuple[int, ...]
    ) -> "DrawSample":
        """Return the draws that would be recovered from a correct sampler."""
        draws = distribution.sample(rng, shape)
        a, b = compute_coefficients(draws)
        is_fixed_point = draws["perm"] == np.arange(shape[1])
        a, b = np.where(is_fixed_point, a + b, a), np.where(is_fixed_point, 0.0, b)
        return cls(a, b, np.where(abs(b) > distribution.detection_limit, draws["perm"], -1))
