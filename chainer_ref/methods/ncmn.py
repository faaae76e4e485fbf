"""Multiplicative noise, and NCMN: the same noise with its gradient truncated. Equations are the poster's.

The wrappers take stock links: a convolution or linear link, and BatchNormalization. The noise goes between the
normalisation and the scale, so they reject a link that computes anything else, such as BatchRenormalization.
"""

import math

import chainer
import chainer.functions as F
from chainer import Variable
from chainer.links import BatchNormalization

from chainer_ref._wrapping import check_batch_norm, check_repeatable
from chainer_ref.draws import Array, Draws, RandomLayer, Randomness, Shape, check_sigma


def truncate(clean: Variable, noisy: Variable) -> Variable:
    """Keep noise out of the gradient: clean + AsConst(noisy - clean).

    Args:
        clean: A result computed without noise.
        noisy: The same result computed with noise.

    Returns:
        The value of `noisy`, with the gradient of `clean`.

    >>> x = chainer.Variable(np.array([2.0]))
    >>> y = truncate(clean=3 * x, noisy=5 * x)
    >>> F.sum(y).backward()
    >>> y.array.item(), x.grad.item()
    (10.0, 3.0)
    """
    return clean + (noisy - clean).array


class MultiplicativeNoise(RandomLayer):
    """Eq. 1: u x, with u uniform on 1 ± √3 σ, drawn for each sample and channel. The gradient sees the noise.

    Args:
        sigma: The standard deviation of the noise u.

    Returns:
        When called on x, of shape (N, channels, ...), u x. At inference, x itself.

    >>> MultiplicativeNoise(sigma=0.35)(np.ones((8, 16, 4, 4), "f")).shape
    (8, 16, 4, 4)
    """

    def __init__(self, sigma: float = 0.35) -> None:
        super().__init__()
        self.sigma = check_sigma(sigma)

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        return (1 + math.sqrt(3) * self.sigma * (2 * random.uniform(shape[:2]) - 1),)

    def perturb(self, x: Variable, u: Array) -> Variable:
        return _multiply_by_noise(u, x)


class NCMN0(MultiplicativeNoise):
    """Eq. 9, in place of a BatchNorm: z + AsConst((u - 1) z) on the normalised value z.

    Args:
        bn: The BatchNorm. Its scale and shift come after the noise.
        sigma: The standard deviation of the noise u.

    Returns:
        When called on x, `bn(x)` with noise. At inference, without it.

    >>> NCMN0(L.BatchNormalization(8))(np.ones((4, 8, 6, 6), "f")).shape
    (4, 8, 6, 6)
    """

    def __init__(self, bn: BatchNormalization, sigma: float = 0.35) -> None:
        super().__init__(sigma)
        with self.init_scope():
            self.bn = check_batch_norm(bn)

    def perturb(self, x: Variable, u: Array) -> Variable:
        z = _run_normalization(self.bn, x, update_statistics=True)
        return _scale_and_shift(self.bn, z + _multiply_by_noise(u - 1, z).array)

    def infer(self, x: Variable) -> Variable:
        return self.bn(x)


class NCMN1(MultiplicativeNoise):
    """Eq. 8, in place of a convolution and its BatchNorm: both run on x and on u x, each with its batch statistics.

    Args:
        conv: The convolution or linear layer. It runs twice, so it must be deterministic and stateless.
        bn: The BatchNorm. Only the noisy pass updates its running statistics.
        sigma: The standard deviation of the noise u.

    Returns:
        When called on x, the value of `bn(conv(u x))` with the gradient of `bn(conv(x))`. At inference, the latter.

    >>> NCMN1(L.Convolution2D(3, 8, 3), L.BatchNormalization(8))(np.ones((4, 3, 6, 6), "f")).shape
    (4, 8, 4, 4)
    """

    def __init__(self, conv: chainer.Link, bn: BatchNormalization, sigma: float = 0.35) -> None:
        super().__init__(sigma)
        with self.init_scope():
            self.conv = check_repeatable(conv)
            self.bn = check_batch_norm(bn)

    def perturb(self, x: Variable, u: Array) -> Variable:
        return self._add_noisy_pass(self.conv(x), x, u)

    def infer(self, x: Variable) -> Variable:
        return self.bn(self.conv(x))

    def _add_noisy_pass(self, convolved: Variable, x: Variable, u: Array) -> Variable:
        clean = _run_normalization(self.bn, convolved, update_statistics=False)
        with chainer.no_backprop_mode():
            noisy = _run_normalization(self.bn, self.conv(_multiply_by_noise(u, x)), update_statistics=True)
        return _scale_and_shift(self.bn, truncate(clean, noisy))


