"""The metadata files of a sweep. With them, a report needs only the output directory.

sweeps/*.json                          an experiment, and the runs that one command selected
parity/*.json                          the result of one device check
runs/FRAMEWORK/NAME/failure.json       why the last attempt at this run failed
"""

import hashlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock

from cifar_runs.backends import parse_framework_name
from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record, check_format_version, read_json, write_atomically
from cifar_runs.experiments import to_slug
from cifar_runs.experiments.cells import Cell
from cifar_runs.experiments.definition import Experiment, parse_experiment
from cifar_runs.protocol.settings import Settings, parse_stored_settings

FORMAT = 1
SWEEPS_DIRECTORY, PARITY_DIRECTORY, FAILURE_FILENAME = "sweeps", "parity", "failure.json"


@dataclass(frozen=True)
class Sweep:
    """The cells of an experiment that one command selected."""

    out: Path
    experiment: Experiment
    framework: str
    cells: list[Cell]
    started: str = ""


def get_run_path(output_directory: Path, framework: str, settings: Settings) -> Path:
    return output_directory / "runs" / framework / settings.name


def list_stored_runs(output_directory: Path) -> list[Path]:
    """Return the directories of all runs that sweeps have started in `output_directory`, in either framework."""
    return sorted(config.parent for config in output_directory.glob("runs/*/*/config.json"))


def write_sweep(sweep: Sweep) -> None:
    """Write the sweep's record. Its name hashes the selected runs, so a repeated command overwrites its own file."""
    cells = [vars(cell) | {"settings": cell.settings.identity} for cell in sweep.cells]
    record = {"name": sweep.experiment.name, "framework": sweep.framework, "cells": cells}
    name = f"{sweep.experiment.name}-{sweep.framework}-{_compute_digest(record)}.json"
    for stored_cell, cell in zip(cells, sweep.cells, strict=True):  # the defaults are not part of the name
        stored_cell["settings"] |= cell.settings.stored_defaults
    _write_record_with_lock(
        sweep.out / SWEEPS_DIRECTORY / name,
        {"started": _get_timestamp(), "experiment": sweep.experiment.document, **record},
    )


def read_sweep(path: Path) -> Sweep:
    record = _read_record(path, {"started": str, "name": str, "framework": str, "experiment": dict, "cells": list})
    try:
        experiment = parse_experiment(to_slug(record["name"]), record["experiment"])
        cells = [Cell(**{**cell, "settings": parse_stored_settings(cell["settings"])}) for cell in record["cells"]]
        for cell in cells:
            has_integer_seeds = cell.seeds and all(type(seed) is int for seed in cell.seeds)
            if not has_integer_seeds or cell.published not in (None, *range(len(experiment.published))):
                raise InputError("a cell's seeds or its published value are missing")
        return Sweep(
            path.parent.parent, experiment, parse_framework_name(record["framework"]), cells, record["started"]
        )
    except (InputError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the record of a sweep: {error}") from None


def write_parity(output_directory: Path, device: str, report: Record) -> Path:
    """Store the report of a device check, and return its path."""
    record = {"device": device, "verdict": report["verdict"], "reference": report["reference"]}
    path = output_directory / PARITY_DIRECTORY / f"{to_slug(device)}-{_compute_digest(record)}.json"
    _write_record_with_lock(path, {"checked": _get_timestamp(), **record, "report": report})
    return path


def read_parity(path: Path) -> Record:
    return _read_record(path, dict.fromkeys(("checked", "device", "verdict", "reference"), str))


def write_failure(run_directory: Path, message: str, traceback: str) -> None:
    """Record why a run failed. The caller must hold the run's lock."""
    _write_record(
        run_directory / FAILURE_FILENAME, {"failed": _get_timestamp(), "message": message, "traceback": traceback}
    )


def read_failure(run_directory: Path) -> str | None:
    """Return the error message of the run's last attempt, or None if it did not fail."""
    return (
        _read_record(run_directory / FAILURE_FILENAME, {"message": str})["message"]
        if (run_directory / FAILURE_FILENAME).exists()
        else None
    )


def _write_record_with_lock(path: Path, record: Record) -> None:
    """Write under a directory lock, because several sweeps may share the directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.parent / ".lock"):
        _write_record(path, record)


def _write_record(path: Path, record: Record) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **record}, indent=1).encode() + b"\n")


def _read_record(path: Path, field_types: dict[str, type]) -> Record:
    record = read_json(path)
    check_format_version(path, record, FORMAT)
    if not all(isinstance(record.get(key), field_type) for key, field_type in {"format": int, **field_types}.items()):
        raise InputError(f"{path} was not written by a mixfeat sweep.")
    return record


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def _get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
