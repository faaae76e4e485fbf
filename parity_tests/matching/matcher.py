"""Deciding the counterpart of each port layer and tensor. No model is run here."""

import re
from collections.abc import Iterable

import numpy as np

from parity_tests.backends.records import MATRIX_KINDS, LayerInfo, TensorInfo
from parity_tests.matching import layouts
from parity_tests.matching.candidates import Candidate, CandidateFinder, Concatenation, Slice, WholeLayer
from parity_tests.matching.choices import ChoiceRecorder, Selections
from parity_tests.matching.map_builder import MapBuilder
from parity_tests.matching.task import MatchingTask
from parity_tests.matching.trace import ReferenceTrace, compute_squared_norm

_MAX_TENSOR_OPTIONS = 4


class WeightMatcher:
    """Selects among the candidates of each port layer, and adds the selection to `builder`."""

    def __init__(self, task: MatchingTask, trace: ReferenceTrace, selections: Selections) -> None:
        self._task = task
        self.builder = MapBuilder(task, trace.tensor_order)
        self.recorder = ChoiceRecorder(selections)
        self._finder = CandidateFinder(task.reference.layers, trace, self.builder)

    def add_known_pairs(self) -> None:
        """Add the pairs that need no forward pass: the user's entries, recurrent cells, and layers paired by name."""
        self.builder.add_entries(self._task.user_entries)
        self._match_recurrent_cells()
        for port_name, reference_name in self._task.known_layer_pairs.items():
            self._pair_layers(self._task.reference.layers[reference_name], self._task.port.layers[port_name])

    def match_by_input(self, port_layer: LayerInfo, x: np.ndarray | None) -> bool:
        """Pair `port_layer` with a reference layer that received `x` too. Return whether there was one."""
        self.recorder.input_fingerprint = port_layer.name if x is None else f"{compute_squared_norm(x):.6g}"
        candidates = self._finder.find_by_input(port_layer, x)
        if candidates:
            self._apply_candidate(port_layer, self.recorder.select_option(port_layer.name, candidates))
        return bool(candidates)

    def match_by_shape(self, port_layer: LayerInfo, has_input: bool) -> None:
        if candidates := self._finder.find_by_shape(port_layer, has_input):
            self._apply_candidate(port_layer, self.recorder.select_option(port_layer.name, candidates))
        elif port_layer.kind == "other" and (len(port_layer.tensors) > 1 or not has_input):
            for tensor in port_layer.tensors.values():
                self._match_single_tensor(tensor)

    def match_remaining_tensors(self) -> None:
        self.builder.drop_incomplete_splits()
        for tensor in self.builder.build_map().unpaired_port_tensors:
            self._match_single_tensor(tensor)
        for tensor in self.builder.build_map().unpaired_port_tensors:
            input_bias_entry = self.builder.entries.get(tensor.name.replace("bias_hh", "bias_ih"))
            if tensor.role.startswith("bias_hh") and input_bias_entry:
                self.builder.add_entries([input_bias_entry._replace(port_name=tensor.name, is_redundant_bias=True)])

    def _match_recurrent_cells(self) -> None:
        indices = {tensor.name: index for index, tensor in enumerate(self.builder.ordered_reference_tensors)}
        reference_cells = sorted(
            layouts.find_recurrent_cells(self._task.reference.layers), key=lambda cell: indices[cell.key]
        )
        for port_cell in layouts.find_torch_cells(self._task.port.layers):
            candidates = [
                cell
                for cell in reference_cells
                if cell.weight_shapes == port_cell.weight_shapes
                and cell.key not in self.builder.paired_reference_tensors
            ]
            if port_cell.key in self.builder.entries or not candidates:
                continue
            same_name = [cell for cell in candidates if re.sub(r"\.\d+$", "", cell.layer) == port_cell.layer]
            reference_cell = same_name[0] if same_name else self.recorder.select_option(port_cell.key, candidates)
            self.builder.add_entries(reference_cell.make_entries(port_cell))
            self.builder.layer_pairs.setdefault(port_cell.layer, reference_cell.layer)

    def _apply_candidate(self, port_layer: LayerInfo, candidate: Candidate) -> None:
        match candidate:
            case WholeLayer(layer):
                self._pair_layers(layer, port_layer)
            case Concatenation(layers):
                self.builder.add_concatenation(port_layer, layers)
            case Slice(layer, first_row):
                self.builder.add_slice(port_layer, layer, first_row)

    def _pair_layers(self, reference_layer: LayerInfo, port_layer: LayerInfo) -> None:
        """Their tensors are paired by role and, where the roles differ, in order."""
        self.builder.add_layer_pair(port_layer, [reference_layer.name], reference_layer.name)
        by_role = reference_layer.tensors
        for tensor in sorted(port_layer.tensors.values(), key=lambda tensor: tensor.role not in by_role):
            sources = [by_role[tensor.role]] if tensor.role in by_role else by_role.values()
            self._select_source(tensor, (other for other in sources if {other.role, tensor.role} != {"weight", "bias"}))

    def _match_single_tensor(self, port_tensor: TensorInfo) -> None:
        if self._task.needs_counterpart(port_tensor):
            sources = filter(self._task.needs_counterpart, self.builder.ordered_reference_tensors)
            self._select_source(port_tensor, (other for other in sources if self._can_correspond(other, port_tensor)))

    def _can_correspond(self, reference_tensor: TensorInfo, port_tensor: TensorInfo) -> bool:
        """A normalisation's vectors have the shape of the preceding layer's bias, but are never its counterpart."""
        kinds = {
            self._task.reference.layers[reference_tensor.layer].kind,
            self._task.port.layers[port_tensor.layer].kind,
        }
        if not kinds.isdisjoint(("norm", "layernorm")) and not kinds.isdisjoint(MATRIX_KINDS):
            return False
        return reference_tensor.is_parameter == port_tensor.is_parameter

    def _select_source(self, port_tensor: TensorInfo, sources: Iterable[TensorInfo]) -> None:
        port_layer = self._task.port.layers[port_tensor.layer]
        entries = [
            entry
            for source in sources
            if source.name not in self.builder.paired_reference_tensors
            for entry in self._finder.find_tensor_entries(source, port_tensor, port_layer)
        ]
        if entries and port_tensor.name not in self.builder.entries:
            self.builder.add_entries([self.recorder.select_option(port_tensor.name, entries[:_MAX_TENSOR_OPTIONS])])
