"""Converting a checkpoint of a user's model, validated by running both models on the converted weights."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parity_tests.backends.base import Backend, ModelAdapter
from parity_tests.checkpoints.model_state import (
    describe_skipped_entries,
    format_names,
    has_all_parameters,
    read_model_state,
)
from parity_tests.checkpoints.readers import OPTIMIZER_REQUIREMENT, Checkpoint, ConversionError, open_checkpoint
from parity_tests.checkpoints.writers import ConversionResult
from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.codes import Title
from parity_tests.comparison.results import Stage
from parity_tests.comparison.tolerances import get_max_abs
from parity_tests.conversion.uncarried_tensors import describe_uncarried_tensors, require_counterparts
from parity_tests.diagnosis.fault_localization import localize_faults
from parity_tests.report import render_result
from parity_tests.scenarios.model.comparison import ScenarioComparison
from parity_tests.scenarios.model.coupling import create_coupling_state, run_with_shared_draws
from parity_tests.scenarios.model.factories import create_factories, is_builtin_name
from parity_tests.scenarios.model.inputs import ValueKind, parse_inputs
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.roles import ModelArgument, assign_roles
from parity_tests.scenarios.model.run import Scenario
from parity_tests.scenarios.model.setup import open_model_pair
from parity_tests.scenarios.model.states import StatePair
from parity_tests.scenarios.targets import load_user_target

if TYPE_CHECKING:
    from parity_tests.conversion.user_optimizer import ConvertedOptimizer

_OUTPUT_TOLERANCE = 1e-3  # relative to an output's largest magnitude
_PROBES: tuple[tuple[ValueKind, float], ...] = (("normal", 1.0), ("normal", 0.01), ("positive", 100.0))  # with scales
_OPTIMIZER_LIMIT = "An optimiser's state is converted only between Chainer and PyTorch."
_NO_CHECK_HINT = "--no-check skips this check."


@dataclass(frozen=True)
class PairingOptions:
    """The arguments of `convert_checkpoint` that define the two models and how their tensors are paired."""

    models: Mapping[str, Any]  # by framework
    reference_model: Any
    input_shape: Any
    inputs: Any
    model_options: Mapping[str, Any]
    pairs: Mapping[str, str] | None
    weight_map: Any


def convert_user_model(
    options: PairingOptions,
    source: Path,
    destination: Path,
    optimizer_path: Path | None,
    prefix: str | None,
    check: bool,
) -> ConversionResult:
    """If the models come with optimisers, their state is read from `optimizer_path`, or else `source`."""
    reference, port = assign_roles(options.models, options.reference_model)
    to_port, suffix = _select_destination(destination, reference.backend, port.backend)
    source_backend = (reference if to_port else port).backend
    carries_optimizer = (reference.backend.framework, port.backend.framework) == ("chainer", "torch")
    if optimizer_path and not carries_optimizer:
        raise ConversionError(_OPTIMIZER_LIMIT)
    if prefix is not None and source_backend.mirror is None:
        raise ConversionError(
            f"--prefix applies to files of Chainer and PyTorch; the source is {source_backend.name}'s."
        )
    with contextlib.ExitStack() as stack:
        checkpoint = stack.enter_context(open_checkpoint(source)) if source_backend.mirror else None
        optimizer_checkpoint = stack.enter_context(open_checkpoint(optimizer_path)) if optimizer_path else None
        pair = stack.enter_context(_open_pair(options, reference, port))
        require_counterparts(pair)
        optimizer_count = sum(model.optimizer is not None for model in (pair.reference, pair.port))
        if optimizer_count and not carries_optimizer:
            raise ConversionError(f"{_OPTIMIZER_LIMIT} Give the two models without their optimisers.")
        if optimizer_count == 1 or (optimizer_checkpoint and not optimizer_count):
            raise ConversionError(f"An optimiser's state needs {OPTIMIZER_REQUIREMENT}.")
        from_port = _is_torch_checkpoint(checkpoint, pair) if checkpoint and carries_optimizer else not to_port
        source_model, model = (pair.port if is_port else pair.reference for is_port in (from_port, to_port))
        prefix, source_state = (
            read_model_state(checkpoint, source_model, prefix)
            if checkpoint
            else ("", source_model.read_checkpoint(source))
        )
        mapped_state = pair.map_state(source_state, from_port)
        states = StatePair(mapped_state, source_state) if from_port else StatePair(source_state, mapped_state)
        messages = [_require_same_outputs(pair, states)] if check else []
        messages += describe_uncarried_tensors(pair, source_model, model)
        model_state = _build_loadable_state(model, states.get_state(model))
        if checkpoint and optimizer_count:
            optimizer = _convert_optimizer(pair, states, optimizer_checkpoint or checkpoint, prefix, not to_port, check)
            return ConversionResult(model_state, (*messages, *optimizer.messages), optimizer.file_content)
        messages += describe_skipped_entries(checkpoint, prefix) if checkpoint else []
        encoded_model = None if model.backend.mirror else model.encode_checkpoint(model_state, suffix)
        return ConversionResult(model_state, tuple(messages), encoded_model=encoded_model)


def _select_destination(path: Path, reference: Backend, port: Backend) -> tuple[bool, str]:
    """Return whether `path` is a checkpoint of the port, as it is if both have one framework, and its suffix."""
    for backend in (port, reference):
        for suffix in backend.checkpoint_suffixes:
            if path.name.lower().endswith(suffix):
                return backend is port, suffix
    choices = {f"{', '.join(backend.checkpoint_suffixes)} for {backend.name}": None for backend in (reference, port)}
    raise ConversionError(f"The destination's suffix selects its framework, and must be {', or '.join(choices)}.")


def _open_pair(
    options: PairingOptions, reference: ModelArgument, port: ModelArgument
) -> contextlib.AbstractContextManager[ModelPair]:
    has_builtin_model = is_builtin_name(reference.model) or is_builtin_name(port.model)
    batch = parse_inputs(options.input_shape, options.inputs, None, 0, has_builtin_model)
    user_map = options.weight_map and load_user_target(options.weight_map)
    factories = create_factories(reference, port, options.model_options)
    return open_model_pair(factories, batch, (False, True), options.pairs, user_map)


def _is_torch_checkpoint(checkpoint: Checkpoint, pair: ModelPair) -> bool:
    """A run's checkpoint has PyTorch's names, but belongs to the built-in reference if the port is a user's model."""
    return not checkpoint.is_chainer_format and (
        has_all_parameters(checkpoint, pair.port) or not pair.reference_profile.factory.is_builtin
    )


