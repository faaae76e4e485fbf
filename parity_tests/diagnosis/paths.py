"""Faults in the operations between two layers.

Each candidate is injected into the reference's recorded graph, and matches if the graph then gives the port's values.
Equal values at the end can be a coincidence of symmetry or saturation. So a candidate must also fail with noise added,
and an operation of the port must have given, in the port, the result that it gives in the injection.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from parity_tests.backends.records import GraphNode
from parity_tests.comparison.alignment import find_exact_layout
from parity_tests.diagnosis.pooling import describe_difference, find_equivalent_poolings
from parity_tests.diagnosis.registry import (
    KnownCause,
    MessageFields,
    find_setting_mismatch,
    is_prediction_confirmed,
    is_reportable_factor,
    register_cause,
)

CAUSES: list[KnownCause] = []
_MAX_NODES = 40  # only this many nodes, counted from the end of a path, are searched
_CAST_OPS = ("cast", "double", "to")
_VIEW_OPS = ("reshape", "view", "flatten", "contiguous", "clone", "identity", "broadcast_to", "detach", *_CAST_OPS)
# The frameworks name these differently, and their settings are not read, so unequal names do not mean other functions.
_UNNAMED_OPS = re.compile(r"get_?item|slice|gather|pow|permute|scaling|r?(add|sub|mul|(true_?)?div|neg)")
_GELU_FORMS = {
    "exact": lambda x: x * special.ndtr(x),
    "the tanh approximation": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "the sigmoid approximation": lambda x: x * special.expit(1.702 * x),
}
_SAMPLED_ELEMENT_COUNT = 256  # that identify an element-wise function


@dataclass
class PathEvidence:
    """The last node of the graph that computes one value from the preceding layers' outputs, in both models."""

    reference_end: GraphNode
    port_end: GraphNode
    actual: np.ndarray
    train: bool
    tolerance: float
    dropout_rates: Collection[float] = ()  # of the reference, in this call
    port_framework: str = "PyTorch"

    @functools.cached_property
    def reference_nodes(self) -> list[GraphNode]:
        return collect_upstream_nodes(self.reference_end)

    @functools.cached_property
    def port_nodes(self) -> list[GraphNode]:
        return [node for node in collect_upstream_nodes(self.port_end) if node.recompute and node.name not in _VIEW_OPS]

    def evaluate_with(self, changed_node: GraphNode, compute_value: Any, *args: Any) -> np.ndarray | None:
        """Re-evaluate the path with `compute_value(*args)` as the value of `changed_node`; None if that raises."""
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            value = compute_value(*args)
            can_reshape = value.size == changed_node.value.size and value.shape[:2] == changed_node.value.shape[:2]
            values = {changed_node: value.reshape(changed_node.value.shape) if can_reshape else value}
            for node in self.reference_nodes[self.reference_nodes.index(changed_node) + 1 :]:
                if node.recompute and any(parent in values for parent in node.parents):
                    values[node] = node.recompute(*(values.get(parent, parent.value) for parent in node.parents))
            return values[self.reference_end]
        return None

    def is_port_reproduced_by(self, predicted: np.ndarray | None) -> bool:
        return is_prediction_confirmed(predicted, self.actual, self.reference_end.value, self.tolerance)

    def is_reproduced_by(self, changed_node: GraphNode, compute_value: Any, *args: Any) -> bool:
        """Whether `compute_value(*args)` as the value of `changed_node` gives the port's values, and others do not."""

        def compute_noisy_value() -> np.ndarray:
            value = compute_value(*args)
            return value * np.random.default_rng(0).uniform(0.5, 1.5, value.shape)

        is_match = self.is_port_reproduced_by(self.evaluate_with(changed_node, compute_value, *args))
        return is_match and not self.is_port_reproduced_by(self.evaluate_with(changed_node, compute_noisy_value))

    def is_port_operation_at(self, changed_node: GraphNode, port_node: GraphNode, x: np.ndarray) -> bool:
        """Whether the port applied `port_node` to `x`, and that as the value of `changed_node` gives its values."""
        if port_node.recompute is None or not self.is_reproduced_by(changed_node, port_node.recompute, x):
            return False
        return port_node.value is not None and find_exact_layout(port_node.recompute(x), port_node.value) is not None

    def is_term_of_sum(self, node: GraphNode) -> bool:
        consumers = [other for other in self.reference_nodes if node in other.parents]
        return any(other.name in ("add", "sub") and len(other.parents) > 1 for other in consumers)

    @functools.cached_property
    def substitution(self) -> tuple[GraphNode, GraphNode] | None:
        """A (reference, port) pair of operations whose substitution reproduces the port's values."""
        operations = [node for node in self.reference_nodes if node.parents and node.name not in _VIEW_OPS]
        pairs = itertools.product(operations, self.port_nodes)
        same_name_first = sorted(pairs, key=lambda pair: pair[0].name != pair[1].name)
        for reference_node, port_node in same_name_first:
            input_node = reference_node.parents[0]
            if reference_node.name == "average pooling" and input_node.name == "sum":
                input_node = input_node.parents[0]
            if len(reference_node.parents) > 1 and reference_node.name != port_node.name:
                continue
            if self.is_port_operation_at(reference_node, port_node, input_node.value):
                return reference_node, port_node
        return None

    @functools.cached_property
    def insertion(self) -> GraphNode | None:
        """An operation of the port whose insertion into the reference's path reproduces the port's values."""
        for reference_node, port_node in itertools.product(self.reference_nodes, self.port_nodes):
            is_match = self.is_port_operation_at(reference_node, port_node, reference_node.value)
            consumers = (node for node in self.reference_nodes if reference_node in node.parents)
            if is_match and not _has_counterpart(port_node, consumers):
                return port_node
        return None

    @functools.cached_property
    def scaling(self) -> tuple[GraphNode, float] | None:
        """The last node, and a factor, such that scaling the node's value reproduces the port's values."""
        for node in reversed(self.reference_nodes):
            perturbed = self.evaluate_with(node, np.multiply, node.value, 1 + 1e-6)
            if perturbed is None or perturbed.size != self.actual.size:
                continue
            slope = np.nan_to_num(perturbed - self.reference_end.value).ravel()
            if not slope.any():
                continue
            difference = self.actual.ravel() - self.reference_end.value.ravel()
            estimate = 1 + 1e-6 * float(slope @ difference / (slope @ slope))
            # Any two scalars differ by some factor, so for a single element only a factor with few digits is evidence.
            precisions = (2, 4, 6, 17) if np.count_nonzero(slope) > 1 else (3 if self.tolerance < 1e-7 else 1,)
            rounded_factors = [float(f"{estimate:.{digits}g}") for digits in precisions]
            unit_fraction = 1 / (round(1 / estimate) or 1) if estimate else 0.0
            for factor in (0.0, -1.0, unit_fraction, *rounded_factors):
                if self.is_port_reproduced_by(self.evaluate_with(node, np.multiply, node.value, factor)):
                    # Behind a saturated activation, every large factor fits.
                    is_unique = not factor or not self.is_port_reproduced_by(
                        self.evaluate_with(node, np.multiply, node.value, 1.1 * factor)
                    )
                    is_evidence = (
                        is_unique and is_reportable_factor(factor) and not self._is_ambiguous_with_dropout_rate(factor)
                    )
                    return (node, factor) if is_evidence else None
        return None

    def _is_ambiguous_with_dropout_rate(self, factor: float) -> bool:
        """Whether another rate rescales by `factor`. On few elements, that rate may also give the same mask."""
        other_rates = (1 - (1 - rate) / factor for rate in self.dropout_rates if factor > 0)
        # `factor` may be rounded to six digits.
        return any(round(rate, 2) > 0 and abs(rate - round(rate, 2)) < 1e-5 for rate in other_rates)

    def match_substitution(
        self, reference_name: str, port_name: str | None = None, setting: str | None = None
    ) -> MessageFields:
        """Match if `substitution` has these operation names and, if given, `setting` is the first that differs."""
        names = [reference_name, port_name or reference_name]
        if self.substitution is None or [node.name for node in self.substitution] != names:
            return None
        mismatch = find_setting_mismatch(self.substitution[0].settings, self.substitution[1].settings)
        return (mismatch or {}) if setting is None or (mismatch or {}).get("key") == setting else None


