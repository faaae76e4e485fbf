"""Calls whose first difference is in the gradients, while the outputs or the state differ too."""

import pytest
from torch import nn

from parity_tests import ParityError, verify_model


class OffsetNet(nn.Module):
    """The offset makes a difference relatively smaller in the outputs than in the gradients."""

    def __init__(self, gradient_factor=1.0, **norm_options):
        super().__init__()
        self.fc, self.norm = nn.Linear(3, 4), nn.BatchNorm1d(4, **norm_options)
        self.gradient_factor = gradient_factor

    def forward(self, x):
        h = self.fc(x)
        if self.training:
            h = h.detach() + self.gradient_factor * (h - h.detach())
        return self.norm(h) + 1000


def get_failures(port):
    with pytest.raises(ParityError) as caught:
        verify_model(reference_model=OffsetNet(), torch_model=port, input_shape=(3,))
    return [check for check in caught.value.report.failures if not check.name.startswith("whole model")]


def test_forward_fault_that_counts_only_in_the_gradients_is_located_at_its_layer():
    (failure,) = get_failures(OffsetNet(eps=2e-5))
    assert failure.name == "norm ↔ norm"
    assert "eps is 2e-5" in failure.cause


def test_running_statistic_is_not_called_a_frozen_parameter():
    failures = get_failures(OffsetNet(gradient_factor=2.0, momentum=0.3))
    assert "gradient back to fc ↔ fc" in [failure.name for failure in failures]
    assert not any("frozen" in (failure.cause or "") for failure in failures)
