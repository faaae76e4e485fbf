"""A fake of CuPy 14 on the CPU, so that Chainer and our code take the branches that they would on a GPU."""

import functools

import numpy as np

from cupy import cuda, random
from cupy._arrays import asarray, ndarray, wrap_numpy_function
from cupy._kernels import ElementwiseKernel, ReductionKernel

__all__ = ["ElementwiseKernel", "ReductionKernel", "asarray", "cuda", "ndarray", "random"]
__version__ = "14.0.0"

# Only names that CuPy 14.3 has too. Check CuPy's reference before adding one.
_FROM_NUMPY = """
    arange argsort broadcast broadcast_to concatenate cos divide dot empty exp expand_dims log maximum ones
    ones_like promote_types reciprocal rollaxis sin sort sqrt tensordot zeros zeros_like
"""


def __getattr__(name):
    if name not in _FROM_NUMPY.split():
        raise AttributeError(f"the fake CuPy has no {name!r}")
    return wrap_numpy_function(getattr(np, name))


def split(array, indices, axis):
    return wrap_numpy_function(np.split)(array, np.array(indices).tolist(), axis)  # the indices belong on the host


def get_array_module(*arrays):
    import cupy

    return cupy if any(isinstance(item, ndarray) for item in arrays) else np


def memoize(for_each_device=False):
    return functools.cache


def get_default_memory_pool():
    return None


get_default_pinned_memory_pool = get_default_memory_pool


def fuse():
    return lambda function: function


def array(values, dtype=None):
    return asarray(values, dtype).copy()
