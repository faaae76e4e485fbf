"""A fault that no pairing removes must not make weight matching repeat its trials."""

import pytest
import torch
from torch import nn

from parity_tests import ParityError, verify_model
from parity_tests.matching import search


class GatedBlock(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.branches, self.activation = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), activation

    def forward(self, x):
        return self.branches[0](x) * self.activation(self.branches[1](x))


class Bottleneck(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(5, 2), nn.Linear(2, 8), nn.Linear(5, 8)])
        self.activation = activation

    def forward(self, x):
        return self.layers[1](self.activation(self.layers[0](x))) + self.layers[2](x)


@pytest.fixture
def tried(monkeypatch):
    """The selections of each trial."""
    tried, run_trial = [], search.run_trial
    monkeypatch.setattr(search, "run_trial", lambda *args: tried.append(frozenset(args[2].items())) or run_trial(*args))
    return tried


def test_slices_that_cannot_cover_a_layer_are_not_tried(tried):
    with pytest.raises(ParityError):
        verify_model(reference_model=Bottleneck(torch.tanh), torch_model=Bottleneck(torch.sigmoid), input_shape=(5,))
    assert len(tried) == 1


def test_each_pairing_is_tried_once(tried):
    reference, port = (nn.Sequential(*(GatedBlock(f) for _ in range(3))) for f in (torch.tanh, torch.sigmoid))
    with pytest.raises(ParityError):
        verify_model(reference_model=reference, torch_model=port, input_shape=(4,))
    assert len(tried) == len(set(tried)) > 3
