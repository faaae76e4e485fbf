"""Replaces a port's activations by the reference's, so that one fault does not propagate to later layers."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from parity_tests.backends.records import Endpoint, LayerCall
from parity_tests.comparison.alignment import Layout, align_activation


@dataclass(frozen=True)
class ActivationReplacer:
    """A `LayerHook`, which weight matching and fault localisation both use.

    Attributes:
        find_reference_call: Returns the reference's call that corresponds to one of the port's, or None.
        should_replace: Decides from the port's call, the endpoint, and the actual and expected activations.
            The expected one is in the port's layout, if that can be determined.
        on_layer: Is called before a layer's tensors are read, as `LayerHook.on_layer_start` is.
    """

    find_reference_call: Callable[[LayerCall], LayerCall | None]
    should_replace: Callable[[LayerCall, Endpoint, np.ndarray, np.ndarray], bool]
    on_layer: Callable[[str, np.ndarray | None], None] | None = None
    _known_layouts: list[Layout] = field(default_factory=list, init=False)

    def on_layer_start(self, layer: str, x: np.ndarray | None) -> None:
        if self.on_layer:
            self.on_layer(layer, x)

    def replace_activation(self, call: LayerCall, endpoint: Endpoint) -> np.ndarray | None:
        actual, expected = getattr(call, endpoint), getattr(self.find_reference_call(call), endpoint, None)
        if actual is None or expected is None:
            return None
        aligned = align_activation(expected, actual, self._known_layouts)
        if not self.should_replace(call, endpoint, actual, expected if aligned is None else aligned):
            return None
        if aligned is not None:
            return aligned.astype(actual.dtype, order="C", copy=False)
        # An output of another size, as after a wrong stride, is replaced too. An input must fit the layer's weights.
        is_resized = actual.size != expected.size and actual.ndim == expected.ndim and len(actual) == len(expected)
        return expected if endpoint == "y" and is_resized else None
