"""The elementwise part of a unit, h = mix(gain * relu(batch_norm(x))), and its gradient."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cifar_runs.fused.triton_kernels.launching import allocate_output, launch_kernel
from cifar_runs.fused.triton_kernels.moments import TileMoments, store_moments
from cifar_runs.fused.triton_kernels.tiles import (
    MapShape,
    get_compute_dtype,
    get_triton_dtype,
    load_tile,
    store_partial,
    store_tile,
)
from cifar_runs.fused.unit import Unit

_TILE_ELEMENTS = 2048
_MAX_TILE_CHANNELS = 64


class Activation(NamedTuple):
    """A unit's elementwise operations, as a kernel argument. The code for a field that is None is not compiled."""

    mean: Any = None
    variance: Any = None
    weight: Any = None
    bias: Any = None
    eps: Any = None
    noise: Any = None
    relu: Any = tl.constexpr(False)
    gain: Any = None
    a: Any = None
    b: Any = None
    permutation: Any = None
    inverse_permutation: Any = None  # written by the forward kernel, and read by the backward kernel

    @classmethod
    def from_unit(cls, unit: Unit, inverse_permutation: Tensor | None) -> "Activation":
        activation = cls(noise=unit.noise, relu=tl.constexpr(unit.relu), gain=unit.gain)
        if unit.norm is not None:
            (mean, variance), weight, bias, eps, _ = unit.norm
            # As a run-time argument, eps would be rounded to float32.
            activation = activation._replace(
                mean=mean, variance=variance, weight=weight.detach(), bias=bias.detach(), eps=tl.constexpr(eps)
            )
        if unit.mixing is not None:
            activation = activation._replace(**unit.mixing._asdict(), inverse_permutation=inverse_permutation)
        return activation


