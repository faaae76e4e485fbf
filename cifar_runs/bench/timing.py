"""Times implementations in interleaved rounds, each in its own process, so that they share no allocator or cache."""

import contextlib
import gc
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cifar_runs.common.process import release_memory, terminate_with_parent

Workload = Callable[[], object]
WorkloadFactory = Callable[[], Workload]  # must be picklable

_MIN_SAMPLE_SECONDS = 0.1  # a shorter workload is repeated within one sample
_PROCESS_STATUS = Path("/proc/self/status")


@dataclass(frozen=True)
class Timing:
    seconds: list[float]  # one sample per round
    warm_up: float  # set-up and first call, with any compilation
    peak_bytes: int | None  # above the process's size before set-up

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def relative_spread(self) -> float:
        """Half the interquartile range, as a fraction of the median."""
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / 2 / self.median


class Timer:
    """Each implementation keeps its process across cases, since starting one takes seconds."""

    def __init__(self, device: str, rounds: int) -> None:
        self.device, self.rounds = device, rounds
        self.processes: dict[str, ProcessPoolExecutor] = {}

    def time_interleaved(
        self, factories: Mapping[str, WorkloadFactory], concurrent: tuple[str, ...] = ()
    ) -> dict[str, Timing]:
        """The workloads named in `concurrent` run at the same time, and each gets the time of the slowest."""
        for name in factories.keys() - self.processes.keys():
            self.processes[name] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), terminate_with_parent)
            self.processes[name].submit(_initialize_process, self.device)
        for name in factories:
            self.processes[name].submit(_initialize_process, self.device).result()
        warm_ups = {
            name: self.processes[name].submit(_set_up_workload, factory).result() for name, factory in factories.items()
        }
        groups = [(name,) for name in factories if name not in concurrent] + ([concurrent] if concurrent else [])
        seconds: dict[str, list[float]] = {name: [] for name in factories}
        for _ in range(self.rounds):
            for group in groups:
                slowest = max(
                    sample.result() for sample in [self.processes[name].submit(_measure_sample) for name in group]
                )
                for name in group:
                    seconds[name].append(slowest)
        peaks = {name: self.processes[name].submit(_release_workload).result() for name in factories}
        return {name: Timing(seconds[name], warm_ups[name], peaks[name]) for name in factories}

    def time_command(self, arguments: list[str]) -> Timing:
        """Time `mixfeat` with `arguments`, in a new process each round. Raises RuntimeError if the command fails."""
        seconds = []
        for _ in range(self.rounds):
            started = time.perf_counter()
            result = subprocess.run([sys.executable, "-m", "mixfeat_cli", *arguments], capture_output=True, text=True)
            seconds.append(time.perf_counter() - started)
            if result.returncode:
                output = result.stdout + result.stderr
                raise RuntimeError(f"mixfeat {' '.join(arguments)} exited with status {result.returncode}:\n{output}")
        return Timing(seconds, seconds[0], None)


@contextlib.contextmanager
def open_timer(device: str, rounds: int) -> Iterator[Timer]:
    """Yield a `Timer`, and shut down its processes on exit."""
    timer = Timer(device, rounds)
    try:
        yield timer
    finally:
        for process in timer.processes.values():
            process.shutdown(cancel_futures=True)


class _WorkerState:
    """The state of a worker process between calls."""

    device: str
    workload: Workload | None = None
    memory_before: int | None = None


def _initialize_process(device: str) -> None:
    import torch
    import torch._dynamo  # every optimiser imports it, which must not count as warm-up

    _WorkerState.device = device
    if device != "cpu":
        torch.cuda.set_device(device)


def _set_up_workload(factory: WorkloadFactory) -> float:
    _WorkerState.memory_before = _get_peak_memory(reset=True)
    started = time.perf_counter()
    _WorkerState.workload = factory()
    _time_calls(1)
    warm_up = time.perf_counter() - started
    _time_calls(2)  # the heap still grows in the first calls, and torch.compile records its CUDA graphs
    return warm_up


def _measure_sample() -> float:
    seconds = _time_calls(1)
    repeat_count = int(_MIN_SAMPLE_SECONDS / seconds)
    return _time_calls(repeat_count) / repeat_count if repeat_count else seconds


def _release_workload() -> int | None:
    import torch

    peak = _get_peak_memory()
    _WorkerState.workload = None
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    release_memory()
    return None if peak is None or _WorkerState.memory_before is None else peak - _WorkerState.memory_before


def _time_calls(repeat_count: int) -> float:
    import torch

    assert _WorkerState.workload is not None
    started = time.perf_counter()
    for _ in range(repeat_count):
        _WorkerState.workload()
    if _WorkerState.device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _get_peak_memory(reset: bool = False) -> int | None:
    """Return the peak memory in bytes: PyTorch's allocations on a GPU, and the resident size on Linux."""
    import torch

    if _WorkerState.device != "cpu":
        if reset:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated() or (0 if reset else None)
    try:
        if reset:
            _PROCESS_STATUS.with_name("clear_refs").write_text("5")
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", _PROCESS_STATUS.read_text())[0])
    except OSError:
        return None
