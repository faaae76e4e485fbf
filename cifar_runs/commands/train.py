"""`mixfeat train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from cifar_runs.commands import Data, Device, Framework, Kernels, TensorBoard, handle_command_errors
from cifar_runs.commands.setting_options import add_setting_options

if TYPE_CHECKING:
    from cifar_runs.common.files import Record
    from cifar_runs.training.single_run import PlannedRun


@add_setting_options(after="framework")
def train(
    framework: Framework = "torch",
    data: Data = None,
    device: Device = "auto",
    kernels: Kernels = "auto",
    tensorboard: TensorBoard = False,
    out: Annotated[
        Path | None, Option(help="The run directory; by default under runs/, named by the settings.")
    ] = None,
    **options: Any,
) -> None:
    """Train one model. Defaults are the paper's; the same command continues an interrupted run."""
    with handle_command_errors():
        from cifar_runs.training.single_run import plan_run

        run = plan_run(framework, device, data, out, typer.echo, kernels, **options)
        log = train_with_progress(run, tensorboard)
    typer.echo(f"Finished with {log[-1]['test_error']:.2f}% test error at the last epoch. The run is in {run.out}")


def train_with_progress(run: "PlannedRun", tensorboard: bool = False, quiet: bool = False) -> "list[Record]":
    """Train with a progress bar and, unless `quiet`, a line at each checkpoint. A diverged run ends the command."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from cifar_runs.common.process import configure_malloc
    from cifar_runs.training.loop import Diverged
    from cifar_runs.training.single_run import format_epoch_record

    configure_malloc()
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(run.heading)

    def print_epoch(log: "list[Record]") -> None:
        if not quiet:
            console.print(format_epoch_record(log[-1], run.settings.epochs))

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task_id = progress.add_task("steps", total=None)
        try:
            return run.train(
                tensorboard,
                on_step=lambda step_count, total: progress.update(task_id, completed=step_count, total=total),
                on_log=print_epoch,
                on_notice=console.print,
            )
        except Diverged as error:
            typer.echo(str(error), err=True)
            raise typer.Exit(1) from None
