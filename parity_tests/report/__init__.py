"""The public form of a verification's results. This is the only package that turns a result into text."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Literal

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text as RichText

from parity_tests.comparison.codes import Cause, Note
from parity_tests.comparison.messages import Message, Text
from parity_tests.errors import CouldNotCheck
from parity_tests.report.rendering import render_text

if TYPE_CHECKING:  # the command's own process only prints a report, and need not import NumPy
    from parity_tests.comparison.results import Result

_STATUS_STYLES = {"agrees": "green", "differs": "bold red", "skipped": "dim", "unchecked": "yellow"}
_MAX_ROWS_PER_CAUSE = 3  # more failures with one cause are printed as the first, and a count


@dataclass(frozen=True)
class Check:
    """One row of a report.

    Attributes:
        name: What was checked.
        status: "agrees" or "differs"; "skipped" if it does not apply; "unchecked" if it does but could not be made.
        compared: The number of elements, or of draws in a statistical check.
        largest: The largest absolute difference.
        detail: The worst element with what was expected, a p-value, or why there is no result.
        cause: The diagnosis of a difference. None is reported as unknown.
        allowance: The tolerance at the element with the largest difference.
        topic: The heading under which the row is shown.

    >>> Check("output", "agrees", compared=12, largest=1e-16, allowance=1e-15).status
    'agrees'
    """

    name: str
    status: Literal["agrees", "differs", "skipped", "unchecked"]
    compared: int = 0
    largest: float | None = None
    detail: str = ""
    cause: str | None = None
    allowance: float | None = None
    topic: str = ""


@dataclass
class Report:
    """The checks of one subject against one reference. `verdict` follows from them alone.

    Attributes:
        subject: What was checked.
        reference: What it was compared with.
        checks: The rows of the table. `failures` has those that differ.
        replay: A command that repeats this verification.
        notes: How the subject was called, and remarks that do not affect the verdict.
        initializer_differences: The port's parameters whose initial distribution differs from the reference's.

    >>> Report("my port", "Chainer", [Check("output", "agrees", 12), Check("state", "unchecked")]).verdict
    'could not check'
    """

    subject: str
    reference: str
    checks: list[Check] = field(default_factory=list)
    replay: str = ""
    notes: list[str] = field(default_factory=list)
    initializer_differences: list[str] = field(default_factory=list)

    def filter_checks(self, status: str) -> list[Check]:
        return [check for check in self.checks if check.status == status]

    @property
    def failures(self) -> list[Check]:
        return self.filter_checks("differs")

    @property
    def verdict(self) -> Literal["agrees", "differs", "could not check"]:
        if self.failures:
            return "differs"
        compared = any(check.compared for check in self.filter_checks("agrees"))
        return "agrees" if compared and not self.filter_checks("unchecked") else "could not check"

    def require(self) -> "Report":
        """Return this report if it agrees, and otherwise raise, so a test cannot pass by ignoring the result."""
        if self.verdict == "differs":
            raise ParityError(self)
        if self.verdict != "agrees":
            raise CouldNotCheck(self.explain() or f"Nothing of {self.subject} was compared.", self)
        return self

    def explain(self) -> str:
        """Each likely cause with its failures, what could not be checked, and the command that replays them."""
        lines = []
        for cause, checks in _group_by_cause(self.failures).items():
            if cause == render_text(Cause.FOLLOWS_FROM_ABOVE):
                lines.append(f"As a result, these differ too: {'; '.join(check.name for check in checks)}")
                continue
            shown, omitted = _split_repeated_failures(checks)
            lines.append(f"Likely cause: {cause or 'unknown'}")
            lines += [f"  {check.name}: {check.detail}" for check in shown]
            if omitted:
                lines.append(f"  and {len(omitted)} more, from {omitted[0].name} to {omitted[-1].name}")
        lines += [f"{check.name}: {check.detail}" for check in self.filter_checks("unchecked")]
        if lines and self.replay:
            lines.append(f"Replay: {self.replay}")
        return "\n".join(lines)

    def format_verdict(self) -> str:
        skipped = [check.name for check in self.filter_checks("skipped")] if self.verdict == "agrees" else []
        exclusions = f" Does not apply: {'; '.join(skipped)}." if skipped else ""
        if self.verdict == "agrees" and self.initializer_differences:
            exclusions += f" Initial distributions differ: {', '.join(self.initializer_differences)}."
        return f"{self.subject}: {self.verdict}.{exclusions} Reference: {self.reference}."

    def to_json(self) -> str:
        fields = asdict(self)
        for check in fields["checks"]:
            for key in ("largest", "allowance"):
                if check[key] is not None and not math.isfinite(check[key]):
                    check[key] = None  # JSON has no NaN; the detail gives the value
        return json.dumps({"verdict": self.verdict, **fields}, indent=2, ensure_ascii=False)

    def show(self, console: Console) -> None:
        """Print a table, grouped by topic, then the notes, the failures and the verdict."""
        table = Table(box=None, pad_edge=False)
        table.add_column("Check")
        for title in ("Compared", "Difference", "Allowed"):
            table.add_column(title, justify="right", no_wrap=True)
        table.add_column("Result", no_wrap=True)
        for topic in dict.fromkeys(check.topic for check in self.checks):
            if topic:
                table.add_row(RichText(topic, "bold"))
            checks = [check for check in self.checks if check.topic == topic]
            groups = list(map(_split_repeated_failures, _group_by_cause(checks).values()))
            omitted_counts = {id(shown[0]): len(omitted) for shown, omitted in groups}
            omitted_ids = {id(check) for _, omitted in groups for check in omitted}
            for check in (check for check in checks if id(check) not in omitted_ids):
                name = RichText(check.name, overflow="fold")
                if omitted_count := omitted_counts.get(id(check)):
                    name.append(f" (and {omitted_count} more with this cause)", "dim")
                if check.status in ("agrees", "skipped") and check.detail:
                    name.append(f" ({check.detail})", "dim")
                count = f"{check.compared:,}" if check.compared else ""
                numbers = ("" if value is None else f"{value:.2g}" for value in (check.largest, check.allowance))
                indented = Padding(name, (0, 0, 0, 2 if topic else 0), expand=False)
                table.add_row(indented, count, *numbers, RichText(check.status, _STATUS_STYLES[check.status]))
        console.print(table)
        for text in filter(None, (*self.notes, self.explain(), self.format_verdict())):
            console.print(RichText(text), soft_wrap=True)


def _group_by_cause(checks: Iterable[Check]) -> dict[str | None, list[Check]]:
    """The failures among `checks`, in order of each cause's first occurrence."""
    groups: dict[str | None, list[Check]] = {}
    for check in checks:
        if check.status == "differs":
            groups.setdefault(check.cause, []).append(check)
    return groups


