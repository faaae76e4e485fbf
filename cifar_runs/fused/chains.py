"""Deferred evaluation: layers are appended to a chain, which is then computed as one fused unit."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cifar_runs.fused.unit import KernelBackend, Mixing, Moments, Norm, Unit

_IDENTITY = Unit()


class FeatureMaps:
    """A computed tensor, and its moments once they are known.

    Attributes:
        tensor: Each unit that reads it replaces it by an alias: see `_UnitFunction`.
        relu_input: An alias for consumers that start with a ReLU. Its gradient passes through a ReLU's backward pass.
    """

    def __init__(self, tensor: Tensor, moments: Moments | None = None) -> None:
        self.tensor = self.original_tensor = tensor
        self.moments = moments
        self.relu_input: Tensor | None = None


class Chain(NamedTuple):
    """The result of applying `unit` to `input`, not yet computed.

    Each `append_` method returns a longer chain. If its operation cannot follow the others in one unit, they are
    computed first.
    """

    backend: KernelBackend
    input: FeatureMaps
    unit: Unit = _IDENTITY

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.unit.get_output_shape(self.input.tensor)

    @property
    def is_empty(self) -> bool:
        return self.unit is _IDENTITY

    def start_from(self, maps: FeatureMaps) -> "Chain":
        """Return an empty chain on `maps`, with the same backend."""
        return Chain(self.backend, maps)

    def append_norm(self, bn: Any, noise: Tensor | None = None, update: bool = True, affine: bool = True) -> "Chain":
        """Append BatchNorm, with NCMN-0's `noise`. `update` and `affine` enable its running statistics and scaling."""
        maps = self.compute_output()
        count = maps.tensor.numel() // maps.tensor.shape[1]
        if bn.training and count == 1:
            raise ValueError(f"BatchNorm needs more than one value per channel in training; got {maps.tensor.shape}")
        moments = self.get_moments(maps) if bn.training else None
        statistics = self.backend.compute_statistics(bn, moments, count, update)
        weight, bias = (bn.weight, bn.bias) if affine else (torch.ones_like(bn.weight), torch.zeros_like(bn.bias))
        return Chain(self.backend, maps, Unit(Norm(statistics, weight, bias, bn.eps, bn.training), noise))

    def append_relu(self) -> "Chain":
        return self._flush_after_relu()._replace_unit(relu=True)

    def append_gain(self, gain: Tensor) -> "Chain":
        return self._flush_after_relu()._replace_unit(gain=gain)

    def append_mixing(self, a: Tensor, b: Tensor, permutation: Tensor) -> "Chain":
        """Mixing commutes with a convolution that has no bias, so it may be appended before or after one."""
        chain = self if self.unit.mixing is None else self.flush_unit()
        return chain._replace_unit(mixing=Mixing(a.contiguous(), b.contiguous(), permutation.contiguous()))

    def append_filters(self, filters: Tensor, stride: int) -> "Chain":
        return self.flush_conv()._replace_unit(filters=filters, stride=stride)

    def add_rectified_residual(self, shortcut: "Chain") -> FeatureMaps | None:
        """Return the sum of both chains' results if `shortcut` is a ReLU that need not be stored, and else None."""
        maps, unit = shortcut.input, shortcut.unit
        if not unit.relu or any(part is not None for part in (unit.norm, unit.gain, unit.mixing, unit.filters)):
            return None
        needs_gradient = maps.tensor.requires_grad and torch.is_grad_enabled()
        residual = maps.relu_input if needs_gradient else maps.tensor
        if residual is None:
            return None
        return self._replace_unit(rectifies_residual=True).compute_output(FeatureMaps(residual))

    def flush_unit(self) -> "Chain":
        """Compute the chain, and return an empty one on its result."""
        return self.start_from(self.compute_output())

    def flush_conv(self) -> "Chain":
        """Return an equivalent chain without a pending convolution, so that its input has the output's shape."""
        return self if self.unit.filters is None else self.flush_unit()

    def compute_output(
        self, residual: FeatureMaps | None = None, forward_value: FeatureMaps | None = None
    ) -> FeatureMaps:
        """Return the chain's result plus `residual`, or else `forward_value` with that result's gradient."""
        if self.is_empty and residual is None:
            return self.input
        maps, unit, norm = self.input, self.unit, self.unit.norm
        skips_pixels = unit.stride > 1 and unit.filters is not None and unit.filters.shape[2] == 1
        starts_with_relu = unit.relu and norm is None and not skips_pixels
        y, x, moments = _UnitFunction.apply(
            maps.relu_input if starts_with_relu and maps.relu_input is not None else maps.tensor,
            None if norm is None else norm.weight,
            None if norm is None else norm.bias,
            unit.filters,
            None if residual is None else residual.tensor,
            self._replace_unit(rectifies_addend=True) if starts_with_relu else self,
            forward_value,
        )
        if x is not None and torch.is_grad_enabled():
            if starts_with_relu:
                maps.relu_input = x
            else:
                maps.tensor = x
        return FeatureMaps(y, moments)

    def get_moments(self, maps: FeatureMaps) -> Moments:
        """Return the moments of `maps`, computing them on first use."""
        if maps.moments is None:
            maps.moments = self.backend.compute_moments(maps.tensor)
        return maps.moments

    def _flush_after_relu(self) -> "Chain":
        """Flush if the unit has an operation that runs after its ReLU."""
        unit = self.unit
        return self if unit.gain is None and unit.mixing is None and unit.filters is None else self.flush_unit()

    def _replace_unit(self, **operations: Any) -> "Chain":
        return Chain(self.backend, self.input, self.unit._replace(**operations))


class _UnitFunction(torch.autograd.Function):
    """Returns y, x and the moments of y.

    Later consumers of x use the returned x. Their gradient then arrives in `backward`, where the kernel adds it, which
    saves autograd's separate accumulation pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        filters: Tensor | None,
        residual: Tensor | None,
        chain: Chain,
        forward_value: FeatureMaps | None,
    ) -> Any:
        if forward_value is None:
            y, moments, saved = chain.backend.forward(chain.unit, x, residual)
        else:
            y, moments, saved = forward_value.tensor.detach(), forward_value.moments, None
        ctx.set_materialize_grads(False)
        # The unit holds the parameters too. Saving them makes autograd detect an in-place change before `backward`.
        ctx.save_for_backward(x, weight, bias, filters)
        ctx.backend, ctx.unit, ctx.saved_state = chain.backend, chain.unit, saved
        ctx.residual_channels = 0 if residual is None else residual.shape[1]
        return y, x if x.requires_grad else None, moments

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_addend: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad_y is None:  # the loss depends on the returned x alone
            if grad_addend is not None and ctx.unit.rectifies_addend:
                grad_addend = grad_addend.masked_fill(ctx.saved_tensors[0] <= 0, 0)
            return grad_addend, *[None] * 6
        x, saved = ctx.saved_tensors[0], ctx.saved_state
        del ctx.saved_state  # frees any activation in it now, as autograd does for its saved tensors
        gradients = ctx.backend.backward(ctx.unit, x, saved, grad_y, grad_addend, ctx.needs_input_grad[0])
        grad_residual = grad_y[:, : ctx.residual_channels] if ctx.residual_channels else None
        return *gradients, grad_residual, None, None
