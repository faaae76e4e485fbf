"""Every built-in experiment trains and produces a report."""

import re

import pytest
from inline_worker import install_in_process_worker
from sweep_helpers import read_report_csv, run_mixfeat, write_tiny_dataset

from cifar_runs import experiments
from cifar_runs.experiments import BUILT_IN_NAMES, load_experiment
from cifar_runs.experiments.plan import Selection, plan_cells

# A model of the same family at or near its minimum depth. The replacements are distinct, so cells stay distinct.
SMALL_MODELS = {
    **{"resnet20": "resnet8", "resnet110": "resnet14", "resnet164": "resnet-b11", "pyramidnet272": "pyramidnet11"},
    **{"densenet40": "densenet7", "densenet-bc100": "densenet-bc10", "densenet-bc40-48": "densenet-bc10-4"},
    **{"cnn-16-3": "cnn-16-0.5", "cnn-16-10": "cnn-10-0.5", "wrn-22-5.4x2": "wrn-10-1x2"},
    **{"wrn-22-2": "wrn-16-1", "wrn-22-7.5": "wrn-10-1", "wrn-28-10": "wrn-10-1.5"},
}


def load_with_small_models(name):
    def replace_models(value):
        if isinstance(value, dict):
            return {key: replace_models(item) for key, item in value.items()}
        return list(map(replace_models, value)) if isinstance(value, list) else SMALL_MODELS.get(value, value)

    return experiments.parse_experiment(name, replace_models(load_experiment(name).document))


def run_and_check_experiment(names, output_directory, data, load, epochs=1):
    overrides = {"epochs": epochs, "eval_every": epochs, "train_size": 8, "batch_size": 8}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in overrides.items()]
    result = run_mixfeat(
        "reproduce", *names, *options, "--seeds=1", "--dataset=custom", "--data", data, "--out", output_directory
    )
    assert result.exit_code == 0, result.output
    rows, distinct_settings = read_report_csv(output_directory), set()
    for name in names:
        cells = plan_cells(load(name), Selection({"dataset": ["custom"]}, overrides))
        distinct_settings |= {cell.settings for cell in cells}
        experiment_rows = [row for row in rows if row["experiment"] == name]
        assert [(row["model"], row["method"]) for row in experiment_rows] == [
            (cell.settings.model, cell.settings.method) for cell in cells
        ]
        assert all(row["n"] == "1" and "shortened" in row["marks"] and not row["verdict"] for row in experiment_rows)
        assert "figure" not in name or (output_directory / "report" / f"{name}.svg").exists()
    assert len(re.findall(r"^\[\d+/", result.output, re.MULTILINE)) == len(distinct_settings)  # shared runs train once
    assert "Problems" not in (output_directory / "report" / "report.md").read_text(encoding="utf-8")


def test_built_in_experiments_run_with_small_models(tmp_path, monkeypatch):
    """Every method, option and protocol as built in, on 8×8 images and one seed."""
    install_in_process_worker(monkeypatch)
    monkeypatch.setattr(experiments, "load_experiment", load_with_small_models)
    run_and_check_experiment(BUILT_IN_NAMES, tmp_path / "out", write_tiny_dataset(tmp_path), load_with_small_models)
    assert len(list((tmp_path / "out").glob("runs/torch/*/correlation.json"))) == 10


@pytest.mark.full
@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_built_in_experiments_run_with_full_size_models(tmp_path, name):
    epochs = 20 if name in ("table1", "figure3") else 1  # the deepest networks need their running statistics
    run_and_check_experiment([name], tmp_path / "out", write_tiny_dataset(tmp_path), load_experiment, epochs)
