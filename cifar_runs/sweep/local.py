"""Workers as local subprocesses, which need no server.

They always exit with the command. It kills them when it closes the pool; if that is interrupted, Python terminates them
at exit, since they are daemons; and if the command is killed, each detects its parent's exit. The pools of loky and
pebble lack that last step, and their semaphores are reported as leaked after every kill.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
from collections.abc import Iterator
from typing import Any

from cifar_runs.backends import load_backend
from cifar_runs.backends.devices import list_usable_gpus, resolve_device
from cifar_runs.common.process import terminate_with_parent
from cifar_runs.protocol.settings import Settings
from cifar_runs.sweep.driver import Worker
from cifar_runs.sweep.tasks import Outcome, Task, WorkerContext, execute_task

SMALL_RUNS_PER_GPU = 4


def list_local_devices(framework: str, device: str, precision: str) -> list[str]:
    """Return all GPUs, unless `device` names one or the CPU."""
    resolved_device = resolve_device(framework, device, precision)
    if resolved_device == "cpu" or ":" in device:
        return [resolved_device]
    return list_usable_gpus(framework)


def choose_runs_per_gpu(settings: Settings, framework: str) -> int:
    """Shallow, narrow networks leave most of a GPU idle, so they share it. Larger ones need all its memory."""
    if settings.model_sha256:  # a user's model, whose size is unknown
        return 1
    model = load_backend(framework).mirror.parse_model(settings.model)
    is_small = model.family in ("resnet", "wrn", "cnn") and model.blocks * (model.width or 1) <= 9
    return SMALL_RUNS_PER_GPU if is_small and settings.batch_size <= 256 else 1


class LocalWorker:
    """A subprocess that starts with the first task and is reused, so that imports and data are loaded once."""

    def __init__(self, device: str, thread_count: int | None) -> None:
        self.device, self.thread_count = device, thread_count
        self.process: Any = None
        self.is_busy = False

    def start_task(self, task: Task) -> None:
        if self.process is None or not self.process.is_alive():
            self.reset_process()
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self.connection, child_connection = context.Pipe()
            process = context.Process(
                target=_serve_tasks, args=(child_connection, self.device, self.thread_count), daemon=True
            )
            process.start()
            self.process = process
            child_connection.close()
        with contextlib.suppress(OSError):  # `poll_outcome` reports the lost worker
            self.connection.send(task)
        self.is_busy = True

    def poll_outcome(self) -> Outcome | None:
        try:
            if not self.connection.poll() and self.process.is_alive():
                return None
            self.is_busy = False
            if self.connection.poll():
                return self.connection.recv()
        except (EOFError, OSError):
            self.is_busy = False
        self.process.join(5)
        exit_code = self.process.exitcode or 0
        return Outcome("lost", f"killed by signal {-exit_code}" if exit_code < 0 else f"exit status {exit_code}")

    def reset_process(self) -> bool:
        """Kill the process; the next task starts a new one. Runs are safe to kill, so no shutdown is needed."""
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.process = None
        return True


class LocalPool:
    def __init__(self, devices: list[str], runs_per_device: int) -> None:
        cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        worker_count = len(devices) * runs_per_device
        # A single worker keeps the libraries' default thread count, as `mixfeat train` does.
        thread_count = max(1, cpu_count // worker_count) if worker_count > 1 else None
        self.members = [LocalWorker(device, thread_count) for _ in range(runs_per_device) for device in devices]

    def list_workers(self) -> list[Worker]:
        return list(self.members)

    def wait_for_task(self) -> None:
        multiprocessing.connection.wait([worker.connection for worker in self.members if worker.is_busy], 0.5)


@contextlib.contextmanager
def open_local_pool(devices: list[str], runs_per_device: int) -> Iterator[LocalPool]:
    """Create `runs_per_device` workers for each device, and kill their processes on exit."""
    pool = LocalPool(devices, runs_per_device)
    try:
        yield pool
    finally:
        for worker in pool.members:
            worker.reset_process()


def _serve_tasks(connection: multiprocessing.connection.Connection, device: str, thread_count: int | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    terminate_with_parent()
    if thread_count:
        os.environ.setdefault("OMP_NUM_THREADS", str(thread_count))  # PyTorch, OpenBLAS and MKL all read it
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send(execute_task(connection.recv(), WorkerContext(device)))
