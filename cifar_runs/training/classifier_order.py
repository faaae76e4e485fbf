"""Reordering the classifier of a source run (`--init-from`) whose data lists the classes in another order."""

import contextlib
import copy
from typing import NamedTuple

import numpy as np

from cifar_runs.backends import load_backend
from cifar_runs.common.errors import InputError
from cifar_runs.data import Dataset
from cifar_runs.protocol.batches import Batches
from cifar_runs.protocol.settings import Settings
from cifar_runs.storage.checkpoints import drop_optimizer_state
from cifar_runs.storage.run_directory import RunDirectory
from cifar_runs.training.class_names import ClassNames, compute_class_order, read_class_names
from cifar_runs.training.splits import load_source_dataset
from cifar_runs.user.code import wrap_user_errors


class ClassPermutation(NamedTuple):
    """Reorders the tensors that are indexed by class."""

    order: list[int]  # the source run's label for each class of the new run
    axes: list[tuple[str, int]]  # (tensor name, axis)

    def reorder_state(self, state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        state = dict(state)
        for name, axis in self.axes:
            state[name] = state[name].take(self.order, axis)
        return state


IDENTITY = ClassPermutation([], [])


def find_class_permutation(settings: Settings, dataset: Dataset, batches: Batches, framework: str) -> ClassPermutation:
    """The permutation from the source run's class order to that of `dataset`.

    Raises:
        InputError: The orders differ, and the classifier of the user's model cannot be identified.
    """
    source_names = _read_source_names(settings, dataset) if dataset.class_names else None
    if not source_names or not dataset.class_names or len(source_names) != dataset.classes:
        return IDENTITY
    order = compute_class_order(source_names, dataset.class_names)
    return (
        IDENTITY if order == sorted(order) else ClassPermutation(order, _find_class_axes(settings, batches, framework))
    )


def _read_source_names(settings: Settings, dataset: Dataset) -> ClassNames | None:
    if not (source := settings.files.initial_weights):
        return None
    with contextlib.suppress(InputError):  # `prepare_splits` reports a source run whose config or data is unavailable
        config = RunDirectory(source.run).read_required_config()
        if "class_names" in config["data"]:
            return read_class_names(config)
        return load_source_dataset(source.run, config, dataset).class_names
    return None


def _find_class_axes(settings: Settings, batches: Batches, framework: str) -> list[tuple[str, int]]:
    """The axes that grow by one when the model is built with one more class."""

    def get_shapes(class_count: int) -> dict[str, tuple[int, ...]]:
        resized = copy.copy(batches)
        resized.classes = class_count
        with wrap_user_errors(f"{settings.model} could not be built with {class_count} classes", settings.files.codes):
            state = load_backend(framework).Trainer(settings, resized, "cpu", "torch").get_state()
        return {name: array.shape for name, array in drop_optimizer_state(state).items()}

    shapes, larger_shapes = get_shapes(batches.classes), {}
    with contextlib.suppress(InputError):  # a model with a fixed number of outputs
        larger_shapes = get_shapes(batches.classes + 1)
    axes = [
        (name, axis)
        for name, shape in shapes.items()
        for axis, sizes in enumerate(zip(shape, larger_shapes.get(name, ()), strict=False))
        if sizes == (batches.classes, batches.classes + 1)
    ]
    if axes:
        return axes
    names = [name for name, shape in shapes.items() if shape[:1] == (batches.classes,)]
    if len({name.rpartition(".")[0] for name in names}) == 1:  # exactly one layer has that many outputs
        return [(name, 0) for name in names]
    raise InputError(
        f"The source run lists the classes in another order, and the classifier of {settings.model} cannot be "
        "identified to reorder it. Give the model a `num_classes` parameter, or list the classes in the source's order."
    )
