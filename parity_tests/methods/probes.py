"""Probe inputs, from whose outputs a layer's draws can be recovered, and the conditions under which they are run."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

_MARKER_COUNT = 4


@dataclass(frozen=True)
class ProbeCondition:
    """One test configuration: the input's shape, dtype, scale and memory layout, and the calling pattern."""

    name: str
    shape: tuple[int, ...]
    call_count: int
    dtype: str = "float32"
    magnitude: float = 1.0
    layout: Literal["contiguous", "channels last", "fortran"] = "contiguous"
    optional: bool = False  # a port may reject this input with an exception
    defers_backward: bool = False  # each backward runs after the next call's forward
    requires_grad: bool = True
    nonnegative: bool = False  # the input is rectified, as after a ReLU


MAIN_CONDITION = ProbeCondition("batches of 64", (64, 4, 4, 5), 400)
_SMALL_SHAPE = (16, 3, 4, 5)
AFTER_INFERENCE_CONDITION = ProbeCondition("training after inference", _SMALL_SHAPE, 8)
OTHER_STRENGTH_CONDITION = ProbeCondition("another strength", MAIN_CONDITION.shape, 24)
INDEPENDENCE_CONDITION = ProbeCondition("", (256, 8, 6, 6), 1)  # most of inner-MixFeat's draws are unobservable
NONNEGATIVE_CONDITION = ProbeCondition("non-negative input", _SMALL_SHAPE, 8, nonnegative=True)
CONDITIONS = (
    ProbeCondition("batch of 1", (1, 3, 4, 5), 12),
    ProbeCondition("batch of 2", (2, 3, 4, 5), 34),
    ProbeCondition("odd batch", (7, 3, 4, 5), 80),
    ProbeCondition("batch of 128", (128, 6, 5, 5), 6),
    ProbeCondition("batch of 256, 64 channels", (256, 64, 2, 3), 3),
    ProbeCondition("batch of 517", (517, 3, 13, 14), 1),
    ProbeCondition("all axes of one length", (5, 5, 5, 5), 8),
    ProbeCondition("one channel", (48, 1, 8, 7), 8),
    ProbeCondition("1,100 channels", (64, 1100, 1, 2), 6),
    ProbeCondition("512 channels", (64, 512, 2, 1), 6),
    ProbeCondition("1×1 maps", (64, 80, 1, 1), 6),
    ProbeCondition("32×32 maps", (48, 3, 32, 32), 6),
    ProbeCondition("16 maps of 56×56", (4, 16, 56, 56), 1),
    ProbeCondition("rank 2", (48, 60), 8, optional=True),
    ProbeCondition("rank 3", (16, 3, 9), 8, optional=True),
    ProbeCondition("rank 5", (16, 3, 2, 4, 5), 8, optional=True),
    ProbeCondition("float64", _SMALL_SHAPE, 8, dtype="float64", optional=True),
    ProbeCondition("channels-last input", _SMALL_SHAPE, 4, layout="channels last", optional=True),
    ProbeCondition("transposed input", _SMALL_SHAPE, 4, layout="fortran", optional=True),
    ProbeCondition("large values", _SMALL_SHAPE, 4, magnitude=1e12),
    ProbeCondition("small values", _SMALL_SHAPE, 4, magnitude=1e-12),
    ProbeCondition("two forwards before backward", _SMALL_SHAPE, 4, defers_backward=True),
    ProbeCondition("training without gradients", _SMALL_SHAPE, 4, requires_grad=False),
    # A permutation of any size has one fixed point on average, and 400 calls are too few to detect a missing b there.
    ProbeCondition("fixed points", (1, 3, 4, 5), 1000, requires_grad=False),
    NONNEGATIVE_CONDITION,
)


@dataclass(frozen=True)
class Probe:
    """An input and an output gradient that are random except in `columns`, which index the flattened samples.

    Those columns hold an identity block followed by four markers, which are equal in every sample: a 0, a 1, a 1 at
    another position of the same channel, and a 1 at the first position of another channel. The markers' outputs
    show along which axes a port's draws vary.
    """

    x: np.ndarray
    gy: np.ndarray
    columns: np.ndarray

    def extract_matrix(self, result: np.ndarray) -> np.ndarray:
        """Return the columns of `result` that correspond to the identity block."""
        return _flatten_samples(result)[:, self.columns[:-_MARKER_COUNT]]

    def extract_markers(self, result: np.ndarray) -> np.ndarray:
        """Return the marker columns of `result`, with shape (4, batch_size)."""
        return _flatten_samples(result)[:, self.columns[-_MARKER_COUNT:]].T


def make_probe(condition: ProbeCondition, rng: np.random.Generator) -> Probe:
    batch_size, channel_count = condition.shape[:2]
    sample_size = math.prod(condition.shape[1:])
    position_count = sample_size // channel_count
    first_channel_start, second_channel_start = (
        rng.choice(channel_count, 2, replace=channel_count == 1) * position_count
    )
    unit_marker_columns = [first_channel_start, first_channel_start + position_count - 1, second_channel_start]
    other_columns = rng.permutation(np.setdiff1d(np.arange(sample_size), unit_marker_columns))
    columns = np.array([*other_columns[: batch_size + 1], *unit_marker_columns])

    def make_array(condition: ProbeCondition) -> np.ndarray:
        array = make_random_input(condition, rng).reshape(batch_size, sample_size)
        array[:, columns] = np.hstack([np.eye(batch_size), np.tile([0, 1, 1, 1], (batch_size, 1))])
        return apply_memory_layout(array.reshape(condition.shape), condition)

    return Probe(make_array(condition), make_array(replace(condition, nonnegative=False)), columns)


def make_random_input(condition: ProbeCondition, rng: np.random.Generator) -> np.ndarray:
    x = (condition.magnitude * rng.standard_normal(condition.shape)).astype(condition.dtype)
    return np.maximum(x, 0) if condition.nonnegative else x


def apply_memory_layout(array: np.ndarray, condition: ProbeCondition) -> np.ndarray:
    if condition.layout == "channels last":
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)
    return np.asfortranarray(array) if condition.layout == "fortran" else array


def _flatten_samples(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)
