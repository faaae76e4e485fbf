"""Resamples weights with which part of a model has no effect, as when every ReLU of a narrow layer is off.

A fault in that part changes no output and no gradient, so no comparison with those weights can detect it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity_tests.backends.execution import run_model
from parity_tests.backends.records import Observation, RunOptions
from parity_tests.errors import UserCodeError
from parity_tests.scenarios.model.coupling import CouplingState
from parity_tests.scenarios.model.pair import ModelPair

MAX_RESAMPLING_ATTEMPTS = 16
_RECURRENT_ROLE = re.compile(r"[wb]\d|(weight|bias)_(ih|hh).*")


def find_nonzero_gradients(observation: Observation) -> dict[str, bool]:
    """Return whether each parameter that received a gradient has a nonzero element in it."""
    return {name: bool(gradient.any()) for name, gradient in observation.gradients.items()}


def find_dead_matrices(pair: ModelPair, calls: Sequence[Mapping[str, bool]]) -> set[str]:
    """Return the reference's matrices whose gradient is 0 in all `calls`, which are from `find_nonzero_gradients`."""
    matrices = {name for call in calls for name in call if pair.reference.tensors[name].is_matrix}
    return {name for name in matrices if not any(call.get(name) for call in calls)}


def drop_disconnected_matrices(pair: ModelPair, dead_matrices: set[str]) -> set[str]:
    """Omit the matrices that no weights or inputs would give a gradient: they hide no fault."""
    switched_off = set()
    for layer in {pair.reference.tensors[name].layer for name in dead_matrices}:
        tensors = pair.reference.layers[layer].tensors
        matrices = {tensor.name for tensor in tensors.values() if tensor.is_matrix}
        # If only the first step of a recurrent layer is used, some of its matrices act on a state of zeros.
        is_recurrent = all(_RECURRENT_ROLE.fullmatch(role) for role in tensors)
        if not (is_recurrent and matrices - dead_matrices) and _has_path_to_outputs(pair, matrices & dead_matrices):
            switched_off |= matrices & dead_matrices
    return switched_off


def _has_path_to_outputs(pair: ModelPair, names: set[str]) -> bool:
    """NaN passes through a ReLU that is off, but not through a result that the model discards."""
    state = pair.sample_states().reference
    state |= {name: np.full(pair.reference.tensors[name].shape, np.nan) for name in names}
    try:
        observations = run_model(pair.reference, state, pair.inputs.create_first_calls(pair.modes), RunOptions())
    except UserCodeError:
        return True
    return any(np.isnan(y).any() for observation in observations for y in observation.outputs.values())


def find_live_weights(pair: ModelPair, dead_matrices: set[str], coupling_state: CouplingState) -> Iterator[ModelPair]:
    """Yield `pair` with as few other samples of the weights as give the most `dead_matrices` a gradient."""
    options = RunOptions(coupling_state.strategies[0].coupling, pair.weight_map.layer_pairs)
    calls = [pair.inputs.create_call("", "resampled weights", train) for train in pair.modes]

    def create_candidate(attempt: int) -> ModelPair:
        return replace(pair, reference_sampler=pair.reference_sampler.create_independent_sampler(attempt))

    live_matrices: dict[int, set[str]] = {}  # by attempt
    for attempt in range(1, MAX_RESAMPLING_ATTEMPTS + 1):
        if dead_matrices <= set().union(*live_matrices.values()):
            break
        observations = run_model(pair.reference, create_candidate(attempt).sample_states().reference, calls, options)
        gradients = list(map(find_nonzero_gradients, observations))
        live_matrices[attempt] = {name for name in dead_matrices if any(call.get(name) for call in gradients)}
    while any(live_matrices.values()):
        attempt, covered = max(live_matrices.items(), key=lambda item: len(item[1]))
        yield create_candidate(attempt)
        live_matrices = {other: names - covered for other, names in live_matrices.items()}
