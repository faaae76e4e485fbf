"""A run's data splits, chosen and checked against the images that its source runs (`--init-from`) trained on."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record
from cifar_runs.data import Dataset
from cifar_runs.protocol.batches import Batches, build_validation_mask
from cifar_runs.protocol.settings import Settings, parse_stored_settings
from cifar_runs.storage.image_records import (
    ImageRecord,
    hash_split,
    hash_training_images,
    match_hashes,
    read_image_record,
)
from cifar_runs.storage.overlap import Overlap, read_overlap
from cifar_runs.storage.run_directory import RunDirectory
from cifar_runs.training.initial_weights import find_weights
from cifar_runs.training.loading import load_training_data


class Splits(NamedTuple):
    """A run's batches, and what is stored about them."""

    batches: Batches
    image_record: ImageRecord
    overlap: Overlap
    is_stored: bool  # whether the run directory already holds `image_record` and `overlap`

    @property
    def config_entries(self) -> Record:
        """The entries for `data` in config.json."""
        indices = self.image_record.validation_indices
        return {"validation_sha256": _hash_indices(indices), "overlap": self.overlap._asdict()}


class _History(NamedTuple):
    """The images that a run's weights were trained on."""

    hashes: np.ndarray
    unknown_reason: str | None = None  # why `hashes` is incomplete


_EMPTY_HASHES = np.empty(0, "<u8")


def prepare_splits(settings: Settings, dataset: Dataset, directory: RunDirectory, config: Record | None) -> Splits:
    """The splits of a new run (`config` is None) or of a stored run. Writes nothing.

    A new run validates only on images that no source run trained on. A stored run keeps its validation split.

    Raises:
        InputError: A new run has too few such images, or the training images of a source run are unknown.
    """
    test_subset = config["data"]["test_subset"] if config else None
    if config and (stored := _read_complete_record(directory, config)):
        record, overlap = stored
        return Splits(Batches(settings, dataset, test_subset, record.validation_indices), record, overlap, True)

    source = settings.files.initial_weights
    history = _trace_history(source.run, dataset) if source else _History(_EMPTY_HASHES)
    validation_indices, leaked_count = None, 0
    if source and settings.validation_size:
        train_hashes = hash_training_images(dataset)
        is_validation = build_validation_mask(dataset.train_labels, settings.validation_size)
        # A duplicate of another training image overlaps with or without a source run, so it is only counted.
        leaked_hashes = np.setdiff1d(history.hashes, train_hashes[~is_validation])
        leaked_count = _count_matches(train_hashes[is_validation], leaked_hashes)
        stored_sha256 = config["data"].get("validation_sha256") if config else None
        if config is None or stored_sha256:
            if history.unknown_reason:
                raise InputError(
                    f"--validation-size needs images that {source.run} was not trained on. {history.unknown_reason}"
                )
            if leaked_count:
                is_unseen = ~match_hashes(train_hashes, history.hashes)
                validation_indices = _select_unseen(dataset, is_unseen, settings.validation_size, source.run)
                leaked_count = 0
            if config and _hash_indices(validation_indices) != stored_sha256:
                raise InputError(f"The validation split of {directory.path} cannot be rebuilt from {source.run}.")

    batches = Batches(settings, dataset, test_subset, validation_indices)
    trained_hashes = np.union1d(history.hashes, hash_split(batches, "train"))
    counts = count_trained_images(batches, trained_hashes)
    overlap = Overlap(counts["test"], counts.get("validation", 0), leaked_count, history.unknown_reason is None)
    return Splits(batches, ImageRecord(trained_hashes, validation_indices), overlap, False)


def count_trained_images(batches: Batches, trained_hashes: np.ndarray) -> dict[str, int]:
    """For each held-out split, the number of its images whose hash is in `trained_hashes`."""
    return {split: _count_matches(hash_split(batches, split), trained_hashes) for split in batches.held_out}


def describe_overlap(splits: Splits, has_source: bool) -> Iterator[str]:
    """The notices that `train` prints."""
    origin = "the training images of this run or of its source runs" if has_source else "the training images"
    for split, (_, labels) in splits.batches.held_out.items():
        if count := getattr(splits.overlap, split):
            yield (
                f"{count:,} of the {len(labels):,} {split} images also occur in {origin}, "
                f"so the {split} error is biased."
            )
    if not splits.overlap.complete:
        yield "The training images of a source run are unknown, and may include this run's held-out images."


