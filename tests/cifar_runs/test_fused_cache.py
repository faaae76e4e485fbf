"""The compiled kernels: the disk cache, bounds checks, and CPUs without wide vector instructions."""

import contextlib
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import cifar_runs
from cifar_runs.fused.kernels import compiling, passes

# Runs the smallest kernel. All kernels use the same cache code.
KERNEL_SCRIPT = """
import numpy, torch
torch.set_num_threads(3)
from cifar_runs.fused.kernels import calls, compiling, passes
value = calls.generate_random(1, 0, 2, False)[0]
print(value, sum(compiling.get_compiled_kernel(passes.fill_random, numpy.dtype("float32")).stats.cache_hits.values()))
assert torch.get_num_threads() == 3
"""

# File permissions do not apply to root, so an audit hook rejects the writes.
READ_ONLY_PRELUDE = """
import errno, os, sys
def reject_cache_writes(event, args):
    if event == "open" and str(args[0]).startswith(os.environ["NUMBA_CACHE_DIR"]):
        if args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            raise OSError(errno.EROFS, "Read-only file system")
sys.addaudithook(reject_cache_writes)
"""


class KernelResult(NamedTuple):
    value: float
    cache_hits: int


def copy_package(site_directory):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(cifar_runs.__file__).parent, site_directory / "cifar_runs", ignore=ignore)


def start_kernel(package, cache_directory, prelude=""):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(cache_directory), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", prelude + KERNEL_SCRIPT]
    return subprocess.Popen(command, cwd=package.parent, env=environment, stdout=subprocess.PIPE, text=True)


def wait_for_result(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    value, cache_hits = output.split()
    return KernelResult(float(value), int(cache_hits))


def run_kernel(package, cache_directory, prelude=""):
    return wait_for_result(start_kernel(package, cache_directory, prelude))


def run_kernel_in_process(cache_directory):
    """Like `run_kernel`, without the time that a new process spends on imports."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("numba.config.CACHE_DIR", str(cache_directory))
        kernel = compiling.get_compiled_kernel.__wrapped__(passes.fill_random, np.dtype("float32"))
    first, second = np.zeros((2, 1), "float32")
    kernel(np.uint64(1), 0, False, first, second)
    return KernelResult(pytest.approx(first[0]), sum(kernel.stats.cache_hits.values()))


@contextlib.contextmanager
def set_file_size_limit(byte_count):
    """As on a full disk, files can be created but writing to them fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return copy_package(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def first_run(package, tmp_path_factory):
    """The cache directory that three concurrent processes filled, and their results."""
    cache_directory = tmp_path_factory.mktemp("cache")
    package_files = set(package.rglob("*"))
    processes = [start_kernel(package, cache_directory) for _ in range(3)]
    results = [wait_for_result(process) for process in processes]
    assert set(package.rglob("*")) == package_files
    return cache_directory, results


@pytest.fixture
def warm_cache(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "cache")


@pytest.fixture
def expected_value(first_run):
    return first_run[1][0].value


def test_concurrent_processes_compile_once(first_run, expected_value):
    _, results = first_run
    assert sorted(results) == [(expected_value, 0), (expected_value, 1), (expected_value, 1)]


def test_cache_key_depends_on_source_content_and_not_on_path(warm_cache, expected_value, tmp_path):
    package_copy = copy_package(tmp_path / "site")
    assert run_kernel(package_copy, warm_cache) == (expected_value, 1)

    callee = package_copy / "fused" / "kernels" / "random_numbers.py"
    callee.write_text(callee.read_text("utf-8").replace("2.0**-24", "2.0**-25"), "utf-8")
    assert run_kernel(package_copy, warm_cache) == (pytest.approx(expected_value / 2), 0)


def test_kernel_runs_if_cache_directory_cannot_be_created(expected_value, tmp_path):
    (tmp_path / "file").touch()
    assert run_kernel_in_process(tmp_path / "file" / "cache") == (expected_value, 0)


def test_kernel_runs_if_cache_disk_is_full(expected_value, tmp_path):
    with set_file_size_limit(1000):
        result = run_kernel_in_process(tmp_path)
    assert result == (expected_value, 0)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"] == []


def test_read_only_cache_is_used(package, warm_cache, expected_value):
    assert run_kernel(package, warm_cache, READ_ONLY_PRELUDE) == (expected_value, 1)


CORRUPTIONS = {
    "truncated": lambda content: content[:1000],
    # The object code is one bytes value at the start of the pickle, which therefore still loads.
    "overwritten": lambda content: content[:1024] + b"\xff" * 2048 + content[3072:],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_file_is_replaced(warm_cache, expected_value, corruption):
    cache_file = max(warm_cache.rglob("*"), key=lambda path: path.stat().st_size)
    cache_file.write_bytes(CORRUPTIONS[corruption](cache_file.read_bytes()))
    assert run_kernel_in_process(warm_cache) == (expected_value, 0)
    assert run_kernel_in_process(warm_cache) == (expected_value, 1)


def run_kernel_tests(*options, **environment):
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *options]
    command.append(Path(__file__).with_name("test_fused_kernels.py"))
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.full
def test_kernels_pass_bounds_checks():
    """A process has one setting for bounds checks. Unoptimised code compiles faster, and has the same checks."""
    run_kernel_tests("-k", "not float64", NUMBA_BOUNDSCHECK="1", NUMBA_OPT="0")


def test_vector_load_is_bounds_checked():
    script = "import numba, numpy; from cifar_runs.fused.kernels.vectors import load_vector, store_vector\n"
    script += "numba.njit(lambda x: store_vector(x, (0,), load_vector(x, (5,))))(numpy.zeros(20))"
    environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1"}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "IndexError" in process.stderr


@pytest.mark.full
@pytest.mark.parametrize(("cpu_name", "features"), [("generic", ""), ("haswell", "+avx,+avx2,+fma")])
def test_kernels_run_on_older_instruction_sets(cpu_name, features):
    if features and "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has no AVX2")
    run_kernel_tests(NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES=features)
