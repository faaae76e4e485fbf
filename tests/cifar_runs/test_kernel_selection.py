"""`--kernels`: validation, the fallbacks of `auto` on a GPU, and the choice that a run records.

The GPU's selection runs here on the CPU, with the Triton kernels in the interpreter and timings fixed by each test.
"""

import functools
import importlib.util
import json

import pytest
import torch
from inline_worker import install_in_process_worker

from cifar_runs.backends.torch import kernel_selection
from cifar_runs.backends.torch.backend import Trainer
from cifar_runs.backends.torch.kernel_selection import TORCH, TORCH_CONTIGUOUS, TRITON
from cifar_runs.common.errors import InputError
from cifar_runs.protocol.batches import Batches
from cifar_runs.training.loop import train


@pytest.fixture
def timings(monkeypatch):
    seconds = {TRITON: 1e-3, TORCH: 2e-3, TORCH_CONTIGUOUS: 3e-3}
    monkeypatch.setattr(kernel_selection, "measure_step_seconds", lambda trainer: seconds[trainer.choice])
    return seconds


@pytest.fixture
def select(triton_interpreter, timings, tiny_data, tiny_settings):
    def select_kernels(requested="auto", recorded=None, precision="fp32"):
        settings = tiny_settings(model="wrn-10-0.25", protocol="mixfeat", batch_size=2, precision=precision)
        build_trainer = functools.partial(Trainer, settings, Batches(settings, tiny_data), "cpu")
        return kernel_selection.select_gpu_kernels(requested, settings, "cpu", recorded, build_trainer)

    return select_kernels


@pytest.mark.parametrize("precision", ["fp64", "fp32", "bf16"])
def test_correct_and_faster_kernels_are_chosen_silently(select, caplog, precision):
    assert select(precision=precision) == TRITON and not caplog.text


def test_slower_kernels_fall_back_to_the_faster_memory_format(select, timings, caplog):
    timings |= {TRITON: 4e-3, TORCH_CONTIGUOUS: 1.5e-3}
    assert select() == TORCH_CONTIGUOUS
    assert "faster here: 1.5 ms per step, against 4 ms with Triton" in caplog.text


def test_compile_error_falls_back(select, monkeypatch, caplog):
    from cifar_runs.fused.triton_kernels import activation

    monkeypatch.setattr(activation, "_TILE_ELEMENTS", 3 * 64)  # Triton accepts only powers of two as block sizes
    assert select() == TORCH
    assert "Using PyTorch's kernels" in caplog.text and "power of 2" in caplog.text
    with pytest.raises(InputError, match="--kernels triton cannot be used"):
        select("triton")


def drop_inverse_permutation(backward):
    def run_backward(self, unit, x, saved, *arguments):
        if unit.mixing is not None:
            saved = (saved[0], torch.arange(len(x), dtype=torch.int32))
        return backward(self, unit, x, saved, *arguments)

    return run_backward


def scale_filter_gradient(backward):
    def run_backward(*arguments):
        gradients = backward(*arguments)
        return gradients if gradients.filters is None else gradients._replace(filters=1.01 * gradients.filters)

    return run_backward


def skip_running_statistics(compute_statistics):
    return lambda self, bn, moments, count, update: compute_statistics(self, bn, moments, count, False)


def swap_inference_statistics(compute_statistics):
    def compute_swapped_statistics(self, bn, moments, count, update):
        mean, variance = compute_statistics(self, bn, moments, count, update)
        return (variance, variance) if moments is None else (mean, variance)

    return compute_swapped_statistics


@pytest.mark.parametrize(
    ("method_name", "mutate"),
    [
        ("backward", drop_inverse_permutation),
        ("backward", scale_filter_gradient),
        ("compute_statistics", skip_running_statistics),
        ("compute_statistics", swap_inference_statistics),
    ],
)
def test_wrong_result_falls_back(select, monkeypatch, caplog, method_name, mutate):
    from cifar_runs.fused.triton_kernels.backend import TritonBackend

    monkeypatch.setattr(TritonBackend, method_name, mutate(getattr(TritonBackend, method_name)))
    assert select() == TORCH and "the fused step does not match PyTorch's" in caplog.text


