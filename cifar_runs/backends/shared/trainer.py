"""The base class of both frameworks' trainers."""

from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any

import numpy as np

from cifar_runs.backends.shared.generators import seed_global_generators
from cifar_runs.backends.shared.networks import build_network
from cifar_runs.backends.shared.user_state import get_extra_state, get_user_code, set_extra_state
from cifar_runs.protocol.batches import Batches, normalize_images
from cifar_runs.protocol.settings import Settings


class BaseTrainer(ABC):
    """A model, its optimiser and the data, on one device."""

    mirror: ModuleType
    adapter: ModuleType  # the framework-specific handling of a user's code
    optimizer: Any
    choice: Any = "auto"  # the `kernels` argument with which another trainer computes in the same way

    def __init__(self, settings: Settings, batches: Batches, device: str) -> None:
        self.settings, self.batches, self.device = settings, batches, device
        self.model = build_network(self.adapter, settings, batches.classes, batches.image_size, device)
        self.train_images, self.train_labels = (
            self.to_device(batches.train_images),
            self.to_device(batches.train_labels),
        )
        self.held_out = {name: tuple(map(self.to_device, split)) for name, split in batches.held_out.items()}
        self.statistics = self.to_device(batches.statistics)
        if user_code := get_user_code(self.model):  # its modules are in sys.modules only during these methods
            for name in ("train_step", "evaluate_split"):
                setattr(self, name, user_code.enable_modules()(getattr(self, name)))

    @property
    def evaluation_batch_size(self) -> int:
        return self.settings.batch_size * (1 if self.device == "cpu" else 4)

    def get_state(self) -> dict[str, np.ndarray]:
        state = self.mirror.get_state(self.model, self.optimizer)
        return state | get_extra_state(self.adapter, self.model) if self.settings.has_user_code else state

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        if self.settings.has_user_code:
            state = set_extra_state(self.adapter, self.model, state)
        self.mirror.set_state(self.model, state, self.optimizer)

    def seed_user_code(self, purpose: str, step: int = 0) -> None:
        """Seed the global generators, which a user's code draws from. Built-in layers draw from their own streams."""
        if self.settings.has_user_code:
            seed_global_generators(self.adapter, self.settings.seed, f"user's {purpose}", step, self.device)

    def evaluate_split(self, split: str = "test", image_count: int | None = None) -> tuple[float, float]:
        """The mean loss and the error rate over the images of a split, or over its first `image_count` images."""
        self.seed_user_code("test")
        all_images, all_labels = (array[:image_count] for array in self.held_out[split])
        batch_size = self.evaluation_batch_size
        results = []
        for start in range(0, len(all_labels), batch_size):
            x = normalize_images(all_images[start : start + batch_size], self.statistics)
            labels = all_labels[start : start + batch_size]
            results.append((len(labels), *self.evaluate_batch(x, labels)))
        total_loss = sum(count * float(mean_loss) for count, mean_loss, _ in results)
        error_count = sum(round(count * float(error_rate)) for count, _, error_rate in results)
        return total_loss / len(all_labels), error_count / len(all_labels)

    @abstractmethod
    def to_device(self, array: np.ndarray) -> Any:
        """Copy `array` to the device."""

    @abstractmethod
    def train_step(self, step: int, lr: float) -> None:
        """Run one update, without synchronising with the device."""

    @abstractmethod
    def pop_totals(self) -> tuple[float, float]:
        """Return and reset the sums of the steps' mean losses and error rates."""

    @abstractmethod
    def evaluate_batch(self, x: Any, labels: Any) -> tuple[Any, Any]:
        """The mean loss and the error rate at inference, as arrays on the device."""

    @abstractmethod
    def get_environment(self) -> dict[str, Any]:
        """The library versions and the hardware, for config.json."""
