"""Runs checks sequentially within a time limit, continuing after a failure, a crash or a timeout."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

from cifar_runs.gpu_check.checks import Check

_MAX_OUTPUT_CHARACTERS = 50_000


class CheckResult(NamedTuple):
    """`status` is "passed", "failed" or "timed out". `output` is the tail of its stdout and stderr."""

    status: str
    seconds: float
    exit_status: int | None
    output: str


def run_checks(checks: list[Check], seconds: float) -> Iterator[tuple[str, CheckResult]]:
    """Yield each name and result. Each check's timeout is a fraction of what remains of `seconds`."""
    deadline = time.monotonic() + seconds
    for index, check in enumerate(checks):
        weight = 2 * check.weight  # most checks finish early, so each may take twice its share
        fraction = weight / (weight + sum(later.weight for later in checks[index + 1 :]))
        yield check.name, _run_check(check, fraction * (deadline - time.monotonic()))


def _run_check(check: Check, timeout: float) -> CheckResult:
    started = time.monotonic()
    # A file, because a pipe would wait for any workers that outlive a killed check.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        command = [sys.executable, "-u", "-X", "utf8", "-X", "faulthandler", *check.arguments]
        try:
            exit_status = subprocess.run(command, stdout=output, stderr=subprocess.STDOUT, timeout=timeout).returncode
        except subprocess.TimeoutExpired:
            exit_status = None
        output.seek(0)
        output_tail = output.read()[-_MAX_OUTPUT_CHARACTERS:]
    status = "timed out" if exit_status is None else "failed" if exit_status else "passed"
    return CheckResult(status, round(time.monotonic() - started, 1), exit_status, output_tail)
