"""Read Parquet files with a column of encoded images and a column of labels, as Hugging Face serves them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cifar_runs.data import checks
from cifar_runs.data.dataset import DatasetContent, Split
from cifar_runs.data.dataset_card import CardConfig
from cifar_runs.data.images import check_same_size, decode_images, iter_decoded_images
from cifar_runs.data.labels import LabelColumn, merge_labels, parse_numeric_labels, parse_text_labels
from cifar_runs.data.parquet_layout import find_layout
from cifar_runs.data.releases import Release
from cifar_runs.data.resizing import SplitStream, resize_splits
from cifar_runs.data.splits import SplitFiles
from cifar_runs.data.tree import Node, open_file

_LABEL_COLUMNS = ("fine_label", "label", "labels", "class", "target")  # in order of preference
_BATCH_ROWS = 256
_STREAMED_BATCH_ROWS = 8  # images that are resized may have megabytes each
_BUFFER_BYTES = 2**20  # without a buffer, PyArrow reads a whole row group at once


def read_parquet(path: Node, release: Release | None, image_size: int | None) -> DatasetContent:
    """The dataset in the directory `path`, or the one to which the file `path` belongs. Raises InputError."""
    train, test, config = find_layout(path, release)
    if not train or not test:
        example = "such as train-00000-of-00001.parquet and test-00000-of-00001.parquet"
        raise checks.create_error(path, f"needs Parquet files of both a training and a test split, {example}.")
    # Labels come first, so that an error in them is reported before any image is decoded.
    column_names = _sort_label_columns([*train.files, *test.files])
    train_columns, test_columns = (_read_split_labels(split, column_names, config) for split in (train, test))
    labels = merge_labels(train_columns, test_columns, release)
    if image_size:
        streams = [_iterate_split(train.files, labels.train, release), _iterate_split(test.files, labels.test, release)]
        content = resize_splits(streams, labels.class_count, labels.class_names, image_size)
    else:
        splits = _read_split(train.files, labels.train, release), _read_split(test.files, labels.test, release)
        content = DatasetContent(*splits, labels.class_count, class_names=labels.class_names)
        check_same_size(test.files[0], content.test.images[0], train.files[0], content.train.images[0])
    if len(train.files) == len(test.files) > 1 and not (config and config.patterns):
        _check_not_folds(train, content.train.images, content.test.images)
    return content


def read_test_files(path: Node, image_size: int | None) -> DatasetContent | None:
    """The test split at `path` as both splits, or None if there is a training split or no Parquet file."""
    train, test, config = find_layout(path, None)
    if train or not test:
        return None
    labels = merge_labels([], _read_split_labels(test, _sort_label_columns(test.files), config), None)
    if image_size:
        stream = _iterate_split(test.files, labels.test, None)
        return resize_splits([stream], labels.class_count, labels.class_names, image_size)
    split = _read_split(test.files, labels.test, None)
    return DatasetContent(split, split, labels.class_count, class_names=labels.class_names)


def _sort_label_columns(files: Sequence[Node]) -> list[str]:
    """`_LABEL_COLUMNS` with those that all `files` have first, so that fine and coarse labels are not mixed."""
    shared_names = set(_LABEL_COLUMNS)
    for file in files:
        with _open_parquet(file) as parquet_file:
            shared_names &= {name.lower() for name in parquet_file.schema_arrow.names}
    return sorted(_LABEL_COLUMNS, key=lambda name: name not in shared_names)


def _read_split_labels(split: SplitFiles, column_names: list[str], config: CardConfig | None) -> list[LabelColumn]:
    columns, row_count = [], 0
    for file in split.files:
        with _open_parquet(file) as parquet_file:
            row_count += parquet_file.metadata.num_rows
            checks.check_limit(file, row_count, checks.MAX_IMAGES, "images")
            column_name = _find_label_column(file, parquet_file.schema_arrow, column_names)
            card_names = config.class_names.get(column_name, []) if config else []
            class_names = _read_class_names(parquet_file.schema_arrow, column_name) or card_names
            if values := parquet_file.read([column_name])[column_name].to_pylist():
                columns.append(_parse_labels(file, values, class_names))
    if not columns:
        raise checks.create_error(split.files[0], "contains no images.")
    if config:
        split_name = split.name if config.patterns else None if split.qualifiers else split.keyword
        if (expected_count := config.row_counts.get(split_name or "", row_count)) != row_count:
            cause = f"states {expected_count:,} rows for the split {split_name}, but its files have {row_count:,}"
            raise checks.create_error(config.card, f"{cause}. Download the split again, or correct num_examples.")
    return columns


def _parse_labels(file: Node, values: list[Any], class_names: list[str]) -> LabelColumn:
    if None in values:
        raise checks.create_error(file, f"has no label in row {values.index(None)}. Label or remove that image.")
    value_types = set(map(type, values))
    if value_types == {str}:
        return parse_text_labels(file, values)
    if not value_types <= {int, float, bool}:
        raise checks.create_error(file, "must have one class number or one class name in each row.")
    return parse_numeric_labels(file, np.array(values), class_names)


def _read_split(files: Sequence[Node], labels: np.ndarray, release: Release | None) -> Split:
    return Split(decode_images(_iter_encoded_images(files, len(labels), _BATCH_ROWS), len(labels), release), labels)


def _iterate_split(files: Sequence[Node], labels: np.ndarray, release: Release | None) -> SplitStream:
    encoded = _iter_encoded_images(files, len(labels), _STREAMED_BATCH_ROWS)
    return SplitStream(files[0], iter_decoded_images(encoded, release), labels)


def _iter_encoded_images(files: Sequence[Node], label_count: int, batch_rows: int) -> Iterator[tuple[str, bytes]]:
    image_count = 0
    for file in files:
        with _open_parquet(file) as parquet_file:
            batches = parquet_file.iter_batches(
                batch_rows, columns=[_find_image_column(file, parquet_file.schema_arrow)]
            )
            for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
                if not (encoded := cell["bytes"] if isinstance(cell, dict) else cell):
                    raise checks.create_error(file, f"has no image in row {row}: the images' bytes must be embedded.")
                image_count += 1
                yield f"{file}, row {row}", encoded
    if image_count != label_count:
        raise checks.create_error(
            files[0], f"is in a damaged split, with {image_count:,} images and {label_count:,} labels."
        )


def _check_not_folds(train: SplitFiles, train_images: np.ndarray, test_images: np.ndarray) -> None:
    """train_1, train_2, test_1 and test_2 can be shards or folds. Only their content tells which."""
    if "-of-" in train.files[0].name:
        return
    train_hashes = {hash(image.tobytes()) for image in train_images}
    shared_count = sum(hash(image.tobytes()) in train_hashes for image in test_images)
    if shared_count > len(test_images) / 2:
        raise checks.create_error(
            train.files[0],
            f"and its siblings look like folds, not shards: together they contain {shared_count:,} of the "
            f"{len(test_images):,} test images. Name them like train_fold1.parquet and pass one as --data.",
        )


@contextmanager
def _open_parquet(file: Node) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with open_file(file) as stream, checks.wrap_decoder_errors(file, "a Parquet file"):
        parquet_file = ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
        declared_bytes = sum(
            parquet_file.metadata.row_group(index).total_byte_size for index in range(parquet_file.num_row_groups)
        )
        checks.check_limit(file, declared_bytes, checks.MAX_BYTES, "bytes of content")
        yield parquet_file


def _find_label_column(file: Node, schema: Any, column_names: list[str]) -> str:
    by_name = {name.lower(): name for name in schema.names}
    for name in column_names:
        if name in by_name:
            return by_name[name]
    present_columns = ", ".join(schema.names[:12])
    raise checks.create_error(
        file, f"needs a column called one of: {', '.join(_LABEL_COLUMNS)}. It has: {present_columns}."
    )


def _find_image_column(file: Node, schema: Any) -> str:
    from pyarrow import types

    def is_binary_type(arrow_type: Any) -> bool:
        if types.is_struct(arrow_type):
            return any(field.name == "bytes" for field in arrow_type)
        return types.is_binary(arrow_type) or types.is_large_binary(arrow_type) or types.is_binary_view(arrow_type)

    image_columns = [field.name for field in schema if is_binary_type(field.type)]
    if len(image_columns) != 1:
        present_columns = ", ".join(image_columns or schema.names[:12])
        raise checks.create_error(
            file, f"needs exactly one column of encoded images, such as PNG or JPEG. It has: {present_columns}."
        )
    return image_columns[0]


def _read_class_names(schema: Any, column: str) -> list[str]:
    """The names of the `ClassLabel` feature `column`, if the `datasets` library wrote the file."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return list(map(str, metadata.get("info", {}).get("features", {}).get(column, {}).get("names") or []))
