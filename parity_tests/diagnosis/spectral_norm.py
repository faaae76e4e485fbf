"""Tests whether two spectral normalisations differ only in the step of the power iteration at which they take σ."""

import numpy as np

from parity_tests.diagnosis.registry import fit_scale_factor
from parity_tests.matching.spectral_norm import reshape_to_matrix

_MAX_PRODUCT_COUNT = 20
_RATIO_TOLERANCE = 1e-5  # Chainer's link hook adds 1e-6 to each norm


def is_other_iteration(weights: dict[str, np.ndarray], actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether the outputs, without their bias, are in the ratio of two of the power iteration's estimates of σ."""
    bias = np.reshape(weights.get("bias", 0.0), (-1, *[1] * (expected.ndim - 2)))
    factor = fit_scale_factor(actual.reshape(expected.shape) - bias, expected - bias)
    if factor is None:
        return False
    weight, u = weights["weight"], weights["u"].ravel()
    # A transposed convolution is normalised along its second axis, which its shape may not show.
    matrices = [reshape_to_matrix(weight, axis) for axis in (0, 1) if weight.shape[axis] == u.size]
    estimates_by_axis = [_list_sigma_estimates(matrix, u) for matrix in matrices]
    error = min(abs(np.divide.outer(estimates, estimates) - factor).min() for estimates in estimates_by_axis)
    return bool(error <= min(_RATIO_TOLERANCE, abs(factor - 1) / 100))


def _list_sigma_estimates(matrix: np.ndarray, u: np.ndarray) -> list[float]:
    """The estimate from the product that gave `u`, and those after each further product with Wᵀ and W."""
    vector = u / np.linalg.norm(u.astype(np.float64))
    estimates = [1 / float(np.linalg.norm(np.linalg.lstsq(matrix, vector)[0]))]
    for _ in range(_MAX_PRODUCT_COUNT):
        matrix = matrix.T
        vector = matrix @ vector
        estimates.append(float(np.linalg.norm(vector)))
        vector = vector / estimates[-1]
    return estimates
