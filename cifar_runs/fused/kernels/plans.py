"""Cache blocking of a unit's computation, and allocation of its workspace."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np

from cifar_runs.fused.kernels.vectors import LANES

# The number of tiles in one matrix multiplication.
_NARROW_WINOGRAD_CHUNK_SIZE = 32
_DEFAULT_CHUNK_SIZE = 128


class Plan(NamedTuple):
    """Blocking parameters. A buffer holds one *group*: a band of consecutive rows from each of a few images."""

    kernel_size: int  # 0 for a unit without a convolution
    stride: int
    uses_winograd: int
    matrix_count: int  # the number of Winograd points, or of filter taps
    in_channels: int
    out_channels: int
    group_size: int  # in images
    band_height: int  # in input rows; the whole image if kernel_size > 1
    input_height: int  # of one image in the input buffer, including zero padding
    input_width: int
    output_height: int  # of one image in the output buffer, rounded up to whole tiles
    output_width: int
    tiles_per_band: int
    chunk_size: int  # the number of tiles in one matrix multiplication
    matrix_pitch: int  # the number of buffer rows between the matrices of successive points or taps


class Buffers(NamedTuple):
    """Scratch memory, in the panel layout.

    All fields but the last three have a leading thread axis, which `passes._get_thread_buffers` indexes.
    """

    inputs: Any  # the activated and mixed images
    input_gradients: Any
    outputs: Any  # the convolution's result, or its gradient
    v: Any  # a chunk's transformed patches or taps, then their gradient
    m: Any  # a chunk's products, or their gradient
    taps: Any  # one panel of the filters, or of their gradient
    du: Any  # the gradient of uᵀ, summed over the thread's images
    prefetch_queue: Any  # see `prefetching`
    sample_order: Any  # the sample indices in processing order
    is_visited: Any  # for each sample, whether it has been added to `sample_order`
    tile_origins: Any  # for each tile, its first buffer row in `inputs` and in `outputs`


class Workspace(NamedTuple):
    plan: Plan
    buffers: Buffers
    u: Any  # the packed filters; uᵀ in the backward pass
    sums: Any  # (N, 3, C): each image's sums for BatchNorm
    affine: Any  # (3, C): see `batchnorm.compute_affine`


class _Arena(threading.local):
    """One memory block that all units reuse, so that it stays cached. It grows to the size of the largest workspace."""

    def __init__(self) -> None:
        self.block = np.empty(0, np.uint8)
        self.workspaces: dict[tuple[Any, ...], Workspace] = {}


_arena = _Arena()


def get_workspace(
    shape: tuple[int, ...],
    dtype: np.dtype,
    out_channels: int,
    kernel_size: int,
    stride: int,
    thread_count: int,
    backward: bool,
) -> Workspace:
    """Return the workspace for an input of `shape` (N, H, W, C). Its contents are valid until the next call."""
    key = (shape, dtype, out_channels, kernel_size, stride, thread_count, backward)
    if key not in _arena.workspaces:
        batch_size, height, width, channels = shape
        images_per_thread = _ceil_div(batch_size, thread_count)
        plan = _make_plan(images_per_thread, height, width, channels, out_channels, kernel_size, stride)
        shapes = _compute_buffer_shapes(plan, batch_size, thread_count, backward)
        *thread_buffers, u, sums, affine = _allocate_views(shapes, dtype)
        # The spare rows prevent false sharing between the threads.
        prefetch_queues = np.zeros((thread_count, 5 * plan.group_size + 8, 2), np.int64)
        sample_order, is_visited = np.empty((2, batch_size), np.int64)
        buffers = Buffers._make(
            [*thread_buffers, prefetch_queues, sample_order, is_visited, _compute_tile_origins(plan)]
        )
        _arena.workspaces[key] = Workspace(plan, buffers, u, sums, affine)
    return _arena.workspaces[key]


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array aligned to a cache line. Unlike PyTorch, NumPy requests huge pages."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % 64)


def _make_plan(
    images_per_thread: int, height: int, width: int, in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> Plan:
    """Choose the blocking for a thread that processes `images_per_thread` images."""
    uses_winograd = kernel_size == 3 and stride == 1
    tile_size = 4 if uses_winograd else 1
    # Wide filters do not fit in the cache, so each load of them is amortised over more tiles.
    is_narrow = in_channels * out_channels <= 64**2
    chunk_size = _NARROW_WINOGRAD_CHUNK_SIZE if uses_winograd and is_narrow else _DEFAULT_CHUNK_SIZE
    band_height = height if kernel_size > 1 else min(height, _ceil_div(chunk_size, width))
    tile_rows = _ceil_div(band_height, stride * tile_size)
    tile_columns = _ceil_div(width, stride * tile_size)
    group_size = min(images_per_thread, _ceil_div(chunk_size, tile_rows * tile_columns)) if band_height == height else 1
    chunk_size = min(chunk_size, LANES * _ceil_div(group_size * tile_rows * tile_columns, LANES))
    total_padding = 2 * (kernel_size // 2)
    return Plan(
        kernel_size=kernel_size,
        stride=stride,
        uses_winograd=int(uses_winograd),
        matrix_count=36 if uses_winograd else kernel_size**2,
        in_channels=in_channels,
        out_channels=out_channels,
        group_size=group_size,
        band_height=band_height,
        input_height=max(band_height, tile_size * tile_rows) + total_padding,
        input_width=max(width, tile_size * tile_columns) + total_padding,
        output_height=tile_size * tile_rows,
        output_width=tile_size * tile_columns,
        tiles_per_band=tile_rows * tile_columns,
        chunk_size=chunk_size,
        matrix_pitch=chunk_size + 1,  # odd, so that the matrices map to different cache sets
    )


def _compute_tile_origins(plan: Plan) -> np.ndarray:
    tile_size = 4 if plan.uses_winograd else 1
    grid = np.mgrid[: plan.group_size, : plan.output_height : tile_size, : plan.output_width : tile_size]
    image, row, column = grid.reshape(3, -1)
    input_origins = (image * plan.input_height + row * plan.stride) * plan.input_width + column * plan.stride
    output_origins = (image * plan.output_height + row) * plan.output_width + column
    return np.column_stack([input_origins, output_origins])


def _compute_buffer_shapes(plan: Plan, batch_size: int, thread_count: int, backward: bool) -> list[tuple[int, ...]]:
    """Return the shapes of the floating-point fields of `Buffers`, followed by those of `Workspace`."""
    in_panels = _ceil_div(plan.in_channels, LANES)
    out_panels = _ceil_div(plan.out_channels, LANES)
    padding_rows = LANES + 1  # the matrix multiplications round their row count up to a whole block
    input_rows = plan.group_size * plan.input_height * plan.input_width + padding_rows
    output_rows = plan.group_size * plan.output_height * plan.output_width + padding_rows
    chunk_rows = plan.matrix_count * plan.matrix_pitch if plan.kernel_size > 1 else 0
    buffer_sizes = [
        (in_panels, input_rows),
        (in_panels, input_rows if backward else 0),
        (out_panels, output_rows),
        (in_panels, chunk_rows),
        (out_panels, chunk_rows if plan.uses_winograd else 0),
        (1, plan.kernel_size**2 * (out_panels * LANES if backward else plan.in_channels)),
        (in_panels, plan.matrix_count * out_panels * LANES if backward else 0),
    ]
    u_panels, u_rows = (in_panels, plan.out_channels) if backward else (out_panels, plan.in_channels)
    return [
        *((thread_count, panel_count, row_count * LANES) for panel_count, row_count in buffer_sizes),
        (u_panels, plan.matrix_count * u_rows * LANES),
        (batch_size, 3, (in_panels if backward else out_panels) * LANES),
        (3, plan.in_channels),
    ]


def _allocate_views(shapes: list[tuple[int, ...]], dtype: np.dtype) -> list[np.ndarray]:
    """Return aligned views of the shared block, which is reallocated if it is too small."""
    offsets = np.cumsum([0, *(64 * _ceil_div(math.prod(shape) * dtype.itemsize, 64) for shape in shapes)])
    if offsets[-1] > len(_arena.block):
        _arena.workspaces.clear()
        _arena.block = np.empty(0, np.uint8)  # free the old block first, so that its memory can be reused
        _arena.block = allocate_aligned((offsets[-1],), np.dtype(np.uint8))
    return [np.ndarray(shape, dtype, _arena.block, offset) for shape, offset in zip(shapes, offsets, strict=False)]


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
