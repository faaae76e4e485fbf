"""The constructor arguments that a run passes to a user's model or method."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from cifar_runs.common.errors import InputError

OPTION_TABLES = {"model_options": "model", "method_options": "method"}  # each setting, and whose arguments it holds
MIXUP_PREFIX = "mixup."  # of an argument of the second part of a combined method
_MAX_TEXT_LENGTH = 100_000


class OptionText(str):
    """A value as it was typed on the command line. The type of its parameter decides how it is read."""


class OptionValues(Mapping[str, Any]):
    """An immutable, hashable mapping of JSON values, sorted by name.

    Values are compared as JSON text, so 1, 1.0 and True differ. Each lookup returns a new object, so a constructor
    that modifies a list cannot change the settings.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._texts = {name: encode_option_value(value) for name, value in sorted((values or {}).items())}

    def __getitem__(self, name: str) -> Any:
        return json.loads(self._texts[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def __eq__(self, other: object) -> bool:
        return self._texts == other._texts if isinstance(other, OptionValues) else dict(self) == other

    def __hash__(self) -> int:
        return hash(tuple(self._texts.items()))

    def __repr__(self) -> str:
        return repr(dict(self))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_after_validator_function(cls, handler.generate_schema(dict[str, Any]))


NO_OPTIONS = OptionValues()


def encode_option_value(value: Any) -> str:
    """The canonical JSON text of `value`. Raises ValueError for NaN and infinity, and TypeError for other objects."""
    return json.dumps(value, sort_keys=True, allow_nan=False, ensure_ascii=False)


def format_option_value(value: Any) -> str:
    """`value` as a user types it after `--method-option name=`."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else encode_option_value(value)


def parse_option_table(table: str, options: Any) -> dict[str, Any]:
    """Read a mapping, or the command line's list of NAME=VALUE. In a name, "-" stands for "_". Raises InputError."""
    if isinstance(options, list | tuple) and all(isinstance(text, str) for text in options):
        items: list[tuple[Any, Any]] = []
        for text in options:
            name, separator, value = text.partition("=")
            if not separator or not name.strip() or len(text) > _MAX_TEXT_LENGTH:
                raise InputError(f"--{OPTION_TABLES[table]}-option takes NAME=VALUE; got {text!r:.80}.")
            items.append((name, OptionText(value.strip())))
    elif isinstance(options, Mapping) and all(isinstance(name, str) for name in options):
        items = []
        for name, value in options.items():  # TOML reads the dotted key `mixup.p` as a nested table
            is_nested = table == "method_options" and f"{name}." == MIXUP_PREFIX and isinstance(value, Mapping)
            items += [(f"{name}.{key}", item) for key, item in value.items()] if is_nested else [(name, value)]
    else:
        raise InputError(f"{table} must be a table of names and values; got {options!r:.80}.")
    values: dict[str, Any] = {}
    for raw_name, value in items:
        if not (name := normalize_option_name(raw_name)):
            raise InputError(f"{table} has an empty name.")
        if name in values:
            raise InputError(f"The {OPTION_TABLES[table]}'s option {name} is given twice.")
        values[name] = value
    return values


def normalize_option_name(name: str) -> str:
    return name.strip().replace("-", "_")


def split_option_key(key: str) -> tuple[str, str] | None:
    """The table and the argument's name in a key such as "method_options.rate". None for any other setting."""
    table, _, name = key.partition(".")
    return (table, name) if table in OPTION_TABLES and name else None
