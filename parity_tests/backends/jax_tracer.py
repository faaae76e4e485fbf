"""Observes one call of a model that computes with JAX."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.channels_last import CANONICAL, Layout
from parity_tests.backends.jax_graph import GraphRecorder, build_node
from parity_tests.backends.jax_keys import KEY_DTYPE
from parity_tests.backends.jax_operations import FLOAT64, Operation, is_key_dtype
from parity_tests.backends.jax_tape import TapeEdge, TapeNode, compute_leaf_gradients
from parity_tests.backends.layout_tracking import LayoutTracker, get_presented_layout
from parity_tests.backends.patching.draws import DrawStream, create_keyed_rng
from parity_tests.backends.patching.jax_random import inject_random_numbers
from parity_tests.backends.patching.jax_trace import (
    ConcreteTracer,
    Observer,
    evaluate_with_numpy,
    is_evaluating,
    to_tracer,
)
from parity_tests.backends.records import INPUT_LAYER, Endpoint, LayerCall, ModelCall, RunOptions
from parity_tests.backends.tracer import Tracer
from parity_tests.comparison.arrays import Arrays
from parity_tests.errors import CouldNotCheck

# These move or select elements, and so add no rounding error.
_EXACT_PRIMITIVES = {
    *("broadcast_in_dim", "reshape", "transpose", "squeeze", "rev", "tile", "concatenate", "stack", "unstack", "split"),
    *("slice", "dynamic_slice", "dynamic_update_slice", "pad", "gather", "scatter", "sort", "select_n", "copy"),
    *("convert_element_type", "stop_gradient", "neg", "abs", "sign", "floor", "ceil", "round", "max", "min"),
    *("reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"),
}
_COMPARISONS = {"max", "min", "gt", "ge", "lt", "le"}
_KEY_DERIVATIONS = {"random_split", "random_fold_in", "random_unwrap"}
_HALF_PRECISION_DTYPES = (np.dtype(np.float16), np.dtype(jnp.bfloat16))


class JaxTracer(Tracer, Observer):
    """A subclass or an adapter intercepts the framework's layers, and passes each call to `call_layer`.

    Args:
        tensors: The tracers in the model's variables, by name. `load_state` must assign to their `value`.
        layouts: Those of the tensors that have one, to present their gradients.
        output_orders: `layout_tracker.output_orders` of an earlier call.
    """

    def __init__(
        self,
        model: ModelAdapter,
        tensors: Mapping[str, ConcreteTracer],
        layouts: Mapping[str, Layout],
        call: ModelCall,
        options: RunOptions,
        draws: DrawStream,
        output_orders: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        super().__init__(call, options, draws)
        self.model, self.tensors, self.layouts = model, tensors, layouts
        self.layout_tracker = LayoutTracker(output_orders or {})
        self._unused_tensors = {id(tensor): name for name, tensor in tensors.items()}
        self._graph_recorder = GraphRecorder() if options.record else None
        self._site_detector = options.create_site_detector() if options.create_site_detector else None
        self._layer_stack: list[str | None] = [None]  # the running layers, by the reference's names
        self._is_in_stock_layer = False  # only its input and output are recorded
        self._is_in_backward = False
        self._key_offset = create_keyed_rng("key", draws.coupling.seed, draws.is_port).integers(2**64, dtype=KEY_DTYPE)
        for name, tensor in tensors.items():
            needs_gradient = call.backward and model.tensors[name].is_trainable
            tensor.edge, tensor.origin = TapeEdge(TapeNode()) if needs_gradient else None, None

    @contextlib.contextmanager
    def trace_forward(self) -> Iterator[None]:
        with evaluate_with_numpy(self), inject_random_numbers(self.draws, self.layout_tracker.get_draw_layout):
            yield

    def record_inputs(self, inputs: Iterable[ConcreteTracer]) -> None:
        for x in inputs:
            x.edge = TapeEdge(TapeNode()) if self.call.backward else None
            self.layout_tracker.record_activation(x)
            if self._site_detector:
                self._site_detector.record_tensor([], x, x.value, INPUT_LAYER)

    def convert_output(self, path: str, y: Any) -> Any:
        y = to_tracer(y)
        layout = self.layout_tracker.get_output_layout(self.model.boundary, path, y)
        if layout is CANONICAL:
            return y
        if self._site_detector:
            self._site_detector.collect_sites([y])
        values = layout.to_canonical(y.value)
        edge = y.edge and TapeEdge(TapeNode([y.edge], lambda gys: [layout.to_native(*gys)]))
        converted = ConcreteTracer(values, _resize_aval(y.aval, values.shape), edge, y.is_constant)
        if self.options.record:
            y.layout = layout
            converted.origin = build_node(y)
        return converted

    def record_outputs(self, outputs: Mapping[str, Any]) -> None:
        if self.options.record:
            self.output_nodes = {path: build_node(to_tracer(y)) for path, y in outputs.items()}
        if self._site_detector:
            self.sites = self._site_detector.collect_sites(outputs.values())

    def backward(
        self, output_gradients: Sequence[tuple[Any, np.ndarray]], inputs: Mapping[str, Any]
    ) -> tuple[Arrays, Arrays]:
        self._is_in_backward = True
        with JaxTracer.trace_forward(self):  # a custom backward rule is JAX code
            gradients = compute_leaf_gradients((y.edge, gy) for y, gy in output_gradients if getattr(y, "edge", None))
        input_gradients = {
            path: self.model.boundary.get_input_layout(x.value).to_canonical(gradients.get(x.edge, np.zeros(x.shape)))
            for path, x in inputs.items()
        }
        return input_gradients, {
            name: self.layouts.get(name, CANONICAL).to_canonical(gradients[tensor.edge])
            for name, tensor in self.tensors.items()
            if tensor.edge in gradients
        }

    # Operations

    def prepare_operands(self, operands: Sequence[ConcreteTracer]) -> None:
        for x in operands:
            if (name := self._unused_tensors.pop(id(x), None)) is not None:
                self.used_tensors[name] = None
                if self.options.layer_hook:
                    self.options.layer_hook.on_layer_start(self.model.tensors[name].layer, None)

    def read_operands(self, operation: Operation, operands: Sequence[ConcreteTracer]) -> list[np.ndarray]:
        self.prepare_operands(operands)
        values, name = [x.value for x in operands], operation.name
        if name.startswith("random_") and name not in _KEY_DERIVATIONS and is_key_dtype(operands[0].dtype):
            # A sampler whose numbers are not shared must depend on the seed, as a global generator does.
            values[0] = values[0] ^ self._key_offset
            random.getrandbits(1)
        elif self.perturbation and name in _COMPARISONS and values[0].dtype == FLOAT64 and not values[1].any():
            flip = None if operands[0].is_constant else self.perturbation.compute_sign_flip(values[0])
            values[0] = values[0] if flip is None else values[0] + flip
        return values

    def record_results(
        self, operation: Operation, operands: Sequence[ConcreteTracer], results: Sequence[ConcreteTracer]
    ) -> None:
        if not results or results[0].is_constant:
            return
        if results[0].value.dtype in _HALF_PRECISION_DTYPES:
            raise CouldNotCheck(
                f"The {self.model.name} model computes in {results[0].dtype}. Construct it with the dtype float32."
            )
        for y in results:
            if self.perturbation and y.value.dtype == FLOAT64 and operation.name not in _EXACT_PRIMITIVES:
                y.value = np.asarray(y.value + self.perturbation.draw_error(y.value))
        if self._is_in_stock_layer or self._is_in_backward:
            return
        if self._graph_recorder:
            self._graph_recorder.record_operation(operation, operands, results)
        for y in results:
            self.layout_tracker.assign_layout(operation.name, operation.params, operands, y)
            self._record_tensor(operands, y)

    def record_copy(self, original: ConcreteTracer, copy: ConcreteTracer) -> None:
        if not self._is_in_stock_layer:
            self._record_tensor([original], copy)

    def _record_tensor(self, operands: Sequence[ConcreteTracer], y: ConcreteTracer) -> None:
        if self._site_detector and y.value.dtype == FLOAT64:
            self._site_detector.record_tensor(operands, y, y.value, self._layer_stack[-1])

    # Layers

    def call_layer(self, name: str, x: Any, forward: Callable[[], Any], settings: Mapping[str, Any]) -> Any:
        """Return `forward()`, which calls the layer `name` on `x`. The arguments of a layer's call are not replaced."""
        if not is_evaluating() or self._is_in_stock_layer:
            return forward()  # its tensors count as used without the layer
        kind = self.model.layers[name].kind
        x = x if isinstance(x, ConcreteTracer) else None
        layer_call = self._record_layer_input(name, x, settings)
        self.draws.last_layer = self.options.reference_names.get(name, name)
        self._layer_stack.append(self.draws.last_layer)
        self._is_in_stock_layer = kind != "other"
        try:
            y = forward()
            if isinstance(y, ConcreteTracer) and self._is_in_stock_layer:
                self.layout_tracker.record_layer_output(name, kind, x, y)
                self._record_tensor([x] if x is not None else [], y)
        finally:
            self._is_in_stock_layer = False
            self._layer_stack.pop()
        return self._record_layer_output(layer_call, y) if layer_call and isinstance(y, ConcreteTracer) else y

    def _record_layer_input(self, name: str, x: ConcreteTracer | None, settings: Mapping[str, Any]) -> LayerCall | None:
        self.layout_tracker.record_layer_input(name, x)
        if not self.options.record and not self.options.layer_hook:
            return None
        values = None if x is None else self._get_presented_layout(name, x).to_canonical(x.value)
        if self.options.layer_hook:
            self.options.layer_hook.on_layer_start(name, values)
        if not self.options.record:
            return None
        layer_call = self._add_layer_call(name, values, None if x is None else build_node(x), settings)
        if x is not None:
            if x.origin.parents:
                x.origin = None  # later paths stop at this layer's input
            self._replace_activation(x, layer_call, "x")
        return layer_call

    def _record_layer_output(self, layer_call: LayerCall, y: ConcreteTracer) -> ConcreteTracer:
        layout = self._get_presented_layout(layer_call.layer, y)

        def store_gradient(gys: list[np.ndarray]) -> list[np.ndarray]:
            layer_call.gy = layout.to_canonical(*gys)
            return gys

        y, original = y.copy_with_edge(y.edge and TapeEdge(TapeNode([y.edge], store_gradient))), y
        self.record_copy(original, y)
        layer_call.y, y.origin = layout.to_canonical(y.value), layer_call.output_node
        layer_call.output_node.value = (y.layout or CANONICAL).to_canonical(y.value)
        self._replace_activation(y, layer_call, "y")
        return y

    def _replace_activation(self, x: ConcreteTracer, layer_call: LayerCall, endpoint: Endpoint) -> None:
        values = self.options.layer_hook.replace_activation(layer_call, endpoint) if self.options.layer_hook else None
        if values is None or any(x is tensor for tensor in self.tensors.values()):
            return
        layout = self._get_presented_layout(layer_call.layer, x)
        if values.shape != layout.get_canonical_shape(x.shape) and layout.orders:
            return
        x.value = layout.to_native(values)
        if x.value.shape != x.shape:
            x.aval, x.edge = _resize_aval(x.aval, x.value.shape), None

    def _get_presented_layout(self, layer: str, x: ConcreteTracer) -> Layout:
        return get_presented_layout(self.model.layers[layer].kind, x)


def _resize_aval(aval: Any, shape: tuple[int, ...]) -> Any:
    return type(aval)(shape, aval.dtype)
