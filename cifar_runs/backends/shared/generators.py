"""Seeds the random generators that a user's code may draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from cifar_runs.protocol.streams import create_rng
from cifar_runs.user.external_inputs import find_calling_scope


def seed_global_generators(adapter: ModuleType, seed: int, purpose: str, step: int = 0, device: str = "cpu") -> None:
    """Seed Python's, NumPy's and the framework's global generators, so that a checkpoint needs none of their states."""
    base_seed = int(create_rng(seed, purpose, step).integers(2**32))
    random.seed(base_seed)
    np.random.seed(base_seed ^ 1)  # all three are Mersenne Twisters, and must not produce the same sequence
    adapter.seed_generator(base_seed ^ 2, device)


@contextlib.contextmanager
def preserve_global_generators(adapter: ModuleType) -> Iterator[None]:
    """Restore the global generators' states on exit, for a caller that has seeded them itself."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with adapter.preserve_generator_state():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def seed_new_generators() -> Iterator[None]:
    """Within the block, a user's `default_rng()` or `Random()` takes its seed from Python's global generator."""
    numpy_module: Any = np.random.bit_generator
    original_randbits, original_seed = numpy_module.randbits, random.Random.seed

    def draw_entropy(bit_count: int) -> int:
        is_for_user = find_calling_scope(sys._getframe(1)) is not None
        return random.getrandbits(bit_count) if is_for_user else original_randbits(bit_count)

    def seed_generator(generator: random.Random, a: Any = None, version: int = 2) -> None:
        original_seed(generator, draw_entropy(128) if a is None else a, version)

    numpy_module.randbits, random.Random.seed = draw_entropy, seed_generator  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        numpy_module.randbits, random.Random.seed = original_randbits, original_seed  # type: ignore[method-assign]
