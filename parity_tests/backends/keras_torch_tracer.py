"""Observes one call of a Keras model on PyTorch. It adds the layouts of the activations to `TorchTracer`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from parity_tests.backends.channels_last import CANONICAL, Layout
from parity_tests.backends.keras_model import KerasModelAdapter
from parity_tests.backends.layout_tracking import LayoutTracker, get_presented_layout
from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.patching.keras_torch_random import patch_keras_samplers
from parity_tests.backends.patching.torch_operators import disable_compilation, intercept_operators
from parity_tests.backends.records import GraphNode, ModelCall, RunOptions
from parity_tests.backends.torch_tracer import TorchTracer
from parity_tests.comparison.arrays import Arrays

_LAYOUT_ATTRIBUTE = "_activation_layout"
_METADATA_GETTERS = {getattr(torch.Tensor, name).__get__ for name in ("dtype", "shape", "ndim", "is_meta")}
# The operations that `LayoutTracker` distinguishes, by PyTorch's names for them.
_OPERATION_BY_FUNCTION = {
    **dict.fromkeys(("permute", "transpose", "movedim", "moveaxis", "swapaxes"), "transpose"),
    **dict.fromkeys(("reshape", "view", "flatten"), "reshape"),
    **dict.fromkeys(("cat", "concat", "concatenate"), "concatenate"),
    **dict.fromkeys(("matmul", "einsum", "linear"), "dot_general"),
    **dict.fromkeys(
        (f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)), "conv_general_dilated"
    ),
}


def set_layout(tensor: torch.Tensor, layout: Layout | None) -> None:
    vars(tensor)[_LAYOUT_ATTRIBUTE] = layout


class _Activation:
    """A tensor as `LayoutTracker` sees it. A tensor's own attribute `layout` has another meaning."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self._attributes = tuple(tensor.shape), vars(tensor)
        self.ndim = len(self.shape)

    @property
    def layout(self) -> Layout | None:
        return self._attributes.get(_LAYOUT_ATTRIBUTE)

    @layout.setter
    def layout(self, layout: Layout | None) -> None:
        self._attributes[_LAYOUT_ATTRIBUTE] = layout


