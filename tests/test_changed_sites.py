"""In both frameworks, a site still acts after its layer is replaced, copied or frozen, or else it raises."""

import copy
import pickle

import chainer
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import chainer_ref
import torch_port

X = np.random.default_rng(0).standard_normal((5, 3, 4, 4))
METHODS = ["mixfeat", "inner-mixfeat", "gaussian", "mn", "ncmn0", "ncmn1", "ncmn2"]


@pytest.fixture(params=[chainer_ref, torch_port], ids=["chainer", "torch"])
def package(request):
    return request.param


def build_model(package, seed=0):
    layers = {"conv1": package.Conv(3, 4, 3), "bn1": package.BatchNorm(4), "relu": package.layers.ReLU()}
    block = package.layers.Sequential(layers | {"conv2": package.Conv(4, 3, 3), "bn2": package.BatchNorm(3)})
    model = package.place(package.layers.Sequential({"block": block}), "float64")
    package.initialize(model, np.random.default_rng(seed))
    return model


def run_model(package, model, train=True):
    torch.manual_seed(1)
    np.random.seed(1)
    if package is chainer_ref:
        with chainer.using_config("train", train):
            return model(X).array
    return model.train(train)(torch.tensor(X)).detach().numpy()


def replace_layer(model, path, layer):
    *parents, name = path.split(".")
    setattr(getattr(model, parents[0]) if parents else model, name, layer)


def get_layer(model, path):
    for name in path.split("."):
        model = getattr(model, name)
    return model


@pytest.mark.parametrize("path", ["block.conv1", "block.bn1", "block.conv2", "block.bn2", "block"])
@pytest.mark.parametrize("method", METHODS)
def test_replaced_layer_gets_the_site_of_the_original(package, method, path):
    model, expected_model = package.attach(build_model(package), method=method), build_model(package)
    layers = list(package.sites(model).values())
    for target_model in (model, expected_model):
        replace_layer(target_model, path, get_layer(build_model(package, seed=1), path))
    package.attach(expected_model, method=method)

    assert_allclose(run_model(package, model), run_model(package, expected_model), rtol=0, atol=1e-12)
    assert list(package.sites(model).values()) == layers
    assert package.get_state(model).keys() == package.get_state(expected_model).keys()


@pytest.mark.parametrize("path", ["block.conv1", "block.bn2", "block"])
@pytest.mark.parametrize("method", ["mixfeat", "ncmn0", "ncmn1", "ncmn2"])
def test_copy_of_a_layer_uses_the_current_weights(package, method, path):
    model, expected_model = (package.attach(build_model(package), method=method) for _ in range(2))
    replace_layer(model, path, copy.deepcopy(get_layer(model, path)))
    state = package.get_state(build_model(package, seed=1))
    for target_model in (model, expected_model):
        package.set_state(target_model, state)
    assert_allclose(run_model(package, model), run_model(package, expected_model), rtol=0, atol=1e-12)


@pytest.mark.parametrize("method", ["mixfeat", "ncmn2"])
def test_copies_and_pickles_follow_replacements_too(package, method):
    model = package.attach(build_model(package), method=method)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    if package is chainer_ref:
        copies.append(model.copy("copy"))
    expected = run_model(package, model)
    for target_model in copies:
        replace_layer(target_model, "block.conv2", build_model(package).block.conv2)
        assert_allclose(run_model(package, target_model), expected, rtol=0, atol=1e-12)
        assert set(package.sites(target_model).values()).isdisjoint(package.sites(model).values())


def test_replaced_layer_keeps_the_inference_scale_of_inner_mixfeat(package):
    model = package.attach(build_model(package), method="inner-mixfeat")
    expected = run_model(package, model, train=False)
    replace_layer(model, "block.conv1", build_model(package).block.conv1)
    assert_allclose(run_model(package, model, train=False), expected, rtol=1e-12)


@pytest.mark.parametrize("method", ["ncmn0", "ncmn1", "ncmn2"])
def test_replacement_of_another_kind_raises_in_training_until_detach(package, method):
    model = package.attach(build_model(package), method=method)
    replace_layer(model, "block.bn2", package.layers.Tanh())
    run_model(package, model, train=False)
    with pytest.raises(ValueError, match=r"BatchNorm 'block\.bn2' was replaced by Tanh\. Call detach"):
        run_model(package, model)
    package.detach(model)
    assert not package.random_layers(model)
    run_model(package, model)


@pytest.mark.parametrize("path", ["block", "block.bn2"])
def test_detached_submodule_stays_detached(package, path):
    model = package.attach(build_model(package), method="ncmn2")
    package.detach(get_layer(model, path))
    assert_allclose(run_model(package, model), run_model(package, build_model(package)), rtol=0, atol=1e-12)
    assert not package.sites(model)


class FrozenBlock(chainer.Chain):
    """Freezes its BatchNormalization links in Chainer's way, by the `train` setting around their calls."""

    def __init__(self, block):
        super().__init__()
        with self.init_scope():
            self.conv1, self.bn1, self.conv2, self.bn2 = block.conv1, block.bn1, block.conv2, block.bn2

    def __call__(self, x):
        h = chainer.functions.relu(self.call_frozen(self.bn1, self.conv1(x)))
        return self.call_frozen(self.bn2, self.conv2(h))

    def call_frozen(self, bn, x):
        with chainer.using_config("train", False):
            return bn(x)


@pytest.mark.parametrize("method", ["ncmn0", "ncmn1", "ncmn2"])
def test_frozen_batch_norm_gets_the_same_noise_in_both_frameworks(method):
    reference, port = FrozenBlock(build_model(chainer_ref).block), build_model(torch_port).block
    state = {name: array + ("running" in name) for name, array in torch_port.get_state(port).items()}
    for package, model in ((chainer_ref, reference), (torch_port, port)):
        package.set_state(package.attach(model, method=method), state)
        package.set_source(model, np.random.default_rng(1))
    port.bn1.eval()
    port.bn2.train(False)

    y = reference(X).array
    assert_allclose(port(torch.tensor(X)).detach(), y, rtol=0, atol=1e-12)
    assert not np.allclose(y, run_model(chainer_ref, reference, train=False))
    for package, model in ((chainer_ref, reference), (torch_port, port)):
        for name, array in package.get_state(model).items():
            assert_allclose(array, state[name], rtol=0, atol=0, err_msg=name)
