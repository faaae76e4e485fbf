"""A tensor whose value is computed only when an operator outside the fused units needs it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cifar_runs.fused.chains import Chain, FeatureMaps

# These read only what a `DeferredTensor` knows without its value.
METADATA_FUNCTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "layout", "is_nested")]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point]
)


class UnsupportedOperationError(RuntimeError):
    """The model does something that fused units cannot reproduce."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"the fused kernels do not support {operation}; use --kernels torch")


class ExecutionModes(NamedTuple):
    """The thread-local settings that affect an operator's result."""

    is_grad_enabled: bool
    is_inference_mode: bool
    autocast_dtype: torch.dtype | None
    device_type: str

    @classmethod
    def get_current(cls, device_type: str) -> "ExecutionModes":
        autocast_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_dtype, device_type)

    def run_function[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` under these settings."""
        if self == self.get_current(self.device_type):
            return function()
        with self._apply_modes():
            return function()

    @contextlib.contextmanager
    def _apply_modes(self) -> Iterator[None]:
        with (
            torch.inference_mode(self.is_inference_mode),
            torch.set_grad_enabled(self.is_grad_enabled),
            torch.autocast(self.device_type, self.autocast_dtype, self.autocast_dtype is not None, cache_enabled=False),
        ):
            yield


class DeferredValue:
    """The result of `chain` plus `bias`. It is private to the fused units until it is materialised.

    Attributes:
        bias: (1, C, 1, 1) or (N, C, 1, 1): a convolution's bias, with any mixing applied to it.
        is_channels_last: The memory format that PyTorch's own operators would have given the value.
        has_consumers: Whether another value was derived from it.
        needs_copy: Whether a unit saves it for the backward pass where PyTorch would not. In-place operators are then
            allowed on it, so PyTorch gets a copy.
        tensor: The materialised value, which PyTorch may have changed in place since.
    """

    def __init__(self, chain: Chain, bias: Tensor | None, is_channels_last: bool, modes: ExecutionModes) -> None:
        self.chain, self.bias, self.is_channels_last, self.modes = chain, bias, is_channels_last, modes
        self.has_consumers = self.needs_copy = False
        self.tensor: Tensor | None = None

    def list_inputs(self) -> list[Tensor]:
        """Return the tensors that are still to be read, and that the model can reach."""
        if self.chain.is_empty:
            return []
        unit = self.chain.unit
        parameters = () if unit.norm is None else (unit.norm.weight, unit.norm.bias)
        inputs = self.chain.input.tensor, unit.filters, self.bias, *parameters
        return [tensor for tensor in inputs if tensor is not None]

    def compute_sum(self, residual: FeatureMaps | None) -> FeatureMaps:
        """Return the value plus `residual`."""
        if self.bias is not None:
            bias = self.bias.expand(self.chain.output_shape)
            residual = FeatureMaps(bias if residual is None else residual.tensor + bias)
        return self.chain.compute_output(residual)

    def flush_chain(self) -> Chain:
        """Compute the value, and return an empty chain on it."""
        if not self.chain.is_empty:
            self.chain = self.chain.start_from(self.modes.run_function(lambda: self.compute_sum(None)))
            self.bias = None
        return self.chain

    def compute_deferred_tensor(self) -> Tensor:
        if self.tensor is None:
            tensor = self.flush_chain().input.original_tensor
            memory_format = torch.channels_last if self.is_channels_last else torch.contiguous_format
            convert = tensor.clone if self.needs_copy else tensor.contiguous
            self.tensor = self.modes.run_function(lambda: convert(memory_format=memory_format))
        return self.tensor


class DeferredTensor(Tensor):
    """What the model's code sees in place of a `DeferredValue`. It has no storage."""

    deferred_value: DeferredValue

    @staticmethod
    def __new__(cls: Any, value: DeferredValue, dtype: torch.dtype, device: torch.device) -> Any:
        tensor = Tensor._make_wrapper_subclass(cls, value.chain.output_shape, dtype=dtype, device=device)
        tensor.deferred_value = value
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only a tensor that the model keeps after its forward pass gets here. By then it is materialised."""
        return function(*compute_deferred_arguments(args, []), **compute_deferred_arguments(kwargs or {}, []))

    @classmethod
    def __torch_dispatch__(cls, function: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise UnsupportedOperationError(f"calling {function} from native code")


def compute_deferred_arguments(argument: Any, tensors: list[Tensor]) -> Any:
    """Return `argument`, which may be a nested container, without deferred tensors. Append its tensors to `tensors`."""
    if isinstance(argument, Tensor):
        tensors.append(
            argument.deferred_value.compute_deferred_tensor() if type(argument) is DeferredTensor else argument
        )
        return tensors[-1]
    if type(argument) in (tuple, list):
        return type(argument)([compute_deferred_arguments(item, tensors) for item in argument])
    if type(argument) is dict:
        return {key: compute_deferred_arguments(item, tensors) for key, item in argument.items()}
    return argument
