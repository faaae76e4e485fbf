"""Traversal of a model's nested inputs and outputs."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

# Libraries store a distribution differently, so it is reduced to the parameters that determine it.
_PROBABILITY_ATTRIBUTES = ("all_prob", "probs", "p")
_VARIANCE_EXPONENTS = {"var": 1, "variance": 1, "scale": 2, "stddev": 2}  # by attribute
_NORMAL_CLASS_NAMES = ("Normal", "Gaussian", "GaussianDistribution")
_MAX_DEPTH = 16


def tree_map_with_path(tree: Any, function: Callable[[str, np.ndarray], Any], path: str = "") -> Any:
    """Replace each array or tensor in nested tuples, lists and dictionaries by `function(path, array)`."""
    if isinstance(tree, Mapping):
        return {key: tree_map_with_path(child, function, f"{path}[{key!r}]") for key, child in tree.items()}
    if isinstance(tree, tuple | list):
        children = [tree_map_with_path(child, function, f"{path}[{index}]") for index, child in enumerate(tree)]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    if hasattr(tree, "detach"):
        tree = tree.numpy(force=True)
    elif hasattr(tree, "addressable_shards"):  # a JAX array
        tree = np.asarray(tree)
    leaf = getattr(tree, "array", tree)
    return function(path, leaf) if isinstance(leaf, np.ndarray) else leaf


def tree_leaves_with_path(
    tree: Any, tensor_type: type, path: str = "output", depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """Yield each tensor, array and number in `tree` with its path, such as `output[0]['logits'].mean`.

    An object with no readable attribute is yielded itself, with a path that ends in ".", so that it is not dropped.
    """
    if isinstance(tree, tensor_type):
        yield path, tree
    elif isinstance(tree, np.ndarray | np.generic | numbers.Real):
        yield path, np.asarray(tree)
    elif isinstance(tree, str):
        yield path, np.frombuffer(tree.encode(), np.uint8)
    elif isinstance(tree, Mapping | tuple | list) and depth < _MAX_DEPTH:
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from tree_leaves_with_path(child, tensor_type, f"{path}[{key!r}]", depth + 1)
    elif tree is not None:
        attributes = _get_result_attributes(tree, tensor_type) if depth < _MAX_DEPTH else {}
        leaves = [
            leaf
            for name, child in attributes.items()
            for leaf in tree_leaves_with_path(child, tensor_type, f"{path}.{name}", depth + 1)
        ]
        yield from leaves or [(f"{path}.", tree)]


def _get_result_attributes(value: Any, tensor_type: type) -> dict[str, Any]:
    while type(value).__name__ == "Independent":  # it only reinterprets another distribution's axes
        value = value.base_dist if hasattr(value, "base_dist") else value.distribution
    class_names = [base.__name__ for base in type(value).__mro__]
    if class_names[0] in _NORMAL_CLASS_NAMES and hasattr(value, "mean"):
        for name, exponent in _VARIANCE_EXPONENTS.items():
            if hasattr(value, name):  # adding 0 * mean broadcasts the variance
                return {"mean": value.mean, "variance": 0 * value.mean + getattr(value, name) ** exponent}
    if any("Categorical" in name or name == "Bernoulli" for name in class_names):
        for name in _PROBABILITY_ATTRIBUTES:
            if hasattr(value, name):
                return {"probabilities": getattr(value, name)}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    # Other attributes, such as a device or a formatter, are configuration and not results.
    return {
        name: child
        for name, child in attributes.items()
        if isinstance(child, tensor_type | np.ndarray | numbers.Real | Mapping | tuple | list)
        or _has_tensor_attribute(child, tensor_type)
    }


def _has_tensor_attribute(value: Any, tensor_type: type) -> bool:
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    return any(isinstance(child, tensor_type) for child in attributes.values())
