"""The kinds, layouts and settings of Flax's stock layers, which NNX and Linen define alike."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parity_tests.backends.channels_last import CANONICAL, Layout, get_kernel_layout
from parity_tests.errors import CouldNotCheck

_KIND_BY_CLASS_NAME = {
    **dict.fromkeys(("Conv", "ConvTranspose"), "conv"),
    **dict.fromkeys(("Dense", "DenseGeneral", "Linear", "LinearGeneral"), "linear"),
    "BatchNorm": "norm",
    "LayerNorm": "layernorm",
    "Embed": "embedding",
}
_ROLE_BY_ATTRIBUTE = {"kernel": "weight", "embedding": "weight", "negative_slope": "weight"}
_ROLE_BY_STATISTIC = {"mean": "running_mean", "var": "running_var"}
_PADDING_MODES = {"CIRCULAR": "circular", "REFLECT": "reflect"}


def get_stock_class_name(module_type: type) -> str:
    """The name of the nearest base class that Flax defines."""
    return next(base.__name__ for base in module_type.__mro__ if base.__module__.startswith("flax."))


def get_layer_kind(module: Any) -> str:
    if getattr(module, "batch_dims", None) or getattr(module, "batch_axis", None):
        return "other"
    return _KIND_BY_CLASS_NAME.get(get_stock_class_name(type(module)), "other")


def get_role(attribute: str, is_parameter: bool) -> str:
    """PyTorch's name for the variable `attribute`, where `get_tensor_role` does not know it."""
    return (_ROLE_BY_ATTRIBUTE if is_parameter else _ROLE_BY_STATISTIC).get(attribute, attribute)


def get_tensor_layout(module: Any, layer: str, attribute: str, shape: tuple[int, ...]) -> Layout:
    kind, rank = get_layer_kind(module), len(shape)
    if attribute != "kernel":
        return Layout(shapes=(shape, (math.prod(shape),))) if kind == "linear" and rank > 1 else CANONICAL
    if kind == "other":
        return CANONICAL
    if kind == "conv":
        input_rank, output_rank = len(_to_tuple(module.kernel_size)) + 1, 1
    else:
        input_rank = len(_to_tuple(getattr(module, "axis", -1)))
        output_rank = len(_to_tuple(module.features if hasattr(module, "features") else module.out_features))
    if rank != input_rank + output_rank:
        raise CouldNotCheck(
            f"The Flax layer {layer} holds the weights of several layers in one array of shape {shape}, as scan and "
            "vmap create it. Construct the layers one by one."
        )
    if kind == "linear" and rank > 2:
        input_shape, output_shape = shape[:input_rank], shape[input_rank:]
        shapes = (*output_shape, *input_shape), (math.prod(output_shape), math.prod(input_shape))
        return Layout(axes=(*range(input_rank, rank), *range(input_rank)), shapes=shapes)
    if getattr(module, "transpose_kernel", True):
        return get_kernel_layout(rank)
    # By default, Flax's transposed convolution does not flip its kernel. PyTorch's does, and stores (in, out, ...).
    spatial_axes = tuple(range(rank - 2))
    return Layout(flipped_axes=spatial_axes, axes=(rank - 2, rank - 1, *spatial_axes))


def get_settings(module: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """The settings of one call, under PyTorch's names and conventions."""
    settings: dict[str, Any] = {"eps": module.epsilon} if isinstance(getattr(module, "epsilon", None), float) else {}
    if (kind := get_layer_kind(module)) == "norm":
        flags = (*args[1:2], kwargs.get("use_running_average"), module.use_running_average)
        uses_statistics = next((flag for flag in flags if flag is not None), False)
        settings |= {"by batch": not uses_statistics, "momentum": round(1 - module.momentum, 15)}
    elif kind == "conv":
        rank = len(_to_tuple(module.kernel_size))
        for name, value in (("stride", module.strides), ("dilation", module.kernel_dilation)):
            settings[name] = (value or 1,) * rank if np.ndim(value) == 0 else tuple(value)
        if get_stock_class_name(type(module)) == "Conv":
            settings |= _get_padding_settings(module.padding, rank)
    return settings


def _get_padding_settings(padding: Any, rank: int) -> dict[str, Any]:
    """The amount is omitted where PyTorch's convolution could not express it, or where it depends on the input."""
    if isinstance(padding, str) and padding != "VALID":
        return {"padding mode": _PADDING_MODES.get(padding, "zeros")}
    axis_paddings = [0 if padding == "VALID" else padding] * rank if isinstance(padding, int | str) else padding
    amounts = [set(_to_tuple(axis_padding)) for axis_padding in axis_paddings]
    is_symmetric = all(len(amount) == 1 for amount in amounts)
    return {"padding mode": "zeros"} | ({"padding": tuple(map(min, amounts))} if is_symmetric else {})


def _to_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if np.ndim(value) else (value,)
