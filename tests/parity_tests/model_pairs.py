"""Small user-defined Chainer models, each with a PyTorch port."""

import chainer_ref  # noqa: F401

# isort: split
import chainer
import chainer.functions as CF
import chainer.links as L
import torch
import torch.nn.functional as F
from torch import nn


def build_batchnorm(channels):
    layer = nn.BatchNorm2d(channels, eps=2e-5)
    layer.running_var.fill_(float(L.BatchNormalization(1).avg_var[0]))  # 0 in Chainer 4.4.0, 1 in 7.8.1
    return layer


class Reference(chainer.Chain):
    """Lazy links, a shared one, a depthwise one, dropout, and a shortcut that runs after its branch."""

    def __init__(self, rate=0.25):
        super().__init__()
        self.rate = rate
        with self.init_scope():
            self.entry = L.Convolution2D(None, 4, 3, pad=1)
            self.branch, self.branch_bn = L.Convolution2D(None, 8, 1), L.BatchNormalization(8)
            self.twice = L.Convolution2D(8, 8, 3, pad=1)
            self.short, self.short_bn = L.Convolution2D(None, 8, 1), L.BatchNormalization(8)
            self.depthwise = L.DepthwiseConvolution2D(8, 2, 3)
            self.fc = L.Linear(None, 5)

    def __call__(self, x):
        x = CF.max_pooling_2d(CF.relu(self.entry(x)), 2)
        h = self.twice(CF.tanh(self.twice(CF.relu(self.branch_bn(self.branch(x))))))
        h = CF.relu(h + self.short_bn(self.short(x)))
        return self.fc(CF.dropout(self.depthwise(h), self.rate))


class Port(nn.Module):
    """The shortcut runs first, and the classifier is a convolution."""

    def __init__(self, dropout=None, ceil_mode=True):
        super().__init__()
        self.classifier = nn.Conv2d(16, 5, 2)
        self.stem = nn.Sequential(nn.LazyConv2d(4, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2, ceil_mode=ceil_mode))
        self.down = nn.Sequential(nn.Conv2d(4, 8, 1), build_batchnorm(8))
        shared = nn.Conv2d(8, 8, 3, padding=1)
        self.body = nn.Sequential(nn.Conv2d(4, 8, 1), build_batchnorm(8), nn.ReLU(True), shared, nn.Tanh(), shared)
        self.spread = nn.Conv2d(8, 16, 3, groups=8)
        self.dropout = dropout or (lambda x: F.dropout(x, 0.25, self.training))

    def forward(self, x):
        x = self.stem(x)
        h = self.down(x)
        h += self.body(x)
        return self.classifier(self.dropout(self.spread(h.relu_()))).flatten(1)


SHAPE = (3, 7, 7)


class ParallelLinears(chainer.Chain):
    """`left` and `right` have the same shape and input, so only the subtraction distinguishes them."""

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.left, self.right = L.Linear(6, 4), L.Linear(6, 4)

    def __call__(self, x):
        return self.left(x) - self.right(x)


class ParallelLinearsPort(nn.Module):
    def __init__(self):
        super().__init__()
        self.u, self.v = nn.Linear(6, 4), nn.Linear(6, 4)

    def forward(self, x):
        second = self.v(x)
        return self.u(x) - second


class FunctionalParallelLinears(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2 = nn.Parameter(torch.zeros(4, 6)), nn.Parameter(torch.zeros(4, 6))
        self.b1, self.b2 = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return F.linear(x, self.w1, self.b1) - F.linear(x, self.w2, self.b2)


class RaisingPort(ParallelLinearsPort):
    def forward(self, x):
        raise ZeroDivisionError("the user's own error")
