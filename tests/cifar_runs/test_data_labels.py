"""Class names, their order across files, and missing labels."""

import pickle

import numpy as np
import pytest
from data_files import (
    CIFAR10_NAMES,
    assert_arrays_equal,
    assert_load_error,
    create_binary_files,
    create_image_files,
    create_python_files,
    encode_keras_npz,
    encode_npz,
    encode_parquet,
    make_arrays,
    write_files,
)

from cifar_runs.data import load_dataset
from cifar_runs.data.standalone_test_set import load_test_set

ARRAYS = make_arrays(3, (8, 12))
IMAGES = ARRAYS.train_images
NAMES = ("ant", "Bee", "cow")


def create_npz(train_labels, test_labels):
    return {"data/a.npz": encode_keras_npz(ARRAYS, y_train=train_labels, x_test=IMAGES, y_test=test_labels)}


def create_parquet(train_labels, test_labels):
    return {"data/train.pq": encode_parquet(IMAGES, train_labels), "data/test.pq": encode_parquet(IMAGES, test_labels)}


def write_shards(directory, *shards):
    """Each shard is (labels, class names). The last is the test split."""
    paths = [*(f"train-{index}-of-{len(shards) - 1}.parquet" for index in range(len(shards) - 1)), "test.parquet"]
    write_files(directory, {path: encode_parquet(IMAGES, *shard) for path, shard in zip(paths, shards, strict=True)})
    return directory


@pytest.mark.parametrize(
    ("shards", "names", "train_labels", "test_labels"),
    [
        ([([0, 1, 2], list("cba")), ([0, 1, 2], list("abc")), ([0, 0, 1], list("bc"))], "abc", "210012", "112"),
        ([([0, 0, 1], list("ab")), ([0, 0, 1], list("bc")), ([0, 1, 2], list("abc"))], "abc", "001112", "012"),
        ([([0, 1, 2], list("cba")), ([0, 1, 2], list("abc"))], "cba", "012", "210"),
        ([([0, 1, 2], list("cba")), (list("aab"),)], "cba", "012", "221"),
        ([([0, 1, 2], list("cba")), ([0, 1, 2],), ([0, 1, 2],)], "cba", "012012", "012"),
        ([([0, 1, 2],), ([0, 1, 2], list("cba"))], "cba", "012", "012"),
        ([([0, 1, 2], list("aab")), ([0, 1, 2], list("aab"))], "aab", "012", "012"),
    ],
)
def test_parquet_classes_are_matched_by_name(tmp_path, shards, names, train_labels, test_labels):
    dataset = load_dataset("custom", write_shards(tmp_path, *shards))
    assert dataset.train_labels.tolist() == list(map(int, train_labels))
    assert dataset.test_labels.tolist() == list(map(int, test_labels))
    assert dataset.class_names == tuple(names)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ([([0, 1, 2], list("cba")), ([0, 1, 2], list("abc")), ([0, 1, 2],)], "by number only"),
        ([([0, 1, 2], list("aab")), ([0, 1, 2], list("baa"))], "duplicate class names"),
        ([([0, 1, 2], list("abc")), ([0, 1, 2], list("abd"))], "class 'd', which the training split lacks"),
        ([([0, 1, 2], list("ab")), ([0, 1, 2], list("abc")), ([0, 1, 2], list("abc"))], "label 2 of image 2"),
        ([([0, 1, 2], ["a", "", "c"]), ([0, 0, 2], ["a", "", "c"])], "no label for image 1"),
        ([([0, -1, 1], list("ab")), ([0, 0, 1], list("ab"))], "label -1 of image 1"),
    ],
)
def test_parquet_classes_that_cannot_be_matched_raise(tmp_path, shards, message):
    assert_load_error("custom", write_shards(tmp_path, *shards), message)


def test_parquet_splits_use_the_same_label_column(tmp_path):
    train = encode_parquet(IMAGES, [0, 0, 1], fine_label=[2, 1, 0])
    write_files(tmp_path, {"train.parquet": train, "test.parquet": encode_parquet(IMAGES, [0, 0, 1])})
    assert load_dataset("custom", tmp_path).train_labels.tolist() == [0, 0, 1]


@pytest.mark.parametrize("create_files", [create_npz, create_parquet])
@pytest.mark.parametrize("missing", ["", " \t", "\u200b", "nan", "None", "<NA>", "-1"])
def test_missing_text_label_raises(tmp_path, create_files, missing):
    path = write_files(tmp_path, create_files(["a", missing, "b"], ["a", "a", "b"]))
    assert_load_error("custom", path, "no label for image 1")