def _convert_optimizer(
    pair: ModelPair, states: StatePair, checkpoint: Checkpoint, prefix: str, to_chainer: bool, check: bool
) -> "ConvertedOptimizer":
    from parity_tests.conversion.user_optimizer import convert_optimizer  # it imports Chainer

    optimizer = convert_optimizer(pair, states, checkpoint, prefix, to_chainer, check)
    if optimizer is None:
        raise ConversionError(
            "The source holds no state of this optimiser. Pass its file with --optimizer-state, "
            "or give the two models without their optimisers."
        )
    return optimizer


def _require_same_outputs(pair: ModelPair, states: StatePair) -> str:
    """Raise ConversionError if the outputs differ, and otherwise return a message with their relative error."""
    calls = [
        pair.inputs.create_call(Title.AT_INFERENCE, "at inference", False, kind, scale, backward=False)
        for kind, scale in (_PROBES[:1] if pair.inputs.user_call else _PROBES)
    ]
    comparison, is_decisive, _ = run_with_shared_draws(pair, Scenario(states, calls), create_coupling_state(pair))
    if not is_decisive:
        raise ConversionError(
            "The models draw different random numbers at inference, so their outputs cannot be compared. "
            f"{_NO_CHECK_HINT}"
        )
    for check in map(render_result, comparison.results[0].values()):
        if check.status != "agrees" and check.largest is None:
            raise ConversionError(f"The outputs cannot be compared: {check.name} {check.detail} {_NO_CHECK_HINT}")
    max_error = _compute_max_relative_error(comparison)
    faults = map(render_result, localize_faults(pair, comparison)[:1])
    diagnosis = "".join(f" {fault.name}: {fault.cause or 'the cause is unknown'}." for fault in faults)
    if not max_error <= _OUTPUT_TOLERANCE:
        raise ConversionError(
            f"With these weights the two models give different outputs, with a relative error of {max_error:.2g}."
            f"{diagnosis} `mixfeat verify model` gives details; {_NO_CHECK_HINT}"
        )
    return f"With these weights the two models' outputs are within {max_error:.1g} of their magnitude.{diagnosis}"


def _compute_max_relative_error(comparison: ScenarioComparison) -> float:
    relative_errors = [0.0]
    for results, observation in zip(comparison.results, comparison.run.expected, strict=True):
        for quantity, result in results.items():
            if quantity.stage is Stage.OUTPUTS and result.max_error is not None:
                output = observation.outputs[quantity.name].astype(np.float64)
                relative_errors.append(result.max_error / (get_max_abs(output[np.isfinite(output)]) or 1))
    return float(np.max(relative_errors))


def _build_loadable_state(model: ModelAdapter, state: Arrays) -> Arrays:
    """Complete `state` with every entry that the framework's loader requires, each of the model's dtype kind."""
    # Chainer stores None for a parameter without a shape, which needs pickle. Its loader accepts any shape for one.
    arrays: Arrays = dict.fromkeys(model.uninitialized_parameters, np.zeros((0, 1), np.float32))
    arrays |= model.batch_counters | model.initial_state
    for name, array in state.items():
        model_dtype = model.initial_state[name].dtype
        arrays[name] = array if array.dtype.kind == model_dtype.kind else array.astype(model_dtype)
    if non_array_names := [name for name in model.checkpoint_keys if model.aliases.get(name, name) not in arrays]:
        raise ConversionError(
            f"The {model.name} model saves {format_names(non_array_names)}, "
            "which is not an array and cannot be converted."
        )
    unsaved_names = state.keys() - model.checkpoint_keys
    if lost_names := [name for name in unsaved_names if not np.array_equal(state[name], model.initial_state[name])]:
        raise ConversionError(f"The {model.name} model's checkpoint omits {format_names(lost_names)}.")
    return {name: arrays[model.aliases.get(name, name)] for name in model.checkpoint_keys}
