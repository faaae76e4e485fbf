"""The suite in parity_tests/ as `mixfeat verify` runs it: it fails when either implementation has a fault."""

import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import chainer_ref
import torch_port
from parity_tests import suite, test_optimizers, verify_port
from parity_tests.assertions import collect_results
from parity_tests.backends.chainer_backend import ChainerBackend
from parity_tests.backends.registry import get_backend
from parity_tests.report import render_result
from parity_tests.strategies import NetworkSpec, list_compatible_models
from parity_tests.suite import check_device, run_tests


def run_tests_named(prefixes, seeds=("0 0",)):
    return [render_result(result) for result in run_tests("cpu", lambda test: test.name.startswith(prefixes), seeds)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backends(request):
    if request.param == "cuda" and not (get_backend("torch").has_gpu and get_backend("chainer").has_gpu):
        pytest.skip("needs CUDA and CuPy")
    return get_backend("chainer", request.param), get_backend("torch", request.param)


@pytest.mark.full
def test_suite_agrees_at_high_effort(backends):
    assert verify_port(backends[1].device, effort=20, seed=1).verdict == "agrees"


def assert_training_matches(model, method, backends, image=(8, 8)):
    optimizer = "NDAdam" if torch_port.parse_model(model).paper == "ncmn" else "NesterovAG"
    network = NetworkSpec(model, method, {}, (3, 3, *image))
    test = test_optimizers.test_training_is_the_same_in_both.hypothesis.inner_test
    test(*backends, optimizer, network, rates=[0.01, 0.001, 0.001], decay=5e-4)


@pytest.mark.parametrize(
    ("model", "method"), [(model, name) for name in torch_port.METHODS for model in list_compatible_models(name)]
)
def test_training_matches_for_every_family_and_method(model, method, backends):
    assert_training_matches(model, method, backends)


@pytest.mark.full
@pytest.mark.parametrize("model", torch_port.MODELS)
def test_training_matches_for_full_size_models(model, backends):
    ncmn = {"densenet-bc40-48": "ncmn0", "cnn-16-3": "mn", "cnn-16-10": "ncmn1", "wrn-22-5.4x2": "shake-shake"}
    with collect_results() as checks:
        assert_training_matches(
            model, ncmn.get(model, "ncmn2" if model.startswith("wrn") else "mixfeat"), backends, (32, 32)
        )
    print(model, "largest difference:", max(check.max_error for check in checks))


def _build_torch_sgd(params, weight_decay):
    optimizer = torch.optim.SGD(params, 0.05, 0.9, 0, weight_decay, True)
    optimizer._get_or_init_state = lambda p: {"v": -0.05 * optimizer.state[p]["momentum_buffer"]}
    return optimizer


def _compute_gradient_without_inverse(ctx, gy):
    a, b, perm = ctx.saved_tensors
    return torch_port._kernels.evaluate_formula(gy, a, b[perm], gy[perm]), None, None, None


def _init_with_default_eps(self, channels):
    torch.nn.BatchNorm2d.__init__(self, channels)


def _sample_scaled_coefficients(self, random, shape, sample=torch_port.MixFeat.sample):
    a, b, perm = sample(self, random, shape)
    return 1.001 * a, b, perm


FAULTS = [
    (
        "every kernel of mix is exact (PyTorch)",
        torch_port.mixing._Mix,
        "backward",
        staticmethod(_compute_gradient_without_inverse),
    ),
    (
        "mixfeat is the same in both (float32)",
        torch_port.methods.mixfeat,
        "_compute_coefficients",
        lambda r, t: (r * t.sin(), r * t.cos()),
    ),
    ("mixfeat has its numerical gradient (Chainer)", chainer_ref.mixing._Mix, "backward", lambda self, indexes, gy: gy),
    ("batchnorm", torch_port.BatchNorm, "__init__", _init_with_default_eps),
    ("the layer is the same in both (mixfeat)", torch_port.MixFeat, "sample", _sample_scaled_coefficients),
    ("the layer is the same in both (ncmn1)", torch_port.methods.ncmn, "truncate", lambda clean, noisy: clean),
    ("one seed gives the same initial state", torch_port.BatchNorm, "reset_running_stats", lambda self: None),
    ("resnet20 with mixfeat", torch_port.BatchNorm, "__init__", _init_with_default_eps),
    ("networks have their numerical gradient", chainer_ref.mixing._Mix, "backward", lambda self, indexes, gy: gy),
    ("training is the same in both (NesterovAG)", torch_port, "NesterovAG", _build_torch_sgd),
]


@pytest.mark.parametrize(("name", "owner", "attribute", "fault"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_injected_fault_is_detected(monkeypatch, name, owner, attribute, fault):
    monkeypatch.setattr(owner, attribute, fault)
    (check,) = run_tests_named((name,))
    assert check.status == "differs" and "expected" in check.detail


def test_missing_inverse_is_reported_on_pinned_three_cycle(monkeypatch):
    def compute_faulty_gradient(self, indexes, grad_outputs):
        return (chainer_ref.mix(grad_outputs[0], self.a.ravel(), self.b.ravel()[self.perm], self.perm),)

    monkeypatch.setattr(chainer_ref.mixing._Mix, "backward", compute_faulty_gradient)
    reference, port = run_tests_named(("mix is the dense matrix",))
    assert (reference.status, port.status) == ("differs", "agrees")
    assert "the gradient" in reference.detail and "[1, 2, 0]" in reference.detail


def test_command_collects_every_test_function():
    collected = []
    assert run_tests("cpu", collected.append) == []
    sources = [path.read_text("utf-8") for path in Path(suite.__file__).parent.glob("test_*.py")]
    expected = {name for source in sources for name in re.findall(r"^def (test_\w+)", source, re.MULTILINE)}
    assert {test.function.__name__ for test in collected} == expected


def test_device_check_agrees():
    report = check_device("cpu")
    assert report.verdict == "agrees" and len(report.checks) == 7


KERNELS = [name for name, value in vars(torch_port._kernels).items() if inspect.isfunction(value)]


@pytest.mark.parametrize("kernel", KERNELS)
def test_device_check_detects_kernel_fault_without_chainer(monkeypatch, kernel):
    original_kernel = getattr(torch_port._kernels, kernel)
    for module in (torch_port._kernels, torch_port.mixing):
        if hasattr(module, kernel):
            monkeypatch.setattr(module, kernel, lambda x, a, b, last: original_kernel(x, a, -b, last))
    monkeypatch.setattr(suite, "is_chainer_installed", lambda: False)
    assert "every kernel of mix is exact (PyTorch)" in [check.name for check in check_device("cpu").failures]


class FlushToZeroBackend(ChainerBackend):
    """Emulates CuPy, whose kernels read and write float32's subnormal numbers as zero."""

    flushed_count = 0

    def to_device(self, array):
        return self.flush_subnormals(super().to_device(array))

    def run_training(self, function, inputs):
        y, backward = super().run_training(function, inputs)
        return self.flush_subnormals(y), lambda gy: [
            self.flush_subnormals(gx) for gx in backward(self.flush_subnormals(gy))
        ]

    def flush_subnormals(self, array):
        subnormal = (array.dtype == np.float32) & (abs(array) < np.finfo(np.float32).tiny) & (array != 0)
        FlushToZeroBackend.flushed_count += int(subnormal.sum())
        return np.where(subnormal, 0, array).astype(array.dtype)


def test_correct_port_agrees_with_flush_to_zero_reference(monkeypatch):
    monkeypatch.setattr(
        suite, "get_backend", lambda name, *device: FlushToZeroBackend() if name == "chainer" else get_backend(name)
    )
    test_names = ("mixfeat is the same in both (float32)", "mixfeat is the dense matrix (Chainer, float32)")
    assert [check.status for check in run_tests_named(test_names, list("abcdefgh"))] == ["agrees", "agrees"]
    assert FlushToZeroBackend.flushed_count


def test_seed_determines_examples():
    def count_compared_values(seed):
        return run_tests_named(("mixfeat is the dense matrix (PyTorch, float64)",), [seed])[0].compared

    assert count_compared_values("a") == count_compared_values("a") != count_compared_values("b")


def test_command_output_and_exit_code_match_verdict(mixfeat_command, monkeypatch):
    test_names = ("mixfeat is the same in both (float64)",)
    monkeypatch.setattr(
        suite, "run_tests", lambda device, seeds: run_tests(device, lambda test: test.name in test_names, seeds)
    )
    passed = mixfeat_command("verify")
    assert passed.exit_code == 0 and "Mixing" in passed.output and "Allowed" in passed.output
    assert get_backend("torch").has_gpu or "Does not apply: CUDA and CuPy" in passed.output
    assert mixfeat_command("verify", "--device", "cuda:99").exit_code == 2
    monkeypatch.setattr(torch_port.methods.mixfeat, "_compute_coefficients", lambda r, theta: (r, r))
    failed = mixfeat_command("verify", "--json")
    assert failed.exit_code == 1 and json.loads(failed.stdout)["verdict"] == "differs"
