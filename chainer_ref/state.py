"""Reads and writes a model's state as NumPy arrays, under PyTorch's names in both frameworks."""

from collections.abc import Mapping

import chainer
import numpy as np
from chainer.backends import cuda

from chainer_ref.draws import Array
from chainer_ref.layers import Layer
from chainer_ref.optimizers import NDAdam, NesterovAG

Arrays = dict[str, np.ndarray]

_PARAMETER_NAMES = {"W": "weight", "gamma": "weight", "b": "bias", "beta": "bias"}
_STATISTIC_NAMES = {"avg_mean": "running_mean", "avg_var": "running_var"}


def place(model: Layer, dtype: str = "float32", device: str = "cpu") -> Layer:
    """Move a model to a device and a floating-point dtype, in place.

    Args:
        model: Any link.
        dtype: The dtype's name, such as "float32" or "float64".
        device: "cpu", "cuda" or "cuda:N".

    Returns:
        `model`.

    >>> get_state(place(Linear(3, 2), "float64"))["weight"].dtype
    dtype('float64')
    """
    for param in model.params():
        param.cleargrad()
        param.array = param.array.astype(dtype)
    for link in model.links():
        if isinstance(link, chainer.links.BatchNormalization):
            link.avg_mean, link.avg_var = link.avg_mean.astype(dtype), link.avg_var.astype(dtype)
            link._highprec_dtype = np.dtype(dtype)  # 7.8.1 creates a fixed scale in this dtype
    if device == "cpu":
        return model.to_cpu()
    cuda.get_device_from_id(int(device.partition(":")[2] or 0)).use()
    return model.to_gpu()


def get_state(model: Layer, optimizer: NesterovAG | NDAdam | None = None) -> Arrays:
    """Copy a model's parameters and running statistics.

    Args:
        model: Any link.
        optimizer: The model's optimiser, to include its state.

    Returns:
        NumPy arrays under PyTorch's names, in both frameworks. The optimiser's are named like `weight/v`.

    >>> sorted(get_state(Linear(3, 2)))
    ['bias', 'weight']
    """
    return {name: cuda.to_cpu(array).copy() for name, array in _get_state_references(model, optimizer).items()}


def set_state(model: Layer, state: Mapping[str, np.ndarray], optimizer: NesterovAG | NDAdam | None = None) -> None:
    """Write a state into a model, in place. Unless all names and shapes match, nothing is written.

    Args:
        model: Any link.
        state: The result of `get_state`, in either framework.
        optimizer: The model's optimiser, if `state` includes an optimiser's state.

    >>> layer = Linear(2, 1)
    >>> set_state(layer, {"weight": np.array([[1.0, 2.0]]), "bias": np.array([0.5])})
    >>> layer(np.ones((1, 2), "f")).array.tolist()
    [[3.5]]
    """
    references = _get_state_references(model, optimizer)
    if references.keys() != state.keys():
        raise ValueError(f"the state and the model differ in {sorted(references.keys() ^ state.keys())}")
    for name, array in references.items():
        if array.shape != state[name].shape:
            raise ValueError(f"{name} has shape {state[name].shape}; the model's is {array.shape}")
    for name, array in references.items():
        array[...] = cuda.get_array_module(array).asarray(state[name])
    if isinstance(optimizer, NDAdam):
        for name, param in _get_named_parameters(model).items():
            param.update_rule.t = int(state[f"{name}/t"])


def get_gradients(model: Layer) -> Arrays:
    """Copy a model's gradients, after a backward pass.

    Args:
        model: Any link.

    Returns:
        A NumPy array for each parameter that has a gradient, under the names of `get_state`.

    >>> layer = Linear(2, 1)
    >>> layer.cleargrads()
    >>> F.sum(layer(np.ones((3, 2), "f"))).backward()
    >>> get_gradients(layer)["weight"].tolist()
    [[3.0, 3.0]]
    """
    return {name: cuda.to_cpu(p.grad).copy() for name, p in _get_named_parameters(model).items() if p.grad is not None}


def _to_torch_name(path: str, leaf_names: dict[str, str]) -> str:
    *links, leaf = filter(None, path.split("/"))
    return ".".join([*links, leaf_names.get(leaf, leaf)])


def _get_named_parameters(model: Layer) -> dict[str, chainer.Parameter]:
    return {_to_torch_name(path, _PARAMETER_NAMES): param for path, param in model.namedparams()}


def _get_state_references(model: Layer, optimizer: NesterovAG | NDAdam | None) -> dict[str, Array]:
    params = _get_named_parameters(model)
    references = {name: param.array for name, param in params.items()}
    for path, link in model.namedlinks():
        if isinstance(link, chainer.links.BatchNormalization):
            references |= {
                _to_torch_name(f"{path}/{leaf}", _STATISTIC_NAMES): getattr(link, leaf) for leaf in _STATISTIC_NAMES
            }
    if optimizer is not None:
        for name, param in params.items():
            rule = param.update_rule
            if rule.state is None:  # Chainer creates it at the first update
                rule._state = {}
                rule.init_state(param)
            references |= {f"{name}/{key}": array for key, array in rule.state.items()}
            if isinstance(optimizer, NDAdam):
                references[f"{name}/t"] = np.array(rule.t, rule.state["m"].dtype)
    return references
