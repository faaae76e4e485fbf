"""MixFeat itself: eq. 1 forward, eq. 2 backward, eq. 3 at inference."""

import math

from chainer import Variable
from chainer.backends import cuda

from chainer_ref.draws import Array, Draws, Randomness, Shape, check_sigma
from chainer_ref.mixing import MixLayer, mix


def mixfeat(x: Variable, r: Array, theta: Array, perm: Array) -> Variable:
    """Eq. 1 with given draws: Y = X + r cos θ · X + r sin θ · F(X), where F(X)[i] = X[perm[i]].

    Args:
        x: A float array with the samples on axis 0.
        r: For each sample, the signed radius of the perturbation.
        theta: For each sample, an angle: at 0, r scales the sample itself, and at π/2 its partner.
        perm: For each sample, its partner's index. It must be a permutation.

    Returns:
        Y, in x's shape.

    >>> x, r, theta = np.array([1.0, 10.0]), np.array([0.5, 0.0]), np.full((2,), np.pi / 2)
    >>> mixfeat(x, r, theta, perm=np.array([1, 0])).array.tolist()
    [6.0, 10.0]
    """
    xp = cuda.get_array_module(x)
    dtype = xp.promote_types(x.dtype, "float32")
    r, theta = xp.asarray(r, dtype), xp.asarray(theta, dtype)
    if not r.shape == theta.shape == x.shape[:1]:
        raise ValueError(f"r and theta need one entry per sample; x is {x.shape}, r {r.shape} and theta {theta.shape}")
    return mix(x, *_compute_coefficients(r, theta), perm)


class MixFeat(MixLayer):
    """Mixes each sample with another of its batch: eq. 1, with r ~ N(0, σ²) and θ ~ U(−π, π).

    r and θ are drawn for each sample, not for the batch or each element, and again at each call.

    Args:
        sigma: The standard deviation of r, not its variance.
        batch_dim: The axis of the samples: 1 for (time, batch, features).

    Returns:
        When called on x, Y in x's shape. At inference, x itself.

    >>> MixFeat(sigma=0.2)(np.ones((8, 16, 4, 4), "f")).shape
    (8, 16, 4, 4)
    """

    def __init__(self, sigma: float = 0.2, batch_dim: int = 0) -> None:
        super().__init__()
        self.sigma = check_sigma(sigma)
        self.batch_dim = batch_dim

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        batch_size = shape[0]
        r = self.sigma * random.normal((batch_size,))
        theta = math.pi * (2 * random.uniform((batch_size,)) - 1)
        return *_compute_coefficients(r, theta), random.permutation(batch_size)


def _compute_coefficients(r: Array, theta: Array) -> tuple[Array, Array]:
    xp = cuda.get_array_module(r)
    return r * xp.cos(theta), r * xp.sin(theta)
