"""How an `AttributeTracker` reads and writes PyTorch's objects."""

from typing import Any

import torch
from torch import Tensor, nn

import torch_port
from cifar_runs.user.payloads import FrameworkObjects, PayloadCodec

_MODULE_INTERNALS = frozenset({*vars(nn.Module()), "_flat_weight_refs", "_memory_format", "_user_code"})
_MODULE_STATE = frozenset({"_parameters", "_buffers", "_modules", "training"})


class TorchObjects(FrameworkObjects):
    layer_type = nn.Module
    namespace_types = tuple(
        cls
        for cls in vars(torch.distributions).values()
        if isinstance(cls, type) and issubclass(cls, torch.distributions.Distribution)
    )

    def __init__(self, device: str) -> None:
        self.device = device
        self.codecs = (
            PayloadCodec(Tensor, self._read_tensor, self._write_tensor, self._create_tensor),
            PayloadCodec(torch.Generator, _read_generator, _write_generator, lambda state: torch.Generator(state[0])),
        )
        self.parameter_codec = PayloadCodec(Tensor, lambda parameter: parameter.requires_grad, Tensor.requires_grad_)
        self.layer_codec = PayloadCodec(nn.Module, _read_buffer_types, self._write_buffer_types)

    def get_named_parameters(self, network: nn.Module) -> dict[str, Any]:
        return dict(network.named_parameters())

    def get_layer_attributes(self, layer: nn.Module, is_in_network: bool) -> dict[str, Any]:
        ignored = _MODULE_INTERNALS if is_in_network else _MODULE_INTERNALS - _MODULE_STATE
        if isinstance(layer, torch_port.RandomLayer):
            ignored |= {"source"}
        return {name: value for name, value in vars(layer).items() if name not in ignored}

    def get_hooks(self, layer: nn.Module) -> tuple[Any, ...]:
        hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
        return tuple(hook for hooks_by_id in hooks for hook in hooks_by_id.values())

    def is_opaque(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return False
        return nn.parameter.is_lazy(value) or value.layout != torch.strided or value.is_meta or value.is_quantized

    def encode_constant(self, value: Any) -> list[Any] | None:
        if isinstance(value, torch.Size):
            return ["size", list(value)]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value)]
        return ["device", self._is_on_host(value)] if isinstance(value, torch.device) else None

    def decode_constant(self, kind: str, content: Any) -> Any:
        if kind == "size":
            return torch.Size(content)
        return _parse_dtype(content) if kind == "dtype" else torch.device("cpu" if content else self.device)

    def _is_on_host(self, device: torch.device) -> bool:
        """Whether something is kept on the CPU although the network is not. All else follows the network's device."""
        return device.type == "cpu" and self.device != "cpu"

    def _read_tensor(self, tensor: Tensor) -> tuple[Any, ...]:
        """The strides are included, since the order of a reduction depends on them."""
        values = tensor.detach().resolve_conj().cpu().clone(memory_format=torch.contiguous_format)
        content = values.reshape(-1).view(torch.uint8).numpy().tobytes()
        strides, requires_grad = (
            torch.empty_like(tensor, device="meta").stride(),
            tensor.is_leaf and tensor.requires_grad,
        )
        return str(tensor.dtype), tuple(tensor.shape), strides, self._is_on_host(tensor.device), requires_grad, content

    def _create_tensor(self, payload: tuple[Any, ...]) -> Tensor:
        dtype_name, shape, strides, is_on_host, requires_grad, content = payload
        dtype = _parse_dtype(dtype_name)
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu" if is_on_host else self.device)
        if content:
            tensor.copy_(torch.frombuffer(bytearray(content), dtype=dtype).reshape(shape))
        return tensor.requires_grad_(requires_grad)

    def _write_tensor(self, tensor: Tensor, payload: tuple[Any, ...]) -> None:
        values = self._create_tensor(payload).detach()
        if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
            tensor.detach().copy_(values)
        else:
            tensor.data = values

    def _write_buffer_types(self, layer: nn.Module, payload: tuple[Any, ...]) -> None:
        """Create the buffers that training has added or resized. Their values are set with the rest of the state."""
        current, expected = dict(_read_buffer_types(layer)), dict(payload)
        for name in current.keys() - expected.keys():
            layer._buffers[name] = None
        for name, (dtype_name, shape, is_persistent) in payload:
            if current.get(name) != expected[name]:
                buffer = torch.zeros(shape, dtype=_parse_dtype(dtype_name), device=self.device)
                vars(layer).pop(name, None)
                layer.register_buffer(name, buffer, is_persistent)


def _read_buffer_types(layer: nn.Module) -> tuple[Any, ...]:
    return tuple(
        (name, (str(buffer.dtype), tuple(buffer.shape), name not in layer._non_persistent_buffers_set))
        for name, buffer in layer._buffers.items()
        if buffer is not None
    )


def _read_generator(generator: torch.Generator) -> tuple[str, bytes]:
    return generator.device.type, generator.get_state().numpy().tobytes()


def _write_generator(generator: torch.Generator, payload: tuple[str, bytes]) -> None:
    if generator.device.type != payload[0]:
        raise ValueError(f"the state of a generator on {payload[0]} cannot be restored on {generator.device.type}")
    generator.set_state(torch.frombuffer(bytearray(payload[1]), dtype=torch.uint8))


def _parse_dtype(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))
