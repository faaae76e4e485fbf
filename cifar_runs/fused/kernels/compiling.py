"""Compiles each pass once for each dtype, independently of the shapes, through the disk cache."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import types

from cifar_runs.fused.kernels import passes
from cifar_runs.fused.kernels.batchnorm import Norm
from cifar_runs.fused.kernels.disk_cache import KernelCache
from cifar_runs.fused.kernels.maps import Activation, Mixing
from cifar_runs.fused.kernels.plans import Buffers, Plan


def synchronize_thread_count() -> int:
    """Set Numba's thread count to PyTorch's, and return it."""
    return _set_thread_count(torch.get_num_threads(), threading.get_ident())


@functools.lru_cache(maxsize=1)
def _set_thread_count(torch_thread_count: int, thread_id: int) -> int:
    """Numba's count is thread-local, so `thread_id` is in the cache key. It shares PyTorch's OpenMP pool if it can."""
    count = min(torch_thread_count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(count)
    torch.set_num_threads(torch_thread_count)  # starting Numba's thread pool resets OpenMP's count
    return count


def _build_signature(function: Callable[..., None], dtype: np.dtype) -> tuple[Any, ...]:
    real, int64 = numba.from_dtype(dtype), types.int64
    maps, matrix, matrices = real[:, :, :, :], real[:, ::1], real[:, :, ::1]
    plan = types.NamedUniTuple(int64, len(Plan._fields), Plan)
    buffers = types.NamedTuple([*[matrices] * 7, int64[:, :, ::1], int64[::1], int64[::1], int64[:, ::1]], Buffers)
    norm = types.NamedTuple([types.float64[:, ::1], real[::1], real[::1], types.float64, types.boolean], Norm)
    activation = types.NamedTuple([matrix, matrix, matrix, types.float64, types.boolean], Activation)
    mixing = types.NamedTuple([real[::1], real[::1], int64[::1]], Mixing)
    unit = (plan, buffers, matrix, matrices, maps, norm, activation, mixing, maps)
    signatures: dict[Callable[..., None], tuple[Any, ...]] = {
        passes.forward: (*unit, maps, maps, types.float64[:, ::1]),
        passes.backward: (*unit, maps, maps, maps, maps, matrix, int64),
        passes.fill_random: (types.uint64, int64, types.boolean, real[::1], real[::1]),
    }
    return signatures[function]


@functools.cache
def get_compiled_kernel(function: Callable[..., None], dtype: np.dtype) -> Callable[..., None]:
    """Return `function`, from `passes`, compiled for arrays of `dtype`."""
    synchronize_thread_count()
    # Loop fusion is off because each parallel loop must finish before the next starts. With bounds checks the loops
    # run serially, because an exception in a worker thread would be lost.
    parallel = False if numba.config.BOUNDSCHECK else {"fusion": False}
    options = {"parallel": parallel, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher = numba.njit(**options)(function)
    cache = KernelCache(f"{function.__name__}-{dtype}", dispatcher.targetctx)
    dispatcher._cache = cache  # Numba has no public way to replace a dispatcher's cache
    with cache.lock_file():
        dispatcher.compile(_build_signature(function, dtype))
    dispatcher.disable_compile()
    return dispatcher
