"""Seeds the global random generators, and redirects NumPy's and Python's to a `DrawStream`."""

import contextlib
import os
import random
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

from parity_tests.backends.patching.draws import DrawStream
from parity_tests.errors import CouldNotCheck


@contextlib.contextmanager
def seed_global_rngs(seed: int) -> Iterator[None]:
    """Seed the global generators for a block of a user's code. Within it, `os._exit` raises SystemExit."""
    if not 0 <= seed < 2**63:
        raise CouldNotCheck(f"The seed must be from 0 to 2**63 - 1; got {seed}.")
    # All three are Mersenne Twisters, so with equal seeds they could produce the same numbers.
    python_seed, numpy_seed, torch_seed = map(int, np.random.SeedSequence(seed).generate_state(3))
    with _raise_on_process_exit(), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(python_seed)
        np.random.seed(numpy_seed)
        for generator in _get_torch_generators():
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(torch_seed)
        yield


def get_global_rng_states() -> list[Any]:
    """A comparable value that changes whenever a global generator is used."""
    numpy_state: Any = np.random.get_state()
    torch_states = [generator.get_state().numpy().tobytes() for generator in _get_torch_generators()]
    return [random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch_states]


@contextlib.contextmanager
def patch_global_rngs(draws: DrawStream) -> Iterator[None]:
    """Within the block, the basic functions of `numpy.random` and `random` return the numbers of `draws`."""
    original_random_sample, original_binomial = np.random.random_sample, np.random.binomial

    def register_request(size: Any, *parameters: Any) -> tuple[int, ...]:
        """Advance the real generator, and return the shape of the draw."""
        draws.generator_samples.append(original_random_sample())
        return np.broadcast_shapes(*map(np.shape, parameters)) if size is None else np.broadcast_shapes(size)

    def uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return (low + np.subtract(high, low) * draws.draw_uniform(register_request(size, low, high)))[()]

    def normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return (loc + scale * draws.draw_normal(register_request(size, loc, scale)))[()]

    def binomial(n: Any, p: Any, size: Any = None) -> Any:
        if np.any(np.not_equal(n, 1)):
            return original_binomial(n, p, size)
        return draws.draw_bernoulli(register_request(size, n, p), 1 - np.asarray(p)).astype(np.int64)[()]

    def permutation(x: Any) -> Any:
        items = np.arange(x) if np.ndim(x) == 0 else np.asarray(x)
        return items[draws.draw_permutation(*register_request(len(items)))]

    numpy_functions: dict[str, Any] = {
        **dict.fromkeys(("random", "random_sample"), lambda size=None: uniform(size=size)),
        "rand": lambda *shape: uniform(size=shape),
        "randn": lambda *shape: normal(size=shape),
        "standard_normal": lambda size=None: normal(size=size),
        **{function.__name__: function for function in (uniform, normal, binomial, permutation)},
    }
    python_functions: dict[str, Any] = {
        "random": lambda: float(uniform()),
        "uniform": lambda a, b: float(uniform(a, b)),
    }
    with mock.patch.multiple(np.random, **numpy_functions), mock.patch.multiple(random, **python_functions):
        yield


def _get_torch_generators() -> list[Any]:
    """The CPU's generator and, once CUDA is initialised, each GPU's. Empty if PyTorch has not been imported."""
    torch = sys.modules.get("torch")
    return [torch.default_generator, *torch.cuda.default_generators] if torch else []


def _raise_on_process_exit() -> contextlib.AbstractContextManager[Any]:
    """`os._exit(0)` in a port would look like a pass. Forked children may still call it."""
    pid, original_exit = os.getpid(), os._exit
    return mock.patch.object(os, "_exit", lambda status: (sys.exit if os.getpid() == pid else original_exit)(status))
