"""The other distributions of (a, b) that section 3.4.1 compares with MixFeat's."""

import math

from chainer import Variable

from chainer_ref.draws import Draws, Randomness, Shape, check_alpha, check_sigma
from chainer_ref.mixing import MixLayer


class IIDMixFeat(MixLayer):
    """Eq. 4: Y = X + a X + b F(X), where a and b are independent normals and F shuffles the batch.

    Args:
        sigma: The standard deviation of a and of b.
        batch_dim: The axis of the samples: 1 for (time, batch, features).

    Returns:
        When called on x, Y in x's shape. At inference, x itself.

    >>> IIDMixFeat(sigma=0.15)(np.ones((8, 16, 4, 4), "f")).shape
    (8, 16, 4, 4)
    """

    def __init__(self, sigma: float = 0.15, batch_dim: int = 0) -> None:
        super().__init__()
        self.sigma = check_sigma(sigma)
        self.batch_dim = batch_dim

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        batch_size = shape[0]
        a = self.sigma * random.normal((batch_size,))
        b = self.sigma * random.normal((batch_size,))
        return a, b, random.permutation(batch_size)


class MixFeat1D(MixLayer):
    """Eq. 5: Y = X + r (X - F(X)), where r is normal and F shuffles the batch.

    Args:
        sigma: The standard deviation of r.
        batch_dim: The axis of the samples: 1 for (time, batch, features).

    Returns:
        When called on x, Y in x's shape. At inference, x itself.

    >>> MixFeat1D(sigma=0.1)(np.ones((8, 16, 4, 4), "f")).shape
    (8, 16, 4, 4)
    """

    def __init__(self, sigma: float = 0.1, batch_dim: int = 0) -> None:
        super().__init__()
        self.sigma = check_sigma(sigma)
        self.batch_dim = batch_dim

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        batch_size = shape[0]
        r = self.sigma * random.normal((batch_size,))
        return r, -r, random.permutation(batch_size)


class InnerMixFeat(MixLayer):
    """Eq. 7: Y = X + r' (X - F(X)), where r' = |Beta(α, α) - 0.5| - 0.5 and F shuffles the batch.

    Args:
        alpha: The α of that Beta distribution. A larger one mixes more.
        batch_dim: The axis of the samples: 1 for (time, batch, features).

    Returns:
        When called on x, Y in x's shape. At inference it is eq. 9, (1 + E[r']) x, and not x itself.

    >>> InnerMixFeat(alpha=0.02)(np.ones((8, 16, 4, 4), "f")).shape
    (8, 16, 4, 4)
    """

    def __init__(self, alpha: float = 0.02, batch_dim: int = 0) -> None:
        super().__init__()
        self.alpha = check_alpha(alpha)
        self.batch_dim = batch_dim

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        batch_size = shape[0]
        r = abs(random.symmetric_beta(self.alpha, (batch_size,)) - 0.5) - 0.5
        return r, -r, random.permutation(batch_size)

    def infer(self, x: Variable) -> Variable:
        log_beta = 2 * math.lgamma(self.alpha) - math.lgamma(2 * self.alpha)
        mean_r = math.exp(-self.alpha * math.log(4) - log_beta) / self.alpha - 0.5
        return (1 + mean_r) * x
