"""Finding an optimiser's state in a checkpoint, and converting it for the other framework's optimiser."""

import re

import numpy as np

from parity_tests.backends.optimizer_state import ChainerOptimizer, ModelOptimizer, OptimizerState, TorchOptimizer
from parity_tests.checkpoints.model_state import count_names_by_prefix, format_names
from parity_tests.checkpoints.readers import Checkpoint, ConversionError
from parity_tests.comparison.arrays import Arrays
from parity_tests.matching.weight_map import WeightMap

# Chainer's keys for each of PyTorch's. Any other key is assumed to be the same in both.
_CHAINER_KEYS = {
    "step": ("t",),
    "momentum_buffer": ("v", "delta"),
    "exp_avg": ("m",),
    "exp_avg_sq": ("v",),
    "max_exp_avg_sq": ("vhat",),
    "sum": ("h",),
    "square_avg": ("ms", "msg", "n"),
    "acc_delta": ("msdx",),
    "grad_avg": ("g",),
}

_MISMATCH_HINT = "It was saved from another optimiser than the one that the setup returns."


def read_optimizer_state(
    checkpoint: Checkpoint, optimizer: ModelOptimizer, model_prefix: str
) -> tuple[str, OptimizerState] | None:
    """Return the prefix and state of the one matching optimiser, or None if `checkpoint` has none of its keys."""
    expected_names = {
        key_prefix + key
        for name, template in optimizer.state_template.items()
        for key_prefix in optimizer.get_key_prefixes(name)
        for key in template
    }
    states, errors = {}, []
    for prefix in count_names_by_prefix(checkpoint, expected_names):
        try:
            states[prefix] = _read_state_at(checkpoint, optimizer, prefix)
        except ConversionError as error:
            errors.append(error)
    snapshot_prefix = model_prefix.replace("/model:", "/optimizer:")  # the model's optimiser in a trainer snapshot
    prefixes = [prefix for prefix in states if prefix and snapshot_prefix.startswith(prefix)] or list(states)
    if len(prefixes) > 1:
        raise ConversionError(
            f"The source holds several matching optimisers, under {format_names(prefixes)}. "
            "Save one in a separate file, and pass it with --optimizer-state."
        )
    if not prefixes and errors:
        raise errors[0]
    return (prefixes[0], states[prefixes[0]]) if prefixes else None


def _read_state_at(checkpoint: Checkpoint, optimizer: ModelOptimizer, prefix: str) -> OptimizerState:
    names = [name.removeprefix(prefix) for name in (*checkpoint.names, *checkpoint.scalars) if name.startswith(prefix)]
    parameter_count = sum(bool(re.fullmatch(r"param_groups\.\d+\.params\.\d+", name)) for name in names)
    if isinstance(optimizer, TorchOptimizer) and parameter_count not in (0, optimizer.parameter_count):
        raise ConversionError(
            f"The source's optimiser has {parameter_count} parameters, not {optimizer.parameter_count}. "
            f"{_MISMATCH_HINT}"
        )
    keys_by_prefix: dict[str, list[str]] = {}  # {"state.0.": ["step"]} for "state.0.step"
    for name in names:
        key_offset = max(name.rfind("/"), name.rfind(".")) + 1
        keys_by_prefix.setdefault(name[:key_offset], []).append(name[key_offset:])
    state = {}
    for name, template in optimizer.state_template.items():
        key_prefix = next(
            (key_prefix for key_prefix in optimizer.get_key_prefixes(name) if key_prefix in keys_by_prefix),
            optimizer.get_key_prefixes(name)[0],
        )
        arrays = {
            key: checkpoint.read_array_or_scalar(prefix + key_prefix + key)
            for key in keys_by_prefix.get(key_prefix, ())
        }
        if not arrays or (arrays.keys() == {"t"} and arrays["t"] == 0):  # the parameter has never been updated
            continue
        if (shapes := _get_shapes(arrays)) != (expected_shapes := _get_shapes(template)):
            raise ConversionError(f"For {name} the source has {shapes}, not {expected_shapes}. {_MISMATCH_HINT}")
        state[name] = arrays
    return state


