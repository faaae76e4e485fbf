"""The training loop, shared by both frameworks and both protocols."""

import importlib.metadata
import math
import platform
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cifar_runs.backends import load_backend, parse_framework_name
from cifar_runs.backends.devices import resolve_device
from cifar_runs.backends.kernels import validate_kernels
from cifar_runs.backends.shared.trainer import BaseTrainer
from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record
from cifar_runs.data import Dataset
from cifar_runs.protocol.settings import HASH_SETTINGS, SETTING_TYPES_BY_NAME, Settings, parse_stored_settings
from cifar_runs.storage.image_records import write_image_record
from cifar_runs.storage.inputs import record_inputs
from cifar_runs.storage.run_directory import Checkpoint, RunDirectory, describe_divergence
from cifar_runs.training.class_names import describe_name_mismatch
from cifar_runs.training.classifier_order import find_class_permutation
from cifar_runs.training.initial_weights import apply_initial_weights
from cifar_runs.training.preflight import run_preflight
from cifar_runs.training.splits import Splits, describe_overlap, prepare_splits

# Relative tolerance of the test loss of identical weights across frameworks and devices.
_TEST_LOSS_TOLERANCE = {"fp64": 1e-6, "fp32": 1e-3, "tf32": 5e-2, "bf16": 5e-2}


class Diverged(Exception):
    """A run's loss became non-finite. Its last log record is marked `diverged`, and it cannot be resumed.

    >>> import cifar_runs
    >>> tiny = {"model": "resnet8", "dataset": "synthetic", "train_size": 16, "test_size": 16, "batch_size": 8}
    >>> try:
    ...     cifar_runs.train(**tiny, lr=1e30, epochs=3, out="too-fast", quiet=True)
    ... except cifar_runs.Diverged as error:
    ...     print(error)
    The run in too-fast diverged: its loss was not finite in epoch ...
    """


def train(
    settings: Settings,
    dataset: Dataset,
    out: Path,
    framework: str = "torch",
    device: str = "auto",
    kernels: str = "auto",
    on_step: Callable[[int, int], None] = lambda step, total: None,
    on_log: Callable[[list[Record]], None] = lambda log: None,
    on_notice: Callable[[str], None] = lambda text: None,
) -> list[Record]:
    """Start or resume the run in `out`, and return its complete log.

    Args:
        on_step: Called after each step with the number of completed steps and the total number.
        on_log: Called with the log at each checkpoint.
        on_notice: Called with each notice about held-out images that were trained on.
    """
    framework = parse_framework_name(framework)
    device = resolve_device(framework, device, settings.precision)
    kernels = validate_kernels(kernels, framework, device, settings)
    directory = RunDirectory(out)
    stored_config = _read_matching_config(directory, settings, dataset)
    splits = prepare_splits(settings, dataset, directory, stored_config)
    batches = splits.batches
    permutation = find_class_permutation(settings, dataset, batches, framework)
    choice = run_preflight(settings, batches, framework, device, kernels, _get_last_environment(stored_config))
    with directory.lock_for_writing():
        config = _build_config(directory, settings, dataset, splits)
        for notice in describe_overlap(splits, has_source=settings.init_from is not None):
            on_notice(notice)
        log = directory.read_log()
        _raise_if_diverged(directory, log)
        checkpoint = directory.read_checkpoint() if directory.checkpoint_path.exists() else None
        saved_epoch = checkpoint.epoch if checkpoint else len(log)
        if saved_epoch == settings.epochs == len(log):
            _check_finished_framework(directory, config, framework)
            if not splits.is_stored:  # an earlier release finished the run
                write_image_record(directory, config, splits.image_record)
                directory.write_config(config)
                record_inputs(out, settings, dataset)
            return log
        if log and not checkpoint:
            raise InputError(f"{out} has a log but no checkpoint, so the run cannot be resumed.")
        previous_environment = _get_last_environment(config)
        trainer: BaseTrainer = load_backend(framework).Trainer(settings, batches, device, choice, previous_environment)
        if checkpoint and saved_epoch:
            restore_checkpoint(trainer, directory, checkpoint, log[saved_epoch - 1])
        elif settings.files.initial_weights:
            state = apply_initial_weights(settings.files.initial_weights, trainer.get_state(), batches.classes)
            trainer.set_state(permutation.reorder_state(state))
        if not splits.is_stored:
            write_image_record(directory, config, splits.image_record)
        directory.write_config(_record_environment(config, saved_epoch + 1, framework, trainer))
        record_inputs(out, settings, dataset)
        if not saved_epoch:
            directory.write_checkpoint(0, trainer.get_state())
        log = log[:saved_epoch]
        directory.write_log(log)

        step_count = batches.get_epoch_steps(settings.epochs).stop
        for epoch in range(saved_epoch + 1, settings.epochs + 1):
            record = _train_epoch(trainer, epoch, lambda step: on_step(step + 1, step_count))
            log.append(record)
            if record.get("diverged") or record["test_error"] is not None:
                directory.append_log(log[saved_epoch:])
                _raise_if_diverged(directory, log)
                directory.write_checkpoint(epoch, trainer.get_state())
                saved_epoch = epoch
                on_log(log)
        return log


def evaluate_splits(trainer: BaseTrainer) -> Record:
    """The loss and the error on the test split and any validation split, under the log's keys."""
    record: Record = {}
    for split in trainer.batches.held_out:
        loss, error = trainer.evaluate_split(split)
        record |= {f"{split}_loss": loss if math.isfinite(loss) else None, f"{split}_error": round(100 * error, 10)}
    return record


