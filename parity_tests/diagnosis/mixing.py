"""Diagnosis of a mixing layer whose output differs from eq. 1, or whose gradient differs from eq. 2."""

from collections.abc import Mapping

import numpy as np

from parity_tests.comparison.codes import Cause, Title
from parity_tests.comparison.messages import Text
from parity_tests.diagnosis.fallback import suppress_errors
from parity_tests.diagnosis.registry import is_prediction_confirmed
from parity_tests.methods.mixing_matrix import apply_matrix, build_mixing_matrix
from parity_tests.methods.probes import Probe
from parity_tests.methods.recovery import InvalidMixingMatrixError, MixingDraws, recover_mixing

# The significands of bfloat16, float16 and float32, in bits.
_NARROWER_TYPES = ((Cause.PRECISION_LOST, 8), (Cause.PRECISION_LOST, 11), (Cause.FLOAT64_COMPUTED_IN_FLOAT32, 24))
_ROUNDING_COUNT = 8  # eps, as in the comparison of eq. 1


def diagnose_malformed_result(result: np.ndarray | None, x: np.ndarray) -> Text | None:
    """Return the cause if `result` is missing, is not finite, or differs from `x` in shape or dtype."""
    if result is None:
        return Cause.OUTPUT_DETACHED
    if result.shape != x.shape:
        return Cause.SHAPE_CHANGED
    if result.dtype != x.dtype:
        return Cause.DTYPE_CHANGED(expected=x.dtype, actual=result.dtype)
    if not np.isfinite(result).all():
        return Cause.RESULT_NOT_FINITE
    return None


@suppress_errors(None)
def diagnose_precision_loss(actual: np.ndarray, expected: np.ndarray) -> Text | None:
    """Return the cause if a narrower type holds all of `actual` exactly, and its rounding explains the error."""
    for cause, significand_bits in _NARROWER_TYPES:
        is_rounded = _is_representable(actual, significand_bits) and not _is_representable(expected, significand_bits)
        if is_rounded and _is_within_rounding(actual, expected, 2.0 ** (1 - significand_bits)):
            return cause
    return None


def _is_representable(values: np.ndarray, bit_count: int) -> bool:
    return not (np.ldexp(np.frexp(values.astype(np.float64))[0], bit_count) % 1).any()


def _is_within_rounding(actual: np.ndarray, predicted: np.ndarray, eps: float) -> bool:
    return bool(abs(actual - predicted).max() <= _ROUNDING_COUNT * eps * abs(predicted).max())


@suppress_errors(None)
def diagnose_varying_draws(probe: Probe, y: np.ndarray) -> Text | None:
    """Return the cause if the probe's markers show that the draws vary within a sample."""
    zero, one, same_channel, same_position = probe.extract_markers(y)
    if abs(zero).max() > 1e-3:
        return Cause.ZERO_FEATURE_CHANGED
    varies_by_position, varies_by_channel = (abs(marker - one).max() > 1e-3 for marker in (same_channel, same_position))
    if not varies_by_position and not varies_by_channel:
        return None
    unit = Title.POSITION
    if varies_by_channel:
        unit = Title.ELEMENT if varies_by_position else Title.CHANNEL
    is_shared = len(one) > 1 and np.ptp(one) < 1e-3
    return (Cause.DRAWS_VARY_AND_ARE_SHARED if is_shared else Cause.DRAWS_VARY_WITHIN_SAMPLE)(unit=unit)


@suppress_errors(None)
def diagnose_forward(y: np.ndarray, expected: np.ndarray) -> Text | None:
    """Diagnose an output whose identity block is a valid mixing matrix that the other features do not follow."""
    if cause := diagnose_precision_loss(y, expected):
        return cause
    if y.min() >= 0 > expected.min():
        return Cause.OUTPUT_RECTIFIED
    clamped = expected.clip(y.min(), y.max())
    if is_prediction_confirmed(clamped, y, expected, _ROUNDING_COUNT * float(np.finfo(np.float32).eps)):
        return Cause.VALUES_CLAMPED
    return None


@suppress_errors(None)
def diagnose_backward(
    gx: np.ndarray, gy: np.ndarray, expected: np.ndarray, mixing: MixingDraws, probe: Probe | None
) -> Text | None:
    a, b, perm, _ = mixing
    matrix, inverse_perm = build_mixing_matrix(a, b, perm), np.argsort(perm)
    diagonal = np.diag(np.diag(matrix))
    matrices_by_cause = {
        Cause.PERTURBATION_DETACHED: np.eye(len(a)),
        Cause.PARTNER_DETACHED: diagonal,
        Cause.BACKWARD_PERM_NOT_INVERTED: diagonal + np.eye(len(a))[perm] @ np.diag(b),
        Cause.BACKWARD_NOT_TRANSPOSED: matrix,
        Cause.BACKWARD_USES_UNPERMUTED_B: build_mixing_matrix(a, b, inverse_perm),
        Cause.BACKWARD_NOT_PERMUTED: diagonal + np.diag(b),
        Cause.BACKWARD_A_TERM_MISSING: build_mixing_matrix(0 * a, b, perm).T,
        Cause.BACKWARD_IDENTITY_TERM_MISSING: matrix.T - np.eye(len(a)),
        Cause.BACKWARD_PARTNER_SIGN: build_mixing_matrix(a, -b, perm).T,
    }
    # Only a + b is observable at a fixed point, so samples with no observed partner are excluded from the match.
    row_mask = mixing.has_partner & mixing.has_partner[inverse_perm]
    if cause := _match_fault_matrix(gx, expected, gy, matrices_by_cause, row_mask) or diagnose_precision_loss(
        gx, expected
    ):
        return cause
    if probe is not None:
        predicted = apply_matrix(probe.extract_matrix(gx).astype(np.float64), gy)
        if not np.allclose(predicted, gx, 1e-3, 1e-3 * abs(gx).max()):
            return Cause.BACKWARD_NOT_LINEAR
        if is_prediction_confirmed(predicted, gx, expected, 1e-3):
            return _diagnose_backward_draws(probe.extract_matrix(gx).T, mixing)
    return None


