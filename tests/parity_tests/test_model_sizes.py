"""`verify_model` tries the other spatial sizes and sequence lengths that the reference accepts."""

import numpy as np
import pytest
from torch import nn
from torch.nn import functional as T

from parity_tests import CouldNotCheck, ParityError, verify_model

pytest.importorskip("chainer_ref")

import chainer
import chainer.functions as F
import chainer.links as L

pytestmark = pytest.mark.filterwarnings("ignore")


class Reference(chainer.Chain):
    def __init__(self, layer, function):
        super().__init__()
        self.function = function
        with self.init_scope():
            self.layer = layer

    def __call__(self, x):
        return self.function(self.layer, x)


class Port(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


def verify_convolutions(reference_function, port_function, shape=(3, 8, 8)):
    reference = Reference(L.Convolution2D(3, 4, 3, pad=1), reference_function)
    return verify_model(reference, Port(nn.Conv2d(3, 4, 3, padding=1), port_function), shape)


def count_resized_checks(report):
    return sum("on samples of shape" in check.name for check in report.filter_checks("agrees"))


@pytest.mark.parametrize(("stride", "shape"), [(2, (3, 8, 8)), (3, (3, 9, 6)), (4, (3, 8, 8))])
def test_pooling_mode_differs_only_at_other_sizes(stride, shape):
    def verify_pooling(ceil_mode):
        return verify_convolutions(
            lambda conv, x: F.max_pooling_2d(conv(x), stride),
            lambda conv, x: T.max_pool2d(conv(x), stride, ceil_mode=ceil_mode),
            shape,
        )

    assert count_resized_checks(verify_pooling(True)) == 3
    with pytest.raises(ParityError, match="ceil_mode") as caught:
        verify_pooling(False)
    assert f"agree on samples of shape {shape}" in caught.value.report.notes[0]


def test_height_used_as_width_differs():
    with pytest.raises(ParityError, match="on samples of shape"):
        verify_convolutions(lambda conv, x: conv(x) / x.shape[2], lambda conv, x: conv(x) / x.shape[3])


def test_encoder_decoder_is_tried_at_multiple_of_stride():
    def add_context(conv, x):
        h = conv(x)
        return h + F.unpooling_2d(F.average_pooling_2d(h, 4), 4, cover_all=False)

    def add_context_at_fixed_size(conv, x):
        h = conv(x)
        return h + T.interpolate(T.adaptive_avg_pool2d(h, 2), size=h.shape[2:])

    with pytest.raises(ParityError, match=r"\(3, 8, 16\)"):
        verify_convolutions(add_context, add_context_at_fixed_size)


def test_fixed_sequence_length_differs():
    reference = Reference(L.EmbedID(11, 4), lambda embed, x: F.mean(embed(x), axis=1))
    assert (
        count_resized_checks(verify_model(reference, Port(nn.Embedding(11, 4), lambda f, x: f(x).mean(1)), (6,))) == 3
    )
    with pytest.raises(ParityError, match=r"\(7,\)"):
        verify_model(reference, Port(nn.Embedding(11, 4), lambda embed, x: embed(x).sum(1) / 6), (6,))


def test_time_axis_before_features_is_resized():
    reference = Reference(L.Linear(4, 2), lambda linear, x: linear(F.mean(x, axis=1)))
    with pytest.raises(ParityError, match=r"\(6, 4\)"):
        verify_model(reference, Port(nn.Linear(4, 2), lambda linear, x: linear(x[:, :5].mean(1))), (5, 4))


def test_reshape_that_splits_samples_is_not_an_accepted_size():
    reference = Reference(L.Linear(48, 2), lambda linear, x: linear(x.reshape(-1, 48)))
    report = verify_model(reference, Port(nn.Linear(48, 2), lambda linear, x: linear(x.flatten(1))), (3, 4, 4))
    assert count_resized_checks(report) == 0 and not report.filter_checks("skipped")


def test_port_that_rejects_other_size_gives_no_verdict():
    with pytest.raises(CouldNotCheck, match=r"on samples of shape.*--inputs"):
        verify_convolutions(lambda conv, x: conv(x), lambda conv, x: conv(x).view(len(x), 4, 8, 8))


def test_verdict_line_says_that_a_given_batch_has_one_size():
    reference = Reference(L.Linear(4, 2), lambda linear, x: linear(F.mean(x, 1)))
    port = Port(nn.Linear(4, 2), lambda linear, x: linear(x[:, :5].mean(1)))
    batch = np.random.default_rng(0).normal(size=(3, 5, 4))
    assert "sizes other than that of --inputs" in verify_model(reference, port, inputs=(batch,)).format_verdict()