def compute_activation(x: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    """Return h, stored as `dtype`."""
    h = allocate_output(x.shape, dtype, x.device)
    grid, options = _get_tiling(x)
    launch_kernel(_activation_kernel, grid, x, h, None, None, None, activation, **options)
    return h


def compute_output(
    x: Tensor, activation: Activation, residual: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, TileMoments]:
    """Return h + residual and its moments, where no Triton convolution follows the activation."""
    y = allocate_output(x.shape, dtype, x.device)
    grid, options = _get_tiling(x)
    moments = TileMoments.allocate_for(y, options["BLOCK_ROWS"])
    launch_kernel(
        _activation_kernel, grid, x, y, moments.values, *get_residual_arguments(residual), activation, **options
    )
    return y, moments


def compute_moments(x: Tensor) -> TileMoments:
    grid, options = _get_tiling(x)
    moments = TileMoments.allocate_for(x, options["BLOCK_ROWS"])
    launch_kernel(_activation_kernel, grid, x, None, moments.values, None, None, Activation(), **options)
    return moments


def compute_norm_sums(grad_h: Tensor, x: Tensor, activation: Activation) -> Tensor | None:
    """Return BatchNorm's gradient sums for each tile, where no Triton convolution produced `grad_h`."""
    grid, options = _get_tiling(x)
    partial_sums = allocate_norm_sums(x, activation, grid[0])
    if partial_sums is not None:
        launch_kernel(_norm_sums_kernel, grid, grad_h, x, partial_sums, activation, **options)
    return partial_sums


def compute_input_gradient(
    grad_h: Tensor, x: Tensor, activation: Activation, norm_sums: Tensor | None, grad_addend: Tensor | None
) -> Tensor:
    """Return the gradient of x plus `grad_addend`. It flows through the batch statistics if `norm_sums` is given."""
    grad_x = allocate_output(x.shape, x.dtype, x.device)
    grid, options = _get_tiling(x)
    launch_kernel(_input_gradient_kernel, grid, grad_h, x, grad_addend, grad_x, norm_sums, activation, **options)
    return grad_x


def allocate_norm_sums(x: Tensor, activation: Activation, tile_count: int) -> Tensor | None:
    """Return the output of `store_norm_sums`, or None for an activation without BatchNorm."""
    if activation.mean is None:
        return None
    size = (2 if activation.noise is None else 3, x.shape[1], tile_count)
    return allocate_output(size, get_compute_dtype(x.dtype), x.device)


def get_residual_arguments(residual: Tensor | None) -> tuple[Tensor | None, MapShape | None]:
    return residual, None if residual is None else MapShape.from_size(residual.shape)


def _get_tiling(x: Tensor) -> tuple[tuple[int, int], dict[str, Any]]:
    """Return the grid of an elementwise kernel on `x`, and the arguments that all such kernels share."""
    shape, channels = MapShape.from_size(x.shape), x.shape[1]
    block_channels = min(triton.next_power_of_2(channels), _MAX_TILE_CHANNELS)
    block_rows = _TILE_ELEMENTS // block_channels
    options = {
        "shape": shape,
        "DTYPE": get_triton_dtype(get_compute_dtype(x.dtype)),
        "BLOCK_ROWS": block_rows,
        "BLOCK_CHANNELS": block_channels,
    }
    return (triton.cdiv(shape.row_count, block_rows), triton.cdiv(channels, block_channels)), options


@triton.jit
def _get_sample(row: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """Return each row's sample; a scalar if no tile spans two samples, which makes the per-sample loads scalar."""
    pixel_count: tl.constexpr = shape.height * shape.width
    if pixel_count % row.shape[0] == 0:
        sample = tl.program_id(0) * row.shape[0] // pixel_count
    else:
        sample = tl.minimum(row, shape.row_count - 1) // pixel_count
    return sample


@triton.jit
def _load_partner(permutation: tl.tensor, sample: tl.tensor, row: tl.tensor, shape: tl.tuple) -> tuple[tl.tensor, ...]:
    """Return the partner of `sample`, and the partner's rows that match `row`. A row out of range stays so."""
    partner = tl.load(permutation + sample).to(tl.int32)
    return partner, tl.where(row < shape.row_count, row + (partner - sample) * (shape.height * shape.width), row)


@triton.jit
def _load_activation(
    x: tl.tensor,
    sample: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    activation: tl.tuple,
    shape: tl.tuple,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the tile's normalised value, BatchNorm's slope, NCMN-0's noise, the ReLU's input, and the gain."""
    channels = shape.channel_groups * shape.alignment
    mask = channel < channels
    normalized = load_tile(x, row, channel, shape).to(DTYPE)
    relu_input, slope, noise, gain = normalized, 1.0, 1.0, 1.0
    if activation.mean is not None:
        variance = tl.load(activation.variance + channel, mask, 1.0) + activation.eps
        # In float32, `sqrt` and `/` are approximate.
        inverse_std = 1 / tl.sqrt(variance) if DTYPE.is_fp64() else tl.div_rn(1.0, tl.sqrt_rn(variance))
        normalized = (normalized - tl.load(activation.mean + channel, mask, 0.0)) * inverse_std
        weight = tl.load(activation.weight + channel, mask, 0.0)
        slope = weight * inverse_std
        if activation.noise is not None:
            noise = tl.load(activation.noise + sample * channels + channel, mask, 0.0)
        relu_input = normalized * noise * weight + tl.load(activation.bias + channel, mask, 0.0)
    if activation.gain is not None:
        gain = tl.load(activation.gain + sample * channels + channel, mask, 0.0)
    return normalized, slope, noise, relu_input, gain


@triton.jit
def _mask_by_relu(value: tl.tensor, relu_input: tl.tensor, activation: tl.tuple) -> tl.tensor:
    """A NaN input passes the value, as in PyTorch."""
    return tl.where(relu_input <= 0, 0.0, value) if activation.relu else value


@triton.jit
def store_output(
    y: tl.tensor,
    moments: tl.tensor,
    residual: tl.tensor,
    residual_shape: tl.tuple,
    tile: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    shape: tl.tuple,
) -> None:
    """The epilogue of a unit: add the residual, store y, and store the moments of the stored values."""
    if residual is not None:
        tile += load_tile(residual, row, channel, residual_shape).to(tile.dtype)
    if y is not None:
        rounded = tile.to(y.dtype.element_ty)
        store_tile(y, rounded, row, channel, shape)
        tile = rounded.to(tile.dtype)
    if moments is not None:
        store_moments(moments, tile, row, channel, shape)


@triton.jit
def _activation_kernel(
    x: tl.tensor,
    y: tl.tensor,
    moments: tl.tensor,
    residual: tl.tensor,
    residual_shape: tl.tuple,
    activation: tl.tuple,
    shape: tl.tuple,
    DTYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    sample = _get_sample(row, shape)
    _, _, _, relu_input, gain = _load_activation(x, sample, row, channel, activation, shape, DTYPE)
    h = gain * _mask_by_relu(relu_input, relu_input, activation)
    if activation.permutation is not None:
        partner, partner_row = _load_partner(activation.permutation, sample, row, shape)
        _, _, _, relu_input, gain = _load_activation(x, partner, partner_row, channel, activation, shape, DTYPE)
        partner_h = gain * _mask_by_relu(relu_input, relu_input, activation)
        h = h + tl.load(activation.a + sample) * h + tl.load(activation.b + sample) * partner_h
        tl.store(activation.inverse_permutation + partner, sample)  # a sample's tiles all store the same value
    store_output(y, moments, residual, residual_shape, h, row, channel, shape)


@triton.jit
def store_norm_sums(
    partial_sums: tl.tensor,
    grad_h: tl.tensor,
    x: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    activation: tl.tuple,
    shape: tl.tuple,
) -> None:
    """Store the tile's Σ g, Σ g·normalized and, under NCMN-0, Σ g·normalized·noise; g is BatchNorm's output gradient.

    Mixing is linear, so each element of `grad_h` adds a term for its own sample and one for its partner. The sums
    therefore need no other tile of `grad_h`.
    """
    sample = _get_sample(row, shape)
    dtype: tl.constexpr = grad_h.dtype
    normalized, _, noise, relu_input, gain = _load_activation(x, sample, row, channel, activation, shape, dtype)
    grad_h = tl.where(row < shape.row_count, grad_h, 0.0)
    gradient = _mask_by_relu(gain * grad_h, relu_input, activation)
    if activation.permutation is not None:
        gradient += gradient * tl.load(activation.a + sample)
    weighted = gradient * normalized
    noisy = weighted * noise
    if activation.permutation is not None:
        partner, partner_row = _load_partner(activation.permutation, sample, row, shape)
        normalized, _, noise, relu_input, gain = _load_activation(
            x, partner, partner_row, channel, activation, shape, dtype
        )
        partner_term = _mask_by_relu(gain * grad_h, relu_input, activation) * tl.load(activation.b + sample)
        gradient += partner_term
        weighted += partner_term * normalized
        noisy += partner_term * normalized * noise
    store_partial(partial_sums, 0, tl.sum(gradient, 0), channel, shape)
    store_partial(partial_sums, 1, tl.sum(weighted, 0), channel, shape)
    if activation.noise is not None:
        store_partial(partial_sums, 2, tl.sum(noisy, 0), channel, shape)


@triton.jit
def _norm_sums_kernel(
    grad_h: tl.tensor,
    x: tl.tensor,
    partial_sums: tl.tensor,
    activation: tl.tuple,
    shape: tl.tuple,
    DTYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    store_norm_sums(partial_sums, load_tile(grad_h, row, channel, shape).to(DTYPE), x, row, channel, activation, shape)


@triton.jit
def _input_gradient_kernel(
    grad_h: tl.tensor,
    x: tl.tensor,
    grad_addend: tl.tensor,
    grad_x: tl.tensor,
    norm_sums: tl.tensor,
    activation: tl.tuple,
    shape: tl.tuple,
    DTYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    gradient = load_tile(grad_h, row, channel, shape).to(DTYPE)
    sample = _get_sample(row, shape)
    if activation.permutation is not None:  # eq. 2 of the MixFeat paper
        partner, partner_row = _load_partner(activation.inverse_permutation, sample, row, shape)
        a, b = tl.load(activation.a + sample), tl.load(activation.b + partner)
        gradient = gradient + a * gradient + b * load_tile(grad_h, partner_row, channel, shape).to(DTYPE)
    normalized, slope, _, relu_input, gain = _load_activation(x, sample, row, channel, activation, shape, DTYPE)
    gradient = _mask_by_relu(gain * gradient, relu_input, activation)
    if norm_sums is not None:
        channels = shape.channel_groups * shape.alignment
        gradient_mean = tl.load(norm_sums + channel, channel < channels, 0.0) / shape.row_count
        weighted_mean = tl.load(norm_sums + channels + channel, channel < channels, 0.0) / shape.row_count
        gradient = gradient - gradient_mean - normalized * weighted_mean
    gradient *= slope
    if grad_addend is not None:
        gradient += load_tile(grad_addend, row, channel, shape).to(DTYPE)
    store_tile(grad_x, gradient, row, channel, shape)
