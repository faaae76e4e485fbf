"""The operators that can be deferred. Each method returns None for a call that must run through PyTorch."""

import weakref
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from cifar_runs.fused import coverage
from cifar_runs.fused.chains import Chain, FeatureMaps
from cifar_runs.fused.deferred_tensor import DeferredTensor, DeferredValue, ExecutionModes
from cifar_runs.fused.unit import KernelBackend
from torch_port import MixLayer


class DeferredOperators:
    """Builds the deferred values of one forward pass on `images`.

    On a tensor that PyTorch holds, only a convolution or a BatchNorm starts a chain. PyTorch's versions save their
    input for the backward pass as a unit does, so the same in-place changes stay legal.
    """

    def __init__(self, backend: KernelBackend, images: Tensor, fuses_all_sizes: bool) -> None:
        self.backend, self.fuses_all_sizes = backend, fuses_all_sizes
        self.device, self.device_type, self.parameter_dtype = images.device, images.device.type, images.dtype
        self.autocast_dtype = ExecutionModes.get_current(self.device_type).autocast_dtype
        self.dtype = self.autocast_dtype or images.dtype
        self._references: list[weakref.ref[DeferredValue]] = []

    def list_deferred_values(self) -> list[DeferredValue]:
        """Return the values that the model still refers to and that are not materialised, oldest first."""
        values = [value for reference in self._references if (value := reference()) and value.tensor is None]
        self._references = [weakref.ref(value) for value in values]
        return values

    def record_convolution(
        self, x: Tensor, weight: Any = None, bias: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor | None:
        if not self._is_dense_tensor(weight, self.parameter_dtype):
            return None
        stride = coverage.get_supported_stride(x, weight, bias, *args, **kwargs)
        if stride is None or not self._are_channel_vectors(len(weight), bias):
            return None
        if not (self.fuses_all_sizes or coverage.is_faster_convolution(x, weight, stride, type(x) is DeferredTensor)):
            return None
        source = self._get_operand(x, self.dtype, self.parameter_dtype)
        if source is None:
            return None
        chain = source.chain if source.chain.unit.filters is None else source.flush_chain()
        is_centre_only = x.shape[2:] == (1, 1) and weight.shape[2] == 3  # the other taps read only padding
        return self._create_tensor(
            chain.append_filters(weight[:, :, 1:2, 1:2] if is_centre_only else weight, stride),
            None if bias is None else bias.view(1, -1, 1, 1),
            source.is_channels_last or _is_channels_last(weight),
            source.modes,
        )

    def record_batch_norm(
        self,
        x: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        """The statistics are computed and the running ones updated at once, even if the result is never used."""
        tracks_statistics = running_mean is not None
        if tracks_statistics != (running_var is not None) or not (training or tracks_statistics) or not eps > 0:
            return None
        source = self._get_operand(x, self.dtype)
        if source is None or not self._are_channel_vectors(x.shape[1], running_mean, running_var, weight, bias):
            return None
        if source.tensor is not None and not (
            self.fuses_all_sizes or (source.is_channels_last and coverage.is_faster_norm(x))
        ):
            return None
        if weight is None or bias is None or not tracks_statistics:
            ones = torch.ones(x.shape[1], dtype=self.parameter_dtype, device=self.device)
            weight, bias = ones if weight is None else weight, torch.zeros_like(ones) if bias is None else bias
            if not tracks_statistics:
                running_mean = running_var = ones
        if not training:  # a backend may read them only when the unit is computed
            running_mean, running_var = running_mean.clone(), running_var.clone()
        bn = SimpleNamespace(running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
        vars(bn).update(training=bool(training), momentum=float(momentum), eps=float(eps))
        chain = source.flush_chain().append_norm(bn, update=tracks_statistics)
        return self._create_tensor(chain, None, source.is_channels_last, source.modes)

    def record_relu(self, x: Tensor, inplace: bool = False) -> Tensor | None:
        source = self._get_private_value(x)
        if source is None:
            return None
        if source.chain.unit.filters is not None or source.chain.unit.mixing is not None:
            source.flush_chain()
        if inplace:
            source.chain, source.needs_copy = source.chain.append_relu(), False
            return x
        source.has_consumers, source.needs_copy = True, source.needs_copy or source.chain.is_empty
        return self._create_tensor(source.chain.append_relu(), None, source.is_channels_last, source.modes)

    def record_mixing(self, x: Tensor, layer: MixLayer) -> Tensor | None:
        """The layer draws at once, so the order of the draws is that of the model's code."""
        source = self._get_private_value(x)
        if source is None:
            return None
        a, b, permutation = layer.draw(x)
        has_kernel_dtypes = a.dtype == b.dtype == self.parameter_dtype and permutation.dtype == torch.int64
        if not has_kernel_dtypes or a.requires_grad or b.requires_grad:
            return layer.perturb(source.compute_deferred_tensor(), a, b, permutation)
        chain = source.chain if source.chain.unit.mixing is None else source.flush_chain()
        source.has_consumers, source.needs_copy = True, source.needs_copy or chain.is_empty
        bias = None if source.bias is None else source.bias * (1 + a + b).view(-1, 1, 1, 1)
        return self._create_tensor(chain.append_mixing(a, b, permutation), bias, source.is_channels_last, source.modes)

    def record_addition(self, x: Tensor, other: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
        result = None if args or kwargs else self._compute_addition(x, other)
        return (
            None if result is None else self._create_tensor(result.chain, None, result.is_channels_last, result.modes)
        )

    def record_addition_inplace(self, x: Tensor, other: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
        target = self._get_private_value(x)
        result = None if target is None or args or kwargs else self._compute_addition(x, other)
        if target is None or result is None:
            return None
        target.chain, target.bias, target.needs_copy = result.chain, None, False
        return x

    def _compute_addition(self, x: Any, other: Any) -> DeferredValue | None:
        """One operand's unit adds the other as its residual."""
        first, second = self._get_operand(x, self.dtype), self._get_operand(other, self.dtype)
        if first is None or second is None or x.shape != other.shape:
            return None
        if first.tensor is not None and second.tensor is not None:
            return None
        branch, shortcut = sorted((first, second), key=_get_pending_operations, reverse=True)
        branch_input, maps = branch.chain.input, None
        aliases = branch_input.tensor, branch_input.relu_input
        if branch.bias is None and not branch.chain.is_empty:
            maps = branch.chain.add_rectified_residual(shortcut.chain)
        if maps is None:
            residual = shortcut.flush_chain().input  # this empties the branch's chain too, if the value is the same
            is_computed = branch.chain.is_empty
            maps = (
                FeatureMaps(branch.chain.input.tensor + residual.tensor)
                if is_computed
                else branch.compute_sum(residual)
            )
        # The model may discard the sum. A later consumer of this unit's alias would add the shortcut to the graph.
        branch_input.tensor, branch_input.relu_input = aliases
        return DeferredValue(branch.chain.start_from(maps), None, first.is_channels_last, first.modes)

    def _get_private_value(self, x: Any) -> DeferredValue | None:
        """Return the value of `x` if it is not materialised, and was created under the current modes."""
        if type(x) is not DeferredTensor:
            return None
        value = x.deferred_value
        return value if value.tensor is None and value.modes == ExecutionModes.get_current(self.device_type) else None

    def _get_operand(self, x: Any, *dtypes: torch.dtype) -> DeferredValue | None:
        """Return `x` as a value that a chain can start from, or None if the kernels cannot read it."""
        if (value := self._get_private_value(x)) is not None:
            value.has_consumers = True
            return value
        if type(x) is DeferredTensor:
            x = x.deferred_value.compute_deferred_tensor()
        modes = ExecutionModes.get_current(self.device_type)
        if modes.autocast_dtype != self.autocast_dtype or torch._C._are_functorch_transforms_active():
            return None
        if not self._is_dense_tensor(x, *dtypes) or x.ndim != 4 or not x.numel():
            return None
        value = DeferredValue(Chain(self.backend, FeatureMaps(x)), None, _is_channels_last(x), modes)
        value.tensor = x
        return value

    def _create_tensor(
        self, chain: Chain, bias: Tensor | None, is_channels_last: bool, modes: ExecutionModes
    ) -> Tensor:
        value = DeferredValue(chain, bias, is_channels_last, modes)
        self._references.append(weakref.ref(value))
        return DeferredTensor(value, self.dtype, self.device)

    def _is_dense_tensor(self, x: Any, *dtypes: torch.dtype) -> bool:
        is_dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        return is_dense and x.dtype in dtypes and x.device == self.device

    def _are_channel_vectors(self, channels: int, *vectors: Any) -> bool:
        """Return whether each of `vectors` is None or has one contiguous parameter for each channel."""
        return all(
            self._is_dense_tensor(vector, self.parameter_dtype)
            and vector.shape == (channels,)
            and vector.stride(0) == 1
            for vector in vectors
            if vector is not None
        )


def _get_pending_operations(value: DeferredValue) -> tuple[bool, ...]:
    unit = value.chain.unit
    return unit.filters is not None, unit.norm is not None, not value.chain.is_empty


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) < x.stride(3)
