"""Which files become the training split and the test split: keywords, shards, folds, dataset cards, the Hub cache."""

import numpy as np
import pytest
from data_files import (
    assert_arrays_equal,
    assert_load_error,
    create_image_files,
    encode_npz,
    encode_parquet,
    encode_zip,
    make_arrays,
    write_files,
)

from cifar_runs.data import load_dataset
from cifar_runs.data.standalone_test_set import load_test_set

ARRAYS = make_arrays(3, (8, 12))
COMMIT, OLD_COMMIT = "f" * 40, "0" * 40
UUID = "0b1e4c5a-1234-4abc-8def-0123456789ab"


def create_files(paths):
    """A two-row Parquet file for each path. Every pixel of a file has the path's index as its value."""
    return {
        path: encode_parquet(np.full((2, 8, 8, 3), index, np.uint8), [0, 1]) for index, path in enumerate(paths.split())
    }


def get_file_indices(dataset):
    return dataset.train_images[::2, 0, 0, 0].tolist(), dataset.test_images[::2, 0, 0, 0].tolist()


def create_card(metadata):
    return {"README.md": f"---\nlicense: mit\n{metadata}\n---\n# A dataset\n".encode()}


@pytest.mark.parametrize(
    ("paths", "train", "test"),
    [
        *((f"train.parquet {keyword}.parquet", [0], [1]) for keyword in ("dev", "eval", "evaluation")),
        ("train/0000.parquet dev/0000.parquet", [0], [1]),
        ("train.parquet validation.parquet eval.parquet", [0], [2]),
        ("train.parquet test.parquet test_corrupted.parquet", [0], [1]),
        ("train.parquet validation.parquet test_corrupted.parquet", [0], [1]),
        ("train_v2.parquet test_v1.parquet test_v2.parquet", [0], [2]),
        ("train_v2.parquet test.parquet", [0], [1]),
        (" ".join(f"data/{split}-00000-of-00001.parquet" for split in ("train", "train_v2", "test")), [0], [2]),
        ("data/train-00000-of-00001.parquet data/test-00000-of-00001.parquet train.parquet test.parquet", [0], [1]),
        ("train_0.parquet train_1.parquet test_0.parquet test_1.parquet", [0, 1], [2, 3]),
        (" ".join(f"train_{index}.parquet" for index in range(1, 12)) + " test.parquet", list(range(11)), [11]),
        ("train_part1.parquet train_part2.parquet test.parquet", [0, 1], [2]),
        ("train_data_0.parquet train_data_1.parquet test_data.parquet", [0, 1], [2]),
        ("train-1-of-2.parquet train-2-of-2.parquet test.parquet", [0, 1], [2]),
        ("train/pets-000.parquet test/pets-000.parquet test/pets-001.parquet", [0], [1, 2]),
        ("pets_0_train.parquet pets_0_test.parquet pets_1_test.parquet", [0], [1, 2]),
        ("cifar10_train.parquet cifar10_test.parquet cifar100_test.parquet", [0], [1]),
        ("train2017.parquet val2017.parquet", [0], [1]),
        ("dev_train.parquet dev_test.parquet", [0], [1]),
        ("dev/train.parquet dev/test.parquet", [0], [1]),
        ("default/partial-train/0000.parquet default/partial-test/0000.parquet", [0], [1]),
        ("train/first.parquet test/second.parquet train_extra/0000.parquet", [0], [1]),
        (
            f"train.parquet/part-00000-{UUID}-c000.snappy.parquet train.parquet/part-00001-{UUID}-c000.snappy.parquet "
            f"test.parquet/part-00000-{UUID}-c000.snappy.parquet",
            [0, 1],
            [2],
        ),
    ],
)
def test_file_names_select_the_splits(tmp_path, paths, train, test):
    write_files(tmp_path, create_files(paths))
    assert get_file_indices(load_dataset("custom", tmp_path)) == (train, test)


@pytest.mark.parametrize(
    "template",
    [
        "{split}_fold{number}.parquet",
        "{split}_v{number}.parquet",
        "{split}-fold-000{number}.parquet",
        "fold{number}_{split}.parquet",
        "{split}_fold_{number}_of_2.parquet",
        "{split}_experiment_{number}.parquet",
        "{split}_202{number}.parquet",
        "data/{split}_fold{number}-00000-of-00001.parquet",
        "{split}/fold{number}.parquet",
        "{split}_fold{number}/0000.parquet",
    ],
)
def test_folds_and_versions_are_not_concatenated(tmp_path, template):
    paths = [template.format(split=split, number=number) for number in (1, 2) for split in ("train", "test")]
    write_files(tmp_path, create_files(" ".join(paths)))
    assert_load_error("custom", tmp_path, "several training splits", "Pass a file")
    for path, expected in zip(paths, [([0], [1])] * 2 + [([2], [3])] * 2, strict=True):
        assert get_file_indices(load_dataset("custom", tmp_path / path)) == expected


