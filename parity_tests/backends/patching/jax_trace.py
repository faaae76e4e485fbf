"""Runs JAX code eagerly on NumPy kernels, and reports each operation to an observer.

XLA compiles each operator for each shape, which takes far longer than a verification's arithmetic. This module
replaces JAX's evaluation trace instead. With `jit` disabled, a model runs as ordinary Python, as in PyTorch.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import ad_util, core, linear_util

from parity_tests.backends.dtypes import is_rounded_to_float32
from parity_tests.backends.jax_operations import (
    FLOAT32,
    Operation,
    create_array,
    get_operation,
    get_storage_dtype,
    is_differentiable,
    is_key_dtype,
    read_array,
)
from parity_tests.backends.jax_tape import TapeEdge, TapeNode
from parity_tests.errors import CouldNotCheck

# The parameter that holds the body of each primitive that only calls a jaxpr.
_BODY_PARAMETERS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}
# With `jit` disabled, such draws would look fresh.
GLOBAL_RNG_MESSAGE = (
    "The JAX code draws from numpy.random or random. Under jit, those numbers are fixed when the function is traced, "
    "and repeat in every call. Use jax.random or keras.random."
)


class ConcreteTracer(core.Tracer):
    """An array whose values are known. JAX sees the dtype that the model asked for, even where `value` is float64.

    Attributes:
        edge: The entry on the tape, if a gradient is needed.
        is_constant: The value depends on no input or tensor of the model.
        layout, origin: For the observer.
    """

    __slots__ = ("edge", "is_constant", "layout", "origin", "value")

    def __init__(self, value: np.ndarray, aval: Any, edge: TapeEdge | None = None, is_constant: bool = True) -> None:
        self._trace, self.aval, self.value, self.edge, self.is_constant = _TRACE, aval, value, edge, is_constant
        self.layout: Any = None
        self.origin: Any = None

    def to_concrete_value(self) -> np.ndarray | None:
        return None if is_key_dtype(self.dtype) else self.value

    def __array__(self, dtype: Any = None, context: None = None, copy: bool | None = None) -> np.ndarray:
        if self.edge is not None:
            raise jax.errors.TracerArrayConversionError(self)  # as under `jax.grad`
        return np.array(self.value, dtype, copy=copy)

    def full_lower(self) -> Any:
        """JAX's own evaluation calls this, so a tracer that a user's object has kept remains usable."""
        return self if _TRACE.observer else create_array(self.value, self.aval)

    def __float__(self) -> float:
        return float(np.asarray(self))

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def copy_with_edge(self, edge: TapeEdge | None) -> "ConcreteTracer":
        tracer = ConcreteTracer(self.value, self.aval, edge, self.is_constant)
        tracer.layout, tracer.origin = self.layout, self.origin
        return tracer


class Observer:
    """Is told of each operation. This base class only notes whether a value was rounded to float32."""

    used_float32 = False

    def read_operands(self, operation: Operation, operands: Sequence[ConcreteTracer]) -> list[np.ndarray]:
        """Return the values on which `operation` is evaluated."""
        return [x.value for x in operands]

    def record_results(
        self, operation: Operation, operands: Sequence[ConcreteTracer], results: Sequence[ConcreteTracer]
    ) -> None:
        """May change the results' values."""

    def prepare_operands(self, operands: Sequence[ConcreteTracer]) -> None:
        """Called before a function with a custom derivative reads `operands`."""

    def record_copy(self, original: ConcreteTracer, copy: ConcreteTracer) -> None:
        """Called for a new tracer of the same value, which has another entry on the tape."""


