"""The shared random numbers that both models receive in place of their generators' output."""

import functools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

# Uniforms are midpoints of this many intervals: float32 represents them exactly, and none equals a rate such as 0.5.
_UNIFORM_RESOLUTION = 2**23
_MAX_FIXED_REQUESTS = 2000  # in one call; later requests are random, so that a rejection-sampling loop terminates
DrawKind = Literal["dropout", "mask", "uniform", "normal", "permutation"]


def create_keyed_rng(*key: object) -> np.random.Generator:
    """A generator whose stream depends only on the `repr` of `key`, and not on earlier draws."""
    return np.random.default_rng([zlib.crc32(repr(part).encode()) for part in key])


@dataclass(frozen=True, eq=False)
class DropoutPairing:
    """For one call: which of `size` shared uniforms each element of a dropout gets, by the index of the dropout."""

    reference_indices: Mapping[int, np.ndarray]
    port_indices: Mapping[int, np.ndarray]
    size: int


@dataclass(frozen=True)
class Coupling:
    """A correspondence between the port's draws and the reference's.

    Every coupling keeps the draws independent and correctly distributed. So if two models are equal under any
    coupling, they are equal in distribution. `suppress_noise` is the exception, and can only show a difference.
    """

    seed: int = 0
    by_layer: bool = False  # draws are numbered from the last layer that ran, and not from the start of the call
    reflected: bool = False  # the port gets 1 - u for a uniform u, since `u < keep` and `u >= rate` are both common
    channels_last: bool = False  # the port draws for images in the order (N, H, W, C)
    suppress_noise: bool = False  # dropout keeps every element, and every normal is 0
    time_major: bool = False  # the port's 3-D draws have the reference's first two axes swapped
    dropout_pairings: tuple[DropoutPairing, ...] = ()  # for each call


class DrawRequest(NamedTuple):
    kind: DrawKind
    shape: tuple[int, ...]
    rate: float | None = None  # of dropout
    reuses_key: bool = False  # in JAX, it got the numbers of an earlier request with the same key

    @property
    def is_scalar_uniform(self) -> bool:
        """Such a draw typically decides whether a branch runs, as in stochastic depth."""
        return self.kind in ("mask", "uniform") and math.prod(self.shape) == 1


@dataclass
class DrawStream:
    """Supplies the random numbers of one call of one model, and logs the requests."""

    coupling: Coupling
    call_index: int
    is_port: bool
    scalar_uniform: float | None = None  # the fixed value of every draw of a single uniform
    last_layer: str = ""  # by the reference's name
    requests: list[DrawRequest] = field(default_factory=list)
    generator_samples: list[float] = field(default_factory=list)  # from the model's own generator, at each request
    dropout_inputs: dict[int, np.ndarray] = field(default_factory=dict)  # by index, if noise is suppressed
    _request_counts: Counter[Any] = field(default_factory=Counter)

    def draw_uniform(self, shape: tuple[int, ...], kind: DrawKind = "uniform", rate: float | None = None) -> np.ndarray:
        self.requests.append(DrawRequest(kind, shape, rate))
        u = self._apply_layout(_sample_uniform(self._create_rng("uniform", shape), shape))
        if self.scalar_uniform is not None and u.size == 1 and len(self.requests) <= _MAX_FIXED_REQUESTS:
            u = np.full(shape, self.scalar_uniform)
        return 1 - u if self.coupling.reflected and self.is_port and kind != "dropout" else u

    def draw_bernoulli(self, shape: tuple[int, ...], zero_rate: Any) -> np.ndarray:
        return np.asarray(self.draw_uniform(shape, "mask") >= zero_rate, np.float64)

    def draw_dropout_mask(
        self, shape: tuple[int, ...], rate: float, get_input: Callable[[], np.ndarray] | None = None
    ) -> np.ndarray:
        """A mask that includes the scale 1 / (1 - rate). `get_input` returns the array to which it applies."""
        if rate == 0:
            return np.ones(shape)
        index = self._request_counts["dropout"]
        self._request_counts["dropout"] += 1
        if self.coupling.suppress_noise and get_input and (x := get_input()).shape == shape:
            self.dropout_inputs[index] = x.copy()
        if (u := self._get_paired_uniforms(index, shape)) is None:
            u = self.draw_uniform(shape, "dropout", rate)
        else:
            self.requests.append(DrawRequest("dropout", shape, rate))
        return ((u >= rate) | self.coupling.suppress_noise) / (1 - rate or 1)

    def draw_normal(self, shape: tuple[int, ...]) -> np.ndarray:
        self.requests.append(DrawRequest("normal", shape))
        z = self._create_rng("normal", shape).standard_normal(shape, np.float32)
        return np.zeros(shape) if self.coupling.suppress_noise else self._apply_layout(z)

    def draw_permutation(self, n: int) -> np.ndarray:
        self.requests.append(DrawRequest("permutation", (n,)))
        return self._create_rng("permutation", (n,)).permutation(n)

    def _get_paired_uniforms(self, dropout_index: int, shape: tuple[int, ...]) -> np.ndarray | None:
        if not self.coupling.dropout_pairings:
            return None
        pairing = self.coupling.dropout_pairings[self.call_index]
        indices = (pairing.port_indices if self.is_port else pairing.reference_indices).get(dropout_index)
        return self._shared_uniforms[indices] if indices is not None and indices.shape == shape else None

    @functools.cached_property
    def _shared_uniforms(self) -> np.ndarray:
        rng = create_keyed_rng(self.coupling.seed, self.call_index, "paired dropout")
        return _sample_uniform(rng, (self.coupling.dropout_pairings[self.call_index].size,))

    def _apply_layout(self, values: Any) -> np.ndarray:
        values = np.asarray(values, np.float64)
        if self.coupling.channels_last and self.is_port and values.ndim == 4:
            batch_size, height, width, channels = values.shape
            return np.moveaxis(values.reshape(batch_size, channels, height, width), 1, 3).copy()
        if self.coupling.time_major and self.is_port and values.ndim == 3:
            length, batch_size, width = values.shape
            return values.reshape(batch_size, length, width).swapaxes(0, 1).copy()
        return values

    def _create_rng(self, kind: DrawKind, shape: tuple[int, ...]) -> np.random.Generator:
        """The n-th request of one kind and size gets the same stream in both models."""
        key = (kind, math.prod(shape), self.last_layer if self.coupling.by_layer else "")
        self._request_counts[key] += 1
        return create_keyed_rng(self.coupling.seed, self.call_index, key, self._request_counts[key])


def _sample_uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return (rng.integers(_UNIFORM_RESOLUTION, size=shape) + 0.5) / _UNIFORM_RESOLUTION
