"""Tiny data and fake run directories, for the tests of sweeps and reports."""

import csv
import json
import os
import time

import numpy as np
from typer.testing import CliRunner

from cifar_runs.cli import app
from cifar_runs.experiments import load_experiment
from cifar_runs.experiments.plan import Selection, plan_cells
from cifar_runs.sweep.records import Sweep, get_run_path, write_sweep
from cifar_runs.sweep.tasks import Outcome

# Code to run at the start of a process. It exits if the process binds or connects to a non-loopback address.
LOOPBACK_ONLY_PRELUDE = """
import sys
def reject_non_loopback(event, arguments):
    if event in ("socket.bind", "socket.connect") and isinstance(arguments[1], tuple):
        if arguments[1][0] != "127.0.0.1":
            raise SystemExit(f"{event} {arguments[1]}")
sys.addaudithook(reject_non_loopback)
"""
TINY_EXPERIMENT = """
seeds = 2
[settings]
model = "resnet8"
dataset = "custom"
epochs = 2
batch_size = 8
[[grid]]
method = ["vanilla", "mixfeat"]
"""


def run_mixfeat(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write_tiny_dataset(directory, seed=0, image_size=8):
    rng, path = np.random.default_rng(seed), directory / f"tiny{seed}.npz"
    images, labels = rng.integers(256, size=(24, image_size, image_size, 3), dtype=np.uint8), np.arange(24) % 3
    np.savez(path, x_train=images[:16], y_train=labels[:16], x_test=images[16:], y_test=labels[16:])
    return path


def write_experiment_file(directory, text=TINY_EXPERIMENT, name="tiny.toml"):
    (directory / name).write_text(text, encoding="utf-8")
    return directory / name


def read_report_csv(output_directory):
    with (output_directory / "report" / "report.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_results(output_directory):
    """Return each run's log without its timings, and its checkpoint's bytes."""
    return {
        log.parent.name: (
            [json.loads(line) | {"seconds": 0} for line in log.read_text().splitlines()],
            log.with_name("checkpoint.safetensors").read_bytes(),
        )
        for log in output_directory.glob("runs/*/*/log.jsonl")
    }


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def write_fake_run(
    path,
    settings,
    error,
    *,
    epochs=None,
    diverged=False,
    frameworks=("torch",),
    digest="d",
    official=True,
    validation_error=None,
):
    """Write a run directory whose test error decreases to `error`. Nothing is trained."""
    path.mkdir(parents=True, exist_ok=True)
    config = {
        "format": 1,
        "settings": settings.stored,
        "data": {"sha256": digest * 64, "official": official},
        "environments": [{"from_epoch": index + 1, "framework": name} for index, name in enumerate(frameworks)],
    }
    (path / "config.json").write_text(json.dumps(config))
    last_epoch, lines = settings.epochs if epochs is None else epochs, []
    for epoch in range(1, last_epoch + 1):
        current_error, is_evaluated = error + 40 * (1 - epoch / settings.epochs) ** 4, epoch % settings.eval_every == 0
        record = {
            "epoch": epoch,
            "lr": 0.05,
            "train_loss": current_error / 60,
            "train_error": current_error / 2,
            "seconds": 1.0,
        }
        record |= (
            {"test_loss": current_error / 30, "test_error": current_error}
            if is_evaluated
            else {"test_loss": None, "test_error": None}
        )
        if settings.validation_size and validation_error is not None:
            record |= {"validation_loss": 1.0, "validation_error": validation_error}
        if diverged and epoch == last_epoch:
            record |= {"train_loss": None, "test_error": None, "diverged": True}
        lines.append(json.dumps(record) + "\n")
    (path / "log.jsonl").write_text("".join(lines))
    return path


def write_fake_sweep(output_directory, name, get_error, selection=None, framework="torch"):
    """Write a sweep directory. `get_error` returns a run's error, a dict of run options, or None to skip the run."""
    experiment = load_experiment(str(name))
    cells = plan_cells(experiment, selection or Selection())
    write_sweep(Sweep(output_directory, experiment, framework, cells))
    for settings in (settings for cell in cells for settings in cell.runs):
        if (result := get_error(settings)) is not None:
            arguments = {"frameworks": (framework,)} | (result if isinstance(result, dict) else {"error": result})
            write_fake_run(get_run_path(output_directory, framework, settings), settings, **arguments)
    return cells


def get_process_info(context):
    return Outcome("finished", value=(os.getpid(), os.environ["OMP_NUM_THREADS"]))
