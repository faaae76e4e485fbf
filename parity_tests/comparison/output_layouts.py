"""Brings outputs that hold the same sequences in different layouts into one layout.

A layout is chosen once for a pair of models, and then applies to every call. It only moves elements, and drops none
but padding, so the comparison that follows is as strict as any other.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from parity_tests.comparison.arrays import Arrays

_MAX_ERROR_RATIO = 0.5  # for arrays of equal shapes, of the error after a transposition to the error before it


@dataclass(frozen=True)
class OutputLayout:
    """A rearrangement of the output `path` of one model.

    Attributes:
        path: The path of an array or, for "stack" and "concatenate", of a list of arrays.
        is_port: Which model it applies to.
        operation: "stack" and "concatenate" turn a list into an array. "transpose" swaps the first two axes of a 3-D
            array, and "merge" concatenates its sequences.
        axis: For "stack", the new axis. For "merge", the axis that indexes the sequences.
        lengths: For "merge", the sequences' lengths, if they are padded.
    """

    path: str
    is_port: bool
    operation: Literal["stack", "concatenate", "transpose", "merge"]
    axis: int = 0
    lengths: tuple[int, ...] = ()

    @property
    def keeps_indices(self) -> bool:
        """Whether both outputs are indexed alike, as a list of lengths and a tensor of them are."""
        return self.operation == "stack" and self.axis == 0

    def transform_array(self, outputs: Arrays) -> Arrays:
        """Outputs that do not have the required structure are returned unchanged, and so will differ."""
        item_paths = _list_item_paths(outputs, self.path)
        items, array = [outputs[path] for path in item_paths], outputs.get(self.path)
        if self.operation == "stack" and len({y.shape for y in items}) == 1 and self.axis <= items[0].ndim:
            arranged = np.stack(items, self.axis)
        elif self.operation == "concatenate" and len({y.shape[1:] for y in items}) == 1 and all(y.ndim for y in items):
            arranged = np.concatenate(items)
        elif self.operation == "transpose" and array is not None and array.ndim == 3:
            arranged = array.swapaxes(0, 1)
        elif self.operation == "merge" and array is not None and array.ndim == 3:
            sequences = array.swapaxes(0, self.axis)
            if self.lengths and len(self.lengths) != len(sequences):
                return outputs
            arranged = sequences[_mask_valid_steps(sequences, self.lengths)]
        else:
            return outputs
        renamed = {self.path if path in item_paths else path: y for path, y in outputs.items()}  # keeps the order
        return renamed | {self.path: arranged}


def align_outputs(outputs: Arrays, layouts: Iterable[OutputLayout], is_port: bool) -> Arrays:
    for layout in layouts:
        outputs = layout.transform_array(outputs) if layout.is_port == is_port else outputs
    return outputs


def restore_layouts(arranged: Arrays, outputs: Arrays, layouts: Sequence[OutputLayout]) -> Arrays:
    """The inverse of applying `layouts` to arrays with the shapes of `outputs`. What `arranged` lacks becomes 0."""
    stops = np.cumsum([0, *(y.size for y in outputs.values())])
    indices = {
        path: start + np.arange(y.size).reshape(y.shape)
        for start, (path, y) in zip(stops, outputs.items(), strict=False)
    }
    values, arranged_indices = np.zeros(stops[-1]), align_outputs(indices, layouts, layouts[0].is_port)
    for path, array in arranged.items():
        values[arranged_indices[path]] = array
    return {path: np.asarray(values[array]) for path, array in indices.items()}


def has_candidate_layouts(expected: Arrays, actual: Arrays) -> bool:
    """Whether `find_output_layouts` could return any layout for outputs of these shapes."""
    return any(any(_generate_candidates(path, expected, actual)) for path in expected | actual)


def requires_inferred_lengths(expected: Arrays, actual: Arrays) -> bool:
    """Whether an output may be padded in one model and concatenated in the other."""
    pairs = ((y, actual[path]) for path, y in expected.items() if path in actual)
    return any({y.ndim, port_y.ndim} == {2, 3} and y.size != port_y.size for y, port_y in pairs)


def find_output_layouts(expected: Arrays, actual: Arrays) -> tuple[OutputLayout, ...]:
    """For each output, the layouts under which the port's values are nearest to the reference's."""
    selected: list[OutputLayout] = []
    for path in expected | actual:
        errors = {
            layouts: _measure_error(path, expected, actual, layouts)
            for layouts in _generate_candidates(path, expected, actual)
        }
        if errors:
            best = min(errors, key=errors.__getitem__)
            selected += best if errors[best] < _MAX_ERROR_RATIO * _measure_error(path, expected, actual, ()) else ()
    return tuple(selected)


def measure_relative_error(expected: Arrays, actual: Arrays, layouts: Sequence[OutputLayout]) -> float:
    """The summed absolute error of all arranged outputs, over the reference's summed magnitude."""
    error = sum(_measure_error(path, expected, actual, layouts) for path in align_outputs(expected, layouts, False))
    return error / (sum(np.nan_to_num(abs(y.astype(np.float64)), posinf=0).sum() for y in expected.values()) or 1.0)


