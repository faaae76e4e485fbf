"""Validate labels, order class names, and give the labels of all files one numbering."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cifar_runs.data import checks
from cifar_runs.data.releases import CIFAR10_CLASSES, RELEASES, Release
from cifar_runs.data.tree import get_natural_sort_key

# PyTorch's tutorial has "plane" and "car", and Hugging Face's CIFAR-100 has "cra".
_CIFAR_ALIASES = {"plane": "airplane", "aeroplane": "airplane", "car": "automobile", "cra": "crab"}
# What a missing value becomes when Python, NumPy, pandas, SQL or a spreadsheet converts a column to text.
_MISSING_VALUE_TEXTS = {"-1", "nan", "NaN", "None", "null", "NULL", "<NA>", "N/A", "#N/A"}


class LabelColumn(NamedTuple):
    """The labels of one file or array, in its own numbering.

    Attributes:
        location: The file or array, for error messages.
        labels: Non-negative int64 labels.
        class_names: The name of each label, or None if the source has no names.
        is_text: Whether the source stores a name for each image, and so defines no numbering itself.
    """

    location: object
    labels: np.ndarray
    class_names: tuple[str, ...] | None = None
    is_text: bool = False


class Labels(NamedTuple):
    """The labels of both splits in one numbering."""

    train: np.ndarray
    test: np.ndarray
    class_count: int
    class_names: tuple[str, ...] | None


def normalize_class_name(name: str) -> str:
    """`name` without surrounding whitespace or zero-width characters, in NFC, since macOS decomposes accents."""
    return unicodedata.normalize("NFC", name).strip().strip("\ufeff\u200b").strip()


def sort_class_names(names: Iterable[str]) -> tuple[str, ...]:
    """Sort alphabetically, which is also the order of CIFAR-10's labels and of CIFAR-100's fine labels."""
    official_names = {name: _resolve_cifar_alias(name) for name in names}
    if tuple(sorted(official_names.values())) == CIFAR10_CLASSES:
        return tuple(sorted(official_names, key=official_names.__getitem__))
    return tuple(sorted(official_names, key=get_natural_sort_key))


def normalize_cifar_names(class_names: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """Respell a complete set of CIFAR's class names, so that the classes of different copies match by name."""
    resolved = tuple(map(_resolve_cifar_alias, class_names or ()))
    is_cifar = any(sorted(resolved) == sorted(release.class_names) for release in RELEASES.values())
    return resolved if is_cifar else class_names


def _resolve_cifar_alias(name: str) -> str:
    return _CIFAR_ALIASES.get(name.lower(), name.lower().replace(" ", "_"))


def parse_text_labels(location: object, texts: Sequence[str]) -> LabelColumn:
    """Number the class names in `texts`, which has one for each image."""
    names = {text: normalize_class_name(text) for text in dict.fromkeys(texts)}
    for text, name in names.items():
        if not name or name in _MISSING_VALUE_TEXTS:
            advice = f"Label or remove that image{', or rename the class if it is one' if name else ''}."
            raise checks.create_error(
                location, f"has no label for image {texts.index(text)}, only {text!r:.20}. {advice}"
            )
    class_names = sort_class_names(names.values())
    label_by_name = {name: label for label, name in enumerate(class_names)}
    labels = np.array([label_by_name[names[text]] for text in texts], np.int64)
    return LabelColumn(location, labels, class_names, is_text=True)


def parse_numeric_labels(location: object, values: np.ndarray, class_names: Sequence[str] = ()) -> LabelColumn:
    """Validate `values` as labels, which index `class_names` if the source declares any."""
    if (values == -1).all():
        cause = "has -1 for every label: the labels are withheld"
        raise checks.create_error(location, f"{cause}. Use a labelled split, such as the validation split.")
    names = tuple(map(normalize_class_name, class_names))
    labels = checks.validate_labels(location, values, len(names) or checks.MAX_CLASSES)
    unlabelled = np.flatnonzero(np.isin(labels, [label for label, name in enumerate(names) if not name]))
    if unlabelled.size:
        cause = f"has no label for image {unlabelled[0]}: the name of class {labels[unlabelled[0]]} is empty"
        raise checks.create_error(location, f"{cause}. Label or remove that image.")
    return LabelColumn(location, labels, names or None)


