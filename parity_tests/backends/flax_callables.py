"""Presents a Flax layer to `verify layer` as a stateful callable, whose signature has no random keys."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from inspect import Parameter, Signature
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from flax import linen, nnx, traverse_util

from parity_tests.backends.flax_arguments import (
    MODE_FLAGS,
    RANDOM_PARAMETERS,
    create_key,
    create_random_arguments,
    get_mode_flags,
    list_parameters,
)
from parity_tests.backends.flax_linen import RNG_STREAMS, set_linen_mode
from parity_tests.backends.flax_nnx import set_nnx_mode
from parity_tests.backends.jax_functions import create_parameter
from parity_tests.backends.patching.jax_trace import evaluate_with_numpy, to_numpy


class _PartialSignature:
    """Calls `function` with the arguments of `signature`, which lacks its parameters in `hidden_names`."""

    def __init__(self, function: Any, hidden_names: Collection[str]) -> None:
        parameters = list_parameters(function)
        self.hidden_names = [p.name for p in parameters if p.name in hidden_names]
        self.signature = Signature([p for p in parameters if p.name not in hidden_names])
        self._positional_only = [p.name for p in parameters if p.kind is Parameter.POSITIONAL_ONLY]

    def call_function(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any, train: bool = True) -> Any:
        arguments = self.signature.bind(*args, **kwargs).arguments
        arguments |= get_mode_flags(self.hidden_names, train) | create_random_arguments(self.hidden_names)
        return function(*[arguments.pop(name) for name in self._positional_only if name in arguments], **arguments)


class _ModuleCaller:
    """It has the attribute `training` only if the module has an inference mode."""

    def __init__(self, module: Any, has_mode_attribute: bool) -> None:
        self._module, self._gradients = module, dict[str, np.ndarray]()
        self._signature = _PartialSignature(module.__call__, (*MODE_FLAGS, *RANDOM_PARAMETERS))
        self.__signature__ = self._signature.signature
        if has_mode_attribute or set(MODE_FLAGS) & set(self._signature.hidden_names):
            self.training = True

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        return ((name, SimpleNamespace(grad=gradient)) for name, gradient in self._gradients.items())

    def _wrap_parameter(self, name: str, value: Any) -> Any:
        """A stock layer's parameter is tracked already."""
        return value if getattr(value, "edge", None) else create_parameter(to_numpy(value), self._gradients, name)


class _NnxCaller(_ModuleCaller):
    def __init__(self, module: nnx.Module) -> None:
        nodes = {".".join(map(str, path)): node for path, node in nnx.iter_graph(module, graph=True)}
        self._modules = [node for node in nodes.values() if isinstance(node, nnx.Module)]
        self._parameters = {name: node for name, node in nodes.items() if isinstance(node, nnx.Param)}
        has_flag = any(name in vars(child) for child in self._modules for name in MODE_FLAGS)
        super().__init__(module, has_flag or type(module).eval is not nnx.Module.eval)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        train = getattr(self, "training", True)
        modes = [
            (vars(module), {name: vars(module)[name] for name in MODE_FLAGS if name in vars(module)})
            for module in self._modules
        ]
        values = [(parameter, parameter.get_raw_value()) for parameter in self._parameters.values()]
        try:
            set_nnx_mode(self._module, self._modules, train)
            for name, parameter in self._parameters.items():
                parameter.set_raw_value(self._wrap_parameter(name, parameter.get_raw_value()))
            return self._signature.call_function(self._module, args, kwargs, train)
        finally:
            for attributes, flags in modes:
                attributes.update(flags)
            for parameter, value in values:
                parameter.set_raw_value(value)


class _LinenCaller(_ModuleCaller):
    def __init__(self, module: linen.Module) -> None:
        super().__init__(module, any(hasattr(module, name) for name in MODE_FLAGS))
        self._variables: dict[tuple[str, ...], nnx.Variable[Any]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        train = getattr(self, "training", True)
        module = set_linen_mode(self._module, train, self._signature.hidden_names)
        if self._variables is None:
            self._variables = self._initialize_variables(args, kwargs)
        values = {path: variable.get_raw_value() for path, variable in self._variables.items()}
        rngs = {stream: create_key() for stream in RNG_STREAMS}
        apply = functools.partial(module.apply, traverse_util.unflatten_dict(values), rngs=rngs, mutable=True)
        y, updates = self._signature.call_function(apply, args, kwargs, train)
        for path, value in traverse_util.flatten_dict(updates).items():
            if path in self._variables:
                self._variables[path].set_raw_value(value)
        return y

    def _initialize_variables(self, args: Sequence[Any], kwargs: Any) -> dict[tuple[str, ...], Any]:
        """A stock layer's variables are those that `FlaxStockLayers` holds."""
        variables = {}

        def collect_stock_variables(forward: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            for (collection, name), variable in getattr(context.module, "get_stock_variables", dict)().items():
                variables[collection, *context.module.path, name] = variable
            return forward(*args, **kwargs)

        module = set_linen_mode(self._module, True, self._signature.hidden_names)
        initialize = functools.partial(module.init, {stream: create_key() for stream in RNG_STREAMS})
        with linen.intercept_methods(collect_stock_variables):
            collections = self._signature.call_function(initialize, args, kwargs)
        for path, value in traverse_util.flatten_dict(linen.meta.unbox(collections)).items():
            if path not in variables:
                is_parameter = path[0] == "params"
                variables[path] = nnx.Variable(
                    self._wrap_parameter(".".join(path[1:]), value) if is_parameter else value
                )
        return variables


def wrap_layer(port: Any) -> Any:
    """A class stays a class, and a function a function. A module becomes a callable object."""
    if isinstance(port, nnx.Module):
        return _NnxCaller(port)
    if isinstance(port, linen.Module):
        return _LinenCaller(port)
    if not callable(port):
        return port
    is_class = inspect.isclass(getattr(port, "func", port))
    required_flags = [p.name for p in list_parameters(port) if p.name in MODE_FLAGS and p.default is Parameter.empty]
    partial_signature = _PartialSignature(port, (*RANDOM_PARAMETERS, *(required_flags if is_class else ())))

    def call_port(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(argument, jax.Array) for argument in (*args, *kwargs.values())):
            return partial_signature.call_function(port, args, kwargs)
        with evaluate_with_numpy():  # it is a class or a factory
            return wrap_layer(partial_signature.call_function(port, args, kwargs))

    if is_class:
        attributes = {"__new__": lambda _, *args, **kwargs: call_port(*args, **kwargs)}
        return type("Layer", (), attributes | {"__signature__": partial_signature.signature})
    call_port.__signature__ = partial_signature.signature  # type: ignore[attr-defined]
    return call_port
