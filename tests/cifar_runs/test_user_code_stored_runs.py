"""Runs with a user's code that release 0.2.0 stored after their first epoch still open, continue and report.

expected.json has each run's options, its path, and the test losses of an uninterrupted run of that release.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from inline_worker import install_in_process_worker
from sweep_helpers import read_report_csv, run_mixfeat, write_experiment_file

import cifar_runs
import torch_port
from cifar_runs.training.evaluation import evaluate_run

FIXTURE = Path(__file__).parent / "release_0_2_0_user_code"
RUNS = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    """The fixture's files, with their paths recorded as that release did, and an import older than the runs."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    os.utime("lib/sizes.py", (0, 0))
    for run in RUNS.values():
        options = run["options"]
        paths = {
            role: str(tmp_path / options[role].partition(":")[0]) for role in {"data", "model", "method"} & {*options}
        }
        Path(run["path"], ".mixfeat-inputs.json").write_text(json.dumps({"format": 1, **paths}))


@pytest.mark.parametrize("name", RUNS)
def test_stored_run_evaluates_to_its_logged_loss(name):
    path = Path(RUNS[name]["path"])
    assert evaluate_run(path)["test_loss"] == pytest.approx(RUNS[name]["test_losses"][0], rel=1e-10)
    assert cifar_runs.load_run(path).epoch == 1


@pytest.mark.parametrize("name", ["sibling_import", "path_import", "conv_classifier", "chainer"])
def test_stored_run_continues_under_its_name(name):
    run = cifar_runs.train(**RUNS[name]["options"], quiet=True)
    assert run.path == Path(RUNS[name]["path"])
    assert [record["test_loss"] for record in run.log] == pytest.approx(RUNS[name]["test_losses"], rel=1e-10)
    assert evaluate_run(run.path)["test_loss"] == run.log[-1]["test_loss"]
    assert run_mixfeat("report", "runs").exit_code == 0
    assert [row["model"] for row in read_report_csv(Path("runs")) if row["n"] == "1"] == [run.settings.model]


def test_sweep_continues_stored_run_with_unhashed_import(tmp_path, monkeypatch):
    install_in_process_worker(monkeypatch)
    stored = RUNS["path_import"]
    settings = "".join(
        f"{key} = {value!r}\n" for key, value in stored["options"].items() if key not in ("data", "device")
    )
    experiment = write_experiment_file(tmp_path, f"seeds = 1\n[[grid]]\n{settings}")
    result = run_mixfeat("reproduce", experiment, "--data", "images.npz", "--out", ".")
    assert result.exit_code == 0, result.output
    assert list(Path("runs").rglob("*-path_import-*")) == [Path(stored["path"])]
    assert cifar_runs.load_run(stored["path"]).epoch == 2


def test_stored_run_is_not_continued_after_edit_of_unhashed_import():
    stored = RUNS["path_import"]
    Path("lib/sizes.py").write_text("WIDTH = 6")
    with pytest.raises(cifar_runs.InputError, match=r"did not record the hash of .*sizes\.py"):
        evaluate_run(Path(stored["path"]))
    assert cifar_runs.train(**stored["options"], quiet=True).path != Path(stored["path"])


def test_run_with_class_count_as_width_keeps_its_model_and_is_not_reused():
    stored = RUNS["width_first"]
    assert cifar_runs.load_run(stored["path"]).model[2].in_features == 3
    run = cifar_runs.train(**stored["options"], quiet=True)
    assert run.model[2].in_features == 8 and run.path != Path(stored["path"])


def test_only_a_stored_run_has_a_site_on_its_classifier():
    stored = RUNS["conv_classifier"]
    new_run = cifar_runs.train(**stored["options"], out="new", quiet=True)
    stored_run = cifar_runs.load_run(stored["path"])
    assert set(torch_port.sites(stored_run.model)) - set(torch_port.sites(new_run.model)) == {"1"}
    assert new_run.settings.name != stored_run.settings.name
