"""Observes one call of a PyTorch model."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from parity_tests.backends.base import Backend, ModelAdapter
from parity_tests.backends.channels_last import CANONICAL, Layout
from parity_tests.backends.dtypes import is_rounded_to_float32
from parity_tests.backends.operations import describe_torch_function
from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.patching.torch_operators import intercept_module, intercept_operators, reject_recomputation
from parity_tests.backends.patching.torch_precision import disable_cudnn
from parity_tests.backends.patching.torch_random import inject_random_numbers
from parity_tests.backends.records import INPUT_LAYER, Endpoint, GraphNode, LayerCall, ModelCall, RunOptions
from parity_tests.backends.tracer import Tracer
from parity_tests.comparison.arrays import Arrays

_OPERATION_BY_PROPERTY = {"data": "detach", "T": "permute", "mT": "permute"}
# softplus returns x for x > 20, and hardsigmoid's backward multiplies by 1/6 in float32.
_FLOAT32_ACCURATE_OPERATIONS = ("softplus", "hardsigmoid")
_SETTING_ATTRIBUTES = ("eps", "stride", "dilation", "padding", "padding_mode", "momentum", "padding_idx")


class TorchTracer(Tracer):
    def __init__(
        self,
        model: ModelAdapter,
        layer_modules: Mapping[str, nn.Module],
        get_tensor: Callable[[str], torch.Tensor],
        call: ModelCall,
        options: RunOptions,
        draws: DrawStream,
    ) -> None:
        super().__init__(call, options, draws)
        self.model, self.layer_modules, self.get_tensor = model, layer_modules, get_tensor
        self._to_numpy = model.backend.to_numpy
        self._tensor_names = {id(get_tensor(name)): name for name in model.tensors}
        self._nodes = WeakIdKeyDictionary()
        self._site_detector = options.create_site_detector() if options.create_site_detector else None
        self._layer_stack: list[str | None] = [INPUT_LAYER]  # the running layers, by the reference's names

    @contextlib.contextmanager
    def trace_forward(self) -> Iterator[None]:
        self.model.model.train(self.call.train)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            if any(isinstance(module, nn.RNNBase) for module in self.layer_modules.values()):
                stack.enter_context(disable_cudnn())  # its RNNs have no backward in inference mode
            for name, module in self.layer_modules.items():
                if _is_leaf_layer(module):
                    before_hooks = functools.partial(self._call_layer_hook, name)
                    stack.enter_context(
                        intercept_module(module, functools.partial(self._call_layer, name), before_hooks)
                    )
            stack.enter_context(intercept_operators(self._call_operator))
            yield

    def record_inputs(self, inputs: Iterable[torch.Tensor]) -> None:
        if self._site_detector:
            for x in inputs:
                self._site_detector.record_tensor([], x, self._to_numpy(x), INPUT_LAYER)
        self._layer_stack = [None]

    def record_outputs(self, outputs: Mapping[str, torch.Tensor]) -> None:
        self.output_nodes = {path: self._nodes.get(y, GraphNode("constant")) for path, y in outputs.items()}
        if self._site_detector:
            self.sites = self._site_detector.collect_sites(outputs.values())

    def backward(
        self, output_gradients: Sequence[tuple[Any, np.ndarray]], inputs: Mapping[str, Any]
    ) -> tuple[Arrays, Arrays]:
        parameters = {name: self.get_tensor(name) for name, info in self.model.tensors.items() if info.is_trainable}
        for parameter in parameters.values():
            parameter.grad = None
        with torch.enable_grad(), reject_recomputation(self.layer_modules.values()):
            if terms := [
                (y * torch.from_numpy(gy).to(y.device)).sum() for y, gy in output_gradients if y.requires_grad
            ]:
                torch.stack(terms).sum().backward(retain_graph=True)  # a recurrent state links the next call to it
        input_gradients = {
            path: np.zeros(x.shape) if x.grad is None else self._to_numpy(x.grad).copy() for path, x in inputs.items()
        }
        return input_gradients, {name: self._to_numpy(p.grad) for name, p in parameters.items() if p.grad is not None}

    def _call_operator(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            if function.__self__.__name__ not in _OPERATION_BY_PROPERTY:
                return function(*args)
            name = _OPERATION_BY_PROPERTY[function.__self__.__name__]
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        for x in operands:
            tensor_name = self._tensor_names.get(id(x))
            if tensor_name is not None and tensor_name not in self.used_tensors:
                self.used_tensors[tensor_name] = None
                self._call_layer_hook(self.model.tensors[tensor_name].layer, ())
        is_in_place = (
            name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        )
        if any(x.dtype == torch.float32 for x in operands) and name != "__set__":
            read_args, kwargs = tree_map_only(
                torch.Tensor, self._upcast_array, (args[1:] if is_in_place else args, kwargs)
            )
            args = (args[0], *read_args) if is_in_place else read_args
        if operands:  # a cast to float32 would add a rounding error that the reference does not have
            function = torch.Tensor.double if function is torch.Tensor.float else function
            args = [torch.float64 if x is torch.float32 else x for x in args]
            kwargs = {key: torch.float64 if x is torch.float32 else x for key, x in kwargs.items()}
        self.used_float32 |= name in _FLOAT32_ACCURATE_OPERATIONS
        function = inject_random_numbers(function, name, args, kwargs, self.draws)
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            upcast_result = self._upcast_array(result)  # also updates `used_float32`
            result = result if is_in_place else upcast_result
        if self.options.record or self._site_detector:
            self._record_operator(function, name, args, kwargs, operands, args[0] if name == "__setitem__" else result)
        return result

    def _upcast_array(self, x: torch.Tensor) -> torch.Tensor:
        """Cast a float32 operand to float64, and note whether float32 rounding has affected it."""
        if x.dtype != torch.float32:
            return x
        self.used_float32 = self.used_float32 or is_rounded_to_float32(self._to_numpy(x))
        return x.double()

    def _record_operator(
        self, function: Any, name: str, args: Any, kwargs: Any, operands: list[torch.Tensor], result: Any
    ) -> None:
        float_operands = [x for x in operands if x.is_floating_point()]
        for y in tree_leaves(result):
            if not isinstance(y, torch.Tensor) or not y.is_floating_point():
                continue
            if self._site_detector:
                self._site_detector.record_tensor(float_operands, y, self._to_numpy(y), self._layer_stack[-1])
            if self.options.record:
                is_unary = len(float_operands) == 1 and bool(args) and isinstance(args[0], torch.Tensor)
                recompute = functools.partial(_recompute_output, self.model.backend, function, args[1:], kwargs)
                parents = [self._nodes[x] for x in float_operands if x in self._nodes]
                operation, settings = describe_torch_function(name, args, kwargs)
                self._nodes[y] = node = GraphNode(operation, parents, settings)
                if is_unary:
                    node.recompute, node.value = recompute, self._to_numpy(y).copy()

    def _call_layer_hook(self, layer: str, args: Any) -> None:
        if self.options.layer_hook:
            x = self._read_activation(layer, args[0]) if args and torch.is_tensor(args[0]) else None
            with torch._C.DisableTorchFunction():
                self.options.layer_hook.on_layer_start(layer, x)

    def _call_layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._call_layer_hook(name, args)
        if self.options.record:
            x = args[0] if args and torch.is_tensor(args[0]) else None
            input_node = None if x is None else self._nodes.get(x, GraphNode("constant"))
            if input_node and input_node.parents:
                del self._nodes[x]  # later paths stop at this layer's input
            values = None if x is None else self._read_activation(name, x).copy()
            layer_call = self._add_layer_call(name, values, input_node, self._get_layer_settings(name))
            self._replace_activation(x, layer_call, "x")
        self.draws.last_layer = self.options.reference_names.get(name, name) if self.model.is_port else name
        self._layer_stack.append(self.draws.last_layer)
        y = forward(*args, **kwargs)
        self._layer_stack.pop()
        if self.options.record and torch.is_tensor(y):
            layer_call.y = layer_call.output_node.value = self._read_activation(name, y).copy()
            self._nodes[y] = layer_call.output_node
            self._replace_activation(y, layer_call, "y")
            if y.requires_grad:
                layout = self._get_presented_layout(name, y)
                y.register_hook(functools.partial(_store_gradient, self.model.backend, layout, weakref.ref(layer_call)))
        return y

    def _get_layer_settings(self, layer: str) -> Mapping[str, Any]:
        return _get_settings(self.layer_modules[layer])

    def _get_presented_layout(self, layer: str, tensor: torch.Tensor) -> Layout:
        """The layout of an input or output of `layer`, for a subclass that traces a channels-last framework."""
        return CANONICAL

    def _read_activation(self, layer: str, tensor: torch.Tensor) -> np.ndarray:
        return self._get_presented_layout(layer, tensor).to_canonical(self._to_numpy(tensor))

    def _replace_activation(self, tensor: Any, layer_call: LayerCall, endpoint: Endpoint) -> None:
        values = self.options.layer_hook.replace_activation(layer_call, endpoint) if self.options.layer_hook else None
        if values is not None and id(tensor) not in self._tensor_names:
            with torch._C.DisableTorchFunction():
                layout = self._get_presented_layout(layer_call.layer, tensor)
                if not layout.orders or values.shape == tensor.shape:
                    tensor.data = torch.tensor(layout.to_native(values), device=tensor.device)


def _is_leaf_layer(module: nn.Module) -> bool:
    """Whether no child has parameters. MultiheadAttention counts, since it never calls its child `out_proj`."""
    children = (child for name, child in module.named_children() if name != "parametrizations")
    return isinstance(module, nn.MultiheadAttention) or not any(list(child.parameters()) for child in children)


def _recompute_output(backend: Backend, function: Any, other_args: Any, kwargs: Any, x: np.ndarray) -> np.ndarray:
    return backend.to_numpy(tree_leaves(function(torch.tensor(x, device=backend.device), *other_args, **kwargs))[0])


def _store_gradient(
    backend: Backend, layout: Layout, weak_call: Callable[[], LayerCall | None], gradient: torch.Tensor | None
) -> None:
    """The reference is weak, since Python cannot collect the cycle from the call through the autograd graph to here."""
    if layer_call := weak_call():
        layer_call.gy = None if gradient is None else layout.to_canonical(backend.to_numpy(gradient)).copy()


def _get_settings(module: nn.Module) -> dict[str, Any]:
    settings = {key.replace("_", " "): value for key, value in vars(module).items() if key in _SETTING_ATTRIBUTES}
    if isinstance(settings.get("padding"), str):
        del settings["padding"]
    if isinstance(module, _BatchNorm):
        settings["by batch"] = module.training or module.running_mean is None
    return settings
