"""The distribution of each method's draws, specified independently of both mirrors' samplers."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

from parity_tests.errors import CouldNotCheck

Family = Literal["polar", "iid", "line", "inner", "gaussian"]

METHODS: dict[str, tuple[Family, float]] = {
    "mixfeat": ("polar", 0.2),
    "input-mixfeat": ("polar", 0.2),
    "iid-mixfeat": ("iid", 0.15),
    "1d-mixfeat": ("line", 0.1),
    "inner-mixfeat": ("inner", 0.02),
    "gaussian": ("gaussian", 0.1),
}
STRENGTH_RANGE = (0.005, 10.0)  # the supported range; below it, a is lost to rounding in the float32 sum 1 + a


@dataclass(frozen=True)
class CoefficientDistribution:
    """The distribution of one sample's mixing coefficients (a, b)."""

    family: Family
    strength: float  # σ, or inner-MixFeat's α

    @property
    def option_name(self) -> str:
        return "alpha" if self.family == "inner" else "sigma"

    @property
    def is_planar(self) -> bool:
        """Whether (a, b) is isotropic in the plane. Otherwise a = -b."""
        return self.family in ("polar", "iid")

    @property
    def draw_names(self) -> tuple[str, ...]:
        """The names of the arguments of a port that takes its draws explicitly."""
        names_by_family = {"polar": ("r", "theta", "perm"), "iid": ("a", "b", "perm"), "gaussian": ()}
        return names_by_family.get(self.family, ("r", "perm"))

    @property
    def coefficient_bound(self) -> float:
        """An upper bound on |a| and |b|, for the tolerance at a fixed point, where only a + b is observable."""
        return 0.5 if self.family == "inner" else 8 * self.strength

    @property
    def detection_limit(self) -> float:
        """A |b| up to this value counts as unobserved. Most of inner-MixFeat's are below float32's resolution."""
        return 1e-4 if self.family == "inner" else 0.0

    @property
    def unobserved_rate(self) -> float:
        """P(|b| ≤ detection_limit). A float32 generator returns exactly 0 a few times in 2**24 draws."""
        if self.family != "inner":
            return 1e-6
        return 2 * special.betainc(self.strength, self.strength, self.detection_limit)

    @property
    def inference_scale(self) -> float:
        """1 + E r' (eq. 9), where -r' is Beta(α, α) folded at 0.5."""
        alpha = self.strength
        return 1 - special.betainc(alpha + 1, alpha, 0.5) if self.family == "inner" else 1.0

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Sample the explicit draws, by argument name. The last axis of `shape` is the batch."""
        perm = rng.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1)
        if self.family == "inner":
            return {"r": abs(rng.beta(self.strength, self.strength, shape) - 0.5) - 0.5, "perm": perm}
        first_normal, second_normal = self.strength * rng.standard_normal((2, *shape))
        draws = {
            "r": first_normal,
            "theta": rng.uniform(-math.pi, math.pi, shape),
            "a": first_normal,
            "b": second_normal,
            "perm": perm,
        }
        return {name: draws[name] for name in self.draw_names}

    def compute_radius(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.hypot(a, b) if self.is_planar else abs(b)

    def compute_quantile(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the CDF at each draw's radius, conditional on being observed. It is U(0, 1) for a correct sampler."""
        radius = self.compute_radius(a, b)
        if self.family == "inner":
            cdf = 2 * special.betainc(self.strength, self.strength, np.clip(radius, self.detection_limit, 0.5))
            return (cdf - self.unobserved_rate) / (1 - self.unobserved_rate)
        return special.chdtr(self.degrees_of_freedom, (radius / self.strength) ** 2)

    @property
    def degrees_of_freedom(self) -> int:
        """The number of independent normal variates in one draw."""
        return 2 if self.family == "iid" else 1


def compute_coefficients(draws: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Convert any method's explicit draws to (a, b) in float64."""
    draws64 = {name: values.astype(np.float64) for name, values in draws.items()}
    if "a" in draws64:
        return draws64["a"], draws64["b"]
    if "theta" in draws64:
        return draws64["r"] * np.cos(draws64["theta"]), draws64["r"] * np.sin(draws64["theta"])
    return draws64["r"], -draws64["r"]


def get_distribution(method: str, sigma: float | None = None, alpha: float | None = None) -> CoefficientDistribution:
    if method not in METHODS:
        raise CouldNotCheck(f"Unknown method {method!r}. Choose from: {', '.join(METHODS)}, mn, ncmn0, ncmn1, ncmn2.")
    family, default_strength = METHODS[method]
    strength, unsupported_option = (alpha, sigma) if family == "inner" else (sigma, alpha)
    distribution = CoefficientDistribution(family, default_strength if strength is None else float(strength))
    if unsupported_option is not None:
        raise CouldNotCheck(f"The method {method} takes {distribution.option_name} only.")
    if not STRENGTH_RANGE[0] <= distribution.strength <= STRENGTH_RANGE[1]:
        raise CouldNotCheck(
            f"{distribution.option_name} must be from {STRENGTH_RANGE[0]:g} to {STRENGTH_RANGE[1]:g}; got {strength}."
        )
    return distribution