def _match_fault_matrix(
    result: np.ndarray,
    expected: np.ndarray,
    x: np.ndarray,
    matrices_by_cause: Mapping[Cause, np.ndarray],
    row_mask: np.ndarray,
) -> Text | None:
    """Return the first cause whose matrix, applied to `x`, reproduces `result` in the rows that `row_mask` selects."""
    error = abs(result - expected)[row_mask].max(initial=0)
    tolerance = min(1e-4 * abs(x).max(), error / 10)  # with small draws, every matrix is close to the identity
    for cause, matrix in matrices_by_cause.items():
        if error and np.allclose(result[row_mask], apply_matrix(matrix, x)[row_mask], 0, tolerance):
            return cause
    return None


def _diagnose_backward_draws(matrix: np.ndarray, mixing: MixingDraws) -> Text | None:
    """Diagnose a backward pass that is the transpose of a valid mixing `matrix`, but not of the forward's."""
    try:
        backward_draws = recover_mixing(matrix)
    except InvalidMixingMatrixError:
        return None
    both_observed = backward_draws.has_partner & mixing.has_partner
    if both_observed.sum() > 2 and (backward_draws.perm == mixing.perm)[both_observed].all():
        ratio = backward_draws.b[both_observed] / mixing.b[both_observed]
        if np.ptp(ratio) < 1e-3:
            has_equal_a = np.allclose(backward_draws.a[both_observed], mixing.a[both_observed], atol=1e-5)
            return Cause.BACKWARD_B_SCALED(ratio=ratio[0]) if has_equal_a else None
        if np.allclose(backward_draws.a[both_observed], mixing.b[both_observed], atol=1e-5):
            return Cause.BACKWARD_COEFFICIENTS_SWAPPED
    return Cause.BACKWARD_USES_OTHER_DRAWS


@suppress_errors(None)
def diagnose_explicit_forward(
    y: np.ndarray, x: np.ndarray, draws: Mapping[str, np.ndarray], mixing: MixingDraws
) -> Text | None:
    """Diagnose a wrong output of a port that takes its `draws` as arguments."""
    a, b, perm, _ = mixing
    matrix, n = build_mixing_matrix(a, b, perm), len(a)
    matrices_by_cause = {
        Cause.FORWARD_PERM_INVERTED: build_mixing_matrix(a, b, np.argsort(perm)),
        Cause.FORWARD_USES_PARTNER_B: build_mixing_matrix(a, b[perm], perm),
        Cause.PARTNER_SIGN: build_mixing_matrix(a, -b, perm),
        Cause.PERTURBATION_SIGN: build_mixing_matrix(-a, -b, perm),
        Cause.IDENTITY_TERM_MISSING: matrix - np.eye(n),
        Cause.A_TERM_MISSING: build_mixing_matrix(0 * a, b, perm),
        Cause.PERM_IGNORED: build_mixing_matrix(a, b, np.arange(n)),
        Cause.FIRST_DRAW_BROADCAST: build_mixing_matrix(np.full(n, a[0]), np.full(n, b[0]), perm),
        Cause.COEFFICIENTS_SWAPPED: build_mixing_matrix(b, a, perm),
        Cause.IGNORES_EXPLICIT_DRAWS: np.eye(n),
    }
    if "theta" in draws:
        r, theta = draws["r"], draws["theta"]
        degrees = np.radians(theta)
        matrices_by_cause |= {
            Cause.SIGN_INSTEAD_OF_SINE: build_mixing_matrix(a, r * np.sign(theta), perm),
            Cause.THETA_IN_DEGREES: build_mixing_matrix(r * np.cos(degrees), r * np.sin(degrees), perm),
            Cause.PARTNER_NOT_SCALED_BY_R: build_mixing_matrix(a, np.sin(theta), perm),
            Cause.R_SIGN_DROPPED: build_mixing_matrix(a * np.sign(r), b * np.sign(r), perm),
        }
    expected = apply_matrix(matrix, x)
    return _match_fault_matrix(y, expected, x, matrices_by_cause, np.ones(n, bool)) or diagnose_forward(y, expected)
