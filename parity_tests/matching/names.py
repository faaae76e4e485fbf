"""Pairing layers by name, which takes precedence over pairing by value."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.records import MATRIX_KINDS, LayerInfo, TensorInfo
from parity_tests.errors import CouldNotCheck

Layers = Mapping[str, LayerInfo]
_MAX_LISTED_LAYERS = 12


def get_main_tensor(layer: LayerInfo) -> TensorInfo:
    """The weight, or else the parameter with the most axes."""
    tensors = layer.tensors
    return tensors.get("weight") or max(tensors.values(), key=lambda tensor: (tensor.is_parameter, len(tensor.shape)))


def compute_signature(layer: LayerInfo) -> Hashable:
    """A key that corresponding layers share, even if one's weight is flattened or transposed."""
    shape = get_main_tensor(layer).shape
    if layer.kind in MATRIX_KINDS or sum(length > 1 for length in shape) > 1:
        row_count = math.prod(shape[: 2 if layer.kind == "depthwise" else 1])
        return tuple(sorted((row_count, math.prod(shape) // max(row_count, 1))))
    return "norm" if layer.kind == "norm" or len(layer.tensors) > 1 else "vector", math.prod(shape)


def match_layers_by_name(reference: ModelAdapter, port: ModelAdapter, user_pairs: Mapping[str, str]) -> dict[str, str]:
    """Map port layers to reference layers: by `user_pairs`, then by full name, then by a unique last component.

    Indices in a ChainList or Sequential are not used to pair layers. Numbered names are used only if both models have
    the same numbers, so l0, l1, l2 are not paired with l1, l2, l3.
    """
    reference_layers, port_layers = reference.layers, port.layers
    pairs = _parse_user_pairs(user_pairs, reference, port)
    for use_full_name in (True, False):
        reference_groups = _group_by_pattern(reference_layers, use_full_name)
        paired_reference_names = set(pairs.values())
        for pattern, port_group in _group_by_pattern(port_layers, use_full_name).items():
            if reference_groups[pattern].keys() != port_group.keys():
                continue
            for key, (port_name, *port_duplicates) in port_group.items():
                reference_name, *reference_duplicates = reference_groups[pattern][key]
                is_ambiguous = port_duplicates or reference_duplicates
                if is_ambiguous or port_name in pairs or reference_name in paired_reference_names:
                    continue
                if compute_signature(reference_layers[reference_name]) == compute_signature(port_layers[port_name]):
                    pairs[port_name] = reference_name
    return pairs


def _group_by_pattern(layers: Layers, use_full_name: bool) -> dict[str, dict[str, list[str]]]:
    """Group layer names by pattern ("conv#"), and then by key ("conv1"): the full name or its last component."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in layers:
        if not (last_component := name.rpartition(".")[2]).isdigit():
            key = name if use_full_name else last_component
            groups[re.sub(r"\d+", "#", key)][key].append(name)
    return groups


def _parse_user_pairs(user_pairs: Mapping[str, str], reference: ModelAdapter, port: ModelAdapter) -> dict[str, str]:
    """Validate `user_pairs` (reference path -> port name), and return them as port layer -> reference layer."""
    pairs = {port_name: path.strip("/").replace("/", ".") for path, port_name in user_pairs.items()}
    for model, names in ((reference, list(pairs.values())), (port, list(pairs))):
        layers = model.layers
        for name in names:
            if name not in layers:
                listing = ", ".join(list(layers)[:_MAX_LISTED_LAYERS])
                listing += ", ..." if len(layers) > _MAX_LISTED_LAYERS else ""
                raise CouldNotCheck(f"The {model.name} model has no layer {name!r} with parameters. It has {listing}.")
    if len(set(pairs.values())) < len(user_pairs):
        raise CouldNotCheck("A layer is named in two pairs.")
    return pairs
