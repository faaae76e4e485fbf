"""MixFeat itself: eq. 1 forward, eq. 2 backward, eq. 3 at inference."""

import math

import torch
from torch import Tensor

from torch_port.draws import Draws, Randomness, Shape, check_sigma
from torch_port.mixing import MixLayer, mix


def mixfeat(x: Tensor, r: Tensor, theta: Tensor, perm: Tensor) -> Tensor:
    """Eq. 1 with given draws: Y = X + r cos θ · X + r sin θ · F(X), where F(X)[i] = X[perm[i]].

    Args:
        x: A float tensor with the samples on axis 0.
        r: For each sample, the signed radius of the perturbation.
        theta: For each sample, an angle: at 0, r scales the sample itself, and at π/2 its partner.
        perm: For each sample, its partner's index. It must be a permutation.

    Returns:
        Y, in x's shape.

    >>> x, r, theta = torch.tensor([1.0, 10.0]), torch.tensor([0.5, 0.0]), torch.full((2,), np.pi / 2)
    >>> mixfeat(x, r, theta, perm=torch.tensor([1, 0])).tolist()
    [6.0, 10.0]
    """
    r, theta = torch.as_tensor(r), torch.as_tensor(theta)
    if not r.shape == theta.shape == x.shape[:1]:
        raise ValueError(
            f"r and theta need one entry per sample; x is {tuple(x.shape)}, "
            f"r {tuple(r.shape)} and theta {tuple(theta.shape)}"
        )
    dtype = torch.promote_types(x.dtype, torch.float32)
    return mix(x, *_compute_coefficients(r.to(dtype), theta.to(dtype)), perm)


class MixFeat(MixLayer):
    """Mixes each sample with another of its batch: eq. 1, with r ~ N(0, σ²) and θ ~ U(−π, π).

    r and θ are drawn for each sample, not for the batch or each element, and again at each call.

    Args:
        sigma: The standard deviation of r, not its variance.
        batch_dim: The axis of the samples: 1 for (time, batch, features).

    Returns:
        When called on x, Y in x's shape. At inference, x itself.

    >>> MixFeat(sigma=0.2)(torch.ones(8, 16, 4, 4)).shape
    torch.Size([8, 16, 4, 4])
    """

    def __init__(self, sigma: float = 0.2, batch_dim: int = 0) -> None:
        super().__init__()
        self.sigma = check_sigma(sigma)
        self.batch_dim = batch_dim

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        batch_size = shape[0]
        r = self.sigma * random.normal((batch_size,))
        theta = 2 * math.pi * random.uniform((batch_size,)) - math.pi
        return *_compute_coefficients(r, theta), random.permutation(batch_size)

    def extra_repr(self) -> str:
        return f"sigma={self.sigma}" + (f", batch_dim={self.batch_dim}" if self.batch_dim else "")


def _compute_coefficients(r: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
    return r * torch.cos(theta), r * torch.sin(theta)
