import re
from pathlib import Path

import numpy as np
import pytest
import torch
from right_layers import F, chainer
from torch import nn
from torch.nn.functional import batch_norm

import chainer_ref
import torch_port
from parity_tests import CouldNotCheck, ParityError, verify_layer, verify_ncmn
from parity_tests.methods.ncmn_formulas import compute_ncmn_results
from parity_tests.scenarios.ncmn import NOISE_METHODS
from parity_tests.scenarios.recorded_cases import load_reference_cases

EXAMPLE = f"{Path(__file__).parents[2] / 'examples' / 'my_ncmn.py'}:NCMN1"


def draw_noise(x, sigma, fault):
    shape = {"each element": x.shape, "each sample": (len(x), 1, 1, 1), "each channel": (1, x.shape[1], 1, 1)}
    uniform = 2 * torch.rand(shape.get(fault, (*x.shape[:2], 1, 1))) - 1
    unit_noise = {"normal": torch.randn_like(uniform), "no root 3": uniform, "5% narrow": 0.95 * 3**0.5 * uniform}
    if fault == "reseeded":
        uniform = 2 * torch.rand(uniform.shape, generator=torch.Generator().manual_seed(0)) - 1
    return 1 + sigma * unit_noise.get(fault, 3**0.5 * uniform)


def apply_batchnorm(bn, h, update):
    return bn(h) if update else batch_norm(h, None, None, bn.weight, bn.bias, True, eps=bn.eps)


def make_ncmn1(fault=None):
    class NCMN1(nn.Module):
        def __init__(self, layer, norm, std=0.3):
            super().__init__()
            self.conv, self.bn, self.std = layer, norm, std

        def forward(self, x, noise=None):
            if not self.training and fault != "noise at inference":
                return self.bn(self.conv(x))
            u = draw_noise(x, self.std, fault) if noise is None else noise[:, :, None, None]
            h = self.conv(x)
            clean = apply_batchnorm(self.bn, h, update=fault in ("clean updates", "both update", "shared"))
            if fault == "shared":
                variance, mean = torch.var_mean(h, (0, 2, 3), correction=0)
                noisy = batch_norm(self.conv(u * x), mean.detach(), variance.detach(), self.bn.weight, self.bn.bias)
            else:
                noisy = apply_batchnorm(
                    self.bn, u * h if fault == "after conv" else self.conv(u * x), fault != "clean updates"
                )
            return noisy if fault == "not truncated" else clean + (noisy - clean).detach()

    return NCMN1


def make_ncmn2(fault=None):
    def run_block(x, conv1, bn1, conv2, bn2, u1=None, u2=None, sigma=0.35):
        """A function, which expects noise of shape (N, C, 1, 1)."""

        def run_branch(u1, u2, update1, update2):
            return apply_batchnorm(bn2, conv2(u2 * apply_batchnorm(bn1, conv1(u1 * x), update1).relu()), update2)

        if not bn1.training:
            return run_branch(1, 1, True, True)
        if u1 is None:
            u1 = draw_noise(x, sigma, None)
            u2 = u1 if fault == "same noise" else draw_noise(conv1(x), sigma, fault)
        clean = run_branch(1, 1, fault != "middle once", False)
        noisy = run_branch(u1, u2, True, True)
        return noisy if fault == "not truncated" else clean + (noisy - clean).detach()

    return run_block


def make_ncmn0(fault=None):
    class NCMN0(nn.Module):
        """With the paper's fixed scale."""

        def __init__(self, bn):
            super().__init__()
            self.bn = bn

        def forward(self, x, u):
            shift = self.bn.bias[:, None, None]
            z = batch_norm(x, self.bn.running_mean, self.bn.running_var, training=self.training)
            noise = (u - 1) * (z + shift if fault == "after shift" else z) * self.training
            return z + (noise if fault == "not truncated" else noise.detach()) + shift

    return NCMN0


class ChainerNCMN1(chainer.Chain):
    def __init__(self, conv, bn, sigma):
        super().__init__()
        with self.init_scope():
            self.conv, self.bn = conv, bn
        self.sigma = sigma

    def __call__(self, x, u=None):
        if not chainer.config.train:
            return self.bn(self.conv(x))
        if u is None:
            u = (1 + 3**0.5 * self.sigma * np.random.uniform(-1, 1, x.shape[:2])).astype(x.dtype)
        clean = F.batch_normalization(self.conv(x), self.bn.gamma, self.bn.beta, eps=self.bn.eps)
        return clean + (self.bn(self.conv(F.scale(x, u, axis=0))) - clean).array


