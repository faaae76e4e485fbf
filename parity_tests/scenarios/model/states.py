"""Random weights for a comparison. Initial values, with their ones and zeros, would hide faults."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.patching.draws import create_keyed_rng
from parity_tests.backends.records import MATRIX_KINDS, RUNNING_STATISTICS, TensorInfo
from parity_tests.comparison.arrays import Arrays
from parity_tests.scenarios.model.profile import ModelProfile


class StatePair(NamedTuple):
    """The tensors from which each model starts. A tensor that is absent keeps its initial value."""

    reference: Arrays
    port: Arrays

    def get_state(self, model: ModelAdapter) -> Arrays:
        return self.port if model.is_port else self.reference


class StateSampler:
    """Samples one model's tensors, as a function of the seed alone. Those in `nonnegative` get absolute values."""

    def __init__(self, profile: ModelProfile, nonnegative: Collection[str] = (), attempt: int = 0) -> None:
        self._profile, self._model, self._nonnegative = profile, profile.model, nonnegative
        self._seed_suffix = f", attempt {attempt}" if attempt else ""
        self._cache: Arrays = {}

    def create_independent_sampler(self, attempt: int) -> "StateSampler":
        return StateSampler(self._profile, self._nonnegative, attempt)

    def sample_state(self, scale: float = 1.0) -> Arrays:
        """Every tensor but the constants, such that the activations have about the magnitude `scale`."""
        state = {}
        for name, tensor in self._model.tensors.items():
            if tensor.is_parameter or tensor.role in RUNNING_STATISTICS:
                state[name] = self.sample_tensor(tensor, scale)
            elif name not in self._profile.constants:
                state[name] = self._model.initial_state[name]
        return state

    def sample_tensor(self, tensor: TensorInfo, scale: float) -> np.ndarray:
        kind = self._model.layers[tensor.layer].kind
        if tensor.name not in self._cache:
            rng = create_keyed_rng(self._profile.seed, f"{self._model.name} {tensor.name}{self._seed_suffix}")
            values = _sample_values(tensor, kind, self._model.initial_state[tensor.name], rng)
            self._cache[tensor.name] = np.asarray(
                abs(values) if tensor.name in self._nonnegative else values, np.float32
            )
        values = self._cache[tensor.name]
        sets_magnitude = tensor.role in ("bias", *RUNNING_STATISTICS) or kind in ("norm", "layernorm", "embedding")
        if scale == 1 or not sets_magnitude:
            return values
        return np.asarray(values * np.float32(scale**2 if tensor.role == "running_var" else scale))


def _sample_values(tensor: TensorInfo, kind: str, initial: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Values of both signs, so that each activation sees both, except for a tensor that may be under a square root."""
    shape = tensor.shape
    is_matrix = tensor.is_matrix or (len(shape) > 1 and kind in MATRIX_KINDS)
    if is_matrix and tensor.role not in ("bias", "g", *RUNNING_STATISTICS):
        std = 1.0 if kind == "embedding" else math.sqrt(1.5 / math.prod(shape[1:]))
        return std * rng.standard_normal(shape, np.float32)
    if kind in ("norm", "layernorm") and tensor.role == "weight":
        return rng.uniform(0.5, 1.5, shape) * rng.choice([1, 1, 1, -1], shape)
    is_shift = tensor.role in ("bias", "running_mean") or (tensor.role != "running_var" and (initial <= 0).any())
    return 0.3 * rng.standard_normal(shape, np.float32) if is_shift else rng.uniform(0.5, 1.5, shape)
