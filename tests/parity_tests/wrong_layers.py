"""Ports of MixFeat and its variants with one fault each, and a pattern that the reported cause must match."""

import math

import numpy as np
import torch
from right_layers import Node, chainer, mix_explicit
from torch import nn

INNER_SCALE = 0.5 + math.gamma(0.04) / (0.02 * 4**0.02 * math.gamma(0.02) ** 2)


def get_per_sample_shape(x):
    return (len(x),) + (1,) * (x.ndim - 1)


class Layer(nn.Module):
    """A correct layer, whose methods `make_faulty_layer` overrides."""

    def __init__(self, sigma=0.2):
        super().__init__()
        self.sigma = sigma

    def get_draw_shape(self, x):
        return get_per_sample_shape(x)

    def draw_r(self, x):
        return self.sigma * torch.randn(self.get_draw_shape(x))

    def draw_theta(self, x):
        return math.pi * (2 * torch.rand(self.get_draw_shape(x)) - 1)

    def draw_coefficients(self, x):
        r, theta = self.draw_r(x), self.draw_theta(x)
        return r * theta.cos(), r * theta.sin()

    def draw_perm(self, x):
        return torch.randperm(len(x))

    def apply_draws(self, x, a, b, perm):
        return x + a * x + b * x[perm]

    def mix_batch(self, x):
        return self.apply_draws(x, *self.draw_coefficients(x), self.draw_perm(x))

    def run_training(self, x):
        return self.mix_batch(x)

    def run_inference(self, x):
        return x

    def forward(self, x):
        return self.run_training(x) if self.training else self.run_inference(x)


def make_faulty_layer(**methods):
    return type("Faulty", (Layer,), methods)


def with_backward(backward_fn):
    class Mix(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer, *draws):
            ctx.layer = layer
            ctx.draws = layer.last_draws = draws
            return Layer.apply_draws(layer, x, *draws)

        @staticmethod
        def backward(ctx, g):
            return backward_fn(ctx.layer, g, *ctx.draws), None, None, None, None

    return make_faulty_layer(apply_draws=lambda self, x, *draws: Mix.apply(x, self, *draws))


def compute_eq2_gradient(g, a, b, perm):
    return g + a * g + (b * g)[perm.argsort()]


def get_cached_draws(self, name, x, draw_fn):
    return vars(self).setdefault(f"{name}{len(x)}", draw_fn(self, x))


def mix_after_reseeding(self, x):
    torch.manual_seed(0)
    return self.mix_batch(x)


def mix_with_pooled_seed(self, x):
    with torch.random.fork_rng():
        torch.default_generator.manual_seed(np.random.randint(2000))
        return self.mix_batch(x)


def draw_dependent_coefficients(self, x):
    u = torch.rand(get_per_sample_shape(x)).clamp(1e-6, 1 - 1e-6)
    r = self.sigma * torch.special.ndtri(u)
    return r * (math.tau * u).cos(), r * (math.tau * u).sin()


def draw_coefficients_with_sign(self, x):
    r, theta = self.draw_r(x), self.draw_theta(x)
    return r * theta.cos(), r * theta.sign()


def draw_derangement(self, x):
    order = torch.randperm(len(x))
    return order.roll(1)[order.argsort()]


def draw_involution(self, x):
    order = torch.randperm(len(x))
    return order.flip(0)[order.argsort()]


def draw_cycle_with_fixed_point(self, x):
    order = torch.randperm(len(x))
    return torch.cat([order[:1], order[1:].roll(1)])[order.argsort()]


def draw_biased_shuffle(self, x):
    order = list(range(len(x)))
    for i, j in enumerate(np.random.randint(len(x), size=len(x))):
        order[i], order[j] = order[j], order[i]
    return torch.tensor(order)


def shuffle_in_chunks(self, x):
    return torch.cat([chunk[torch.randperm(len(chunk))] for chunk in torch.arange(len(x)).split(128)])


def apply_doubled_at_fixed_points(self, x, a, b, perm):
    return x + (a * x + b * x[perm]) * (1 + (perm == torch.arange(len(x))).view(get_per_sample_shape(x)))


