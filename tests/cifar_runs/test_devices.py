"""Device selection, with CUDA and CuPy mocked."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from cifar_runs.backends import load_backend
from cifar_runs.backends.devices import list_usable_gpus, resolve_device
from cifar_runs.common.errors import InputError

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."


@pytest.fixture
def mock_gpus(monkeypatch):
    def install_mocks(
        capabilities, failure=None, architectures=("sm_75", "sm_80", "sm_90a", "compute_120"), nvidia_smi=False
    ):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=failure))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(architectures))
        monkeypatch.setattr("shutil.which", lambda name: name if nvidia_smi else None)

    return install_mocks


def test_gpu_with_old_driver_is_skipped_with_reason(mock_gpus, caplog):
    mock_gpus([(8, 0)], RuntimeError(OLD_DRIVER))
    assert resolve_device("torch", "auto", "fp32") == "cpu"
    assert caplog.messages == [f"cuda:0 cannot be used: CUDA does not start. {OLD_DRIVER} Using cpu."]
    for device in ("cuda", "cuda:0"):
        with pytest.raises(InputError, match=f"{device} was asked for, but .* too old"):
            resolve_device("torch", device, "fp32")


def test_gpu_with_unsupported_compute_capability_is_skipped(mock_gpus, caplog):
    mock_gpus([(7, 0), (8, 6), (9, 0), (10, 0), (13, 0)])
    assert list_usable_gpus("torch") == ["cuda:1", "cuda:2", "cuda:4"]
    assert resolve_device("torch", "auto", "fp32") == resolve_device("torch", "cuda", "tf32") == "cuda:1"
    assert "cuda:0 cannot be used: it has compute capability 7.0" in caplog.text
    with pytest.raises(InputError, match=r"compute capability 10\.0"):
        resolve_device("torch", "cuda:3", "fp32")
    with pytest.raises(InputError, match="finds 3 GPUs"):
        resolve_device("torch", "cuda:5", "fp32")


@pytest.mark.parametrize("architectures", [["sm_90"], ["gfx90a", "gfx942"]])
def test_usable_gpu_is_selected_without_warning(mock_gpus, caplog, architectures):
    mock_gpus([(9, 0)], architectures=architectures, nvidia_smi=True)
    assert resolve_device("torch", "auto", "fp32") == "cuda:0" and not caplog.messages


@pytest.mark.parametrize("nvidia_smi", [False, True])
def test_cpu_only_build_warns_only_if_driver_is_installed(mock_gpus, caplog, nvidia_smi):
    mock_gpus([], AssertionError("Torch not compiled with CUDA enabled"), nvidia_smi=nvidia_smi)
    assert resolve_device("torch", "auto", "fp32") == "cpu"
    assert ("needs a build for CUDA" in caplog.text) == nvidia_smi


@pytest.mark.parametrize(
    ("failing_component", "message"),
    [("import", "cannot load it"), ("nvrtc", "finds no compiler"), ("driver", "CUDA does not start")],
)
def test_broken_cupy_is_skipped_with_reason(monkeypatch, caplog, failing_component, message):
    backend, error = load_backend("chainer"), RuntimeError("original error text")
    cupy = Mock()
    cupy.cuda.nvrtc.getVersion.side_effect = error if failing_component == "nvrtc" else None
    cupy.cuda.runtime.getDeviceCount = Mock(
        return_value=1, side_effect=error if failing_component == "driver" else None
    )
    mock_cuda = SimpleNamespace(available=failing_component != "import", cupy=cupy, _resolution_error=error)
    monkeypatch.setattr(backend, "cuda", mock_cuda)
    monkeypatch.setattr(backend, "importlib", Mock())
    assert resolve_device("chainer", "auto", "fp32") == "cpu"
    assert message in caplog.text and "original error text" in caplog.text
    with pytest.raises(InputError, match=message):
        resolve_device("chainer", "cuda", "fp32")
