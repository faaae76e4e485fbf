"""Float32 constants that are no tensor: a rate kept as a Python float, as in timm, and those inside PyTorch."""

import pytest
import torch
from torch import nn

from parity_tests import ParityError, verify_model


class ScaledLinear(nn.Linear):
    def __init__(self, rate):
        super().__init__(3, 4)
        self.rate = rate

    def forward(self, x):
        return super().forward(x) / (1 - self.rate)


def verify_rates(reference_rate, port_rate):
    return verify_model(
        reference_model=ScaledLinear(reference_rate), torch_model=ScaledLinear(port_rate), input_shape=(3,)
    )


@pytest.mark.parametrize("order", [1, -1])
def test_rate_rounded_to_float32_agrees_with_a_note(order):
    report = verify_rates(*[0.3, torch.tensor(0.3).item()][::order])
    assert report.verdict == "agrees"
    assert any("float32" in note for note in report.notes)


def test_rounded_rate_of_another_value_differs():
    with pytest.raises(ParityError):
        verify_rates(0.3, torch.tensor(0.3001).item())


def test_hardsigmoid_agrees_with_its_formula():
    reference, port = (nn.Sequential(nn.Linear(3, 4), layer) for layer in (nn.Hardsigmoid(), nn.Hardtanh(-3, 3)))
    port.register_forward_hook(lambda _module, _inputs, y: y / 6 + 0.5)
    assert verify_model(reference_model=reference, torch_model=port, input_shape=(3,)).verdict == "agrees"
