"""Runs a pair without the verifier, to establish whether its models differ."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from .frameworks import F, chainer
from .training_pairs import TrainingPair


def measure_direct_error(pair):
    """The largest relative difference of outputs and gradients over a few calls, without the verifier."""
    rng = np.random.default_rng(0)
    pair.port.double()
    for _, link in sorted(pair.reference.namedlinks()):  # Chainer keeps the links in a set
        if getattr(getattr(link, "W", None), "array", 0) is None:
            link.W.initialize(link.true_shape)
        for name in sorted(link._params):
            getattr(link, name).array = rng.normal(0, 0.7, getattr(link, name).shape)
        for name in (name for name in link._persistent if isinstance(getattr(link, name), np.ndarray)):
            setattr(link, name, getattr(link, name).astype(float) + (name == "avg_var"))
    with torch.no_grad():
        for module, name, converter in pair.converters:
            value = converter(lambda link, key: np.asarray(getattr(getattr(link, key), "array", getattr(link, key))))
            module.state_dict(keep_vars=True)[name].copy_(torch.tensor(value))
    max_error = 0.0
    for expected, actual in pair.train_directly(rng) if isinstance(pair, TrainingPair) else run_calls(pair, rng):
        if expected.shape != actual.shape:
            return math.inf
        max_error = max(max_error, abs(expected - actual).max() / max(abs(expected).max(), 1e-3))
    return max_error


def run_calls(pair, rng):
    calls = [
        (train, scale, pair.input_shape)
        for train, scale in [(False, 1), (True, 1), (True, 50), (False, 1), (False, 50)]
    ]
    calls += [(False, 1, shape) for shape in pair.other_shapes]
    for pair.direct_call_index, (train, input_scale, sample_shape) in enumerate(calls):
        yield from run_models_directly(pair, train, sample_inputs(pair, sample_shape, input_scale, rng))


def run_models_directly(pair, train, arrays):
    def flatten_outputs(value):
        value = vars(value) if isinstance(value, SimpleNamespace) else value
        parts = [value[key] for key in sorted(value)] if isinstance(value, dict) else value
        return (
            [leaf for part in parts for leaf in flatten_outputs(part)] if isinstance(parts, list | tuple) else [value]
        )

    pair.reference.cleargrads()
    pair.port.train(train).zero_grad()
    with chainer.using_config("train", train), chainer.using_config("type_check", False):
        expected = flatten_outputs(pair.reference(**{key: chainer.Variable(x) for key, x in arrays.items()}))
        sum(F.sum(F.sin(y)) for y in expected if y.dtype.kind == "f").backward()
    actual = flatten_outputs(pair.port(**{key: torch.tensor(x) for key, x in arrays.items()}))
    if (loss := sum(y.sin().sum() for y in actual if y.is_floating_point())).requires_grad:
        loss.backward()
    yield from ((a.array, b.detach().numpy()) for a, b in zip(expected, actual, strict=True))
    for module, name, converter in pair.converters:
        if isinstance(tensor := module.state_dict(keep_vars=True)[name], nn.Parameter):
            expected_gradient = converter(
                lambda link, key: (lambda p: np.zeros(p.shape) if p.grad is None else p.grad)(getattr(link, key))
            )
            yield expected_gradient, np.zeros(tensor.shape) if tensor.grad is None else tensor.grad.numpy()


def sample_inputs(pair, sample_shape, input_scale, rng):
    arrays = {key: x.astype(float) if x.dtype.kind == "f" else x for key, x in (pair.inputs or {}).items()}
    if not arrays:
        shape = (4, *sample_shape)
        arrays = {
            "x": rng.integers(6, size=shape).astype("i") if pair.takes_ids else input_scale * rng.normal(size=shape)
        }
    return arrays
