"""Passes the number of classes to a user's model."""

import re
from collections.abc import Callable, Mapping
from inspect import Parameter
from types import ModuleType
from typing import Any

from cifar_runs.user.arguments import Constructor
from parity_tests.loading.signatures import get_named_parameters, get_signature

_DOCUMENTED_NAMES = ("classes", "num_classes")
_CLASS_COUNT_NAME = re.compile(
    r"(n|nb|no|nr|num|number)_?(of_?)?(class|classes|labels|categories)|(class|classes|label)_?(count|num|number)",
    re.IGNORECASE,
)


def create_model(
    adapter: ModuleType, factory: Callable[..., Any], class_count: int, keyword: str | None, options: Mapping[str, Any]
) -> Any:
    """Call `factory` with the stored `options`, and with `class_count` as `keyword` unless that is empty.

    If `keyword` is None, the count goes to a parameter `classes` or `num_classes`, or else is the first argument.
    """
    arguments = Constructor(adapter, factory).to_keyword_arguments(options)
    if keyword is None:
        keyword = _find_documented_name(factory)
    if keyword is None:
        return factory(class_count, **arguments)
    return factory(**{keyword: class_count}, **arguments) if keyword else factory(**arguments)


def get_model_constructor(adapter: ModuleType, factory: Callable[..., Any], keyword: str | None) -> Constructor:
    """The parameters of `factory` other than the one to which `create_model` passes the number of classes."""
    if keyword is None:
        keyword = _find_documented_name(factory) or next((p.name for p in get_named_parameters(factory)), None)
    return Constructor(adapter, factory, [keyword] if keyword else [])


def find_class_count_keyword(factory: Callable[..., Any], sets_class_count: Callable[[str | None], bool]) -> str | None:
    """The `keyword` for `create_model`. `sets_class_count(keyword)` tries one out, where the names do not decide."""
    parameters = get_signature(factory).parameters
    if not parameters.keys().isdisjoint(_DOCUMENTED_NAMES):
        return None
    kinds = {parameter.kind for parameter in parameters.values()}
    takes_positional = bool(kinds - {Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD})
    named = get_named_parameters(factory)
    for index, parameter in enumerate(named):
        if _is_class_count_name(parameter.name):
            return None if index == 0 and takes_positional else parameter.name
    if takes_positional:
        default = named[0].default if named else Parameter.empty
        if default is Parameter.empty or ((default is None or type(default) is int) and sets_class_count(None)):
            return None
    return "num_classes" if Parameter.VAR_KEYWORD in kinds and sets_class_count("num_classes") else ""


def has_class_count_name(factory: Callable[..., Any]) -> bool:
    return any(_is_class_count_name(parameter.name) for parameter in get_named_parameters(factory))


def _find_documented_name(factory: Callable[..., Any]) -> str | None:
    return next((name for name in _DOCUMENTED_NAMES if name in get_signature(factory).parameters), None)


def _is_class_count_name(name: str) -> bool:
    return name in _DOCUMENTED_NAMES or bool(_CLASS_COUNT_NAME.fullmatch(name))
