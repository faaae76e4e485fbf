"""A minimal correct port: `mixfeat verify layer examples/my_mixfeat.py:MixFeat`."""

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
        draw_shape = (len(x),) + (1,) * (x.ndim - 1)
        r = x.new_empty(draw_shape).normal_(0, self.sigma)
        theta = x.new_empty(draw_shape).uniform_(-math.pi, math.pi)
        partner = x[torch.randperm(len(x), device=x.device)]
        return x + r * (theta.cos() * x + theta.sin() * partner)
