"""The kernels' entry points, which `compiling` compiles and whose arguments `calls` validates.

Each thread's slice of the batch and the order of every sum are fixed, so the results are bitwise reproducible.
"""

from typing import Any

import numpy as np
from numba import boolean, int64, prange

from cifar_runs.fused.kernels import batchnorm, direct, filters, maps, winograd
from cifar_runs.fused.kernels.batchnorm import Norm
from cifar_runs.fused.kernels.maps import Activation, Band, Mixing
from cifar_runs.fused.kernels.plans import Buffers, Plan
from cifar_runs.fused.kernels.prefetching import enqueue_prefetch
from cifar_runs.fused.kernels.products import MatrixBatch
from cifar_runs.fused.kernels.random_numbers import generate_bits, to_normal_pair, to_uniform_pair
from cifar_runs.fused.kernels.vectors import LANES, jit_subroutine, zero_buffer


def forward(
    plan: Plan,
    buffers: Buffers,
    u: Any,
    sums: Any,
    x: Any,
    norm: Norm,
    activation: Activation,
    mixing: Mixing,
    weight: Any,
    residual: Any,
    y: Any,
    moments: Any,
) -> None:
    """Compute the unit's output `y` and its `moments`. If `y` has batch size 0, only the moments are stored."""
    thread_count = len(buffers.inputs)
    batchnorm.compute_affine(norm, activation.affine)
    _sort_by_cycles(mixing.permutation, buffers.sample_order, buffers.is_visited)
    for thread in prange(thread_count):
        _pack_filters(thread, plan, buffers, weight, u)
    for thread in prange(thread_count):
        _run_forward_slice(thread, plan, buffers, x, activation, mixing, u, residual, y, sums)
    batchnorm.pool_moments(sums, y.shape[1] * y.shape[2], moments)


def backward(
    plan: Plan,
    buffers: Buffers,
    ut: Any,
    sums: Any,
    x: Any,
    norm: Norm,
    activation: Activation,
    unmixing: Mixing,
    transposed_weight: Any,
    dy: Any,
    dx_addend: Any,
    dx: Any,
    d_filters: Any,
    d_norm: Any,
    subsampling: int,
) -> None:
    """Compute `d_filters`, `d_norm` and, unless it has batch size 0, `dx`.

    The unit's input is `x[:, ::subsampling, ::subsampling]`.
    """
    thread_count = len(buffers.inputs)
    batchnorm.compute_affine(norm, activation.affine)
    _sort_by_cycles(unmixing.permutation, buffers.sample_order, buffers.is_visited)
    for thread in prange(thread_count):
        _pack_filters(thread, plan, buffers, transposed_weight, ut)
    for thread in prange(thread_count):
        _run_backward_slice(thread, plan, buffers, x, activation, unmixing, ut, dy, dx_addend, dx, sums, subsampling)
    batchnorm.backward(norm, activation.noise, sums, x.shape[1] * x.shape[2], d_norm, activation.affine)
    for thread in prange(thread_count):
        _finish_backward(thread, plan, buffers, x, norm.uses_batch_statistics, activation.affine, dx, d_filters)


def fill_random(seed: np.uint64, start: int, normal: bool, first: Any, second: Any) -> None:
    """Fill `first[i]` and `second[i]` with the pair of random numbers for the counter `start + i`."""
    if normal:
        for i in prange(len(first)):
            first[i], second[i] = to_normal_pair(generate_bits(seed, start + int64(i)))
    else:
        for i in prange(len(first)):
            first[i], second[i] = to_uniform_pair(generate_bits(seed, start + int64(i)))


@jit_subroutine
def _get_thread_range(thread: int, buffers: Buffers, count: int) -> tuple[int, int]:
    """Return the half-open range of the `count` work items that belongs to `thread`."""
    thread_index = int64(thread)  # prange's index is unsigned
    thread_count = len(buffers.inputs)
    return count * thread_index // thread_count, count * (thread_index + 1) // thread_count


@jit_subroutine
def _get_thread_buffers(thread: int, buffers: Buffers) -> Buffers:
    return Buffers(
        buffers.inputs[thread],
        buffers.input_gradients[thread],
        buffers.outputs[thread],
        buffers.v[thread],
        buffers.m[thread],
        buffers.taps[thread],
        buffers.du[thread],
        buffers.prefetch_queue[thread],
        buffers.sample_order,
        buffers.is_visited,
        buffers.tile_origins,
    )


