"""Parquet files in the layouts that Hugging Face and pandas give."""

import numpy as np
import pytest
from data_files import assert_arrays_equal, assert_load_error, encode_parquet, make_arrays, write_files

from cifar_runs.data import load_dataset

CUSTOM_ARRAYS = make_arrays(3, (8, 12))
TRAIN, TEST = encode_parquet(*CUSTOM_ARRAYS[:2]), encode_parquet(*CUSTOM_ARRAYS[2:])
SHARDS = [
    encode_parquet(CUSTOM_ARRAYS.train_images[row_slice], CUSTOM_ARRAYS.train_labels[row_slice])
    for row_slice in (slice(2), slice(2, 3))
]
NAMES = np.array(["ant", "Bee", "cow"])


@pytest.mark.parametrize(
    "files",
    [
        {"train.parquet": TRAIN, "validation.parquet": TEST},
        {"own_train.parquet": TRAIN, "own_test.parquet": TEST, "own_valid.parquet": TRAIN},
        {"train/0000.parquet": SHARDS[0], "train/0001.parquet": SHARDS[1], "test/0000.parquet": TEST},
        {
            "data/train-00000-of-00002-9a1b2c3d4e5f6a7b.parquet": SHARDS[0],
            "data/train-00001-of-00002-f00dfacefeed1234.parquet": SHARDS[1],
            "data/test-00000-of-00001-0123456789abcdef.parquet": TEST,
        },
        {
            "train.parquet": encode_parquet(
                CUSTOM_ARRAYS.train_images, NAMES[CUSTOM_ARRAYS.train_labels], column="Class"
            ),
            "test.parquet": encode_parquet(CUSTOM_ARRAYS.test_images, NAMES[CUSTOM_ARRAYS.test_labels], column="Class"),
        },
    ],
)
def test_layouts_load_from_directory_or_file(tmp_path, files):
    write_files(tmp_path, files)
    for path in (tmp_path, tmp_path / next(iter(files))):
        assert_arrays_equal(load_dataset("custom", path), CUSTOM_ARRAYS)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"train.parquet": TRAIN}, "both a training and a test split"),
        ({"train-00000-of-00002.parquet": TRAIN, "test.parquet": TEST}, "lacks shard 1 of shards 0 to 1"),
        ({"train.parquet": TRAIN, "train (1).parquet": TRAIN, "test.parquet": TEST}, "several training splits"),
        ({"cifar10-train.pq": TRAIN, "cifar100-train.pq": TRAIN, "test.pq": TEST}, "several training splits"),
        ({"train.parquet": TRAIN, "test.parquet": encode_parquet(CUSTOM_ARRAYS.test_images, [-1] * 5)}, "withheld"),
        (
            {"train.parquet": TRAIN, "test.parquet": encode_parquet(CUSTOM_ARRAYS.test_images, [0, 1, None, 0, 0])},
            "row 2",
        ),
        (
            {"train.parquet": TRAIN, "test.parquet": encode_parquet(CUSTOM_ARRAYS.test_images, [[0, 1]] * 5)},
            "one class number",
        ),
        ({"train.parquet": TRAIN, "test.parquet": encode_parquet(CUSTOM_ARRAYS.test_images, [3] * 5)}, "out of range"),
        (
            {"train.parquet": TRAIN, "test.parquet": encode_parquet(CUSTOM_ARRAYS.test_images[:, :6], [0] * 5)},
            "--image-size",
        ),
        ({"train.parquet": encode_parquet(*CUSTOM_ARRAYS[:2], column="y"), "test.parquet": TEST}, "It has: img, y"),
        (
            {"train.parquet": encode_parquet(*CUSTOM_ARRAYS[:2], mask=[b"x"] * 3), "test.parquet": TEST},
            "It has: img, mask",
        ),
        (
            {"train.pq": encode_parquet(CUSTOM_ARRAYS.train_images, NAMES), "test.pq": TEST},
            "by number only",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_or_ambiguous_files_raise(tmp_path, files, cause):
    write_files(tmp_path, files)
    assert_load_error("custom", tmp_path, cause)
