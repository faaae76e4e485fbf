"""The tasks of local and Dask workers. Importing this loads no NumPy, so a worker can first set its thread count."""

import contextlib
import errno
import functools
import gc
import json
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cifar_runs.backends.devices import resolve_device
from cifar_runs.backends.kernels import validate_kernels
from cifar_runs.common.errors import InputError
from cifar_runs.common.process import configure_malloc
from cifar_runs.data import Dataset, load_dataset
from cifar_runs.protocol.settings import Settings
from cifar_runs.storage.run_directory import RunDirectory, RunLockedError
from cifar_runs.sweep.records import FAILURE_FILENAME, SWEEPS_DIRECTORY, get_run_path
from cifar_runs.training.tensorboard_log import require_tensorboard


@dataclass(frozen=True)
class SweepConfig:
    """The configuration that all runs of a sweep share. The paths are absolute."""

    output_directory: Path
    framework: str
    data: Path | None = None
    tensorboard: bool = False
    kernels: str = "auto"

    def get_run_path(self, settings: Settings) -> Path:
        return get_run_path(self.output_directory, self.framework, settings)


@dataclass(frozen=True)
class Job:
    """One run of a sweep. With `correlation`, its feature correlation is measured at the end."""

    settings: Settings
    correlation: bool = False
    runs_per_device: int = 1  # the maximum number of concurrent runs on its device, this one included


class Outcome(NamedTuple):
    """The result of a task. The type of `value` depends on the task."""

    state: Literal["finished", "diverged", "failed", "busy", "lost", "disk full"]
    message: str = ""
    traceback: str = ""
    value: Any = None


class WorkerContext(NamedTuple):
    """The information that a worker passes to each task."""

    device: str
    is_sweep_active: Callable[[], bool] = lambda: True  # False once the submitting sweep has exited


Task = Callable[[WorkerContext], Outcome]


def execute_task(task: Task, context: WorkerContext) -> Outcome:
    """Run `task`, and convert any exception into a picklable `Outcome`."""
    try:
        configure_malloc()
        return task(context)
    except RunLockedError as error:
        return Outcome("busy", str(error))
    except InputError as error:
        return Outcome("failed", str(error))
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return Outcome("disk full", str(error))
        return Outcome("failed", f"{type(error).__name__}: {error}", traceback.format_exc())
    finally:
        _release_gpu_memory()


def run_device_check(setup: SweepConfig, sample_settings: list[Settings], context: WorkerContext) -> Outcome:
    """Check what every run needs: the output directory, the device, the data, a user's code, and parity."""
    from cifar_runs.protocol.batches import Batches
    from cifar_runs.training.preflight import run_preflight
    from parity_tests.suite import check_device

    if not (setup.output_directory / SWEEPS_DIRECTORY).is_dir():
        raise InputError(
            f"This worker cannot access {setup.output_directory}. It must share that directory with this command."
        )
    _load_cached_dataset.cache_clear()  # a Dask worker outlives a sweep, and the files may have changed since
    digests = {}
    for settings in sample_settings:
        device = resolve_device(setup.framework, context.device, settings.precision)
        validate_kernels(setup.kernels, setup.framework, device, settings)
        dataset = get_dataset(setup, settings)
        run_preflight(settings, Batches(settings, dataset), setup.framework, device, setup.kernels)
        digests[settings.dataset] = dataset.digest
    if setup.tensorboard:
        require_tensorboard()
    report = check_device(device)
    check_result = {"device": device, "digests": digests, "report": json.loads(report.to_json())}
    return Outcome("finished", report.explain(), value=check_result)


def train_job(setup: SweepConfig, job: Job, digests: dict[str, str], context: WorkerContext) -> Outcome:
    """Train one run to completion. The outcome's value is the last test error."""
    from cifar_runs.training.loop import Diverged
    from cifar_runs.training.single_run import PlannedRun

    run_directory, dataset = setup.get_run_path(job.settings), get_dataset(setup, job.settings)
    if dataset.digest != digests[job.settings.dataset]:  # a worker that starts later reads the files again
        raise InputError(f"The images or labels in {setup.data or 'the cache'} have changed since the sweep began.")

    def on_step(completed_steps: int, total_steps: int) -> None:
        if not context.is_sweep_active():
            raise InputError("The sweep has stopped.")

    run = PlannedRun(job.settings, dataset, run_directory, setup.framework, context.device, setup.kernels)
    (run_directory / FAILURE_FILENAME).unlink(missing_ok=True)
    try:
        log = run.train(setup.tensorboard, on_step)
    except Diverged as error:
        return Outcome("diverged", str(error))
    if job.correlation:
        from cifar_runs.analyses.correlation import measure_run

        with RunDirectory(run_directory).lock_for_writing():
            measure_run(run_directory, dataset)
    return Outcome("finished", value=log[-1]["test_error"])


def get_dataset(setup: SweepConfig, settings: Settings) -> Dataset:
    path = None if settings.dataset == "synthetic" else setup.data
    return _load_cached_dataset(settings.dataset, path, settings.image_size)


@functools.lru_cache(maxsize=4)
def _load_cached_dataset(name: str, path: Path | None, image_size: int | None) -> Dataset:
    return load_dataset(name, path, image_size)


def _release_gpu_memory() -> None:
    """Free cached GPU memory, so that an idle worker leaves it to the other runs on that GPU."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        gc.collect()
        with contextlib.suppress(RuntimeError):  # a device error has already been reported by the run
            torch.cuda.empty_cache()
    if cupy and cupy.is_available():
        gc.collect()
        with contextlib.suppress(RuntimeError):
            cupy.get_default_memory_pool().free_all_blocks()
