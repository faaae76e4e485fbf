"""The mapping from the reference's tensors to the port's, and its inverse."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from parity_tests.backends.records import TensorInfo
from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.codes import Title
from parity_tests.comparison.messages import Text
from parity_tests.errors import CouldNotCheck
from parity_tests.matching.spectral_norm import DerivedVector, find_derived_vectors


class MapEntry(NamedTuple):
    """How one of the port's tensors is built from the reference's.

    The transformation only rearranges and negates elements. It therefore applies to gradients too, and applying it to
    arrays of indices gives its inverse.
    """

    port_name: str
    reference_names: tuple[str, ...]
    transform: Callable[..., np.ndarray]
    is_redundant_bias: bool = False  # it is added to another bias, so it is set to zero and has the same gradient


@dataclass(frozen=True)
class WeightMap:
    reference_tensors: Mapping[str, TensorInfo]
    port_tensors: Mapping[str, TensorInfo]
    entries: dict[str, MapEntry] = field(default_factory=dict)  # by the port's tensor name
    # Port layer -> reference layer or, for a concatenation or a slice, a name such as "q + k" or "qkv (part 0)".
    layer_pairs: dict[str, str] = field(default_factory=dict)
    first_source_layers: dict[str, str] = field(default_factory=dict)  # of those concatenations and slices
    is_search_truncated: bool = False  # the search reached its trial limit with pairings untried

    @property
    def unpaired_reference_tensors(self) -> list[TensorInfo]:
        paired_names = {name for entry in self.entries.values() for name in entry.reference_names}
        return [tensor for name, tensor in self.reference_tensors.items() if name not in paired_names]

    @property
    def unpaired_port_tensors(self) -> list[TensorInfo]:
        known_names = self.entries.keys() | {vector.name for vector in self.derived_vectors}
        return [tensor for name, tensor in self.port_tensors.items() if name not in known_names]

    @property
    def derived_vectors(self) -> list[DerivedVector]:
        """The port's tensors that have no counterpart, but follow from those that have."""
        return find_derived_vectors(self.port_tensors, self.entries)

    def get_source_tensor(self, port_name: str) -> TensorInfo:
        """The first of the reference's tensors from which the port's tensor is built."""
        return self.reference_tensors[self.entries[port_name].reference_names[0]]

    def get_first_source_layer(self, port_layer: str) -> str:
        """The first of the reference's layers that `port_layer` corresponds to, or its own name if there is none."""
        return self.first_source_layers.get(port_layer) or self.layer_pairs.get(port_layer, port_layer)

    def find_port_layer(self, reference_layer: str) -> str | None:
        return next(
            (port for port, reference in reversed(self.layer_pairs.items()) if reference == reference_layer), None
        )

    def describe_layer(self, port_layer: str) -> Text:
        """A layer by its names in both models."""
        if port_layer not in self.layer_pairs:
            return port_layer
        return Title.LAYER_PAIR(reference=self.layer_pairs[port_layer], port=port_layer)

    def to_port(self, arrays: Mapping[str, np.ndarray], gradients: bool = False) -> Arrays:
        """Build each of the port's tensors whose source tensors are all in `arrays`."""
        port_arrays = {}
        for name, entry in self.entries.items():
            if all(source in arrays for source in entry.reference_names):
                array = entry.transform(*(arrays[source] for source in entry.reference_names))
                port_arrays[name] = np.zeros_like(array) if entry.is_redundant_bias and not gradients else array
        for vector in () if gradients else self.derived_vectors:
            if vector.weight_name in port_arrays and vector.u_name in port_arrays:
                port_arrays[vector.name] = vector.compute_values(port_arrays)
        return port_arrays

    def to_reference(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """The inverse of `to_port`. A redundant bias is added to the first."""
        reference_arrays: Arrays = {}
        entries = [entry for name, entry in self.entries.items() if name in arrays]
        for entry in sorted(entries, key=lambda entry: entry.is_redundant_bias):
            index_arrays = _make_index_arrays(
                {name: self.reference_tensors[name].shape for name in entry.reference_names}
            )
            signed_indices = entry.transform(*index_arrays.values()).astype(np.int64).ravel()
            indices, values = abs(signed_indices), arrays[entry.port_name].ravel()
            if (is_negated := signed_indices < 0).any():
                values = np.where(is_negated, -values, values)
            for name, index_array in index_arrays.items():
                in_source = (indices >= index_array.flat[0]) & (indices <= index_array.flat[-1])
                offsets = indices[in_source] - int(index_array.flat[0])
                target = reference_arrays.setdefault(name, np.zeros(index_array.shape, values.dtype)).reshape(-1)
                target[offsets] = target[offsets] + values[in_source] if entry.is_redundant_bias else values[in_source]
        return reference_arrays


def _make_index_arrays(shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
    """Arrays of `shapes` that hold consecutive indices. These start at 1, so that each has a sign and 0 is padding."""
    arrays, start = {}, 1
    for name, shape in shapes.items():
        arrays[name] = np.arange(start, start + math.prod(shape), dtype=np.float64).reshape(shape)
        start += math.prod(shape)
    return arrays


def trace_user_map(function: Callable[[Arrays], Mapping[str, np.ndarray]], empty_map: WeightMap) -> list[MapEntry]:
    """Trace a user's map `function` by calling it on arrays of indices. It need not return every port tensor."""
    index_arrays = _make_index_arrays({name: tensor.shape for name, tensor in empty_map.reference_tensors.items()})
    reference_names, last_indices = list(index_arrays), np.cumsum([array.size for array in index_arrays.values()])
    mapped_indices = function({name: array.copy() for name, array in index_arrays.items()})
    if not isinstance(mapped_indices, Mapping):
        type_name = type(mapped_indices).__name__
        raise CouldNotCheck(f"The map gave {type_name}, not a dictionary of the port's names and arrays.")
    # Rearranging and negating commute with a signed square root, and arithmetic does not.
    mapped_roots = function({name: np.sqrt(array) for name, array in index_arrays.items()})
    entries = []
    for name, values in mapped_indices.items():
        signed_indices = np.asarray(values, np.float64)
        indices = abs(signed_indices)
        if name not in empty_map.port_tensors:
            raise CouldNotCheck(f"The map gives {name!r}, which is no tensor of the port.")
        if indices.shape != (expected_shape := empty_map.port_tensors[name].shape):
            raise CouldNotCheck(f"The map gives {name} the shape {indices.shape}, not {expected_shape}.")
        if not np.array_equal(np.asarray(mapped_roots[name]), np.sign(signed_indices) * np.sqrt(indices)):
            raise CouldNotCheck(f"The map computes {name}. It may only move numbers, negate them, and fill in zeros.")
        sources = [reference_names[index] for index in np.unique(np.searchsorted(last_indices, indices[indices != 0]))]
        source_indices = np.concatenate([[0.0], *(index_arrays[source].ravel() for source in sources)])
        gather = _make_gather_function(np.searchsorted(source_indices, indices), signed_indices < 0)
        entries.append(MapEntry(name, tuple(sources), gather))
    return entries


def _make_gather_function(indices: np.ndarray, is_negated: np.ndarray) -> Callable[..., np.ndarray]:
    """`indices` refer to a zero followed by the elements of all source arrays."""

    def gather_elements(*arrays: np.ndarray) -> np.ndarray:
        zero = np.zeros(1, arrays[0].dtype if arrays else np.float32)
        values = np.concatenate([zero, *map(np.ravel, arrays)])[indices]
        return np.where(is_negated, -values, values) if is_negated.any() else values

    return gather_elements
