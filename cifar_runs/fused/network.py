"""Traverses a network's layers as its `forward` does, and appends the supported ones to chains.

A layer is matched by its exact type, so a subclass or a layer with hooks runs unfused, through PyTorch.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import torch_port
from cifar_runs.fused.chains import Chain, FeatureMaps
from cifar_runs.fused.unit import KernelBackend
from torch_port import layers
from torch_port.models.blocks import DenseBlock, ResidualBlock


def fuse_network(model: torch_port.Network, backend: KernelBackend) -> torch_port.Network:
    """Return a network that shares the layers and state of `model`, and computes the same with `backend`.

    It supports gradients in training mode only. Save and load the state through `model`.
    """
    fused = copy.copy(model)
    fused._modules = dict(model._modules)
    previous_output: list[FeatureMaps] = []
    for name in ("stem", "stage1", "stage2", "stage3", "head"):
        setattr(fused, name, _FusedSection(getattr(model, name), backend, previous_output))
    return fused


class _FusedSection(nn.Module):
    """The stem, a stage or the head. The sections share `previous_output`, to pass each one's moments to the next."""

    def __init__(self, layer: nn.Module, backend: KernelBackend, previous_output: list[FeatureMaps]) -> None:
        super().__init__()
        self.layer, self.backend, self.previous_output = layer, backend, previous_output

    def forward(self, x: Tensor) -> Tensor:
        maps = self.previous_output.pop() if self.previous_output else None
        if maps is None or maps.tensor is not x:
            maps = FeatureMaps(x)
        output = append_layer(Chain(self.backend, maps), self.layer).compute_output()
        if output.tensor.ndim == 4:
            self.previous_output.append(output)
        return output.tensor


