"""Loads the checkpoints that a user gives with --weights, --torch-weights and the like."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from parity_tests.backends.base import Backend, ModelAdapter
from parity_tests.checkpoints.model_state import read_model_state
from parity_tests.checkpoints.readers import ConversionError, open_checkpoint
from parity_tests.comparison.arrays import Arrays, compare_array_dicts
from parity_tests.comparison.codes import Section, Title
from parity_tests.comparison.results import Result
from parity_tests.comparison.tolerances import get_max_abs
from parity_tests.diagnosis.checkpoints import diagnose_checkpoints
from parity_tests.errors import CouldNotCheck
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.states import StatePair


def assign_checkpoints(
    reference: Backend,
    port: Backend,
    reference_path: str | Path | None,
    paths_by_framework: Mapping[str, str | Path | None],
) -> tuple[str | Path | None, str | Path | None]:
    """Return the paths of the reference's checkpoint and of the port's."""
    paths = {framework: path for framework, path in paths_by_framework.items() if path is not None}
    port_path = paths.pop(port.framework, None)
    for framework, path in paths.items():
        if framework != reference.framework:
            raise CouldNotCheck(f"--{framework}-weights was given, but there is no --{framework} model.")
        if reference_path is not None:
            raise CouldNotCheck(f"--weights and --{framework}-weights both name the reference's checkpoint. Give one.")
        reference_path = path
    return reference_path, port_path


def load_user_states(
    pair: ModelPair, reference_path: str | Path | None, port_path: str | Path | None
) -> tuple[StatePair | None, list[Result]]:
    """Either file gives the states of both models. If there are two, the result says whether they are equal."""
    if reference_path is None and port_path is None:
        return None, []
    port_state = {} if port_path is None else _read_state(port_path, pair.port)
    if reference_path is None:
        reference_state, results = pair.map_state(port_state, from_port=True), []
    else:
        reference_state = _read_state(reference_path, pair.reference)
        results = [_compare_checkpoints(pair, reference_state, port_state)] if port_state else []
    return StatePair(reference_state, port_state | pair.map_state(reference_state, from_port=False)), results


def _read_state(path: str | Path, model: ModelAdapter) -> Arrays:
    try:
        if model.backend.mirror is None:
            return model.read_checkpoint(Path(path))
        with open_checkpoint(Path(path)) as checkpoint:
            _, state = read_model_state(checkpoint, model)
    except ConversionError as error:
        raise CouldNotCheck(f"{path} cannot be loaded into the {model.name} model. {error}") from None
    return state


def _compare_checkpoints(pair: ModelPair, reference_state: Arrays, port_state: Arrays) -> Result:
    """To the precision of the narrowest dtype in either."""
    float_arrays = [array for array in (*reference_state.values(), *port_state.values()) if array.dtype.kind == "f"]
    eps = max(float(np.finfo(array.dtype).eps) for array in float_arrays)
    actual = {name: array.astype(np.float64) for name, array in pair.weight_map.to_reference(port_state).items()}
    stored_state = pair.port.merge_redundant_tensors(pair.weight_map.to_port(reference_state))
    reference_state = reference_state | pair.weight_map.to_reference(stored_state)
    expected = {name: reference_state[name].astype(np.float64) for name in actual}
    tolerances = {name: eps * get_max_abs(array) for name, array in expected.items()}
    result = compare_array_dicts(Title.CHECKPOINTS, actual, expected, tolerances)
    cause = None if result.agrees else diagnose_checkpoints(expected, actual, eps)
    return replace(result, cause=cause, section=Section.TENSORS)
