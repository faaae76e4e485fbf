"""What the adapters of NNX and Linen share: their tensors, checkpoints and arguments."""

import abc
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from parity_tests.backends import flax_layers
from parity_tests.backends.channels_last import CANONICAL, Layout
from parity_tests.backends.channels_last_model import ChannelsLastAdapter
from parity_tests.backends.flax_arguments import (
    SUPPLIED_PARAMETERS,
    create_random_arguments,
    get_mode_flags,
    list_free_parameters,
)
from parity_tests.backends.flax_cells import find_cell
from parity_tests.backends.flax_checkpoints import VariablePath, encode_variables, read_variables
from parity_tests.backends.jax_tracer import JaxTracer
from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.patching.jax_trace import ConcreteTracer, create_tracer, to_numpy
from parity_tests.backends.records import ModelCall, RunOptions
from parity_tests.comparison.arrays import Arrays


class VariableInfo(NamedTuple):
    path: VariablePath  # in a checkpoint
    module_path: VariablePath
    module: Any  # the owner, or None if it is unknown
    value: Any
    is_parameter: bool

    @property
    def parameter_path(self) -> VariablePath:
        """The path without Linen's collection."""
        return *self.module_path, self.path[-1]


class FlaxModelAdapter(ChannelsLastAdapter):
    """The state is held in `tracers`, in Flax's layouts. A subclass puts them into the model for each call."""

    supplied_parameters = SUPPLIED_PARAMETERS
    modules: Mapping[VariablePath, Any]
    tracers: dict[str, ConcreteTracer]
    tracer: JaxTracer  # of the latest call

    @abc.abstractmethod
    def _collect_variables(self, calls: Sequence[ModelCall]) -> dict[str, VariableInfo]:
        """The model's variables by name, except those of random generators. It also sets `modules`."""

    def _collect_state(self, calls: Sequence[ModelCall]) -> None:
        self.variables = self._collect_variables(calls)
        parameters = {
            variable.parameter_path: variable for variable in self.variables.values() if variable.is_parameter
        }
        shapes = {path: variable.value.shape for path, variable in parameters.items()}
        self._cells = [cell for path, module in self.modules.items() if (cell := find_cell(module, path, shapes))]
        cell_paths = {path for cell in self._cells for path in cell.variable_paths}
        self._cell_variables = {
            v.parameter_path: name for name, v in self.variables.items() if v.parameter_path in cell_paths
        }
        self.non_cell_variables = {name: v for name, v in self.variables.items() if v.parameter_path not in cell_paths}
        self._initial_values = self._build_tensors(
            {name: _to_declared_dtype(v.value) for name, v in self.variables.items()}
        )
        self.tracers = {name: create_tracer(_to_storage(values)) for name, values in self._initial_values.items()}

    def _build_tensors(self, variables: Arrays) -> Arrays:
        """The native values of the tensors, from those of the variables."""
        tensors = {name: variables[name] for name in self.non_cell_variables}
        cell_variables = {path: variables[name] for path, name in self._cell_variables.items()}
        for cell in self._cells:
            tensors |= {cell.get_tensor_name(role): x for role, x in cell.build_tensors(cell_variables).items()}
        return tensors

    def build_variables(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `_build_tensors`, for arrays or tracers."""
        variables = {name: tensors[name] for name in self.non_cell_variables}
        for cell in self._cells:
            by_role = {role: tensors[cell.get_tensor_name(role)] for role in cell.roles}
            variables |= {self._cell_variables[path]: x for path, x in cell.build_variables(by_role)}
        return variables

    def _add_tensors(self) -> None:
        for cell in self._cells:
            for role in cell.roles:
                layer_name, name = self.get_layer_name(cell.path), cell.get_tensor_name(role)
                values = self._initial_values[name]
                self._add_tensor(
                    layer_name, "other", name, role, values, CANONICAL, is_parameter=True, is_trainable=True
                )
        for name, variable in self.non_cell_variables.items():
            layer_name, attribute = self.get_layer_name(variable.module_path), str(variable.path[-1])
            kind = "other" if variable.module is None else flax_layers.get_layer_kind(variable.module)
            values, layout = self._initial_values[name], CANONICAL
            if kind != "other":
                layout = flax_layers.get_tensor_layout(variable.module, layer_name, attribute, values.shape)
            role = flax_layers.get_role(attribute, is_parameter := variable.is_parameter)
            is_trainable = is_parameter and values.dtype.kind == "f"
            self._add_tensor(
                layer_name, kind, name, role, values, layout, is_parameter=is_parameter, is_trainable=is_trainable
            )

    def get_layer_name(self, module_path: VariablePath) -> str:
        return ".".join(map(str, module_path)) or type(self.model).__name__

    def list_leaf_layers(self) -> set[str]:
        """The layers that contain no other. The variables of the rest count as used without a call."""
        paths = {variable.module_path for variable in self.non_cell_variables.values()}
        parents = {v.module_path[:end] for v in self.variables.values() for end in range(len(v.module_path))}
        return set(map(self.get_layer_name, paths - parents))

    @property
    def checkpoint_keys(self) -> list[str]:
        return list(self.tracers)

    def read_checkpoint(self, path: Path) -> Arrays:
        shapes = {variable.path: np.shape(variable.value) for variable in self.variables.values()}
        arrays = read_variables(path, shapes)
        tensors = self._build_tensors({name: arrays[variable.path] for name, variable in self.variables.items()})
        return {name: self.layouts[name].to_canonical(values) for name, values in tensors.items()}

    def encode_checkpoint(self, state: Mapping[str, np.ndarray], suffix: str) -> bytes:
        variables = self.build_variables({name: self.layouts[name].to_native(state[name]) for name in self.tracers})
        return encode_variables({self.variables[name].path: values for name, values in variables.items()})

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, values in state.items():
            tracer = self.tracers[name]
            tracer.value = self.layouts[name].to_native(np.asarray(values)).astype(tracer.value.dtype, "C")

    def iter_state(self) -> Iterator[tuple[str, np.ndarray]]:
        for name, tracer in self.tracers.items():
            yield name, self.layouts[name].to_canonical(tracer.value)

    def store_value(self, name: str, value: Any) -> None:
        """Keep what a call assigned to a variable."""
        if name in self.non_cell_variables and value is not (tracer := self.tracers[name]):
            tracer.value = to_numpy(value).astype(tracer.value.dtype)

    def _create_input(self, array: np.ndarray, layout: Layout | None) -> tuple[Any, Any | None]:
        x = create_tracer(array)
        x.layout = layout
        return x, x if array.dtype.kind == "f" else None

    def create_tracer(self, call: ModelCall, options: RunOptions, draws: DrawStream) -> JaxTracer:
        self.tracer = JaxTracer(self, self.tracers, self.layouts, call, options, draws, self._output_orders)
        return self.tracer

    def build_keyword_arguments(self, method: Any, train: bool, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
        """`kwargs`, with the mode and the random keys that `method` takes."""
        names = list_free_parameters(method, len(args), kwargs)
        return {**kwargs, **get_mode_flags(names, train), **create_random_arguments(names, self.create_key)}

    def create_key(self) -> jax.Array:
        return jax.random.key(next(self._key_seeds))

    def reset_state(self) -> None:
        self._key_seeds = itertools.count()

    @contextlib.contextmanager
    def preserve_state(self) -> Iterator[None]:
        self.layers = {}  # a Linen model has none until it is initialised
        yield


def _to_declared_dtype(value: Any) -> np.ndarray:
    """NumPy has no bfloat16, so it becomes float32."""
    return to_numpy(value).astype(np.float32 if value.dtype == jnp.bfloat16 else value.dtype)


def _to_storage(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if array.dtype.kind == "f" else array
