"""The layers of a network's case in NumPy, so that each can be tested on the input that the port gave it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parity_tests.comparison.arrays import Arrays


def compute_output(kind: str, x: np.ndarray, weights: Arrays, settings: Mapping[str, Any], train: bool) -> np.ndarray:
    """`weights` are by role."""
    if kind == "linear":
        y = x @ weights["weight"].T
    elif kind == "conv":
        padded = np.pad(x, [(length, length) for length in (0, 0, *settings["padding"])])
        windows = sliding_window_view(padded, weights["weight"].shape[2:], (2, 3))
        windows = windows[:, :, :: settings["stride"][0], :: settings["stride"][1]]
        y = np.einsum("nchwij,ocij->nohw", windows, weights["weight"], optimize=True)
    else:
        axes = (0, 2, 3)
        mean, variance = (x.mean(axes), x.var(axes)) if train else (weights["running_mean"], weights["running_var"])
        scale = weights["weight"] / np.sqrt(variance + settings["eps"])
        y = (x - mean[:, None, None]) * scale[:, None, None]
    return y + np.reshape(weights.get("bias", 0.0), (-1, *[1] * (y.ndim - 2)))


def compute_batch_statistic(role: str, x: np.ndarray, ddof: int = 1) -> np.ndarray:
    """The value towards which BatchNorm moves its "running_mean" or "running_var"."""
    return x.mean((0, 2, 3)) if role == "running_mean" else x.var((0, 2, 3), ddof=ddof)
