"""A write that is killed or fails leaves no truncated file, and the same command then succeeds."""

import errno
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from parity_tests.cases.exchange import export_cases
from parity_tests.checkpoints.writers import write_checkpoints
from parity_tests.convert import convert_checkpoint
from parity_tests.errors import CouldNotCheck

# The kernel kills the process in the middle of the first write that takes a file past the limit.
LIMIT_FILE_SIZE = """
import resource, signal, sys
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
"""
OPTIMIZER_STATE, MODEL_STATE = {"t": np.array(3)}, {"W": np.ones(4096)}


def run_until_killed(imports, statement, *arguments):
    process = subprocess.run([sys.executable, "-c", imports + LIMIT_FILE_SIZE + statement, *arguments], check=False)
    assert process.returncode == -signal.SIGXFSZ


def read_tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_killed_conversion_leaves_no_destination_and_can_be_repeated(tmp_path, suffix):
    source, destination = tmp_path / "source.safetensors", tmp_path / f"model{suffix}"
    save_file({"stem.conv.weight": np.ones((64, 3, 3, 3), np.float32)}, source)
    run_until_killed(
        "from parity_tests.convert import convert_checkpoint", "convert_checkpoint(*sys.argv[1:])", source, destination
    )
    assert not destination.exists()
    assert convert_checkpoint(source, destination) == convert_checkpoint(source, destination)
    assert set(tmp_path.iterdir()) == {source, destination}


def test_kill_during_second_file_leaves_neither(tmp_path):
    run_until_killed(
        "import numpy, pathlib; from parity_tests.checkpoints.writers import write_checkpoints",
        "write_checkpoints({pathlib.Path(p): {'W': numpy.ones(4096**i)} for i, p in enumerate(sys.argv[1:])})",
        tmp_path / "first.npz",
        tmp_path / "second.npz",
    )
    assert not list(tmp_path.glob("*.npz"))


@pytest.mark.parametrize("suffix", [".npz", ".pt"])
def test_pair_with_one_file_published_is_completed(tmp_path, suffix):
    contents = {tmp_path / f"model.optimizer{suffix}": OPTIMIZER_STATE, tmp_path / f"model{suffix}": MODEL_STATE}
    write_checkpoints(contents)
    expected = read_tree(tmp_path)
    (tmp_path / f"model{suffix}").unlink()
    write_checkpoints(contents)
    assert read_tree(tmp_path) == expected


def test_file_system_without_hard_links_is_supported(tmp_path, monkeypatch):
    def reject_link(source, destination):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", reject_link)
    write_checkpoints({tmp_path / "model.npz": MODEL_STATE})
    assert len(read_tree(tmp_path)) == 1 and np.load(tmp_path / "model.npz")["W"].sum() == 4096


def test_file_created_during_the_write_is_kept_and_the_pair_rolled_back(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: (tmp_path / "model.npz").write_text("another process"))
    with pytest.raises(ValueError, match="never overwritten"):
        write_checkpoints({tmp_path / "model.optimizer.npz": OPTIMIZER_STATE, tmp_path / "model.npz": MODEL_STATE})
    assert list(read_tree(tmp_path).values()) == [b"another process"]


def test_killed_case_export_can_be_repeated(tmp_path):
    directory = tmp_path / "killed"
    run_until_killed("from parity_tests.cases.exchange import export_cases", "export_cases(sys.argv[1])", directory)
    export_cases(directory)
    export_cases(tmp_path / "uninterrupted")
    assert read_tree(directory) == read_tree(tmp_path / "uninterrupted")
    (directory / "cases.json").write_text("edited")
    with pytest.raises(CouldNotCheck, match="not empty"):
        export_cases(directory)
    assert (directory / "cases.json").read_text() == "edited"
