"""A sweep's checks, scheduling and error handling, with an in-process worker."""

import errno
import functools
import json
import shutil

import pytest
from inline_worker import InlinePool, InlineWorker, install_in_process_worker
from sweep_helpers import (
    TINY_EXPERIMENT,
    read_report_csv,
    read_results,
    run_mixfeat,
    write_experiment_file,
    write_tiny_dataset,
)

from cifar_runs.common.errors import InputError
from cifar_runs.experiments import load_experiment
from cifar_runs.experiments.plan import Selection, plan_cells
from cifar_runs.storage.run_directory import RunDirectory
from cifar_runs.sweep import driver, estimate, local, tasks
from cifar_runs.sweep.progress import TerminalProgress
from cifar_runs.sweep.records import Sweep, read_failure
from cifar_runs.sweep.reproduce import ExecutionOptions, build_workload
from cifar_runs.sweep.tasks import Job, Outcome, SweepConfig
from cifar_runs.training import loop
from cifar_runs.training.options import resolve_settings


@pytest.fixture
def checked_devices(monkeypatch):
    monkeypatch.setattr(
        "cifar_runs.report.writing.render_figures", lambda *_: []
    )  # the report's tests cover the figures
    return install_in_process_worker(monkeypatch)


@pytest.fixture
def sweep(tmp_path, checked_devices):
    arguments = (write_experiment_file(tmp_path), "--data", write_tiny_dataset(tmp_path), "--out", tmp_path / "out")
    return functools.partial(run_mixfeat, "reproduce", *arguments)


def test_sweep_records_parity_and_skips_finished_runs(sweep, checked_devices, tmp_path):
    assert sweep("--tensorboard").exit_code == 0
    [record] = (tmp_path / "out" / "parity").glob("*.json")
    assert (checked_devices, json.loads(record.read_text())["verdict"]) == (["cpu"], "agrees")
    assert len(list(tmp_path.glob("out/runs/torch/*/tensorboard/events*"))) == 4
    for checkpoint in tmp_path.glob("out/runs/torch/*/*.safetensors"):
        checkpoint.unlink()
    assert "0 of 4 runs to do" in sweep().output
    assert "2 of 6 runs to do" in sweep("--seeds", 3).output
    assert [row["n"] for row in read_report_csv(tmp_path / "out")] == ["3", "3"]


@pytest.mark.parametrize(("status", "verdict"), [("differs", "differs"), ("skipped", "could not check")])
def test_sweep_trains_nothing_without_parity(sweep, monkeypatch, tmp_path, status, verdict):
    install_in_process_worker(monkeypatch, status)
    result = sweep()
    [record] = (tmp_path / "out" / "parity").glob("*.json")
    assert (result.exit_code, json.loads(record.read_text())["verdict"]) == (1, verdict)
    assert "parity is not shown on cpu" in result.output
    assert not (tmp_path / "out" / "runs").exists()


def test_report_compares_frameworks_in_one_directory(sweep, tmp_path):
    pytest.importorskip("chainer_ref")
    for framework in ("chainer", "pytorch"):
        result = sweep("--framework", framework, "--precision", "fp64", "--method", "mixfeat")
    assert "Chainer against PyTorch" in result.output
    assert [row["torch_minus_chainer"] for row in read_report_csv(tmp_path / "out")] == ["", "0"]


def test_sweep_continues_after_diverged_and_failed_runs_and_reports_them(sweep, monkeypatch, tmp_path):
    write_experiment_file(tmp_path, TINY_EXPERIMENT + "[[grid]]\nmethod = 'vanilla'\nlr = 1e30")
    train = loop.train

    def raise_once(settings, *arguments):
        if (settings.method, settings.seed) == ("mixfeat", 0):
            monkeypatch.setattr(loop, "train", train)
            raise RuntimeError("out of memory")
        return train(settings, *arguments)

    monkeypatch.setattr(loop, "train", raise_once)
    result = sweep()
    assert result.exit_code == 3
    assert "Of 6 runs, 2 diverged and 1 failed" in result.output
    assert "failed: RuntimeError: out of memory" in (tmp_path / "out/report/report.html").read_text(encoding="utf-8")
    assert [(row["n"], row["missing"]) for row in read_report_csv(tmp_path / "out")] == [
        ("2", ""),
        ("1", "1 failed"),
        ("0", "2 diverged"),
    ]
    assert "1 of 6 runs to do" in sweep().output
    assert [row["missing"] for row in read_report_csv(tmp_path / "out")] == ["", "", "2 diverged"]


