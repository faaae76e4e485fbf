"""The CPU backend of the fused unit: passes tensors to the Numba kernels as NumPy views."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cifar_runs.fused.kernels import calls
from cifar_runs.fused.kernels.batchnorm import Norm
from cifar_runs.fused.kernels.maps import Mixing
from cifar_runs.fused.unit import Gradients, SavedState, Unit


class NumbaBackend:
    """A `KernelBackend` for float32 and float64. Moments and statistics are float64 arrays of shape (2, C)."""

    def compute_moments(self, x: Tensor) -> np.ndarray:
        return calls.compute_moments(_to_array(x))

    def concatenate_moments(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.concatenate((first, second), 1)

    def compute_statistics(self, bn: Any, moments: np.ndarray | None, count: int, update: bool) -> np.ndarray:
        running_mean, running_variance = bn.running_mean.numpy(), bn.running_var.numpy()
        if moments is None:
            return np.array([running_mean, running_variance], np.float64)
        if update:
            running_mean += bn.momentum * (moments[0] - running_mean)
            running_variance += bn.momentum * (moments[1] * (count / (count - 1)) - running_variance)
        return moments

    def forward(self, unit: Unit, x: Tensor, residual: Tensor | None) -> tuple[Tensor, np.ndarray, SavedState]:
        residual_array = None if residual is None else _to_array(residual)
        arrays = _convert_unit(unit), _to_array(x)
        y, moments = calls.forward(*arrays, residual_array)
        return _to_tensor(y), moments, arrays

    def backward(
        self, unit: Unit, x: Tensor, saved: SavedState, grad_y: Tensor, grad_addend: Tensor | None, needs_grad_x: bool
    ) -> Gradients:
        addend_array = None if grad_addend is None else _to_array(grad_addend)
        array_unit, x_array = saved or (_convert_unit(unit), _to_array(x))
        grad_x, *parameter_gradients = calls.backward(
            array_unit, x_array, _to_array(grad_y), addend_array, needs_grad_x, is_validated=saved is not None
        )
        return Gradients(
            None if grad_x is None else _to_tensor(grad_x),
            *(None if gradient is None else torch.from_numpy(gradient) for gradient in parameter_gradients),
        )


def _convert_unit(unit: Unit) -> calls.Unit:
    norm = mixing = None
    if unit.norm is not None:
        statistics, weight, bias, eps, uses_batch_statistics = unit.norm
        norm = Norm(statistics, weight.numpy(force=True), bias.numpy(force=True), eps, uses_batch_statistics)
    if unit.mixing is not None:
        mixing = Mixing(*(draw.numpy() for draw in unit.mixing))
    return calls.Unit(
        norm,
        None if unit.noise is None else unit.noise.numpy(),
        unit.relu,
        None if unit.gain is None else unit.gain.numpy(),
        mixing,
        None if unit.filters is None else unit.filters.numpy(force=True),
        unit.stride,
        unit.rectifies_residual,
        unit.rectifies_addend,
    )


def _to_array(tensor: Tensor) -> np.ndarray:
    """Return a tensor (N, C, H, W) as an array (N, H, W, C). It is copied only if its channel stride is not 1."""
    if tensor.stride(1) != 1:
        tensor = tensor.detach().contiguous(memory_format=torch.channels_last)
    return tensor.numpy(force=True).transpose(0, 2, 3, 1)


def _to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.transpose(0, 3, 1, 2))
