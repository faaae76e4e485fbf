"""Pairs the recorded activations of two models, and finds those whose difference is no fault."""

import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from parity_tests.backends.records import Endpoint, GraphNode, LayerCall, Observation
from parity_tests.comparison.alignment import (
    LAYOUT_TOLERANCE,
    Layout,
    align_activation,
    find_exact_layout,
    generate_equal_rows,
)
from parity_tests.comparison.arrays import are_values_equal
from parity_tests.diagnosis.paths import collect_upstream_nodes
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.run import ScenarioResult

ROUNDING_TOLERANCE = 1e-13  # relative to a tensor's magnitude
Activation = tuple[str, int, Endpoint]  # the port's layer, the index of its call, and its input or output
_MODEL_OUTPUT = -1  # in place of the index of a layer call


def pair_layer_calls(pair: ModelPair, run: ScenarioResult) -> list[tuple[LayerCall, LayerCall]]:
    """The (reference, port) calls of paired layers in the last call of `run`, in the reference's order."""
    layer_pairs, reference_calls = pair.weight_map.layer_pairs, run.expected[-1].layer_calls
    port_calls = {(layer_pairs.get(call.layer), call.index): call for call in run.actual[-1].layer_calls}
    expected_inputs, actual_inputs = defaultdict(list), defaultdict(list)
    for call in reference_calls:
        expected_inputs[call.layer].append(call.x)
    for (layer, _), call in port_calls.items():
        actual_inputs[layer].append(call.x)
    layers = {
        layer for layer, inputs in expected_inputs.items() if _has_corresponding_calls(actual_inputs[layer], inputs)
    }
    return [(call, port_calls[call.layer, call.index]) for call in reference_calls if call.layer in layers]


def _has_corresponding_calls(actual: list[Any], expected: list[Any]) -> bool:
    """The arguments are the inputs of one layer's calls.

    They do not correspond if one model omits a call, as on an initial state of zeros, or if the models divide the same
    rows differently, as by sequence and by time step.
    """
    if len(actual) != len(expected):
        return False
    if len(actual) == 1 or any(x is None for x in (*actual, *expected)):
        return True
    if all(are_values_equal(x, y, LAYOUT_TOLERANCE) for x, y in zip(actual, expected, strict=True)):
        return True
    return not are_values_equal(
        np.concatenate(actual, axis=None), np.concatenate(expected, axis=None), LAYOUT_TOLERANCE
    )


def find_first_rearranged_layer(pair: ModelPair, run: ScenarioResult, before: str | None) -> str | None:
    """The port's first layer before the layer `before` that got the reference's rows in another order or grouping."""
    for reference, port in itertools.takewhile(lambda calls: calls[1].layer != before, pair_layer_calls(pair, run)):
        x, expected = port.x, reference.x
        if x is None or expected is None or x.shape[-1:] != expected.shape[-1:] or not find_exact_layout(expected, x):
            continue
        if x.shape != expected.shape or not are_values_equal(x, expected, LAYOUT_TOLERANCE, any_order=False):
            return port.layer
    return None


def align_layer_calls(pair: ModelPair, run: ScenarioResult) -> list[tuple[LayerCall, LayerCall]]:
    """`pair_layer_calls`, with the port's activations in the reference's layout where that can be determined."""
    known_layouts: list[Layout] = []

    def align_endpoint(actual: np.ndarray | None, expected: np.ndarray | None) -> np.ndarray | None:
        aligned = None if actual is None or expected is None else align_activation(actual, expected, known_layouts)
        return actual if aligned is None else aligned

    calls = []
    for reference, port in pair_layer_calls(pair, run):
        is_scrambled = _is_input_scrambled(pair.port.layers[port.layer].kind, port.x, reference.x)
        x = port.x if is_scrambled else align_endpoint(port.x, reference.x)
        calls.append((reference, replace(port, x=x, y=align_endpoint(port.y, reference.y))))
    return calls


