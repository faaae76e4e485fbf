"""3×3 convolutions with stride 1, by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).

A 4×4 *tile* of the output depends on a 6×6 patch d of the input and on a 3×3 filter g:

    tile = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A

That takes 36 multiplications instead of 144. Summed over the input channels, each of the 36 *points* is one matrix
product, m = v u, of the transformed patches v and the transformed filters u. The backward pass applies the transpose
of each step, in reverse order.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cifar_runs.fused.kernels.plans import Buffers, Plan
from cifar_runs.fused.kernels.products import MatrixBatch, multiply, multiply_transposed
from cifar_runs.fused.kernels.vectors import LANES, VectorEmitter, jit_subroutine

# The interpolation nodes, besides infinity. They give a smaller rounding error than the usual 0, ±1 and ±2, and A and
# B are still exactly representable in float32.
_NODES = np.array([0, 0.625, -0.625, 1.5, -1.5])


def _build_matrices() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the Toom-Cook matrices Aᵀ, G and Bᵀ: A and G evaluate a polynomial at the nodes, and B interpolates."""

    def build_evaluation_matrix(term_count: int) -> np.ndarray:
        return np.vstack([np.vander(_NODES, term_count, increasing=True), np.eye(term_count)[-1]])

    other_nodes = [np.delete(_NODES, i) for i in range(len(_NODES))]
    lagrange = [np.append(np.poly(roots)[::-1], 0) for roots in other_nodes]
    divisors = [np.prod(node - roots) for node, roots in zip(_NODES, other_nodes, strict=True)]
    return (
        build_evaluation_matrix(4).T,
        build_evaluation_matrix(3) / np.array([*divisors, 1])[:, None],
        np.array([*lagrange, np.poly(_NODES)[::-1]]),
    )


AT, G, BT = _build_matrices()

# The factor by which rounding errors exceed those of direct convolution. Winograd's 36 products are larger than the
# direct 9, and partly cancel. This is the ratio of their root-mean-square sums at the tile's worst pixel, for
# independent inputs and weights.
ROUNDING_GROWTH = float((AT**2 @ ((G**2).sum(1) * (BT**2).sum(1))).max() / 3)


