"""The typed outcome of one check."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from parity_tests.comparison.codes import Reason
from parity_tests.comparison.messages import Code, Message, Text

# "skipped": the check does not apply. "unchecked": it applies, but could not be made.
Status = Literal["agrees", "differs", "skipped", "unchecked"]


class Stage(enum.Enum):
    """The part of a computation that a result is about."""

    OUTPUTS = enum.auto()
    GRADIENTS = enum.auto()
    STATE = enum.auto()
    INFERENCE = enum.auto()
    IN_PLACE_CHANGES = enum.auto()
    RANDOM_NUMBERS = enum.auto()
    LAYER_INPUT = enum.auto()
    LAYER = enum.auto()  # a layer's output, state or parameter gradients
    LAYER_OUTPUT_GRADIENT = enum.auto()


@dataclass(frozen=True)
class Result:
    """One check. Logic reads `status`, `reason_code`, `stage`, `layer` and `tensor`; the rest is for display.

    Attributes:
        title: What was checked.
        status: The outcome.
        count: The number of elements compared, or of draws in a statistical test.
        max_error: The largest absolute difference.
        reason: Why the check failed or was not made.
        cause: The diagnosis of a difference, if there is one.
        tolerance: The tolerance at the element with the largest difference.
        section: The heading under which the result is reported.
        stage: The part of the computation that was checked.
        layer: The port's name of the layer that was checked.
        tensor: The name of the model's input, output or state tensor that was checked.
    """

    title: Text
    status: Status
    count: int = 0
    max_error: float | None = None
    reason: Text = ""
    cause: Text | None = None
    tolerance: float | None = None
    section: Text = ""
    stage: Stage | None = None
    layer: str | None = None
    tensor: str | None = None

    @property
    def agrees(self) -> bool:
        return self.status == "agrees"

    @property
    def differs(self) -> bool:
        return self.status == "differs"

    @property
    def reason_code(self) -> Code | None:
        code = self.reason.code if isinstance(self.reason, Message) else self.reason
        return code if isinstance(code, Code) else None


def assign_section(section: Text, results: Iterable[Result]) -> list[Result]:
    return [replace(result, section=section) for result in results]


def has_difference(results: Iterable[Result]) -> bool:
    return any(result.differs for result in results)


def merge_results(title: Text, results: Iterable[Result], separator: str = " ") -> Result:
    """Merge results into one, with the reason of the first that differs or, failing that, the first unchecked one.

    The report puts `separator` between that result's title and its reason. An empty comparison differs.
    """
    results = list(results)
    merged = Result(title, "agrees", sum(result.count for result in results))
    if measured := [result for result in results if result.max_error is not None]:
        worst = measured[int(np.argmax([result.max_error or 0.0 for result in measured]))]
        merged = replace(merged, max_error=worst.max_error, tolerance=worst.tolerance)
    for status in ("differs", "unchecked"):
        if failure := next((result for result in results if result.status == status), None):
            reason = Reason.PART_FAILED(whole=title, part=failure.title, separator=separator, reason=failure.reason)
            return replace(merged, status=failure.status, reason=reason, cause=failure.cause)
    return merged if merged.count else Result(title, "differs", reason=Reason.NOTHING_COMPARED)
