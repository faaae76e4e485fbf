"""The states and calls on which two models are compared.

Each generator yields lists of alternatives, of which the first within the reference's numerical range counts. The
second argument of `create_call` seeds the inputs: changing it changes the numbers that a given --seed reports.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from parity_tests.backends.records import ModelCall
from parity_tests.comparison.codes import Note, Title
from parity_tests.comparison.messages import Text
from parity_tests.scenarios.model.inputs import Inputs, ValueKind
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.run import Scenario
from parity_tests.scenarios.model.sizes import generate_resized_inputs
from parity_tests.scenarios.model.states import StatePair

LARGE_SCALES = (1e3, 30, 4)  # of the activations; the first at which the reference is finite is used
_LARGE_LOSS_FACTOR = 10**6
_OUTLIER_WEIGHT = 12.0
_LARGE_MODEL_SIZE = 10**7  # elements; a larger model gets fewer backward passes
_MODE_TITLES = {False: Title.AT_INFERENCE, True: Title.IN_TRAINING}
_MODE_KEYS = {False: "at inference", True: "in training"}


def generate_model_scenarios(pair: ModelPair, user_states: StatePair | None) -> Iterator[list[Scenario]]:
    if user_states is not None:
        yield from _generate_basic_scenarios(pair, user_states, has_user_weights=True)
    yield from _generate_basic_scenarios(pair, pair.sample_states(), has_user_weights=False)
    yield [_create_scale_scenario(pair, 1e-3)]
    yield [_create_scale_scenario(pair, scale) for scale in LARGE_SCALES]
    yield [_create_outlier_scenario(pair)]
    if not pair.inputs.user_call:
        yield [_create_batch_size_scenario(pair, 4 if pair.inputs.shape[0] == 3 else 3, pair.modes[-1])]
        yield [_create_batch_size_scenario(pair, 1, train=False)]
    if pair.inputs.vocabulary_size:
        for required_id in sorted({pair.inputs.vocabulary_size - 1, *pair.reference.ignored_ids}):
            yield [_create_id_scenario(pair, required_id)]


def generate_followup_scenarios(pair: ModelPair, has_scalar_draws: bool) -> Iterator[list[Scenario]]:
    """`has_scalar_draws`: a model drew a single uniform in one of `generate_model_scenarios`."""
    if has_scalar_draws:
        yield [_create_scalar_draw_scenario(pair)]
    if pair.reference_profile.custom_vectors:
        yield [_create_custom_vector_scenario(pair, value) for value in (1e3, 30, 4)]
        yield [_create_custom_vector_scenario(pair, value) for value in (-30, -1)]
    # MixFeat's sites are matched by their sizes in the first run, so a model with sites is resized at inference only.
    can_train = True in pair.modes and not pair.reference_profile.sites
    for index, inputs in enumerate(generate_resized_inputs(pair)):
        yield [_create_size_scenario(pair, inputs, train=can_train and index == 0)]


def _is_small(pair: ModelPair) -> bool:
    return sum(math.prod(tensor.shape) for tensor in pair.reference.tensors.values()) < _LARGE_MODEL_SIZE


def _create_mode_call(inputs: Inputs, train: bool, variant: Text, variant_key: str, **options: Any) -> ModelCall:
    title = Title.IN_MODE(mode=_MODE_TITLES[train], variant=variant)
    return inputs.create_call(title, f"{_MODE_KEYS[train]}, {variant_key}", train, **options)


def _generate_basic_scenarios(pair: ModelPair, states: StatePair, has_user_weights: bool) -> Iterator[list[Scenario]]:
    def create_call(title: Text, key: str, train: bool, values: ValueKind = "normal", **options: Any) -> ModelCall:
        if has_user_weights:
            title, key = Title.WITH_USER_WEIGHTS(call=title), f"{key}, with the given weights"
        return pair.inputs.create_call(title, key, train, values, **options)

    inference_calls = [create_call(Title.AT_INFERENCE, "at inference", False)]
    if not pair.inputs.user_call:
        inference_calls.append(create_call(Title.ON_EXACT_ZEROS, "at inference, on exact zeros", False, "zero sample"))
    yield [Scenario(states, inference_calls, has_user_weights=has_user_weights)]
    if True in pair.modes:
        training_calls = [
            create_call(Title.IN_TRAINING, "in training", True),
            create_call(Title.IN_SECOND_CALL, "in a second call", True, "positive", backward=_is_small(pair)),
            create_call(Title.AT_INFERENCE_AFTER_TRAINING, "at inference after training", False, backward=False),
            create_call(
                Title.IN_TRAINING_AFTER_INFERENCE, "in training again", True, "sparse", backward=_is_small(pair)
            ),
        ]
        yield [Scenario(states, training_calls, has_user_weights=has_user_weights)]


def _create_scale_scenario(pair: ModelPair, scale: float) -> Scenario:
    """Small activations expose an eps, and large ones reach a clamp."""
    title, key = Title.VALUES_NEAR(scale=scale), f"values near {scale:g}"
    calls = [
        _create_mode_call(pair.inputs, train, title, key, scale=scale, backward=_is_small(pair) or train)
        for train in pair.modes
    ]
    return Scenario(pair.sample_states(scale), calls, optional=True, activation_scale=scale)


def _create_outlier_scenario(pair: ModelPair) -> Scenario:
    """Random weights and gradients are too small to reach a clamp. Scaling whole matrices would saturate the model."""
    reference_state, port_state = pair.sample_states()
    for name, values in reference_state.items():
        if pair.reference.tensors[name].is_trainable and pair.reference.tensors[name].is_matrix:
            reference_state[name] = values.copy()
            reference_state[name].flat[[values.argmin(), values.argmax()]] = -_OUTLIER_WEIGHT, _OUTLIER_WEIGHT
    states = StatePair(reference_state, port_state | pair.weight_map.to_port(reference_state))
    call = _create_mode_call(
        pair.inputs, pair.modes[-1], Title.LARGE_WEIGHTS, "large weights and gradients", loss_factor=_LARGE_LOSS_FACTOR
    )
    return Scenario(states, [call], optional=True)


def _create_batch_size_scenario(pair: ModelPair, batch_size: int, train: bool) -> Scenario:
    """The batch size may be hard-coded, and `squeeze` removes the batch axis of a batch of 1."""
    inputs = replace(pair.inputs, shape=(batch_size, *pair.inputs.shape[1:]))
    title, key = Title.ON_BATCH_OF(size=batch_size), f"on a batch of {batch_size}"
    call = _create_mode_call(inputs, train, title, key, backward=_is_small(pair) and batch_size > 1)
    return Scenario(pair.sample_states(), [call], optional=True, workaround=Note.USE_INPUTS_OPTION)


def _create_size_scenario(pair: ModelPair, inputs: Inputs, train: bool) -> Scenario:
    """Pooling and padding modes may be equal at one size only, and a length may be hard-coded."""
    title, key = Title.ON_SAMPLE_SHAPE(shape=inputs.shape[1:]), f"on samples of shape {inputs.shape[1:]}"
    call = _create_mode_call(inputs, train, title, key, backward=_is_small(pair))
    return Scenario(pair.sample_states(), [call], optional=True, workaround=Note.USE_INPUTS_OPTION, is_resized=True)


def _create_id_scenario(pair: ModelPair, required_id: int) -> Scenario:
    """The padding id is often the last one or −1, which random batches rarely or never contain."""
    inputs = replace(pair.inputs, required_id=required_id)
    call = _create_mode_call(inputs, pair.modes[-1], Title.ON_ID(id=required_id), f"on the id {required_id}")
    return Scenario(pair.sample_states(), [call], optional=True, workaround=Note.USE_INPUTS_OPTION)


def _create_scalar_draw_scenario(pair: ModelPair) -> Scenario:
    """Sweep the scalar uniform over (0, 1): a random branch may be rare, or have a slightly wrong rate."""
    count, train = 32 if _is_small(pair) else 8, pair.modes[-1]
    extremes = 2**-14, 1 - 2**-14
    calls = [
        _create_mode_call(
            pair.inputs,
            train,
            Title.SCALAR_DRAWS_AT(value=u),
            f"single draws at {u:.4g}",
            scalar_uniform=u,
            backward=u in extremes,
        )
        for u in (*extremes, *((index + 0.5) / count for index in range(count)))
    ]
    title = Title.IN_MODE(mode=_MODE_TITLES[train], variant=Title.ALL_SCALAR_DRAWS)
    return Scenario(pair.sample_states(), calls, title=title)


def _create_custom_vector_scenario(pair: ModelPair, value: float) -> Scenario:
    """Training may move a temperature or a log σ far from its initial value, to a clamp or across 0."""
    reference_state, port_state = pair.sample_states()
    for name in pair.reference_profile.custom_vectors:
        if name in reference_state:
            reference_state[name] = value * (0.5 + abs(reference_state[name]))
    states = StatePair(reference_state, port_state | pair.weight_map.to_port(reference_state))
    title, key = Title.CUSTOM_PARAMETERS_NEAR(value=value), f"own parameters near {value:g}"
    call = _create_mode_call(pair.inputs, pair.modes[-1], title, key)
    return Scenario(states, [call], optional=True, workaround=Note.BOUND_PARAMETER, activation_scale=abs(value))
