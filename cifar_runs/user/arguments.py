"""Checks option values against the parameters of a user's constructor, and converts them to its arguments.

A parameter's type is its annotation, or else the type of its default. Settings store a value as canonical JSON.
"""

import ast
import collections.abc
import contextlib
import dataclasses
import enum
import functools
import inspect
import os
import sys
import typing
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cifar_runs.common.errors import InputError
from cifar_runs.common.option_values import OptionText, encode_option_value
from parity_tests.loading.signatures import get_signature

_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_LAYER_MODULES = {  # by framework: where an option may name a class or a function
    "torch": ("torch.nn", "torch.nn.functional"),
    "chainer": ("chainer.links", "chainer.functions"),
}
_TYPE_NAMES = {int: "a whole number", float: "a number", str: "a string", bool: "true or false", Any: "a JSON value"}


class Argument:
    """A keyword parameter of a user's constructor.

    Args:
        parameter: The parameter.
        module_globals: The namespace of the function that declares it.
        adapter: The framework's adapter.
    """

    def __init__(self, parameter: Parameter, module_globals: dict[str, Any], adapter: ModuleType) -> None:
        self.parameter, self._globals, self._adapter = parameter, module_globals, adapter

    @functools.cached_property
    def default(self) -> Any:
        """The default as settings store it. `Parameter.empty` if there is none, or if it has no JSON form."""
        default = self.parameter.default
        if default is not Parameter.empty:
            if self._takes_callable and default is not None:
                return next((name for name, value in self._callables.items() if value is default), Parameter.empty)
            with contextlib.suppress(TypeError, ValueError):
                return self._normalize_json(_to_json(default))
        return Parameter.empty

    def to_canonical_value(self, value: Any, subject: str) -> Any:
        """`value` as settings store it. Raises InputError, whose message calls the parameter `subject`."""
        candidates = [_parse_text(value), str(value)] if isinstance(value, OptionText) else [value]
        if isinstance(value, str) and value.lower() == "none":  # TOML has no null
            is_choice = repr(str(value)) in repr(self._annotation)
            candidates = [str(value)] if is_choice else [None, str(value)]
        for candidate in candidates:
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                return self._normalize_json(_to_json(candidate))
            if self._annotation is Any:  # text that is a literal does not fall back to a string
                break
        raise InputError(f"{subject} must be {self._describe_type()}; got {candidates[0]!r:.80}.{self._get_hint()}")

    def to_python_value(self, value: Any) -> Any:
        """The object that the constructor receives for a stored value, such as a tuple for a list."""
        if self._takes_callable:
            if value is None and self._allows_none:
                return None
            if not isinstance(value, str) or value not in self._callables:
                raise ValueError(f"{value!r} names no class or function")
            return self._callables[value]
        return _validate_json(self._type_adapter, value)

    def _normalize_json(self, value: Any) -> Any:
        if self._takes_callable:
            converted = self.to_python_value(value)
            return next((name for name, other in self._callables.items() if other is converted), None)
        # 64.0 and 1e3 are whole numbers. A declared union, or an unknown type, keeps 1.0 distinct from 1.
        keeps_floats = self._declared_type is not None or self._annotation is Any
        if keeps_floats:
            with contextlib.suppress(ValueError):
                return _to_json(self.to_python_value(value))
        return _to_json(self.to_python_value(_convert_whole_floats(value)))

    @functools.cached_property
    def _declared_type(self) -> Any:
        """The annotation. None if it is missing, cannot be evaluated, or contradicts the default."""
        annotation, default = self.parameter.annotation, self.parameter.default
        if annotation is Parameter.empty:
            return None
        with contextlib.suppress(Exception):  # evaluating a string annotation may raise anything
            holder = SimpleNamespace(__annotations__={"value": annotation})
            annotation = typing.get_type_hints(holder, self._globals, include_extras=True)["value"]
            if not _is_callable_type(annotation):
                type_adapter = _create_type_adapter(annotation)
                if isinstance(default, bool | int | float | str):
                    _validate_json(type_adapter, _convert_whole_floats(_to_json(default)))
            return annotation
        return None

    @functools.cached_property
    def _annotation(self) -> Any:
        if self._declared_type is None:
            return _infer_type(self.parameter.default)
        return self._declared_type | None if self.parameter.default is None else self._declared_type

    @functools.cached_property
    def _type_adapter(self) -> Any:
        return _create_type_adapter(self._annotation)

    @property
    def _allows_none(self) -> bool:
        return type(None) in typing.get_args(self._annotation)

    @property
    def _takes_callable(self) -> bool:
        default = self.parameter.default
        has_callable_default = default is not Parameter.empty and (
            inspect.isclass(default) or inspect.isroutine(default)
        )
        return has_callable_default or _is_callable_type(self._declared_type)

    @property
    def _layer_modules(self) -> tuple[str, ...]:
        return _LAYER_MODULES[self._adapter.LAYER_NAME.partition(".")[0]]

    @functools.cached_property
    def _callables(self) -> dict[str, Any]:
        """What a value may name. A stored run can come from anyone, so this has no arbitrary library function."""
        callables = {
            name: value
            for module_name in self._layer_modules
            for name, value in vars(sys.modules[module_name]).items()
            if not name.startswith("_") and (inspect.isclass(value) or inspect.isroutine(value))
        }
        for name, value in self._globals.items():
            is_layer_class = inspect.isclass(value) and issubclass(value, self._adapter.LAYER)
            if is_layer_class or (callable(value) and getattr(value, "__module__", "") == self._globals["__name__"]):
                callables[name] = value
        return callables

    def _describe_type(self) -> str:
        if self._takes_callable:
            modules = " or ".join(self._layer_modules)
            return f"the name, without a prefix, of a class or function in its file or in {modules}"
        if inspect.isclass(self._annotation) and issubclass(self._annotation, enum.Enum):
            return f"one of {', '.join(repr(member.value) for member in self._annotation)}"
        return _TYPE_NAMES.get(self._annotation) or f"of type {inspect.formatannotation(self._annotation)}"

    def _get_hint(self) -> str:
        if isinstance(self.default, list):
            return f" In a [[grid]], a list is swept, so one such value is written [{self.default!r:.80}]."
        if self._declared_type is not None or self._annotation is Any or self._takes_callable:
            return ""
        return f" That is the type of its default, {self.parameter.default!r:.80}; an annotation can declare another."


