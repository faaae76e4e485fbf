"""Undoes what a user's code changes in the frameworks, such as `nn.ReLU = nn.GELU`, before the next network is built.

The changes stay in effect until then, because the network that made them needs them whenever it is called.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from parity_tests.loading.locations import is_library_path

_MISSING = object()
_undo_actions: list[Callable[[], None]] = []


@contextlib.contextmanager
def record_library_patches(adapter: ModuleType) -> Iterator[None]:
    """Record the attributes of the framework's modules and classes that the block replaces, and its default dtype."""
    originals = [(owner, dict(vars(owner))) for owner in _list_namespaces(adapter)]
    default_dtype = adapter.get_default_dtype()
    try:
        yield
    finally:
        for owner, attributes in originals:
            for name, value in list(vars(owner).items()):
                original = attributes.get(name, _MISSING)
                is_override = original is not _MISSING or (isinstance(owner, type) and hasattr(owner.__base__, name))
                if value is not original and is_override and not _is_library_internal_change(name, value):
                    _undo_actions.append(functools.partial(_restore_attribute, owner, name, original, value))
        if adapter.get_default_dtype() != default_dtype:
            _undo_actions.append(functools.partial(adapter.set_default_dtype, default_dtype))


def restore_patched_libraries() -> None:
    while _undo_actions:
        _undo_actions.pop()()


@functools.cache
def _list_namespaces(adapter: ModuleType) -> list[Any]:
    namespaces = adapter.PATCHABLE_NAMESPACES
    members = [member for namespace in namespaces for member in vars(namespace).values()]
    classes = [member for member in members if isinstance(member, type) and issubclass(member, adapter.LAYER)]
    return [*namespaces, *dict.fromkeys(classes)]


def _is_library_internal_change(name: str, value: Any) -> bool:
    """A library may update its private state, or wrap its own functions when one of its modules is first imported."""
    if name.startswith("_") and not callable(value):
        return True
    code = getattr(value, "__code__", None)
    return code is not None and "<locals>" in code.co_qualname and is_library_path(Path(code.co_filename))


def _restore_attribute(owner: Any, name: str, original: Any, patch: Any) -> None:
    if vars(owner).get(name) is patch:
        if original is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
