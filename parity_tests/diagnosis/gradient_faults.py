"""Finds where the gradients first differ, in a recorded call whose outputs agree."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity_tests.backends.execution import create_output_gradients, run_model
from parity_tests.backends.records import Endpoint, LayerCall, Observation
from parity_tests.comparison.alignment import find_exact_layout
from parity_tests.comparison.arrays import are_values_equal
from parity_tests.comparison.codes import Reason, Title
from parity_tests.comparison.results import Result, Stage
from parity_tests.comparison.tolerances import get_max_abs
from parity_tests.diagnosis import layers
from parity_tests.diagnosis.activations import pair_layer_calls
from parity_tests.diagnosis.recorded_call import RecordedCall, list_path_nodes
from parity_tests.scenarios.model.comparison import Quantity, collect_call_arrays, compare_scenario

_RELATIVE_STEP = 1e-6  # of the finite differences


def find_gradient_faults(recorded: RecordedCall) -> Iterator[Result]:
    """The fault directly follows the last layer whose output gradient differs."""
    pair, tensors = recorded.pair, recorded.pair.port.tensors
    expected, actual = collect_call_arrays(pair, recorded.run, -1)
    call_results = compare_scenario(pair, recorded.run).results[-1]
    results = {quantity: result for quantity, result in call_results.items() if quantity.stage is Stage.GRADIENTS}
    differing = [quantity for quantity, result in results.items() if result.differs]
    differing_by_layer = {tensors[key.name].layer: key for key in differing if key.is_model_tensor}
    agreeing_layers = {tensors[key.name].layer for key in results if key.is_model_tensor and results[key].agrees}
    agreeing_layers -= differing_by_layer.keys()

    def is_frozen_in_one_model(quantity: Quantity) -> bool:
        return pair.weight_map.get_source_tensor(quantity.name).is_trainable != tensors[quantity.name].is_trainable

    def diagnose_parameter(quantity: Quantity, is_output_gradient_equal: bool) -> Result:
        source, tensor = pair.weight_map.get_source_tensor(quantity.name), tensors[quantity.name]
        evidence = layers.GradientEvidence(expected[quantity], actual[quantity], (source, tensor))
        reason = Reason.IN_CALL(call=recorded.call.title, subject=quantity.title, reason=results[quantity].reason)
        is_in_layer = is_output_gradient_equal or is_frozen_in_one_model(quantity)
        stage = Stage.LAYER if is_in_layer else Stage.LAYER_OUTPUT_GRADIENT
        cause = recorded.find_cause(layers.GRADIENT_CAUSES, evidence)
        return recorded.locate_fault(replace(results[quantity], reason=reason), stage, tensor.layer, cause)

    for reference, port in reversed(pair_layer_calls(pair, recorded.run)):
        gradients = _align_output_gradients(recorded, reference, port)
        if gradients and port.layer in differing_by_layer and is_frozen_in_one_model(differing_by_layer[port.layer]):
            # Its own gradients differ in any case, so they do not show whether a subgradient at 0 has an effect.
            gradients = np.where(port.y == 0, gradients[1], gradients[0]), gradients[1]
        # An output gradient that differs is no fault if the layer's own gradients agree all the same.
        if (
            gradients
            and port.layer not in agreeing_layers
            and (fault := _check_output_gradient(recorded, reference, port, *gradients))
        ):
            yield fault
            return
        if port.layer in differing_by_layer and port.index == 0:  # after all calls of the layer were checked
            yield (fault := diagnose_parameter(differing_by_layer.pop(port.layer), gradients is not None))
            if fault.stage is Stage.LAYER_OUTPUT_GRADIENT:
                return
    for quantity in list(differing_by_layer.values())[:1]:
        yield diagnose_parameter(quantity, is_output_gradient_equal=False)
    if len(differing) == 1 and not (quantity := differing[0]).is_model_tensor:
        evidence = layers.GradientEvidence(expected[quantity], actual[quantity])
        yield replace(
            results[quantity],
            title=Title.GRADIENT_TO_INPUT(name=quantity.name),
            cause=recorded.find_cause(layers.GRADIENT_CAUSES, evidence),
            stage=Stage.GRADIENTS,
            tensor=quantity.name,
        )


def _align_output_gradients(
    recorded: RecordedCall, reference: LayerCall, port: LayerCall
) -> tuple[np.ndarray, np.ndarray] | None:
    """The expected and the actual gradient in the port's layout, or None if the outputs do not correspond."""
    if recorded.call.at_nondifferentiable_points or reference.y is None or port.y is None:
        return None
    if (layout := find_exact_layout(reference.y, port.y)) is None:
        return None
    expected, actual = (0.0 * np.asarray(call.y) if call.gy is None else call.gy for call in (reference, port))
    return layout.transform_array(expected, actual), actual


def _check_output_gradient(
    recorded: RecordedCall, reference: LayerCall, port: LayerCall, expected: np.ndarray, actual: np.ndarray
) -> Result | None:
    if are_values_equal(actual, expected, 1e3 * recorded.tolerance, any_order=False):
        return None
    if not (fault := recorded.find_difference(Title.ITS, actual, expected)):
        return None
    evidence = layers.GradientEvidence(
        expected,
        actual,
        consumers=(
            _list_consumers(recorded.run.expected[-1], reference),
            _list_consumers(recorded.run.actual[-1], port),
        ),
        is_port_derivative_wrong=functools.partial(_is_port_derivative_wrong, recorded, port, expected, actual),
    )
    cause = recorded.find_cause(layers.GRADIENT_CAUSES, evidence)
    return recorded.locate_fault(fault, Stage.LAYER_OUTPUT_GRADIENT, port.layer, cause)


def _list_consumers(observation: Observation, call: LayerCall) -> set[str]:
    """The names of the operations between a layer's output and the following layers, including "layer" itself."""
    nodes = list_path_nodes(observation)
    reached = {node for node in nodes if node is call.output_node}
    for node in nodes:
        if not reached.isdisjoint(node.parents):
            reached.add(node)
    return {node.name for node in reached}


@dataclass(frozen=True)
class _OutputOffset:
    """A `LayerHook` that adds `offset` to the output of one layer call."""

    call: LayerCall
    offset: np.ndarray

    def on_layer_start(self, layer: str, x: np.ndarray | None) -> None:
        pass

    def replace_activation(self, call: LayerCall, endpoint: Endpoint) -> np.ndarray | None:
        keys = [(other.layer, other.index, other.model_call_index) for other in (call, self.call)]
        return call.y + self.offset if endpoint == "y" and keys[0] == keys[1] else None


def _is_port_derivative_wrong(
    recorded: RecordedCall, port: LayerCall, expected: np.ndarray, actual: np.ndarray
) -> bool:
    """Whether finite differences of the port's forward pass give `expected`, and not its own gradient `actual`."""
    pair, run = recorded.pair, recorded.run
    direction = actual - expected
    offset = direction * (_RELATIVE_STEP * get_max_abs(np.asarray(port.y)) / get_max_abs(direction))

    def compute_objective(sign: int) -> float:
        options = replace(run.reference_options, record=True, layer_hook=_OutputOffset(port, sign * offset))
        observation = run_model(pair.port, run.scenario.states.port, run.scenario.remove_backward().calls, options)[-1]
        outputs = observation.outputs
        return sum(np.vdot(y, gy) for y, gy in create_output_gradients(recorded.call, outputs, outputs))

    derivative = (compute_objective(1) - compute_objective(-1)) / 2
    return bool(100 * abs(derivative - np.vdot(expected, offset)) < abs(derivative - np.vdot(actual, offset)))
