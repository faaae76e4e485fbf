"""Keras models and layers. A process has one Keras backend, so the tests at the end run these again on the other."""

import contextlib
import functools
import json
import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from keras_pairs import IMAGE_SHAPE, PAIRS, Apply, KerasShared, build_keras_classifier, build_torch_classifier, keras

from cifar_runs.data import load_dataset
from parity_tests import CouldNotCheck, ParityError, verify_layer, verify_model
from parity_tests.convert import convert_checkpoint

layers, ops = keras.layers, keras.ops
ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/keras_resnet20.py"
DEFAULT_PAIRS = ("classifier", "channels first", "mobile", "shared", "transformer")
OTHER_BACKEND = {"torch": "jax", "jax": "torch"}[keras.backend.backend()]


def verify_classifier(port, **options):
    return verify_model(torch_model=build_torch_classifier, keras_model=port, input_shape=IMAGE_SHAPE, **options)


@pytest.mark.parametrize(
    "name", [name if name in DEFAULT_PAIRS else pytest.param(name, marks=pytest.mark.full) for name in PAIRS]
)
def test_correct_port_agrees_in_float64(name):
    reference, port, shape = PAIRS[name]
    report = verify_model(torch_model=reference, keras_model=port, input_shape=shape)
    check = next(check for check in report.checks if check.name == "in training")
    assert report.verdict == "agrees" and check.largest < 1e-12


@pytest.mark.parametrize(
    ("options", "layer", "cause"),
    [
        ({"norm": functools.partial(layers.BatchNormalization, momentum=0.9, epsilon=1e-5)}, "norm", "biased"),
        pytest.param({"activation": "elu"}, "norm", "elu", marks=pytest.mark.full),
        pytest.param({"norm": layers.BatchNormalization}, "norm", "eps is 0.001", marks=pytest.mark.full),
        pytest.param({"pool": layers.AveragePooling2D}, "head", "average pooling", marks=pytest.mark.full),
        pytest.param({"rate": 0.4}, "head", "rate is 0.4", marks=pytest.mark.full),
    ],
)
def test_fault_is_located_and_diagnosed(options, layer, cause):
    with pytest.raises(ParityError) as error:
        verify_classifier(functools.partial(build_keras_classifier, **options))
    first = next(check for check in error.value.report.checks if check.status == "differs")
    assert layer in first.name and cause in first.cause


def test_dropout_with_integer_seed_differs():
    class FixedDropout(layers.Layer):
        def call(self, x, training=False):
            return keras.random.dropout(x, 0.5, seed=1) if training else x

    reference = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout(0.5))
    with pytest.raises(ParityError, match="reseeds"):
        verify_model(
            torch_model=reference, keras_model=keras.Sequential([layers.Dense(3), FixedDropout()]), input_shape=(4,)
        )


def test_dropout_from_the_global_generator_agrees():
    class UnseededDropout(layers.Layer):
        def call(self, x, training=False):
            return keras.random.dropout(x, 0.5) if training else x

    reference = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout(0.5))
    port = keras.Sequential([layers.Dense(3), UnseededDropout()])
    assert verify_model(torch_model=reference, keras_model=port, input_shape=(4,)).verdict == "agrees"


def test_built_model_and_global_settings_are_restored():
    port, x = build_keras_classifier(dtype="mixed_bfloat16"), np.ones((2, 6, 4, 3), np.float32)
    expected_output = ops.convert_to_numpy(port(x))
    expected_values = [variable.numpy().copy() for variable in port.variables]
    expected_settings = keras.config.floatx(), keras.backend.result_type("float64", "float32")
    verify_classifier(port)
    for variable, expected in zip(port.variables, expected_values, strict=True):
        np.testing.assert_array_equal(variable.numpy(), expected, strict=True)
    np.testing.assert_array_equal(ops.convert_to_numpy(port(x)), expected_output, strict=True)
    assert (keras.config.floatx(), keras.backend.result_type("float64", "float32")) == expected_settings


def test_lazy_model_is_left_unbuilt():
    reference, _, shape = PAIRS["shared"]
    port = KerasShared()
    verify_model(torch_model=reference, keras_model=port, input_shape=shape, inference_only=True)
    assert not port.built and not port.weights
    assert port(np.ones((1, 2, 2, 3), np.float32)).shape == (1, 2) and len(port.weights) == 6


