"""The passes of `convolution` through PyTorch's operators, which call cuDNN on a GPU."""

import torch
from torch import Tensor

from cifar_runs.fused.triton_kernels.activation import Activation, compute_norm_sums, compute_output
from cifar_runs.fused.triton_kernels.convolution import Convolution
from cifar_runs.fused.triton_kernels.moments import TileMoments
from cifar_runs.fused.triton_kernels.tiles import get_compute_dtype, to_channels_last


def run_convolution(
    conv: Convolution, h: Tensor, filters: Tensor, residual: Tensor | None
) -> tuple[Tensor, TileMoments]:
    y = torch.conv2d(h, filters.to(h.dtype), None, conv.stride, conv.filter_size // 2)
    return compute_output(to_channels_last(y), Activation(), residual, h.dtype)


def compute_activation_gradient(
    conv: Convolution, grad_y: Tensor, filters: Tensor, x: Tensor, activation: Activation
) -> tuple[Tensor, Tensor | None]:
    shape_of_h = x if x.dtype == grad_y.dtype else torch.empty_like(x, dtype=grad_y.dtype)
    grad_h = to_channels_last(_run_backward(conv, grad_y, shape_of_h, filters.to(grad_y.dtype), gradient_index=0))
    return grad_h, compute_norm_sums(grad_h, x, activation)


def compute_filter_gradient(conv: Convolution, h: Tensor, grad_y: Tensor) -> Tensor:
    size = (conv.output_size[1], conv.input_size[1], conv.filter_size, conv.filter_size)
    shape_of_filters = torch.empty(size, dtype=h.dtype, device=h.device, memory_format=torch.channels_last)
    return _run_backward(conv, grad_y, h, shape_of_filters, gradient_index=1).to(get_compute_dtype(h.dtype))


def _run_backward(conv: Convolution, grad_y: Tensor, h: Tensor, filters: Tensor, gradient_index: int) -> Tensor:
    """Return the gradient of `h` (index 0) or of `filters` (index 1). Only the shape of that argument is read."""
    stride, padding = [conv.stride] * 2, [conv.filter_size // 2] * 2
    output_mask = [gradient_index == 0, gradient_index == 1, False]
    gradients = torch.ops.aten.convolution_backward(
        grad_y, h, filters, None, stride, padding, [1, 1], False, [0, 0], 1, output_mask
    )
    return gradients[gradient_index]
