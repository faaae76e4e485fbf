"""Swapout: a residual addition that drops elements of the shortcut and of the branch independently."""

import torch
from torch import Tensor

from torch_port.draws import Draws, RandomLayer, Randomness, Shape


class Swapout(RandomLayer):
    """Replaces the addition in a residual block, and drops elements of both terms at random.

    Args:
        keep: The probability that an element of the mask Θ₁ or Θ₂ is 1.

    Returns:
        When called on (shortcut, branch), Θ₁ shortcut + Θ₂ branch. At inference, keep · (shortcut + branch).

    >>> x = torch.ones(8, 16, 4, 4)
    >>> Swapout(keep=0.9)(x, x).shape
    torch.Size([8, 16, 4, 4])
    """

    def __init__(self, keep: float = 0.5) -> None:
        super().__init__()
        if not 0 <= keep <= 1:
            raise ValueError(f"keep is a probability and must be from 0 to 1; got {keep}")
        self.keep = keep

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        return random.uniform(shape) < self.keep, random.uniform(shape) < self.keep

    def perturb(self, shortcut: Tensor, branch: Tensor, shortcut_mask: Tensor, branch_mask: Tensor) -> Tensor:
        # Cast first: a product with booleans is not vectorised, and takes 25 times as long.
        return torch.addcmul(shortcut * shortcut_mask.to(shortcut.dtype), branch, branch_mask.to(branch.dtype))

    def infer(self, shortcut: Tensor, branch: Tensor) -> Tensor:
        return self.keep * (shortcut + branch)
