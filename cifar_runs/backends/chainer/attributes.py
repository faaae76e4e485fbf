"""How an `AttributeTracker` reads and writes Chainer's objects."""

from typing import Any

import chainer_ref  # before Chainer, which needs it to import

# isort: split
import chainer
import numpy as np
from chainer.backends import cuda

from cifar_runs.user.payloads import FrameworkObjects, PayloadCodec, create_array, read_array

_LINK_INTERNALS = frozenset({*vars(chainer.Chain()), "_user_code"})


class ChainerObjects(FrameworkObjects):
    layer_type = chainer.Link

    def __init__(self, device: str) -> None:
        self.codecs = (PayloadCodec(chainer.Variable, _read_variable, _write_variable, lambda _: chainer.Variable()),)
        if device == "cpu":  # a run from a GPU may be opened here
            self.type_aliases = {"cupy.ndarray": np.ndarray}
        else:
            self.codecs += (PayloadCodec(cuda.ndarray, _read_gpu_array, _write_gpu_array, _create_gpu_array),)
        self.parameter_codec = PayloadCodec(chainer.Parameter, _is_update_enabled, _set_update_enabled)

    def get_named_parameters(self, network: chainer.Link) -> dict[str, Any]:
        return {path[1:].replace("/", "."): parameter for path, parameter in sorted(network.namedparams())}

    def get_layer_attributes(self, layer: chainer.Link, is_in_network: bool) -> dict[str, Any]:
        ignored = set(_LINK_INTERNALS)
        if not is_in_network and isinstance(layer, chainer.ChainList):
            ignored.remove("_children")
        if is_in_network and isinstance(layer, chainer.links.BatchNormalization):
            ignored |= {"avg_mean", "avg_var"}  # the mirror's `get_state` has them
        if isinstance(layer, chainer_ref.RandomLayer):
            ignored.add("source")
        return {name: value for name, value in vars(layer).items() if name not in ignored}


def _read_variable(variable: chainer.Variable) -> tuple[Any, ...]:
    return (variable.array,)


def _write_variable(variable: chainer.Variable, payload: tuple[Any, ...]) -> None:
    (variable.array,) = payload


def _read_gpu_array(array: Any) -> tuple[Any, ...]:
    return read_array(cuda.to_cpu(array))


def _create_gpu_array(payload: tuple[Any, ...]) -> Any:
    return cuda.to_gpu(create_array(payload))


def _write_gpu_array(array: Any, payload: tuple[Any, ...]) -> None:
    array[...] = _create_gpu_array(payload)


def _is_update_enabled(parameter: chainer.Parameter) -> bool:
    return parameter.update_rule is None or parameter.update_rule.enabled


def _set_update_enabled(parameter: chainer.Parameter, is_enabled: bool) -> None:
    if parameter.update_rule is not None:
        parameter.update_rule.enabled = is_enabled
