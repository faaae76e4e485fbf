"""PyTorch's part in building, saving and calling a network that contains a user's code."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

import torch_port as mirror
from cifar_runs.backends.torch.attributes import TorchObjects
from cifar_runs.user.code import Code

LAYER, LAYER_NAME, TENSOR, BATCH_NORMS = nn.Module, "torch.nn.Module", Tensor, _BatchNorm
OBJECTS = TorchObjects
PATCHABLE_NAMESPACES = (torch, Tensor, nn, nn.functional, nn.init, mirror)

_LAYOUT_DEPENDENT_CALL = re.compile(rb"\.\s*(view|view_as|as_strided|data_ptr|untyped_storage)\s*\(")

get_default_dtype, set_default_dtype = torch.get_default_dtype, torch.set_default_dtype


def seed_generator(seed: int, device: str) -> None:
    """`torch.manual_seed` also seeds every other type of device, which is too slow for each step."""
    torch.default_generator.manual_seed(seed)
    if device != "cpu":
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def preserve_generator_state() -> Iterator[None]:
    """Restore the states of PyTorch's global generators on exit."""
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        yield


def get_named_layers(model: nn.Module) -> dict[str, nn.Module]:
    return dict(model.named_modules())


def initialize_lazy_parameters(model: nn.Module, images: np.ndarray) -> None:
    """Layers such as `LazyLinear` create their parameters in the first call. The model is left in training mode."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        run_inference(model, as_input(images))
    model.train()


def prepare_method_layer(layer: nn.Module, code: Code) -> None:
    """The feature maps are channels-last in memory, where `view` fails. A layer that may call it gets contiguous ones.

    This is decided from the source text, since a random layer need not take every branch in the preflight.
    """
    if is_layout_dependent(code) and type(layer).forward is not mirror.MixLayer.forward:
        layer.register_forward_pre_hook(_make_inputs_contiguous)


def is_layout_dependent(code: Code) -> bool:
    """Whether the source calls anything that depends on a tensor's memory layout, such as `view`."""
    return any(_LAYOUT_DEPENDENT_CALL.search(source.content) for source in code.sources.values())


def register_attached_layers(network: nn.Module, layers: list[nn.Module]) -> None:
    """An attached layer is already a child of its module."""


def is_training(layer: nn.Module) -> bool:
    return layer.training


def compute_gradients(network: Any, images: Tensor, labels: Tensor) -> None:
    network.zero_grad()
    network.loss(images, labels)[0].backward()


def is_unused(layer: nn.Module) -> bool:
    """After `compute_gradients`, whether the layer has trainable parameters and none took part in the loss."""
    parameters = list(layer.parameters())
    return bool(parameters) and all(parameter.requires_grad and parameter.grad is None for parameter in parameters)


def get_unsaved_arrays(layer: nn.Module) -> dict[str, Tensor]:
    """The layer's own buffers that the mirror's `get_state` omits."""
    if type(layer) in (mirror.BatchNorm, mirror.ShiftOnlyBatchNorm):
        return {}
    unsaved = {*layer._non_persistent_buffers_set, "num_batches_tracked"}
    return {name: buffer for name, buffer in layer._buffers.items() if name in unsaved and buffer is not None}


def get_native_state(model: nn.Module) -> dict[str, np.ndarray]:
    """The model's complete `state_dict`. Tied weights become separate copies."""
    return {name: to_numpy(tensor) for name, tensor in model.state_dict().items()}


def set_native_state(model: nn.Module, state: dict[str, np.ndarray]) -> None:
    model.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()}, strict=True)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).copy()


def copy_into(tensor: Tensor, array: np.ndarray) -> None:
    tensor.detach().copy_(torch.tensor(array))


def as_input(array: np.ndarray, device: str = "cpu") -> Tensor:
    """A batch of images as a model takes it, on `device`."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(device)


def create_labels(count: int, device: str) -> Tensor:
    """Labels of class 0, for a pass whose loss does not matter."""
    return torch.zeros(count, dtype=torch.int64, device=device)


def set_contiguous_memory_format(network: Any) -> None:
    """Have the network pass contiguous images to its layers, which suits any code."""
    network._memory_format = torch.contiguous_format


def prepare_for_inference(network: Any) -> None:
    set_contiguous_memory_format(network.eval())


def run_inference(model: nn.Module, x: Tensor) -> np.ndarray:
    """The model's output at inference, in NumPy. The model is left in `eval` mode."""
    with torch.no_grad():
        y = model.eval()(x)
    return to_numpy(y) if isinstance(y, Tensor) else y


def _make_inputs_contiguous(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.contiguous() for x in inputs)
