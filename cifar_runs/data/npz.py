"""Read images and labels from an npz file, with Chainer's, Keras's or MedMNIST's keys."""

import io
import math
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from cifar_runs.common.errors import InputError
from cifar_runs.data import checks
from cifar_runs.data.archives import open_zip
from cifar_runs.data.dataset import DatasetContent, Split
from cifar_runs.data.labels import (
    LabelColumn,
    merge_labels,
    normalize_class_name,
    parse_numeric_labels,
    parse_text_labels,
)
from cifar_runs.data.pixels import convert_to_channels_last
from cifar_runs.data.releases import Release
from cifar_runs.data.resizing import SplitStream, resize_splits
from cifar_runs.data.splits import KEYWORDS, TRAIN_KEYWORDS, find_keyword, select_by_keyword
from cifar_runs.data.tree import Node, open_file

# The keys of a split's images and labels.
CHAINER_KEYS = ("{}_x", "{}_y")
KEY_FORMATS = (CHAINER_KEYS, ("x_{}", "y_{}"), ("{}_images", "{}_labels"))
_CLASS_NAME_KEYS = ("class_names", "label_names", "classes")
_HEADER_BYTES = 16_384  # NumPy itself refuses a header of over 10,000 bytes
_CHUNK_BYTES = 2**22  # of an array whose images are resized
_SAMPLED_VALUES = 2**18
_ROUGHNESS_RATIO = 0.95  # another pixel layout must be below this fraction of Chainer's roughness to be reported


class _SplitKeys(NamedTuple):
    images: str
    labels: str
    is_chainer: bool


def read_npz(file: Node, expected_release: Release | None, image_size: int | None) -> DatasetContent:
    with open_file(file) as stream, checks.wrap_decoder_errors(file, "an npz file"), open_zip(stream) as archive:
        members = _group_members(archive)
        complete_keys = [(train, test) for train, test in _find_split_keys(members) if train and test]
        if len(complete_keys) != 1:
            supported_keys = "; ".join(
                ", ".join(key.format(split) for split in ("train", "test") for key in keys) for keys in KEY_FORMATS
            )
            present_keys = ", ".join(list(members)[:12]) or "none"
            raise checks.create_error(
                file, f"needs exactly one of these sets of arrays: {supported_keys}. It has: {present_keys}."
            )
        (train, train_column), (test, test_column) = (
            _open_split(file, archive, keys, expected_release, image_size) for keys in complete_keys[0]
        )
        stored_names = _read_class_names(file, archive)
        labels = merge_labels([train_column], [test_column], expected_release)
        class_names = labels.class_names or (stored_names if len(stored_names) == labels.class_count else None)
        if image_size:
            streams = [train.to_stream(labels.train), test.to_stream(labels.test)]
            return resize_splits(streams, labels.class_count, class_names, image_size)
        train_images, test_images = train.read_array(), test.read_array()
    if train_images.shape[1:] != test_images.shape[1:]:
        shapes = f"{train_images.shape} and {test_images.shape}"
        raise checks.create_error(file, f"training and test images differ in size: {shapes}. {checks.IMAGE_SIZE_HINT}")
    splits = Split(train_images, labels.train), Split(test_images, labels.test)
    return DatasetContent(*splits, labels.class_count, class_names=class_names)


def read_test_arrays(file: Node, image_size: int | None) -> DatasetContent | None:
    """The test arrays as both splits, if the file has no training arrays."""
    with open_file(file) as stream, checks.wrap_decoder_errors(file, "an npz file"), open_zip(stream) as archive:
        members = _group_members(archive)
        test_keys = [test for _, test in _find_split_keys(members) if test]
        if len(test_keys) != 1 or any(find_keyword(key) in TRAIN_KEYWORDS for key in members):
            return None
        images, column = _open_split(file, archive, test_keys[0], None, image_size)
        if not column.is_text:
            column = parse_numeric_labels(column.location, column.labels, _read_class_names(file, archive))
        labels = merge_labels([], [column], None)
        if image_size:
            return resize_splits([images.to_stream(labels.test)], labels.class_count, labels.class_names, image_size)
        split = Split(images.read_array(), labels.test)
    return DatasetContent(split, split, labels.class_count, class_names=labels.class_names)


def _group_members(archive: zipfile.ZipFile) -> dict[str, list[zipfile.ZipInfo]]:
    """The members for each lower-case key. X_train and x_train have the same key."""
    members: dict[str, list[zipfile.ZipInfo]] = {}
    for member in archive.infolist():
        members.setdefault(member.filename.lower().removesuffix(".npy"), []).append(member)
    return members