@pytest.mark.full
def test_building_a_stateful_layer_leaves_its_initial_state():
    def run_lstm(self, x):
        y, self.state = self.lstm(x, self.state and [h.detach() for h in self.state])
        return y

    reference = Apply(run_lstm, lstm=torch.nn.LSTM(3, 2, batch_first=True), state=None)
    port = layers.LSTM(2, stateful=True, return_sequences=True)
    inputs = (np.random.default_rng(0).standard_normal((2, 3, 3), np.float32),)
    assert verify_model(torch_model=reference, keras_model=port, inputs=inputs).verdict == "agrees"


@pytest.mark.full
def test_diagnosis_does_not_crash_on_recurrent_reference():
    """Diagnosis tries the reference's operations on other shapes, which PyTorch's LSTM kernel does not validate."""
    reference = Apply(lambda self, x: self.lstm(x)[0], lstm=torch.nn.LSTM(3, 2, batch_first=True))
    port = layers.LSTM(2, activation="relu", return_sequences=True)
    with pytest.raises(ParityError):
        verify_model(torch_model=reference, keras_model=port, input_shape=(3, 3), batch_size=2, inference_only=True)


@pytest.mark.full
def test_quantized_model_cannot_be_checked():
    port = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    port.quantize("int8")
    with pytest.raises(CouldNotCheck, match="quantised to int8"):
        verify_model(torch_model=torch.nn.Linear(4, 3), keras_model=port, input_shape=(4,))


@pytest.mark.parametrize("name", ["classifier", pytest.param("recurrent", marks=pytest.mark.full)])
def test_converted_weights_load_in_keras_and_give_equal_outputs(name, tmp_path):
    build_reference, build_port, shape = PAIRS[name]
    reference, x = build_reference(), torch.randn(4, *shape)
    reference(x)  # changes the running statistics
    source, destination = tmp_path / "model.pt", tmp_path / "model.weights.h5"
    torch.save(reference.state_dict(), source)
    models = {"torch_model": build_reference, "keras_model": build_port, "input_shape": shape}
    convert_checkpoint(source, destination, **models)

    port, native_x = build_port(), x.movedim(1, -1).numpy() if x.ndim == 4 else x.numpy()
    port(native_x)
    port.load_weights(destination)
    np.testing.assert_allclose(ops.convert_to_numpy(port(native_x)), reference.eval()(x).detach(), atol=1e-5)
    assert verify_model(**models, weights=source, keras_weights=destination, inference_only=True).verdict == "agrees"


def test_checkpoint_of_another_model_cannot_be_checked(tmp_path):
    keras.Sequential([keras.Input((4,)), layers.Dense(3)]).save_weights(path := tmp_path / "other.weights.h5")
    with pytest.raises(CouldNotCheck, match=path.name):
        verify_classifier(build_keras_classifier, keras_weights=path)


class ExplicitMixFeat(layers.Layer):
    def __init__(self, detaches_partners=False):
        super().__init__()
        self.detaches_partners = detaches_partners

    def call(self, x, r, theta, perm, training=False):
        if not training:
            return x
        r, theta = (ops.reshape(draw, (-1, *[1] * (x.ndim - 1))) for draw in (r, theta))
        partners = ops.take(ops.stop_gradient(x) if self.detaches_partners else x, perm, axis=0)
        return x + r * ops.cos(theta) * x + r * ops.sin(theta) * partners


class NCMN1(layers.Layer):
    def __init__(self, conv, bn, sigma=0.35, stops_gradient=True):
        super().__init__()
        self.conv, self.bn, self.sigma, self.stops_gradient = conv, bn, sigma, stops_gradient
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, x, u=None, training=False):
        if not training:
            return self.bn(self.conv(x))
        if u is None:
            shape, bound = (x.shape[0], x.shape[-1]), math.sqrt(3) * self.sigma
            u = keras.random.uniform(shape, 1 - bound, 1 + bound, seed=self.seed_generator)
        h = self.conv(x)
        clean = ops.batch_normalization(h, *ops.moments(h, (0, 1, 2)), -1, self.bn.beta, self.bn.gamma, self.bn.epsilon)
        noisy = self.bn(self.conv(x * u[:, None, None, :]))
        return clean + ops.stop_gradient(noisy - clean) if self.stops_gradient else noisy


