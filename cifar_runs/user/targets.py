"""The spelling `file.py:Name` of a user's model or method."""

import os
import re
from pathlib import Path, PurePath

_TARGET_AND_REST = re.compile(r"(.+?\.py:[\w.]+)\s*\+\s*(.*)", re.IGNORECASE | re.DOTALL)
_BUILT_IN_AND_REST = re.compile(r"([^/\\:+]*)\+\s*(.*)", re.DOTALL)


def is_target(name: str) -> bool:
    """Whether `name` refers to a user's file. No built-in model or method has a colon in its name."""
    return ":" in name or name.lower().endswith(".py")


def split_method(name: str, base_directory: Path = Path()) -> list[str]:
    """The parts of a method as typed, such as `mixfeat+cutmix.py:CutMix`. A "+" in an existing path is part of it."""
    first_name, rest = split_after_target(name)
    path = base_directory / os.path.expanduser(first_name.rpartition(":")[0])  # noqa: PTH111  (no RuntimeError)
    if not os.path.isfile(path) and (match := _BUILT_IN_AND_REST.fullmatch(name)):  # noqa: PTH113  (no OSError)
        first_name, rest = match.groups()
    return [first_name] if rest is None else [first_name, *split_method(rest, base_directory)]


def split_after_target(name: str) -> tuple[str, str | None]:
    """Split `cut.py:Cut+mixup` after its first `file.py:Name`. The second value is None if nothing follows."""
    match = _TARGET_AND_REST.fullmatch(name)
    return (match[1], match[2]) if match else (name, None)


def strip_target_directory(target: str) -> str:
    """The spelling of a target in settings and reports: `models/net.py:Net` is `net.py:Net`."""
    file, _, attribute = target.rpartition(":")
    return f"{PurePath(file).name}:{attribute}"
