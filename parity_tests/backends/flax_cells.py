"""Presents the dense layers of a Flax recurrent cell as PyTorch's `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from parity_tests.backends.flax_checkpoints import VariablePath
from parity_tests.backends.flax_layers import get_stock_class_name

_ROLES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_CELL_CLASS_NAMES = ("LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell")
# The dense layers of the input and of the state, in the order of PyTorch's gates.
_DENSE_LAYER_NAMES = (
    ("dense_i", "dense_h"),
    ("i", "h"),
    ("ir iz in", "hr hz hn"),
    ("ii if ig io", "hi hf hg ho"),
    ("ii if_ ig io", "hi hf hg ho"),
)


class _Gate(NamedTuple):
    """The paths of the variables for some rows of the tensors. A gate with one bias stores the sum of PyTorch's two."""

    rows: slice
    kernels: tuple[VariablePath, ...]
    biases: tuple[VariablePath, ...]


@dataclass(frozen=True)
class Cell:
    """NNX's GRUCell lacks the bias that PyTorch's multiplies by the reset gate, so it has no `bias_hh`."""

    path: VariablePath
    gates: tuple[_Gate, ...]
    has_state_bias: bool

    @property
    def variable_paths(self) -> list[VariablePath]:
        return [path for gate in self.gates for path in (*gate.kernels, *gate.biases)]

    @property
    def roles(self) -> tuple[str, ...]:
        return _ROLES if self.has_state_bias else _ROLES[:-1]

    def get_tensor_name(self, role: str) -> str:
        return ".".join(map(str, (*self.path, role)))

    def build_tensors(self, variables: Mapping[VariablePath, np.ndarray]) -> dict[str, np.ndarray]:
        """The tensors by role."""
        blocks: dict[str, list[np.ndarray]] = {role: [] for role in _ROLES}
        for gate in self.gates:
            biases = [variables[path] for path in gate.biases]
            arrays = *(variables[path].T for path in gate.kernels), *biases, np.zeros_like(biases[0])
            for role, array in zip(blocks, arrays, strict=False):
                blocks[role].append(array)
        return {role: np.concatenate(blocks[role]) for role in self.roles}

    def build_variables(self, tensors: Mapping[str, Any]) -> Iterator[tuple[VariablePath, Any]]:
        """The inverse of `build_tensors`, for NumPy or JAX arrays."""
        for gate in self.gates:
            yield from zip(
                gate.kernels, (tensors[role][gate.rows].T for role in ("weight_ih", "weight_hh")), strict=True
            )
            biases = [tensors[role][gate.rows] for role in ("bias_ih", "bias_hh") if role in tensors]
            yield from zip(gate.biases, biases if len(gate.biases) == 2 else [sum(biases[1:], biases[0])], strict=True)


def find_cell(module: Any, path: VariablePath, shapes: Mapping[VariablePath, tuple[int, ...]]) -> Cell | None:
    """`shapes` are those of all parameters, by the path of their module and their name."""
    if (class_name := get_stock_class_name(type(module))) not in _CELL_CLASS_NAMES:
        return None
    for input_names, state_names in _DENSE_LAYER_NAMES:
        gates, row_count = [], 0
        for names in zip(input_names.split(), state_names.split(), strict=True):
            kernels = tuple((*path, name, "kernel") for name in names)
            biases = tuple(bias for name in names if (bias := (*path, name, "bias")) in shapes)
            if not biases or any(len(shapes.get(kernel, ())) != 2 for kernel in kernels):
                break
            gates.append(_Gate(slice(row_count, row_count := row_count + shapes[kernels[0]][1]), kernels, biases))
        else:
            return Cell(path, tuple(gates), class_name != "GRUCell" or len(gates[-1].biases) == 2)
    return None
