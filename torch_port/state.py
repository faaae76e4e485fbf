"""Reads and writes a model's state as NumPy arrays, under PyTorch's names in both frameworks."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from torch_port.layers import Layer
from torch_port.optimizers import NDAdam, NesterovAG

Arrays = dict[str, np.ndarray]


def place(model: Layer, dtype: str = "float32", device: str = "cpu") -> Layer:
    """Move a model to a device and a floating-point dtype, in place.

    Args:
        model: Any module.
        dtype: The dtype's name, such as "float32" or "float64".
        device: "cpu", "cuda" or "cuda:N".

    Returns:
        `model`.

    >>> get_state(place(Linear(3, 2), "float64"))["weight"].dtype
    dtype('float64')
    """
    return model.to(device, getattr(torch, dtype))


def get_state(model: Layer, optimizer: NesterovAG | NDAdam | None = None) -> Arrays:
    """Copy a model's parameters and running statistics.

    Args:
        model: Any module.
        optimizer: The model's optimiser, to include its state.

    Returns:
        NumPy arrays under PyTorch's names, in both frameworks. The optimiser's are named like `weight/v`.

    >>> sorted(get_state(Linear(3, 2)))
    ['bias', 'weight']
    """
    return {name: _copy_to_numpy(tensor) for name, tensor in _get_state_references(model, optimizer).items()}


def set_state(model: Layer, state: Mapping[str, np.ndarray], optimizer: NesterovAG | NDAdam | None = None) -> None:
    """Write a state into a model, in place. Unless all names and shapes match, nothing is written.

    Args:
        model: Any module.
        state: The result of `get_state`, in either framework.
        optimizer: The model's optimiser, if `state` includes an optimiser's state.

    >>> layer = Linear(2, 1)
    >>> set_state(layer, {"weight": np.array([[1.0, 2.0]]), "bias": np.array([0.5])})
    >>> layer(torch.ones(1, 2)).tolist()
    [[3.5]]
    """
    references = _get_state_references(model, optimizer)
    if references.keys() != state.keys():
        raise ValueError(f"the state and the model differ in {sorted(references.keys() ^ state.keys())}")
    for name, tensor in references.items():
        if tensor.shape != state[name].shape:
            raise ValueError(f"{name} has shape {state[name].shape}; the model's is {tuple(tensor.shape)}")
    for name, tensor in references.items():
        tensor.copy_(torch.tensor(state[name]))


def get_gradients(model: Layer) -> Arrays:
    """Copy a model's gradients, after a backward pass.

    Args:
        model: Any module.

    Returns:
        A NumPy array for each parameter that has a gradient, under the names of `get_state`.

    >>> layer = Linear(2, 1)
    >>> layer(torch.ones(3, 2)).sum().backward()
    >>> get_gradients(layer)["weight"].tolist()
    [[3.0, 3.0]]
    """
    return {name: _copy_to_numpy(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def _get_state_references(model: Layer, optimizer: NesterovAG | NDAdam | None) -> dict[str, Tensor]:
    references = {name: t for name, t in model.state_dict().items() if not name.endswith("num_batches_tracked")}
    if optimizer is not None:
        for name, p in model.named_parameters():
            references |= {f"{name}/{key}": tensor for key, tensor in optimizer._get_or_init_state(p).items()}
    return references


def _copy_to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:  # NumPy has no such dtype, and float32 holds each of its values exactly
        tensor = tensor.float()
    return tensor.numpy(force=True).copy()
