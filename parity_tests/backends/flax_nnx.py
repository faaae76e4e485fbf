"""The adapter of a Flax NNX model."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from parity_tests.backends.flax_arguments import MODE_FLAGS, get_mode_flags, list_free_parameters
from parity_tests.backends.flax_layers import get_settings
from parity_tests.backends.flax_model import FlaxModelAdapter, VariableInfo
from parity_tests.backends.jax_operations import is_key_dtype
from parity_tests.backends.patching.module_calls import intercept_module_calls
from parity_tests.backends.patching.snapshots import capture_objects
from parity_tests.backends.records import ModelCall
from parity_tests.errors import CouldNotCheck


class NnxAdapter(FlaxModelAdapter):
    @contextlib.contextmanager
    def preserve_state(self) -> Iterator[None]:
        self._nodes = dict(nnx.iter_graph(self.model, graph=True))
        self.modules = {path: node for path, node in self._nodes.items() if isinstance(node, nnx.Module)}
        self._saved_values = [
            (node, node.get_raw_value()) for node in self._nodes.values() if isinstance(node, nnx.Variable)
        ]
        self._restore_modules = capture_objects(self.modules.values(), lambda: None)
        try:
            self._collect_state([])
            self._register_tensors({})
            yield
        finally:
            self.reset_state()

    def reset_state(self) -> None:
        super().reset_state()
        self._restore_modules()
        for variable, value in self._saved_values:
            variable.set_raw_value(value)

    def _collect_variables(self, calls: Sequence[ModelCall]) -> dict[str, VariableInfo]:
        self.reset_state()
        self.aliases, variables = {}, {}
        self._variable_nodes: dict[str, nnx.Variable[Any]] = {}
        for path, node in self._nodes.items():
            if not isinstance(node, nnx.Variable) or isinstance(node, nnx.RngState | nnx.Intermediate):
                continue
            name, value = ".".join(map(str, path)), node.get_raw_value()
            if isinstance(value, jax.Array | np.ndarray) and not is_key_dtype(value.dtype):
                module = self.modules.get(path[:-1])
                variables[name] = VariableInfo(path, path[:-1], module, value, isinstance(node, nnx.Param))
                self._variable_nodes[name] = node
            elif isinstance(node, nnx.Param) and value is not None:
                raise CouldNotCheck(f"The Flax parameter {name} holds a {type(value).__name__}, not an array.")
        return variables

    def call_model(self, call: ModelCall, args: Sequence[Any], kwargs: Any) -> Any:
        # A model with a mode argument may have layers that are frozen on purpose, as is usual for BatchNorm.
        takes_mode = any(name in MODE_FLAGS for name in list_free_parameters(getattr(self.model, call.method)))
        is_in_training = any(vars(module).get("use_running_average") is False for module in self.modules.values())
        set_nnx_mode(self.model, self.modules.values(), call.train, call.train and takes_mode and is_in_training)
        for name, value in self.build_variables(self.tracers).items():
            self._variable_nodes[name].set_raw_value(value)
        with self._intercept_layers():
            method = getattr(self.model, call.method)  # the model itself may be an intercepted layer
            result = method(*args, **self.build_keyword_arguments(method, call.train, args, kwargs))
        for name, node in self._variable_nodes.items():
            self.store_value(name, node.get_raw_value())
        return result

    @contextlib.contextmanager
    def _intercept_layers(self) -> Iterator[None]:
        """A layer is identified by its tensors too, since a transformation such as `nnx.jit` calls a copy of it."""
        leaf_layers, layer_names, module_types = self.list_leaf_layers(), {}, set()
        for name, variable in self.non_cell_variables.items():
            if (layer := self.tensors[name].layer) in leaf_layers and callable(variable.module):
                layer_names[id(variable.module)] = layer_names[id(self.tracers[name])] = layer
                module_types.add(type(variable.module))
        running_modules: list[Any] = []

        def call_layer(forward: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
            values = (node.get_raw_value() for node in vars(module).values() if isinstance(node, nnx.Variable))
            name = layer_names.get(id(module)) or next(filter(None, map(layer_names.get, map(id, values))), None)
            if name is None or any(module is other for other in running_modules):  # as in `super().__call__`
                return forward(module, *args, **kwargs)
            running_modules.append(module)
            try:
                call_forward = functools.partial(forward, module, *args, **kwargs)
                x = next(iter((*args, *kwargs.values())), None)
                return self.tracer.call_layer(name, x, call_forward, get_settings(module, args, kwargs))
            finally:
                running_modules.pop()

        with intercept_module_calls(module_types, call_layer):
            yield


def set_nnx_mode(
    model: nnx.Module, modules: Iterable[nnx.Module], train: bool, keeps_frozen_layers: bool = False
) -> None:
    """As `train()` and `eval()` do, and also for attributes such as `training`."""
    for module in modules:
        flags = [name for name in MODE_FLAGS if isinstance(vars(module).get(name, ...), bool | None)]
        if keeps_frozen_layers and "use_running_average" in flags and vars(module)["use_running_average"]:
            continue
        vars(module).update(get_mode_flags(flags, train))
    name = "train" if train else "eval"
    if getattr(type(model), name) is not getattr(nnx.Module, name):
        getattr(model, name)()
