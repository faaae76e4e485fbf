"""The base class of the objects that observe one call of a model."""

import abc
import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.perturbation import Perturbation
from parity_tests.backends.records import GraphNode, LayerCall, MixingSite, ModelCall, RunOptions
from parity_tests.comparison.arrays import Arrays


class Tracer(abc.ABC):
    """Keeps one call's arithmetic in float64, supplies its random numbers, and collects the fields of `Observation`."""

    def __init__(self, call: ModelCall, options: RunOptions, draws: DrawStream) -> None:
        self.call, self.options, self.draws = call, options, draws
        self.used_tensors: dict[str, None] = {}  # an ordered set
        self.layer_calls: list[LayerCall] = []
        self.output_nodes: dict[str, GraphNode] = {}
        self.sites: list[MixingSite] = []
        self.used_float32 = self.has_underflow = False
        self.perturbation = (
            Perturbation(options.perturbation, options.perturbation_seed, draws.call_index)
            if options.perturbation
            else None
        )
        self._call_counts: Counter[str] = Counter()

    @abc.abstractmethod
    def trace_forward(self) -> contextlib.AbstractContextManager[None]:
        """Set the call's mode, and intercept the framework's operators and the model's layers within the block."""

    @abc.abstractmethod
    def record_inputs(self, inputs: Iterable[Any]) -> None: ...

    def convert_output(self, path: str, y: Any) -> Any:
        """The output tensor `y` in the reference's layout."""
        return y

    @abc.abstractmethod
    def record_outputs(self, outputs: Mapping[str, Any]) -> None: ...

    @abc.abstractmethod
    def backward(
        self, output_gradients: Sequence[tuple[Any, np.ndarray]], inputs: Mapping[str, Any]
    ) -> tuple[Arrays, Arrays]:
        """Backpropagate from (output, gradient) pairs. Return the gradients of `inputs` and of the parameters."""

    def _add_layer_call(
        self, layer: str, x: np.ndarray | None, input_node: GraphNode | None, settings: Mapping[str, Any]
    ) -> LayerCall:
        layer_call = LayerCall(layer, self._call_counts[layer], self.draws.call_index, x, input_node, settings)
        self._call_counts[layer] += 1
        self.layer_calls.append(layer_call)
        return layer_call
