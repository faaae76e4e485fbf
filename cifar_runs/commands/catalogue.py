"""`mixfeat list`."""

import typer

from cifar_runs.commands import Framework, handle_command_errors


def catalogue(framework: Framework = "torch") -> None:
    """List the models, and the methods with their default options."""
    with handle_command_errors():
        from cifar_runs.backends import load_backend

        framework_package = load_backend(framework).mirror
    typer.echo(f"Models (other depths and widths work too):\n  {', '.join(framework_package.MODELS)}\nMethods:")
    for name, method in framework_package.METHODS.items():
        options = [f"--{key} {getattr(method, key)}" for key in ("sigma", "alpha", "location") if getattr(method, key)]
        note = " (σ depends on the model and the data set)" if method.noise else ""
        typer.echo(f"  {name:16}{' '.join(options)}{note}".rstrip())
