"""A fault is detected although the first random weights switch off the part of the model that holds it."""

import pytest
import torch
from generated_pairs import FunctionLayer, create_parameter
from small_pairs import build_port, build_reference

from parity_tests import CouldNotCheck, ParityError, verify_model

chainer = pytest.importorskip("chainer")
F, L = chainer.functions, chainer.links


class Reference(chainer.Chain):
    """The bottleneck is one ReLU on inputs in (0, 1), so for some seeds it is off for every input."""

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.first, self.bottleneck, self.last = L.Linear(4, 2), L.Linear(2, 1), L.Linear(1, 3)

    def __call__(self, x):
        return self.last(F.relu(self.bottleneck(F.sigmoid(self.first(x)))))


class Port(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.first, self.bottleneck, self.last = torch.nn.Linear(4, 2), torch.nn.Linear(2, 1), torch.nn.Linear(1, 3)

    def forward(self, x):
        return self.last(self.bottleneck(self.first(self.factor * x).sigmoid()).relu())


@pytest.mark.parametrize("seed", range(16))
def test_fault_before_a_narrow_relu_is_detected_for_every_seed(seed):
    assert verify_model(Reference(), Port(factor=1), (4,), seed=seed).verdict == "agrees"
    with pytest.raises(ParityError):
        verify_model(Reference(), Port(factor=1.1), (4,), seed=seed)


def test_matrix_without_any_gradient_is_not_reported_as_agreeing():
    reference = build_reference(lambda m, x: x + F.relu(F.tanh(m.hidden(x)) - 2), hidden=L.Linear(4, 4))
    port = build_port(lambda m, x: x + (m.hidden(3 * x).tanh() - 2).relu(), hidden=torch.nn.Linear(4, 4))
    with pytest.raises(CouldNotCheck, match="hidden/W: the gradient is 0"):
        verify_model(reference, port, (4,), inference_only=True)


@pytest.mark.parametrize(
    ("reference_fn", "port_fn"),
    [
        (lambda m, x: m.rnn(None, F.separate(x))[0][-1], lambda m, x: m.rnn(x)[1][-1]),
        (lambda m, x: F.stack(m.rnn(None, F.separate(x))[1])[:, -1], lambda m, x: m.rnn(x)[0][:, -1]),
    ],
    ids=["one direction", "first step of the reverse direction"],
)
def test_matrix_that_no_weights_would_give_a_gradient_agrees(reference_fn, port_fn):
    reference = build_reference(reference_fn, rnn=L.NStepBiGRU(1, 4, 3, 0))
    port = build_port(port_fn, rnn=torch.nn.GRU(4, 3, batch_first=True, bidirectional=True))
    assert verify_model(reference, port, (2, 4), inference_only=True).verdict == "agrees"


@pytest.mark.parametrize("seed", range(6))
def test_layers_behind_a_narrow_relu_are_paired_for_every_seed(seed):
    """While the ReLU is off, the kernel gives the same output whether it is transposed or not."""
    reference = build_reference(
        lambda m, x: m.b(F.tile(F.relu(m.a(F.sigmoid(x / 100))), (1, 2))),
        a=L.Linear(4, 1),
        b=L.Linear(2, 2, nobias=True),
    )
    port = build_port(
        lambda m, x: m.second(m.first((x / 100).sigmoid()).relu().tile(1, 2)),
        first=torch.nn.Linear(4, 1),
        second=FunctionLayer(lambda layer, x: x @ layer.kernel, kernel=create_parameter(2, 2)),
    )
    assert verify_model(reference, port, (4,), inference_only=True, seed=seed).verdict == "agrees"
