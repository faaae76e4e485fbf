"""Checks of the tensors that have no counterpart, or that no call uses."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.records import TensorInfo
from parity_tests.comparison.codes import Reason, Title
from parity_tests.comparison.results import Result, Stage
from parity_tests.diagnosis.unpaired import UnpairedLayers
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.profile import ModelProfile

_ROLE_TITLES = {"running_var": Title.RUNNING_VARIANCE, "running_mean": Title.RUNNING_MEAN}


def find_pairing_blocker(pair: ModelPair) -> Result | None:
    """An unchecked result if tensors are unpaired in a way that would make any comparison meaningless."""
    reference_matrices, port_matrices = (
        [t for t in tensors if t.is_parameter and len(t.shape) > 1 and t.name in profile.used_tensors]
        for profile, tensors in pair.list_unpaired_tensors()
    )
    if reference_matrices and _count_elements(reference_matrices) == _count_elements(port_matrices):
        reference, port = ([f"{t.name} {t.shape}" for t in ts[:3]] for ts in (reference_matrices, port_matrices))
        return Result(Title.LAYOUT, "unchecked", reason=Reason.UNKNOWN_LAYOUT(reference=reference, port=port))
    reference_buffers, port_buffers = (
        [tensor for tensor in tensors if tensor.name in profile.random_buffers and _is_possibly_used(tensor, profile)]
        for profile, tensors in pair.list_unpaired_tensors()
    )
    # If only one model has spectral norm's u, the other lacks the normalisation, which a comparison shows.
    roles = {tensor.role for tensor in (*reference_buffers, *port_buffers)}
    if (reference_buffers and port_buffers) or roles not in (set(), {"u"}, {"u", "v"}):
        name = min(tensor.name for tensor in reference_buffers or port_buffers)
        return Result(name, "unchecked", reason=Reason.UNPAIRED_RANDOM_BUFFER)
    return None


def list_unused_parameters(
    pair: ModelPair, used_by_reference: Collection[str], used_by_port: Collection[str]
) -> Iterator[Result]:
    """A skipped result for each layer that no call used, and for each unused parameter of any other layer."""
    unpaired_reference, unpaired_port = (
        [tensor.name for tensor in tensors if tensor.is_trainable and tensor.name not in used]
        for (_, tensors), used in zip(pair.list_unpaired_tensors(), (used_by_reference, used_by_port), strict=True)
    )
    for model, names, code in (
        (pair.reference, [*unpaired_reference, *pair.reference.uninitialized_parameters], Title.UNUSED_IN_ONE_MODEL),
        (pair.port, [*unpaired_port, *pair.port.uninitialized_parameters], Title.UNUSED_IN_ONE_MODEL),
        (pair.port, pair.list_unused_pairs(used_by_reference, used_by_port), Title.UNUSED_IN_BOTH_MODELS),
    ):
        for name in dict.fromkeys(_get_display_name(model, name, names) for name in names):
            yield Result(code(name=name, framework=model.name), "skipped", reason=Reason.USED_BY_NO_CALL)


def check_unpaired_tensors(
    pair: ModelPair, used_by_reference: Collection[str], used_by_port: Collection[str], models_differ: bool
) -> Iterator[Result]:
    """A trainable tensor that is used explains a difference, or else is unchecked. A layer is reported once."""
    unpaired_layers, reported_layers = UnpairedLayers(pair, used_by_reference, used_by_port), set()
    weight_map = replace(pair.weight_map, layer_pairs=unpaired_layers.layer_pairs)
    for profile, tensors in reversed(pair.list_unpaired_tensors()):
        model = profile.model
        used_tensors = used_by_port if model.is_port else used_by_reference
        for tensor in (tensor for tensor in tensors if tensor.is_trainable and tensor.name in used_tensors):
            if model.is_port:
                counterpart = weight_map.layer_pairs.get(tensor.layer)
                port_layer = counterpart and tensor.layer
            else:
                counterpart = port_layer = weight_map.find_port_layer(tensor.layer)
            key = ("port", port_layer) if port_layer else (model.role, tensor.layer)
            if key in reported_layers:
                continue
            reported_layers.add(key)
            if port_layer:
                result = Result(weight_map.describe_layer(port_layer), "unchecked", stage=Stage.LAYER, layer=port_layer)
            else:
                result = Result(Title.ONLY_IN(name=tensor.layer, framework=model.name), "unchecked")
            reason = Reason.NO_COUNTERPART(name=tensor.name, shape=tensor.shape)
            if models_differ:
                cause = unpaired_layers.diagnose_tensor(tensor, model.is_port, counterpart)
                yield replace(result, status="differs", reason=reason, cause=cause)
            else:
                yield replace(result, reason=Reason.NO_OBSERVED_EFFECT(reason=reason))
        for tensor in tensors:
            if not tensor.is_trainable and not models_differ and profile.is_modified_by_calls(tensor.name):
                title = Title.ONLY_IN(name=tensor.name, framework=model.name)
                yield Result(title, "skipped", reason=Reason.EFFECTS_COMPARED)


def _is_possibly_used(tensor: TensorInfo, profile: ModelProfile) -> bool:
    """The use of a buffer is not always traced, so it counts as used unless its layer's parameters are all unused."""
    layer = profile.model.layers[tensor.layer]
    parameters = [other.name for other in layer.tensors.values() if other.is_parameter]
    return layer.kind == "other" or not profile.used_tensors.isdisjoint([tensor.name, *parameters])


def _get_display_name(model: ModelAdapter, name: str, listed_names: Collection[str]) -> str:
    """The name of the tensor's layer, if all of that layer's trainable tensors are in `listed_names`."""
    if name not in model.tensors:
        return name
    layer = model.layers[model.tensors[name].layer]
    is_whole_layer = all(tensor.name in listed_names for tensor in layer.tensors.values() if tensor.is_trainable)
    return layer.name if is_whole_layer and layer.name != type(model.model).__name__ else name


def _count_elements(tensors: list[TensorInfo]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)
