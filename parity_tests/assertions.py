"""The parity suite's assertion."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from parity_tests.comparison.results import Result
from parity_tests.report.rendering import render_text

_passed_results: ContextVar[list[Result]] = ContextVar("passed_results")


def assert_agrees(result: Result) -> None:
    """Raise AssertionError unless `result` agrees.

    >>> assert_agrees(Result("output", "agrees", count=3))
    """
    if not result.agrees:
        raise AssertionError(f"{render_text(result.title)} {render_text(result.reason)}")
    _passed_results.get([]).append(result)


@contextlib.contextmanager
def collect_results() -> Iterator[list[Result]]:
    """Yield a list of the results that pass `assert_agrees` within the block, which `mixfeat verify` totals."""
    token = _passed_results.set([])
    try:
        yield _passed_results.get()
    finally:
        _passed_results.reset(token)
