"""Recovers a convolution's padding from its output, and lists the ways in which a kernel gets rearranged."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Lengths = tuple[int, ...]  # one for each spatial axis


def compute_same_padding(length: int, window: int, stride: int) -> tuple[int, int]:
    """The padding before and after an axis in XLA's, Flax's and Keras's SAME mode."""
    total = max((-(-length // stride) - 1) * stride + window - length, 0)
    return total // 2, total - total // 2


def generate_rearranged_kernels(kernel: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """What a wrong conversion makes of an (out, in, ...) kernel, with a description of each. The shape is kept."""
    spatial_axes = tuple(range(2, kernel.ndim))
    to_native = (*spatial_axes, 1, 0)
    native = kernel.transpose(to_native)
    candidates = (
        ("flipped along its spatial axes", np.flip(kernel, spatial_axes)),
        ("transposed in its spatial axes", kernel.transpose(0, 1, *reversed(spatial_axes))),
        ("transposed in its input and output axes", kernel.swapaxes(0, 1)),
        ("reshaped instead of transposed", kernel.reshape(native.shape).transpose(np.argsort(to_native))),
        ("reshaped instead of transposed", native.reshape(kernel.shape)),
    )
    for description, candidate in candidates:
        if candidate.shape == kernel.shape and not np.array_equal(candidate, kernel):
            yield description, candidate


@dataclass(frozen=True)
class Convolution:
    """A convolution of one sample, whose padding is unknown.

    Attributes:
        x: The sample, as (channels, ...).
        kernel: In PyTorch's layout, which is (in, out, ...) if `is_transposed`.
    """

    x: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    stride: Lengths
    dilation: Lengths
    is_transposed: bool

    @property
    def window(self) -> Lengths:
        return tuple((size - 1) * d + 1 for size, d in zip(self.kernel.shape[2:], self.dilation, strict=True))

    def has_same_padding(self, padding: Lengths, y: np.ndarray) -> bool:
        """Whether SAME mode has `padding` before each axis, and gives the shape of `y`."""
        widths = map(compute_same_padding, self.x.shape[1:], self.window, self.stride)
        shape = tuple(-(-length // step) for length, step in zip(self.x.shape[1:], self.stride, strict=True))
        return not self.is_transposed and (padding, y.shape[1:]) == (tuple(before for before, _ in widths), shape)

    def find_padding(self, y: np.ndarray, tolerance: float) -> Lengths | None:
        """The padding before each axis that gives `y`. For a transposed convolution, it is what is cropped."""
        steps = (1,) * len(self.stride) if self.is_transposed else self.stride
        for padding in itertools.product(*map(range, self.window)):
            starts = padding if self.is_transposed else np.subtract(self.window, padding) - 1
            stops = starts + np.multiply(y.shape[1:], steps)
            predicted = self._full_output[:, *map(slice, starts, stops, steps)]
            if predicted.shape == y.shape and abs(predicted - y).max() <= tolerance * abs(y).max():
                return padding
        return None

    @functools.cached_property
    def _full_output(self) -> np.ndarray:
        """At every position at which the kernel overlaps the input, and for one stride beyond."""
        rank = len(self.stride)
        if self.is_transposed:
            upsampled = np.zeros((len(self.x), *((np.array(self.x.shape[1:]) - 1) * self.stride + 1)))
            upsampled[:, *(slice(None, None, step) for step in self.stride)] = self.x
            kernel = np.flip(self.kernel, tuple(range(2, 2 + rank))).swapaxes(0, 1)
            return replace(self, x=upsampled, kernel=kernel, is_transposed=False)._full_output
        widths = [(size - 1, size - 1 + step) for size, step in zip(self.window, self.stride, strict=True)]
        windows = sliding_window_view(np.pad(self.x, [(0, 0), *widths]), self.window, tuple(range(1, rank + 1)))
        windows = windows[(slice(None),) * (rank + 1) + tuple(slice(None, None, step) for step in self.dilation)]
        group_count, filter_size = len(self.x) // self.kernel.shape[1], self.kernel[0].size
        columns = np.moveaxis(windows, range(1, rank + 1), range(-rank, 0)).reshape(group_count, filter_size, -1)
        y = self.kernel.reshape(group_count, -1, filter_size) @ columns
        return y.reshape(-1, *windows.shape[1 : rank + 1]) + self.bias.reshape(-1, *[1] * rank)
