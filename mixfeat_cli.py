"""The `mixfeat` command."""

import importlib.metadata
import sys
from typing import Annotated

import typer

import cifar_runs.cli
import parity_tests.cli
from cifar_runs.commands import FAILURE_STATUS, print_failure

app = typer.Typer(
    help="MixFeat and NCMN in Chainer and PyTorch: verify a port, train, and reproduce the papers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(parity_tests.cli.app)
app.add_typer(cifar_runs.cli.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"mixfeat {importlib.metadata.version('mixfeat')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a Windows pipe cannot encode σ
    try:
        app(prog_name="mixfeat")
    except Exception as error:
        print_failure(error)
        sys.exit(FAILURE_STATUS)


if __name__ == "__main__":
    main()
