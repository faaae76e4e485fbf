"""The scheduling loop of a sweep, shared by local and Dask workers."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from cifar_runs.common.errors import InputError
from cifar_runs.protocol.settings import Settings
from cifar_runs.storage.run_directory import RunDirectory, RunLockedError
from cifar_runs.sweep import tasks
from cifar_runs.sweep.records import write_failure
from cifar_runs.sweep.status import read_run
from cifar_runs.sweep.tasks import Job, Outcome, SweepConfig, Task

_MAX_WORKER_LOSSES = 3  # for one run at the same epoch, or in consecutive device checks
_BUSY_RETRY_SECONDS = 2.0


class Worker(Protocol):
    """Executes one task at a time."""

    device: str  # workers with equal values share hardware

    def start_task(self, task: Task) -> None: ...

    def poll_outcome(self) -> Outcome | None:
        """Return the task's outcome, or None while it is running."""

    def reset_process(self) -> bool:
        """Use a new process for the next task. Returns False if this worker cannot."""


class Pool(Protocol):
    """The workers that a sweep may use."""

    def list_workers(self) -> list[Worker]:
        """Return the current workers. They may join and leave during a sweep."""

    def wait_for_task(self) -> None:
        """Return within a second, or sooner if a task may have ended."""


class Progress(Protocol):
    """Receives the driver's progress events."""

    def print_message(self, text: str) -> None: ...

    def on_job_end(self, job: Job, outcome: Outcome) -> None: ...

    def update_active_jobs(self, jobs: list[Job]) -> None: ...


class Driver:
    """Assigns jobs to workers until each has finished, diverged or failed.

    A device gets no job until `validate_check` has accepted the outcome of its device check. That callback raises to
    stop the sweep, or returns the data sets' digests, which every run on the device must match.
    """

    def __init__(
        self,
        setup: SweepConfig,
        sample_settings: list[Settings],
        validate_check: Callable[[str, Outcome], dict[str, str]],
        progress: Progress,
    ) -> None:
        self.setup = setup
        self.sample_settings = sample_settings
        self.validate_check = validate_check
        self.progress = progress
        self.queue: list[Job] = []
        self.active_jobs: dict[Worker, Job | None] = {}  # None stands for the device check
        self.digests_by_device: dict[str, dict[str, str]] = {}  # only devices that passed the check
        self.retry_times: dict[Job, float] = {}
        self.worker_loss_counts: Counter[object] = Counter()

    def check_devices(self, pool: Pool) -> None:
        """Wait for at least one worker, and run the device check on every device in `pool`."""
        while True:
            workers = pool.list_workers()
            if workers and not self.active_jobs and all(worker.device in self.digests_by_device for worker in workers):
                return
            self._dispatch_and_collect(pool, workers)

    def run_jobs(self, pool: Pool, jobs: list[Job]) -> None:
        self.queue = list(jobs)
        while self.queue or any(self.active_jobs.values()):
            self._dispatch_and_collect(pool, pool.list_workers())
            self.progress.update_active_jobs([job for job in self.active_jobs.values() if job])

    def _dispatch_and_collect(self, pool: Pool, workers: list[Worker]) -> None:
        for worker in workers:
            if worker not in self.active_jobs:
                self._assign_task(worker)
        pool.wait_for_task()
        for worker, job in list(self.active_jobs.items()):
            if outcome := worker.poll_outcome():
                del self.active_jobs[worker]
                if job:
                    self._handle_run_outcome(worker, job, outcome)
                else:
                    self._handle_check_outcome(worker, outcome)

    def _assign_task(self, worker: Worker) -> None:
        device_jobs = [job for other, job in self.active_jobs.items() if other.device == worker.device]
        if worker.device not in self.digests_by_device:
            if not device_jobs:
                self.active_jobs[worker] = None
                worker.start_task(functools.partial(tasks.run_device_check, self.setup, self.sample_settings))
            return
        if any(job and job.runs_per_device <= len(device_jobs) for job in device_jobs):
            return
        now = time.monotonic()
        for index, job in enumerate(self.queue):
            if len(device_jobs) < job.runs_per_device and self.retry_times.get(job, 0) <= now:
                self.active_jobs[worker] = self.queue.pop(index)
                digests = self.digests_by_device[worker.device]
                worker.start_task(functools.partial(tasks.train_job, self.setup, job, digests))
                return

    def _handle_check_outcome(self, worker: Worker, outcome: Outcome) -> None:
        if outcome.state == "finished":
            self.digests_by_device[worker.device] = self.validate_check(worker.device, outcome)
            self.worker_loss_counts["device check"] = 0
        elif outcome.state != "lost":
            raise InputError(f"The device check on {worker.device} failed. {outcome.traceback or outcome.message}")
        elif self._record_worker_loss("device check"):
            raise InputError(
                f"Workers repeatedly died in the device check, most recently on {worker.device}: {outcome.message}"
            )

    def _handle_run_outcome(self, worker: Worker, job: Job, outcome: Outcome) -> None:
        run_directory = self.setup.get_run_path(job.settings)
        if outcome.state == "disk full":
            raise InputError(f"The disk is full ({outcome.message}). Free some space, and rerun the command to resume.")
        if outcome.state == "busy":
            if job not in self.retry_times:
                self.progress.print_message(f"{outcome.message} This sweep will retry it later.")
            self.retry_times[job] = time.monotonic() + _BUSY_RETRY_SECONDS
            self.queue.append(job)
            return
        if outcome.state == "lost":
            if not self._record_worker_loss((job, read_run(run_directory).epochs)):
                self.progress.print_message(
                    f"Lost the worker of {run_directory.name} ({outcome.message}). Another worker will resume it."
                )
                self.queue.insert(0, job)
                return
            outcome = Outcome(
                "failed", f"Its worker died {_MAX_WORKER_LOSSES} times at the same epoch ({outcome.message})."
            )
        if outcome.state == "failed":
            with contextlib.suppress(RunLockedError), RunDirectory(run_directory).lock_for_writing():
                write_failure(run_directory, outcome.message, outcome.traceback)
            # A CUDA error leaves its process unusable, so every later run in that process would fail.
            if outcome.traceback and not worker.reset_process():
                self.digests_by_device.pop(worker.device, None)
        self.progress.on_job_end(job, outcome)

    def _record_worker_loss(self, key: object) -> bool:
        """Count a lost worker under `key`, and return whether the limit is reached."""
        self.worker_loss_counts[key] += 1
        return self.worker_loss_counts[key] >= _MAX_WORKER_LOSSES
