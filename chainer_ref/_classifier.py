"""Finds the convolutions that compute a model's logits. They get no site by default."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import chainer
import chainer.links as L
import numpy as np
from chainer import FunctionNode, Variable

from chainer_ref._where import CONVOLUTIONS, get_named_links

# The functions that may lie between a classifier and the output, by label.
_OPERATOR_KINDS = {
    "pool": r"(Average|Max)Pooling(2|N)D|Mean|Sum|Max",
    "flatten": r"Flatten|Reshape|Squeeze|GetItem",
    "relu": r"(Leaky)?ReLU",
    "resize": r"ResizeImages|Unpooling(2|N)D",
    "other": r"Identity|Dropout|(Log)?Softmax|Sigmoid|Transpose|Cast|_ \+ _|_ [*/] [-+.\de]+",
}
_PROBE_SIZES = (32, 224, 227, 299)  # the image sizes of CIFAR and of the common ImageNet models


def find_classifiers(model: chainer.Link) -> set[chainer.Link]:
    """Return the convolutions whose output becomes the model's output with no further layer in between."""
    links = get_named_links(model)
    convolutions = [link for link in links.values() if isinstance(link, CONVOLUTIONS)]
    weighted_layers = [link for link in links.values() if link._params]
    if len(convolutions) < 2 or isinstance(weighted_layers[-1], L.Linear):
        return set()

    copied_links = get_named_links(copy.deepcopy(model))  # a call initialises weights and updates running statistics
    outputs = _run_probe(copied_links[""], convolutions[0])
    if outputs is None:  # fall back on the order of definition
        return {layer for layer in weighted_layers[-1:] if _is_likely_classifier(layer)}
    functions = _sort_functions(outputs)
    classifiers = set()
    for name, link in copied_links.items():
        if isinstance(link, CONVOLUTIONS):
            calls = [function for function in functions if any(node is link.W.node for node in function.inputs)]
            if calls and all(_is_classifier_call(link, call, functions) for call in calls):
                classifiers.add(links[name])
    return classifiers


def _run_probe(model: chainer.Link, first_convolution: Any) -> list[Variable] | None:
    """Return the outputs for a batch of zeros, or None if the model accepts none of `_PROBE_SIZES`.

    Chainer has no graph without data.
    """
    weight = first_convolution.W.array
    channels, spatial_rank, dtype = (3, 2, "f") if weight is None else (weight.shape[1], weight.ndim - 2, weight.dtype)
    rng_state = np.random.get_state()
    try:
        for size in _PROBE_SIZES if spatial_rank < 3 else _PROBE_SIZES[:1]:
            x = Variable(model.xp.zeros((2, channels, *[size] * spatial_rank), dtype))
            try:
                with chainer.using_config("train", True), chainer.force_backprop_mode(), np.errstate(all="ignore"):
                    return list(_iterate_variables(model(x)))
            except Exception:  # a model can reject an input with any exception
                continue
        return None
    finally:
        np.random.set_state(rng_state)


def _iterate_variables(value: object) -> Iterator[Variable]:
    if isinstance(value, Variable):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_variables(item)


def _sort_functions(outputs: list[Variable]) -> list[FunctionNode]:
    """Return the functions that `outputs` depend on, each after those that feed it."""
    functions: dict[int, FunctionNode] = {}
    pending = [output.creator_node for output in outputs]
    while pending:
        function = pending.pop()
        if function is not None and id(function) not in functions:
            functions[id(function)] = function
            pending += [node.creator_node for node in function.inputs]
    return sorted(functions.values(), key=lambda function: function.rank)


def _is_likely_classifier(layer: Any) -> bool:
    if not isinstance(layer, CONVOLUTIONS) or not _is_pointwise(layer):
        return False
    return layer.W.array is None or layer.W.shape[0] != layer.W.shape[1]


def _is_pointwise(convolution: Any) -> bool:
    kernel_size = convolution.ksize if convolution.W.array is None else convolution.W.shape[2:]
    return bool(np.all(np.equal(kernel_size, 1)))


def _is_classifier_call(convolution: chainer.Link, call: FunctionNode, functions: list[FunctionNode]) -> bool:
    kinds = _list_operators_to_output(call, functions)
    if kinds is None:
        return False
    is_pointwise = _is_pointwise(convolution)
    if "merge" in kinds:  # a segmentation head sums the logits of several scales; otherwise the sum is a residual one
        return is_pointwise and "relu" not in kinds and kinds[-1] == "resize"
    if "relu" in kinds:  # SqueezeNet and Network in Network pool rectified logits; otherwise a ReLU marks features
        return is_pointwise and kinds.count("relu") == 1 and "pool" in kinds[kinds.index("relu") :]
    return is_pointwise or "flatten" in kinds or "pool" in kinds


def _list_operators_to_output(call: FunctionNode, functions: list[FunctionNode]) -> list[str] | None:
    """Return the kinds of the functions that depend on `call`, in order.

    Return None if one of them is not in `_OPERATOR_KINDS`. The kind of a sum with another branch is "merge".
    """
    dependents, kinds = {id(call)}, []
    for function in functions:
        sources = {id(node.creator_node) for node in function.inputs}
        if dependents.isdisjoint(sources):
            continue
        kind = next((kind for kind, pattern in _OPERATOR_KINDS.items() if re.fullmatch(pattern, function.label)), None)
        if kind is None:
            return None
        dependents.add(id(function))
        kinds.append(kind if dependents.issuperset(sources) else "merge")
    return kinds
