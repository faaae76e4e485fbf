"""What the Flax and Keras ports have in common."""

import math

import numpy as np

from .network import Network

# By the grammar's name: the name and the options of the function in `jax.nn` and in `keras.ops`.
ACTIVATION_CALLS = {
    "leaky_relu": ("leaky_relu", {"negative_slope": 0.2}),
    "leaky_relu_0.01": ("leaky_relu", {"negative_slope": 0.01}),
    "gelu": ("gelu", {"approximate": False}),
    "gelu_tanh": ("gelu", {"approximate": True}),
}


def move_channels_last(array):
    return np.moveaxis(array, 1, 3) if array.ndim == 4 else array


def move_channels_first(array):
    return np.moveaxis(array, 3, 1) if array.ndim == 4 else array


def get_sample_count(x):
    """The number of values from which BatchNorm estimates each channel's variance."""
    return math.prod(x.shape[:-1])


class ChannelsLastNetwork(Network):
    """A subclass sets `xp` to its NumPy-like module, and `activations` to the module of its activation functions."""

    is_port = True

    def apply_activation(self, x, s):
        name, options = ACTIVATION_CALLS.get(s.function, (s.function, {}))
        return getattr(self.activations, name)(x, **options)

    def apply_reduce(self, x, s):
        return getattr(self.xp, s.reduction)(x, axis=(1, 2) if len(x.shape) == 4 else 1)

    def apply_flatten(self, x, s):
        x = self.xp.transpose(x, (0, 3, 1, 2)) if s.is_channels_first else x
        return self.xp.reshape(x, (-1, math.prod(x.shape[1:])))

    def concatenate_channels(self, a, b):
        return self.xp.concatenate([a, b], axis=-1)

    def pad_images(self, x, pad, **options):
        return self.xp.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)), **options)

    def apply_mixing(self, x, settings, normal, uniform, perm):
        """Eq. 1, from a standard normal and a uniform in [0, 1) for each sample."""
        shape = (-1,) + (1,) * (len(x.shape) - 1)
        r, theta = self.xp.reshape(settings.sigma * normal, shape), self.xp.reshape((2 * uniform - 1) * math.pi, shape)
        partners = self.xp.take(x, perm, axis=0)
        partners = self.stop_gradient(partners) if settings.is_detached else partners
        return x + r * self.xp.cos(theta) * x + r * self.xp.sin(theta) * partners

    def sample_native_weights(self, node):
        """`sample_weights` with the kernel in Keras's layout."""
        arrays = self.sample_weights(node)
        if flattened_shape := node.port_settings.get("flattened_shape"):
            weight = arrays["weight"]
            arrays["weight"] = move_channels_last(weight.reshape(-1, *flattened_shape)).reshape(weight.shape)
        if node.kind == "dense":
            arrays["weight"] = arrays["weight"].T
        elif node.kind in ("conv", "depthwise", "deconv"):
            arrays["weight"] = arrays["weight"].transpose(2, 3, 1, 0)
        return arrays
