"""The references, in Chainer and PyTorch."""

import functools

import numpy as np
import torch
import torch.nn.functional as T
from generated_pairs import F, L, Port, Reference, chainer, chainer_ref
from torch import nn

import torch_port

from .grammar import VOCABULARY_SIZE
from .network import Network

CHAINER_NAMES = {"weight": "W", "bias": "b"}
CHAINER_BATCH_NORM_NAMES = {"weight": "gamma", "bias": "beta", "running_mean": "avg_mean", "running_var": "avg_var"}


class TorchNetwork(Network):
    def build_model(self):
        model = Port()
        for name, layer in self.create_layers().items():
            model.add_module(name, layer)
        model.function = lambda x: self.run_nodes(self.specification.nodes, x, model, model.training)
        return model

    def load_weights(self, model):
        for node in self.layer_nodes:
            arrays = {role: torch.tensor(array) for role, array in self.sample_weights(node).items()}
            getattr(model, node.name).load_state_dict(arrays, strict=False)

    def run_directly(self, model, x, train):
        x = self.to_tensor(x)
        y = model.train(train)(x.requires_grad_(train and x.is_floating_point()))
        if x.requires_grad:
            y.sin().sum().backward()
        return y.numpy(force=True), x.grad.numpy() if x.requires_grad else None

    def get_running_statistics(self, model, node):
        return getattr(model, node.name).running_mean.numpy(), getattr(model, node.name).running_var.numpy()

    def to_tensor(self, array):
        return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else torch.int64)

    def create_conv(self, node, s):
        padding = s.dilation * (s.size // 2)
        return nn.Conv2d(node.shape[0], s.width, s.size, s.stride, padding, s.dilation, s.groups, s.has_bias)

    def create_depthwise(self, node, s):
        return nn.Conv2d(node.shape[0], node.shape[0] * s.multiplier, 3, padding=1, groups=node.shape[0])

    def create_deconv(self, node, s):
        return nn.ConvTranspose2d(node.shape[0], s.width, 2, 2)

    def create_dense(self, node, s):
        return nn.Linear(node.shape[0], s.width, s.has_bias)

    def create_embedding(self, node, s):
        return nn.Embedding(VOCABULARY_SIZE, s.width)

    def create_batch_norm(self, node, s):
        return (nn.BatchNorm1d if len(node.shape) == 1 else nn.BatchNorm2d)(node.shape[0], s.eps, 1 - s.decay)

    def create_layer_norm(self, node, s):
        return nn.LayerNorm(node.shape[0], s.eps)

    def create_group_norm(self, node, s):
        return nn.GroupNorm(s.groups, node.shape[0], s.eps)

    def create_dropout(self, node, s):
        return nn.Dropout(s.rate)

    def create_mixfeat(self, node, s):
        return torch_port.MixFeat(s.sigma)

    def apply_activation(self, x, s):
        if s.function == "gelu_tanh":
            return T.gelu(x, approximate="tanh")
        return T.leaky_relu(x, 0.2) if s.function == "leaky_relu" else getattr(T, s.function)(x)

    def apply_pooling(self, x, s):
        return (T.max_pool2d if s.reduction == "max" else T.avg_pool2d)(x, s.size, s.stride, s.pad)

    def apply_reduce(self, x, s):
        return x.mean((2, 3) if x.ndim == 4 else 1)

    def apply_flatten(self, x, s):
        return x.flatten(1)

    def concatenate_channels(self, a, b):
        return torch.cat([a, b], 1)


class ChainerNetwork(Network):
    def build_model(self):
        model = Reference()
        with model.init_scope():
            for name, link in self.create_layers().items():
                setattr(model, name, link)
        model.function = lambda x: self.run_nodes(self.specification.nodes, x, model, chainer.config.train)
        return model

    def load_weights(self, model):
        for node in self.layer_nodes:
            names = CHAINER_BATCH_NORM_NAMES if node.kind == "batch_norm" else CHAINER_NAMES
            for role, array in self.sample_weights(node).items():
                if node.kind == "depthwise" and role == "weight":
                    array = array.reshape(node.shape[0], -1, 3, 3).swapaxes(0, 1)
                tensor = getattr(getattr(model, node.name), names[role])
                getattr(tensor, "array", tensor)[...] = array

    def run_directly(self, model, x, train):
        x = chainer.Variable(self.to_tensor(x))
        with chainer.using_config("train", train):
            y = model(x)
            if train and x.dtype.kind == "f":
                F.sum(F.sin(y)).backward()
        return y.array, x.grad

    def get_running_statistics(self, model, node):
        return getattr(model, node.name).avg_mean, getattr(model, node.name).avg_var

    def to_tensor(self, array):
        return array.astype(array.dtype.kind)

    def create_conv(self, node, s):
        pad = s.dilation * (s.size // 2)
        return L.Convolution2D(
            node.shape[0], s.width, s.size, s.stride, pad, not s.has_bias, dilate=s.dilation, groups=s.groups
        )

    def create_depthwise(self, node, s):
        return L.DepthwiseConvolution2D(node.shape[0], s.multiplier, 3, pad=1)

    def create_deconv(self, node, s):
        return L.Deconvolution2D(node.shape[0], s.width, 2, 2)

    def create_dense(self, node, s):
        return L.Linear(node.shape[0], s.width, not s.has_bias)

    def create_embedding(self, node, s):
        return L.EmbedID(VOCABULARY_SIZE, s.width)

    def create_batch_norm(self, node, s):
        link = L.BatchNormalization(node.shape[0], s.decay, s.eps)
        link.avg_var = np.ones_like(link.avg_var)  # as in the ports' frameworks
        return link

    def create_dropout(self, node, s):
        return functools.partial(F.dropout, ratio=s.rate)

    def create_mixfeat(self, node, s):
        return chainer_ref.MixFeat(s.sigma)

    def apply_activation(self, x, s):
        return getattr(F, s.function)(x)

    def apply_pooling(self, x, s):
        if s.reduction == "max":
            return F.max_pooling_2d(x, s.size, s.stride, s.pad, cover_all=False)
        return F.average_pooling_2d(x, s.size, s.stride, s.pad)

    def apply_reduce(self, x, s):
        return F.mean(x, (2, 3) if x.ndim == 4 else 1)

    def apply_flatten(self, x, s):
        return x.reshape(len(x), -1)

    def concatenate_channels(self, a, b):
        return F.concat([a, b])
