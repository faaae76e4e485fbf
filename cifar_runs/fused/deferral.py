"""Runs a user's own `forward` on the fused kernels, by intercepting its calls of PyTorch's functions.

A recognised operator returns a `DeferredTensor`. Any other function gets ordinary tensors, and runs only after each
deferred value that reads their memory has been computed, since it may write to them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.autograd import Function
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from cifar_runs.fused.deferred_tensor import (
    METADATA_FUNCTIONS,
    DeferredTensor,
    UnsupportedOperationError,
    compute_deferred_arguments,
)
from cifar_runs.fused.operators import DeferredOperators
from cifar_runs.fused.unit import KernelBackend
from torch_port import MixLayer, Network

_OPERATORS: dict[Any, Callable[..., Tensor | None]] = {
    torch.conv2d: DeferredOperators.record_convolution,
    nn.functional.batch_norm: DeferredOperators.record_batch_norm,
    **dict.fromkeys((nn.functional.relu, torch.relu, Tensor.relu), DeferredOperators.record_relu),
    **dict.fromkeys((torch.relu_, Tensor.relu_), functools.partial(DeferredOperators.record_relu, inplace=True)),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__), DeferredOperators.record_addition),
    **dict.fromkeys((Tensor.add_, Tensor.__iadd__), DeferredOperators.record_addition_inplace),
}
_GRADIENT_OBSERVERS = (Tensor.register_hook, Tensor.retain_grad)
_BACKWARD_FUNCTIONS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
# No function mode sees these two calls, so they are replaced for the duration of a pass.
_ORIGINAL_APPLY, _ORIGINAL_MIXING = vars(Function)["apply"], MixLayer.forward


class DeferredNetwork(nn.Module):
    """Computes the loss of `network`, with its layers and state, under `intercept_operators`."""

    def __init__(self, network: Network, backend: KernelBackend, fuses_all_sizes: bool) -> None:
        super().__init__()
        self.network, self.backend, self.fuses_all_sizes = network, backend, fuses_all_sizes

    def loss(self, x: Tensor, labels: Tensor, logit_penalty: float = 0.0) -> tuple[Tensor, Tensor]:
        with intercept_operators(self.backend, x, self.fuses_all_sizes):
            return self.network.loss(x, labels, logit_penalty)


@contextlib.contextmanager
def intercept_operators(backend: KernelBackend, images: Tensor, fuses_all_sizes: bool = False) -> Iterator[None]:
    """Fuse the operators that the block applies to tensors with the dtype and the device of `images`.

    Without `fuses_all_sizes`, an operator is fused only at the sizes where the CPU kernels are faster than PyTorch's.
    """
    mode = _DeferralMode(DeferredOperators(backend, images, fuses_all_sizes))
    with (
        _replace_method(Function, "apply", _ORIGINAL_APPLY, classmethod(_apply_custom_function)),
        _replace_method(MixLayer, "forward", _ORIGINAL_MIXING, _mix_features),
        mode,
    ):
        yield
    for value in mode.operators.list_deferred_values():  # the model kept these, and their weights are about to change
        value.compute_deferred_tensor()


class _DeferralMode(TorchFunctionMode):
    def __init__(self, operators: DeferredOperators) -> None:
        super().__init__()
        self.operators = operators

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autograd disables forward mode while it runs a custom function's `forward`.
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise UnsupportedOperationError("a custom autograd function whose `apply` was stored in a variable")
        is_deferred = bool(args) and type(args[0]) is DeferredTensor
        if function in METADATA_FUNCTIONS:
            tensor = args[0].deferred_value.tensor if is_deferred else args[0]
            if tensor is not None:
                return function(tensor, *args[1:], **kwargs)
            with DisableTorchFunction():
                return function(*args, **kwargs)
        if args and (operator := _OPERATORS.get(function)):
            if is_deferred and args[0].deferred_value.tensor is not None:
                args = args[0].deferred_value.tensor, *args[1:]
            if function is nn.functional.batch_norm and kwargs.get("training"):
                self._flush_readers([tensor for tensor in args[1:3] if tensor is not None])
            with DisableTorchFunction():
                result = operator(self.operators, *args, **kwargs)
            if result is not None:
                return result
        elif function in _BACKWARD_FUNCTIONS:
            raise UnsupportedOperationError("a backward pass inside `forward`")
        elif is_deferred and function in _GRADIENT_OBSERVERS and args[0].deferred_value.has_consumers:
            raise UnsupportedOperationError(f"calling {function.__name__} on a tensor after it has been used")
        tensors: list[Tensor] = []
        args, kwargs = compute_deferred_arguments((args, kwargs), tensors)
        self._flush_readers(tensors)
        return function(*args, **kwargs)

    def _flush_readers(self, tensors: list[Tensor]) -> None:
        """Compute each deferred value that has yet to read the memory of one of `tensors`."""
        if tensors and (values := self.operators.list_deferred_values()):
            addresses = {_get_storage_address(tensor) for tensor in tensors if tensor.layout == torch.strided}
            for value in values:
                if not addresses.isdisjoint(map(_get_storage_address, value.list_inputs())):
                    value.flush_chain()


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _find_active_operators() -> DeferredOperators | None:
    """Return the operators of this thread's `intercept_operators` block, if it is intercepting calls."""
    if torch.compiler.is_compiling() or not torch._C._is_torch_function_mode_enabled():
        return None
    return next((mode.operators for mode in _get_current_function_mode_stack() if type(mode) is _DeferralMode), None)


def _apply_custom_function(cls: type, *args: Any, **kwargs: Any) -> Any:
    """Replaces `Function.apply`, which builds the graph from ordinary tensors only, and may write to any memory."""
    apply = _ORIGINAL_APPLY.__get__(None, cls)
    if (operators := _find_active_operators()) is None:
        return apply(*args, **kwargs)
    with DisableTorchFunction():
        args, kwargs = compute_deferred_arguments((args, kwargs), [])
        for value in operators.list_deferred_values():
            value.flush_chain()
        return apply(*args, **kwargs)


def _mix_features(layer: MixLayer, *inputs: Tensor) -> Tensor:
    """Replaces `MixLayer.forward`."""
    is_standard = layer.draws is None and layer.batch_dim == 0 and type(layer).draw is MixLayer.draw
    if is_standard and layer.training and len(inputs) == 1 and (operators := _find_active_operators()):
        with DisableTorchFunction():
            result = operators.record_mixing(inputs[0], layer)
        if result is not None:
            return result
    return _ORIGINAL_MIXING(layer, *inputs)


@contextlib.contextmanager
def _replace_method(owner: type, name: str, original: Any, replacement: Any) -> Iterator[None]:
    """A method that the user's code has replaced is left as it is."""
    if vars(owner)[name] is not original:
        yield
        return
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
