"""Correct ports of MixFeat and its variants, each in another style."""

import functools
import math
import random

import numpy as np
import torch
from torch import nn

import chainer_ref  # noqa: F401  (must precede `import chainer`)

# isort: split
import chainer
import chainer.functions as F


class RankFourOnly(nn.Module):
    """Takes no arguments, supports float32 only, and calls `view`, which raises on non-contiguous input."""

    def forward(self, x):
        if not self.training:
            return x
        n = x.size(0)
        r = torch.randn(n, 1, 1, 1) * 0.2
        theta = torch.rand(n, 1, 1, 1) * 2 * math.pi
        shuffle = torch.eye(n)[torch.randperm(n)]
        return x + r * theta.sin() * x + r * theta.cos() * (shuffle @ x.view(n, -1)).view_as(x)


class PythonRandom(nn.Module):
    """Names σ `amount`, with another default. θ is in [0, π], which with a signed r gives the same distribution."""

    def __init__(self, *, amount=0.1):
        super().__init__()
        self.amount = amount

    def forward(self, features):
        if not self.training:
            return features.clone()
        order = random.sample(range(len(features)), len(features))
        draws = [(random.gauss(0, self.amount), random.uniform(0, math.pi)) for _ in order]
        self_weights = features.new_tensor([1 + r * math.cos(theta) for r, theta in draws])
        partner_weights = features.new_tensor([r * math.sin(theta) for r, theta in draws])
        return torch.einsum("n,n...->n...", self_weights, features) + torch.einsum(
            "n,n...->n...", partner_weights, features[order]
        )


class CustomBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, std):
        shape = (-1,) + (1,) * (x.ndim - 1)
        r, theta = (std * torch.randn(len(x)).abs()).view(shape), (2 * math.pi * torch.rand(len(x))).view(shape)
        ctx.draws = r, theta, (perm := torch.rand(len(x)).argsort())
        return x + r * (theta.cos() * x + theta.sin() * x[perm])

    @staticmethod
    def backward(ctx, g):
        r, theta, perm = ctx.draws
        return (g + r * theta.cos() * g).index_add(0, perm, r * theta.sin() * g), None


def mix_functional(x, scale, training=True):
    if not training:
        return x
    rng = np.random.default_rng()  # seeded by the operating system
    z = rng.normal(0, scale, len(x)) * np.exp(1j * rng.uniform(-np.pi, np.pi, len(x)))
    a, b = (x.new_tensor(part) for part in (z.real, z.imag))
    return (x.movedim(0, -1) * (1 + a) + x[rng.permutation(len(x))].movedim(0, -1) * b).movedim(-1, 0)


class OptionalDraws(nn.Module):
    def __init__(self, variance=0.04, generator=None):
        super().__init__()
        self.std, self.generator = math.sqrt(variance), generator or torch.Generator().manual_seed(7)

    def forward(self, x, r=None, theta=None, perm=None):
        if not self.training:
            return x
        if r is None:
            r = self.std * torch.randn(len(x), generator=self.generator)
            theta = math.tau * torch.rand(len(x), generator=self.generator)
            perm = torch.randperm(len(x), generator=self.generator)
        return mix_explicit(x, r, theta, perm)


def mix_explicit(h, size, direction, order):
    flat = h.reshape(len(h), -1)
    mixed = flat + size[:, None] * (direction.cos()[:, None] * flat + direction.sin()[:, None] * flat[order])
    return mixed.reshape(h.shape)


def draw_with_numpy(x, sigma):
    shape = (len(x),) + (1,) * (x.ndim - 1)
    r, theta = np.random.normal(0, sigma, shape), np.random.uniform(-np.pi, np.pi, shape)
    return (r * np.cos(theta)).astype(x.dtype), (r * np.sin(theta)).astype(x.dtype), np.random.permutation(len(x))


class Node(chainer.FunctionNode):
    def __init__(self, sigma):
        self.sigma = sigma

    def forward(self, inputs):
        (x,) = inputs
        self.a, self.b, self.perm = draw_with_numpy(x, self.sigma)
        return (x + self.a * x + self.b * x[self.perm],)

    def backward(self, indexes, gradients):
        g = gradients[0].array
        return (chainer.Variable(g + self.a * g + (self.b * g)[np.argsort(self.perm)]),)


class OldStyleFunction(chainer.Function):
    def forward(self, inputs):
        self.inner = Node(0.2)
        return self.inner.forward(inputs) if chainer.config.train else inputs

    def backward(self, inputs, gradients):
        if not hasattr(self.inner, "perm"):
            return gradients
        return (self.inner.backward((0,), (chainer.Variable(gradients[0]),))[0].array,)


def mix_in_chainer(x, sigma=0.2):
    return Node(sigma).apply((x,))[0] if chainer.config.train else x


class Link(chainer.Link):
    def __init__(self, sd):
        super().__init__()
        self.sd = sd

    def forward(self, h, test=False):
        if test:
            return h
        a, b, perm = draw_with_numpy(h, self.sd)
        return h + h * np.broadcast_to(a, h.shape) + F.permutate(h, perm.astype("i")) * np.broadcast_to(b, h.shape)


def run_numpy_adapter(x, sigma, train):
    if not train:
        return x, lambda gy: gy
    a, b, perm = draw_with_numpy(x, sigma)
    return x + a * x + b * x[perm], lambda gy: gy + a * gy + (b * gy)[np.argsort(perm)]


class InnerByLerp(nn.Module):
    def __init__(self, alpha=0.02):
        super().__init__()
        self.alpha = alpha

    def forward(self, x):
        alpha = self.alpha
        if not self.training:
            return x * (0.5 + math.gamma(2 * alpha) / (alpha * 4**alpha * math.gamma(alpha) ** 2))
        lam = torch.distributions.Beta(alpha, alpha).sample((len(x),) + (1,) * (x.ndim - 1))
        return torch.lerp(x, x[torch.randperm(len(x))], torch.minimum(lam, 1 - lam).to(x.dtype))


def add_gaussian_noise(x, std=0.1, train=True):
    return x + std * torch.randn_like(x) if train else x


# name: (port, options)
CORRECT_PORTS = {
    "rank 4 and float32 only": (RankFourOnly, {}),
    "Python's generator": (PythonRandom, {}),
    "a factor before σ": (lambda scale=1.0, sigma=0.2: PythonRandom(amount=scale * sigma), {}),
    "an instance": (PythonRandom(amount=0.3), {"sigma": 0.3}),
    "autograd.Function": (CustomBackward.apply, {}),
    "a function with a flag": (mix_functional, {}),
    "a partial": (functools.partial(mix_functional, scale=0.2), {}),
    "optional draws": (OptionalDraws, {}),
    "explicit draws": (mix_explicit, {}),
    "FunctionNode": (Node, {}),
    "chainer.Function": (OldStyleFunction, {}),
    "a Chainer function": (mix_in_chainer, {}),
    "a factory of Links": (lambda sigma: Link(sigma), {}),
    "a NumPy adapter": (run_numpy_adapter, {}),
    "inner, by lerp": (InnerByLerp, {"method": "inner-mixfeat"}),
    "Gaussian noise": (add_gaussian_noise, {"method": "gaussian"}),
}
