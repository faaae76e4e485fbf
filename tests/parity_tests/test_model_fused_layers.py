"""Projections are paired whether they are 1x1 convolutions or linear layers, and fused or split."""

import itertools

import pytest
import torch
from generated_pairs import F, L
from small_pairs import build_port, build_reference, get_first_failure
from torch import nn

from parity_tests import verify_model

CHANNELS = 6
# By kind: the layer's constructor, and its call on (batch, channels, length).
LINKS = {
    "linear": (
        L.Linear,
        lambda link, x: F.swapaxes(
            link(F.swapaxes(x, 1, 2).reshape(-1, CHANNELS)).reshape(len(x), x.shape[2], -1), 1, 2
        ),
    ),
    "conv1d": (lambda *widths: L.ConvolutionND(1, *widths, 1, initial_bias=0), lambda link, x: link(x)),
    "conv2d": (lambda *widths: L.Convolution2D(*widths, 1), lambda link, x: link(x[..., None])[..., 0]),
}
MODULES = {
    "linear": (nn.Linear, lambda module, x: module(x.mT).mT),
    "conv1d": (lambda *widths: nn.Conv1d(*widths, 1), lambda module, x: module(x)),
    "conv2d": (lambda *widths: nn.Conv2d(*widths, 1), lambda module, x: module(x[..., None])[..., 0]),
}


def build_attention_pair(reference_kind, reference_widths, port_kind, port_widths, scale=1.0):
    (create_link, call_link), (create_module, call_module) = LINKS[reference_kind], MODULES[port_kind]
    links = {f"link{index}": create_link(CHANNELS, width) for index, width in enumerate(reference_widths)}
    modules = {f"module{index}": create_module(CHANNELS, width) for index, width in enumerate(port_widths)}

    def run_reference(model, x):
        q, k, v = F.split_axis(F.concat([call_link(link, x) for link in links.values()]), 3, axis=1)
        return F.matmul(F.softmax(F.matmul(q, k, transa=True), axis=2), v, transb=True)

    def run_port(model, x):
        outputs = [call_module(module, x) for module in reversed(modules.values())]
        q, k, v = torch.cat(outputs[::-1], 1).chunk(3, 1)
        return (scale * q.mT @ k).softmax(2) @ v.mT

    return build_reference(run_reference, **links), build_port(run_port, **modules), (CHANNELS, 5)


def list_layouts():
    """Each split with one pair of kinds by default, and with every pair in the full run."""
    kinds = [("conv2d", "linear"), ("linear", "conv1d"), ("conv1d", "linear"), ("linear", "conv2d")]
    splits = [([12], [4, 4, 4]), ([4, 4, 4], [12]), ([12], [4, 8]), ([8, 4], [12]), ([12], [12])]
    for (kind_index, kind), (split_index, split) in itertools.product(enumerate(kinds), enumerate(splits)):
        marks = () if kind_index == split_index else pytest.mark.full
        yield pytest.param((kind[0], split[0], kind[1], split[1]), marks=marks, id=f"{kind}-{split}")


@pytest.mark.parametrize("layout", list(list_layouts()))
def test_projection_layout_agrees_unless_the_port_is_wrong(layout):
    assert verify_model(*build_attention_pair(*layout), inference_only=True).verdict == "agrees"
    failure = get_first_failure(*build_attention_pair(*layout, scale=0.5), inference_only=True)
    assert "path to the output" in failure.name
