"""Describes the layers and variables of a Keras model by PyTorch's kinds, roles, layouts and setting names."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras.src.layers.convolutional.base_conv import BaseConv
from keras.src.layers.convolutional.base_conv_transpose import BaseConvTranspose
from keras.src.layers.convolutional.base_depthwise_conv import BaseDepthwiseConv
from keras.src.layers.convolutional.base_separable_conv import BaseSeparableConv
from keras.src.models.functional import Functional

from parity_tests.backends.channels_last import CANONICAL, Layout, get_kernel_layout
from parity_tests.backends.records import get_tensor_role
from parity_tests.errors import CouldNotCheck

CONVOLUTION_TYPES = (BaseConv, BaseConvTranspose, BaseDepthwiseConv, BaseSeparableConv)
GRAPH_MODEL_TYPES = (Functional, keras.Sequential)
_LAYER_TYPES_BY_KIND = {
    "conv": CONVOLUTION_TYPES,
    "linear": (keras.layers.Dense, keras.layers.EinsumDense),
    "norm": (keras.layers.BatchNormalization,),
    "layernorm": (keras.layers.LayerNormalization,),
    "embedding": (keras.layers.Embedding,),
}
# For each of PyTorch's gates, its index in Keras.
_GATE_ORDERS = {keras.layers.LSTMCell: (0, 1, 2, 3), keras.layers.GRUCell: (1, 0, 2), keras.layers.SimpleRNNCell: (0,)}
_CELL_ROLES = {"kernel": "weight_ih", "recurrent_kernel": "weight_hh"}
_ROLE_BY_ATTRIBUTE = {
    **dict.fromkeys(("kernel", "depthwise_kernel", "pointwise_kernel", "embeddings", "alpha"), "weight"),
    "moving_variance": "running_var",
}
_TRACKING_ATTRIBUTES = {"_layers", "_trainable_variables", "_non_trainable_variables", "_modules", "_functional"}
_FOREIGN_LAYER_TYPES = (keras.layers.TorchModuleWrapper, keras.layers.JaxLayer)


class TensorDescription(NamedTuple):
    """`name` is relative to the layer. `stage` is appended to the layer's name, for a separable convolution."""

    name: str
    role: str
    layout: Layout = CANONICAL
    stage: str = ""


@dataclass(frozen=True)
class VariableDescription:
    """A variable is presented as one tensor, except a recurrent bias, which is PyTorch's `bias_ih` and `bias_hh`."""

    variable: Any
    tensors: tuple[TensorDescription, ...]

    def split_value(self, value: np.ndarray) -> list[np.ndarray]:
        """The native values of `tensors`. A GRU with `reset_after` stacks the two biases; other cells store the sum."""
        if len(self.tensors) == 1:
            return [value]
        return list(value) if value.ndim == 2 else [value, np.zeros_like(value)]

    def merge_values(self, values: list[Any], stack: Any = np.stack) -> Any:
        """The inverse of `split_value`."""
        if len(values) == 1:
            return values[0]
        return stack(values) if self.variable.ndim == 2 else values[0] + values[1]


def iter_named_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield each layer once, by its path of layer names in a Functional or Sequential model, and else of attributes."""
    visited: set[int] = set()

    def visit_layer(path: str, layer: Any) -> Iterator[tuple[str, Any]]:
        if id(layer) not in visited:
            visited.add(id(layer))
            yield path, layer
            for name, child in _list_children(layer):
                yield from visit_layer(f"{path}.{name}".lstrip("."), child)

    return visit_layer("", model)


def _list_children(layer: Any) -> list[tuple[str, Any]]:
    named_children = [(child.name, child) for child in layer._layers]
    if isinstance(layer, GRAPH_MODEL_TYPES):
        return named_children
    attribute_paths = _find_attribute_paths(layer, keras.Layer)
    return [(attribute_paths.get(id(child), name), child) for name, child in named_children]


def _find_attribute_paths(layer: Any, value_type: type) -> dict[int, str]:
    """By `id`, the path of each instance of `value_type` among the layer's attributes and their containers."""
    paths: dict[int, str] = {}

    def visit_value(path: str, value: Any) -> None:
        if isinstance(value, value_type):
            paths.setdefault(id(value), path)
        elif isinstance(value, Mapping | list | tuple):
            for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit_value(f"{path}.{key}", child)

    attributes = vars(layer) | vars(layer).get("_modules", {})  # PyTorch stores child modules separately
    for attribute, value in attributes.items():
        if attribute not in _TRACKING_ATTRIBUTES:
            visit_value(attribute if attribute.lstrip("_") in attributes else attribute.lstrip("_"), value)
    return paths


def require_traceable(path: str, layer: Any) -> None:
    subject = f"The Keras layer {path or layer.name}"
    if isinstance(layer, _FOREIGN_LAYER_TYPES):
        raise CouldNotCheck(
            f"{subject} is a {type(layer).__name__}, whose state cannot be traced through Keras. "
            "Verify the wrapped model itself, with --torch or --flax."
        )
    if layer.quantization_mode is not None:
        raise CouldNotCheck(f"{subject} is quantised to {layer.quantization_mode}. Pass the model before `quantize`.")


