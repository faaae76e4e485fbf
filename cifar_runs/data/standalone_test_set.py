"""Load a standalone test set, which has no training split, to evaluate a finished run on."""

from pathlib import Path

from cifar_runs.data import image_directories, npz, parquet
from cifar_runs.data.dataset import Dataset, DatasetContent
from cifar_runs.data.hub_cache import resolve_snapshot
from cifar_runs.data.labels import normalize_cifar_names
from cifar_runs.data.parquet_layout import has_training_split, is_parquet_file


def load_test_set(path: Path, image_size: int | None = None) -> Dataset | None:
    """The images at `path` as both splits of a dataset, or None unless it has a test split and no training split.

    `path` is an npz or Parquet file, or a directory with Parquet files or test/<class>/ directories.
    """
    content = _read_test_split(path.expanduser().absolute(), image_size)
    if content is None:
        return None
    splits = (*content.train, *content.test)
    return Dataset(
        "custom",
        *splits,
        content.class_count,
        content.compute_digest(),
        False,
        class_names=normalize_cifar_names(content.class_names),
        originals=content.originals,
    )


def _read_test_split(path: Path, image_size: int | None) -> DatasetContent | None:
    if path.is_file():
        if is_parquet_file(path):
            return parquet.read_test_files(path, image_size)
        return npz.read_test_arrays(path, image_size) if path.suffix.lower() == ".npz" else None
    if not path.is_dir():
        return None
    directory = resolve_snapshot(path)
    train, test = image_directories.find_split_directories(directory)
    if train:
        return None
    if test and image_directories.list_subdirectories(test):
        return None if has_training_split(directory) else image_directories.read_test_directory(test, image_size)
    return parquet.read_test_files(directory, image_size)