class Constructor:
    """The keyword parameters of a user's class or function.

    Args:
        adapter: The framework's adapter.
        factory: The class or function.
        reserved_names: The parameters that get their values from elsewhere, such as the number of classes.

    Attributes:
        arguments: The other parameters that it declares, by name.
        has_var_keyword: Whether it has `**kwargs`.
    """

    def __init__(self, adapter: ModuleType, factory: Callable[..., Any], reserved_names: Collection[str] = ()) -> None:
        self.factory, self.reserved_names, self._adapter = factory, reserved_names, adapter
        self._parameters = _get_parameters(factory)
        self.arguments = {
            parameter.name: Argument(parameter, _get_globals(factory), adapter)
            for parameter in self._parameters
            if parameter.kind in _KEYWORD_KINDS and parameter.name not in reserved_names
        }
        self.has_var_keyword = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in self._parameters)

    def get_argument(self, name: str) -> Argument:
        """A declared parameter, or else one that goes to `**kwargs`, with its type from a base class if possible."""
        if name in self.arguments:
            return self.arguments[name]
        for base in inspect.getmro(self.factory)[1:] if inspect.isclass(self.factory) else ():
            if argument := Constructor(self._adapter, base).arguments.get(name):
                return argument
        return Argument(Parameter(name, Parameter.KEYWORD_ONLY), _get_globals(self.factory), self._adapter)

    def to_keyword_arguments(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments for stored `options`. Each call creates new objects."""
        return {name: self.get_argument(name).to_python_value(value) for name, value in options.items()}

    def is_keyword_rejected(self, name: str) -> bool:
        """Whether a call with the keyword `name` raises an error that says that it is unexpected."""
        required = [p for p in self._parameters if p.default is Parameter.empty and p.kind in _KEYWORD_KINDS]
        try:
            self.factory(**{parameter.name: 10 for parameter in required}, **{name: 1})
        except Exception as error:
            return name in str(error) and any(word in str(error).lower() for word in ("unexpected", "unknown"))
        return False


def _get_parameters(factory: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(get_signature(factory).parameters.values())
    except ValueError:  # a compiled function
        return []


def _get_globals(factory: Any) -> dict[str, Any]:
    while isinstance(factory, functools.partial):
        factory = factory.func
    return getattr(inspect.unwrap(factory.__init__ if inspect.isclass(factory) else factory), "__globals__", {})


def _is_callable_type(annotation: Any) -> bool:
    """Whether `annotation` is `type[...]` or `Callable[...]`, or one of them or None."""
    members = [annotation]
    if type(None) in typing.get_args(annotation) and typing.get_origin(annotation) is not collections.abc.Callable:
        members = [member for member in typing.get_args(annotation) if member is not type(None)]
    return all((typing.get_origin(member) or member) in (type, collections.abc.Callable) for member in members)


def _infer_type(default: Any) -> Any:
    if default is None or default is Parameter.empty:
        return Any
    if isinstance(default, np.generic):
        return _infer_type(default.item())
    if type(default) is int and default in (0, 1):  # as in `rate=0` or `scale=1`
        return int | float
    if type(default) in (tuple, list):
        item_types = {type(item) for item in default}
        item_type = float if item_types == {int, float} else Any
        if len(item_types) == 1:
            item_type = _infer_type(max(default) if item_types == {int} else default[0])
        return tuple[item_type, ...] if type(default) is tuple else list[item_type]  # type: ignore[valid-type]
    return type(default)


def _create_type_adapter(annotation: Any) -> Any:
    import pydantic  # slow to import

    # In a tuple, since a dataclass alone takes no config.
    config = pydantic.ConfigDict(arbitrary_types_allowed=True, extra="forbid")
    return pydantic.TypeAdapter(tuple[annotation], config=config)


def _validate_json(type_adapter: Any, value: Any) -> Any:
    return type_adapter.validate_json(encode_option_value([value]), strict=True)[0]


def _parse_text(text: str) -> Any:
    """A Python literal, in which true, false and none may have any case. Any other text is a string."""

    class ConstantReplacer(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(_CONSTANTS.get(node.id.lower(), node.id))

    with contextlib.suppress(ValueError):
        return int(text)  # Python's syntax has no 08
    with contextlib.suppress(ValueError):
        return float(text)  # nor inf and nan, which must not pass as strings
    with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if "#" not in text or text[0] in "'\"[({":  # it would begin a comment
            return ast.literal_eval(ConstantReplacer().visit(ast.parse(text, mode="eval")))
    return str(text)


def _to_json(value: Any) -> Any:
    """`value` as the types of JSON. Raises TypeError."""
    if isinstance(value, enum.Enum):
        return _to_json(value.value)
    if isinstance(value, np.generic | np.ndarray):
        return _to_json(value.tolist())
    if isinstance(value, float):
        return value + 0.0  # -0.0 is 0.0
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, PurePath):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_to_json, value), key=encode_option_value)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _to_json(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _to_json({field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init})
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _convert_whole_floats(value: Any) -> Any:
    if isinstance(value, list):
        return [_convert_whole_floats(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
