"""Draws the nodes of a pair. There are few distinct shapes, because XLA compiles each operator for each shape."""

import math
from dataclasses import dataclass, field

from generated_pairs.builder import PairBuilder

# A correct activation, and the faulty ones that ports have in its place.
COMMON_ACTIVATIONS = {
    "relu": ("relu6", "gelu"),
    "leaky_relu": ("leaky_relu_0.01", "relu"),
    "tanh": ("hard_tanh",),
    "sigmoid": ("hard_sigmoid",),
    "elu": ("selu",),
    "softplus": ("relu",),
}
TORCH_ACTIVATIONS = {"gelu": ("gelu_tanh",), "gelu_tanh": ("gelu",), "silu": ("hard_silu",)}
VOCABULARY_SIZE = 6


@dataclass
class Node:
    """An operation. `settings` are the reference's, and `port_settings` add the port's style and its fault."""

    kind: str
    name: str
    shape: tuple  # of one sample of the input, channels first
    settings: dict
    port_settings: dict = field(default_factory=dict)
    branches: tuple = ()  # lists of nodes


def walk_nodes(nodes):
    for node in nodes:
        yield node
        for branch in node.branches:
            yield from walk_nodes(branch)


class PairSpecification(PairBuilder):
    """Each `add_` method takes the shape of one sample, and returns a list of nodes and their output's shape."""

    def build_models(self):
        self.reference_framework = self.choose_option("chainer", "torch")
        self.style_index = int(self.rng.integers(4))  # each port framework has four ways to write a model
        kind = self.choose_option("image", "image", "image", "image", "vector", "ids")
        self.input_shape, self.takes_ids = {"image": (2, 6, 6), "vector": (4,), "ids": (3,)}[kind], kind == "ids"
        rules = [self.add_embedding] if self.takes_ids else []
        if kind == "image":
            rules += [self.add_convolution, *[self.add_image_layer] * self.rng.integers(1, 5)]
        if kind != "image" or self.draw_bool(0.85):
            rules.append(self.add_flatten if kind == "image" else self.add_dense)
            rules += [*[self.add_vector_layer] * self.rng.integers(kind != "image", 4), self.add_dense]
        self.nodes, _ = self.add_sequence(self.input_shape, *rules)

    def create_node(self, kind, shape, *branches, **settings):
        return Node(kind, "layer_" + "".join(self.rng.choice(list("abcdefghij"), 6)), shape, settings, {}, branches)

    def mutate_node(self, node, name, **faulty_settings):
        node.port_settings |= self.mutate_value(f"{node.kind}: {name}", {}, faulty_settings)

    def add_sequence(self, shape, *rules):
        nodes = []
        for rule in rules:
            new_nodes, shape = rule(shape)
            nodes += new_nodes
        return nodes, shape

    def add_image_layer(self, shape):
        rules = [self.add_convolution, self.add_depthwise, self.add_deconvolution, self.add_pooling, self.add_pooling]
        if self.reference_framework == "torch":
            rules.append(self.add_group_norm)
        return self.choose_option(*rules, *self.list_common_rules())(shape)

    def add_vector_layer(self, shape):
        rules = [self.add_dense]
        if self.reference_framework == "torch":  # Chainer 4.4.0's layer normalisation has a wrong gradient
            rules.append(self.add_layer_norm)
        return self.choose_option(*rules, *self.list_common_rules())(shape)

    def list_common_rules(self):
        rules = [self.add_activation, self.add_batch_norm] * 2 + [self.add_residual, self.add_branches]
        return [*rules, self.add_shared_layer, *[self.add_dropout, self.add_mixfeat] * 2 * self.is_random]

    def add_convolution(self, shape, preserves_shape=False):
        width = shape[0] if preserves_shape else 4
        stride = 1 if preserves_shape or shape[1] < 6 else self.choose_option(1, 2)
        size = self.choose_option(1, 3, 3)
        dilation = self.choose_option(1, 1, 2) if size == 3 and stride == 1 else 1
        groups, has_bias = self.choose_option(1, 1, 1, 2), self.draw_bool(0.7)
        node = self.create_node(
            "conv", shape, width=width, size=size, stride=stride, dilation=dilation, groups=groups, has_bias=has_bias
        )
        node.port_settings["padding"] = self.choose_option("explicit", "same" if stride == 1 else "explicit")
        self.mutate_node(node, "bias", has_bias=not has_bias)
        if size == 3:
            self.mutate_node(node, "padding mode", padding="reflect")
            if stride == 1:
                self.mutate_node(node, "dilation", dilation=3 - dilation)
            else:
                self.mutate_node(node, "SAME padding with a stride", padding="same")
        return [node], (width, shape[1] // stride, shape[2] // stride)

    def add_depthwise(self, shape):
        multiplier = self.choose_option(1, 2) if shape[0] <= 4 else 1
        node = self.create_node("depthwise", shape, multiplier=multiplier)
        return [node], (multiplier * shape[0], *shape[1:])

    def add_deconvolution(self, shape):
        if shape[1] != 3:
            return self.add_convolution(shape)
        node = self.create_node("deconv", shape, width=4)
        node.port_settings["transpose_kernel"] = self.draw_bool()
        return [node], (4, 6, 6)

    def add_dense(self, shape, preserves_shape=False):
        width, has_bias = shape[0] if preserves_shape else self.choose_option(4, 6), self.draw_bool(0.8)
        node = self.create_node("dense", shape, width=width, has_bias=has_bias)
        self.mutate_node(node, "bias", has_bias=not has_bias)
        return [node], (width,)

    def add_embedding(self, shape):
        pooling = self.create_node("reduce", (*shape, 4), reduction="mean")
        self.mutate_node(pooling, "reduction", reduction="sum")
        return [self.create_node("embedding", shape, width=4), pooling], (4,)

    def add_flatten(self, shape):
        if self.draw_bool():
            node = self.create_node("reduce", shape, reduction="mean")
            self.mutate_node(node, "reduction", reduction=self.choose_option("sum", "max"))
            return [node], shape[:1]
        node = self.create_node("flatten", shape)
        (dense,), output_shape = self.add_dense((math.prod(shape),))
        node.port_settings["is_channels_first"] = self.draw_bool(0.3)
        if not node.port_settings["is_channels_first"]:
            dense.port_settings["flattened_shape"] = shape
        return [node, dense], output_shape

    def add_batch_norm(self, shape):
        eps, decay = self.choose_option(2e-5, 1e-3), self.choose_option(0.9, 0.99)
        node = self.create_node("batch_norm", shape, eps=eps, decay=decay)
        self.mutate_node(node, "eps", eps=1e-5 if eps == 1e-3 else 1e-3)
        self.mutate_node(node, "momentum convention", decay=1 - decay)
        self.mutate_node(node, "biased running variance", is_biased=True)
        self.mutate_node(node, "stuck at inference", fixed_mode=False)
        return [node], shape

    def add_layer_norm(self, shape):
        node = self.create_node("layer_norm", shape, eps=1e-5)
        self.mutate_node(node, "eps", eps=self.choose_option(1e-6, 1e-3))
        return [node], shape

    def add_group_norm(self, shape):
        node = self.create_node("group_norm", shape, eps=1e-5, groups=2)
        self.mutate_node(node, "eps", eps=1e-3)
        self.mutate_node(node, "groups", groups=1)
        return [node], shape

    def add_activation(self, shape):
        faults = COMMON_ACTIVATIONS | (TORCH_ACTIVATIONS if self.reference_framework == "torch" else {})
        node = self.create_node("activation", shape, function=self.choose_option("relu", *faults))
        faulty_function = self.choose_option(*faults[node.settings["function"]])
        self.mutate_node(node, f"{faulty_function} for {node.settings['function']}", function=faulty_function)
        return [node], shape

    def add_pooling(self, shape):
        options = [(3, 1, 1), *[(2, 2, 0), (3, 2, 1)] * (shape[1] == 6)]
        (size, stride, pad), reduction = self.choose_option(*options), self.choose_option("max", "avg")
        node = self.create_node("pooling", shape, size=size, stride=stride, pad=pad, reduction=reduction)
        self.mutate_node(node, "reduction", reduction="max" if reduction == "avg" else "avg")
        if pad:
            self.mutate_node(node, "SAME padding", padding="same")
        if pad and reduction == "max":
            self.mutate_node(node, "padding with zeros", padding="zeros")
        return [node], (shape[0], shape[1] // stride, shape[2] // stride)

    def add_dropout(self, shape):
        node = self.create_node("dropout", shape, rate=self.choose_option(0.2, 0.5))
        self.mutate_node(node, "rate", rate=node.settings["rate"] + 0.1)
        self.mutate_node(node, "at inference", fixed_mode=True)
        self.mutate_node(node, "never applied", fixed_mode=False)
        return [node], shape

    def add_mixfeat(self, shape):
        node = self.create_node("mixfeat", shape, sigma=0.2)
        self.mutate_node(node, "variance for sigma", sigma=0.04)
        self.mutate_node(node, "partner detached", is_detached=True)
        self.mutate_node(node, "at inference", fixed_mode=True)
        return [node], shape

    def add_branch(self, shape):
        add_layer = self.add_dense if len(shape) == 1 else self.add_convolution
        return self.add_sequence(shape, lambda shape: add_layer(shape, preserves_shape=True), self.add_activation)[0]

    def add_residual(self, shape):
        node = self.create_node("residual", shape, self.add_branch(shape), factor=1.0)
        self.mutate_node(node, "shortcut", factor=self.choose_option(0.0, 0.99, -1.0))
        self.mutate_node(node, "shortcut detached", is_detached=True)
        return [node], shape

    def add_branches(self, shape):
        merge = self.choose_option("subtract", "multiply", "concatenate" if shape[0] <= 4 else "subtract")
        node = self.create_node("branches", shape, self.add_branch(shape), self.add_branch(shape), merge=merge)
        node.port_settings["is_order_reversed"] = self.draw_bool()
        if merge != "concatenate":
            self.mutate_node(node, "merge", merge="add")
        return [node], (shape[0] * (2 if merge == "concatenate" else 1), *shape[1:])

    def add_shared_layer(self, shape):
        node = self.create_node("repeat", shape, self.add_branch(shape), count=2)
        self.mutate_node(node, "applied once", count=1)
        return [node], shape
