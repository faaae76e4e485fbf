"""`mixfeat gpu-check` as a dry run on the CPU, and the plugin that keeps `tox -e gpu` from passing without a GPU."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cifar_runs.backends import load_backend
from cifar_runs.gpu_check import training_checks
from cifar_runs.gpu_check.checks import Check


def replace_checks(monkeypatch, **scripts):
    checks = [Check(name, 1, ["-c", script]) for name, script in scripts.items()]
    monkeypatch.setattr("cifar_runs.gpu_check.checks.list_checks", lambda device, working_directory: checks)


def read_statuses(path):
    return {name: result["status"] for name, result in json.loads(path.read_text())["checks"].items()}


def test_checks_continue_after_a_failure_a_crash_and_a_timeout(mixfeat_command, monkeypatch, tmp_path):
    replace_checks(
        monkeypatch,
        hangs="import time; print('began'); time.sleep(600)",
        fails="raise SystemExit('out of σ')",
        crashes="import os; os._exit(139)",
        passes="pass",
    )
    started, out = time.monotonic(), tmp_path / "result.json"
    result = mixfeat_command("gpu-check", "--minutes", 0.2, "--out", out)
    assert time.monotonic() - started < 12
    assert result.exit_code == 1 and "out of σ" in result.output and "1 of 4 checks passed on cuda" in result.output
    assert read_statuses(out) == {"hangs": "timed out", "fails": "failed", "crashes": "failed", "passes": "passed"}
    assert json.loads(out.read_text())["checks"]["hangs"]["output"] == "began\n"


def test_dry_run_of_one_check_passes_and_marks_the_others_not_run(mixfeat_command, tmp_path):
    out = tmp_path / "result.json"
    result = mixfeat_command("gpu-check", "--device=CPU", "--only=chainer-resuming", "--out", out)
    assert result.exit_code == 0 and "dry run" in result.output, out.read_text()
    statuses = read_statuses(out)
    assert statuses.pop("chainer-resuming") == "passed" and set(statuses.values()) == {"not run"}


@pytest.mark.full
def test_full_dry_run_passes(mixfeat_command, tmp_path):
    out = tmp_path / "result.json"
    assert mixfeat_command("gpu-check", "--device=cpu", "--out", out).exit_code == 0, out.read_text()
    assert set(read_statuses(out).values()) == {"passed"}


def test_a_missing_gpu_fails_and_is_never_replaced_by_the_cpu(capsys):
    assert training_checks.main("device", "torch", "cuda:99") == 2
    assert "cuda:99 was asked for" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "must name a new file"), (["--device=auto"], "Unknown device"), (["--only=party"], "mean 'parity'")],
)
def test_bad_options_are_refused_and_no_result_is_overwritten(mixfeat_command, tmp_path, options, message):
    (out := tmp_path / "result.json").write_text("earlier")
    result = mixfeat_command("gpu-check", "--out", out, *options)
    assert result.exit_code == 2 and message in result.output and out.read_text() == "earlier"


def test_nonreproducible_noise_fails_only_its_case(monkeypatch, capsys):
    seeds = iter(range(1000))
    monkeypatch.setattr(load_backend("chainer"), "derive_device_seed", lambda seed, step: next(seeds))
    assert training_checks.main("resuming", "chainer", "cpu") == 1
    output = capsys.readouterr().out
    assert "started on the CPU: the losses differ by 0.0e+00" in output and "Failed: noise from the device." in output


@pytest.mark.parametrize(("check", "message"), [("methods", "the losses differ"), ("learning", "the loss went")])
def test_a_trainer_that_does_not_update_fails(monkeypatch, check, message):
    monkeypatch.setattr(load_backend("chainer").mirror.NesterovAG, "update", lambda self: None)
    _, case = next(training_checks.CHECKS[check]("chainer", "cpu"))
    with pytest.raises(AssertionError, match=message):
        case()


def test_the_plugin_fails_a_skipped_test(tmp_path):
    (tmp_path / "test_it.py").write_text("import pytest\ndef test_it(): pytest.skip('needs CUDA')\n")
    plugin = ["-o", f"pythonpath={Path(__file__).parents[1].as_posix()}", "-p", "no_skips"]
    process = subprocess.run([sys.executable, "-m", "pytest", *plugin], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1 and "No test may be skipped here. Skipped: needs CUDA" in process.stdout