class NCMN2(MultiplicativeNoise):
    """Eqs. 10 and 11, in place of conv-BN-ReLU-conv-BN: a clean and a noisy pass are combined once, at the end.

    Args:
        conv1: The first convolution. Both run twice, so they must be deterministic and stateless.
        bn1: Its BatchNorm. As in the authors' code, both passes update its running statistics.
        conv2: The second convolution.
        bn2: Its BatchNorm. Only the noisy pass updates its running statistics.
        sigma: The standard deviation of the noise u on each convolution's input.

    Returns:
        When called on x, the noisy pass's value with the clean pass's gradient. At inference, the clean pass.

    >>> layers = L.Convolution2D(3, 8, 3), L.BatchNormalization(8), L.Convolution2D(8, 8, 3), L.BatchNormalization(8)
    >>> NCMN2(*layers)(np.ones((4, 3, 6, 6), "f")).shape
    (4, 8, 2, 2)
    """

    def __init__(
        self,
        conv1: chainer.Link,
        bn1: BatchNormalization,
        conv2: chainer.Link,
        bn2: BatchNormalization,
        sigma: float = 0.35,
    ) -> None:
        super().__init__(sigma)
        with self.init_scope():
            self.conv1 = check_repeatable(conv1)
            self.bn1 = bn1
            self.conv2 = check_repeatable(conv2)
            self.bn2 = check_batch_norm(bn2)

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        return super().sample(random, shape) + super().sample(random, (shape[0], self.bn1.avg_mean.size))

    def perturb(self, x: Variable, u1: Array, u2: Array) -> Variable:  # type: ignore[override]
        return self._add_noisy_pass(self.conv2(self._run_first_layer(x)), x, u1, u2)

    def infer(self, x: Variable) -> Variable:
        return self.bn2(self.conv2(self._run_first_layer(x)))

    def _add_noisy_pass(self, convolved: Variable, x: Variable, u1: Array, u2: Array) -> Variable:
        clean = _run_normalization(self.bn2, convolved, update_statistics=False)
        with chainer.no_backprop_mode():
            h = self._run_first_layer(_multiply_by_noise(u1, x))
            noisy = _run_normalization(self.bn2, self.conv2(_multiply_by_noise(u2, h)), update_statistics=True)
        return _scale_and_shift(self.bn2, truncate(clean, noisy))

    def _run_first_layer(self, x: Variable) -> Variable:
        return F.relu(self.bn1(self.conv1(x)))


def _multiply_by_noise(u: Array, x: Variable) -> Variable:
    if u.shape != x.shape[:2]:
        raise ValueError(f"u needs one entry per sample and channel, {x.shape[:2]}, not {u.shape}")
    return F.scale(x, u.astype(x.dtype), axis=0)


def _run_normalization(bn: BatchNormalization, x: Variable, update_statistics: bool) -> Variable:
    axis = getattr(bn, "axis", None)  # this and `in_recomputing` exist from v5
    if axis is not None and tuple(axis) != (0, *range(1 + bn.avg_mean.ndim, x.ndim)):
        raise ValueError(f"NCMN cannot wrap a BatchNormalization with axis={axis}: the channels must be axis 1.")
    update_statistics = update_statistics and not getattr(chainer.config, "in_recomputing", False)
    one, zero = bn.xp.ones_like(bn.avg_mean), bn.xp.zeros_like(bn.avg_mean)
    if not chainer.config.train:  # an attached site adds noise to a frozen BatchNormalization too
        return F.fixed_batch_normalization(x, one, zero, bn.avg_mean, bn.avg_var, bn.eps)
    running = {"running_mean": bn.avg_mean, "running_var": bn.avg_var, "decay": bn.decay} if update_statistics else {}
    return F.batch_normalization(x, one, zero, eps=bn.eps, **running)


def _scale_and_shift(bn: BatchNormalization, z: Variable) -> Variable:
    if bn.gamma is not None:
        z = F.scale(z, _cast_like(z, bn.gamma))
    return z if bn.beta is None else F.bias(z, _cast_like(z, bn.beta))


def _cast_like(z: Variable, parameter: Variable) -> Variable:
    """From v6, a BatchNormalization for float16 may keep its parameters in float32."""
    return parameter if parameter.dtype == z.dtype else F.cast(parameter, z.dtype)
