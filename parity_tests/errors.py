"""The exceptions for a verification that cannot reach a verdict."""

import contextlib
import textwrap
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any


class CouldNotCheck(Exception):
    """No verdict is possible, for the reason in the message.

    A user's own exception is its `__cause__`. If some checks were made, `report` is their `Report`.

    >>> from parity_tests import Check, Report
    >>> try:
    ...     Report("my port", "Chainer", [Check("state", "unchecked", detail="cannot be read")]).require()
    ... except CouldNotCheck as error:
    ...     print(error)
    state: cannot be read
    """

    def __init__(self, reason: str, report: Any = None) -> None:
        super().__init__(reason)
        self.report = report

    @property
    def cause_type(self) -> str:
        """The class name of the user's exception."""
        return type(self.__cause__).__name__


class UserCodeError(CouldNotCheck):
    """A user's code raised the exception in `__cause__`."""


@contextlib.contextmanager
def wrap_user_errors(context: str, subject: str = "The port") -> Iterator[None]:
    """Turn any exception of the block into UserCodeError, with the message "SUBJECT raised TYPE CONTEXT."."""
    try:
        yield
    except CouldNotCheck:
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"{subject} raised {type(error).__name__} {context}.") from error


def try_candidates[Candidate, Value](
    candidates: Sequence[Candidate],
    function: Callable[[Candidate], Value],
    describe: Callable[[Candidate], str] = lambda candidate: "Called in another way",
) -> Value:
    """Return the first `function(candidate)` that does not raise CouldNotCheck.

    If all raise, the first error is raised. Its message gains a line for each different error of a later candidate,
    which may be the calling convention that the user's code was written for.
    """
    failures: dict[str, tuple[Candidate, CouldNotCheck]] = {}
    for candidate in candidates:
        try:
            return function(candidate)
        except CouldNotCheck as error:
            failures.setdefault(_describe_cause(error) or str(error), (candidate, error))
    (_, first_error), *others = failures.values()
    lines = [f"{describe(candidate)}: {error} {_describe_cause(error)}".rstrip() for candidate, error in others]
    first_error.args = ("\n".join([str(first_error), *lines]),)
    raise first_error


def _describe_cause(error: CouldNotCheck) -> str:
    """The user's exception and their own line that led to it, or "" if there is none."""
    if error.__cause__ is None:
        return ""
    frames = [f for f in traceback.extract_tb(error.__cause__.__traceback__) if "site-packages" not in f.filename]
    location = "".join(f" ({frame.filename}:{frame.lineno})" for frame in frames[-1:])
    return f"{error.cause_type}: {textwrap.shorten(str(error.__cause__), 300)}{location}"
