"""Size limits, validation shared by the readers, and the format of their error messages."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from cifar_runs.common.errors import InputError
from cifar_runs.data.releases import IMAGE_SIZE, RELEASES, Release

MAX_BYTES = 16 * 2**30  # of a file, of an archive's content, of a split's pixels
MAX_IMAGES = 5_000_000  # in a split; also files in an archive
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 5, 4096  # an axis of length 4 or less could be the channel axis
MAX_ORIGINAL_PIXELS = 150_000_000  # of one image that is resized
MAX_CLASSES = 100_000
MAX_HEADER_BYTES = 2**20  # of a tar member
MAX_PICKLE_STEPS = 10_000_000

CUSTOM_DATASET_HINT = "For your own classes or image size, pass --dataset custom."
IMAGE_SIZE_HINT = "Pass --image-size N to resize and crop all images to N×N."


def create_error(location: object, cause: str) -> InputError:
    """An InputError about `location`. Control characters are escaped, since archive member names can contain them."""
    text = f"{location}: {cause}"
    return InputError("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text))


@contextmanager
def wrap_decoder_errors(location: object, format_name: str) -> Iterator[None]:
    """Convert any exception from a library's decoder to InputError. Corrupt input raises many exception types."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        detail = str(error).partition("\n")[0].rstrip(":.")[:100] or type(error).__name__
        raise create_error(location, f"is truncated, damaged or not {format_name} ({detail}).") from error


def check_not_placeholder(location: object, first_bytes: bytes) -> None:
    """Reject a file whose first bytes show a Git LFS pointer or an HTML page, as a failed download leaves."""
    if first_bytes.startswith(b"version https://git-lfs"):
        raise create_error(location, "is a Git LFS pointer, not the data itself. Run `git lfs pull` in its directory.")
    if first_bytes.lstrip().lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise create_error(location, "is an HTML page, not data: probably an error page from a failed download.")


def check_limit(location: object, amount: int, limit: int, unit: str, advice: str = "") -> None:
    if amount > limit:
        raise create_error(location, f"declares {amount:,} {unit}; the limit is {limit:,}.{advice}")


def check_image_shape(
    location: object, image_count: int, height: int, width: int, expected_release: Release | None
) -> None:
    if image_count < 1:
        raise create_error(location, "contains no images.")
    if min(height, width) < MIN_IMAGE_SIZE or max(height, width) > MAX_IMAGE_SIZE:
        cause = f"has {height}×{width} pixels; each side must be {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}."
        raise create_error(location, f"{cause} {IMAGE_SIZE_HINT}" if min(height, width) >= MIN_IMAGE_SIZE else cause)
    check_limit(location, image_count, MAX_IMAGES, "images")
    advice = " Pass an --image-size that is smaller than the images."
    check_limit(location, image_count * height * width * 3, MAX_BYTES, "bytes of pixels", advice)
    _check_release_size(location, height, width, expected_release)


def check_image_size(image_size: object) -> None:
    """Validate the size to which images are to be resized."""
    if not (isinstance(image_size, int) and MIN_IMAGE_SIZE <= image_size <= MAX_IMAGE_SIZE):
        raise InputError(
            f"image-size must be an integer from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE:,}; got {image_size!r:.80}."
        )


def check_original_size(location: object, height: int, width: int, expected_release: Release | None) -> None:
    """The limits on an image that is about to be resized."""
    check_limit(location, height * width, MAX_ORIGINAL_PIXELS, "pixels")
    _check_release_size(location, height, width, expected_release)


def _check_release_size(location: object, height: int, width: int, expected_release: Release | None) -> None:
    if expected_release and (height, width) != (IMAGE_SIZE, IMAGE_SIZE):
        raise create_error(
            location,
            f"has {height}×{width} pixels, not {expected_release.title}'s {IMAGE_SIZE}×{IMAGE_SIZE}. "
            f"{CUSTOM_DATASET_HINT}",
        )


def check_class_count(location: object, class_count: int, expected_release: Release | None) -> None:
    check_limit(location, class_count, MAX_CLASSES, "classes")
    if expected_release and class_count != expected_release.classes:
        sentences = [f"has {class_count} classes, not {expected_release.title}'s {expected_release.classes}."]
        for release in RELEASES.values():
            if release.classes == class_count:
                sentences.append(f"If it is {release.title}, pass --dataset {release.name}.")
        raise create_error(location, " ".join([*sentences, CUSTOM_DATASET_HINT]))
    if class_count < 2:
        raise create_error(location, "needs at least 2 classes.")


def validate_labels(location: object, labels: np.ndarray, class_count: int, advice: str = "") -> np.ndarray:
    """Return `labels` as int64. Raises InputError unless each is an integer from 0 to `class_count` - 1."""
    with np.errstate(invalid="ignore"):
        invalid_indices = np.flatnonzero(~((labels >= 0) & (labels < class_count) & (labels == np.floor(labels))))
    if invalid_indices.size:
        cause = f"label {labels[invalid_indices[0]]} of image {invalid_indices[0]} is out of range"
        raise create_error(location, f"{cause}: labels must be integers from 0 to {class_count - 1}. {advice}".rstrip())
    return labels.astype(np.int64)


def count_classes(location: object, labels: np.ndarray, expected_release: Release | None) -> int:
    """Infer the class count from `labels`. Gaps are rejected, so that one invalid label cannot add many classes."""
    label_counts = np.bincount(labels)
    absent_labels = np.flatnonzero(label_counts == 0)
    is_other_release = (
        any(release.classes == len(label_counts) for release in RELEASES.values()) and not absent_labels.size
    )
    if expected_release and not is_other_release:
        validate_labels(location, labels, expected_release.classes, CUSTOM_DATASET_HINT)
    check_class_count(location, len(label_counts), expected_release)
    if absent_labels.size and not expected_release:
        cause = f"has labels up to {len(label_counts) - 1} but no image of class {absent_labels[0]}"
        raise create_error(location, f"{cause}: a label is out of range, or classes are not numbered 0, 1, 2...")
    return len(label_counts)
