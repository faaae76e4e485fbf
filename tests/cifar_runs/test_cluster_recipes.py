"""The manual's recipes for a cluster, on loopback. A stub `sbatch` runs each Slurm job as a local process."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from manual import CLUSTER_COMMAND_PATTERN, extract_console_commands
from sweep_helpers import (
    LOOPBACK_ONLY_PRELUDE,
    TINY_EXPERIMENT,
    read_report_csv,
    wait_until,
    write_experiment_file,
    write_tiny_dataset,
)

pytestmark = [pytest.mark.full, pytest.mark.skipif(os.name != "posix", reason="Slurm's commands are shell scripts")]

# A job's id is that of its process group.
SBATCH = f"""#!{sys.executable}
import pathlib, subprocess, sys
script = pathlib.Path(sys.argv[1]).read_text()
with open("jobs.log", "a") as log:
    job = subprocess.Popen(["bash", "-c", script], stdout=log, stderr=log, start_new_session=True)
pathlib.Path(f"job-{{job.pid}}").write_text(script)
print("Submitted batch job", job.pid)
"""
SCANCEL = '#!/bin/bash\nkill -KILL -- "-$1"\n'
LOOPBACK_CONFIG = {
    "scheduler-options": {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "worker-extra-args": ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"],
}


def build_slurm_script(directory):
    """Return the manual's script, changed to two jobs, a tiny experiment and paths in `directory`."""
    manual = (Path(__file__).parents[2] / "docs" / "reproducing.md").read_text(encoding="utf-8")
    (text,) = [block for block in re.findall(r"^```\w+\n(.*?)^```", manual, re.S | re.M) if "SLURMCluster" in block]
    experiment = write_experiment_file(directory, TINY_EXPERIMENT.replace("epochs = 2", "epochs = 200"))
    replacements = {
        "=16": "=2",
        "table1": experiment,
        "/shared/cifar": write_tiny_dataset(directory),
        "/shared/results": directory / "out",
    }
    assert all(old in text for old in replacements)
    return re.sub("|".join(replacements), lambda match: str(replacements[match[0]]), text)


def create_stub_environment(directory):
    files = {"sbatch": SBATCH, "scancel": SCANCEL, "sitecustomize.py": LOOPBACK_ONLY_PRELUDE}
    for name, text in (files | {"dask.json": json.dumps({"jobqueue": {"slurm": LOOPBACK_CONFIG}})}).items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)
    return os.environ | {
        "PATH": os.pathsep.join([str(directory), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")])),
        "DASK_CONFIG": str(directory / "dask.json"),
        "CUDA_VISIBLE_DEVICES": "",
    }


def kill_jobs(directory):
    for path in directory.glob("job-*"):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(path.name.removeprefix("job-")), signal.SIGKILL)


def test_slurm_recipe_finishes_sweep_after_jobs_are_killed(tmp_path):
    pytest.importorskip("dask_jobqueue")
    command, environment = [sys.executable, "-c", build_slurm_script(tmp_path)], create_stub_environment(tmp_path)
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True) as login_process:
        try:
            logs = tmp_path / "out" / "runs"
            wait_until(
                lambda: login_process.poll() is not None or any(log.stat().st_size for log in logs.rglob("log.jsonl"))
            )
            kill_jobs(tmp_path)
            assert login_process.wait(300) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(login_process.pid, signal.SIGKILL)
            kill_jobs(tmp_path)
    scripts = [path.read_text() for path in tmp_path.glob("job-*")]
    assert len(scripts) > 2 and all("#SBATCH --gres=gpu:1" in script for script in scripts)
    assert [len(log.read_text().splitlines()) for log in logs.rglob("log.jsonl")] == [200] * 4
    assert len(read_report_csv(tmp_path / "out")) == 2


def test_documented_dask_commands_finish_sweep(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        port = port_probe.getsockname()[1]
    replacements = {
        "head": "127.0.0.1",
        "8786": port,
        "--nworkers 4": "--nworkers 2",
        "table2": write_experiment_file(tmp_path),
    }
    replacements |= {"/shared/cifar": write_tiny_dataset(tmp_path), "/shared/results": tmp_path / "out"}
    scheduler, worker, sweep = (
        re.sub("|".join(replacements), lambda match: str(replacements[match[0]]), command).split()
        for command in extract_console_commands()
        if re.match(CLUSTER_COMMAND_PATTERN, command)
    )
    process_options = {"cwd": tmp_path, "env": create_stub_environment(tmp_path)}
    with contextlib.ExitStack() as stack:
        for command in (scheduler, worker):
            process = subprocess.Popen(
                [*command, *LOOPBACK_CONFIG["worker-extra-args"]], **process_options, start_new_session=True
            )
            stack.enter_context(process)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        assert subprocess.run(sweep, **process_options, timeout=300).returncode == 0
    assert len(read_report_csv(tmp_path / "out")) == 2
