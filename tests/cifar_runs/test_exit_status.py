"""No failure exits with status 1, which means "diverged" or "differs"; and output files are written atomically."""

import errno
import sys

import numpy as np
import pytest
import torch
from run_helpers import TINY_OPTIONS, format_flags, run_successfully, train_tiny, write_npz
from sweep_helpers import run_mixfeat

import mixfeat_cli

_EXABYTE = 2**60


def raise_error(error):
    raise error


ALLOCATION_FAILURES = {
    "numpy": lambda: np.empty(_EXABYTE, np.uint8),
    "torch-cpu": lambda: torch.empty(_EXABYTE, dtype=torch.uint8),
    "torch-cuda": lambda: raise_error(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")),
    "cublas": lambda: raise_error(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")),
    "mmap": lambda: raise_error(OSError(errno.ENOMEM, "Cannot allocate memory")),
}


@pytest.fixture
def train_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return format_flags(TINY_OPTIONS | {"data": write_npz("all.npz"), "out": "run"})


@pytest.mark.parametrize("allocator", ALLOCATION_FAILURES)
def test_out_of_memory_exits_with_status_3_and_the_run_continues(train_flags, monkeypatch, allocator):
    with monkeypatch.context() as patch:
        patch.setattr("cifar_runs.training.loop.evaluate_splits", lambda trainer: ALLOCATION_FAILURES[allocator]())
        result = run_mixfeat("train", *train_flags)
    assert result.exit_code == 3
    assert result.stderr.startswith("Error: out of memory") and "Traceback" not in result.stderr
    run_successfully("train", *train_flags)


def test_out_of_memory_in_user_code_exits_with_status_3(train_flags, tmp_path):
    (tmp_path / "net.py").write_text(f"import torch\ndef Net(num_classes): return torch.nn.Linear({2**55}, 3)")
    result = run_mixfeat("train", *train_flags, "--framework", "torch", "--model", "net.py:Net")
    assert result.exit_code == 3 and "out of memory" in result.stderr


@pytest.mark.parametrize("error", [KeyError("key"), EOFError(), SystemExit(0), SystemExit(1)], ids=repr)
@pytest.mark.parametrize(
    ("command", "function"),
    [
        ("train --dataset synthetic", "cifar_runs.training.single_run.plan_run"),
        ("evaluate run", "cifar_runs.training.evaluation.evaluate_run"),
        ("report runs", "cifar_runs.report.writing.collect_results"),
        ("reproduce table1", "cifar_runs.experiments.load_experiment"),
        ("demo", "cifar_runs.data.load_dataset"),
    ],
)
def test_unexpected_exception_exits_with_status_3_and_a_traceback(monkeypatch, command, function, error):
    monkeypatch.setattr(function, lambda *args, **kwargs: raise_error(error))
    result = run_mixfeat(*command.split())
    assert result.exit_code == 3
    assert "Traceback" in result.stderr and type(error).__name__ in result.stderr


def test_exception_outside_a_command_exits_with_status_3(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mixfeat", "--version"])
    monkeypatch.setattr("importlib.metadata.version", lambda name: raise_error(MemoryError()))
    with pytest.raises(SystemExit) as exit_info:
        mixfeat_cli.main()
    assert exit_info.value.code == 3 and "out of memory" in capsys.readouterr().err


def test_interrupted_correlation_figure_leaves_no_file(train_flags, monkeypatch, tmp_path):
    def write_prefix_and_interrupt(figure, target, **options):
        (target.write if hasattr(target, "write") else target.write_bytes)(b"\x89PNG")
        raise KeyboardInterrupt

    train_tiny("run", "all.npz")
    command = ["correlation", "run", "--data", "all.npz", "--figure", "figure.png"]
    with monkeypatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", write_prefix_and_interrupt)
        assert run_mixfeat(*command).exit_code == 130
    run_successfully(*command)
    assert (tmp_path / "figure.png").read_bytes().endswith(b"IEND\xaeB`\x82")
