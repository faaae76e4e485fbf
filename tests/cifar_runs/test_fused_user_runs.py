"""Which kernels train a user's model, and that a fused run resumes exactly."""

import json

import numpy as np
import pytest
import torch
from user_files import create_train_function, get_untimed_log

import cifar_runs
from cifar_runs.backends import load_backend
from cifar_runs.bench.parts import BenchmarkConfig
from cifar_runs.bench.workloads import build_synthetic_batches
from cifar_runs.fused import coverage
from cifar_runs.storage.run_directory import RunDirectory
from cifar_runs.training import loop

SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.fc, self.call_count = nn.BatchNorm2d(8), nn.Linear(8, classes), 0

    def forward(self, x):
        self.call_count += self.training
        h = self.stem(x)
        self.features = self.norm(h).relu_()
        if self.call_count % 3:
            h = h + self.conv(self.features)
        return self.fc(nn.functional.dropout(self.transform(h).mean((2, 3)), 0.1, self.training))

    def transform(self, h):
        return h

class TypeDependent(Net):
    def transform(self, h):
        return h if type(h) is torch.Tensor else 2 * h
"""
LATE_HOOK_SOURCE = """
class LateHook(Net):
    def transform(self, h):
        if self.call_count > 100:
            self.features.register_hook(print)
        return h
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains tiny models as if they were large enough to gain from fusing."""
    for name in ("_MIN_ELEMENTS", "_MIN_MULTIPLICATIONS", "_MIN_MULTIPLICATIONS_PER_CALL"):
        monkeypatch.setattr(coverage, name, 0)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(SOURCE)
    (tmp_path / "late.py").write_text(SOURCE + LATE_HOOK_SOURCE)
    train_run = create_train_function(tmp_path)
    return lambda **options: train_run(**{"model": "net.py:Net", "method": "mixfeat"} | options)


def list_recorded_kernels(run):
    return [entry.get("kernels") for entry in json.loads((run.path / "config.json").read_text())["environments"]]


def train_first_epoch(train, monkeypatch, **options):
    def train_or_interrupt(trainer, epoch, on_step, train_epoch=loop._train_epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        return train_epoch(trainer, epoch, on_step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_train_epoch", train_or_interrupt)
        train(**options)


def test_fused_run_resumes_bit_for_bit(train, monkeypatch):
    uninterrupted = train(out="uninterrupted")
    train_first_epoch(train, monkeypatch, out="resumed")
    resumed = train(out="resumed")
    assert list_recorded_kernels(resumed) == ["numba"] and get_untimed_log(resumed) == get_untimed_log(uninterrupted)
    np.testing.assert_equal(*(RunDirectory(run.path).read_checkpoint().state for run in (resumed, uninterrupted)))


def test_run_without_recorded_kernels_continues_unfused(train, monkeypatch, tmp_path):
    train_first_epoch(train, monkeypatch, out="run", kernels="torch")
    config = json.loads((path := tmp_path / "run" / "config.json").read_text())
    del config["environments"][0]["kernels"]
    path.write_text(json.dumps(config))
    assert list_recorded_kernels(train(out="run")) == [None, "torch"]


@pytest.mark.parametrize(
    ("model", "reason"), [("net.py:TypeDependent", "does not match"), ("late.py:LateHook", "calls register_hook")]
)
def test_model_that_differs_when_fused_trains_unfused(train, caplog, model, reason):
    assert list_recorded_kernels(train(model=model, epochs=1)) == ["torch"]
    assert caplog.text.count(reason) == 1
    with pytest.raises(cifar_runs.InputError, match=f"--kernels numba cannot be used: .*{reason}"):
        train(model=model, kernels="numba", out="required")


def create_stock_trainer(request, name, batch_size):
    model = f"{request.config.rootpath}/examples/stock_models.py:{name}"
    settings = BenchmarkConfig("cpu", "fp32", quick=False).build_settings(model, "mixfeat", batch_size, batch_size)
    return load_backend("torch").Trainer(settings, build_synthetic_batches(settings, 32), "cpu")


@pytest.mark.parametrize(
    "name", ["ResNet", *(pytest.param(name, marks=pytest.mark.full) for name in ("PreActResNet", "VGG"))]
)
def test_stock_model_leaves_only_its_stem_to_pytorch(request, name):
    trainer = create_stock_trainer(request, name, 16)
    with torch.profiler.profile() as profile:
        trainer.train_step(0, 0.1)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts.get("aten::conv2d", 0) <= 1 and "aten::batch_norm" not in counts


@pytest.mark.parametrize(("name", "batch_size"), [("MobileNet", 16), ("ResNet", 2)])
def test_model_that_would_not_gain_is_not_fused(request, name, batch_size):
    assert create_stock_trainer(request, name, batch_size).get_environment()["kernels"] == "torch"


@pytest.mark.full
def test_triton_run_matches_unfused(triton_interpreter, train):
    options = {"precision": "fp64", "epochs": 1, "train_size": 8, "test_size": 4}
    fused, unfused = (train(kernels=kernels, out=kernels, **options) for kernels in ("triton", "torch"))
    assert list_recorded_kernels(fused) == ["triton"]
    assert fused.log[0]["test_loss"] == pytest.approx(unfused.log[0]["test_loss"], rel=1e-9)
