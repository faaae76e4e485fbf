"""Autotuning and its disk cache. The kernels run in Triton's interpreter, and the timings are fixed by each test."""

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources  # noqa: E402

from cifar_runs.fused.triton_kernels import autotuning  # noqa: E402
from cifar_runs.fused.triton_kernels.convolution import Convolution  # noqa: E402
from cifar_runs.fused.triton_kernels.launching import compile_only  # noqa: E402

CONV = Convolution((2, 3, 4, 4), (2, 5, 4, 4), 3, 1, "fp32")
CONFIGS = autotuning.FILTER_GRADIENT.list_configs(CONV)[:2]


class FakeGpu:
    """Replaces the GPU's name and timer. `timed` lists the candidates that were measured."""

    def __init__(self, monkeypatch):
        self.name, self.fastest, self.is_capturing, self.timed = "GPU A", CONFIGS[1], False, []
        monkeypatch.setattr(autotuning, "IS_INTERPRETED", False)
        monkeypatch.setattr(autotuning, "measure_seconds", self.measure_seconds)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: self.name)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing)

    def measure_seconds(self, function):
        self.timed.append(function.args[-1])
        return 1.0 if function.args[-1] == self.fastest else 2.0


@pytest.fixture
def gpu(triton_interpreter, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return FakeGpu(monkeypatch)


def run_tuner(run_triton=autotuning.FILTER_GRADIENT.run_triton):
    """Run the pass with a new tuner, as a new process would, and return its choices."""
    torch.manual_seed(0)
    h, grad_y = (torch.randn(size).to(memory_format=torch.channels_last) for size in CONV[:2])
    conv_pass = autotuning.FILTER_GRADIENT._replace(run_triton=run_triton, list_configs=lambda conv: CONFIGS)
    tuner = autotuning.Autotuner(torch.device("cpu"))
    actual = tuner.run_pass(conv_pass, CONV, h, grad_y)
    torch.testing.assert_close(actual, torch.nn.grad.conv2d_weight(h, (5, 3, 3, 3), grad_y, padding=1))
    return list(tuner.choices.values())


@pytest.mark.parametrize("fastest", [None, *CONFIGS])
def test_fastest_candidate_is_chosen_and_cached(gpu, fastest):
    gpu.fastest = fastest
    assert run_tuner() == run_tuner() == [fastest]
    assert gpu.timed == [None, *CONFIGS]


def test_another_gpu_is_tuned_again(gpu):
    run_tuner()
    gpu.name, gpu.fastest = "GPU B", None
    assert run_tuner() == [None]


def test_corrupt_cache_entry_is_tuned_again(gpu, tmp_path):
    run_tuner()
    (entry,) = (tmp_path / "mixfeat-autotuning").iterdir()
    entry.write_bytes(b"BlockConfig(rows=7\xff")
    assert run_tuner() == run_tuner() == [gpu.fastest] and len(gpu.timed) == 6


def test_unwritable_cache_does_not_fail_the_run(gpu, tmp_path):
    (tmp_path / "mixfeat-autotuning").touch()
    assert run_tuner() == [gpu.fastest]


def test_config_that_exceeds_shared_memory_is_skipped(gpu):
    def run_triton(conv, h, grad_y, config):
        if config == gpu.fastest:
            raise OutOfResources(2, 1, "shared memory")
        return autotuning.FILTER_GRADIENT.run_triton(conv, h, grad_y, config)

    run_tuner(run_triton)
    assert gpu.timed == [None, CONFIGS[0]]


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_wrong_candidate_raises_and_is_not_cached(gpu, tmp_path, factor):
    with pytest.raises(autotuning.KernelMismatchError, match="differs from cuDNN's"):
        run_tuner(lambda *arguments: factor * autotuning.FILTER_GRADIENT.run_triton(*arguments))
    assert not list(tmp_path.iterdir())


def test_tuning_is_refused_inside_a_graph_capture(gpu):
    gpu.is_capturing = True
    with pytest.raises(RuntimeError, match="not autotuned before"):
        run_tuner()


def test_compile_only_reaches_every_candidate_and_times_none(gpu):
    compiled = []
    with compile_only():
        assert run_tuner(lambda conv, h, grad_y, config: compiled.append(config)) == []
    assert compiled == CONFIGS and gpu.timed == []
