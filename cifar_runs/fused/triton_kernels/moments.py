"""Per-channel mean and variance: computed for each tile where it is produced, then pooled in float64."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cifar_runs.fused.triton_kernels.launching import allocate_output, launch_kernel
from cifar_runs.fused.triton_kernels.tiles import get_compute_dtype, store_partial

_POOL_BLOCK = 1024


@dataclass
class TileMoments:
    """`values` is (2, C, tiles): the mean and the biased variance of each tile of `tile_rows` rows."""

    values: Tensor
    tile_rows: int
    row_count: int

    @classmethod
    def allocate_for(cls, maps: Tensor, tile_rows: int) -> "TileMoments":
        channels = maps.shape[1]
        row_count = maps.numel() // channels
        size = (2, channels, triton.cdiv(row_count, tile_rows))
        return cls(allocate_output(size, get_compute_dtype(maps.dtype), maps.device), tile_rows, row_count)

    def pool_tiles(self, bn: Any = None) -> Tensor:
        """Reduce the tiles to one, in place, and return it as (2, C). Update the running statistics of any `bn`."""
        _, channels, tile_count = self.values.shape
        if tile_count > 1 or bn is not None:
            pooled = allocate_output((2, channels, 1), self.values.dtype, self.values.device)
            block_tiles = min(_POOL_BLOCK, max(16, triton.next_power_of_2(tile_count)))
            block_channels = _POOL_BLOCK // block_tiles if block_tiles == 16 else 1
            launch_kernel(
                _pool_kernel,
                (triton.cdiv(channels, block_channels),),
                self.values,
                pooled,
                None if bn is None else bn.running_mean,
                None if bn is None else bn.running_var,
                channels,
                tile_count,
                self.tile_rows,
                self.row_count,
                MOMENTUM=None if bn is None else bn.momentum,
                BLOCK_CHANNELS=block_channels,
                BLOCK_TILES=block_tiles,
            )
            self.values, self.tile_rows = pooled, self.row_count
        return self.values[:, :, 0]

    def concatenate_channels(self, other: "TileMoments") -> "TileMoments":
        return TileMoments(
            torch.cat((self.pool_tiles(), other.pool_tiles()), 1)[:, :, None], self.row_count, self.row_count
        )


@triton.jit
def store_moments(moments: tl.tensor, tile: tl.tensor, row: tl.tensor, channel: tl.tensor, shape: tl.tuple) -> None:
    """Store the moments of `tile`. The variance is taken about the tile's mean, so a large mean does not cancel it."""
    count = tl.minimum(shape.row_count - tl.program_id(0) * tile.shape[0], tile.shape[0])
    is_valid = row < shape.row_count
    mean = tl.sum(tl.where(is_valid, tile, 0.0), 0) / count
    deviation = tl.where(is_valid, tile - mean[None, :], 0.0)
    store_partial(moments, 0, mean, channel, shape)
    store_partial(moments, 1, tl.sum(deviation * deviation, 0) / count, channel, shape)


@triton.jit(do_not_specialize=["channels", "tile_count", "tile_rows", "row_count"])
def _pool_kernel(
    moments: tl.tensor,
    pooled: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    channels: tl.tensor,
    tile_count: tl.tensor,
    tile_rows: tl.tensor,
    row_count: tl.tensor,
    MOMENTUM: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    channel_mask = channel < channels
    # The sums are taken about the first tile's mean, which avoids cancellation in float64 runs too.
    pivot = tl.load(moments + channel * tile_count, channel_mask, 0.0).to(tl.float64)
    sums = tl.zeros((BLOCK_CHANNELS, BLOCK_TILES), tl.float64)
    squares = tl.zeros((BLOCK_CHANNELS, BLOCK_TILES), tl.float64)
    start = 0
    while start < tile_count:  # Triton 3.6's interpreter fails on a `range` with a run-time bound
        tile = start + tl.arange(0, BLOCK_TILES)[None, :]
        mask = channel_mask[:, None] & (tile < tile_count)
        pointers = moments + channel[:, None] * tile_count + tile
        count = tl.where(tile < tile_count, tl.minimum(row_count - tile * tile_rows, tile_rows), 0).to(tl.float64)
        deviation = tl.load(pointers, mask, 0.0).to(tl.float64) - pivot[:, None]
        sums += count * deviation
        squares += count * (tl.load(pointers + channels * tile_count, mask, 0.0).to(tl.float64) + deviation * deviation)
        start += BLOCK_TILES
    offset = tl.sum(sums, 1) / row_count
    mean, variance = pivot + offset, tl.sum(squares, 1) / row_count - offset * offset
    variance = tl.where(variance < 0, 0.0, variance)
    tl.store(pooled + channel, mean, channel_mask)
    tl.store(pooled + channels + channel, variance, channel_mask)
    if running_mean is not None:
        old_mean = tl.load(running_mean + channel, channel_mask, 0.0)
        old_variance = tl.load(running_variance + channel, channel_mask, 0.0)
        tl.debug_barrier()  # several threads load each value, and one of them overwrites it
        unbiased_variance = variance * row_count / (row_count - 1)
        tl.store(running_mean + channel, old_mean + MOMENTUM * (mean - old_mean), channel_mask)
        tl.store(running_variance + channel, old_variance + MOMENTUM * (unbiased_variance - old_variance), channel_mask)
