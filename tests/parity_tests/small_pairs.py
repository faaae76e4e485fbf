"""Pairs of small models, each built from a function and its layers."""

import functools

import pytest
from generated_pairs import L, Port, Reference
from torch import nn

from parity_tests import ParityError, verify_model


def build_reference(function, **links):
    model = Reference()
    with model.init_scope():
        for name, link in links.items():
            setattr(model, name, link)
    model.function = functools.partial(function, model)
    return model


def build_port(function, **modules):
    model = Port()
    for name, module in modules.items():
        model.add_module(name, module)
    model.function = functools.partial(function, model)
    return model


def get_first_failure(*arguments, verify=verify_model, **options):
    with pytest.raises(ParityError) as caught:
        verify(*arguments, **options)
    return caught.value.report.failures[0]


def wrap_in_layers(reference_fn, port_fn, width):
    """Return (reference, port, input shape), with each function between a convolution and a linear layer."""
    return (
        build_reference(lambda m, x: m.b(reference_fn(m.a(x))), a=L.Convolution2D(2, 8, 1), b=L.Linear(width, 3)),
        build_port(lambda m, x: m.b(port_fn(m.a(x)).flatten(1)), a=nn.Conv2d(2, 8, 1), b=nn.Linear(width, 3)),
        (2, 4, 4),
    )
