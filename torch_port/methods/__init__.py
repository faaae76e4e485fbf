"""The table of methods: which layers each one adds to a network, and its default strength."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch_port.draws import RandomLayer, check_alpha, check_sigma
from torch_port.methods.gaussian import GaussianNoise
from torch_port.methods.mixfeat import MixFeat
from torch_port.methods.mixup import ManifoldMixup, Mixup
from torch_port.methods.ncmn import NCMN0, NCMN1, NCMN2, MultiplicativeNoise
from torch_port.methods.shake import ShakeDrop, ShakeShake
from torch_port.methods.swapout import Swapout
from torch_port.methods.variants import IIDMixFeat, InnerMixFeat, MixFeat1D


@dataclass(frozen=True)
class Method:
    """Defines which layers a method adds to a network, and where. `METHODS` holds the built-in methods.

    Args:
        name: The method's name, for messages.
        sigma: Its default strength, if it has one.
        alpha: Its default α, if it draws from Beta(α, α).
        location: Where `site` goes in the unit of the paper's Table 3: (1) BN (2) ReLU (3) Conv (4).
        site: Creates the layer for each such location, from `sigma` or else `alpha`.
        on_input: Creates a layer for the images, from `sigma`.
        mixup: Creates a `Mixup`, from `alpha`.
        join: Creates the layer that replaces the addition in residual block l of L, from l and L.
        branches: The number of branches that `join` adds to the shortcut.
        noise: `MultiplicativeNoise` or one of the NCMN classes.

    >>> after_each_batch_norm = Method("mine", sigma=0.1, location=2, site=GaussianNoise)
    >>> len(random_layers(build_model("resnet20", method=after_each_batch_norm)))
    19
    """

    name: str
    sigma: float | None = None
    alpha: float | None = None
    location: int | None = None
    site: Callable[..., RandomLayer] | None = None
    on_input: Callable[..., RandomLayer] | None = None
    mixup: Callable[..., Mixup] | None = None
    join: Callable[[int, int], RandomLayer] | None = None
    branches: int = 1
    noise: type[MultiplicativeNoise] | None = None

    def with_options(self, sigma: float | None, alpha: float | None, location: int | None) -> "Method":
        """Return a copy with each option that is not None overridden. Raise ValueError for an unsupported option."""
        for option, value in (("sigma", sigma), ("alpha", alpha), ("location", location)):
            if value is not None and getattr(self, option) is None:
                raise ValueError(f"The method {self.name} has no {option}.")
        if location not in (None, 1, 2, 3, 4):
            raise ValueError(f"location is 1, 2, 3 or 4, as in (1) BN (2) ReLU (3) Conv (4); got {location}")
        return replace(
            self,
            sigma=self.sigma if sigma is None else float(check_sigma(sigma)),
            alpha=self.alpha if alpha is None else float(check_alpha(alpha)),
            location=location or self.location,
        )


METHODS = {
    method.name: method
    for method in (
        Method("vanilla"),
        Method("mixfeat", sigma=0.2, location=4, site=MixFeat),
        Method("input-mixfeat", sigma=0.2, on_input=MixFeat),
        Method("iid-mixfeat", sigma=0.15, location=4, site=IIDMixFeat),
        Method("1d-mixfeat", sigma=0.1, location=4, site=MixFeat1D),
        Method("inner-mixfeat", alpha=0.02, location=4, site=InnerMixFeat),
        Method("gaussian", sigma=0.1, location=4, site=GaussianNoise),
        Method("mixup", alpha=1.0, mixup=Mixup),
        Method("mixfeat+mixup", sigma=0.2, alpha=1.0, location=4, site=MixFeat, mixup=Mixup),
        Method("manifold-mixup", alpha=2.0, mixup=ManifoldMixup),
        Method("shake-shake", branches=2, join=lambda block_number, block_count: ShakeShake()),
        Method("shakedrop", join=lambda block_number, block_count: ShakeDrop(1 - 0.5 * block_number / block_count)),
        Method(
            "swapout", join=lambda block_number, block_count: Swapout(1 - 0.5 * (block_number - 1) / (block_count - 1))
        ),
        Method("mn", sigma=0.35, noise=MultiplicativeNoise),
        Method("ncmn0", sigma=0.35, noise=NCMN0),
        Method("ncmn1", sigma=0.35, noise=NCMN1),
        Method("ncmn2", sigma=0.35, noise=NCMN2),
    )
}


def resolve_method(
    name: str, sigma: float | None = None, alpha: float | None = None, location: int | None = None
) -> Method:
    """Look up a method by name.

    Args:
        name: A name in `METHODS`. Case and punctuation do not matter, so "NCMN-0" is "ncmn0".
        sigma: The strength, overriding the method's default.
        alpha: Likewise, for a method that draws from Beta(α, α).
        location: Where the layers go in (1) BN (2) ReLU (3) Conv (4).

    Returns:
        The `Method`, with those options. An unsupported option raises ValueError.

    >>> method = resolve_method("MixFeat", sigma=0.1)
    >>> method.name, method.sigma, method.location
    ('mixfeat', 0.1, 4)
    """
    methods_by_key = {_normalize_name(method_name): method for method_name, method in METHODS.items()}
    if _normalize_name(name) not in methods_by_key:
        close_matches = difflib.get_close_matches(name.lower(), METHODS, n=1)
        hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        raise ValueError(f"Unknown method {name!r}.{hint} Choose from: {', '.join(METHODS)}.")
    return methods_by_key[_normalize_name(name)].with_options(sigma, alpha, location)


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
