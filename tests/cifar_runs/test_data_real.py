"""The official CIFAR-10, if MIXFEAT_TEST_DATA names a directory that holds it."""

import os
from pathlib import Path

import numpy as np
import pytest
from data_files import (
    Arrays,
    assert_arrays_equal,
    assert_load_error,
    create_chainer_files,
    create_parquet_files,
    create_python_files,
    encode_npz,
    write_files,
)

from cifar_runs.data import load_dataset

DATA_DIRECTORY = os.environ.get("MIXFEAT_TEST_DATA")
pytestmark = pytest.mark.skipif(not DATA_DIRECTORY, reason="MIXFEAT_TEST_DATA names no directory with CIFAR-10")


@pytest.fixture(scope="module")
def cifar10():
    return load_dataset("cifar10", Path(DATA_DIRECTORY))


@pytest.fixture
def arrays(cifar10):
    return Arrays(*(getattr(cifar10, name) for name in Arrays._fields))


def test_official_data_has_the_known_values(cifar10):
    assert cifar10.official and cifar10.class_names[:2] == ("airplane", "automobile")
    assert (cifar10.train_images.shape, cifar10.test_images.shape) == ((50000, 32, 32, 3), (10000, 32, 32, 3))
    assert cifar10.train_labels[:10].tolist() == [6, 9, 9, 4, 1, 1, 2, 7, 8, 3]
    assert cifar10.test_labels[:10].tolist() == [3, 8, 8, 0, 6, 6, 1, 6, 3, 1]
    assert cifar10.train_images[0, 0, 0].tolist() == [59, 62, 63]
    means = cifar10.train_images.mean(axis=0).mean(axis=(0, 1))
    assert means.round(3).tolist() == [125.307, 122.950, 113.865]


def test_pickled_copy_has_the_same_digest(tmp_path, cifar10, arrays):
    dataset = load_dataset("cifar10", write_files(tmp_path, create_python_files(arrays)))
    assert_arrays_equal(dataset, arrays)
    assert (dataset.digest, dataset.official) == (cifar10.digest, True)


@pytest.mark.full
def test_parquet_in_another_order_is_official(tmp_path, arrays):
    reversed_arrays = Arrays(*(array[::-1] for array in arrays))
    dataset = load_dataset("cifar10", write_files(tmp_path, create_parquet_files(reversed_arrays)))
    assert_arrays_equal(dataset, reversed_arrays)
    assert dataset.official


def test_flat_rows_with_interleaved_channels_raise(tmp_path, arrays):
    flat_rows, labels = arrays.test_images.reshape(10_000, -1), arrays.test_labels
    content = encode_npz(train_x=flat_rows, train_y=labels, test_x=flat_rows, test_y=labels)
    assert_load_error("cifar10", write_files(tmp_path, {"custom.npz": content}), "interleaved channels")


def test_another_order_is_official_and_another_label_is_not(tmp_path, cifar10, arrays):
    order = np.argsort(arrays.test_labels)
    arrays = arrays._replace(test_images=arrays.test_images[order], test_labels=arrays.test_labels[order])
    dataset = load_dataset("cifar10", write_files(tmp_path, create_chainer_files(arrays)))
    assert dataset.official and dataset.digest != cifar10.digest
    arrays.test_labels[0] = 1
    assert not load_dataset("cifar10", write_files(tmp_path, create_chainer_files(arrays))).official