def collect_upstream_nodes(end: GraphNode) -> list[GraphNode]:
    """Return `end` and its nearest ancestors, at most _MAX_NODES in all, in topological order."""
    nearest = [end]
    for node in nearest:
        unvisited = [parent for parent in dict.fromkeys(node.parents) if parent not in nearest]
        nearest += unvisited[: _MAX_NODES - len(nearest)]

    def visit_postorder(node: GraphNode) -> Iterator[GraphNode]:
        if node in nearest:
            nearest.remove(node)
            for parent in node.parents:
                yield from visit_postorder(parent)
            yield node

    return list(visit_postorder(end))


def _has_counterpart(node: GraphNode, other_nodes: Iterable[GraphNode]) -> bool:
    """An operation that both models have is neither extra nor missing, even if a later factor repeats or undoes it."""
    same_name_nodes = (other for other in other_nodes if other.name == node.name and other.value is not None)
    return any(find_exact_layout(other.value, node.value) is not None for other in same_name_nodes)


@register_cause(CAUSES, "not finite", "the port gives NaN or infinity")
def _match_non_finite(path: PathEvidence) -> MessageFields:
    return None if np.isfinite(path.actual).all() else {}


@register_cause(CAUSES, "flatten order", "the maps are flattened {actual}; the reference flattens them {expected}")
def _match_flatten_order(path: PathEvidence) -> MessageFields:
    if path.actual.ndim != 2:
        return None
    first, last = "channels-first, as (C, H, W)", "channels-last, as (H, W, C)"
    for node in (node for node in reversed(path.reference_nodes) if np.ndim(node.value) == 4):
        for axes, actual, expected in (((0, 2, 3, 1), last, first), ((0, 3, 1, 2), first, last)):
            reordered = node.value.transpose(axes).reshape(node.value.shape)
            if path.is_port_reproduced_by(path.evaluate_with(node, np.asarray, reordered)):
                return {"actual": actual, "expected": expected}
    return None


