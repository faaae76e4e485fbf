"""Activations far above 1, which reach a cap in one model, or which a model rejects."""

import pytest
import torch
from generated_pairs import F, L, chainer
from small_pairs import build_port, build_reference, get_first_failure
from torch import nn

from parity_tests import CouldNotCheck, verify_model, verify_training


def check_range(y, limit):
    if abs(getattr(y, "array", y)).max() > limit:
        raise ValueError(f"an activation exceeds {limit}")
    return y


def create_setups(reference_limit, port_limit, port_activation=torch.relu):
    def set_up_reference():
        model = build_reference(lambda m, x: F.mean(F.relu(check_range(m.fc(x), reference_limit))), fc=L.Linear(3, 4))
        return model, chainer.optimizers.SGD(0.01).setup(model)

    def set_up_port():
        model = build_port(lambda m, x: port_activation(check_range(m.fc(x), port_limit)).mean(), fc=nn.Linear(3, 4))
        return model, torch.optim.SGD(model.parameters(), 0.01)

    return set_up_reference, set_up_port, (3,)


pytestmark = pytest.mark.parametrize("verify", [verify_model, verify_training])


def test_cap_is_found_below_the_range_that_both_models_reject(verify):
    assert verify(*create_setups(500, 500)).verdict == "agrees"
    assert "relu6" in get_first_failure(*create_setups(500, 500, nn.functional.relu6), verify=verify).cause


def test_range_that_only_the_port_rejects_is_inconclusive(verify):
    with pytest.raises(CouldNotCheck, match="ValueError"):
        verify(*create_setups(1e9, 500))
