"""Generates a command's options from the declarations in `Settings`."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from cifar_runs.common.option_values import OPTION_TABLES
from cifar_runs.protocol.settings import OPTIONS, SETTING_TYPES_BY_NAME


def add_setting_options[Command: Callable[..., Any]](
    names: Iterable[str] = OPTIONS, *, after: str, use_defaults: bool = True
) -> Callable[[Command], Command]:
    """A decorator that gives a command an option for each of the settings `names`. They arrive in its `**kwargs`.

    Args:
        names: The settings.
        after: The parameter that they follow in `--help`.
        use_defaults: If false, an option that is omitted is None, so that it overrides nothing.
    """

    def add_to_command(command: Any) -> Any:
        signature = inspect.signature(command)
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in signature.parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        index = list(signature.parameters).index(after) + 1
        parameters[index:index] = [_create_parameter(name, use_defaults) for name in names]
        command.__signature__ = signature.replace(parameters=parameters)
        return command

    return add_to_command


def _create_parameter(name: str, use_default: bool) -> inspect.Parameter:
    option = OPTIONS[name]
    # An option table is given one NAME=VALUE at a time, so its flag is in the singular.
    flags = [f"--{OPTION_TABLES[name]}-option"] if name in OPTION_TABLES else []
    value_type = list[str] if flags else SETTING_TYPES_BY_NAME[name]
    annotation = Annotated[value_type | None, typer.Option(*flags, help=option.help, metavar=option.metavar)]  # type: ignore[valid-type]
    default = option.default if use_default else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
