"""The function shared by MixFeat and its variants: Y = X + a X + b F(X)."""

from typing import Any

import chainer
import chainer.functions as F
from chainer import Variable
from chainer.backends import cuda

from chainer_ref.draws import Array, Draws, RandomLayer


class _Mix(chainer.FunctionNode):
    def __init__(self, a: Array, b: Array, perm: Array) -> None:
        self.a, self.b, self.perm = a, b, perm

    def forward(self, inputs: tuple[Array]) -> tuple[Array]:
        (x,) = inputs
        return (x + (self.a * x + self.b * x[self.perm]),)  # eq. 1

    def backward(self, indexes: Any, grad_outputs: tuple[Variable]) -> tuple[Variable]:
        (gy,) = grad_outputs
        xp = cuda.get_array_module(gy)
        a, b = xp.broadcast_to(self.a, gy.shape), xp.broadcast_to(self.b, gy.shape)
        inverse = xp.argsort(self.perm)
        return (gy + (gy * a + (gy * b)[inverse]),)  # eq. 2


def mix(x: Variable, a: Array, b: Array, perm: Array) -> Variable:
    """Mix each sample with a partner from its batch, with given draws.

    Args:
        x: A float array with the samples on axis 0.
        a: For each sample, the coefficient of the sample itself.
        b: For each sample, the coefficient of its partner.
        perm: For each sample, its partner's index. It must be a permutation.

    Returns:
        `x + a*x + b*x[perm]`. The gradient is the MixFeat paper's eq. 2, in which the draws are constants.

    >>> x, a, b = np.array([1.0, 10.0]), np.array([0.5, 0.0]), np.array([0.0, 2.0])
    >>> mix(x, a, b, perm=np.array([1, 0])).array.tolist()
    [1.5, 12.0]
    """
    if x.ndim == 0 or x.dtype.kind != "f":
        raise ValueError(f"x must be a float array with a batch axis, not {x.dtype} of shape {x.shape}")
    xp = cuda.get_array_module(x)
    a, b, perm = xp.asarray(a, x.dtype), xp.asarray(b, x.dtype), xp.asarray(perm)
    for name, values in (("a", a), ("b", b), ("perm", perm)):
        if values.shape != x.shape[:1]:
            raise ValueError(f"{name} needs one entry for each of {len(x)} samples, not {values.shape}")
    if perm.dtype.kind not in "iu":
        raise ValueError(f"perm must hold integers, not {perm.dtype}")
    if not (xp.sort(perm) == xp.arange(len(x))).all():
        raise ValueError(f"perm is not a permutation of 0 to {len(x) - 1}: {perm}")
    coefficient_shape = (len(x),) + (1,) * (x.ndim - 1)
    (y,) = _Mix(a.reshape(coefficient_shape), b.reshape(coefficient_shape), perm).apply((x,))
    return y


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
    >>> Blend()(np.ones((4, 3), "f")).shape
    (4, 3)
    """

    batch_dim = 0

    def draw(self, x: Variable) -> Draws:
        return super().draw(self._swap_batch_and_first_axis(x))

    def perturb(self, x: Variable, a: Array, b: Array, perm: Array) -> Variable:
        return self._swap_batch_and_first_axis(mix(self._swap_batch_and_first_axis(x), a, b, perm))

    def _swap_batch_and_first_axis(self, x: Variable) -> Variable:
        if self.batch_dim == 0:
            return x
        if not -x.ndim <= self.batch_dim < x.ndim:
            raise ValueError(f"batch_dim is {self.batch_dim}, but the input has the shape {x.shape}")
        return F.swapaxes(x, 0, self.batch_dim % x.ndim)