class _NumpyTrace(core.Trace):
    """With an observer, it returns tracers. Otherwise it returns JAX's own arrays."""

    def __init__(self) -> None:
        super().__init__()
        self.observer: Observer | None = None
        self.upcast = False  # float32 is stored as float64
        # Flax lets a variable be updated only under the trace that created it, which it identifies by this attribute.
        self._weakref = core.eval_trace._weakref

    def stage_value(self, value: Any) -> Any:
        if self.observer:
            return self.wrap_value(value)
        return value if isinstance(value, jax.Array) else create_array(read_array(value), core.typeof(value))

    def wrap_value(self, x: Any) -> ConcreteTracer:
        if type(x) is ConcreteTracer:
            return x
        if isinstance(x, core.Tracer):
            raise core.escaped_tracer_error(x)
        aval, values = core.typeof(x), read_array(x)
        if self.observer and self.upcast and not self.observer.used_float32 and (values.ndim or aval.dtype == FLOAT32):
            self.observer.used_float32 = is_rounded_to_float32(values)
        return ConcreteTracer(values.astype(get_storage_dtype(aval.dtype, self.upcast), copy=False), aval)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        name, observer = primitive.name, self.observer
        if name in _BODY_PARAMETERS or name in ("cond", "while"):
            with core.set_current_trace(self):
                return self._run_control_flow(name, args, params)
        if name == "device_put":
            return list(map(self.stage_value, args))
        operands = list(map(self.wrap_value, args))
        operation = get_operation(primitive, tuple([x.aval for x in operands]), tuple(params.items()), self.upcast)
        if observer is None:
            with np.errstate(all="ignore"):
                values = operation.compute_outputs(*[x.value for x in operands])
            results: list[Any] = list(map(create_array, values, operation.out_avals))
        elif name == "convert_element_type" and operation.out_avals[0] == operands[0].aval:
            return operands[0]
        else:
            results = self._apply_operation(observer, operation, operands)
        return results if primitive.multiple_results else results[0]

    def _apply_operation(self, observer: Observer, operation: Operation, operands: list[ConcreteTracer]) -> list[Any]:
        values = observer.read_operands(operation, operands)
        is_constant = all(x.is_constant for x in operands)
        results = [
            ConcreteTracer(y, aval, None, is_constant)
            for y, aval in zip(operation.compute_outputs(*values), operation.out_avals, strict=True)
        ]
        if operation.rounds_to_float32:
            observer.used_float32 = True
        parents = [x.edge for x in operands if x.edge]
        if parents and operation.name != "stop_gradient" and (floats := list(filter(is_differentiable, results))):
            program = operation.get_gradient_program(tuple([x.edge is not None for x in operands]))
            saved = [x if is_used else None for x, is_used in zip(values, program.used_inputs, strict=False)]
            avals = [y.aval for y in floats]
            node = TapeNode(
                parents, lambda gys: program.compute_outputs(*saved, *_fill_gradients(gys, avals)), len(floats)
            )
            for index, y in enumerate(floats):
                y.edge = TapeEdge(node, index)
        observer.record_results(operation, operands, results)
        return results

    def _run_control_flow(self, name: str, args: Sequence[Any], params: Any) -> Any:
        """These primitives occur where JAX traces a function although `jit` is disabled, as in `jax.checkpoint`."""
        if name == "cond":
            return _run_jaxpr(params["branches"][int(to_numpy(args[0]))], args[1:])
        if name != "while":
            return _run_jaxpr(params[_BODY_PARAMETERS[name]], args)
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]
        carry = args[carry_start:]
        while to_numpy(*_run_jaxpr(params["cond_jaxpr"], [*args[:body_start], *carry])).any():
            if params["cond_jaxpr"].out_avals[0].shape:
                raise CouldNotCheck("A lax.while_loop whose condition is batched by vmap cannot be traced.")
            carry = _run_jaxpr(params["body_jaxpr"], [*args[body_start:carry_start], *carry])
        return carry

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **_: Any) -> Any:
        """The rule is linear in the tangents, so the tape of its tangent outputs is the function's gradient."""
        with core.set_current_trace(self):
            if not any(map(_needs_gradient, args)):
                return fun.call_wrapped(*args)
            operands = self._prepare_operands(args)
            tangents = [_create_zeros(x.aval.to_tangent_aval(), x.edge) for x in operands]
            outputs = list(jvp.call_wrapped(*[self._copy_tracer(x, None) for x in operands], *tangents))
        primals, tangents = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
        results = list(map(self.wrap_value, primals))
        for index, tangent in enumerate(tangents):
            if _needs_gradient(tangent):
                results[index] = self._copy_tracer(results[index], tangent.edge)
        return results

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, *, out_trees: Any, **_: Any
    ) -> Any:
        with core.set_current_trace(self):
            if not any(map(_needs_gradient, args)):
                return fun.call_wrapped(*args)
            operands = self._prepare_operands(args)
            primals = [self._copy_tracer(x, None) for x in operands]
            needs_gradient = list(map(_needs_gradient, operands))
            with linear_util.store_scope() as stores:
                outputs = iter(
                    fwd.call_wrapped(*[x for pair in zip(primals, needs_gradient, strict=True) for x in pair])
                )
                *_trees, forwarded_inputs = out_trees()
        residuals = [next(outputs) if index is None else primals[index] for index in forwarded_inputs]
        results = list(map(self.wrap_value, outputs))
        avals = [y.aval.to_tangent_aval() for y in results]

        def compute_gradients(gys: list[Any]) -> list[Any]:
            cotangents = map(ConcreteTracer, _fill_gradients(gys, avals), avals)
            with linear_util.store_scope(list(stores.items())):
                gxs, _logs = bwd.call_wrapped(*residuals, *cotangents)
            return [
                None if isinstance(gx, ad_util.Zero) else self.wrap_value(gx).value
                for gx, is_needed in zip(gxs, needs_gradient, strict=True)
                if is_needed
            ]

        node = TapeNode([x.edge for x in operands if x.edge], compute_gradients, len(results))
        return [
            self._copy_tracer(y, TapeEdge(node, i) if is_differentiable(y) else None) for i, y in enumerate(results)
        ]

    def _copy_tracer(self, x: ConcreteTracer, edge: TapeEdge | None) -> ConcreteTracer:
        copy = x.copy_with_edge(edge)
        if self.observer:
            self.observer.record_copy(x, copy)
        return copy

    def _prepare_operands(self, args: Sequence[Any]) -> list[ConcreteTracer]:
        operands = list(map(self.wrap_value, args))
        if self.observer:
            self.observer.prepare_operands(operands)
        return operands


