"""`mixfeat demo`."""

import tempfile
from pathlib import Path

import typer

from cifar_runs.commands import handle_command_errors

_LOSS_TOLERANCE = 1e-9


def demo() -> None:
    """Train briefly in both frameworks from one seed, and show the curves side by side."""
    with handle_command_errors():
        from rich.console import Console
        from rich.table import Table

        from cifar_runs.commands.train import train_with_progress
        from cifar_runs.data import load_dataset
        from cifar_runs.training.options import resolve_settings
        from cifar_runs.training.single_run import PlannedRun

        settings = resolve_settings(
            "chainer",
            model="resnet8",
            dataset="synthetic",
            epochs=8,
            train_size=64,
            test_size=64,
            batch_size=16,
            precision="fp64",
        )
        dataset = load_dataset(settings.dataset)
        with tempfile.TemporaryDirectory() as temporary_directory:
            logs = [
                train_with_progress(
                    PlannedRun(settings, dataset, Path(temporary_directory, name), name, "cpu"), quiet=True
                )
                for name in ("chainer", "torch")
            ]

    table = Table("Epoch", "lr", "Chainer's loss", "", "PyTorch's loss", "", "Test errors", box=None, pad_edge=False)
    max_loss = max(record["train_loss"] for log in logs for record in log)
    for records in zip(*logs, strict=True):
        curves = []
        for record in records:
            loss = record["train_loss"]
            curves += [f"{loss:.10f}", "#" * round(8 * loss / max_loss)]
        errors = " ".join(f"{record['test_error']:.0f}%" for record in records)
        table.add_row(str(records[0]["epoch"]), f"{records[0]['lr']:g}", *curves, errors)
    Console().print(table)
    max_difference = max(
        abs(chainer_record["train_loss"] - torch_record["train_loss"])
        for chainer_record, torch_record in zip(*logs, strict=True)
    )
    losses_agree = max_difference <= _LOSS_TOLERANCE
    relation = "within" if losses_agree else "BEYOND"
    typer.echo(f"In float64 the losses differ by at most {max_difference:.1e}: {relation} {_LOSS_TOLERANCE:g}.")
    raise typer.Exit(0 if losses_agree else 1)
