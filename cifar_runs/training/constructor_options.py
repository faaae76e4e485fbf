"""Resolves a run's model and method with their options: which part has each option, and its canonical value."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from inspect import Parameter
from types import ModuleType
from typing import Any, NamedTuple

from cifar_runs.backends.shared.discovery import Discovery, is_keyword_forwarded, trace_code
from cifar_runs.common.errors import InputError
from cifar_runs.common.option_values import MIXUP_PREFIX, OptionValues, encode_option_value
from cifar_runs.protocol.settings import METHOD_SETTINGS
from cifar_runs.user.arguments import Argument
from cifar_runs.user.code import Code
from cifar_runs.user.methods import STRENGTH_NAMES, combine_methods, create_method, get_default_options, get_slots
from cifar_runs.user.targets import is_target, split_method, strip_target_directory


@dataclass(frozen=True)
class Part:
    """A model, a method, or one of the two parts of a combined method.

    Attributes:
        adapter: The framework's adapter.
        role: "model" or "method".
        name: Its name in settings.
        discovery: Of a user's code, with its default arguments. None if it is built in.
        settings: Those of sigma, alpha and location that it has, with their defaults.
        slots: Where a method acts, as the names of the fields of `Method`.
        prefix: Of the names under which its options are stored.
        declared_strengths: Its sigma or alpha, if the setting of that name goes to the other part.
    """

    adapter: ModuleType
    role: str
    name: str
    discovery: Discovery | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    slots: tuple[str, ...] = ()
    prefix: str = ""
    declared_strengths: tuple[str, ...] = ()

    @property
    def arguments(self) -> dict[str, Argument]:
        """Its declared options by name, including sigma and alpha."""
        arguments = {}
        for name in STRENGTH_NAMES:
            if name in self.settings:
                default = Parameter.empty if self.settings[name] is None else self.settings[name]
                parameter = Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=float)
                arguments[name] = Argument(parameter, {}, self.adapter)
        for constructor in self.discovery.constructors if self.discovery else ():
            for name, argument in constructor.arguments.items():
                arguments.setdefault(name, argument)
        return arguments

    def find_argument(self, name: str) -> Argument | None:
        """The option `name`, which the constructor declares or passes on through its `**kwargs`."""
        if argument := self.arguments.get(name):
            return argument
        if self.discovery and is_keyword_forwarded(self.adapter, self.discovery, name):
            return self.discovery.constructors[0].get_argument(name)
        return None

    def is_setting(self, name: str) -> bool:
        """Whether its option `name` is the run's setting of that name."""
        return name in STRENGTH_NAMES and name in self.settings and name not in self.declared_strengths

    def get_code(self, options: Mapping[str, Any]) -> Code | None:
        """Its code, with what that imports and reads when it is given `options`."""
        if self.discovery is None or not options:
            return self.discovery.code if self.discovery else None
        code = self.discovery.code
        return trace_code(self.adapter, self.role, f"{code.path}:{code.attribute}", options).code


class ResolvedOptions(NamedTuple):
    """The result of `resolve_options`.

    Attributes:
        by_part: For each part, the options that differ from its defaults.
        settings: The values that were given as options for the settings sigma and alpha.
        stored: All of `by_part`, as settings store them.
        defaults: The defaults of all options, likewise.
    """

    by_part: list[dict[str, Any]]
    settings: dict[str, float]
    stored: OptionValues
    defaults: OptionValues


def load_model_part(adapter: ModuleType, name: str) -> Part:
    """The model that a user typed. Raises InputError, or ValueError for an unknown built-in name."""
    if not is_target(name):
        return Part(adapter, "model", adapter.mirror.parse_model(name).name)
    discovery = trace_code(adapter, "model", name)
    return Part(adapter, "model", discovery.code.name, discovery)


def load_method_parts(adapter: ModuleType, name: str) -> list[Part]:
    """The one or two parts of the method that a user typed, with the mixup last. Raises as `load_model_part` does."""
    parts = [_load_method_part(adapter, part_name) for part_name in _list_part_names(adapter, name)]
    if len(parts) == 1:
        return parts
    first, *_, mixup = sorted(parts, key=lambda part: "mixup" in part.slots)
    if len(parts) > 2 or "mixup" in first.slots or mixup.slots != ("mixup",):
        raise InputError(
            f"{name} cannot be combined. A combined method has two parts: one that leaves the labels alone, and "
            f"mixup, manifold-mixup or a subclass of {adapter.mirror.__name__}.Mixup."
        )
    return [
        replace(first, declared_strengths=("alpha",)),
        replace(mixup, prefix=MIXUP_PREFIX, declared_strengths=("sigma",)),
    ]


def normalize_method_name(adapter: ModuleType, name: str) -> str:
    """The spelling of a method in settings. No user's code is executed, so two of a user's parts keep their order."""
    try:
        names = _list_part_names(adapter, name)
    except ValueError as error:
        if not is_target(name):
            raise InputError(str(error)) from None
        names = [name]  # a file with "+" in its name

    def get_order(part_name: str) -> int:
        return 1 if is_target(part_name) else 2 if adapter.mirror.METHODS[part_name].mixup else 0

    return "+".join(strip_target_directory(part) if is_target(part) else part for part in sorted(names, key=get_order))


def get_setting_names(parts: list[Part]) -> set[str]:
    """Which of sigma, alpha and location the method has. In a combined one, alpha is the mixup's."""
    return {name for part in parts for name in part.settings if name not in part.declared_strengths}


