"""By default `attach` puts no site on a convolutional classifier, and one on every other convolution."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
import torch
from torch import nn

import chainer_ref
import torch_port

TORCH_OPERATORS = {
    "relu": lambda h, features: h.relu(),
    "tanh": lambda h, features: h.tanh(),
    "pool": lambda h, features: h.mean((2, 3), keepdim=True),
    "flatten": lambda h, features: h.view(h.size(0), -1),
    "softmax": lambda h, features: nn.functional.log_softmax(h, 1),
    "scale": lambda h, features: h * 0.125,
    "add": lambda h, features: h + features[:, :4],
    "resize": lambda h, features: nn.functional.interpolate(h, (64, 64)),
    "inspect": lambda h, features: h if h.shape[1] == 0 else 1 / 0,  # cannot be traced
}
CHAINER_OPERATORS = {
    "relu": lambda h, features: F.relu(h),
    "tanh": lambda h, features: F.tanh(h),
    "pool": lambda h, features: F.mean(h, axis=(2, 3), keepdims=True),
    "flatten": lambda h, features: F.reshape(h, (len(h), -1)),
    "softmax": lambda h, features: F.log_softmax(h),
    "scale": lambda h, features: h * 0.125,
    "add": lambda h, features: h + features[:, :4],
    "resize": lambda h, features: F.resize_images(h, (64, 64)),
    "inspect": lambda h, features: h if h.shape[1] == 0 else 1 / 0,  # rejects every probe
}


def apply_steps(model, operators, features):
    h = features
    for step in model.steps:
        h = getattr(model, step)(h) if step in ("last", "bn", "linear") else operators[step](h, features)
    return h


class TorchModel(nn.Module):
    def __init__(self, kernel_size, steps):
        super().__init__()
        self.steps = steps
        self.stem, self.last = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, kernel_size, padding=kernel_size // 2)
        if "bn" in steps:
            self.bn = nn.BatchNorm2d(4)
        if "linear" in steps:
            self.linear = nn.Linear(4, 2)

    def forward(self, x):
        return apply_steps(self, TORCH_OPERATORS, (self.stem(x) + 0 * torch.rand(1)).tanh())


class ChainerModel(chainer.Chain):
    def __init__(self, kernel_size, steps):
        super().__init__()
        self.steps = steps
        with self.init_scope():
            self.stem = L.Convolution2D(None, 8, 3)
            self.last = L.Convolution2D(8, 4, kernel_size, pad=kernel_size // 2)
            if "bn" in steps:
                self.bn = L.BatchNormalization(4)
            if "linear" in steps:
                self.linear = L.Linear(4, 2)

    def __call__(self, x):
        return apply_steps(self, CHAINER_OPERATORS, F.tanh(self.stem(x)))


FRAMEWORKS = pytest.mark.parametrize(
    ("package", "model_type"), [(chainer_ref, ChainerModel), (torch_port, TorchModel)], ids=["chainer", "torch"]
)


@FRAMEWORKS
@pytest.mark.parametrize(
    ("kernel_size", "steps", "is_classifier"),
    [
        (1, "last pool flatten", True),
        (1, "pool last flatten scale softmax", True),
        (1, "last relu pool flatten", True),
        (3, "last pool flatten", True),
        (1, "last", True),
        (1, "last add resize", True),
        (1, "last inspect", True),
        (3, "last", False),
        (3, "last inspect", False),
        (3, "last relu pool flatten", False),
        (1, "last relu", False),
        (1, "pool last relu flatten", False),
        (1, "last tanh pool flatten", False),
        (1, "last add pool flatten", False),
        (1, "last bn relu pool flatten", False),
        (1, "last pool flatten linear", False),
    ],
)
def test_last_convolution_has_a_site_unless_it_computes_logits(package, model_type, kernel_size, steps, is_classifier):
    model = package.attach(model_type(kernel_size, steps.split()))
    assert list(package.sites(model)) == (["stem"] if is_classifier else ["stem", "last"])


@FRAMEWORKS
@pytest.mark.parametrize("method", ["gaussian", "inner-mixfeat", "mn"])
def test_classifier_has_a_site_only_if_where_selects_it(package, model_type, method):
    for where, expected in ((None, ["stem"]), ("last", ["last"])):
        model = package.attach(model_type(1, ["last", "pool"]), where=where, method=method)
        assert list(package.sites(model)) == expected


def test_search_changes_neither_the_model_nor_the_global_generators():
    port, reference = TorchModel(1, ["last", "bn"]), ChainerModel(1, ["last", "bn"])
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()
    torch_port.attach(port)
    chainer_ref.attach(reference)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)
    assert reference.stem.W.array is None and not reference.bn.avg_mean.any()


@pytest.mark.parametrize("package", [chainer_ref, torch_port])
def test_attached_wide_resnet_has_the_sites_of_the_built_one(package):
    attached = package.attach(package.build_model("wrn-10-1", 10, "vanilla"))
    assert len(package.sites(attached)) == len(package.random_layers(package.build_model("wrn-10-1", 10, "mixfeat")))
