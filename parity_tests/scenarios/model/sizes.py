"""Finds other spatial sizes and sequence lengths that the reference accepts."""

import math
from collections.abc import Iterator
from dataclasses import replace

from parity_tests.backends.execution import run_model
from parity_tests.backends.records import RunOptions
from parity_tests.errors import UserCodeError
from parity_tests.scenarios.model.inputs import Inputs
from parity_tests.scenarios.model.pair import ModelPair

_MAX_GROWTH = 32  # the total stride of most image models, and so a step that an encoder-decoder accepts


def generate_resized_inputs(pair: ModelPair) -> Iterator[Inputs]:
    """Up to three batches: with lengths about 1 larger, about 1 smaller, and much larger.

    Lengths of n - 1, n and n + 1 have every remainder of a stride of 2 or 3. Unequal changes are preferred, since they
    also expose a port that confuses height and width.
    """
    if pair.inputs.user_call or _has_convolution_as_linear(pair):
        return
    shape = pair.inputs.shape
    rejected_shapes: set[tuple[int, ...]] = set()
    for axes in _list_axis_groups(pair):
        growth = [min(shape[axis] + shape[axis] % 2, _MAX_GROWTH) for axis in axes]
        other_count, is_resizable = len(axes) - 1, False
        for alternatives in (
            ([1] + [-1] * other_count, [1] * len(axes)),
            ([-1] + [2] * other_count, [-1] * len(axes)),
            ([0] * other_count + growth[-1:], growth),
        ):
            for increments in alternatives:
                increment_by_axis = dict(zip(axes, increments, strict=True))
                resized = tuple(length + increment_by_axis.get(axis, 0) for axis, length in enumerate(shape))
                if resized in rejected_shapes or any(resized[axis] < 2 for axis in axes):
                    continue
                if _is_accepted(pair, inputs := replace(pair.inputs, shape=resized)):
                    is_resizable = True
                    yield inputs
                    break
                rejected_shapes.add(resized)
        if is_resizable:
            return


def _list_axis_groups(pair: ModelPair) -> list[tuple[int, ...]]:
    """The axes that may be spatial or temporal: for channels first, for channels last, and then each one alone."""
    shape = pair.inputs.shape
    axes = tuple(range(1, len(shape)))
    has_convolution = any(layer.kind in ("conv", "depthwise") for layer in pair.reference.layers.values())
    if len(axes) == 1 and not pair.inputs.vocabulary_size and not has_convolution:
        return []  # a feature vector
    groups = [axes[1:], axes[:-1], *((axis,) for axis in axes)]
    if pair.inputs.vocabulary_size:  # ids have no channel axis
        groups.insert(0, axes)
    return list(dict.fromkeys(filter(None, (tuple(axis for axis in group if shape[axis] > 1) for group in groups))))


def _has_convolution_as_linear(pair: ModelPair) -> bool:
    """A convolution that covers its input equals a linear layer at that one size only."""
    return any(
        pair.port.layers[tensor.layer].kind == "linear"
        and math.prod(pair.weight_map.get_source_tensor(name).shape[2:]) > 1
        for name, tensor in pair.port.tensors.items()
        if name in pair.weight_map.entries and pair.weight_map.entries[name].reference_names
    )


def _is_accepted(pair: ModelPair, inputs: Inputs) -> bool:
    if math.prod(inputs.shape) == math.prod(pair.inputs.shape):  # any model that flattens its input would accept it
        return False
    if not pair.port.is_shape_accepted(inputs.shape):
        return False
    try:
        (observation,) = run_model(pair.reference, {}, inputs.create_first_calls(pair.modes[:1]), RunOptions())
    except UserCodeError:
        return False
    original_outputs = pair.reference_profile.first_run[0].outputs
    # A time-major output begins with the new sequence length, if that was equal to the batch size.
    lengths = {new for new, old in zip(inputs.shape, pair.inputs.shape, strict=True) if old == inputs.shape[0]}
    for path, y in observation.outputs.items():
        was_batched = path in original_outputs and original_outputs[path].shape[:1] == inputs.shape[:1]
        # `reshape(-1, width)` raises no error for some sizes, but splits or merges samples.
        if not y.size or (was_batched and y.ndim and len(y) not in lengths):
            return False
        had_row_per_step = path in original_outputs and original_outputs[path].shape[:-1] == (
            math.prod(pair.inputs.shape[:-1]),
        )
        if had_row_per_step and len(inputs.shape) == 3 and y.shape[:-1] != (math.prod(inputs.shape[:-1]),):
            return False
    return True
