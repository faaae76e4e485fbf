"""The state of a weight map under construction: which layers and tensors are still unpaired."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from parity_tests.backends.records import LayerInfo
from parity_tests.matching import layouts
from parity_tests.matching.names import compute_signature, get_main_tensor
from parity_tests.matching.task import MatchingTask
from parity_tests.matching.weight_map import MapEntry, WeightMap


class MapBuilder:
    """Records pairs. It does not decide them."""

    def __init__(self, task: MatchingTask, first_use_order: Sequence[str]) -> None:
        self._reference_layers, self._port_layers = task.reference.layers, task.port.layers
        self._reference_tensors, self._port_tensors = task.reference.tensors, task.port.tensors
        self.entries: dict[str, MapEntry] = {}  # by the port's tensor name
        self.layer_pairs: dict[str, str] = {}  # port layer -> reference layer, or a label for several or a slice
        self._first_source_layers: dict[str, str] = {}
        self.paired_reference_tensors: set[str] = set()
        self.free_rows: dict[str, np.ndarray] = {}  # a mask for each reference layer that the port splits
        ordered_names = dict.fromkeys([*first_use_order, *self._reference_tensors])
        self.ordered_reference_tensors = [self._reference_tensors[name] for name in ordered_names]
        self.unpaired_reference_layers = dict.fromkeys(  # an ordered set
            tensor.layer for tensor in self.ordered_reference_tensors if task.needs_counterpart(tensor)
        )
        # For each signature, the number of unpaired port layers minus that of unpaired reference layers.
        self._surplus = Counter(map(compute_signature, task.port.layers.values()))
        self._reference_signatures = {name: compute_signature(layer) for name, layer in self._reference_layers.items()}
        self._surplus.subtract(self._reference_signatures.values())

    @property
    def partially_paired_layers(self) -> list[str]:
        return [name for name, is_free in self.free_rows.items() if is_free.any()]

    def list_unpaired_port_layers(self, excluded: LayerInfo) -> list[LayerInfo]:
        """Those in the same parent module as `excluded` come first."""
        parent = excluded.name.rpartition(".")[0]
        layers = (layer for name, layer in self._port_layers.items() if name not in self.layer_pairs)
        return sorted(
            (layer for layer in layers if layer is not excluded),
            key=lambda layer: layer.name.rpartition(".")[0] != parent,
        )

    def is_surplus_in_port(self, port_layer: LayerInfo) -> bool:
        """Whether the port has more unpaired layers of this signature than the reference."""
        return self._surplus[compute_signature(port_layer)] > 0

    def is_surplus_in_reference(self, reference_layer: LayerInfo) -> bool:
        return self._surplus[self._reference_signatures[reference_layer.name]] < 0

    def add_entries(self, entries: Iterable[MapEntry]) -> None:
        for entry in entries:
            self.entries[entry.port_name] = entry
            self.paired_reference_tensors.update(entry.reference_names)
            for name in entry.reference_names:
                layer_name = self._reference_tensors[name].layer
                if name == get_main_tensor(self._reference_layers[layer_name]).name:
                    self.unpaired_reference_layers.pop(layer_name, None)

    def add_layer_pair(self, port_layer: LayerInfo, reference_names: Sequence[str], label: str) -> None:
        self.layer_pairs[port_layer.name] = label
        self._surplus[compute_signature(port_layer)] -= 1
        for name in reference_names:
            self._surplus[self._reference_signatures[name]] += 1
            self.unpaired_reference_layers.pop(name, None)

    def add_concatenation(self, port_layer: LayerInfo, reference_layers: Sequence[LayerInfo]) -> None:
        for role, tensor in port_layer.tensors.items():
            if all(role in layer.tensors for layer in reference_layers):
                sources = [layer.tensors[role] for layer in reference_layers]
                self.add_entries([layouts.make_concatenation_entry(sources, tensor)])
        names = [layer.name for layer in reference_layers]
        self.add_layer_pair(port_layer, names, " + ".join(names))
        self._first_source_layers[port_layer.name] = names[0]

    def add_slice(self, port_layer: LayerInfo, reference_layer: LayerInfo, first_row: int) -> None:
        name = reference_layer.name
        row_count, length = get_main_tensor(reference_layer).shape[0], get_main_tensor(port_layer).shape[0]
        is_equal_part = row_count % length == first_row % length == 0
        part = f"part {first_row // length}" if is_equal_part else f"rows {first_row} to {first_row + length - 1}"
        self.add_layer_pair(port_layer, [] if name in self.free_rows else [name], f"{name} ({part})")
        self._first_source_layers[port_layer.name] = name
        self.free_rows.setdefault(name, np.ones(row_count, bool))[first_row : first_row + length] = False
        self.add_entries(
            layouts.make_slice_entry(reference_layer.tensors[role], tensor, first_row)
            for role, tensor in port_layer.tensors.items()
            if role in reference_layer.tensors
        )

    def drop_incomplete_splits(self) -> None:
        """Drop the entries of each reference layer of which the port has only some slices."""
        for layer_name in self.partially_paired_layers:
            self.entries = {
                name: entry
                for name, entry in self.entries.items()
                if self._reference_tensors[entry.reference_names[0]].layer != layer_name
            }

    def build_map(self) -> WeightMap:
        pairs = dict(self.entries), dict(self.layer_pairs), dict(self._first_source_layers)
        return WeightMap(self._reference_tensors, self._port_tensors, *pairs)
