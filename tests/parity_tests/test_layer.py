import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import wrong_layers as wrong
from right_layers import CORRECT_PORTS, OptionalDraws

import chainer_ref
import torch_port
from parity_tests import CouldNotCheck, ParityError, verify_layer
from parity_tests.comparison import significance
from parity_tests.methods import distributions
from parity_tests.methods.mixing_matrix import build_mixing_matrix
from parity_tests.methods.recovery import InvalidMixingMatrixError, recover_mixing
from parity_tests.verification.layer import verify

EXAMPLES = Path(__file__).parents[2] / "examples"
STRUCTURAL = wrong.WRONG_ARITHMETIC | wrong.WRONG_UNDER_CONDITIONS
STATISTICAL = wrong.WRONG_DRAWS | wrong.WRONG_VARIANTS
NEEDS_FULL_SAMPLE = (
    *("σ 5% too large", "r clipped at 3σ", "r tied to θ", "r standardised in the batch", "seeds from a small pool"),
    *("a naive shuffle", "one cycle and a fixed point", "θ cached", "fixed points doubled", "inner: α of 0.025"),
    "r autocorrelated across calls",
)
VARIANTS = {
    "mixfeat": "MixFeat",
    "iid-mixfeat": "IIDMixFeat",
    "1d-mixfeat": "MixFeat1D",
    "inner-mixfeat": "InnerMixFeat",
    "gaussian": "GaussianNoise",
}


@pytest.fixture
def few_draws(monkeypatch):
    """Reduces the call count, for tests that do not depend on the sampler's statistics."""
    monkeypatch.setattr(verify, "MAIN_CONDITION", replace(verify.MAIN_CONDITION, call_count=20))


@pytest.fixture
def few_conditions(monkeypatch):
    monkeypatch.setattr(verify, "CONDITIONS", verify.CONDITIONS[:1])


def get_failure_report(port, *args, **options):
    with pytest.raises(ParityError) as caught:
        verify_layer(port, *args, **options)
    return caught.value.report


def assert_cause_matches(port, pattern, method="mixfeat"):
    report = get_failure_report(port, method=method)
    assert re.search(pattern, report.failures[0].cause or "unknown"), report.explain()


@pytest.mark.parametrize("name", [name for name in STRUCTURAL if not name.startswith("explicit draws")])
def test_faulty_layer_is_reported_with_its_cause(name, few_draws):
    assert_cause_matches(*STRUCTURAL[name])


@pytest.mark.parametrize("name", STATISTICAL)
def test_faulty_sampler_is_reported_with_its_cause(name, few_conditions, monkeypatch):
    if name not in NEEDS_FULL_SAMPLE:
        monkeypatch.setattr(verify, "MAIN_CONDITION", replace(verify.MAIN_CONDITION, call_count=100))
    assert_cause_matches(*STATISTICAL[name])


@pytest.mark.parametrize("name", CORRECT_PORTS)
def test_correct_port_agrees(name, few_draws):
    port, options = CORRECT_PORTS[name]
    report = verify_layer(port, **options)
    assert sum(check.status == "agrees" for check in report.checks) >= 20


@pytest.mark.parametrize("method", VARIANTS)
def test_builtin_variant_agrees(method, few_draws, few_conditions):
    report = verify_layer(getattr(torch_port, VARIANTS[method]), method=method)
    assert all(check.status == "agrees" for check in report.checks)


@pytest.mark.parametrize("function", [chainer_ref.mixfeat, torch_port.mix])
def test_builtin_function_with_explicit_draws_agrees(function, few_conditions):
    statuses = {check.name: check.status for check in verify_layer(function).checks}
    assert statuses["pinned 3-cycle"] == statuses["generated cases"] == "agrees"
    assert statuses["inference"] == statuses["the draws"] == "skipped"