def _find_split_keys(keys: Collection[str]) -> Iterator[tuple[_SplitKeys | None, _SplitKeys | None]]:
    """For each key format, the keys of the training split and of the test split, or None unless both are in `keys`."""
    for key_format in KEY_FORMATS:
        by_keyword = {}
        for keyword in KEYWORDS:
            image_key, label_key = (key.format(keyword) for key in key_format)
            # With only one of its arrays, the split still counts, so that x_val does not replace an unlabelled x_test.
            if image_key in keys or label_key in keys:
                by_keyword[keyword] = _SplitKeys(image_key, label_key, key_format == CHAINER_KEYS)
        train, test = (
            split if split and split.images in keys and split.labels in keys else None
            for split in select_by_keyword(by_keyword)
        )
        yield train, test


def _open_array(file: Node, archive: zipfile.ZipFile, key: str) -> "_LazyArray":
    members = _group_members(archive)[key]
    if len(members) > 1:
        names = " and ".join(member.filename.removesuffix(".npy") for member in members[:2])
        raise checks.create_error(file, f"has the arrays {names}, whose keys differ at most in case. Keep one.")
    return _LazyArray(file, archive, members[0])


def _read_class_names(file: Node, archive: zipfile.ZipFile) -> tuple[str, ...]:
    """The optional array of distinct class names, or (). An array of another kind under such a key is not used."""
    members = _group_members(archive)
    for key in (key for key in _CLASS_NAME_KEYS if key in members):
        with suppress(InputError):
            array = _open_array(file, archive, key)
            if array.is_text and len(array.shape) == 1:
                names = tuple(map(normalize_class_name, array.read_texts()))
                if all(names) and len(set(names)) == len(names):
                    return names
    return ()


