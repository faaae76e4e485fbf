"""Software prefetching, issued in small increments so that memory latency overlaps with the matrix multiplications.

A prefetch queue is an int64 array whose rows from 1 on are (next address, end address) requests. `queue[0, 0]` is the
index of the last pending request, which is served first, or 0 if there is none.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from cifar_runs.fused.kernels.vectors import jit_subroutine

_CACHE_LINE_BYTES = 64
_LINES_PER_STEP = 16


@intrinsic
def _prefetch_address(typing_context: Any, address: Any) -> Any:
    """Emit a prefetch instruction. It is only a hint, so an invalid `address` does not fault."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        read_access, l2_locality, data_cache = (cgutils.int32_t(flag) for flag in (0, 2, 1))
        arguments = (builder.inttoptr(args[0], cgutils.voidptr_t), read_access, l2_locality, data_cache)
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), arguments)

    return types.void(types.int64), codegen


@jit_subroutine
def enqueue_prefetch(queue: Any, maps: Any, sample: int, top: int, row_count: int) -> None:
    """Request `row_count` rows of one image, from row `top`. Ignores `maps` if it is empty or its rows are strided."""
    if sample < len(maps) and maps.strides[1] == maps.shape[2] * maps.shape[3] * maps.itemsize:
        last = queue[0, 0] = queue[0, 0] + 1
        queue[last, 0] = maps.ctypes.data + sample * maps.strides[0] + top * maps.strides[1]
        queue[last, 1] = queue[last, 0] + min(row_count, maps.shape[1] - top) * maps.strides[1]


@jit_subroutine
def prefetch_next_lines(queue: Any) -> None:
    """Prefetch the next _LINES_PER_STEP cache lines of the last pending request."""
    last = queue[0, 0]
    if last > 0:
        address = queue[last, 0]
        for cache_line in range(_LINES_PER_STEP):
            _prefetch_address(address + cache_line * _CACHE_LINE_BYTES)
        queue[last, 0] = address + _LINES_PER_STEP * _CACHE_LINE_BYTES
        if queue[last, 0] >= queue[last, 1]:
            queue[0, 0] = last - 1
