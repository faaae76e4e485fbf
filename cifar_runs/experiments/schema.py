"""Pydantic support for hand-written TOML: normalised keys, strict types, and one-sentence error messages."""

from collections.abc import Iterable
from typing import Annotated, Any, Self, TypeVar

import pydantic

from cifar_runs.common.errors import InputError, match_choice

_Item = TypeVar("_Item")
OneOrMany = Annotated[  # a single value is read as a list of one
    list[_Item],
    pydantic.Field(min_length=1),
    pydantic.BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]
Int64 = Annotated[int, pydantic.Field(gt=-(2**63), lt=2**63)]

_MESSAGE_TEMPLATES = {  # by pydantic's error type
    "string_type": "{key} must be text in quotes; got {raw_value}.",
    "int_type": "{key} must be a whole number; got {raw_value}.",
    "bool_type": "{key} must be true or false; got {raw_value}.",
    **dict.fromkeys(("model_type", "dict_type"), "{key} must be a table; got {raw_value}."),
    **dict.fromkeys(("float_type", "finite_number"), "{key} must be a number; got {raw_value}."),
    **dict.fromkeys(("greater_than", "less_than"), "{key} is too large."),
    "too_short": "{key} is an empty list.",
    "missing": "{key} is missing.",
}


def make_choice_validator(kind: str, names: Iterable[str]) -> pydantic.AfterValidator:
    """Return an annotation for a string that must be one of `names`, ignoring case and separators."""
    return pydantic.AfterValidator(lambda raw_value: match_choice(kind, raw_value, names))


class TomlTable(pydantic.BaseModel):
    """A TOML table whose keys ignore case and separators: label-noise is label_noise."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
    _explicit_keys: list[str] = pydantic.PrivateAttr(default_factory=list)

    @classmethod
    def parse_document(cls, document: dict[str, Any]) -> Self:
        """Validate `document`. Raises InputError with the first error and its location."""
        try:
            return cls.model_validate(document)
        except pydantic.ValidationError as errors:
            error = errors.errors()[0]
        match error["loc"]:
            case (str(section), int(index), *inner) if inner or error["type"] == "value_error":
                location_prefix = f"In {section} {index + 1}: "
            case _:
                location_prefix = ""
        if error["type"] == "value_error":  # raised by one of our validators
            raise InputError(f"{location_prefix}{error['ctx']['error']}")
        key = [part for part in error["loc"] if isinstance(part, str)][-1]
        template = _MESSAGE_TEMPLATES.get(error["type"], "{key}: {message}.")
        raise InputError(
            location_prefix + template.format(key=key, raw_value=f"{error['input']!r:.80}", message=error["msg"])
        )

    def get_explicit_values(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return the values that the file sets for any of `keys`, in the file's order."""
        return {key: getattr(self, key) for key in self._explicit_keys if key in keys}

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _normalize_keys(cls, raw_value: Any, validate: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(raw_value, dict):
            return validate(raw_value)
        values: dict[str, Any] = {}
        for raw_key, value in raw_value.items():
            if (key := match_choice("key", raw_key, cls.model_fields)) in values:
                raise InputError(f"{key} is given twice.")
            values[key] = value
        table = validate(values)
        table._explicit_keys = list(values)
        return table
