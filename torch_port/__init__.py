"""The PyTorch port: the same files and names as `chainer_ref`, with Chainer's conventions.

The examples in the docstrings assume these imports:

>>> import numpy as np
>>> import torch
>>> from torch import nn
>>> from torch_port import *
"""

from torch_port.attaching import attach, detach, sites
from torch_port.draws import RandomLayer, Randomness, Source, random_layers, set_draws, set_source
from torch_port.layers import BatchNorm, Conv, Linear, ShiftOnlyBatchNorm, initialize
from torch_port.methods import METHODS, Method, resolve_method
from torch_port.methods.gaussian import GaussianNoise
from torch_port.methods.mixfeat import MixFeat, mixfeat
from torch_port.methods.mixup import ManifoldMixup, Mixup
from torch_port.methods.ncmn import NCMN0, NCMN1, NCMN2, MultiplicativeNoise, truncate
from torch_port.methods.shake import ShakeDrop, ShakeShake, shake
from torch_port.methods.swapout import Swapout
from torch_port.methods.variants import IIDMixFeat, InnerMixFeat, MixFeat1D
from torch_port.mixing import MixLayer, mix
from torch_port.models import build_model, check_combination
from torch_port.models.architecture import MODELS, parse_model
from torch_port.models.checkerboard import checkerboard_network
from torch_port.models.network import Network
from torch_port.optimizers import Adam, MomentumSGD, NDAdam, NesterovAG
from torch_port.state import get_gradients, get_state, place, set_state

__all__ = [
    "METHODS",
    "MODELS",
    "NCMN0",
    "NCMN1",
    "NCMN2",
    "Adam",
    "BatchNorm",
    "Conv",
    "GaussianNoise",
    "IIDMixFeat",
    "InnerMixFeat",
    "Linear",
    "ManifoldMixup",
    "Method",
    "MixFeat",
    "MixFeat1D",
    "MixLayer",
    "Mixup",
    "MomentumSGD",
    "MultiplicativeNoise",
    "NDAdam",
    "NesterovAG",
    "Network",
    "RandomLayer",
    "Randomness",
    "ShakeDrop",
    "ShakeShake",
    "ShiftOnlyBatchNorm",
    "Source",
    "Swapout",
    "attach",
    "build_model",
    "check_combination",
    "checkerboard_network",
    "detach",
    "get_gradients",
    "get_state",
    "initialize",
    "mix",
    "mixfeat",
    "parse_model",
    "place",
    "random_layers",
    "resolve_method",
    "set_draws",
    "set_source",
    "set_state",
    "shake",
    "sites",
    "truncate",
]
