"""Files written by release 0.1.0 still load, and the manual's reports are reproduced from their committed logs."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from inline_worker import install_in_process_worker
from sweep_helpers import read_report_csv, run_mixfeat

from cifar_runs.common.errors import InputError
from cifar_runs.storage.run_directory import RunDirectory
from cifar_runs.training.loop import train

RESULTS = Path(__file__).parents[2] / "docs" / "results"
UNFINISHED_RUN = Path(__file__).with_name("format1_run")  # two of four epochs, in Chainer
# The output of SWEEP and TRAIN in release 0.1.0, killed midway, with the report of that state.
# unbroken.json has the losses that 0.1.0 gave for the same runs without an interruption.
RELEASE_0_1_FILES = Path(__file__).with_name("format1_commands")
SWEEP = "reproduce own.toml --data images.npz --out sweep"
TRAIN = (
    "train --model wrn-10-0.25 --protocol mixfeat --dataset custom --data images.npz --epochs 8 --batch-size 8 "
    "--train-size 20 --test-size 10 --label-noise 0.1 --precision fp64 --seed 3"
)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    install_in_process_worker(monkeypatch)
    monkeypatch.chdir(shutil.copytree(RELEASE_0_1_FILES, tmp_path / "copy"))
    return tmp_path / "copy"


def run_command(command):
    result = run_mixfeat(*command.split())
    assert result.exit_code == 0, result.output
    return result.output


def assert_losses_match_release_0_1(directory, run_count):
    expected, runs = json.loads((RELEASE_0_1_FILES / "unbroken.json").read_text()), list(directory.iterdir())
    assert len(runs) == run_count
    for run in runs:
        losses = [[record["train_loss"], record["test_loss"]] for record in RunDirectory(run).read_log()]
        np.testing.assert_allclose(losses, expected[run.name], rtol=1e-9)


@pytest.mark.parametrize("sweep", sorted(path.parent.name for path in RESULTS.glob("*/report")))
def test_committed_report_is_reproduced_from_its_logs(sweep, tmp_path):
    run_mixfeat("report", RESULTS / sweep, "--out", tmp_path)
    assert (tmp_path / "report.md").read_bytes() == (RESULTS / sweep / "report" / "report.md").read_bytes()


@pytest.mark.parametrize("framework", ["torch", "chainer"])
def test_resumed_stored_run_matches_uninterrupted_run(tiny_data, tiny_settings, tmp_path, framework):
    settings = tiny_settings(model="wrn-10-0.25", method="mixfeat", protocol="mixfeat", augment="flip-crop")
    stored = shutil.copytree(UNFINISHED_RUN, tmp_path / "stored")
    assert RunDirectory(stored).read_checkpoint()[0] == 2
    resumed, expected = (train(settings, tiny_data, out, framework, "cpu") for out in (stored, tmp_path / "new"))
    for key in ("train_loss", "test_loss"):
        assert [record[key] for record in resumed] == pytest.approx([record[key] for record in expected], abs=1e-9)


@pytest.mark.parametrize("out", ["", "--out runs/torch/custom-wrn-10-0.25-mixfeat-seed3-08b86246d2"])
def test_train_finds_stored_run_and_keeps_its_augmentation(working_directory, out):
    output = run_command(f"{TRAIN} {out}")
    assert "Keeping --augment flip-crop" in output and "epoch 1/8" not in output
    assert "epoch 8/8" not in run_command(f"{TRAIN} {out}")
    assert_losses_match_release_0_1(working_directory / "runs/torch", 1)
    assert "1 run: 1 finished." in run_command("report runs")


def test_reproduce_resumes_and_extends_stored_sweep(working_directory):
    old_report = {path.name: path.read_bytes() for path in working_directory.glob("sweep/report/*")}
    assert "3 of 4 runs to do" in run_command(SWEEP)
    assert len(list(working_directory.glob("sweep/sweeps/*.json"))) == 1
    assert "2 of 2 runs to do" in run_command(f"{SWEEP} --seeds 2,")
    assert_losses_match_release_0_1(working_directory / "sweep/runs/torch", 6)
    assert {name: (working_directory / "sweep/report" / name).read_bytes() for name in old_report} == old_report
    with (working_directory / "sweep/report-2/report.csv").open(encoding="utf-8") as file:
        assert [(row["augment"], row["n"]) for row in csv.DictReader(file)] == [("flip-crop", "3")] * 2


def test_new_runs_next_to_stored_runs_are_not_flipped(working_directory, monkeypatch):
    monkeypatch.setattr("cifar_runs.report.writing.render_figures", lambda *_: [])
    shutil.rmtree(working_directory / "sweep/report")
    run_command(f"{SWEEP} --seeds 1 --method vanilla --augment crop")
    run_command(f"{SWEEP} --seeds 1 --method vanilla --epochs 1")
    assert [row["augment"] for row in read_report_csv(working_directory / "sweep")] == [
        "flip-crop",
        "flip-crop",
        "crop",
        "crop",
    ]
    run_command(f"{TRAIN} --epochs 1 --augment flip-crop")
    assert "augment crop" in run_command(
        f"{TRAIN} --epochs 1"
    )  # an earlier explicit --augment does not change the default


def test_unchecksummed_checkpoint_of_another_run_is_rejected(working_directory):
    [run_checkpoint] = working_directory.glob("runs/torch/*mixfeat*/checkpoint.safetensors")
    [sweep_checkpoint] = working_directory.glob("sweep/runs/torch/*mixfeat*/checkpoint.safetensors")
    shutil.copy(sweep_checkpoint, run_checkpoint)
    result = run_mixfeat(*TRAIN.split())
    assert result.exit_code == 2 and "is damaged or not of this run: its test loss is" in result.output


def test_new_run_rejects_checkpoint_without_checksum(tiny_data, tiny_settings, tmp_path):
    settings = tiny_settings(model="wrn-10-0.25", protocol="mixfeat")
    train(settings, tiny_data, tmp_path, "torch", "cpu")
    shutil.copy(UNFINISHED_RUN / "checkpoint.safetensors", tmp_path)
    with pytest.raises(InputError, match="has no checksum"):
        train(settings, tiny_data, tmp_path, "torch", "cpu")


def test_stored_run_on_reordered_cifar_keeps_its_test_subset(tiny_data, tiny_settings, tmp_path):
    """The stored config is edited to describe a run on the first 23 images of a longer, official test set."""
    stored = shutil.copytree(UNFINISHED_RUN, tmp_path / "stored")
    config = json.loads((stored / "config.json").read_text())
    config["settings"] |= {"test_size": 23, "dataset": "cifar10"}
    config["data"]["official"] = True
    (stored / "config.json").write_text(json.dumps(config))
    longer = {name: np.concatenate([getattr(tiny_data, name)] * 2) for name in ("test_images", "test_labels")}
    settings = tiny_settings(model="wrn-10-0.25", protocol="mixfeat", dataset="cifar10", test_size=23)
    resumed = train(settings, dataclasses.replace(tiny_data, name="cifar10", official=True, **longer), stored)
    expected = train(settings, tiny_data, tmp_path / "new")
    assert resumed[-1]["test_loss"] == pytest.approx(expected[-1]["test_loss"], abs=1e-9)
    assert "stored tests on the first images of a reordered CIFAR" in run_mixfeat("report", tmp_path).output


def test_init_from_recomputes_training_images_of_a_stored_run(working_directory):
    [source] = working_directory.glob("runs/torch/*")
    options = f"{TRAIN} --framework chainer --epochs 1 --train-size 8 --init-from {source} --out tuned"
    result = run_mixfeat(*options.split(), "--validation-size", 16)
    assert result.exit_code == 2 and "trained on 20 of the" in result.stderr
    assert "also occur" not in run_command(f"{options} --validation-size 4")
