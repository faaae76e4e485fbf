"""Read images from train/<class>/ and test/<class>/."""

import re

import numpy as np

from cifar_runs.data import checks
from cifar_runs.data.dataset import DatasetContent, Split
from cifar_runs.data.images import check_same_size, decode_images, iter_decoded_images
from cifar_runs.data.labels import normalize_class_name, sort_class_names
from cifar_runs.data.releases import Release
from cifar_runs.data.resizing import SplitStream, resize_splits
from cifar_runs.data.splits import select_by_keyword
from cifar_runs.data.tree import Node, get_natural_sort_key, list_entries, read_file

# Any other file in a class directory must be an image: an unknown format is an error, never skipped.
IGNORED_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".log", ".py", ".ipynb", ".db")
MAX_DEPTH = 8


def find_split_directories(directory: Node) -> tuple[Node | None, Node | None]:
    """The training directory and the test directory in `directory`, or None for a missing one."""
    return select_by_keyword({node.name.lower(): node for node in list_subdirectories(directory)})


def list_subdirectories(directory: Node) -> list[Node]:
    return [node for node in list_entries(directory).values() if node.is_dir()]


def find_class_directories(split: Node) -> dict[str, Node]:
    """The class directories of `split`, by normalized class name."""
    by_name: dict[str, Node] = {}
    for directory in list_subdirectories(split):
        if not (name := normalize_class_name(directory.name)):
            raise checks.create_error(
                split, "has a class directory with a blank name. Name the class, or remove its images."
            )
        if (other := by_name.setdefault(name, directory)) is not directory:
            cause = f"has the class directories {other.name!r} and {directory.name!r}"
            raise checks.create_error(
                split, f"{cause}, which differ only in whitespace or Unicode encoding. Merge them."
            )
    return by_name


def read_image_directories(directory: Node, expected_release: Release | None, image_size: int | None) -> DatasetContent:
    train, test = find_split_directories(directory)
    if train is None or test is None:
        raise checks.create_error(directory, "needs both train/<class>/ and test/<class>/ directories of images.")
    for split in (train, test):
        _check_unique_split(split)
    names = sort_class_names(find_class_directories(train))
    train_files, test_files = _list_labelled_files(train, names), _list_labelled_files(test, names)
    checks.check_class_count(train, len(names), expected_release)
    if empty_labels := set(range(len(names))) - {label for _, label in train_files}:
        raise checks.create_error(find_class_directories(train)[names[min(empty_labels)]], "contains no images.")
    if image_size:
        streams = [_iterate_split(*split, expected_release) for split in ((train, train_files), (test, test_files))]
        return resize_splits(streams, len(names), names, image_size)
    splits = _read_split(train_files, expected_release), _read_split(test_files, expected_release)
    content = DatasetContent(*splits, len(names), class_names=names)
    check_same_size(test_files[0][0], content.test.images[0], train_files[0][0], content.train.images[0])
    return content


def read_test_directory(directory: Node, image_size: int | None) -> DatasetContent:
    """The images in the class directories of `directory`, as both splits."""
    _check_unique_split(directory)
    class_names = sort_class_names(find_class_directories(directory))
    files = _list_labelled_files(directory, class_names)
    if image_size:
        return resize_splits([_iterate_split(directory, files, None)], len(class_names), class_names, image_size)
    split = _read_split(files, None)
    return DatasetContent(split, split, len(class_names), class_names=class_names)


def _check_unique_split(split: Node) -> None:
    names = [node.name for node in list_subdirectories(split.parent) if node.name.lower() == split.name.lower()]
    if len(names) > 1:
        raise checks.create_error(split.parent, f"has the directories {' and '.join(names)} for one split. Keep one.")


def _list_labelled_files(split: Node, names: tuple[str, ...]) -> list[tuple[Node, int]]:
    """The (file, label) pairs, sorted by file number if those are unique, and otherwise with classes interleaved."""
    for node in list_entries(split).values():
        if not node.is_dir() and not node.name.lower().endswith(IGNORED_SUFFIXES):
            raise checks.create_error(
                node, f"is outside the class directories; images belong in {split.name}/<class>/."
            )
    label_by_name = {name: label for label, name in enumerate(names)}
    positioned_files = []
    for name, directory in find_class_directories(split).items():
        if name not in label_by_name:
            raise checks.create_error(directory, "is a class that the training directory lacks.")
        files = _list_files_recursively(directory, MAX_DEPTH)
        # Sorting by relative position makes the first n images a stratified sample, even of imbalanced classes.
        positioned_files += [
            ((index + 0.5) / len(files), label_by_name[name], file) for index, file in enumerate(files)
        ]
    if not positioned_files:
        raise checks.create_error(split, "contains no images.")
    labelled_files = [(file, label) for _, label, file in sorted(positioned_files, key=lambda entry: entry[:2])]
    numbers = [_parse_file_number(file.name) for file, _ in labelled_files]
    by_number = {number: entry for number, entry in zip(numbers, labelled_files, strict=True) if number is not None}
    if len(by_number) < len(labelled_files):
        return labelled_files
    return [by_number[number] for number in sorted(by_number)]


def _parse_file_number(file_name: str) -> int | None:
    """17 for 00017.png, img_17.png or 17_cat.png; None unless the name contains exactly one number."""
    stem = file_name.rpartition(".")[0]
    numbers = re.findall(r"[0-9]+", stem)
    return int(numbers[0]) if len(numbers) == 1 else None


def _list_files_recursively(directory: Node, remaining_depth: int) -> list[Node]:
    if remaining_depth == 0:
        cause = f"is more than {MAX_DEPTH} levels below its class directory"
        raise checks.create_error(directory, f"{cause}. Check for a symbolic link cycle.")
    files = []
    for node in sorted(list_entries(directory).values(), key=lambda node: get_natural_sort_key(node.name)):
        if node.is_dir():
            files += _list_files_recursively(node, remaining_depth - 1)
        elif not node.name.lower().endswith(IGNORED_SUFFIXES):
            files.append(node)
    return files


def _read_split(files: list[tuple[Node, int]], expected_release: Release | None) -> Split:
    images = decode_images(((file, read_file(file)) for file, _ in files), len(files), expected_release)
    return Split(images, _get_labels(files))


def _iterate_split(directory: Node, files: list[tuple[Node, int]], expected_release: Release | None) -> SplitStream:
    images = iter_decoded_images(((file, read_file(file)) for file, _ in files), expected_release)
    return SplitStream(directory, images, _get_labels(files))


def _get_labels(files: list[tuple[Node, int]]) -> np.ndarray:
    return np.array([label for _, label in files], np.int64)
