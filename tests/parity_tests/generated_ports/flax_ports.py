"""The ports in Flax NNX and Linen."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from .channels_last import ChannelsLastNetwork, get_sample_count, move_channels_first, move_channels_last
from .grammar import VOCABULARY_SIZE

STATISTIC_NAMES = {"running_mean": "mean", "running_var": "var"}
WEIGHT_NAMES = {"embedding": "embedding", **dict.fromkeys(("batch_norm", "layer_norm", "group_norm"), "scale")}


def initialize_kernel(key, shape, dtype=np.float32):
    """The stock initialisers would be compiled for each shape."""
    return jnp.asarray(np.random.default_rng(0).normal(0, 0.3, shape).astype(dtype))


def compute_variance_correction(x, momentum):
    """The term that turns Flax's update with the biased variance into one with the unbiased variance."""
    variance = jax.lax.stop_gradient(x).var(tuple(range(x.ndim - 1)))
    return (1 - momentum) * variance / (get_sample_count(x) - 1)


def create_flax_network(specification, has_shared_noise=False):
    return (NnxNetwork if specification.style_index < 2 else LinenNetwork)(specification, has_shared_noise)


class FlaxNetwork(ChannelsLastNetwork):
    """A subclass defines `create_layer(name, input_width, ...)`, which constructs the stock layer of that name."""

    xp, activations = jnp, jax.nn
    stop_gradient = staticmethod(jax.lax.stop_gradient)

    def to_tensor(self, array):
        return jnp.asarray(move_channels_last(array).astype(array.dtype.kind))

    def run_directly(self, model, x, train):
        x = self.to_tensor(x)
        y, gx = self.run_with_gradient(model, x, train, needs_gradient=train and x.dtype.kind == "f")
        return move_channels_first(np.asarray(y)), None if gx is None else move_channels_first(np.asarray(gx))

    def sample_variables(self, node):
        arrays = self.sample_native_weights(node)
        if node.kind == "deconv" and not node.port_settings["transpose_kernel"]:
            arrays["weight"] = arrays["weight"][::-1, ::-1].swapaxes(2, 3)
        names = {"weight": WEIGHT_NAMES.get(node.kind, "kernel"), "bias": "bias", **STATISTIC_NAMES}
        return {names[role]: jnp.asarray(array) for role, array in arrays.items()}

    def create_conv(self, node, s):
        padding = {"same": "SAME", "reflect": "VALID", "explicit": s.dilation * (s.size // 2)}[s.padding]
        options = {"kernel_dilation": s.dilation, "feature_group_count": s.groups, "use_bias": s.has_bias}
        return self.create_kernel_layer("Conv", node, s.width, (s.size,) * 2, s.stride, padding=padding, **options)

    def create_depthwise(self, node, s):
        channels = node.shape[0]
        return self.create_kernel_layer("Conv", node, channels * s.multiplier, (3, 3), feature_group_count=channels)

    def create_deconv(self, node, s):
        options = {"padding": "VALID", "transpose_kernel": s.transpose_kernel}
        return self.create_kernel_layer("ConvTranspose", node, s.width, (2, 2), (2, 2), **options)

    def create_dense(self, node, s):
        return self.create_kernel_layer("Dense", node, s.width, use_bias=s.has_bias)

    def create_kernel_layer(self, name, node, *args, **options):
        return self.create_layer(name, node.shape[0], *args, kernel_init=initialize_kernel, **options)

    def create_embedding(self, node, s):
        return self.create_layer("Embed", None, VOCABULARY_SIZE, s.width, embedding_init=initialize_kernel)

    def create_batch_norm(self, node, s):
        name = "BatchNorm" if s.is_biased else "UnbiasedBatchNorm"
        return self.create_layer(name, node.shape[0], momentum=s.decay, epsilon=s.eps)

    def create_layer_norm(self, node, s):
        return self.create_layer("LayerNorm", node.shape[0], epsilon=s.eps)

    def create_group_norm(self, node, s):
        return self.create_layer("GroupNorm", node.shape[0], num_groups=s.groups, epsilon=s.eps)

    def create_dropout(self, node, s):
        return self.create_layer("Dropout", None, s.rate)

    def create_mixfeat(self, node, s):
        def mix_samples(x, key):
            keys, shape = jax.random.split(key, 3), x.shape[:1]
            draws = jax.random.normal(keys[0], shape), jax.random.uniform(keys[1], shape)
            return self.apply_mixing(x, s, *draws, jax.random.permutation(keys[2], shape[0]))

        return self.create_layer("NoiseLayer", None, mix_samples)

    def call_layer(self, kind, layer, x, s, train):
        """If `train` is None, each layer uses its own flag."""
        if kind == "conv" and s.padding == "reflect":
            x = self.pad_images(x, s.dilation, mode="reflect")
        flag = {"batch_norm": "use_running_average", "dropout": "deterministic", "mixfeat": "deterministic"}.get(kind)
        return layer(x) if flag is None or train is None else layer(x, **{flag: not train})

    def apply_pooling(self, x, s):
        padding = {"same": "SAME", "zeros": "VALID"}.get(getattr(s, "padding", None), ((s.pad, s.pad),) * 2)
        x = self.pad_images(x, s.pad) if padding == "VALID" else x
        return getattr(linen, f"{s.reduction}_pool")(x, (s.size,) * 2, (s.stride,) * 2, padding)


class NnxUnbiasedBatchNorm(nnx.BatchNorm):
    def __call__(self, x, use_running_average=None):
        y = super().__call__(x, use_running_average)
        if not (self.use_running_average if use_running_average is None else use_running_average):
            self.var[...] += compute_variance_correction(x, self.momentum)
        return y


class NnxNoiseLayer(nnx.Module):
    def __init__(self, function, *, rngs):
        self.function, self.rngs, self.deterministic = function, rngs.noise.fork(), False

    def __call__(self, x, deterministic=None):
        return x if (self.deterministic if deterministic is None else deterministic) else self.function(x, self.rngs())


class NnxNetwork(FlaxNetwork):
    """The mode is set by `model.train()` and `model.eval()`, or is an argument."""

    def build_model(self):
        network, self.rngs = self, nnx.Rngs(0)

        class Model(nnx.Module):
            def __init__(self):
                for name, layer in network.create_layers().items():
                    setattr(self, name, layer)

            def __call__(self, x):
                return network.run_nodes(network.specification.nodes, x, self, None)

        class ModelWithArgument(Model):
            def __call__(self, x, *, train):
                return network.run_nodes(network.specification.nodes, x, self, train)

        return ModelWithArgument() if self.specification.style_index or self.has_shared_noise else Model()

    def create_layer(self, name, input_width, *args, **options):
        classes = {"Dense": nnx.Linear, "UnbiasedBatchNorm": NnxUnbiasedBatchNorm, "NoiseLayer": NnxNoiseLayer}
        args = args if input_width is None else (input_width, *args)
        return (classes.get(name) or getattr(nnx, name))(*args, rngs=self.rngs, **options)

    def load_weights(self, model):
        for node in self.layer_nodes:
            for name, array in self.sample_variables(node).items():
                getattr(getattr(model, self.get_layer_name(node)), name).set_value(array)

    def run_with_gradient(self, model, x, train, needs_gradient):
        def compute_loss(x, model):
            y = model(x, train=train)
            return jnp.sin(y).sum(), y

        return nnx.grad(compute_loss, has_aux=True)(x, model)[::-1] if needs_gradient else (model(x, train=train), None)

    def get_running_statistics(self, model, node):
        layer = getattr(model, self.get_layer_name(node))
        return np.asarray(layer.mean[...]), np.asarray(layer.var[...])


class LinenUnbiasedBatchNorm(linen.BatchNorm):
    def __call__(self, x, use_running_average):
        y = super().__call__(x, use_running_average)
        if not use_running_average and not self.is_initializing():
            variance = self.get_variable("batch_stats", "var") + compute_variance_correction(x, self.momentum)
            self.put_variable("batch_stats", "var", variance)
        return y


class LinenNoiseLayer(linen.Module):
    function: object

    def __call__(self, x, deterministic):
        return x if deterministic else self.function(x, self.make_rng("noise"))


class LinenNetwork(FlaxNetwork):
    """The mode is the argument `train`, or the argument `deterministic`."""

    def build_model(self):
        network = self

        class Model(linen.Module):
            def setup(self):
                for name, layer in network.create_layers().items():
                    setattr(self, name, layer)

            def __call__(self, x, train: bool):
                return network.run_nodes(network.specification.nodes, x, self, train)

        class DeterministicModel(Model):
            def __call__(self, x, *, deterministic=True):
                return network.run_nodes(network.specification.nodes, x, self, not deterministic)

        return Model() if self.specification.style_index == 2 or self.has_shared_noise else DeterministicModel()

    def create_layer(self, name, input_width, *args, **options):
        classes = {"UnbiasedBatchNorm": LinenUnbiasedBatchNorm, "NoiseLayer": LinenNoiseLayer}
        return (classes.get(name) or getattr(linen, name))(*args, **options)

    def load_weights(self, model):
        self.variables = {"params": {}, "batch_stats": {}}
        for node in self.layer_nodes:
            for name, array in self.sample_variables(node).items():
                collection = self.variables["batch_stats" if name in STATISTIC_NAMES.values() else "params"]
                collection.setdefault(self.get_layer_name(node), {})[name] = array

    def run_with_gradient(self, model, x, train, needs_gradient):
        def compute_loss(x):
            y, updates = model.apply(self.variables, x, train, mutable=["batch_stats"])
            return jnp.sin(y).sum(), (y, updates)

        gx, (y, updates) = jax.grad(compute_loss, has_aux=True)(x) if needs_gradient else (None, compute_loss(x)[1])
        self.variables |= updates
        return y, gx

    def get_running_statistics(self, model, node):
        statistics = self.variables["batch_stats"][self.get_layer_name(node)]
        return np.asarray(statistics["mean"]), np.asarray(statistics["var"])
