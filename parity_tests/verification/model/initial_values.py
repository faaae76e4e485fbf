"""Compares the values that training does not change, and those from which the running statistics start."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
from scipy.special import pdtrc

from parity_tests.backends.records import RUNNING_STATISTICS
from parity_tests.comparison.arrays import compare_arrays
from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.results import Result
from parity_tests.scenarios.model.pair import ModelPair

_ROLE_TITLES = {"running_var": Title.RUNNING_VARIANCE, "running_mean": Title.RUNNING_MEAN}
_COLLISION_PROBABILITY = 2**-22  # an upper bound for the magnitudes of two float32 draws of a stock initialiser
_COLLISION_LEVEL = 3e-5  # of a Poisson test on each of two arrays, so 1e-9 for both


def check_initial_buffers(pair: ModelPair, used_without_gradient: Collection[str]) -> Iterator[Result]:
    """The scenarios overwrite buffers and frozen parameters. They are compared here if they have initial values.

    `used_without_gradient` names the port's parameters that are frozen in effect, as by `detach`.
    """
    reference, port, weight_map = pair.reference_profile, pair.port_profile, pair.weight_map
    # A mask may be a constant buffer in the port, and a parameter without a gradient in the reference.
    frozen_names = (port.constants & weight_map.entries.keys()).union(used_without_gradient)
    frozen_sources = {weight_map.get_source_tensor(name).name for name in frozen_names}
    state = {
        name: pair.reference.initial_state[name]
        for name, tensor in pair.reference.tensors.items()
        if (not tensor.is_trainable or name in frozen_sources) and name not in reference.constants
    }
    are_newly_built = not reference.factory.is_instance and not port.factory.is_instance
    ambiguous_names = []
    for name, expected in weight_map.to_port(state).items():
        source, actual = weight_map.get_source_tensor(name), pair.port.initial_state[name]
        if pair.port.tensors[name].is_trainable and name not in used_without_gradient:
            continue
        title = weight_map.describe_layer(pair.port.tensors[name].layer)
        result = compare_arrays(title, actual.astype(np.float32), expected.astype(np.float32), 1e-6 * abs(expected))
        if not result.differs:
            continue
        if are_newly_built and source.role not in RUNNING_STATISTICS:
            is_initial = source.name not in reference.random_tensors and name not in port.random_tensors
        elif source.is_parameter:
            if not (is_initial := _are_tables(actual, expected)):
                ambiguous_names.append(name)
        else:  # training gives each channel its own value
            is_initial = expected.size > 1 and np.ptp(expected.astype(float)) == np.ptp(actual.astype(float)) == 0
        if is_initial:
            buffer = _ROLE_TITLES.get(source.role, name)
            index = np.argmax(abs(actual.astype(float) - expected))
            cause = Cause.INITIAL_VALUE(buffer=buffer, actual=actual.flat[index], expected=expected.flat[index])
            yield replace(result, reason=Reason.BEFORE_ANY_CALL(name=name, reason=result.reason), cause=cause)
    if ambiguous_names:
        yield Result(Title.FROZEN_VALUES(names=ambiguous_names), "unchecked", reason=Reason.INSTANCES_NOT_REBUILT)


def check_constants(pair: ModelPair) -> Iterator[Result]:
    """A result for each constant buffer that differs."""
    constants = {name: pair.reference.initial_state[name] for name in pair.reference_profile.constants}
    for name, expected in pair.weight_map.to_port(constants).items():
        actual = pair.port.initial_state[name].astype(float)
        if (result := compare_arrays(name, actual, expected.astype(float), 1e-6 * abs(expected).max())).differs:
            yield replace(result, cause=Cause.CONSTANT_DIFFERS)


def _are_tables(*arrays: np.ndarray) -> bool:
    """Masks, symmetric filters and sinusoids repeat values. Drawn or trained weights do so only by chance."""
    distinct_counts = [len(np.unique(array)) for array in arrays]
    if min(distinct_counts) == 1:  # an untrained scale or bias, unless the other array is as simple
        return max(distinct_counts) <= 2 and arrays[0].size > max(distinct_counts)
    return all(map(_has_repeated_values, arrays))


def _has_repeated_values(array: np.ndarray) -> bool:
    counts = np.unique(abs(array[array != 0].astype(float)), return_counts=True)[1]  # a padding row is zero
    pair_count, collision_count = ((n * (n - 1) // 2).sum() for n in (counts.sum(), counts))
    return collision_count > 0 and pdtrc(collision_count - 1, pair_count * _COLLISION_PROBABILITY) < _COLLISION_LEVEL
