"""Exporting a run's weights under the model's own keys, for use without this package."""

import contextlib
import functools
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from cifar_runs.backends import load_backend
from cifar_runs.backends.shared.generators import preserve_global_generators, seed_global_generators
from cifar_runs.backends.shared.networks import build_network, get_user_model
from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record
from cifar_runs.data import Dataset
from cifar_runs.data.releases import RELEASES
from cifar_runs.protocol.settings import UserFiles, clear_method
from cifar_runs.storage.checkpoints import encode_checkpoint
from cifar_runs.training.class_names import ClassNames, read_class_names
from cifar_runs.training.loading import (
    TrainedRun,
    build_trained_run,
    find_user_files,
    load_training_data,
    read_config_and_settings,
    select_framework,
)
from cifar_runs.user.code import wrap_user_errors
from parity_tests.atomic import create_files_atomically

Arrays = dict[str, np.ndarray]

_FORMAT = 1
_PROBE_IMAGE_COUNT = 4
_LOGIT_TOLERANCE = 1e-5  # of the largest logit. Both models run the same operators, so they normally agree exactly


class ExportResult(NamedTuple):
    run: TrainedRun
    tensor_count: int
    has_class_names: bool
    matches_without_method: bool  # whether the model without the method gives the run's logits from the file


def export_run(
    path: Path,
    destination: Path,
    framework: str | None = None,
    *,
    data: Path | None = None,
    model: str | None = None,
    method: str | None = None,
    allow_mismatch: bool = False,
) -> ExportResult:
    """Write the weights of a run's last checkpoint to a new file. The arguments are those of `mixfeat export`."""
    if destination.suffix.lower() != ".safetensors" or not destination.parent.is_dir():
        raise InputError(f"The destination must be a .safetensors file in an existing directory; got {destination}.")
    config, settings = read_config_and_settings(path)
    framework = select_framework(config, framework)
    adapter = load_backend(framework).Trainer.adapter
    get_dataset = functools.cache(lambda: load_training_data(path, config, data, "--data "))
    with preserve_global_generators(adapter):
        run = build_trained_run(path, framework, "cpu", find_user_files(path, settings, model, method), get_dataset)
        image_size = tuple(config["data"].get("image_size") or get_dataset().train_images.shape[1:3])
        with wrap_user_errors(f"{settings.model} could not be exported", run.settings.files.codes):
            tensors, matches_without_method = _extract_tensors(adapter, run, image_size)
    if run.settings.files.model and not (matches_without_method or allow_mismatch):
        raise InputError(
            f"{settings.model} alone does not give the run's logits from these weights. Either {settings.method} acts "
            "at inference, the model keeps state outside its state_dict, or the logits are not finite. "
            "cifar_runs.load_run loads the complete network. To export the weights anyway, give --allow-mismatch."
        )
    class_names = read_class_names(config) or (
        get_dataset().class_names if data else _find_class_names(config, get_dataset)
    )
    metadata = _build_metadata(run, class_names, image_size, matches_without_method)
    try:
        create_files_atomically({destination: encode_checkpoint(tensors, metadata)})
    except FileExistsError:
        raise InputError(f"{destination} exists with other content. Choose another name, or delete it.") from None
    return ExportResult(run, len(tensors), class_names is not None, matches_without_method)


def _extract_tensors(adapter: ModuleType, run: TrainedRun, image_size: tuple[int, ...]) -> tuple[Arrays, bool]:
    """The tensors to export, and whether a newly built model without the method gives the run's logits from them."""
    model_code = run.settings.files.model
    get_state = adapter.get_native_state if model_code else adapter.mirror.get_state
    set_state = adapter.set_native_state if model_code else adapter.mirror.set_state
    probe_shape = (min(_PROBE_IMAGE_COUNT, run.settings.batch_size), *image_size, 3)
    probe_images = np.random.default_rng(0).integers(256, size=probe_shape, dtype=np.uint8)
    # A model may be random at inference, so both calls get the same seed.
    seed_generators = functools.partial(seed_global_generators, adapter, run.settings.seed, "export")
    seed_generators()
    # Before the next build, which undoes any changes that a user's code has made to the framework.
    run_state, run_logits = get_state(run.model), run(probe_images)
    vanilla_settings = replace(clear_method(run.settings), method="vanilla", files=UserFiles(model_code))
    vanilla_network = build_network(adapter, vanilla_settings, run.classes, image_size, "cpu", checked=False)
    adapter.prepare_for_inference(vanilla_network)
    vanilla_model = get_user_model(vanilla_network) if model_code else vanilla_network
    vanilla_state = get_state(vanilla_model)
    tensors = {name: run_state[name] for name in vanilla_state if name in run_state}
    matches = _get_shapes(tensors) == _get_shapes(vanilla_state)
    if matches:
        set_state(vanilla_model, tensors)
        seed_generators()
        difference = np.abs(adapter.run_inference(vanilla_network, run.preprocess(probe_images)) - run_logits).max()
        matches = bool(np.isfinite(difference) and difference <= _LOGIT_TOLERANCE * np.abs(run_logits).max())
    if model_code:
        return tensors, matches
    # `build_model` takes the method, so a built-in model that needs it is exported with it.
    return _add_batch_counters(tensors if matches else run_state), matches


def _get_shapes(state: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in state.items()}


def _add_batch_counters(state: Arrays) -> Arrays:
    """Complete a built-in model's state to PyTorch's `state_dict`. Its BatchNorms have, but never use, a counter."""
    prefixes = (name.removesuffix("running_mean") for name in state if name.endswith(".running_mean"))
    return state | {f"{prefix}num_batches_tracked": np.zeros((), np.int64) for prefix in prefixes}


def _find_class_names(config: Record, get_dataset: Callable[[], Dataset]) -> ClassNames | None:
    """The class names of a run that stored none, as in releases 0.1.0 and 0.2.0, if its data can still be found."""
    if "class_names" not in config["data"]:
        if config["data"].get("official"):
            return RELEASES[config["settings"]["dataset"]].class_names
        with contextlib.suppress(InputError):
            return get_dataset().class_names
    return None


def _build_metadata(
    run: TrainedRun, class_names: ClassNames | None, image_size: tuple[int, ...], matches_without_method: bool
) -> dict[str, str]:
    """safetensors metadata holds only strings, so each value is JSON."""
    values = {
        "mixfeat_export": _FORMAT,
        "classes": run.classes,
        "class_names": class_names,
        "mean": [float(value) / 255 for value in run.mean],
        "std": [float(value) / 255 for value in run.std],
        "image_size": image_size,
        "resize": run.settings.image_size is not None,
        "matches_without_method": matches_without_method,
        "epoch": run.epoch,
        "settings": run.settings.stored,
    }
    return {name: json.dumps(value) for name, value in values.items()}
