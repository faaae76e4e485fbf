"""Symbolic tracing of a user's model, without side effects on the model or on the global generators."""

import contextlib
import copy
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from torch_port._where import CONVOLUTIONS
from torch_port.draws import RandomLayer

LINEAR_LAYERS = CONVOLUTIONS | nn.Linear


def copy_for_tracing(model: nn.Module) -> nn.Module:
    """Return a copy in training mode, because tracing runs the model's code, which may set attributes."""
    # The tracer replaces parameters with proxies, so they can be shared. A process group cannot be copied.
    process_groups = [getattr(module, "process_group", None) for module in model.modules()]
    memo = {id(value): value for value in (*model.parameters(), *process_groups)}
    with _CopyAnyTensor():
        return copy.deepcopy(model, memo).train()


class _CopyAnyTensor(TorchFunctionMode):
    """Lets `deepcopy` pass lazy buffers, and the non-leaf weights that pruning and `weight_norm` compute."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__:
            tensor = args[0]
            return tensor if nn.parameter.is_lazy(tensor) else tensor.detach().clone()
        return function(*args, **(kwargs or {}))


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        is_known_layer = isinstance(module, LINEAR_LAYERS | _BatchNorm | RandomLayer)
        return is_known_layer or super().is_leaf_module(module, name)


class CallGraph:
    """The calls that `root` makes, up to the first one that cannot be traced without data."""

    def __init__(self, root: nn.Module) -> None:
        tracer = _Tracer()
        tracer.graph = fx.Graph()
        try:
            with _preserve_global_rngs():
                tracer.trace(root)
            self.is_complete = True
        except Exception:  # code that inspects its tensors can raise any exception on a proxy
            self.is_complete = False
        self.nodes = list(tracer.graph.nodes)
        self.modules = {node: root.get_submodule(str(node.target)) for node in self.nodes if node.op == "call_module"}
        self.call_counts = Counter(self.modules.values())


@contextlib.contextmanager
def _preserve_global_rngs() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
