"""Faults that are detectable only on a whole model. A cause matches if the models agree once it is compensated."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from parity_tests.backends.records import GraphNode
from parity_tests.diagnosis.registry import KnownCause, MessageFields, register_cause
from parity_tests.matching.layouts import reorder_lstm_gates
from parity_tests.matching.weight_map import MapEntry, WeightMap

CAUSES: list[KnownCause] = []


@dataclass
class ModelEvidence:
    weight_map: WeightMap
    nodes: list[GraphNode]  # the reference's operations outside its layers
    is_gradient_fault: bool  # the outputs agree
    is_agreeing_map: Callable[[WeightMap], bool]  # reruns both models with the given weight map


def _match_patched_reference(evidence: ModelEvidence, patch_name: str) -> MessageFields:
    """Match if the models agree under one of the patches in `chainer_operators`."""
    from parity_tests.backends.patching import chainer_operators  # Chainer is optional

    with getattr(chainer_operators, patch_name)():
        return {} if evidence.is_agreeing_map(evidence.weight_map) else None


@register_cause(
    CAUSES,
    "pad's backward",
    "the reference is at fault: the backward of Chainer's F.pad only crops, so the copied border gets no gradient. "
    "With that corrected, the two agree here",
    reference="Chainer",
)
def _match_pad_backward(evidence: ModelEvidence) -> MessageFields:
    return _match_patched_reference(evidence, "patch_pad_gradient") if evidence.is_gradient_fault else None


@register_cause(
    CAUSES,
    "LayerNorm's backward",
    "the reference is at fault: Chainer 4.4.0's layer_normalization omits eps from its backward. With that "
    "corrected, the two agree here",
    reference="Chainer",
)
def _match_layer_norm_backward(evidence: ModelEvidence) -> MessageFields:
    if not evidence.is_gradient_fault:
        return None
    return _match_patched_reference(evidence, "patch_layer_normalization_gradient")


@register_cause(
    CAUSES,
    "gate order",
    "the gate order differs: the port reads four blocks (i, f, g, o), and Chainer's LSTM interleaves (a, i, f, o)",
)
def _match_gate_order(evidence: ModelEvidence) -> MessageFields:
    gate_widths = {node.parents[1].value.shape[1] for node in evidence.nodes if node.name == "lstm"}
    entries = dict(evidence.weight_map.entries)
    for name, entry in entries.items():
        shape = evidence.weight_map.port_tensors[name].shape
        if shape and shape[0] in gate_widths:
            entries[name] = _add_gate_reordering(entry)
    return {} if gate_widths and evidence.is_agreeing_map(replace(evidence.weight_map, entries=entries)) else None


def _add_gate_reordering(entry: MapEntry) -> MapEntry:
    return entry._replace(transform=lambda *arrays: reorder_lstm_gates(entry.transform(*arrays)))


@register_cause(
    CAUSES,
    "the GRU's reset",
    "the port's GRU applies the reset gate after the product with U; Chainer's GRU link applies it before "
    "(NStepGRU applies it after)",
    reference="Chainer",
)
def _match_gru_reset_order(evidence: ModelEvidence) -> MessageFields:
    if not any(name.endswith("U_r/W") for name in evidence.weight_map.reference_tensors):
        return None
    return _match_patched_reference(evidence, "patch_gru_reset_gate")
