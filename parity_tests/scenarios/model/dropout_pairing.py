"""Pairs the elements of two models' dropouts, where they are drawn in other layouts or in other parts.

A probe runs both models with dropout keeping every element, and pairs the elements by the values of the dropouts'
inputs. The pairing is fixed before any number is drawn, and gives each number to at most one element of each model.
So each model's draws stay independent, whatever is paired.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity_tests.backends.execution import run_model
from parity_tests.backends.patching.draws import Coupling, DropoutPairing, create_keyed_rng
from parity_tests.backends.pytree import tree_map_with_path
from parity_tests.backends.records import ModelCall, RunOptions
from parity_tests.comparison.alignment import LAYOUT_TOLERANCE, find_exact_layout, generate_equal_rows
from parity_tests.comparison.arrays import are_values_equal
from parity_tests.scenarios.model.pair import ModelPair

type DropoutInputs = dict[int, np.ndarray]  # by the index of the dropout within one call
type Group = tuple[list[int], list[int]]  # the reference's and the port's dropouts that apply to the same values
_UNPAIRED = -1
_MAX_SAMPLED_ROWS = 256  # of one dropout's input, to find the dropouts that share values with it


class DropoutPairer:
    """Caches the pairings of one pair of models."""

    def __init__(self, pair: ModelPair) -> None:
        self._pair = pair
        self._pairings: dict[Hashable, tuple[DropoutPairing, ...]] = {}

    def pair_calls(self, coupling: Coupling, calls: Sequence[ModelCall]) -> tuple[DropoutPairing, ...]:
        """A pairing for each of `calls`. `coupling` applies to the other draws, which may select the branches."""
        probes = [self._create_probe(call, index) for index, call in enumerate(calls)]
        key = coupling, *map(self._compute_key, probes)
        if key not in self._pairings:
            pair = self._pair
            states, options = pair.sample_states(), RunOptions(replace(coupling, suppress_noise=True))
            options = replace(options, reference_names=pair.weight_map.layer_pairs)
            expected, actual = (
                run_model(model, states.get_state(model), probes, options) for model in (pair.reference, pair.port)
            )
            self._pairings[key] = tuple(
                pair_dropouts(reference.dropout_inputs, port.dropout_inputs)
                for reference, port in zip(expected, actual, strict=True)
            )
        return self._pairings[key]

    def _create_probe(self, call: ModelCall, call_index: int) -> ModelCall:
        """Sparse or saturating inputs would make many elements equal, so generated floats are replaced."""
        inputs, rng = self._pair.inputs, create_keyed_rng("dropout probe", call_index)

        def replace_with_random_floats(_: str, x: np.ndarray) -> np.ndarray:
            if x.dtype.kind != "f":
                return x
            values = rng.standard_normal(x.shape, np.float32)
            return abs(values) if inputs.nonnegative else values

        args = call.args if inputs.user_call else tree_map_with_path(call.args, replace_with_random_floats)
        return replace(call, args=args, backward=False, update=False)

    def _compute_key(self, probe: ModelCall) -> Hashable:
        arrays = []
        if not self._pair.inputs.user_call:
            tree_map_with_path(probe.args, lambda _, x: arrays.append((x.shape, hash(x.tobytes()))))
        return probe.train, probe.method, probe.scalar_uniform, *arrays


def pair_dropouts(expected: Mapping[int, np.ndarray], actual: Mapping[int, np.ndarray]) -> DropoutPairing:
    """Number the elements of the reference's dropouts, and give each of the port's the number of its counterpart."""
    reference_indices: DropoutInputs = {}
    port_indices: DropoutInputs = {}
    count = 0
    unpaired = dict(expected), dict(actual)
    for group in _generate_groups(*unpaired):
        if (indices := _pair_group([expected[i] for i in group[0]], [actual[i] for i in group[1]])) is None:
            continue
        for inputs, ids, flat_indices, result in zip(
            unpaired, group, indices, (reference_indices, port_indices), strict=True
        ):
            stops = np.cumsum([inputs[index].size for index in ids])
            for index, part in zip(ids, np.split(count + flat_indices, stops[:-1]), strict=True):
                result[index] = part.reshape(inputs.pop(index).shape)
        count += 1 + max(int(flat_indices.max()) for flat_indices in indices)
    return DropoutPairing(reference_indices, port_indices, count)


def _generate_groups(expected: DropoutInputs, actual: DropoutInputs) -> Iterator[Group]:
    """Candidates for `_pair_group`. The caller removes each group that it pairs from both dictionaries."""
    groups: list[tuple[set[int], set[int]]] = []  # the connected components of the dropouts that share a row
    for port_index, x in actual.items():
        reference_ids, port_ids = {index for index, y in expected.items() if _has_common_row(x, y)}, {port_index}
        for group in [group for group in groups if group[0] & reference_ids]:
            groups.remove(group)
            reference_ids, port_ids = reference_ids | group[0], port_ids | group[1]
        if reference_ids:
            groups.append((reference_ids, port_ids))
    yield from ((sorted(reference_ids), sorted(port_ids)) for reference_ids, port_ids in groups)
    for port_index, reference_index in itertools.product(list(actual), list(expected)):  # as with another last axis
        are_unpaired = port_index in actual and reference_index in expected
        if are_unpaired and actual[port_index].size == expected[reference_index].size:
            yield [reference_index], [port_index]


def _has_common_row(first: np.ndarray, second: np.ndarray) -> bool:
    """Rows of zeros, as in padding or an initial state, occur in unrelated tensors and are ignored."""
    if first.shape[-1:] != second.shape[-1:] or not first.ndim or not first.size or not second.size:
        return False
    smaller, larger = sorted((first, second), key=np.size)
    rows = smaller.reshape(-1, smaller.shape[-1])
    rows = rows[rows.any(axis=1)][:_MAX_SAMPLED_ROWS]
    return bool(rows.size) and any(map(len, generate_equal_rows(rows, larger)))


def _pair_group(expected: list[np.ndarray], actual: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """An index for each element of `expected` and of `actual`, in order, which is equal for counterparts."""
    source, target = _join_inputs(expected), _join_inputs(actual)
    if not source.size:
        return None
    # Repeated tokens make the rows ambiguous, so first try steps against sequences, which the parts' lengths determine.
    for parts, others in ((expected, target), (actual, source)):
        if len(parts) > 1 and source.size == target.size:
            rows = [x.reshape(-1, x.shape[-1]) for x in parts]
            order = np.argsort(np.concatenate([np.arange(len(x)).repeat(x.shape[1]) for x in rows]), kind="stable")
            if are_values_equal(np.concatenate(rows, axis=None)[order], others, LAYOUT_TOLERANCE, any_order=False):
                return (np.arange(source.size), order) if parts is expected else (order, np.arange(source.size))
    if not (layout := find_exact_layout(source, target)):
        return None
    reference_indices = np.arange(source.size)
    port_indices = layout.transform_array(
        reference_indices.reshape(source.shape), np.full(target.shape, _UNPAIRED)
    ).flatten()
    is_padding = port_indices == _UNPAIRED
    port_indices[is_padding] = source.size + np.arange(is_padding.sum())
    return reference_indices, port_indices


def _join_inputs(inputs: list[np.ndarray]) -> np.ndarray:
    """The steps or sequences of one tensor, stacked or, if their lengths differ, concatenated."""
    if len(inputs) == 1:
        return inputs[0]
    rows = [x.reshape(-1, x.shape[-1]) for x in inputs]
    with contextlib.suppress(ValueError):
        return np.stack(rows)
    return np.concatenate(rows)
