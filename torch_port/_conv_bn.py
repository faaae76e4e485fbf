"""Finds the layer sequences in a model's forward code to which NCMN-1 and NCMN-2 apply."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from torch_port._tracing import LINEAR_LAYERS, CallGraph, copy_for_tracing
from torch_port._where import get_named_modules

_RELU_TARGETS = (torch.relu, torch.relu_, nn.functional.relu, nn.functional.relu_, "relu", "relu_")


class LayerSequence(NamedTuple):
    layers: tuple[str, ...]  # the names of (conv, bn) or of (conv1, bn1, conv2, bn2)
    intermediates: tuple[str, ...]  # the names of the ReLU and Identity modules between them


def find_sequences(model: nn.Module, conv_count: int, is_explicit: bool) -> dict[str, LayerSequence]:
    """Return each conv-BN (`conv_count` = 1) or conv-BN-ReLU-conv-BN (2), keyed by the name of its first layer.

    Each layer of a sequence feeds only the next. Unless the user selected the sequences (`is_explicit`), tracing must
    reach every BatchNorm, so that none is skipped silently.
    """
    model = copy_for_tracing(model)
    names = {module: name for name, module in get_named_modules(model).items()}
    graphs = list(_trace_recursively(model))
    traced = {module for graph in graphs for module in graph.call_counts}
    untraced = [name for module, name in names.items() if isinstance(module, _BatchNorm) and module not in traced]
    if untraced and not is_explicit and not all(graph.is_complete for graph in graphs):
        raise ValueError(
            f"{type(model).__name__}'s forward cannot be traced as far as {untraced[0]!r}, so attach cannot determine "
            "its input. Select the first convolution of each sequence with `where`, or wrap the layers yourself."
        )
    sequences = {}
    for graph in graphs:
        for node in graph.nodes:
            if nodes := _match_sequence(graph, node, conv_count):
                layers = tuple(names[graph.modules[node]] for node in nodes)
                intermediates = _list_intermediates(graph, nodes)
                # The noisy pass would skip a site on one of those.
                if not any("mixfeat" in module._modules for module in intermediates):
                    sequences[layers[0]] = LayerSequence(layers, tuple(names[module] for module in intermediates))
    return sequences


def _trace_recursively(module: nn.Module) -> Iterator[CallGraph]:
    """Yield the graph of `module` and, if that is incomplete, the graphs of its children."""
    if any(isinstance(submodule, _BatchNorm) for submodule in module.modules() if submodule is not module):
        graph = CallGraph(module)
        yield graph
        if not graph.is_complete:
            for child in module.children():
                yield from _trace_recursively(child)


def _match_sequence(graph: CallGraph, conv: fx.Node | None, conv_count: int) -> list[fx.Node] | None:
    """Return the conv and BN nodes of the sequence that starts at `conv`, or None."""
    bn = _get_only_consumer(graph, conv)
    if conv is None or bn is None:
        return None
    if not (_is_only_call(graph, conv, LINEAR_LAYERS) and _is_only_call(graph, bn, _BatchNorm)):
        return None
    pair = [conv, bn]
    if conv_count == 1:
        return pair
    relu = _get_only_consumer(graph, bn)
    if relu is None or not _is_relu(graph, relu):
        return None
    remainder = _match_sequence(graph, _get_only_consumer(graph, relu), conv_count - 1)
    return None if remainder is None else pair + remainder


def _list_intermediates(graph: CallGraph, sequence: list[fx.Node]) -> list[nn.Module]:
    modules, node = [], sequence[0]
    while node is not sequence[-1]:
        (node,) = node.users
        if node in graph.modules and node not in sequence:
            modules.append(graph.modules[node])
    return modules


def _is_only_call(graph: CallGraph, node: fx.Node, module_type: object) -> bool:
    """Return whether `node` calls a module of `module_type` that no other node calls."""
    module = graph.modules.get(node)
    return module is not None and isinstance(module, module_type) and graph.call_counts[module] == 1  # type: ignore[arg-type]


def _is_relu(graph: CallGraph, node: fx.Node) -> bool:
    if node.op in ("call_function", "call_method"):
        return node.target in _RELU_TARGETS
    return type(graph.modules.get(node)) is nn.ReLU


def _get_only_consumer(graph: CallGraph, node: fx.Node | None) -> fx.Node | None:
    """Return the single user of the result of `node`, skipping `nn.Identity`, or None if there is not exactly one."""
    if node is None or len(node.users) != 1:
        return None
    (consumer,) = node.users
    return _get_only_consumer(graph, consumer) if isinstance(graph.modules.get(consumer), nn.Identity) else consumer
