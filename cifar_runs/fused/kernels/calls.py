"""The Python interface to the kernels. Validates shapes, strides, dtypes and indices, which the kernels do not check.

Feature maps are NumPy arrays (N, H, W, C) with a contiguous channel axis. Filters have the shape (K, C, height, width).
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cifar_runs.fused.kernels import passes
from cifar_runs.fused.kernels.batchnorm import Norm
from cifar_runs.fused.kernels.compiling import get_compiled_kernel, synchronize_thread_count
from cifar_runs.fused.kernels.maps import Activation, Mixing
from cifar_runs.fused.kernels.plans import allocate_aligned, get_workspace

Array = np.ndarray

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
_INT64 = np.dtype(np.int64)
_MAX_FILTER_GRADIENT_BYTES = 2**31  # each thread has an accumulator, so very wide layers use fewer threads


class Unit(NamedTuple):
    """y = convolve(mix(gain * relu(norm(x)))), where each operation is optional."""

    norm: Norm | None = None
    noise: Array | None = None  # (N, C): NCMN-0's factor on the normalised value; x's gradient treats it as 1
    relu: bool = False
    gain: Array | None = None  # (N, C)
    mixing: Mixing | None = None
    filters: Array | None = None  # 1×1 or 3×3, applied with "same" padding
    stride: int = 1
    rectifies_residual: bool = False  # apply a ReLU to the residual
    rectifies_addend: bool = False  # backpropagate `dx_addend` through the unit's ReLU


class Gradients(NamedTuple):
    """The gradients of a unit's input and parameters; None for those that it lacks or that were not requested."""

    x: Array | None
    weight: Array | None  # the norm's
    bias: Array | None
    filters: Array | None


def forward(unit: Unit, x: Array, residual: Array | None = None) -> tuple[Array, Array]:
    """Return y + residual, and its moments for a `Norm`. A `residual` with fewer channels is zero-padded."""
    _validate_unit(unit, x)
    y = allocate_aligned(get_output_shape(unit, x), x.dtype)
    if residual is not None:
        _validate_feature_maps("residual", residual, (*y.shape[:3], min(y.shape[3], residual.shape[-1])), x.dtype)
    return y, _run_forward(unit, x, residual, y)


def compute_moments(x: Array) -> Array:
    """Return the per-channel mean and variance of feature maps that `forward` did not produce."""
    _validate_unit(Unit(), x)
    return _run_forward(Unit(), x, None, x[:0])


def backward(
    unit: Unit, x: Array, dy: Array, dx_addend: Array | None = None, needs_dx: bool = True, is_validated: bool = False
) -> Gradients:
    """Return the gradients, with `dx_addend` added to dx. With a norm, dx is computed regardless of `needs_dx`.

    `is_validated` states that `forward` has accepted this `unit` and this `x`.
    """
    if not is_validated:
        _validate_unit(unit, x)
    _validate_feature_maps("dy", dy, get_output_shape(unit, x), x.dtype)
    if dx_addend is not None:
        _validate_feature_maps("dx_addend", dx_addend, x.shape, x.dtype)
    placeholders = _get_placeholders(x.shape[3], x.dtype)
    subsampling = _get_subsampling(unit)
    channels = x.shape[3]
    dx = allocate_aligned(x.shape, x.dtype) if needs_dx or unit.norm is not None else placeholders.maps
    if subsampling > 1 and len(dx):
        dx[...] = 0 if dx_addend is None else dx_addend
    filters = placeholders.maps if unit.filters is None else unit.filters
    unmixing = placeholders.mixing
    if unit.mixing is not None:  # eq. 2 of the paper
        inverse = unit.mixing.permutation.argsort()
        unmixing = Mixing(unit.mixing.a, unit.mixing.b[inverse], inverse)
    d_filters = np.empty((len(filters), *filters.shape[2:], channels), x.dtype)
    d_norm = np.empty((2, 0 if unit.norm is None else channels), x.dtype)
    get_compiled_kernel(passes.backward, x.dtype)(
        *_prepare_arguments(unit, x, backward=True),
        unmixing,
        filters.swapaxes(0, 1) if len(dx) else placeholders.maps,
        dy,
        placeholders.maps if dx_addend is None else dx_addend,
        dx,
        d_filters,
        d_norm,
        subsampling,
    )
    d_weight, d_bias = (None, None) if unit.norm is None else d_norm
    filter_gradient = d_filters.transpose(0, 3, 1, 2) if len(filters) else None
    return Gradients(dx if len(dx) else None, d_weight, d_bias, filter_gradient)


