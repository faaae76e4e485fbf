"""Restores the state that an optimiser's hooks and schedule keep outside the optimiser."""

import argparse
import collections
import contextlib
import functools
import io
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

_FRAMEWORK_PACKAGES = ("torch", "chainer", "numpy", "torch_port", "chainer_ref", "parity_tests")
_ATOMIC_TYPES = (str, bytes, int, float, type(None), type, types.ModuleType)


class ReachableState:
    """A snapshot of all that `roots` refer to through attributes, containers, closures and a user's globals.

    `capture_tensor(value)` returns None if `value` is not a tensor of the framework, and otherwise the functions
    that restore it. `has_iterator` tells whether an iterator was found, whose position cannot be restored.
    """

    def __init__(self, roots: Iterable[Any], capture_tensor: Callable[[Any], list[Callable[[], None]] | None]) -> None:
        self.has_iterator = False
        self._restorers: list[Callable[[], None]] = []
        pending, visited = list(roots), {}
        while pending:
            value = pending.pop()
            if isinstance(value, _ATOMIC_TYPES) or id(value) in visited:
                continue
            visited[id(value)] = value  # keeps it alive, so that its id is not reused
            if (restorers := capture_tensor(value)) is not None:
                self._restorers += restorers
            else:
                pending += self._capture_value(value)

    def restore_values(self) -> None:
        for restore in self._restorers:
            restore()

    def _capture_value(self, value: Any) -> Iterator[Any]:
        """Record how to restore `value` itself, and yield what it refers to."""
        if isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._restorers.append(functools.partial(np.copyto, value, value.copy()))
        elif isinstance(value, dict | list | set | collections.deque):
            contents = _list_contents(value)
            self._restorers.append(functools.partial(_restore_container, value, contents))
            yield from contents
        elif isinstance(value, tuple):
            yield from value
        elif isinstance(value, types.CellType):
            with contextlib.suppress(ValueError):  # the variable is not assigned yet
                self._restorers.append(functools.partial(setattr, value, "cell_contents", value.cell_contents))
                yield value.cell_contents
        elif isinstance(value, types.MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.FunctionType):
            yield from (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
            if _get_package(value) not in _FRAMEWORK_PACKAGES and not _is_from_standard_library(value):
                used_globals = {n: value.__globals__[n] for n in value.__code__.co_names if n in value.__globals__}
                self._restorers.append(functools.partial(value.__globals__.update, used_globals))
                yield from used_globals.values()
        elif isinstance(value, Iterator):
            self.has_iterator |= not isinstance(value, io.IOBase)
        elif isinstance(value, types.SimpleNamespace | argparse.Namespace) or not _is_from_standard_library(value):
            yield getattr(value, "__dict__", None)


def _get_package(value: Any) -> str:
    owner = value if isinstance(value, types.FunctionType) else type(value)
    return str(owner.__module__).partition(".")[0]


def _is_from_standard_library(value: Any) -> bool:
    """Such objects, as a logger or a lock, are shared with the rest of the process."""
    return _get_package(value) in sys.stdlib_module_names


def _list_contents(container: Any) -> list[Any]:
    """A dictionary's keys and values alternate."""
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


def _restore_container(container: Any, contents: list[Any]) -> None:
    if list(map(id, _list_contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
