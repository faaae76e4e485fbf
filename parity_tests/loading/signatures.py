"""Reads the parameters of a user's function or constructor."""

import functools
import inspect
import sys
from inspect import Parameter
from typing import Any

if sys.version_info >= (3, 14):  # a user's annotation may name what is imported only for a type checker
    import annotationlib

    get_signature = functools.partial(inspect.signature, annotation_format=annotationlib.Format.FORWARDREF)
else:  # the GPU checks run from a clone, on an image with Python 3.12
    get_signature = inspect.signature


def get_named_parameters(function: Any) -> list[Parameter]:
    """The parameters other than *args and **kwargs. A constructor that only forwards them has its base class's."""
    try:
        parameters = list(get_signature(_get_constructor(function)).parameters.values())
    except ValueError:  # a compiled function
        return []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if inspect.isclass(function) and not named and any(p.kind is p.VAR_KEYWORD for p in parameters):
        base = function.__mro__[1]
        if base.__module__.partition(".")[0] not in ("torch", "chainer", "flax", "keras", "builtins"):
            return get_named_parameters(base)
    return named


def _get_constructor(function: Any) -> Any:
    """Flax NNX's metaclass has a `__call__(*args, **kwargs)`, which hides the parameters of `__init__`."""
    if isinstance(function, functools.partial):
        return functools.partial(_get_constructor(function.func), *function.args, **function.keywords)
    if inspect.isclass(function) and type(function).__module__.startswith("flax."):
        return functools.partial(function.__init__, None)
    return function
