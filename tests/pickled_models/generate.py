"""Writes the fixtures of tests/test_pickled_models.py with the release that is on PYTHONPATH.

Usage: PYTHONPATH=<checkout of the release> python generate.py <version>
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import chainer_ref
import torch_port

# isort: split
import chainer
import chainer.links as L

METHODS = ["mixfeat", "inner-mixfeat", "mn", "ncmn0", "ncmn1", "ncmn2"]
X = np.random.default_rng(0).standard_normal((4, 2, 1, 2)).astype("f")


def build_torch_model():
    """The last convolution is a classifier, on which both releases put a site."""
    layers = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)
    return nn.Sequential(*layers, nn.Conv2d(2, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def build_chainer_model():
    layers = {"conv1": L.Convolution2D(2, 2, 1), "bn1": L.BatchNormalization(2), "relu": chainer_ref.layers.ReLU()}
    layers |= {"conv2": L.Convolution2D(2, 2, 1), "bn2": L.BatchNormalization(2), "head": L.Convolution2D(2, 3, 1)}
    return chainer_ref.layers.Sequential(layers)


def run_torch_model(model):
    """Return the output in training, the gradient of the input, and then the output at inference."""
    torch_port.set_source(model, np.random.default_rng(1))
    x = torch.tensor(X, requires_grad=True)
    y = model.train()(x)
    y.square().sum().backward()
    return [y.tolist(), x.grad.tolist(), model.eval()(x).tolist()]


def run_chainer_model(model):
    """Return the output in training, the gradient of the input, and then the output at inference."""
    chainer_ref.set_source(model, np.random.default_rng(1))
    x = chainer.Variable(X)
    y = model(x)
    chainer.functions.sum(y * y).backward()
    with chainer.using_config("train", False):
        return [y.array.tolist(), x.grad.tolist(), model(x).array.tolist()]


def attach_all_methods(package, build_model, version):
    if version == "0.1.0":  # its `attach` had only MixFeat
        return {"mixfeat": package.attach(build_model())}
    return {method: package.attach(build_model(), method=method) for method in METHODS}


def add_expected_results(models, run_model):
    return {method: (model, run_model(pickle.loads(pickle.dumps(model)))) for method, model in models.items()}


def main(version):
    torch.manual_seed(0)
    np.random.seed(0)
    directory = Path(__file__).parent
    fixtures = add_expected_results(attach_all_methods(torch_port, build_torch_model, version), run_torch_model)
    torch.save(fixtures, directory / f"torch-{version}.pt")
    (directory / f"torch-{version}.pickle").write_bytes(pickle.dumps(fixtures))
    if hasattr(chainer_ref, "attach"):
        models = attach_all_methods(chainer_ref, build_chainer_model, version)
        fixtures = add_expected_results(models, run_chainer_model)
        (directory / f"chainer-{version}.pickle").write_bytes(pickle.dumps(fixtures))


if __name__ == "__main__":
    main(sys.argv[1])
