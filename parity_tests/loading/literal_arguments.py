"""Reads the arguments of `file.py:Name(10, width=4)`. They are parsed as literals, and never executed."""

import ast
import copy
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from parity_tests.loading.errors import LoadError

_CALL_PATTERN = re.compile(r"(?P<spec>.+?:[^\W\d][\w.]*)\s*(?P<arguments>\(.*)", re.DOTALL)
_MAX_LENGTH = 10_000  # characters


class LiteralArguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def bind_to(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Bind copies, since a constructor may modify a list that it is given."""
        return functools.partial(function, *copy.deepcopy(self.args), **copy.deepcopy(self.kwargs))


def split_arguments(spec: str) -> tuple[str, LiteralArguments | None]:
    """`spec` without its argument list, and the arguments, or None if it has no list. Raises LoadError."""
    if (match := _CALL_PATTERN.fullmatch(spec.strip())) is None:
        return spec, None
    if len(match["arguments"]) > _MAX_LENGTH:
        raise LoadError(f"The arguments of {match['spec']} exceed the limit of {_MAX_LENGTH:,} characters.")
    try:
        call = ast.parse(f"function{match['arguments']}", mode="eval").body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise LoadError(f"The arguments in {spec!r} are not valid Python: {error.args[0]}.") from None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise LoadError(f"{spec!r} must end with its one argument list, as in file.py:Net(10, width=4).")
    kwargs = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in kwargs:
            raise LoadError(f"In {spec!r}, each keyword must be given once, as name=value; got {ast.unparse(keyword)}.")
        kwargs[keyword.arg] = _read_literal(keyword.value, spec)
    return match["spec"], LiteralArguments(tuple(_read_literal(node, spec) for node in call.args), kwargs)


def _read_literal(node: ast.expr, spec: str) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise LoadError(
            f"In {spec!r}, {ast.unparse(node)} is not a literal. An argument is a number, a quoted string, True, "
            "False, None, or a tuple, list or dictionary of these. For any other, name a function that builds it."
        ) from None
