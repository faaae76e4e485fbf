"""The committed full-length runs of ResNet-20, and what the manual says of them."""

import json
import math
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUNS = ROOT / "docs" / "results" / "full-run" / "runs" / "torch"


@pytest.fixture(params=["vanilla", "mixfeat"])
def run(request):
    (run_directory,) = RUNS.glob(f"cifar10-resnet20-{request.param}-seed0-*")
    return run_directory


def read_log(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def test_run_follows_paper_protocol(run):
    config, log = json.loads((run / "config.json").read_text()), read_log(run)
    paper_settings = {"epochs": 300, "batch_size": 128, "weight_decay": 5e-4, "train_size": None, "test_size": None}
    assert paper_settings.items() <= config["settings"].items() and config["data"]["official"]
    schedule = [0.05] * 150 + [0.005] * 75 + [0.0005] * 75
    assert [record["epoch"] for record in log] == list(range(1, 301))
    assert [record["lr"] for record in log] == pytest.approx(schedule)


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_documented_error_and_distance_match_log(run, page):
    method, text = run.name.split("-")[2], (ROOT / page).read_text("utf-8").replace("−", "-")
    row = re.search(rf"(?im)^\| {method}[^|]*\| \*\*(\S+)%\*\* \| (\S+) ± (\S+)% \| (\S+) SD \|", text)
    documented_error, published_error, standard_error, distance = map(float, row.groups())
    assert documented_error == read_log(run)[-1]["test_error"]
    assert f"{published_error} ± {standard_error}" in (RUNS.parents[1] / "report" / "report.md").read_text("utf-8")
    assert distance == round((documented_error - published_error) / (standard_error * math.sqrt(5)), 1)


@pytest.mark.full
@pytest.mark.parametrize("framework", ["torch", "chainer"])
def test_checkpoint_reproduces_logged_test_error(run, framework, real_cifar, mixfeat_command):
    options = ("--framework", framework, "--device", "cpu", "--data", real_cifar, "--json")
    result = json.loads(mixfeat_command("evaluate", run, *options).stdout)
    logged = read_log(run)[-1]
    print(run.name, framework, result["epoch"], result["test_error"], result["test_loss"], logged)
    assert (result["epoch"], result["test_images"], result["test_error"]) == (300, 10_000, logged["test_error"])
    assert result["test_loss"] == pytest.approx(logged["test_loss"], rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("run", ["mixfeat"], indirect=True)
@pytest.mark.parametrize(("port", "status"), [("ResNet20", 0), ("with_stock_eps", 1)])
def test_user_resnet20_is_verified_with_trained_weights(run, port, status, real_cifar, mixfeat_command, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("CIFAR10", str(real_cifar))
    models = ("--chainer", "resnet20", "--method", "mixfeat", "--torch", f"examples/user_resnet20.py:{port}")
    result = mixfeat_command(
        "verify", "model", *models, "--weights", run, "--inputs", "examples/cifar_images.py:images"
    )
    assert result.exit_code == status, result.output