@register_cause(CAUSES, "align_corners", "interpolate has align_corners={actual}; the reference has {expected}")
def _match_align_corners(path: PathEvidence) -> MessageFields:
    return path.match_substitution("interpolate", setting="align_corners")


@register_cause(
    CAUSES,
    "cover_all",
    "the max pooling ceil_mode is {actual}; the reference has {expected} (Chainer's cover_all)",
    reference="Chainer",
)
def _match_cover_all(path: PathEvidence) -> MessageFields:
    return path.match_substitution("max pooling", setting="ceil_mode")


@register_cause(
    CAUSES,
    "LRN's α",
    "PyTorch's local_response_norm divides α by its size; give it {size} times Chainer's α",
    reference="Chainer",
)
def _match_lrn_alpha(path: PathEvidence) -> MessageFields:
    if path.match_substitution("local_response_norm") is None or path.substitution is None:
        return None
    reference_settings, port_settings = (node.settings for node in path.substitution)
    return (
        {"size": port_settings["size"]}
        if np.isclose(reference_settings["alpha"], port_settings["alpha"], 1e-9, 0)
        else None
    )


@register_cause(
    CAUSES, "depth2space", "pixel_shuffle reads the channels as (C, r, r); Chainer's depth2space as (r, r, C)"
)
def _match_depth2space(path: PathEvidence) -> MessageFields:
    matches = (
        path.match_substitution("depth2space", "pixel_shuffle"),
        path.match_substitution("space2depth", "pixel_unshuffle"),
    )
    return next((fields for fields in matches if fields is not None), None)


@register_cause(CAUSES, "hard sigmoid", "PyTorch's hardsigmoid has the slope 1/6; Chainer's hard_sigmoid has 0.2")
def _match_hard_sigmoid(path: PathEvidence) -> MessageFields:
    return path.match_substitution("hard_sigmoid", "hardsigmoid")


