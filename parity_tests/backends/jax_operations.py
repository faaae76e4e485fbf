"""Evaluates a JAX primitive, and its gradient, on NumPy arrays. Gradients come from JAX's own rules."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax._src import core, literals

from parity_tests.backends.jax_kernels import KERNELS, Kernel
from parity_tests.backends.jax_keys import KEY_DTYPE, KEY_KERNELS, pack_keys, unpack_keys
from parity_tests.errors import CouldNotCheck

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_KEY_IMPLEMENTATION = "threefry2x32"
_CACHE_SIZE = 2**14
_BODY_PARAMETERS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
# Their results depend on the format of their operands, so a float32 operand is rounded.
_FORMAT_DEPENDENT = ("bitcast_convert_type", "nextafter")


def is_key_dtype(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype)


def get_storage_dtype(dtype: Any, upcast: bool) -> np.dtype:
    """The NumPy dtype of a value that JAX declares as `dtype`. With `upcast`, float32 is stored as float64."""
    if not is_key_dtype(dtype):
        return FLOAT64 if upcast and dtype == FLOAT32 else dtype
    if dtype._impl.name != _KEY_IMPLEMENTATION:
        raise CouldNotCheck(f"Random keys of type {dtype._impl.name} cannot be traced. Use {_KEY_IMPLEMENTATION}.")
    return KEY_DTYPE


def read_array(x: Any) -> np.ndarray:
    """The values of a concrete JAX array, key array or scalar."""
    dtype = getattr(x, "dtype", None)
    if dtype is not None and is_key_dtype(dtype):
        get_storage_dtype(dtype, upcast=False)
        return pack_keys(np.asarray(x._base_array))
    return np.asarray(x, dtype)


def create_array(values: np.ndarray, aval: Any) -> jax.Array:
    """The inverse of `read_array`, for the abstract value `aval`."""
    with core.eval_context():
        if is_key_dtype(aval.dtype):
            return jax.random.wrap_key_data(jax.device_put(unpack_keys(values)), impl=_KEY_IMPLEMENTATION)
        return jax.device_put(literals.TypedNdArray(np.asarray(values, aval.dtype), aval=aval))


@contextmanager
def _enable_jax_evaluation() -> Iterator[None]:
    with core.eval_context(), jax.disable_jit(False):
        yield


class Operation:
    """A primitive with given parameters and operand types.

    Attributes:
        rounds_to_float32: The operation is computed in float32, even with `upcast`.
    """

    def __init__(self, primitive: Any, avals: Sequence[Any], params: Mapping[str, Any], upcast: bool) -> None:
        self.primitive, self.name, self.avals, self.params, self.upcast = (
            primitive,
            primitive.name,
            avals,
            params,
            upcast,
        )
        out_avals, _ = primitive.abstract_eval(*avals, **params)
        self.out_avals = list(out_avals) if primitive.multiple_results else [out_avals]
        self._out_dtypes = [get_storage_dtype(aval.dtype, upcast) for aval in self.out_avals]
        kernel = self._find_kernel()
        has_float32 = any(aval.dtype == FLOAT32 for aval in (*avals, *self.out_avals))
        self.rounds_to_float32 = has_float32 and (kernel is None or self.name in _FORMAT_DEPENDENT)
        self._kernel = functools.partial(kernel, **params) if kernel else self._evaluate_with_jax
        self._gradient_programs: dict[tuple[bool, ...], Program] = {}

    def compute_outputs(self, *values: np.ndarray) -> list[np.ndarray]:
        if self.rounds_to_float32:
            values = tuple(
                x.astype(FLOAT32) if aval.dtype == FLOAT32 else x for x, aval in zip(values, self.avals, strict=True)
            )
        results = self._kernel(*values)
        if not self.primitive.multiple_results:
            return [np.asarray(results).astype(self._out_dtypes[0], copy=False)]
        return [np.asarray(y).astype(dtype, copy=False) for y, dtype in zip(results, self._out_dtypes, strict=True)]

    def get_gradient_program(self, needs_gradient: tuple[bool, ...]) -> "Program":
        """Maps the operands and the float outputs' gradients to the gradients of the operands in `needs_gradient`."""
        if needs_gradient not in self._gradient_programs:
            float_avals = [aval for aval in self.out_avals if is_differentiable(aval)]
            with _enable_jax_evaluation():
                jaxpr = jax.make_jaxpr(functools.partial(self._compute_gradients, needs_gradient))(
                    self.avals, float_avals
                )
            self._gradient_programs[needs_gradient] = Program(jaxpr, self.upcast)
        return self._gradient_programs[needs_gradient]

    def _compute_gradients(self, needs_gradient: Sequence[bool], operands: Any, output_gradients: Any) -> Any:
        def apply_primitive(*variables: Any) -> list[Any]:
            remaining = iter(variables)
            arguments = [next(remaining) if needed else x for x, needed in zip(operands, needs_gradient, strict=True)]
            results = self.primitive.bind(*arguments, **self.params)
            results = results if self.primitive.multiple_results else [results]
            return [y for y in results if is_differentiable(y)]

        variables = [x for x, needed in zip(operands, needs_gradient, strict=True) if needed]
        return jax.vjp(apply_primitive, *variables)[1](output_gradients)

    def _find_kernel(self) -> Kernel | None:
        params = self.params
        if params.get("num_streams", 1) != 1 or params.get("order") or params.get("out_dtype"):
            return None
        if self.name == "scatter" and params["update_jaxpr"] is not None:  # as in `x.at[i].apply(f)`
            return None
        if self.name == "bitcast_convert_type" and self.avals[0].shape == self.out_avals[0].shape:
            return lambda x, *, new_dtype: x.view(new_dtype)
        return KERNELS.get(self.name) or KEY_KERNELS.get(self.name) or getattr(self.primitive, "numpy_kernel", None)

    def _evaluate_with_jax(self, *values: np.ndarray) -> Any:
        with _enable_jax_evaluation():
            results = self.primitive.bind(*map(create_array, values, self.avals), **self.params)
        return list(map(read_array, results)) if self.primitive.multiple_results else read_array(results)