@pytest.mark.parametrize("failing_epoch", [1, 2])
def test_sweep_stops_on_full_disk_and_resumes(sweep, monkeypatch, tmp_path, failing_epoch):
    """At epoch 2 the log is complete, and only the checkpoint shows that the run is unfinished."""
    sweep("--seeds", 1)
    expected_results, write = read_results(tmp_path / "out"), RunDirectory.write_checkpoint
    shutil.rmtree(tmp_path / "out")

    def write_until_full(run_directory, epoch, state):
        if epoch == failing_epoch:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(run_directory, epoch, state)

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "write_checkpoint", write_until_full)
        result = sweep("--seeds", 1)
    assert (result.exit_code, len(read_results(tmp_path / "out"))) == (2, 1)
    assert "The disk is full" in result.output
    assert sweep("--seeds", 1).exit_code == 0
    assert read_results(tmp_path / "out") == expected_results


def test_locked_run_is_retried_after_release(sweep, monkeypatch, tmp_path):
    first = plan_cells(load_experiment(str(tmp_path / "tiny.toml")), Selection())[0].settings
    run_directory = RunDirectory(tmp_path / "out/runs/torch" / first.name)
    lock, original_on_job_end = run_directory.lock_for_writing(), TerminalProgress.on_job_end
    lock.__enter__()

    def release_lock_after_other_runs(progress, job, outcome):
        original_on_job_end(progress, job, outcome)
        if progress.outcome_counts.total() == 3:
            assert not run_directory.config_path.exists()
            lock.__exit__(None, None, None)

    monkeypatch.setattr(TerminalProgress, "on_job_end", release_lock_after_other_runs)
    monkeypatch.setattr(driver, "_BUSY_RETRY_SECONDS", 0.01)
    result = sweep()
    assert result.exit_code == 0
    assert f"[4/4] {first.name}" in result.output


@pytest.mark.parametrize(
    "options", ["--seeds 1", "--seeds 1-2", "--method mixfeat", "--epochs 3", "--framework chainer"]
)
def test_sweep_rejects_data_that_differs_from_stored_runs(sweep, tmp_path, options):
    sweep("--seeds", 1, "--method", "vanilla")
    result = sweep(*options.split(), "--data", write_tiny_dataset(tmp_path, seed=1))
    assert result.exit_code == 2
    assert "has other custom images or labels" in result.output
    assert len(list(tmp_path.glob("out/runs/*/*"))) == len(list(tmp_path.glob("out/sweeps/*.json"))) == 1


def test_runs_fail_if_data_changes_during_sweep(sweep, monkeypatch, tmp_path):
    def replace_data_and_clear_cache(*_):
        write_tiny_dataset(tmp_path, seed=1).replace(tmp_path / "tiny0.npz")
        tasks._load_cached_dataset.cache_clear()

    monkeypatch.setattr(TerminalProgress, "update_active_jobs", replace_data_and_clear_cache)
    result = sweep()
    assert "have changed since the sweep began" in result.output
    assert (result.exit_code, len(read_results(tmp_path / "out"))) == (3, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data", "absent.npz"], "does not exist"),
        (["--test-size", "99"], "the data has only 8"),
        (["--device", "cuda:99"], "cuda:99 was asked for"),
        (["--framework", "chainr"], "Did you mean 'chainer'"),
        (["--model", "resnet8,DenseNet-BC(40, 48)"], "with model densenet-bc40-48"),
        (["--method", "vanilla,1d-mixfeat"], "with method 1d-mixfeat"),
        (["--dataset", "synthetic"], "Leave out --data"),
        (["--scheduler", "tcp://127.0.0.1:1", "--jobs", "2"], "do not apply"),
        (["figure7"], "a separate command"),
    ],
)
def test_invalid_options_are_rejected_before_any_run(sweep, tmp_path, options, message):
    result = sweep(*options)
    assert result.exit_code == 2
    assert message in result.output
    assert not list(tmp_path.glob("out/**/*.json"))


