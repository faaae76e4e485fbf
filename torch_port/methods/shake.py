"""Shake-shake and ShakeDrop: residual additions with one random scale forward and another backward."""

from typing import Any

import torch
from torch import Tensor

from torch_port._transforms import is_transformed
from torch_port.draws import Draws, RandomLayer, Randomness, Shape


def shake(x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """Scale by one factor in the forward pass, and by another in the backward pass.

    Args:
        x: A float tensor.
        alpha: The factor for x, in a shape that broadcasts to x's.
        beta: The factor for the gradient, likewise.

    Returns:
        α x, whose gradient is β times the incoming gradient.

    >>> x = torch.tensor(2.0, requires_grad=True)
    >>> y = shake(x, alpha=torch.tensor(5.0), beta=torch.tensor(3.0))
    >>> y.backward()
    >>> y.item(), x.grad.item()
    (10.0, 3.0)
    """
    alpha, beta = alpha.to(x.dtype), beta.to(x.dtype)
    if is_transformed(x):
        return alpha * x.detach() + beta * (x - x.detach())
    return _Shake.apply(x, alpha, beta)


class _Shake(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        ctx.save_for_backward(beta)
        return x * alpha

    @staticmethod
    def backward(ctx: Any, gy: Tensor) -> tuple[Tensor, None, None]:
        return gy * ctx.saved_tensors[0], None, None


class ShakeShake(RandomLayer):
    """Replaces the addition in a residual block of two branches, and weights them at random for each image.

    Returns:
        When called on (shortcut, first, second), shortcut + α first + (1 - α) second, with β for α backward. Both are
        uniform on 0 to 1. At inference α is ½.

    >>> x = torch.ones(8, 16, 4, 4)
    >>> ShakeShake()(x, x, x).shape
    torch.Size([8, 16, 4, 4])
    """

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        coefficient_shape = (shape[0],) + (1,) * (len(shape) - 1)
        alpha = random.uniform(shape[:1]).reshape(coefficient_shape)
        beta = random.uniform(shape[:1]).reshape(coefficient_shape)
        return alpha, beta

    def perturb(self, shortcut: Tensor, first: Tensor, second: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        return shortcut + shake(first, alpha, beta) + shake(second, 1 - alpha, 1 - beta)

    def infer(self, shortcut: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return torch.add(shortcut, first + second, alpha=0.5)


class ShakeDrop(RandomLayer):
    """Replaces the addition in a residual block, and in some batches scales the branch's elements at random.

    Args:
        keep: The probability that the batch's gate b is 1, which leaves the branch as it is.

    Returns:
        When called on (shortcut, branch), shortcut + (b + α - b α) branch, with β for α backward. α is uniform on -1 to
        1, and β on 0 to 1. At inference, shortcut + keep · branch.

    >>> x = torch.ones(8, 16, 4, 4)
    >>> ShakeDrop(keep=0.9)(x, x).shape
    torch.Size([8, 16, 4, 4])
    """

    def __init__(self, keep: float = 0.5) -> None:
        super().__init__()
        if not 0 <= keep <= 1:
            raise ValueError(f"keep is a probability and must be from 0 to 1; got {keep}")
        self.keep = keep

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        gate = random.uniform((1,))
        alpha = 2 * random.uniform(shape) - 1
        beta = random.uniform(shape)
        return (gate < self.keep).to(gate.dtype), alpha, beta

    def perturb(self, shortcut: Tensor, branch: Tensor, b: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        return shortcut + shake(branch, torch.addcmul(b, alpha, 1 - b), torch.addcmul(b, beta, 1 - b))

    def infer(self, shortcut: Tensor, branch: Tensor) -> Tensor:
        return torch.add(shortcut, branch, alpha=self.keep)
