"""The `--kernels` option: which implementation computes the layers of a PyTorch run."""

from cifar_runs.backends import load_backend
from cifar_runs.common.errors import InputError, match_choice
from cifar_runs.protocol.settings import Settings

KERNELS = ("auto", "numba", "triton", "torch")


def validate_kernels(kernels: str, framework: str, device: str, settings: Settings) -> str:
    """Return the canonical spelling of `kernels`. Raises InputError if they cannot train this run on `device`."""
    kernels = match_choice("kernels", kernels, KERNELS)
    if kernels != "auto" and framework != "torch":
        raise InputError(f"--kernels {kernels} needs --framework torch; the Chainer reference has one implementation.")
    reason = get_unsupported_reason(kernels, device, settings)
    if reason is None and kernels == "triton":
        reason = load_backend(framework).get_triton_unavailable_reason(device)
    if reason is not None:
        raise InputError(f"--kernels {kernels} cannot be used: {reason}.")
    return kernels


def get_unsupported_reason(kernels: str, device: str, settings: Settings) -> str | None:
    """Return why the options rule out `kernels`, without importing them."""
    if kernels == "numba" and device != "cpu":
        return f"they run on the CPU, and the device is {device}"
    if kernels == "numba" and settings.precision not in ("fp32", "fp64"):
        return f"they support fp32 and fp64, and the precision is {settings.precision}"
    return None
