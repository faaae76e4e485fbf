"""Observes one call of a PyTorch reference, which is also perturbed and given MixFeat draws."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from parity_tests.backends.operations import describe_torch_function
from parity_tests.backends.patching.torch_operators import intercept_module
from parity_tests.backends.perturbation import Perturbation
from parity_tests.backends.records import INPUT_LAYER, GraphNode, MixingSite
from parity_tests.backends.torch_tracer import TorchTracer

# A correct port may compute these by adding or subtracting 1, so their error is absolute and not relative.
_ABSOLUTE_ERROR_FUNCTIONS = {"sigmoid", "elu", "selu", "celu", "gelu", "lstm", "lstm_cell", "gru", "gru_cell"}
_RECURRENT_FUNCTIONS = ("lstm", "gru", "rnn_")
_NONDIFFERENTIABLE_AT_ZERO = {"relu", "relu6", "leaky_relu", "prelu", "hardtanh", "abs"}


class TorchReferenceTracer(TorchTracer):
    """Every node of its graph has a value, and can be recomputed from all of its float operands."""

    @contextlib.contextmanager
    def trace_forward(self) -> Iterator[None]:
        self._producers = WeakIdKeyDictionary()  # by tensor: its version, and the layer name or site that returned it
        with contextlib.ExitStack() as stack:
            for name, layer in self.model.mixing_layers.items():
                handler = functools.partial(self._call_mixing_layer, name)
                stack.enter_context(intercept_module(layer, handler, lambda args: None))
            stack.enter_context(super().trace_forward())
            yield

    def _call_operator(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.options.record:  # before an in-place operation overwrites a constant
            for x in filter(_is_float_tensor, tree_leaves((args, kwargs))):
                self._get_node(x)
        if not self.perturbation:
            return super()._call_operator(function, args, kwargs)
        raw_name = getattr(function, "__name__", "")
        name, operands = raw_name.strip("_"), [x for x in tree_leaves((args, kwargs)) if _is_float_tensor(x)]
        if name in _NONDIFFERENTIABLE_AT_ZERO and args and _is_float_tensor(x := args[0]) and x.numel():
            sign_flip = self.perturbation.compute_sign_flip(self._to_numpy(x))
            if sign_flip is not None:
                add = x.add_ if raw_name == f"{name}_" or kwargs.get("inplace") else x.add
                args = (add(torch.from_numpy(sign_flip)), *args[1:])
        versions = {x.untyped_storage().data_ptr(): x._version for x in operands}
        result = super()._call_operator(function, args, kwargs)
        for y in filter(_is_float_tensor, tree_leaves(result) if operands and name != "get" else ()):
            version = versions.get(y.untyped_storage().data_ptr())
            if version is None or y._version > version:  # a view computes nothing, and must not change its base
                self._perturb_result(self.perturbation, y, name in _ABSOLUTE_ERROR_FUNCTIONS)
        return result

    def _perturb_result(self, perturbation: Perturbation, y: torch.Tensor, is_absolute: bool) -> None:
        """Whole numbers are exact, and the model may use them as indices or masks."""
        values = self._to_numpy(y)
        error = perturbation.draw_error(values, is_absolute)
        is_exact = (values == np.rint(values)) & (not is_absolute)
        y.data.add_(torch.from_numpy(np.where(is_exact, 0.0, error)))

    def _record_operator(
        self, function: Any, name: str, args: Any, kwargs: Any, operands: list[torch.Tensor], result: Any
    ) -> None:
        if name.startswith("dropout") and result is operands[0] and not self.call.train:
            return  # it does nothing, and its node would hide a port's dropout at inference
        parents = [self._get_node(x) for x in operands if _is_float_tensor(x)]
        for index, y in enumerate(tree_leaves(result)):
            if _is_float_tensor(y):
                operation, settings = describe_torch_function(name, args, kwargs)
                recompute = functools.partial(_recompute_output, function, name, (args, kwargs), index)
                self._nodes[y] = GraphNode(operation, parents, settings, recompute, self._to_numpy(y).copy())

    def _get_node(self, x: torch.Tensor) -> GraphNode:
        if x not in self._nodes:
            self._nodes[x] = GraphNode("constant", value=self._to_numpy(x).copy())
        return self._nodes[x]

    def _call_layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(site := self._get_producer(args[0]), MixingSite):
            site.before = name
        if self.options.record and args and torch.is_tensor(args[0]):
            self._get_node(args[0])
        y = super()._call_layer(name, forward, *args, **kwargs)
        self._set_producer(y, name)
        return y

    def _call_mixing_layer(self, name: str, forward: Callable[..., Any], x: torch.Tensor) -> torch.Tensor:
        layer = self.model.mixing_layers[name]
        if not layer.training:
            return forward(x)
        if self.options.site_draws is not None:
            layer.draws = self.options.site_draws[self.draws.call_index][len(self.sites)]
        producer = INPUT_LAYER if _is_model_input(x) else self._get_producer(x)
        site = MixingSite(x.numel() // len(x), producer if isinstance(producer, str) else None, name=name)
        y = forward(x)
        self._set_producer(y, site)
        self.sites.append(site)
        return y

    def _set_producer(self, y: Any, producer: str | MixingSite) -> None:
        if torch.is_tensor(y):
            self._producers[y] = y._version, producer

    def _get_producer(self, x: Any) -> str | MixingSite | None:
        """None if another operation computed `x`, or has since changed it in place."""
        version, producer = self._producers.get(x, (None, None)) if torch.is_tensor(x) else (None, None)
        return producer if producer is not None and version == x._version else None


def _is_model_input(x: torch.Tensor) -> bool:
    """`TorchModelAdapter.convert_input` passes the clone of a leaf tensor."""
    return (
        x.grad_fn is not None
        and x.grad_fn.name() == "CloneBackward0"
        and hasattr(x.grad_fn.next_functions[0][0], "variable")
    )


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided


def _recompute_output(function: Any, name: str, arguments: Any, output_index: int, *values: np.ndarray) -> np.ndarray:
    """Repeat a call with `values` in place of its float tensors."""
    leaves, structure = tree_flatten(arguments)
    if name.startswith(_RECURRENT_FUNCTIONS):  # they do not validate shapes, and crash the process on a mismatch
        shapes = [x.shape for x in filter(_is_float_tensor, leaves)]
        if shapes != [np.shape(x) for x in values]:
            raise ValueError(f"{name} applies only to arrays of the recorded shapes {shapes}.")
    tensors = map(torch.tensor, values)
    args, kwargs = tree_unflatten([next(tensors) if _is_float_tensor(x) else x for x in leaves], structure)
    result = function(*args, **kwargs)
    return tree_leaves(args[0] if name == "__setitem__" else result)[output_index].numpy(force=True)
