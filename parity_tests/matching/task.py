"""The input of weight matching."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.execution import run_model
from parity_tests.backends.records import RUNNING_STATISTICS, ModelCall, RunOptions, TensorInfo
from parity_tests.comparison.arrays import Arrays
from parity_tests.matching.weight_map import MapEntry

MATCH_TOLERANCE = 1e-6  # relative to a tensor's magnitude. It affects only the pairing, never a verdict.


@dataclass(frozen=True)
class MatchingTask:
    """Two models whose tensors are to be paired, the data to run them on, and the pairs that are already known."""

    reference: ModelAdapter
    port: ModelAdapter
    calls: Sequence[ModelCall]  # one for each mode
    state: Arrays  # the reference runs with these tensors, and the port receives them through the map
    known_layer_pairs: Mapping[str, str]  # port layer -> reference layer
    user_entries: Sequence[MapEntry]  # from --map
    random_buffers: Collection[str]  # of both models

    def needs_counterpart(self, tensor: TensorInfo) -> bool:
        return tensor.is_parameter or tensor.role in RUNNING_STATISTICS or tensor.name in self.random_buffers

    @functools.cached_property
    def port_layer_order(self) -> list[str]:
        """The port's layers by first use after the first call, and then those that no such call uses."""
        used_layers = (self.port.tensors[name].layer for name in self.list_later_tensors(self.port))
        return list(dict.fromkeys([*used_layers, *self.port.layers]))

    def list_later_tensors(self, model: ModelAdapter) -> list[str]:
        """The tensors that `model` uses in the calls after the first, which are in training, by first use."""
        observations = run_model(model, {}, self.calls[1:], RunOptions())
        return [name for observation in observations for name in observation.used_tensors]
