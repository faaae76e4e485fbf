"""A step's raw random numbers in static buffers, so that the step can be captured and replayed."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cifar_runs.protocol.streams import StepSource, derive_device_seed, is_per_element


def copy_to_buffer(buffer: Tensor, array: np.ndarray) -> None:
    """Copy `array` into `buffer`, without synchronising with a GPU."""
    host = torch.from_numpy(array).to(buffer.dtype)
    buffer.copy_(host.pin_memory() if buffer.is_cuda else host, non_blocking=True)


class _DeviceNoiseGenerator:
    """Float32 numbers from the device's default generator."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def manual_seed(self, seed: int) -> None:
        on_cpu = self.device.type == "cpu"
        (torch.default_generator if on_cpu else torch.cuda.default_generators[self.device.index]).manual_seed(seed)

    def draw_noise(self, distribution: str, shape: tuple[int, ...]) -> Tensor:
        sample = torch.randn if distribution == "normal" else torch.rand
        return sample(shape, dtype=torch.float32, device=self.device)


class StaticSource:
    """Returns successive slices of `buffers`. While it has none, it returns placeholders and counts the requests."""

    def __init__(self, seed: int, batch_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.seed, self.batch_size, self.dtype, self.device = seed, batch_size, dtype, device
        self.buffers: dict[str, Tensor] = {}
        self.noise: Any = _DeviceNoiseGenerator(device)
        self.draws_on_device = False
        self.reset_offsets()

    def reset_offsets(self) -> None:
        self.offsets = {"uniform": 0, "normal": 0, "permutation": 0}

    def prepare_step(self, step: int) -> None:
        """Prepare the draws of `step` that are not in `buffers`."""
        if self.draws_on_device:
            self.noise.manual_seed(derive_device_seed(self.seed, step))

    def random(self, size: tuple[int, ...]) -> Tensor:
        return self._draw_numbers("uniform", size)

    def standard_normal(self, size: tuple[int, ...]) -> Tensor:
        return self._draw_numbers("normal", size)

    def permutation(self, n: int) -> Tensor:
        return self.pop_numbers("permutation", (n,))

    def pop_numbers(self, kind: str, size: tuple[int, ...]) -> Tensor:
        """Return the next numbers of `kind`: "uniform", "normal" or "permutation"."""
        start = self.offsets[kind]
        self.offsets[kind] = stop = start + math.prod(size)
        if kind in self.buffers:
            return self.buffers[kind][start:stop].view(size)
        if kind == "permutation":
            return torch.arange(size[-1], device=self.device).expand(size)
        return torch.full(size, 0.5, dtype=self.dtype, device=self.device)

    def _draw_numbers(self, distribution: str, size: tuple[int, ...]) -> Tensor:
        if not is_per_element(size) or self.dtype == torch.float64:
            return self.pop_numbers(distribution, size)
        self.draws_on_device = True
        # Channels-last through a view: filling a channels-last tensor with normals takes ten times as long.
        return self.noise.draw_noise(distribution, (size[0], *size[2:], size[1])).movedim(-1, 1)


def generate_draws(seed: int, step: int, counts: dict[str, int], batch_size: int, dtype: str) -> dict[str, np.ndarray]:
    """Return the content of a `StaticSource`'s buffers for `step`. `counts` is its `offsets` after a forward pass."""
    if not any(counts.values()):
        return {}
    source = StepSource(seed, step)
    permutations = [source.permutation(batch_size) for _ in range(counts["permutation"] // batch_size)]
    return {
        "permutation": np.array(permutations, np.int64).ravel(),
        "uniform": source.random(counts["uniform"]).astype(dtype, copy=False),
        "normal": source.standard_normal(counts["normal"]).astype(dtype, copy=False),
    }
