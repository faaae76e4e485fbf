"""Common CIFAR networks in plain PyTorch, which `mixfeat bench` times as a user's models.

mixfeat train --model examples/stock_models.py:ResNet --method mixfeat
"""

from itertools import pairwise

import torch.nn.functional as F
from torch import nn


def build_conv(in_channels, out_channels, kernel_size, stride=1, groups=1):
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)


class PostActivationBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.conv1, self.bn1 = build_conv(in_channels, out_channels, 3, stride), nn.BatchNorm2d(out_channels)
        self.conv2, self.bn2 = build_conv(out_channels, out_channels, 3), nn.BatchNorm2d(out_channels)
        self.shortcut = nn.Identity()
        if stride > 1:
            projection = build_conv(in_channels, out_channels, 1, stride)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(out_channels))

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


class PreActivationBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(in_channels), build_conv(in_channels, out_channels, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(out_channels), build_conv(out_channels, out_channels, 3)
        self.projection = build_conv(in_channels, out_channels, 1, stride) if stride > 1 else None

    def forward(self, x):
        h = F.relu(self.bn1(x), inplace=True)
        shortcut = x if self.projection is None else self.projection(h)
        return self.conv2(F.relu(self.bn2(self.conv1(h)), inplace=True)) + shortcut


def build_blocks(block_type, depth, width):
    widths = [width] + [width * 2**stage for stage in range(3) for _ in range((depth - 2) // 6)]
    return [block_type(before, after, after // before) for before, after in pairwise(widths)]


def build_head(channels, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)


class ResNet(nn.Sequential):
    def __init__(self, classes, depth=20, width=16):
        stem = build_conv(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        super().__init__(*stem, *build_blocks(PostActivationBlock, depth, width), *build_head(4 * width, classes))


class PreActResNet(nn.Sequential):
    def __init__(self, classes, depth=20, width=16):
        blocks = build_blocks(PreActivationBlock, depth, width)
        activation = nn.BatchNorm2d(4 * width), nn.ReLU(inplace=True)
        super().__init__(build_conv(3, width, 3), *blocks, *activation, *build_head(4 * width, classes))


class VGG(nn.Sequential):
    """Three stages of two convolutions with a bias."""

    def __init__(self, classes, width=32):
        layers, channels = [], 3
        for out_channels in (width, 2 * width, 4 * width):
            for _ in range(2):
                conv, channels = nn.Conv2d(channels, out_channels, 3, padding=1), out_channels
                layers += [conv, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
            layers.append(nn.MaxPool2d(2))
        super().__init__(*layers, *build_head(channels, classes))


class MobileNet(nn.Sequential):
    """Depthwise separable convolutions and SiLU, of which the fused kernels cover little."""

    def __init__(self, classes, width=16):
        layers, channels = [build_conv(3, width, 3)], width
        for stride in (1, 2, 1, 2, 1):
            depthwise = build_conv(channels, channels, 3, stride, groups=channels)
            layers += [depthwise, nn.BatchNorm2d(channels), nn.SiLU(), build_conv(channels, stride * channels, 1)]
            channels *= stride
            layers += [nn.BatchNorm2d(channels), nn.SiLU()]
        super().__init__(*layers, *build_head(channels, classes))
