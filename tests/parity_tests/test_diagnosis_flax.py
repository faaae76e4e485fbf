"""Each of Flax's defaults that differs from PyTorch's is named."""

import runpy
from pathlib import Path

import pytest
from torch import nn

import torch_port
from parity_tests import ParityError, verify_model

pytest.importorskip("flax")

from flax import nnx


def wrap_pooling(module, function):
    """Return the factories of both models, with the pooling after a convolution."""
    return (
        lambda: nn.Sequential(nn.Conv2d(2, 3, 1), module),
        lambda rngs: nnx.Sequential(nnx.Conv(2, 3, (1, 1), rngs=rngs), function),
    )


MixFeat = runpy.run_path(str(Path(__file__).parents[2] / "examples/flax_resnet20.py"))["MixFeat"]
IMAGE = (2, 6, 6)
# name: (PyTorch's factory, Flax's, sample shape, the expected causes)
PAIRS = {
    "strided convolution": (
        lambda: nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1)),
        lambda rngs: nnx.Sequential(nnx.Conv(2, 3, (3, 3), 2, rngs=rngs)),
        IMAGE,
        ["the port has SAME padding"],
    ),
    "a layer as the whole model": (
        lambda: nn.Conv2d(2, 3, 3, 2, 1),
        lambda rngs: nnx.Conv(2, 3, (3, 3), 2, rngs=rngs),
        IMAGE,
        ["the port has SAME padding"],
    ),
    "transposed convolution": (
        lambda: nn.Sequential(nn.ConvTranspose2d(2, 3, 3, 2, 1, 1)),
        lambda rngs: nnx.Sequential(nnx.ConvTranspose(2, 3, (3, 3), (2, 2), rngs=rngs)),
        IMAGE,
        ["crops 0 before each axis; the reference crops 1"],
    ),
    "BatchNorm": (
        lambda: nn.Sequential(nn.BatchNorm2d(2, eps=1e-3)),
        lambda rngs: nnx.Sequential(nnx.BatchNorm(2, rngs=rngs)),
        IMAGE,
        ["eps is 1e-5", "momentum is 0.99; the reference's is 0.9 in Flax's", "takes the biased batch variance"],
    ),
    "LayerNorm and GELU": (
        lambda: nn.Sequential(nn.LayerNorm(4), nn.GELU()),
        lambda rngs: nnx.Sequential(nnx.LayerNorm(4, rngs=rngs), nnx.gelu),
        (4,),
        ["LayerNorm eps is 1e-6", "GELU is the tanh approximation; the reference's is exact"],
    ),
    "max pooling": (
        *wrap_pooling(nn.MaxPool2d(3, 2, 1), lambda x: nnx.max_pool(x, (3, 3), (2, 2), "SAME")),
        IMAGE,
        ["or SAME; the reference's is 1"],
    ),
    "average pooling": (
        *wrap_pooling(
            nn.AvgPool2d(3, 1, 1, count_include_pad=False), lambda x: nnx.avg_pool(x, (3, 3), padding="SAME")
        ),
        IMAGE,
        ["padding is counted as zeros; the reference's is ignored"],
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_default_of_flax_is_named(name):
    torch_model, flax_model, shape, expected_causes = PAIRS[name]
    with pytest.raises(ParityError) as caught:
        verify_model(torch_model=torch_model, flax_model=flax_model, input_shape=shape)
    causes = [check.cause or "unknown" for check in caught.value.report.failures if check.topic == "Layers"]
    assert len(causes) == len(expected_causes) and all(map(str.__contains__, causes, expected_causes)), causes


def test_state_fault_is_named_behind_another_when_draws_are_recovered():
    """Recovered draws rule out replacing activations, so the second BatchNorm has another input in each model."""

    def build_reference():
        norms = nn.BatchNorm2d(2, eps=1e-3), nn.BatchNorm2d(3, momentum=0.2)
        return nn.Sequential(norms[0], nn.Conv2d(2, 3, 1), torch_port.MixFeat(), norms[1])

    def build_port(rngs):
        norms = (nnx.BatchNorm(width, momentum=0.9, rngs=rngs) for width in (2, 3))
        return nnx.Sequential(next(norms), nnx.Conv(2, 3, (1, 1), rngs=rngs), MixFeat(rngs=rngs), next(norms))

    with pytest.raises(ParityError) as caught:
        verify_model(torch_model=build_reference, flax_model=build_port, input_shape=IMAGE)
    assert all(cause in str(caught.value) for cause in ("eps is 1e-5", "takes the biased", "momentum is 0.9"))
