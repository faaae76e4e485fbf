"""PyTorch's global settings for a `--precision`, applied for the duration of a step."""

import contextlib
from collections.abc import Iterator

import torch

from parity_tests.backends.patching.torch_precision import ensure_ieee_float32


@contextlib.contextmanager
def apply_precision(device: str, precision: str) -> Iterator[None]:
    """Allow TF32 only in "tf32", whatever the user has set, and let cuDNN time its algorithms."""
    with ensure_ieee_float32(device):
        if precision == "tf32":  # the legacy setters also write `fp32_precision`, so both APIs stay readable
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        previous_benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = previous_benchmark


def autocast(device: str, precision: str) -> torch.autocast:
    return torch.autocast(device.partition(":")[0], torch.bfloat16, precision == "bf16", cache_enabled=False)
