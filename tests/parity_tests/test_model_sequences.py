"""`verify model` on sequence models whose port has another layout, and on losses that underflow."""

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from parity_tests import CouldNotCheck, ParityError, verify_model
from parity_tests.scenarios.model.dropout_pairing import pair_dropouts

pytest.importorskip("chainer")

from generated_pairs import F, L
from small_pairs import build_port, build_reference

LENGTHS = [3, 5, 2]
SEQUENCES = ([np.random.default_rng(length).normal(size=(length, 4)).astype("f") for length in LENGTHS],)


def get_report(reference_fn, port_fn, input_shape=None, **options):
    """Each function takes a linear layer from 4 to 5 features, and the inputs. The port's also takes `training`."""
    reference = build_reference(lambda m, *args: reference_fn(m.linear, *args), linear=L.Linear(4, 5))
    port = build_port(lambda m, *args: port_fn(m.linear, *args, m.training), linear=nn.Linear(4, 5))
    try:
        return verify_model(reference, port, input_shape, **options)
    except (ParityError, CouldNotCheck) as error:
        return error.report


def apply_to_steps(linear, x):
    return linear(x.reshape(-1, 4)).reshape(*x.shape[:2], 5)


def drop_time_major(linear, x, training, rate=0.1):
    return T.dropout(linear(x.transpose(0, 1)), rate, training).transpose(0, 1)


DROPOUT_REFERENCES = {
    "whole": lambda linear, x: F.dropout(apply_to_steps(linear, x), 0.1),
    "per step": lambda linear, x: F.stack([F.dropout(linear(step), 0.1) for step in F.separate(x, 1)], 1),
    "per sequence": lambda linear, x: F.stack([F.dropout(linear(sequence), 0.1) for sequence in F.separate(x)]),
    "channels first": lambda linear, x: F.swapaxes(F.dropout(F.swapaxes(apply_to_steps(linear, x), 1, 2), 0.1), 1, 2),
}


@pytest.mark.parametrize("reference_fn", DROPOUT_REFERENCES.values(), ids=DROPOUT_REFERENCES)
def test_time_major_dropout_agrees(reference_fn):
    report = get_report(reference_fn, drop_time_major, (3, 4))
    assert report.verdict == "agrees", report.explain()


def drop_with_one_mask_for_all_steps(linear, x, training):
    y = linear(x.transpose(0, 1))
    return (y * T.dropout(torch.ones_like(y[0]), 0.1, training)).transpose(0, 1)


@pytest.mark.parametrize(
    "port_fn",
    [
        lambda *args: drop_time_major(*args, 0.15),
        pytest.param(drop_with_one_mask_for_all_steps, marks=pytest.mark.full),
    ],
)
def test_wrong_time_major_dropout_does_not_agree(port_fn):
    assert get_report(DROPOUT_REFERENCES["per step"], port_fn, (3, 4)).verdict != "agrees"


def test_dropout_pairing_gives_no_number_to_two_elements():
    """Otherwise a reference that drops a tensor once could agree with a port that drops two copies independently."""
    x = np.random.default_rng(0).normal(size=(3, 2))[[[0, 1, 1], [2, 0, 1]]]
    pairing = pair_dropouts({0: x}, {0: x.swapaxes(0, 1), 1: x})
    indices = np.concatenate([array.ravel() for array in pairing.port_indices.values()])
    assert len(set(indices)) == len(indices) >= x.size


def pad_and_drop(linear, xs, training):
    return T.dropout(linear(pad_sequence(xs)), 0.3, training)


def test_padded_port_with_tensor_of_lengths_agrees_with_list():
    report = get_report(
        lambda linear, xs: ([F.dropout(linear(x), 0.3) for x in xs], [len(x) for x in xs]),
        lambda *args: (pad_and_drop(*args), torch.tensor(LENGTHS)),
        inputs=SEQUENCES,
    )
    assert report.verdict == "agrees", report.explain()
    assert "the layout of the output[0];" in report.format_verdict()


@pytest.mark.parametrize(("lengths", "verdict"), [(LENGTHS, "agrees"), ([3, 5, 1], "differs"), ([3, 5], "differs")])
def test_list_of_lengths_is_compared_with_tensor(lengths, verdict):
    report = get_report(
        lambda linear, xs: (linear(F.concat(xs, 0)), LENGTHS),
        lambda linear, xs, _: (linear(torch.cat(xs)), torch.tensor(lengths)),
        inputs=SEQUENCES,
    )
    assert report.verdict == verdict and "layout" not in report.format_verdict()


@pytest.mark.parametrize(
    ("port_fn", "verdict"),
    [
        (lambda y, training: y.transpose(0, 1), "agrees"),
        (lambda y, training: y.flatten(0, 1), "agrees"),
        (lambda y, training: y.reshape(y.shape[1], -1, 5), "differs"),
        (lambda y, training: y if training else y.transpose(0, 1), "differs"),
        (lambda y, training: y.transpose(1, 2), "differs"),
        (lambda y, training: [sequence[: len(sequence) - index % 2] for index, sequence in enumerate(y)], "differs"),
        (lambda y, training: y.transpose(0, 1).flip(0), "differs"),
    ],
)
def test_output_layout_must_hold_the_same_steps_in_every_call(port_fn, verdict):
    report = get_report(apply_to_steps, lambda linear, x, training: port_fn(linear(x), training), (8, 4))
    assert report.verdict == verdict, report.explain()


@pytest.mark.parametrize("length", [5, 8])
@pytest.mark.parametrize(
    ("port_fn", "verdict"),
    [(lambda y: y.transpose(0, 1), "agrees"), (lambda y: y.reshape(y.shape[1], -1, 5), "differs")],
)
def test_output_reshaped_to_time_major_differs_from_concatenated_sequences(port_fn, verdict, length):
    report = get_report(
        lambda linear, x: linear(x.reshape(-1, 4)),
        lambda linear, x, _: port_fn(linear(x)),
        (length, 4),
        inference_only=True,
    )
    assert report.verdict == verdict, report.explain()


@pytest.mark.parametrize(
    ("reduction", "clamp_limit", "verdict"),
    [("sum", None, "agrees"), ("mean", None, "differs"), ("sum", 20, "differs")],
)
def test_ctc_underflow_in_reference_is_no_difference(reduction, clamp_limit, verdict):
    frames, labels = np.random.default_rng(0).normal(size=(7, 2, 4)).astype("f"), np.array([[1, 2, 2], [3, 1, 4]], "i")

    def run_port(linear, frames, labels, _):
        logits = linear(frames).clamp(max=clamp_limit) if clamp_limit else linear(frames)
        return T.ctc_loss(logits.log_softmax(2), labels, [7, 7], [3, 3], reduction=reduction) / 2

    report = get_report(
        lambda linear, x, labels: F.connectionist_temporal_classification(
            F.separate(apply_to_steps(linear, x)), labels, 0
        ),
        run_port,
        inputs=(frames, labels),
    )
    assert report.verdict == verdict, report.explain()
