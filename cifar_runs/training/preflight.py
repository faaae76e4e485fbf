"""The preflight: a few steps of a run that has a user's code or another run's weights, before anything is stored.

For a user's code it tests that the result is reproducible, that the method takes effect, and that a checkpoint
restores the model.
"""

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cifar_runs.backends import load_backend
from cifar_runs.backends.shared.layer_checks import intercept_calls
from cifar_runs.backends.shared.networks import get_user_model
from cifar_runs.backends.shared.trainer import BaseTrainer
from cifar_runs.backends.shared.user_state import UserCodeInstance, get_user_code
from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record
from cifar_runs.protocol.batches import Batches, normalize_images
from cifar_runs.protocol.settings import Settings
from cifar_runs.storage import checkpoints
from cifar_runs.training.initial_weights import apply_initial_weights
from cifar_runs.user.code import wrap_user_errors
from cifar_runs.user.library_patches import record_library_patches, restore_patched_libraries
from cifar_runs.user.models import create_model, has_class_count_name

_TEST_IMAGE_COUNT = 3  # the last batch of an evaluation may have any size
_MAX_LEARNING_RATE = 1e-3  # the weights must change, and must not diverge
_LARGE_CHECKPOINT_BYTES = 2**22
_MAX_SITE_PASSES = 24  # under stochastic depth, a site is skipped in some passes
# Relative. The CPU repeats a step bit for bit, apart from the order of a few parallel sums. A GPU picks its algorithms.
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-6, 5e-2


class _StepResult(NamedTuple):
    """What a step is compared by. Each field is a vector."""

    training_loss: np.ndarray
    weights: np.ndarray


def run_preflight(
    settings: Settings,
    batches: Batches,
    framework: str,
    device: str,
    kernels: str = "auto",
    previous_environment: Record | None = None,
) -> Any:
    """Raise InputError, with the user's own traceback, unless the run can be built, trained, tested and restored.

    Returns the `kernels` argument for the run's trainer, so that the choice is made only once.
    """
    codes, initial_weights = settings.files.codes, settings.files.initial_weights
    if not codes and not initial_weights:
        return kernels
    choice: Any = kernels if device == "cpu" else "torch"  # on a GPU, the run itself verifies Triton against these

    def create_trainer() -> BaseTrainer:
        nonlocal choice
        trainer: BaseTrainer = load_backend(framework).Trainer(settings, batches, device, choice, previous_environment)
        choice = trainer.choice
        if initial_weights:
            trainer.set_state(apply_initial_weights(initial_weights, trainer.get_state(), batches.classes))
        return trainer

    with wrap_user_errors(f"{settings.model} with {settings.method} failed in the preflight", codes):
        if codes:
            _check_invariants(create_trainer)
        else:
            _run_step(trainer := create_trainer(), 0)
            trainer.evaluate_split(image_count=_TEST_IMAGE_COUNT)
    return choice if device == "cpu" else kernels


def _check_invariants(create_trainer: Callable[[], BaseTrainer], is_second_attempt: bool = False) -> None:
    trainer = create_trainer()
    settings, is_on_cpu = trainer.settings, trainer.device == "cpu"
    tolerance = _CPU_TOLERANCE if is_on_cpu else _GPU_TOLERANCE
    subject = f"{settings.model} with {settings.method}"
    first_step = _run_step(trainer, 0)
    trainer.evaluate_split(image_count=_TEST_IMAGE_COUNT)
    checkpoint = checkpoints.encode_checkpoint(trainer.get_state(), {})
    test_loss, second_step = trainer.evaluate_split(image_count=_TEST_IMAGE_COUNT)[0], _run_step(trainer, 1)

    def release_memory() -> None:
        """A trainer with a user's code is in a reference cycle. A collection is slow, so small models skip it."""
        if len(checkpoint) > _LARGE_CHECKPOINT_BYTES or not is_on_cpu:
            gc.collect()

    del trainer
    release_memory()
    trainer = create_trainer()
    if difference := _find_difference(first_step._asdict(), _run_step(trainer, 0)._asdict(), tolerance):
        if not is_second_attempt:  # a library that the step imported may have drawn random numbers, only that once
            del trainer
            return _check_invariants(create_trainer, is_second_attempt=True)
        raise InputError(
            f"{subject} is not reproducible: two executions of the first step with one seed differ in {difference}. "
            "The code depends on something outside itself, such as the clock, a file that it writes, the operating "
            "system's entropy, or state that it keeps in an installed package."
        )
    if settings.files.model:
        _check_sites_are_called(trainer)
        _check_class_count_argument(trainer)

    del trainer
    release_memory()
    trainer = create_trainer()
    advice = "Keep state in parameters, buffers, tensors, arrays, numbers, containers or instances of your own classes."
    try:
        trainer.set_state(checkpoints.decode_checkpoint(checkpoint)[0])
    except ValueError as error:
        raise InputError(
            f"A checkpoint of {subject} does not fit a new model: {error}. Create every parameter and layer in the "
            "constructor, where the optimiser finds it."
        ) from None
    actual = {"test_loss": trainer.evaluate_split(image_count=_TEST_IMAGE_COUNT)[0], **_run_step(trainer, 1)._asdict()}
    if difference := _find_difference({"test_loss": test_loss, **second_step._asdict()}, actual, tolerance):
        raise InputError(
            f"A checkpoint does not restore {subject}: the restored and the original model differ in {difference}. "
            f"Some state is in an object that cannot be saved, such as an iterator or a library's object. {advice}"
        )
    del trainer
    release_memory()


