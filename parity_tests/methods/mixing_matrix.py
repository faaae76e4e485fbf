"""Eq. 1 as a matrix: a third implementation, which shares no code with either mirror."""

import numpy as np

from parity_tests.comparison.tolerances import compute_sum_tolerance


def build_mixing_matrix(a: np.ndarray, b: np.ndarray, perm: np.ndarray) -> np.ndarray:
    """M = I + diag(a) + diag(b) P, so that Y = M X (eq. 1) and G_X = Mᵀ G_Y (eq. 2)."""
    identity = np.eye(len(perm))
    return identity + np.diag(a) + np.diag(b) @ identity[perm]


def apply_matrix(matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Multiply `x` by `matrix` along the batch axis in float64, and round once to the dtype of `x`."""
    return np.tensordot(matrix, x.astype(np.float64), 1).astype(x.dtype)


def compute_mixing_tolerance(
    a: np.ndarray, b: np.ndarray, perm: np.ndarray, x: np.ndarray, backward: bool = False, eps: float | None = None
) -> np.ndarray:
    """Return the elementwise bound on the rounding error between two evaluations of eq. 1 in the dtype of `x`.

    With `backward`, `x` is a gradient and the bound is for eq. 2.
    """
    abs_matrix, abs_x = build_mixing_matrix(abs(a), abs(b), perm), abs(x).astype(np.float64)
    abs_term_sums = apply_matrix(abs_matrix.T if backward else abs_matrix, abs_x)
    return compute_sum_tolerance(abs_term_sums, (1 + abs_x.max(axis=0)) * abs_matrix.max(), x.dtype, eps)
