"""Generates the recorded cases. Run `python -m parity_tests.cases.record` under Chainer 4.4.0 to replace them."""

import itertools
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from parity_tests.backends.execution import run_model
from parity_tests.backends.recording import (
    ACTIVATION_MODES,
    RECORDING_DIRECTORY,
    Case,
    CaseLayer,
    get_activation_key,
    write_cases,
)
from parity_tests.backends.records import ModelCall, RunOptions
from parity_tests.backends.registry import get_backend
from parity_tests.comparison.arrays import Arrays
from parity_tests.loading.targets import Target
from parity_tests.methods.probes import MAIN_CONDITION, make_probe
from parity_tests.scenarios.optimizer import PARAMETER_SHAPES
from parity_tests.scenarios.recorded_cases import build_case_network, run_case

Rng = np.random.Generator

_ERROR_MULTIPLE = 32  # a case's tolerance, as a multiple of the reference's own float32 error
_LAYER_SETTINGS = ("stride", "padding", "eps", "momentum")
RELU_MARGIN = 1e-4  # about 100 times the float32 error of a ReLU's input, so rounding cannot change its sign


def record_cases() -> list[Case]:
    cases = []
    for index, make_case in enumerate(_iter_case_factories()):
        candidates = (
            _cast_inputs_to_float32(make_case(np.random.default_rng([index, attempt]))) for attempt in itertools.count()
        )
        cases.append(
            _add_expected_results(next(case for case in candidates if measure_relu_margin(case) > RELU_MARGIN))
        )
    return [*cases[:7], _make_sampler_case(), *cases[7:]]


def measure_relu_margin(case: Case) -> float:
    """Return the minimum absolute value of any ReLU input in training mode."""
    from parity_tests.backends.patching.chainer_operators import record_relu_inputs

    with record_relu_inputs() as inputs:
        run_case(case, get_backend("chainer"), "float64")
    return min((float(abs(x).min()) for x in inputs), default=math.inf)


def add_activations(case: Case) -> Case:
    """Record the input and output of each layer of a network, in a training pass and then at inference."""
    backend, inputs = get_backend("chainer"), case.cast_inputs("float64")
    network = build_case_network(case, backend, inputs)
    model = backend.wrap_model(network, Target(network), None, "reference")
    calls = [ModelCall("", (inputs["x"],), train=train, backward=False) for train in ACTIVATION_MODES]
    with model.preserve_state():
        model.prepare_for_calls(calls)
        observations = run_model(model, {}, calls, RunOptions(record=True))
    activations = {
        get_activation_key(call.train, layer_call.layer, endpoint): getattr(layer_call, endpoint)
        for call, observation in zip(calls, observations, strict=True)
        for layer_call in observation.layer_calls
        for endpoint in "xy"
    }
    layers = []
    for layer_call in observations[0].layer_calls:
        settings = {key: value for key, value in layer_call.settings.items() if key in _LAYER_SETTINGS}
        settings = {key: np.round(value, 12).tolist() for key, value in settings.items()}  # 1 - 0.9 is 0.1
        layers.append(CaseLayer(layer_call.layer, model.layers[layer_call.layer].kind, settings))
    return replace(case, layers=tuple(layers), activations=activations)


def _cast_inputs_to_float32(case: Case) -> Case:
    return replace(case, inputs=case.cast_inputs("float32"))


def _add_expected_results(case: Case) -> Case:
    expected, float32_results = (run_case(case, get_backend("chainer"), dtype) for dtype in ("float64", "float32"))
    tolerances = {}
    for name, array in expected.items():
        error = max(abs(float32_results[name] - array).max(), np.finfo(np.float32).eps * abs(array).max())
        tolerances[name] = 0.0 if case.kind == "mix" else float(f"{_ERROR_MULTIPLE * error:.1e}")
    case = replace(case, expected=expected, tolerances=tolerances)
    return add_activations(case) if case.kind == "network" else case


