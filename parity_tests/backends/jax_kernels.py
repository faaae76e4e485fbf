"""NumPy implementations of JAX's primitives, which need no compilation.

A kernel takes its primitive's operands as arrays and its parameters by keyword, and never writes to an operand. The
caller casts the result to the output's dtype. A primitive without a kernel is evaluated by JAX.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.special
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

Kernel = Callable[..., Any]
Padding = Sequence[tuple[int, int]]
_MAX_PATCH_ELEMENTS = 2**22  # a convolution copies at most about this many elements at a time


def _compute_quotient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Integer division rounds towards zero."""
    return x / y if x.dtype.kind in "fc" else (x - np.fmod(x, y)) // y


def _shift_right_logical(x: np.ndarray, bit_count: np.ndarray) -> np.ndarray:
    unsigned = f"u{x.itemsize}"
    return x.astype(unsigned) >> bit_count.astype(unsigned)


def _select_case(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if which.dtype == bool:
        return np.where(which, cases[-1], cases[0])
    return np.select([which == index for index in range(len(cases))], cases)


def _broadcast_in_dim(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Any:
    lengths = [1] * len(shape)
    for axis, length in zip(broadcast_dimensions, x.shape, strict=True):
        lengths[axis] = length
    return x.reshape(shape) if x.size == math.prod(shape) else np.broadcast_to(x.reshape(lengths), shape)


def _create_iota(*, shape: Sequence[int], dimension: int, **_: Any) -> np.ndarray:
    return _broadcast_in_dim(np.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension])


def _slice_array(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _clamp_slices(shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    starts = [min(max(int(start), 0), length - size) for start, length, size in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _update_slice(x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    y = x.copy()
    y[_clamp_slices(x.shape, starts, update.shape)] = update
    return y


def _pad_array(x: np.ndarray, value: Any, *, padding_config: Sequence[tuple[int, int, int]]) -> np.ndarray:
    """Each axis has the counts (before, after, between elements). A negative count crops."""
    if not any(map(any, padding_config)):
        return x
    shape, interior, crop = [], [], []
    for length, (before, after, between) in zip(x.shape, padding_config, strict=True):
        start, extent = max(before, 0), length + max(length - 1, 0) * between
        shape.append(start + extent + max(after, 0))
        interior.append(slice(start, start + extent, between + 1))
        crop.append(slice(start - before, shape[-1] + min(after, 0)))
    y = np.full(shape, value, x.dtype)
    y[tuple(interior)] = x
    return y[tuple(crop)]


def _multiply_tensors(
    x: np.ndarray, y: np.ndarray, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> Any:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    if x.dtype.kind in "biu" and preferred_element_type is not None:
        x, y = x.astype(preferred_element_type), y.astype(preferred_element_type)
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_batch)]

    def merge_axes(array: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
        lengths = [math.prod(array.shape[axis] for axis in group) for group in groups]
        return array.transpose([axis for group in groups for axis in group]).reshape(lengths)

    product = merge_axes(x, x_batch, x_free, x_summed) @ merge_axes(y, y_batch, y_summed, y_free)
    return product.reshape([x.shape[axis] for axis in (*x_batch, *x_free)] + [y.shape[axis] for axis in y_free])


def _get_windows(x: np.ndarray, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Any:
    """A view whose axes are the window's index along each axis of `x`, and then the offset within the window."""
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    if any(extent > length for extent, length in zip(extents, x.shape, strict=True)):
        counts = [
            max((n - extent) // stride + 1, 0) for n, extent, stride in zip(x.shape, extents, strides, strict=True)
        ]
        return np.empty((*counts, *sizes), x.dtype)
    return sliding_window_view(x, extents)[tuple(slice(None, None, step) for step in (*strides, *dilations))]


def _pad_and_dilate(x: np.ndarray, value: Any, padding: Padding, dilations: Sequence[int]) -> np.ndarray:
    config = [(*counts, dilation - 1) for counts, dilation in zip(padding, dilations, strict=True)]
    return _pad_array(x, value, padding_config=config)


def _compute_convolution(
    x: np.ndarray,
    kernel: np.ndarray,
    *,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> np.ndarray:
    """A matrix product of the input's patches, for each group."""
    (batch_axis, channel_axis, *x_axes), (out_axis, in_axis, *kernel_axes), out_axes = dimension_numbers
    x, kernel = x.transpose(batch_axis, *x_axes, channel_axis), kernel.transpose(*kernel_axes, in_axis, out_axis)
    x = _pad_and_dilate(x, 0, [(0, 0), *padding, (0, 0)], (1, *lhs_dilation, 1))
    group_count = feature_group_count * batch_group_count
    if batch_group_count > 1:
        x = x.reshape(group_count, -1, *x.shape[1:])
    else:
        x = np.moveaxis(x.reshape(*x.shape[:-1], group_count, -1), -2, 0)
    patches = _get_windows(x, (1, 1, *kernel.shape[:-1]), (1, 1, *window_strides, 1), (1, 1, *rhs_dilation, 1))
    matrices = kernel.reshape(-1, group_count, kernel.shape[-1] // group_count).swapaxes(0, 1)
    y_shape = patches.shape[1 : x.ndim - 1]
    chunk_count = min(y_shape[0], patches.size // _MAX_PATCH_ELEMENTS + 1) or 1
    products = [
        chunk.reshape(group_count, -1, matrices.shape[1]) @ matrices
        for chunk in np.array_split(patches, chunk_count, 1)
    ]
    y = (np.concatenate(products, 1) if chunk_count > 1 else products[0]).swapaxes(0, 1)
    y = y.reshape(*y_shape, kernel.shape[-1])
    return y.transpose(np.argsort([out_axes[0], *out_axes[2:], out_axes[1]]))


def _get_identity(ufunc: np.ufunc, dtype: np.dtype) -> Any:
    if ufunc is np.add:
        return 0
    if dtype.kind == "b":
        return ufunc is np.minimum
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest if ufunc is np.maximum else highest


def _reduce_windows(
    ufunc: np.ufunc,
    x: np.ndarray,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> np.ndarray:
    padded = _pad_and_dilate(x, _get_identity(ufunc, x.dtype), padding, base_dilation)
    windows = _get_windows(padded, window_dimensions, window_strides, window_dilation)
    return functools.reduce(ufunc, (windows[..., *offset] for offset in np.ndindex(*window_dimensions)))


def _compute_pooling_gradient(
    source: np.ndarray,
    x: np.ndarray,
    *,
    select_prim: Any,
    window_dimensions: Any,
    window_strides: Any,
    padding: Padding,
) -> np.ndarray:
    """The gradient of max or min pooling: each element of `source` goes to the first extremum of its window."""
    ones = [1] * x.ndim

    def flatten_windows(array: np.ndarray, value: Any) -> np.ndarray:
        windows = _get_windows(_pad_and_dilate(array, value, padding, ones), window_dimensions, window_strides, ones)
        return windows.reshape(source.size, math.prod(window_dimensions))

    selected = flatten_windows(x if select_prim is lax.ge_p else -x, -np.inf).argmax(1)
    indices = flatten_windows(np.arange(x.size).reshape(x.shape), x.size)[np.arange(source.size), selected]
    return np.bincount(indices, source.ravel(), x.size + 1)[:-1].reshape(x.shape)


def _compute_flat_indices(
    shape: Sequence[int], indices: np.ndarray, sizes: Sequence[int], dimension_numbers: Any
) -> tuple[np.ndarray, np.ndarray]:
    """For each element of a gather's result or a scatter's updates: its clamped index in the flattened operand of
    `shape`, and whether its slice of `sizes` is within the operand."""
    window_axes, collapsed_axes, indexed_axes, batching_axes, index_batching_axes = dimension_numbers
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    starts, is_valid = np.zeros(indices.shape[:-1], np.int64), np.ones(indices.shape[:-1], bool)
    for column, axis in enumerate(indexed_axes):
        clamped = np.clip(indices[..., column].astype(np.int64), 0, shape[axis] - sizes[axis])
        starts += clamped * strides[axis]
        is_valid &= clamped == indices[..., column]
    for axis, index_axis in zip(batching_axes, index_batching_axes, strict=True):
        starts += _create_iota(shape=starts.shape, dimension=index_axis) * strides[axis]
    flat_indices, is_valid = np.expand_dims(starts, window_axes), np.expand_dims(is_valid, window_axes)
    sliced_axes = [axis for axis in range(len(shape)) if axis not in (*collapsed_axes, *batching_axes)]
    for window_axis, axis in zip(window_axes, sliced_axes, strict=True):
        offsets = np.arange(sizes[axis]) * strides[axis]
        flat_indices = flat_indices + offsets.reshape(-1, *[1] * (flat_indices.ndim - 1 - window_axis))
    return flat_indices, is_valid


def _gather_slices(
    x: np.ndarray,
    indices: np.ndarray,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> np.ndarray:
    flat_indices, is_valid = _compute_flat_indices(x.shape, indices, slice_sizes, dimension_numbers)
    y = x.ravel()[flat_indices]
    return y if is_valid.all() or mode != lax.GatherScatterMode.FILL_OR_DROP else np.where(is_valid, y, fill_value)


def _apply_scatter(
    ufunc: np.ufunc | None, x: np.ndarray, indices: Any, updates: Any, *, dimension_numbers: Any, mode: Any, **_: Any
) -> np.ndarray:
    window_axes, inserted_axes, _indexed_axes, batching_axes, _index_batching_axes = dimension_numbers
    window_sizes = (updates.shape[axis] for axis in window_axes)
    sizes = [1 if axis in (*inserted_axes, *batching_axes) else next(window_sizes) for axis in range(x.ndim)]
    flat_indices, is_valid = _compute_flat_indices(x.shape, indices, sizes, dimension_numbers)
    if mode != lax.GatherScatterMode.CLIP and not is_valid.all():
        is_valid = np.broadcast_to(is_valid, updates.shape)
        flat_indices, updates = flat_indices[is_valid], updates[is_valid]
    y = x.flatten()
    if ufunc is None:
        y[flat_indices] = updates
    else:
        ufunc.at(y, flat_indices.ravel(), updates.ravel())
    return y.reshape(x.shape)


def _sort_arrays(*arrays: np.ndarray, dimension: int, num_keys: int, **_: Any) -> list[np.ndarray]:
    order = np.lexsort(arrays[:num_keys][::-1], dimension)
    return [np.take_along_axis(array, order, dimension) for array in arrays]


def _accumulate_axis(ufunc: np.ufunc, x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
    return np.flip(ufunc.accumulate(np.flip(x, axis), axis), axis) if reverse else ufunc.accumulate(x, axis)


def _create_reduction(ufunc: np.ufunc) -> Kernel:
    return lambda x, *, axes, **_: ufunc.reduce(x, tuple(axes))


def _create_elementwise_kernel(function: Callable[..., Any]) -> Kernel:
    return lambda *operands, **_: function(*operands)


_UFUNCS_WITH_SAME_NAME = (
    *("abs", "add", "sign", "floor", "ceil", "exp", "exp2", "expm1", "log", "log1p", "sqrt", "cbrt", "square", "pow"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "nextafter"),
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _UFUNCS_WITH_SAME_NAME},
    **dict.fromkeys(("copy", "stop_gradient", "convert_element_type"), np.asarray),
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _compute_quotient,
    "rem": np.fmod,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": lambda x, *coefficients: functools.reduce(lambda y, term: y * x + term, coefficients[::-1]),
    "logistic": scipy.special.expit,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "erf_inv": scipy.special.erfinv,
    "is_finite": np.isfinite,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right_logical": _shift_right_logical,
    "select_n": _select_case,
}
_UFUNC_BY_REDUCTION = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
KERNELS: dict[str, Kernel] = {  # by the primitive's name
    **{name: _create_elementwise_kernel(function) for name, function in _ELEMENTWISE.items()},
    "integer_pow": lambda x, *, y: x**y,
    "broadcast_in_dim": _broadcast_in_dim,
    "iota": _create_iota,
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "slice": _slice_array,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_clamp_slices(x.shape, starts, slice_sizes)],
    "dynamic_update_slice": _update_slice,
    "pad": _pad_array,
    "gather": _gather_slices,
    "scatter": functools.partial(_apply_scatter, None),
    "scatter-add": functools.partial(_apply_scatter, np.add),
    "sort": _sort_arrays,
    "dot_general": _multiply_tensors,
    "conv_general_dilated": _compute_convolution,
    "select_and_scatter_add": _compute_pooling_gradient,
    "argmax": lambda x, *, axes, **_: x.argmax(*axes),
    "argmin": lambda x, *, axes, **_: x.argmin(*axes),
    "reduce_and": _create_reduction(np.bitwise_and),
    "reduce_or": _create_reduction(np.bitwise_or),
    **{f"reduce_{name}": _create_reduction(ufunc) for name, ufunc in _UFUNC_BY_REDUCTION.items()},
    **{f"cum{name}": functools.partial(_accumulate_axis, ufunc) for name, ufunc in _UFUNC_BY_REDUCTION.items()},
    **{
        f"reduce_window_{name}": functools.partial(_reduce_windows, _UFUNC_BY_REDUCTION[name])
        for name in ("sum", "max", "min")
    },
}
