"""A pre-activation ResNet-20 with MixFeat in Flax NNX.

mixfeat verify model --chainer resnet20 --method mixfeat --flax examples/flax_resnet20.py:ResNet20
mixfeat verify layer examples/flax_resnet20.py:MixFeat
"""

import itertools
import math

import jax
import jax.numpy as jnp
from flax import nnx

he_normal = nnx.initializers.variance_scaling(2.0, "fan_in", "normal")


class MixFeat(nnx.Module):
    def __init__(self, sigma=0.2, *, rngs):
        self.sigma = sigma
        self.rngs = rngs["mixfeat"].fork()
        self.deterministic = False  # `eval()` and `train()` set it

    def __call__(self, x):
        if self.deterministic:
            return x
        r_key, theta_key, permutation_key = jax.random.split(self.rngs(), 3)
        draw_shape = (len(x),) + (1,) * (x.ndim - 1)
        r = self.sigma * jax.random.normal(r_key, draw_shape, x.dtype)
        theta = jax.random.uniform(theta_key, draw_shape, x.dtype, -math.pi, math.pi)
        partners = jax.random.permutation(permutation_key, x)
        return (1 + r * jnp.cos(theta)) * x + r * jnp.sin(theta) * partners


class BatchNorm(nnx.BatchNorm):
    """As in Chainer 4.4.0. Flax's own layer accumulates the biased variance, and has other defaults."""

    def __init__(self, features, *, rngs):
        super().__init__(features, momentum=0.9, epsilon=2e-5, rngs=rngs)
        self.var[...] = jnp.zeros(features)

    def __call__(self, x):
        decayed_variance = self.momentum * self.var[...]
        y = super().__call__(x)
        if not self.use_running_average:
            count = math.prod(x.shape[:-1])
            self.var[...] = decayed_variance + (self.var[...] - decayed_variance) * count / max(count - 1, 1)
        return y


class MixedConv(nnx.Module):
    def __init__(self, in_features, out_features, size, stride, *, rngs):
        # With a stride, the default "SAME" pads the bottom and right edges more than the top and left.
        options = {"padding": size // 2, "use_bias": False, "kernel_init": he_normal}
        self.conv = nnx.Conv(in_features, out_features, (size, size), stride, **options, rngs=rngs)
        self.mixfeat = MixFeat(rngs=rngs)

    def __call__(self, x):
        return self.mixfeat(self.conv(x))


class Block(nnx.Module):
    def __init__(self, in_features, out_features, stride, *, rngs):
        self.bn1 = BatchNorm(in_features, rngs=rngs)
        self.conv1 = MixedConv(in_features, out_features, 3, stride, rngs=rngs)
        self.bn2 = BatchNorm(out_features, rngs=rngs)
        self.conv2 = MixedConv(out_features, out_features, 3, 1, rngs=rngs)
        self.shortcut = MixedConv(in_features, out_features, 1, stride, rngs=rngs) if stride > 1 else None

    def __call__(self, x):
        h = nnx.relu(self.bn1(x))
        branch = self.conv2(nnx.relu(self.bn2(self.conv1(h))))
        return branch + (x if self.shortcut is None else self.shortcut(h))


class ResNet20(nnx.Module):
    def __init__(self, classes=10, *, rngs):
        self.stem = MixedConv(3, 16, 3, 1, rngs=rngs)
        widths = [16] * 4 + [32] * 3 + [64] * 3
        self.blocks = nnx.Sequential(
            *(Block(before, after, after // before, rngs=rngs) for before, after in itertools.pairwise(widths))
        )
        self.bn = BatchNorm(64, rngs=rngs)
        self.fc = nnx.Linear(64, classes, kernel_init=he_normal, rngs=rngs)

    def __call__(self, x):
        return self.fc(nnx.relu(self.bn(self.blocks(self.stem(x)))).mean((1, 2)))
