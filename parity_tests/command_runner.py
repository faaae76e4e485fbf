"""Runs a command's function and exits: with 0 if the port agrees, 1 if it differs, and 2 if it could not be checked."""

import contextlib
import functools
import json
import multiprocessing
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from parity_tests.errors import CouldNotCheck

if TYPE_CHECKING:
    from parity_tests.report import Report

_PIPE_WIDTH = 1000  # columns; in a file or a pipe, each row of a table stays on one line
_EXIT_STATUSES = {"agrees": 0, "differs": 1, "could not check": 2}


@dataclass(frozen=True)
class LazyFunction:
    """Imports "module:function" when called, so that only the process that runs it pays for the import."""

    spec: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self.spec)(*args, **kwargs)


@dataclass(frozen=True)
class CommandError:
    """An exception in picklable form. `report` is that of a ParityError or CouldNotCheck."""

    message: str
    traceback: str = ""
    report: "Report | None" = None


def run_in_process[**P, T](function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | CommandError:
    from parity_tests.checkpoints.readers import ConversionError
    from parity_tests.report import ParityError

    try:
        with contextlib.redirect_stdout(sys.stderr):  # a port's own output must not corrupt the JSON
            return function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        if isinstance(error, ParityError | CouldNotCheck) and error.report is not None:
            return CommandError(str(error), report=error.report)
        is_chainer_missing = isinstance(error, ImportError) and error.name == "chainer"
        is_expected = is_chainer_missing or isinstance(error, CouldNotCheck | ConversionError | OSError)
        traced_error = error.__cause__ if is_expected else error
        return CommandError(str(error), "".join(traceback.format_exception(traced_error)) if traced_error else "")


def run_isolated[**P, T](function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | CommandError:
    """For a user's code. A port that ends its process sends no result, so it cannot pass, whatever its exit status."""
    return _run_in_subprocess(functools.partial(run_in_process, function, *args, **kwargs))


def report_verdict_and_exit(outcome: "Report | CommandError", as_json: bool) -> NoReturn:
    from rich.console import Console

    if isinstance(outcome, CommandError):
        if outcome.report is None:
            _print_error_and_exit(outcome, "Could not check", as_json)
        outcome = outcome.report
    if as_json:
        print(outcome.to_json())
    else:
        outcome.show(Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH))
    raise typer.Exit(_EXIT_STATUSES[outcome.verdict])


def print_messages_and_exit(outcome: list[str] | CommandError, error_prefix: str) -> NoReturn:
    if isinstance(outcome, CommandError):
        _print_error_and_exit(outcome, error_prefix)
    print(*outcome, sep="\n")
    raise typer.Exit(0)


def _print_error_and_exit(error: CommandError, prefix: str, as_json: bool = False) -> NoReturn:
    print(f"{error.traceback}{prefix}: {error.message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"verdict": "could not check", "error": error.message}))
    raise typer.Exit(_EXIT_STATUSES["could not check"])


def _run_in_subprocess[T](function: Callable[[], T]) -> T | CommandError:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(function, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        return CommandError(f"The port ended its process with status {process.exitcode} before there was a verdict.")
    finally:
        process.kill()
        process.join()


def _send_result(function: Callable[[], Any], sender: Connection) -> None:
    os.dup2(2, 1)  # also redirects the output of compiled libraries
    with contextlib.suppress(KeyboardInterrupt):  # the parent process reports it
        result = function()
        sys.stderr.flush()
        sender.send(result)
