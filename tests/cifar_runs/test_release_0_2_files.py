"""Runs and a sweep that release 0.2.0 wrote still open, continue and report.

The fixture holds the output of `SWEEP` and of the commands in `TRAIN_OPTIONS`. `runs/interrupted` and the sweep's
second run were interrupted after epoch 2; unbroken.json has the losses that 0.2.0 gave without an interruption.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from inline_worker import install_in_process_worker
from run_helpers import evaluate_json, get_input_error, run_successfully, write_image_split
from sweep_helpers import read_report_csv

import cifar_runs
from cifar_runs import InputError
from cifar_runs.data import load_dataset
from cifar_runs.storage.run_directory import RunDirectory

FIXTURE = Path(__file__).with_name("format1_release_0_2")
SWEEP = "reproduce grid.toml --framework chainer --data data --device cpu --out sweep"
TRAIN = (
    "train --framework chainer --model wrn-10-0.25 --protocol mixfeat --dataset custom --batch-size 4 "
    "--precision fp64 --device cpu --data data"
)
TRAIN_OPTIONS = {
    "source": "--epochs 2 --train-size 8",
    "tuned": "--epochs 2 --train-size 4 --seed 1 --init-from runs/source --validation-size 6",
    "interrupted": "--epochs 4",
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    install_in_process_worker(monkeypatch)
    monkeypatch.setattr("cifar_runs.report.writing.render_figures", lambda *_: [])
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))


def run_train_command(name):
    return run_successfully(*f"{TRAIN} {TRAIN_OPTIONS[name]} --out runs/{name}".split())


def assert_matches_uninterrupted_run(path):
    actual = [[record["train_loss"], record["test_loss"]] for record in RunDirectory(path).read_log()]
    np.testing.assert_allclose(actual, json.loads(Path("unbroken.json").read_text())[path.name], rtol=1e-9)


def test_interrupted_run_continues_and_gains_class_names():
    assert cifar_runs.load_run("runs/interrupted").class_names is None
    assert cifar_runs.load_run("runs/interrupted", data="data").class_names == ("dog", "cat", "bird")
    assert "epoch 2/4" not in run_train_command("interrupted")
    assert_matches_uninterrupted_run(Path("runs/interrupted"))
    assert cifar_runs.load_run("runs/interrupted").class_names == ("dog", "cat", "bird")


def test_interrupted_sweep_continues_and_reports():
    assert "1 of 2 runs to do" in run_successfully(*SWEEP.split())
    for path in Path("sweep/runs/chainer").iterdir():
        assert_matches_uninterrupted_run(path)
    assert [(row["method"], row["n"]) for row in read_report_csv(Path("sweep"))] == [("vanilla", "1"), ("mixfeat", "1")]


def test_run_with_leaked_validation_split_is_marked_and_not_ranked():
    log = RunDirectory(Path("runs/tuned")).read_log()
    assert "source's training images unknown" in run_successfully("report", "runs")
    with pytest.raises(InputError, match="have not been checked"):
        cifar_runs.best_run("runs")

    assert "of the 6 validation images also occur" in run_train_command("tuned")
    assert RunDirectory(Path("runs/tuned")).read_log() == log
    result = evaluate_json("runs/tuned")
    assert result["validation_loss"] == pytest.approx(log[-1]["validation_loss"], rel=1e-9)
    assert f"trained on {result['overlap']['validation']} validation image" in run_successfully("report", "runs")
    with pytest.raises(InputError, match="trained on its validation images"):
        cifar_runs.best_run("runs")


def test_chain_of_source_runs_is_traced_without_stored_hashes():
    command = f"{TRAIN} --epochs 1 --init-from runs/tuned".split()
    # runs/source trained on 8 images, and runs/tuned on 4 of those.
    assert "trained on 8 of the 24 training images" in get_input_error(*command, "--validation-size", "18")
    Path("runs/source").rename("runs/renamed")
    run_successfully(*command, "--validation-size", "6", "--out", "new")
    assert evaluate_json("new")["overlap"] == {"test": 0, "validation": 0}

    shutil.rmtree("runs/renamed")
    assert "training images of its own source run" in get_input_error(*command, "--validation-size", "6")
    assert "source run are unknown" in run_successfully(*command)


def test_source_run_whose_data_is_missing_is_refused_until_its_command_is_repeated():
    data = load_dataset("custom", "data")
    train = {"x_train": data.train_images[::-1], "y_train": data.train_labels[::-1]}
    np.savez("reversed.npz", **train, x_test=data.test_images, y_test=data.test_labels)
    command = f"{TRAIN} --data reversed.npz --epochs 1 --init-from runs/source --validation-size 6 --out new".split()
    assert "its data is not found" in get_input_error(*command)
    run_train_command("source")
    run_successfully(*command)
    assert evaluate_json("new")["overlap"] == {"test": 0, "validation": 0}


def test_evaluate_takes_class_names_from_the_training_data():
    data = load_dataset("custom", "data")
    write_image_split("png/test", data.test_images, [("dog", "cat", "bird")[label] for label in data.test_labels])
    assert "--train-data" in get_input_error("evaluate", "runs/source", "--data", "png")
    result = evaluate_json("runs/source", "--data", "png", "--train-data", "data")
    assert result["test_loss"] == pytest.approx(RunDirectory(Path("runs/source")).read_log()[-1]["test_loss"], rel=1e-9)
