"""PyTorch, on the CPU or CUDA."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import torch_port
from parity_tests.backends.base import Backend, ForwardPass, ModelAdapter, Role, apply_eta, get_first_output
from parity_tests.backends.patching.torch_operators import disable_clipping_eps, intercept_operators
from parity_tests.backends.patching.torch_precision import ensure_ieee_float32
from parity_tests.backends.torch_model import TorchModelAdapter
from parity_tests.errors import CouldNotCheck
from parity_tests.loading.targets import Target


class _GradientSource(torch.autograd.Function):
    """A scalar whose backward pass gives `gy` itself to `y`. `y.backward(gy)` would import SymPy, which is slow."""

    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, gy: torch.Tensor) -> torch.Tensor:
        ctx.gy = gy
        return y.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.gy, None


class TorchBackend(Backend):
    framework, name, version, mirror = "torch", "PyTorch", str(torch.__version__), torch_port
    model_type, tensor_type = torch.nn.Module, torch.Tensor
    model_roles = ("reference", "port")
    checkpoint_suffixes = (".safetensors", ".pt", ".pth")
    has_parameter_groups = True

    def __init__(self, device: str = "cpu") -> None:
        device_type, _, index = device.partition(":")
        if device != "cpu" and (device_type != "cuda" or not (index or "0").isdecimal()):
            raise CouldNotCheck(f"The device is cpu, cuda or cuda:N, not {device!r}.")
        if device_type == "cuda":
            if not self.has_gpu or int(index or 0) >= torch.cuda.device_count():
                raise CouldNotCheck(f"--device {device} was requested, but PyTorch finds no such GPU.")
            torch.cuda.init()
        super().__init__(device)

    @property
    def has_gpu(self) -> bool:
        return torch.cuda.is_available()

    def to_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.copy(order="K")).to(self.device)

    def to_numpy(self, tensor: Any) -> np.ndarray:
        with torch._C.DisableTorchFunction():  # so that a tracer does not record this
            tensor = tensor.detach().to_dense()
            return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    def forward(
        self, function: Callable[..., Any], inputs: Sequence[np.ndarray], train: bool = True, grad: bool = True
    ) -> ForwardPass:
        leaves = [self.to_device(x).requires_grad_(grad) for x in inputs]
        with torch.set_grad_enabled(grad), ensure_ieee_float32(self.device):
            # An in-place change of a leaf raises; on a clone it can be reported as the cause.
            arguments = [leaf.clone() for leaf in leaves]
            y = get_first_output(function(*arguments))
        if not isinstance(y, torch.Tensor):
            raise TypeError(f"the port returned {type(y).__name__}, not a tensor")

        def backward(gy: np.ndarray) -> list[Any]:
            if y.requires_grad:
                with ensure_ieee_float32(self.device), torch.enable_grad():
                    _GradientSource.apply(y, torch.from_numpy(gy).to(self.device)).backward()
            return [None if leaf.grad is None else leaf.grad.numpy(force=True) for leaf in leaves]

        return ForwardPass([x.numpy(force=True) for x in arguments], y.numpy(force=True), backward)

    def create_generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(seed)

    def create_batch_norm(self, channels: int, eps: float) -> Any:
        return torch.nn.BatchNorm2d(channels, eps=eps)

    def clear_gradients(self, model: Any) -> None:
        model.zero_grad()

    def record_relu_masks(self, masks: list[np.ndarray]) -> contextlib.AbstractContextManager[Any]:
        def record_mask(function: Any, args: Any, kwargs: Any) -> Any:
            if getattr(function, "__name__", "") in ("relu", "relu_"):
                masks.append(args[0].numpy(force=True) > 0)
            return function(*args, **kwargs)

        return intercept_operators(record_mask)

    def _create_model_adapter(self, model: Any, target: Target, optimizer: Any, role: Role) -> ModelAdapter:
        return TorchModelAdapter(self, model, target, optimizer, role)

    def get_parameter(self, layer: Any, role: str) -> Any:
        return getattr(layer, role)

    def add_parameter(self, model: Any, name: str, array: np.ndarray) -> Any:
        parameter = torch.nn.Parameter(self.to_device(array))
        model.register_parameter(name, parameter)
        return parameter

    def create_optimizer(self, name: str, model: Any, weight_decay: float) -> Any:
        return getattr(self.mirror, name)(model.parameters(), weight_decay=weight_decay)

    def is_optimizer(self, value: Any) -> bool:
        return hasattr(value, "step")

    def apply_gradients(self, optimizer: Any) -> None:
        optimizer.step()

    def run_optimizer_step(self, model: Any, optimizer: Any, lr: float) -> None:
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()

    def get_optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        return _read_settings(getattr(optimizer, "param_groups", [{}])[0])

    def get_group_settings(self, optimizer: Any, group: int) -> dict[str, Any]:
        return apply_eta(_read_settings(optimizer.param_groups[group]))

    def scale_learning_rate(self, optimizer: Any, factor: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * factor

    def disable_clipping_eps(self, thresholds: list[float]) -> contextlib.AbstractContextManager[None]:
        return disable_clipping_eps(thresholds)


def _read_settings(group: dict[str, Any]) -> dict[str, Any]:
    settings = group | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    if torch.is_tensor(settings.get("lr")):
        settings["lr"] = settings["lr"].item()
    if decoupled_decay := settings.pop("decoupled_decay", 0):
        settings |= {"weight_decay": decoupled_decay, "decay is decoupled": True}
    return {name: value for name, value in settings.items() if isinstance(value, int | float | np.floating)}
