"""A network's case locates a port's faults, from whichever activations the port wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torch_port
from parity_tests import CouldNotCheck, ParityError
from parity_tests.backends.recording import RECORDING_DIRECTORY, get_activation_key, read_cases, write_arrays
from parity_tests.backends.registry import get_backend
from parity_tests.cases.exchange import check_cases, export_cases
from parity_tests.cases.layer_formulas import compute_output
from parity_tests.scenarios.recorded_cases import run_case

(CASE,) = read_cases(RECORDING_DIRECTORY, ["network"])[1]
BATCH_NORMS = [layer.name for layer in CASE.layers if layer.kind == "norm"]
STRIDED_CONVOLUTIONS = ["stage2.0.branch.conv1", "stage3.0.branch.conv1"]
# What a port writes of each activation, by its endpoint. None omits it.
STYLES = {
    "all": lambda endpoint, array: array,
    "channels last": lambda endpoint, array: np.moveaxis(array, 1, -1),
    "outputs only": lambda endpoint, array: array if endpoint == "y" else None,
    "none": lambda endpoint, array: None,
}
parametrize_dtype = pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.full)])


def apply_same_padding(model):
    for layer in map(model.get_submodule, STRIDED_CONVOLUTIONS):
        layer.forward = lambda x, w=layer.weight: torch.conv2d(nn.functional.pad(x, (0, 1, 0, 1)), w, stride=2)


def set_eps(model, eps=1e-5):
    for layer in map(model.get_submodule, BATCH_NORMS):
        layer.eps = eps


def apply_biased_variance(model):
    def remove_correction(layer, args, y):
        if layer.training:
            x = args[0].detach()
            layer.running_var.data += 0.1 * (x.var((0, 2, 3), correction=0) - x.var((0, 2, 3)))

    for layer in map(model.get_submodule, BATCH_NORMS):
        layer.register_forward_hook(remove_correction)


@pytest.fixture
def check_port(tmp_path, monkeypatch):
    """Return the report on our port with `faults`, which are functions that modify it."""
    build_model = torch_port.build_model

    def run_and_check(faults, dtype, style="all"):
        activations = {}

        def build_faulty_model(*args):
            model = build_model(*args)
            for inject_fault in faults:
                inject_fault(model)
            for name, _, _ in CASE.layers:

                def store_activations(layer, args, y, name=name):
                    for endpoint, tensor in (("x", args[0]), ("y", y)):
                        if (array := STYLES[style](endpoint, tensor.detach().numpy().copy())) is not None:
                            activations[get_activation_key(layer.training, name, endpoint)] = array

                model.get_submodule(name).register_forward_hook(store_activations)
            return model

        monkeypatch.setattr(torch_port, "build_model", build_faulty_model)
        export_cases(tmp_path, ["network"])
        write_arrays(tmp_path, "actual", "network", run_case(CASE, get_backend("torch"), dtype) | activations)
        try:
            return check_cases(tmp_path)
        except ParityError as error:
            return error.report

    return run_and_check


def list_faults(report):
    """Each failure's location and cause, without the last row, which is for the whole case."""
    return [(check.name.removeprefix("network: "), check.cause or "unknown") for check in report.failures[:-1]]


def test_layer_formulas_reproduce_the_recorded_activations():
    state = CASE.cast_inputs("float64")
    for train, layer in ((train, layer) for train in (True, False) for layer in CASE.layers):
        prefix = f"{layer.name}."
        arrays = state if train else state | CASE.expected
        weights = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
        x, y = (CASE.activations[get_activation_key(train, layer.name, endpoint)] for endpoint in "xy")
        np.testing.assert_allclose(compute_output(layer.kind, x, weights, layer.settings, train), y, atol=1e-13)


@parametrize_dtype
@pytest.mark.parametrize("style", STYLES)
def test_correct_port_agrees(check_port, dtype, style):
    report = check_port([], dtype, style)
    assert (report.verdict, report.notes) == ("agrees", [])


@parametrize_dtype
@pytest.mark.parametrize("style", ["all", "channels last"])
@pytest.mark.parametrize(
    ("inject_fault", "layers", "cause"),
    [
        (apply_same_padding, STRIDED_CONVOLUTIONS, "the port has SAME padding"),
        (set_eps, BATCH_NORMS, "eps is 1e-5; the reference has 2e-5"),
        (lambda model: set_eps(model, 1e-3), BATCH_NORMS, "eps is 0.001"),
        (apply_biased_variance, BATCH_NORMS, "takes the biased batch variance"),
    ],
)
def test_standard_fault_is_located_with_its_cause(check_port, dtype, style, inject_fault, layers, cause):
    faults = list_faults(check_port([inject_fault], dtype, style))
    assert faults[0][0] == layers[0]
    assert all(location in layers and cause in actual_cause for location, actual_cause in faults)


