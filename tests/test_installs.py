"""Installs the package into a new environment outside the checkout, and runs its commands."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import venv
import zipfile

import pytest
from manual import (
    INSTALL_COMMAND_PATTERN,
    ROOT,
    extract_console_commands,
    get_expected_exit_code,
    get_shortening_options,
    is_documented_output,
)

TINY_OPTIONS = "--model resnet8 --dataset synthetic --epochs 1 --train-size 16 --test-size 8 --batch-size 8"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", directory, ROOT], check=True)
    return next(directory.glob("*.whl"))


@pytest.fixture
def git_url(tmp_path):
    """The URL of a repository that holds the working tree, including uncommitted changes."""
    repository = tmp_path / "repository.git"
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    command = ["git", "--git-dir", repository, "--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email=test"]
    subprocess.run([*command, "add", "."], cwd=ROOT, check=True)
    subprocess.run([*command, "commit", "--quiet", "--message", "The tree"], cwd=ROOT, check=True)
    return f"git+{repository.as_uri()}"


@pytest.mark.installs
def test_wheel_includes_py_typed_markers(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {f"{package}/py.typed" for package in ("chainer_ref", "torch_port", "cifar_runs", "parity_tests")} <= names


@pytest.mark.installs
def test_main_commands_run_after_each_install_method(wheel, git_url, tmp_path):
    """uv links PyTorch from its cache, as for tox's environments. pip installs the package and all else."""
    venv.create(tmp_path / "env", with_pip=True)
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", "-qp", tmp_path / "env", "torch==2.16.0"], check=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    environment = {**os.environ, "PATH": f"{tmp_path / 'env' / 'bin'}{os.pathsep}{os.environ['PATH']}"}

    def run_command(command, status=0, **variables):
        process = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )
        assert process.returncode == status, process.stdout + process.stderr
        return process

    def install_package(requirement, extra=""):
        run_command(f"python -m pip uninstall --yes mixfeat {'chainer' if extra else ''}")
        constraints = dict.fromkeys(("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"), (ROOT / "chainer-build.txt").as_uri())
        command = f'python -m pip install --no-compile "mixfeat{extra} @ {requirement}"'
        run_command(command, **constraints if extra else {})

    def get_reference_name(command):
        return json.loads(run_command(f"mixfeat {command} --json").stdout)["reference"]

    install_package(wheel.as_uri())
    assert "record" in get_reference_name("verify")
    assert "record" in get_reference_name("verify layer torch_port:MixFeat")
    assert "record" in get_reference_name("verify optimizer torch_port:NesterovAG")
    sweep_options = TINY_OPTIONS.removeprefix("--model resnet8")
    run_command(f"mixfeat reproduce table2 --method mixfeat --seeds 1 {sweep_options} --out sweep")
    assert (tmp_path / "sweep" / "report" / "report.html").exists()

    install_package(git_url)
    run_command(f"mixfeat train {TINY_OPTIONS} --out torch")
    install_line = (
        run_command(f"mixfeat train --framework chainer {TINY_OPTIONS}", status=2).stderr.strip().splitlines()[-1]
    )
    run_command(install_line)
    run_command(f"mixfeat train --framework chainer {TINY_OPTIONS} --out by-the-printed-line")

    install_package(wheel.as_uri(), "[chainer]")
    run_command(f"mixfeat train --framework chainer {TINY_OPTIONS} --out with-the-extra")
    assert "7.8.1" in get_reference_name("verify layer torch_port:MixFeat")
    assert "resnet8" in run_command("mixfeat report with-the-extra").stdout.lower().replace("-", "")


@pytest.mark.full
def test_readme_commands_run_in_fresh_clone(git_url, tmp_path):
    """Run each README command that takes under an hour, as written and in order, in a fresh clone."""
    clone, readme = tmp_path / "clone", extract_console_commands([ROOT / "README.md"])
    subprocess.run(["git", "clone", "--quiet", git_url.removeprefix("git+"), clone], check=True)
    venv.create(tmp_path / "env", with_pip=True)
    (tmp_path / "pin.txt").write_text("torch==2.16.0")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "TOX", "OMP"))}
    environment["PATH"] = f"{tmp_path / 'env' / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment["PIP_CONSTRAINT"] = str(tmp_path / "pin.txt")
    other_install_commands = [
        command
        for command in extract_console_commands()
        if re.match(INSTALL_COMMAND_PATTERN, command) and command not in readme
    ]
    for command in (*(command for command in readme if not get_shortening_options(command)), *other_install_commands):
        # CUDA's libraries are gigabytes, and `tox -e gpu` installs them.
        options, start_time = " --no-deps" if "[cuda" in command else "", time.monotonic()
        process = subprocess.run(
            command + options, shell=True, cwd=clone, env=environment, capture_output=True, text=True
        )
        print(f"{time.monotonic() - start_time:4.0f} s  {command}")
        assert process.returncode == get_expected_exit_code(readme.get(command, [])), process.stdout + process.stderr
        assert "does not provide the extra" not in process.stderr
        assert all(
            is_documented_output(documented_output, process.stdout) for documented_output in readme.get(command, [])
        ), process.stdout
