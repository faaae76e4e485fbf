"""The sequence of kernel launches for a unit's forward and backward pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cifar_runs.fused.triton_kernels import activation as elementwise
from cifar_runs.fused.triton_kernels.activation import Activation
from cifar_runs.fused.triton_kernels.autotuning import ACTIVATION_GRADIENT, FILTER_GRADIENT, FORWARD, Autotuner
from cifar_runs.fused.triton_kernels.convolution import Convolution
from cifar_runs.fused.triton_kernels.launching import allocate_output
from cifar_runs.fused.triton_kernels.moments import TileMoments
from cifar_runs.fused.triton_kernels.tiles import get_compute_dtype, to_channels_last
from cifar_runs.fused.triton_kernels.validation import (
    validate_contiguous,
    validate_maps,
    validate_permutation,
    validate_unit,
)
from cifar_runs.fused.unit import Gradients, SavedState, Unit

STORAGE_DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16}


class TritonBackend:
    """A `KernelBackend` for a GPU, or for the CPU in Triton's interpreter. Statistics are (mean, variance)."""

    def __init__(self, precision: str, device: torch.device) -> None:
        self.precision, self.dtype, self.device = precision, STORAGE_DTYPES[precision], device
        self.autotuner = Autotuner(device)
        self.side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def compute_moments(self, x: Tensor) -> TileMoments:
        validate_unit(Unit(), x, self.dtype, self.device)
        return elementwise.compute_moments(to_channels_last(x))

    def concatenate_moments(self, first: TileMoments, second: TileMoments) -> TileMoments:
        return first.concatenate_channels(second)

    def compute_statistics(self, bn: Any, moments: TileMoments | None, count: int, update: bool) -> tuple[Tensor, ...]:
        if moments is None:
            return bn.running_mean, bn.running_var
        for name in ("running_mean", "running_var"):
            size = (moments.values.shape[1],)
            validate_contiguous(name, getattr(bn, name), size, get_compute_dtype(self.dtype), self.device)
        return moments.pool_tiles(bn if update else None).unbind()

    def forward(self, unit: Unit, x: Tensor, residual: Tensor | None) -> tuple[Tensor, TileMoments, SavedState]:
        validate_unit(unit, x, self.dtype, self.device)
        x, inverse_permutation = to_channels_last(x), None
        if residual is not None:
            batch_size, channels, height, width = unit.get_output_shape(x)
            residual_size = (batch_size, min(channels, *residual.shape[1:2]), height, width)
            validate_maps("residual", residual, residual_size, self.dtype, self.device)
            residual = to_channels_last(residual.relu() if unit.rectifies_residual else residual)
        if unit.mixing is not None:
            validate_permutation(unit.mixing.permutation)
            inverse_permutation = allocate_output((len(x),), torch.int32, self.device)
        activation = Activation.from_unit(unit, inverse_permutation)
        if unit.filters is None:
            y, moments = elementwise.compute_output(x, activation, residual, self.dtype)
            return y, moments, (None, inverse_permutation)
        is_input_ready = not _has_activation(unit) and x.dtype == self.dtype
        h = x if is_input_ready else elementwise.compute_activation(x, activation, self.dtype)
        y, moments = self.autotuner.run_pass(FORWARD, self._get_convolution(unit, x), h, _get_filters(unit), residual)
        return y, moments, (h, inverse_permutation)

    def backward(
        self, unit: Unit, x: Tensor, saved: SavedState, grad_y: Tensor, grad_addend: Tensor | None, needs_grad_x: bool
    ) -> Gradients:
        validate_unit(unit, x, self.dtype, self.device)
        validate_maps("grad_y", grad_y, unit.get_output_shape(x), self.dtype, self.device)
        if grad_addend is not None:
            validate_maps("grad_addend", grad_addend, x.shape, self.dtype, self.device)
            grad_addend = to_channels_last(grad_addend.masked_fill(x <= 0, 0) if unit.rectifies_addend else grad_addend)
        x, grad_y = to_channels_last(x), to_channels_last(grad_y).to(self.dtype)
        h, inverse_permutation = saved or (None, None)
        activation = Activation.from_unit(unit, inverse_permutation)
        grad_x = grad_weight = grad_bias = grad_filters = None
        if unit.filters is not None:
            with self._fork_side_stream():
                grad_filters = self.autotuner.run_pass(FILTER_GRADIENT, self._get_convolution(unit, x), h, grad_y)
        if needs_grad_x or unit.norm is not None:
            grad_x, grad_weight, grad_bias = self._compute_input_gradients(unit, x, activation, grad_y, grad_addend)
        if unit.filters is not None and self.side_stream is not None:
            torch.cuda.current_stream().wait_stream(self.side_stream)
        return Gradients(grad_x, grad_weight, grad_bias, grad_filters)

    def _compute_input_gradients(
        self, unit: Unit, x: Tensor, activation: Activation, grad_y: Tensor, grad_addend: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the gradients of x, of BatchNorm's weight and of its bias."""
        if unit.filters is None:
            grad_h, partial_sums = grad_y, elementwise.compute_norm_sums(grad_y, x, activation)
        else:
            grad_h, partial_sums = self.autotuner.run_pass(
                ACTIVATION_GRADIENT, self._get_convolution(unit, x), grad_y, _get_filters(unit), x, activation
            )
        if unit.norm is None:
            return elementwise.compute_input_gradient(grad_h, x, activation, None, grad_addend), None, None
        assert partial_sums is not None
        sums = partial_sums.sum(2)
        batch_sums = sums if unit.norm.uses_batch_statistics else None
        return elementwise.compute_input_gradient(grad_h, x, activation, batch_sums, grad_addend), sums[-1], sums[0]

    def _get_convolution(self, unit: Unit, x: Tensor) -> Convolution:
        assert unit.filters is not None
        return Convolution(tuple(x.shape), unit.get_output_shape(x), unit.filters.shape[2], unit.stride, self.precision)

    @contextlib.contextmanager
    def _fork_side_stream(self) -> Iterator[None]:
        """Run the block concurrently with the launches after it. `backward` joins the streams before it returns."""
        if self.side_stream is None:
            yield
            return
        self.side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side_stream):
            yield


def _has_activation(unit: Unit) -> bool:
    return unit.relu or any(operation is not None for operation in (unit.norm, unit.gain, unit.mixing))


def _get_filters(unit: Unit) -> Tensor:
    assert unit.filters is not None
    return to_channels_last(unit.filters)
