"""Shake-shake and ShakeDrop: residual additions with one random scale forward and another backward."""

from typing import Any

import chainer
from chainer import Variable
from chainer.backends import cuda

from chainer_ref.draws import Array, Draws, RandomLayer, Randomness, Shape


def shake(x: Variable, alpha: Array, beta: Array) -> Variable:
    """Scale by one factor in the forward pass, and by another in the backward pass.

    Args:
        x: A float array.
        alpha: The factor for x, in a shape that broadcasts to x's.
        beta: The factor for the gradient, likewise.

    Returns:
        α x, whose gradient is β times the incoming gradient.

    >>> x = chainer.Variable(np.array([2.0]))
    >>> y = shake(x, alpha=np.array([5.0]), beta=np.array([3.0]))
    >>> F.sum(y).backward()
    >>> y.array.item(), x.grad.item()
    (10.0, 3.0)
    """
    (y,) = _Shake(alpha.astype(x.dtype), beta.astype(x.dtype)).apply((x,))
    return y


class _Shake(chainer.FunctionNode):
    def __init__(self, alpha: Array, beta: Array) -> None:
        self.alpha, self.beta = alpha, beta

    def forward(self, inputs: tuple[Array]) -> tuple[Array]:
        return (self.alpha * inputs[0],)

    def backward(self, indexes: Any, grad_outputs: tuple[Variable]) -> tuple[Variable]:
        (gy,) = grad_outputs
        return (gy * cuda.get_array_module(gy).broadcast_to(self.beta, gy.shape),)


class ShakeShake(RandomLayer):
    """Replaces the addition in a residual block of two branches, and weights them at random for each image.

    Returns:
        When called on (shortcut, first, second), shortcut + α first + (1 - α) second, with β for α backward. Both are
        uniform on 0 to 1. At inference α is ½.

    >>> x = np.ones((8, 16, 4, 4), "f")
    >>> ShakeShake()(x, x, x).shape
    (8, 16, 4, 4)
    """

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        coefficient_shape = (shape[0],) + (1,) * (len(shape) - 1)
        alpha = random.uniform(shape[:1]).reshape(coefficient_shape)
        beta = random.uniform(shape[:1]).reshape(coefficient_shape)
        return alpha, beta

    def perturb(self, shortcut: Variable, first: Variable, second: Variable, alpha: Array, beta: Array) -> Variable:
        return shortcut + shake(first, alpha, beta) + shake(second, 1 - alpha, 1 - beta)

    def infer(self, shortcut: Variable, first: Variable, second: Variable) -> Variable:
        return shortcut + 0.5 * first + 0.5 * second


class ShakeDrop(RandomLayer):
    """Replaces the addition in a residual block, and in some batches scales the branch's elements at random.

    Args:
        keep: The probability that the batch's gate b is 1, which leaves the branch as it is.

    Returns:
        When called on (shortcut, branch), shortcut + (b + α - b α) branch, with β for α backward. α is uniform on -1 to
        1, and β on 0 to 1. At inference, shortcut + keep · branch.

    >>> x = np.ones((8, 16, 4, 4), "f")
    >>> ShakeDrop(keep=0.9)(x, x).shape
    (8, 16, 4, 4)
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
        return (gate < self.keep).astype(gate.dtype), alpha, beta

    def perturb(self, shortcut: Variable, branch: Variable, b: Array, alpha: Array, beta: Array) -> Variable:
        return shortcut + shake(branch, b + alpha - b * alpha, b + beta - b * beta)

    def infer(self, shortcut: Variable, branch: Variable) -> Variable:
        return shortcut + self.keep * branch
