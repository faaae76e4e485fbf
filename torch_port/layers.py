"""The deterministic layers, which define the reference's conventions in one module."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from torch_port.draws import Randomness, Source

Layer = nn.Module


class Conv(nn.Conv2d):
    """The papers' convolution: no bias, padding that keeps the size, and He's fan-in normal weights.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        size: The width of the square kernel, an odd number.
        stride: The stride along both axes.

    Returns:
        When called on (N, in_channels, H, W), maps of shape (N, out_channels, ⌈H / stride⌉, ⌈W / stride⌉).

    >>> Conv(3, 16, 3, stride=2)(torch.ones(1, 3, 8, 8)).shape
    torch.Size([1, 16, 4, 4])
    """

    def __init__(self, in_channels: int, out_channels: int, size: int, stride: int = 1) -> None:
        super().__init__(in_channels, out_channels, size, stride, size // 2, bias=False)

    def reset_parameters(self) -> None:
        _init_he_normal(self.weight, None)

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.kernel_size == (1, 1) and self.stride != (1, 1) and self.in_channels < 16:
            # oneDNN corrupts memory in the weight gradient of a strided 1×1 this narrow (uxlfoundation/oneDNN#6035).
            return nn.functional.conv2d(x[:, :, :: self.stride[0], :: self.stride[1]], weight, bias)
        return super()._conv_forward(x, weight, bias)


class Linear(nn.Linear):
    """A fully connected layer with He's fan-in normal weights and a zero bias.

    Args:
        in_features: The length of each input row.
        out_features: The length of each output row.

    Returns:
        When called on (N, in_features), rows of shape (N, out_features).

    >>> Linear(64, 10)(torch.ones(2, 64)).shape
    torch.Size([2, 10])
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)

    def reset_parameters(self) -> None:
        _init_he_normal(self.weight, None)
        nn.init.zeros_(self.bias)


class BatchNorm(nn.BatchNorm2d):
    """BatchNorm as in Chainer 4.4.0: eps 2e-5, decay 0.9, and a running variance that starts at 0 (PyTorch's at 1).

    Args:
        channels: The length of the input's axis 1.

    Returns:
        When called on (N, channels, H, W), the normalised, scaled and shifted maps.

    >>> get_state(BatchNorm(2))["running_var"].tolist()
    [0.0, 0.0]
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=2e-5, momentum=0.1)

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        assert self.running_var is not None
        self.running_var.zero_()


class ShiftOnlyBatchNorm(nn.BatchNorm2d):
    """The BatchNorm of NCMN's models: the scale is fixed at 1, eps is 1e-5, and the running variance starts at 1.

    Args:
        channels: The length of the input's axis 1.

    Returns:
        When called on (N, channels, H, W), the normalised and shifted maps.

    >>> sorted(get_state(ShiftOnlyBatchNorm(2)))
    ['bias', 'running_mean', 'running_var']
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-5, momentum=0.1)
        del self.weight
        self.register_buffer("weight", torch.ones(channels), persistent=False)  # cuDNN requires a weight


class ReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.relu(x, inplace=True)


class Tanh(nn.Tanh):
    pass


class HalvingPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.avg_pool2d(x, 2)


class GlobalPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.adaptive_avg_pool2d(x, 1).flatten(1)


class ZeroChannels(nn.Module):
    """Appends `count` channels of zeros."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(x, (0, 0, 0, 0, 0, self.count))


class Sequential(nn.Sequential):
    """Named layers, run in order; with none it is the identity."""

    def __init__(self, layers: dict[str, Layer]) -> None:
        super().__init__(OrderedDict(layers))


def initialize(model: Layer, source: Source | None = None) -> None:
    """Reinitialise the weights of each `Conv` and `Linear` in a model, in the order of their names.

    Args:
        model: Any module. Its other layers stay as they are.
        source: A `numpy.random.Generator`, which gives both frameworks the same weights, or None for the framework's
            own generator.

    >>> first, second = Linear(3, 2), Linear(3, 2)
    >>> for layer in (first, second):
    ...     initialize(layer, np.random.default_rng(0))
    >>> np.array_equal(get_state(first)["weight"], get_state(second)["weight"])
    True
    """
    for _, layer in sorted(model.named_modules(), key=lambda item: item[0]):
        if isinstance(layer, Conv | Linear):
            _init_he_normal(layer.weight, source)


@torch.no_grad()
def _init_he_normal(weight: Tensor, source: Source | None) -> None:
    fan_in = math.prod(weight.shape[1:])
    weight.copy_(math.sqrt(2 / fan_in) * Randomness(source, weight).normal(tuple(weight.shape)))