@register_cause(
    CAUSES,
    "normalize's eps",
    "PyTorch's normalize divides by max(‖x‖, eps); Chainer's divides by ‖x‖ + eps",
    reference="Chainer",
)
def _match_normalize_eps(path: PathEvidence) -> MessageFields:
    if path.match_substitution("normalize") is None or path.substitution is None:
        return None
    node = path.substitution[0]
    x = node.parents[0].value
    return (
        {}
        if path.is_port_reproduced_by(path.evaluate_with(node, np.divide, x, np.linalg.norm(x, axis=1, keepdims=True)))
        else None
    )


@register_cause(
    CAUSES, "ignored label in the loss", "the loss ignores the label {actual}; the reference's ignores {expected}"
)
def _match_ignored_label(path: PathEvidence) -> MessageFields:
    return path.match_substitution("cross_entropy", setting="ignore_index")


@register_cause(CAUSES, "GELU's approximation", "GELU is {actual}; the reference's is {expected}")
def _match_gelu_form(path: PathEvidence) -> MessageFields:
    """GELU is recognised by its values, since a model or a framework may compose it of other operations."""
    nodes = [node for node in path.reference_nodes if np.ndim(node.value) and node.value.dtype.kind == "f"]
    for source, node in itertools.combinations(nodes, 2):
        if source.value.shape != node.value.shape:
            continue
        x, y = (other.value.flat[:_SAMPLED_ELEMENT_COUNT] for other in (source, node))
        errors = {name: abs(gelu(x) - y).max() for name, gelu in _GELU_FORMS.items()}
        expected, *others = sorted(errors, key=errors.__getitem__)
        for actual in others if errors[expected] < errors[others[0]] / 10 else ():
            if path.is_reproduced_by(node, _GELU_FORMS[actual], source.value):
                return {"actual": actual, "expected": expected}
    return None


@register_cause(CAUSES, "pooling's padding", "the {name} pooling's padding is {actual}; the reference's is {expected}")
def _match_pooling_padding(path: PathEvidence) -> MessageFields:
    """The pooling is recognised by its values, since it may include a `pad` before it and a division after it."""
    if path.port_framework == "PyTorch" and path.match_substitution("average pooling", setting="count_include_pad"):
        return None  # "another setting" names the argument
    for pooling_node in (node for node in path.reference_nodes if "pool" in node.name or "window" in node.name):
        source = pooling_node.parents[0]
        source = source.parents[0] if source.name == "pad" else source
        for node in (pooling_node, *(other for other in path.reference_nodes if pooling_node in other.parents)):
            if not (expected := find_equivalent_poolings(source.value, node.value)):
                continue
            variants = expected[0].generate_variants()
            actual = [
                pooling for pooling in variants if path.is_reproduced_by(node, pooling.compute_output, source.value)
            ]
            if actual and (descriptions := describe_difference(expected, actual)):
                return {"name": expected[0].name, "expected": descriptions[0], "actual": descriptions[1]}
    return None


@register_cause(CAUSES, "missing shortcut", "a shortcut or branch is missing", is_fitted=True)
def _match_missing_shortcut(path: PathEvidence) -> MessageFields:
    return {} if path.scaling and path.scaling[1] == 0 and path.is_term_of_sum(path.scaling[0]) else None


@register_cause(CAUSES, "another setting", "the {name} {key} is {actual}; the reference has {expected}")
def _match_setting_mismatch(path: PathEvidence) -> MessageFields:
    fields = path.match_substitution(path.substitution[0].name) if path.substitution else None
    return {"name": path.substitution[0].name, **fields} if fields and path.substitution else None


@register_cause(CAUSES, "dropout at inference", "dropout stays on at inference")
def _match_dropout_at_inference(path: PathEvidence) -> MessageFields:
    return {} if not path.train and path.insertion and path.insertion.name == "dropout" else None


