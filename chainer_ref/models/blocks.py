"""Residual and dense blocks, which merge a branch with their input by addition and by concatenation."""

import chainer.functions as F
from chainer import Variable

from chainer_ref.draws import RandomLayer
from chainer_ref.layers import Sequential, _Chain
from chainer_ref.models.layer_factory import NamedLayers


class ResidualBlock(_Chain):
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
        with self.init_scope():
            self.pre = Sequential(pre)
            self.branch = Sequential(branches[0])
            self.branch2 = Sequential(branches[1]) if len(branches) > 1 else None
            self.shortcut = Sequential(shortcut)
            self.join = join
        self.shortcut_after_pre = shortcut_after_pre

    def forward(self, x: Variable) -> Variable:
        h = self.pre(x)
        branches = [branch(h) for branch in (self.branch, self.branch2) if branch is not None]
        shortcut = self.shortcut(h if self.shortcut_after_pre else x)
        if self.join is not None:
            return self.join(shortcut, *branches)
        if len(branches) == 2:
            return shortcut + 0.5 * branches[0] + 0.5 * branches[1]
        return shortcut + branches[0]


class DenseBlock(_Chain):
    """x with the branch's new channels appended."""

    def __init__(self, branch: NamedLayers) -> None:
        super().__init__()
        with self.init_scope():
            self.branch = Sequential(branch)

    def forward(self, x: Variable) -> Variable:
        return F.concat((x, self.branch(x)))
