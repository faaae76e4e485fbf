"""Builds two models, finds how they are called, and pairs their tensors."""

import contextlib
import functools
import gc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.execution import run_model
from parity_tests.backends.patching.generators import seed_global_rngs
from parity_tests.backends.records import ModelCall, RunOptions
from parity_tests.comparison.arrays import Arrays
from parity_tests.errors import CouldNotCheck, try_candidates, wrap_user_errors
from parity_tests.loading.targets import Target
from parity_tests.matching.names import match_layers_by_name
from parity_tests.matching.search import find_weight_map
from parity_tests.matching.task import MatchingTask
from parity_tests.matching.weight_map import WeightMap, trace_user_map
from parity_tests.scenarios.model.boundary import find_boundary
from parity_tests.scenarios.model.dead_layers import MAX_RESAMPLING_ATTEMPTS
from parity_tests.scenarios.model.factories import ModelFactory
from parity_tests.scenarios.model.inputs import Inputs
from parity_tests.scenarios.model.labels import add_labels, needs_labels, select_predictor
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.profile import ModelProfile
from parity_tests.scenarios.model.states import StateSampler

_MATCHING_SCALES = (1e-3, 30)  # activations at which a pairing is tested again


@contextlib.contextmanager
def open_model_pair(
    factories: tuple[ModelFactory, ModelFactory],
    inputs: Inputs,
    modes: tuple[bool, ...] = (False, True),
    layer_pairs: Mapping[str, str] | None = None,
    user_map: Target | None = None,
) -> Iterator[ModelPair]:
    """`factories` are the reference's and the port's. On exit, the user's objects are restored."""
    reference, port = (factory.build_model(inputs.seed) for factory in factories)
    inputs = select_predictor(reference, port, inputs)
    with _freeze_existing_objects(), seed_global_rngs(inputs.seed), reference.preserve_state(), port.preserve_state():
        if True in modes:
            inputs = _add_mixup_labels(inputs, reference, port)
        prepare = functools.partial(_prepare_reference, reference, factories[0].is_builtin, modes)
        inputs = add_labels(reference, inputs, prepare) if needs_labels(reference, inputs) else prepare(inputs)
        first_calls = inputs.create_first_calls(modes)
        reference_profile = ModelProfile(factories[0], reference, first_calls, inputs.seed)
        sampler = _create_reference_sampler(reference_profile)
        if port.backend.is_channels_last and not reference.backend.is_channels_last:
            port.boundary = find_boundary(reference, first_calls[-1])
        port.prepare_for_calls(first_calls)
        port_profile = ModelProfile(factories[1], port, first_calls, inputs.seed)

        user_entries = []
        if user_map is not None:
            with user_map.enable_modules(), wrap_user_errors(f"on {reference.name}'s arrays", "The map"):
                user_entries = trace_user_map(user_map.value, WeightMap(reference.tensors, port.tensors))
        known_pairs = match_layers_by_name(reference, port, layer_pairs or {})
        random_buffers = reference_profile.random_buffers | port_profile.random_buffers
        task = MatchingTask(
            reference, port, first_calls, sampler.sample_state(), known_pairs, user_entries, random_buffers
        )
        rescaled_tasks = (
            replace(task, calls=inputs.create_first_calls(modes, scale), state=sampler.sample_state(scale))
            for scale in _MATCHING_SCALES
        )
        resampled_tasks = (
            replace(task, state=sampler.create_independent_sampler(attempt).sample_state())
            for attempt in range(1, MAX_RESAMPLING_ATTEMPTS + 1)
        )
        weight_map = find_weight_map(task, rescaled_tasks, resampled_tasks)
        yield ModelPair(reference_profile, port_profile, sampler, StateSampler(port_profile), weight_map, inputs, modes)


@contextlib.contextmanager
def _freeze_existing_objects() -> Iterator[None]:
    """A deep model's graphs trigger full garbage collections, each of which would traverse both frameworks' objects."""
    if gc.get_freeze_count():  # the caller manages freezing
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _add_mixup_labels(inputs: Inputs, reference: ModelAdapter, port: ModelAdapter) -> Inputs:
    """A built-in network with mixup can be trained only through `loss(x, labels)`."""
    mirror = reference.backend.mirror
    if mirror is None or not isinstance(reference.model, mirror.Network) or reference.model.mixup is None:
        return inputs
    if not hasattr(port.model, "loss"):
        raise CouldNotCheck("mixup mixes the labels too, so the port needs a method loss(x, labels), as ours has.")
    classifier = reference.layers.get("head.fc") or reference.layers["head.conv"]
    return replace(inputs, class_count=classifier.tensors["weight"].shape[0])


def _prepare_reference(reference: ModelAdapter, is_builtin: bool, modes: tuple[bool, ...], inputs: Inputs) -> Inputs:
    """Prepare it with the first calling convention that works: floats or ids, as tensors or as plain arrays."""

    def try_convention(convention: tuple[Inputs, bool]) -> Inputs:
        candidate, wraps_inputs = convention
        calls = candidate.create_first_calls(modes)
        reference.prepare_for_calls(calls, wraps_inputs)
        if not is_builtin and _has_nan_output(reference, {}, calls) and not candidate.user_call:
            return replace(candidate, nonnegative=True)
        return candidate

    def describe_convention(convention: tuple[Inputs, bool]) -> str:
        candidate, wraps_inputs = convention
        float_type = f"{reference.backend.tensor_type.__name__}s" if wraps_inputs else "NumPy arrays"
        return f"Called with {'ids' if candidate.vocabulary_size else float_type}"

    candidates = [inputs]
    table_sizes = [layer.tensors["weight"].shape[0] for layer in reference.layers.values() if layer.kind == "embedding"]
    if table_sizes and not inputs.user_call:
        candidates.append(replace(inputs, vocabulary_size=min(table_sizes)))
    return try_candidates(
        list(itertools.product(candidates, reference.input_conventions)), try_convention, describe_convention
    )


def _create_reference_sampler(profile: ModelProfile) -> StateSampler:
    """A custom vector that is initialised to 0 gets both signs, unless that gives NaN, as under a square root."""
    sampler = StateSampler(profile)
    if profile.custom_vectors and _has_nan_output(profile.model, sampler.sample_state(), profile.first_calls[:1]):
        return StateSampler(profile, nonnegative=profile.custom_vectors)
    return sampler


def _has_nan_output(model: ModelAdapter, state: Arrays, calls: Sequence[ModelCall]) -> bool:
    """Whether the first of `calls` returns NaN. An exception in any of them propagates."""
    observation = run_model(model, state, calls, RunOptions())[0]
    return any(np.isnan(y).any() for y in observation.outputs.values() if y.dtype.kind == "f")
