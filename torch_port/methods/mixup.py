"""mixup and manifold mixup. They mix labels too, so `Network.loss` draws once and applies them."""

from torch import Tensor

from torch_port.draws import Draws, RandomLayer, Randomness, Shape, check_alpha
from torch_port.mixing import _apply_mix


class Mixup(RandomLayer):
    """mixup: blends pairs of images, with one λ ~ Beta(α, α) for the batch.

    The labels must be blended too, which `Network.loss` does. The draws are (λ, perm, depth). `depth` is the
    position in the network at which to blend, and for this class is always 0, the input.

    Args:
        alpha: The α of that Beta distribution. A larger one mixes more.

    Returns:
        When called on x, λ x + (1 - λ) x[perm]. At inference, x itself.

    >>> x, lam, perm = torch.tensor([0.0, 8.0]), torch.tensor([0.75]), torch.tensor([1, 0])
    >>> Mixup().perturb(x, lam, perm, depth=torch.tensor([0])).tolist()
    [2.0, 6.0]
    """

    depth_count = 1

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = check_alpha(alpha)

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        lam = random.symmetric_beta(self.alpha, (1,))
        depth = (self.depth_count * random.uniform((1,))).long().clamp(max=self.depth_count - 1)
        return lam, random.permutation(shape[0]), depth

    def perturb(self, x: Tensor, lam: Tensor, perm: Tensor, depth: Tensor, current_depth: int = 0) -> Tensor:
        """Return λ x + (1 - λ) x[perm] if `current_depth` is the drawn `depth`, and otherwise x."""
        if current_depth >= self.depth_count:
            return x
        # A branch on `depth` would synchronise with the GPU.
        partner_weight = ((1 - lam) * (depth == current_depth)).expand(len(x))
        return _apply_mix(x, -partner_weight, partner_weight, perm)


class ManifoldMixup(Mixup):
    """mixup at a depth that is drawn for each batch: the input, after stage 1 or after stage 2.

    Args:
        alpha: The α of λ's Beta distribution. A larger one mixes more.

    Returns:
        When called on x, the blend if the drawn depth is 0, and otherwise x. `Network.loss` applies it at
        all three depths.

    >>> isinstance(build_model("resnet8", method="manifold-mixup").mixup, ManifoldMixup)
    True
    """

    depth_count = 3

    def __init__(self, alpha: float = 2.0) -> None:
        super().__init__(alpha)
