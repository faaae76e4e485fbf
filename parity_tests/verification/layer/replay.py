"""Replays one call of a mixing layer through the reference, with the draws that were recovered from it or given."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from parity_tests.backends.registry import get_backend
from parity_tests.comparison.arrays import compare_arrays
from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result
from parity_tests.comparison.tolerances import FLOAT32_EPS
from parity_tests.diagnosis.mixing import (
    diagnose_backward,
    diagnose_explicit_forward,
    diagnose_forward,
    diagnose_malformed_result,
    diagnose_varying_draws,
)
from parity_tests.methods.distributions import CoefficientDistribution, compute_coefficients
from parity_tests.methods.mixing_matrix import apply_matrix, build_mixing_matrix, compute_mixing_tolerance
from parity_tests.methods.probes import Probe
from parity_tests.methods.recovery import InvalidMixingMatrixError, MixingDraws, recover_mixing

# From x, gy and the draws to y and gx.
ReferenceFunction = Callable[[np.ndarray, np.ndarray, MixingDraws], tuple[np.ndarray, np.ndarray]]


def mix_with_matrix(x: np.ndarray, gy: np.ndarray, mixing: MixingDraws) -> tuple[np.ndarray, np.ndarray]:
    matrix = build_mixing_matrix(mixing.a, mixing.b, mixing.perm)
    return apply_matrix(matrix, x), apply_matrix(matrix.T, gy)


def mix_with_chainer(x: np.ndarray, gy: np.ndarray, mixing: MixingDraws) -> tuple[np.ndarray, np.ndarray]:
    backend = get_backend("chainer")
    y, backward = backend.run_training(
        lambda x: backend.mirror.mix(x, mixing.a, mixing.b, mixing.perm), [x.astype(np.float64)]
    )
    return y.astype(x.dtype), backward(gy.astype(np.float64))[0].astype(gy.dtype)


@dataclass(frozen=True)
class Replay:
    """The result for a call's output. If that agrees, `check_gradient` gives the result for the input's gradient."""

    forward: Result
    mixing: MixingDraws | None = None
    check_gradient: Callable[[np.ndarray | None], Result] | None = None


def replay_recovered_draws(
    probe: Probe, y: np.ndarray, distribution: CoefficientDistribution, reference: ReferenceFunction
) -> Replay:
    if malformed := check_malformed_output(y, probe.x):
        return Replay(malformed)
    matrix = probe.extract_matrix(y)
    try:
        mixing = recover_mixing(matrix)
    except InvalidMixingMatrixError as error:
        cause = diagnose_varying_draws(probe, y) or error.cause
        return Replay(Result(Title.FORWARD, "differs", y.size, reason=_describe_extra_partner(matrix), cause=cause))
    # A fixed point reveals only a + b, so its terms are bounded by the distribution.
    magnitudes = abs(mixing.a) + 2 * distribution.coefficient_bound * ~mixing.has_partner, abs(mixing.b)

    def diagnose_output(expected: np.ndarray) -> Text:
        return diagnose_varying_draws(probe, y) or diagnose_forward(y, expected) or Cause.LAYER_NOT_LINEAR

    # A port may store its draws in float32 and round them differently in backward, whatever the dtype of x.
    return _replay_mixing(probe, y, mixing, magnitudes, reference, diagnose_output, FLOAT32_EPS)


def replay_explicit_draws(
    probe: Probe, y: np.ndarray, draws: dict[str, np.ndarray], reference: ReferenceFunction
) -> Replay:
    if malformed := check_malformed_output(y, probe.x):
        return Replay(malformed)
    a, b = compute_coefficients(draws)
    mixing = MixingDraws(a, b, draws["perm"], draws["perm"] != np.arange(len(a)))
    # The error of a cosine is an ulp of 1, and not of its value, so r bounds both terms.
    magnitudes = (abs(draws["r"]), abs(draws["r"])) if "r" in draws else (abs(a), abs(b))
    return _replay_mixing(
        probe, y, mixing, magnitudes, reference, lambda _: diagnose_explicit_forward(y, probe.x, draws, mixing)
    )


def check_malformed_output(y: np.ndarray, x: np.ndarray) -> Result | None:
    """A failing result if `y` is not finite, or lacks the shape or dtype of `x`."""
    if (cause := diagnose_malformed_result(y, x)) is None:
        return None
    if (y.shape, y.dtype) != (x.shape, x.dtype):
        return replace(compare_arrays(Title.FORWARD, y, x), cause=cause)
    index = np.argwhere(~np.isfinite(y))[0].tolist()
    reason = Reason.ELEMENT_NOT_FINITE(index=index, value=y[tuple(index)])
    return Result(Title.FORWARD, "differs", y.size, reason=reason, cause=cause)


def _describe_extra_partner(matrix: np.ndarray) -> Text:
    """Name the largest off-diagonal entry that is not the maximum of both its row and its column."""
    weights = abs(matrix) * (1 - np.eye(len(matrix)))
    indices = np.arange(len(weights))
    weights[(weights.argmax(axis=1)[:, None] == indices) & (weights.argmax(axis=0) == indices[:, None])] = 0
    row, column = np.unravel_index(weights.argmax(), weights.shape)
    return Reason.EXTRA_PARTNER(output=row, sample=column, weight=matrix[row, column])


def _replay_mixing(
    probe: Probe,
    y: np.ndarray,
    mixing: MixingDraws,
    magnitudes: tuple[np.ndarray, np.ndarray],
    reference: ReferenceFunction,
    diagnose_output: Callable[[np.ndarray], Text | None],
    backward_eps: float | None = None,
) -> Replay:
    """`magnitudes` bound a and b."""
    expected_y, expected_gx = reference(probe.x, probe.gy, mixing)
    # The tolerance for two evaluations is doubled, since recovering the coefficients or taking a cosine is a third.
    forward = compare_arrays(
        Title.FORWARD, y, expected_y, 2 * compute_mixing_tolerance(*magnitudes, mixing.perm, probe.x)
    )
    if forward.differs:
        return Replay(replace(forward, cause=diagnose_output(expected_y)))

    def check_gradient(gx: np.ndarray | None) -> Result:
        tolerance = 2 * compute_mixing_tolerance(*magnitudes, mixing.perm, probe.gy, backward=True, eps=backward_eps)
        result = compare_arrays(Title.BACKWARD, gx, expected_gx, tolerance)
        if result.agrees:
            return result
        if (cause := diagnose_malformed_result(gx, probe.gy)) is None and gx is not None:
            cause = diagnose_backward(gx, probe.gy, expected_gx, mixing, probe if probe.columns.size else None)
        return replace(result, cause=cause)

    return Replay(forward, mixing, check_gradient)
