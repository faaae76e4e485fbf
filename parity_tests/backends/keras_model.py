"""The tensors and state of a Keras model, on either engine."""

import contextlib
import inspect
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from parity_tests.backends import keras_layers
from parity_tests.backends.channels_last import Layout
from parity_tests.backends.channels_last_model import ChannelsLastAdapter
from parity_tests.backends.keras_engine import KerasEngine
from parity_tests.backends.keras_interception import PADDING_TYPES, LayerInterceptor
from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.patching.keras_precision import patch_float_dtype
from parity_tests.backends.patching.keras_random import SeedCounters
from parity_tests.backends.patching.keras_state import drop_state_updates
from parity_tests.backends.patching.snapshots import capture_objects
from parity_tests.backends.pytree import tree_leaves_with_path, tree_map_with_path
from parity_tests.backends.records import ModelCall, RunOptions
from parity_tests.backends.tracer import Tracer
from parity_tests.comparison.arrays import Arrays
from parity_tests.errors import CouldNotCheck, wrap_user_errors


class _Binding(NamedTuple):
    """A variable, and the tensors that stand for it."""

    description: keras_layers.VariableDescription
    layer_name: str
    layer: Any
    names: list[str]
    initial_value: np.ndarray  # native, in the variable's own dtype


class KerasModelAdapter(ChannelsLastAdapter):
    """The state is held in `leaves`, in Keras's layouts. The model's variables refer to them only during a call."""

    supplied_parameters = ("training", "mask")
    leaves: dict[str, Any]
    intercepted_layers: dict[str, Any]

    @property
    def engine(self) -> KerasEngine:
        return self.backend.engine  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def preserve_state(self) -> Iterator[None]:
        self._declared_shapes = [x.shape for x in _list_symbolic_inputs(self.model)]
        self._restore_unprepared_state = _create_snapshot(self.model)
        try:
            yield
        finally:
            self._restore_unprepared_state()

    def is_shape_accepted(self, shape: tuple[int, ...]) -> bool:
        layout = self.boundary.get_input_layout(np.empty((0,) * len(shape)))
        return self._is_declared_shape(layout.to_native(np.broadcast_to(0, shape)).shape)

    def _is_declared_shape(self, shape: tuple[int, ...]) -> bool:
        candidates = [declared for declared in self._declared_shapes if len(declared) == len(shape)]
        return not candidates or any(
            all(length in (None, actual) for length, actual in zip(declared[1:], shape[1:], strict=True))
            for declared in candidates
        )

    def _is_declared_channels_first(self, call: ModelCall) -> bool:
        """The shape of an `Input` decides, or else the first `data_format`, unless a Permute layer precedes it."""
        for _, x in tree_leaves_with_path((call.args, call.kwargs), np.ndarray):
            if (native_shape := self.boundary.get_input_layout(x).to_native(x).shape) != x.shape:
                fits_unchanged = self._is_declared_shape(x.shape)
                if fits_unchanged != self._is_declared_shape(native_shape):
                    return fits_unchanged
        layers = (layer for _, layer in keras_layers.iter_named_layers(self.model))
        first = next((x for x in layers if hasattr(x, "data_format") or isinstance(x, keras.layers.Permute)), None)
        data_format = keras.config.image_data_format() if first is None else getattr(first, "data_format", None)
        if data_format == "channels_first" and not self.boundary.output_shapes:
            raise CouldNotCheck("The reference is channels-last, so the Keras model's data_format must be too.")
        return data_format == "channels_first"

    def _collect_state(self, calls: Sequence[ModelCall]) -> None:
        self._restore_unprepared_state()
        for path, layer in keras_layers.iter_named_layers(self.model):
            keras_layers.require_traceable(path, layer)
        with self.engine.evaluate_eagerly():
            for variable in self.model.metrics_variables:  # on PyTorch, a call would update them in place
                variable._initialize(keras.ops.copy(keras.ops.stop_gradient(variable.value)))
        self._build_layers(calls)
        self._bindings: list[_Binding] = []
        self.aliases, self.leaves, self.intercepted_layers = {}, {}, {}
        self._normalizations = []
        for path, layer in keras_layers.iter_named_layers(self.model):
            keras_layers.require_traceable(path, layer)
            self._bind_variables(path, layer)
            vars(layer)["_remat_mode"] = None  # recomputation changes no value, but would hide the layers within it
            for x in [layer] if isinstance(layer, keras.layers.InputLayer) else _list_symbolic_inputs(layer):
                x._dtype = "float64" if keras.backend.is_float_dtype(x.dtype) else x.dtype
            if isinstance(layer, keras.layers.Normalization) and layer.built:
                self._normalizations.append(layer)
        self._restore_prepared_state = _create_snapshot(self.model)

    def _build_layers(self, calls: Sequence[ModelCall]) -> None:
        """Call the model in its own dtypes while some layer is not built."""
        with self.target.enable_modules(), wrap_user_errors("when it first ran", "The Keras model"):
            for call in calls:
                if all(layer.built for _, layer in keras_layers.iter_named_layers(self.model)):
                    return
                with self.engine.open_build_scope(), drop_state_updates():
                    args, kwargs = (
                        tree_map_with_path(tree, self._convert_untraced) for tree in (call.args, call.kwargs)
                    )
                    self._call_with_mode(call, args, kwargs)

    def _convert_untraced(self, path: str, array: np.ndarray) -> Any:
        dtype = keras.config.floatx() if array.dtype.kind == "f" else None
        return keras.ops.convert_to_tensor(self.boundary.get_input_layout(array).to_native(array).copy(), dtype)

    def _bind_variables(self, path: str, layer: Any) -> None:
        """A stock recurrent cell's variables belong to its RNN layer, which may read them without calling the cell."""
        name = path or type(layer).__name__
        has_stock_cell = isinstance(layer, keras.layers.RNN) and keras_layers.is_stock_cell(layer.cell)
        owners = [layer.cell, layer] if has_stock_cell else [layer]
        bound_ids = {id(binding.description.variable) for binding in self._bindings}
        descriptions = [
            (owner, description)
            for owner in owners
            for description in keras_layers.describe_variables(owner)
            if id(description.variable) not in bound_ids
        ]
        for owner, description in descriptions:
            names = [f"{path}.{tensor.name}".lstrip(".") for tensor in description.tensors]
            value = self._read_variable(description.variable)
            self._bindings.append(_Binding(description, name, owner, names, value))
            for tensor_name, array in zip(names, description.split_value(value), strict=True):
                array = array.astype(np.float64 if array.dtype.kind == "f" else array.dtype)
                self.leaves[tensor_name] = self.engine.create_tensor(array, _is_trainable(owner, description.variable))
        is_leaf = not any(child.weights for child in owners[0]._layers)
        if (descriptions and is_leaf) or isinstance(layer, PADDING_TYPES):
            self.intercepted_layers[name] = layer

    def _read_variable(self, variable: Any) -> np.ndarray:
        """NumPy has no bfloat16, so it becomes float32."""
        return self.engine.to_numpy(variable._value).astype(variable._dtype.replace("bfloat16", "float32"))

    def _add_tensors(self) -> None:
        for description, layer_name, layer, names, value in self._bindings:
            variable, kind = description.variable, keras_layers.get_layer_kind(layer)
            is_parameter = any(variable is other for other in layer._trainable_variables)
            for name, tensor, array in zip(names, description.tensors, description.split_value(value), strict=True):
                self._add_tensor(
                    layer_name + tensor.stage,
                    kind,
                    name,
                    tensor.role,
                    array,
                    tensor.layout,
                    is_parameter=is_parameter or (kind != "other" and tensor.role in ("weight", "bias")),
                    is_trainable=_is_trainable(layer, variable),
                )

    def reset_state(self) -> None:
        self._restore_prepared_state()

    @property
    def checkpoint_keys(self) -> list[str]:
        return list(self.leaves)

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, values in state.items():
            dtype = self.initial_state[name].dtype
            array = self.layouts[name].to_native(np.asarray(values))
            self.engine.assign_tensor(self.leaves[name], array.astype(np.float64 if dtype.kind == "f" else dtype, "C"))

    def iter_state(self) -> Iterator[tuple[str, np.ndarray]]:
        for name, leaf in self.leaves.items():
            yield name, self.layouts[name].to_canonical(self.engine.to_numpy(leaf))

    def _create_input(self, array: np.ndarray, layout: Layout | None) -> tuple[Any, Any | None]:
        return self.engine.create_input(array, layout)

    def create_tracer(self, call: ModelCall, options: RunOptions, draws: DrawStream) -> Tracer:
        if draws.call_index == 0:
            self._seed_counters = SeedCounters(draws.coupling.seed)
        self.tracer = self.engine.create_tracer(self, call, options, draws, self._output_orders)
        return self.tracer

    def call_model(self, call: ModelCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        interceptor = LayerInterceptor(self.tracer.call_layer, replaces_inputs=bool(self.tracer.options.layer_hook))
        with (
            patch_float_dtype("float64"),
            self._seed_counters.patch_generators(),
            interceptor.intercept_layers(self.intercepted_layers),
        ):
            for binding in self._bindings:
                variable, leaves = binding.description.variable, [self.leaves[name] for name in binding.names]
                variable._value = binding.description.merge_values(leaves, keras.ops.stack)
                variable._dtype = "float64" if binding.initial_value.dtype.kind == "f" else variable._dtype
            for layer in self._normalizations:  # it computes with copies of its variables
                layer.finalize_state()
            outputs = self._call_with_mode(call, args, kwargs)
        for binding in self._bindings:  # on JAX, an assignment replaces the variable's array
            value, leaf = binding.description.variable._value, self.leaves[binding.names[0]]
            if value is not leaf and len(binding.names) == 1:
                self.engine.assign_tensor(leaf, self.engine.to_numpy(value))
        return outputs

    def _call_with_mode(self, call: ModelCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A model whose `call` has one parameter for its inputs receives several as a list or a dictionary."""
        if call.method == "__call__":
            parameters = inspect.signature(self.model.call).parameters
            names = [name for name in parameters if name not in self.supplied_parameters]
            if len(names) == 1 and parameters[names[0]].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
                if len(args) > 1:
                    args = [list(args)]
                elif not args and names[0] not in kwargs:
                    args, kwargs = [dict(kwargs)], {}
        return getattr(self.model, call.method)(*args, **{**kwargs, "training": call.train})

    def merge_redundant_tensors(self, state: Arrays) -> Arrays:
        state = dict(state)
        for description, _, _, names, _ in self._bindings:
            if all(name in state for name in names):
                arrays = description.split_value(description.merge_values([state[name] for name in names]))
                state.update(zip(names, arrays, strict=True))
        return state

    def read_checkpoint(self, path: Path) -> Arrays:
        if not path.is_file():
            raise CouldNotCheck(f"There is no file {path}.")
        with self._assign_variables(self.initial_state):
            with wrap_user_errors(f"when it loaded {path}", "The Keras model"):
                self.model.load_weights(path)
            return {
                name: self.layouts[name].to_canonical(array)
                for description, _, _, names, _ in self._bindings
                for name, array in zip(
                    names, description.split_value(self._read_variable(description.variable)), strict=True
                )
            }

    def encode_checkpoint(self, state: Mapping[str, np.ndarray], suffix: str) -> bytes:
        with self._assign_variables(state), tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.weights.h5")
            with wrap_user_errors("when it saved its weights", "The Keras model"):
                self.model.save_weights(path)
            return path.read_bytes()

    @contextlib.contextmanager
    def _assign_variables(self, state: Mapping[str, np.ndarray]) -> Iterator[None]:
        """Within the block, the variables hold `state` in their own dtypes, and the model has no optimiser."""
        if not isinstance(self.model, keras.Model):
            raise CouldNotCheck(f"Only a keras.Model has checkpoints; got the layer {type(self.model).__name__}.")
        self.reset_state()
        try:
            with self.target.enable_modules(), self.engine.evaluate_eagerly():
                vars(self.model).pop("optimizer", None)
                for description, _, _, names, _ in self._bindings:
                    value = description.merge_values([self.layouts[name].to_native(state[name]) for name in names])
                    variable = description.variable
                    variable._initialize(keras.ops.convert_to_tensor(np.array(value, order="C"), variable._dtype))
                yield
        finally:
            self.reset_state()


def _is_trainable(layer: Any, variable: Any) -> bool:
    return bool(layer.trainable and variable.trainable and keras.backend.is_float_dtype(variable.dtype))


def _list_symbolic_inputs(layer: Any) -> list[Any]:
    """The `Input`s of a Functional or Sequential model, which determine the dtypes to which it casts."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph.inputs if isinstance(graph, keras.Function) else []


def _create_snapshot(model: Any) -> Callable[[], None]:
    """Return a function that restores the layers and their variables, even to their state before `build`."""
    objects, id_sets = list(model.metrics_variables), []
    for _, layer in keras_layers.iter_named_layers(model):
        objects += [layer, layer._tracker, *_list_symbolic_inputs(layer), *keras_layers.list_direct_variables(layer)]
        id_sets += layer._tracker.stored_ids.values()
    return capture_objects(objects, lambda: None, id_sets)
