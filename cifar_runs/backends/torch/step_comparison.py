"""Compares two implementations of a training step by the change that each makes to the state."""

from typing import Protocol

import numpy as np

from cifar_runs.protocol.settings import Settings

State = dict[str, np.ndarray]

_NOISE_FACTOR = 8  # the margin over the measured rounding noise, which is a single sample


class SteppableTrainer(Protocol):
    settings: Settings

    def train_step(self, step: int, lr: float) -> None: ...

    def pop_totals(self) -> tuple[float, float]: ...

    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None: ...


def measure_state_change(trainer: SteppableTrainer, start: State) -> State:
    """Run one step from `start`, and return its loss and its change to each tensor. The new state is left in place.

    The batch, draws and learning rate differ from those of a graph capture, so a value baked into a graph shows.
    """
    trainer.set_state(start)
    trainer.pop_totals()
    trainer.train_step(1, trainer.settings.lr / 2)
    end = trainer.get_state()
    names = [name for name, array in start.items() if array.dtype.kind == "f" and name in end]
    changes = {name: end[name].astype(np.float64) - start[name] for name in names}
    return changes | {"loss": np.array(trainer.pop_totals()[0])}


def find_mismatch(actual: State, expected: State, repeated: State, eps: float) -> str | None:
    """Describe the first kind of tensor in which `actual` departs from `expected` by more than rounding explains.

    `repeated` is a second sample of `expected`, whose distance from it measures the rounding noise. √eps covers their
    agreeing by chance, and the ReLUs that rounding flips. Tensors of one kind, such as all biases, are pooled, because
    some have a true gradient of zero.
    """
    for kind in sorted({_get_tensor_kind(name) for name in expected}):
        names = [name for name in expected if _get_tensor_kind(name) == kind]
        actual_values, expected_values, repeated_values = (
            np.concatenate([changes[name].ravel() for name in names]) for changes in (actual, expected, repeated)
        )
        if not (np.isfinite(expected_values).all() and np.isfinite(repeated_values).all()):
            continue  # such as a deep network's inference loss, while its running variances are still near 0
        difference = np.linalg.norm(actual_values - expected_values)
        noise = np.linalg.norm(repeated_values - expected_values)
        tolerance = _NOISE_FACTOR * noise + np.sqrt(eps) * np.linalg.norm(expected_values)
        if not difference <= tolerance:
            return f"{kind} differs by {difference:.3g}, and the tolerance is {tolerance:.3g}"
    return None


def _get_tensor_kind(name: str) -> str:
    return name.rpartition(".")[2]
