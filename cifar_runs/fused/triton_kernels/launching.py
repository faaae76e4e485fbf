"""Launches kernels, or only compiles them, in parallel, inside `compile_only`."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch import Tensor

IS_INTERPRETED: bool = triton.knobs.runtime.interpret  # Triton fixes this when a kernel is defined

_is_compile_only = ContextVar("is_compile_only", default=False)


@contextlib.contextmanager
def compile_only() -> Iterator[None]:
    """Compile the kernels that the block would launch on a thread pool, and run none. Their outputs are zeros.

    A compile error is not raised here, but by the kernel's first launch.
    """
    token = _is_compile_only.set(True)
    try:
        with (
            ThreadPoolExecutor() as executor,
            triton.AsyncCompileMode(executor, ignore_errors=True),
            torch.autograd.set_multithreading_enabled(False),  # context variables do not reach autograd's threads
        ):
            yield
    finally:
        _is_compile_only.reset(token)


def is_compile_only() -> bool:
    return _is_compile_only.get()


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    if not (IS_INTERPRETED and is_compile_only()):
        kernel.run(*arguments, grid=grid, warmup=is_compile_only(), **options)


def allocate_output(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor for a kernel to write. One of rank 4 is channels-last."""
    memory_format = torch.channels_last if len(size) == 4 else torch.contiguous_format
    output = torch.empty(size, dtype=dtype, device=device, memory_format=memory_format)
    return output.zero_() if is_compile_only() else output
