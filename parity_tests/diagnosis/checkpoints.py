"""Why a tensor of the port's checkpoint is not the one that the reference's checkpoint gives."""

from dataclasses import dataclass

import numpy as np

from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.codes import Cause
from parity_tests.comparison.messages import Text
from parity_tests.comparison.tolerances import get_max_abs
from parity_tests.diagnosis.convolution import generate_rearranged_kernels
from parity_tests.diagnosis.registry import KnownCause, MessageFields, find_matching_cause, register_cause

CAUSES: list[KnownCause] = []


@dataclass
class TensorEvidence:
    """Both arrays are in the reference's layout, as its adapter presents it. `tolerance` is absolute."""

    expected: np.ndarray
    actual: np.ndarray
    tolerance: float

    def is_match(self, predicted: np.ndarray) -> bool:
        return bool(abs(predicted.reshape(self.actual.shape) - self.actual).max() <= self.tolerance)


def diagnose_checkpoints(expected: Arrays, actual: Arrays, eps: float) -> Text:
    """The cause for the first tensor that differs by more than `eps`, relative to its magnitude."""
    tensors = (TensorEvidence(array, actual[name], eps * get_max_abs(array)) for name, array in expected.items())
    first = next((tensor for tensor in tensors if not tensor.is_match(tensor.expected)), None)
    return (first and find_matching_cause(CAUSES, first)) or Cause.CHECKPOINTS_DIFFER


@register_cause(CAUSES, "transposed kernel", "in the port's checkpoint, the kernel is {rearrangement}")
def _match_rearranged_kernel(tensor: TensorEvidence) -> MessageFields:
    candidates = generate_rearranged_kernels(tensor.expected) if tensor.expected.ndim > 1 else ()
    return next(({"rearrangement": text} for text, kernel in candidates if tensor.is_match(kernel)), None)


@register_cause(
    CAUSES,
    "flatten order",
    "in the port's checkpoint, the kernel's inputs are in the other flatten order: (C, H, W) against (H, W, C)",
)
def _match_flatten_order(tensor: TensorEvidence) -> MessageFields:
    if tensor.expected.ndim != 2:
        return None
    row_count, column_count = tensor.expected.shape
    for length in (length for length in range(2, column_count) if column_count % length == 0):
        if tensor.is_match(tensor.expected.reshape(row_count, length, -1).swapaxes(1, 2)):
            return {}
    return None
