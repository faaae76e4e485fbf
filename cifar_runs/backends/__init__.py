"""One thin backend for each framework, imported on first use.

A backend module has the framework's package as `mirror`, an `adapter` for a user's code, a `Trainer`, and functions
that list the GPUs and train toy networks.
"""

import importlib
from types import ModuleType

from cifar_runs.common.errors import InputError, match_choice

FRAMEWORKS = ("torch", "chainer")


def parse_framework_name(name: str) -> str:
    """The canonical name, "torch" or "chainer", for any spelling of either."""
    return "torch" if name.lower() == "pytorch" else match_choice("framework", name, FRAMEWORKS)


def load_backend(framework: str) -> ModuleType:
    """The `backend` module of a framework. This imports the framework."""
    try:
        return importlib.import_module(f"{__name__}.{parse_framework_name(framework)}.backend")
    except ModuleNotFoundError as error:
        if error.name == "chainer":  # its message has the installation command
            raise InputError(str(error)) from None
        raise