def test_missing_triton_falls_back(select, monkeypatch, caplog):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "triton" else find_spec(name))
    assert select() == TORCH and "Triton is not installed" in caplog.text


@pytest.mark.parametrize(
    ("version", "capability", "reason"),
    [("3.5.1", (9, 0), "they need 3.6"), ("3.10.0", (7, 5), "capability 8.0"), ("3.6.0+git1", (8, 0), None)],
)
def test_old_triton_or_gpu_is_reported(monkeypatch, version, capability, reason):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    actual = kernel_selection.get_triton_unavailable_reason("cuda:0")
    assert actual is None if reason is None else reason in actual


@pytest.mark.parametrize("recorded", [TRITON, TORCH_CONTIGUOUS])
def test_recorded_choice_is_kept_although_it_is_slower(select, timings, recorded):
    timings[recorded] = 1.0
    assert select(recorded=recorded) == recorded


@pytest.mark.parametrize(
    ("requested", "gpu", "expected"), [("auto", "A", TORCH_CONTIGUOUS), ("auto", "B", None), ("triton", "A", None)]
)
def test_recorded_choice_applies_only_to_the_same_gpu_and_request(tiny_settings, monkeypatch, requested, gpu, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: gpu)
    monkeypatch.setattr(kernel_selection, "select_gpu_kernels", lambda *arguments: arguments[3])
    environment = {"kernels": "torch", "memory_format": "contiguous", "gpu": "A"}
    assert kernel_selection.select_kernels(requested, tiny_settings(), "cuda:0", environment, None) == expected


@pytest.mark.parametrize(("second_request", "expected"), [("auto", ["torch"]), ("numba", ["torch", "numba"])])
def test_run_records_its_kernels_and_keeps_them(tiny_data, tiny_settings, tmp_path, second_request, expected):
    def raise_interrupt(log):
        raise InterruptedError

    settings = tiny_settings(epochs=2)
    with pytest.raises(InterruptedError):
        train(settings, tiny_data, tmp_path, "torch", "cpu", kernels="torch", on_log=raise_interrupt)
    train(settings, tiny_data, tmp_path, "torch", "cpu", kernels=second_request)
    environments = json.loads((tmp_path / "config.json").read_text())["environments"]
    assert [environment["kernels"] for environment in environments] == expected


def test_sweep_passes_the_option_to_its_runs(mixfeat_command, tmp_path, request, monkeypatch):
    install_in_process_worker(monkeypatch)
    experiment = request.config.rootpath / "examples" / "experiment.toml"
    options = ["--method", "vanilla", "--seeds", 1, "--epochs", 1, "--device", "cpu", "--out", tmp_path]
    assert mixfeat_command("reproduce", experiment, "--kernels", "torch", *options).exit_code == 0
    (config,) = tmp_path.glob("runs/*/*/config.json")
    assert json.loads(config.read_text())["environments"][0]["kernels"] == "torch"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--kernels", "tritn"], "mean 'triton'"),
        (["--kernels", "triton"], "TRITON_INTERPRET=1"),
        (["--kernels", "torch", "--framework", "chainer"], "needs --framework torch"),
        (["--kernels", "numba", "--precision", "bf16"], "fp32 and fp64"),
    ],
)
def test_unusable_kernels_are_refused_before_a_run_exists(
    mixfeat_command, monkeypatch, tmp_path, request, options, message
):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.chdir(request.config.rootpath)
    result = mixfeat_command("train", "--dataset", "synthetic", "--device", "cpu", "--out", tmp_path / "run", *options)
    assert result.exit_code == 2 and message in result.output and not (tmp_path / "run").exists()
