"""Replaces the state of Keras's seed generators, so that a run depends only on its seed."""

import contextlib
import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras.src.random import seed_generator

from parity_tests.backends.patching.draws import create_keyed_rng

_SEED_LIMIT = 2**30  # PyTorch's backend adds the seed and the counter in int32
_SEED_SPACING = 663_608_943  # the limit over the golden ratio, so that unseeded generators stay far apart


@dataclass
class SeedCounters:
    """The state of every `SeedGenerator` during one run. Generators that were given equal seeds still agree."""

    run_seed: int
    _states: dict[Any, list[int]] = field(default_factory=dict)  # (seed, counter), by generator

    @contextlib.contextmanager
    def patch_generators(self) -> Iterator[None]:
        """Within the block, `SeedGenerator.next` neither reads nor changes the generator's own variable."""
        with (
            mock.patch.object(keras.random.SeedGenerator, "next", lambda generator, **_: self._draw_seed(generator)),
            mock.patch.object(seed_generator, "global_seed_generator", lambda: self._global_generator),
        ):
            yield

    @functools.cached_property
    def _global_generator(self) -> Any:
        """For draws without a seed. Keras's own raises under any JAX trace, including the verifier's eager one."""
        return keras.random.SeedGenerator()

    def _draw_seed(self, generator: Any) -> Any:
        if generator not in self._states:
            is_seeded = generator._initial_seed is not None
            offset = int(create_keyed_rng("seed", self.run_seed, is_seeded).integers(_SEED_LIMIT))
            seed = generator._initial_seed if is_seeded else len(self._states) * _SEED_SPACING
            self._states[generator] = [(seed + offset) % _SEED_LIMIT, 0]
        state = self._states[generator]
        state[1] += 1
        random.getrandbits(1)  # the state of Python's generator shows that numbers were drawn
        return keras.ops.convert_to_tensor(np.array(state, generator.state.dtype))
