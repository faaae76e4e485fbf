"""Convert the images that a user passes to a trained run into one array."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cifar_runs.common.errors import InputError
from cifar_runs.data.images import iter_decoded_images
from cifar_runs.data.resizing import resize_image
from cifar_runs.data.tree import read_file


def prepare_images(images: Any, image_size: int | None) -> np.ndarray:
    """(N, H, W, 3) uint8 from such an array, or from a list of (H, W, 3) arrays, Pillow images or file paths."""
    if isinstance(images, str | os.PathLike | Image.Image):
        raise InputError("Images must be a batch. Pass one image as a list: [image].")
    if not isinstance(images, list | tuple) or not images:
        images = _validate_pixels(np.asarray(images))
        if image_size is None or images.shape[1:3] == (image_size, image_size):
            return images
    batch = []
    for index, image in enumerate(images):
        pixels = _read_pixels(image)
        batch.append(
            resize_image(pixels, image_size).copy() if image_size else pixels
        )  # a view would keep the original
        if batch[-1].shape != batch[0].shape:
            raise InputError(
                f"Image {index} has shape {batch[-1].shape} and image 0 has {batch[0].shape}. The run was trained "
                "without --image-size, so the images must have one size."
            )
    return np.stack(batch)


def _read_pixels(image: Any) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser()
        return next(iter_decoded_images([(path, read_file(path))], None))
    if isinstance(image, Image.Image):
        if image.mode != "RGB":
            raise InputError(
                f'A Pillow image must have the mode "RGB"; got {image.mode!r}. Convert it, or pass its path.'
            )
        image = ImageOps.exif_transpose(image)
    return _validate_pixels(np.asarray(image)[None])[0]


def _validate_pixels(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8 or array.ndim != 4 or array.shape[3] != 3 or not array.size:
        raise InputError(
            f"Images must be uint8, from 0 to 255, of shape (N, H, W, 3); got {array.dtype} of shape {array.shape}."
        )
    return array
