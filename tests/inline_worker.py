"""A sweep's worker that runs its tasks in the test's own process, and so imports nothing again."""

import contextlib

from cifar_runs.sweep import reproduce
from cifar_runs.sweep.tasks import WorkerContext, execute_task
from parity_tests import Check, Report


class InlineWorker:
    def __init__(self, device="cpu"):
        self.device = device

    def start_task(self, task):
        self.result = execute_task(task, WorkerContext("cpu"))

    def poll_outcome(self):
        return self.result

    def reset_process(self):
        return True


class InlinePool:
    def __init__(self, *members):
        self.members = list(members)

    def list_workers(self):
        return list(self.members)

    def wait_for_task(self):
        pass


def open_inline_pool(*_):
    return contextlib.nullcontext(InlinePool(InlineWorker()))


def install_in_process_worker(monkeypatch, status="agrees"):
    """Make sweeps train in this process, with a stub parity check that gives `status`. Returns the checked devices."""
    checked_devices = []

    def check_device(device):
        checked_devices.append(device)
        return Report("port", "a stand-in", [Check("mix", status, 1, detail="element 3 is off")])

    monkeypatch.setattr("parity_tests.suite.check_device", check_device)
    monkeypatch.setattr("cifar_runs.sweep.tasks.configure_malloc", lambda: None)
    monkeypatch.setattr(reproduce, "open_pool", open_inline_pool)
    return checked_devices
