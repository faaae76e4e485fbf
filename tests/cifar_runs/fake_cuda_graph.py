"""A fake of CUDA graphs on the CPU: it records a step's operators, and replays them on the same memory.

As in a real graph, no Python runs in a replay, so a number that Python supplied stays what it was. What CUDA forbids
during a capture, a synchronisation or a copy from the host, is an error here too.
"""

import contextlib
from unittest.mock import Mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = "cpu:0"  # not "cpu", so the trainer treats it as a GPU
aten = torch.ops.aten


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if _requires_host(operator, args):
            raise RuntimeError(f"{operator} is not permitted when a stream is capturing")
        inputs = _make_aliases((args, kwargs or {}))
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "aten" and not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, *inputs, _make_aliases(result)))
        return result

    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            with torch.no_grad():
                results = operator(*args, **kwargs)
            if not operator._schema.is_mutable:
                for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                    if isinstance(output, torch.Tensor):
                        output.copy_(result)


def _make_aliases(tree):
    """Return aliases of the tensors, which keep their current shapes after an in-place view operation."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def _requires_host(operator, args):
    if operator is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    synchronizing_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    return bool(synchronizing_tags) or operator is aten.lift_fresh.default


class _ForbidHostReads(TorchFunctionMode):
    """Rejects the methods that read a CPU tensor without dispatching an operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.Tensor.__array__):
            raise RuntimeError(f"{function.__name__} is not permitted when a stream is capturing")
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _capture_graph(graph, stream):
    with _ForbidHostReads(), graph:
        yield


def install_fake(monkeypatch):
    """Replace every part of `torch.cuda` that the trainer uses."""
    for name in ("set_device", "Stream", "current_stream", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", _capture_graph)
