"""Finds the activations and the state that differ in a recorded call."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity_tests.backends.records import GraphNode, LayerCall
from parity_tests.comparison.alignment import find_exact_layout
from parity_tests.comparison.arrays import are_values_equal
from parity_tests.comparison.codes import Title
from parity_tests.comparison.results import Result, Stage
from parity_tests.diagnosis import layers, paths
from parity_tests.diagnosis.activations import ROUNDING_TOLERANCE, Activation, align_layer_calls, match_padding
from parity_tests.diagnosis.recorded_call import RecordedCall
from parity_tests.scenarios.model.comparison import collect_call_arrays


def find_activation_faults(recorded: RecordedCall, benign: set[Activation]) -> Iterator[Result]:
    """In order of execution. The caller decides which of those after the first are faults of their own."""
    is_propagated = False
    for fault in _compare_activations(recorded, benign):
        is_propagated |= fault is None
        if fault and (fault.cause or not is_propagated):
            yield fault


def _compare_activations(recorded: RecordedCall, benign: set[Activation]) -> Iterator[Result | None]:
    """None stands for a difference that can be neither located nor replaced, since its layout is unknown."""
    reported_inputs: dict[int, np.ndarray] = {}  # the port's input, by the `id` of the reference's
    for reference, port in align_layer_calls(recorded.pair, recorded.run):
        if (port.layer, port.index, "x") in benign:
            continue
        outputs_agree = (
            reference.y is None or port.y is None or are_values_equal(port.y, reference.y, recorded.tolerance)
        )
        is_output_wrong = not outputs_agree and (port.layer, port.index, "y") not in benign
        x = _get_comparable_input(reference, port)
        is_permuted = are_values_equal(x, reference.x, recorded.tolerance)
        input_fault = None
        if x is not None and not (outputs_agree and is_permuted):
            input_fault = _check_layer_input(recorded, reference, port, x)
        if input_fault and not np.array_equal(reported_inputs.get(id(reference.x), ()), np.asarray(x)):
            reported_inputs[id(reference.x)] = np.asarray(x)  # layers may share an input
            yield input_fault
        if input_fault and np.asarray(x).size != np.asarray(reference.x).size:
            continue  # the input was not replaced, so the output says nothing about the layer
        if is_output_wrong and (
            fault := _check_layer_output(recorded, reference, port, x is not None and not input_fault)
        ):
            yield fault
        elif is_output_wrong and np.asarray(port.y).shape != np.asarray(reference.y).shape:
            yield None
    yield from _check_model_outputs(recorded)


def find_state_faults(recorded: RecordedCall, benign: set[Activation] | None) -> Iterator[Result]:
    """Each layer input that differs was replaced, unless it is in `benign`. With None, no input was replaced."""
    if recorded.call.update:
        return
    pair = recorded.pair
    expected_arrays, actual_arrays = collect_call_arrays(pair, recorded.run, -1)
    state_before = pair.weight_map.to_port(recorded.reference_state)
    calls = {port.layer: (reference, port) for reference, port in align_layer_calls(pair, recorded.run)}
    reported = []
    for quantity, expected in expected_arrays.items():
        if quantity.stage is Stage.STATE and (
            fault := recorded.find_difference(quantity.title, actual_arrays[quantity], expected)
        ):
            tensor = pair.port.tensors[quantity.name]
            reference, port = calls.get(tensor.layer, (None, None))
            port_input = port.x if port and (benign is None or (port.layer, port.index, "x") in benign) else None
            evidence = layers.StateEvidence(
                tensor,
                pair.weight_map.get_source_tensor(quantity.name).role,
                state_before[quantity.name],
                expected,
                actual_arrays[quantity],
                reference,
                recorded.call.train,
                pair.port.name,
                port_input,
            )
            cause = recorded.find_cause(layers.STATE_CAUSES, evidence)
            if (
                not cause
                and reference
                and port_input is not None
                and not are_values_equal(port_input, reference.x, recorded.tolerance)
            ):
                continue  # a shift of BatchNorm's input shows only in its running mean
            if (tensor.layer, cause) not in reported:  # a wrong momentum shows in both running statistics
                reported.append((tensor.layer, cause))
                yield recorded.locate_fault(replace(fault, tensor=tensor.name), Stage.LAYER, tensor.layer, cause)


def _get_comparable_input(reference: LayerCall, port: LayerCall) -> np.ndarray | None:
    """The port's input, or None if it cannot be told whether it corresponds to the reference's."""
    if reference.x is None or port.x is None or not reference.input_node or not port.input_node:
        return None
    if reference.x.size == port.x.size:
        return port.x
    if reference.x.ndim != port.x.ndim or reference.y is None or port.y is None:
        return None
    ends = reference.input_node, port.input_node
    is_padded = any(node.name == "pad" for end in ends for node in paths.collect_upstream_nodes(end))
    if is_padded and layers.has_different_padding(reference, port):  # one model pads before the layer, the other in it
        x = match_padding(port.x, reference.x)
        is_equal = are_values_equal(x, reference.x, ROUNDING_TOLERANCE, any_order=False)
        # A cropped border that is not zero may be data, from an earlier operation that gave a larger map.
        return None if is_equal and np.count_nonzero(x) < np.count_nonzero(port.x) else x
    return port.x


def _create_path_evidence(
    recorded: RecordedCall, reference_end: GraphNode, port_end: GraphNode, actual: np.ndarray
) -> paths.PathEvidence:
    rates = {request.rate for request in recorded.run.expected[-1].draw_requests if request.rate}
    if recorded.run.strategy.coupling.suppress_noise and any(r.rate for r in recorded.run.actual[-1].draw_requests):
        rates.add(0.0)  # an extra dropout that keeps every element only rescales
    train, tolerance = recorded.call.train, 10 * recorded.tolerance
    return paths.PathEvidence(reference_end, port_end, actual, train, tolerance, rates, recorded.pair.port.name)


def _check_layer_input(recorded: RecordedCall, reference: LayerCall, port: LayerCall, x: np.ndarray) -> Result | None:
    if not (fault := recorded.find_difference(Title.INPUT, x, reference.x)):
        return None
    assert reference.input_node and port.input_node
    evidence = _create_path_evidence(recorded, reference.input_node, port.input_node, x)
    return recorded.locate_fault(fault, Stage.LAYER_INPUT, port.layer, recorded.find_cause(paths.CAUSES, evidence))


def _check_layer_output(
    recorded: RecordedCall, reference: LayerCall, port: LayerCall, is_input_equal: bool
) -> Result | None:
    """If the inputs differ, the layers may do different parts of the work. Only a known fault is then reported."""
    if not (fault := recorded.find_difference(Title.OUTPUT(name="output"), port.y, reference.y)):
        return None
    layer = recorded.pair.reference.layers[reference.layer]
    weights = {role: recorded.reference_state[tensor.name] for role, tensor in layer.tensors.items()}
    port_roles = set(recorded.pair.port.layers[port.layer].tensors)
    evidence = layers.OutputEvidence(
        layer.kind, reference, port, weights, port_roles, recorded.call.train, 10 * recorded.tolerance
    )
    # A missing bias explains the difference, though on an input of zeros the factor 0 fits too.
    lacks_tensor = any(
        tensor.is_trainable
        for tensor in recorded.pair.weight_map.unpaired_reference_tensors
        if tensor.layer == layer.name
    )
    cause = recorded.find_cause(layers.OUTPUT_CAUSES, evidence, may_fit=is_input_equal and not lacks_tensor)
    return recorded.locate_fault(fault, Stage.LAYER, port.layer, cause) if is_input_equal or cause else None


def _check_model_outputs(recorded: RecordedCall) -> Iterator[Result]:
    expected, actual = recorded.run.expected[-1], recorded.run.actual[-1]
    for path, y in expected.outputs.items():
        if path in actual.outputs and (fault := recorded.find_difference(Title.ITS, actual.outputs[path], y)):
            reference_node, port_node = (
                observation.output_nodes.get(path, GraphNode("constant", value=y)) for observation in (expected, actual)
            )
            output = actual.outputs[path]
            if output.shape == y.shape and (layout := find_exact_layout(y, np.asarray(reference_node.value))):
                output = layout.transform_array(
                    output, reference_node.value
                )  # the graph may have another layout than the output
            evidence = _create_path_evidence(recorded, reference_node, port_node, output)
            cause = recorded.find_cause(paths.CAUSES, evidence) if y.dtype.kind == "f" else None
            yield replace(fault, title=Title.PATH_TO_OUTPUT(name=path), cause=cause, stage=Stage.OUTPUTS, tensor=path)