def _is_input_scrambled(kind: str, actual: np.ndarray | None, expected: np.ndarray | None) -> bool:
    """Whether `actual` is a permutation of `expected` that a layer of `kind` does not commute with."""
    if (
        actual is None
        or expected is None
        or actual.ndim < 2
        or not are_values_equal(actual, expected, LAYOUT_TOLERANCE)
    ):
        return False
    if kind in ("conv", "depthwise"):
        return True
    # The search below takes quadratic time if many rows are equal, as on an input of zeros.
    is_identical = actual.shape == expected.shape and are_values_equal(
        actual, expected, LAYOUT_TOLERANCE, any_order=False
    )
    if kind == "embedding" or is_identical:
        return False
    if kind == "norm":
        actual, expected = np.moveaxis(actual, 1, -1), np.moveaxis(expected, 1, -1)
    return not all(map(len, generate_equal_rows(actual, expected.reshape(-1, actual.shape[-1]))))


def match_padding(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Crop or zero-pad the borders of `actual` to the shape of `expected`. An odd excess may be at either end."""
    excess = np.subtract(actual.shape, expected.shape)
    candidates = []
    for leading in (excess // 2, excess - excess // 2):
        padded = np.pad(actual, np.maximum(0, np.stack([-leading, leading - excess], axis=1)))
        starts = np.maximum(0, leading)
        candidates.append(padded[tuple(map(slice, starts, starts + expected.shape))])
    return min(candidates, key=lambda candidate: abs(candidate - expected).sum())


def find_benign_differences(
    pair: ModelPair, run: ScenarioResult, tolerance: float, replaced_layers: Collection[str | None] = ()
) -> set[Activation]:
    """The activations after which the models agree again: they only divide the work between layers differently.

    Agreement after `replaced_layers` says nothing about what precedes them.
    """
    expected, actual = run.expected[-1], run.actual[-1]
    consumers = _collect_consumers(actual)
    call_indices = {id(call): index for index, call in enumerate(actual.layer_calls)}
    outputs_agree = all(
        are_values_equal(actual.outputs.get(path), y, tolerance, any_order=False)
        for path, y in expected.outputs.items()
    )
    agrees_at = {_MODEL_OUTPUT: outputs_agree}  # by the index of a layer call, for its input
    benign: set[Activation] = set()
    for reference, port in reversed(pair_layer_calls(pair, run)):
        indices = consumers[port.output_node]
        agrees_downstream = bool(indices) and all(agrees_at.get(index) for index in indices)
        agrees_downstream &= port.layer not in replaced_layers
        is_benign = agrees_downstream or are_values_equal(port.y, reference.y, tolerance)
        if is_benign:
            benign |= {(port.layer, port.index, "x"), (port.layer, port.index, "y")}
        agrees_at[call_indices[id(port)]] = is_benign or are_values_equal(
            port.x, reference.x, tolerance, any_order=False
        )
    return benign


def find_ineffective_replacements(recorded: ScenarioResult, corrected: ScenarioResult) -> set[Activation]:
    """The outputs whose replacement changed no later input, as where the port masks an embedding after the layer."""
    before, after = recorded.actual[-1].layer_calls, corrected.actual[-1].layer_calls
    if len(before) != len(after):
        return set()
    consumers = _collect_consumers(recorded.actual[-1])
    return {
        (call.layer, call.index, "y")
        for call in before
        if (indices := consumers[call.output_node]) and _MODEL_OUTPUT not in indices
        if all(are_values_equal(before[i].x, after[i].x, ROUNDING_TOLERANCE, any_order=False) for i in indices)
    }


def _collect_consumers(observation: Observation) -> dict[GraphNode, list[int]]:
    """For each node, the indices of the layer calls whose input depends directly on it."""
    ends = [(index, call.input_node) for index, call in enumerate(observation.layer_calls)]
    ends += [(_MODEL_OUTPUT, node) for node in observation.output_nodes.values()]
    consumers = defaultdict(list)
    for index, end in ends:
        for node in collect_upstream_nodes(end) if end else ():
            consumers[node].append(index)
    return consumers
