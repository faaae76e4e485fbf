"""What the adapters of Flax and Keras share: the tensors in PyTorch's layouts, and the layout of the inputs."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.channels_last import CANONICAL, Layout, get_image_layout, get_kernel_layout
from parity_tests.backends.dtypes import upcast_to_64_bit
from parity_tests.backends.execution import run_model
from parity_tests.backends.records import LayerInfo, ModelCall, RunOptions
from parity_tests.errors import CouldNotCheck


class ChannelsLastAdapter(ModelAdapter):
    """`layouts` has each tensor's native layout. `tracer` is that of the latest call, and has a `layout_tracker`."""

    layouts: dict[str, Layout]
    _output_orders: Mapping[str, np.ndarray] = MappingProxyType({})
    tracer: Any

    @abc.abstractmethod
    def _collect_state(self, calls: Sequence[ModelCall]) -> None:
        """Find the model's variables, and initialise the lazy ones for the current `boundary`."""

    @abc.abstractmethod
    def _add_tensors(self) -> None:
        """Call `_add_tensor` for each tensor."""

    @abc.abstractmethod
    def _create_input(self, array: np.ndarray, layout: Layout | None) -> tuple[Any, Any | None]:
        """`convert_input` for an `array` that is already in its native `layout`, and may be shared."""

    def _is_declared_channels_first(self, call: ModelCall) -> bool:
        return False

    def prepare_for_calls(self, calls: Sequence[ModelCall], wraps_inputs: bool = True) -> None:
        """A first call shows how the model lays out its inputs and its flattened images."""
        self._takes_channels_first = False
        self._output_orders = {}
        self.tracer = None
        is_declared = self._is_declared_channels_first(calls[-1])
        try:
            if not is_declared:
                self._run_first_call(calls)
        except CouldNotCheck:
            if not self._has_transposed_input():
                raise
        if is_declared or self._has_transposed_input():
            self._takes_channels_first, self.boundary = True, replace(self.boundary, image_ranks=frozenset())
            self._run_first_call(calls)
        if output_orders := self.tracer.layout_tracker.output_orders:
            self._output_orders = output_orders
            run_model(self, {}, calls[-1:], RunOptions())
        if (input_orders := self.tracer.layout_tracker.input_orders) or self._output_orders:
            self._register_tensors(input_orders)

    def _run_first_call(self, calls: Sequence[ModelCall]) -> None:
        self._collect_state(calls)
        self._register_tensors({})
        run_model(self, {}, calls[-1:], RunOptions())

    def _has_transposed_input(self) -> bool:
        return bool(self.boundary.image_ranks and self.tracer and self.tracer.layout_tracker.expects_channels_first)

    def _register_tensors(self, input_orders: Mapping[str, np.ndarray]) -> None:
        self.layers, self.layouts, self.batch_counters, self.initial_state = {}, {}, {}, {}
        self._input_orders = input_orders
        vars(self).pop("tensors", None)
        self._add_tensors()

    def _add_tensor(
        self,
        layer_name: str,
        kind: str,
        name: str,
        role: str,
        values: np.ndarray,
        layout: Layout,
        *,
        is_parameter: bool,
        is_trainable: bool,
    ) -> None:
        """`values` are the initial ones, in the native `layout`."""
        layer = self.layers.setdefault(layer_name, LayerInfo(layer_name, kind))
        shape = layout.get_canonical_shape(values.shape)
        orders = _select_orders(kind, shape, self._input_orders.get(layer_name), self._output_orders.get(layer_name))
        if orders and not layout.orders:  # a recurrent layer's tensors have the order of its gates
            layout = replace(layout, orders=orders)
            layer.other_layouts[name] = [Layout(orders={axis: np.argsort(order) for axis, order in orders.items()})]
        elif kind == "other" and len(shape) > 2:  # it may be a kernel or an image
            layer.other_layouts[name] = [get_kernel_layout(len(shape)), get_image_layout(len(shape))]
        self.layouts[name] = layout
        self.initial_state[name] = np.array(layout.to_canonical(values), order="C")
        layer.add_tensor(name, role, shape, is_parameter, is_trainable)

    def convert_input(self, array: np.ndarray) -> tuple[Any, Any | None]:
        array = array if array.dtype == np.uint8 else upcast_to_64_bit(array)
        layout = None
        if self._takes_channels_first and array.ndim > 2:
            layout = CANONICAL
        elif array.ndim > 3 or array.ndim in self.boundary.image_ranks:
            layout = get_image_layout(array.ndim)
        return self._create_input(np.array(self.boundary.get_input_layout(array).to_native(array), order="C"), layout)


def _select_orders(kind: str, shape: Sequence[int], input_order: Any, output_order: Any) -> dict[int, np.ndarray]:
    """The orders of a tensor's axes, in a layer whose input or output is a flattened channels-last image."""
    orders = [output_order, input_order] if kind == "linear" else [input_order] if len(shape) == 1 else []
    return {
        axis: order
        for axis, (order, length) in enumerate(zip(orders, shape, strict=False))
        if order is not None and len(order) == length
    }
