"""A cause or location is named only on evidence. Each pair here fits a false one that is not tested."""

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from torch import nn

from parity_tests import ParityError, verify_model
from parity_tests.comparison.codes import Cause
from parity_tests.report.rendering import render_text

pytest.importorskip("chainer_ref")

import chainer
from generated_pairs import F, L
from small_pairs import build_port, build_reference, wrap_in_layers

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
MASKED_BATCH = np.random.default_rng(0).normal(size=(2, 4, 3)), (np.arange(4) < np.array([[4], [2]])).astype("i")


def list_faults(*args, **kwargs):
    """The (location, cause) of each failure that is no consequence of another."""
    with pytest.raises(ParityError) as caught:
        verify_model(*args, **kwargs)
    consequence = render_text(Cause.FOLLOWS_FROM_ABOVE)
    return [(check.name, check.cause) for check in caught.value.report.failures if check.cause != consequence]


def build_convolution_pair(port_fn, padding=0, width=4):
    return (
        build_reference(
            lambda m, x: m.b(F.tanh(m.a(x))), a=L.Convolution2D(2, 4, 1), b=L.Convolution2D(4, 2, 3, 1, padding)
        ),
        build_port(lambda m, x: m.b(port_fn(m.a(x))), a=nn.Conv2d(2, width, 1), b=nn.Conv2d(width, 2, 3)),
        (2, 5, 5),
    )


def test_operation_whose_values_have_no_effect_is_not_named():
    def run_reference(model, x, mask):
        offset = F.broadcast_to(F.absolute(1.0 - mask[:, None]) * -1e4, (2, 4, 4))
        return model.a(F.softmax(F.matmul(x, x, transb=True) + offset, axis=2).reshape(8, 4))

    reference = build_reference(run_reference, a=L.Linear(4, 2))
    port = build_port(lambda m, x, mask: m.a((x @ x.mT).softmax(2).reshape(8, 4)), a=nn.Linear(4, 2))
    assert list_faults(reference, port, inputs=MASKED_BATCH) == [("input of a ↔ a", None)]


@pytest.mark.parametrize("has_user_weights", [False, True])
def test_factor_that_fits_only_a_constant_gate_is_not_named(has_user_weights, tmp_path):
    def run_reference(model, x):
        return x * F.sigmoid(model.a(x) * F.broadcast_to(F.exp(model.gain.b), x.shape) + 2)

    def run_port(model, x):
        return x + 0 * model.a(x) * model.gain.weight.exp()

    reference = build_reference(run_reference, a=L.Linear(3, 3, initialW=0), gain=L.Bias(shape=(1,)))
    chainer.serializers.save_npz(tmp_path / "zeros.npz", reference)
    port = build_port(run_port, a=nn.Linear(3, 3), gain=nn.PReLU())
    weights = tmp_path / "zeros.npz" if has_user_weights else None
    assert list_faults(reference, port, (3,), weights=weights) == [("path to the output", None)]


def test_extra_padding_is_located_before_the_layer():
    pair = build_convolution_pair(lambda h: T.pad(h.tanh(), [1] * 4))
    assert list_faults(*pair) == [("input of b ↔ b", "the port has an extra pad")]


def test_fault_before_equivalent_padding_is_not_attributed_to_the_layer():
    pair = build_convolution_pair(lambda h: T.pad(h.relu(), [1] * 4), padding=1)
    assert list_faults(*pair) == [("input of b ↔ b", "the operation is relu; the reference has tanh")]


def test_other_width_is_not_reported_as_missing_layers():
    faults = list_faults(*build_convolution_pair(torch.tanh, width=2))
    assert [location for location, _ in faults] == ["a ↔ a", "b ↔ b"]
    assert all("number of channels" in cause for _, cause in faults)