def draw_standardised_r(self, x):
    r = torch.randn(get_per_sample_shape(x))
    return self.sigma * r / r.square().mean().sqrt()


def draw_centred_r(self, x):
    r = Layer.draw_r(self, x)
    return (r - r.mean()) * (len(x) / (len(x) - 1)) ** 0.5 if len(x) > 1 else r


def draw_autocorrelated_r(self, x):
    previous_r = vars(self).get(f"last{len(x)}", Layer.draw_r(self, x))
    vars(self)[f"last{len(x)}"] = 0.3 * previous_r + (1 - 0.3**2) ** 0.5 * Layer.draw_r(self, x)
    return vars(self)[f"last{len(x)}"]


class LearnedSigma(Layer):
    def __init__(self, sigma=0.2):
        super().__init__(nn.Parameter(torch.tensor(sigma)))


def scale_sigma_if(condition):
    return make_faulty_layer(draw_r=lambda self, x: Layer.draw_r(self, x) * (0.6 if condition(x) else 1))


def mix_with_perm_from_signed_r(self, x):
    r, theta = self.draw_r(x), self.draw_theta(x)
    return self.apply_draws(x, r * theta.cos(), r * theta.sin(), r.flatten().argsort())


def mix_with_perm_from_r(self, x):
    r, theta = self.draw_r(x), self.draw_theta(x)
    return self.apply_draws(x, r * theta.cos(), r * theta.sin(), r.flatten().abs().argsort())


def disable_mixing_permanently(self, x):
    self.run_training = lambda x: x
    return x


def inject_fault_if(condition, fault):
    return make_faulty_layer(run_training=lambda self, x: fault(self, x) if condition(x) else self.mix_batch(x))


def mix_ignoring_strides(self, x):
    return self.mix_batch(x.as_strided(x.shape, x.contiguous().stride()))


def make_1d_layer(draw):
    return make_faulty_layer(draw_coefficients=lambda self, x: ((r := draw(self, x)), -r))


def build_inner_layer(draw, scale=INNER_SCALE):
    def draw_coefficients(self, x):
        return (r := torch.tensor(draw(get_per_sample_shape(x)), dtype=torch.float32)), -r

    return make_faulty_layer(draw_coefficients=draw_coefficients, run_inference=lambda self, x: scale * x)()


def make_folded_beta_sampler(alpha):
    return lambda shape: abs(np.random.beta(alpha, alpha, shape) - 0.5) - 0.5


def make_noise_layer(noise):
    return make_faulty_layer(mix_batch=lambda self, x: x + self.sigma * noise(x))


class NodeWithoutInverse(Node):
    def backward(self, indexes, gradients):
        g = gradients[0].array
        return (chainer.Variable(g + self.a * g + (self.b * g)[self.perm]),)


def mix_explicit_without_inverse(x, r, theta, perm):
    a, b = ((r * trig_fn(theta)).view(get_per_sample_shape(x)) for trig_fn in (torch.cos, torch.sin))
    return with_backward(lambda _, g, a, b, perm: g + a * g + (b * g)[perm])().apply_draws(x, a, b, perm)


