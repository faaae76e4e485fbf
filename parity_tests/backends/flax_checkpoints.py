"""Flax's checkpoints: a msgpack file of `flax.serialization` or, for reading, an Orbax directory."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import serialization, traverse_util

from parity_tests.errors import CouldNotCheck

VariablePath = tuple[str | int, ...]
_GENERATOR_VARIABLES = ("key", "count")


def encode_variables(arrays: Mapping[VariablePath, np.ndarray]) -> bytes:
    tree = traverse_util.unflatten_dict({_to_names(path): np.array(x, order="C") for path, x in arrays.items()})
    return serialization.msgpack_serialize(tree)


def read_variables(path: Path, shapes: Mapping[VariablePath, tuple[int, ...]]) -> dict[VariablePath, np.ndarray]:
    """The variables in `shapes`. They may be under a common prefix, beside an optimiser's state."""
    stored = {
        names[:-1] if names[-1] == "value" else names: value  # NNX's state has this level, and its pure dict does not
        for key, value in traverse_util.flatten_dict(_read_tree(path)).items()
        if (names := _to_names(key))
    }
    suffixes = set(map(_to_names, shapes))
    if {suffix[0] for suffix in suffixes} == {"params"} and not any("params" in key for key in stored):
        stored = {("params", *key): value for key, value in stored.items()}  # the collection was saved alone
    counts = Counter(key[:end] for key in stored for end in range(len(key)) if key[end:] in suffixes)
    # An optimiser's moments have the parameters' names, under a longer prefix.
    prefix, *others = sorted(counts, key=lambda prefix: (-counts[prefix], len(prefix))) or [()]
    if others and (counts[others[0]], len(others[0])) == (counts[prefix], len(prefix)):
        raise CouldNotCheck(f"{path} holds several models, under {'/'.join(prefix)!r} and {'/'.join(others[0])!r}.")
    top_level_names = {suffix[0] for suffix in suffixes}
    for key in stored:
        names = key[len(prefix) :]
        is_in_model = key[: len(prefix)] == prefix and top_level_names.intersection(names[:1])
        if is_in_model and names not in suffixes and names[-1] not in _GENERATOR_VARIABLES:
            raise CouldNotCheck(f"{path} has the variable {'/'.join(key)}, which the Flax model lacks.")
    arrays = {}
    for variable_path, shape in shapes.items():
        key = (*prefix, *_to_names(variable_path))
        if key not in stored:
            raise CouldNotCheck(f"{path} lacks the Flax model's variable {'/'.join(key)}.")
        array = np.asarray(stored[key])
        if array.shape != shape:
            raise CouldNotCheck(f"{'/'.join(key)} has shape {array.shape} in {path}, and {shape} in the Flax model.")
        arrays[variable_path] = array.astype(np.float32) if array.dtype == jnp.bfloat16 else array
    return arrays


def _read_tree(path: Path) -> dict[Any, Any]:
    try:
        if path.is_dir():
            import orbax.checkpoint  # a dependency of Flax, which takes a second to import

            tree = orbax.checkpoint.PyTreeCheckpointer().restore(path.resolve())
        else:
            tree = serialization.msgpack_restore(path.read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise CouldNotCheck(f"{path} cannot be read as a msgpack file or an Orbax directory ({error}).") from None
    if not isinstance(tree, dict):
        raise CouldNotCheck(f"{path} holds a {type(tree).__name__}, not a dictionary of Flax variables.")
    return tree


def _to_names(path: VariablePath) -> tuple[str, ...]:
    return tuple(map(str, path))
