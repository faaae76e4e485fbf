"""Models and a method as a user of release 0.2.0 wrote them."""

import sys
from pathlib import Path

import torch
from blocks import create_features
from torch import nn


def sibling_import(classes):
    return nn.Sequential(create_features(4), nn.Flatten(), nn.Linear(4, classes))


def path_import(classes):
    sys.path.insert(0, str(Path(__file__).parents[1] / "lib"))
    from sizes import WIDTH

    return nn.Sequential(create_features(WIDTH), nn.Flatten(), nn.Linear(WIDTH, classes))


def width_first(width=8, n_classes=3):
    return nn.Sequential(create_features(width), nn.Flatten(), nn.Linear(width, n_classes))


def conv_classifier(classes):
    return nn.Sequential(create_features(4), nn.Conv2d(4, classes, 1), nn.Flatten())


class WarmUpNoise(nn.Module):
    def __init__(self, sigma=0.1):
        super().__init__()
        self.sigma, self.step_count = sigma, 0

    def forward(self, x):
        if not self.training:
            return x
        self.step_count += 1
        return x + self.sigma * self.step_count * torch.randn_like(x)
