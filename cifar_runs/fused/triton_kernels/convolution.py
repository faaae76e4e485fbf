"""The three passes of a convolution with "same" padding, each as an implicit matrix product.

Filters are channels-last, so their memory is (K, size, size, C). A *tap* is one of a filter's size² positions.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cifar_runs.fused.triton_kernels.activation import (
    Activation,
    allocate_norm_sums,
    get_residual_arguments,
    store_norm_sums,
    store_output,
)
from cifar_runs.fused.triton_kernels.launching import IS_INTERPRETED, allocate_output, launch_kernel
from cifar_runs.fused.triton_kernels.moments import TileMoments
from cifar_runs.fused.triton_kernels.tiles import MapShape, get_compute_dtype, get_triton_dtype, store_tile

# `tf32x3` splits each float32 operand into two TF32 values, which gives float32's accuracy on the tensor cores.
_DOT_PRECISIONS = {"fp64": "ieee", "fp32": "tf32x3", "tf32": "tf32", "bf16": "tf32"}
MIN_BLOCK = 16  # of each dimension of `tl.dot`


class Convolution(NamedTuple):
    """A layer's shapes, as (N, C, H, W) and (N, K, H', W'), and the precision of its products."""

    input_size: tuple[int, ...]
    output_size: tuple[int, ...]
    filter_size: int
    stride: int
    precision: str


class BlockConfig(NamedTuple):
    """A program computes a tile of `rows` × `columns`, in steps of `depth` along the reduction axis."""

    rows: int
    columns: int
    depth: int
    num_warps: int = 4
    num_stages: int = 3
    unroll: int = 1  # for the forward pass and the input gradient
    split_rows: int = 0  # for the filter gradient: the pixels that one program sums
    swap_operands: bool = False  # for the filter gradient: transpose `grad_y` instead of the patches


def run_convolution(
    conv: Convolution, h: Tensor, filters: Tensor, residual: Tensor | None, config: BlockConfig
) -> tuple[Tensor, TileMoments]:
    """Return y = conv(h) + residual, and its moments."""
    y = allocate_output(conv.output_size, h.dtype, h.device)
    moments = TileMoments.allocate_for(y, config.rows)
    grid, options = _get_tiling(conv, h, y, config)
    launch_kernel(
        _convolution_kernel, grid, h, filters, y, moments.values, *get_residual_arguments(residual), **options
    )
    return y, moments