@jit_subroutine
def _locate_bands(plan: Plan, sample: int, image: int, top: int, height: int) -> tuple[Band, Band]:
    """Return the input band and the output band of `sample`, which has the index `image` in its group."""
    input_rows, padding = min(plan.band_height, height - top), plan.kernel_size // 2
    input_start = (image * plan.input_height + padding) * plan.input_width + padding
    output_rows = (input_rows - 1) // plan.stride + 1
    output_start = image * plan.output_height * plan.output_width
    return (
        Band(sample, top, input_rows, input_start, plan.input_width),
        Band(sample, top, output_rows, output_start, plan.output_width),
    )


@jit_subroutine
def _count_tiles(plan: Plan, image_count: int, top: int, height: int) -> int:
    """Return the number of tiles in a group. An image's last band may have fewer than `plan.band_height` rows."""
    return (
        image_count * plan.tiles_per_band * min(plan.band_height, height - top) // plan.band_height
        if plan.kernel_size
        else 0
    )


@jit_subroutine
def _sort_by_cycles(permutation: Any, order: Any, is_visited: Any) -> None:
    """Fill `order` along the cycles of `permutation`, so that each sample is still cached from its use as a partner."""
    for sample in range(len(order)):
        order[sample], is_visited[sample] = sample, False
    position = 0
    for start in range(len(permutation)):
        sample = start
        while not is_visited[sample]:
            order[position], is_visited[sample] = sample, True
            position, sample = position + 1, permutation[sample]


@jit_subroutine
def _prefetch_next_band(
    buffers: Buffers, plan: Plan, source: Any, mixing: Mixing, position: int, top: int, height: int
) -> None:
    """Prefetch the band of `source` that follows the band at row `top` of sample `buffers.sample_order[position]`."""
    has_next_band = top + plan.band_height < height
    position, top = (position, top + plan.band_height) if has_next_band else (position + plan.group_size, 0)
    if position < len(buffers.sample_order):
        sample = buffers.sample_order[position]
        uncached_sample = mixing.permutation[sample] if len(mixing.permutation) else sample
        enqueue_prefetch(buffers.prefetch_queue, source, uncached_sample, top, plan.band_height)


@jit_subroutine
def _pack_filters(thread: int, plan: Plan, buffers: Buffers, weight: Any, u: Any) -> None:
    for panel in range(*_get_thread_range(thread, buffers, len(u) if len(weight) else 0)):
        filters.pack_panel(plan, weight, buffers.taps[thread], u, panel)


@jit_subroutine
def _run_forward_slice(
    thread: int,
    plan: Plan,
    shared_buffers: Buffers,
    x: Any,
    activation: Activation,
    mixing: Mixing,
    u: Any,
    residual: Any,
    y: Any,
    sums: Any,
) -> None:
    buffers = _get_thread_buffers(thread, shared_buffers)
    begin, end = _get_thread_range(thread, shared_buffers, len(x))
    height = x.shape[1]
    result = buffers.outputs if plan.kernel_size else buffers.inputs
    zero_buffer(buffers.inputs)
    for group_start in range(begin, end, plan.group_size):
        image_count = min(plan.group_size, end - group_start)
        for top in range(0, height, plan.band_height):
            buffers.prefetch_queue[0, 0] = 0  # discard the pending prefetch requests
            for image in range(image_count):
                input_band = _locate_bands(plan, buffers.sample_order[group_start + image], image, top, height)[0]
                maps.read_input(x, input_band, activation, mixing, buffers.inputs)
                _prefetch_next_band(buffers, plan, x, mixing, group_start + image, top, height)
                enqueue_prefetch(
                    buffers.prefetch_queue, residual, buffers.sample_order[group_start + image], top, plan.band_height
                )
                enqueue_prefetch(
                    buffers.prefetch_queue, y, buffers.sample_order[group_start + image], top, plan.band_height
                )
            tile_count = _count_tiles(plan, image_count, top, height)
            for first_tile in range(0, tile_count, plan.chunk_size):
                if plan.uses_winograd:
                    winograd.forward(plan, buffers, u, first_tile, min(plan.chunk_size, tile_count - first_tile))
                else:
                    direct.forward(plan, buffers, u, first_tile, min(plan.chunk_size, tile_count - first_tile))
            for image in range(image_count):
                output_band = _locate_bands(plan, buffers.sample_order[group_start + image], image, top, height)[1]
                maps.write_output(result, output_band, residual, activation.rectifies_shortcut, y, sums)


