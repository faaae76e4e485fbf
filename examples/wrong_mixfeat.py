"""A port that trains, passes a gradient check, and is wrong. `mixfeat verify layer` says how."""

import math

import torch
from torch import nn


class MixFeat(nn.Module):
    def __init__(self, sigma=0.2):
        super().__init__()
        self.sigma = sigma

    def forward(self, x):
        if not self.training:
            return x
        r = torch.randn(1) * self.sigma
        theta = (2 * torch.rand(1) - 1) * math.pi
        return x + r * (theta.cos() * x + theta.sin() * x[torch.randperm(len(x))])
