"""Replacements for the samplers of `jax.random`, which return the numbers of a `DrawStream`."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import core
from jax._src.interpreters import batching
from jax._src.random import core as samplers

from parity_tests.backends.channels_last import Layout
from parity_tests.backends.jax_keys import KEY_DTYPE, hash_counters
from parity_tests.backends.patching.draws import DrawKind, DrawRequest, DrawStream
from parity_tests.backends.patching.jax_trace import GLOBAL_RNG_MESSAGE, ConcreteTracer
from parity_tests.errors import CouldNotCheck

_STOCK_DROPOUT_MODULES = ("flax.linen.", "flax.nnx.nn.", "keras.src.")


@dataclass
class _SharedSampler:
    """`get_layout` gives the layout of the activation to which numbers of a given shape apply.

    `dropout_input` is the array to which the next dropout mask applies, if it is known.
    """

    draws: DrawStream
    get_layout: Callable[[tuple[int, ...]], Layout]
    dropout_input: np.ndarray | None = None
    request_count: int = 0  # of `draws.requests`, those that this sampler made
    _results: dict[Any, np.ndarray] = field(default_factory=dict)

    def sample(self, keys: np.ndarray, kind: DrawKind, shape: tuple[int, ...], rate: float | None) -> np.ndarray:
        """As in JAX, a request that repeats an earlier one's key gets the same numbers."""
        request, previous_count = (keys.tobytes(), kind, shape), len(self.draws.requests)
        if request in self._results:
            self.draws.requests.append(DrawRequest(kind, shape, rate, reuses_key=True))
        else:
            random.getrandbits(1)  # JAX has no global generator, so Python's shows that numbers were drawn
            self.draws.generator_samples += map(float, hash_counters(keys, np.zeros((), KEY_DTYPE)).ravel() >> 11)
            self._results[request] = self._draw_values(keys.shape, kind, shape, rate)
        self.request_count += len(self.draws.requests) - previous_count
        return self._results[request]

    def _draw_values(self, key_shape: Sequence[int], kind: DrawKind, shape: tuple[int, ...], rate: float | None) -> Any:
        if kind == "permutation":
            orders = [self.draws.draw_permutation(*shape) for _ in np.ndindex(*key_shape)]
            return np.reshape(orders, (*key_shape, *shape))
        layout = self.get_layout(shape := (*key_shape, *shape))
        shape = layout.get_canonical_shape(shape)
        if kind == "normal":
            return layout.to_native(self.draws.draw_normal(shape))
        if kind == "dropout":
            x, self.dropout_input = self.dropout_input, None
            get_input = None if x is None else functools.partial(layout.to_canonical, x)
            return layout.to_native(self.draws.draw_dropout_mask(shape, rate or 0, get_input) > 0)
        return layout.to_native(self.draws.draw_uniform(shape, kind))


_sampler: ContextVar[_SharedSampler] = ContextVar("sampler")

# A primitive, so that a draw within `vmap` or a traced function takes place when its key is known.
_draw_primitive: Any = core.Primitive("shared_draw")
_draw_primitive.def_abstract_eval(lambda keys, *, shape, dtype, **_: core.ShapedArray((*keys.shape, *shape), dtype))
_draw_primitive.numpy_kernel = lambda keys, *, kind, shape, rate, **_: _sampler.get().sample(keys, kind, shape, rate)
batching.defvectorized(_draw_primitive)


def _draw_shared_numbers(key: Any, kind: str, shape: Sequence[int], dtype: Any, rate: float | None = None) -> Any:
    return _draw_primitive.bind(key, kind=kind, shape=tuple(shape), dtype=np.dtype(dtype), rate=rate)


def _draw_uniform(key: Any, minval: Any, maxval: Any, shape: Any, dtype: Any, out_sharding: Any = None) -> Any:
    # The bounds are not cast to `dtype`, which would round them.
    return lax.convert_element_type(
        minval + (maxval - minval) * _draw_shared_numbers(key, "uniform", shape, np.float64), dtype
    )


def _draw_normal(key: Any, shape: Any, dtype: Any, *_: Any, **__: Any) -> Any:
    return _draw_shared_numbers(key, "normal", shape, dtype)


def _draw_bernoulli(key: Any, p: Any, shape: Any, **_: Any) -> Any:
    shape, caller = np.shape(p) if shape is None else shape, sys._getframe(2)
    if (
        caller.f_globals.get("__name__", "").startswith(_STOCK_DROPOUT_MODULES)
        and not np.ndim(p)
        and core.is_concrete(p)
    ):
        x = caller.f_locals.get("inputs")  # the parameter's name in both Flax and Keras
        _sampler.get().dropout_input = x.value if isinstance(x, ConcreteTracer) and x.shape == tuple(shape) else None
        return _draw_shared_numbers(key, "dropout", shape, bool, round(1 - float(p), 12))
    return _draw_shared_numbers(key, "mask", shape, np.float64) >= 1 - p


def _create_shuffle(shuffle: Callable[..., Any]) -> Callable[..., Any]:
    def shuffle_vector(key: Any, x: Any, axis: int, **options: Any) -> Any:
        return (
            jnp.take(x, _draw_shared_numbers(key, "permutation", x.shape, int))
            if x.ndim == 1
            else shuffle(key, x, axis, **options)
        )

    return shuffle_vector


@contextlib.contextmanager
def inject_random_numbers(draws: DrawStream, get_layout: Callable[[tuple[int, ...]], Layout]) -> Iterator[None]:
    """Within the block, which must be inside `evaluate_with_numpy`, the basic samplers take their numbers from `draws`.

    The private functions are patched, since a user's code may have imported the public ones by name.
    """
    replacements: dict[str, Any] = {
        "_uniform": _draw_uniform,
        "_normal_real": _draw_normal,
        "_bernoulli": _draw_bernoulli,
        "_shuffle": _create_shuffle(samplers._shuffle),
    }
    sampler, initial_count = _SharedSampler(draws, get_layout), len(draws.requests)
    token = _sampler.set(sampler)
    try:
        with mock.patch.multiple(samplers, **replacements):
            yield
    finally:
        _sampler.reset(token)
    if len(draws.requests) > initial_count + sampler.request_count:
        raise CouldNotCheck(GLOBAL_RNG_MESSAGE)
