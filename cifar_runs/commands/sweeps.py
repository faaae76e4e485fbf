"""`mixfeat reproduce` and `mixfeat report`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from cifar_runs.commands import (
    FAILURE_STATUS,
    Data,
    Framework,
    Kernels,
    TensorBoard,
    handle_command_errors,
)
from cifar_runs.commands.setting_options import add_setting_options
from cifar_runs.common.errors import InputError, match_choice
from cifar_runs.protocol.settings import OPTIONS

if TYPE_CHECKING:
    from cifar_runs.sweep.reproduce import Workload

_EXPERIMENTS_HELP = (
    "table1 to table3, figure3 to figure5, figure7, ncmn-table1 to 3, ncmn-figure1 or 2, or a .toml file."
)
_OVERRIDABLE_SETTINGS = [name for name, option in OPTIONS.items() if option.in_reproduce]
_FIGURE7_PARAMETERS = ("experiments", "out", "framework", "seeds", "epochs")


@add_setting_options(_OVERRIDABLE_SETTINGS, after="seeds", use_defaults=False)
def reproduce(
    context: typer.Context,
    experiments: Annotated[list[str], Argument(metavar="EXPERIMENT...", help=_EXPERIMENTS_HELP)],
    out: Annotated[Path, Option(help="The directory for runs and the report. Experiments may share it.")] = Path(
        "results"
    ),
    framework: Framework = "torch",
    data: Data = None,
    model: Annotated[list[str] | None, Option(help="Run only these models: repeat it, or use commas.")] = None,
    method: Annotated[list[str] | None, Option(help="Run only these methods.")] = None,
    dataset: Annotated[
        list[str] | None, Option(help="Run only cifar10 or cifar100; synthetic or custom takes their place.")
    ] = None,
    seeds: Annotated[str | None, Option(help="A count (3 is 0 to 2), a list (0,2,7) or a range (5-9).")] = None,
    device: Annotated[str, Option(help="auto or cuda (every GPU), cuda:N or cpu.")] = "auto",
    kernels: Kernels = "auto",
    jobs: Annotated[
        int | None, Option(min=1, max=1024, help="On the CPU: runs at once, which split the cores.")
    ] = None,
    runs_per_gpu: Annotated[
        int | None, Option(min=1, max=64, help="Runs that share a GPU; by default 4 of a small model, else 1.")
    ] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")] = None,
    tensorboard: TensorBoard = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs and estimate their time here.")] = False,
    **overrides: Any,
) -> None:
    """Run a paper's table or figure, or your own grid, and report it. Rerun the command to resume after any stop."""
    with handle_command_errors():
        from cifar_runs.backends import parse_framework_name
        from cifar_runs.backends.kernels import KERNELS
        from cifar_runs.experiments import FIGURE7, load_experiment, resolve_built_in_name
        from cifar_runs.experiments.definition import parse_seeds
        from cifar_runs.experiments.plan import Selection
        from cifar_runs.sweep.reproduce import ExecutionOptions, build_workload, plan_sweep
        from cifar_runs.sweep.tasks import SweepConfig

        framework, out = parse_framework_name(framework), _resolve_output_directory(out)
        chosen_seeds = None if seeds is None else parse_seeds(seeds)
        if FIGURE7 in map(resolve_built_in_name, experiments):
            _check_figure7_options(context)
            from cifar_runs.analyses.figure7 import run_figure7_experiment

            return run_figure7_experiment(out, framework, chosen_seeds, overrides["epochs"])
        selection = Selection(
            {"dataset": _split_names(dataset), "model": _split_names(model), "method": _split_names(method)},
            {name: value for name, value in overrides.items() if value is not None},
            chosen_seeds,
        )
        setup = SweepConfig(
            out.absolute(),
            framework,
            data and data.expanduser().absolute(),
            tensorboard,
            match_choice("kernels", kernels, KERNELS),
        )
        loaded_experiments = [load_experiment(name_or_path) for name_or_path in experiments]
        sweeps = [plan_sweep(setup, experiment, selection, typer.echo) for experiment in loaded_experiments]
        execution_options = ExecutionOptions(device, jobs, runs_per_gpu, scheduler)
        if dry_run:
            from cifar_runs.sweep import estimate

            estimate.print_dry_run(
                build_workload(setup, sweeps, replace(execution_options, scheduler=None)), typer.echo
            )
        else:
            _run_sweep_and_report(build_workload(setup, sweeps, execution_options), out)


def report(
    directory: Annotated[
        Path, Argument(metavar="DIR", help="A sweep's directory, or any directory with runs below it.")
    ],
    out: Annotated[Path | None, Option(help="Where to write the files; by default DIR/report.")] = None,
    baseline: Annotated[
        str | None,
        Option(
            metavar="METHOD", help="Take gains against this method; by default the experiment's baseline, or vanilla."
        ),
    ] = None,
) -> None:
    """Print the results beside the papers', and write them as HTML, Markdown, CSV, LaTeX and figures."""
    with handle_command_errors():
        from cifar_runs.report.writing import write_report

        write_report(directory.expanduser(), out and _resolve_output_directory(out), baseline)


def _run_sweep_and_report(workload: "Workload", output_directory: Path) -> None:
    from cifar_runs.report.writing import write_report
    from cifar_runs.sweep.progress import TerminalProgress
    from cifar_runs.sweep.reproduce import ParityError, run_sweep

    try:
        outcome_counts = run_sweep(workload, TerminalProgress(workload.setup))
    except ParityError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(1) from None
    write_report(output_directory)
    if outcome_counts["diverged"] or outcome_counts["failed"]:
        retry = " Rerun the command to retry the failed ones." if outcome_counts["failed"] else ""
        counts = f"{outcome_counts['diverged']} diverged and {outcome_counts['failed']} failed"
        typer.echo(f"Of {outcome_counts.total()} runs, {counts}.{retry}", err=True)
        raise typer.Exit(FAILURE_STATUS if outcome_counts["failed"] else 1)


def _check_figure7_options(context: typer.Context) -> None:
    if len(context.params["experiments"]) > 1:
        raise InputError("figure7 is not a grid of CIFAR runs, so it needs a separate command.")
    for name in context.params:
        source = context.get_parameter_source(name)
        if name not in _FIGURE7_PARAMETERS and source and source.name == "COMMANDLINE":
            raise InputError(
                f"--{name.replace('_', '-')} does not apply to figure7, a toy problem on the CPU. "
                "It takes --out, --framework, --seeds and --epochs."
            )


def _split_names(option_values: list[str] | None) -> list[str]:
    """Split at commas. A comma before a bare number is part of the name, as in DenseNet-BC(40, 48)."""
    return [
        name.strip()
        for text in option_values or []
        for name in re.split(r",(?!\s*\d+\s*(?:\)|,|$))", text)
        if name.strip()
    ]


def _resolve_output_directory(path: Path) -> Path:
    if (path := path.expanduser()).exists() and not path.is_dir():
        raise InputError(f"{path} is a file, and --out needs a directory.")
    return path
