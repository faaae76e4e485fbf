"""Small PyTorch models and their Flax ports, right and wrong. `PAIRS` has (reference, port, sample shape) by name."""

import functools
import math

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from flax import linen, nnx
from torch import nn

import torch_port

IMAGE, SEQUENCE = (3, 6, 6), (5, 4)


class Apply(nn.Module):
    """Calls `function(self, x)`, with `layers` as attributes."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


class NnxApply(nnx.Module):
    def __init__(self, function, **layers):
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def __call__(self, x):
        return self.function(self, x)


class LinenApply(linen.Module):
    function: object

    @linen.compact
    def __call__(self, x, train):
        return self.function(self, x, train)


def wrap_linen(function):
    return lambda: LinenApply(function)


def flatten_samples(x):
    return x.reshape(len(x), -1)


class UnbiasedBatchNorm(nnx.BatchNorm):
    def __call__(self, x):
        decayed_variance, count = self.momentum * self.var[...], math.prod(x.shape[:-1])
        y = super().__call__(x)
        if not self.use_running_average:
            self.var[...] = decayed_variance + (self.var[...] - decayed_variance) * count / max(count - 1, 1)
        return y


def build_torch_cnn():
    features = nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3), nn.MaxPool2d(2, 1)
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, 3))


def build_nnx_cnn(rngs, padding=1, norm=UnbiasedBatchNorm, eps=1e-5, activation=nnx.relu, rate=0.3):
    return nnx.Sequential(
        nnx.Conv(3, 4, (3, 3), 2, padding=padding, rngs=rngs),
        norm(4, momentum=0.9, epsilon=eps, rngs=rngs),
        activation,
        nnx.Dropout(rate, rngs=rngs),
        lambda x: nnx.max_pool(x, (2, 2)),
        flatten_samples,
        nnx.Dropout(0.2, rngs=rngs),
        nnx.Linear(16, 3, rngs=rngs),
    )


def apply_linen_cnn(module, x, train):
    x = linen.Conv(4, (3, 3), 2, padding=1)(x)
    x = linen.relu(linen.BatchNorm(not train, momentum=0.9)(x))
    x = linen.max_pool(linen.Dropout(0.3)(x, not train), (2, 2))
    return linen.Dense(3)(linen.Dropout(0.2)(flatten_samples(x), not train))


def build_torch_decoder():
    upsampling = nn.ConvTranspose2d(2, 4, 4, 2, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.ConvTranspose2d(4, 3, 3)
    return nn.Sequential(nn.Linear(5, 18), nn.ELU(), nn.Dropout(0.2), nn.Unflatten(1, (2, 3, 3)), *upsampling)


def apply_linen_decoder(module, x, train):
    x = linen.Dropout(0.2)(linen.elu(linen.Dense(18)(x)), not train).reshape(-1, 3, 3, 2)
    x = linen.silu(linen.GroupNorm(2, epsilon=1e-5)(linen.ConvTranspose(4, (4, 4), (2, 2))(x)))
    return linen.ConvTranspose(3, (3, 3), padding="VALID", transpose_kernel=True)(x)


def build_torch_transformer():
    return nn.Sequential(nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 2, 6, 0, "gelu", batch_first=True))


def apply_linen_transformer(module, ids, train):
    x = linen.Embed(9, 4)(ids)
    x = linen.LayerNorm(1e-5)(x + linen.MultiHeadDotProductAttention(2)(x))
    h = linen.gelu(linen.Dense(6)(x), approximate=False)
    return linen.LayerNorm(1e-5)(x + linen.Dense(4)(h))


def build_torch_raw():
    tensors = {"w": nn.Parameter(torch.randn(4, 3, 3, 3)), "offset": nn.Parameter(torch.randn(1, 4, 1, 1))}
    return Apply(lambda self, x: torch.tanh(F.conv2d(x, self.w) + self.offset), **tensors)


def apply_linen_raw(module, x, train):
    kernel = module.param("filters", linen.initializers.normal(), (3, 3, 3, 4))
    y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return jnp.tanh(y + module.param("shift", linen.initializers.normal(), (4,)))


def build_torch_mlp():
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Dropout(0.25), nn.Linear(4, 2))


def build_nnx_mlp(rngs, activation=jnp.tanh, transform=lambda function: function, **options):
    return NnxApply(
        transform(lambda self, x: self.second(self.dropout(activation(self.first(x))))),
        first=nnx.Linear(5, 4, rngs=rngs, **options),
        dropout=nnx.Dropout(0.25, rngs=rngs),
        second=nnx.Linear(4, 2, rngs=rngs, **options),
    )


def create_custom_tanh(factor):
    function = jax.custom_vjp(lambda x: jnp.tanh(x))
    function.defvjp(lambda x: (jnp.tanh(x), x), lambda x, gy: (factor * gy / jnp.cosh(x) ** 2,))
    return function


def apply_tanh_by_scan(x):
    return jax.lax.scan(lambda carry, row: (carry, jnp.tanh(row)), None, x)[1]


def apply_fixed_key_dropout(module, x, train):
    x = linen.Dropout(0.25)(jnp.tanh(linen.Dense(4)(x)), not train, jax.random.key(0))
    return linen.Dense(2)(x)


def build_torch_two_dropouts():
    return nn.Sequential(nn.Linear(5, 4), nn.Dropout(0.25), nn.Dropout(0.25))


def build_torch_repeated_mask():
    def apply_mask_twice(self, x):
        mask = F.dropout(torch.ones(len(x), 4), 0.25, self.training)
        return self.fc(x) * mask * mask

    return Apply(apply_mask_twice, fc=nn.Linear(5, 4))


def apply_dropout_twice(module, x, train):
    dropout = functools.partial(linen.Dropout(0.25), deterministic=not train, rng=module.make_rng("dropout"))
    return dropout(dropout(linen.Dense(4)(x)))


def build_torch_mixing():
    return nn.Sequential(nn.Conv2d(3, 4, 3), torch_port.MixFeat(), nn.ReLU(), nn.Conv2d(4, 2, 3))


def apply_linen_mixing(module, x, train, sigma=0.2, draw_angle=None):
    x = linen.Conv(4, (3, 3), padding="VALID")(x)
    if train:
        r_key, theta_key, permutation_key = jax.random.split(module.make_rng("mixing"), 3)
        r = sigma * jax.random.normal(r_key, (len(x), 1, 1, 1))
        theta = (draw_angle or draw_uniform_angle)(theta_key, r.shape)
        x += r * (jnp.cos(theta) * x + jnp.sin(theta) * x[jax.random.permutation(permutation_key, len(x))])
    return linen.Conv(2, (3, 3), padding="VALID")(linen.relu(x))


def draw_uniform_angle(key, shape):
    return jax.random.uniform(key, shape, minval=-math.pi, maxval=math.pi)


def draw_angle_from_bits(key, shape):
    return jax.random.bits(key, shape, jnp.uint32) * (2 * math.pi / 2**32)


def build_torch_flatten(flatten=lambda x: x.flatten(1)):
    return Apply(lambda self, x: self.fc(flatten(self.conv(x))), conv=nn.Conv2d(3, 2, 3), fc=nn.Linear(32, 3))


def build_nnx_flatten(rngs, flatten=flatten_samples, prepare=lambda x: x):
    layers = {"conv": nnx.Conv(3, 2, (3, 3), padding="VALID", rngs=rngs), "fc": nnx.Linear(32, 3, rngs=rngs)}
    return NnxApply(lambda self, x: self.fc(flatten(self.conv(prepare(x)))), **layers)


def apply_linen_conv1d(module, x, train):
    return linen.Dropout(0.5)(linen.Conv(2, (3,), padding="VALID")(x), not train)


def build_torch_sequence_conv():
    return Apply(lambda self, x: self.conv(x.transpose(1, 2)).transpose(1, 2), conv=nn.Conv1d(4, 2, 3))


def build_torch_recurrent(layer_type, **options):
    return Apply(lambda self, x: self.rnn(x)[0], rnn=layer_type(4, 3, batch_first=True, **options))


def build_nnx_recurrent(cell_type, rngs, **options):
    return nnx.RNN(cell_type(4, 3, rngs=rngs, **options))


def apply_linen_bidirectional(module, x, train):
    return linen.Bidirectional(*(linen.RNN(linen.OptimizedLSTMCell(3)) for _ in range(2)))(x)


def apply_linen_gru(module, x, train):
    return linen.RNN(linen.GRUCell(3))(x)


partial = functools.partial
CORRECT_PAIRS = {
    "cnn": (build_torch_cnn, build_nnx_cnn, IMAGE),
    "decoder": (build_torch_decoder, wrap_linen(apply_linen_decoder), (5,)),
    "transformer": (build_torch_transformer, wrap_linen(apply_linen_transformer), (5,)),
    "raw parameters": (build_torch_raw, wrap_linen(apply_linen_raw), IMAGE),
    "jit": (build_torch_mlp, partial(build_nnx_mlp, transform=nnx.jit), (5,)),
    "remat": (build_torch_mlp, partial(build_nnx_mlp, transform=nnx.remat), (5,)),
    "checkpoint": (build_torch_mlp, partial(build_nnx_mlp, activation=jax.checkpoint(jax.nn.tanh)), (5,)),
    "scan": (build_torch_mlp, partial(build_nnx_mlp, activation=apply_tanh_by_scan), (5,)),
    "vmap": (build_torch_mlp, partial(build_nnx_mlp, activation=jax.vmap(jnp.tanh)), (5,)),
    "custom_vjp": (build_torch_mlp, partial(build_nnx_mlp, activation=create_custom_tanh(1)), (5,)),
    "float32": (build_torch_mlp, partial(build_nnx_mlp, dtype=jnp.float32), (5,)),
    "mixfeat": (build_torch_mixing, wrap_linen(apply_linen_mixing), IMAGE),
    "recovered draws": (
        build_torch_mixing,
        wrap_linen(partial(apply_linen_mixing, draw_angle=draw_angle_from_bits)),
        IMAGE,
    ),
    "port flattens channels-first": (
        build_torch_flatten,
        partial(build_nnx_flatten, flatten=lambda x: flatten_samples(x.transpose(0, 3, 1, 2))),
        IMAGE,
    ),
    "reference flattens channels-last": (
        partial(build_torch_flatten, lambda x: x.permute(0, 2, 3, 1).flatten(1)),
        build_nnx_flatten,
        IMAGE,
    ),
    "port takes channels-first": (
        build_torch_flatten,
        partial(build_nnx_flatten, prepare=lambda x: x.transpose(0, 2, 3, 1)),
        IMAGE,
    ),
    "repeated mask": (build_torch_repeated_mask, wrap_linen(apply_dropout_twice), (5,)),
    "lstm": (partial(build_torch_recurrent, nn.LSTM), partial(build_nnx_recurrent, nnx.LSTMCell), SEQUENCE),
    "fused lstm": (
        partial(build_torch_recurrent, nn.LSTM),
        partial(build_nnx_recurrent, nnx.OptimizedLSTMCell),
        SEQUENCE,
    ),
    "rnn": (partial(build_torch_recurrent, nn.RNN), partial(build_nnx_recurrent, nnx.SimpleCell), SEQUENCE),
    "gru": (partial(build_torch_recurrent, nn.GRU), wrap_linen(apply_linen_gru), SEQUENCE),
    "bidirectional": (
        partial(build_torch_recurrent, nn.LSTM, bidirectional=True),
        wrap_linen(apply_linen_bidirectional),
        SEQUENCE,
    ),
    "conv1d": (lambda: nn.Sequential(nn.Conv1d(5, 2, 3), nn.Dropout(0.5)), wrap_linen(apply_linen_conv1d), SEQUENCE),
    "sequence": (build_torch_sequence_conv, lambda rngs: nnx.Conv(4, 2, 3, padding="VALID", rngs=rngs), SEQUENCE),
}
WRONG_PAIRS = {
    "same padding": (build_torch_cnn, partial(build_nnx_cnn, padding="SAME"), IMAGE),
    "eps": (build_torch_cnn, partial(build_nnx_cnn, eps=1e-3), IMAGE),
    "activation": (build_torch_cnn, partial(build_nnx_cnn, activation=nnx.leaky_relu), IMAGE),
    "dropout rate": (build_torch_cnn, partial(build_nnx_cnn, rate=0.4), IMAGE),
    "biased variance": (build_torch_cnn, wrap_linen(apply_linen_cnn), IMAGE),
    "custom_vjp": (build_torch_mlp, partial(build_nnx_mlp, activation=create_custom_tanh(2)), (5,)),
    "fixed key": (build_torch_mlp, wrap_linen(apply_fixed_key_dropout), (5,)),
    "reused key": (build_torch_two_dropouts, wrap_linen(apply_dropout_twice), (5,)),
    "gru bias": (partial(build_torch_recurrent, nn.GRU), partial(build_nnx_recurrent, nnx.GRUCell), SEQUENCE),
    "lstm gate": (
        partial(build_torch_recurrent, nn.LSTM),
        partial(build_nnx_recurrent, nnx.LSTMCell, gate_fn=nnx.hard_sigmoid),
        SEQUENCE,
    ),
    "sigma": (build_torch_mixing, wrap_linen(partial(apply_linen_mixing, sigma=0.4)), IMAGE),
}
