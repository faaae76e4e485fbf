"""A dataset in memory, and the hashes that identify its content."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np


class Split(NamedTuple):
    images: np.ndarray  # (N, H, W, 3) uint8, C-contiguous
    labels: np.ndarray  # (N,) int64


class Originals(NamedTuple):
    """What identifies the images of a resized dataset as they were read, before resizing."""

    digest: str
    train_shape: tuple[int, ...]  # (N, H, W, 3), with the size of the first training image
    test_shape: tuple[int, ...]
    train_hashes: np.ndarray  # (N, 32) uint8: the SHA-256 of each image's pixels
    test_hashes: np.ndarray


@dataclass(frozen=True)
class Dataset:
    """Training and test images with their labels. `load_dataset` returns one.

    Attributes:
        name: "cifar10", "cifar100", "synthetic" or "custom".
        train_images: RGB images as uint8, of shape (N, H, W, 3) and C-contiguous.
        train_labels: Their classes as int64, from 0 to `classes` - 1.
        test_images: As `train_images`.
        test_labels: As `train_labels`.
        classes: The number of classes.
        digest: The SHA-256 of all the images and labels, before any resizing. It identifies a run's data.
        official: Whether this is the published CIFAR set, in any order.
        path: Where it was read from, or None if it was generated.
        class_names: The name of each class in label order, or None if the source has no names. Not in `digest`.
        originals: The hashes of the images before resizing, or None if they were not resized.

    >>> from cifar_runs.data import load_dataset
    >>> data = load_dataset("synthetic")
    >>> data.classes, len(data.test_labels), data.official
    (10, 256, False)
    """

    name: str
    train_images: np.ndarray = field(repr=False, compare=False)
    train_labels: np.ndarray = field(repr=False, compare=False)
    test_images: np.ndarray = field(repr=False, compare=False)
    test_labels: np.ndarray = field(repr=False, compare=False)
    classes: int
    digest: str
    official: bool
    path: Path | None = field(default=None, compare=False)
    class_names: tuple[str, ...] | None = field(default=None, repr=False, compare=False)
    originals: Originals | None = field(default=None, repr=False, compare=False)


class DatasetContent(NamedTuple):
    """The splits and class information that a format's reader returns."""

    train: Split
    test: Split
    class_count: int
    published_checksums_match: bool = False
    class_names: tuple[str, ...] | None = None
    originals: Originals | None = None

    def compute_digest(self) -> str:
        """SHA-256 of the shapes, the number of classes and the four arrays. Image order matters, as in training."""
        if self.originals:
            return self.originals.digest
        digest = start_digest(self.train.images.shape, self.test.images.shape, class_count=self.class_count)
        for images, labels in (self.train, self.test):
            digest.update(images.data)
            digest.update(labels.astype("<i8").data)
        return digest.hexdigest()

    def compute_unordered_digest(self) -> str:
        """Like `compute_digest`, but independent of the order of the labelled images within each split."""
        splits = self.train, self.test
        if originals := self.originals:
            shapes = [originals.train_shape, originals.test_shape]
            hashes = [list(map(bytes, rows)) for rows in (originals.train_hashes, originals.test_hashes)]
        else:
            shapes = [split.images.shape for split in splits]
            hashes = [[hashlib.sha256(image).digest() for image in split.images] for split in splits]
        digest = start_digest(*shapes, class_count=self.class_count)
        for split, image_hashes in zip(splits, hashes, strict=True):
            pairs = zip(image_hashes, split.labels.tolist(), strict=True)
            for entry in sorted(image_hash + label.to_bytes(8) for image_hash, label in pairs):
                digest.update(entry)
        return digest.hexdigest()


def start_digest(*split_shapes: tuple[int, ...], class_count: int) -> hashlib._Hash:
    """A SHA-256 that has consumed the header of a dataset's digest."""
    return hashlib.sha256(f"{' '.join(map(str, split_shapes))} {class_count}\n".encode())
