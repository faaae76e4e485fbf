"""`mixfeat export`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from cifar_runs.commands import handle_command_errors

if TYPE_CHECKING:
    from cifar_runs.training.export import ExportResult


def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A run directory.")],
    destination: Annotated[Path, Argument(metavar="FILE", help="The new .safetensors file.")],
    framework: Annotated[str | None, Option(help="torch or chainer; by default the one that trained it.")] = None,
    model: Annotated[str | None, Option(help="Your model's file.py:Name, if that was edited or moved.")] = None,
    method: Annotated[str | None, Option(help="Your method's file.py:Name, if that was edited or moved.")] = None,
    data: Annotated[
        Path | None, Option(help="The training data, if it has moved, of a run of release 0.1.0 or 0.2.0.")
    ] = None,
    allow_mismatch: Annotated[
        bool, Option("--allow-mismatch", help="Export your model even if it gives other logits without the method.")
    ] = False,
) -> None:
    """Write a run's weights under the model's own keys, with class names and normalisation as metadata."""
    with handle_command_errors():
        from cifar_runs.training.export import export_run

        result = export_run(
            run.expanduser(),
            destination.expanduser(),
            framework,
            data=data,
            model=model,
            method=method,
            allow_mismatch=allow_mismatch,
        )
    typer.echo("\n".join(_describe_result(result, destination)))


def _describe_result(result: "ExportResult", destination: Path) -> Iterator[str]:
    run, settings = result.run, result.run.settings
    status = "" if run.epoch == settings.epochs else " (unfinished)"
    yield (
        f"Wrote {destination}: {result.tensor_count:,} tensors of {settings.model} "
        f"after epoch {run.epoch} of {settings.epochs}{status}."
    )
    if result.matches_without_method:
        yield "The model gives the run's logits from them, with no method in it."
    elif settings.files.model:
        yield "The model alone does NOT give the run's logits from them."
    else:
        options = "".join(f", {name}={value}" for name, value in settings.method_settings.items() if value is not None)
        method = f"<the Method of {settings.method}>" if settings.has_user_code else repr(settings.method)
        yield f"The method is part of this network: build_model({settings.model!r}, {run.classes}, {method}{options})."
    if not result.has_class_names:
        yield "The file has no class names: the run recorded none. If its data has names, give it with --data."
