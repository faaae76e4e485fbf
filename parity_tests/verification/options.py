"""A verification's options: normalising a name, and the command that repeats the verification."""

import shlex
from collections.abc import Mapping
from typing import Any

from parity_tests.comparison.codes import Note
from parity_tests.comparison.messages import Text
from parity_tests.loading.targets import Target


def normalize_name(name: str) -> str:
    """Drop case and punctuation: "NCMN-0" becomes "ncmn0"."""
    return "".join(filter(str.isalnum, name.lower()))


def build_replay_command(command: str, target: Target | None, options: Mapping[str, Any]) -> Text:
    """`mixfeat verify COMMAND` with `options`, or a note if some object cannot be named on the command line."""
    options = {name: value for name, value in options.items() if value is not None and value is not False}
    if options.get("device") == "cpu":
        del options["device"]
    if any(isinstance(value, Target) and not value.spec for value in (target, *options.values())):
        return Note.REPLAY_IN_PYTHON(command=command)
    arguments = ["mixfeat", "verify", command, *([str(target.spec)] if target else [])]
    for name, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            arguments.append(f"--{name.replace('_', '-')}")
            if value is not True:
                arguments.append(str(value.spec if isinstance(value, Target) else value))
    return shlex.join(arguments)
