"""Loading a stored run as a model for inference."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from cifar_runs.backends import load_backend, parse_framework_name
from cifar_runs.backends.devices import resolve_device
from cifar_runs.backends.shared.networks import build_network, get_user_model, preserve_global_generators
from cifar_runs.backends.shared.user_state import set_extra_state
from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record
from cifar_runs.data import Dataset, load_dataset
from cifar_runs.data.model_inputs import prepare_images
from cifar_runs.protocol.batches import Batches, normalize_images
from cifar_runs.protocol.settings import Settings, UserFiles, parse_stored_settings
from cifar_runs.storage.checkpoints import drop_optimizer_state
from cifar_runs.storage.inputs import find_user_files, get_recorded_path
from cifar_runs.storage.run_directory import Checkpoint, RunDirectory
from cifar_runs.training.class_names import describe_name_mismatch, read_class_names
from cifar_runs.user.code import wrap_user_errors


@dataclass(frozen=True)
class TrainedRun:
    """A run's model at its last checkpoint, with its preprocessing. `train` and `load_run` return one.

    Attributes:
        path: The run directory.
        settings: The training settings, such as `settings.method` and `settings.sigma`.
        epoch: The number of completed epochs, less than `settings.epochs` if the run is unfinished.
        classes: The number of classes.
        class_names: The name of each class in label order, or None if the run has no record of them.
        mean: What is subtracted from each channel, on the scale of 0 to 255.
        std: What each channel is then divided by, on the same scale.
        device: The model's device: "cpu" or "cuda:N".
        log: A dict for each epoch, with keys such as "train_loss" and "test_error".
        model: The framework's module. Its input is the output of `preprocess`.

    >>> import cifar_runs
    >>> tiny = {"model": "resnet8", "dataset": "synthetic", "train_size": 16, "test_size": 16, "batch_size": 8}
    >>> run = cifar_runs.train(**tiny, epochs=1, quiet=True)
    >>> from cifar_runs.data import load_dataset
    >>> images = load_dataset("synthetic").test_images[:5]
    >>> run(images).shape, run.predict(images).shape
    ((5, 10), (5,))
    >>> tuple(run.model(run.preprocess(images)).shape)
    (5, 10)
    """

    path: Path
    settings: Settings
    epoch: int
    classes: int
    class_names: tuple[str, ...] | None
    mean: np.ndarray
    std: np.ndarray
    device: str
    log: list[Record] = field(repr=False)
    model: Any = field(repr=False)
    _network: Any = field(repr=False)
    _adapter: ModuleType = field(repr=False)

    def preprocess(self, images: Any) -> Any:
        """Resize, crop and normalise images as the training images were.

        Args:
            images: RGB images as uint8, of shape (N, H, W, 3), or a list of (H, W, 3) arrays, Pillow images or paths
                of image files. Their sizes may differ if the run has an `image_size`.

        Returns:
            (images - mean) / std as the framework's tensor of shape (N, 3, H, W), on the model's device.
        """
        pixels = prepare_images(images, self.settings.image_size)
        return self._adapter.as_input(normalize_images(pixels, np.array([self.mean, self.std])), self.device)

    def __call__(self, images: Any) -> np.ndarray:
        """Run the model at inference, a batch at a time.

        Args:
            images: As for `preprocess`.

        Returns:
            The logits, as a NumPy array of shape (N, classes).
        """
        images, batch_size = prepare_images(images, self.settings.image_size), self.settings.batch_size
        batches = (self.preprocess(images[start : start + batch_size]) for start in range(0, len(images), batch_size))
        return np.concatenate([self._adapter.run_inference(self._network, x) for x in batches])

    def predict(self, images: Any) -> np.ndarray:
        """Classify images.

        Args:
            images: As for `preprocess`.

        Returns:
            The predicted label of each image, as a NumPy array of shape (N,).
        """
        return self(images).argmax(1)


def load_run(
    path: str | Path,
    framework: str | None = None,
    device: str = "cpu",
    *,
    data: str | Path | None = None,
    model: str | None = None,
    method: str | None = None,
) -> TrainedRun:
    """The model of a run, finished or not, with its preprocessing.

    Args:
        path: The run directory.
        framework: "torch" or "chainer". By default the one that trained it last.
        device: "cpu", "auto", "cuda" or "cuda:N".
        data: The training data. A run of release 0.1.0 needs it for its preprocessing, and a run of 0.1.0 or 0.2.0
            takes its class names from it.
        model: The `file.py:Name` of a user's model, if that file has been edited or moved since.
        method: The same for a user's method.

    Returns:
        A `TrainedRun` with the weights of the last checkpoint.

    Raises:
        InputError: The directory is corrupt or holds no trained model, or the run's code or data is not found.

    >>> import cifar_runs
    >>> tiny = {"model": "resnet8", "dataset": "synthetic", "train_size": 16, "test_size": 16, "batch_size": 8}
    >>> trained = cifar_runs.train(**tiny, epochs=1, out="runs/first", quiet=True)
    >>> cifar_runs.load_run("runs/first").log == trained.log
    True
    """
    directory = Path(path).expanduser()
    config, settings = read_config_and_settings(directory)
    framework = select_framework(config, framework)
    device = resolve_device(framework, device, "fp32")
    with preserve_global_generators(load_backend(framework).Trainer.adapter):
        files = find_user_files(directory, settings, model, method)
        get_dataset = functools.cache(lambda: load_training_data(directory, config, data, "data="))
        run = build_trained_run(directory, framework, device, files, get_dataset)
    if data is not None and (class_names := get_dataset().class_names):
        return replace(run, class_names=class_names)
    return run


def build_trained_run(
    path: Path, framework: str, device: str, files: UserFiles, get_dataset: Callable[[], Dataset]
) -> TrainedRun:
    """Build the model and load its checkpoint. `get_dataset` is called only if the run stored no statistics."""
    directory = RunDirectory(path)
    adapter = load_backend(framework).Trainer.adapter
    config, settings = read_config_and_settings(path)
    settings = replace(settings, files=files)
    checkpoint = read_trained_checkpoint(directory)
    statistics = get_normalization_statistics(directory, config, get_dataset)
    classes = config["data"]["classes"]
    with wrap_user_errors(f"{settings.model} with {settings.method} could not be built in {framework}", files.codes):
        network = build_network(adapter, settings, classes, config["data"].get("image_size", ()), device, checked=False)
    try:
        weights = drop_optimizer_state(checkpoint.state)
        adapter.mirror.set_state(network, set_extra_state(adapter, network, weights))
    except ValueError as error:
        raise directory.make_checkpoint_error(f"is not of this run: {error}") from None
    adapter.prepare_for_inference(network)
    model = get_user_model(network) if files.model else network
    log = directory.read_log()[: checkpoint.epoch]
    mean, std = statistics
    names = read_class_names(config)
    return TrainedRun(path, settings, checkpoint.epoch, classes, names, mean, std, device, log, model, network, adapter)


def read_config_and_settings(path: Path) -> tuple[Record, Settings]:
    """A run's config and its settings."""
    if not path.is_dir():
        raise InputError(f"{path} is not a run directory.")
    if (config := RunDirectory(path).read_config()) is None:
        nested_config = next(path.rglob("config.json"), None)
        hint = f" Name one run, such as {nested_config.parent}." if nested_config else ""
        raise InputError(f"{path} holds no run: it has no config.json.{hint}")
    if type(config["data"].get("classes")) is not int:
        raise InputError(f"`data.classes` in {RunDirectory(path).config_path} must be an integer.")
    return config, parse_stored_settings(config["settings"])


