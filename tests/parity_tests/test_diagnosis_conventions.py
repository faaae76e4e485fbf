"""The causes that Flax and Keras are known for, injected into a Chainer reference or a PyTorch port."""

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from torch import nn

from parity_tests.diagnosis import checkpoints
from parity_tests.diagnosis.convolution import Convolution
from parity_tests.diagnosis.registry import find_matching_cause
from parity_tests.report.rendering import render_text

pytest.importorskip("chainer_ref")

from generated_pairs import F, L
from small_pairs import build_port, build_reference, get_first_failure, wrap_in_layers

TRAILING = (0, 0), (0, 0), (0, 1), (0, 1)


def build_layer_pair(reference_fn, link, port_fn, module):
    return build_reference(reference_fn, a=link), build_port(port_fn, a=module), (2, 6, 6)


def call_layer(model, x):
    return model.a(x)


def compute_tanh_gelu(x):
    return 0.5 * x * (1 + F.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


class TransposingConv(nn.Conv2d):
    def forward(self, x):
        return T.conv2d(x, self.weight.mT, self.bias)


class FlippingDeconv(nn.ConvTranspose2d):
    def forward(self, x):
        return T.conv_transpose2d(x, self.weight.flip(2, 3), self.bias, 2)


class TransposingLinear(nn.Linear):
    def forward(self, x):
        return x @ self.weight + self.bias


PAIRS = {
    "the port has SAME padding, which pads 0 before each axis": lambda: build_layer_pair(
        call_layer, L.Convolution2D(2, 3, 3, 2, 1), lambda m, x: m.a(T.pad(x, (0, 1, 0, 1))), nn.Conv2d(2, 3, 3, 2)
    ),
    "the reference has SAME padding": lambda: build_layer_pair(
        lambda m, x: m.a(F.pad(x, TRAILING, "constant")),
        L.Convolution2D(2, 3, 3, 2),
        call_layer,
        nn.Conv2d(2, 3, 3, 2, 1),
    ),
    "kernel transposed in its spatial axes": lambda: build_layer_pair(
        call_layer, L.Convolution2D(2, 3, 3), call_layer, TransposingConv(2, 3, 3)
    ),
    "kernel flipped": lambda: build_layer_pair(
        call_layer, L.Deconvolution2D(2, 2, 3, 2), call_layer, FlippingDeconv(2, 2, 3, 2)
    ),
    "transposed in its input and output axes": lambda: (L.Linear(3, 3), TransposingLinear(3, 3), (3,)),
    "GELU is exact; the reference's is the tanh": lambda: wrap_in_layers(compute_tanh_gelu, T.gelu, 128),
    "max pooling's padding is counted as zeros; the reference's is ignored": lambda: wrap_in_layers(
        lambda x: F.max_pooling_2d(x, 3, 1, 1), lambda x: T.max_pool2d(T.pad(x, [1] * 4), 3, 1), 128
    ),
    "flattened channels-first": lambda: wrap_in_layers(lambda x: x.transpose(0, 2, 3, 1), lambda x: x, 128),
}


@pytest.mark.parametrize("expected_cause", PAIRS)
def test_other_convention_is_named(expected_cause):
    assert expected_cause in (get_first_failure(*PAIRS[expected_cause]()).cause or "unknown")


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_padding_is_recovered_from_a_convolution_of_pytorch(rank, is_transposed):
    rng = np.random.default_rng(rank)
    for _ in range(10):
        stride, dilation, padding = (tuple(rng.integers(low, 3, rank).tolist()) for low in (1, 1, 0))
        groups = 1 if is_transposed else int(rng.choice([1, 2, 4]))
        x, kernel, bias = (rng.normal(size=shape) for shape in ((4, *[6] * rank), (4, 4 // groups, *[3] * rank), 4))
        function = getattr(T, f"conv{'_transpose' * is_transposed}{rank}d")
        y = function(*map(torch.tensor, (x, kernel, bias)), stride, padding, groups=groups, dilation=dilation)
        assert Convolution(x, kernel, bias, stride, dilation, is_transposed).find_padding(y.numpy(), 1e-12) == padding


@pytest.mark.parametrize(
    ("shape", "convert", "expected_cause"),
    [
        ((4, 4), np.transpose, "transposed in its input and output axes"),
        ((4, 3, 2, 2), lambda w: w[..., ::-1, ::-1], "flipped"),
        ((4, 3, 2, 2), lambda w: w.reshape(2, 2, 3, 4).transpose(3, 2, 0, 1), "reshaped instead of transposed"),
        ((4, 18), lambda w: w.reshape(4, 3, 3, 2).transpose(0, 3, 1, 2).reshape(4, 18), "flatten order"),
        ((4, 18), lambda w: w[:, ::-1], "unknown"),
    ],
)
def test_wrong_conversion_of_a_kernel_is_named(shape, convert, expected_cause):
    kernel = np.random.default_rng(0).normal(size=shape)
    cause = find_matching_cause(checkpoints.CAUSES, checkpoints.TensorEvidence(kernel, convert(kernel), 1e-7))
    assert expected_cause in render_text(cause or "unknown")