@register_cause(CAUSES, "extra dropout", "the port has an extra dropout (rate {rate})")
def _match_extra_dropout(path: PathEvidence) -> MessageFields:
    return dict(path.insertion.settings) if path.insertion and path.insertion.name == "dropout" else None


@register_cause(CAUSES, "missing operation", "the reference's {name} is missing")
def _match_missing_operation(path: PathEvidence) -> MessageFields:
    for node in path.reference_nodes:
        is_optional = len(node.parents) == 1 and node.name not in (*_VIEW_OPS, "average pooling")
        if node.name == "get_item" and any(other.name == "getitem" for other in collect_upstream_nodes(path.port_end)):
            continue  # the port may have the slice, with bounds that select everything at this size
        is_match = is_optional and path.is_reproduced_by(node, np.asarray, node.parents[0].value)
        if is_match and not _has_counterpart(node, path.port_nodes) and not _has_inactive_substitute(path, node):
            rate = f" (rate {node.settings['rate']:g})" if "rate" in node.settings else ""
            return {"name": node.name + rate}
    return None


def _has_inactive_substitute(path: PathEvidence, node: GraphNode) -> bool:
    """Whether the port has another operation at `node` that changes only other inputs, as a clamp does."""
    if path.substitution is None or path.substitution[0] is not node:
        return False
    port_node, x = path.substitution[1], 100 * np.random.default_rng(0).standard_normal(node.parents[0].value.shape)
    if port_node.recompute is None or any(other.name == port_node.name for other in path.reference_nodes):
        return False
    return find_exact_layout(port_node.recompute(x), x) is None


@register_cause(CAUSES, "a factor", "the values are {factor} times the reference's", is_fitted=True)
def _match_scaled_output(path: PathEvidence) -> MessageFields:
    return {"factor": path.scaling[1]} if path.scaling and path.scaling[0] is path.reference_end else None


@register_cause(CAUSES, "scaled branch", "{subject} is scaled by {factor} in the port", is_fitted=True)
def _match_scaled_branch(path: PathEvidence) -> MessageFields:
    if path.scaling is None:
        return None
    node, factor = path.scaling
    subject = "a branch or shortcut" if path.is_term_of_sum(node) else "an intermediate value"
    return {"subject": subject, "factor": factor}


@register_cause(CAUSES, "extra operation", "the port has an extra {name}")
def _match_extra_operation(path: PathEvidence) -> MessageFields:
    if path.reference_end.name == "constant" and path.insertion and path.insertion.parents:
        return None  # the reference's path was cut at another layer's input, and may hold the operation's counterpart
    is_new = path.insertion and not (path.substitution and path.substitution[1] is path.insertion)
    return {"name": path.insertion.name} if is_new and path.insertion else None


@register_cause(CAUSES, "another operation", "the operation is {actual}; the reference has {expected}")
def _match_different_operation(path: PathEvidence) -> MessageFields:
    if path.substitution is None or path.substitution[0].name == path.substitution[1].name:
        return None
    if all(_UNNAMED_OPS.search(node.name) for node in path.substitution):
        return None
    return {"expected": path.substitution[0].name, "actual": path.substitution[1].name}


@register_cause(CAUSES, "mixed samples", "samples are mixed here: {reason}")
def _match_mixed_samples(path: PathEvidence) -> MessageFields:
    expected = path.reference_end.value
    if expected.shape != path.actual.shape or not expected.ndim or expected[0].size <= len(expected) + 1:
        return None
    x, y = expected.reshape(len(expected), -1), path.actual.reshape(len(expected), -1)
    matrix = np.linalg.lstsq(x.T, y.T)[0].T
    if np.linalg.matrix_rank(x) < len(x) or not path.is_port_reproduced_by(matrix @ x):
        return None
    is_nonzero = abs(matrix) > 1e-4
    partner_counts = is_nonzero.sum(axis=1) - 1
    if not is_nonzero.diagonal().all() or partner_counts.max() != 1:  # eq. 1 adds one partner to each sample
        return None
    return {"reason": "an extra site" if path.train else "MixFeat stays on at inference, where it is the identity"}
