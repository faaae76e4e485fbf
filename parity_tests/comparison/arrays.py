"""Element-wise comparison. NaN, a wrong shape or dtype, a missing array and an empty array all fail."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, Stage, merge_results

Arrays = dict[str, np.ndarray]


def compare_arrays(title: Text, actual: ArrayLike | None, expected: ArrayLike, tolerance: ArrayLike = 0.0) -> Result:
    """Check that |actual - expected| ≤ tolerance for every element. `tolerance` is absolute and broadcasts."""
    if actual is None:
        return Result(title, "differs", reason=Reason.MISSING)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return Result(title, "differs", reason=Reason.SHAPE_MISMATCH(actual=actual.shape, expected=expected.shape))
    if actual.dtype != expected.dtype:
        return Result(title, "differs", reason=Reason.DTYPE_MISMATCH(actual=actual.dtype, expected=expected.dtype))
    if actual.size == 0:
        return Result(title, "differs", reason=Reason.EMPTY_ARRAY)
    tolerance = np.asarray(tolerance, np.float64)
    element_tolerances = np.broadcast_to(tolerance, expected.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.asarray(np.subtract(actual, expected, dtype=np.float64, order="C"))
        np.abs(errors, out=errors)
        max_index = errors.argmax()
        max_error, tolerance_at_max = float(errors.flat[max_index]), float(element_tolerances.flat[max_index])
        is_within_tolerance = max_error <= tolerance_at_max and (not tolerance.ndim or (errors <= tolerance).all())
        if is_within_tolerance and np.isfinite(tolerance).all():
            return Result(title, "agrees", actual.size, max_error, tolerance=tolerance_at_max)
        excess = np.where(np.isfinite(errors) & np.isfinite(tolerance), errors - tolerance, np.inf)
    worst_index = tuple(int(i) for i in np.unravel_index(excess.argmax(), excess.shape))
    reason = Reason.VALUE_MISMATCH(
        index=list(worst_index),
        actual=actual[worst_index],
        expected=expected[worst_index],
        tolerance=element_tolerances[worst_index],
        mismatch_count=(excess > 0).sum(),
        count=actual.size,
    )
    return Result(title, "differs", actual.size, max_error, reason, tolerance=tolerance_at_max)


def compare_array_dicts(
    title: Text,
    actual: Mapping[str, ArrayLike | None],
    expected: Mapping[str, ArrayLike],
    tolerance: Mapping[str, ArrayLike] | float = 0.0,
) -> Result:
    """Merge `compare_arrays` over all keys. A key that only one dictionary has is a difference."""
    results = [
        compare_arrays(key, actual.get(key), array, tolerance[key] if isinstance(tolerance, Mapping) else tolerance)
        for key, array in expected.items()
    ]
    results += [Result(key, "differs", reason=Reason.NOT_IN_REFERENCE) for key in actual if key not in expected]
    return merge_results(title, results)


def check_unmodified(name: Text, current: np.ndarray, original: np.ndarray) -> Result:
    """Check that a port has not changed an array in place."""
    if current.shape == original.shape and (current == original).all():
        result = Result(Title.IN_PLACE_CHANGES, "agrees", current.size, 0.0, tolerance=0.0)
    else:
        result = compare_arrays(Title.IN_PLACE_CHANGES, current, original)
        reason = Reason.MODIFIED(name=name, reason=result.reason)
        result = replace(result, reason=reason, cause=Cause.MODIFIED_IN_PLACE(name=name))
    return replace(result, stage=Stage.IN_PLACE_CHANGES)


def are_values_equal(
    actual: np.ndarray | None, expected: np.ndarray | None, relative_tolerance: float, any_order: bool = True
) -> bool:
    """Whether two arrays of any shapes hold the same values, relative to the largest magnitude in `expected`.

    With `any_order`, a permutation matches too, such as time-major against batch-major data.
    """
    if actual is None or expected is None or actual.size != expected.size:
        return False
    actual, expected = (array.ravel().astype(np.float64, copy=False) for array in (actual, expected))
    if not np.isfinite(expected.sum()):  # such as masked logits
        actual, expected = (np.where(np.isfinite(expected), array, 0) for array in (actual, expected))
    tolerance = relative_tolerance * abs(expected).max(initial=0)
    if (abs(actual - expected) <= tolerance).all():
        return True
    may_be_permutation = any_order and abs(actual.sum() - expected.sum()) <= tolerance * actual.size
    return bool(may_be_permutation and (abs(np.sort(actual) - np.sort(expected)) <= tolerance).all())