def generate_random(seed: int, start: int, count: int, normal: bool) -> Array:
    """Return `count` float32 samples of N(0, 1) or U[0, 1), generated from at most `count` counters from `start` on."""
    pairs = allocate_aligned((2, (count + 1) // 2), _FLOAT32)
    synchronize_thread_count()
    get_compiled_kernel(passes.fill_random, _FLOAT32)(np.uint64(seed), start, normal, *pairs)
    return pairs.reshape(-1)[:count]


class _Placeholders(NamedTuple):
    """Identity or empty arguments that replace a unit's None fields, so that all units share one signature."""

    norm: Norm
    factor: Array
    mixing: Mixing
    maps: Array


@functools.cache
def _get_placeholders(channels: int, dtype: np.dtype) -> _Placeholders:
    zeros, ones = np.zeros(channels, dtype), np.ones(channels, dtype)
    norm = Norm(np.array([zeros, ones], _FLOAT64), ones, zeros, 0.0, False)
    mixing = Mixing(zeros[:0], zeros[:0], np.empty(0, _INT64))
    return _Placeholders(norm, ones[None], mixing, np.empty((0,) * 4, dtype))


def _run_forward(unit: Unit, x: Array, residual: Array | None, y: Array) -> Array:
    placeholders = _get_placeholders(x.shape[3], x.dtype)
    subsampling = _get_subsampling(unit)
    moments = np.empty((2, y.shape[3]))
    plan, buffers, u, sums, x, norm, activation = _prepare_arguments(unit, x, backward=False)
    get_compiled_kernel(passes.forward, x.dtype)(
        *(plan, buffers, u, sums, x[:, ::subsampling, ::subsampling], norm, activation),
        placeholders.mixing if unit.mixing is None else unit.mixing,
        placeholders.maps if unit.filters is None else unit.filters,
        placeholders.maps if residual is None else residual,
        y,
        moments,
    )
    return moments


def _prepare_arguments(unit: Unit, x: Array, backward: bool) -> tuple[Any, ...]:
    """Return the leading arguments that `passes.forward` and `passes.backward` have in common."""
    placeholders = _get_placeholders(x.shape[3], x.dtype)
    subsampling = _get_subsampling(unit)
    thread_count = min(synchronize_thread_count(), len(x))
    out_channels, kernel_size = x.shape[3], 0
    if unit.filters is not None:
        out_channels, _, kernel_size, _ = unit.filters.shape
        if backward:
            thread_count = max(1, min(thread_count, _MAX_FILTER_GRADIENT_BYTES // (4 * unit.filters.nbytes)))
    shape, stride = x[:, ::subsampling, ::subsampling].shape, unit.stride // subsampling
    plan, buffers, u, sums, affine = get_workspace(
        shape, x.dtype, out_channels, kernel_size, stride, thread_count, backward
    )
    noise = placeholders.factor if unit.noise is None else unit.noise
    gain = placeholders.factor if unit.gain is None else unit.gain
    rectifies_shortcut = unit.rectifies_addend if backward else unit.rectifies_residual
    activation = Activation(affine, noise, gain, 0.0 if unit.relu else -math.inf, rectifies_shortcut)
    return plan, buffers, u, sums, x, placeholders.norm if unit.norm is None else unit.norm, activation


def get_output_shape(unit: Unit, x: Array) -> tuple[int, ...]:
    batch_size, height, width, channels = x.shape
    channels = channels if unit.filters is None else len(unit.filters)
    return batch_size, (height - 1) // unit.stride + 1, (width - 1) // unit.stride + 1, channels


def _get_subsampling(unit: Unit) -> int:
    """Return the step for slicing x's rows and columns: a strided 1×1 convolution runs with stride 1 on that slice."""
    return unit.stride if unit.filters is not None and unit.filters.shape[2] == 1 else 1


def _validate_unit(unit: Unit, x: Array) -> None:
    if x.dtype not in (_FLOAT32, _FLOAT64) or x.ndim != 4 or not x.size:
        raise ValueError(f"x must be a non-empty float32 or float64 array (N, H, W, C); got {x.dtype} {x.shape}")
    _validate_feature_maps("x", x, x.shape, x.dtype)
    batch_size, channels = len(x), x.shape[3]
    if unit.norm is not None:
        _validate_contiguous("norm.moments", unit.norm.moments, (2, channels), _FLOAT64)
        _validate_contiguous("norm.weight", unit.norm.weight, (channels,), x.dtype)
        _validate_contiguous("norm.bias", unit.norm.bias, (channels,), x.dtype)
    for name, factor in (("noise", unit.noise), ("gain", unit.gain)):
        if factor is not None:
            _validate_contiguous(name, factor, (batch_size, channels), x.dtype)
    if unit.mixing is not None:
        _validate_contiguous("mixing.a", unit.mixing.a, (batch_size,), x.dtype)
        _validate_contiguous("mixing.b", unit.mixing.b, (batch_size,), x.dtype)
        _validate_contiguous("mixing.permutation", unit.mixing.permutation, (batch_size,), _INT64)
        if sorted(unit.mixing.permutation.tolist()) != list(range(batch_size)):
            raise ValueError(
                f"mixing.permutation must be a permutation of range({batch_size}); got {unit.mixing.permutation}"
            )
    if unit.filters is not None:
        supported_shapes = ((channels, 1, 1), (channels, 3, 3))
        if unit.filters.shape[1:] not in supported_shapes or not len(unit.filters) or unit.filters.dtype != x.dtype:
            raise ValueError(
                f"filters must be {x.dtype}, 1×1 or 3×3, with {channels} input channels; "
                f"got {unit.filters.dtype} {unit.filters.shape}"
            )
    if unit.rectifies_addend and (unit.norm is not None or not unit.relu or _get_subsampling(unit) > 1):
        raise ValueError("rectifies_addend needs a unit that starts with a ReLU, and no strided 1×1 filters")
    if unit.stride < 1 or (unit.stride > 1 and unit.filters is None):
        raise ValueError(f"stride must be at least 1, and exactly 1 without filters; got {unit.stride}")


def _validate_feature_maps(name: str, maps: Array, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if maps.shape != shape or maps.dtype != dtype or (shape[3] > 1 and maps.strides[3] != maps.itemsize):
        raise ValueError(
            f"{name} must be {dtype} {shape} with contiguous channels; "
            f"got {maps.dtype} {maps.shape}, strides {maps.strides}"
        )


def _validate_contiguous(name: str, array: Array, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
        raise ValueError(f"{name} must be contiguous {dtype} {shape}; got {array.dtype} {array.shape}")
