"""Decode images to the 8-bit RGB pixels that a viewer displays. Images with ambiguous pixel values are rejected."""

import functools
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from cifar_runs.data import checks
from cifar_runs.data.releases import Release

FORMATS = ("PNG", "JPEG", "BMP", "PPM", "GIF", "TIFF", "WEBP")
_PNG_BIT_DEPTH_OFFSET = 24  # in bytes from the start of the file
_TIFF_UNSIGNED = 1
# The keys of `Image.info` in which Pillow looks for an orientation tag. Testing them is faster than `getexif`.
_ORIENTATION_KEYS = {"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"}


def decode_images(
    encoded: Iterable[tuple[object, bytes]], image_count: int, expected_release: Release | None
) -> np.ndarray:
    """Decode `image_count` (location, bytes) pairs of one image size into an (N, H, W, 3) array."""
    for index, (location, data) in enumerate(encoded):
        pixels = _decode_image(location, data, functools.partial(checks.check_image_shape, location, 1), None)
        if index == 0:
            checks.check_image_shape(location, image_count, pixels.shape[0], pixels.shape[1], expected_release)
            first_location, images = location, np.empty((image_count, *pixels.shape), np.uint8)
        check_same_size(location, pixels, first_location, images[0])
        images[index] = pixels
    return images


def iter_decoded_images(
    encoded: Iterable[tuple[object, bytes]], expected_release: Release | None
) -> Iterator[np.ndarray]:
    """Decode (location, bytes) pairs of any image sizes, one at a time, into (H, W, 3) arrays."""
    for location, data in encoded:
        yield _decode_image(location, data, functools.partial(checks.check_original_size, location), expected_release)


def check_same_size(location: object, pixels: np.ndarray, other_location: object, other_pixels: np.ndarray) -> None:
    if pixels.shape != other_pixels.shape:
        sizes = "has {}×{} pixels".format(*pixels.shape), "has {}×{}".format(*other_pixels.shape)
        raise checks.create_error(location, f"{sizes[0]}, but {other_location} {sizes[1]}. {checks.IMAGE_SIZE_HINT}")


def _decode_image(
    location: object,
    data: bytes,
    check_size: Callable[[int, int, Release | None], None],
    expected_release: Release | None,
) -> np.ndarray:
    with checks.wrap_decoder_errors(location, "a PNG, JPEG, BMP, PPM, GIF, TIFF or WebP image"):
        header = Image.open(io.BytesIO(data), formats=FORMATS)
        check_size(header.height, header.width, expected_release)
        header.verify()  # checks PNG's checksums, which decoding skips; the image must be reopened afterwards
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.mode.startswith(("I", "F")) or _has_unsupported_samples(image, data):
            cause = "has signed values or more than 8 bits a channel, of unknown scale"
            raise checks.create_error(location, f"{cause}. Save it with 8 bits, from 0 to 255.")
        # The additional frames of a camera's JPEG (MPO) are previews and depth maps.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise checks.create_error(location, "has several pages or frames. Save each frame as a separate file.")
        image.load()  # adds the chunks after a PNG's pixel data to `info`, and applies a TIFF's orientation
        if image.info.keys() & _ORIENTATION_KEYS:
            ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if np.asarray(image)[..., 3].min() < 255:
                raise checks.create_error(location, "has transparent pixels. Composite it onto an opaque background.")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _has_unsupported_samples(image: Any, data: bytes) -> bool:
    """Whether samples are signed or over 8 bits. Pillow opens 16-bit colour as "RGB" and keeps only the high bytes."""
    match image.format:
        case "PNG":
            return data[_PNG_BIT_DEPTH_OFFSET] > 8
        case "TIFF":
            sample_formats = set(image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, ()))
            return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8 or not sample_formats <= {
                _TIFF_UNSIGNED
            }
        case "PPM":
            decoder, _, _, arguments = image.tile[0]  # the last argument of a "ppm" decoder is maxval
            return decoder.startswith("ppm") and image.mode != "1" and arguments[-1] > 255
    return False
