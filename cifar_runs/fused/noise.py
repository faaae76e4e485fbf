"""Per-element random numbers, generated on all threads. PyTorch's CPU generator is single-threaded."""

import math

import torch
from torch import Tensor

from cifar_runs.fused.kernels import calls


class ParallelNoiseGenerator:
    """A counter-based stream of float32 numbers that depends only on the seed."""

    seed = counter = 0

    def manual_seed(self, seed: int) -> None:
        self.seed, self.counter = seed, 0

    def draw_noise(self, distribution: str, shape: tuple[int, ...]) -> Tensor:
        """`distribution` is "uniform", on [0, 1), or "normal"."""
        count = math.prod(shape)
        numbers = calls.generate_random(self.seed, self.counter, count, normal=distribution == "normal")
        self.counter += count
        return torch.from_numpy(numbers).view(shape)
