"""The fused path on all of CIFAR-10, as a user runs it."""

import subprocess
import sys
import time

import pytest

from cifar_runs.storage.run_directory import RunDirectory


@pytest.mark.full
def test_four_epochs_learn_and_a_killed_run_ends_with_the_same_bits(real_cifar, tmp_path):
    def start_training(name):
        options = ["--epochs", "4", "--device", "cpu", "--data", real_cifar, "--out", tmp_path / name]
        return subprocess.Popen([sys.executable, "-m", "mixfeat_cli", "train", *options])

    process, killed = start_training("killed"), RunDirectory(tmp_path / "killed")
    while process.poll() is None and not (killed.log_path.exists() and killed.log_path.read_text().count("\n") > 1):
        time.sleep(1)
    time.sleep(3)
    process.kill()
    process.wait()
    assert len(killed.read_log()) < 4
    assert start_training("killed").wait() == start_training("uninterrupted").wait() == 0
    uninterrupted = RunDirectory(tmp_path / "uninterrupted")
    assert killed.checkpoint_path.read_bytes() == uninterrupted.checkpoint_path.read_bytes()
    assert uninterrupted.read_log()[-1]["test_error"] < 35