@pytest.mark.full
@pytest.mark.parametrize("port", [f"{EXAMPLE}:MixFeat", ExplicitMixFeat])
def test_correct_mixfeat_layer_agrees(port):
    assert verify_layer(port).verdict == "agrees"


def test_mixfeat_layer_with_wrong_gradient_differs():
    with pytest.raises(ParityError, match="partner is detached"):
        verify_layer(ExplicitMixFeat(detaches_partners=True))


@pytest.mark.parametrize("stops_gradient", [True, pytest.param(False, marks=pytest.mark.full)])
def test_ncmn_layer_agrees_only_if_it_stops_the_gradient(stops_gradient):
    with contextlib.nullcontext() if stops_gradient else pytest.raises(ParityError, match="gradient"):
        assert verify_layer(functools.partial(NCMN1, stops_gradient=stops_gradient), method="ncmn1").verdict == "agrees"


@pytest.mark.full
def test_example_resnet20_agrees_with_reference():
    assert verify_model("resnet20", keras_model=f"{EXAMPLE}:build_resnet20", method="mixfeat").verdict == "agrees"


@pytest.mark.full
def test_converted_weights_reproduce_logged_test_error(real_cifar, mixfeat_command, tmp_path, monkeypatch):
    """The model runs untraced in float32, as a user would run it."""
    (run,) = (ROOT / "docs/results/full-run/runs/torch").glob("cifar10-resnet20-mixfeat-seed0-*")
    destination = tmp_path / "resnet20.weights.h5"
    models = "--torch", "resnet20", "--method", "mixfeat", "--keras", f"{EXAMPLE}:build_resnet20"
    result = mixfeat_command("convert", run, destination, *models)
    assert result.exit_code == 0, result.output

    model = runpy.run_path(str(EXAMPLE))["build_resnet20"]()
    model.load_weights(destination)
    monkeypatch.setenv("CIFAR10", str(real_cifar))
    images = runpy.run_path(str(ROOT / "examples/cifar_images.py"))["images"](10_000).transpose(0, 2, 3, 1)
    predictions = model.predict(images, batch_size=100, verbose=0).argmax(1)
    error_count = (predictions != load_dataset("cifar10", real_cifar).test_labels).sum()
    assert error_count / 100 == json.loads((run / "log.jsonl").read_text().splitlines()[-1])["test_error"] == 6.71


def run_command(directory, source, **variables):
    """Verify a dense layer in a new process, whose Keras has the settings in `directory`."""
    source += "\nimport keras, torch\nreference = torch.nn.Linear(2, 2)\nport = keras.layers.Dense(2)"
    (path := directory / "pair.py").write_text(source + "\nprint('backend:', keras.backend.backend())")
    environment = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    options = "--torch", f"{path}:reference", "--keras", f"{path}:port", "--input", "2"
    return subprocess.run(
        [sys.executable, "-m", "mixfeat_cli", "verify", "model", *options],
        env=environment | {"KERAS_HOME": str(directory), **variables},
        capture_output=True,
        text=True,
        check=False,
    )


def test_backend_that_the_model_file_sets_is_used(tmp_path):
    result = run_command(tmp_path, f"import os\nos.environ.setdefault('KERAS_BACKEND', '{OTHER_BACKEND}')")
    assert result.returncode == 0 and f"backend: {OTHER_BACKEND}" in result.stdout + result.stderr


@pytest.mark.full
@pytest.mark.parametrize(("configured", "expected"), [("tensorflow", "torch"), ("jax", "jax")])
def test_configured_backend_is_used_unless_it_is_a_missing_tensorflow(tmp_path, configured, expected):
    (tmp_path / "keras.json").write_text(json.dumps({"backend": configured}))
    result = run_command(tmp_path, "")
    assert result.returncode == 0 and f"backend: {expected}" in result.stdout + result.stderr


@pytest.mark.full
def test_untraceable_backend_cannot_be_checked(tmp_path):
    result = run_command(tmp_path, "", KERAS_BACKEND="numpy")
    assert result.returncode == 2 and "KERAS_BACKEND=torch" in result.stdout + result.stderr


@pytest.mark.full
def test_other_backend_passes_these_tests():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-k", "not backend", __file__]
    assert subprocess.run(command, env=os.environ | {"KERAS_BACKEND": OTHER_BACKEND}, check=False).returncode == 0
