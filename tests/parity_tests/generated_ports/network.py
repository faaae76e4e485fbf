"""Turns nodes into calls of a framework. The subclasses supply the layers and the operators."""

import functools
import math
import operator
import zlib
from types import SimpleNamespace

import numpy as np

from .grammar import VOCABULARY_SIZE, walk_nodes

DIRECT_BATCH_SIZE = 4
RANDOM_KINDS = ("dropout", "mixfeat")
PORT_DEFAULTS = {"fixed_mode": None, "is_biased": False, "is_detached": False, "is_order_reversed": False}


class Network:
    """A subclass has `create_KIND(node, settings)` for each kind of layer, and `apply_KIND` for each other kind.

    With `has_shared_noise`, random layers are replaced by formulas on numbers that depend only on the node.
    """

    is_port = False

    def __init__(self, specification, has_shared_noise=False):
        self.specification, self.has_shared_noise = specification, has_shared_noise
        self.layer_nodes = [
            node
            for node in walk_nodes(specification.nodes)
            if hasattr(self, f"create_{node.kind}") and not (has_shared_noise and node.kind in RANDOM_KINDS)
        ]

    def get_settings(self, node):
        return SimpleNamespace(**PORT_DEFAULTS | node.settings | (node.port_settings if self.is_port else {}))

    def get_layer_name(self, node):
        return node.name[::-1] if self.is_port and not self.specification.has_same_names else node.name

    def create_layers(self):
        """By name, in an order that does not reveal the pairing."""
        nodes = sorted(self.layer_nodes, key=lambda node: node.name, reverse=self.is_port)
        return {
            self.get_layer_name(node): getattr(self, f"create_{node.kind}")(node, self.get_settings(node))
            for node in nodes
        }

    def run_nodes(self, nodes, x, model, train):
        for node in nodes:
            settings = self.get_settings(node)
            mode = train if settings.fixed_mode is None else settings.fixed_mode
            if node.branches:
                branches = [functools.partial(self.run_nodes, b, model=model, train=train) for b in node.branches]
                x = getattr(self, f"apply_{node.kind}")(x, settings, *branches)
            elif self.has_shared_noise and node.kind in RANDOM_KINDS:
                x = self.apply_in_training(functools.partial(self.apply_shared_noise, node, settings), x, mode)
            elif hasattr(self, f"create_{node.kind}"):
                x = self.call_layer(node.kind, self.get_layer(model, self.get_layer_name(node)), x, settings, mode)
            else:
                x = getattr(self, f"apply_{node.kind}")(x, settings)
        return x

    def get_layer(self, model, name):
        return getattr(model, name)

    def call_layer(self, kind, layer, x, settings, train):
        return layer(x)

    def apply_in_training(self, function, x, train):
        return function(x) if train else x

    def apply_residual(self, x, settings, run_branch):
        shortcut = self.stop_gradient(x) if settings.is_detached else x
        return run_branch(x) + (shortcut if settings.factor == 1 else shortcut * settings.factor)

    def apply_branches(self, x, settings, run_first, run_second):
        a, b = (run_second(x), run_first(x))[::-1] if settings.is_order_reversed else (run_first(x), run_second(x))
        merge_functions = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
        return merge_functions.get(settings.merge, self.concatenate_channels)(a, b)

    def apply_repeat(self, x, settings, run_branch):
        for _ in range(settings.count):
            x = run_branch(x)
        return x

    def apply_shared_noise(self, node, settings, x):
        rng, shape = np.random.default_rng(zlib.crc32(node.name.encode())), (DIRECT_BATCH_SIZE, *node.shape)
        if node.kind == "dropout":
            return x * self.to_tensor((rng.random(shape) >= settings.rate) / (1 - settings.rate))
        a, b = np.broadcast_to(rng.normal(0, settings.sigma, (2, shape[0], *[1] * len(node.shape))), (2, *shape))
        partners = x[np.roll(np.arange(shape[0]), 1)]
        partners = self.stop_gradient(partners) if settings.is_detached else partners
        return x + x * self.to_tensor(a) + partners * self.to_tensor(b)

    def sample_weights(self, node):
        """The float32 tensors of a layer, under PyTorch's names and in its layouts. They depend only on the node."""
        settings, channels = self.get_settings(node), node.shape[0]
        match node.kind:
            case "conv":
                shapes = {"weight": (settings.width, channels // settings.groups, settings.size, settings.size)}
                shapes |= {"bias": (settings.width,)} if settings.has_bias else {}
            case "dense":
                shapes = {"weight": (settings.width, channels)}
                shapes |= {"bias": (settings.width,)} if settings.has_bias else {}
            case "depthwise":
                shapes = {
                    "weight": (channels * settings.multiplier, 1, 3, 3),
                    "bias": (channels * settings.multiplier,),
                }
            case "deconv":
                shapes = {"weight": (channels, settings.width, 2, 2), "bias": (settings.width,)}
            case "embedding":
                shapes = {"weight": (VOCABULARY_SIZE, settings.width)}
            case "batch_norm":
                shapes = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (channels,))
            case "layer_norm" | "group_norm":
                shapes = dict.fromkeys(("weight", "bias"), (channels,))
            case _:
                shapes = {}
        rng = np.random.default_rng(zlib.crc32(node.name.encode()))
        arrays = {role: rng.normal(0, math.prod(shape[1:]) ** -0.5, shape) for role, shape in shapes.items()}
        return {role: (0.1 + abs(x) if role == "running_var" else x).astype("f") for role, x in arrays.items()}
