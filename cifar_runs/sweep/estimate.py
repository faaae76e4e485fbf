"""`--dry-run`: lists the runs, and estimates their time from a few measured steps. It writes and downloads nothing."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from cifar_runs.backends import load_backend
from cifar_runs.backends.kernels import validate_kernels
from cifar_runs.common.errors import InputError
from cifar_runs.data import Dataset
from cifar_runs.data.releases import IMAGE_SIZE, RELEASES
from cifar_runs.experiments.cells import CIFAR_SIZES
from cifar_runs.protocol.settings import Settings
from cifar_runs.sweep.local import LocalPool, open_local_pool
from cifar_runs.sweep.reproduce import Workload
from cifar_runs.sweep.tasks import Job, Outcome, SweepConfig, WorkerContext, get_dataset

_MIN_TIMED_SECONDS = 0.4  # of steps, for each kind of run; at least one step is timed


class RunSpeed(NamedTuple):
    """Timings from a few steps of one kind of run."""

    setup_seconds: float  # to build the model, and on a GPU to capture its step
    train_seconds_per_image: float
    test_seconds_per_image: float
    train_size: int  # of the full data set
    test_size: int

    def estimate_remaining_seconds(self, settings: Settings, epochs_done: int) -> float:
        epochs = settings.epochs - epochs_done
        evaluation_count = math.ceil(epochs / settings.eval_every)
        validation_size = settings.validation_size or 0
        training_seconds = (
            epochs * (settings.train_size or self.train_size - validation_size) * self.train_seconds_per_image
        )
        images_per_evaluation = (settings.test_size or self.test_size) + validation_size
        return (
            self.setup_seconds
            + training_seconds
            + evaluation_count * images_per_evaluation * self.test_seconds_per_image
        )


def print_dry_run(workload: Workload, print_message: Callable[[str], None]) -> None:
    """Print each run's state and remaining time, and the total."""
    pending, speeds, seconds = set(workload.pending), {}, []
    with open_local_pool(workload.devices, workload.runs_per_device) as pool:
        for job, run in workload.runs.items():
            settings, remaining = job.settings, ""
            if job in pending:
                key = _get_speed_key(settings)
                if key not in speeds:
                    speeds[key] = _measure_in_worker(pool, workload.setup, job)
                seconds.append(speeds[key].estimate_remaining_seconds(settings, run.epochs))
                remaining = f", about {format_duration(seconds[-1])}"
            print_message(f"{settings.name}  {_format_options(settings)}: {run.state}{remaining}")
    on_cpu = workload.devices == ["cpu"]
    concurrency = workload.runs_per_device if on_cpu else len(workload.devices)
    total = max(sum(seconds) / concurrency, *seconds) if seconds else 0
    concurrency_note = (
        f"{concurrency} at a time on the CPU"
        if on_cpu
        else f"on {concurrency} GPU, with no gain assumed from sharing one"
    )
    counts = f"{len(pending):,} of {len(workload.runs):,} runs to do"
    print_message(f"{counts}: about {format_duration(total)} on this machine, {concurrency_note}.")


def format_duration(seconds: float) -> str:
    """Format a duration in a suitable unit, such as "3.5 hours"."""
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return (
                f"{seconds / unit_seconds:,.1f} {unit}"
                if seconds < 10 * unit_seconds
                else f"{seconds / unit_seconds:,.0f} {unit}"
            )
    return f"{seconds:.0f} seconds" if seconds >= 10 else f"{seconds:.1f} seconds"


def measure_speed(setup: SweepConfig, settings: Settings, context: WorkerContext) -> Outcome:
    """Time a few training steps and an evaluation. The outcome's value is a `RunSpeed`."""
    import numpy as np

    from cifar_runs.protocol.batches import Batches
    from cifar_runs.training.preflight import run_preflight

    batch_size = settings.batch_size
    if settings.dataset in RELEASES:  # random images of CIFAR's shape take the same time, with no download
        classes, rng = RELEASES[settings.dataset].classes, np.random.default_rng(0)
        image_size = settings.image_size or IMAGE_SIZE
        images, labels = (
            rng.integers(256, size=(batch_size, image_size, image_size, 3), dtype=np.uint8),
            np.arange(batch_size) % classes,
        )
        dataset = Dataset(settings.dataset, images, labels, images, labels, classes, "", False)
        sizes = CIFAR_SIZES["train_size"], CIFAR_SIZES["test_size"]
    else:
        dataset = get_dataset(setup, settings)
        sizes = len(dataset.train_labels), len(dataset.test_labels)
    test_size = min(batch_size, len(dataset.test_labels))
    settings = replace(settings, train_size=None, validation_size=None, test_size=test_size)
    kernels = validate_kernels(setup.kernels, setup.framework, context.device, settings)
    trainer_class, batches = load_backend(setup.framework).Trainer, Batches(settings, dataset)
    run_preflight(settings, batches, setup.framework, context.device)
    start_time = time.perf_counter()
    trainer = trainer_class(settings, batches, context.device, kernels)
    setup_seconds = time.perf_counter() - start_time
    steps_per_sample = 1 if context.device == "cpu" else 10

    def run_steps() -> None:
        for step in range(steps_per_sample):
            trainer.train_step(step, 0.0)
        trainer.pop_totals()  # waits for the device

    train_seconds_per_image = _measure_median_seconds(run_steps) / steps_per_sample / batch_size
    test_seconds_per_image = _measure_median_seconds(trainer.evaluate_split) / test_size
    return Outcome("finished", value=RunSpeed(setup_seconds, train_seconds_per_image, test_seconds_per_image, *sizes))


def _get_speed_key(settings: Settings) -> tuple[object, ...]:
    """Return a key that is equal for runs with equal step times. CIFAR-10 and CIFAR-100 have the same image size."""
    names: tuple[str, ...] = (
        "model",
        "model_sha256",
        "method",
        "method_sha256",
        "location",
        "protocol",
        "batch_size",
        "precision",
    )
    names += ("mixup_sha256", "model_options", "method_options")
    dataset_kind = "cifar" if settings.dataset in RELEASES else settings.dataset
    return dataset_kind, settings.image_size, *(getattr(settings, name) for name in names)


def _measure_median_seconds(function: Callable[[], object]) -> float:
    """Time `function` after one warm-up call, which allocates memory."""
    function()
    times: list[float] = []
    while sum(times) < _MIN_TIMED_SECONDS and len(times) < 5:
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def _measure_in_worker(pool: LocalPool, setup: SweepConfig, job: Job) -> RunSpeed:
    """Measure in a worker process, which has the thread count of a real run."""
    worker = pool.members[0]
    worker.start_task(functools.partial(measure_speed, setup, job.settings))
    while (outcome := worker.poll_outcome()) is None:
        pool.wait_for_task()
    if outcome.state != "finished":
        raise InputError(f"A step of {job.settings.name} could not be measured: {outcome.message}")
    return outcome.value


def _format_options(settings: Settings) -> str:
    """Format the settings that the run directory's name does not show."""
    names = ["sigma", "alpha", "location", "label_noise", "train_size", "validation_size", "epochs", "augment"]
    names += [name for name in ("image_size", "normalization") if name in settings.identity]
    return " ".join(f"{name.replace('_', '-')}={value}" for name in names if (value := getattr(settings, name)))