class _LazyArray:
    """An npz member whose header is parsed and validated before any memory is allocated for its data."""

    def __init__(self, file: Node, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        self.location = f"{file}, {member.filename.removesuffix('.npy')}"
        self.archive, self.member = archive, member
        with archive.open(member) as stream:
            header = io.BytesIO(stream.read(_HEADER_BYTES))
        read_header = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
        self.shape, self.is_fortran_order, self.dtype = read_header(header)
        self.header_bytes = header.tell()
        if self.dtype.kind not in "iufSU":
            raise checks.create_error(self, f"has dtype {self.dtype}; it must be numeric, or str for class names.")
        self.is_text = self.dtype.kind in "SU"
        declared_bytes = math.prod(self.shape) * self.dtype.itemsize
        checks.check_limit(self, declared_bytes, checks.MAX_BYTES, "bytes")
        # This also means that `read` reaches the member's end, where zipfile verifies its checksum.
        if declared_bytes != (stored_bytes := member.file_size - self.header_bytes):
            raise checks.create_error(
                self, f"is truncated or damaged: it declares {declared_bytes:,} bytes and has {stored_bytes:,}."
            )

    def read_array(self) -> np.ndarray:
        with self.archive.open(self.member) as stream:
            return npy.read_array(stream, allow_pickle=False)

    def iter_chunks(self) -> Iterator[np.ndarray]:
        """The array in slices along its first axis. In Fortran order those are not contiguous, so there is one."""
        if self.is_fortran_order:
            yield self.read_array()
            return
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with self.archive.open(self.member) as stream:
            stream.read(self.header_bytes)
            chunk_rows = max(1, _CHUNK_BYTES // row_bytes)
            for start in range(0, self.shape[0], chunk_rows):
                row_count = min(chunk_rows, self.shape[0] - start)
                yield np.frombuffer(stream.read(row_count * row_bytes), self.dtype).reshape(row_count, *self.shape[1:])

    def read_texts(self) -> list[str]:
        checks.check_limit(self, math.prod(self.shape), checks.MAX_IMAGES, "strings")
        return [text if isinstance(text, str) else text.decode() for text in self.read_array().ravel().tolist()]

    def __str__(self) -> str:
        return self.location


class _ImageArray(NamedTuple):
    """An array of images with a known layout, whose pixels have not been read."""

    array: _LazyArray
    channels_last: bool
    planes_shape: tuple[int, int, int]  # (C, H, W)

    def read_array(self) -> np.ndarray:
        return self._convert_array(self.array.read_array(), check_layout=True)

    def to_stream(self, labels: np.ndarray) -> SplitStream:
        # One chunk is enough for the statistical check of the layout.
        chunks = (
            self._convert_array(chunk, check_layout=index == 0) for index, chunk in enumerate(self.array.iter_chunks())
        )
        return SplitStream(self.array, (image for chunk in chunks for image in chunk), labels)

    def _convert_array(self, pixels: np.ndarray, check_layout: bool) -> np.ndarray:
        """Validate stored pixels, and convert them to (N, H, W, 3) uint8."""
        if pixels.dtype != np.uint8 and (pixels.min() < 0 or pixels.max() > 255):
            raise checks.create_error(
                self.array, f"has values from {pixels.min()} to {pixels.max()}; pixels are 0 to 255."
            )
        if check_layout and pixels.ndim == 2:
            _check_planar_layout(self.array, pixels, self.planes_shape[2])
        if self.channels_last:
            return np.ascontiguousarray(pixels, np.uint8)
        return convert_to_channels_last([pixels.reshape(len(pixels), *self.planes_shape)])


def _open_split(
    file: Node, archive: zipfile.ZipFile, keys: _SplitKeys, expected_release: Release | None, image_size: int | None
) -> tuple[_ImageArray, LabelColumn]:
    image_array = _open_array(file, archive, keys.images)
    label_array = _open_array(file, archive, keys.labels)
    channels_last, (count, channels, height, width) = _infer_layout(image_array, keys.is_chainer)
    if image_size and min(height, width) >= checks.MIN_IMAGE_SIZE:  # a shorter axis could be the channels
        checks.check_image_shape(image_array, count, image_size, image_size, None)
        checks.check_original_size(image_array, height, width, expected_release)
    else:
        checks.check_image_shape(image_array, count, height, width, expected_release)
    if label_array.shape not in ((count,), (count, 1)):
        cause = f"has shape {label_array.shape}; it must have one class number for each of {count} images."
        raise checks.create_error(label_array, cause)
    if label_array.is_text:
        labels = parse_text_labels(label_array, label_array.read_texts())
    else:
        labels = parse_numeric_labels(label_array, label_array.read_array().reshape(count))
    if image_array.dtype.kind not in "iu":
        cause = f"has dtype {image_array.dtype}, whose scale is unknown"
        raise checks.create_error(image_array, f"{cause}. Save pixels as uint8, 0 to 255.")
    return _ImageArray(image_array, channels_last, (channels, height, width)), labels


def _infer_layout(image_array: _LazyArray, allow_flat_rows: bool) -> tuple[bool, tuple[int, int, int, int]]:
    """Whether the array is channels-last, and its (N, C, H, W). Image sides are longer than a channel axis."""
    match image_array.shape:
        case (count, 1 | 3, _, 1 | 3):
            cause = "either axis could be the channels"
        case (count, height, width, 3):
            return True, (count, 3, height, width)
        case (count, 3, height, width):
            return False, (count, 3, height, width)
        case (count, height, width) | (count, height, width, 1) | (count, 1, height, width):
            return False, (count, 1, height, width)
        case (count, row_length) if (
            allow_flat_rows and row_length == 3 * (image_size := math.isqrt(abs(row_length) // 3)) ** 2
        ):
            return False, (count, 3, image_size, image_size)
        case (_, _):
            cause = "the pixel order of flat rows is unknown"
        case _:
            cause = "that is not a batch of grey or RGB images"
    raise checks.create_error(
        image_array, f"has shape {image_array.shape}: {cause}. Save the images as (N, height, width, 3)."
    )


def _check_planar_layout(image_array: _LazyArray, rows: np.ndarray, image_size: int) -> None:
    """Reject flat rows that are probably not in Chainer's planar layout.

    Neighbouring pixels of real images are similar, so the correct layout has the lowest roughness.
    """
    sample = rows[:: max(1, len(rows) * rows.shape[1] // _SAMPLED_VALUES)].astype(np.int16)
    candidates = {}
    for channels in (3, 1):
        area = rows.shape[1] // channels
        widths = range(checks.MIN_IMAGE_SIZE, area // checks.MIN_IMAGE_SIZE + 1)
        for width in (width for width in widths if area % width == 0):
            size = f"{area // width}×{width}"
            planes = sample.reshape(len(sample), channels, -1, width)
            candidates[f"{size} images in colour planes" if channels == 3 else f"grey {size} images"] = planes
            if channels == 3:
                interleaved = sample.reshape(len(sample), -1, width, 3).transpose(0, 3, 1, 2)
                candidates[f"{size} images with interleaved channels"] = interleaved
    roughness = {description: _compute_roughness(planes) for description, planes in candidates.items()}
    smoothest = min(roughness, key=roughness.__getitem__)
    # The margin allows for sampling error: a small sample of noise is smoother in some layout by chance.
    threshold = _ROUGHNESS_RATIO - 3 / math.sqrt(sample.size)
    if roughness[smoothest] < threshold * _compute_roughness(sample.reshape(len(sample), 3, image_size, image_size)):
        cause = (
            f"has flat rows that look like {smoothest}, not like Chainer's three planes of {image_size}×{image_size}"
        )
        raise checks.create_error(image_array, f"{cause}. Save the images as (N, height, width, 3).")


def _compute_roughness(planes: np.ndarray) -> float:
    """The mean absolute difference of vertical neighbours, plus that of horizontal neighbours."""
    return sum(float(abs(np.diff(planes, axis=axis)).mean()) for axis in (2, 3))
