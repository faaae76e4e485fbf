"""A stored run's loss and error, on its own data or on other data."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from cifar_runs.backends import load_backend
from cifar_runs.backends.devices import resolve_device
from cifar_runs.common.errors import InputError, match_choice
from cifar_runs.common.files import Record
from cifar_runs.data import Dataset, load_dataset
from cifar_runs.data.checks import check_image_size
from cifar_runs.data.standalone_test_set import load_test_set
from cifar_runs.protocol.batches import Batches
from cifar_runs.protocol.settings import PRECISIONS, Settings
from cifar_runs.storage.image_records import hash_split, load_batches, read_image_record
from cifar_runs.storage.inputs import find_user_files
from cifar_runs.storage.overlap import read_overlap
from cifar_runs.storage.run_directory import RunDirectory
from cifar_runs.training import loop
from cifar_runs.training.class_names import describe_name_mismatch, map_labels, read_class_names
from cifar_runs.training.loading import (
    get_normalization_statistics,
    load_training_data,
    read_config_and_settings,
    read_trained_checkpoint,
    select_framework,
)
from cifar_runs.training.splits import count_trained_images
from cifar_runs.user.code import wrap_user_errors


def evaluate_run(
    path: Path,
    framework: str | None = None,
    device: str = "auto",
    *,
    data: Path | None = None,
    dataset: str | None = None,
    train_data: Path | None = None,
    precision: str | None = None,
    model: str | None = None,
    method: str | None = None,
    by_index: bool = False,
    image_size: int | None = None,
) -> Record:
    """The metrics of a run's last checkpoint under the log's keys, with the data and the device that were used.

    The arguments are the options of `mixfeat evaluate`. On the run's own data, its splits are used. Of other
    data, the whole test split is used, and its classes are matched to the run's by name. Either way the images are
    resized and normalised as the training images were.
    """
    directory = RunDirectory(path)
    config, settings = read_config_and_settings(path)
    framework = select_framework(config, framework)
    precision = match_choice("precision", precision or settings.precision, PRECISIONS)
    device = resolve_device(framework, device, precision)
    checkpoint = read_trained_checkpoint(directory)
    settings = replace(settings, precision=precision, files=find_user_files(path, settings, model, method))
    if image_size is not None:
        check_image_size(image_size)
        settings = replace(settings, image_size=image_size)
    is_run_image_size = settings.image_size == config["settings"]["image_size"]
    if data is None and dataset is None:
        test_data = load_training_data(path, config | {"settings": settings.stored}, train_data, "--data ")
    else:
        name = dataset or ("custom" if settings.dataset == "synthetic" else settings.dataset)
        standalone_test_set = load_test_set(data, settings.image_size) if data else None
        test_data = standalone_test_set or load_dataset(name, data, settings.image_size)

    if by_index:
        test_data = replace(test_data, class_names=None)
    is_run_dataset = test_data.digest == config["data"]["sha256"] and not describe_name_mismatch(config, test_data)
    get_training_data = functools.cache(lambda: load_training_data(path, config, train_data, "--train-data "))
    if is_run_dataset:
        batches = load_batches(directory, config, settings, replace(test_data, name=settings.dataset))
    else:
        labels = _get_run_labels(config, test_data, get_training_data)
        test_data = replace(test_data, test_labels=labels, classes=config["data"]["classes"])
        settings, batches = _build_test_batches(settings, test_data)
    if not (is_run_dataset and is_run_image_size):
        batches.statistics = get_normalization_statistics(directory, config, get_training_data).astype(settings.dtype)
    error_prefix = f"{settings.model} with {settings.method} failed in {framework}"
    with wrap_user_errors(error_prefix, settings.files.codes):
        trainer = load_backend(framework).Trainer(settings, batches, device, "auto", config["environments"][-1])
        # A checkpoint without a checksum is checked against the logged loss, which needs the same data and precision.
        is_comparable_to_log = is_run_dataset and is_run_image_size and precision == config["settings"]["precision"]
        record = directory.read_log()[checkpoint.epoch - 1] if is_comparable_to_log else {"test_loss": None}
        loop.restore_checkpoint(trainer, directory, checkpoint, record)
        metrics = loop.evaluate_splits(trainer)
    return {
        "run": str(path),
        "epoch": checkpoint.epoch,
        "epochs": settings.epochs,
        **metrics,
        "test_images": len(batches.test_labels),
        "overlap": _count_overlap(directory, config, batches, is_run_dataset),
        "own_data": is_run_dataset,
        "data_sha256": test_data.digest,
        "framework": framework,
        "device": device,
        "precision": precision,
    }


def _get_run_labels(config: Record, dataset: Dataset, get_training_data: Callable[[], Dataset]) -> np.ndarray:
    """The test labels of `dataset`, converted to the run's class order."""
    run_names = read_class_names(config)
    if dataset.class_names and "class_names" not in config["data"]:
        try:
            run_names = get_training_data().class_names
        except InputError as error:
            raise InputError(
                f"The run has no record of its class names. {error}\n"
                "If the labels are already in the run's order, give --by-index instead."
            ) from None
    return map_labels(dataset, run_names, config["data"]["classes"])[dataset.test_labels]


def _count_overlap(
    directory: RunDirectory, config: Record, batches: Batches, is_run_dataset: bool
) -> dict[str, int] | None:
    """For each evaluated split, the number of images that the weights were trained on. None if that is unknown."""
    overlap, record = read_overlap(config), read_image_record(directory, config)
    if record and overlap and overlap.complete:
        return count_trained_images(batches, record.trained_hashes)
    if is_run_dataset and not config["settings"]["init_from"]:
        return count_trained_images(batches, hash_split(batches, "train"))
    return None


def _build_test_batches(settings: Settings, dataset: Dataset) -> tuple[Settings, Batches]:
    """Batches over the whole test split. A trainer requires a training batch, so test images serve as an unused one."""
    batch_size = min(settings.batch_size, len(dataset.test_labels))
    settings = replace(settings, train_size=None, test_size=None, validation_size=None, batch_size=batch_size)
    dataset = replace(
        dataset, train_images=dataset.test_images[:batch_size], train_labels=dataset.test_labels[:batch_size]
    )
    return settings, Batches(settings, dataset)
