"""The example ResNet-20 in Flax, on random and on the published weights."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("flax")

import jax
from flax import nnx, serialization

from parity_tests import verify_model

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "flax_resnet20.py"
pytestmark = pytest.mark.full


def test_example_agrees_with_reference():
    pytest.importorskip("chainer")
    report = verify_model("resnet20", flax_model=f"{EXAMPLE}:ResNet20", method="mixfeat")
    assert report.verdict == "agrees"


def test_converted_weights_reproduce_logged_test_error(real_cifar, mixfeat_command, tmp_path, monkeypatch):
    """The model runs on XLA in float32, as a user would run it."""
    from cifar_runs.data import load_dataset

    (run,) = (ROOT / "docs" / "results" / "full-run" / "runs" / "torch").glob("cifar10-resnet20-mixfeat-seed0-*")
    destination = tmp_path / "resnet20.msgpack"
    models = ("--torch", "resnet20", "--method", "mixfeat", "--flax", f"{EXAMPLE}:ResNet20")
    result = mixfeat_command("convert", run, destination, *models)
    assert result.exit_code == 0, result.output

    graph, state = nnx.split(nnx.eval_shape(lambda: runpy.run_path(str(EXAMPLE))["ResNet20"](rngs=nnx.Rngs(0))))
    nnx.replace_by_pure_dict(state, serialization.msgpack_restore(destination.read_bytes()))
    model = nnx.merge(graph, state)
    model.eval()

    monkeypatch.setenv("CIFAR10", str(real_cifar))
    images = runpy.run_path(str(ROOT / "examples" / "cifar_images.py"))["images"](10_000).transpose(0, 2, 3, 1)
    predict = jax.jit(lambda batch: model(batch).argmax(1))
    predictions = np.concatenate([predict(batch) for batch in np.split(images, 100)])
    error_count = (predictions != load_dataset("cifar10", real_cifar).test_labels).sum()
    logged = json.loads((run / "log.jsonl").read_text().splitlines()[-1])
    assert error_count / 100 == logged["test_error"] == 6.71
