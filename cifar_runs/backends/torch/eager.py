"""The random source and memory layout for a user's code, whose control flow may differ from step to step."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cifar_runs.backends.shared.networks import build_network, get_user_model
from cifar_runs.backends.torch import adapter
from cifar_runs.backends.torch.source import StaticSource, copy_to_buffer
from cifar_runs.protocol.batches import Batches, normalize_images
from cifar_runs.protocol.settings import Settings
from cifar_runs.protocol.streams import StepSource, derive_device_seed

_PROBE_IMAGE_COUNT = 4
_LAYOUT_TOLERANCE = 1e-2  # relative to the largest logit: far above rounding error, and far below a layout error


class EagerSource(StaticSource):
    """Produces the same values as `StaticSource`, but draws each on demand."""

    def prepare_step(self, step: int) -> None:
        self.host = StepSource(self.seed, step)
        self.noise.manual_seed(derive_device_seed(self.seed, step))

    def pop_numbers(self, kind: str, size: tuple[int, ...]) -> Tensor:
        values: np.ndarray
        if kind == "permutation":
            values, dtype = self.host.permutation(math.prod(size)), torch.int64
        else:
            values, dtype = (self.host.random if kind == "uniform" else self.host.standard_normal)(size), self.dtype
        if self.device.type == "cpu":
            return torch.from_numpy(values).to(dtype)
        copy_to_buffer(tensor := torch.empty(size, dtype=dtype, device=self.device), values)
        return tensor


def choose_layout(network: Any, settings: Settings, batches: Batches, device: str) -> None:
    """Make `network` channels-last, which is faster, where the user's code gives the same result in that layout."""
    files = settings.files
    if not files.model or _supports_channels_last(network, settings, batches, device):
        network.to(memory_format=torch.channels_last)
    else:
        network._memory_format = torch.contiguous_format
    mixup_code = files.mixup if len(settings.method_parts) > 1 else files.method
    if mixup_code and network.mixup is not None and adapter.is_layout_dependent(mixup_code):
        network._memory_format = torch.contiguous_format  # `perturb` is called directly, so no hook reaches it


def _supports_channels_last(network: Any, settings: Settings, batches: Batches, device: str) -> bool:
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    if not convolutions or not getattr(get_user_model(network), "mixfeat_channels_last", True):
        return False
    if device == "cpu" and any(map(_is_narrow_projection, convolutions)):
        return False
    # A second network is used, since the forward pass changes running statistics and counters.
    probe_network = build_network(adapter, settings, batches.classes, batches.image_size, device)
    x = adapter.as_input(normalize_images(batches.train_images[:_PROBE_IMAGE_COUNT], batches.statistics), device)
    labels = adapter.create_labels(len(x), device)
    probe_network._memory_format = torch.contiguous_format
    try:
        probe_network.loss(x, labels)  # a running variance that starts at 0 would overflow the logits
        expected = adapter.run_inference(probe_network, x)
        probe_network.to(memory_format=torch.channels_last)._memory_format = torch.channels_last
        actual = adapter.run_inference(probe_network, x)
        probe_network.train().loss(x, labels)[0].backward()
    except Exception:  # as from `view`. An error that does not depend on the layout recurs in the first step.
        return False
    return bool(np.abs(actual - expected).max() <= _LAYOUT_TOLERANCE * np.abs(expected).max())


def _is_narrow_projection(conv: nn.Conv2d) -> bool:
    """Whether oneDNN corrupts memory in this layer's channels-last weight gradient. The built-in `Conv` avoids it."""
    return conv.kernel_size == (1, 1) and conv.stride != (1, 1) and conv.in_channels < 16
