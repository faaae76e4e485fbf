"""The tensors that a conversion cannot carry over or cannot check. Each is either refused or named in a message."""

from collections.abc import Iterable

from parity_tests.backends.base import ModelAdapter
from parity_tests.checkpoints.model_state import format_names
from parity_tests.checkpoints.readers import ConversionError
from parity_tests.scenarios.model.pair import ModelPair


def require_counterparts(pair: ModelPair) -> None:
    """Raise ConversionError if a call uses a trainable tensor that only one model has."""
    if names := [
        tensor.name
        for profile, tensors in pair.list_unpaired_tensors()
        for tensor in tensors
        if tensor.is_trainable and tensor.name in profile.used_tensors
    ]:
        raise ConversionError(
            f"The two models do not have the same tensors: {format_names(names)} cannot be paired. See --map."
        )


def describe_uncarried_tensors(pair: ModelPair, source: ModelAdapter, destination: ModelAdapter) -> list[str]:
    """Messages for the conversion of `source`'s checkpoint into `destination`'s."""
    if source is destination:
        return []
    weight_map, messages = pair.weight_map, []
    for profile, tensors in pair.list_unpaired_tensors():
        model = profile.model
        if names := [tensor.name for tensor in tensors if tensor.is_trainable]:
            effect = "they are not converted" if model is source else "they are written with their initial values"
            messages.append(f"Only the {model.name} model has {_join_names(names)}. No call uses them, and {effect}.")
        buffers = [tensor.name for tensor in tensors if not tensor.is_trainable]
        buffers += [vector.name for vector in weight_map.derived_vectors if model.is_port]
        if model is source and (names := [name for name in buffers if name not in profile.constants]):
            messages.append(f"The {destination.name} model has no counterpart of {_join_names(names)}: not converted.")
        if names := model.uninitialized_parameters:
            effect = "not converted" if model is source else "written as empty arrays"
            messages.append(f"No call gives a shape to the {model.name} model's {_join_names(names)}: {effect}.")
    if unused_pairs := [
        f"{weight_map.get_source_tensor(name).name} and {name}"
        for name in pair.list_unused_pairs(pair.reference_profile.used_tensors, pair.port_profile.used_tensors)
    ]:
        messages.append(
            f"No call uses these tensors, so they are paired by name or shape alone: {'; '.join(unused_pairs)}."
        )
    return messages


def _join_names(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
