"""The deterministic layers, which define the reference's conventions in one module."""

import math
from typing import TypeAlias

import chainer
import chainer.functions as F
import chainer.links as L
from chainer import Variable
from chainer.backends import cuda

from chainer_ref.draws import Randomness, Source

Layer: TypeAlias = chainer.Link  # noqa: UP040  (a `type` statement would give no class)


class _Chain(chainer.Chain):
    def __call__(self, x: Variable) -> Variable:  # Chainer calls `forward` itself only from v5
        return self.forward(x)


class Conv(L.Convolution2D):
    """The papers' convolution: no bias, padding that keeps the size, and He's fan-in normal weights.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        size: The width of the square kernel, an odd number.
        stride: The stride along both axes.

    Returns:
        When called on (N, in_channels, H, W), maps of shape (N, out_channels, ⌈H / stride⌉, ⌈W / stride⌉).

    >>> Conv(3, 16, 3, stride=2)(np.ones((1, 3, 8, 8), "f")).shape
    (1, 16, 4, 4)
    """

    def __init__(self, in_channels: int, out_channels: int, size: int, stride: int = 1) -> None:
        super().__init__(in_channels, out_channels, size, stride, size // 2, nobias=True, initialW=0)
        _init_he_normal(self.W, None)


class Linear(L.Linear):
    """A fully connected layer with He's fan-in normal weights and a zero bias.

    Args:
        in_features: The length of each input row.
        out_features: The length of each output row.

    Returns:
        When called on (N, in_features), rows of shape (N, out_features).

    >>> Linear(64, 10)(np.ones((2, 64), "f")).shape
    (2, 10)
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, initialW=0)
        _init_he_normal(self.W, None)


class BatchNorm(L.BatchNormalization):
    """BatchNorm as in Chainer 4.4.0: eps 2e-5, decay 0.9, and a running variance that starts at 0 (at 1 from v5).

    Args:
        channels: The length of the input's axis 1.

    Returns:
        When called on (N, channels, H, W), the normalised, scaled and shifted maps.

    >>> get_state(BatchNorm(2))["running_var"].tolist()
    [0.0, 0.0]
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, decay=0.9, eps=2e-5)
        self.avg_var[...] = 0


class ShiftOnlyBatchNorm(L.BatchNormalization):
    """The BatchNorm of NCMN's models: the scale is fixed at 1, eps is 1e-5, and the running variance starts at 1.

    Args:
        channels: The length of the input's axis 1.

    Returns:
        When called on (N, channels, H, W), the normalised and shifted maps.

    >>> sorted(get_state(ShiftOnlyBatchNorm(2)))
    ['bias', 'running_mean', 'running_var']
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, decay=0.9, eps=1e-5, use_gamma=False)
        self.avg_var[...] = 1


class ReLU(_Chain):
    def forward(self, x: Variable) -> Variable:
        return F.relu(x)


class Tanh(_Chain):
    def forward(self, x: Variable) -> Variable:
        return F.tanh(x)


class HalvingPool(_Chain):
    def forward(self, x: Variable) -> Variable:
        return F.average_pooling_2d(x, 2)


class GlobalPool(_Chain):
    def forward(self, x: Variable) -> Variable:
        return F.mean(x, axis=(2, 3))


class ZeroChannels(_Chain):
    """Appends `count` channels of zeros."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Variable) -> Variable:
        n, _, height, width = x.shape
        return F.concat((x, cuda.get_array_module(x).zeros((n, self.count, height, width), x.dtype)))


class Sequential(_Chain):
    """Named layers, run in order; with none it is the identity."""

    def __init__(self, layers: dict[str, Layer]) -> None:
        super().__init__()
        self._order = list(layers)
        with self.init_scope():
            for name, layer in layers.items():
                setattr(self, name, layer)

    def forward(self, x: Variable) -> Variable:
        for name in self._order:
            x = self[name](x)
        return x


def initialize(model: Layer, source: Source | None = None) -> None:
    """Reinitialise the weights of each `Conv` and `Linear` in a model, in the order of their names.

    Args:
        model: Any link. Its other layers stay as they are.
        source: A `numpy.random.Generator`, which gives both frameworks the same weights, or None for the framework's
            own generator.

    >>> first, second = Linear(3, 2), Linear(3, 2)
    >>> for layer in (first, second):
    ...     initialize(layer, np.random.default_rng(0))
    >>> np.array_equal(get_state(first)["weight"], get_state(second)["weight"])
    True
    """
    for _, layer in sorted(model.namedlinks(), key=lambda item: item[0]):
        if isinstance(layer, Conv | Linear):
            _init_he_normal(layer.W, source)


def _init_he_normal(weight: Variable, source: Source | None) -> None:
    fan_in = math.prod(weight.shape[1:])
    weight.array[...] = math.sqrt(2 / fan_in) * Randomness(source, weight).normal(weight.shape)