@jit_subroutine
def _run_backward_slice(
    thread: int,
    plan: Plan,
    shared_buffers: Buffers,
    x: Any,
    activation: Activation,
    unmixing: Mixing,
    ut: Any,
    dy: Any,
    dx_addend: Any,
    dx: Any,
    sums: Any,
    subsampling: int,
) -> None:
    """Mixing commutes with the convolution, so only dy is mixed, once for both dx and the filter gradient."""
    x = x[:, ::subsampling, ::subsampling]
    dx_addend = dx_addend[:, ::subsampling, ::subsampling]
    dx = dx[:, ::subsampling, ::subsampling]
    buffers = _get_thread_buffers(thread, shared_buffers)
    begin, end = _get_thread_range(thread, shared_buffers, len(x))
    height = x.shape[1]
    result = buffers.input_gradients if plan.kernel_size else buffers.outputs
    ut = ut[: len(ut) if len(dx) else 0]
    no_mixing = Mixing(unmixing.a[:0], unmixing.b[:0], unmixing.permutation[:0])
    du, accumulate = MatrixBatch(buffers.du, 0, len(buffers.outputs) * LANES), boolean(False)
    zero_buffer(buffers.inputs)
    zero_buffer(buffers.input_gradients)
    zero_buffer(buffers.outputs)
    for group_start in range(begin, end, plan.group_size):
        image_count = min(plan.group_size, end - group_start)
        for top in range(0, height, plan.band_height):
            buffers.prefetch_queue[0, 0] = 0  # discard the pending prefetch requests
            for image in range(image_count):
                input_band, output_band = _locate_bands(
                    plan, buffers.sample_order[group_start + image], image, top, height
                )
                maps.read_output_gradient(dy, output_band, unmixing, buffers.outputs)
                if plan.kernel_size:
                    maps.read_input(x, input_band, activation, no_mixing, buffers.inputs)
                _prefetch_next_band(buffers, plan, dy, unmixing, group_start + image, top, height)
                _prefetch_next_band(buffers, plan, x, no_mixing, group_start + image, top, height)
                enqueue_prefetch(buffers.prefetch_queue, dx_addend, input_band.sample, top, plan.band_height)
                enqueue_prefetch(buffers.prefetch_queue, dx, input_band.sample, top, plan.band_height)
            tile_count = _count_tiles(plan, image_count, top, height)
            for first_tile in range(0, tile_count, plan.chunk_size):
                if plan.uses_winograd:
                    winograd.backward(
                        plan, buffers, ut, du, accumulate, first_tile, min(plan.chunk_size, tile_count - first_tile)
                    )
                else:
                    direct.backward(
                        plan, buffers, ut, du, accumulate, first_tile, min(plan.chunk_size, tile_count - first_tile)
                    )
                accumulate = True
            for image in range(image_count if len(dx) else 0):
                band = _locate_bands(plan, buffers.sample_order[group_start + image], image, top, height)[0]
                maps.write_input_gradient(result, band, x, activation, dx_addend, dx, sums)


@jit_subroutine
def _finish_backward(
    thread: int, plan: Plan, buffers: Buffers, x: Any, uses_batch_statistics: bool, affine: Any, dx: Any, d_filters: Any
) -> None:
    """Do the work that depends on the whole batch: add dx through the batch statistics, and sum the threads' `du`."""
    begin, end = _get_thread_range(thread, buffers, len(dx) if uses_batch_statistics else 0)
    for position in range(end - 1, begin - 1, -1):  # in reverse, because the last images are still cached
        maps.add_affine_gradient(x, buffers.sample_order[position], affine, dx)
    for panel in range(*_get_thread_range(thread, buffers, buffers.du.shape[1] if plan.kernel_size else 0)):
        filters.unpack_gradient(plan, buffers.du, buffers.taps[thread], d_filters, panel)
