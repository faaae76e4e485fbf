"""Pooling in NumPy, with each of the frameworks' conventions for padding."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parity_tests.diagnosis.convolution import compute_same_padding

_WINDOW_SIZES = (2, 3, 4, 5, 7)


@dataclass(frozen=True)
class Pooling:
    """`padding` is equal at both ends of each axis, or None for SAME. It counts as zeros, or else is ignored."""

    name: str  # "max" or "average"
    axes: tuple[int, ...]
    size: int
    stride: int
    padding: int | None = 0
    ceil_mode: bool = False
    counts_padding: bool = False

    def describe_width(self) -> str:
        return "SAME" if self.padding is None else f"{self.padding}{' with ceil_mode' * self.ceil_mode}"

    def describe_values(self) -> str:
        return "counted as zeros" if self.counts_padding else "ignored"

    def generate_variants(self) -> Iterator["Pooling"]:
        """The same window with every padding."""
        paddings = [*itertools.product(range(self.size // 2 + 1), (False, True)), (None, False)]
        for (padding, ceil_mode), counts_padding in itertools.product(paddings, (False, True)):
            yield replace(self, padding=padding, ceil_mode=ceil_mode, counts_padding=counts_padding)

    def compute_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            (length + sum(self._get_widths(length)) - self.size) // self.stride + 1 if axis in self.axes else length
            for axis, length in enumerate(shape)
        )

    def compute_output(self, x: np.ndarray) -> np.ndarray:
        widths = [self._get_widths(length) if axis in self.axes else (0, 0) for axis, length in enumerate(x.shape)]
        padded = np.pad(x, widths, constant_values=0 if self.counts_padding else np.nan)
        windows = sliding_window_view(padded, (self.size,) * len(self.axes), self.axes)
        windows = windows[*(slice(None, None, self.stride if axis in self.axes else 1) for axis in range(x.ndim))]
        window_axes = tuple(range(x.ndim, windows.ndim))
        if self.name == "max":
            return np.fmax.reduce(windows, window_axes)
        return np.nansum(windows, window_axes) / np.isfinite(windows).sum(window_axes)

    def _get_widths(self, length: int) -> tuple[int, int]:
        if self.padding is None:
            return compute_same_padding(length, self.size, self.stride)
        remainder = -(length + 2 * self.padding - self.size) % self.stride
        return self.padding, self.padding + remainder * self.ceil_mode


def find_equivalent_poolings(x: np.ndarray, y: np.ndarray) -> list[Pooling]:
    """Every pooling that gives `y` from `x`, which are channels-first or channels-last."""
    if x.ndim != y.ndim or x.ndim < 3:
        return []
    layouts = tuple(range(2, x.ndim)), tuple(range(1, x.ndim - 1))
    return [
        pooling
        for name, axes, size in itertools.product(("max", "average"), layouts, _WINDOW_SIZES)
        for stride in range(1, size + 1)
        for pooling in Pooling(name, axes, size, stride).generate_variants()
        if pooling.compute_shape(x.shape) == y.shape
        if np.allclose(pooling.compute_output(x[:2]), y[:2], 1e-6, 1e-12 * abs(y).max())
    ]


def describe_difference(expected: Sequence[Pooling], actual: Sequence[Pooling]) -> tuple[str, str] | None:
    """Each argument lists equivalent poolings. Describe both, in the respects in which they have nothing in common."""
    expected_parts, actual_parts = [], []
    for describe in (Pooling.describe_width, Pooling.describe_values):
        # ceil_mode is mentioned only where it matters.
        expected_names, actual_names = (
            dict.fromkeys(
                describe(p) for p in poolings if not p.ceil_mode or replace(p, ceil_mode=False) not in poolings
            )
            for poolings in (expected, actual)
        )
        if set(map(describe, expected)).isdisjoint(map(describe, actual)):
            expected_parts.append(" or ".join(expected_names))
            actual_parts.append(" or ".join(actual_names))
    return (", ".join(expected_parts), ", ".join(actual_parts)) if expected_parts else None