@pytest.mark.parametrize("condition_count", [0, pytest.param(None, marks=pytest.mark.full)])
def test_jax_example_agrees(condition_count, monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setattr(verify, "CONDITIONS", verify.CONDITIONS[:condition_count])  # JAX recompiles for each shape
    assert "NumPy adapter" in verify_layer(f"{EXAMPLES / 'jax_port.py'}:adapter").notes[0]


def test_default_strengths_match_torch_port():
    for method, (_, strength) in distributions.METHODS.items():
        assert strength == (torch_port.METHODS[method].sigma or torch_port.METHODS[method].alpha)


def test_missing_inverse_shrinks_to_three_samples():
    failures = {check.name: check for check in get_failure_report(wrong.mix_explicit_without_inverse).failures}
    assert "needs its inverse" in failures["pinned 3-cycle"].cause
    assert "Smallest failing case, of shape (3, 1, 1, 1)" in failures["generated cases"].detail


def test_seed_reproduces_report_and_preserves_caller_state(few_draws):
    layer = wrong.WRONG_ARITHMETIC["partner detached"][0]().eval()

    def get_rng_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = get_rng_states()
    first = get_failure_report(layer, seed=3)
    assert get_rng_states() == before
    assert not layer.training
    torch.rand(5)
    assert get_failure_report(layer, seed=3).checks == first.checks != get_failure_report(layer, seed=4).checks


def test_unsupported_inputs_are_reported_as_skipped(few_draws):
    skipped = {
        check.name
        for check in verify_layer(CORRECT_PORTS["rank 4 and float32 only"][0]).checks
        if check.status == "skipped"
    }
    assert skipped == {"rank 2", "rank 3", "rank 5", "float64", "channels-last input", "transposed input"}


def test_notes_report_overridden_default_and_identically_seeded_instances(few_draws, few_conditions):
    assert (
        "amount=0.2 in place of its own default, 0.1" in verify_layer(CORRECT_PORTS["Python's generator"][0]).notes[0]
    )
    assert "Two new instances" in verify_layer(OptionalDraws).notes[-1]


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
@pytest.mark.parametrize("batch_size", [64, 1])
def test_port_exception_raises_could_not_check(error, batch_size, few_draws):
    def raise_error(self, x):
        raise error

    with pytest.raises(CouldNotCheck) as caught:
        verify_layer(wrong.inject_fault_if(lambda x: len(x) == batch_size, raise_error))
    assert isinstance(caught.value.__cause__, error)


@pytest.mark.parametrize(
    ("port", "options", "message"),
    [
        (torch_port.MixFeat, {"sigma": float("nan")}, "sigma must be from"),
        (torch_port.MixFeat, {"sigma": 0}, "sigma must be from"),
        (torch_port.MixFeat, {"alpha": 0.1}, "takes sigma only"),
        (torch_port.MixFeat, {"method": "mixup"}, "Unknown method"),
        (torch_port.MixFeat, {"framework": "caffe"}, "Unknown framework"),
        (torch.nn.Conv2d, {}, "Cannot infer values for the required parameters in_channels"),
        (lambda x, perm: x, {}, "takes r, theta, perm"),
        (3.0, {}, "not a class, layer or function"),
    ],
)
def test_invalid_arguments_are_rejected_with_a_reason(port, options, message):
    with pytest.raises(CouldNotCheck, match=message):
        verify_layer(port, **options)


def test_recovery_rebuilds_matrix_with_fixed_points_and_zero_partner_weights():
    rng = np.random.default_rng(0)
    for n in (1, 2, 3, 9) * 20:
        a, b, perm = rng.normal(size=n), rng.normal(size=n) * rng.integers(2, size=n), rng.permutation(n)
        recovered = recover_mixing(build_mixing_matrix(a, b, perm))
        assert sorted(recovered.perm) == list(range(n))
        assert (recovered.has_partner == (b != 0) & (perm != np.arange(n))).all()
        np.testing.assert_allclose(build_mixing_matrix(*recovered[:3]), build_mixing_matrix(a, b, perm), 0, 1e-15)
    with pytest.raises(InvalidMixingMatrixError, match="OUTPUT_NOT_FINITE"):
        recover_mixing(np.full((2, 2), np.nan))


def test_statistical_test_count_is_within_limit(monkeypatch, few_draws):
    findings = []
    original_init = significance.Finding.__init__
    monkeypatch.setattr(significance.Finding, "__init__", lambda *args: findings.append(original_init(*args)))
    verify_layer(torch_port.MixFeat)
    assert 300 < len(findings) <= significance.MAX_TEST_COUNT


@pytest.mark.full
@pytest.mark.parametrize("name", STRUCTURAL | STATISTICAL)
def test_faulty_layer_is_detected_at_full_sample_size(name):
    assert_cause_matches(*(STRUCTURAL | STATISTICAL)[name])


@pytest.mark.full
def test_correct_ports_agree_on_200_seeds():
    ports = [*CORRECT_PORTS.values()]
    ports += [
        (getattr(m, name), {"method": method}) for m in (torch_port, chainer_ref) for method, name in VARIANTS.items()
    ]
    for seed in range(200):
        port, options = ports[seed % len(ports)]
        assert verify_layer(port, seed=seed, **options).verdict == "agrees"


@pytest.mark.full
@pytest.mark.parametrize("factor", [0.96, 1.04])
def test_sigma_error_of_4_percent_is_detected(factor):
    for seed in range(20):
        assert "σ is about" in get_failure_report(torch_port.MixFeat(0.2 * factor), seed=seed).failures[0].cause