def test_folds_named_like_shards_are_detected_by_content(tmp_path):
    first, second = create_files("a b").values()
    write_files(tmp_path, {"train_1.pq": first, "test_1.pq": second, "train_2.pq": second, "test_2.pq": first})
    assert_load_error("custom", tmp_path, "look like folds", "4 of the 4 test images")


@pytest.mark.parametrize(("name", "index"), [("test_corrupted.parquet", 2), ("validation.parquet", 3)])
def test_selected_file_is_the_test_split(tmp_path, name, index):
    write_files(tmp_path, create_files("train.parquet test.parquet test_corrupted.parquet validation.parquet"))
    assert get_file_indices(load_dataset("custom", tmp_path / name)) == ([0], [index])


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("train/0000.parquet train/0002.parquet test/0000.parquet", "lacks shard 1 of shards 0 to 2"),
        ("train/0001.parquet train/0002.parquet test/0000.parquet", "lacks shard 0"),
        ("train/0000.parquet test/0001.parquet", "lacks shard 0"),
        ("train_1.parquet train_3.parquet test.parquet", "lacks shard 2"),
        ("train/part.0.parquet train/part.2.parquet test/part.0.parquet", "lacks shard 1"),
        ("train-00000-of-00002.parquet train-00002-of-00002.parquet test.parquet", "lacks shard 1"),
        ("train-0_of_2.parquet test.parquet", "lacks shard 1"),
        ("train-00000-of-00001.parquet train-00000-of-00002.parquet test.parquet", "different exports"),
        (f"train-00000-of-00001-{'a' * 16}.pq train-00000-of-00001-{'b' * 16}.pq test.pq", "2 files for shard 0"),
        ("train/0000.parquet train/more/0000.parquet test/0000.parquet", "several training splits"),
        ("train.parquet train_extra.parquet test.parquet", "several training splits"),
        ("train.parquet test_corrupted.parquet", "no test split that matches train.parquet"),
        ("train_fold1.parquet test_fold2.parquet", "no test split that matches train_fold1.parquet"),
    ],
)
def test_incomplete_or_ambiguous_splits_raise(tmp_path, paths, message):
    write_files(tmp_path, create_files(paths))
    assert_load_error("custom", tmp_path, message)


def test_file_without_keyword_is_only_a_standalone_test_set(tmp_path):
    write_files(tmp_path, create_files("train.parquet test.parquet noisy-0-of-2.parquet noisy-1-of-2.parquet"))
    assert_load_error("custom", tmp_path / "noisy-0-of-2.parquet", "both a training and a test split")
    assert get_file_indices(load_test_set(tmp_path / "noisy-0-of-2.parquet"))[1] == [2, 3]


TWO_CONFIGS = """
configs:
- config_name: small
  data_files:
  - {split: train, path: [b.parquet, a.parquet]}
  - {split: test, path: "held/**/*.parquet"}
  %s
- config_name: large
  data_dir: large
"""
TWO_CONFIG_PATHS = "a.parquet b.parquet held/out/c.parquet large/train.parquet large/test.parquet"


@pytest.mark.parametrize(
    ("path", "expected"),
    [(".", ([1, 0], [2])), ("a.parquet", ([1, 0], [2])), ("large", ([3], [4])), ("large/test.parquet", ([3], [4]))],
)
def test_card_selects_the_default_config_or_the_one_at_the_path(tmp_path, path, expected):
    write_files(tmp_path, create_files(TWO_CONFIG_PATHS) | create_card(TWO_CONFIGS % "default: true"))
    assert get_file_indices(load_dataset("custom", tmp_path / path)) == expected


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")], ids=["LF", "BOM and CRLF"]
)
def test_card_is_read_inside_an_archive(tmp_path, encode):
    card = encode(create_card(TWO_CONFIGS % "default: true")["README.md"].decode())
    path = write_files(tmp_path, {"repository.zip": encode_zip(create_files(TWO_CONFIG_PATHS) | {"README.md": card})})
    assert get_file_indices(load_dataset("custom", path)) == ([1, 0], [2])


