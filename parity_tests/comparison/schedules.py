"""Compares the values that two schedules give a hyperparameter, one for each step."""

import numpy as np

from parity_tests.comparison.codes import Cause, Reason
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result
from parity_tests.comparison.tolerances import FLOAT32_EPS, OPERATION_ERROR, SAFETY_FACTOR


def compare_schedule(
    title: Text,
    actual: np.ndarray,
    expected: np.ndarray,
    trained_steps: int,
    last_index: int | None,
    required_length: int | None,
) -> Result:
    """Compare the steps that both have. A constant factor that whole training steps have tested is allowed.

    Such a factor is legitimate: Chainer code often scales a parameter's gradient where PyTorch code scales its lr.

    Args:
        title: The result's title.
        actual: The port's values.
        expected: The reference's values.
        trained_steps: The number of leading steps that were compared as whole training steps.
        last_index: The last step that training is known to reach, if any. A later difference decides nothing.
        required_length: The number of steps that the user asked for, if any.
    """
    length = min(len(actual), len(expected))
    # A custom schedule states no end, but training does not go on long at a rate of 0.
    if last_index is None and (positive := np.flatnonzero(expected > 0)).size:
        zeros = np.flatnonzero(~(expected[positive[0] :] > 0))
        last_index = int(positive[0] + zeros[0]) if zeros.size else None
    if length < (required_length or last_index or max(len(actual), len(expected))):
        return Result(title, "unchecked", reason=Reason.SCHEDULE_RAISES(step=length + 1))
    actual, expected = actual[:length], expected[:length]
    nonzero = np.flatnonzero(expected[:trained_steps])
    factor = (actual[nonzero[0]] / expected[nonzero[0]] if nonzero.size else 0) or 1.0
    expected = factor * expected
    index = _find_first_mismatch(actual, expected)
    if index is None:
        errors, tolerances = abs(actual - expected), _compute_tolerances(expected)
        return Result(title, "agrees", length, float(errors.max()), tolerance=float(tolerances[errors.argmax()]))
    reason = Reason.SCHEDULE_MISMATCH(step=index + 1, actual=actual[index], expected=expected[index])
    if not np.isfinite(expected[index]) or (last_index is not None and index > last_index):
        return Result(title, "unchecked", index, reason=Reason.SCHEDULE_PAST_END(reason=reason))
    error = float(abs(actual[index] - expected[index]))
    return Result(title, "differs", length, error, reason, _find_shift(actual, expected))


def find_first_change(values: np.ndarray) -> int | None:
    """The first index at which `values` has covered 1% of its largest distance from its first element."""
    distances = abs(values - values[:1])
    return int(np.argmax(distances >= 0.01 * distances.max())) if distances.any() else None


def find_time_scale(actual: np.ndarray, expected: np.ndarray) -> float | None:
    """Return s, an integer above 1 or its inverse, if `actual` takes s steps for each step of `expected`."""
    for slow, fast, exponent in ((actual, expected, 1), (expected, actual, -1)):
        if (fast_index := _find_first_mismatch(fast, np.full_like(fast, fast[0]))) is None:
            continue
        # The slower one reaches the faster one's second value at a multiple of that value's index.
        matches = np.flatnonzero(abs(slow - fast[fast_index]) <= _compute_tolerances(fast)[fast_index])
        for ratio in matches[(matches % fast_index == 0) & (matches > fast_index)][:1] // fast_index:
            subsampled = slow[::ratio][: len(fast)]
            if _find_first_mismatch(subsampled, fast[: len(subsampled)]) is None:
                return float(ratio) ** exponent
    return None


def _find_shift(actual: np.ndarray, expected: np.ndarray) -> Text | None:
    if _find_first_mismatch(actual[1:], expected[:-1]) is None:
        return Cause.SCHEDULE_LATE
    return Cause.SCHEDULE_EARLY if _find_first_mismatch(actual[:-1], expected[1:]) is None else None


def _compute_tolerances(expected: np.ndarray) -> np.ndarray:
    """An update of float32 weights rounds a hyperparameter to float32. Near 0, terms as large as its peak cancel."""
    magnitudes = abs(expected)
    return FLOAT32_EPS * magnitudes + SAFETY_FACTOR * OPERATION_ERROR * np.maximum.accumulate(magnitudes)


def _find_first_mismatch(actual: np.ndarray, expected: np.ndarray) -> int | None:
    with np.errstate(invalid="ignore"):
        mismatches = np.flatnonzero(~(abs(actual - expected) <= _compute_tolerances(expected)))
    return int(mismatches[0]) if mismatches.size else None
