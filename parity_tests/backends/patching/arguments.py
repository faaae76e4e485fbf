"""Reads the arguments of an intercepted call, whose function may have no inspectable signature."""

from collections.abc import Mapping, Sequence
from typing import Any


def bind_arguments(args: Sequence[Any], kwargs: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """The values of the parameters in `defaults`, which lists them in positional order."""
    passed = dict(zip(defaults, args, strict=False)) | dict(kwargs)
    return {name: passed.get(name, default) for name, default in defaults.items()}
