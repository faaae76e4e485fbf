"""Options and error handling shared by the commands. Commands import slow libraries lazily, when they run."""

import contextlib
import math
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from cifar_runs.common.errors import InputError, is_out_of_memory

Framework = Annotated[str, typer.Option(help="torch or chainer.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Kernels = Annotated[str, typer.Option(help="auto, numba (CPU), triton (GPU), or torch for PyTorch's own operators.")]
Precision = Annotated[str, typer.Option(help="fp64, fp32, tf32 or bf16.")]
Data = Annotated[
    Path | None,
    typer.Option(help="The data set's archive, directory or npz file. By default CIFAR is downloaded once."),
]
TensorBoard = Annotated[bool, typer.Option("--tensorboard", help="Log to TensorBoard too, in the run directory.")]

# Status 1 is a result (diverged, differs), and Python's default for an uncaught exception, so no failure may use it.
FAILURE_STATUS = 3

_DEBOUNCE_SECONDS = 2.0


def require_new_file(out: Path) -> None:
    """Raise InputError if the output file `out` already exists, or its parent directory does not."""
    if out.exists() or not out.parent.is_dir():
        raise InputError(f"--out must name a new file in an existing directory; got {out}.")


def print_failure(error: BaseException) -> None:
    """Print one line for an allocation failure, and the traceback for any other exception."""
    if is_out_of_memory(error):
        detail = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        typer.echo(f"Error: out of memory. Free some, or use a smaller batch or model. {detail[0]}", err=True)
    else:
        typer.echo("".join(traceback.format_exception(error)), err=True, nl=False)


@contextlib.contextmanager
def handle_command_errors() -> Iterator[None]:
    """Convert exceptions to exit statuses: 2 for bad input or an I/O error, 130 for Ctrl-C, and 3 for any other."""
    try:
        with _suppress_repeated_interrupts():
            yield
    except typer.Exit:
        raise
    except (Exception, SystemExit) as error:  # a user's model may call sys.exit
        if isinstance(error, InputError | OSError) and not is_out_of_memory(error):
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(2) from None
        print_failure(error)
        raise typer.Exit(FAILURE_STATUS) from None
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command carries on from the last checkpoint.", err=True)
        raise typer.Exit(130) from None


@contextlib.contextmanager
def _suppress_repeated_interrupts() -> Iterator[None]:
    """Ignore a SIGINT that closely follows another, as `timeout` sends them, so that it cannot abort the cleanup."""
    last_interrupt = -math.inf

    def handle_interrupt(*_: object) -> None:
        nonlocal last_interrupt
        if time.monotonic() > last_interrupt + _DEBOUNCE_SECONDS:
            last_interrupt = time.monotonic()
            raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    installs_handler = in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if installs_handler:
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        if installs_handler and last_interrupt == -math.inf:  # after a SIGINT, keep it for interpreter shutdown
            signal.signal(signal.SIGINT, signal.default_int_handler)
