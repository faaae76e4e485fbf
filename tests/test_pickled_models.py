"""Whole attached models that earlier releases pickled still load and compute the same results."""

import pickle
import runpy
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose

import chainer_ref
import torch_port

FIXTURE_DIRECTORY = Path(__file__).parent / "pickled_models"
FIXTURE_NAMES = ["torch-0.1.0.pt", "torch-0.1.0.pickle", "torch-0.2.0.pt", "torch-0.2.0.pickle", "chainer-0.2.0.pickle"]


def load_fixture(name):
    """Return the package, the function that runs a model, and (model, expected results) by method."""
    path, framework = FIXTURE_DIRECTORY / name, name.partition("-")[0]
    fixtures = torch.load(path, weights_only=False) if path.suffix == ".pt" else pickle.loads(path.read_bytes())
    run_model = runpy.run_path(str(FIXTURE_DIRECTORY / "generate.py"))[f"run_{framework}_model"]
    assert len(fixtures) == (1 if "0.1.0" in name else 6)
    return torch_port if framework == "torch" else chainer_ref, run_model, fixtures


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_pickled_model_reproduces_the_results_of_its_release(name):
    _, run_model, fixtures = load_fixture(name)
    for method, (model, expected_results) in fixtures.items():
        for actual, expected in zip(run_model(model), expected_results, strict=True):
            assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=method)  # float32 on another CPU


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_pickled_model_keeps_its_sites_and_can_be_attached_again(name):
    package, _, fixtures = load_fixture(name)
    site_counts = {"mixfeat": 3, "inner-mixfeat": 3, "mn": 3, "ncmn0": 2, "ncmn1": 2, "ncmn2": 1}
    for method, (model, _) in fixtures.items():
        assert len(package.sites(model)) == site_counts[method]
        assert not package.random_layers(package.detach(model))
        assert len(package.sites(package.attach(model))) == 2
