"""Which GPUs PyTorch can train on. `device_count` alone asks the driver, which lists GPUs that CUDA cannot start."""

import re

import torch


def count_gpus() -> int:
    """The number of GPUs that CUDA starts with."""
    return 0 if _get_cuda_init_error() else torch.cuda.device_count()


def find_gpu_faults() -> dict[int, str]:
    """Why a GPU cannot be used, by its index."""
    init_error = _get_cuda_init_error()
    faults = {index: init_error or _get_architecture_error(index) for index in range(torch.cuda.device_count())}
    return {index: fault for index, fault in faults.items() if fault}


def _get_cuda_init_error() -> str | None:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError, torch.cuda.DeferredCudaCallError) as error:  # a CPU build asserts
        return f"CUDA does not start. {str(error).rstrip('. ')}."
    return None


def _get_architecture_error(index: int) -> str | None:
    """Machine code (sm) runs on later GPUs of its major version, and PTX (compute) on every later one."""
    major, minor = capability = torch.cuda.get_device_capability(index)
    architectures = torch.cuda.get_arch_list()
    targets = [
        (kind, divmod(int(number), 10)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(architectures))
    ]
    if not targets:  # as under ROCm
        return None
    if any(version <= capability and (kind == "compute" or version[0] == major) for kind, version in targets):
        return None
    return f"it has compute capability {major}.{minor}, and this PyTorch was built for {', '.join(architectures)}."
