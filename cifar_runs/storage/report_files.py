"""Writes a report's files, and never replaces one that a user created or edited.

A hidden manifest in the output directory holds the checksum of each file as it was written.
"""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path

import filelock

from cifar_runs.common.errors import InputError
from cifar_runs.common.files import read_json, write_atomically
from cifar_runs.common.text import replace_control_characters

_MANIFEST = ".mixfeat-report.json"
_FORMAT = 1


def write_report_files(files: dict[str, bytes], output_directory: Path) -> Path | None:
    """Write `files`, keyed by file name, into `output_directory`.

    Returns:
        None on success. Otherwise the path of a user's file that would be overwritten; no file is then written.
    """
    if os.path.lexists(output_directory) and not output_directory.is_dir():
        return output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(output_directory / ".lock"):  # two sweeps may finish concurrently
        manifest = _read_manifest(output_directory)
        for name, new_content in files.items():
            path = output_directory / name
            if os.path.lexists(path) and not _is_replaceable(path, new_content, manifest.get(name, [])):
                return path
        new_entries = {name: [_compute_checksum(content)] for name, content in files.items()}
        # List the old and the new checksums during the writes, so that no file looks edited after an interruption.
        merged_entries = {name: checksums + manifest.get(name, []) for name, checksums in new_entries.items()}
        _write_manifest(output_directory, manifest | merged_entries)
        for name, content in files.items():
            write_atomically(output_directory / name, content)
        _write_manifest(output_directory, manifest | new_entries)
    return None


def write_report_files_with_fallback(
    files: dict[str, bytes], output_directory: Path, fallback_stem: Path, log_message: Callable[[str], None]
) -> Path:
    """Write into `output_directory` or, on a conflict, `fallback_stem`-2, -3 and so on. Returns the directory used."""
    for suffix in itertools.count(2):
        if not (conflict := write_report_files(files, output_directory)):
            break
        log_message(
            replace_control_characters(f"{conflict} is not as mixfeat wrote it, so {output_directory} is not modified.")
        )
        output_directory = fallback_stem.with_name(f"{fallback_stem.name}-{suffix}")
    return output_directory


def _is_replaceable(path: Path, new_content: bytes, recorded_checksums: list[str]) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    content = path.read_bytes()
    return content == new_content or _compute_checksum(content) in recorded_checksums


def _read_manifest(directory: Path) -> dict[str, list[str]]:
    """Checksums by file name. Empty if the manifest is missing or invalid, so every file then counts as a user's."""
    with contextlib.suppress(InputError, FileNotFoundError):
        if isinstance(entries := read_json(directory / _MANIFEST).get("sha256"), dict):
            return {name: checksums for name, checksums in entries.items() if isinstance(checksums, list)}
    return {}


def _write_manifest(directory: Path, checksums: dict[str, list[str]]) -> None:
    content = json.dumps({"format": _FORMAT, "sha256": checksums}, indent=1)
    write_atomically(directory / _MANIFEST, content.encode() + b"\n")


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