def find_option(parts: list[Part], name: str) -> tuple[int, str, Argument] | None:
    """The index of the first part that has the option `name`, the name without its prefix, and the parameter."""
    bare_name = name.removeprefix(MIXUP_PREFIX)
    for index, part in enumerate(parts):
        if (name == bare_name or part.slots == ("mixup",)) and (argument := part.find_argument(bare_name)):
            return index, bare_name, argument
    return None


def resolve_options(parts: list[Part], options: Mapping[str, Any]) -> ResolvedOptions:
    """Assign each option to its part, and check its value. Raises InputError."""
    role, full_name = parts[0].role, "+".join(part.name for part in parts)
    provided: list[dict[str, Any]] = [{} for _ in parts]
    for name, value in options.items():
        if (option := find_option(parts, name)) is None:
            raise create_option_error(f"The {role} {full_name} has no", parts, name)
        index, bare_name, argument = option
        if bare_name in provided[index]:
            raise InputError(f"The option {bare_name} of {parts[index].name} is given twice.")
        provided[index][bare_name] = argument.to_canonical_value(
            value, f"The option {bare_name} of {parts[index].name}"
        )

    settings: dict[str, float] = {}
    defaults = {}
    for part, values in zip(parts, provided, strict=True):
        for name, argument in part.arguments.items():
            if part.is_setting(name):
                settings |= {name: values.pop(name)} if name in values else {}
            elif argument.parameter.default is Parameter.empty and name not in values:
                raise InputError(
                    f"The {role} {part.name} has no default for its option {name}, so give one: "
                    f"--{role}-option {part.prefix}{name}=VALUE, or {role}_options in an experiment file."
                )
            elif argument.default is not Parameter.empty:
                if _is_safe_to_store(part, argument.default):
                    defaults[part.prefix + name] = argument.default
                if name in values and encode_option_value(values[name]) == encode_option_value(argument.default):
                    del values[name]
    stored = {
        part.prefix + name: value
        for part, values in zip(parts, provided, strict=True)
        for name, value in values.items()
    }
    return ResolvedOptions(provided, settings, OptionValues(stored), OptionValues(defaults))


def create_option_error(lead: str, parts: list[Part], name: str) -> InputError:
    """The error for an option that none of `parts` has. `lead` is its start, up to the word "option"."""
    note = ""
    for constructor in (constructor for part in parts if part.discovery for constructor in part.discovery.constructors):
        if name in constructor.reserved_names:
            return InputError(f"{lead} option {name!r}: the run supplies that argument.")
        if constructor.has_var_keyword:
            note = " A name goes to **kwargs only if the constructor accepts it, and raises an error for unknown names."
    names = list(dict.fromkeys(known_name for part in parts for known_name in part.arguments))
    close_names = difflib.get_close_matches(name.lower(), names, n=1)
    hint = f" Did you mean {close_names[0]!r}?" if close_names else ""
    choices = f" Choose from: {', '.join(names)}." if names else ""
    return InputError(f"{lead} option {name!r:.80}.{hint}{choices}{note}")


def create_combined_method(parts: list[Part], options: ResolvedOptions, settings: Mapping[str, Any]) -> Any:
    """The mirror's `Method`, for checking it and reading its defaults. `settings` has sigma, alpha and location."""
    name = "+".join(part.name for part in parts)
    for setting in METHOD_SETTINGS:
        if settings[setting] is not None and setting not in get_setting_names(parts):
            hint = (
                f" For that of one part, give --method-option {setting}=VALUE." if find_option(parts, setting) else ""
            )
            raise InputError(f"The method {name} has no {setting}.{hint}")
    methods = []
    for part, values in zip(parts, options.by_part, strict=True):
        overrides = {key: settings[key] for key in part.settings if key not in part.declared_strengths}
        definition = part.discovery.definition if part.discovery else None
        methods.append(create_method(part.adapter, part.name, definition, values, **overrides))
    return combine_methods(*methods)


def _is_safe_to_store(part: Part, default: Any) -> bool:
    """A string that is not in the source may be a credential or a local path, and a config may be published."""
    if isinstance(default, dict):
        default = [*default, *default.values()]
    if isinstance(default, list):
        return all(_is_safe_to_store(part, item) for item in default)
    if not isinstance(default, str) or part.discovery is None:
        return True
    return any(default.encode(errors="replace") in source.content for source in part.discovery.code.sources.values())


def _list_part_names(adapter: ModuleType, name: str) -> list[str]:
    """The parts, with built-in names in their canonical spelling. Beside another part, vanilla adds nothing."""
    names: list[str] = []
    for part in split_method(name):
        names += [part] if is_target(part) else adapter.mirror.resolve_method(part).name.split("+")
    return [part for part in names if part != "vanilla"] or ["vanilla"]


def _load_method_part(adapter: ModuleType, name: str) -> Part:
    mirror = adapter.mirror
    if not is_target(name):
        method = mirror.resolve_method(name)
        settings = {key: value for key in METHOD_SETTINGS if (value := getattr(method, key)) is not None}
        return Part(adapter, "method", name, None, settings, get_slots(mirror, method))
    discovery = trace_code(adapter, "method", name)
    settings = get_default_options(mirror, discovery.code.name, discovery.definition)
    return Part(adapter, "method", discovery.code.name, discovery, settings, get_slots(mirror, discovery.definition))
