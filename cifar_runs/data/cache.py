"""Download CIFAR once, verify it, and keep it extracted in the user's cache directory."""

import os
from contextlib import suppress
from pathlib import Path

from cifar_runs.common.errors import InputError
from cifar_runs.data import checks, sources
from cifar_runs.data.archives import read_archive
from cifar_runs.data.dataset import Dataset
from cifar_runs.data.releases import Release
from cifar_runs.data.tree import list_entries, read_file


def load_release(release: Release) -> Dataset:
    """Load `release` from the cache, downloading it first if the cached copy is missing or corrupt."""
    from filelock import FileLock
    from platformdirs import user_cache_path

    cache_directory = Path(os.environ.get("MIXFEAT_CACHE") or user_cache_path("mixfeat")).expanduser()
    directory = cache_directory / release.binary.directory
    # A valid cache needs no lock, so it may be read-only.
    if dataset := _load_if_valid(directory, release):
        return dataset
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_directory / f"{release.name}.lock"):
            if dataset := _load_if_valid(directory, release):
                return dataset
            from cifar_runs.data.download import fetch_archive

            _extract_batches(fetch_archive(release, cache_directory), directory, release)
            return sources.load_from_path(directory, release)
    except OSError as error:
        advice = f"Set MIXFEAT_CACHE to a writable directory with free space, or pass {release.title} as --data."
        raise checks.create_error(cache_directory, f"cannot be written: {error.strerror}. {advice}") from error


def _load_if_valid(directory: Path, release: Release) -> Dataset | None:
    with suppress(InputError):
        if (dataset := sources.load_from_path(directory, release)).official:
            return dataset
    return None


def _extract_batches(archive: Path, directory: Path, release: Release) -> None:
    """Extract the batch files, each atomically, so that later loads skip decompression."""
    files = list_entries(list_entries(read_archive(archive))[release.binary.directory])
    directory.mkdir(exist_ok=True)
    temporary_file = directory / ".unfinished"
    try:
        for name in release.binary.files:
            temporary_file.write_bytes(read_file(files[name]))
            temporary_file.replace(directory / name)
    finally:
        temporary_file.unlink(missing_ok=True)
