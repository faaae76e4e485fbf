"""Registries of known causes, and the comparisons that their matchers share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from parity_tests.comparison.codes import Cause
from parity_tests.comparison.messages import Text
from parity_tests.diagnosis.fallback import suppress_errors

MessageFields = dict[str, Any] | None  # the fields of a cause's message template, or None if it does not match


@dataclass(frozen=True)
class KnownCause:
    """A known fault.

    Attributes:
        name: Its key in docs/pitfalls.md.
        message_template: Has the fields that `match` returns, and may use the frameworks' {reference} and {port}.
        match: Takes the evidence type of the registry that the cause belongs to.
        reference: If set, the cause applies only to a reference in this framework.
        is_fitted: It solves for a factor. In a saturated or zero-initialised model, other faults fit one too.
    """

    name: str
    message_template: str
    match: Callable[[Any], MessageFields]
    reference: str | None = None
    is_fitted: bool = False


class DiagnosisContext(NamedTuple):
    reference: str = "Chainer"  # the frameworks' names
    port: str = "PyTorch"
    has_generic_values: bool = True  # the weights and inputs are random, and of ordinary magnitude


def register_cause(registry: list[KnownCause], name: str, message_template: str, **options: Any) -> Callable[..., Any]:
    """Return a decorator that appends a matcher function to `registry`. `options` are fields of `KnownCause`."""

    def register_matcher(match: Any) -> Any:
        registry.append(KnownCause(name, message_template, match, **options))
        return match

    return register_matcher


def find_matching_cause(
    registry: Iterable[KnownCause], evidence: Any, context: DiagnosisContext | None = None
) -> Text | None:
    """Return the first cause that matches `evidence`, or None, which is reported as unknown."""
    context = context or DiagnosisContext()
    for entry in registry:
        if entry.reference not in (None, context.reference) or (entry.is_fitted and not context.has_generic_values):
            continue
        if (fields := suppress_errors(None)(entry.match)(evidence)) is not None:
            settings = {key: _normalize_setting(value) for key, value in fields.items()}
            settings |= {"reference": context.reference, "port": context.port}
            return Cause.REGISTERED(name=entry.name, template=entry.message_template, fields=settings)
    return None


def find_setting_mismatch(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> MessageFields:
    """Return the key and both values of the first setting that is in both mappings and differs."""
    for key in expected:
        if key in actual and _normalize_setting(expected[key]) != _normalize_setting(actual[key]):
            return {"key": key, "expected": expected[key], "actual": actual[key]}
    return None


def _normalize_setting(value: Any) -> Any:
    """Reduce (3, 3) to 3, and round a float to 6 significant digits, so that 1 - 0.9 equals 0.1."""
    if isinstance(value, tuple | list):
        return _normalize_setting(value[0]) if len(set(value)) == 1 else tuple(value)
    if isinstance(value, float):
        return float(f"{value:.6g}")
    return value if np.isscalar(value) else str(value)  # `!=` on a tensor would not give a bool


def is_prediction_confirmed(predicted: Any, actual: Any, expected: Any, tolerance: float) -> bool:
    """Return whether `predicted` is within `tolerance` of `actual`, and 100 times closer to it than `expected` is."""
    if predicted is None or actual is None or predicted.size != actual.size:
        return False
    reference_error = abs(expected.ravel() - actual.ravel()).max() if expected.size == actual.size else np.inf
    prediction_error = abs(predicted.ravel() - actual.ravel()).max()
    return bool(prediction_error <= min(tolerance * abs(actual).max(), reference_error / 100))


def is_reportable_factor(factor: float) -> bool:
    """Whether `factor` differs from 1 in the digits that a message shows."""
    return bool(_normalize_setting(float(factor)) != 1)


def fit_scale_factor(actual: np.ndarray, expected: np.ndarray) -> float | None:
    """Return c if `actual` is c times `expected`, and otherwise None."""
    if actual.size != expected.size or not expected.any():
        return None
    actual, expected = actual.ravel(), expected.ravel()
    factor = float(actual @ expected / (expected @ expected))
    return factor if abs(actual - factor * expected).max() <= 1e-7 * abs(actual).max() else None
