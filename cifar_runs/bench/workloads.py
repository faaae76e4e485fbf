"""Each `build_` function sets up one implementation, in its own process, and returns the workload to be timed."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import torch_port
from cifar_runs.backends import load_backend
from cifar_runs.bench.baselines import Baseline, StockMixFeat
from cifar_runs.bench.timing import Workload
from cifar_runs.common.process import configure_malloc
from cifar_runs.data import load_dataset
from cifar_runs.data.releases import IMAGE_SIZE
from cifar_runs.protocol.batches import Batches
from cifar_runs.protocol.settings import Settings

_DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16}


def build_layer_workload(
    implementation: str, shape: tuple[int, ...], channels_last: bool, device: str, precision: str
) -> Workload:
    """Forward and backward, with the draws. `implementation` is "ours", "stock", "tuned" or "copy".

    malloc keeps its defaults, because the layer runs in a user's own process.
    """
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    x, grad_y = (
        torch.empty(shape, dtype=_DTYPES[precision], device=device, memory_format=memory_format).fill_(1.5)
        for _ in range(2)
    )
    if implementation == "copy":
        return lambda: (x.clone(), grad_y.clone())
    x.requires_grad_()
    module: Any = torch_port.MixFeat() if implementation == "ours" else StockMixFeat()
    if implementation == "tuned":
        module = torch.compile(module, dynamic=False, mode=None if device == "cpu" else "reduce-overhead")
    return lambda: torch.autograd.grad(module(x), x, grad_y)


def build_chainer_layer_workload(shape: tuple[int, ...], device: str, precision: str) -> Workload:
    """Forward and backward through Chainer's MixFeat."""
    backend = load_backend("chainer")
    xp = np if device == "cpu" else backend.cuda.cupy
    x, grad_y = (xp.full(shape, 1.5, "float64" if precision == "fp64" else "float32") for _ in range(2))
    module = backend.mirror.MixFeat()

    def run_layer() -> None:
        y = module(backend.chainer.Variable(x))
        y.grad = grad_y
        y.backward()

    return run_layer


def build_epoch_workload(
    implementation: str,
    settings: Settings,
    device: str,
    evaluate: bool,
    image_size: int = IMAGE_SIZE,
    kernels: str = "auto",
) -> Workload:
    """One epoch. `implementation` is "ours", which uses `kernels`, or "unfused", "chainer", "stock" or "tuned"."""
    batches = build_synthetic_batches(settings, image_size)
    if implementation in ("stock", "tuned"):
        baseline = Baseline(settings, batches, device, tuned=implementation == "tuned")

        def run_baseline_epoch() -> None:
            baseline.train()
            if evaluate:
                baseline.evaluate_split()

        return run_baseline_epoch
    configure_malloc()
    if implementation == "chainer":
        trainer = load_backend("chainer").Trainer(settings, batches, device)
    else:
        trainer = load_backend("torch").Trainer(
            settings, batches, device, kernels if implementation == "ours" else "torch"
        )
    epochs = itertools.count(1)

    def run_epoch() -> None:
        for step in batches.get_epoch_steps(next(epochs)):
            trainer.train_step(step, settings.lr)
        trainer.pop_totals()
        if evaluate:
            trainer.evaluate_split()

    return run_epoch


def count_multiplications(model: str) -> int:
    """Return the multiplications in the convolutions of one image's forward pass."""
    counts = []
    with torch.device("meta"):
        network = torch_port.build_model(model, 10, "vanilla").eval()
        for conv in network.modules():
            if isinstance(conv, torch.nn.Conv2d):
                conv.register_forward_hook(lambda conv, x, y: counts.append(y.numel() * conv.weight[0].numel()))
        network(torch.empty(1, 3, IMAGE_SIZE, IMAGE_SIZE))
    return sum(counts)


def build_synthetic_batches(settings: Settings, image_size: int) -> Batches:
    """Tile the synthetic data set to the settings' sizes. The images' content does not affect the time."""
    dataset, pixels = load_dataset("synthetic"), np.arange(image_size) % IMAGE_SIZE
    train_indices, test_indices = np.arange(settings.train_size or 0), np.arange(settings.test_size or 0)
    resized = replace(
        dataset,
        train_images=dataset.train_images.take(train_indices, 0, mode="wrap").take(pixels, 1).take(pixels, 2),
        train_labels=dataset.train_labels.take(train_indices, mode="wrap"),
        test_images=dataset.test_images.take(test_indices, 0, mode="wrap").take(pixels, 1).take(pixels, 2),
        test_labels=dataset.test_labels.take(test_indices, mode="wrap"),
    )
    return Batches(settings, resized)
