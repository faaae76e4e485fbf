"""`verify_model` and `verify_training`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from parity_tests.comparison.codes import Reason, Section, Title
from parity_tests.comparison.results import Result
from parity_tests.loading.targets import Target
from parity_tests.report import Report, create_report
from parity_tests.scenarios.model.catalog import (
    generate_followup_scenarios,
    generate_model_scenarios,
)
from parity_tests.scenarios.model.dead_layers import drop_disconnected_matrices, find_dead_matrices, find_live_weights
from parity_tests.scenarios.model.factories import create_factories, is_builtin_name
from parity_tests.scenarios.model.inputs import Inputs, parse_inputs
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.roles import assign_roles
from parity_tests.scenarios.model.setup import open_model_pair
from parity_tests.scenarios.targets import load_user_target
from parity_tests.verification.model.evaluation import ScenarioOutcome, evaluate_scenarios
from parity_tests.verification.model.summary import Summary, summarize_outcomes
from parity_tests.verification.model.tensors import find_pairing_blocker
from parity_tests.verification.model.training import TrainingOptions, check_training
from parity_tests.verification.model.user_weights import assign_checkpoints, load_user_states
from parity_tests.verification.options import build_replay_command


def verify_model(
    chainer_model: Any = None,
    torch_model: Any = None,
    input_shape: Sequence[int] | str | None = None,
    *,
    flax_model: Any = None,
    keras_model: Any = None,
    reference_model: Any = None,
    inputs: Any = None,
    weights: str | Path | None = None,
    torch_weights: str | Path | None = None,
    flax_weights: str | Path | None = None,
    keras_weights: str | Path | None = None,
    weight_map: Any = None,
    pairs: Mapping[str, str] | None = None,
    inference_only: bool = False,
    method: str | None = None,
    classes: int | None = None,
    sigma: float | None = None,
    alpha: float | None = None,
    location: int | None = None,
    batch_size: int | None = None,
    device: str = "cpu",
    seed: int = 0,
) -> Report:
    """Compare two models, in training and at inference.

    Give any two of `chainer_model`, `torch_model`, `flax_model` and `keras_model`. The first in that order is the
    reference, and the other is the port.

    Args:
        chainer_model: A class, a factory, an instance, "file.py:Name", "file.py:Name(10, width=4)" with literal
            arguments, or the name of one of our models.
        torch_model: The same, in PyTorch.
        input_shape: The shape of one sample, for random inputs, in the reference's layout.
        flax_model: The same as `chainer_model`, in Flax NNX or Linen.
        keras_model: The same, in Keras 3.
        reference_model: With only one of those four, a reference in the same framework.
        inputs: Instead of `input_shape`, a batch: a tuple or dict of arguments, a function that returns one,
            "file.py:name", or an npz file.
        weights: A checkpoint of the reference, on which the two are compared as well as on random weights.
        torch_weights: A checkpoint of `torch_model`. If both models have one, they must hold the same values.
        flax_weights: The same, of `flax_model`.
        keras_weights: The same, of `keras_model`.
        weight_map: A function from the reference's arrays, by name, to those of the port that have an unusual layout.
        pairs: The port's name for some of the reference's layers.
        inference_only: Skip the checks in training mode.
        method: The method of a built-in model; by default "mixfeat".
        classes: Its number of classes; by default 10.
        sigma: Its method's σ; by default the paper's.
        alpha: The α of inner-MixFeat or mixup.
        location: Where its MixFeat is in (1) BatchNorm (2) ReLU (3) convolution (4); by default 4.
        batch_size: With `input_shape`. By default 8, or fewer for large images.
        device: Where a PyTorch port runs.
        seed: Seeds the weights, the inputs and the random numbers.

    Returns:
        The report, if the two agree. Otherwise ParityError or CouldNotCheck is raised.

    >>> verify_model("resnet8", "resnet8", (3, 8, 8), method="mixfeat").verdict
    'agrees'
    """
    models = {"chainer": chainer_model, "torch": torch_model, "flax": flax_model, "keras": keras_model}
    reference, port = assign_roles(models, reference_model, device)
    framework_weights = {"torch": torch_weights, "flax": flax_weights, "keras": keras_weights}
    checkpoint_paths = assign_checkpoints(reference.backend, port.backend, weights, framework_weights)
    has_builtin_model = is_builtin_name(reference.model) or is_builtin_name(port.model)
    batch = parse_inputs(input_shape, inputs, batch_size, seed, has_builtin_model)
    model_options = {"method": method, "classes": classes, "sigma": sigma, "alpha": alpha, "location": location}
    factories, user_map = create_factories(reference, port, model_options), weight_map and load_user_target(weight_map)
    options = {
        **model_options,
        **{f"{framework}_weights": path for framework, path in framework_weights.items()},
        "inference_only": inference_only,
        "batch_size": batch_size,
        **_collect_shared_options(batch, inputs, weights, user_map, pairs, device),
    }
    with open_model_pair(factories, batch, (False,) if inference_only else (False, True), pairs, user_map) as pair:
        summary = _check_model(pair, *checkpoint_paths)
    return _create_model_report(pair, "model", options, summary).require()


def verify_training(
    chainer_setup: Any,
    torch_setup: Any,
    input_shape: Sequence[int] | str | None = None,
    *,
    inputs: Any = None,
    weights: str | Path | None = None,
    weight_map: Any = None,
    pairs: Mapping[str, str] | None = None,
    steps: int = 8,
    constant_lr: bool = False,
    schedule_steps: int | None = None,
    epoch_length: int | None = None,
    device: str = "cpu",
    seed: int = 0,
) -> Report:
    """Compare several training steps of model, loss and optimiser, and report the first step and stage that differ.

    Args:
        chainer_setup: A function, or "file.py:name" of one, that returns (model, optimiser) or (model, optimiser,
            schedule). The model's first output is the loss. A schedule is an extension or an LRScheduler, a tuple of
            one and its trigger, or a list of these.
        torch_setup: The same, in PyTorch.
        input_shape: The shape of one sample, for random inputs.
        inputs: Instead of `input_shape`, a batch, as for `verify_model`.
        weights: A checkpoint of the Chainer model to start from. By default the weights are random.
        weight_map: A function from Chainer's arrays, by name, to those of PyTorch's that have an unusual layout.
        pairs: PyTorch's name for some of Chainer's layers.
        steps: The number of training steps.
        constant_lr: Training never changes the learning rate. Otherwise, without schedules, one change is tried.
        schedule_steps: The number of iterations over which the schedules are compared. By default it is inferred.
        epoch_length: The number of iterations in an epoch, for the schedules' triggers; by default 1.
        device: Where the PyTorch model runs.
        seed: Seeds the weights, the inputs and the random numbers.

    Returns:
        The report, if the two agree. Otherwise ParityError or CouldNotCheck is raised.

    >>> setups = "examples/sentiment.py:chainer_setup", "examples/sentiment.py:torch_setup"
    >>> verify_training(*setups, inputs="examples/sentiment.py:batch", steps=2).verdict
    'agrees'
    """
    batch = parse_inputs(input_shape, inputs, None, seed, has_builtin_model=False)
    user_map = weight_map and load_user_target(weight_map)
    reference, port = assign_roles({"chainer": chainer_setup, "torch": torch_setup}, device=device)
    factories = create_factories(reference, port, {}, requires_optimizer=True, epoch_length=epoch_length or 1)
    training_options = TrainingOptions(steps, constant_lr, schedule_steps, epoch_length)
    options = {**asdict(training_options), **_collect_shared_options(batch, inputs, weights, user_map, pairs, device)}
    with open_model_pair(factories, batch, (True,), pairs, user_map) as pair:
        summary = check_training(pair, weights, training_options)
    return _create_model_report(pair, "training", options, summary).require()


def _check_model(pair: ModelPair, reference_weights: str | Path | None, port_weights: str | Path | None) -> Summary:
    user_states, checkpoint_results = load_user_states(pair, reference_weights, port_weights)
    if blocker := find_pairing_blocker(pair):
        return Summary([*checkpoint_results, blocker], [])
    outcomes = evaluate_scenarios(pair, generate_model_scenarios(pair, user_states))
    all_outcomes = list(outcomes)
    resampled_pairs = find_live_weights(pair, _find_uncompared_matrices(pair, outcomes), outcomes[-1].coupling_state)
    for pair in resampled_pairs:
        outcomes = evaluate_scenarios(pair, generate_model_scenarios(pair, user_states))
        all_outcomes += outcomes
        if not _find_uncompared_matrices(pair, all_outcomes):
            break
    has_scalar_draws = any(outcome.has_scalar_draws for outcome in outcomes)
    outcomes = evaluate_scenarios(pair, generate_followup_scenarios(pair, has_scalar_draws), outcomes)
    summary = summarize_outcomes(pair, outcomes, checkpoint_results, user_states is None and True in pair.modes)
    if names := sorted(_find_uncompared_matrices(pair, [*all_outcomes, *outcomes])):
        title = Title.DEAD_MATRICES(names=names)
        summary.results.append(Result(title, "unchecked", reason=Reason.GRADIENT_ALWAYS_ZERO, section=Section.TENSORS))
    if pair.inputs.has_fixed_size:
        result = Result(Title.OTHER_SIZES, "skipped", reason=Reason.INPUTS_NOT_RESIZED, section=Section.WHOLE_MODEL)
        summary.results.append(result)
    return summary


def _find_uncompared_matrices(pair: ModelPair, outcomes: Sequence[ScenarioOutcome]) -> set[str]:
    """The reference's matrices that never had a gradient. There are none once the verdict is decided."""
    if any(outcome.difference or outcome.blocker for outcome in outcomes):
        return set()
    calls = [call for outcome in outcomes for call in outcome.has_nonzero_gradient]
    return drop_disconnected_matrices(pair, find_dead_matrices(pair, calls))


def _collect_shared_options(
    batch: Inputs, inputs: Any, weights: Any, user_map: Target | None, pairs: Mapping[str, str] | None, device: str
) -> dict[str, Any]:
    """The command-line options that `verify model` and `verify training` have in common."""
    return {
        "input": ",".join(map(str, batch.shape[1:])) or None,
        "inputs": inputs if inputs is None or isinstance(inputs, str | Path) else load_user_target(inputs),
        "weights": weights,
        "map": user_map,
        "pair": [f"{reference_layer}={port_layer}" for reference_layer, port_layer in (pairs or {}).items()],
        "device": device,
        "seed": batch.seed,
    }


def _create_model_report(pair: ModelPair, command: str, options: Mapping[str, Any], summary: Summary) -> Report:
    reference, port = pair.reference, pair.port
    reference_flag, port_flag = reference.backend.framework, port.backend.framework
    targets = {"reference" if reference_flag == port_flag else reference_flag: reference.target, port_flag: port.target}
    replay = build_replay_command(command, None, {**targets, **options})
    title = Title.USER_REFERENCE(
        name=reference.target.title, framework=reference.name, version=reference.backend.version
    )
    return create_report(port.target.title, title, summary.results, replay, summary.notes)
