"""Planning and training one run from its options; shared by `mixfeat train` and `cifar_runs.train`."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cifar_runs.backends import load_backend, parse_framework_name
from cifar_runs.backends.devices import resolve_device
from cifar_runs.backends.kernels import validate_kernels
from cifar_runs.backends.shared.networks import preserve_global_generators
from cifar_runs.common.files import Record
from cifar_runs.data import Dataset, load_dataset
from cifar_runs.protocol.settings import Settings
from cifar_runs.storage.inputs import match_stored_hashes
from cifar_runs.training import loop
from cifar_runs.training.flipping import (
    KEEPS_FLIPS_NOTICE,
    enable_flips,
    get_unrecognized_data_notice,
    should_keep_flips,
)
from cifar_runs.training.loading import TrainedRun, build_trained_run
from cifar_runs.training.options import resolve_settings
from cifar_runs.training.tensorboard_log import TensorBoardLog


class PlannedRun(NamedTuple):
    """A run that is ready to start or resume. The fields are the first arguments of `loop.train`."""

    settings: Settings
    dataset: Dataset
    out: Path
    framework: str
    device: str
    kernels: str = "auto"

    @property
    def heading(self) -> str:
        settings, dataset = self.settings, self.dataset
        data = f"{dataset.name}{' (not the official set)' if get_unrecognized_data_notice(dataset) else ''}"
        backend = f"{self.framework} on {self.device}"
        return f"{settings.model}, {settings.method}, {data}, augment {settings.augment}, {backend}"

    def train(
        self,
        tensorboard: bool = False,
        on_step: Callable[[int, int], None] = lambda step, total: None,
        on_log: Callable[[list[Record]], None] = lambda log: None,
        on_notice: Callable[[str], None] = lambda text: None,
    ) -> list[Record]:
        """Call `loop.train` for this run. With `tensorboard`, also write the log as TensorBoard events."""
        if not tensorboard:
            return loop.train(*self, on_step, on_log, on_notice)
        with contextlib.closing(TensorBoardLog(self.out)) as writer:

            def on_log_with_tensorboard(log: list[Record]) -> None:
                on_log(log)
                writer.write_new_epochs(log)

            log = loop.train(*self, on_step, on_log_with_tensorboard, on_notice)
            writer.write_new_epochs(log)  # `on_log` is never called for an already finished run
        return log


def plan_run(
    framework: str,
    device: str,
    data: Path | None,
    out: Path | None,
    log_message: Callable[[str], None],
    kernels: str = "auto",
    **options: Any,
) -> PlannedRun:
    """The run that `options`, the keyword arguments of `resolve_settings`, start or resume. Writes nothing."""
    framework = parse_framework_name(framework)
    settings = resolve_settings(framework, **options)
    device = resolve_device(framework, device, settings.precision)
    kernels = validate_kernels(kernels, framework, device, settings)
    dataset = load_dataset(settings.dataset, data, settings.image_size)
    default_parent = Path("runs", framework)
    if options.get("augment") is None:
        if notice := get_unrecognized_data_notice(dataset):
            settings = replace(settings, augment="crop")
        if should_keep_flips([settings], [out or default_parent / enable_flips(settings).name]):
            settings, notice = enable_flips(settings), KEEPS_FLIPS_NOTICE
        if notice:
            log_message(notice)
    settings = match_stored_hashes(settings, framework, lambda stored: [out or default_parent / stored.name])
    return PlannedRun(settings, dataset, out or default_parent / settings.name, framework, device, kernels)


def format_epoch_record(record: Record, epochs: int) -> str:
    """Format one epoch's log record as a line of console output."""
    splits = [split for split in ("train", "validation", "test") if f"{split}_error" in record]
    return "  ".join(
        [
            f"epoch {record['epoch']}/{epochs}  lr {record['lr']:.3g}  train loss {record['train_loss']:.4f}",
            *(f"{split} error {record[f'{split}_error']:.2f}%" for split in splits),
            f"{record['seconds']:.1f} s",
        ]
    )


def train(
    *,
    framework: str = "torch",
    device: str = "auto",
    kernels: str = "auto",
    data: str | Path | None = None,
    out: str | Path | None = None,
    tensorboard: bool = False,
    quiet: bool = False,
    **options: Any,
) -> TrainedRun:
    """Train one model as `mixfeat train` does, or resume it. The global RNG states are preserved.

    Args:
        framework: "torch" or "chainer".
        device: "auto", "cpu", "cuda" or "cuda:N".
        kernels: "auto", "numba", "triton" or "torch".
        data: The data set's archive, directory or npz file. By default CIFAR is downloaded once.
        out: The run directory. By default it is under runs/, and named after the settings.
        tensorboard: Log to TensorBoard too.
        quiet: Print no line for each epoch.
        **options: Any other option of `mixfeat train`, such as `model`, `method`, `sigma` or `validation_size`.

    Returns:
        A `TrainedRun`, as `load_run` returns it for the finished run.

    Raises:
        InputError: An option, the data or a user's code is invalid, or `out` holds another run.
        Diverged: The loss became non-finite.

    >>> import cifar_runs
    >>> tiny = {"model": "resnet8", "dataset": "synthetic", "train_size": 16, "test_size": 16, "batch_size": 8}
    >>> run = cifar_runs.train(**tiny, method="mixfeat", sigma=0.1, epochs=2, quiet=True)
    >>> [record["epoch"] for record in run.log], run.settings.sigma
    ([1, 2], 0.1)
    """
    data_path, out_path = (None if path is None else Path(path).expanduser() for path in (data, out))
    with preserve_global_generators(load_backend(framework).Trainer.adapter):
        run = plan_run(framework, device, data_path, out_path, print, kernels, **options)

        def print_epoch(log: list[Record]) -> None:
            if not quiet:
                print(format_epoch_record(log[-1], run.settings.epochs))

        run.train(tensorboard, on_log=print_epoch, on_notice=print)
        return build_trained_run(run.out, run.framework, run.device, run.settings.files, lambda: run.dataset)
