"""Resize and crop images one at a time as they are read, so that only the resized pixels stay in memory."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from cifar_runs.data import checks
from cifar_runs.data.dataset import Dataset, DatasetContent, Originals, Split, start_digest


class SplitStream(NamedTuple):
    """A split whose images have not been read yet."""

    location: object  # for error messages
    images: Iterable[np.ndarray]  # each (H, W, 3) uint8, of any size
    labels: np.ndarray


def resize_image(pixels: np.ndarray, image_size: int) -> np.ndarray:
    """Scale the shorter side to `image_size` with bicubic antialiasing, and crop the central square.

    The sizes are rounded as in torchvision's `Resize` and `CenterCrop`, so those give the same pixels.
    """
    height, width = (int(image_size * length / min(pixels.shape[:2])) for length in pixels.shape[:2])
    if height * width > checks.MAX_ORIGINAL_PIXELS:
        cause = f"would have over {checks.MAX_ORIGINAL_PIXELS:,} pixels at --image-size {image_size} before the crop"
        raise checks.create_error("An image of {}×{} pixels".format(*pixels.shape), f"{cause}. Crop it first.")
    if (height, width) != pixels.shape[:2]:
        pixels = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
    top, left = (round((length - image_size) / 2) for length in (height, width))
    return pixels[top : top + image_size, left : left + image_size]


def resize_splits(
    streams: Sequence[SplitStream], class_count: int, class_names: tuple[str, ...] | None, image_size: int
) -> DatasetContent:
    """Read and resize the training and the test split, or one split that serves as both.

    The digest and the hashes are those of the original pixels, so they do not depend on `image_size`.
    """
    for stream in streams:
        checks.check_image_shape(stream.location, len(stream.labels), image_size, image_size, None)
    splits, hashes, first_shape = [], [], None
    for stream in streams:
        images = np.empty((len(stream.labels), image_size, image_size, 3), np.uint8)
        image_hashes = np.empty((len(images), 32), np.uint8)
        for index, pixels in enumerate(map(np.ascontiguousarray, stream.images)):
            if first_shape is None:
                first_shape = pixels.shape
                shapes = [(len(split.labels), *first_shape) for split in (streams[0], streams[-1])]
                digest = start_digest(*shapes, class_count=class_count)
            if pixels.shape != first_shape:  # never for images of one size, whose digest is then `compute_digest`'s
                digest.update(f"{pixels.shape}\n".encode())
            digest.update(pixels.data)
            image_hashes[index] = np.frombuffer(hashlib.sha256(pixels.data).digest(), np.uint8)
            images[index] = resize_image(pixels, image_size)
        digest.update(stream.labels.astype("<i8").data)
        splits.append(Split(images, stream.labels))
        hashes.append(image_hashes)
    originals = Originals(digest.hexdigest(), shapes[0], shapes[1], hashes[0], hashes[-1])
    return DatasetContent(splits[0], splits[-1], class_count, class_names=class_names, originals=originals)


def resize_dataset(dataset: Dataset, image_size: int | None) -> Dataset:
    """Resize a dataset that is already in memory. With an `image_size` of None it is returned unchanged."""
    if image_size is None:
        return dataset
    streams = [
        SplitStream(dataset.path or dataset.name, images, labels)
        for images, labels in ((dataset.train_images, dataset.train_labels), (dataset.test_images, dataset.test_labels))
    ]
    content = resize_splits(streams, dataset.classes, dataset.class_names, image_size)
    return replace(
        dataset, train_images=content.train.images, test_images=content.test.images, originals=content.originals
    )
