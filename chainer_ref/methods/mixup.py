"""mixup and manifold mixup. They mix labels too, so `Network.loss` draws once and applies them."""

from chainer import Variable

from chainer_ref.draws import Array, Draws, RandomLayer, Randomness, Shape, check_alpha


class Mixup(RandomLayer):
    """One λ ~ Beta(α, α) a batch, at the input. The draws are (λ, perm, place)."""

    places = 1

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = check_alpha(alpha)

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        lam = random.symmetric_beta(self.alpha, (1,))
        place = (self.places * random.uniform((1,))).astype("int64").clip(0, self.places - 1)
        return lam, random.permutation(shape[0]), place

    def perturb(self, x: Variable, lam: Array, perm: Array, place: Array, here: int = 0) -> Variable:
        """λ x + (1 - λ) x[perm] if `here` is the drawn place, else x."""
        if place.item() != here:
            return x
        return lam.item() * x + (1 - lam.item()) * x[perm]


class ManifoldMixup(Mixup):
    """mixup at one place a batch: the input, after stage 1 or after stage 2."""

    places = 3

    def __init__(self, alpha: float = 2.0) -> None:
        super().__init__(alpha)
