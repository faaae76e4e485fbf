"""The status of a run, from its config and the last line of its log."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record
from cifar_runs.experiments.cells import get_effective_value
from cifar_runs.protocol.settings import Settings, parse_stored_settings
from cifar_runs.storage.overlap import Overlap, read_overlap
from cifar_runs.storage.run_directory import RunDirectory, describe_divergence
from cifar_runs.sweep.records import read_failure

State = Literal["finished", "unfinished", "not started", "diverged", "failed", "unreadable", "conflicting"]


class DataIdentity(NamedTuple):
    """Identifies a run's data. Runs are pooled or compared only if these values are equal."""

    digest: str
    train_size: int | None
    test_size: int | None
    test_subset: str | None  # "first" or "random"; None for all of the test set
    validation_sha256: str | None = None  # None for the default validation split


class Validation(NamedTuple):
    """Ordered so that lower is better, with the loss as the tie-breaker."""

    error: float
    loss: float


@dataclass(frozen=True)
class RunStatus:
    path: Path
    state: State
    settings: Settings | None = None  # None without a valid config
    epochs: int = 0  # completed epochs
    error: float | None = None  # the last epoch's, once finished
    frameworks: tuple[str, ...] = ()  # in the order in which they trained it
    data: DataIdentity | None = None
    official: bool | None = None
    error_message: str = ""  # why it diverged, failed or cannot be read
    validation: Validation | None = None  # the last epoch's, once finished
    overlap: Overlap | None = None  # None for a run of release 0.1.0 or 0.2.0


def read_run(path: Path) -> RunStatus:
    """Read a run's status. A corrupt run is returned as "unreadable", because the report must list it."""
    run_directory, run = RunDirectory(path), RunStatus(path, "not started")
    try:
        if (config := run_directory.read_config()) is not None:
            run = _parse_run_config(path, config)
        elif run_directory.log_path.exists() or run_directory.checkpoint_path.exists():
            raise InputError(f"{run_directory.config_path} is missing.")
        last_record, failure = run_directory.read_last_record(), read_failure(path)
        epochs, error = last_record.get("epoch", 0), last_record.get("test_error")
        if last_record.get("diverged"):
            return replace(run, state="diverged", epochs=epochs, error_message=describe_divergence(last_record))
        if not run.settings or epochs < run.settings.epochs:
            return replace(run, state="failed" if failure else run.state, epochs=epochs, error_message=failure or "")
        if epochs > run.settings.epochs or not isinstance(error, int | float) or not math.isfinite(error):
            raise InputError(
                f"{run_directory.log_path} does not end with the test error of epoch {run.settings.epochs}."
            )
        validation = _read_validation_result(last_record, run_directory) if run.settings.validation_size else None
        return replace(
            run, state="finished", epochs=epochs, error=error, validation=validation, error_message=failure or ""
        )
    except (InputError, OSError) as problem:
        return replace(run, state="unreadable", error_message=str(problem))


def parse_seed_from_name(path: Path) -> int | None:
    """Return the seed in a run directory's generated name, or None for any other name."""
    match = re.fullmatch(r".+-seed(\d+)-[0-9a-f]{10}", path.name)
    return int(match[1]) if match else None


def _read_validation_result(last_record: Record, run_directory: RunDirectory) -> Validation:
    error, loss = last_record.get("validation_error"), last_record.get("validation_loss")
    if not isinstance(error, int | float) or not math.isfinite(error):
        raise InputError(f"{run_directory.log_path} does not end with a validation error.")
    return Validation(error, loss if isinstance(loss, int | float) else math.inf)


def _parse_run_config(path: Path, config: Record) -> RunStatus:
    settings, data = parse_stored_settings(config["settings"]), config["data"]
    if parse_seed_from_name(path) is not None and path.name != settings.name:
        raise InputError(f"{path} holds a run whose settings do not match the directory's name.")
    train_size, test_size = (
        data[name] if type(data.get(name)) is int else get_effective_value(settings, name)
        for name in ("train_size", "test_size")
    )
    uses_full_test_set = settings.test_size in (
        None,
        get_effective_value(replace(settings, test_size=None), "test_size"),
    )
    test_subset = None if uses_full_test_set else data["test_subset"]
    validation_sha256 = str(data.get("validation_sha256") or "") or None
    data_used = DataIdentity(data["sha256"], train_size, test_size, test_subset, validation_sha256)
    frameworks = tuple(dict.fromkeys(str(entry["framework"]) for entry in config["environments"]))
    official, overlap = data.get("official") is True, read_overlap(config)
    return RunStatus(
        path, "unfinished", settings, frameworks=frameworks, data=data_used, official=official, overlap=overlap
    )
