"""Conversions between the layouts of Flax and Keras (*native*) and those of PyTorch (*canonical*)."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Layout:
    """A rearrangement of a native array. `to_canonical` applies the fields in order; the default changes nothing.

    Attributes:
        flipped_axes: The axes that are reversed.
        axes: The argument of `transpose`.
        shapes: The shapes before and after a `reshape`.
        orders: By canonical axis, the native index of each element along it.
    """

    flipped_axes: tuple[int, ...] = ()
    axes: tuple[int, ...] | None = None
    shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    orders: Mapping[int, np.ndarray] = field(default_factory=dict)

    def to_canonical(self, array: np.ndarray) -> np.ndarray:
        array = np.flip(array, self.flipped_axes) if self.flipped_axes else array
        array = array.transpose(self.axes) if self.axes else array
        array = array.reshape(self.shapes[1]) if self.shapes else array
        for axis, order in self.orders.items():
            array = array.take(order, axis)
        return array

    def to_native(self, array: np.ndarray) -> np.ndarray:
        for axis, order in self.orders.items():
            array = array.take(np.argsort(order), axis)
        array = array.reshape(self.shapes[0]) if self.shapes else array
        array = array.transpose(np.argsort(self.axes)) if self.axes else array
        return np.flip(array, self.flipped_axes) if self.flipped_axes else array

    def get_canonical_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.shapes[1] if self.shapes else tuple(shape[axis] for axis in self.axes or range(len(shape)))


CANONICAL = Layout()


@functools.cache
def get_image_layout(rank: int) -> Layout:
    """(N, ..., C) for (N, C, ...)."""
    return Layout(axes=(0, rank - 1, *range(1, rank - 1))) if rank > 2 else CANONICAL


def get_kernel_layout(rank: int) -> Layout:
    """(..., in, out) for (out, in, ...): the kernel of a convolution or a dense layer."""
    return Layout(axes=(rank - 1, rank - 2, *range(rank - 2)))


def compute_flatten_order(sample_shape: Sequence[int]) -> np.ndarray | None:
    """For each channels-first feature, its index in a flattened channels-last sample. None if the orders are equal."""
    size, channel_count = math.prod(sample_shape), sample_shape[-1]
    return None if channel_count in (1, size) else np.arange(size).reshape(-1, channel_count).T.ravel()


@dataclass(frozen=True)
class Boundary:
    """Which inputs and outputs of a channels-last port are transposed. By default none is, as for a reference.

    Attributes:
        image_ranks: The ranks of the inputs that the reference reads channels-first.
        output_shapes: Those of the reference in its first call, by path.
    """

    image_ranks: frozenset[int] = frozenset()
    output_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    _is_image_output: dict[str, bool] = field(default_factory=dict)

    def get_input_layout(self, array: np.ndarray) -> Layout:
        is_image = array.ndim in self.image_ranks and (array.dtype.kind == "f" or array.dtype == np.uint8)
        return get_image_layout(array.ndim) if is_image else CANONICAL

    def get_output_layout(self, path: str, shape: tuple[int, ...], is_image: bool) -> Layout:
        """`is_image` applies unless the port's first call, which must be like the reference's, decides by shape."""
        if path not in self.output_shapes:
            return CANONICAL
        layout, expected_shape = get_image_layout(len(shape)), self.output_shapes[path]
        if path not in self._is_image_output:
            fits_transposed = layout.get_canonical_shape(shape) == expected_shape
            self._is_image_output[path] = is_image if fits_transposed == (shape == expected_shape) else fits_transposed
        return layout if self._is_image_output[path] else CANONICAL
