"""Passes the test images through a checkpoint, collecting the moments of its layers."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import torch_port
from cifar_runs.analyses.moments import Moments
from cifar_runs.backends.shared.networks import create_built_in_method
from cifar_runs.backends.torch import adapter
from cifar_runs.common.errors import InputError
from cifar_runs.protocol.batches import Batches, normalize_images
from cifar_runs.protocol.settings import Settings
from cifar_runs.storage.checkpoints import drop_optimizer_state

_BATCH_SIZE = 100


def compute_noise_variance(conv: nn.Conv2d, x: Tensor, sigma: float) -> Tensor:
    """Return E[(zⁿ)²] of eq. 4 for each output channel, summed over images and positions, with no sampling.

    For noise of standard deviation σ drawn for each sample and channel it is σ² Σᵢ (wᵢ ∗ xᵢ)² over input channels i,
    which follows from the second moments of each channel's patches.
    """
    out_channels, in_channels = conv.weight.shape[:2]
    patches = nn.functional.unfold(x, conv.kernel_size, padding=conv.padding, stride=conv.stride)  # type: ignore[arg-type]
    patches = patches.unflatten(1, (in_channels, -1))
    moments = torch.einsum("nikp,nilp->ikl", patches, patches)
    weight = conv.weight.reshape(out_channels, in_channels, -1)
    return sigma**2 * torch.einsum("oik,ikl,oil->o", weight, moments, weight)


@torch.no_grad()
def collect_layer_moments(
    settings: Settings, batches: Batches, state: dict[str, np.ndarray], sigma: float
) -> tuple[dict[str, Moments], dict[str, Moments]]:
    """Return the output moments of the BatchNorms and of the blocks' convolutions, in order of execution."""
    model = torch_port.build_model(settings.model, batches.classes, create_built_in_method(adapter, settings)).eval()
    try:
        torch_port.set_state(model, drop_optimizer_state(state))
    except ValueError as error:
        raise InputError(f"The checkpoint does not match this run's model: {error}") from None
    norm_moments: dict[str, Moments] = {}
    conv_moments: dict[str, Moments] = {}

    def record_moments(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            noise = compute_noise_variance(layer, inputs[0], sigma).numpy()
            conv_moments.setdefault(name, Moments(output.shape[2])).add_batch(output.numpy(), noise)
        else:
            norm_moments.setdefault(name, Moments(output.shape[2])).add_batch(output.numpy())

    for name, layer in model.named_modules():
        # NCMN-1 and -2 add a BN before the addition. It is left out, so that all methods have the same layers.
        is_norm = isinstance(layer, nn.BatchNorm2d) and not name.endswith(("layer2.bn", "layers.bn2"))
        if is_norm or (isinstance(layer, nn.Conv2d) and name.startswith("stage") and "shortcut" not in name):
            layer.register_forward_hook(functools.partial(record_moments, name))
    for start in range(0, len(batches.test_labels), _BATCH_SIZE):
        x = normalize_images(batches.test_images[start : start + _BATCH_SIZE], batches.statistics)
        model(torch.from_numpy(x).float())
    return norm_moments, conv_moments
