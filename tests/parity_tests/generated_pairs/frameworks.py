"""Both frameworks, and models and layers that wrap a function."""

import torch
from torch import nn

import chainer_ref  # (must precede `import chainer`)

# isort: split
import chainer
import chainer.functions as F
import chainer.links as L

__all__ = [
    "F",
    "FunctionLayer",
    "L",
    "Port",
    "Reference",
    "broadcast_like",
    "chainer",
    "chainer_ref",
    "create_parameter",
]


class Reference(chainer.Chain):
    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Port(nn.Module):
    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class FunctionLayer(nn.Module):
    """A custom layer that applies `function(self, x)` and registers `tensors` as parameters or buffers."""

    def __init__(self, function, **tensors):
        super().__init__()
        self.function = function
        for name, tensor in tensors.items():
            (self.register_parameter if isinstance(tensor, nn.Parameter) else self.register_buffer)(name, tensor)

    def forward(self, x):
        return self.function(self, x)


def create_parameter(*shape):
    return nn.Parameter(torch.randn(*shape))


def broadcast_like(vector, x):
    return F.broadcast_to(vector, x.shape)
