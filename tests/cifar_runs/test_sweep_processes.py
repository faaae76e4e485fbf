"""Real processes: local workers, a Dask cluster on loopback, and signals. The parity check is not stubbed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from inline_worker import install_in_process_worker
from sweep_helpers import (
    LOOPBACK_ONLY_PRELUDE,
    TINY_EXPERIMENT,
    get_process_info,
    read_results,
    run_mixfeat,
    wait_until,
    write_experiment_file,
    write_tiny_dataset,
)

from cifar_runs.experiments import load_experiment
from cifar_runs.experiments.plan import Selection, plan_cells
from cifar_runs.sweep.local import open_local_pool
from cifar_runs.sweep.progress import TerminalProgress
from cifar_runs.sweep.records import Sweep
from cifar_runs.sweep.reproduce import ExecutionOptions, build_workload, run_sweep
from cifar_runs.sweep.status import read_run
from cifar_runs.sweep.tasks import SweepConfig

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
distributed, psutil = pytest.importorskip("distributed"), pytest.importorskip("psutil")

EPOCHS = 12
DASK_SCRIPT = f"{LOOPBACK_ONLY_PRELUDE}from dask.__main__ import main\nmain()"


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    """Bitwise results depend on the thread count."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
    torch.set_num_threads(previous_thread_count)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    return write_experiment_file(
        directory, TINY_EXPERIMENT.replace("epochs = 2", f"epochs = {EPOCHS}")
    ), write_tiny_dataset(directory)


def run_test_sweep(output_directory, inputs, epochs=EPOCHS, progress=TerminalProgress, **execution_options):
    experiment, setup = load_experiment(str(inputs[0])), SweepConfig(output_directory, "torch", inputs[1])
    sweeps = [
        Sweep(output_directory, experiment, "torch", plan_cells(experiment, Selection(changes={"epochs": epochs})))
    ]
    return run_sweep(build_workload(setup, sweeps, ExecutionOptions("cpu", **execution_options)), progress(setup))


@pytest.fixture(scope="module")
def expected_results(inputs, tmp_path_factory):
    """The results of an uninterrupted in-process sweep, which local and Dask workers must match bit for bit."""
    output_directory = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        install_in_process_worker(patch)
        assert run_test_sweep(output_directory, inputs) == {"finished": 4}
    return read_results(output_directory)


def list_live_children(pid):
    return [child for child in psutil.Process(pid).children(recursive=True) if is_alive(child)]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def try_suspend_mid_run(process, output_directory):
    """Suspend `process` if it is in the middle of a run, and return whether it was suspended."""
    process.suspend()
    locks = [file.path for file in process.open_files() if file.path.startswith(str(output_directory / "runs"))]
    runs = [read_run(Path(path).parent) for path in locks]
    if any(0 < run.epochs < EPOCHS - 1 for run in runs):
        return True
    process.resume()
    return False


@contextlib.contextmanager
def start_process(*arguments, **options):
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def start_cluster(directory):
    scheduler_file, loopback_options = (
        directory / "scheduler.json",
        ("--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"),
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            start_process(
                "-c", DASK_SCRIPT, "scheduler", *loopback_options, "--port=0", "--scheduler-file", scheduler_file
            )
        )
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        options = (*loopback_options, "--no-nanny", "--nthreads=1", "--memory-limit=0", "--local-directory", directory)
        workers = [stack.enter_context(start_process("-c", DASK_SCRIPT, "worker", address, *options)) for _ in range(2)]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=240)
            yield address, client, workers


def test_dask_sweep_with_killed_worker_matches_local_results(inputs, expected_results, tmp_path, capsys):
    output_directory = tmp_path / "out"
    with ThreadPoolExecutor(1) as thread, start_cluster(tmp_path) as (address, client, workers):
        sweep = thread.submit(run_test_sweep, output_directory, inputs, scheduler=address)
        killed_worker = psutil.Process(workers[0].pid)
        wait_until(
            lambda: (
                sweep.done()
                or ((output_directory / "runs").exists() and try_suspend_mid_run(killed_worker, output_directory))
            )
        )
        killed_worker.kill()
        assert sweep.result(240) == {"finished": 4}
        assert "Lost the worker" in capsys.readouterr().out
        assert read_results(output_directory) == expected_results
        assert [json.loads(path.read_text())["verdict"] for path in output_directory.glob("parity/*.json")] == [
            "agrees"
        ] * 2

        # A user's files, which are deleted before the worker could read them.
        (tmp_path / "lib").mkdir()
        (tmp_path / "lib/helper.py").write_text("from torch_port import MixFeat as Copy")
        (tmp_path / "mine.py").write_text(
            f"import sys; sys.path.append({str(tmp_path / 'lib')!r})\nfrom helper import Copy"
        )
        (tmp_path / "blend.py").write_text(
            "import torch_port\nclass Blend(torch_port.Mixup):\n"
            "    def __init__(self, sizes=(1,)):\n        super().__init__()\n        assert sizes == (2, 3)"
        )
        text = TINY_EXPERIMENT.replace('"vanilla", "mixfeat"', '"mine.py:Copy+blend.py:Blend"')
        user_experiment = write_experiment_file(tmp_path, text + "method_options.sizes = [[2, 3]]")

        class FileDeletingProgress(TerminalProgress):
            def __init__(self, setup):
                super().__init__(setup)
                (tmp_path / "mine.py").unlink()
                (tmp_path / "blend.py").unlink()
                (tmp_path / "lib/helper.py").unlink()

        assert run_test_sweep(
            tmp_path / "own", (user_experiment, inputs[1]), 1, FileDeletingProgress, scheduler=address
        ) == {"finished": 2}

        class InterruptingProgress(TerminalProgress):
            def update_active_jobs(self, jobs):
                if jobs and read_run(self.setup.get_run_path(jobs[0].settings)).epochs:
                    raise KeyboardInterrupt

        # A run of a million epochs must release the worker once its sweep has exited.
        with pytest.raises(KeyboardInterrupt):
            run_test_sweep(output_directory, inputs, 1_000_000, InterruptingProgress, scheduler=address)
        assert client.submit(abs, -1).result(60) == 1


