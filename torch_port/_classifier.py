"""Finds the convolutions that compute a model's logits. They get no site by default."""

import re

from torch import fx, nn

from torch_port._tracing import CallGraph, copy_for_tracing
from torch_port._where import CONVOLUTIONS, get_named_modules

# The operators that may lie between a classifier and the output, by lower-case name without underscores.
_OPERATOR_KINDS = {
    "pool": r"(adaptive)?(avg|max)pool\dd|mean|sum|amax",
    "flatten": r"flatten|view|reshape|squeeze|getitem",
    "relu": r"(leaky)?relu",
    "resize": r"interpolate|upsample\w*",
    "other": r"identity|(feature)?(alpha)?dropout(\dd)?|(log)?softmax(2d)?|sigmoid"
    r"|permute|transpose|contiguous|float|add|mul|truediv",
}


def find_classifiers(model: nn.Module) -> set[nn.Module]:
    """Return the convolutions whose output becomes the model's output with no further layer in between."""
    modules = get_named_modules(model)
    convolutions = [module for module in modules.values() if isinstance(module, CONVOLUTIONS)]
    weighted_layers = [
        module
        for name, module in modules.items()
        if "parametrizations" not in name.split(".") and (module._parameters or isinstance(module, CONVOLUTIONS))
    ]
    if len(convolutions) < 2 or isinstance(weighted_layers[-1], nn.Linear):
        return set()

    copied_modules = get_named_modules(copy_for_tracing(model))
    graph = CallGraph(copied_modules[""])
    if not graph.is_complete:  # fall back on the order of definition
        return {layer for layer in weighted_layers[-1:] if _is_likely_classifier(layer)}
    calls = [node for node, module in graph.modules.items() if isinstance(module, CONVOLUTIONS)]
    hidden_layers = {graph.modules[node] for node in calls if not _is_classifier_call(graph, node)}
    classifiers = {graph.modules[node] for node in calls} - hidden_layers
    return {modules[name] for name, module in copied_modules.items() if module in classifiers}


def _is_likely_classifier(layer: nn.Module) -> bool:
    return isinstance(layer, CONVOLUTIONS) and _is_pointwise(layer) and layer.in_channels != layer.out_channels


def _is_pointwise(convolution: nn.Module) -> bool:
    return set(convolution.kernel_size) == {1}  # type: ignore[arg-type]


def _is_classifier_call(graph: CallGraph, convolution: fx.Node) -> bool:
    kinds = _list_operators_to_output(graph, convolution)
    if kinds is None:
        return False
    is_pointwise = _is_pointwise(graph.modules[convolution])
    if "merge" in kinds:  # a segmentation head sums the logits of several scales; otherwise the sum is a residual one
        return is_pointwise and "relu" not in kinds and kinds[-1] == "resize"
    if "relu" in kinds:  # SqueezeNet and Network in Network pool rectified logits; otherwise a ReLU marks features
        return is_pointwise and kinds.count("relu") == 1 and "pool" in kinds[kinds.index("relu") :]
    return is_pointwise or "flatten" in kinds or "pool" in kinds


def _list_operators_to_output(graph: CallGraph, convolution: fx.Node) -> list[str] | None:
    """Return the kinds of the operators that depend on `convolution`, in order.

    Return None if one of them is not in `_OPERATOR_KINDS`, or if none leads to the output. The kind of a sum
    with another branch is "merge".
    """
    dependents = {convolution}
    kinds: list[str] = []
    for node in graph.nodes:
        if dependents.isdisjoint(node.all_input_nodes) or _is_metadata_access(node):
            continue
        if node.op == "output":
            return kinds
        name = _get_operator_name(graph, node)
        kind = next((kind for kind, pattern in _OPERATOR_KINDS.items() if re.fullmatch(pattern, name)), None)
        merges_branch = name == "add" and not dependents.issuperset(node.all_input_nodes)
        is_gate = name in ("mul", "truediv") and len(node.all_input_nodes) > 1
        if kind is None or is_gate:
            return None
        dependents.add(node)
        kinds.append("merge" if merges_branch else kind)
    return None


def _is_metadata_access(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return node.op == "call_method" and node.target in ("size", "dim")


def _get_operator_name(graph: CallGraph, node: fx.Node) -> str:
    operator = type(graph.modules[node]) if node in graph.modules else node.target
    return str(getattr(operator, "__name__", operator)).lower().replace("_", "")
