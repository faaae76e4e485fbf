"""The reference: MixFeat and NCMN in stock Chainer, reconstructed from the papers, on NumPy or CuPy.

The examples in the docstrings assume these imports:

>>> from chainer_ref import *  # before chainer: it restores names that Chainer needs and NumPy has dropped
>>> import chainer
>>> import chainer.functions as F
>>> import chainer.links as L
>>> import numpy as np
"""

from chainer_ref import _compat  # noqa: F401  (first: it lets Chainer import)
from chainer_ref.attaching import attach, detach, sites
from chainer_ref.draws import RandomLayer, Randomness, Source, random_layers, set_draws, set_source
from chainer_ref.layers import BatchNorm, Conv, Linear, ShiftOnlyBatchNorm, initialize
from chainer_ref.methods import METHODS, Method, resolve_method
from chainer_ref.methods.gaussian import GaussianNoise
from chainer_ref.methods.mixfeat import MixFeat, mixfeat
from chainer_ref.methods.mixup import ManifoldMixup, Mixup
from chainer_ref.methods.ncmn import NCMN0, NCMN1, NCMN2, MultiplicativeNoise, truncate
from chainer_ref.methods.shake import ShakeDrop, ShakeShake, shake
from chainer_ref.methods.swapout import Swapout
from chainer_ref.methods.variants import IIDMixFeat, InnerMixFeat, MixFeat1D
from chainer_ref.mixing import MixLayer, mix
from chainer_ref.models import build_model, check_combination
from chainer_ref.models.architecture import MODELS, parse_model
from chainer_ref.models.checkerboard import checkerboard_network
from chainer_ref.models.network import Network
from chainer_ref.optimizers import Adam, MomentumSGD, NDAdam, NesterovAG
from chainer_ref.state import get_gradients, get_state, place, set_state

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