def _get_shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {key: array.shape for key, array in sorted(arrays.items())}


def map_optimizer_state(
    state: OptimizerState, weight_map: WeightMap, reference: ChainerOptimizer, port: TorchOptimizer, to_chainer: bool
) -> OptimizerState:
    """Convert `state` for the other optimiser. Each array is transformed like the parameter that it belongs to."""
    source_tensors, target = (
        (weight_map.port_tensors, reference) if to_chainer else (weight_map.reference_tensors, port)
    )
    target_state: OptimizerState = {}
    for torch_key, chainer_key in _match_state_keys(reference, port).items():
        source_key, target_key = (torch_key, chainer_key) if to_chainer else (chainer_key, torch_key)
        arrays = {
            name: _broadcast_state(parameter_state[source_key], source_tensors[name].shape)
            for name, parameter_state in state.items()
            if source_key in parameter_state
        }
        is_velocity = torch_key == "momentum_buffer"
        if to_chainer:
            # A redundant bias has a copy of the first bias's state, so the two must not be added.
            redundant_names = {name for name, entry in weight_map.entries.items() if entry.is_redundant_bias}
            arrays = weight_map.to_reference({name: arrays[name] for name in arrays if name not in redundant_names})
            if is_velocity:
                arrays = {name: array * reference.get_velocity_factor(name) for name, array in arrays.items()}
        else:
            if is_velocity:
                arrays = {name: array / reference.get_velocity_factor(name) for name, array in arrays.items()}
            arrays = weight_map.to_port(arrays, gradients=True)
        # A layout that negates a weight negates its first moment too, but not a step count or a second moment.
        is_signed = any(
            (template[torch_key] < 0).any() for template in port.state_template.values() if torch_key in template
        )
        for name, array in arrays.items():
            if target_key in target.state_template.get(name, ()):
                shape = target.state_template[name][target_key].shape
                target_state.setdefault(name, {})[target_key] = _reduce_state(array if is_signed else abs(array), shape)
    if to_chainer:  # PyTorch's SGD has no step count
        return {name: {"t": np.array(0)} | parameter_state for name, parameter_state in target_state.items()}
    return target_state


def _match_state_keys(reference: ChainerOptimizer, port: TorchOptimizer) -> dict[str, str]:
    """Map each of PyTorch's state keys to Chainer's. Only Chainer's step count may remain unmatched."""
    chainer_keys = {key for template in reference.state_template.values() for key in template}
    torch_keys = {key for template in port.state_template.values() for key in template}
    pairs = {
        key: next((candidate for candidate in (key, *_CHAINER_KEYS.get(key, ())) if candidate in chainer_keys), "")
        for key in sorted(torch_keys)
    }
    if not all(pairs.values()) or chainer_keys - {"t", *pairs.values()}:
        raise ConversionError(
            f"The two optimisers have different state keys: {', '.join(sorted(chainer_keys))} in Chainer, and "
            f"{', '.join(sorted(torch_keys)) or 'none'} in PyTorch. "
            "`mixfeat verify optimizer --chainer` compares them."
        )
    return pairs


def _broadcast_state(array: np.ndarray, parameter_shape: tuple[int, ...]) -> np.ndarray:
    """Broadcast a scalar or per-filter state to its parameter's shape."""
    is_broadcastable = array.ndim == len(parameter_shape) and all(
        length in (1, parameter_length) for length, parameter_length in zip(array.shape, parameter_shape, strict=True)
    )
    if array.ndim and not is_broadcastable:
        raise ConversionError(
            f"A state of shape {array.shape} does not broadcast to its parameter's, {parameter_shape}."
        )
    return np.broadcast_to(array, parameter_shape)


def _reduce_state(array: np.ndarray, state_shape: tuple[int, ...]) -> np.ndarray:
    """The inverse of `_broadcast_state`. Taking the maximum ignores the zeros that a map may pad with."""
    if not state_shape:
        return np.asarray(array.max())
    _broadcast_state(np.empty(state_shape, bool), array.shape)  # validates the shapes
    return array.max(tuple(axis for axis, length in enumerate(state_shape) if length == 1), keepdims=True)
