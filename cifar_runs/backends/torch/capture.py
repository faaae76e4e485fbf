"""Captures a training step or an inference batch as a CUDA graph."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from cifar_runs.backends.torch.step_comparison import SteppableTrainer, find_mismatch, measure_state_change

Step = Callable[[], None]
BatchFunction = Callable[[Tensor, Tensor], tuple[Tensor, ...]]

_WARMUP_STEPS = 3


class _CapturableTrainer(SteppableTrainer, Protocol):
    run_step: Step  # what `train_step` calls after `load_step`

    def load_step(self, step: int, lr: float) -> None: ...


def capture_graph(step: Step) -> Step:
    """Return the replay of `step`. This runs `step` several times, so the caller must restore what it changes."""
    torch.cuda.empty_cache()  # memory that one stream has freed is not reused by another
    # Autotuning, ours and cuDNN's, and all other first-call work must stay out of the graph.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARMUP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def capture_training_step(trainer: _CapturableTrainer) -> None:
    """Replace the trainer's `run_step` by a graph replay, and check that against the eager step. The state is kept."""
    start = trainer.get_state()
    # The eager steps come first: a graph has a private memory pool, so a later one would double the peak memory.
    expected, repeated = (measure_state_change(trainer, start) for _ in range(2))
    trainer.load_step(0, 0.0)
    trainer.run_step = capture_graph(trainer.run_step)
    actual = measure_state_change(trainer, start)
    trainer.set_state(start)
    # Both run the same kernels, so only the order of cuDNN's atomic sums can differ.
    if mismatch := find_mismatch(actual, expected, repeated, float(np.finfo(trainer.settings.dtype).eps)):
        raise RuntimeError(f"The captured step differs from the eager one: {mismatch}.")


class CapturedBatchFunction:
    """Runs a function of (images, labels) that has no side effects, with one CUDA graph per batch size."""

    def __init__(self, function: BatchFunction) -> None:
        self.function = function
        self.graphs: dict[int, tuple[Step, list[Tensor], list[Tensor]]] = {}

    def __call__(self, x: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        if len(x) not in self.graphs:
            self.graphs[len(x)] = self._capture_graph(x, labels)
        replay, inputs, outputs = self.graphs[len(x)]
        for buffer, value in zip(inputs, (x, labels), strict=True):
            buffer.copy_(value)
        replay()
        return tuple(output.clone() for output in outputs)

    def _capture_graph(self, x: Tensor, labels: Tensor) -> tuple[Step, list[Tensor], list[Tensor]]:
        inputs = [x.clone(), labels.clone()]
        outputs: list[Tensor] = []

        def run_function() -> None:
            outputs[:] = self.function(*inputs)

        return capture_graph(run_function), inputs, outputs
