"""The adapter of a Flax Linen model."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from flax import linen, traverse_util

from parity_tests.backends.flax_arguments import create_key, get_mode_flags
from parity_tests.backends.flax_layers import get_settings
from parity_tests.backends.flax_model import FlaxModelAdapter, VariableInfo
from parity_tests.backends.jax_operations import is_key_dtype
from parity_tests.backends.jax_tracer import JaxTracer
from parity_tests.backends.patching.draws import Coupling, DrawStream
from parity_tests.backends.patching.jax_trace import evaluate_with_numpy
from parity_tests.backends.patching.linen_parameters import check_shapes_once
from parity_tests.backends.pytree import tree_map_with_path
from parity_tests.backends.records import ModelCall, RunOptions
from parity_tests.errors import CouldNotCheck, wrap_user_errors

_STATELESS_COLLECTIONS = ("intermediates", "perturbations")
RNG_STREAMS = ("params", "dropout")  # Linen takes the key of any other stream from "params"


class LinenAdapter(FlaxModelAdapter):
    """The model is initialised by `init`. If it is bound, its own variables are used."""

    def _collect_variables(self, calls: Sequence[ModelCall]) -> dict[str, VariableInfo]:
        self.reset_state()
        self.aliases, modules = {}, {}
        self._checked_parameters: set[Any] = set()
        self._module, bound_variables = (self.model, None) if self.model.scope is None else self.model.unbind()

        def record_module(forward: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.module.scope is not None:
                modules[context.module.path] = context.module
            return forward(*args, **kwargs)

        call = calls[-1]  # training may use layers that inference does not
        self.tracer = JaxTracer(self, {}, {}, call, RunOptions(), DrawStream(Coupling(), 0, self.is_port))
        with (
            self.target.enable_modules(),
            wrap_user_errors("in `init`", "The Flax model"),
            evaluate_with_numpy(self.tracer),
            linen.intercept_methods(record_module),
        ):
            args, kwargs = tree_map_with_path((call.args, call.kwargs), lambda _, x: self.convert_input(x)[0])
            kwargs = self.build_keyword_arguments(getattr(self._module, call.method), call.train, args, kwargs)
            rngs = {stream: create_key() for stream in RNG_STREAMS}
            collections = set_linen_mode(self._module, call.train, kwargs).init(
                rngs, *args, method=call.method, **kwargs
            )
        self.modules, variables = modules, {}
        for path, value in _flatten_variables(bound_variables or collections).items():
            collection, *module_path, _ = path
            if not isinstance(value, jax.Array) or is_key_dtype(value.dtype):
                raise CouldNotCheck(f"The Flax variable {'/'.join(path)} is not an array of numbers.")
            name = ".".join(path if ".".join(path[1:]) in variables else path[1:])
            module = modules.get(tuple(module_path))
            variables[name] = VariableInfo(path, tuple(module_path), module, value, collection == "params")
        return variables

    def call_model(self, call: ModelCall, args: Sequence[Any], kwargs: Any) -> Any:
        names = {variable.path: name for name, variable in self.variables.items()}
        values = self.build_variables(self.tracers)
        collections = traverse_util.unflatten_dict({path: values[name] for path, name in names.items()})
        kwargs = self.build_keyword_arguments(getattr(self._module, call.method), call.train, args, kwargs)
        rngs = {stream: self.create_key() for stream in RNG_STREAMS}
        mutable = [collection for collection in collections if collection != "params"]
        interceptor = functools.partial(self._call_method, self.list_leaf_layers(), set())
        with linen.intercept_methods(interceptor), check_shapes_once(self._checked_parameters):
            result, updates = set_linen_mode(self._module, call.train, kwargs).apply(
                collections, *args, rngs=rngs, method=call.method, mutable=mutable, **kwargs
            )
        for path, value in _flatten_variables(updates).items():
            self.store_value(names[path], value)
        return result

    def _call_method(
        self,
        leaf_layers: set[str],
        running: set[str],
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        context: Any,
    ) -> Any:
        module = context.module
        name = None if module.scope is None else self.get_layer_name(module.path)
        if context.method_name != "__call__" or name not in leaf_layers or name in running:
            return forward(*args, **kwargs)
        running.add(name)
        try:
            x, settings = next(iter((*args, *kwargs.values())), None), get_settings(module, args, kwargs)
            return self.tracer.call_layer(name, x, functools.partial(forward, *args, **kwargs), settings)
        finally:
            running.remove(name)


def set_linen_mode(module: linen.Module, train: bool, call_arguments: Collection[str]) -> linen.Module:
    """A copy of `module` in which fields such as `deterministic` are set, unless they defer to `call_arguments`."""
    fields = [field.name for field in dataclasses.fields(module)]
    fields = [name for name in fields if getattr(module, name) is not None or name not in call_arguments]
    flags: dict[str, Any] = get_mode_flags(fields, train)
    return module.clone(**flags) if flags else module


def _flatten_variables(collections: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
    stateful = {name: tree for name, tree in collections.items() if name not in _STATELESS_COLLECTIONS}
    return traverse_util.flatten_dict(linen.meta.unbox(stateful))
