"""Loads what a user names on the command line: `file.py:Name` or `module:Name`."""

import contextlib
import difflib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity_tests.loading.errors import LoadError
from parity_tests.loading.scope import ModuleScope


@dataclass(frozen=True)
class Target:
    """A user's object. Call it inside `with target.enable_modules():`.

    Attributes:
        value: The object.
        spec: The string that names it on the command line, or None if there is none.
        scope: The modules that were imported for it. None if the caller imported it.
    """

    value: Any
    spec: str | None = None
    scope: ModuleScope | None = None

    @property
    def title(self) -> str:
        return self.spec or getattr(self.value, "__qualname__", type(self.value).__qualname__)

    def enable_modules(self) -> contextlib.AbstractContextManager[None]:
        return self.scope.enable_modules() if self.scope else contextlib.nullcontext()


def load_target(spec_or_value: Any) -> Target:
    """Import the object that a string names, in a new scope, or wrap any other object. Raises LoadError."""
    if not isinstance(spec_or_value, str):
        return Target(spec_or_value, _find_target_spec(spec_or_value))
    location, attribute = split_target_spec(spec_or_value)
    path = resolve_source_path(location) if is_source_path(location) else None
    scope = ModuleScope(path.parent if path else Path.cwd())
    try:
        module = scope.import_file(path) if path else scope.import_module(location)
    except (Exception, SystemExit) as error:  # sys.exit(0) in a user's file must not read as success
        raise LoadError(f"{spec_or_value} could not be loaded.") from error
    return Target(get_attribute(module, attribute, location), spec_or_value, scope)


def split_target_spec(spec: str, allow_module: bool = True) -> tuple[str, str]:
    """The file or module, and the dotted attribute name, of `spec`. Raises LoadError."""
    location, _, attribute = spec.rpartition(":")
    is_valid_location = bool(location) if allow_module else is_source_path(location)
    if not is_valid_location or not all(part.isidentifier() for part in attribute.split(".")):
        raise LoadError(f"{spec!r} is not of the form file.py:Name{' or module:Name' if allow_module else ''}.")
    return location, attribute


def is_source_path(location: str) -> bool:
    return location.lower().endswith(".py")


def resolve_source_path(location: str) -> Path:
    """The absolute path of a file that must exist. Raises LoadError."""
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise LoadError(f"There is no file {location}.")
    return path


def get_attribute(module: Any, attribute: str, location: str) -> Any:
    """The object with the dotted name `attribute` in `module`. The LoadError calls the module `location`."""
    value = module
    for part in attribute.split("."):
        if not hasattr(value, part):
            names = {name.lower(): name for name in dir(value)}
            matches = difflib.get_close_matches(part.lower(), names, n=1)
            hint = f" Did you mean {names[matches[0]]!r}?" if matches else ""
            raise LoadError(f"{location} has no {attribute!r}.{hint}")
        value = getattr(value, part)
    return value


def _find_target_spec(value: Any) -> str | None:
    module_name = getattr(value, "__module__", "__main__")
    if module_name == "__main__" or (module := sys.modules.get(module_name)) is None:  # a script would run again
        return None
    location = module_name if "." in module_name else getattr(module, "__file__", None) or module_name
    return next((f"{location}:{name}" for name, member in vars(module).items() if member is value), None)
