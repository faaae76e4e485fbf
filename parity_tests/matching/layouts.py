"""The layout transformations from the reference's tensors to the port's.

Every adapter but Chainer's presents PyTorch's layouts. Chainer's own are recognised by layer kinds and tensor names.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from parity_tests.backends.records import LayerInfo, TensorInfo
from parity_tests.matching.weight_map import MapEntry

CELL_ROLES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def make_reshape_entry(reference: TensorInfo, port: TensorInfo, is_depthwise: bool = False) -> MapEntry | None:
    """The same elements in the same order, or None if the shapes are incompatible."""
    if reference.is_parameter != port.is_parameter and reference.role != port.role:
        return None
    if is_depthwise and reference.role == "weight":  # Chainer has the channel multiplier's axis first
        if port.shape != (reference.shape[0] * reference.shape[1], 1, *reference.shape[2:]):
            return None
        return MapEntry(port.name, (reference.name,), lambda weight: weight.swapaxes(0, 1).reshape(port.shape))
    if not _is_reshapable(reference.shape, port.shape):
        return None
    return MapEntry(port.name, (reference.name,), lambda array: array.reshape(port.shape))


def _is_reshapable(reference_shape: tuple[int, ...], port_shape: tuple[int, ...]) -> bool:
    reference_squeezed = [length for length in reference_shape if length != 1]
    port_squeezed = [length for length in port_shape if length != 1]
    if len(reference_shape) == len(port_shape) and len(reference_squeezed) > 1:
        return reference_shape == port_shape
    # A convolution whose kernel covers its whole input is a linear layer.
    is_flattened = 2 in (len(reference_shape), len(port_shape)) and reference_shape[:1] == port_shape[:1]
    return reference_squeezed == port_squeezed or (is_flattened and math.prod(reference_shape) == math.prod(port_shape))


def make_transpose_entry(reference: TensorInfo, port: TensorInfo) -> MapEntry | None:
    """For a matrix or a bilinear weight whose output axis is last in Chainer. None if the shapes are incompatible."""
    is_transposed = len(reference.shape) in (2, 3) and (reference.shape[-1], *reference.shape[:-1]) == port.shape
    if not is_transposed or reference.is_parameter != port.is_parameter:
        return None
    return MapEntry(port.name, (reference.name,), lambda array: np.moveaxis(array, -1, 0))


def has_compatible_rows(first: TensorInfo, second: TensorInfo) -> bool:
    """Whether two weights differ only in their number of outputs, such as a 1x1 convolution's and a linear layer's."""
    return min(len(first.shape), len(second.shape)) > 1 and _is_reshapable(
        (2, *first.shape[1:]), (2, *second.shape[1:])
    )


def make_layout_entries(
    reference_layer: LayerInfo, reference: TensorInfo, port_layer: LayerInfo, port: TensorInfo
) -> Iterator[MapEntry]:
    """For the `other_layouts` of a Flax or Keras tensor, such as a flatten order that is not the usual one."""
    for layout in port_layer.other_layouts.get(port.name, ()):
        if layout.get_canonical_shape(port.shape) == reference.shape:
            yield MapEntry(port.name, (reference.name,), layout.to_native)
    for layout in reference_layer.other_layouts.get(reference.name, ()):
        if layout.get_canonical_shape(reference.shape) == port.shape:
            yield MapEntry(port.name, (reference.name,), layout.to_canonical)


def make_concatenation_entry(sources: Sequence[TensorInfo], port: TensorInfo) -> MapEntry:
    """Concatenate along the output axis, as for the three projections of attention."""
    source_names = tuple(source.name for source in sources)
    return MapEntry(port.name, source_names, lambda *arrays: np.concatenate(arrays, axis=None).reshape(port.shape))


def make_slice_entry(reference: TensorInfo, port: TensorInfo, first_row: int) -> MapEntry:
    rows = slice(first_row, first_row + port.shape[0])
    return MapEntry(port.name, (reference.name,), lambda array: array[rows].reshape(port.shape))


def reorder_lstm_gates(array: np.ndarray) -> np.ndarray:
    """Reorder the rows of Chainer's LSTM, (a, i, f, o) interleaved by unit, into PyTorch's blocks (i, f, g, o)."""
    return array.reshape(-1, 4, *array.shape[1:])[:, [1, 2, 0, 3]].swapaxes(0, 1).reshape(array.shape)


class RecurrentCell(NamedTuple):
    """One direction of one recurrent layer. `tensors_by_role` has the tensors that make up each of `CELL_ROLES`."""

    layer: str
    tensors_by_role: Mapping[str, Sequence[TensorInfo]]
    transform: Callable[..., np.ndarray] = lambda *blocks: np.concatenate(blocks)

    @property
    def key(self) -> str:
        """The name of the first input weight, which identifies the cell."""
        return self.tensors_by_role["weight_ih"][0].name

    @property
    def weight_shapes(self) -> list[tuple[int, ...]]:
        weights = self.tensors_by_role["weight_ih"], self.tensors_by_role["weight_hh"]
        return [(sum(block.shape[0] for block in blocks), *blocks[0].shape[1:]) for blocks in weights]

    def make_entries(self, port_cell: "RecurrentCell") -> Iterator[MapEntry]:
        for role, (tensor,) in port_cell.tensors_by_role.items():
            if sources := self.tensors_by_role.get(role) or self.tensors_by_role.get(
                role.replace("bias_hh", "bias_ih")
            ):
                source_names = tuple(source.name for source in sources)
                yield MapEntry(
                    tensor.name, source_names, self.transform, is_redundant_bias=role not in self.tensors_by_role
                )


def find_recurrent_cells(layers: Mapping[str, LayerInfo]) -> list[RecurrentCell]:
    return [*_find_chainer_cells(layers), *find_torch_cells(layers)]


def find_torch_cells(layers: Mapping[str, LayerInfo]) -> Iterator[RecurrentCell]:
    for layer in layers.values():
        suffixes = [role.removeprefix("weight_ih") for role in layer.tensors if role.startswith("weight_ih")]
        for suffix in suffixes:  # such as "_l0_reverse"
            parts = {role: [layer.tensors[role + suffix]] for role in CELL_ROLES if role + suffix in layer.tensors}
            yield RecurrentCell(layer.name, parts)


def _find_chainer_cells(layers: Mapping[str, LayerInfo]) -> Iterator[RecurrentCell]:
    """Find the NStep links, LSTMs and GRUs by the names of their tensors."""

    def collect_tensors(prefix: str, link_names: str, role: str) -> list[TensorInfo]:
        links = [layers.get(prefix + link_name) for link_name in link_names.split()]
        return [link.tensors[role] for link in links if link and role in link.tensors]

    for name, layer in layers.items():
        tensors, prefix = layer.tensors, name[: name.rfind(".") + 1]
        if "w0" in tensors and all(re.fullmatch(r"[wb]\d", role) for role in tensors) and len(tensors) % 4 == 0:
            gate_count = len(tensors) // 4
            parts = {
                role: [tensors[f"{letter}{start + gate}"] for gate in range(gate_count)]
                for role, letter, start in zip(CELL_ROLES, "wwbb", (0, gate_count, 0, gate_count), strict=True)
            }
            yield RecurrentCell(name, parts)
        elif name == f"{prefix}upward" and (lateral_weights := collect_tensors(prefix, "lateral", "weight")):
            parts = {
                "weight_ih": [tensors["weight"]],
                "weight_hh": lateral_weights,
                "bias_ih": collect_tensors(prefix, "upward", "bias"),
            }
            yield RecurrentCell(prefix[:-1] or name, parts, reorder_lstm_gates)
        elif name == f"{prefix}W_r" and len(collect_tensors(prefix, "W_r W_z W U_r U_z U", "bias")) == 6:
            parts = {
                role: collect_tensors(prefix, link_names, role.partition("_")[0])
                for role, link_names in zip(CELL_ROLES, ("W_r W_z W", "U_r U_z U") * 2, strict=True)
            }
            # The update gate z weights the new state in Chainer, and the old state in PyTorch.
            yield RecurrentCell(prefix[:-1] or name, parts, lambda r, z, new: np.concatenate([r, -z, new]))