@pytest.mark.parametrize("create_files", [create_npz, create_parquet])
def test_whitespace_and_unicode_form_do_not_create_classes(tmp_path, create_files):
    dataset = load_dataset("custom", write_files(tmp_path, create_files(["é", "e\u0301 ", " a"], ["a\r", "é", "a"])))
    assert (dataset.train_labels.tolist(), dataset.test_labels.tolist()) == ([1, 1, 0], [0, 1, 0])
    assert dataset.class_names == ("a", "é")


@pytest.mark.parametrize("create_files", [create_npz, create_parquet])
def test_labels_that_differ_only_in_case_raise_unless_single_letters(tmp_path, create_files):
    assert_load_error(
        "custom", write_files(tmp_path, create_files(["cat", "Cat", "dog"], ["dog"] * 3)), "differ only in case"
    )
    assert load_dataset("custom", write_files(tmp_path, create_files(list("aAb"), list("bbb")))).classes == 3


@pytest.mark.parametrize(("names", "message"), [(["a", " ", "b"], "blank name"), (["a", "a ", "b"], "whitespace")])
def test_blank_or_duplicate_class_directory_raises(tmp_path, names, message):
    assert_load_error("custom", write_files(tmp_path, create_image_files(ARRAYS, names=names)), message)


@pytest.mark.parametrize(
    "files",
    [
        create_image_files(ARRAYS, names=NAMES),
        {"a.npz": encode_keras_npz(ARRAYS, class_names=NAMES)},
        *(
            {"a.npz": encode_keras_npz(ARRAYS, y_train=names[ARRAYS.train_labels], y_test=names[ARRAYS.test_labels])}
            for names in (np.array(NAMES), np.array(NAMES, bytes))
        ),
    ],
    ids=["directories", "npz with class_names", "npz with str labels", "npz with bytes labels"],
)
def test_class_names_are_read_and_do_not_change_the_digest(tmp_path, files):
    unnamed = load_dataset("custom", write_files(tmp_path, {"unnamed.npz": encode_keras_npz(ARRAYS)}))
    dataset = load_dataset("custom", write_files(tmp_path, files))
    assert_arrays_equal(dataset, ARRAYS)
    assert (dataset.class_names, unnamed.class_names, dataset.digest) == (NAMES, None, unnamed.digest)


@pytest.mark.parametrize(
    ("create_files", "name", "content"),
    [
        (create_binary_files, "batches.meta.txt", "\r\n".join("abcdefghij").encode() + b"\n\n"),
        (create_python_files, "batches.meta", pickle.dumps({"label_names": list("abcdefghij")}, 2)),
    ],
    ids=["binary", "pickle"],
)
def test_batch_files_take_class_names_from_their_metadata_file(tmp_path, create_files, name, content):
    directory = write_files(tmp_path, create_files(make_arrays()))
    assert load_dataset("custom", directory).class_names is None
    (directory / name).write_bytes(content)
    assert load_dataset("custom", directory).class_names == tuple("abcdefghij")


def test_cifar_aliases_get_the_official_spelling(tmp_path):
    path = write_files(tmp_path, create_image_files(make_arrays(), names=["Plane", "car", *CIFAR10_NAMES[2:]]))
    assert load_dataset("cifar10", path).class_names == tuple(CIFAR10_NAMES)


@pytest.mark.parametrize(
    ("files", "names", "label"),
    [
        ({"a.npz": encode_npz(x_test=IMAGES, y_test=["cow"] * 3)}, ("cow",), 0),
        ({"a.npz": encode_npz(x_test=IMAGES, y_test=[1] * 3, class_names=NAMES)}, NAMES, 1),
        ({"a/test.parquet": encode_parquet(IMAGES, [1] * 3, NAMES)}, NAMES, 1),
        ({"test.parquet": encode_parquet(IMAGES, ["cow"] * 3)}, ("cow",), 0),
        (
            {f"a/test/cow/{i}.png": png for i, png in enumerate(list(create_image_files(ARRAYS).values())[:3])},
            ("cow",),
            0,
        ),
    ],
    ids=["npz text", "npz names", "Parquet directory", "Parquet file", "directories"],
)
def test_standalone_test_set_may_have_one_named_class(tmp_path, files, names, label):
    dataset = load_test_set(write_files(tmp_path, files))
    np.testing.assert_array_equal(dataset.test_images, IMAGES)
    assert (dataset.class_names, dataset.test_labels.tolist()) == (names, [label] * 3)
