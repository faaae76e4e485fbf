"""Swapout: a residual addition that drops elements of the shortcut and of the branch independently."""

from chainer import Variable

from chainer_ref.draws import Array, Draws, RandomLayer, Randomness, Shape


class Swapout(RandomLayer):
    """Replaces the addition in a residual block, and drops elements of both terms at random.

    Args:
        keep: The probability that an element of the mask Θ₁ or Θ₂ is 1.

    Returns:
        When called on (shortcut, branch), Θ₁ shortcut + Θ₂ branch. At inference, keep · (shortcut + branch).

    >>> x = np.ones((8, 16, 4, 4), "f")
    >>> Swapout(keep=0.9)(x, x).shape
    (8, 16, 4, 4)
    """

    def __init__(self, keep: float = 0.5) -> None:
        super().__init__()
        if not 0 <= keep <= 1:
            raise ValueError(f"keep is a probability and must be from 0 to 1; got {keep}")
        self.keep = keep

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        return random.uniform(shape) < self.keep, random.uniform(shape) < self.keep

    def perturb(self, shortcut: Variable, branch: Variable, shortcut_mask: Array, branch_mask: Array) -> Variable:
        return shortcut * shortcut_mask.astype(shortcut.dtype) + branch * branch_mask.astype(branch.dtype)

    def infer(self, shortcut: Variable, branch: Variable) -> Variable:
        return self.keep * (shortcut + branch)
