"""The random errors that a reference's tracer adds to each operation. The tolerances are measured from their effect."""

import numpy as np

from parity_tests.backends.patching.draws import create_keyed_rng


class Perturbation:
    """`magnitude` is the largest relative error. The errors depend only on `seed`, `call_index` and their order."""

    def __init__(self, magnitude: float, seed: int, call_index: int) -> None:
        self._magnitude = magnitude
        self._rng = create_keyed_rng("error", seed, call_index)

    def draw_error(self, y: np.ndarray, is_absolute: bool = False) -> np.ndarray:
        """The term to add to the result `y`. `is_absolute` is for a function that adds or subtracts 1 internally."""
        return np.asarray((1.0 if is_absolute else y) * self._magnitude * self._rng.uniform(-1, 1, y.shape))

    def compute_sign_flip(self, x: np.ndarray) -> np.ndarray | None:
        """The term to add to the input of a function that is not differentiable at 0, or None if it is all zeros.

        Rounding may give either sign to an element that is within the perturbation of 0, so the term negates it.
        """
        is_near_zero = abs(x) < 16 * self._magnitude * np.sqrt((x**2).mean())
        return np.asarray(-2 * x * is_near_zero) if is_near_zero.any() else None
