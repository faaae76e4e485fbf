"""The call in which two models first differ, with every layer's activations."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity_tests.backends.records import GraphNode, ModelCall, Observation
from parity_tests.comparison.arrays import Arrays, compare_arrays
from parity_tests.comparison.codes import Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, Stage
from parity_tests.comparison.tolerances import get_max_abs
from parity_tests.diagnosis.paths import collect_upstream_nodes
from parity_tests.diagnosis.registry import DiagnosisContext, KnownCause, find_matching_cause
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.run import ScenarioResult

_TITLE_BY_STAGE = {Stage.LAYER_INPUT: Title.LAYER_INPUT, Stage.LAYER_OUTPUT_GRADIENT: Title.GRADIENT_TO_LAYER}


@dataclass(frozen=True)
class RecordedCall:
    """The last call of `run`. `tolerance` is relative to a tensor's magnitude."""

    pair: ModelPair
    run: ScenarioResult
    tolerance: float

    @property
    def call(self) -> ModelCall:
        return self.run.scenario.calls[-1]

    @property
    def context(self) -> DiagnosisContext:
        scenario = self.run.scenario
        has_generic_values = scenario.activation_scale == self.call.loss_factor == 1 and not scenario.has_user_weights
        return DiagnosisContext(self.pair.reference.name, self.pair.port.name, has_generic_values)

    @functools.cached_property
    def reference_state(self) -> Arrays:
        """The state just before the call."""
        changes = self.run.expected[-2].changed_state if len(self.run.expected) > 1 else {}
        return self.pair.reference.initial_state | self.run.scenario.states.reference | changes

    def find_cause(self, registry: Iterable[KnownCause], evidence: Any, may_fit: bool = True) -> Text | None:
        """Without `may_fit`, no cause is tried that solves for a factor."""
        return find_matching_cause(
            registry, evidence, self.context if may_fit else self.context._replace(has_generic_values=False)
        )

    def find_difference(self, subject: Text, actual: np.ndarray | None, expected: np.ndarray | None) -> Result | None:
        """A result if the arrays differ, for `locate_fault` or the caller to give a title."""
        assert actual is not None and expected is not None
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        if not expected.size or not np.isfinite(expected).all():
            return None
        actual = actual.reshape(expected.shape) if actual.size == expected.size else actual
        result = compare_arrays(subject, actual, expected, self.tolerance * get_max_abs(expected))
        if not result.differs:
            return None
        return replace(result, reason=Reason.IN_CALL(call=self.call.title, subject=subject, reason=result.reason))

    def locate_fault(self, fault: Result, stage: Stage, layer: str, cause: Text | None) -> Result:
        layer_title = self.pair.weight_map.describe_layer(layer)
        title = _TITLE_BY_STAGE[stage](layer=layer_title) if stage in _TITLE_BY_STAGE else layer_title
        return replace(fault, title=title, stage=stage, layer=layer, cause=cause)


def list_path_nodes(observation: Observation) -> list[GraphNode]:
    """The operations on the paths between the layers, and to the outputs."""
    ends = (*(call.input_node for call in observation.layer_calls), *observation.output_nodes.values())
    return [node for end in ends if end for node in collect_upstream_nodes(end)]
