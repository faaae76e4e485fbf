"""Readers for CIFAR and custom image datasets. Importing this package does not import NumPy."""

from pathlib import Path

from cifar_runs.common.errors import InputError, match_choice
from cifar_runs.data.dataset import Dataset
from cifar_runs.data.releases import RELEASES

__all__ = ["DATASETS", "Dataset", "load_dataset"]

DATASETS = ("cifar10", "cifar100", "synthetic", "custom")


def load_dataset(name: str, path: str | Path | None = None, image_size: int | None = None) -> Dataset:
    """Read a dataset into memory.

    Args:
        name: "cifar10", "cifar100", "synthetic" (generated), or "custom" for your own images.
        path: The archive, directory or file, in any supported format. Without it, CIFAR is downloaded once.
        image_size: Scale each image so that its shorter side has this length, and crop the central square.

    Returns:
        A `Dataset`.

    Raises:
        InputError: The name is unknown, or the data is missing, damaged or does not match `name`.

    >>> from cifar_runs.data import load_dataset
    >>> load_dataset("synthetic").train_images.shape
    (1024, 32, 32, 3)
    >>> load_dataset("synthetic", image_size=16).test_images.shape
    (256, 16, 16, 3)
    """
    from cifar_runs.data import cache, checks, sources, synthetic
    from cifar_runs.data.resizing import resize_dataset

    name = match_choice("dataset", name, DATASETS)
    if image_size is not None:
        checks.check_image_size(image_size)
    if name == "synthetic":
        if path is not None:
            raise InputError(
                "The synthetic dataset is generated and reads no files. "
                "Leave out --data, or name its content with --dataset cifar10, cifar100 or custom."
            )
        return resize_dataset(synthetic.generate_dataset(), image_size)
    if path is not None:
        return sources.load_from_path(Path(path), RELEASES.get(name), image_size)
    if name == "custom":
        raise InputError("--dataset custom needs --data with your image directories or npz file.")
    return resize_dataset(cache.load_release(RELEASES[name]), image_size)