def compute_activation_gradient(
    conv: Convolution, grad_y: Tensor, filters: Tensor, x: Tensor, activation: Activation, config: BlockConfig
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of the convolution's input h and, for each tile, the gradient sums of any BatchNorm."""
    grad_h = allocate_output(conv.input_size, grad_y.dtype, grad_y.device)
    grid, options = _get_tiling(conv, grad_y, grad_h, config)
    partial_sums = allocate_norm_sums(x, activation, grid[0])
    epilogue = (None, None, None) if partial_sums is None else (partial_sums, x, activation)
    launch_kernel(_activation_gradient_kernel, grid, grad_y, filters, grad_h, *epilogue, **options)
    return grad_h, partial_sums


def compute_filter_gradient(conv: Convolution, h: Tensor, grad_y: Tensor, config: BlockConfig) -> Tensor:
    """Return the gradient of the filters. Each split of the pixels gives a partial result, and those are summed."""
    output_shape, size = MapShape.from_size(conv.output_size), conv.filter_size
    in_channels, out_channels = conv.input_size[1], conv.output_size[1]
    split_count = triton.cdiv(output_shape.row_count, config.split_rows)
    partials = allocate_output(
        (split_count, out_channels, size, size, in_channels), get_compute_dtype(h.dtype), h.device
    )
    launch_kernel(
        _filter_gradient_kernel,
        (split_count, triton.cdiv(size * size * in_channels, config.rows), triton.cdiv(out_channels, config.columns)),
        h,
        grad_y,
        partials,
        MapShape.from_size(conv.input_size),
        output_shape,
        _Product.from_config(conv, h.dtype, config, step_count=triton.cdiv(config.split_rows, config.depth)),
        config.swap_operands,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    return partials.sum(0).permute(0, 3, 1, 2)


class _Product(NamedTuple):
    """The compile-time constants of a matrix product, as a kernel argument."""

    filter_size: Any
    stride: Any
    rows: Any
    columns: Any
    depth: Any
    unroll: Any
    step_count: Any
    steps_per_tap: Any  # 0 if a step spans several taps
    precision: Any
    operand_dtype: Any
    accumulator_dtype: Any

    @classmethod
    def from_config(
        cls, conv: Convolution, dtype: torch.dtype, config: BlockConfig, step_count: int, steps_per_tap: int = 0
    ) -> "_Product":
        accumulator_dtype = get_triton_dtype(get_compute_dtype(dtype))
        # The interpreter cannot multiply bfloat16. The products of the same values in float32 are equal.
        operand_dtype = accumulator_dtype if IS_INTERPRETED else get_triton_dtype(dtype)
        values = (
            *(conv.filter_size, conv.stride, config.rows, config.columns, config.depth, config.unroll),
            *(step_count, steps_per_tap, _DOT_PRECISIONS[conv.precision], operand_dtype, accumulator_dtype),
        )
        return cls(*map(tl.constexpr, values))


def _get_tiling(
    conv: Convolution, source: Tensor, result: Tensor, config: BlockConfig
) -> tuple[tuple[int, int], dict[str, Any]]:
    """Return the grid of a kernel that convolves `source` into `result`, and the arguments of `_multiply_patches`."""
    source_channels, tap_count = source.shape[1], conv.filter_size**2
    steps_per_tap = triton.cdiv(source_channels, config.depth) if source_channels >= config.depth else 0
    step_count = tap_count * steps_per_tap or triton.cdiv(tap_count * source_channels, config.depth)
    shape = MapShape.from_size(result.shape)
    options = {
        "source_shape": MapShape.from_size(source.shape),
        "shape": shape,
        "product": _Product.from_config(conv, source.dtype, config, step_count, steps_per_tap),
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }
    return (triton.cdiv(shape.row_count, config.rows), triton.cdiv(result.shape[1], config.columns)), options


@triton.jit
def _multiply_patches(
    source: tl.tensor,
    filters: tl.tensor,
    source_shape: tl.tuple,
    shape: tl.tuple,
    product: tl.tuple,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return this program's tile of the convolution of `source`, or of its transpose, with its rows and columns.

    The reduction axis is (tap, channel of `source`).
    """
    row = tl.program_id(0) * product.rows + tl.arange(0, product.rows)[:, None]
    column = tl.program_id(1) * product.columns + tl.arange(0, product.columns)[None, :]
    sample, y, x = row // (shape.height * shape.width), row // shape.width % shape.height, row % shape.width
    source_channels = source_shape.channel_groups * source_shape.alignment
    column_count = shape.channel_groups * shape.alignment
    tap_count = product.filter_size * product.filter_size
    tile = tl.zeros((product.rows, product.columns), product.accumulator_dtype)
    for step in tl.range(0, product.step_count, loop_unroll_factor=product.unroll):
        if product.steps_per_tap > 0:
            tap = tl.full((product.depth,), step, tl.int32) // product.steps_per_tap
            channel = (step - tap * product.steps_per_tap) * product.depth + tl.arange(0, product.depth)
            is_in_range = channel < source_channels
        else:
            index = step * product.depth + tl.arange(0, product.depth)
            tap, channel = index // source_channels, index % source_channels
            is_in_range = index < tap_count * source_channels
        offset_y = (tap // product.filter_size - product.filter_size // 2)[None, :]
        offset_x = (tap % product.filter_size - product.filter_size // 2)[None, :]
        if TRANSPOSED:
            source_y, source_x = y - offset_y, x - offset_x
            mask = (source_y >= 0) & (source_x >= 0)
            mask &= (source_y % product.stride == 0) & (source_x % product.stride == 0)
            source_y, source_x = source_y // product.stride, source_x // product.stride
            filter_offset = ((channel * tap_count + tap) * column_count)[:, None] + column
        else:
            source_y, source_x = y * product.stride + offset_y, x * product.stride + offset_x
            mask = (source_y >= 0) & (source_x >= 0)
            filter_offset = column * (tap_count * source_channels) + (tap * source_channels + channel)[:, None]
        mask &= (source_y < source_shape.height) & (source_x < source_shape.width)
        mask &= (row < shape.row_count) & is_in_range[None, :]
        source_row = (sample * source_shape.height + source_y) * source_shape.width + source_x
        patches = tl.load(source + source_row * source_channels + channel[None, :], mask, 0.0)
        weights = tl.load(filters + filter_offset, is_in_range[:, None] & (column < column_count), 0.0)
        tile = tl.dot(
            patches.to(product.operand_dtype),
            weights.to(patches.dtype).to(product.operand_dtype),
            tile,
            input_precision=product.precision,
            out_dtype=product.accumulator_dtype,
        )
    return tile, row, column


@triton.jit
def _convolution_kernel(
    h: tl.tensor,
    filters: tl.tensor,
    y: tl.tensor,
    moments: tl.tensor,
    residual: tl.tensor,
    residual_shape: tl.tuple,
    source_shape: tl.tuple,
    shape: tl.tuple,
    product: tl.tuple,
) -> None:
    tile, row, channel = _multiply_patches(h, filters, source_shape, shape, product, False)
    store_output(y, moments, residual, residual_shape, tile, row, channel, shape)


@triton.jit
def _activation_gradient_kernel(
    grad_y: tl.tensor,
    filters: tl.tensor,
    grad_h: tl.tensor,
    partial_sums: tl.tensor,
    x: tl.tensor,
    activation: tl.tuple,
    source_shape: tl.tuple,
    shape: tl.tuple,
    product: tl.tuple,
) -> None:
    tile, row, channel = _multiply_patches(grad_y, filters, source_shape, shape, product, True)
    rounded = tile.to(grad_h.dtype.element_ty)
    store_tile(grad_h, rounded, row, channel, shape)
    if partial_sums is not None:
        store_norm_sums(partial_sums, rounded.to(tile.dtype), x, row, channel, activation, shape)


@triton.jit
def _filter_gradient_kernel(
    h: tl.tensor,
    grad_y: tl.tensor,
    partials: tl.tensor,
    input_shape: tl.tuple,
    output_shape: tl.tuple,
    product: tl.tuple,
    SWAP_OPERANDS: tl.constexpr,
) -> None:
    """The tile's rows are (tap, input channel), its columns the output channels, and the reduction axis the pixels."""
    in_channels = input_shape.channel_groups * input_shape.alignment
    out_channels = output_shape.channel_groups * output_shape.alignment
    filter_length = product.filter_size * product.filter_size * in_channels
    index = tl.program_id(1) * product.rows + tl.arange(0, product.rows)
    column = tl.program_id(2) * product.columns + tl.arange(0, product.columns)[None, :]
    tap, channel = (index // in_channels)[None, :], (index % in_channels)[None, :]
    offset_y = tap // product.filter_size - product.filter_size // 2
    offset_x = tap % product.filter_size - product.filter_size // 2
    tile = tl.zeros((product.rows, product.columns), product.accumulator_dtype)
    if SWAP_OPERANDS:
        tile = tl.trans(tile)
    for step in tl.range(0, product.step_count):
        pixel = (tl.program_id(0) * product.step_count + step) * product.depth + tl.arange(0, product.depth)[:, None]
        is_valid = pixel < output_shape.row_count
        sample = pixel // (output_shape.height * output_shape.width)
        input_y = pixel // output_shape.width % output_shape.height * product.stride + offset_y
        input_x = pixel % output_shape.width * product.stride + offset_x
        mask = (input_y >= 0) & (input_x >= 0) & (input_y < input_shape.height) & (input_x < input_shape.width)
        mask &= is_valid & (index < filter_length)[None, :]
        input_row = (sample * input_shape.height + input_y) * input_shape.width + input_x
        patches = tl.load(h + input_row * in_channels + channel, mask, 0.0).to(product.operand_dtype)
        gradient = tl.load(grad_y + pixel * out_channels + column, is_valid & (column < out_channels), 0.0)
        gradient = gradient.to(product.operand_dtype)
        left, right = (gradient, patches) if SWAP_OPERANDS else (patches, gradient)
        tile = tl.dot(tl.trans(left), right, tile, input_precision=product.precision, out_dtype=tile.dtype)
    if SWAP_OPERANDS:
        tile = tl.trans(tile)
    offset = (tl.program_id(0) * out_channels + column) * filter_length + index[:, None]
    tl.store(partials + offset, tile, (index < filter_length)[:, None] & (column < out_channels))
