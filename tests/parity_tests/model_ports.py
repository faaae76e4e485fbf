"""A user's ResNet-8 with MixFeat, in several correct styles and with injected faults."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import torch_port


def sample_draws(x, sigma=0.2, size=None):
    size = size or (len(x), 1, 1, 1)
    r, theta = sigma * torch.randn(size), math.pi * (2 * torch.rand(size) - 1)
    return r * theta.cos(), r * theta.sin(), torch.randperm(len(x))


def apply_draws(x, a, b, perm):
    return x + a * x + b * x[perm]


def apply_mixfeat(x):
    return apply_draws(x, *sample_draws(x))


class MixingLayer(nn.Module):
    def __init__(self, function=apply_mixfeat, mixes_at_inference=False):
        super().__init__()
        self.function, self.mixes_at_inference = function, mixes_at_inference

    def forward(self, x):
        return self.function(x) if self.training or self.mixes_at_inference else x


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def build_batchnorm(channels, **options):
    layer = nn.BatchNorm2d(channels, **{"eps": 2e-5, **options})
    if layer.running_var is not None:
        layer.running_var.zero_()
    return layer


class CustomBatchNorm(nn.Module):
    def __init__(self, channels, eps=2e-5, unbiased=True):
        super().__init__()
        self.gain, self.offset = (
            nn.Parameter(torch.ones(1, channels, 1, 1)),
            nn.Parameter(torch.zeros(1, channels, 1, 1)),
        )
        self.register_buffer("mu", torch.zeros(channels))
        self.register_buffer("var", torch.zeros(channels))
        self.epsilon, self.unbiased = eps, unbiased

    def forward(self, x):
        mu, var = self.mu, self.var
        if self.training:
            mu, var = x.mean((0, 2, 3)), x.var((0, 2, 3), unbiased=False)
            self.mu = 0.9 * self.mu + 0.1 * mu.detach()
            self.var = 0.9 * self.var + 0.1 * x.detach().var((0, 2, 3), unbiased=self.unbiased)
        return (x - mu[:, None, None]) / (var[:, None, None] + self.epsilon).sqrt() * self.gain + self.offset


class Block(nn.Module):
    def __init__(self, in_channels, out_channels, conv, site, norm):
        super().__init__()
        stride = out_channels // in_channels
        self.n1, self.a1, self.c1, self.s1 = (
            norm(in_channels),
            nn.ReLU(True),
            conv(in_channels, out_channels, 3, stride, 1),
            site(),
        )
        self.n2, self.a2, self.c2, self.s2 = (
            norm(out_channels),
            nn.ReLU(True),
            conv(out_channels, out_channels, 3, 1, 1),
            site(),
        )
        self.skip = nn.Sequential(conv(in_channels, out_channels, 1, stride, 0), site()) if stride > 1 else None
        self.join = torch.add

    def forward(self, x):
        h = self.a1(self.n1(x))
        shortcut = x if self.skip is None else self.skip(h)
        return self.join(shortcut, self.s2(self.c2(self.a2(self.n2(self.s1(self.c1(h)))))))


def build_biasless_conv(*shape):
    return nn.Conv2d(*shape, bias=False)


class Net(nn.Module):
    def __init__(self, site=MixingLayer, conv=build_biasless_conv, norm=build_batchnorm):
        super().__init__()
        self.c0, self.s0 = conv(3, 16, 3, 1, 1), site()
        self.b = nn.Sequential(*(Block(*widths, conv, site, norm) for widths in ((16, 16), (16, 32), (32, 64))))
        self.n, self.pool = norm(64), nn.AdaptiveAvgPool2d(1)
        self.out = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

    def forward(self, x):
        return self.out(self.pool(F.relu(self.n(self.b(self.s0(self.c0(x)))))))


def set_attributes(model, changes):
    for path, value in changes.items():
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, value)
    return model


def build_vanilla_net(changes=None, **options):
    return set_attributes(Net(nn.Identity, **options), changes or {})


def build_mixing_net(function, mixes_at_inference=False):
    return Net(lambda: MixingLayer(function, mixes_at_inference))


def build_net_with_shared_site():
    shared = MixingLayer()
    return Net(lambda: shared)


def build_net_with_hooks():
    model = build_vanilla_net()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(lambda _, inputs, y: apply_mixfeat(y) if model.training else y)
    return model


class MixingConv(nn.Conv2d):
    def __init__(self, *shape):
        super().__init__(*shape, bias=False)

    def forward(self, x):
        y = F.conv2d(x, self.weight, None, self.stride, self.padding)
        return apply_mixfeat(y) if self.training else y


def build_net_with_numpy_draws():
    rng = np.random.default_rng(np.random.randint(2**31))

    def mix_batch(x):
        r, theta = rng.normal(0, 0.2, len(x)), rng.uniform(-np.pi, np.pi, len(x))
        a, b = (torch.from_numpy(r * trig_fn(theta)).float().view(-1, 1, 1, 1) for trig_fn in (np.cos, np.sin))
        return Gather.apply(x, a, b, torch.from_numpy(rng.permutation(len(x))), True)

    return build_mixing_net(mix_batch)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, a, b, perm, inverts):
        ctx.draws = a, b, perm.argsort() if inverts else perm
        return (1 + a) * x + b * x[perm]

    @staticmethod
    def backward(ctx, g):
        a, b, gather_indices = ctx.draws
        return g + a * g + (b * g)[gather_indices], None, None, None, None


def mix_by_matrix_product(x):
    a, b, perm = sample_draws(x, size=(len(x),))
    matrix = torch.diag(1 + a) + b[:, None] * torch.eye(len(x))[perm]
    return (x.flatten(1).T @ matrix.T).T.reshape(x.shape)


def mix_inplace(x):
    a, b, perm = sample_draws(x)
    partner = x[perm] * b
    return x.mul_(1 + a).add_(partner)


def mix_sample_by_sample(x):
    (a, b, perm), y = sample_draws(x), torch.empty_like(x)
    for i in range(len(x)):
        y[i] = (1 + a[i]) * x[i] + b[i] * x[perm[i]]
    return y


def build_padded_conv(in_channels, out_channels, size, stride, padding):
    return nn.Sequential(nn.ZeroPad2d(padding), build_biasless_conv(in_channels, out_channels, size, stride))


class Float32Only(Net):
    def forward(self, x):
        return super().forward(x.float())


CORRECT = {
    "modules": Net,
    "one instance": build_net_with_shared_site,
    "attach": lambda: torch_port.attach(build_vanilla_net()),
    "closure hooks": build_net_with_hooks,
    "fused into the convolution": lambda: build_vanilla_net(conv=MixingConv),
    "numpy draws, custom backward": build_net_with_numpy_draws,
    "a matrix product": lambda: build_mixing_net(mix_by_matrix_product),
    "in place": lambda: build_mixing_net(mix_inplace),
    "custom BatchNorm, explicit padding": lambda: Net(conv=build_padded_conv, norm=CustomBatchNorm),
    "convolution before pooling": lambda: set_attributes(
        Net(), {"pool": nn.Conv2d(64, 10, 1), "out": Lambda(lambda x: x.mean((2, 3)))}
    ),
    "sites in float32": lambda: build_mixing_net(lambda x: apply_draws(x.float(), *sample_draws(x)).to(x.dtype)),
    "float32 only": Float32Only,
    "built-in": lambda: torch_port.build_model("resnet8"),
    "sample by sample": lambda: build_mixing_net(mix_sample_by_sample),
}


def build_net_with_frozen_weight():
    model = build_vanilla_net()
    model.b[1].n2.weight.requires_grad_(False)
    return model


class AlwaysEvalBatchNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def build_net_with_eval_batchnorm():
    model = build_vanilla_net({"b.1.n2": AlwaysEvalBatchNorm(32, eps=2e-5)})
    model.b[1].n2.running_var.zero_()
    return model


def build_net_with_shared_draws(shared_indices):
    cache = {}

    def mix_batch(x):
        new_draws = sample_draws(x)
        cache.setdefault("draws", new_draws)
        return apply_draws(x, *(cache["draws"][i] if i in shared_indices else new_draws[i] for i in range(3)))

    model = build_mixing_net(mix_batch)
    model.register_forward_pre_hook(lambda *_: cache.clear())
    return model


def mix_with_scalar_r(x):
    r, theta = 0.2 * torch.randn(()), math.pi * (2 * torch.rand(len(x), 1, 1, 1) - 1)
    return apply_draws(x, r * theta.cos(), r * theta.sin(), torch.randperm(len(x)))


def mix_with_detached_partner(x):
    a, b, perm = sample_draws(x)
    return x + a * x + b * x[perm].detach()


# name: (port factory, substring of the first failure's name, substring of its cause)
WRONG_WITHOUT_MIXING = {
    "padding": (lambda: build_vanilla_net({"c0.padding": (0, 0)}), "c0", "padding is 0; the reference has 1"),
    "padding mode": (
        lambda: build_vanilla_net({"b.0.c2": nn.Conv2d(16, 16, 3, 1, 1, bias=False, padding_mode="reflect")}),
        "b.0.c2",
        "padding mode",
    ),
    "stride placement": (
        lambda: build_vanilla_net({"b.1.c1.stride": (1, 1), "b.1.c2.stride": (2, 2)}),
        "b.1.c1",
        "stride is 1; the reference has 2",
    ),
    "kernel size": (
        lambda: build_vanilla_net({"b.0.c1": build_biasless_conv(16, 16, 5, 1, 2)}),
        "b.0.c1",
        "kernel size",
    ),
    "leaky ReLU": (
        lambda: build_vanilla_net({"b.1.a2": nn.LeakyReLU(1e-4)}),
        "b.1.c2",
        "leaky_relu; the reference has relu",
    ),
    "ReLU6": (lambda: build_vanilla_net({"b.2.a2": nn.ReLU6()}), "b.2.c2", "relu6; the reference has relu"),
    "no activation": (lambda: build_vanilla_net({"b.0.a2": nn.Identity()}), "b.0.c2", "relu is missing"),
    "max pooling": (lambda: build_vanilla_net({"pool": nn.AdaptiveMaxPool2d(1)}), "out.1", "max pooling"),
    "sum pooling": (lambda: build_vanilla_net({"pool": Lambda(lambda x: x.sum((2, 3)))}), "out.1", "4 times"),
    "residual scale": (
        lambda: build_vanilla_net({"b.0.join": lambda x, h: x + 0.999 * h}),
        "b.1.n1",
        "scaled by 0.999",
    ),
    "no shortcut": (lambda: build_vanilla_net({"b.0.join": lambda x, h: h}), "b.1.n1", "shortcut or branch is missing"),
    "ReLU after the sum": (lambda: build_vanilla_net({"b.1.join": lambda x, h: F.relu(x + h)}), "b.2.n1", "extra relu"),
    "eps": (lambda: build_vanilla_net({"b.2.n1.eps": 1e-5}), "b.2.n1", "BatchNorm eps is 1e-5; the reference has 2e-5"),
    "custom BatchNorm's eps": (lambda: build_vanilla_net({"n": CustomBatchNorm(64, eps=1e-3)}), "↔ n", "eps is 0.001"),
    "momentum": (lambda: build_vanilla_net({"b.0.n2.momentum": 0.9}), "b.0.n2", "momentum is 0.9"),
    "biased variance": (lambda: build_vanilla_net({"b.0.n1": CustomBatchNorm(16, unbiased=False)}), "b.0.n1", "biased"),
    "initial variance": (
        lambda: build_vanilla_net({"n": nn.BatchNorm2d(64, eps=2e-5)}),
        "↔ n",
        "initial running variance is 1",
    ),
    "no statistics": (
        lambda: build_vanilla_net({"n": build_batchnorm(64, track_running_stats=False)}),
        "↔ n",
        "no running statistics",
    ),
    "stuck in eval": (build_net_with_eval_batchnorm, "b.1.n2", "stuck in eval"),
    "no BatchNorm": (lambda: build_vanilla_net({"b.0.n2": nn.Identity()}), "stage1.0.branch.bn2", "no such BatchNorm"),
    "extra layer": (lambda: build_vanilla_net({"s0": nn.PReLU(16)}), "s0", "no such layer"),
    "detach": (lambda: build_vanilla_net({"b.0.join": lambda x, h: x.detach() + h}), "c0", "detach"),
    "frozen": (build_net_with_frozen_weight, "b.1.n2", "frozen"),
    "no bias": (lambda: build_vanilla_net({"out.1": nn.Linear(64, 10, bias=False)}), "out.1", "bias is missing"),
    "extra bias": (lambda: build_vanilla_net({"b.0.c1": nn.Conv2d(16, 16, 3, 1, 1)}), "b.0.c1", "learns a bias"),
    "NaN": (lambda: build_vanilla_net({"b.1.s1": Lambda(lambda x: x.sqrt() ** 2)}), "b.1.n2", "NaN"),
    "dropout": (lambda: build_vanilla_net({"b.1.s1": nn.Dropout(0.1)}), "b.1.n2", "extra dropout"),
    "softmax": (lambda: build_vanilla_net({"out.2": nn.Softmax(1)}), "output", "extra softmax"),
    "MixFeat": (lambda: build_vanilla_net({"b.1.s1": MixingLayer()}), "b.1.n2", "extra site"),
}
WRONG_WITH_MIXING = {
    "no sites": (build_vanilla_net, "sites", "no MixFeat"),
    "missing site": (lambda: set_attributes(Net(), {"b.1.skip.1": nn.Identity()}), "b.1.skip.0", "is missing"),
    "site after BatchNorm": (
        lambda: set_attributes(Net(), {"b.1.s1": nn.Identity(), "b.1.a2": nn.Sequential(MixingLayer(), nn.ReLU())}),
        "b.1.c1",
        "misplaced: it is after stage2.0.branch.bn2 ↔ b.1.n2",
    ),
    "site after the sum": (
        lambda: set_attributes(Net(), {"b.0.s2": nn.Identity(), "b.0.join": lambda x, h: MixingLayer()(x + h)}),
        "b.0.c2",
        "misplaced: it is before stage2.0.pre.bn1 ↔ b.1.n1",
    ),
    "sites before the convolutions": (
        lambda: build_vanilla_net(conv=lambda *shape: nn.Sequential(MixingLayer(), build_biasless_conv(*shape))),
        "c0",
        "misplaced: it is on the input; the reference has it after stem.conv ↔ c0.1 (either side",
    ),
    "extra site": (
        lambda: set_attributes(Net(), {"b.2.a2": nn.Sequential(nn.ReLU(), MixingLayer())}),
        "b.2.c2",
        "extra site",
    ),
    "mixed twice": (
        lambda: set_attributes(Net(), {"s0": nn.Sequential(MixingLayer(), MixingLayer())}),
        "c0",
        "several others",
    ),
    "shared draws": (lambda: build_net_with_shared_draws((0, 1, 2)), "sites", "shared between sites"),
    "shared permutation": (
        lambda: build_net_with_shared_draws((2,)),
        "sites",
        "shared between sites (the permutation)",
    ),
    "one r": (lambda: build_mixing_net(mix_with_scalar_r), "draws", "one r for the whole batch"),
    "sigma": (lambda: build_mixing_net(lambda x: apply_draws(x, *sample_draws(x, 0.3))), "draws", "not 0.2"),
    "one site's sigma": (
        lambda: set_attributes(Net(), {"b.2.s1": MixingLayer(lambda x: apply_draws(x, *sample_draws(x, 0.1)))}),
        "b.2.c1",
        "σ",
    ),
    "for each element": (
        lambda: build_mixing_net(lambda x: apply_draws(x, *sample_draws(x, size=x.shape))),
        "c0",
        "each element",
    ),
    "on at inference": (
        lambda: build_mixing_net(apply_mixfeat, mixes_at_inference=True),
        "b.0.n1",
        "stays on at inference",
    ),
    "detached partner": (lambda: build_mixing_net(mix_with_detached_partner), "gradient back to", "detach"),
    "backward": (
        lambda: build_mixing_net(lambda x: Gather.apply(x, *sample_draws(x), False)),
        "gradient back to",
        "not eq. 2",
    ),
    "scale after a site": (
        lambda: set_attributes(Net(), {"b.0.join": lambda x, h: x + 0.99 * h}),
        "b.1.n1",
        "scaled by 0.99",
    ),
    "scale before a site": (
        lambda: set_attributes(Net(), {"b.0.s2": nn.Sequential(Lambda(lambda x: 0.99 * x), MixingLayer())}),
        "b.1.n1",
        "scaled by 0.99",
    ),
}
