"""Intercepts the calls of modules whose framework has no hooks."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def intercept_module_calls(module_types: Iterable[Any], call_module: Callable[..., Any]) -> Iterator[None]:
    """Within the block, calling an instance runs `call_module(forward, module, *args, **kwargs)`."""

    def wrap_method(forward: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(forward)(lambda module, *args, **kwargs: call_module(forward, module, *args, **kwargs))

    with contextlib.ExitStack() as stack:
        for module_type, forward in [(module_type, module_type.__call__) for module_type in module_types]:
            stack.enter_context(mock.patch.object(module_type, "__call__", wrap_method(forward)))
        yield
