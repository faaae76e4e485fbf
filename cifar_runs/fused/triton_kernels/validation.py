"""Validates shapes, strides, dtypes, devices, indices and 32-bit offsets, which the kernels do not check."""

import math

import torch
from torch import Tensor

from cifar_runs.fused.triton_kernels.tiles import get_compute_dtype
from cifar_runs.fused.unit import Unit

# Offsets are 32-bit. The margin covers the rows of a tile that lie past the end, so that no row index wraps around.
MAX_ELEMENTS = 2**31 - 2**16


def validate_unit(unit: Unit, x: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """Raise ValueError unless the kernels can apply `unit` to `x`, with feature maps stored as `dtype`."""
    if x.ndim != 4 or x.numel() == 0:
        raise ValueError(f"x must have the shape (N, C, H, W) with no empty dimension; got {tuple(x.shape)}")
    validate_maps("x", x, x.shape, dtype, device)
    batch_size, channels = x.shape[:2]
    compute_dtype = get_compute_dtype(dtype)
    if unit.norm is not None:
        mean, variance = unit.norm.statistics
        vectors = {"mean": mean, "variance": variance, "weight": unit.norm.weight, "bias": unit.norm.bias}
        for name, vector in vectors.items():
            validate_contiguous(f"BatchNorm's {name}", vector, (channels,), compute_dtype, device)
    elif unit.noise is not None:
        raise ValueError("noise scales the normalised value, so it needs a norm")
    for name, factor in (("noise", unit.noise), ("gain", unit.gain)):
        if factor is not None:
            validate_contiguous(name, factor, (batch_size, channels), compute_dtype, device)
    if unit.mixing is not None:
        validate_contiguous("a", unit.mixing.a, (batch_size,), compute_dtype, device)
        validate_contiguous("b", unit.mixing.b, (batch_size,), compute_dtype, device)
        validate_contiguous("permutation", unit.mixing.permutation, (batch_size,), torch.int64, device)
    if unit.stride < 1 or (unit.stride > 1 and unit.filters is None):
        raise ValueError(f"stride must be at least 1, and a stride above 1 needs filters; got {unit.stride}")
    if unit.filters is not None:
        _validate_filters(unit.filters, channels, compute_dtype, device)
        validate_size("y", unit.get_output_shape(x))


def validate_permutation(permutation: Tensor) -> None:
    """Values cannot be read during a graph capture. A captured step takes its permutations from NumPy's generator."""
    if permutation.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    indices = permutation.tolist()
    if sorted(indices) != list(range(len(indices))):
        raise ValueError(f"permutation must hold each index from 0 to {len(indices) - 1} once; got {permutation}")


def validate_maps(name: str, maps: Tensor, size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """In bf16, the images and the outputs of unfused layers may be float32."""
    is_supported_dtype = maps.dtype in (dtype, get_compute_dtype(dtype))
    if maps.shape != size or not is_supported_dtype or maps.device != device:
        raise ValueError(f"{name} must be {dtype} {tuple(size)} on {device}; got {_describe_tensor(maps)}")
    validate_size(name, size)


def validate_contiguous(
    name: str, tensor: Tensor, size: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape != size or tensor.dtype != dtype or tensor.device != device or not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous {dtype} {size} on {device}; got {_describe_tensor(tensor)}")


def validate_size(name: str, size: tuple[int, ...]) -> None:
    if math.prod(size) > MAX_ELEMENTS:
        raise ValueError(f"{name} has the shape {tuple(size)}; 32-bit offsets allow {MAX_ELEMENTS:,} elements")


def _validate_filters(filters: Tensor, channels: int, dtype: torch.dtype, device: torch.device) -> None:
    is_supported_shape = filters.shape[1:] in ((channels, 1, 1), (channels, 3, 3)) and filters.numel() > 0
    if not is_supported_shape or filters.dtype != dtype or filters.device != device:
        raise ValueError(
            f"filters must be {dtype}, 1×1 or 3×3, with {channels} input channels, on {device}; "
            f"got {_describe_tensor(filters)}"
        )
    validate_size("filters", filters.shape)


def _describe_tensor(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