def _run_step(trainer: BaseTrainer, step: int) -> _StepResult:
    trainer.train_step(step, min(trainer.settings.lr, _MAX_LEARNING_RATE))
    arrays = trainer.mirror.get_state(trainer.model)
    weights = [array.ravel() for _, array in sorted(arrays.items()) if array.dtype.kind == "f"]
    return _StepResult(np.array(trainer.pop_totals()[:1]), np.concatenate(weights))


def _find_difference(expected: dict[str, Any], actual: dict[str, Any], tolerance: float) -> str | None:
    """The name of the first value that differs by more than `tolerance` times its largest magnitude."""
    for name, values in expected.items():
        scale = np.abs(values).max(initial=0, where=np.isfinite(values))
        is_same_shape = np.shape(values) == np.shape(actual[name])
        if not is_same_shape or not np.allclose(actual[name], values, 0, tolerance * scale, equal_nan=True):
            return f"the {name.replace('_', ' ')}"
    return None


def _check_sites_are_called(trainer: BaseTrainer) -> None:
    """A site may stay uncalled only if the model does not use its layer at all, and some other site is called."""
    adapter, user_code = trainer.adapter, get_user_code(trainer.model)
    assert user_code is not None
    layers = adapter.get_named_layers(get_user_model(trainer.model))
    hosts = {name: host for name, host in layers.items() if getattr(host, "mixfeat", None) in user_code.method_sites}
    uncalled, used = set(hosts), set[str]()

    def trace_site(name: str, site: Any) -> None:
        def on_call(arguments: tuple[Any, ...], result: Any) -> None:
            if adapter.is_training(site):
                uncalled.discard(name)

        for method_name in ("__call__", "draw"):  # an attached NCMN layer is not called, but draws
            if hasattr(site, method_name):
                intercept_calls(site, method_name, on_call)

    for name, host in hosts.items():
        trace_site(name, host.mixfeat)
    batches, device = trainer.batches, trainer.device
    images = adapter.as_input(
        normalize_images(batches.train_images[: trainer.settings.batch_size], batches.statistics), device
    )
    for _ in range(_MAX_SITE_PASSES):
        if not uncalled:
            return
        with user_code.enable_modules():
            adapter.compute_gradients(trainer.model, images, adapter.create_labels(len(images), device))
        used |= {name for name in uncalled if not adapter.is_unused(hosts[name])}
    if missed := sorted(uncalled if len(uncalled) == len(hosts) else uncalled & used):
        settings = trainer.settings
        raise InputError(
            f"{settings.method} would have no effect at {len(missed)} of its {len(hosts)} sites in {settings.model}: "
            f"{', '.join(missed[:8])}. In a training step these layers are never called, or are in evaluation mode. "
            "Passing a layer's weight to a function, or calling its `forward` directly, bypasses the site. Call the "
            "layer itself, or select other layers with the model's attribute mixfeat_where."
        )


def _check_class_count_argument(trainer: BaseTrainer) -> None:
    """If the number of classes went to a first parameter of another name, the logits must depend on that parameter."""
    adapter, code = trainer.adapter, trainer.settings.files.model
    if code is None or "class_count_parameter" in code.manifest:
        return
    user_code, class_count = UserCodeInstance([code]), trainer.batches.classes
    images = adapter.as_input(np.zeros((2, 3, *trainer.batches.image_size), "float32"))
    weight_shapes = []
    restore_patched_libraries()
    with record_library_patches(adapter), user_code.enable_modules():
        if has_class_count_name(factory := user_code.load_definition(code)):
            return
        for argument in (2 * class_count, class_count):
            try:
                model = create_model(adapter, factory, argument, None, trainer.settings.model_options)
                if adapter.run_inference(model, images).shape[1] != class_count:
                    return
            except Exception:  # the model supports only some numbers of classes
                return
            weight_shapes.append({name: array.shape for name, array in adapter.mirror.get_state(model).items()})
    if weight_shapes[0] != weight_shapes[1]:
        raise InputError(
            f"The first parameter of {code.name} sets the size of the model and not its number of logits, so it cannot "
            "take the number of classes. Add a parameter `classes`, and give the others defaults."
        )
