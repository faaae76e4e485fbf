"""Observes one call of a Chainer model."""

import chainer_ref  # noqa: F401  (first: it makes Chainer importable)

# isort: split
import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.dtypes import has_long_mantissa, is_rounded_to_float32, upcast_to_64_bit
from parity_tests.backends.operations import describe_chainer_function
from parity_tests.backends.patching.chainer_operators import (
    apply_function,
    configure_chainer,
    disable_gradient_type_check,
    inject_dropout_mask,
    intercept_functions,
    intercept_link,
)
from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.records import INPUT_LAYER, GraphNode, LayerCall, MixingSite, ModelCall, RunOptions
from parity_tests.backends.tracer import Tracer
from parity_tests.comparison.arrays import Arrays

# These add or subtract 1, as in Chainer's sigmoid tanh(x/2)/2 + 1/2, so their error is absolute and not relative.
_ABSOLUTE_ERROR_FUNCTIONS = {"Sigmoid", "ELU", "LSTM"}
_NONDIFFERENTIABLE_AT_ZERO = {"ReLU", "LeakyReLU", "ClippedReLU", "Absolute", "PReLUFunction"}
_CTC = "ConnectionistTemporalClassification"
_SMALLEST_NORMAL = np.finfo(np.float64).smallest_normal
_SETTING_BY_ATTRIBUTE = {
    "eps": "eps",
    "stride": "stride",
    "dilate": "dilation",
    "pad": "padding",
    "ignore_label": "ignored label",
}


