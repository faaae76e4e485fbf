"""A pre-activation ResNet-20 with MixFeat, written with nothing from this project.

mixfeat verify model --chainer resnet20 --method mixfeat --torch examples/user_resnet20.py:ResNet20
"""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Blend(nn.Module):
    def __init__(self, sigma=0.2):
        super().__init__()
        self.sigma = sigma

    def forward(self, x):
        if not self.training:
            return x
        draw_shape = (len(x), 1, 1, 1)
        r = self.sigma * torch.randn(draw_shape, device=x.device)
        theta = math.pi * (2 * torch.rand(draw_shape, device=x.device) - 1)
        return x + r * theta.cos() * x + r * theta.sin() * x[torch.randperm(len(x), device=x.device)]


def build_conv(in_channels, out_channels, kernel_size, stride=1):
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, Blend())


def build_norm(channels):
    layer = nn.BatchNorm2d(channels, eps=2e-5)
    layer.running_var.zero_()  # as in Chainer 4.4.0
    return layer


class Block(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.norm_a, self.conv_a = build_norm(in_channels), build_conv(in_channels, out_channels, 3, stride)
        self.norm_b, self.conv_b = build_norm(out_channels), build_conv(out_channels, out_channels, 3)
        self.project = build_conv(in_channels, out_channels, 1, stride) if stride > 1 else None

    def forward(self, x):
        h = F.relu(self.norm_a(x), inplace=True)
        if self.project is not None:
            x = self.project(h)
        h = self.conv_b(F.relu(self.norm_b(self.conv_a(h)), inplace=True))
        return x + h


class ResNet20(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        widths = [16] * 4 + [32] * 3 + [64] * 3
        self.first = build_conv(3, 16, 3)
        self.blocks = nn.Sequential(*(Block(widths[i], widths[i + 1], widths[i + 1] // widths[i]) for i in range(9)))
        self.last_norm = build_norm(64)
        self.classify = nn.Linear(64, classes)

    def forward(self, x):
        h = F.relu(self.last_norm(self.blocks(self.first(x))))
        return self.classify(h.mean((2, 3)))


def with_stock_eps():
    """The same network with one fault, to show a report."""
    model = ResNet20()
    model.blocks[4].norm_b.eps = 1e-5
    return model