def _measure_error(path: str, expected: Arrays, actual: Arrays, layouts: Sequence[OutputLayout]) -> float:
    """Infinite if the arranged outputs have different shapes."""
    y, port_y = align_outputs(expected, layouts, False).get(path), align_outputs(actual, layouts, True).get(path)
    if y is None or port_y is None or y.shape != port_y.shape:
        return np.inf
    with np.errstate(invalid="ignore"):
        return float(np.nan_to_num(abs(y - port_y.astype(np.float64)), posinf=0).sum())


def _generate_candidates(path: str, expected: Arrays, actual: Arrays) -> Iterator[tuple[OutputLayout, ...]]:
    for is_port, outputs, others in ((True, actual, expected), (False, expected, actual)):
        if (array := outputs.get(path)) is None:
            continue
        other, items = others.get(path), [others[item_path] for item_path in _list_item_paths(others, path)]
        # An axis of length 1 is no sequence: it is one that a model failed to remove.
        has_sequences = array.ndim == 3 and min(array.shape[:2]) > 1
        if items:
            for axis in (0, 1) if has_sequences else (0,):
                yield (OutputLayout(path, not is_port, "stack", axis),)
            if array.ndim == 2 and all(y.ndim == 2 for y in items):
                yield (OutputLayout(path, not is_port, "concatenate"),)
        if not has_sequences:
            continue
        if is_port and other is not None and other.shape == array.swapaxes(0, 1).shape:
            yield (OutputLayout(path, is_port, "transpose"),)
        for axis in (0, 1):
            sequences = array.swapaxes(0, axis)
            if other is not None and other.ndim == 2:
                yield (OutputLayout(path, is_port, "merge", axis),)
                for lengths in _infer_lengths(sequences):
                    yield (OutputLayout(path, is_port, "merge", axis, lengths),)
            elif len(items) == len(sequences) and all(y.ndim == 2 for y in items):
                lengths = tuple(map(len, items))
                # The port may have any values where the reference has none, but it must not omit any result.
                if max(lengths) == sequences.shape[1] and (is_port or _has_constant_padding(sequences, lengths)):
                    merging = OutputLayout(path, is_port, "merge", axis, lengths)
                    yield merging, OutputLayout(path, not is_port, "concatenate")


def _list_item_paths(outputs: Mapping[str, np.ndarray], path: str) -> list[str]:
    return list(itertools.takewhile(outputs.__contains__, (f"{path}[{index}]" for index in itertools.count())))


def _mask_valid_steps(sequences: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    return np.arange(sequences.shape[1]) < np.array(lengths or [sequences.shape[1]] * len(sequences))[:, None]


def _infer_lengths(sequences: np.ndarray) -> Iterator[tuple[int, ...]]:
    """The lengths that result if the last step of some sequence is padding."""
    for padding in np.unique(sequences[:, -1], axis=0):
        is_padding = np.isclose(sequences, padding, 1e-12, 0).all(axis=2)
        padding_counts = np.logical_and.accumulate(is_padding[:, ::-1], axis=1).sum(axis=1)
        lengths = tuple((sequences.shape[1] - padding_counts).tolist())
        if _has_constant_padding(sequences, lengths):
            yield lengths


def _has_constant_padding(sequences: np.ndarray, lengths: Sequence[int]) -> bool:
    """Whether the steps beyond `lengths` are one value, or one vector in several steps, such as a layer's bias."""
    padding = sequences[~_mask_valid_steps(sequences, lengths)]
    if not padding.size or not np.allclose(padding, padding[0], 1e-12, 0):
        return False
    return len(padding) > 1 or not padding.any() or (padding.size > 1 and bool((padding == padding.flat[0]).all()))
