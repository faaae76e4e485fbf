"""Matching the classes of a data set to the classes of a run, by name."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record
from cifar_runs.data import Dataset

ClassNames = tuple[str, ...]

_BY_INDEX_HINT = "If the labels are already in the run's order, give --by-index."


def read_class_names(config: Record) -> ClassNames | None:
    """The stored names in label order. None if the run's data had none, or an earlier release wrote the run."""
    names = config["data"].get("class_names")
    if names is None:
        return None
    is_valid = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not is_valid or len(names) != config["data"].get("classes"):
        raise InputError(f"`class_names` in config.json must list one string for each class; got {names!r:.80}.")
    return tuple(names)


def describe_name_mismatch(config: Record, dataset: Dataset) -> str | None:
    """The first label that the run and `dataset` name differently. None if all agree, or either has no names."""
    run_names, data_names = _normalize_name(read_class_names(config) or ()), _normalize_name(dataset.class_names or ())
    for label, (run_name, data_name) in enumerate(zip(run_names, data_names, strict=False)):
        if run_name != data_name:
            return f"class {label} is {run_name!r:.80} in the run and {data_name!r:.80} in the data"
    return None


def map_labels(dataset: Dataset, run_names: ClassNames | None, class_count: int) -> np.ndarray:
    """The run's label for each class of `dataset`, which may lack some of the run's classes.

    Raises:
        InputError: A class of `dataset` cannot be identified with exactly one class of the run.
    """
    data_names, known_names = _normalize_name(dataset.class_names or ()), _normalize_name(run_names or ())
    if not data_names or data_names == known_names:
        if dataset.classes != class_count:
            raise InputError(f"The run has {class_count} classes, and this data has {dataset.classes}.")
        return np.arange(class_count)
    if not set(data_names) & set(known_names) and _are_label_indices(data_names, class_count):
        return np.array([int(name) for name in data_names])
    if not known_names:
        raise InputError(
            f"The run was trained on data without class names, so {_format_names(data_names)} cannot be matched to its "
            f"labels. Name the classes by their labels, 0 to {class_count - 1}. {_BY_INDEX_HINT}"
        )
    if unknown_names := [name for name in data_names if name not in known_names]:
        raise InputError(
            f"The data has classes that the run lacks: {_format_names(unknown_names)}. The run's classes are "
            f"{_format_names(known_names)}. Rename them. {_BY_INDEX_HINT}"
        )
    labels = {name: label for label, name in enumerate(known_names)}
    if len(labels) < len(known_names):
        raise InputError(f"The run has several classes with one name, so names do not identify them. {_BY_INDEX_HINT}")
    return np.array([labels[name] for name in data_names])


def compute_class_order(source_names: ClassNames, target_names: ClassNames) -> list[int]:
    """The permutation that gives each target class the source label of the same name. Both have equal lengths.

    Target classes whose name the source lacks take the remaining source labels in ascending order.
    """
    available = dict(enumerate(_normalize_name(source_names)))
    labels_by_name: dict[str, list[int]] = {}
    for label, name in available.items():
        labels_by_name.setdefault(name, []).append(label)
    matches = [
        labels.pop(0) if (labels := labels_by_name.get(name)) else None for name in _normalize_name(target_names)
    ]
    remaining = iter(sorted(available.keys() - set(matches)))
    return [next(remaining) if label is None else label for label in matches]


def _are_label_indices(names: ClassNames, class_count: int) -> bool:
    """Names without a 0 may count from 1, so they are not taken as indices."""
    if not all(name.isdecimal() and len(name) < 10 for name in names):
        return False
    indices = [int(name) for name in names]
    return min(indices) == 0 and max(indices) < class_count


def _normalize_name(names: ClassNames) -> ClassNames:
    """macOS file systems return directory names in decomposed form."""
    return tuple(unicodedata.normalize("NFC", name) for name in names)


def _format_names(names: Sequence[str], limit: int = 10) -> str:
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(f"{name!r:.80}" for name in names[:limit]) + suffix
