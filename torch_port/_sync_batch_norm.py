"""NCMN around a `SyncBatchNorm` whose process group has several ranks.

There the stock forward calls an autograd function that NCMN cannot intercept. So the layer runs BatchNorm's forward,
which does the same bookkeeping, and NCMN computes the statistics of both passes across the group.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm


def is_synchronized(bn: nn.Module) -> bool:
    """Return whether `bn` would exchange statistics with other ranks, in the stock forward."""
    return (
        isinstance(bn, nn.SyncBatchNorm)
        and type(bn).forward is nn.SyncBatchNorm.forward
        and bn.training
        and distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size(bn.process_group) > 1
    )


def get_class_forward(bn: nn.Module, adds_noise: bool) -> Callable[..., Tensor]:
    """Return the unbound forward that an attached NCMN site runs."""
    return _BatchNorm.forward if adds_noise and is_synchronized(bn) else type(bn).forward


@contextlib.contextmanager
def patch_local_forward(bn: nn.Module) -> Iterator[None]:
    """Make a call of `bn` run its hooks and BatchNorm's forward. An attached site has its own forward already."""
    if "forward" in vars(bn):
        yield
        return
    bn.forward = MethodType(_BatchNorm.forward, bn)
    try:
        yield
    finally:
        del bn.forward


def compute_sync_batch_norm(
    process_group: Any,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """`torch.nn.functional.batch_norm` in training mode, over the batches of all ranks of `process_group`."""
    h = x.to(torch.promote_types(x.dtype, torch.float32))
    axes, channel_shape = (0, *range(2, x.ndim)), (-1,) + (1,) * (x.ndim - 2)
    local_count = h.new_full((1,), x.numel() // x.shape[1])
    totals = _AllReduce.apply(torch.cat([h.sum(axes), local_count]), process_group)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    centered = h - mean.view(channel_shape)
    var = _AllReduce.apply(centered.square().sum(axes), process_group) / count
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((var * count / (count - 1)).to(running_var.dtype), momentum)
    y = centered * (var + eps).rsqrt().view(channel_shape)
    if weight is not None:
        y = y * weight.view(channel_shape)
    if bias is not None:
        y = y + bias.view(channel_shape)
    return y.to(x.dtype)


class _AllReduce(torch.autograd.Function):
    """The sum over all ranks. Its gradient is the sum of all ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, process_group: Any) -> Tensor:
        ctx.process_group = process_group
        total = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=process_group)
        return total

    @staticmethod
    def backward(ctx: Any, gy: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gy, ctx.process_group), None
