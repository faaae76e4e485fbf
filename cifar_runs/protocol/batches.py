"""A run's data: its splits, its label noise, and each step's batch with its flips and crops."""

import functools
import math
from typing import Any

import numpy as np

from cifar_runs.common.errors import InputError
from cifar_runs.data import Dataset
from cifar_runs.data.releases import is_in_published_order
from cifar_runs.protocol.recipes import is_of_family
from cifar_runs.protocol.settings import Settings, check_train_size
from cifar_runs.protocol.streams import create_rng

_PADDING = 4
_CIFAR10_MEAN = (125.307, 122.950, 113.865)
_CIFAR10_STD = (62.993, 62.089, 66.705)
_IMAGENET_MEAN = (123.675, 116.28, 103.53)  # 255 × (0.485, 0.456, 0.406)
_IMAGENET_STD = (58.395, 57.12, 57.375)  # 255 × (0.229, 0.224, 0.225)


class Batches:
    """Every batch is a function of the seed and the step, so a run can resume from any checkpoint.

    `test_subset`, "first" or "random", is how a stored run chose its test images. A new run takes the first only
    from CIFAR in its published order, which is shuffled: any other file may be sorted by class.
    `validation_indices` replaces the default validation split. `indices` has, for each split, the indices of its images
    in the dataset's training images or, for "test", in its test images.
    """

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        test_subset: str | None = None,
        validation_indices: np.ndarray | None = None,
    ) -> None:
        self.augment = settings.augment
        self.seed, self.batch_size, self.classes = settings.seed, settings.batch_size, dataset.classes
        self.image_size: tuple[int, ...] = dataset.train_images.shape[1:3]
        self.train_images, labels = dataset.train_images, dataset.train_labels
        self.validation: tuple[np.ndarray, np.ndarray] | None = None
        self.originals, self.indices = dataset.originals, {"train": np.arange(len(labels))}
        if settings.validation_size:
            is_validation = build_validation_mask(labels, settings.validation_size)
            if validation_indices is not None:
                is_validation = np.isin(np.arange(len(labels)), validation_indices)
            self.validation = self.train_images[is_validation], labels[is_validation]
            self.train_images, labels = self.train_images[~is_validation], labels[~is_validation]
            self.indices = {"train": np.flatnonzero(~is_validation), "validation": np.flatnonzero(is_validation)}
        self.size = _resolve_split_size("train", settings.train_size, len(labels))
        check_train_size(self.size, self.batch_size)
        _check_image_size(settings, *self.image_size)
        if self.size < len(labels):
            subset = np.sort(create_rng(self.seed, "subset").permutation(len(labels))[: self.size])
            self.train_images, labels = self.train_images[subset], labels[subset]
            self.indices["train"] = self.indices["train"][subset]
        self.train_labels = add_label_noise(labels, self.classes, settings.label_noise, self.seed)
        test_size = _resolve_split_size("test", settings.test_size, len(dataset.test_labels))
        self.test_images, self.test_labels = dataset.test_images[:test_size], dataset.test_labels[:test_size]
        self.indices["test"] = np.arange(test_size)
        is_shuffled = dataset.official and is_in_published_order(dataset.name, dataset.digest)
        self.test_subset = test_subset or ("first" if is_shuffled else "random")
        if test_size < len(dataset.test_labels) and self.test_subset == "random":
            subset = np.sort(create_rng(0, "test subset").permutation(len(dataset.test_labels))[:test_size])
            self.test_images, self.test_labels = dataset.test_images[subset], dataset.test_labels[subset]
            self.indices["test"] = subset
        if settings.normalization == "imagenet":
            self.statistics = np.array([_IMAGENET_MEAN, _IMAGENET_STD], settings.dtype)
        elif settings.recipe.cifar10_statistics and dataset.name in ("cifar10", "cifar100"):
            self.statistics = np.array([_CIFAR10_MEAN, _CIFAR10_STD], settings.dtype)
        else:
            self.statistics = _compute_mean_and_std(self.train_images).astype(settings.dtype)
        # For each axis, the source index of each padded row or column, or -1 for zero padding.
        self._padded_indices = [
            np.pad(np.arange(1, length + 1), _PADDING, settings.recipe.padding) - 1
            for length in self.train_images.shape[1:3]
        ]

    @property
    def held_out(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The images and labels that are not trained on, by the name of their split."""
        test = {"test": (self.test_images, self.test_labels)}
        return test | {"validation": self.validation} if self.validation else test

    def get_epoch_steps(self, epoch: int) -> range:
        """As in Chainer's SerialIterator, an epoch's last batch is filled from the next shuffle."""
        first, last = (math.ceil(epochs * self.size / self.batch_size) for epochs in (epoch - 1, epoch))
        return range(first, last)

    def build_plan(self, step: int) -> np.ndarray:
        """Return one row per image of the batch: its index, then the row and the column indices of its crop."""
        shuffle_index, start = divmod(step * self.batch_size, self.size)
        indices = _get_shuffled_indices(self.seed, self.size, shuffle_index)[start : start + self.batch_size]
        if missing_count := self.batch_size - len(indices):
            indices = np.concatenate(
                [indices, _get_shuffled_indices(self.seed, self.size, shuffle_index + 1)[:missing_count]]
            )
        random = create_rng(self.seed, "augmentation", step)
        crop_offsets = [random.integers(2 * _PADDING + 1, size=(self.batch_size, 1)) for _ in self._padded_indices]
        if self.augment == "none":
            crop_offsets = [np.full_like(offset, _PADDING) for offset in crop_offsets]
        rows, columns = (
            padded[offset + np.arange(len(padded) - 2 * _PADDING)]
            for padded, offset in zip(self._padded_indices, crop_offsets, strict=True)
        )
        if self.augment == "flip-crop":
            columns = np.where(random.random((self.batch_size, 1)) < 0.5, columns[:, ::-1], columns)
        return np.column_stack([indices, rows, columns])


def build_augmented_batch(images: Any, labels: Any, statistics: Any, plan: Any) -> tuple[Any, Any]:
    """Return the images and labels that `plan` describes. The arguments may be NumPy, CuPy or PyTorch arrays."""
    height = images.shape[1]
    indices, rows, columns = plan[:, 0], plan[:, 1 : 1 + height, None], plan[:, None, 1 + height :]
    x = normalize_images(images[indices[:, None, None], rows, columns], statistics)
    x *= ((rows >= 0) & (columns >= 0))[:, None]
    return x, labels[indices]


def normalize_images(images: Any, statistics: Any) -> Any:
    """Convert uint8 (N, H, W, 3) to normalised floats (N, 3, H, W), which are still channels-last in memory."""
    return ((images - statistics[0]) / statistics[1]).swapaxes(2, 3).swapaxes(1, 2)


def build_validation_mask(labels: np.ndarray, size: int, is_eligible: np.ndarray | None = None) -> np.ndarray:
    """Return which training images form the validation split: independent of the seed, and balanced by class.

    Within each class, the images where `is_eligible` is true are taken first.
    """
    order = create_rng(0, "validation").permutation(len(labels))
    if is_eligible is not None:
        order = order[np.argsort(~is_eligible[order], kind="stable")]
    by_class = order[np.argsort(labels[order], kind="stable")]
    classes, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    if size > (max_size := len(classes) * (counts.min() - 1)):
        raise InputError(
            f"--validation-size is {size:,}, but a balanced split can have at most {max_size:,} images: class "
            f"{classes[counts.argmin()]} has {counts.min():,}, and must keep one for training."
        )
    rank_in_class = np.arange(len(labels)) - np.repeat(starts, counts)
    is_validation = np.zeros(len(labels), bool)
    is_validation[by_class[np.argsort(rank_in_class, kind="stable")[:size]]] = True
    return is_validation


def add_label_noise(labels: np.ndarray, classes: int, fraction: float, seed: int) -> np.ndarray:
    """Return `labels` with exactly `fraction` of them changed, each to a random other class."""
    random = create_rng(seed, "wrong labels")
    indices = random.permutation(len(labels))[: round(fraction * len(labels))]
    noisy_labels = labels.copy()
    noisy_labels[indices] = (labels[indices] + random.integers(1, classes, len(indices))) % classes
    return noisy_labels


@functools.lru_cache(maxsize=2)
def _get_shuffled_indices(seed: int, size: int, shuffle_index: int) -> np.ndarray:
    return create_rng(seed, "order", shuffle_index).permutation(size)


def _compute_mean_and_std(images: np.ndarray) -> np.ndarray:
    """Return (2, 3). Integer sums are exact, and need no float copy of the images."""
    flat, count = images.reshape(len(images), -1), images.size // 3
    mean = flat.sum(0, dtype=np.int64).reshape(-1, 3).sum(0) / count
    mean_square = np.einsum("ij,ij->j", flat, flat, dtype=np.int64).reshape(-1, 3).sum(0) / count
    std = np.sqrt(mean_square - mean**2)
    return np.array([mean, np.where(std > 0, std, 1)])  # a constant channel becomes zeros


def _resolve_split_size(split: str, requested: int | None, available: int) -> int:
    if requested is not None and requested > available:
        raise InputError(f"--{split}-size is {requested:,}, but the data has only {available:,} such images.")
    return requested or available


def _check_image_size(settings: Settings, height: int, width: int) -> None:
    if is_of_family(settings.model, "pyramidnet") and (height % 4 or width % 4):
        raise InputError(f"PyramidNet's shortcuts need image sides that are multiples of 4, not {height}×{width}.")
    if min(height, width) < 8 and not settings.model_sha256:
        raise InputError(f"The models halve an image twice, so they need at least 8×8, not {height}×{width}.")
