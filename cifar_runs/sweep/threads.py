"""The thread count of a Dask worker.

Dask's nanny sets OMP_NUM_THREADS, MKL_NUM_THREADS and OPENBLAS_NUM_THREADS to 1, unless the user has set them. That
suits many small tasks, but a run is one large task.
"""

import contextlib
import os
import socket
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class CpuAllocation(NamedTuple):
    """The CPUs on which a process may run."""

    hostname: str
    cpu_ids: frozenset[int]


def get_cpu_allocation() -> CpuAllocation:
    cpu_ids = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return CpuAllocation(socket.gethostname(), frozenset(cpu_ids))


def count_sharing_workers(allocation: CpuAllocation, all_allocations: Iterable[CpuAllocation]) -> int:
    """Count the workers that may run on a CPU of `allocation`. Slurm jobs on one host have disjoint CPUs."""
    return sum(
        other.hostname == allocation.hostname and not other.cpu_ids.isdisjoint(allocation.cpu_ids)
        for other in all_allocations
    )


def choose_thread_count(sharing_worker_count: int, has_nanny: bool) -> int:
    """Return the user's OMP_NUM_THREADS, or else this worker's share of its CPUs."""
    import psutil
    from dask.system import cpu_count

    requested = os.environ.get("OMP_NUM_THREADS", "")
    if has_nanny and requested == "1":
        # The nanny is the parent process. The environment that it started with shows whether the user set the 1.
        requested = psutil.Process(os.getppid()).environ().get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    share = max(1, cpu_count() // sharing_worker_count)  # `cpu_count` respects the affinity and a cgroup's quota
    return min(share, psutil.cpu_count(logical=False) or share)  # as by default, PyTorch gets no hyperthreads


@contextlib.contextmanager
def set_thread_count(thread_count: int) -> Iterator[None]:
    """Set the thread count of NumPy's BLAS, which Chainer uses, and of PyTorch, which the Numba kernels follow.

    The previous counts are restored on exit, because the worker may run other tasks than ours.
    """
    import numpy  # noqa: F401  (threadpoolctl finds only libraries that are loaded)
    import torch
    from threadpoolctl import threadpool_limits

    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with threadpool_limits(thread_count, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(previous_count)
