"""The verdict line names each parameter whose initial distribution differs."""

import json

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from parity_tests import verify_model
from parity_tests.comparison.significance import compute_two_sample_p

pytest.importorskip("chainer_ref")

import chainer
import chainer.links as L


class Reference(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.first = L.Linear(24, 32, initialW=chainer.initializers.HeNormal())
            self.second = L.Linear(32, 32, initialW=chainer.initializers.Orthogonal(1.0))
            self.norm = L.BatchNormalization(32, initial_gamma=0)
            self.last = L.Linear(32, 1, initial_bias=chainer.initializers.Uniform(1))
            self.gain = chainer.Parameter(np.full(1, 0.1, np.float32))
        self.norm.avg_var[...] = 1

    def __call__(self, x):
        y = self.last(self.norm(self.second(self.first(x))))
        return y * chainer.functions.broadcast_to(self.gain, y.shape)


class Port(nn.Module):
    def __init__(self, initializers):
        super().__init__()
        self.first, self.second = nn.Linear(24, 32), nn.Linear(32, 32)
        self.norm, self.last = nn.BatchNorm1d(32, eps=2e-5), nn.Linear(32, 1)
        self.gain = nn.Parameter(torch.full((1,), 0.1))
        matching_initializers = {
            **dict.fromkeys(("first.bias", "second.bias", "norm.weight"), nn.init.zeros_),
            "first.weight": nn.init.kaiming_normal_,
            "second.weight": nn.init.orthogonal_,
            "last.weight": lambda weight: nn.init.normal_(weight, std=32**-0.5),
            "last.bias": lambda bias: nn.init.uniform_(bias, -1, 1),
        }
        for name, initialize in (matching_initializers | initializers).items():
            initialize(self.get_parameter(name))

    def forward(self, x):
        return self.last(self.norm(self.second(self.first(x)))) * self.gain


@pytest.mark.parametrize("seed", range(5))
def test_equal_initializers_get_no_remark(seed):
    report = verify_model(Reference, lambda: Port({}), (24,), seed=seed)
    assert report.initializer_differences == [] and "Initial" not in report.format_verdict()


@pytest.mark.parametrize(
    "initializers",
    [
        {"first.weight": lambda weight: nn.init.kaiming_uniform_(weight, 5**0.5)},
        {"norm.weight": nn.init.ones_},
        {"first.bias": nn.init.normal_, "second.weight": nn.init.eye_},
        {"gain": nn.init.ones_},
        {"last.bias": nn.init.zeros_},
    ],
    ids="+".join,
)
def test_verdict_names_exactly_the_differing_parameters(initializers):
    report = verify_model(Reference, lambda: Port(initializers), (24,))
    assert f"agrees. Initial distributions differ: {', '.join(initializers)}. " in report.format_verdict()
    assert json.loads(report.to_json())["initializer_differences"] == list(initializers)


@pytest.mark.parametrize("shift", [0.3, 0.6, 1.5])
def test_two_sample_p_value_bounds_exact_p_value(shift):
    first, second = np.random.default_rng(0).normal([[0], [shift]], size=(2, 200))
    exact = stats.ks_2samp(first, second, method="exact").pvalue
    assert exact * (1 - 1e-9) <= compute_two_sample_p(first, second) <= 1.1 * exact
