"""Tensors whose role differs between two models: frozen parameters, and a bias in place of a normalisation."""

import functools
import itertools

import numpy as np
import pytest
import torch
from generated_pairs import F, L, chainer
from small_pairs import build_port, build_reference, get_first_failure
from torch import nn

from parity_tests import CouldNotCheck, ParityError, verify_model
from parity_tests.verification.model.initial_values import _are_tables


def create_masked_reference(is_frozen):
    attention = build_reference(lambda m, x: F.matmul(x, m.mask.array), mask=chainer.Parameter(np.tri(4, dtype="f")))
    attention.mask._requires_grad = not is_frozen
    return build_reference(lambda m, x: m.attention(m.fc(x)), fc=L.Linear(3, 4), attention=attention)


MASK_FORMS = {  # how the port stores the mask, and how it reads it
    "buffer": (nn.Buffer, lambda mask: mask),
    "frozen": (functools.partial(nn.Parameter, requires_grad=False), lambda mask: mask),
    "detach": (nn.Parameter, lambda mask: mask.detach()),
    "data": (nn.Parameter, lambda mask: mask.data),
}


def create_masked_port(diagonal, form):
    store, read = MASK_FORMS[form]
    attention = build_port(lambda m, x: x @ read(m.mask))
    attention.mask = store(torch.ones(4, 4).tril(diagonal))
    return build_port(lambda m, x: m.attention(m.fc(x)), fc=nn.Linear(3, 4), attention=attention)


@pytest.mark.parametrize("form", MASK_FORMS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_mask_in_a_parameter_is_compared(is_frozen, form):
    reference = functools.partial(create_masked_reference, is_frozen)
    assert verify_model(reference, lambda: create_masked_port(0, form), (3,)).verdict == "agrees"
    failure = get_first_failure(reference, lambda: create_masked_port(1, form), (3,))
    assert "the initial attention.mask is 1; the reference has 0" in failure.cause
    assert verify_model(reference(), create_masked_port(0, form), (3,)).verdict == "agrees"
    assert get_first_failure(reference(), create_masked_port(1, form), (3,)).cause == failure.cause


def test_randomly_initialized_frozen_layer_agrees():
    def create_model():
        return nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 2))

    assert verify_model(reference_model=create_model, torch_model=create_model, input_shape=(3,)).verdict == "agrees"
    with pytest.raises(CouldNotCheck, match=r"the unequal values of the frozen 0\.weight, 0\.bias"):
        verify_model(reference_model=create_model(), torch_model=create_model(), input_shape=(3,))


def create_table_model(table):
    return nn.Sequential(nn.Linear(3, len(table.T)), create_frozen_layer(table))


def create_frozen_layer(weight):
    layer = nn.Linear(*weight.T.shape, bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    return layer


def create_sinusoids(base):
    angles = torch.arange(10)[:, None] * base ** -torch.linspace(0, 1, 8)
    return torch.cat([angles.sin(), angles.cos()], 1)


def create_gaussian_filter(sigma):
    return torch.exp(-((torch.arange(5)[None] - 2) ** 2) / (2 * sigma**2))


@pytest.mark.parametrize(
    ("create_table", "values"),
    [(create_sinusoids, (10000, 1000)), (create_gaussian_filter, (1, 1.5)), (torch.eye(4).mul, (1, 2))],
)
def test_frozen_table_of_an_instance_is_compared(create_table, values):
    reference, equal_port, other_port = (create_table_model(create_table(values[index])) for index in (0, 0, 1))
    report = verify_model(reference_model=reference, torch_model=equal_port, input_shape=(3,))
    assert "frozen" not in report.format_verdict()
    failure = get_first_failure(reference_model=reference, torch_model=other_port, input_shape=(3,))
    assert "the initial 1.weight is" in failure.cause


@pytest.mark.parametrize("size", [3, 40, 1500, 100_000])
@pytest.mark.parametrize("initialize", [nn.init.normal_, nn.init.trunc_normal_, nn.init.kaiming_uniform_])
def test_drawn_weights_are_not_tables(size, initialize):
    generator = torch.Generator().manual_seed(size)
    arrays = (initialize(torch.empty(1, size), generator=generator).numpy() for _ in range(10**5 // size // 30 + 2))
    assert not any(_are_tables(*pair) for pair in itertools.pairwise(arrays))


def test_bias_is_not_paired_with_an_extra_normalization():
    reference = build_reference(lambda m, x: m.b(F.relu(m.a(x))), a=L.Linear(3, 4), b=L.Linear(4, 2))
    port = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))
    with pytest.raises(ParityError, match="the bias is missing") as caught:
        verify_model(reference, port, (3,))
    assert "no such BatchNorm" in str(caught.value)