def test_layer_on_padded_sequences_is_not_blamed():
    def run_port(model, sequences):
        padded = model.a(nn.utils.rnn.pad_sequence(sequences))
        return torch.cat([padded[: len(x), index] for index, x in enumerate(sequences)])

    reference = build_reference(lambda m, xs: F.tanh(m.a(F.concat(xs, 0))), a=L.Linear(3, 4))
    inputs = ([np.random.default_rng(length).normal(size=(length, 3)) for length in (4, 2, 3)],)
    faults = list_faults(reference, build_port(run_port, a=nn.Linear(3, 4)), inputs=inputs)
    assert faults == [("path to the output", "the reference's tanh is missing")]


def test_time_major_layer_is_blamed_and_not_its_input():
    reference = build_reference(lambda m, x: m.a(x.reshape(-1, 4)).reshape(x.shape), a=L.LayerNormalization(4))
    port = build_port(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=nn.LayerNorm(4))
    assert list_faults(reference, port, (3, 4)) == [("a ↔ a", "LayerNorm eps is 1e-5; the reference has 1e-6")]


def test_reshape_instead_of_transpose_is_located_before_the_row_wise_layer():
    reference = build_reference(
        lambda m, x: m.b(F.sum(m.a(x.reshape(-1, 4)).reshape(len(x), -1, 5), 1)), a=L.Linear(4, 5), b=L.Linear(5, 2)
    )
    port = build_port(lambda m, x: m.b(m.a(x.reshape(-1, len(x), 4)).sum(0)), a=nn.Linear(4, 5), b=nn.Linear(5, 2))
    assert list_faults(reference, port, (3, 4)) == [("input of b ↔ b, or the change of layout before a ↔ a", None)]


@pytest.mark.parametrize("last_factor", [1, 3])
def test_equivalent_order_of_operations_after_a_fault_is_not_reported(last_factor):
    reference = build_reference(
        lambda m, x: m.c(m.b(2 * F.tanh(m.a(x)))), a=L.Linear(3, 4), b=L.Linear(4, 5, nobias=True), c=L.Linear(5, 2)
    )
    port = build_port(
        lambda m, x: last_factor * m.c(2 * m.b(m.a(x * 0.5).tanh())),
        a=nn.Linear(3, 4),
        b=nn.Linear(4, 5, False),
        c=nn.Linear(5, 2),
    )
    expected_locations = ["input of a ↔ a", "path to the output"][: 1 + (last_factor != 1)]
    assert [location for location, _ in list_faults(reference, port, (3,))] == expected_locations


def test_fault_between_two_layers_with_one_cause_is_reported():
    def run_model(model, x, activation):
        return model.c(model.b(activation(model.a(x))))

    reference = build_reference(
        lambda m, x: run_model(m, x, F.tanh), a=L.LayerNormalization(4), b=L.Linear(4, 5), c=L.LayerNormalization(5)
    )
    port = build_port(lambda m, x: run_model(m, x, T.relu), a=nn.LayerNorm(4), b=nn.Linear(4, 5), c=nn.LayerNorm(5))
    assert [location for location, _ in list_faults(reference, port, (4,))] == ["a ↔ a", "input of b ↔ b", "c ↔ c"]


def test_detach_that_both_models_have_is_not_named():
    reference_fn, port_fn = lambda x: x * F.tanh(x).array, lambda x: x * x.tanh().detach() + (x - x.detach())
    reference, port, shape = wrap_in_layers(reference_fn, port_fn, 128)
    assert list_faults(reference, port, shape) == [("gradient back to a ↔ a", None)]


def test_batch_centering_is_not_reported_as_mixfeat():
    pair = wrap_in_layers(F.identity, lambda x: x - x.mean(0), 128)
    assert list_faults(*pair) == [("input of b ↔ b", None)]


@pytest.mark.parametrize(("reference_mode", "port_mode"), [("symmetric", "replicate"), ("wrap", "circular")])
def test_reference_is_named_for_the_gradient_of_pad(reference_mode, port_mode):
    widths = (0, 0), (0, 0), (1, 1), (1, 1)
    pair = wrap_in_layers(lambda x: F.pad(x, widths, reference_mode), lambda x: T.pad(x, [1] * 4, port_mode), 288)
    ((_, cause),) = list_faults(*pair)
    assert cause.startswith("the reference is at fault: the backward of Chainer's F.pad")