def test_killed_sweep_resumes_to_identical_results(inputs, expected_results, tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    arguments = ("reproduce", inputs[0], "--data", inputs[1], "--out", output_directory, "--device=cpu")
    with start_process("-m", "mixfeat_cli", *arguments) as command:

        def stop_worker_mid_run(started_run_count):
            wait_until(
                lambda: (
                    command.poll() is not None or len(list(output_directory.glob("runs/torch/*"))) >= started_run_count
                )
            )
            [worker] = [child for child in list_live_children(command.pid) if "spawn_main" in str(child.cmdline())]
            wait_until(lambda: try_suspend_mid_run(worker, output_directory))
            return worker

        stop_worker_mid_run(1).kill()
        worker = stop_worker_mid_run(3)  # its successor, which has finished the vanilla and the MixFeat run of seed 0
        descendants = list_live_children(command.pid)
        command.kill()
        command.wait()
        worker.resume()
        wait_until(lambda: not any(map(is_alive, descendants)), 60)
    assert "unfinished" in {read_run(path).state for path in output_directory.glob("runs/torch/*")}
    install_in_process_worker(monkeypatch)
    monkeypatch.setattr("cifar_runs.report.writing.render_figures", lambda *_: [])
    assert run_mixfeat(*arguments).exit_code == 0
    assert read_results(output_directory) == expected_results


@pytest.mark.full
def test_sigint_stops_command_and_workers_with_one_message(inputs, tmp_path):
    arguments = ("reproduce", inputs[0], "--data", inputs[1], "--out", tmp_path, "--jobs=2", "--epochs=1000000")
    # A test run in a shell's background inherits an ignored Ctrl-C, and would pass that on to the command.
    options = {"process_group": 0, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with start_process("-m", "mixfeat_cli", *arguments, stderr=subprocess.PIPE, text=True, **options) as command:
        wait_until(lambda: len(list(tmp_path.glob("runs/torch/*/log.jsonl"))) == 2)
        descendants = list_live_children(command.pid)
        os.killpg(command.pid, signal.SIGINT)
        assert (
            command.communicate(timeout=60)[1] == "Interrupted. The same command carries on from the last checkpoint.\n"
        )
        assert command.returncode == 130
        wait_until(lambda: not any(map(is_alive, descendants)), 60)


STOP_TEST_SCRIPT = """
import signal, time, typer
from sleeping import sleep
from cifar_runs.commands import handle_command_errors
from cifar_runs.sweep.local import LocalWorker, open_local_pool

def restart_slowly(worker, reset_process=LocalWorker.reset_process):
    if worker.process:
        print("cleaning up", flush=True)
        time.sleep(0.5)
        if {cleanup_fails}:
            raise typer.Exit(1)
    return reset_process(worker)

signal.signal(signal.SIGINT, signal.default_int_handler)
LocalWorker.reset_process = restart_slowly

@typer.run
def command():
    with handle_command_errors(), open_local_pool(["cpu"], 2) as pool:
        for worker in pool.members:
            worker.start_task(sleep)
        time.sleep(600)
"""


@pytest.mark.parametrize("stop", ["two interrupts", "a clean-up that fails", "SIGTERM", "SIGKILL"])
def test_workers_exit_with_command(tmp_path, stop):
    (tmp_path / "sleeping.py").write_text("import time\ndef sleep(context): print('busy', flush=True); time.sleep(600)")
    script = STOP_TEST_SCRIPT.format(cleanup_fails=stop == "a clean-up that fails")
    with start_process(
        "-c", script, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as command:
        assert "".join(command.stdout.readline() for _ in range(2)).count("busy") == 2
        descendants = list_live_children(command.pid)
        try:
            command.send_signal(getattr(signal, stop, signal.SIGINT))
            if stop == "two interrupts":
                assert command.stdout.readline() == "cleaning up\n"
                command.send_signal(signal.SIGINT)
            later_output, errors = command.communicate(timeout=30)
            wait_until(lambda: not any(map(is_alive, descendants)), 30)
        finally:
            for process in filter(is_alive, descendants):
                process.kill()
    assert later_output.count("cleaning up") == (not stop.startswith("SIG"))
    assert "Traceback" not in errors and "leaked" not in errors


def test_jobs_divide_cpus_and_reuse_worker_process(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12), raising=False)
    with open_local_pool(["cpu"], 3) as pool:
        worker, process_infos = pool.members[0], set()
        for _ in range(2):
            worker.start_task(get_process_info)
            process_infos.add(wait_until(worker.poll_outcome).value)
    [(pid, thread_count)] = process_infos
    assert (thread_count, psutil.pid_exists(pid)) == ("4", False)
