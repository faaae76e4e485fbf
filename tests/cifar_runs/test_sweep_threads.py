"""Thread counts of Dask workers, on a loopback cluster whose workers have nannies, as `dask worker` starts them."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from sweep_helpers import LOOPBACK_ONLY_PRELUDE, wait_until

from cifar_runs.sweep.cluster import open_dask_pool
from cifar_runs.sweep.tasks import Outcome

distributed, psutil = pytest.importorskip("distributed"), pytest.importorskip("psutil")
CPU_COUNT = pytest.importorskip("dask.system").cpu_count()
CORE_COUNT = psutil.cpu_count(logical=False) or CPU_COUNT
pytestmark = pytest.mark.skipif(min(CPU_COUNT, CORE_COUNT) < 2, reason="needs two cores")

LOOPBACK_OPTIONS = ("--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0")


@contextlib.contextmanager
def start_dask(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", f"{LOOPBACK_ONLY_PRELUDE}from dask.__main__ import main\nmain()"]
    with subprocess.Popen([*command, *map(str, arguments), *LOOPBACK_OPTIONS], env=environment | variables) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.fixture
def pool(tmp_path):
    scheduler_file = tmp_path / "scheduler.json"
    with start_dask("scheduler", "--port=0", "--scheduler-file", scheduler_file):
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}"))
        with open_dask_pool(json.loads(scheduler_file.read_text())["address"], "cpu", print) as pool:
            yield pool


@contextlib.contextmanager
def add_worker(pool, directory, **variables):
    previous_workers = set(pool.list_workers())
    options = ("--nthreads=1", "--memory-limit=0", "--local-directory", directory)
    with start_dask("worker", pool.client.scheduler.address, *options, **variables):
        [worker] = wait_until(lambda: set(pool.list_workers()) - previous_workers)
        yield worker


def get_thread_counts(worker):
    """Return the thread counts of PyTorch, Numba and NumPy's BLAS during a task."""

    def read_thread_counts(context):  # a local function is pickled by value, so the worker need not import this module
        import numba
        import threadpoolctl
        import torch

        from cifar_runs.fused.kernels.compiling import synchronize_thread_count

        synchronize_thread_count()
        libraries = threadpoolctl.threadpool_info()
        [blas] = [library for library in libraries if library["user_api"] == "blas" and "numpy" in library["filepath"]]
        return Outcome("finished", value=(torch.get_num_threads(), numba.get_num_threads(), blas["num_threads"]))

    worker.start_task(read_thread_counts)
    outcome = wait_until(worker.poll_outcome)
    assert outcome.state == "finished", outcome
    return outcome.value


@pytest.mark.full
def test_workers_divide_the_cpus_unless_omp_num_threads_is_set(pool, tmp_path):
    with add_worker(pool, tmp_path) as worker:
        assert get_thread_counts(worker) == (min(CPU_COUNT, CORE_COUNT),) * 3
        with add_worker(pool, tmp_path, OMP_NUM_THREADS="2") as second_worker:
            assert get_thread_counts(worker) == (min(CPU_COUNT // 2, CORE_COUNT),) * 3
            assert get_thread_counts(second_worker) == (2, 2, 2)
        wait_until(lambda: pool.list_workers() == [worker])
        assert get_thread_counts(worker) == (min(CPU_COUNT, CORE_COUNT),) * 3


def test_omp_num_threads_of_one_is_distinguished_from_dask_default(pool, tmp_path):
    with add_worker(pool, tmp_path, OMP_NUM_THREADS="1") as worker:
        assert get_thread_counts(worker) == (1, 1, 1)


def test_workers_share_cpus_only_on_one_host_with_overlapping_affinity():
    from cifar_runs.sweep.threads import CpuAllocation, count_sharing_workers

    allocations = [
        CpuAllocation("node1", frozenset({0, 1})),
        CpuAllocation("node1", frozenset({0, 1})),
        CpuAllocation("node1", frozenset({2, 3})),
        CpuAllocation("node2", frozenset({0, 1})),
    ]
    assert [count_sharing_workers(allocation, allocations) for allocation in allocations] == [2, 2, 1, 1]