def _make_transform(matrix: np.ndarray, accumulate: bool = False) -> Any:
    """Return an intrinsic for X → matrix X matrixᵀ, where X is a square grid of vectors.

    A grid is specified by its buffer and (panel, first buffer row, vertical stride, horizontal stride), with the
    strides in buffer rows. With `accumulate`, the result is added to the target. No multiplications are emitted for
    the zeros of `matrix`, and LLVM removes those by 1.
    """
    target_size, source_size = matrix.shape

    @intrinsic
    def transform_grid(typing_context: Any, source: Any, source_grid: Any, target: Any, target_grid: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
            emitter = VectorEmitter(context, builder, source.dtype)

            def compute_index(grid: Any, i: int, j: int) -> tuple[Any, Any]:
                panel, first_row, vertical_stride, horizontal_stride = cgutils.unpack_tuple(builder, grid)
                return panel, emitter.compute_offset(
                    0, (first_row, LANES), (vertical_stride, i * LANES), (horizontal_stride, j * LANES)
                )

            def emit_weighted_sum(weights: np.ndarray, vectors: list[Any], total: Any = None) -> Any:
                for k in sorted(np.flatnonzero(weights), key=lambda k: weights[k] != 1):
                    if total is None:
                        total = builder.fmul(emitter.make_constant(weights[k]), vectors[k])
                    else:
                        total = emitter.multiply_add(emitter.make_constant(weights[k]), vectors[k], total)
                return total

            transformed_columns = []
            for j in range(source_size):
                column = [emitter.emit_load(source, args[0], *compute_index(args[1], i, j)) for i in range(source_size)]
                transformed_columns.append([emit_weighted_sum(weights, column) for weights in matrix])
            for i in range(target_size):
                row = [column[i] for column in transformed_columns]
                for j, weights in enumerate(matrix):
                    location = (target, args[2], *compute_index(args[3], i, j))
                    initial = emitter.emit_load(*location) if accumulate else None
                    emitter.emit_store(emit_weighted_sum(weights, row, initial), *location)

        grid = types.UniTuple(types.intp, 4)
        return types.void(source, grid, target, grid), codegen

    return transform_grid


_transform_patch = _make_transform(BT)
_add_patch_gradient = _make_transform(BT.T, accumulate=True)
_transform_output, _transform_output_gradient = _make_transform(AT), _make_transform(AT.T)
_transform_filter = _make_transform(G)
_add_tap_gradients = _make_transform(G.T, accumulate=True)


@jit_subroutine
def transform_filters(taps: Any, u: Any, panel: int, row_count: int) -> None:
    """Compute u = G g Gᵀ for one panel of filters, stored in `taps` as 9 matrices of `row_count` rows."""
    for row in range(row_count):
        _transform_filter(taps, (0, row, 3 * row_count, row_count), u, (panel, row, 6 * row_count, row_count))


@jit_subroutine
def add_filter_gradient(du: Any, taps: Any, panel: int, row_count: int) -> None:
    for row in range(row_count):
        _add_tap_gradients(du, (panel, row, 6 * row_count, row_count), taps, (0, row, 3 * row_count, row_count))


@jit_subroutine
def _transform_patches(plan: Plan, buffers: Buffers, first_tile: int, tile_count: int) -> None:
    for panel in range(len(buffers.v)):
        for tile in range(tile_count):
            patch = (panel, buffers.tile_origins[first_tile + tile, 0], plan.input_width, 1)
            points = (panel, tile, 6 * plan.matrix_pitch, plan.matrix_pitch)
            _transform_patch(buffers.inputs, patch, buffers.v, points)


@jit_subroutine
def forward(plan: Plan, buffers: Buffers, u: Any, first_tile: int, tile_count: int) -> None:
    """Compute `tile_count` tiles of `buffers.outputs`, starting at index `first_tile`."""
    v = MatrixBatch(buffers.v, 0, plan.matrix_pitch)
    m = MatrixBatch(buffers.m, 0, plan.matrix_pitch)
    _transform_patches(plan, buffers, first_tile, tile_count)
    u_batch = MatrixBatch(u, 0, plan.in_channels)
    multiply(buffers.prefetch_queue, plan.matrix_count, m, v, u_batch, tile_count, plan.in_channels, False)
    for panel in range(len(buffers.m)):
        for tile in range(tile_count):
            output_tile = (panel, buffers.tile_origins[first_tile + tile, 1], plan.output_width, 1)
            points = (panel, tile, 6 * plan.matrix_pitch, plan.matrix_pitch)
            _transform_output(buffers.m, points, buffers.outputs, output_tile)


@jit_subroutine
def backward(
    plan: Plan, buffers: Buffers, ut: Any, du: MatrixBatch, accumulate: bool, first_tile: int, tile_count: int
) -> None:
    """Compute duᵀ = dmᵀ v and, unless `ut` is empty, dv = dm uᵀ, from the tiles' gradient in `buffers.outputs`."""
    v = MatrixBatch(buffers.v, 0, plan.matrix_pitch)
    dm = MatrixBatch(buffers.m, 0, plan.matrix_pitch)
    _transform_patches(plan, buffers, first_tile, tile_count)
    for panel in range(len(buffers.m)):
        for tile in range(tile_count):
            output_tile = (panel, buffers.tile_origins[first_tile + tile, 1], plan.output_width, 1)
            points = (panel, tile, 6 * plan.matrix_pitch, plan.matrix_pitch)
            _transform_output_gradient(buffers.outputs, output_tile, buffers.m, points)
    multiply_transposed(buffers.prefetch_queue, plan.matrix_count, du, dm, v, plan.out_channels, tile_count, accumulate)
    if len(ut):
        ut_batch = MatrixBatch(ut, 0, plan.out_channels)
        multiply(buffers.prefetch_queue, plan.matrix_count, v, dm, ut_batch, tile_count, plan.out_channels, False)
        for panel in range(len(buffers.v)):
            for tile in range(tile_count):
                patch = (panel, buffers.tile_origins[first_tile + tile, 0], plan.input_width, 1)
                points = (panel, tile, 6 * plan.matrix_pitch, plan.matrix_pitch)
                _add_patch_gradient(buffers.v, points, buffers.input_gradients, patch)