def merge_labels(train: Sequence[LabelColumn], test: Sequence[LabelColumn], release: Release | None) -> Labels:
    """Concatenate each split's columns, matching classes by name. `train` is empty for a standalone test set."""
    columns, defining_columns = [*train, *test], train or test
    location = defining_columns[0].location
    _check_numbering_is_known(columns)
    class_names = _merge_class_names(defining_columns)
    if class_names is None:
        class_count = checks.count_classes(
            location, np.concatenate([column.labels for column in defining_columns]), release
        )
        for column in test:
            checks.validate_labels(column.location, column.labels, class_count)
        test_names = _merge_class_names(test)
        class_names = test_names if test_names and len(test_names) == class_count else None
    else:
        class_count = len(class_names)
        if train:  # a standalone test set may have only one of a run's classes
            checks.check_class_count(location, class_count, release)
    train_labels, test_labels = (
        np.concatenate([np.empty(0, np.int64), *(_map_labels_to_classes(column, class_names) for column in split)])
        for split in (train, test)
    )
    return Labels(train_labels, test_labels, class_count, class_names)


def _check_numbering_is_known(columns: Sequence[LabelColumn]) -> None:
    """Numbers without names can be matched to the other files only if those all declare the same numbering."""
    unnamed = next((column for column in columns if column.class_names is None), None)
    named = [column for column in columns if column.class_names]
    conflicts = [column for column in named if column.is_text or column.class_names != named[0].class_names]
    if unnamed and conflicts:
        difference = "by name" if conflicts[0].is_text else f"in another order than {named[0].location}"
        cause = f"gives its classes by number only, and {conflicts[0].location} gives them {difference}"
        raise checks.create_error(unnamed.location, f"{cause}. Save the labels of all files in one form.")


def _merge_class_names(columns: Sequence[LabelColumn]) -> tuple[str, ...] | None:
    """The order of classes on which `columns` agree, or else the alphabetical order of all their classes."""
    orders = {column.class_names for column in columns if column.class_names}
    if not orders:
        return None
    class_names = orders.pop() if len(orders) == 1 else sort_class_names(set().union(*orders))
    if any(column.is_text for column in columns):
        name_by_casefold: dict[str, str] = {}
        for name in class_names:
            # Single letters are exempt: "A" and "a" are different classes in character recognition.
            if len(name) > 1 and (other := name_by_casefold.setdefault(name.casefold(), name)) != name:
                cause = f"is in a split with the labels {other!r:.80} and {name!r:.80}, which differ only in case"
                raise checks.create_error(
                    columns[0].location, f"{cause}. Use one spelling, or distinct names for two classes."
                )
    return class_names


def _map_labels_to_classes(column: LabelColumn, class_names: tuple[str, ...] | None) -> np.ndarray:
    if class_names is None:
        return column.labels
    if column.class_names is None or column.class_names == class_names:
        return checks.validate_labels(column.location, column.labels, len(class_names))
    if any(len(set(names)) < len(names) for names in (column.class_names, class_names)):
        cause = "numbers its classes differently from the other files, and duplicate class names prevent matching them"
        raise checks.create_error(column.location, f"{cause}. Give each class a distinct name.")
    label_by_name = {name: label for label, name in enumerate(class_names)}
    labels = np.array([label_by_name.get(name, -1) for name in column.class_names], np.int64)[column.labels]
    if (labels < 0).any():
        unknown_name = column.class_names[column.labels[labels.argmin()]]
        raise checks.create_error(
            column.location, f"has the class {unknown_name!r:.80}, which the training split lacks."
        )
    return labels
