"""Atomic writes, and size-limited reads of JSON files that may be corrupt."""

import json
from pathlib import Path
from typing import Any

from cifar_runs.common.errors import InputError
from parity_tests.atomic import write_atomically as write_atomically

_MAX_JSON_BYTES = 2**24

Record = dict[str, Any]  # a JSON object


def read_json(path: Path) -> Record:
    """The JSON object in a file. Raises InputError if it holds anything else."""
    return parse_json_object(read_bytes_with_limit(path, _MAX_JSON_BYTES), str(path))


def check_format_version(path: Path, record: Record, max_format: int) -> None:
    """Raise InputError if the `format` version of `record` is higher than this release supports."""
    if isinstance(record.get("format"), int) and record["format"] > max_format:
        raise InputError(f"{path} has format {record['format']}, from a newer mixfeat; upgrade it.")


def read_bytes_with_limit(path: Path, max_bytes: int) -> bytes:
    """The file's content. Raises InputError if it is larger than `max_bytes` bytes."""
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB.")
    return path.read_bytes()


def parse_json_object(text: bytes, location: str) -> Record:
    """Parse `text` as a JSON object. Raises InputError otherwise, with `location` as the subject of the message."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is not valid JSON: {error}") from None
    if not isinstance(record, dict):
        raise InputError(f"{location} is not a JSON object.")
    return record