@pytest.mark.parametrize(
    ("metadata", "paths", "message"),
    [
        (TWO_CONFIGS % "", TWO_CONFIG_PATHS, "several configs (small, large)"),
        (TWO_CONFIGS % "", "a.parquet held/c.parquet", "lists b.parquet for the split train"),
        (
            "dataset_info:\n  splits:\n  - {name: train, num_examples: 4}",
            "train/0000.parquet test/0000.parquet",
            "states 4 rows for the split train, but its files have 2",
        ),
        (
            "configs:\n- config_name: default\n  data_files: [{split: train, path: a-*}, {split: test, path: b.pq}]",
            "a-00000-of-00002.parquet b.pq",
            "lacks shard 1",
        ),
        ("configs: [", "train.parquet test.parquet", "line 3 is invalid YAML"),
        (
            "configs:\n- config_name: default\n  data_files: [{split: train, path: a.pq}, {split: test, path: }]",
            "a.pq",
            "needs a `split` and a `path`",
        ),
    ],
    ids=["no default", "missing file", "missing last shard", "missing shard", "malformed", "empty path"],
)
def test_files_that_contradict_the_card_raise(tmp_path, metadata, paths, message):
    write_files(tmp_path, create_files(paths) | create_card(metadata))
    assert_load_error("custom", tmp_path, message)


def test_card_provides_class_names(tmp_path):
    features = "dataset_info:\n  features:\n  - name: label\n    dtype: {class_label: {names: {'1': cat, '0': dog}}}"
    write_files(tmp_path, create_files("train.parquet test.parquet") | create_card(features))
    assert load_dataset("custom", tmp_path).class_names == ("dog", "cat")


def test_malformed_card_does_not_affect_image_directories(tmp_path):
    directory = write_files(tmp_path, create_image_files(ARRAYS, 3))
    write_files(directory, create_card("configs: ["))
    assert_arrays_equal(load_dataset("custom", directory), ARRAYS)


@pytest.fixture
def cached_repository(tmp_path):
    """Two snapshots, whose files are symbolic links to blobs."""
    repository = tmp_path / "hub" / "datasets--owner--pets"
    names = [f"data/{split}-00000-of-00001.parquet" for split in ("train", "test")]
    files = create_files(" ".join(f"snapshots/{commit}/{name}" for commit in (OLD_COMMIT, COMMIT) for name in names))
    for index, (path, content) in enumerate(files.items()):
        write_files(repository, {f"blobs/{index}": content})
        (repository / path).parent.mkdir(parents=True, exist_ok=True)
        (repository / path).symlink_to(f"../../../blobs/{index}")
    write_files(repository, {"refs/main": COMMIT.encode()})
    return repository


def test_hub_cache_resolves_to_the_main_branch(cached_repository):
    for path in (cached_repository, cached_repository.parent):
        assert get_file_indices(load_dataset("custom", path)) == ([2], [3])
    assert get_file_indices(load_dataset("custom", cached_repository / "snapshots" / OLD_COMMIT)) == ([0], [1])


def test_hub_cache_without_a_usable_ref_raises(cached_repository):
    (cached_repository / "refs/main").write_text("1" * 40)
    assert_load_error("custom", cached_repository, "has no snapshot")
    (cached_repository / "refs/main").unlink()
    assert_load_error("custom", cached_repository, "2 snapshots and no refs/main")


@pytest.mark.parametrize("keyword", ["dev", "eval", "val"])
def test_image_directories_and_npz_accept_the_same_keywords(tmp_path, keyword):
    images = {
        path.replace("/test/", f"/{keyword}/"): content for path, content in create_image_files(ARRAYS, 3).items()
    }
    arrays = dict(zip(("x_train", "y_train", f"x_{keyword}", f"y_{keyword}"), ARRAYS, strict=True))
    for files in (images, {"arrays.npz": encode_npz(**arrays)}):
        assert_arrays_equal(load_dataset("custom", write_files(tmp_path, files)), ARRAYS)


def test_splits_whose_names_differ_only_in_case_raise(tmp_path):
    images = create_image_files(ARRAYS, 3)
    images |= {path.replace("/train/", "/Train/"): content for path, content in images.items()}
    assert_load_error("custom", write_files(tmp_path, {"images.zip": encode_zip(images)}), "Train and train")
    arrays = dict(zip(("x_train", "y_train", "x_test", "y_test"), ARRAYS, strict=True))
    path = write_files(tmp_path, {"arrays.npz": encode_npz(**arrays, X_train=ARRAYS.train_images[::-1])})
    assert_load_error("custom", path, "x_train and X_train")


def test_unlabelled_npz_test_split_is_not_replaced_by_the_validation_split(tmp_path):
    arrays = dict(zip(("x_train", "y_train", "x_val", "y_val"), ARRAYS, strict=True))
    assert_load_error(
        "custom", write_files(tmp_path, {"a.npz": encode_npz(**arrays, x_test=ARRAYS.test_images)}), "exactly one"
    )
