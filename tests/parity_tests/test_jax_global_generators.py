"""Under `jit`, numbers from a global generator are constants. The verifier disables `jit`, and must not pass them."""

import numpy as np
import pytest
from torch import nn

from parity_tests import CouldNotCheck, verify_layer, verify_model

pytest.importorskip("flax")

import jax
from flax import nnx


@jax.jit
def drop_with_numpy(x):
    return 2 * x * (np.random.rand(*x.shape) >= 0.5)


class NumpyDropout(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 5, rngs=rngs)

    def __call__(self, x, train):
        return drop_with_numpy(self.linear(x)) if train else self.linear(x)


def test_model_with_numpy_draws_is_not_checked():
    reference = nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.5))
    with pytest.raises(CouldNotCheck, match="Under jit"):
        verify_model(torch_model=reference, flax_model=NumpyDropout, input_shape=(4,))


def test_layer_with_numpy_draws_is_not_checked():
    def add_noise(x):
        return x + np.random.normal(0, 0.1, x.shape).astype(x.dtype)

    with pytest.raises(CouldNotCheck, match="Under jit"):
        verify_layer(jax.jit(add_noise), method="gaussian", framework="flax")