def is_differentiable(aval: Any) -> bool:
    return not is_key_dtype(aval.dtype) and aval.dtype.kind in "fc"


@functools.lru_cache(_CACHE_SIZE)
def get_operation(
    primitive: Any, avals: tuple[Any, ...], params: tuple[tuple[str, Any], ...], upcast: bool
) -> Operation:
    return Operation(primitive, avals, dict(params), upcast)


class Program:
    """A jaxpr without its dead code. `used_inputs` says which inputs are read; the others may be None."""

    def __init__(self, closed_jaxpr: Any, upcast: bool) -> None:
        jaxpr = closed_jaxpr.jaxpr
        self._constants = dict(zip(jaxpr.constvars, map(read_array, closed_jaxpr.consts), strict=True))
        self._inputs = jaxpr.invars
        self._outputs = [self._get_variable(atom) for atom in jaxpr.outvars]
        self._steps: list[tuple[Callable[..., list[np.ndarray]], list[Any], list[Any]]] = []
        live = set(self._outputs)
        for equation in reversed(jaxpr.eqns):
            if not live.isdisjoint(equation.outvars):
                operands = [self._get_variable(atom) for atom in equation.invars]
                self._steps.insert(0, (_create_evaluator(equation, upcast), operands, equation.outvars))
                live.update(operands)
        self.used_inputs = [variable in live for variable in self._inputs]

    def compute_outputs(self, *inputs: Any) -> list[np.ndarray]:
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        for evaluate, operands, results in self._steps:
            values.update(zip(results, evaluate(*map(values.__getitem__, operands)), strict=True))
        return [values[variable] for variable in self._outputs]

    def _get_variable(self, atom: Any) -> Any:
        if not isinstance(atom, core.Literal):
            return atom
        self._constants[variable := object()] = np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
        return variable


def _create_evaluator(equation: Any, upcast: bool) -> Callable[..., list[np.ndarray]]:
    """A program is never differentiated, so a call within it needs only its body."""
    if body := _BODY_PARAMETERS.get(equation.primitive.name):
        return Program(equation.params[body], upcast).compute_outputs
    avals = tuple(atom.aval for atom in equation.invars)
    return get_operation(equation.primitive, avals, tuple(equation.params.items()), upcast).compute_outputs
