"""The kernel shared by MixFeat and its variants: Y = X + a X + b F(X)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_port._kernels import evaluate_formula, mix_without_grad
from torch_port._transforms import is_transformed
from torch_port.draws import Draws, RandomLayer


def mix(x: Tensor, a: Tensor, b: Tensor, perm: Tensor) -> Tensor:
    """Mix each sample with a partner from its batch, with given draws.

    Args:
        x: A float tensor with the samples on axis 0.
        a: For each sample, the coefficient of the sample itself.
        b: For each sample, the coefficient of its partner.
        perm: For each sample, its partner's index. It must be a permutation. That check synchronises with the GPU, so
            layers skip it for a permutation that they sampled.

    Returns:
        `x + a*x + b*x[perm]`. The gradient is the MixFeat paper's eq. 2, in which the draws are constants.

    >>> x, a, b = torch.tensor([1.0, 10.0]), torch.tensor([0.5, 0.0]), torch.tensor([0.0, 2.0])
    >>> mix(x, a, b, perm=torch.tensor([1, 0])).tolist()
    [1.5, 12.0]
    """
    if x.ndim == 0 or not x.is_floating_point():
        raise ValueError(f"x must be a float tensor with a batch axis, not {x.dtype} of shape {tuple(x.shape)}")
    a, b, perm = (torch.as_tensor(values, device=x.device) for values in (a, b, perm))
    for name, values in (("a", a), ("b", b), ("perm", perm)):
        if values.shape != x.shape[:1]:
            raise ValueError(f"{name} needs one entry for each of {len(x)} samples, not {tuple(values.shape)}")
        if values.requires_grad:
            raise ValueError(f"{name} requires a gradient, but draws are constants in eq. 2")
    if perm.is_floating_point() or perm.dtype == torch.bool:
        raise ValueError(f"perm must hold integers, not {perm.dtype}")
    perm = perm.long()
    is_permutation = (perm.sort().values == torch.arange(len(x), device=x.device)).all()
    if torch.compiler.is_compiling():
        torch._assert_async(is_permutation, "perm is not a permutation")
    elif not is_permutation:
        raise ValueError(f"perm is not a permutation of 0 to {len(x) - 1}: {perm}")
    return _apply_mix(x, a, b, perm)


class MixLayer(RandomLayer):
    """The base class of MixFeat and its variants, which differ in how they draw a and b.

    A subclass defines `sample`, which returns (a, b, perm) with one entry for each sample. The attribute `batch_dim` is
    the axis of the samples.

    Returns:
        When called on x, `mix(x, a, b, perm)`. At inference, x itself.

    >>> class Blend(MixLayer):
    ...     def sample(self, random, shape):
    ...         weight = random.uniform(shape[:1])
    ...         return -weight, weight, random.permutation(shape[0])
    >>> Blend()(torch.ones(4, 3)).shape
    torch.Size([4, 3])
    """

    batch_dim = 0

    def draw(self, x: Tensor) -> Draws:
        return super().draw(self._move_batch_to_front(x))

    def perturb(self, x: Tensor, a: Tensor, b: Tensor, perm: Tensor) -> Tensor:
        return self._apply_along_batch(mix, x, (a, b, perm))

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.training and self.draws is None:  # a sampled permutation needs no check
            (x,) = inputs
            return self._apply_along_batch(_apply_mix, x, self.draw(x))
        return super().forward(*inputs)

    def _move_batch_to_front(self, x: Tensor) -> Tensor:
        if self.batch_dim == 0:
            return x
        if not -x.ndim <= self.batch_dim < x.ndim:
            raise ValueError(f"batch_dim is {self.batch_dim}, but the input has the shape {tuple(x.shape)}")
        return x.movedim(self.batch_dim, 0)

    def _apply_along_batch(self, kernel: Callable[..., Tensor], x: Tensor, draws: Draws) -> Tensor:
        y = kernel(self._move_batch_to_front(x), *draws)
        # Contiguous, because the code that follows may call `view`.
        return y if self.batch_dim == 0 else y.movedim(0, self.batch_dim).contiguous()


def _apply_mix(x: Tensor, a: Tensor, b: Tensor, perm: Tensor) -> Tensor:
    if not a.dtype == b.dtype == x.dtype:
        a, b = a.to(x.dtype), b.to(x.dtype)
    if is_transformed(x):
        return evaluate_formula(x, a, b, x[perm])
    return _Mix.apply(x, a, b, perm)


class _Mix(torch.autograd.Function):
    """Eq. 2 is eq. 1 with the inverse permutation, so both passes are gathers and no activation is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, perm: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, perm)
        return mix_without_grad(x, a, b, perm)

    @staticmethod
    def backward(ctx: Any, gy: Tensor) -> tuple[Tensor, None, None, None]:
        a, b, perm = ctx.saved_tensors
        inverse = perm.argsort()
        needs_graph = torch.is_grad_enabled() or is_transformed(gy)
        kernel = _apply_mix if needs_graph else mix_without_grad
        return kernel(gy, a, b.index_select(0, inverse), inverse), None, None, None
