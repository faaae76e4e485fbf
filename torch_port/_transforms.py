"""Detects tensors that the fast paths cannot handle, and that need stock operators."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed(x: Tensor) -> bool:
    """Return whether `torch.func` or forward-mode differentiation is active. Neither supports our Functions."""
    return torch._C._are_functorch_transforms_active() or forward_ad.unpack_dual(x).tangent is not None


def is_base_tensor(x: Tensor) -> bool:
    """Return False for a subclass, such as a fake tensor, and for a batched gradient (`is_grads_batched`)."""
    return type(x) is Tensor and not torch._C._functorch.is_legacy_batchedtensor(x)
