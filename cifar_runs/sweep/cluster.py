"""Workers of a Dask scheduler. Each task is pinned to its worker, so that none runs on an unchecked device."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from cifar_runs.common.errors import InputError
from cifar_runs.sweep.driver import Worker
from cifar_runs.sweep.tasks import Outcome, Task, WorkerContext, execute_task
from cifar_runs.sweep.threads import (
    CpuAllocation,
    choose_thread_count,
    count_sharing_workers,
    get_cpu_allocation,
    set_thread_count,
)

_TASK_LOCK = threading.Lock()  # the frameworks have process-wide state, and a worker may have several threads


class DaskWorker:
    def __init__(self, pool: "DaskPool", address: str) -> None:
        self.pool, self.device = pool, address

    def start_task(self, task: Task) -> None:
        sharing_worker_count = self.pool.count_sharing_workers(self.device)
        self.future = self.pool.client.submit(
            _execute_on_worker,
            task,
            self.pool.requested_device,
            sharing_worker_count,
            workers=[self.device],
            pure=False,
        )
        self.future.add_done_callback(lambda future: self.pool.task_done_event.set())

    def poll_outcome(self) -> Outcome | None:
        from distributed import KilledWorker

        if self.device in self.pool.members:
            if not self.future.done():
                return None
            try:
                return self.future.result(timeout=30)
            except (KilledWorker, TimeoutError):
                pass
            except Exception as error:
                if not self.future.cancelled():  # such as a worker on which this package is not installed
                    return Outcome("failed", f"{type(error).__name__}: {error}")
        self.future.cancel()
        return Outcome("lost", f"{self.device} left the cluster")

    def reset_process(self) -> bool:
        return False


class DaskPool:
    def __init__(self, client: Any, device: str, print_message: Callable[[str], None]) -> None:
        self.client, self.requested_device, self.print_message = client, device, print_message
        self.members: dict[str, Worker] = {}
        self.cpu_allocations: dict[str, CpuAllocation] = {}
        self.task_done_event = threading.Event()
        self.has_reported_waiting = False

    def list_workers(self) -> list[Worker]:
        try:
            addresses = self.client.nthreads()
            if new_addresses := list(addresses.keys() - self.members.keys()):
                # A worker that cannot answer cannot run a task either, and its task reports the cause.
                self.cpu_allocations |= self.client.run(get_cpu_allocation, workers=new_addresses, on_error="ignore")
        except (OSError, RuntimeError, AttributeError) as error:  # AttributeError: `client.scheduler` is None
            raise InputError(f"Lost the Dask scheduler ({error}). Rerun the command to resume.") from None
        self.members = {address: self.members.get(address) or DaskWorker(self, address) for address in addresses}
        if not addresses and not self.has_reported_waiting:
            self.print_message("Waiting for a worker to join the scheduler.")
        self.has_reported_waiting = not addresses
        return list(self.members.values())

    def count_sharing_workers(self, address: str) -> int:
        """Count the current workers that share CPUs with the one at `address`, itself included."""
        allocations = {member: self.cpu_allocations[member] for member in self.members.keys() & self.cpu_allocations}
        return count_sharing_workers(allocations[address], allocations.values()) if address in allocations else 1

    def wait_for_task(self) -> None:
        self.task_done_event.wait(0.5)
        self.task_done_event.clear()


@contextlib.contextmanager
def open_dask_pool(address: str, device: str, print_message: Callable[[str], None]) -> Iterator[DaskPool]:
    """Connect to the scheduler at `address`, and disconnect on exit."""
    try:
        from distributed import Client
    except ModuleNotFoundError:
        raise InputError(
            "--scheduler needs Dask, the extra `dask`: python -m pip install distributed threadpoolctl"
        ) from None
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        yield DaskPool(client, device, print_message)


def _execute_on_worker(task: Task, device: str, sharing_worker_count: int) -> Outcome:
    from distributed import get_worker

    worker = get_worker()
    task_state = worker.state.tasks[worker.get_current_task()]
    thread_count = choose_thread_count(sharing_worker_count, has_nanny=worker.nanny is not None)
    with _TASK_LOCK, set_thread_count(thread_count):
        # Dask cannot stop a thread. It marks the task as cancelled when the client disconnects, and each step checks.
        return execute_task(task, WorkerContext(device, lambda: task_state.state != "cancelled"))
