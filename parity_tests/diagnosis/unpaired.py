"""The cause of a trainable tensor that has no counterpart. It is read from the two models' shapes."""

from collections.abc import Collection, Iterable

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.records import LayerInfo, TensorInfo
from parity_tests.comparison.codes import Cause, Title
from parity_tests.comparison.messages import Text
from parity_tests.scenarios.model.pair import ModelPair

_LAYER_KIND_TITLES = {"conv": Title.CONVOLUTION, "linear": Title.LINEAR_LAYER, "norm": Title.BATCH_NORM}


class UnpairedLayers:
    """The layers that are used but have no counterpart, in order of use.

    Attributes:
        layer_pairs: The weight map's pairs of whole layers. If both models have equally many unpaired layers of one
            kind, these are added in order: their shapes differ, or matching would have paired them.
    """

    def __init__(self, pair: ModelPair, used_by_reference: Iterable[str], used_by_port: Iterable[str]) -> None:
        """The names of the used tensors are in order of first use."""
        weight_map, self._pair = pair.weight_map, pair
        self.layer_pairs = {
            port: reference for port, reference in weight_map.layer_pairs.items() if reference in pair.reference.layers
        }
        self._layers = {
            "reference": _list_layers(
                pair.reference, used_by_reference, weight_map.unpaired_reference_tensors, self.layer_pairs.values()
            ),
            "port": _list_layers(pair.port, used_by_port, weight_map.unpaired_port_tensors, self.layer_pairs),
        }
        for kind in {layer.kind for layer in self._layers["port"]} - {"other"}:
            port_names, reference_names = (
                [layer.name for layer in self._layers[role] if layer.kind == kind] for role in ("port", "reference")
            )
            if len(port_names) == len(reference_names):
                self.layer_pairs |= zip(port_names, reference_names, strict=True)

    def diagnose_tensor(self, tensor: TensorInfo, is_port: bool, counterpart: str | None) -> Text | None:
        """`counterpart` is the other model's layer that is paired with the tensor's."""
        model, other = (self._pair.port, self._pair.reference)[:: 1 if is_port else -1]
        if counterpart is None:
            kind = model.layers[tensor.layer].kind
            if any(layer.kind in (kind, "other") or kind == "other" for layer in self._layers[other.role]):
                return None  # one of those may be the counterpart
            return Cause.NO_SUCH_LAYER(role=other.role, kind=_LAYER_KIND_TITLES.get(kind, Title.LAYER))
        other_tensors = other.layers[counterpart].tensors
        if (other_tensor := other_tensors.get(tensor.role)) is None:
            return (Cause.EXTRA_TENSOR if is_port else Cause.MISSING_TENSOR)(role=tensor.role)
        if other_tensor.shape == tensor.shape or len(other_tensor.shape) != len(tensor.shape):
            return None
        code = Cause.KERNEL_SIZE if other_tensor.shape[:2] == tensor.shape[:2] else Cause.CHANNEL_COUNT
        return code(shape=other_tensor.shape)


def _list_layers(
    model: ModelAdapter, used_names: Iterable[str], unpaired: Iterable[TensorInfo], paired_layers: Collection[str]
) -> list[LayerInfo]:
    layer_by_tensor = {tensor.name: tensor.layer for tensor in unpaired if tensor.is_trainable}
    names = dict.fromkeys(layer_by_tensor[name] for name in used_names if name in layer_by_tensor)
    return [model.layers[name] for name in names if name not in paired_layers]
