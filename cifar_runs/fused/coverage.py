"""Which of a user's operators are fused: those that the kernels support, at sizes where they beat PyTorch's.

The decisions depend on shapes alone and never on a timing, so every execution of a run rounds in the same way.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Below these sizes, the Python around a kernel takes longer than the kernel saves.
_MIN_ELEMENTS = 2**15
_MIN_MULTIPLICATIONS = 2**24
_MIN_MULTIPLICATIONS_PER_CALL = 2**17  # in a model, for each call that deferral intercepts
_MIN_WINOGRAD_CHANNELS = 8  # the kernels pad the channels to 16
_MIN_WINOGRAD_SHARE = 0.25  # of the multiplications in a model's convolutions


def get_supported_stride(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> int | None:
    """Return the stride of a call of `torch.conv2d` with these arguments, or None if a unit cannot compute it."""
    if groups != 1 or x.ndim != 4 or weight.shape[1:] not in ((x.shape[1], 1, 1), (x.shape[1], 3, 3)):
        return None
    stride, same_padding = _get_uniform_value(stride), weight.shape[2] // 2
    padding = {"valid": 0, "same": same_padding if stride == 1 else None}.get(str(padding), _get_uniform_value(padding))
    is_supported = stride in (1, 2) and padding == same_padding and _get_uniform_value(dilation) == 1
    return stride if is_supported and x.numel() and weight.numel() else None


def is_faster_convolution(x: Tensor, weight: Tensor, stride: int, is_input_deferred: bool) -> bool:
    """Return whether the CPU kernels are expected to beat PyTorch's for a supported convolution.

    Winograd's algorithm saves arithmetic. Other convolutions gain only from not storing a deferred input.
    """
    batch_size, _, height, width = x.shape
    if weight.shape[2] == 1 or stride > 1:
        return is_input_deferred and x.numel() >= _MIN_ELEMENTS
    return batch_size * height * width * weight.numel() >= _MIN_MULTIPLICATIONS


def is_faster_norm(x: Tensor) -> bool:
    """Return whether the CPU kernels are expected to beat PyTorch's BatchNorm on a tensor that PyTorch computed."""
    return x.numel() >= _MIN_ELEMENTS


class CoverageCounter(TorchFunctionMode):
    """Observes an unfused pass, to tell whether fusing it on the CPU would save time."""

    call_count = multiplication_count = winograd_multiplication_count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.call_count += 1
        if function is torch.conv2d and len(args) > 1:
            (x, weight, *_), stride = args, get_supported_stride(*args, **(kwargs or {}))
            count = result.numel() * weight.shape[1:].numel()
            self.multiplication_count += count
            if stride and x.shape[1] >= _MIN_WINOGRAD_CHANNELS and is_faster_convolution(x, weight, stride, False):
                self.winograd_multiplication_count += count
        return result

    @property
    def is_worth_fusing(self) -> bool:
        minimum = max(_MIN_WINOGRAD_SHARE * self.multiplication_count, _MIN_MULTIPLICATIONS_PER_CALL * self.call_count)
        return self.winograd_multiplication_count > minimum


def _get_uniform_value(values: Any) -> Any:
    """Return the value of an argument that may be given for each axis, or None if the axes differ."""
    if not isinstance(values, tuple | list):
        return values
    return values[0] if len(values) in (1, 2) and values[0] == values[-1] else None
