"""NCMN-1 around stock layers: `mixfeat verify layer examples/my_ncmn.py:NCMN1 --method ncmn1`."""

import math

import torch
from torch import nn
from torch.nn.functional import batch_norm


class NCMN1(nn.Module):
    def __init__(self, conv, bn, sigma=0.35):
        super().__init__()
        self.conv, self.bn, self.sigma = conv, bn, sigma

    def forward(self, x, u=None):
        if not self.training:
            return self.bn(self.conv(x))
        if u is None:
            u = 1 + math.sqrt(3) * self.sigma * x.new_empty(x.shape[:2]).uniform_(-1, 1)
        clean = batch_norm(self.conv(x), None, None, self.bn.weight, self.bn.bias, training=True, eps=self.bn.eps)
        with torch.no_grad():
            noisy = self.bn(self.conv(x * u[:, :, None, None]))
        return clean + (noisy - clean).detach()
