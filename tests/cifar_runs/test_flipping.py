"""CIFAR-shaped images, such as SVHN's digits, are flipped only if they are official CIFAR or --augment requests it."""

import json
from pathlib import Path

import numpy as np
import pytest
from sweep_helpers import TINY_EXPERIMENT, run_mixfeat, write_experiment_file, write_fake_run

from cifar_runs.experiments import load_experiment
from cifar_runs.experiments.plan import Selection
from cifar_runs.sweep.records import get_run_path
from cifar_runs.sweep.reproduce import plan_sweep
from cifar_runs.sweep.tasks import SweepConfig
from cifar_runs.training.options import resolve_settings
from cifar_runs.training.single_run import plan_run

OPTIONS = {"model": "resnet8", "epochs": 2, "batch_size": 8}


@pytest.fixture
def digits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8), np.arange(20) % 10
    np.savez("digits.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    return tmp_path / "digits.npz"


def get_planned_augmentations(data, **changes):
    """The set of `augment` values that are planned for a single run and for a sweep."""
    run = plan_run("torch", "cpu", data, None, print, **OPTIONS, **changes)
    experiment = load_experiment(str(write_experiment_file(Path(), TINY_EXPERIMENT.replace("custom", "cifar10"))))
    sweep = plan_sweep(SweepConfig(Path(), "torch", data), experiment, Selection(changes=changes), print)
    return {run.settings.augment, *(cell.settings.augment for cell in sweep.cells)}


def test_unrecognized_data_is_flipped_only_with_explicit_augment(digits, capsys):
    assert get_planned_augmentations(digits) == {"crop"}
    assert capsys.readouterr().out.count("give --augment flip-crop") == 2
    assert get_planned_augmentations(digits, augment="flip-crop") == {"flip-crop"}
    assert not capsys.readouterr().out
    result = run_mixfeat(
        "train", "--data", digits, "--model=resnet8", "--epochs=1", "--batch-size=8", "--framework=chainer"
    )
    assert "cifar10 (not the official set), augment crop" in result.output


def test_official_cifar_is_flipped_by_default(digits, monkeypatch):
    monkeypatch.setattr("cifar_runs.data.sources._is_official", lambda *_: True)
    assert get_planned_augmentations(digits) == {"flip-crop"}


def test_release_0_1_runs_on_unrecognized_data_keep_flipping(digits):
    settings = resolve_settings(**OPTIONS)
    path = (
        write_fake_run(get_run_path(Path(), "torch", settings), settings, 50, epochs=1, official=False) / "config.json"
    )
    config = json.loads(path.read_text())
    del config["settings"]["augment"]
    path.write_text(json.dumps(config))
    assert get_planned_augmentations(digits) == {"flip-crop"}
