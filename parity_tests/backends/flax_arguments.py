"""The arguments for a mode and for random keys, which a Flax module's constructor or call may take."""

import functools
import inspect
import random
from collections.abc import Callable, Collection, Iterable
from inspect import Parameter
from typing import Any

import jax
from flax import linen, nnx

from parity_tests.loading.signatures import get_named_parameters

_TRAINING_FLAGS = ("train", "training", "is_train", "is_training", "train_mode")
_INFERENCE_FLAGS = ("deterministic", "use_running_average", "inference", "test", "eval")
_KEY_PARAMETERS = ("key", "rng", "rng_key", "prng_key", "dropout_key", "dropout_rng")
RANDOM_PARAMETERS = ("rngs", *_KEY_PARAMETERS)
MODE_FLAGS = (*_TRAINING_FLAGS, *_INFERENCE_FLAGS)
SUPPLIED_PARAMETERS = (*MODE_FLAGS, *RANDOM_PARAMETERS)


def get_mode_flags(names: Iterable[str], train: bool) -> dict[str, bool]:
    """The value of each of `names` that selects the mode."""
    return {name: train == (name in _TRAINING_FLAGS) for name in names if name in MODE_FLAGS}


def create_key() -> jax.Array:
    """A new key from Python's global generator, which the verifier seeds."""
    return jax.random.key(random.getrandbits(31))


def create_random_arguments(names: Collection[str], create: Callable[[], jax.Array] = create_key) -> dict[str, Any]:
    """A value for each of `names` that takes `nnx.Rngs` or a key."""
    keys = {name: create() for name in names if name in _KEY_PARAMETERS}
    return keys | ({"rngs": nnx.Rngs(create())} if "rngs" in names else {})


def list_parameters(function: Any) -> list[Parameter]:
    """The named parameters of a function or a module's class, except those that a `functools.partial` has set."""
    if isinstance(function, functools.partial):
        return [p for p in list_parameters(function.func)[len(function.args) :] if p.name not in function.keywords]
    if inspect.isclass(function) and issubclass(function, nnx.Module):  # its metaclass hides the signature
        constructors = (vars(base)["__init__"] for base in function.__mro__ if "__init__" in vars(base))
        return next(filter(None, (get_named_parameters(constructor)[1:] for constructor in constructors)), [])
    is_linen = inspect.isclass(function) and issubclass(function, linen.Module)
    return [p for p in get_named_parameters(function) if not (is_linen and p.name in ("parent", "name"))]


def list_free_parameters(function: Any, positional_count: int = 0, keywords: Collection[str] = ()) -> list[str]:
    """The parameters of `function` that the given arguments leave unset."""
    return [p.name for p in list_parameters(function)[positional_count:] if p.name not in keywords]
