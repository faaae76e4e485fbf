"""A 16-lane SIMD vector type for Numba. LLVM splits it into the registers that the CPU has.

Every buffer is a matrix stored in *panels*: blocks of LANES columns, each in row-major order. So
`matrix[panel, row * LANES + lane]` is the element in row `row` and column `panel * LANES + lane`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

# The decorator for functions that only compiled code calls. They do not allocate, so reference counting is disabled.
jit_subroutine = numba.njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class Vector(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


class VectorEmitter:
    """Emits LLVM IR for vectors of one floating-point dtype."""

    def __init__(self, context: Any, builder: ir.IRBuilder, dtype: types.Float) -> None:
        self.context = context
        self.builder = builder
        self.dtype = dtype
        self.vector = context.get_value_type(Vector(dtype))

    def make_constant(self, number: float) -> ir.Constant:
        return ir.Constant(self.vector, [float(number)] * LANES)

    def broadcast_scalar(self, scalar: ir.Value) -> ir.Value:
        zeros = ir.Constant(ir.VectorType(scalar.type, LANES), None)
        first_lane = self.builder.insert_element(zeros, scalar, cgutils.int32_t(0))
        return self.builder.shuffle_vector(first_lane, zeros, ir.Constant(ir.VectorType(cgutils.int32_t, LANES), None))

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.call_intrinsic("fmuladd", self.vector, a, b, c)

    def compute_offset(self, start: ir.Value | int, *terms: tuple[ir.Value | int, int]) -> ir.Value:
        """Emit `start` + Σ value * factor over the (value, factor) pairs in `terms`."""
        total = _to_ir_integer(start)
        for value, factor in terms:
            total = self.builder.add(total, self.builder.mul(_to_ir_integer(value), _to_ir_integer(factor)))
        return total

    def compute_address(
        self, array_type: types.Array, value: ir.Value, index: Sequence[ir.Value], width: int = 1
    ) -> ir.Value:
        """Emit a pointer to the element at `index`. The array's last axis must be contiguous.

        With NUMBA_BOUNDSCHECK=1, the first and the last of `width` consecutive elements are bounds-checked.
        """
        builder = self.builder
        array = self.context.make_array(array_type)(self.context, self.builder, value)
        if self.context.enable_boundscheck and width:
            sizes = cgutils.unpack_tuple(builder, array.shape)
            last_position = self.compute_offset(index[-1], (width - 1, 1))
            for position, size in zip((*index, last_position), (*sizes, sizes[-1]), strict=True):
                cgutils.do_boundscheck(self.context, builder, position, size)
        pointer = builder.bitcast(array.data, cgutils.voidptr_t)
        for position, stride in zip(index[:-1], cgutils.unpack_tuple(builder, array.strides)[:-1], strict=True):
            pointer = builder.gep(pointer, [builder.mul(position, stride)])
        return builder.gep(builder.bitcast(pointer, array.data.type), [index[-1]])

    def compute_vector_address(
        self, array_type: types.Array, value: ir.Value, index: Sequence[ir.Value], width: int = LANES
    ) -> Any:
        return self.builder.bitcast(self.compute_address(array_type, value, index, width), self.vector.as_pointer())

    def emit_load(self, array_type: types.Array, value: ir.Value, *index: ir.Value) -> ir.Value:
        return self.builder.load(self.compute_vector_address(array_type, value, index), align=1)

    def emit_store(self, vector: ir.Value, array_type: types.Array, value: ir.Value, *index: ir.Value) -> None:
        self.builder.store(vector, self.compute_vector_address(array_type, value, index), align=1)

    def compute_lane_mask(self, array_type: types.Array, value: ir.Value, start: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Emit whether a vector at `start` is entirely within the last axis, and the mask of its in-bounds lanes."""
        builder = self.builder
        array = self.context.make_array(array_type)(self.context, self.builder, value)
        remaining = builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], start)
        lanes = ir.Constant(ir.VectorType(cgutils.int32_t, LANES), list(range(LANES)))
        mask = builder.icmp_signed("<", lanes, self.broadcast_scalar(builder.trunc(remaining, cgutils.int32_t)))
        return builder.icmp_signed(">=", remaining, _to_ir_integer(LANES)), mask

    def call_intrinsic(self, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Emit a call to the LLVM intrinsic `name`, overloaded for this vector type."""
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        name = f"llvm.{name}.v{LANES}f{self.dtype.bitwidth}"
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)


def _to_ir_integer(value: ir.Value | int) -> ir.Value:
    return cgutils.intp_t(value) if isinstance(value, int) else value


def _get_index_type(array: types.Array) -> types.UniTuple:
    return types.UniTuple(types.intp, array.ndim)


@intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Load the vector that starts at `array[index]`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emitter = VectorEmitter(context, builder, array.dtype)
        return emitter.emit_load(array, args[0], *cgutils.unpack_tuple(builder, args[1]))

    return Vector(array.dtype)(array, _get_index_type(array)), codegen


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emitter = VectorEmitter(context, builder, array.dtype)
        emitter.emit_store(args[2], array, args[0], *cgutils.unpack_tuple(builder, args[1]))

    return types.void(array, _get_index_type(array), vector), codegen


@intrinsic
def load_masked(typing_context: Any, array: Any, index: Any) -> Any:
    """Masked `load_vector`, for any channel count: lanes past the end of the last axis are 0."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emitter = VectorEmitter(context, builder, array.dtype)
        indices = cgutils.unpack_tuple(builder, args[1])
        _, mask = emitter.compute_lane_mask(array, args[0], indices[-1])
        pointer = emitter.compute_vector_address(array, args[0], indices, 1)
        return emitter.call_intrinsic(
            "masked.load", emitter.vector, pointer, cgutils.int32_t(1), mask, emitter.make_constant(0)
        )

    return Vector(array.dtype)(array, _get_index_type(array)), codegen


@intrinsic
def store_masked(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Masked `store_vector`: lanes past the end of the last axis are not written."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emitter = VectorEmitter(context, builder, array.dtype)
        indices = cgutils.unpack_tuple(builder, args[1])
        is_in_bounds, mask = emitter.compute_lane_mask(array, args[0], indices[-1])
        with builder.if_else(is_in_bounds) as (in_bounds, out_of_bounds):  # masked stores are slow on some CPUs
            with in_bounds:
                emitter.emit_store(args[2], array, args[0], *indices)
            with out_of_bounds:
                pointer = emitter.compute_vector_address(array, args[0], indices, 1)
                emitter.call_intrinsic("masked.store", ir.VoidType(), args[2], pointer, cgutils.int32_t(1), mask)

    return types.void(array, _get_index_type(array), vector), codegen


@intrinsic
def broadcast_scalar(typing_context: Any, like: Any, number: Any) -> Any:
    """Broadcast `number` to every lane, in the dtype of the array `like`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return VectorEmitter(context, builder, like.dtype).broadcast_scalar(args[1])

    return Vector(like.dtype)(like, like.dtype), codegen


@intrinsic
def select_less_equal(typing_context: Any, value: Any, limit: Any, if_true: Any, if_false: Any) -> Any:
    """Select `if_true` where `value <= limit`, and `if_false` elsewhere, including where `value` is NaN."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", args[0], args[1]), args[2], args[3])

    return value(value, value, value, value), codegen


def _register_operator(function: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply_instruction(typing_context: Any, a: Any, b: Any) -> Any:
        # "contract" permits fused multiply-add, and no other fast-math transformation.
        return a(a, b), lambda context, builder, _, args: getattr(builder, instruction)(*args, flags=["contract"])

    @overload(function, jit_options={"_nrt": False})
    def select_implementation(a, b):  # type: ignore[no-untyped-def]  # Numba requires exactly the lambda's signature
        return (lambda a, b: apply_instruction(a, b)) if isinstance(a, Vector) and a == b else None


_register_operator(operator.add, "fadd")
_register_operator(operator.iadd, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")


@jit_subroutine
def zero_buffer(buffer: Any) -> None:
    for panel in range(len(buffer)):
        for start in range(0, buffer.shape[1], LANES):
            store_vector(buffer, (panel, start), broadcast_scalar(buffer, 0))
