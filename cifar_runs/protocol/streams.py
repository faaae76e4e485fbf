"""NumPy streams keyed by seed, purpose and step: one seed gives both frameworks the same run."""

import zlib

import numpy as np


def create_rng(seed: int, purpose: str, step: int = 0) -> np.random.Generator:
    """Return the generator for one purpose in one step, independent of all others. `purpose` is part of its seed."""
    return np.random.default_rng((seed, zlib.crc32(purpose.encode()), step))


class StepSource:
    """The raw numbers for one step's random layers.

    Each kind has a stream of its own, so that drawing layer by layer and drawing the whole step ahead agree.
    """

    def __init__(self, seed: int, step: int) -> None:
        self.random = create_rng(seed, "uniforms", step).random
        self.standard_normal = create_rng(seed, "normals", step).standard_normal
        self.permutation = create_rng(seed, "permutations", step).permutation


def derive_device_seed(seed: int, step: int) -> int:
    """Return the seed of the device's generator, which draws per-element noise: that is too large to upload."""
    return int(create_rng(seed, "device", step).integers(2**63))


def is_per_element(shape: tuple[int, ...]) -> bool:
    """Return whether a draw of `shape` has one number per element of a feature map."""
    return len(shape) > 2
