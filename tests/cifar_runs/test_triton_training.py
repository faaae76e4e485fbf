"""Training with the Triton kernels gives the Chainer reference's losses."""

import json

import numpy as np
import pytest

import torch_port
from cifar_runs.backends import load_backend
from cifar_runs.data import load_dataset
from cifar_runs.protocol.batches import Batches

FAMILIES = ["resnet-b11", "densenet-bc10", "pyramidnet11"]


@pytest.mark.parametrize(
    ("model", "method"),
    [("densenet-bc10", "mixfeat"), ("wrn-10-0.25", "ncmn0"), ("wrn-10-0.25", "ncmn2"), ("wrn-10-0.25", "gaussian")],
)
def test_float64_steps_match_chainer(triton_device, tiny_data, tiny_settings, model, method):
    settings = tiny_settings(model=model, method=method, protocol="mixfeat", batch_size=3, test_size=3)
    batches = Batches(settings, tiny_data)
    port = load_backend("torch").Trainer(settings, batches, triton_device, "triton")
    reference = load_backend("chainer").Trainer(settings, batches, "cpu")
    for trainer in (port, reference):
        for step in range(2):
            trainer.train_step(step, 0.05)
    assert port.get_environment()["kernels"] == "triton"
    assert port.evaluate_split() == pytest.approx(reference.evaluate_split(), rel=1e-9)
    state = port.get_state()
    for name, array in reference.get_state().items():
        np.testing.assert_allclose(state[name], array, rtol=0, atol=1e-9, err_msg=name)


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "method"),
    [*(("resnet8", method) for method in torch_port.METHODS), *((model, "mixfeat") for model in FAMILIES)],
)
def test_command_matches_chainer_on_cifar10_crops(
    triton_interpreter, real_cifar, mixfeat_command, tmp_path, model, method
):
    cifar, crop = load_dataset("cifar10", real_cifar), np.s_[:, 12:20, 12:20]
    indices = np.unique(cifar.train_labels, return_index=True)[1]  # one image of each class
    np.savez(
        tmp_path / "crops.npz",
        x_train=cifar.train_images[indices][crop],
        y_train=cifar.train_labels[indices],
        x_test=cifar.test_images[:4][crop],
        y_test=cifar.test_labels[:4],
    )
    options = ["--model", model, "--method", method, "--dataset", "custom", "--data", tmp_path / "crops.npz"]
    options += ["--epochs", 2, "--train-size", 4, "--batch-size", 4, "--device", "cpu", "--precision", "fp64"]
    losses = {}
    for name, selection in {"triton": ["--kernels", "triton"], "chainer": ["--framework", "chainer"]}.items():
        assert mixfeat_command("train", *options, *selection, "--out", tmp_path / name).exit_code == 0
        records = map(json.loads, (tmp_path / name / "log.jsonl").read_text().splitlines())
        losses[name] = [[record["train_loss"], record["test_loss"]] for record in records]
    assert json.loads((tmp_path / "triton" / "config.json").read_text())["environments"][0]["kernels"] == "triton"
    print("largest relative difference", abs(np.divide(losses["triton"], losses["chainer"]) - 1).max())
    np.testing.assert_allclose(losses["triton"], losses["chainer"], rtol=1e-9)
