"""Three kernels for x + a x + b x[perm], each the fastest for some tensors. The result is never a view."""

import numpy as np
import torch
from torch import Tensor

from torch_port import _transforms

_MAX_SMALL_ELEMENTS = 2**16  # up to this size, the number of operators matters more than the passes over memory
_HUGE_BYTES = 2**25  # from this size glibc calls mmap for every tensor, and page faults cost more than the arithmetic
_BLOCK_ELEMENTS = 2**18  # elements that stay in the cache between passes


def evaluate_formula(x: Tensor, a: Tensor, b: Tensor, partners: Tensor) -> Tensor:
    """Works for any tensor. The compiler fuses it, and it never rounds 1 + a, which is too coarse in half precision."""
    trailing_ones = (1,) * (x.ndim - 1)
    return torch.addcmul(torch.addcmul(x, x, a.view(-1, *trailing_ones)), partners, b.view(-1, *trailing_ones))


def mix_without_grad(x: Tensor, a: Tensor, b: Tensor, perm: Tensor) -> Tensor:
    """Compute the result without gradients, in the memory format of `x`."""
    if torch.compiler.is_compiling() or not _transforms.is_base_tensor(x):
        return evaluate_formula(x, a, b, x.index_select(0, perm))
    if x.numel() <= _MAX_SMALL_ELEMENTS:
        # `index_select` is the faster, except on a channels-last tensor.
        return evaluate_formula(x, a, b, x.index_select(0, perm) if x.is_contiguous() else x[perm])
    x = x.detach()
    if not (
        x.is_contiguous(memory_format=torch.channels_last) or x.is_contiguous(memory_format=torch.channels_last_3d)
    ):
        x = x.contiguous()
    batch_size = x.shape[0]
    row_length = x.numel() // batch_size
    rows = x.as_strided((batch_size, row_length), (row_length, 1))
    if x.dtype not in (torch.float32, torch.float64):
        y = evaluate_formula(rows, a, b, rows.index_select(0, perm))
    elif x.is_cpu and x.nbytes >= _HUGE_BYTES:
        y = _mix_in_blocks(rows, a, b, perm)
    else:
        y = _mix_with_embedding_bag(rows, a, b, perm)
    # In place, because autograd forbids ReLU(inplace=True) on a view made inside a Function.
    return y.as_strided_(x.shape, x.stride())


def _mix_with_embedding_bag(rows: Tensor, a: Tensor, b: Tensor, perm: Tensor) -> Tensor:
    """Compute each weighted sum of two rows in a single pass, with `embedding_bag`."""
    indices = torch.arange(rows.shape[0], device=rows.device)
    pairs = torch.stack((indices, perm), 1).view(-1)
    weights = torch.stack((1 + a, b), 1).view(-1)
    offsets = indices + indices
    return torch.embedding_bag(rows, pairs, offsets, per_sample_weights=weights)[0]


def _mix_in_blocks(rows: Tensor, a: Tensor, b: Tensor, perm: Tensor) -> Tensor:
    """Compute cache-sized blocks into memory from NumPy, which unlike PyTorch requests huge pages."""
    y = torch.from_numpy(np.empty(rows.shape, f"f{rows.itemsize}"))
    rows_per_block = max(1, _BLOCK_ELEMENTS // rows.shape[1])
    blocks = [tensor.split(rows_per_block) for tensor in (y, rows, 1 + a, b, perm)]
    for out, x, self_weight, partner_weight, partner_indices in zip(*blocks, strict=True):
        if rows_per_block == 1:
            torch.mul(x, self_weight, out=out).addcmul_(rows[int(partner_indices)], partner_weight)
        else:
            torch.index_select(rows, 0, partner_indices, out=out)
            out.mul_(partner_weight[:, None]).addcmul_(x, self_weight[:, None])
    return y
