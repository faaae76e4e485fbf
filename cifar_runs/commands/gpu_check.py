"""`mixfeat gpu-check`."""

import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cifar_runs.commands import handle_command_errors, require_new_file
from cifar_runs.common.errors import match_choice

_CHECK_TIME_FRACTION = 0.97  # of --minutes; the rest is for start-up and for killing a check that times out


def gpu_check(
    device: Annotated[str, Option(help="cuda or cuda:N; cpu is a dry run.")] = "cuda",
    only: Annotated[list[str] | None, Option(help="Only the check of this name; repeatable.")] = None,
    minutes: Annotated[float, Option(min=0.01, max=1440, help="The command ends within this time.")] = 20,
    out: Annotated[Path, Option(help="Write the results to this new JSON file.")] = Path("gpu-check.json"),
) -> None:
    """Check parity, training, resuming and speed on a GPU, in both frameworks. Needs no data and no network."""
    with handle_command_errors(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as working_directory:
        import importlib.metadata
        import json

        from cifar_runs.common.files import write_atomically
        from cifar_runs.gpu_check.checks import list_checks
        from cifar_runs.gpu_check.runner import run_checks

        device = device if re.fullmatch(r"cuda:\d+", device) else match_choice("device", device, ("cuda", "cpu"))
        checks = list_checks(device, Path(working_directory))
        names = [check.name for check in checks]
        selected = {match_choice("check", name, names) for name in only or names}
        require_new_file(out)

        results = {name: {"status": "not run"} for name in names}
        header = {"format": 1, "mixfeat": importlib.metadata.version("mixfeat"), "device": device}

        def write_results() -> None:
            write_atomically(out, (json.dumps({**header, "checks": results}, indent=1) + "\n").encode())

        write_results()
        for name, result in run_checks(
            [check for check in checks if check.name in selected], 60 * minutes * _CHECK_TIME_FRACTION
        ):
            results[name] = result._asdict()
            write_results()
            last_line = "" if result.status == "passed" else result.output.strip().rpartition("\n")[2]
            typer.echo(f"{name:<17} {result.status:<9} {result.seconds:5.0f} s  {last_line}".rstrip())

    passed = sum(result["status"] == "passed" for result in results.values())
    location = "in a dry run on the CPU, which verifies no GPU" if device == "cpu" else f"on {device}"
    typer.echo(f"{passed} of {len(selected)} checks passed {location}. Their output is in {out}")
    raise typer.Exit(0 if passed == len(selected) else 1)