def select_framework(config: Record, requested: str | None) -> str:
    """`requested`, or by default the framework that last trained the run."""
    return parse_framework_name(requested or str(config["environments"][-1]["framework"]))


def read_trained_checkpoint(directory: RunDirectory) -> Checkpoint:
    """The run's checkpoint. Raises InputError unless it holds at least one epoch of training."""
    if not directory.checkpoint_path.exists():
        raise InputError(f"{directory.path} has no {directory.checkpoint_path.name}, so its weights cannot be loaded.")
    if not (checkpoint := directory.read_checkpoint()).epoch:
        raise InputError(f"{directory.path} has no trained weights: it stopped before its first checkpoint.")
    return checkpoint


def load_training_data(path: Path, config: Record, data_path: str | Path | None, option_prefix: str) -> Dataset:
    """The run's training data, from `data_path`, the recorded path or the download cache.

    Raises:
        InputError: The data is not found or differs. The message suggests `option_prefix`, such as "--data ".
    """
    name = config["settings"]["dataset"]
    advice = f"Give the data that {path} was trained on: {option_prefix}PATH"
    location = Path(data_path) if data_path else get_recorded_path(path, "data")
    if location is None and name != "synthetic" and not config["data"].get("official"):
        raise InputError(advice)
    dataset = load_dataset(name, location, config["settings"]["image_size"])
    subject = location or "The official download"
    if dataset.digest != config["data"]["sha256"]:
        raise InputError(f"{subject} has other images or labels, or another order. {advice}")
    if mismatch := describe_name_mismatch(config, dataset):
        raise InputError(f"{subject} has other class names: {mismatch}. {advice}")
    return dataset


def get_normalization_statistics(
    directory: RunDirectory, config: Record, get_dataset: Callable[[], Dataset]
) -> np.ndarray:
    """The per-channel mean and standard deviation that the run normalised images with, of shape (2, 3)."""
    settings = parse_stored_settings(config["settings"])
    if "statistics" not in config["data"]:
        return Batches(settings, get_dataset()).statistics
    try:
        return np.array(config["data"]["statistics"], settings.dtype).reshape(2, 3)
    except (TypeError, ValueError):
        raise InputError(f"`data.statistics` in {directory.config_path} must be two rows of three numbers.") from None
