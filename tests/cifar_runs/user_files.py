"""Models and methods as users write them, in each framework."""

from sweep_helpers import write_tiny_dataset

import cifar_runs

TORCH_SOURCE = """
import random
import numpy as np
import torch
import torch_port
from torch import nn
from torch_port.methods import Method

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=None)
        self.fc = nn.LazyLinear(classes)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.register_buffer("drift", torch.zeros(4, 1, 1), persistent=False)

    def forward(self, x):
        if self.training:
            self.seen += 1
            self.drift += 0.01
        h = nn.functional.dropout(self.norm(self.conv(x)).relu() + self.drift, 0.3, self.training)
        return self.fc(h.flatten(1)) * (1 + 0.01 * self.seen)

class Noise(nn.Module):
    def __init__(self, sigma=0.1):
        super().__init__()
        self.sigma, self.steps = sigma, 0
        self.gain = nn.Parameter(torch.rand(()))

    def forward(self, x):
        if not self.training:
            return x
        self.steps += 1
        noise = torch.randn_like(x) + random.random() + np.random.rand()
        return x + self.sigma * self.gain * min(1, self.steps / 9) * noise

class Copy(torch_port.MixFeat):
    pass

AT_THE_INPUT = Method("mine", sigma=0.2, on_input=Copy)
"""
CHAINER_SOURCE = """
import random
import chainer
import chainer.functions as F
import chainer.links as L
import chainer_ref
import numpy as np
from chainer_ref.methods import Method

class Net(chainer.Chain):
    def __init__(self, classes):
        super().__init__()
        with self.init_scope():
            self.conv, self.norm, self.fc = L.Convolution2D(3, 4, 3), L.BatchNormalization(4), L.Linear(None, classes)
        self.add_persistent("seen", np.zeros(1, "int32"))

    def __call__(self, x):
        self.seen += chainer.config.train
        return self.fc(F.dropout(F.relu(self.norm(self.conv(x))), 0.3)) * (1 + 0.01 * int(self.seen[0]))

class Noise(chainer.Link):
    def __init__(self, sigma=0.1):
        super().__init__()
        self.sigma, self.steps = sigma, 0
        with self.init_scope():
            self.gain = chainer.Parameter(np.random.rand(1, 1, 1, 1).astype("float32"))

    def __call__(self, x):
        if not chainer.config.train:
            return x
        self.steps += 1
        noise = (np.random.randn(*x.shape) + random.random()).astype(x.dtype)
        return x + self.sigma * min(1, self.steps / 9) * F.broadcast_to(self.gain, x.shape) * noise

class Copy(chainer_ref.MixFeat):
    pass

AT_THE_INPUT = Method("mine", sigma=0.2, on_input=Copy)
"""


def create_train_function(directory):
    """Return `cifar_runs.train` with a tiny default size, and write its data and both files above to `directory`."""
    (directory / "my_torch.py").write_text(TORCH_SOURCE)
    (directory / "my_chainer.py").write_text(CHAINER_SOURCE)
    defaults = {
        "model": "resnet8",
        "dataset": "custom",
        "data": write_tiny_dataset(directory),
        "epochs": 2,
        "batch_size": 8,
    }
    return lambda **options: cifar_runs.train(**defaults | {"device": "cpu", "quiet": True} | options)


def get_untimed_log(run):
    return [record | {"seconds": 0} for record in run.log]
