"""An exception in diagnosis hides no verdict, and one calling convention's error hides no other's."""

import numpy as np
import pytest
import torch
from torch import nn

from parity_tests import CouldNotCheck, ParityError, verify_layer, verify_model
from parity_tests.diagnosis import fault_localization, layers, mixing
from parity_tests.diagnosis.registry import KnownCause
from parity_tests.errors import UserCodeError, try_candidates, wrap_user_errors

pytest.importorskip("chainer_ref")

import chainer
import chainer.links as L

pytestmark = pytest.mark.filterwarnings("ignore")


class SequenceNorm(L.LayerNormalization):
    def __init__(self):
        super().__init__(8, eps=1e-12)

    def __call__(self, x):
        return super().__call__(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def create_linear_reference(preprocess):
    class Reference(L.Linear):
        def __call__(self, x):
            return super().__call__(preprocess(x))

    return Reference(4, 2)


def raise_value_error(*args):
    raise ValueError("planted")


@pytest.mark.parametrize("shape", [(5, 8), (8, 8), (2, 3, 8)])
def test_layer_norm_eps_is_diagnosed_at_any_rank(shape, caplog):
    with pytest.raises(ParityError, match="eps is 1e-5"):
        verify_model(SequenceNorm, nn.LayerNorm(8), shape)
    assert not caplog.records


def test_failing_matcher_hides_no_later_cause(monkeypatch, caplog):
    monkeypatch.setattr(layers, "OUTPUT_CAUSES", [KnownCause("planted", "", raise_value_error), *layers.OUTPUT_CAUSES])
    with pytest.raises(ParityError, match="eps is 1e-5"):
        verify_model(SequenceNorm, nn.LayerNorm(8), (5, 8))
    assert "planted" in caplog.text


def test_failing_localization_keeps_verdict(monkeypatch):
    monkeypatch.setattr(fault_localization, "find_benign_differences", raise_value_error)
    with pytest.raises(ParityError, match="Likely cause: unknown"):
        verify_model(SequenceNorm, nn.LayerNorm(8), (5, 8))


def test_failing_layer_diagnosis_keeps_verdict(monkeypatch, caplog):
    def mix_with_detached_partner(x):
        return x + 0.1 * x[torch.randperm(len(x))].detach()

    monkeypatch.setattr(mixing, "_match_fault_matrix", raise_value_error)
    with pytest.raises(ParityError, match="backward"):
        verify_layer(mix_with_detached_partner)
    assert "planted" in caplog.text


@pytest.mark.parametrize(
    "preprocess",
    [np.array, lambda x: x.astype(x.dtype), lambda x: x.copy() if chainer.config.train else x],
    ids=["numpy.array", "astype", "training only"],
)
def test_reference_that_needs_ndarray_agrees(preprocess):
    assert (
        "the input's gradient"
        in verify_model(create_linear_reference(preprocess), nn.Linear(4, 2), (4,)).format_verdict()
    )


def test_errors_of_both_input_conventions_are_reported():
    reference = create_linear_reference(lambda x: x.astype(x.dtype)[:, 9])
    with pytest.raises(CouldNotCheck, match=r"AttributeError.*\nCalled with NumPy arrays: .*IndexError: index 9"):
        verify_model(reference, nn.Linear(4, 2), (4,))


def test_equal_errors_are_reported_once():
    def call_candidate(candidate):
        with wrap_user_errors("when called"):
            raise_value_error()

    with pytest.raises(UserCodeError, match=r"^The port raised ValueError when called\.$"):
        try_candidates([1, 2], call_candidate)