def get_layer_kind(layer: Any) -> str:
    return next((kind for kind, types in _LAYER_TYPES_BY_KIND.items() if isinstance(layer, types)), "other")


def is_stock_cell(layer: Any) -> bool:
    return isinstance(layer, tuple(_GATE_ORDERS))


def has_stock_call(layer: Any) -> bool:
    return type(layer).call.__module__.startswith("keras.src.")


def list_direct_variables(layer: Any) -> list[Any]:
    """Keras does not track the states of a stateful RNN, although they are variables."""
    states = keras.tree.flatten(layer.states) if isinstance(layer, keras.layers.RNN) else []
    return [*layer._trainable_variables, *layer._non_trainable_variables, *(x for x in states if x is not None)]


def describe_variables(layer: Any) -> Iterator[VariableDescription]:
    """The layer's own variables. Those of a custom layer keep their layout, and matching tries others."""
    attribute_paths = _find_attribute_paths(layer, keras.Variable)
    for variable in list_direct_variables(layer):
        name = attribute_paths.get(id(variable), variable.name)
        if is_stock_cell(layer) and name in (*_CELL_ROLES, "bias"):
            yield VariableDescription(variable, _describe_cell_tensors(layer, name))
            continue
        attribute = name.rpartition(".")[2] if not name[-1].isdigit() else name
        role = _ROLE_BY_ATTRIBUTE.get(attribute, get_tensor_role(attribute))
        stage = ""
        if isinstance(layer, BaseSeparableConv):
            stage = ".depthwise" if name == "depthwise_kernel" else ".pointwise"
        layout = _get_variable_layout(layer, attribute, tuple(variable.shape))
        yield VariableDescription(variable, (TensorDescription(name, role, layout, stage),))


def _describe_cell_tensors(cell: Any, name: str) -> tuple[TensorDescription, ...]:
    gates = next(order for cell_type, order in _GATE_ORDERS.items() if isinstance(cell, cell_type))
    orders = {0: np.arange(len(gates) * cell.units).reshape(len(gates), -1)[list(gates)].ravel()}
    if name == "bias":
        return tuple(TensorDescription(role, role, Layout(orders=orders)) for role in ("bias_ih", "bias_hh"))
    return (TensorDescription(name, _CELL_ROLES[name], Layout(axes=(1, 0), orders=orders)),)


def _get_variable_layout(layer: Any, attribute: str, shape: tuple[int, ...]) -> Layout:
    rank = len(shape)
    if attribute == "depthwise_kernel" or (attribute == "kernel" and isinstance(layer, BaseDepthwiseConv)):
        axes = (rank - 2, rank - 1, *range(rank - 2))  # each channel's filters are consecutive outputs
        return Layout(axes=axes, shapes=((*shape[-2:], *shape[:-2]), (shape[-2] * shape[-1], 1, *shape[:-2])))
    if isinstance(layer, keras.layers.EinsumDense) and attribute in ("kernel", "bias"):
        is_bias = attribute == "bias"
        return Layout(shapes=(shape, (math.prod(shape),))) if is_bias else _get_einsum_layout(layer.equation, shape)
    if attribute.endswith("kernel") and get_layer_kind(layer) != "other":
        return get_kernel_layout(rank)  # a transposed convolution has (out, in) where PyTorch has (in, out)
    if rank == 3 and isinstance(layer, keras.layers.PReLU | keras.layers.LayerNormalization):
        return Layout(axes=(2, 0, 1)) if keras.config.image_data_format() == "channels_last" else CANONICAL
    return CANONICAL


def _get_einsum_layout(equation: str, shape: tuple[int, ...]) -> Layout:
    """The kernel as a matrix (out, in), unless one of its axes is in both the input and the output."""
    input_axes, kernel_axes, output_axes = equation.replace(" ", "").replace("->", ",").split(",")
    if any(axis in input_axes and axis in output_axes for axis in kernel_axes):
        return CANONICAL
    rows, columns = (
        [kernel_axes.index(axis) for axis in axes if axis in kernel_axes] for axes in (output_axes, input_axes)
    )
    matrix_shape = math.prod(shape[axis] for axis in rows), math.prod(shape[axis] for axis in columns)
    axes = (*rows, *columns)
    return Layout(axes=axes, shapes=(tuple(shape[axis] for axis in axes), matrix_shape))


def get_layer_settings(layer: Any, is_training: bool) -> dict[str, Any]:
    """The settings that do not depend on the input. A convolution's padding does."""
    settings = {"eps": layer.epsilon} if isinstance(getattr(layer, "epsilon", None), float) else {}
    if isinstance(layer, CONVOLUTION_TYPES):
        return {"stride": tuple(layer.strides), "dilation": tuple(layer.dilation_rate)}
    if isinstance(layer, keras.layers.BatchNormalization):
        return settings | {"momentum": round(1 - layer.momentum, 12), "by batch": is_training and layer.trainable}
    return settings
