"""Listing the reference layers that a port layer may correspond to, most probable first. Nothing is modified."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from parity_tests.backends.records import LayerInfo, TensorInfo
from parity_tests.matching import layouts
from parity_tests.matching.map_builder import MapBuilder
from parity_tests.matching.names import Layers, compute_signature, get_main_tensor
from parity_tests.matching.trace import ReferenceTrace, compute_squared_norm
from parity_tests.matching.weight_map import MapEntry

_LOOKAHEAD_LAYER_COUNT = 32  # keeps the cost linear in the model's depth
_MAX_CONCATENATED_LAYERS = 4
_MAX_WHOLE_LAYER_FALLBACKS = 3
_MAX_REARRANGED_FALLBACKS = 24


@dataclass(frozen=True)
class WholeLayer:
    layer: LayerInfo


@dataclass(frozen=True)
class Concatenation:
    layers: tuple[LayerInfo, ...]


@dataclass(frozen=True)
class Slice:
    layer: LayerInfo
    first_row: int


type Candidate = WholeLayer | Concatenation | Slice


@dataclass(frozen=True)
class CandidateFinder:
    reference_layers: Layers
    trace: ReferenceTrace
    builder: MapBuilder

    def find_by_input(self, port_layer: LayerInfo, x: np.ndarray | None) -> list[Candidate]:
        """Candidates among the next unpaired layers that received the input `x` too."""
        squared_norm = compute_squared_norm(x)
        layers = [
            layer for layer in self._list_next_layers() if self.trace.has_first_input(layer.name, x, squared_norm)
        ]
        whole_layers = self._find_whole_layers(port_layer, layers)
        rearrangements = self._find_rearrangements(port_layer, layers)
        if whole_layers:  # a bottleneck's first convolution has the shape of a slice of its shortcut's
            rearrangements = (option for option in rearrangements if self._can_be_completed(port_layer, option))
        candidates = [*whole_layers, *rearrangements]
        if candidates or not self.builder.is_surplus_in_port(port_layer):
            return candidates
        # A layer of the same kind and input whose shape the port lacks was probably ported with the wrong shape.
        same_kind = [layer for layer in self._filter_surplus(layers) if layer.kind == port_layer.kind]
        return [WholeLayer(layer) for layer in same_kind[:1]]

    def find_by_shape(self, port_layer: LayerInfo, has_input: bool) -> list[Candidate]:
        """Candidates among the next unpaired layers, for a port layer whose input matched none of them."""
        layers = self._list_next_layers()
        # An input is unknown if the reference does not call the layer, or the port uses its weights directly.
        unknown_input = [layer for layer in layers if not has_input or self.trace.get_first_input(layer.name) is None]
        whole_layers = self._find_whole_layers(port_layer, unknown_input)[:_MAX_WHOLE_LAYER_FALLBACKS]
        if self.builder.is_surplus_in_port(port_layer):
            same_shape = self._find_whole_layers(port_layer, self._filter_balanced_shape(port_layer, layers))
            whole_layers = whole_layers or same_shape[:_MAX_WHOLE_LAYER_FALLBACKS]
            rearrangements = self._find_rearrangements(port_layer, self._filter_surplus(layers))
            return [*itertools.islice(rearrangements, _MAX_REARRANGED_FALLBACKS), *whole_layers]
        whole_layers = whole_layers or self._find_whole_layers(port_layer, layers)[:_MAX_WHOLE_LAYER_FALLBACKS]
        rearrangements = self._find_rearrangements(port_layer, unknown_input)
        return [*whole_layers, *itertools.islice(rearrangements, _MAX_REARRANGED_FALLBACKS)]

    def find_tensor_entries(
        self, reference_tensor: TensorInfo, port_tensor: TensorInfo, port_layer: LayerInfo
    ) -> list[MapEntry]:
        """An entry for each layout in which `port_tensor` could hold `reference_tensor`."""
        reference_kind = self.reference_layers[reference_tensor.layer].kind
        reshaped = layouts.make_reshape_entry(reference_tensor, port_tensor, reference_kind == "depthwise")
        is_reference_cell, is_port_cell = (
            t.role.startswith(layouts.CELL_ROLES) for t in (reference_tensor, port_tensor)
        )
        if reshaped and is_port_cell and not is_reference_cell and port_tensor.shape[0] % 4 == 0:
            return [
                reshaped._replace(transform=layouts.reorder_lstm_gates),
                reshaped,
            ]  # the reference may call `F.lstm`
        is_custom_layer = "other" in (reference_kind, port_layer.kind)
        transposed = layouts.make_transpose_entry(reference_tensor, port_tensor) if is_custom_layer else None
        reference_layer = self.reference_layers[reference_tensor.layer]
        rearranged = layouts.make_layout_entries(reference_layer, reference_tensor, port_layer, port_tensor)
        return [entry for entry in (reshaped, transposed, *rearranged) if entry]

    def _list_next_layers(self) -> list[LayerInfo]:
        unpaired_names = itertools.islice(self.builder.unpaired_reference_layers, _LOOKAHEAD_LAYER_COUNT)
        return [self.reference_layers[name] for name in (*self.builder.partially_paired_layers, *unpaired_names)]

    def _filter_surplus(self, layers: Sequence[LayerInfo]) -> list[LayerInfo]:
        """Keep the layers that cannot all be paired one to one, or that the port is known to split."""
        split_names = self.builder.partially_paired_layers
        return [layer for layer in layers if self.builder.is_surplus_in_reference(layer) or layer.name in split_names]

    def _filter_balanced_shape(self, port_layer: LayerInfo, layers: Sequence[LayerInfo]) -> list[LayerInfo]:
        """Keep the layers with the weight shape of `port_layer`, unless the port has more unpaired layers of it.

        A signature ignores transposition, so its surplus may consist of layers of the transposed shape.
        """
        shape = get_main_tensor(port_layer).shape
        same_shape = [layer for layer in layers if get_main_tensor(layer).shape == shape]
        other_layers = self.builder.list_unpaired_port_layers(port_layer)
        other_count = sum(get_main_tensor(layer).shape == shape for layer in other_layers)
        return same_shape if other_count < len(same_shape) else []

    def _find_whole_layers(self, port_layer: LayerInfo, layers: Sequence[LayerInfo]) -> list[Candidate]:
        tensor_count = len(port_layer.tensors)
        matrix_count = sum(len(tensor.shape) > 1 for tensor in port_layer.tensors.values())
        min_tensor_count = tensor_count if port_layer.kind == "other" and matrix_count > 1 else 0
        return [
            WholeLayer(layer)
            for layer in sorted(layers, key=lambda layer: len(layer.tensors) != tensor_count)
            if layer.name in self.builder.unpaired_reference_layers
            and compute_signature(layer) == compute_signature(port_layer)
            and len(layer.tensors) >= min_tensor_count
            and self.find_tensor_entries(get_main_tensor(layer), get_main_tensor(port_layer), port_layer)
        ]

    def _find_rearrangements(self, port_layer: LayerInfo, layers: Sequence[LayerInfo]) -> Iterator[Candidate]:
        """Concatenations of several layers, and slices of one, along the output axis."""
        weight = get_main_tensor(port_layer)
        shape = weight.shape
        row_counts = {
            layer.name: get_main_tensor(layer).shape[0]
            for layer in layers
            if layouts.has_compatible_rows(get_main_tensor(layer), weight)
        }
        unpaired_names = self.builder.unpaired_reference_layers
        smaller_names = [name for name in row_counts if row_counts[name] < shape[0] and name in unpaired_names]
        for layer_count in range(2, _MAX_CONCATENATED_LAYERS + 1):
            for names in itertools.permutations(smaller_names[: _MAX_CONCATENATED_LAYERS + 1], layer_count):
                if sum(row_counts[name] for name in names) == shape[0]:
                    yield Concatenation(tuple(self.reference_layers[name] for name in names))
        for name, row_count in row_counts.items():
            if row_count > shape[0]:
                for first_row in self._list_slice_offsets(port_layer, name, row_count):
                    yield Slice(self.reference_layers[name], first_row)

    def _can_be_completed(self, port_layer: LayerInfo, candidate: Candidate) -> bool:
        """False for a slice of a layer whose other rows the port's unpaired layers are too few to hold."""
        if not isinstance(candidate, Slice) or candidate.layer.name in self.builder.free_rows:
            return True
        source = get_main_tensor(candidate.layer)
        weights = map(get_main_tensor, (port_layer, *self.builder.list_unpaired_port_layers(port_layer)))
        lengths = (weight.shape[0] for weight in weights if layouts.has_compatible_rows(weight, source))
        return sum(length for length in lengths if length < source.shape[0]) >= source.shape[0]

    def _list_slice_offsets(self, port_layer: LayerInfo, reference_name: str, row_count: int) -> list[int]:
        """The rows at which `port_layer` may start: the parts are equal, or other port layers fill the other rows."""
        weight = get_main_tensor(port_layer)
        length = weight.shape[0]
        is_free = self.builder.free_rows.get(reference_name, np.ones(row_count, bool))
        offsets = list(range(0, row_count, length)) if row_count % length == 0 else []
        other_weights = (get_main_tensor(layer) for layer in self.builder.list_unpaired_port_layers(port_layer))
        other_lengths = [other.shape[0] for other in other_weights if layouts.has_compatible_rows(other, weight)]
        remainder = int(is_free.sum()) - length
        for count in range(_MAX_CONCATENATED_LAYERS):
            for lengths in itertools.permutations(other_lengths[:_MAX_CONCATENATED_LAYERS], count):
                if sum(lengths) == remainder:
                    offsets += np.flatnonzero(is_free)[list(itertools.accumulate(lengths, initial=0))].tolist()
        return [offset for offset in dict.fromkeys(offsets) if is_free[offset : offset + length].sum() == length]
