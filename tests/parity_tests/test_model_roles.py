"""Any two frameworks as the reference and the port, and PyTorch as the reference."""

import copy
import importlib.util
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import torch_port
from parity_tests import CouldNotCheck, ParityError, verify_model
from parity_tests.backends.execution import run_model
from parity_tests.backends.records import ModelCall, RunOptions
from parity_tests.backends.registry import get_backend
from parity_tests.loading.targets import Target


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def build_network(*middle_layers, eps=1e-5):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4, eps), *middle_layers, nn.Flatten(), nn.Linear(64, 3)
    )


def verify_torch_pair(reference, port, input_shape=(2, 4, 4), **options):
    return verify_model(reference_model=reference, torch_model=port, input_shape=input_shape, **options)


def get_explanation(reference, port):
    with pytest.raises(ParityError) as caught:
        verify_torch_pair(reference, port)
    return caught.value.report.explain()


def mix_with_other_draw_order(x, sigma=0.2):
    perm = torch.rand(len(x)).argsort()
    theta, r = (2 * torch.rand(len(x), 1, 1, 1) - 1) * np.pi, sigma * torch.randn(2, len(x), 1, 1, 1)[1]
    return x + r * theta.cos() * x + r * theta.sin() * x[perm]


class OtherMixFeat(nn.Module):
    def __init__(self, sigma):
        super().__init__()
        self.sigma = sigma

    def forward(self, x):
        return mix_with_other_draw_order(x, self.sigma) if self.training else x


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"torch_model": "resnet8"}, "Give two of --chainer, --torch, --flax, --keras.*; got --torch"),
        ({"chainer_model": "resnet8", "torch_model": "resnet8", "flax_model": "a.py:A"}, "Give two of"),
        ({"chainer_model": "resnet8", "torch_model": "resnet8", "reference_model": "resnet8"}, "got --reference, "),
        ({"torch_model": "resnet8", "flax_model": "a.py:A", "device": "cuda"}, "--flax model runs on the CPU"),
        ({"chainer_model": "resnet8", "torch_model": "resnet8", "flax_weights": "w"}, "there is no --flax model"),
        ({"reference_model": "resnet8", "chainer_model": "resnet8"}, "A Chainer model cannot be the port"),
    ],
)
def test_inconsistent_model_options_are_refused(options, message):
    with pytest.raises(CouldNotCheck, match=message):
        verify_model(**options)


@pytest.mark.parametrize("framework", ["flax", "keras"])
def test_missing_framework_gives_install_command(framework, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == framework else find_spec(name))
    with pytest.raises(CouldNotCheck, match=f"python -m pip install {framework}"):
        verify_model(torch_model="resnet8", **{f"{framework}_model": "model.py:Model"})


def test_torch_reference_agrees_with_rewritten_port():
    reference = build_network(nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Sigmoid())
    port = build_network(nn.ReLU(), nn.Dropout(0.3), FunctionModule(lambda x: (x / 2).tanh() / 2 + 0.5))
    assert verify_torch_pair(reference, port).verdict == "agrees"


def test_torch_reference_pairs_recurrent_layers():
    reference = nn.LSTM(3, 4, num_layers=2, batch_first=True)
    assert verify_torch_pair(reference, copy.deepcopy(reference), (5, 3)).verdict == "agrees"


def test_torch_reference_gives_causes_in_and_between_layers():
    assert "eps" in get_explanation(build_network(), build_network(eps=1e-3))
    explanation = get_explanation(build_network(nn.ReLU(inplace=True)), build_network(nn.Tanh()))
    assert "tanh" in explanation
    assert "relu" in explanation


def test_torch_reference_replays_recovered_mixfeat_draws():
    reference = build_network(torch_port.MixFeat())
    assert "recovered" in verify_torch_pair(reference, build_network(OtherMixFeat(0.2))).to_json()
    assert "draws" in get_explanation(reference, build_network(OtherMixFeat(0.04)))


def test_perturbation_changes_results_but_not_state_views_or_indices():
    def gather_rows(x):
        return x[(torch.arange(len(x), dtype=x.dtype) * 1.0).long()] @ model[0].weight.T

    model = nn.Sequential(nn.Linear(3, 3), FunctionModule(gather_rows))
    adapter = get_backend("torch").wrap_model(model, Target(model), None, "reference")
    calls = [ModelCall("call", (np.random.default_rng(0).normal(size=(16, 3)),))]
    with adapter.preserve_state():
        adapter.prepare_for_calls(calls)
        (exact,), (perturbed,) = (run_model(adapter, {}, calls, RunOptions(perturbation=p)) for p in (0, 1e-9))
    assert 1e-11 < abs(perturbed.outputs["output"] - exact.outputs["output"]).max() < 1e-7
    assert not perturbed.changed_state


def test_torch_reference_needs_no_chainer():
    script = """
import importlib.machinery, sys
find_spec = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = lambda name, *args: None if name == "chainer" else find_spec(name, *args)
import mixfeat_cli, parity_tests, torch_port
port = torch_port.build_model("resnet8", method="mixfeat")
port.head.bn.eps = 1e-3
try:
    parity_tests.verify_model("resnet8", port, (3, 4, 4))
except parity_tests.CouldNotCheck as error:
    print(error)
try:
    parity_tests.verify_model(None, port, (3, 4, 4), reference_model="resnet8")
except parity_tests.ParityError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "pip install --no-build-isolation chainer" in result.stdout
    assert "eps" in result.stdout
