"""Follows the layout of each activation through a model's operations, which have the names of JAX's primitives.

A layout only decides how values are presented and in which order random numbers are drawn. It never changes what a
model computes, so a wrong one cannot make two different models agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from parity_tests.backends.channels_last import CANONICAL, Boundary, Layout, compute_flatten_order, get_image_layout


class Activation(Protocol):
    """`layout` is None if unknown, and `CANONICAL` for an image that is known to be channels-first."""

    layout: Layout | None

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...


@dataclass(frozen=True, eq=False)
class DenseOutput(Layout):
    """The features that the dense layer `layer` computed, which a later reshape may turn into an image."""

    layer: str = ""


class LayoutTracker:
    """Sets `Activation.layout` during one call. `known_output_orders` is `output_orders` of an earlier call.

    Attributes:
        input_orders: For each layer that received a flattened image, the order of its features.
        output_orders: For each dense layer whose output became a channels-last image, the order of its features.
        has_images: Some activation was a channels-last image.
        expects_channels_first: The model moved the second axis of a channels-last image to the end, before any
            convolution. So it was written for inputs of the shape (N, C, H, W).
    """

    def __init__(self, known_output_orders: Mapping[str, np.ndarray]) -> None:
        self._known_output_orders = known_output_orders
        self.input_orders: dict[str, np.ndarray] = {}
        self.output_orders: dict[str, np.ndarray] = {}
        self.has_images = self.expects_channels_first = self._has_convolved = False
        self._latest_by_rank: dict[int, Activation] = {}

    def get_draw_layout(self, shape: tuple[int, ...]) -> Layout:
        """The layout of the latest activation of the same rank, to which random numbers of `shape` probably apply."""
        x = self._latest_by_rank.get(len(shape))
        if x is None or x.layout is None or (x.layout.orders and x.shape[1:] != shape[1:]):
            return CANONICAL
        return x.layout

    def record_activation(self, x: Activation) -> None:
        self._latest_by_rank[x.ndim] = x
        self.has_images |= x.layout is not None and x.layout.axes is not None

    def record_layer_input(self, layer: str, x: Activation | None) -> None:
        if x is not None and (order := _get_feature_order(x)) is not None:
            self.input_orders.setdefault(layer, order)

    def record_layer_output(self, layer: str, kind: str, x: Activation | None, y: Activation) -> None:
        """For a stock layer, whose operations are not followed."""
        input_layout = None if x is None else x.layout
        if kind == "conv":
            self._has_convolved = True
            y.layout = input_layout if input_layout is CANONICAL else get_image_layout(y.ndim)
        elif kind == "linear" and y.ndim == 2:
            order = self._known_output_orders.get(layer)
            y.layout = DenseOutput(orders={} if order is None else {1: order}, layer=layer)
        else:
            y.layout = input_layout if x is not None and x.ndim == y.ndim and kind != "embedding" else None
        self.record_activation(y)

    def get_output_layout(self, boundary: Boundary, path: str, y: Activation) -> Layout:
        """The layout of the model's output `y`."""
        is_image = y.layout is get_image_layout(y.ndim) and (y.ndim > 3 or y.ndim in boundary.image_ranks)
        is_image |= y.layout is None and y.ndim > 3 and self.has_images
        return boundary.get_output_layout(path, y.shape, is_image)

    def assign_layout(
        self, name: str, parameters: Mapping[str, Any], operands: Sequence[Activation], y: Activation
    ) -> None:
        y.layout = self._infer_layout(name, parameters, operands, y.shape)
        self.record_activation(y)

    def _infer_layout(
        self, name: str, parameters: Mapping[str, Any], operands: Sequence[Activation], shape: Sequence[int]
    ) -> Layout | None:
        x, rank = operands[0], len(shape)
        if name == "conv_general_dilated":  # by default it is channels-first
            self._has_convolved, dimensions = True, parameters.get("dimension_numbers")
            return get_image_layout(rank) if dimensions and dimensions.out_spec[1] != 1 else CANONICAL
        if name == "transpose":
            image_layout, permutation = get_image_layout(rank), tuple(parameters["permutation"])
            if permutation == image_layout.axes and (x.layout is image_layout or rank > 3):
                return CANONICAL
            is_inverse = tuple(np.argsort(permutation)) == image_layout.axes
            self.expects_channels_first |= is_inverse and x.layout is image_layout and not self._has_convolved
            return image_layout if is_inverse and x.layout is CANONICAL else None
        if name == "reshape" and x.shape != shape:
            return self._infer_reshaped_layout(x, shape)
        if name == "concatenate" and rank == 2 and parameters["dimension"] == 1:
            return _concatenate_orders(operands)
        for x in operands:
            if x.layout is not None and (x.ndim == rank > 2 or (x.shape == shape and name != "dot_general")):
                return x.layout
        return None

    def _infer_reshaped_layout(self, x: Activation, shape: Sequence[int]) -> Layout | None:
        if x.shape[:1] != shape[:1]:
            return None
        is_image = x.layout is get_image_layout(x.ndim) or (x.layout is None and x.ndim > 3)
        if len(shape) == 2 and x.ndim > 2 and is_image:
            order = compute_flatten_order(x.shape[1:])
            return None if order is None else Layout(orders={1: order})
        if len(shape) > 3 and x.ndim == 2:
            if isinstance(x.layout, DenseOutput) and (order := compute_flatten_order(shape[1:])) is not None:
                self.output_orders[x.layout.layer] = order
            return get_image_layout(len(shape))
        return None


def get_presented_layout(kind: str, x: Activation) -> Layout:
    """PyTorch's dense layers and layer normalisations also act on the last axis, so those are not transposed."""
    if x.ndim <= 2 or kind == "other":
        return x.layout or CANONICAL
    return get_image_layout(x.ndim) if kind in ("conv", "norm") and x.layout is not CANONICAL else CANONICAL


def _get_feature_order(x: Activation) -> np.ndarray | None:
    """The order of the features of a flattened image, or None."""
    return None if x.layout is None else x.layout.orders.get(1)


def _concatenate_orders(operands: Sequence[Activation]) -> Layout | None:
    if all(_get_feature_order(x) is None for x in operands):
        return None
    parts, offset = [], 0
    for x in operands:
        order, feature_count = _get_feature_order(x), x.shape[1]
        parts.append(offset + (np.arange(feature_count) if order is None else order))
        offset += feature_count
    return Layout(orders={1: np.concatenate(parts)})