def load_source_dataset(path: Path, config: Record, current_dataset: Dataset) -> Dataset:
    """The data of the source run at `path`. Raises InputError if it has been moved or changed."""
    if config["data"]["sha256"] == current_dataset.digest:
        return current_dataset
    return load_training_data(path, config, None, "")


def _read_complete_record(directory: RunDirectory, config: Record) -> tuple[ImageRecord, Overlap] | None:
    overlap, record = read_overlap(config), read_image_record(directory, config)
    return (record, overlap) if record and overlap and overlap.complete else None


def _trace_history(path: Path, current_dataset: Dataset) -> _History:
    """The training images of the run at `path` and of its source runs.

    Releases 0.1.0 and 0.2.0 stored no image hashes, so those are recomputed from the run's settings and data.
    """
    directory = RunDirectory(path)
    try:
        config = directory.read_required_config()
    except InputError as error:
        return _History(_EMPTY_HASHES, str(error))
    record, overlap = read_image_record(directory, config), read_overlap(config)
    if record and overlap and overlap.complete:
        return _History(record.trained_hashes)

    settings = parse_stored_settings(config["settings"])
    advice = "Repeat its `mixfeat train` command, with --data and --init-from at their present paths, to record them."
    hashes = record.trained_hashes if record else _recompute_hashes(path, config, current_dataset)
    if hashes is None:
        return _History(
            _EMPTY_HASHES, f"{path} has no record of its training images, and its data is not found. {advice}"
        )
    if settings.init_from is None:
        return _History(hashes)
    if (parent_path := _find_source_run(path, settings)) is None:
        reason = f"{path} has no record of the training images of its own source run, {settings.init_from}. {advice}"
        return _History(hashes, reason)
    parent = _trace_history(parent_path, current_dataset)
    return _History(np.union1d(hashes, parent.hashes), parent.unknown_reason)


def _recompute_hashes(path: Path, config: Record, current_dataset: Dataset) -> np.ndarray | None:
    """The hashes of a run's own training images, or None if its data or its validation split is unavailable."""
    settings = parse_stored_settings(config["settings"])
    if config["data"].get("validation_sha256"):
        return None
    is_same_release = config["data"].get("official") and current_dataset.official
    uses_whole_split = settings.train_size is None and settings.validation_size is None
    if is_same_release and settings.dataset == current_dataset.name and uses_whole_split:
        return hash_training_images(current_dataset).ravel()  # the same images, in any order
    try:
        return hash_split(Batches(settings, load_source_dataset(path, config, current_dataset)), "train").ravel()
    except InputError:
        return None


def _find_source_run(path: Path, settings: Settings) -> Path | None:
    """The run, at most two levels below the grandparent of `path`, whose weights have the hash `init_sha256`."""
    root = path.parent.parent
    for config_path in sorted([*root.glob("*/config.json"), *root.glob("*/*/config.json")]):
        with contextlib.suppress(InputError, OSError):
            candidate = RunDirectory(config_path.parent)
            name = parse_stored_settings(candidate.read_required_config()["settings"]).name
            # A checkpoint of release 0.1.0 stores no name, so `init_from` is then the directory's name.
            is_named = settings.init_from in (name, candidate.path.name) and name != settings.name
            if is_named and find_weights(candidate.path).sha256 == settings.init_sha256:
                return candidate.path
    return None


def _select_unseen(dataset: Dataset, is_unseen: np.ndarray, size: int, source_path: Path) -> np.ndarray:
    """The sorted indices of a class-balanced validation split among the images where `is_unseen` is true."""
    labels = dataset.train_labels
    total_counts = np.bincount(labels)
    unseen_counts = np.bincount(labels[is_unseen], minlength=len(total_counts))
    available_counts = np.minimum(unseen_counts, total_counts - 1)[total_counts > 0]  # each class keeps one to train on
    if size > (max_size := len(available_counts) * available_counts.min()):
        alternative = f"Use --validation-size {max_size}, or train" if max_size else "Train"
        raise InputError(
            f"--validation-size is {size:,}, but {source_path} or its source runs trained on {(~is_unseen).sum():,} of "
            f"the {len(labels):,} training images, and a balanced split of the others has at most {max_size:,}. "
            f"{alternative} the source runs with --validation-size {size} too."
        )
    return np.flatnonzero(build_validation_mask(labels, size, is_unseen))


def _count_matches(hashes: np.ndarray, known_hashes: np.ndarray) -> int:
    return int(match_hashes(hashes, known_hashes).sum())


def _hash_indices(indices: np.ndarray | None) -> str | None:
    return None if indices is None else hashlib.sha256(indices.astype("<i8").tobytes()).hexdigest()
