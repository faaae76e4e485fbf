"""Residual and dense blocks, which merge a branch with their input by addition and by concatenation."""

import torch
from torch import Tensor

from torch_port.draws import RandomLayer
from torch_port.layers import Layer, Sequential
from torch_port.models.layer_factory import NamedLayers


class ResidualBlock(Layer):
    """shortcut(x) + branch(pre(x)). Two branches are averaged, unless a method's `join` does the addition."""

    def __init__(
        self,
        pre: NamedLayers,
        branches: list[NamedLayers],
        shortcut: NamedLayers,
        join: RandomLayer | None = None,
        shortcut_after_pre: bool = False,
    ) -> None:
        super().__init__()
        self.pre = Sequential(pre)
        self.branch = Sequential(branches[0])
        self.branch2 = Sequential(branches[1]) if len(branches) > 1 else None
        self.shortcut = Sequential(shortcut)
        self.join = join
        self.shortcut_after_pre = shortcut_after_pre

    def forward(self, x: Tensor) -> Tensor:
        h = self.pre(x)
        branches = [branch(h) for branch in (self.branch, self.branch2) if branch is not None]
        shortcut = self.shortcut(h if self.shortcut_after_pre else x)
        if self.join is not None:
            return self.join(shortcut, *branches)
        if len(branches) == 2:
            return torch.add(shortcut, branches[0] + branches[1], alpha=0.5)
        return branches[0] + shortcut


class DenseBlock(Layer):
    """x with the branch's new channels appended."""

    def __init__(self, branch: NamedLayers) -> None:
        super().__init__()
        self.branch = Sequential(branch)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat((x, self.branch(x)), 1)
