"""A run directory: config.json, log.jsonl and checkpoint.safetensors.

The checkpoint is replaced atomically, after the log records of its epochs have been synced. So if the process is
killed at any point, the directory holds a complete checkpoint and a log with at least as many epochs.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import filelock

from cifar_runs.common.errors import InputError
from cifar_runs.common.files import (
    Record,
    check_format_version,
    parse_json_object,
    read_bytes_with_limit,
    read_json,
    write_atomically,
)
from cifar_runs.protocol.settings import parse_stored_settings
from cifar_runs.storage import checkpoints

if TYPE_CHECKING:
    import numpy as np

FORMAT = 1
_MAX_LOG_BYTES = 2**30
_TAIL_BYTES = 4096  # about twenty log records
_METRIC_KEYS = ("lr", "train_loss", "train_error", "test_loss", "test_error")
_LOG_KEYS = (*_METRIC_KEYS, "seconds")


class RunLockedError(InputError):
    """Another process is writing this run."""


class Checkpoint(NamedTuple):
    epoch: int  # the number of completed epochs
    state: "dict[str, np.ndarray]"
    verified: bool  # whether the checksum and the run metadata were checked; release 0.1.0 stored neither


def is_older_than_setting(config: Record, setting: str) -> bool:
    """Whether the run was started by a release that did not have `setting`."""
    return setting in config.get("predates", [])


def describe_divergence(record: Record) -> str:
    """The cause of a divergence as a sentence, from the run's last log record."""
    if record.get("train_loss") is None:
        return f"its loss was not finite in epoch {record['epoch']}."
    return (
        f"its test loss was not finite after its last epoch, {record['epoch']}. If it took under twenty steps, "
        "the likely cause is that BatchNorm's running variance had not converged."
    )


@dataclass(frozen=True)
class RunDirectory:
    """Reads and writes the files of the run at `path`."""

    path: Path

    @property
    def config_path(self) -> Path:
        return self.path / "config.json"

    @property
    def log_path(self) -> Path:
        return self.path / "log.jsonl"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / checkpoints.CHECKPOINT_FILE

    @contextlib.contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Hold the exclusive write lock. The operating system releases it when the process exits or is killed."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; a run needs a directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise RunLockedError(f"Another process is training in {self.path}.") from None
        with lock:
            yield

    def read_config(self) -> Record | None:
        """The config, with the keys that earlier releases omitted set to their values then. None if it is missing."""
        if not self.config_path.exists():
            return None
        config = read_json(self.config_path)
        check_format_version(self.config_path, config, FORMAT)
        required_types = {"format": int, "settings": dict, "data": dict, "environments": list}
        if not all(isinstance(config.get(key), value_type) for key, value_type in required_types.items()):
            raise InputError(f"{self.config_path} is not the config of a mixfeat run.")
        try:
            return _normalize_config(config)
        except InputError as error:
            raise InputError(f"{self.config_path} is not the config of a mixfeat run: {error}.") from None

    def read_required_config(self) -> Record:
        """Like `read_config`, but raises InputError if the config is missing."""
        if (config := self.read_config()) is None:
            raise InputError(f"{self.path} holds no run: it has no config.json.")
        return config

    def write_config(self, config: Record) -> None:
        write_atomically(self.config_path, json.dumps({"format": FORMAT, **config}, indent=2).encode() + b"\n")

    def read_log(self) -> list[Record]:
        """One record for each epoch. A truncated last line, from an interrupted append, is skipped."""
        if not self.log_path.exists():
            return []
        lines = [line for line in read_bytes_with_limit(self.log_path, _MAX_LOG_BYTES).splitlines() if line.strip()]
        if lines and not lines[-1].rstrip().endswith(b"}"):
            lines.pop()
        log = [parse_json_object(line, f"Line {epoch} of {self.log_path}") for epoch, line in enumerate(lines, 1)]
        for epoch, record in enumerate(log, 1):
            has_numeric_values = all(isinstance(record.get(key, ""), int | float | None) for key in _LOG_KEYS)
            if record.get("epoch") != epoch or not has_numeric_values:
                raise InputError(f"Line {epoch} of {self.log_path} is not the record of epoch {epoch}.")
        return log

    def read_last_record(self) -> Record:
        """The last log record, or {}. Reading only the file's tail keeps a report of thousands of runs fast."""
        if not self.log_path.exists():
            return {}
        with self.log_path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            line = file.read().rstrip().rpartition(b"\n")[2]
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line), dict) and type(record.get("epoch")) is int:
                return record
        return (self.read_log() or [{}])[-1]  # skips a truncated line, and raises for any other corruption

    def write_log(self, log: list[Record]) -> None:
        write_atomically(self.log_path, _encode_json_lines(log))

    def append_log(self, records: list[Record]) -> None:
        with self.log_path.open("ab") as file:
            file.write(_encode_json_lines(records))
            file.flush()
            os.fsync(file.fileno())

    def read_checkpoint(self) -> Checkpoint:
        """Raises InputError if the checkpoint is corrupt, or does not match the config and the log."""
        try:
            state, metadata = checkpoints.decode_checkpoint(self.checkpoint_path.read_bytes())
            epoch = int(metadata["epoch"])
        except (FileNotFoundError, KeyError, ValueError) as error:
            raise self.make_checkpoint_error(f"cannot be read as a run's checkpoint: {error}") from None
        config, log = self.read_required_config(), self.read_log()
        has_checksum = "sha256" in metadata
        if not 0 <= epoch <= len(log):
            raise self.make_checkpoint_error(
                f"and the log do not belong together: they are at epochs {epoch} and {len(log)}"
            )
        if has_checksum:
            expected = _build_run_metadata(config, log[epoch - 1] if epoch else {})
            causes = {
                "run": f"it is from {metadata.get('run')!r:.200}, and config.json describes {expected['run']!r}",
                "data": "it was trained on other images or labels",
                "log": f"its metrics differ from the log's for epoch {epoch}",
            }
            for key, cause in causes.items():
                if metadata.get(key) != expected[key]:
                    raise self.make_checkpoint_error(f"is not of this run: {cause}")
        elif not is_older_than_setting(config, "augment"):  # `augment` and checksums were both added in release 0.2.0
            raise self.make_checkpoint_error(
                "is not of this run: it has no checksum, but this run's checkpoints have one"
            )
        return Checkpoint(epoch, state, has_checksum)

    def write_checkpoint(self, epoch: int, state: "dict[str, np.ndarray]") -> None:
        """Write the config and the log up to `epoch` first: the checkpoint's metadata is derived from both."""
        metadata = _build_run_metadata(self.read_required_config(), self.read_last_record() if epoch else {})
        write_atomically(self.checkpoint_path, checkpoints.encode_checkpoint(state, {"epoch": str(epoch), **metadata}))

    def make_checkpoint_error(self, cause: str) -> InputError:
        """The InputError for an unusable checkpoint, with recovery advice."""
        advice = "Restore this run's checkpoint, or move the directory away to train from scratch."
        return InputError(f"{self.checkpoint_path} {cause}. {advice}")