class KerasTorchTracer(TorchTracer):
    def __init__(
        self,
        model: KerasModelAdapter,
        call: ModelCall,
        options: RunOptions,
        draws: DrawStream,
        output_orders: Mapping[str, np.ndarray],
    ) -> None:
        super().__init__(model, model.intercepted_layers, model.leaves.__getitem__, call, options, draws)
        self.layout_tracker, self._layouts = LayoutTracker(output_orders), model.layouts
        self._settings: Mapping[str, Any] = {}  # of the layer that is being called
        self._is_in_stock_layer = False  # only its input and output are recorded

    @contextlib.contextmanager
    def trace_forward(self) -> Iterator[None]:
        with (
            keras.device("cpu"),
            torch.enable_grad(),
            disable_compilation(),
            patch_keras_samplers(self.draws, self.layout_tracker.get_draw_layout),
            intercept_operators(self._call_operator),
        ):
            yield

    def record_inputs(self, inputs: Iterable[torch.Tensor]) -> None:
        super().record_inputs(inputs := list(inputs))
        for x in inputs:
            self.layout_tracker.record_activation(_Activation(x))

    def convert_output(self, path: str, y: Any) -> Any:
        layout = self.layout_tracker.get_output_layout(self.model.boundary, path, _Activation(y))
        if layout.axes is None:
            return y
        if self._site_detector:
            self._site_detector.collect_sites([y])
        with torch._C.DisableTorchFunction():
            converted = y.permute(layout.axes)
        self._nodes[converted] = self._nodes.get(y, GraphNode("constant"))
        return converted

    def backward(
        self, output_gradients: Sequence[tuple[Any, np.ndarray]], inputs: Mapping[str, Any]
    ) -> tuple[Arrays, Arrays]:
        input_gradients, gradients = super().backward(output_gradients, inputs)
        get_input_layout = self.model.boundary.get_input_layout
        return (
            {path: get_input_layout(gx).to_canonical(gx) for path, gx in input_gradients.items()},
            {name: self._layouts[name].to_canonical(gradient) for name, gradient in gradients.items()},
        )

    # Operations

    def _call_operator(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function in _METADATA_GETTERS:
            return function(*args)
        if function is torch.Tensor.to and _is_identity_conversion(*args, *kwargs.values()):
            return args[0]  # Keras converts every operand of every operation
        result = super()._call_operator(function, args, kwargs)
        if not self._is_in_stock_layer and not self.options.record and not self._site_detector:
            self._assign_layout(function, args, kwargs, result)
        return result

    def _assign_layout(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        results = [y for y in (result if isinstance(result, tuple | list) else [result]) if _is_float_tensor(y)]
        if not results or not (
            operands := [_Activation(x) for x in tree_leaves((args, kwargs)) if _is_float_tensor(x)]
        ):
            return
        operation = _OPERATION_BY_FUNCTION.get(getattr(function, "__name__", ""), "")
        parameters: dict[str, Any] = {}
        if operation == "transpose" and args:  # the result on distinct lengths shows the permutation
            lengths = function(torch.empty(()).expand(*range(operands[0].ndim)), *args[1:], **kwargs).shape
            parameters["permutation"] = tuple(lengths)
        elif operation == "concatenate":
            axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
            parameters["dimension"] = axis % operands[0].ndim
        for y in results:
            self.layout_tracker.assign_layout(operation, parameters, operands, _Activation(y))

    def _record_operator(
        self, function: Any, name: str, args: Any, kwargs: Any, operands: list[torch.Tensor], result: Any
    ) -> None:
        if self._is_in_stock_layer:
            return
        self._assign_layout(function, args, kwargs, result)
        super()._record_operator(function, name, args, kwargs, operands, result)
        if _is_float_tensor(result) and (node := self._nodes.get(result)) and node.recompute:
            input_layout, output_layout = (_Activation(x).layout or CANONICAL for x in (args[0], result))
            node.recompute = functools.partial(_recompute_canonical, node.recompute, input_layout, output_layout)
            if node.name == "permute" and _Activation(result).layout is not None:
                node.name = "identity"  # it only changes the layout

    # Layers

    def call_layer(self, name: str, x: Any, forward: Callable[[], Any], settings: Mapping[str, Any]) -> Any:
        """Return `forward()`, which calls the layer `name` on `x`."""
        is_tensor = torch.is_tensor(x)
        if self._is_in_stock_layer or (is_tensor and torch._C._functorch.is_batchedtensor(x)):
            return forward()  # its tensors count as used without the layer
        kind, activation = self.model.layers[name].kind, _Activation(x) if is_tensor else None

        def run_layer(_: Any) -> Any:
            self._is_in_stock_layer = kind != "other"
            try:
                y = forward()
            finally:
                self._is_in_stock_layer = False
            if kind != "other" and torch.is_tensor(y):
                self.layout_tracker.record_layer_output(name, kind, activation, _Activation(y))
                if self._site_detector:
                    operands = [x] if is_tensor else []
                    self._site_detector.record_tensor(operands, y, self._to_numpy(y), self._layer_stack[-1])
            return y

        self.layout_tracker.record_layer_input(name, activation)
        self._settings = settings
        return self._call_layer(name, run_layer, x)

    def _get_layer_settings(self, layer: str) -> Mapping[str, Any]:
        return self._settings

    def _get_presented_layout(self, layer: str, tensor: torch.Tensor) -> Layout:
        return get_presented_layout(self.model.layers[layer].kind, _Activation(tensor))


def _is_identity_conversion(x: torch.Tensor, *targets: Any) -> bool:
    return all(target is x.dtype or (isinstance(target, str) and target == "cpu") for target in targets)


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _recompute_canonical(recompute: Any, input_layout: Layout, output_layout: Layout, x: np.ndarray) -> np.ndarray:
    return output_layout.to_canonical(recompute(np.ascontiguousarray(input_layout.to_native(x))))