_TRACE = _NumpyTrace()  # one instance, so that a tracer that a model stores stays valid in its next call


def _run_jaxpr(jaxpr: Any, args: Sequence[Any]) -> list[Any]:
    return list(core.eval_jaxpr(jaxpr, jaxpr.consts, *args))


def _needs_gradient(x: Any) -> bool:
    return type(x) is ConcreteTracer and x.edge is not None


def _create_zeros(aval: Any, edge: TapeEdge | None) -> Any:
    if not is_differentiable(aval):
        return np.zeros(aval.shape, aval.dtype)
    return ConcreteTracer(
        np.broadcast_to(np.zeros((), get_storage_dtype(aval.dtype, _TRACE.upcast)), aval.shape), aval, edge
    )


def _fill_gradients(gradients: Sequence[Any], avals: Sequence[Any]) -> list[np.ndarray]:
    return [np.zeros(aval.shape) if gy is None else gy for gy, aval in zip(gradients, avals, strict=True)]


def create_tracer(values: np.ndarray, needs_gradient: bool = False) -> ConcreteTracer:
    """An input or a tensor of a model. Its gradient is `compute_leaf_gradients(...)[tracer.edge]`."""
    edge = TapeEdge(TapeNode()) if needs_gradient else None
    return ConcreteTracer(values, core.ShapedArray(values.shape, values.dtype), edge, is_constant=False)


def to_tracer(x: Any) -> ConcreteTracer:
    return _TRACE.wrap_value(x)


def to_numpy(x: Any) -> np.ndarray:
    return x.value if type(x) is ConcreteTracer else read_array(x)


def is_evaluating() -> bool:
    """False within a transformation such as `vmap`, where values are not known."""
    return core.trace_ctx.trace is _TRACE


def _skip_checkpoint(function: Any = None, **_: Any) -> Any:
    return function or _skip_checkpoint


@contextlib.contextmanager
def evaluate_with_numpy(
    observer: Observer | None = None, upcast: bool = True, enable_x64: bool = True
) -> Iterator[None]:
    """Within the block, JAX compiles nothing that has a NumPy kernel.

    Without `observer`, as for constructing a model, results are JAX's own arrays in their own dtypes. With one, they
    are `ConcreteTracer`s, `upcast` computes float32 as float64, and `enable_x64` is JAX's setting of that name.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(_TRACE, observer=observer, upcast=bool(observer) and upcast))
        if observer:
            stack.enter_context(jax.enable_x64(enable_x64))
            stack.enter_context(np.errstate(all="ignore"))
        # Recomputation changes no value, but it would hide the layers within it.
        stack.enter_context(mock.patch.multiple(jax, checkpoint=_skip_checkpoint, remat=_skip_checkpoint))
        stack.enter_context(jax.disable_jit())
        stack.enter_context(core.set_current_trace(_TRACE))
        yield
