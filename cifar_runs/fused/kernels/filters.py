"""Packing of filters (K, C, height, width) into panel matrices, and unpacking of their gradient."""

from typing import Any

from cifar_runs.fused.kernels import winograd
from cifar_runs.fused.kernels.plans import Plan
from cifar_runs.fused.kernels.vectors import LANES, jit_subroutine, load_vector, store_masked, store_vector, zero_buffer


@jit_subroutine
def pack_panel(plan: Plan, filters: Any, taps: Any, u: Any, panel: int) -> None:
    """Fill one panel of `u`: one matrix per tap or Winograd point, whose rows are axis 1 of `filters`."""
    target = taps if plan.uses_winograd else u[panel : panel + 1]
    column_count, row_count = min(LANES, len(filters) - panel * LANES), filters.shape[1]
    zero_buffer(target)
    for i in range(plan.kernel_size):
        for j in range(plan.kernel_size):
            for row in range(row_count):
                start = ((i * plan.kernel_size + j) * row_count + row) * LANES
                for lane in range(column_count):
                    target[0, start + lane] = filters[panel * LANES + lane, row, i, j]
    if plan.uses_winograd:
        winograd.transform_filters(taps, u, panel, row_count)


@jit_subroutine
def unpack_gradient(plan: Plan, du: Any, taps: Any, d_filters: Any, panel: int) -> None:
    """Sum one panel of the per-thread gradients `du` into the channels-last `d_filters` (K, height, width, C)."""
    row_count = du.shape[2] // (LANES * plan.matrix_count)
    zero_buffer(taps)
    for thread in range(len(du)):
        if plan.uses_winograd:
            winograd.add_filter_gradient(du[thread], taps, panel, row_count)
        else:
            for start in range(0, du.shape[2], LANES):
                store_vector(taps, (0, start), load_vector(taps, (0, start)) + load_vector(du, (thread, panel, start)))
    for row in range(len(d_filters)):
        for i in range(plan.kernel_size):
            for j in range(plan.kernel_size):
                tap = load_vector(taps, (0, ((i * plan.kernel_size + j) * row_count + row) * LANES))
                store_masked(d_filters, (row, i, j, panel * LANES), tap)
