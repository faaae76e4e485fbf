"""`verify_layer` with Flax layers and plain JAX functions."""

import functools
import math

import numpy as np
import pytest

pytest.importorskip("flax")

import jax
import jax.numpy as jnp
from flax import linen, nnx

from parity_tests import ParityError, verify_layer


def mix_samples(key, x, sigma=0.2, train=True, split_key=jax.random.split):
    if not train:
        return x
    r_key, theta_key, permutation_key = split_key(key, 3)
    draw_shape = (len(x),) + (1,) * (x.ndim - 1)
    r = sigma * jax.random.normal(r_key, draw_shape, x.dtype)
    theta = jax.random.uniform(theta_key, draw_shape, x.dtype, -math.pi, math.pi)
    return x + r * (jnp.cos(theta) * x + jnp.sin(theta) * jax.random.permutation(permutation_key, x))


class LinenMixFeat(linen.Module):
    sigma: float = 0.2
    deterministic: bool | None = None

    @linen.compact
    def __call__(self, x, deterministic=None):
        deterministic = linen.merge_param("deterministic", self.deterministic, deterministic)
        return mix_samples(self.make_rng("mixfeat"), x, self.sigma, not deterministic)


class FixedKeyMixFeat(nnx.Module):
    def __init__(self, rngs):
        self.key = rngs()

    def __call__(self, x, train):
        return mix_samples(self.key, x, train=train)


def mix_with_explicit_draws(x, a, b, perm, detach=lambda partners: partners):
    draw_shape = (len(x),) + (1,) * (x.ndim - 1)
    return x + a.reshape(draw_shape) * x + b.reshape(draw_shape) * detach(x[perm])


def draw_noise(key, x, sigma):
    return 1 + math.sqrt(3) * sigma * jax.random.uniform(key, (len(x), x.shape[-1]), x.dtype, -1, 1)


def normalize_batch(h, scale, bias, eps):
    return (h - h.mean((0, 1, 2))) / jnp.sqrt(h.var((0, 1, 2)) + eps) * scale + bias


class NnxNCMN1(nnx.Module):
    def __init__(self, conv, bn, sigma=0.35, *, rngs, truncate=jax.lax.stop_gradient):
        self.conv, self.bn, self.sigma, self.rngs, self.truncate = conv, bn, sigma, rngs, truncate

    def __call__(self, x, u=None):
        if self.bn.use_running_average:
            return self.bn(self.conv(x))
        u = draw_noise(self.rngs(), x, self.sigma) if u is None else u
        clean = normalize_batch(self.conv(x), self.bn.scale[...], self.bn.bias[...], self.bn.epsilon)
        return clean + self.truncate(self.bn(self.conv(x * u[:, None, None])) - clean)


class LinenNCMN1(linen.Module):
    conv: linen.Module
    bn: linen.Module
    sigma: float = 0.35

    def __call__(self, x, u=None, train=True):
        if not train:
            return self.bn(self.conv(x), use_running_average=True)
        u = draw_noise(self.make_rng("noise"), x, self.sigma) if u is None else u
        noisy = self.bn(self.conv(x * u[:, None, None]), use_running_average=False)
        clean = normalize_batch(self.conv(x), **self.bn.variables["params"], eps=self.bn.epsilon)
        return clean + jax.lax.stop_gradient(noisy - clean)


@pytest.mark.full
@pytest.mark.parametrize(
    "layer", ["examples/flax_resnet20.py:MixFeat", LinenMixFeat, mix_samples, mix_with_explicit_draws]
)
def test_correct_mixfeat_agrees(layer):
    assert verify_layer(layer).verdict == "agrees"


@pytest.mark.parametrize(
    ("layer", "failed_check"),
    [
        pytest.param(FixedKeyMixFeat, "draws", marks=pytest.mark.full),
        pytest.param(
            functools.partial(mix_samples, split_key=lambda key, count: [key] * count),
            "distribution",
            marks=pytest.mark.full,
        ),
        (functools.partial(mix_with_explicit_draws, detach=jax.lax.stop_gradient), "backward"),
    ],
)
def test_wrong_mixfeat_differs(layer, failed_check):
    with pytest.raises(ParityError, match=failed_check):
        verify_layer(layer)


@pytest.mark.parametrize("layer", [pytest.param(NnxNCMN1, marks=pytest.mark.full), LinenNCMN1])
def test_correct_ncmn_agrees(layer):
    assert verify_layer(layer, method="ncmn1").verdict == "agrees"


@pytest.mark.full
def test_ncmn_without_truncation_differs_in_gradients():
    with pytest.raises(ParityError, match="gradients"):
        verify_layer(functools.partial(NnxNCMN1, truncate=lambda noise: noise), method="ncmn1")


def test_nnx_instance_stays_usable_with_its_mode():
    class UnitNoise(nnx.Dropout):
        def __call__(self, x):
            return x + 0 * jax.random.uniform(self.rngs(), (), x.dtype) + 1

    layer = UnitNoise(0.5, deterministic=True, rngs=nnx.Rngs(0))
    with pytest.raises(ParityError):
        verify_layer(layer)
    assert layer.deterministic
    np.testing.assert_array_equal(layer(jnp.zeros(2)), [1, 1])