CORRECT_PORTS = {
    "a module": (make_ncmn1(), "ncmn1"),
    "a function": (make_ncmn2(), "NCMN-2"),
    "a fixed scale": (make_ncmn0(), "ncmn0"),
    "a Chain": (ChainerNCMN1, "ncmn1"),
    "the example": (EXAMPLE, "ncmn1"),
    "a pure function": (lambda x, u: x * u, "mn"),
    **{
        f"{package.__name__} {kind}": (getattr(package, method.mirror_class), kind)
        for package in (torch_port, chainer_ref)
        for kind, method in NOISE_METHODS.items()
    },
}
FAULTY_PORTS = {
    "not truncated": (make_ncmn1, "ncmn1", "not truncated"),
    "shared": (make_ncmn1, "ncmn1", "statistics are shared between the two passes"),
    "clean updates": (make_ncmn1, "ncmn1", "wrong pass: the clean one"),
    "both update": (make_ncmn1, "ncmn1", "wrong pass: in both"),
    "after conv": (make_ncmn1, "ncmn1", "convolution's output"),
    "noise at inference": (make_ncmn1, "ncmn1", "at inference"),
    "each element": (make_ncmn1, "ncmn1", "for each element"),
    "each sample": (make_ncmn1, "ncmn1", "across the channels"),
    "each channel": (make_ncmn1, "ncmn1", "across the batch"),
    "normal": (make_ncmn1, "ncmn1", "not uniform"),
    "no root 3": (make_ncmn1, "ncmn1", "needs 1 ± √3 σ"),
    "5% narrow": (make_ncmn1, "ncmn1", "σ is about 0.33"),
    "reseeded": (make_ncmn1, "ncmn1", "reseeded"),
    "2: not truncated": (make_ncmn2, "ncmn2", "not truncated"),
    "2: middle once": (make_ncmn2, "ncmn2", "middle BatchNorm follows both"),
    "2: same noise": (make_ncmn2, "ncmn2", "same noise"),
    "2: each element": (make_ncmn2, "ncmn2", "for each element"),
    "0: not truncated": (make_ncmn0, "ncmn0", "not truncated"),
    "0: after shift": (make_ncmn0, "ncmn0", "before the shift"),
    "mn: truncated": (lambda _: lambda x, u: x + (x * u - x).detach(), "mn", "plain MN keeps it"),
    "mn: dropout": (lambda _: nn.Dropout2d(0.1), "mn", "not uniform"),
}


@pytest.mark.parametrize("name", CORRECT_PORTS)
def test_correct_port_agrees(name):
    port, method = CORRECT_PORTS[name]
    agreed = {check.name for check in verify_layer(port, method=method).checks if check.status == "agrees"}
    assert {"outputs", "gradients", "float64"} <= agreed


@pytest.mark.parametrize("name", FAULTY_PORTS)
def test_faulty_port_is_reported_with_its_cause(name):
    make_port, method, pattern = FAULTY_PORTS[name]
    with pytest.raises(ParityError) as caught:
        verify_ncmn(make_port(name.rpartition(": ")[2]), method)
    assert re.search(pattern, caught.value.report.failures[0].cause or "unknown"), caught.value


@pytest.mark.parametrize("kind", NOISE_METHODS)
def test_numpy_formula_matches_recorded_reference(kind):
    for case in load_reference_cases(kind):
        assert case.compare_results(kind, compute_ncmn_results(case), "float64").status == "agrees"


def test_port_without_noise_parameter_is_inconclusive():
    with pytest.raises(CouldNotCheck, match=r"forward\(x, u=None\)"):
        verify_ncmn(lambda x, sigma: x * draw_noise(x, sigma, None), "mn")


@pytest.mark.parametrize("sigma", [0.05, 0.55])
def test_noise_is_recovered_at_extreme_sigma(sigma):
    assert verify_ncmn(torch_port.NCMN2, "ncmn2", sigma).checks[-1].compared == 2 * 24 * 128 * 8


@pytest.mark.full
def test_correct_ports_agree_on_200_seeds():
    ports = [*CORRECT_PORTS.values()]
    for seed in range(200):
        assert verify_ncmn(*ports[seed % len(ports)], seed=seed).verdict == "agrees"


def test_other_fault_at_inference_is_not_attributed_to_noise():
    class ShiftedAtInference(make_ncmn1()):
        def forward(self, x, noise=None):
            return super().forward(x, noise) + (0 if self.training else 0.1)

    with pytest.raises(ParityError) as caught:
        verify_ncmn(ShiftedAtInference, "ncmn1")
    assert [(check.name, check.cause) for check in caught.value.report.failures] == [("inference", None)]
