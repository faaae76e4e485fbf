"""Converting an optimiser's state, validated by a few steps of both optimisers from that state."""

import math
from typing import Any, NamedTuple

import numpy as np

from parity_tests.backends.optimizer_state import ChainerOptimizer, OptimizerState, TorchOptimizer
from parity_tests.backends.patching.draws import create_keyed_rng
from parity_tests.checkpoints.model_state import format_names
from parity_tests.checkpoints.readers import Checkpoint, ConversionError
from parity_tests.comparison.arrays import Arrays
from parity_tests.conversion.optimizer_state import map_optimizer_state, read_optimizer_state
from parity_tests.conversion.scheduled_settings import restore_scheduled_settings
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.states import StatePair

_STEP_TOLERANCE = 0.01  # relative to a step's norm
# A zero gradient isolates the momentum. All are below the usual clipping thresholds, because in PyTorch the training
# loop clips, not the optimiser.
_GRADIENT_NORMS = (0.0, 0.01, 0.1)


class ConvertedOptimizer(NamedTuple):
    file_content: dict[str, Any]
    messages: tuple[str, ...]


def convert_optimizer(
    pair: ModelPair, weights: StatePair, checkpoint: Checkpoint, model_prefix: str, to_chainer: bool, check: bool
) -> ConvertedOptimizer | None:
    """Return None if `checkpoint` has no state for the pair's optimiser."""
    reference, port = ChainerOptimizer(pair.reference), TorchOptimizer(pair.port)
    if not any(port.state_template.values()) and not checkpoint.is_chainer_format:
        stored: tuple[str, OptimizerState] | None = "", {}  # plain SGD has no state
    else:
        stored = read_optimizer_state(checkpoint, reference if checkpoint.is_chainer_format else port, model_prefix)
    if stored is None:
        return None
    prefix, source_state = stored
    non_finite_names = [
        name for name, arrays in source_state.items() if not all(np.isfinite(array).all() for array in arrays.values())
    ]
    if non_finite_names:
        raise ConversionError(f"The optimiser's state holds NaN or infinity for {format_names(non_finite_names)}.")
    schedule_messages = _copy_scheduled_settings(pair, checkpoint, reference, port)  # a velocity's factor has lr
    mapped_state = map_optimizer_state(
        source_state, pair.weight_map, reference, port, to_chainer=not checkpoint.is_chainer_format
    )
    states = (source_state, mapped_state) if checkpoint.is_chainer_format else (mapped_state, source_state)
    messages = [_require_same_steps(pair, reference, port, weights, states)] if check else []
    messages += schedule_messages + _describe_changed_hyperparameter(checkpoint, prefix, port)
    if redundant_biases := [
        name for name, entry in pair.weight_map.entries.items() if entry.is_redundant_bias and name in port.parameters
    ]:
        messages.append(
            "PyTorch's cell learns two biases where Chainer has one, so each step changes their sum twice as much. "
            f"To resume exactly, freeze {format_names(redundant_biases)}."
        )
    return ConvertedOptimizer(
        reference.serialize_state(states[0]) if to_chainer else port.serialize_state(states[1]), tuple(messages)
    )


def _copy_scheduled_settings(
    pair: ModelPair, checkpoint: Checkpoint, reference: ChainerOptimizer, port: TorchOptimizer
) -> list[str]:
    """Give both optimisers the hyperparameters that a trainer snapshot's schedule had reached. At most one message."""
    if pair.reference.schedule:  # as PyTorch's scheduler did when it was constructed
        with pair.reference.target.enable_modules():
            pair.reference.schedule.initialize_extensions()
        reference.set_hyperparameters(reference.optimizer.hyperparam.get_dict())
    if not checkpoint.is_chainer_format or not hasattr(reference.optimizer, "hyperparam"):
        return []
    settings_before = {name: reference.get_group_settings(name) for name in reference.parameters}
    if (message := restore_scheduled_settings(checkpoint, reference)) is None:
        return []
    for port_name in (name for name in port.parameters if name in pair.weight_map.entries):
        for name in settings_before.keys() & pair.weight_map.entries[port_name].reference_names:
            port.update_group(port_name, settings_before[name], reference.get_group_settings(name))
    return [f"{message} A scheduler's own count of steps is not carried."]


def _require_same_steps(
    pair: ModelPair,
    reference: ChainerOptimizer,
    port: TorchOptimizer,
    weights: StatePair,
    states: tuple[OptimizerState, OptimizerState],
) -> str:
    """Raise ConversionError if the steps differ, and otherwise return a message with their relative error."""
    weight_map = pair.weight_map
    shapes = {name: tensor.shape for name, tensor in weight_map.reference_tensors.items() if tensor.is_parameter}
    reference_gradients = [_sample_gradients(shapes, norm) for norm in _GRADIENT_NORMS]
    unused_gradients = {tensor.name: np.zeros(tensor.shape) for tensor in weight_map.unpaired_port_tensors}
    port_gradients = [unused_gradients | weight_map.to_port(arrays, gradients=True) for arrays in reference_gradients]
    reference_steps = reference.compute_updates(
        pair.reference.initial_state | weights.reference, states[0], reference_gradients
    )
    port_steps = port.compute_updates(pair.port.initial_state | weights.port, states[1], port_gradients)
    relative_errors = []
    for reference_step, actual in zip(reference_steps, port_steps, strict=True):
        expected = weight_map.to_port({name: np.zeros(shape) for name, shape in shapes.items()} | reference_step)
        difference = {
            name: actual.get(name, 0.0) - array
            for name, array in expected.items()
            if not weight_map.entries[name].is_redundant_bias
        }
        actual = {name: array for name, array in actual.items() if name not in unused_gradients}
        relative_errors.append(_compute_norm(difference) / (max(_compute_norm(expected), _compute_norm(actual)) or 1))
    if not (max_error := np.max(relative_errors)) <= _STEP_TOLERANCE:
        raise ConversionError(
            f"From this state the two optimisers take different steps, with a relative error of {max_error:.2g}. "
            "`mixfeat verify training` gives details; --no-check skips this check."
        )
    step_count = len(relative_errors)
    return f"From this state the two optimisers' next {step_count} steps are within {max_error:.1g} of their norm."


def _sample_gradients(shapes: dict[str, tuple[int, ...]], norm: float) -> Arrays:
    direction = {name: create_keyed_rng(norm, name).normal(size=shape) for name, shape in shapes.items()}
    scale = norm / _compute_norm(direction)
    return {name: array * scale for name, array in direction.items()}


def _compute_norm(arrays: Arrays) -> float:
    return math.sqrt(sum(float(np.square(array, dtype=np.float64).sum()) for array in arrays.values()))


def _describe_changed_hyperparameter(checkpoint: Checkpoint, prefix: str, optimizer: TorchOptimizer) -> list[str]:
    """At most one message. PyTorch's file has a scheduler's last learning rate; Chainer's has no hyperparameters."""
    for index, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            saved_value = checkpoint.scalars.get(f"{prefix}param_groups.{index}.{key}")
            if saved_value is not None and isinstance(value, float) and saved_value != value:
                return [
                    f"The source was saved with {key}={saved_value:g}, and the setup gives {value:g}. "
                    "The state was converted for the setup's value."
                ]
    return []
