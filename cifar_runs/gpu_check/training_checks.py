"""Short training runs on synthetic images. As a script, this runs one check: CHECK FRAMEWORK DEVICE.

A check yields named cases. A case returns a description of its result, or raises.
"""

import contextlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cifar_runs.backends import load_backend
from cifar_runs.backends.devices import resolve_device
from cifar_runs.backends.shared.trainer import BaseTrainer
from cifar_runs.common.errors import InputError
from cifar_runs.data import load_dataset
from cifar_runs.protocol.batches import Batches
from cifar_runs.protocol.settings import Settings
from cifar_runs.training.loop import train
from cifar_runs.training.options import resolve_settings

Cases = Iterator[tuple[str, Callable[[], str]]]

_SMALL_RUN: dict[str, Any] = {"model": "resnet8", "epochs": 2, "train_size": 8, "test_size": 8, "batch_size": 4}
# Relative, on a loss. cuDNN sums in no fixed order, so even a repeated run differs by rounding.
_LOSS_TOLERANCE = {"fp64": 1e-9, "fp32": 1e-4}


def generate_device_cases(framework: str, device: str) -> Cases:
    """A trainer can be built on the device."""
    settings = _build_settings(method="vanilla")
    yield device, lambda: str(_build_trainer(settings, framework, device).get_environment())


def generate_method_cases(framework: str, device: str, kernels: str = "torch") -> Cases:
    """In fp64, every method and model family gives the losses of PyTorch's own operators on the CPU."""
    compare = partial(_compare_with_cpu, framework=framework, device=device, kernels=kernels)
    for name, method in load_backend(framework).mirror.METHODS.items():
        model = "wrn-10-0.5" if method.noise else "resnet8"
        yield name, partial(compare, _build_settings(method=name, model=model, precision="fp64"))
    for model in ("resnet-b11", "densenet-bc10", "pyramidnet11"):
        yield model, partial(compare, _build_settings(model=model, precision="fp64"))


def generate_triton_cases(framework: str, device: str) -> Cases:
    """The method cases, with the Triton kernels. On the CPU only MixFeat runs, in Triton's slow interpreter."""
    for name, case in generate_method_cases(framework, device, "triton"):
        if device != "cpu" or name == "mixfeat":
            yield name, case


def generate_learning_cases(framework: str, device: str) -> Cases:
    """The loss falls at each precision, under both protocols. A GPU uses the papers' models and batch size."""
    on_gpu = device != "cpu"
    precisions = ["fp32"] if framework == "chainer" else ["fp32", "tf32", "bf16"] if on_gpu else ["fp32", "bf16"]
    models = ("resnet20", "wrn-22-2") if on_gpu else ("resnet8", "wrn-10-0.5")
    sizes = {"train_size": 1024, "batch_size": 128} if on_gpu else {"train_size": 64, "batch_size": 16}
    for precision in precisions:
        for model, method in zip(models, ("mixfeat", "ncmn1"), strict=True):
            settings = _build_settings(model=model, method=method, precision=precision, epochs=6, **sizes)
            yield f"{model} {method} {precision}", partial(_check_loss_decreases, settings, framework, device)


def generate_resuming_cases(framework: str, device: str) -> Cases:
    """A resumed run matches an uninterrupted one, with noise from the device's generator and across devices."""
    with_device_noise = _build_settings(method="swapout", precision="fp32")
    yield "noise from the device", partial(_check_resuming, with_device_noise, framework, device, device)
    yield "started on the CPU", partial(_check_resuming, _build_settings(precision="fp64"), framework, "cpu", device)


def _build_settings(**options: Any) -> Settings:
    return resolve_settings("torch", dataset="synthetic", **_SMALL_RUN | options)


def _build_trainer(settings: Settings, framework: str, device: str, kernels: str = "torch") -> BaseTrainer:
    """Chainer's trainer ignores `kernels`."""
    return load_backend(framework).Trainer(settings, Batches(settings, load_dataset("synthetic")), device, kernels)


def _compare_with_cpu(settings: Settings, framework: str, device: str, kernels: str) -> str:
    def compute_losses(trainer: BaseTrainer) -> list[float]:
        losses = []
        for step in range(4):
            trainer.train_step(step, settings.lr / (1 + step))
            losses.append(trainer.pop_totals()[0])
        # ND-Adam amplifies the rounding noise of a bias whose true gradient is 0, which changes inference only.
        return losses if settings.method in ("ncmn1", "ncmn2") else [*losses, trainer.evaluate_split()[0]]

    expected = compute_losses(_build_trainer(settings, "torch", "cpu"))
    return _compare_losses(compute_losses(_build_trainer(settings, framework, device, kernels)), expected, settings)


def _check_loss_decreases(settings: Settings, framework: str, device: str) -> str:
    with tempfile.TemporaryDirectory() as directory:
        first, *_, last = _train_and_get_losses(settings, Path(directory), framework, device)
    description = f"the loss went from {first:.3f} to {last:.3f}"
    if not last < 0.9 * first:
        raise AssertionError(description)
    return description


def _check_resuming(settings: Settings, framework: str, initial_device: str, device: str) -> str:
    def raise_in_last_step(completed_steps: int, total_steps: int) -> None:
        if completed_steps == total_steps:
            raise InterruptedError

    with tempfile.TemporaryDirectory() as directory:
        resumed, uninterrupted = Path(directory, "resumed"), Path(directory, "uninterrupted")
        with contextlib.suppress(InterruptedError):
            _train_and_get_losses(settings, resumed, framework, initial_device, on_step=raise_in_last_step)
        actual = _train_and_get_losses(settings, resumed, framework, device)
        expected = _train_and_get_losses(settings, uninterrupted, framework, device)
    return _compare_losses(actual, expected, settings)


def _train_and_get_losses(settings: Settings, out: Path, framework: str, device: str, **options: Any) -> list[float]:
    log = train(settings, load_dataset("synthetic"), out, framework, device, **options)
    return [record["train_loss"] for record in log]


def _compare_losses(actual: list[float], expected: list[float], settings: Settings) -> str:
    difference, tolerance = np.abs(np.divide(actual, expected) - 1).max(), _LOSS_TOLERANCE[settings.precision]
    description = f"the losses differ by {difference:.1e} (relative); the tolerance is {tolerance:g}"
    if not difference <= tolerance:
        raise AssertionError(f"{description}: {actual} against {expected}")
    return description


CHECKS: dict[str, Callable[[str, str], Cases]] = {
    "device": generate_device_cases,
    "methods": generate_method_cases,
    "triton": generate_triton_cases,
    "learning": generate_learning_cases,
    "resuming": generate_resuming_cases,
}


def main(check: str, framework: str, device: str) -> int:
    """Run every case of `check`, print each result, and return the exit status."""
    try:
        load_backend(framework)
        device = resolve_device(framework, device, "fp32")
    except InputError as error:
        print(error)
        return 2
    failed = []
    for name, case in CHECKS[check](framework, device):
        try:
            print(f"{name}: {case()}")
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc()}")
            failed.append(name)
    if failed:
        print(f"Failed: {', '.join(failed)}.")
    return 1 if failed else 0


if __name__ == "__main__":
    if sys.argv[3] == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
    sys.exit(main(*sys.argv[1:]))
