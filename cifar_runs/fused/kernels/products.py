"""Matrix multiplication in the panel layout. An output block stays in registers during the whole reduction."""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from cifar_runs.fused.kernels.prefetching import prefetch_next_lines
from cifar_runs.fused.kernels.vectors import LANES, VectorEmitter, jit_subroutine


class MatrixBatch(NamedTuple):
    """Matrices of one shape in one buffer. Matrix i begins at row `start + i * step`."""

    buffer: Any
    start: int
    step: int


# A block's accumulators fill half of the CPU's vector registers in float32: 16 vectors with AVX-512, otherwise 4.
_HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
_ACCUMULATOR_COUNT, _PANELS_PER_BLOCK = (16, 2) if _HAS_AVX512 else (4, 1)


def _make_block_kernel(panel_count: int, transposed: bool) -> Any:
    """Return an intrinsic for one block, `panel_count` panels wide, of out = a b or, if `transposed`, out = aᵀ b."""
    row_count = _ACCUMULATOR_COUNT // panel_count

    @intrinsic
    def multiply_block(typing_context: Any, out: Any, a: Any, b: Any, offsets: Any, depth: Any, accumulate: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
            emitter = VectorEmitter(context, builder, out.dtype)
            out_start, a_start, b_start, row, panel = cgutils.unpack_tuple(builder, args[3])
            lanes, depth = cgutils.intp_t(LANES), args[4]
            accumulators = {
                (r, p): cgutils.alloca_once(builder, emitter.vector)
                for r in range(row_count)
                for p in range(panel_count)
            }

            def locate_output(r: int, p: int) -> tuple[Any, ...]:
                """Return the arguments of `emit_load` and `emit_store` for row r and panel p of the block."""
                panel_index = emitter.compute_offset(panel, (p, 1))
                element_index = emitter.compute_offset(r * LANES, (out_start, LANES), (row, LANES))
                return out, args[0], panel_index, element_index

            def add_outer_product(k: Any, a_panel: Any, a_first: Any, a_step: int) -> None:
                b_row = emitter.compute_offset(0, (b_start, LANES), (k, LANES))
                b_vectors = [
                    emitter.emit_load(b, args[2], emitter.compute_offset(panel, (p, 1)), b_row)
                    for p in range(panel_count)
                ]
                for r in range(row_count):
                    a_index = (a_panel, emitter.compute_offset(a_first, (r, a_step)))
                    element = emitter.compute_address(a, args[1], a_index)
                    a_vector = emitter.broadcast_scalar(builder.load(element))
                    for p in range(panel_count):
                        updated = emitter.multiply_add(a_vector, b_vectors[p], builder.load(accumulators[r, p]))
                        builder.store(updated, accumulators[r, p])

            for accumulator in accumulators.values():
                builder.store(emitter.make_constant(0), accumulator)
            if transposed:
                with cgutils.for_range(builder, depth) as k:
                    a_first = emitter.compute_offset(builder.urem(row, lanes), (a_start, LANES), (k.index, LANES))
                    add_outer_product(k.index, builder.udiv(row, lanes), a_first, 1)
            else:
                with cgutils.for_range_slice(builder, cgutils.intp_t(0), depth, lanes) as (column, a_panel):
                    remaining = builder.sub(depth, column)
                    lane_count = builder.select(builder.icmp_signed("<", remaining, lanes), remaining, lanes)
                    with cgutils.for_range(builder, lane_count) as lane:
                        a_first = emitter.compute_offset(lane.index, (a_start, LANES), (row, LANES))
                        add_outer_product(builder.add(column, lane.index), a_panel, a_first, LANES)
            with builder.if_then(args[5]):
                for position, accumulator in accumulators.items():
                    total = builder.fadd(builder.load(accumulator), emitter.emit_load(*locate_output(*position)))
                    builder.store(total, accumulator)
            for position, accumulator in accumulators.items():
                emitter.emit_store(builder.load(accumulator), *locate_output(*position))

        return types.void(out, a, b, types.UniTuple(types.intp, 5), types.intp, types.boolean), codegen

    return multiply_block


def _make_batch_multiply(transposed: bool) -> Any:
    multiply_wide_block = _make_block_kernel(_PANELS_PER_BLOCK, transposed)
    multiply_narrow_block = _make_block_kernel(1, transposed)

    @jit_subroutine
    def multiply_batch(
        prefetch_queue: Any,
        matrix_count: int,
        out: MatrixBatch,
        a: MatrixBatch,
        b: MatrixBatch,
        row_count: int,
        depth: int,
        accumulate: bool,
    ) -> None:
        """Compute `matrix_count` products, and add them to `out` if `accumulate`. If `out.step` is 0 they are summed.

        `row_count` is rounded up to a whole block, so `out` and `a` must have enough padding rows.
        """
        panel_count = len(out.buffer)
        for i in range(matrix_count):
            starts = (out.start + i * out.step, a.start + i * a.step, b.start + i * b.step)
            should_accumulate = accumulate or (i > 0 and out.step == 0)
            for panel in range(0, panel_count, _PANELS_PER_BLOCK):
                is_wide = panel + _PANELS_PER_BLOCK <= panel_count
                block_height = _ACCUMULATOR_COUNT // _PANELS_PER_BLOCK if is_wide else _ACCUMULATOR_COUNT
                for row in range(0, row_count, block_height):
                    prefetch_next_lines(prefetch_queue)
                    offsets = (starts[0], starts[1], starts[2], row, panel)
                    if is_wide:
                        multiply_wide_block(out.buffer, a.buffer, b.buffer, offsets, depth, should_accumulate)
                    else:
                        multiply_narrow_block(out.buffer, a.buffer, b.buffer, offsets, depth, should_accumulate)

    return multiply_batch


multiply = _make_batch_multiply(transposed=False)
multiply_transposed = _make_batch_multiply(transposed=True)
