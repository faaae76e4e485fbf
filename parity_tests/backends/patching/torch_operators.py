"""Intercepts PyTorch's operators and modules."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from parity_tests.errors import CouldNotCheck

OperatorHandler = Callable[[Any, Any, Any], Any]  # (function, args, kwargs)
_CLIPPING_EPS = 1e-6
_MIN_CLIPPING_THRESHOLD = 1e-3  # below it, the eps can change an update by over 0.1%


class _InterceptionMode(TorchFunctionMode):
    def __init__(self, handler: OperatorHandler) -> None:
        self.handler = handler

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(function, args, kwargs or {})


def intercept_operators(handler: OperatorHandler) -> contextlib.AbstractContextManager[Any]:
    """Within the block, each call of a PyTorch function or tensor method goes to `handler`."""
    return _InterceptionMode(handler)


@contextlib.contextmanager
def intercept_module(
    module: nn.Module, handler: Callable[..., Any], before_hooks: Callable[[Any], None]
) -> Iterator[None]:
    """Within the block, `module.forward(...)` calls `handler(original_forward, ...)`.

    The user's hooks thus run outside `handler`, and count as part of the path between layers. `before_hooks(args)` is
    called before the first of them.
    """
    instance_forward = vars(module).get("forward")
    vars(module)["forward"] = functools.partial(handler, module.forward)
    hook = module.register_forward_pre_hook(lambda _, args: before_hooks(args), prepend=True)
    try:
        yield
    finally:
        hook.remove()
        del vars(module)["forward"]
        if instance_forward is not None:
            vars(module)["forward"] = instance_forward


@contextlib.contextmanager
def reject_recomputation(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within the block, which is a backward pass, calling one of `modules` raises CouldNotCheck."""

    def raise_error(module: nn.Module, args: Any) -> None:
        raise CouldNotCheck("The PyTorch model runs layers again in its backward pass: switch checkpointing off.")

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(raise_error))
        yield


@contextlib.contextmanager
def disable_compilation() -> Iterator[None]:
    """Within the block, `torch.compile` has no effect."""
    has_compiled_code = "torch._dynamo" in sys.modules  # otherwise `set_stance` would spend seconds on importing it
    with torch.compiler.set_stance("force_eager") if has_compiled_code else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def disable_clipping_eps(thresholds: list[float]) -> Iterator[None]:
    """Within the block, `clip_grad_norm_` divides by the norm alone, and appends its `max_norm` to `thresholds`."""
    clip_gradients = nn.utils.clip_grad._clip_grads_with_norm_

    def clip_without_eps(parameters: Any, max_norm: float, total_norm: torch.Tensor, foreach: Any = None) -> None:
        if max_norm >= _MIN_CLIPPING_THRESHOLD:
            thresholds.append(float(max_norm))
            total_norm = total_norm - _CLIPPING_EPS
        clip_gradients(parameters, max_norm, total_norm, foreach)

    with mock.patch.object(nn.utils.clip_grad, "_clip_grads_with_norm_", clip_without_eps):
        yield
