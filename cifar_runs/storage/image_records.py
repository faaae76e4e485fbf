"""images.index: the images that a run's weights were trained on, and the run's validation split."""

import hashlib
from typing import NamedTuple

import numpy as np

from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record, write_atomically
from cifar_runs.data import Dataset
from cifar_runs.protocol.batches import Batches
from cifar_runs.protocol.settings import Settings, parse_stored_settings
from cifar_runs.storage import checkpoints
from cifar_runs.storage.run_directory import RunDirectory

IMAGE_RECORD_FILE = "images.index"  # safetensors, under a suffix that a search for checkpoints does not match


class ImageRecord(NamedTuple):
    """The content of `IMAGE_RECORD_FILE`."""

    trained_hashes: np.ndarray  # sorted `hash_split` of the training images of the run and of all its source runs
    validation_indices: np.ndarray | None  # into the training split; None for the default validation split


def hash_split(batches: Batches, split: str) -> np.ndarray:
    """`_hash_images` of a run's "train", "validation" or "test" split."""
    images = batches.train_images if split == "train" else batches.held_out[split][0]
    if batches.originals is None:
        return _hash_images(images, None)
    original_hashes = batches.originals.test_hashes if split == "test" else batches.originals.train_hashes
    return _hash_images(images, original_hashes[batches.indices[split]])


def hash_training_images(dataset: Dataset) -> np.ndarray:
    """`_hash_images` of all the training images of `dataset`."""
    return _hash_images(dataset.train_images, dataset.originals.train_hashes if dataset.originals else None)


def match_hashes(hashes: np.ndarray, known_hashes: np.ndarray) -> np.ndarray:
    """For each image, whether any of its `hashes` is in `known_hashes`."""
    return np.isin(hashes, known_hashes).any(1)


def _hash_images(images: np.ndarray, original_hashes: np.ndarray | None) -> np.ndarray:
    """The first 64 bits of the SHA-256 of each image's pixels, as uint64 of shape (N, 1).

    Resized images have a second column for their original pixels, which identifies them at any other size.
    """
    digests = (hashlib.sha256(image).digest()[:8] for image in np.ascontiguousarray(images))
    hashes = np.frombuffer(b"".join(digests), "<u8")[:, None]
    return hashes if original_hashes is None else np.hstack([hashes, original_hashes.view("<u8")[:, :1]])


def write_image_record(directory: RunDirectory, config: Record, record: ImageRecord) -> None:
    arrays = {name: array for name, array in record._asdict().items() if array is not None}
    write_atomically(
        directory.path / IMAGE_RECORD_FILE, checkpoints.encode_checkpoint(arrays, _get_run_metadata(config))
    )


def read_image_record(directory: RunDirectory, config: Record) -> ImageRecord | None:
    """The run's record, or None if the file is missing, fails its checksum or belongs to another run."""
    try:
        arrays, metadata = checkpoints.decode_checkpoint((directory.path / IMAGE_RECORD_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if "trained_hashes" not in arrays or not _get_run_metadata(config).items() <= metadata.items():
        return None
    return ImageRecord(arrays["trained_hashes"], arrays.get("validation_indices"))


def load_batches(directory: RunDirectory, config: Record, settings: Settings, dataset: Dataset) -> Batches:
    """The training, validation and test splits that a stored run took from its own `dataset`."""
    validation_indices = None
    if config["data"].get("validation_sha256"):
        if (record := read_image_record(directory, config)) is None:
            raise InputError(
                f"{directory.path / IMAGE_RECORD_FILE}, which holds the run's validation split, is missing or damaged. "
                "Restore it, or repeat the run's `mixfeat train` command to rebuild it."
            )
        validation_indices = record.validation_indices
    return Batches(settings, dataset, config["data"]["test_subset"], validation_indices)


def _get_run_metadata(config: Record) -> dict[str, str]:
    return {"run": parse_stored_settings(config["settings"]).name, "data": config["data"]["sha256"]}
