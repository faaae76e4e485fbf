"""Addressing of channels-last feature maps as a matrix of (pixel, channel)."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_ALIGNMENT = 8  # elements in the widest vector load


class MapShape(NamedTuple):
    """The shape of feature maps, as a kernel argument.

    The channel count is `channel_groups * alignment`, where only `alignment` is a compile-time constant. That lets
    the compiler vectorise loads, while one binary serves the many widths of a DenseNet or a PyramidNet.
    """

    row_count: int
    height: Any
    width: Any
    channel_groups: int
    alignment: Any

    @classmethod
    def from_size(cls, size: tuple[int, ...]) -> "MapShape":
        batch_size, channels, height, width = size
        alignment = channels & -channels
        if alignment != channels:
            alignment = min(alignment, _MAX_ALIGNMENT)
        constant = tl.constexpr
        return cls(
            batch_size * height * width, constant(height), constant(width), channels // alignment, constant(alignment)
        )


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the arithmetic on tensors that are stored as `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def get_triton_dtype(dtype: torch.dtype) -> Any:
    return {torch.float64: tl.float64, torch.float32: tl.float32, torch.bfloat16: tl.bfloat16}[dtype]


def to_channels_last(x: Tensor) -> Tensor:
    return x.detach().contiguous(memory_format=torch.channels_last)


@triton.jit
def load_tile(pointer: tl.tensor, row: tl.tensor, channel: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """`row` is a column vector and `channel` a row vector of indices. Elements out of range are 0."""
    channels = shape.channel_groups * shape.alignment
    return tl.load(pointer + row * channels + channel, (row < shape.row_count) & (channel < channels), 0.0)


@triton.jit
def store_tile(pointer: tl.tensor, tile: tl.tensor, row: tl.tensor, channel: tl.tensor, shape: tl.tuple) -> None:
    channels = shape.channel_groups * shape.alignment
    tl.store(pointer + row * channels + channel, tile, (row < shape.row_count) & (channel < channels))


@triton.jit
def store_partial(
    partials: tl.tensor, index: tl.constexpr, values: tl.tensor, channel: tl.tensor, shape: tl.tuple
) -> None:
    """Store this program's per-channel `values` at `partials[index, :, program]`, of shape (..., C, programs)."""
    channels = shape.channel_groups * shape.alignment
    offset = (index * channels + channel) * tl.num_programs(0) + tl.program_id(0)
    tl.store(partials + offset, values[None, :], channel < channels)
