"""Device selection, with the reason whenever a GPU is skipped.

A backend's `count_gpus()` is the number of GPUs that CUDA reports. Its `find_gpu_faults()` maps the index of each
unusable GPU to the reason. Neither creates a CUDA context, so a process that only schedules work uses no GPU memory.
"""

import logging
import re
import shutil

from cifar_runs.backends import load_backend, parse_framework_name
from cifar_runs.common.errors import InputError, match_choice
from cifar_runs.common.text import format_plural

_logger = logging.getLogger(__name__)

_GPU_REQUIREMENTS = {
    "torch": "PyTorch needs a build for CUDA, and CUDA_VISIBLE_DEVICES must not hide the GPU.",
    "chainer": "Chainer needs CuPy: the extra cuda12 or cuda13.",
}


def resolve_device(framework: str, device: str, precision: str) -> str:
    """Resolve `device` to "cpu" or "cuda:N". Raises InputError unless `framework` can train there at `precision`.

    `device` is "cpu", "cuda:N", "cuda" for the first usable GPU, or "auto" for that GPU or else the CPU.

    >>> resolve_device("torch", "CPU", "fp32")
    'cpu'
    """
    framework = parse_framework_name(framework)
    if not re.fullmatch(r"cuda:\d+", device):
        device = match_choice("device", device, ("auto", "cpu", "cuda"))
    if framework == "chainer" and precision in ("tf32", "bf16"):
        raise InputError(f"The Chainer reference runs in fp32 or fp64; {precision} needs --framework torch.")
    if device != "cpu":
        device = _select_device(framework, device)
    if device == "cpu" and precision == "tf32":
        raise InputError("tf32 exists only on a GPU; on the CPU use fp32.")
    return device


def list_usable_gpus(framework: str) -> list[str]:
    """Every GPU that `framework` can train on, such as ["cuda:0", "cuda:2"]."""
    backend = load_backend(framework)
    faults = backend.find_gpu_faults()
    return [f"cuda:{index}" for index in range(backend.count_gpus()) if index not in faults]


def _select_device(framework: str, device: str) -> str:
    usable_gpus = list_usable_gpus(framework)
    faults = load_backend(framework).find_gpu_faults()
    reasons = {f"cuda:{index}": f"cuda:{index} cannot be used: {fault}" for index, fault in faults.items()}
    if usable_gpus:
        availability = f"{framework} finds {len(usable_gpus)} {format_plural('GPU', len(usable_gpus))}."
    else:
        availability = f"{framework} finds no GPU. {_GPU_REQUIREMENTS[framework]}"
    if ":" in device:
        requested = f"cuda:{int(device.partition(':')[2])}"
        if requested not in usable_gpus:
            raise InputError(f"--device {device} was asked for, but {reasons.get(requested, availability)}")
        return requested
    if device == "cuda" and not usable_gpus:
        raise InputError(f"--device cuda was asked for, but {' '.join(reasons.values()) or availability}")
    selected = usable_gpus[0] if usable_gpus else "cpu"
    if reasons:
        _logger.warning("%s Using %s.", " ".join(reasons.values()), selected)
    elif not usable_gpus and shutil.which("nvidia-smi"):
        _logger.warning("This machine has NVIDIA's driver, but %s Using cpu.", availability)
    return selected