def _split_repeated_failures(checks: list[Check]) -> tuple[list[Check], list[Check]]:
    """The failures of one cause to print, and those to omit. Those of an unknown cause may be unrelated."""
    return (checks[:1], checks[1:]) if checks[0].cause and len(checks) > _MAX_ROWS_PER_CAUSE else (checks, [])


class ParityError(AssertionError):
    """A port differs from the reference. `report` says where and why.

    >>> try:
    ...     Report("my port", "Chainer", [Check("output", "differs", cause="eps is 1e-5")]).require()
    ... except ParityError as error:
    ...     print(error.report.failures[0].cause)
    eps is 1e-5
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"{self.report.subject} differs from {self.report.reference}\n{self.report.explain()}"


def create_report(
    subject: Text, reference: Text, results: Iterable["Result"], replay: Text = "", notes: Iterable[Text] = ()
) -> Report:
    checks, notes = list(map(render_result, results)), list(notes)
    report = Report(
        render_text(subject), render_text(reference), checks, render_text(replay), list(map(render_text, notes))
    )
    for note in notes:
        if isinstance(note, Message) and note.code is Note.INITIALIZERS_DIFFER:
            report.initializer_differences += dict(note.values)["names"]
    return report


def render_result(result: "Result") -> Check:
    return Check(
        name=render_text(result.title),
        status=result.status,
        compared=result.count,
        largest=result.max_error,
        detail=render_text(result.reason),
        cause=None if result.cause is None else render_text(result.cause),
        allowance=result.tolerance,
        topic=render_text(result.section),
    )
