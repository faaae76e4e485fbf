import contextlib
import dataclasses
import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

with contextlib.suppress(ModuleNotFoundError):
    import chainer_ref  # noqa: F401  (lets tests `import chainer`)


def pytest_configure(config):
    # Triton reads this when it is imported, so one process either interprets or compiles all kernels.
    os.environ.setdefault("TRITON_INTERPRET", "0" if config.option.markexpr.startswith("gpu") else "1")


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection traverses all frameworks and all tests
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        # The interpreter spends much of its time on overflow checks, whose assertions it drops outside debug mode.
        builder = interpreter.interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def pytest_sessionfinish():
    gc.unfreeze()  # otherwise Triton reports the frozen objects as leaks at exit


@pytest.fixture
def triton_interpreter():
    if not pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("needs TRITON_INTERPRET=1")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def triton_device(request):
    """Each device on which the Triton kernels can run in this process."""
    pytest.importorskip("triton")
    from cifar_runs.backends.torch.gpus import count_gpus
    from cifar_runs.backends.torch.kernel_selection import get_triton_unavailable_reason

    has_device = request.param == "cpu" or count_gpus()
    if reason := get_triton_unavailable_reason(request.param) if has_device else "needs CUDA":
        pytest.skip(reason)
    return request.param


@pytest.fixture(params=["chainer", "torch"])
def backend(request):
    """The verifier's backend for each framework, whose calls take and return NumPy arrays."""
    from parity_tests.backends.registry import get_backend

    pytest.importorskip(request.param)
    return get_backend(request.param)


@pytest.fixture
def mixfeat_command(monkeypatch):
    """Invokes `mixfeat` in this process, without the subprocess that normally isolates a user's port."""
    from mixfeat_cli import app

    monkeypatch.setattr("parity_tests.command_runner._run_in_subprocess", lambda work: work())

    return lambda *arguments: CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture
def short_parity_suite(monkeypatch):
    """Restricts `mixfeat verify` to the tests of mixing. pytest itself runs the whole suite."""
    from parity_tests import test_mixing

    monkeypatch.setattr("parity_tests.suite._MODULES", (test_mixing,))


@pytest.fixture
def real_cifar():
    if not os.environ.get("MIXFEAT_TEST_DATA"):
        pytest.skip("MIXFEAT_TEST_DATA does not name a directory with CIFAR-10")
    return Path(os.environ["MIXFEAT_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_data():
    """8×8 images whose colour determines their class."""
    from cifar_runs.data import Dataset

    rng = np.random.default_rng(0)
    colours = rng.integers(0, 200, (4, 1, 1, 3))
    labels = np.arange(63) % 4
    images = (colours[labels] + rng.integers(0, 56, (63, 8, 8, 3))).astype(np.uint8)
    return Dataset("custom", images[:40], labels[:40], images[40:], labels[40:], 4, "tiny", False)


@pytest.fixture(scope="session")
def tiny_settings():
    from cifar_runs.training.options import resolve_settings

    defaults = {"model": "resnet8", "dataset": "custom", "epochs": 4, "batch_size": 16, "precision": "fp64"}
    return lambda **options: resolve_settings("chainer", **defaults | options)