def append_layer(chain: Chain, layer: nn.Module) -> Chain:
    """Return a chain for `layer` applied to the result of `chain`."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    if has_hooks or chain.input.tensor.ndim != 4:
        return _run_unfused(chain, layer)
    if _is_standard_mixing(layer):
        return _append_mixing(chain, layer)
    return _APPEND_FUNCTIONS.get(type(layer), _run_unfused)(chain, layer)


def _is_standard_mixing(layer: nn.Module) -> bool:
    """Return whether `layer` is MixFeat, or a variant that overrides only the sampling."""
    layer_type, base = type(layer), torch_port.MixLayer
    return issubclass(layer_type, base) and layer_type.forward is base.forward and layer_type.perturb is base.perturb


def _run_unfused(chain: Chain, layer: nn.Module) -> Chain:
    return chain.start_from(FeatureMaps(layer(chain.compute_output().tensor)))


def _append_sequential(chain: Chain, sequential: nn.Sequential) -> Chain:
    for layer in sequential:
        chain = append_layer(chain, layer)
    return chain


def _append_conv(chain: Chain, conv: torch_port.Conv) -> Chain:
    is_supported = conv.kernel_size in ((1, 1), (3, 3))
    return chain.append_filters(conv.weight, conv.stride[0]) if is_supported else _run_unfused(chain, conv)


def _append_mixing(chain: Chain, layer: Any) -> Chain:
    if layer.training:
        return chain.append_mixing(*layer.draw(chain.input.tensor))
    is_identity_at_inference = layer.infer.__func__ is torch_port.RandomLayer.infer
    return chain if is_identity_at_inference else _run_unfused(chain, layer)


def _append_gaussian_noise(chain: Chain, layer: torch_port.GaussianNoise) -> Chain:
    if not layer.training:
        return chain
    (noise,) = layer.draw(chain.input.tensor.new_empty(()).expand(chain.output_shape))
    return chain.start_from(chain.compute_output(residual=FeatureMaps(noise)))


def _append_multiplicative_noise(chain: Chain, layer: torch_port.MultiplicativeNoise) -> Chain:
    if not layer.training:
        return chain
    chain = chain.flush_conv()
    return chain.append_gain(*layer.draw(chain.input.tensor))


def _append_ncmn0(chain: Chain, layer: torch_port.NCMN0) -> Chain:
    if not layer.training:
        return append_layer(chain, layer.bn)
    chain = chain.flush_unit()
    (u,) = layer.draw(chain.input.tensor)
    return chain.append_norm(layer.bn, noise=u)


def _append_ncmn1(chain: Chain, layer: torch_port.NCMN1) -> Chain:
    chain = chain.flush_conv()
    if not layer.training:
        return append_layer(append_layer(chain, layer.conv), layer.bn)
    (u,) = layer.draw(chain.input.tensor)
    return _truncate_after_norm(
        lambda: append_layer(chain, layer.conv), lambda: append_layer(chain.append_gain(u), layer.conv), layer.bn
    )


def _append_ncmn2(chain: Chain, layer: torch_port.NCMN2) -> Chain:
    def append_first_layer(start: Chain) -> Chain:
        return append_layer(append_layer(start, layer.conv1), layer.bn1).append_relu()

    chain = chain.flush_conv()
    if not layer.training:
        return append_layer(append_layer(append_first_layer(chain), layer.conv2), layer.bn2)
    u1, u2 = layer.draw(chain.input.tensor)
    return _truncate_after_norm(
        lambda: append_layer(append_first_layer(chain), layer.conv2),
        lambda: append_layer(append_first_layer(chain.append_gain(u1)).append_gain(u2), layer.conv2),
        layer.bn2,
    )


def _truncate_after_norm(build_clean: Callable[[], Chain], build_noisy: Callable[[], Chain], bn: Any) -> Chain:
    """Apply `bn` to both passes, and return the value of the noisy pass with the gradient of the clean pass."""
    # The gradient of a learned scale depends on the noisy value, so that scale is applied after the truncation.
    learns_scale = bn.weight.requires_grad
    clean = build_clean().append_norm(bn, update=False, affine=not learns_scale)
    with torch.no_grad():
        noisy = build_noisy().append_norm(bn, affine=not learns_scale).compute_output()
    y = clean.compute_output(forward_value=noisy)
    if learns_scale:
        y = FeatureMaps(torch.addcmul(bn.bias[:, None, None], y.tensor, bn.weight[:, None, None]))
    return clean.start_from(y)


def _append_residual_block(chain: Chain, block: ResidualBlock) -> Chain:
    x = chain.flush_unit()
    h = append_layer(x, block.pre)
    branches = [append_layer(h, branch) for branch in (block.branch, block.branch2) if branch is not None]
    shortcut = append_layer(h if block.shortcut_after_pre else x, block.shortcut).compute_output()
    if block.join is None and len(branches) == 1:
        return chain.start_from(branches[0].compute_output(residual=shortcut))
    outputs = [branch.compute_output().tensor for branch in branches]
    if block.join is not None:
        return chain.start_from(FeatureMaps(block.join(shortcut.tensor, *outputs)))
    return chain.start_from(FeatureMaps(torch.add(shortcut.tensor, outputs[0] + outputs[1], alpha=0.5)))


def _append_dense_block(chain: Chain, block: DenseBlock) -> Chain:
    x = chain.compute_output()
    new_channels = append_layer(chain.start_from(x), block.branch).compute_output()
    output = FeatureMaps(torch.cat((x.tensor, new_channels.tensor), 1))
    if block.training:
        output.moments = chain.backend.concatenate_moments(chain.get_moments(x), chain.get_moments(new_channels))
    return chain.start_from(output)


_APPEND_FUNCTIONS: dict[type, Callable[[Chain, Any], Chain]] = {
    layers.Sequential: _append_sequential,
    ResidualBlock: _append_residual_block,
    DenseBlock: _append_dense_block,
    layers.Conv: _append_conv,
    layers.ReLU: lambda chain, layer: chain.append_relu(),
    torch_port.BatchNorm: Chain.append_norm,
    torch_port.ShiftOnlyBatchNorm: Chain.append_norm,
    torch_port.GaussianNoise: _append_gaussian_noise,
    torch_port.MultiplicativeNoise: _append_multiplicative_noise,
    torch_port.NCMN0: _append_ncmn0,
    torch_port.NCMN1: _append_ncmn1,
    torch_port.NCMN2: _append_ncmn2,
}
