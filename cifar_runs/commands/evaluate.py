"""`mixfeat evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cifar_runs.commands import Device, handle_command_errors


def evaluate(
    run: Annotated[Path, Argument(metavar="RUN", help="A run directory; with --best, a directory of runs.")],
    best: Annotated[bool, Option("--best", help="Select the run under RUN with the lowest validation error.")] = False,
    data: Annotated[Path | None, Option(help="The run's own data, if it has moved, or other data to test on.")] = None,
    dataset: Annotated[str | None, Option(help="What --data holds: cifar10, cifar100, synthetic or custom.")] = None,
    train_data: Annotated[
        Path | None, Option(help="The training data of a run of release 0.1.0 or 0.2.0, when --data is other data.")
    ] = None,
    image_size: Annotated[
        int | None, Option(help="Resize and crop the images to this size; by default as in training.")
    ] = None,
    by_index: Annotated[
        bool, Option("--by-index", help="Match the classes of --data to the run's by label, not by name.")
    ] = False,
    framework: Annotated[str | None, Option(help="torch or chainer; by default the one that trained it.")] = None,
    device: Device = "auto",
    precision: Annotated[str | None, Option(help="fp64, fp32, tf32 or bf16; by default the run's.")] = None,
    model: Annotated[str | None, Option(help="Your model's file.py:Name, if that was edited or moved.")] = None,
    method: Annotated[
        str | None,
        Option(help="Your method's file.py:Name, if that was edited or moved. With --best, the method to select from."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with the log's keys.")] = False,
) -> None:
    """Evaluate a run's last checkpoint, in either framework, on its own data or on other data."""
    with handle_command_errors():
        import contextlib
        import sys

        from cifar_runs.common.process import configure_malloc
        from cifar_runs.report.best import select_best_run
        from cifar_runs.training.evaluation import evaluate_run

        configure_malloc()
        run, method = select_best_run(run, method) if best else (run.expanduser(), method)
        with contextlib.redirect_stdout(sys.stderr):  # keep user code's prints out of the JSON
            result = evaluate_run(
                run,
                framework,
                device,
                data=data,
                dataset=dataset,
                train_data=train_data,
                precision=precision,
                model=model,
                method=method,
                by_index=by_index,
                image_size=image_size,
            )
    typer.echo(json.dumps(result) if as_json else _format_result(result))


def _format_result(result: dict[str, Any]) -> str:
    status = "" if result["epoch"] == result["epochs"] else " (unfinished)"
    data_label = "its own data" if result["own_data"] else "other data than it was trained on"
    lines = [
        f"{result['run']} after epoch {result['epoch']} of {result['epochs']}{status}",
        f"{result['test_images']:,} test images of {data_label}; {result['framework']} on {result['device']}, "
        f"{result['precision']}",
    ]
    for split in ("validation", "test"):
        if f"{split}_error" in result:
            loss = "not finite" if result[f"{split}_loss"] is None else f"{result[f'{split}_loss']:.4f}"
            lines.append(f"{split} error {result[f'{split}_error']:.2f}%  {split} loss {loss}")
    for split, count in (result["overlap"] or {}).items():
        if count:
            lines.append(f"The weights were trained on {count:,} of the {split} images, which biases their error.")
    if result["overlap"] is None:
        lines.append("The run has no complete record of its training images, so these were not checked against them.")
    return "\n".join(lines)
