"""Converts a user's method to a `Method`, like the entries of a framework package's `METHODS`."""

import functools
import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

from cifar_runs.common.errors import InputError
from cifar_runs.user.arguments import Constructor
from parity_tests.loading.signatures import get_named_parameters, get_signature

_DEFAULT_LOCATION = 4
STRENGTH_NAMES = ("sigma", "alpha")
FACTORY_SLOTS = ("site", "on_input", "mixup", "join")  # the fields of `Method` that create a layer


def get_default_options(mirror: ModuleType, name: str, definition: Any) -> dict[str, Any]:
    """Those of sigma, alpha and location that the method has, with their defaults. None means no default.

    Args:
        mirror: `torch_port` or `chainer_ref`.
        name: The method's `file.py:Name`.
        definition: The object of that name.
    """
    if isinstance(definition, mirror.methods.Method):
        if not get_slots(mirror, definition):
            raise InputError(f"{name} has no site, on_input, mixup, join or noise, so it would train as vanilla.")
        location = definition.location or (definition.site and _DEFAULT_LOCATION)
        options = {"sigma": definition.sigma, "alpha": definition.alpha, "location": location}
        return {option: value for option, value in options.items() if value is not None}
    if not callable(definition) or (hasattr(definition, "forward") and not inspect.isclass(definition)):
        raise InputError(
            f"{name} must be a layer's class, a function that makes a layer, or a {mirror.__name__} Method, "
            f"and it is a {type(definition).__module__}.{type(definition).__name__}."
        )
    parameters = get_signature(definition).parameters
    defaults = {option: parameters[option].default for option in STRENGTH_NAMES if option in parameters}
    strengths = {option: value if isinstance(value, int | float) else None for option, value in defaults.items()}
    return strengths if _is_mixup_class(mirror, definition) else strengths | {"location": _DEFAULT_LOCATION}


def get_slots(mirror: ModuleType, definition: Any) -> tuple[str, ...]:
    """The fields of `Method` in which a definition or a built-in method acts."""
    if isinstance(definition, mirror.methods.Method):
        return tuple(slot for slot in (*FACTORY_SLOTS, "noise") if getattr(definition, slot))
    return ("mixup",) if _is_mixup_class(mirror, definition) else ("site",)


def get_method_constructors(adapter: ModuleType, definition: Any) -> dict[str, Constructor]:
    """The constructor of each of a user's layers, by slot, without the parameters that the network supplies."""
    mirror = adapter.mirror
    if not isinstance(definition, mirror.methods.Method):
        strength_names = [name for name in STRENGTH_NAMES if name in get_signature(definition).parameters]
        return {get_slots(mirror, definition)[0]: Constructor(adapter, definition, strength_names)}
    strength_names = [name for name in STRENGTH_NAMES if getattr(definition, name) is not None]
    passed_strengths = {"site": strength_names[:1], "on_input": ["sigma"], "mixup": ["alpha"]}
    constructors = {}
    for slot in FACTORY_SLOTS:
        if factory := getattr(definition, slot):
            names = [parameter.name for parameter in get_named_parameters(factory)]
            if slot == "join":  # it is given the block's number and the number of blocks
                positional_count = 2
            else:
                positional_count = sum(name in strength_names and name not in names for name in passed_strengths[slot])
            constructors[slot] = Constructor(adapter, factory, [*strength_names, *names[:positional_count]])
    return constructors


def create_method(
    adapter: ModuleType, name: str, definition: Any, options: Mapping[str, Any], **overrides: float | None
) -> Any:
    """The `Method` for a user's definition, or the built-in method `name` if `definition` is None.

    Args:
        adapter: The framework's adapter.
        name: The method's name.
        definition: The user's object.
        options: The stored options. In a part of a combined method, they may include sigma or alpha.
        **overrides: sigma, alpha or location, where None keeps the default.
    """
    mirror = adapter.mirror
    if definition is None:
        return mirror.resolve_method(name, **overrides | dict(options))
    settings = get_default_options(mirror, name, definition)
    arguments = dict(options)
    overrides |= {key: arguments.pop(key) for key in STRENGTH_NAMES if key in settings and key in arguments}
    for key, value in overrides.items():
        if value is not None and key not in settings:
            raise InputError(f"The method {name} has no {key}.")
        if value is not None:
            settings[key] = value
        elif key in settings and settings[key] is None:
            raise InputError(f"The method {name} has no default for its {key}, so give one: --{key}.")
    # The ranges are those of the built-in methods, except that a user's α need not be that of a Beta distribution.
    mirror.resolve_method("mixfeat", settings.get("sigma"), location=settings.get("location"))
    if not math.isfinite(settings.get("alpha", 0)):
        raise InputError(f"alpha must be finite; got {settings['alpha']}.")
    strengths: dict[str, Any] = {key: float(settings[key]) for key in STRENGTH_NAMES if key in settings}
    settings |= strengths
    constructors = get_method_constructors(adapter, definition)
    if isinstance(definition, mirror.methods.Method):
        factories = {
            slot: functools.partial(_create_join, constructor, arguments)
            if slot == "join"
            else functools.partial(_create_layer, constructor, arguments, strengths)
            for slot, constructor in constructors.items()
        }
        return replace(definition, name=name, **settings, **factories)
    ((slot, constructor),) = constructors.items()
    return mirror.methods.Method(
        name, **settings, **{slot: lambda _: definition(**strengths, **constructor.to_keyword_arguments(arguments))}
    )


def combine_methods(first: Any, mixup: Any = None) -> Any:
    """The `Method` with the layers of both. Its sigma and location are those of `first`, and its alpha is `mixup`'s."""
    if mixup is None:
        return first
    site_strength = first.alpha if first.sigma is None else first.sigma
    return replace(
        first,
        name=f"{first.name}+{mixup.name}",
        alpha=mixup.alpha,
        mixup=mixup.mixup,
        site=first.site and (lambda _: first.site(site_strength)),
    )


def _is_mixup_class(mirror: ModuleType, definition: Any) -> bool:
    return inspect.isclass(definition) and issubclass(definition, mirror.Mixup)


def _create_layer(
    constructor: Constructor, options: dict[str, Any], strengths: dict[str, float], strength: float | None
) -> Any:
    """The strength goes to the parameter of its name if there is one, and is otherwise the first argument."""
    factory = functools.partial(constructor.factory, **_convert_declared_options(constructor, options))
    if strength is None:
        return factory()
    names = [parameter.name for parameter in get_named_parameters(constructor.factory)]
    keywords = {name: value for name, value in strengths.items() if name in names}
    return factory(**keywords) if strength in keywords.values() else factory(strength)


def _create_join(constructor: Constructor, options: dict[str, Any], block_number: int, block_count: int) -> Any:
    return constructor.factory(block_number, block_count, **_convert_declared_options(constructor, options))


def _convert_declared_options(constructor: Constructor, options: dict[str, Any]) -> dict[str, Any]:
    """A `Method` may have several layers, and an option goes to each that has it."""
    return constructor.to_keyword_arguments(
        {name: value for name, value in options.items() if name in constructor.arguments}
    )