def _iter_case_factories() -> Iterator[Callable[[Rng], Case]]:
    yield partial(_make_exact_case, "mix-three-cycle", (3, 2, 2, 3), [1, 2, 0])
    yield partial(_make_exact_case, "mix-fixed-points", (8, 3, 2, 5), [0, 4, 1, 3, 7, 6, 5, 2])
    yield partial(_make_exact_case, "mix-batch-of-one", (1, 2, 3, 2), [0])
    yield partial(_make_exact_case, "mix-rank-two", (5, 6), [3, 0, 4, 2, 1])
    yield partial(_make_polar_case, "mixfeat-three-cycle", (3, 2, 2, 3), [2, 0, 1])
    yield partial(_make_polar_case, "mixfeat-odd-batch", (7, 3, 4, 5), [5, 1, 6, 0, 3, 2, 4])
    yield partial(_make_polar_case, "mixfeat-batch-of-one", (1, 2, 3, 2), [0])
    yield _make_batchnorm_case
    nesterov, ndadam = {"momentum": 0.9}, {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8}
    for kind, lr, paper_settings, weight_decay, other_settings in (
        ("nesterov", 0.05, nesterov, 5e-4, {"momentum": 0.5}),
        ("ndadam", 0.04, ndadam, 5e-6, {"beta1": 0.7, "beta2": 0.9, "eps": 1e-3}),
    ):
        yield partial(_make_optimizer_case, kind, "no-decay", lr, paper_settings | {"weight_decay": 0.0})
        yield partial(_make_optimizer_case, kind, "paper", lr, paper_settings | {"weight_decay": weight_decay})
        yield partial(_make_optimizer_case, kind, "other-settings", 0.3, other_settings | {"weight_decay": 0.1})
    for kind in ("mn", "ncmn0", "ncmn1", "ncmn2"):
        yield partial(_make_noise_case, kind, "paper", (6, 4, 5, 7), (4, 4), 1)
        yield partial(
            _make_noise_case, kind, "other-shape" if kind == "mn" else "learned-scale", (5, 3, 6, 4), (7, 2), 2
        )
    yield _make_network_case


def _make_exact_case(name: str, shape: tuple[int, ...], perm: list[int], rng: Rng) -> Case:
    """Use small integers and multiples of 1/64, so that every evaluation order gives bit-identical results."""
    x, gy = rng.integers(-8, 9, (2, *shape)).astype(float)
    a, b = rng.choice([-1, 1], (2, len(perm))) * rng.integers(1, 48, (2, len(perm))) / 64
    return Case(name, "mix", {}, {"x": x, "gy": gy, "a": a, "b": b, "perm": np.array(perm)})


def _make_polar_case(name: str, shape: tuple[int, ...], perm: list[int], rng: Rng) -> Case:
    x, gy = rng.standard_normal((2, *shape))
    r, theta = rng.normal(0, 0.4, len(perm)), rng.uniform(-math.pi, math.pi, len(perm))
    return Case(name, "mixfeat", {}, {"x": x, "gy": gy, "r": r, "theta": theta, "perm": np.array(perm)})


def _make_sampler_case() -> Case:
    probe = make_probe(MAIN_CONDITION, np.random.default_rng(0))
    settings = {"sigma": 0.2, "calls": MAIN_CONDITION.call_count, "probe_columns": probe.columns.tolist()}
    return Case("sampler", "sampler", settings, {"x": probe.x, "gy": probe.gy})


def _make_batchnorm_case(rng: Rng) -> Case:
    x, gy = rng.standard_normal((2, 4, 3, 2, 5))
    channel_scales = np.array([2, 0.1, 0.005]).reshape(3, 1, 1)  # eps is significant in the last channel
    inputs = {
        "x": (x + 1) * channel_scales,
        "gy": gy,
        "weight": rng.uniform(0.5, 1.5, 3),
        "bias": rng.standard_normal(3),
    }
    return Case("batchnorm", "batchnorm", {"eps": 2e-5, "decay": 0.9}, inputs)