def _normalize_config(config: Record) -> Record:
    """Validate `config`, and add the keys that earlier releases did not write. Raises InputError."""
    settings = parse_stored_settings(config["settings"]).stored
    data, environments = config["data"], config["environments"]
    if not isinstance(data.get("sha256"), str):
        raise InputError("`data.sha256` must be a string")
    has_keys = (isinstance(entry, dict) and {"framework", "from_epoch"} <= entry.keys() for entry in environments)
    if not environments or not all(has_keys):
        raise InputError(
            "`environments` must be a non-empty list of objects with the keys `framework` and `from_epoch`"
        )
    if not isinstance(predated_settings := config.get("predates", []), list):
        raise InputError("`predates` must be a list")
    if missing_settings := [name for name in settings if name not in config["settings"]]:
        config = config | {"predates": predated_settings + missing_settings}
    test_subset = data.get("test_subset", "first" if data.get("official") else "random")
    if test_subset not in ("first", "random"):
        raise InputError(f"`data.test_subset` must be 'first' or 'random'; got {test_subset!r:.80}")
    return config | {"settings": settings, "data": data | {"test_subset": test_subset}}


def _build_run_metadata(config: Record, record: Record) -> dict[str, str]:
    """The checkpoint metadata that identifies a run. The metrics in `record` distinguish runs with equal settings."""
    metrics = json.dumps([None if record.get(key) is None else float(record[key]) for key in _METRIC_KEYS])
    return {
        "run": parse_stored_settings(config["settings"]).name,
        "data": config["data"]["sha256"],
        "log": hashlib.sha256(metrics.encode()).hexdigest(),
    }


def _encode_json_lines(records: list[Record]) -> bytes:
    return "".join(json.dumps(record, allow_nan=False) + "\n" for record in records).encode()
