"""Absolute tolerances. Each is derived from the arithmetic, in the least precise dtype that took part."""

from collections.abc import Sequence

import numpy as np

from parity_tests.comparison.arrays import Arrays

FLOAT32_EPS = float(np.finfo(np.float32).eps)
FLOAT64_EPS = float(np.finfo(np.float64).eps)
# A port's rounding errors have the same order of magnitude as the reference's. This multiple of the reference's error
# covers the errors of both, and a different order of summation.
SAFETY_FACTOR = 16
# The relative error of one operation of a model, which may sum thousands of terms in float64.
OPERATION_ERROR = 4096 * FLOAT64_EPS


def get_max_abs(array: np.ndarray) -> float:
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))


def compute_sum_tolerance(
    term_magnitude: np.ndarray, max_factor: np.ndarray, dtype: np.dtype, eps: float | None = None
) -> np.ndarray:
    """For a short sum of products, whose magnitudes add up to `term_magnitude`, with factors up to `max_factor`.

    In any order, a term passes through at most four roundings of eps/2: its coefficient, its product and two sums.
    Two evaluations thus differ by at most 4 eps of the terms, plus four times the spacing where a value underflows.
    CuPy flushes float32's subnormals to zero, so for float32 that spacing is the smallest normal number.
    """
    info = np.finfo(dtype)
    underflow_spacing = float(info.smallest_normal if dtype == np.float32 else info.smallest_subnormal)
    return 4 * float(eps or info.eps) * term_magnitude + 4 * underflow_spacing * (1 + max_factor)


def compute_rounding_tolerances(float32_runs: Sequence[Arrays], float64_run: Arrays, dtype: str) -> dict[str, float]:
    """From the error of the reference's float32 results against its float64 ones, scaled to the precision of `dtype`.

    A small array can have a small error by chance, so each gets at least the relative error of all arrays together.
    """
    errors = {name: max(get_max_abs(run[name] - exact) for run in float32_runs) for name, exact in float64_run.items()}
    magnitudes = {name: get_max_abs(exact) for name, exact in float64_run.items()}
    relative_error = max(FLOAT32_EPS, sum(errors.values()) / (sum(magnitudes.values()) or 1))
    scale = SAFETY_FACTOR * float(np.finfo(dtype).eps) / FLOAT32_EPS
    return {name: scale * max(errors[name], relative_error * magnitudes[name]) for name in float64_run}


def compute_perturbation_tolerance(
    expected: np.ndarray, deviations: Sequence[np.ndarray], relative_error: float, term_magnitude: float = 0.0
) -> float:
    """For a model's result. `deviations` are its changes when each operation has a random `relative_error`.

    `term_magnitude` bounds the terms that may cancel in it: the true gradient of a bias before BatchNorm is 0.
    """
    max_deviation = max(map(get_max_abs, deviations), default=0.0)
    return SAFETY_FACTOR * (max_deviation + relative_error * get_max_abs(expected) + OPERATION_ERROR * term_magnitude)


def compute_trajectory_tolerance(
    initial: np.ndarray, expected: np.ndarray, state_eps: float, weight_eps: float
) -> np.ndarray:
    """For a parameter after each optimiser step, with the steps along the first axis.

    Each step rounds the parameter in its own dtype, and the update in the dtype of the optimiser's state. An update
    sums many earlier gradients, which may cancel, so the largest update so far is taken as its magnitude.
    """
    trajectory = np.concatenate([initial[None], expected]).reshape(len(expected) + 1, -1)
    max_updates = np.maximum.accumulate(abs(np.diff(trajectory, axis=0)).max(axis=1))
    errors = np.cumsum(state_eps * max_updates + weight_eps * abs(trajectory[1:]).max(axis=1))
    return SAFETY_FACTOR * errors.reshape(-1, *(1,) * initial.ndim)
