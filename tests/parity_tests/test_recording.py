"""The shipped recording against the live reference. It imports no PyTorch, so it runs beside either Chainer."""

from dataclasses import replace

import numpy as np
import pytest

from parity_tests.backends import CASE_KINDS
from parity_tests.backends.recording import RECORDING_DIRECTORY, read_cases
from parity_tests.backends.registry import get_backend
from parity_tests.cases import record
from parity_tests.scenarios.recorded_cases import run_case
from parity_tests.verification.recording import DETERMINISTIC_KINDS, check_matrix_form

REFERENCE, CASES = read_cases(RECORDING_DIRECTORY, DETERMINISTIC_KINDS)
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def test_recording_is_from_chainer_4_4_and_has_every_kind():
    assert REFERENCE == "Chainer 4.4.0"
    assert {case.kind for case in read_cases(RECORDING_DIRECTORY)[1]} == set(CASE_KINDS)


@parametrize_cases
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_recording_matches_live_reference(case, dtype):
    results = run_case(case, get_backend("chainer"), dtype)
    assert results.keys() == case.expected.keys()
    check = case.compare_results(case.name, results, dtype)
    assert check.status == "agrees", check.detail
    if case.kind == "mix":
        assert check.max_error == 0 == max(case.tolerances.values())


@parametrize_cases
def test_relu_inputs_exceed_rounding_margin(case):
    margin = record.measure_relu_margin(case)
    assert margin > record.RELU_MARGIN
    assert (margin < 1) == (case.kind in ("ncmn2", "network"))


@parametrize_cases
def test_tolerances_detect_small_relative_errors(case):
    for dtype, error in (("float32", 1e-3), ("float64", 1e-12)):
        for key, array in case.expected.items():
            if abs(array).max() > 1e-9:  # some gradients are 0 up to rounding error
                perturbed = replace(case, expected=case.expected | {key: array * (1 + error)})
                assert perturbed.compare_results("", {key: array.astype(dtype)}, dtype, [key]).status == "differs", key


def test_recorded_activations_match_live_reference():
    (case,) = (case for case in CASES if case.layers)
    live_case = record.add_activations(replace(case, layers=(), activations={}))
    assert live_case.layers == case.layers and live_case.activations.keys() == case.activations.keys()
    for key, expected in case.activations.items():
        np.testing.assert_allclose(live_case.activations[key], expected, atol=1e-12, err_msg=key)


def test_matrix_form_matches_recording():
    assert check_matrix_form().status == "agrees"