@parametrize_dtype
def test_one_fault_does_not_hide_another(check_port, dtype):
    faults = list_faults(check_port([apply_same_padding, set_eps, apply_biased_variance], dtype))
    assert {location for location, _ in faults} == {*STRIDED_CONVOLUTIONS, *BATCH_NORMS}
    assert len({cause for _, cause in faults}) == 3 and all(cause != "unknown" for _, cause in faults)


@parametrize_dtype
@pytest.mark.parametrize(
    ("inject_fault", "style", "location", "cause"),
    [
        (apply_same_padding, "outputs only", STRIDED_CONVOLUTIONS[0], "SAME padding"),
        (set_eps, "outputs only", BATCH_NORMS[0], "eps is 1e-5"),
        (apply_same_padding, "none", "stage2.0.branch.bn2, or what precedes it", "unknown"),
        (apply_biased_variance, "none", BATCH_NORMS[0], "biased"),
    ],
)
def test_fault_is_located_from_fewer_activations(check_port, dtype, inject_fault, style, location, cause):
    report = check_port([inject_fault], dtype, style)
    assert list_faults(report)[0][0] == location and cause in list_faults(report)[0][1]
    assert any("training.stem.conv.y" in note for note in report.notes) == (style == "none")


@parametrize_dtype
@pytest.mark.parametrize(
    ("style", "location"),
    [("all", "input of stage2.0.branch.conv2"), ("outputs only", "stage2.0.branch.conv2, or what precedes it")],
)
def test_fault_between_layers_is_located_once(check_port, dtype, style, location):
    def replace_relu(model):
        model.get_submodule("stage2.0.branch.relu2").forward = nn.functional.leaky_relu

    assert list_faults(check_port([replace_relu], dtype, style)) == [(location, "unknown")]


@pytest.mark.full
@parametrize_dtype
@pytest.mark.parametrize("style", ["all", "outputs only"])
@pytest.mark.parametrize("name", [layer.name for layer in CASE.layers])
def test_unknown_fault_is_located_at_its_layer_without_a_cause(check_port, dtype, style, name):
    def perturb_output(model):
        model.get_submodule(name).register_forward_hook(lambda layer, args, y: y + 0.01 * y.sin())

    ((location, cause),) = list_faults(check_port([perturb_output], dtype, style))
    assert (location.removesuffix(", or what precedes it"), cause) == (name, "unknown")


def test_fault_at_inference_is_located(check_port):
    def apply_batch_statistics(model):
        layer = model.get_submodule("head.bn")
        forward = layer.forward
        layer.forward = lambda x: (
            forward(x)
            if layer.training
            else nn.functional.batch_norm(x, None, None, layer.weight, layer.bias, True, eps=2e-5)
        )

    expected = [("head.bn", "BatchNorm uses the batch's statistics at inference")]
    assert list_faults(check_port([apply_batch_statistics], "float32")) == expected


def test_fault_in_backward_is_reported_at_the_last_gradient_that_differs(check_port):
    def scale_gradient(model):
        model.get_submodule("stage2.0.branch.conv2").register_full_backward_hook(lambda _, gx, gy: (2 * gx[0],))

    (failure,) = check_port([scale_gradient], "float32").failures
    assert failure.detail.startswith("grad.stage2.0.branch.bn2.weight")


def test_misnamed_activations_are_named(tmp_path):
    export_cases(tmp_path, ["network"])
    write_arrays(tmp_path, "actual", "network", CASE.expected | {"loss": np.zeros(()), "training.stem.y": np.zeros(1)})
    with pytest.raises(ParityError) as caught:
        check_cases(tmp_path)
    assert "such as training.stem.y" in caught.value.report.notes[0]


def test_layers_without_activations_are_refused(tmp_path):
    export_cases(tmp_path, ["network"])
    manifest = json.loads((tmp_path / "cases.json").read_bytes())
    manifest["cases"][0]["layers"].pop()
    (tmp_path / "cases.json").write_text(json.dumps(manifest))
    with pytest.raises(CouldNotCheck, match="not those of its activations"):
        check_cases(tmp_path)


def test_stored_directory_without_activations_is_checked(tmp_path):
    """Its network's inputs and expected results are not stored again, since they equal those of the recording."""
    directory = shutil.copytree(Path(__file__).with_name("stored_cases"), tmp_path / "stored")
    for name in ("inputs", "expected"):
        shutil.copy(RECORDING_DIRECTORY / name / "network.safetensors", directory / name)
    assert [check.status for check in check_cases(directory).checks] == ["agrees"] * 2

    export_cases(tmp_path / "new", ["batchnorm", "network"])
    shutil.copytree(directory / "actual", tmp_path / "new" / "actual", dirs_exist_ok=True)
    assert check_cases(tmp_path / "new").verdict == "agrees"

    write_arrays(directory, "actual", "network", CASE.expected | {"loss": np.zeros(())})
    with pytest.raises(ParityError, match="loss"):
        check_cases(directory)
