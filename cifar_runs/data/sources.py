"""Find the data at or just below a path, choose among copies, and read it."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cifar_runs.data import archives, checks, parquet
from cifar_runs.data.batch_files import read_batches
from cifar_runs.data.dataset import Dataset, DatasetContent
from cifar_runs.data.hub_cache import find_repository, resolve_snapshot
from cifar_runs.data.image_directories import find_split_directories, list_subdirectories, read_image_directories
from cifar_runs.data.labels import normalize_cifar_names
from cifar_runs.data.npz import read_npz
from cifar_runs.data.parquet_layout import has_training_split, is_parquet_file
from cifar_runs.data.releases import RELEASES, Release, find_named_release
from cifar_runs.data.tree import Node, list_entries

MAX_WRAPPER_DEPTH = 8  # nested directories that each contain only one directory
# Common formats that are reported as unsupported, and not as a damaged archive.
_UNSUPPORTED_SUFFIXES = (
    *(".arrow", ".feather", ".h5", ".hdf5", ".mat", ".npy", ".pt", ".pth", ".pkl", ".pickle", ".safetensors"),
    *(".tfrecord", ".lmdb", ".csv", ".json", ".jsonl", ".7z", ".rar", ".zst", ".png", ".jpg", ".jpeg"),
)
_SUPPORTED_FORMATS = (
    "CIFAR's archive or batch files, an npz file, Parquet files, or images in train/<class>/ and test/<class>/"
)


class DataFormat(IntEnum):
    """Storage formats in order of preference, which is roughly fastest first."""

    BINARY = 0
    PICKLES = 1
    NPZ = 2
    ARCHIVE = 3
    IMAGES = 4
    PARQUET = 5


class Candidate(NamedTuple):
    """A file or directory that may be the dataset, with the function that reads it."""

    data_format: DataFormat
    node: Node
    release: Release | None  # the CIFAR release that its names suggest
    read: Callable[[Release | None, int | None], DatasetContent]  # takes the expected release and the image size


def load_from_path(path: Path, expected_release: Release | None, image_size: int | None = None) -> Dataset:
    """Load the dataset at `path`. Before resizing, it must have the shape of `expected_release`, if given."""
    path = path.expanduser().absolute()
    try:
        content = _read_path(path, expected_release, image_size)
    except OSError as error:
        raise checks.create_error(error.filename or path, f"cannot be read: {error.strerror}.") from error
    except MemoryError as error:
        raise checks.create_error(path, "declares more data than fits in this machine's memory.") from error
    digest = content.compute_digest()
    official = expected_release is not None and _is_official(content, digest, expected_release)
    name = expected_release.name if expected_release else "custom"
    class_names = normalize_cifar_names(content.class_names)
    if expected_release and official:
        class_names = expected_release.class_names
    splits = (*content.train, *content.test)
    return Dataset(name, *splits, content.class_count, digest, official, path, class_names, content.originals)


def _is_official(content: DatasetContent, digest: str, release: Release) -> bool:
    if release.digest is None:
        return content.published_checksums_match
    return digest == release.digest or (
        len(content.train.labels) == release.train_size
        and content.compute_unordered_digest() == release.unordered_digest
    )


def _read_path(path: Path, expected_release: Release | None, image_size: int | None) -> DatasetContent:
    if not path.exists():
        raise checks.create_error(path, "does not exist.")
    if path.is_dir():
        return _read_directory(path, expected_release, image_size)
    for release in RELEASES.values():
        for layout in (release.binary, release.python):
            if path.name in layout.files:
                return read_batches(path.parent, release, layout, expected_release, image_size)
    if is_parquet_file(path):
        return parquet.read_parquet(path, expected_release, image_size)
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise checks.create_error(
            path, f"is a {path.suffix} file, an unsupported format. Expected {_SUPPORTED_FORMATS}."
        )
    return _create_file_candidate(path).read(expected_release, image_size)


def _read_directory(directory: Node, expected_release: Release | None, image_size: int | None) -> DatasetContent:
    current = directory
    for _ in range(MAX_WRAPPER_DEPTH):
        current = resolve_snapshot(current)
        candidates = list(_find_candidates(current))
        subdirectories = list_subdirectories(current)
        train, test = find_split_directories(current)
        for subdirectory in subdirectories:
            if train is None or subdirectory not in (train, test):  # CIFAR-100 has a class called train
                with suppress(PermissionError):  # such as lost+found
                    candidates += _find_candidates(resolve_snapshot(subdirectory))
        if not any(_is_compatible(candidate, expected_release) for candidate in candidates):
            # A Hugging Face repository keeps its Parquet files in a subdirectory.
            for subdirectory in subdirectories:
                candidates += _find_nested_parquet_candidates(subdirectory)
        if candidates:
            return _select_candidate(current, candidates, expected_release).read(expected_release, image_size)
        if len(subdirectories) != 1:
            break
        current = subdirectories[0]
    cause = "contains no supported dataset, nor do its subdirectories"
    raise checks.create_error(directory, f"{cause}. Expected {_SUPPORTED_FORMATS}.")


def _find_candidates(directory: Node) -> Iterator[Candidate]:
    files = {name: node for name, node in list_entries(directory).items() if not node.is_dir()}
    for release in RELEASES.values():
        for data_format, layout in ((DataFormat.BINARY, release.binary), (DataFormat.PICKLES, release.python)):
            if files.keys() & layout.train_files:
                yield Candidate(data_format, directory, release, partial(read_batches, directory, release, layout))
    yield from (parquet_candidates := list(_find_parquet_candidates(directory)))
    train = find_split_directories(directory)[0]
    if train and (not parquet_candidates or _has_only_class_directories(train)):
        class_count = len(list_subdirectories(train))
        matching_release = next((release for release in RELEASES.values() if release.classes == class_count), None)
        yield Candidate(DataFormat.IMAGES, directory, matching_release, partial(read_image_directories, directory))
    # Nested archives are not opened, since the nesting could be unbounded.
    suffixes = (".npz", *archives.SUFFIXES) if isinstance(directory, Path) else (".npz",)
    yield from (_create_file_candidate(node) for name, node in files.items() if name.lower().endswith(suffixes))


def _has_only_class_directories(split: Node) -> bool:
    """Whether `split` has subdirectories and no Parquet files."""
    return bool(list_subdirectories(split)) and not any(map(is_parquet_file, split.iterdir()))


def _find_parquet_candidates(directory: Node) -> Iterator[Candidate]:
    if has_training_split(directory):
        nodes = (directory, directory.parent, find_repository(directory), find_repository(directory.parent))
        release = next(filter(None, (find_named_release(node.name) for node in nodes if node)), None)
        yield Candidate(DataFormat.PARQUET, directory, release, partial(parquet.read_parquet, directory))


def _find_nested_parquet_candidates(directory: Node) -> Iterator[Candidate]:
    with suppress(PermissionError):
        for node in list_subdirectories(resolve_snapshot(directory)):
            yield from _find_parquet_candidates(node)


def _create_file_candidate(file: Node) -> Candidate:
    release = find_named_release(file.name)
    if file.name.lower().endswith(".npz"):
        return Candidate(DataFormat.NPZ, file, release, partial(read_npz, file))
    return Candidate(DataFormat.ARCHIVE, file, release, partial(_read_archived_dataset, file))


def _read_archived_dataset(file: Node, expected_release: Release | None, image_size: int | None) -> DatasetContent:
    return _read_directory(archives.read_archive(file), expected_release, image_size)


def _select_candidate(directory: Node, candidates: list[Candidate], expected_release: Release | None) -> Candidate:
    """The only matching candidate. Copies under CIFAR's standard names are equivalent, and the fastest is used."""

    def has_standard_name(candidate: Candidate) -> bool:
        stem = candidate.node.name.lower().removesuffix(".gz").removesuffix(".tgz")
        stem = re.sub(r"\.(tar|zip|npz)$", "", stem)
        return candidate.release is not None and stem in candidate.release.standard_names

    preferences: list[Callable[[Candidate], bool]] = [
        lambda candidate: _is_compatible(candidate, expected_release),
        lambda candidate: candidate.node is directory,
        lambda candidate: has_standard_name(candidate) == (expected_release is not None),
        lambda candidate: candidate.data_format != DataFormat.ARCHIVE or not _is_extracted(candidate, candidates),
    ]
    for is_preferred in preferences:
        candidates = [candidate for candidate in candidates if is_preferred(candidate)] or candidates
    are_equivalent = len({candidate.release for candidate in candidates}) == 1 and (
        all(map(has_standard_name, candidates)) or all(candidate.node is directory for candidate in candidates)
    )
    if len(candidates) > 1 and not are_equivalent:
        paths = ", ".join(str(candidate.node) for candidate in candidates[:6])
        raise checks.create_error(directory, f"contains several candidate datasets ({paths}). Pass one as --data.")
    return min(candidates, key=lambda candidate: candidate.data_format)


def _is_compatible(candidate: Candidate, expected_release: Release | None) -> bool:
    return expected_release is None or candidate.release in (expected_release, None)


def _is_extracted(archive: Candidate, candidates: list[Candidate]) -> bool:
    """Whether another candidate has the name of `archive` without its extensions."""
    return any(archive.node.name.startswith(f"{candidate.node.name}.") for candidate in candidates)
