"""Rearranges one model's activation into the layout of the other's. The values choose the layout, not the shapes.

The layouts are permutations of axes, such as time-major against batch-major or channels-last against channels-first,
and selections of rows, such as padded against concatenated sequences.
"""

import itertools
import math
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from parity_tests.comparison.arrays import are_values_equal

LAYOUT_TOLERANCE = 1e-6  # relative; it tells whether two arrays hold the same elements, and decides no verdict
_MAX_PERMUTED_AXES = 5
_MAX_RESIDUAL_RATIO = 0.5  # between the best layout and the next, for arrays that are equal in no layout
Shape = tuple[int, ...]


@dataclass(frozen=True)
class AxisLayout:
    """The source is reshaped to `shape`, and its axes are permuted by `axes`."""

    shape: Shape
    axes: tuple[int, ...]
    key: Hashable  # equal for the same layout of activations that have other numbers of features

    def transform_array(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        return source.reshape(self.shape).transpose(self.axes).reshape(target.shape)


@dataclass(frozen=True, eq=False)
class RowLayout:
    """The target's rows `target_rows` are the source's rows `source_rows`. A row is a vector along the last axis."""

    source_rows: np.ndarray
    target_rows: np.ndarray
    key: Hashable  # the row counts of the source and the target

    def transform_array(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """A row without a counterpart, which is padding, keeps the values of `target`."""
        rows = _flatten_rows(target).astype(source.dtype)
        rows[self.target_rows] = _flatten_rows(source)[self.source_rows]
        return rows.reshape(target.shape)


type Layout = AxisLayout | RowLayout


def align_activation(
    source: np.ndarray, target: np.ndarray, known_layouts: list[Layout] | None = None
) -> np.ndarray | None:
    """Return `source` in the layout and shape of `target`, or None if the layout cannot be determined.

    Args:
        source: An activation of either model.
        target: The corresponding activation of the other. Its values may be wrong.
        known_layouts: The layouts of the preceding activations, to which this one's is appended if the arrays are
            equal in it. The latest that fits is used if the arrays are unrelated in every layout.
    """
    if layout := find_exact_layout(source, target):
        if known_layouts is not None:
            known_layouts.append(layout)
    else:
        layout = _estimate_layout(source, target, known_layouts or [])
    return layout.transform_array(source, target) if layout else None


def find_exact_layout(source: np.ndarray, target: np.ndarray) -> Layout | None:
    """A layout in which `source` equals `target`, apart from the padding of one of them."""
    if are_values_equal(target, source, LAYOUT_TOLERANCE, any_order=False):
        return _create_identity(source)
    if are_values_equal(target, source, LAYOUT_TOLERANCE):
        for layout in _generate_axis_layouts(source, target):
            if are_values_equal(target, layout.transform_array(source, target), LAYOUT_TOLERANCE, any_order=False):
                return layout
    elif source.size == target.size:
        return None
    return _find_row_layout(source, target)


def generate_equal_rows(rows: np.ndarray, pool: np.ndarray) -> Iterator[np.ndarray]:
    """For each row of `rows`, the indices of the equal rows of `pool`, in ascending order."""
    rows, pool = (np.nan_to_num(_flatten_rows(x).astype(np.float64), posinf=0, neginf=0) for x in (rows, pool))
    tolerance = LAYOUT_TOLERANCE * abs(rows).max()
    # The weights sum to 1, so the projections of equal rows are within `tolerance` too.
    weights = np.random.default_rng(0).dirichlet(np.ones(rows.shape[1]))
    order = np.argsort(projections := pool @ weights)
    starts = np.searchsorted(projections[order], rows @ weights - tolerance, "left")
    stops = np.searchsorted(projections[order], rows @ weights + tolerance, "right")
    for row, start, stop in zip(rows, starts, stops, strict=True):
        indices = np.sort(order[start:stop])
        yield indices[abs(pool[indices] - row).max(axis=1) <= tolerance]


def _estimate_layout(source: np.ndarray, target: np.ndarray, known_layouts: list[Layout]) -> Layout | None:
    layouts = {layout.key: layout for layout in _generate_axis_layouts(source, target)}
    if layouts and (layout := _find_correlated_layout(source, target, list(layouts.values()))):
        return layout
    for known in reversed(known_layouts):
        if known.key in layouts:
            return layouts[known.key]
        if _can_share_rows(source, target) and known.key == _count_rows(source, target):
            return known
    has_equal_batch_axis = source.shape[:1] == target.shape[:1]
    return layouts.get("identity") if has_equal_batch_axis or len(layouts) == 1 else None


def _find_correlated_layout(source: np.ndarray, target: np.ndarray, layouts: list[AxisLayout]) -> AxisLayout | None:
    """The layout in which a linear function of `source` predicts `target` clearly better than in any other."""
    source, target = (_compute_z_scores(x) for x in (source, target))
    residuals = np.array([1 - np.vdot(layout.transform_array(source, target), target) ** 2 for layout in layouts])
    best = residuals.min()
    # Layouts that give the same array are no alternatives. Unrelated arrays have a residual of 1.
    next_best = residuals[residuals > best + 1e-12].min(initial=1)
    return layouts[residuals.argmin()] if best < _MAX_RESIDUAL_RATIO * next_best else None


def _compute_z_scores(x: np.ndarray) -> np.ndarray:
    x = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
    x = x / (abs(x).max() or 1)
    x -= x.mean()
    return x / (np.linalg.norm(x) or 1)


def _create_identity(source: np.ndarray) -> AxisLayout:
    return AxisLayout((source.size,), (0,), "identity")


def _generate_axis_layouts(source: np.ndarray, target: np.ndarray) -> Iterator[AxisLayout]:
    if source.size != target.size or not source.size:
        return
    if _can_regroup(source.shape, target.shape):
        yield _create_identity(source)
    for axes in _list_permutations(source.ndim):
        if _can_regroup(tuple(source.shape[axis] for axis in axes), target.shape):
            yield AxisLayout(source.shape, axes, ("source", axes))
    for axes in _list_permutations(target.ndim) if target.ndim > source.ndim else ():
        if _can_regroup(shape := tuple(target.shape[axis] for axis in axes), source.shape):
            yield AxisLayout(shape, tuple(np.argsort(axes)), ("target", axes))
    if source.shape == target.shape and 1 < source.ndim <= 3:  # both have merged two axes, as batch and time
        for length in range(2, len(source)):
            if len(source) % length == 0:
                yield AxisLayout((length, len(source) // length, -1), (1, 0, 2), ("merged", length))


def _list_permutations(axis_count: int) -> list[tuple[int, ...]]:
    """All but the identity."""
    return list(itertools.permutations(range(axis_count)))[1:] if axis_count <= _MAX_PERMUTED_AXES else []


def _can_regroup(first: Shape, second: Shape) -> bool:
    """Whether one shape results from merging adjacent axes of the other."""
    first_sizes, second_sizes = (set(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (first, second))
    return first_sizes <= second_sizes or second_sizes <= first_sizes


def _flatten_rows(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, x.shape[-1])


def _count_rows(*arrays: np.ndarray) -> tuple[int, ...]:
    return tuple(math.prod(x.shape[:-1]) for x in arrays)


def _can_share_rows(source: np.ndarray, target: np.ndarray) -> bool:
    """Sequences with fewer rows than their counterpart must be concatenated: a shorter 3-D array is a cropped one."""
    smaller = min(source, target, key=np.size)
    has_sequence_rank = {source.ndim, target.ndim} <= {2, 3} and (source.size == target.size or smaller.ndim == 2)
    return has_sequence_rank and smaller.size > 0 and source.shape[-1] == target.shape[-1]


def _find_row_layout(source: np.ndarray, target: np.ndarray) -> RowLayout | None:
    """Pair every row of the smaller array with an equal row of the larger one."""
    if not _can_share_rows(source, target):
        return None
    smaller, larger = sorted((source, target), key=np.size)
    candidates = list(itertools.takewhile(len, generate_equal_rows(smaller, larger)))
    smaller_count, larger_count = _count_rows(smaller, larger)
    if len(candidates) < smaller_count:
        return None
    # Repeated tokens give equal rows, so first try to keep the order of the rows along either leading axis.
    indices = np.arange(larger_count).reshape(larger.shape[:-1])
    selections = (_select_in_order(candidates, np.argsort(order.ravel())) for order in (indices, indices.T))
    if not (selected := next(filter(None, selections), None) or _select_distinct(candidates)):
        return None
    rows = np.arange(smaller_count), np.array(selected)
    source_rows, target_rows = rows if smaller is source else rows[::-1]
    return RowLayout(source_rows, target_rows, _count_rows(source, target))


def _select_in_order(candidates: list[np.ndarray], ranks: np.ndarray) -> list[int] | None:
    """One index from each array, such that their `ranks` increase."""
    selected: list[int] = []
    for indices in candidates:
        later = indices[ranks[indices] > ranks[selected[-1]]] if selected else indices
        if not later.size:
            return None
        selected.append(later[ranks[later].argmin()])
    return selected


def _select_distinct(candidates: list[np.ndarray]) -> list[int] | None:
    selected: dict[int, None] = {}  # an ordered set
    for indices in candidates:
        if (index := next((index for index in indices if index not in selected), None)) is None:
            return None
        selected[index] = None
    return list(selected)
