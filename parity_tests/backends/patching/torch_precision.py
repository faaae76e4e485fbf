"""PyTorch's global precision settings, overridden for the duration of a check."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_OPERATORS = ("matmul", "conv", "rnn")
# The `fp32_precision` settings, parents first. A setting of "none" inherits its parent's value.
_SETTINGS = (
    ("generic", "all"),
    *((library, operator) for library in ("cuda", "mkldnn") for operator in ("all", *_OPERATORS)),
)
# PyTorch 2.16 has an initial value that only `raw=True` reads and writes. 2.11 has neither the value nor the keyword.
_RAW = {"raw": True} if hasattr(torch.backends, "_get_fp32_precision_state") else {}
# The public setter `torch.backends.mkldnn.fp32_precision` writes the generic setting, so it cannot restore its own.
_get_precision: Any = torch._C._get_fp32_precision_getter
_set_precision: Any = torch._C._set_fp32_precision_setter


@contextlib.contextmanager
def ensure_ieee_float32(device: str) -> Iterator[None]:
    """Disable TF32 and bfloat16 in float32 operators, and restore every setting on exit.

    PyTorch stores the legacy flags separately from `fp32_precision`, and their getters raise if the two disagree.
    Both are set, so that a port can read either.
    """
    if device == "cpu" and all(_get_precision("mkldnn", operator) in ("none", "ieee") for operator in _OPERATORS):
        yield
        return
    precisions = {}
    for setting in _SETTINGS:
        precisions[setting] = _get_precision(*setting, **_RAW)
        _set_precision(*setting, "none")  # so that its children report their own values
    matmul_precision, cudnn_allows_tf32 = torch.get_float32_matmul_precision(), _read_legacy_cudnn_flag()
    try:
        _set_legacy_flags("highest", cudnn_allows_tf32=False)
        for setting in _SETTINGS:
            _set_precision(*setting, "ieee")
        yield
    finally:
        _set_legacy_flags(matmul_precision, cudnn_allows_tf32)  # first, since they overwrite `fp32_precision`
        for setting, precision in precisions.items():
            _set_precision(*setting, precision, **_RAW)


@contextlib.contextmanager
def disable_cudnn() -> Iterator[None]:
    """Unlike `torch.backends.cudnn.flags`, this neither reads nor writes a precision setting."""
    was_enabled = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(was_enabled)


def _read_legacy_cudnn_flag() -> bool:
    """Return `cudnn.allow_tf32`, whose getter raises unless it matches the two settings that this overwrites."""
    for operator in ("conv", "rnn"):
        _set_precision("cuda", operator, "tf32")
    try:
        return torch._C._get_cudnn_allow_tf32()
    except RuntimeError:
        return False


def _set_legacy_flags(matmul_precision: str, cudnn_allows_tf32: bool) -> None:
    torch.set_float32_matmul_precision(matmul_precision)
    torch._C._set_cudnn_allow_tf32(cudnn_allows_tf32)