def _train_epoch(trainer: BaseTrainer, epoch: int, on_step: Callable[[int], None]) -> Record:
    """Train for one epoch, evaluate if that is due, and return the log record."""
    start_time, settings = time.perf_counter(), trainer.settings
    lr, steps = settings.recipe.get_lr(epoch), trainer.batches.get_epoch_steps(epoch)
    for step in steps:
        trainer.train_step(step, lr)
        on_step(step)
    loss_sum, error_sum = trainer.pop_totals()
    splits = ("train", *trainer.batches.held_out)
    record: Record = {"epoch": epoch, "lr": lr}
    record |= {f"{split}_{metric}": None for split in splits for metric in ("loss", "error")}
    if math.isfinite(loss_sum):
        record |= {"train_loss": loss_sum / len(steps), "train_error": 100 * error_sum / len(steps)}
        if epoch % settings.eval_every == 0 or epoch == settings.epochs:
            record |= evaluate_splits(trainer)
    # Unconverged BatchNorm statistics can overflow the test loss in early epochs, so only the last one counts.
    if record["train_loss"] is None or (epoch == settings.epochs and record["test_loss"] is None):
        record |= {"test_error": None, "diverged": True}
    return record | {"seconds": round(time.perf_counter() - start_time, 3)}


def _build_config(directory: RunDirectory, settings: Settings, dataset: Dataset, splits: Splits) -> Record:
    """The config of a new run, or the stored config with the entries that earlier releases did not write."""
    batches = splits.batches
    data = {
        "sha256": dataset.digest,
        "official": dataset.official,
        "classes": dataset.classes,
        "train_size": batches.size,
        "test_size": len(batches.test_labels),
        "test_subset": batches.test_subset,
        "image_size": list(batches.image_size),
        "statistics": batches.statistics.tolist(),
    }
    config = _read_matching_config(directory, settings, dataset)
    config = config or {"settings": settings.stored, "data": data, "environments": []}
    class_names = config["data"].get("class_names") or dataset.class_names
    return config | {"data": config["data"] | {"class_names": class_names} | splits.config_entries}


def _read_matching_config(directory: RunDirectory, settings: Settings, dataset: Dataset) -> Record | None:
    """The stored config, or None if there is no run. Raises InputError if it has other settings or data."""
    config = directory.read_config()
    if config is None:
        for path in (directory.log_path, directory.checkpoint_path):
            if path.exists():
                raise InputError(
                    f"{path} exists without a config.json, and would be overwritten. Choose another --out."
                )
        return None
    stored = parse_stored_settings(config["settings"])
    differences = [
        _describe_difference(name, getattr(stored, name), getattr(settings, name))
        for name in SETTING_TYPES_BY_NAME
        if getattr(stored, name) != getattr(settings, name)
    ]
    if not differences and config["data"].get("sha256") != dataset.digest:
        differences.append("its images or labels differ")
    if not differences and (mismatch := describe_name_mismatch(config, dataset)):
        differences.append(mismatch)
    if differences:
        raise InputError(f"{directory.path} holds another run: {'; '.join(differences)}. Choose another --out.")
    return config


def _describe_difference(name: str, stored_value: object, value: object) -> str:
    if name == "init_sha256" and stored_value and value:
        return "it was initialised with other weights"
    if name in HASH_SETTINGS and stored_value and value:
        return f"its {name.removesuffix('_sha256')}'s file differs"
    return f"{name.replace('_', '-')} is {stored_value} in the stored run and {value} in this command"


def restore_checkpoint(trainer: BaseTrainer, directory: RunDirectory, checkpoint: Checkpoint, record: Record) -> None:
    """Load `checkpoint`. If it has no checksum, it must reproduce the test loss in `record`, its epoch's log record."""
    try:
        trainer.set_state(checkpoint.state)
    except ValueError as error:
        raise directory.make_checkpoint_error(f"is not of this run: {error}") from None
    if not checkpoint.verified and (logged_loss := record["test_loss"]) is not None:
        loss, _ = trainer.evaluate_split()
        tolerance = _TEST_LOSS_TOLERANCE[trainer.settings.precision]
        if not math.isclose(loss, logged_loss, rel_tol=tolerance, abs_tol=tolerance / 100):
            cause = f"its test loss is {loss:.7g}, and the log has {logged_loss:.7g} for epoch {checkpoint.epoch}"
            raise directory.make_checkpoint_error(f"is damaged or not of this run: {cause}")


def _get_last_environment(config: Record | None) -> Record | None:
    return config["environments"][-1] if config and config["environments"] else None


def _record_environment(config: Record, epoch: int, framework: str, trainer: BaseTrainer) -> Record:
    """`config` with an `environments` entry from `epoch` on, if the framework, device or a version has changed."""
    current = {
        "framework": framework,
        "device": trainer.device,
        "mixfeat": importlib.metadata.version("mixfeat"),
        "python": platform.python_version(),
        "numpy": np.__version__,
        **trainer.get_environment(),
    }
    entries = [entry for entry in config["environments"] if entry["from_epoch"] < epoch]
    if not entries or entries[-1] != {**current, "from_epoch": entries[-1]["from_epoch"]}:
        entries.append({"from_epoch": epoch, **current})
    return {**config, "environments": entries}


def _raise_if_diverged(directory: RunDirectory, log: list[Record]) -> None:
    if log and log[-1].get("diverged"):
        raise Diverged(f"The run in {directory.path} diverged: {describe_divergence(log[-1])}")


def _check_finished_framework(directory: RunDirectory, config: Record, framework: str) -> None:
    """A finished run must not be reported as the result of a framework that trained none of its epochs."""
    frameworks = {entry["framework"] for entry in config["environments"]}
    if framework not in frameworks:
        raise InputError(
            f"{directory.path} holds a run that {' and '.join(frameworks)} finished. Choose another --out."
        )
