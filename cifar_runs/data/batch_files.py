"""CIFAR's official batch files, binary or pickled."""

import hashlib

import numpy as np

from cifar_runs.common.errors import InputError
from cifar_runs.data import checks, pickles
from cifar_runs.data.dataset import DatasetContent, Split
from cifar_runs.data.labels import normalize_class_name
from cifar_runs.data.pixels import convert_to_channels_last
from cifar_runs.data.releases import IMAGE_SIZE, PIXEL_BYTES, RELEASES, Layout, Release
from cifar_runs.data.resizing import SplitStream, resize_splits
from cifar_runs.data.tree import Node, list_entries, read_file


def read_batches(
    directory: Node, release: Release, layout: Layout, expected_release: Release | None, image_size: int | None
) -> DatasetContent:
    if expected_release and expected_release != release:
        raise _create_release_mismatch_error(directory, release, expected_release)
    files = list_entries(directory)
    if missing_files := [name for name in layout.files if name not in files]:
        raise checks.create_error(
            directory, f"lacks {', '.join(missing_files)}, so it is not a complete {release.title} directory."
        )
    parse_batch = _parse_binary_batch if layout == release.binary else _parse_pickled_batch
    published_checksums = dict(zip(layout.files, layout.checksums, strict=False))
    verified_files = set()

    def read_split(names: tuple[str, ...]) -> Split:
        planes, labels = [], []
        for name in names:
            data = read_file(files[name])
            rows, row_labels = parse_batch(files[name], data, release)
            planes.append(rows.reshape(-1, 3, IMAGE_SIZE, IMAGE_SIZE))
            labels.append(checks.validate_labels(files[name], row_labels, release.classes))
            checks.check_image_shape(files[name], sum(map(len, planes)), IMAGE_SIZE, IMAGE_SIZE, expected_release)
            if name in published_checksums:
                algorithm, checksum = published_checksums[name]
                if hashlib.new(algorithm, data, usedforsecurity=False).hexdigest() == checksum:
                    verified_files.add(name)
        return Split(convert_to_channels_last(planes), np.concatenate(labels))

    train, test = read_split(layout.train_files), read_split((layout.test_file,))
    class_names = _read_class_names(files.get(layout.class_names_file), release)
    content = DatasetContent(train, test, release.classes, class_names=class_names)
    if image_size:
        streams = [SplitStream(directory, *split) for split in (train, test)]
        content = resize_splits(streams, release.classes, class_names, image_size)
    return content._replace(published_checksums_match=verified_files == set(layout.files))


def _read_class_names(file: Node | None, release: Release) -> tuple[str, ...] | None:
    """The names in the metadata file. It is optional, so an unusable one leaves the classes unnamed."""
    if file is None:
        return None
    try:
        content = read_file(file)
        if file.name.endswith(".txt"):
            lines = content.decode("utf-8-sig").splitlines()
        else:
            lines = pickles.read_strings(file, content, f"{release.label_key.removesuffix('s')}_names")
    except (InputError, UnicodeDecodeError):
        return None
    names = tuple(filter(None, map(normalize_class_name, lines)))
    return names if len(names) == release.classes else None


def _parse_binary_batch(file: Node, data: bytes, release: Release) -> tuple[np.ndarray, np.ndarray]:
    record_size = release.label_bytes + PIXEL_BYTES
    if len(data) % record_size:
        cause = (
            f"is truncated or damaged: its size, {len(data):,}, is not a multiple of the record size, {record_size:,}."
        )
        for other in RELEASES.values():
            if len(data) % (other.label_bytes + PIXEL_BYTES) == 0:
                cause += f" The size would fit {other.title}, not {release.title}."
        raise checks.create_error(file, cause)
    records = np.frombuffer(data, np.uint8).reshape(-1, record_size)
    return records[:, release.label_bytes :], records[:, release.label_bytes - 1]


def _parse_pickled_batch(file: Node, data: bytes, release: Release) -> tuple[np.ndarray, np.ndarray]:
    release_by_label_key = {other.label_key: other for other in RELEASES.values()}
    arrays = pickles.read_arrays(file, data, ("data", *release_by_label_key))
    for key in ("data", release.label_key):
        if key not in arrays:
            if key != "data" and (other_label_keys := release_by_label_key.keys() & arrays.keys()):
                raise _create_release_mismatch_error(file, release_by_label_key[other_label_keys.pop()], release)
            raise checks.create_error(file, f"is not a {release.title} batch: it has no {key!r}.")
    rows, labels = arrays["data"], arrays[release.label_key]
    if rows.dtype != np.uint8 or labels.ndim != 1 or rows.shape != (len(labels), PIXEL_BYTES):
        raise checks.create_error(
            file,
            f"has {rows.dtype} data of shape {rows.shape} and labels of shape {labels.shape}; "
            f"a batch has uint8 data of shape (N, {PIXEL_BYTES}) and N labels.",
        )
    return rows, labels


def _create_release_mismatch_error(location: Node, actual: Release, expected_release: Release) -> InputError:
    advice = f"Pass --dataset {actual.name}, or give {expected_release.title}'s files."
    return checks.create_error(location, f"is {actual.title}, not {expected_release.title}. {advice}")
