"""Finds which inputs of a channels-first reference are images, which a Flax or Keras port receives channels-last."""

import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.channels_last import Boundary
from parity_tests.backends.execution import run_model
from parity_tests.backends.pytree import tree_leaves_with_path
from parity_tests.backends.records import LayerCall, ModelCall, RunOptions


def find_boundary(reference: ModelAdapter, call: ModelCall) -> Boundary:
    (observation,) = run_model(reference, {}, [call], RunOptions(record=True))
    calls = [layer_call for layer_call in observation.layer_calls if layer_call.x is not None]
    has_channels = [reference.layers[layer_call.layer].kind in ("conv", "depthwise", "norm") for layer_call in calls]
    first_call = calls[0] if calls and has_channels[0] else None
    inputs = [x for _, x in tree_leaves_with_path((call.args, call.kwargs), np.ndarray) if isinstance(x, np.ndarray)]
    ranks = frozenset(x.ndim for x in inputs if x.ndim > 2 and _is_channels_first(x, first_call))
    return Boundary(ranks, {path: y.shape for path, y in observation.outputs.items()})


def _is_channels_first(x: np.ndarray, first_call: LayerCall | None) -> bool:
    """An input of rank 3 may be a sequence (N, T, D), so it counts only if the first layer reads it as (N, C, L)."""
    if first_call is None or first_call.x is None or first_call.x.ndim != x.ndim:
        return x.ndim > 3
    channel_count = first_call.x.shape[1]
    if x.shape[1] == x.shape[-1]:
        return not np.array_equal(first_call.x, np.moveaxis(x, -1, 1))
    return channel_count == x.shape[1] or (x.ndim > 3 and channel_count != x.shape[-1])