# name: (port, cause pattern) or (port, cause pattern, method)
WRONG_ARITHMETIC = {
    # the formula
    "draws for each element": (make_faulty_layer(get_draw_shape=lambda _, x: x.shape), "for each element;"),
    "draws for each element, shared by the batch": (
        make_faulty_layer(get_draw_shape=lambda _, x: x.shape[1:]),
        "element, and shared across the batch",
    ),
    "draws for each channel": (make_faulty_layer(get_draw_shape=lambda _, x: (*x.shape[:2], 1, 1)), "for each channel"),
    "partners with replacement": (
        make_faulty_layer(draw_perm=lambda _, x: torch.randint(len(x), (len(x),))),
        "with replacement",
    ),
    "two partners": (
        make_faulty_layer(run_training=lambda self, x: self.mix_batch(self.mix_batch(x))),
        "several others",
    ),
    "X left out": (make_faulty_layer(apply_draws=lambda _, x, a, b, p: a * x + b * x[p]), "X itself is missing"),
    "added noise": (
        make_faulty_layer(run_training=lambda self, x: self.mix_batch(x) + 0.01 * torch.randn_like(x)),
        "noise is added",
    ),
    "a ReLU": (make_faulty_layer(run_training=lambda self, x: self.mix_batch(x).relu()), "not linear"),
    "cast through float16": (
        make_faulty_layer(run_training=lambda self, x: self.mix_batch(x).half().to(x.dtype)),
        "precision",
    ),
    "float64 out": (make_faulty_layer(draw_r=lambda self, x: Layer.draw_r(self, x).double()), "input's dtype"),
    "NaN in 5% of calls": (
        inject_fault_if(lambda x: torch.rand(()) < 0.05, lambda self, x: self.mix_batch(x) * math.nan),
        "NaN",
    ),
    "in place": (
        make_faulty_layer(apply_draws=lambda _, x, a, b, p: x.add_(a * x + b * x[p])),
        "input is changed in place",
    ),
    # backward
    "partner detached": (
        make_faulty_layer(apply_draws=lambda _, x, a, b, p: x + a * x + b * x[p].detach()),
        "partner is detached",
    ),
    "perturbation detached": (
        make_faulty_layer(mix_batch=lambda self, x: x + (Layer.mix_batch(self, x) - x).detach()),
        "passes through",
    ),
    "output detached": (make_faulty_layer(run_training=lambda self, x: self.mix_batch(x).detach()), "no gradient"),
    "no inverse, in Chainer": (NodeWithoutInverse, "needs its inverse"),
    "b not permuted": (with_backward(lambda _, g, a, b, p: g + a * g + b * g[p.argsort()]), "own b"),
    "new draws in backward": (
        with_backward(lambda s, g, *_: compute_eq2_gradient(g, *s.draw_coefficients(g), s.draw_perm(g))),
        "other draws",
    ),
    "gradient overwritten": (
        with_backward(lambda _, g, *draws: g.copy_(compute_eq2_gradient(g, *draws))),
        "incoming gradient",
    ),
    "draws kept on the layer": (
        with_backward(lambda layer, g, *_: compute_eq2_gradient(g, *layer.last_draws)),
        "next call overwrites",
    ),
}
WRONG_DRAWS = {
    "no mixing": (make_faulty_layer(run_training=lambda _, x: x), "unchanged in training"),
    "mixing in 95% of calls": (inject_fault_if(lambda x: torch.rand(()) < 0.05, lambda _, x: x), "% of calls"),
    "one draw per batch": (make_faulty_layer(get_draw_shape=lambda _, x: (1,)), "one r and one θ for the whole batch"),
    "one r per batch": (
        make_faulty_layer(draw_r=lambda self, x: self.sigma * torch.randn(1)),
        "one r for the whole batch",
    ),
    "one θ per batch": (
        make_faulty_layer(draw_theta=lambda _, x: math.tau * torch.rand(1)),
        "one θ for the whole batch",
    ),
    "r standardised in the batch": (make_faulty_layer(draw_r=draw_standardised_r), "depend on one another"),
    "r autocorrelated across calls": (make_faulty_layer(draw_r=draw_autocorrelated_r), "kept from one call"),
    "coefficients in float16": (
        make_faulty_layer(draw_coefficients=lambda s, x: [c.half().float() for c in Layer.draw_coefficients(s, x)]),
        "float16",
    ),
    "r in bfloat16": (make_faulty_layer(draw_r=lambda self, x: Layer.draw_r(self, x).bfloat16().float()), "float16"),
    "reseeded": (make_faulty_layer(run_training=mix_after_reseeding), "reseeded"),
    "seeds from a small pool": (make_faulty_layer(run_training=mix_with_pooled_seed), "reseeded"),
    "θ cached": (
        make_faulty_layer(draw_theta=lambda self, x: get_cached_draws(self, "theta", x, Layer.draw_theta)),
        "kept from one call",
    ),
    "perm cached": (
        make_faulty_layer(draw_perm=lambda self, x: get_cached_draws(self, "perm", x, Layer.draw_perm)),
        "permutation is reused",
    ),
    "perm from the data": (
        make_faulty_layer(draw_perm=lambda _, x: x.flatten(1).sum(1).argsort()),
        "permutation is reused",
    ),
    "σ 5% too large": (
        make_faulty_layer(draw_r=lambda self, x: 1.05 * Layer.draw_r(self, x)),
        r"σ is about 0.2[01]\d?,",
    ),
    "σ squared": (make_faulty_layer(draw_r=lambda self, x: self.sigma * Layer.draw_r(self, x)), "σ² is used"),
    "σ ignored": (
        make_faulty_layer(draw_r=lambda self, x: 0.2 * torch.randn(get_per_sample_shape(x))),
        "ignores its sigma",
    ),
    "r uniform": (
        make_faulty_layer(draw_r=lambda s, x: s.sigma * 12**0.5 * (torch.rand(get_per_sample_shape(x)) - 0.5)),
        "r is uniform",
    ),
    "r clipped at 3σ": (make_faulty_layer(draw_r=lambda self, x: Layer.draw_r(self, x).clamp(-0.6, 0.6)), "clipped"),
    "r tied to θ": (make_faulty_layer(draw_coefficients=draw_dependent_coefficients), "r and θ are dependent"),
    "|r| and half a circle": (
        make_faulty_layer(
            draw_r=lambda self, x: Layer.draw_r(self, x).abs(),
            draw_theta=lambda self, x: Layer.draw_theta(self, x).abs(),
        ),
        "part of the circle",
    ),
    "θ without its π": (
        make_faulty_layer(draw_theta=lambda self, x: Layer.draw_theta(self, x) / math.pi),
        "part of the circle",
    ),
    "θ normal": (make_faulty_layer(draw_theta=lambda _, x: torch.randn(get_per_sample_shape(x))), "θ is not uniform"),
    "sign instead of sin": (make_faulty_layer(draw_coefficients=draw_coefficients_with_sign), "instead of sin"),
    "weights that sum to 1": (make_1d_layer(Layer.draw_r), "a = -b"),
    "fixed points doubled": (make_faulty_layer(apply_draws=apply_doubled_at_fixed_points), "its own partner"),
    "independent a and b": (
        make_faulty_layer(draw_coefficients=lambda self, x: (self.draw_r(x), self.draw_r(x))),
        "i.i.d.",
    ),
    "rolled": (
        make_faulty_layer(draw_perm=lambda _, x: torch.arange(len(x)).roll(np.random.randint(len(x)))),
        "rolled",
    ),
    "rolled by one": (make_faulty_layer(draw_perm=lambda _, x: torch.arange(len(x)).roll(1)), "rolled"),
    "flipped": (make_faulty_layer(draw_perm=lambda _, x: torch.arange(len(x)).flip(0)), "reversed"),
    "a derangement": (make_faulty_layer(draw_perm=draw_derangement), "derangement"),
    "an involution": (make_faulty_layer(draw_perm=draw_involution), "involution"),
    "one cycle and a fixed point": (make_faulty_layer(draw_perm=draw_cycle_with_fixed_point), "cycle lengths"),
    "a naive shuffle": (make_faulty_layer(draw_perm=draw_biased_shuffle), "biased"),
    "perm from r": (make_faulty_layer(mix_batch=mix_with_perm_from_r), "same random numbers"),
    "perm from the signed r": (make_faulty_layer(mix_batch=mix_with_perm_from_signed_r), "same random numbers"),
    "rescaled": (make_faulty_layer(run_training=lambda self, x: 0.9 * self.mix_batch(x)), r"scaled by about 0.(9|89)"),
}
WRONG_UNDER_CONDITIONS = {
    # modes, and faults under one condition
    "mixing at inference": (make_faulty_layer(run_inference=Layer.mix_batch), "at inference"),
    "scaled at inference": (make_faulty_layer(run_inference=lambda _, x: 0.99 * x), "scaled by 0.99"),
    "permanently off after eval": (make_faulty_layer(run_inference=disable_mixing_permanently), "does not undo eval"),
    "off without gradients": (inject_fault_if(lambda x: not x.requires_grad, lambda _, x: x), "unchanged in training"),
    "off for a batch of one": (inject_fault_if(lambda x: len(x) == 1, lambda _, x: x), "batch of one"),
    "no b at fixed points": (
        make_faulty_layer(
            apply_draws=lambda _, x, a, b, p: x + a * x + b * (p != torch.arange(len(x))).view_as(b) * x[p]
        ),
        "its own partner",
    ),
    "off in wide layers": (inject_fault_if(lambda x: x.shape[1] > 256, lambda _, x: x), "unchanged in training"),
    "the odd sample left out": (
        inject_fault_if(lambda x: len(x) % 2, lambda self, x: torch.cat([self.mix_batch(x[:-1]), x[-1:]])),
        "batch of one|left unmixed",
    ),
    "weaker in wide layers": (scale_sigma_if(lambda x: x.shape[1] > 256), "σ is about 0.1"),
    "weaker in large batches": (scale_sigma_if(lambda x: len(x) >= 256), "σ is about 0.1"),
    "weaker on large maps": (scale_sigma_if(lambda x: x.shape[-1] == 32), "σ is about 0.1"),
    "r centred on its batch": (make_faulty_layer(draw_r=draw_centred_r), "centred on its batch|depend on one another"),
    "σ is learned": (LearnedSigma, "the layer learns"),
    "8-bit indices": (make_faulty_layer(draw_perm=lambda _, x: torch.randperm(len(x)).byte().long()), "same partner"),
    "per element at rank 2": (
        make_faulty_layer(get_draw_shape=lambda _, x: x.shape if x.ndim == 2 else get_per_sample_shape(x)),
        "for each",
    ),
    "strides ignored": (
        inject_fault_if(lambda x: not x.is_contiguous(), mix_ignoring_strides),
        "features are permuted",
    ),
    "clamped at 1e6": (make_faulty_layer(run_training=lambda self, x: self.mix_batch(x).clamp(-1e6, 1e6)), "clamped"),
    "float64 cast through float32": (
        make_faulty_layer(run_training=lambda s, x: s.mix_batch(x.float()).to(x.dtype)),
        "in float32",
    ),
    "shuffled in chunks": (make_faulty_layer(draw_perm=shuffle_in_chunks), "local"),
    # draws passed as arguments
    "explicit draws: perm instead of its inverse": (mix_explicit_without_inverse, "needs its inverse"),
    "explicit draws: scatter instead of gather": (
        lambda x, r, theta, perm: mix_explicit(x, r, theta, perm.argsort()),
        "inverse of perm",
    ),
    "explicit draws: degrees": (lambda x, r, theta, perm: mix_explicit(x, r, theta.deg2rad(), perm), "degrees"),
}
WRONG_VARIANTS = {
    "i.i.d.: polar": (Layer, "original MixFeat", "iid-mixfeat"),
    "1D: a sum": (
        make_faulty_layer(draw_coefficients=lambda self, x: ((r := self.draw_r(x)), r)),
        "a is not -b",
        "1d-mixfeat",
    ),
    "1D: |r|": (make_1d_layer(lambda self, x: self.draw_r(x).abs()), "not centred", "1d-mixfeat"),
    "inner: not folded": (build_inner_layer(lambda s: -np.random.beta(0.02, 0.02, s)), "not folded", "inner-mixfeat"),
    "inner: α of 0.2": (build_inner_layer(make_folded_beta_sampler(0.2)), "α is about 0.[12]", "inner-mixfeat"),
    "inner: α of 0.025": (build_inner_layer(make_folded_beta_sampler(0.025)), "too seldom for α", "inner-mixfeat"),
    "inner: no scale": (build_inner_layer(make_folded_beta_sampler(0.02), scale=1), "eq. 9", "inner-mixfeat"),
    "Gaussian: shared": (make_noise_layer(lambda x: torch.randn(x.shape[1:])), "shared along axis 0", "gaussian"),
    "Gaussian: uniform": (make_noise_layer(lambda x: 12**0.5 * (torch.rand_like(x) - 0.5)), "not normal", "gaussian"),
    "Gaussian: multiplied": (make_noise_layer(lambda x: x * torch.randn_like(x)), "depends on the input", "gaussian"),
}