def _make_optimizer_case(kind: str, name: str, lr: float, settings: dict[str, float], _: Rng) -> Case:
    # The inputs are the same for all settings of an optimiser, so that a port can be compared with any of them.
    rng = np.random.default_rng(len(kind))
    rates = [lr] * 5 + [lr / 10] * 4 + [lr / 100] * 3
    inputs = {}
    for parameter, shape in PARAMETER_SHAPES.items():
        inputs[parameter] = rng.normal(0, 0.3, shape)
        gradients = rng.standard_normal((len(rates), *shape))
        gradients[:, 0] *= 1e-7  # so that eps and weight decay dominate in some elements
        inputs[f"grad.{parameter}"] = gradients
    return Case(f"{kind}-{name}", kind, {"lr": rates, **settings}, inputs)


def _make_noise_case(
    kind: str, name: str, shape: tuple[int, ...], widths: tuple[int, int], stride: int, rng: Rng
) -> Case:
    batch_size, channels, *spatial_shape = shape
    inputs: Arrays = {"x": rng.normal(0.3, 1, shape)}
    for layer, width in zip(("1", "2") if kind == "ncmn2" else ("",), widths, strict=False):
        inputs[f"u{layer}"] = 1 + math.sqrt(3) * 0.35 * rng.uniform(-1, 1, (batch_size, channels))
        if kind in ("ncmn1", "ncmn2"):
            inputs[f"conv{layer}.weight"] = rng.normal(0, 0.3, (width, channels, 3, 3))
            channels = width
        if kind != "mn":
            inputs |= {f"bn{layer}.{key}": rng.normal(0, 0.5, channels) for key in ("bias", "running_mean")}
            positive_keys = ("running_var", "weight") if name == "learned-scale" else ("running_var",)
            inputs |= {f"bn{layer}.{key}": rng.uniform(0.5, 1.5, channels) for key in positive_keys}
    settings: dict[str, float] = {} if kind == "mn" else {"eps": 1e-5, "decay": 0.9}
    if kind in ("ncmn1", "ncmn2"):
        spatial_shape, settings["stride"] = [-(-length // stride) for length in spatial_shape], stride
    return Case(
        f"{kind}-{name}", kind, settings, inputs | {"gy": rng.standard_normal((batch_size, channels, *spatial_shape))}
    )


def _make_network_case(rng: Rng) -> Case:
    mirror, batch_size = get_backend("chainer").mirror, 3
    settings = {"model": "resnet8", "classes": 10, "method": "mixfeat"}
    model = mirror.build_model(*settings.values())
    mirror.initialize(model, rng)
    inputs = {"x": rng.standard_normal((batch_size, 3, 8, 8)), "labels": rng.integers(0, 10, batch_size)}
    for name, array in mirror.get_state(model).items():
        is_positive = name.endswith(("weight", "running_var"))
        vector = rng.uniform(0.5, 1.5, array.shape) if is_positive else rng.normal(0, 0.2, array.shape)
        inputs[name] = np.round(64 * array) / 64 if array.ndim > 1 else vector  # quantised weights compress well
    for site in sorted(mirror.random_layers(model)):
        a, b = rng.normal(0, 0.15, (2, batch_size))
        inputs |= {f"{site}.a": a, f"{site}.b": b, f"{site}.perm": rng.permutation(batch_size)}
    return Case("network", "network", settings, inputs)


if __name__ == "__main__":
    if (version := get_backend("chainer").version) != "4.4.0":
        raise SystemExit(f"The recording is of Chainer 4.4.0, the paper's version; this is {version}.")
    recording = record_cases()
    shutil.rmtree(RECORDING_DIRECTORY, ignore_errors=True)
    write_cases(RECORDING_DIRECTORY, f"Chainer {version}", recording)