def test_figure7_accepts_only_its_options(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(
        "cifar_runs.analyses.figure7.run_figure7_experiment", lambda *arguments: calls.append(arguments)
    )
    assert run_mixfeat("reproduce", "Figure7", "--out", tmp_path, "--seeds", 2, "--epochs", 5).exit_code == 0
    assert "--dry-run does not apply to figure7" in run_mixfeat("reproduce", "figure7", "--dry-run").output
    assert calls == [(tmp_path, "torch", [0, 1], 5)]


def test_dry_run_estimates_time_and_writes_nothing(monkeypatch, tmp_path):
    speeds = []

    def measure_in_process(pool, setup, job):
        speeds.append(estimate.measure_speed(setup, job.settings, tasks.WorkerContext("cpu")).value)
        return speeds[-1]

    monkeypatch.setattr(estimate, "_measure_in_worker", measure_in_process)
    monkeypatch.setattr(tasks, "load_dataset", None)  # no download
    options = ("--method=mixfeat", "--model=resnet20", "--batch-size=2", "--jobs=2", "--device=cpu")
    result = run_mixfeat("reproduce", "table1", "table2", *options, "--out", tmp_path / "out", "--dry-run")
    [speed] = speeds
    epoch_seconds = 50_000 * speed.train_seconds_per_image + 10_000 * speed.test_seconds_per_image
    run_seconds = speed.setup_seconds + 300 * epoch_seconds
    assert result.output.count(f"not started, about {estimate.format_duration(run_seconds)}") == 10
    assert f"10 of 10 runs to do: about {estimate.format_duration(5 * run_seconds)} on this machine" in result.output
    assert not (tmp_path / "out").exists()


class StubWorker(InlineWorker):
    """Trains nothing. `get_outcome` gives each job's outcome, and `events` records each task's device and job."""

    def __init__(self, device, events, get_outcome=lambda job: Outcome("finished", value=1.0)):
        self.device, self.events, self.get_outcome, self.job = device, events, get_outcome, None

    def start_task(self, task):
        self.job = task.args[1] if task.func is tasks.train_job else None
        self.events.append((self.device, self.job))

    def poll_outcome(self):
        job, self.job = self.job, None
        return self.get_outcome(job) if job else Outcome("finished")


def run_driver(tmp_path, pool, jobs, validate_check=lambda device, outcome: None):
    setup = SweepConfig(tmp_path, "torch")
    sweep = driver.Driver(setup, [], validate_check, progress := TerminalProgress(setup))
    sweep.check_devices(pool)
    with progress.render_progress(len(jobs), len(jobs)):
        sweep.run_jobs(pool, jobs)
    return progress.outcome_counts


def test_only_small_models_share_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("cifar_runs.backends.torch.backend.count_gpus", lambda: 2)
    experiment, setup = load_experiment("table1"), SweepConfig(tmp_path, "torch")
    cells = plan_cells(experiment, Selection({"model": ["resnet20", "pyramidnet272"]}))
    sweeps = [Sweep(tmp_path, experiment, "torch", cells)]
    workload, events, loads = build_workload(setup, sweeps, ExecutionOptions()), [], set()
    pool = InlinePool(
        *(
            StubWorker(worker.device, events)
            for worker in local.LocalPool(workload.devices, workload.runs_per_device).members
        )
    )
    pool.wait_for_task = lambda: loads.update(
        tuple(worker.job.settings.model for worker in pool.members if worker.job and worker.device == device)
        for device in workload.devices
    )
    assert run_driver(tmp_path, pool, workload.pending) == {"finished": 60}
    assert events[:2] == [("cuda:0", None), ("cuda:1", None)]
    assert all(job for _, job in events[2:])
    assert {load for load in loads if "pyramidnet272" in load} == {("pyramidnet272",)}
    assert max(loads, key=len) == ("resnet20",) * 4
    single_gpu_workload = build_workload(setup, sweeps, ExecutionOptions("cuda:1", runs_per_gpu=2))
    assert (single_gpu_workload.devices, {job.runs_per_device for job in single_gpu_workload.runs}) == (["cuda:1"], {2})


def test_late_worker_is_checked_before_training(tmp_path):
    events = []
    pool = InlinePool(StubWorker("early", events))
    pool.wait_for_task = lambda: len(events) == 2 and pool.members.append(StubWorker("late", events))

    def validate_check(device, outcome):
        if device == "late":
            raise InputError("differs")

    with pytest.raises(InputError, match="differs"):
        run_driver(tmp_path, pool, [Job(resolve_settings(seed=seed)) for seed in range(9)], validate_check)
    assert [job for device, job in events if device == "late"] == [None]


def test_run_fails_after_three_worker_losses_and_others_continue(tmp_path):
    events, jobs = [], [Job(resolve_settings(seed=seed)) for seed in range(2)]
    worker = StubWorker(
        "cpu", events, lambda job: Outcome("finished" if job.settings.seed else "lost", "signal 9", value=1)
    )
    assert run_driver(tmp_path, InlinePool(worker), jobs) == {"failed": 1, "finished": 1}
    assert [job for _, job in events[1:]] == [jobs[0]] * 3 + [jobs[1]]
    assert "died 3 times" in read_failure(SweepConfig(tmp_path, "torch").get_run_path(jobs[0].settings))
