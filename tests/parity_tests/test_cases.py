import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_port
from parity_tests import CouldNotCheck, ParityError
from parity_tests.backends.recording import read_arrays, read_cases, write_arrays
from parity_tests.backends.registry import get_backend
from parity_tests.cases.exchange import check_cases, export_cases
from parity_tests.report.rendering import render_text
from parity_tests.scenarios.recorded_cases import run_case
from parity_tests.verification.recording import DETERMINISTIC_KINDS, check_port

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "numpy_cases.py"))


@pytest.fixture(scope="module")
def completed_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cases") / "completed"
    for case in export_cases(directory, DETERMINISTIC_KINDS):
        write_arrays(directory, "actual", case.name, run_case(case, get_backend("torch"), "float32"))
    return directory


@pytest.fixture
def directory(completed_directory, tmp_path):
    return shutil.copytree(completed_directory, tmp_path / "cases")


def get_first_failure(*args):
    with pytest.raises(ParityError) as caught:
        check_cases(*args)
    return caught.value.report.failures[0]


def test_correct_results_agree(completed_directory):
    assert [check.status for check in check_cases(completed_directory).checks] == ["agrees"] * 23


def test_numpy_example_agrees_and_unselected_kinds_are_skipped(tmp_path):
    export_cases(tmp_path)
    EXAMPLE["write_results"](tmp_path)
    statuses = {check.name: check.status for check in check_cases(tmp_path, ["mix", "mixfeat", "sampler"]).checks}
    assert statuses["sampler: the permutation is uniform"] == "agrees"
    assert statuses["network"] == "skipped"


def test_faulty_external_sampler_is_reported_with_its_cause(tmp_path):
    (case,) = export_cases(tmp_path, ["sampler"])
    results = EXAMPLE["run_sampler"](**case.inputs, **case.settings | {"sigma": 0.04})
    write_arrays(tmp_path, "actual", "sampler", results)
    assert "σ² is used" in get_first_failure(tmp_path).cause
    write_arrays(tmp_path, "actual", "sampler", {key: array[:10] for key, array in results.items()})
    assert "has shape (10," in get_first_failure(tmp_path).detail


@pytest.mark.parametrize(
    ("name", "corrupt", "expected_cause"),
    [
        ("mixfeat-odd-batch", lambda results, inputs: {"gx": inputs["gy"]}, "passes through"),
        ("mix-three-cycle", lambda results, inputs: {"y": results["y"] * np.nan}, "NaN"),
        ("mix-three-cycle", lambda results, inputs: {"y": results["y"][None]}, "wrong shape"),
        ("mix-three-cycle", lambda results, inputs: {"y": results["y"].astype("float16")}, "all float32"),
        ("mix-three-cycle", lambda results, inputs: {"gx": None}, "lack gx"),
        ("network", lambda results, inputs: {k: v.astype(float) for k, v in results.items()}, "float32's precision"),
        ("batchnorm", lambda results, inputs: {"running_var": results["running_var"] + np.float32(0.9)}, "starts at 1"),
        (
            "nesterov-paper",
            lambda results, inputs: {k: 0 * v + inputs[k] for k, v in results.items()},
            "does not change",
        ),
        ("mn-paper", lambda results, inputs: {"gx": inputs["gy"]}, "plain MN keeps it"),
    ],
)
def test_incorrect_results_are_reported_with_their_cause(directory, name, corrupt, expected_cause):
    results = read_arrays(directory, "actual", name)
    results |= corrupt(results, read_arrays(directory, "inputs", name))
    write_arrays(directory, "actual", name, {key: array for key, array in results.items() if array is not None})
    assert expected_cause in get_first_failure(directory).cause


def test_default_batchnorm_eps_is_reported(directory, monkeypatch):
    backend = get_backend("torch")
    monkeypatch.setattr(torch_port, "BatchNorm", torch.nn.BatchNorm2d)
    (case,) = read_cases(directory, ["batchnorm"])[1]
    write_arrays(directory, "actual", case.name, run_case(case, backend, "float32"))
    assert get_first_failure(directory).cause == "BatchNorm eps is about 1e-05; the reference has 2e-05"
    assert [render_text(check.title) for check in check_port("cpu") if check.status == "differs"] == [
        "recorded batchnorm cases"
    ]


def test_missing_result_does_not_pass(directory):
    (directory / "actual" / "network.safetensors").unlink()
    assert "is missing" in get_first_failure(directory).detail
    shutil.rmtree(directory / "actual")
    with pytest.raises(CouldNotCheck, match="no results yet"):
        check_cases(directory)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(version=2), "version 2; this program reads"),
        (lambda manifest: manifest.update(cases=[]), "contains no case"),
        (lambda manifest: manifest.pop("cases"), "not a list of cases"),
        (lambda manifest: manifest["cases"][0].update(name="../x"), "no case can have the name"),
        (lambda manifest: manifest["cases"][0]["allowance"].update(y=float("inf")), "not finite"),
    ],
)
def test_invalid_manifest_is_rejected(directory, edit, message):
    manifest = json.loads((directory / "cases.json").read_text())
    edit(manifest)
    (directory / "cases.json").write_text(json.dumps(manifest))
    with pytest.raises(CouldNotCheck, match=message):
        check_cases(directory)


def test_unreadable_result_file_is_named_in_error(directory):
    (directory / "actual" / "batchnorm.safetensors").write_text("y = [1, 2]")
    with pytest.raises(CouldNotCheck, match=r"batchnorm\.safetensors cannot be read"):
        check_cases(directory)


def test_export_overwrites_nothing(directory):
    with pytest.raises(CouldNotCheck, match="not empty"):
        export_cases(directory)
    with pytest.raises(CouldNotCheck, match="cannot be written"):
        export_cases(directory / "cases.json")
    with pytest.raises(CouldNotCheck, match="Unknown kind"):
        export_cases(directory / "new", ["layer"])


def test_builtin_port_agrees_with_recording():
    assert [check.status for check in check_port("cpu")] == ["agrees"] * (1 + len(DETERMINISTIC_KINDS))
