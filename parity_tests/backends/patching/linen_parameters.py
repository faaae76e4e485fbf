"""Avoids the cost of Linen's check of a parameter's shape, which traces the initialiser at each call."""

import contextlib
from typing import Any
from unittest import mock

from flax.core import Scope


def check_shapes_once(checked_keys: set[Any]) -> contextlib.AbstractContextManager[Any]:
    """Within the block, a parameter is checked only for new arguments of its initialiser. `checked_keys` is updated."""
    get_checked_parameter = Scope.param

    def get_parameter(scope: Scope, name: str, initializer: Any, *args: Any, **kwargs: Any) -> Any:
        key = scope.path, name, repr((args, kwargs))
        if args and key in checked_keys:
            scope.reserve(name, "params")
            return scope.get_variable("params", name)
        value = get_checked_parameter(scope, name, initializer, *args, **kwargs)
        checked_keys.add(key)
        return value

    return mock.patch.object(Scope, "param", get_parameter)
