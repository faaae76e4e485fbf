"""Spectral normalisation. PyTorch stores both vectors of the power iteration, u and v, where Chainer stores only u."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from parity_tests.backends.records import TensorInfo


class DerivedVector(NamedTuple):
    """A layer's v, with the names of the tensors from which it is computed."""

    name: str
    weight_name: str
    u_name: str
    row_axis: int

    def compute_values(self, arrays: Mapping[str, np.ndarray], iterate: bool = True) -> np.ndarray:
        """A v in the direction of Wᵀu. PyTorch takes σ = uᵀWv at inference, and in training normalises v first.

        With `iterate`, v is scaled so that this σ is the one that a power iteration from u gives, as in Chainer.
        Otherwise σ is that of unit vectors, as PyTorch's own training leaves them.
        """
        u = arrays[self.u_name].astype(np.float64).ravel()
        matrix = reshape_to_matrix(arrays[self.weight_name], self.row_axis)
        v = u @ matrix
        if not (norm := np.linalg.norm(v)):
            return v
        sigma = np.linalg.norm(matrix @ v) / norm if iterate else norm / np.linalg.norm(u)
        return sigma / norm**2 * v


def reshape_to_matrix(weight: np.ndarray, row_axis: int) -> np.ndarray:
    return np.moveaxis(weight, row_axis, 0).reshape(weight.shape[row_axis], -1).astype(np.float64)


def find_derived_vectors(tensors: Mapping[str, TensorInfo], paired_names: Collection[str]) -> list[DerivedVector]:
    """Each v that is not in `paired_names`, while its layer's weight and u are."""
    layers = {tensor.layer: tensor for tensor in tensors.values() if tensor.role == "v"}
    if not layers:
        return []
    paired = {(tensor.layer, tensor.role): tensor for name, tensor in tensors.items() if name in paired_names}
    vectors = []
    for layer, v in layers.items():
        weight, u = paired.get((layer, "weight")), paired.get((layer, "u"))
        if v.name in paired_names or weight is None or u is None or len(u.shape) != 1:
            continue
        if u.shape[0] in weight.shape[:2] and v.shape == (np.prod(weight.shape) // u.shape[0],):
            row_axis = next(axis for axis in (v.row_axis, 0, 1) if weight.shape[axis] == u.shape[0])
            vectors.append(DerivedVector(v.name, weight.name, u.name, row_axis))
    return vectors
