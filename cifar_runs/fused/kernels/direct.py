"""1×1 and strided convolutions, as a sum of one matrix product per filter tap. A tile is a single output pixel."""

from typing import Any

from cifar_runs.fused.kernels.plans import Buffers, Plan
from cifar_runs.fused.kernels.products import MatrixBatch, multiply, multiply_transposed
from cifar_runs.fused.kernels.vectors import LANES, jit_subroutine, load_vector, store_vector


@jit_subroutine
def _copy_taps(plan: Plan, buffers: Buffers, first_tile: int, tile_count: int, is_backward: bool) -> None:
    """Gather each tap's inputs into `buffers.v` (im2col) or, if `is_backward`, scatter-add its gradients (col2im)."""
    for panel in range(len(buffers.v)):
        for tap in range(plan.matrix_count):
            tap_offset = tap // plan.kernel_size * plan.input_width + tap % plan.kernel_size
            for tile in range(tile_count):
                input_index = (panel, (buffers.tile_origins[first_tile + tile, 0] + tap_offset) * LANES)
                v_index = (panel, (tap * plan.matrix_pitch + tile) * LANES)
                if is_backward:
                    total = load_vector(buffers.input_gradients, input_index) + load_vector(buffers.v, v_index)
                    store_vector(buffers.input_gradients, input_index, total)
                else:
                    store_vector(buffers.v, v_index, load_vector(buffers.inputs, input_index))


@jit_subroutine
def forward(plan: Plan, buffers: Buffers, u: Any, first_tile: int, tile_count: int) -> None:
    """Compute `tile_count` pixels of `buffers.outputs`, starting at index `first_tile`."""
    v = MatrixBatch(buffers.inputs, first_tile, 0)
    if plan.kernel_size > 1:
        v = MatrixBatch(buffers.v, 0, plan.matrix_pitch)
        _copy_taps(plan, buffers, first_tile, tile_count, False)
    out = MatrixBatch(buffers.outputs, first_tile, 0)
    u_batch = MatrixBatch(u, 0, plan.in_channels)
    multiply(buffers.prefetch_queue, plan.matrix_count, out, v, u_batch, tile_count, plan.in_channels, False)


@jit_subroutine
def backward(
    plan: Plan, buffers: Buffers, ut: Any, du: MatrixBatch, accumulate: bool, first_tile: int, tile_count: int
) -> None:
    """Compute duᵀ = dmᵀ v and, unless `ut` is empty, dv = dm uᵀ, where dm is the gradient in `buffers.outputs`."""
    v = MatrixBatch(buffers.inputs, first_tile, 0)
    dv = MatrixBatch(buffers.input_gradients, first_tile, 0)
    dm = MatrixBatch(buffers.outputs, first_tile, 0)
    if plan.kernel_size > 1:
        v = dv = MatrixBatch(buffers.v, 0, plan.matrix_pitch)
        _copy_taps(plan, buffers, first_tile, tile_count, False)
    multiply_transposed(buffers.prefetch_queue, plan.matrix_count, du, dm, v, plan.out_channels, tile_count, accumulate)
    if len(ut):
        ut_batch = MatrixBatch(ut, 0, plan.out_channels)
        multiply(buffers.prefetch_queue, plan.matrix_count, dv, dm, ut_batch, tile_count, plan.out_channels, False)
        if plan.kernel_size > 1:
            _copy_taps(plan, buffers, first_tile, tile_count, True)