class ChainerTracer(Tracer):
    def __init__(
        self,
        model: ModelAdapter,
        links: Mapping[str, chainer.Link],
        parameter_names: Mapping[int, str],
        call: ModelCall,
        options: RunOptions,
        draws: DrawStream,
    ) -> None:
        super().__init__(call, options, draws)
        self.model, self.links, self.parameter_names = model, links, parameter_names
        self._state_array_ids = {id(array) for _, array in model.iter_state()}
        self._layer_outputs: list[tuple[LayerCall, chainer.Variable]] = []
        # By Chainer's VariableNode:
        self._nodes: dict[Any, GraphNode] = {}
        self._producing_layers: dict[Any, str] = {}
        self._producing_sites: dict[Any, MixingSite] = {}

    @contextlib.contextmanager
    def trace_forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(configure_chainer(self.call.train, np.dtype(np.float64)))
            stack.enter_context(intercept_functions(self._apply_function))
            for name, link in self.links.items():
                if name in self.model.mixing_layers:
                    stack.enter_context(intercept_link(link, functools.partial(self._call_mixing_layer, name)))
                elif name in self.model.layers and callable(link) and not any(link.children()):
                    stack.enter_context(intercept_link(link, functools.partial(self._call_layer, name)))
            yield

    def record_inputs(self, inputs: Iterable[chainer.Variable]) -> None:
        self._producing_layers |= {x.node: INPUT_LAYER for x in inputs}

    def record_outputs(self, outputs: Mapping[str, chainer.Variable]) -> None:
        if self.options.record:
            self.output_nodes = {path: self._get_node(y) for path, y in outputs.items()}

    def backward(
        self, output_gradients: Sequence[tuple[Any, np.ndarray]], inputs: Mapping[str, Any]
    ) -> tuple[Arrays, Arrays]:
        self.model.model.cleargrads()
        with configure_chainer(self.call.train, np.dtype(np.float64)), disable_gradient_type_check():
            if terms := [F.sum(y * gy) for y, gy in output_gradients if y.requires_grad]:
                sum(terms[1:], terms[0]).backward(retain_grad=self.options.record)
        for layer_call, y in self._layer_outputs:
            layer_call.gy = y.grad
        input_gradients = {
            path: np.zeros(x.shape) if x.grad is None else upcast_to_64_bit(x.grad) for path, x in inputs.items()
        }
        parameter_gradients = {
            self.parameter_names[id(parameter)]: np.asarray(parameter.grad, np.float64)
            for parameter in self.model.model.params()
            if parameter.grad is not None and id(parameter) in self.parameter_names
        }
        return input_gradients, parameter_gradients

    def _apply_function(self, function: Any, inputs: Any) -> Any:
        class_name, inputs = type(function).__name__, [self._upcast_array(x) for x in inputs]
        for x in inputs:
            if x.dtype == object:  # NumPy converts a Variable element by element
                raise TypeError(f"{class_name} got an array of dtype object, as from numpy.array(variable)")
            if id(x) in self.parameter_names:
                self.used_tensors.setdefault(self.parameter_names[id(x)])
        function_name = type(getattr(function, "function", function)).__name__  # an old-style one has an adapter
        self.has_underflow |= _has_log_of_underflow(function_name, inputs)
        self.used_float32 |= function_name == _CTC  # Chainer 4.4.0 keeps its log probabilities in float32
        if class_name == "Dropout":
            inject_dropout_mask(function, chainer.as_variable(inputs[0]).array, self.draws)
        elif class_name == "Cast" and np.dtype(function.type) == np.float32:
            function.type = np.float64
        elif class_name.endswith("Constant") and not self.used_float32:
            self.used_float32 = is_rounded_to_float32(getattr(function, "value", 0))
        if self.perturbation and class_name in _NONDIFFERENTIABLE_AT_ZERO:
            sign_flip = self.perturbation.compute_sign_flip(chainer.as_variable(inputs[0]).array)
            if sign_flip is not None:
                inputs[0] = apply_function(F.math.basic_math.AddConstant(sign_flip), inputs[:1])[0]
        unapplied_function = copy.copy(function) if self.options.record else None
        outputs = apply_function(function, inputs)
        for index, y in enumerate(outputs):
            self.used_float32 = self.used_float32 or (y.dtype == np.float32 and has_long_mantissa(y.array))
            if self.perturbation and y.dtype.kind == "f":
                error = self.perturbation.draw_error(y.array, class_name in _ABSOLUTE_ERROR_FUNCTIONS)
                y.array = np.asarray(y.array + error, y.dtype)
            if self.options.record:
                parents = [self._get_node(x) for x in inputs]
                name, settings = describe_chainer_function(function, parents)
                recompute = functools.partial(_recompute_output, unapplied_function, index)
                self._nodes[y.node] = GraphNode(name, parents, settings, recompute, y.array)
        return outputs

    def _upcast_array(self, x: Any) -> Any:
        """Cast a float32 operand to float64, and note whether float32 rounding may have affected it."""
        array = getattr(x, "array", x)
        if not isinstance(array, np.ndarray) or array.dtype.kind != "f":
            return x
        is_untraced = array is x and id(x) not in self._state_array_ids  # NumPy may have computed it in float32
        if is_untraced or array.dtype == np.float32:
            self.used_float32 = self.used_float32 or has_long_mantissa(array)
        return apply_function(F.array.cast.Cast(np.float64), [x])[0] if array.dtype == np.float32 else x

    def _get_node(self, x: Any) -> GraphNode:
        if not isinstance(x, chainer.Variable):
            return GraphNode("constant", value=x)
        return self._nodes.setdefault(x.node, GraphNode("constant", value=x.array))

    def _call_layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args and isinstance(args[0], chainer.Variable | np.ndarray) else None
        for tensor in self.model.layers[name].tensors.values():
            self.used_tensors.setdefault(tensor.name)
        variable_node = getattr(x, "node", None)
        if variable_node in self._producing_sites:
            self._producing_sites[variable_node].before = name
        if self.options.record:
            input_node = self._get_node(x)
            layer_call = self._add_layer_call(name, getattr(x, "array", x), input_node, _get_settings(self.links[name]))
            if input_node.parents:
                del self._nodes[variable_node]  # later paths stop at this layer's input
        y = forward(*args, **kwargs)
        self.draws.last_layer = name
        if isinstance(y, chainer.Variable):
            self._producing_layers[y.node] = name
            if self.options.record:
                layer_call.y = layer_call.output_node.value = y.array
                self._nodes[y.node] = layer_call.output_node
                self._layer_outputs.append((layer_call, y))
        return y

    def _call_mixing_layer(self, name: str, forward: Callable[..., Any], x: Any) -> Any:
        if not chainer.config.train:
            return forward(x)
        x = chainer.as_variable(x)
        if self.options.site_draws is not None:
            self.links[name].draws = self.options.site_draws[self.draws.call_index][len(self.sites)]
        y = forward(x)
        site = MixingSite(x.size // len(x), self._producing_layers.get(x.node), name=name)
        self._producing_sites[y.node] = site
        self.sites.append(site)
        return y


def _has_log_of_underflow(class_name: str, inputs: Sequence[Any]) -> bool:
    """Such a result is finite and wrong. CTC takes the logarithm of a softmax, and substitutes −1e10 for that of 0."""
    arrays = (getattr(x, "array", x) for x in inputs if x.dtype.kind == "f")
    if class_name == _CTC:
        return any((np.ptp(x, axis=-1) > -np.log(_SMALLEST_NORMAL)).any() for x in arrays)
    return class_name in ("Log", "Log2", "Log10") and any(((x > 0) & (x < _SMALLEST_NORMAL)).any() for x in arrays)


def _recompute_output(function: Any, output_index: int, *inputs: np.ndarray) -> np.ndarray:
    return np.asarray(copy.copy(function).forward(inputs)[output_index])


def _get_settings(link: chainer.Link) -> dict[str, Any]:
    settings = {_SETTING_BY_ATTRIBUTE[key]: value for key, value in vars(link).items() if key in _SETTING_BY_ATTRIBUTE}
    if isinstance(link, L.BatchNormalization):
        settings |= {"by batch": bool(chainer.config.train), "momentum": 1 - link.decay}
    if "padding" in settings:
        settings["padding mode"] = "zeros"
    return settings
