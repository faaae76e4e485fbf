"""The schema of an experiment file. Parsing validates its structure, and imports no framework."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, create_model, field_validator, model_validator

from cifar_runs.common.errors import InputError, match_choice
from cifar_runs.common.option_values import OPTION_TABLES, normalize_option_name, parse_option_table
from cifar_runs.experiments.schema import Int64, OneOrMany, TomlTable, make_choice_validator
from cifar_runs.protocol.settings import HASH_SETTINGS, SETTING_TYPES_BY_NAME
from cifar_runs.user.targets import is_target, split_method

FORMAT = 1
MAX_RUNS = 20_000
CURVES = ("train_error", "test_error", "train_loss", "test_loss", "validation_error", "validation_loss")
AXES = (
    "label_noise",
    "train_size",
    "sigma",
    "alpha",
    "strength",
    "location",
    "lr",
    "weight_decay",
    "batch_size",
    "epochs",
)
# These settings come first, also in a report's CSV, and all others follow.
_LEADING_SETTINGS = (
    "dataset",
    "model",
    "method",
    "protocol",
    "precision",
    "sigma",
    "alpha",
    "lr",
    "weight_decay",
    "label_noise",
)
SETTING_TYPES: dict[str, type] = {  # the settings that have a single value
    name: SETTING_TYPES_BY_NAME[name]
    for name in (*_LEADING_SETTINGS, *SETTING_TYPES_BY_NAME)
    if name not in ("seed", *OPTION_TABLES)
}
KEYS = [name for name in (*SETTING_TYPES, *OPTION_TABLES) if name not in HASH_SETTINGS]  # what a file may set
MAX_PANELS = 24
_MAX_LABEL_LENGTH = 100


@dataclass(frozen=True)
class Grid:
    """A `[[grid]]` of an experiment file: the values to try for each setting."""

    axes: dict[str, list[Any]]  # every combination is run; an option's key is like "method_options.rate"
    name: str = ""
    equal_updates: bool = False  # a subset of CIFAR gets more epochs, in inverse proportion


@dataclass(frozen=True)
class PublishedResult:
    """A `[[published]]` test error, in percent, with the settings that it belongs to."""

    settings: dict[str, Any]
    error: float
    standard_error: float | None = None
    runs: int | None = None
    plus_minus: float | None = None  # a ± whose meaning the source does not give


@dataclass(frozen=True)
class Panel:
    """A `[[panel]]` of an experiment's figure."""

    title: str = ""
    x: str | None = None  # the last test error against this setting; "strength" is σ or else α
    curves: list[str] = field(default_factory=list)  # or these columns of the log against the epoch
    grid: str | None = None
    where: dict[str, Any] = field(default_factory=dict)
    per: list[str] = field(default_factory=list)  # a panel for each value of these settings


@dataclass(frozen=True)
class Experiment:
    name: str
    title: str
    source: str  # of the published values
    notes: list[str]
    seeds: list[int]
    settings: dict[str, Any]  # shared by every grid and published value
    grids: list[Grid]
    published: list[PublishedResult]
    panels: list[Panel]
    correlation: bool
    baseline: str | None  # the method that gains are taken against, as the file spells it
    labels: dict[str, str]  # by method or model, as the file spells it
    document: dict[str, Any] = field(repr=False, compare=False)  # as it was read, for a sweep's record


def parse_experiment(name: str, document: dict[str, Any], base_directory: Path = Path()) -> Experiment:
    """Parse the content of an experiment file. Paths in it are relative to `base_directory`."""
    if isinstance(document.get("format"), int) and document["format"] > FORMAT:
        raise InputError(f"Its format is {document['format']}, from a newer mixfeat; upgrade it.")
    if misplaced_keys := [key for key in document if key in KEYS]:
        raise InputError(f"{misplaced_keys[0]} belongs under [settings] or [[grid]].")
    file = _ExperimentFile.parse_document(document)
    return Experiment(
        name=name,
        title=name if file.title is None else file.title,
        source=file.source,
        notes=file.notes,
        seeds=file.seeds,
        settings=_read_settings(file.settings, base_directory),
        grids=[Grid(_read_settings(table, base_directory), table.name, table.equal_updates) for table in file.grid],
        published=[
            PublishedResult(
                _read_settings(table, base_directory),
                table.error,
                table.standard_error,
                table.runs,
                table.plus_minus,
            )
            for table in file.published
        ],
        panels=[
            Panel(
                table.title,
                table.x,
                table.curves,
                table.grid,
                _read_settings(table.where, base_directory),
                table.per,
            )
            for table in file.panel
        ],
        correlation=file.correlation,
        baseline=file.baseline,
        labels=file.labels,
        document=document,
    )


def _read_settings(table: TomlTable, base_directory: Path) -> dict[str, Any]:
    """The table's settings, with resolved paths, and with a key such as "method_options.rate" for each option."""

    def resolve_value(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_value(key, item) for item in value]
        if key == "method" and len(parts := split_method(value, base_directory)) > 1:
            return "+".join(resolve_value(key, part) for part in parts)
        is_path = key == "init_from" or (key in ("model", "method") and is_target(value))
        return str(base_directory / os.path.expanduser(value)) if is_path else value  # noqa: PTH111  (no RuntimeError)

    settings: dict[str, Any] = {}
    for key, value in table.get_explicit_values(KEYS).items():
        if key in OPTION_TABLES:
            settings |= {f"{key}.{name}": argument for name, argument in value.items()}
        else:
            settings[key] = resolve_value(key, value)
    return settings


def parse_seeds(text: str) -> list[int]:
    """Parse `--seeds`. "3" is a count: 0, 1 and 2. With a comma or a range, it lists seeds: "3,", "0,2,7", "5-9"."""
    if re.fullmatch(r"\s*\d{1,12}\s*", text):
        return _validate_seeds("--seeds", int(text))
    seeds: list[int] = []
    for part in text.strip().removesuffix(",").split(","):
        match = re.fullmatch(r"\s*(\d{1,12})\s*(?:-\s*(\d{1,12})\s*)?", part)
        if not match or not 0 <= int(match[2] or match[1]) - int(match[1]) < MAX_RUNS - len(seeds):
            raise InputError(f"--seeds takes a count (3), a list (0,2,7) or a range (5-9); got {text!r}.")
        seeds += range(int(match[1]), int(match[2] or match[1]) + 1)
    return _validate_seeds("--seeds", seeds)


def _validate_seeds(key: str, value: int | list[int]) -> list[int]:
    if isinstance(value, list):
        if not all(0 <= seed < 2**32 for seed in value):
            raise InputError(f"{key} must be from 0 to {2**32 - 1:,}.")
        return list(dict.fromkeys(value))
    if not 1 <= value <= MAX_RUNS:
        raise InputError(f"{key} is a count from 1 to {MAX_RUNS:,}, or a list of seeds; got {value}.")
    return list(range(value))


def _parse_options(table: str, raw_value: Any) -> Any:
    return parse_option_table(table, raw_value) if isinstance(raw_value, dict) else raw_value


def _make_setting_key_validator(kind: str, names: Iterable[str]) -> AfterValidator:
    """Return an annotation for one of `names`, or for the key of an option such as "method_options.rate"."""

    def validate_key(raw_key: str) -> str:
        table, separator, argument = raw_key.partition(".")
        if separator and argument:
            return f"{match_choice(kind, table, OPTION_TABLES)}.{normalize_option_name(argument)}"
        return match_choice(kind, raw_key, (name for name in names if name not in OPTION_TABLES))

    return AfterValidator(validate_key)


def _create_settings_model(name: str, as_list: bool) -> Any:
    field_types = {
        key: Int64 if field_type is int else field_type for key, field_type in SETTING_TYPES.items() if key in KEYS
    }
    fields: dict[str, Any] = {
        key: (OneOrMany[field_type] if as_list else field_type, None)  # type: ignore[valid-type]
        for key, field_type in field_types.items()
    }
    options_type: Any = dict[str, OneOrMany[Any]] if as_list else dict[str, Any]
    for table in OPTION_TABLES:
        fields[table] = Annotated[options_type, BeforeValidator(functools.partial(_parse_options, table))], None
    return create_model(name, __base__=TomlTable, **fields)


_Settings: Any = _create_settings_model("_Settings", as_list=False)
_Axes: Any = _create_settings_model("_Axes", as_list=True)


class _Grid(_Axes):
    name: str = ""
    equal_updates: bool = False


class _Published(_Settings):
    error: float
    standard_error: float | None = None
    runs: Int64 | None = None
    plus_minus: float | None = None

    @model_validator(mode="after")
    def _validate_spread(self) -> Self:
        if not all(0 <= (value or 0) <= 100 for value in (self.error, self.standard_error, self.plus_minus)):
            raise InputError("An error and its spread are in percent, from 0 to 100.")
        if self.standard_error is not None and ((self.runs or 0) < 2 or self.plus_minus is not None):
            raise InputError(
                "A standard_error needs the number of runs, at least 2. For any other ±, use plus_minus alone."
            )
        return self


class _Panel(TomlTable):
    title: str = ""
    x: Annotated[str, _make_setting_key_validator("x", AXES)] | None = None
    curves: OneOrMany[Annotated[str, make_choice_validator("curves", CURVES)]] = Field(default_factory=list)
    grid: str | None = None
    where: _Settings = Field(default_factory=_Settings)
    per: OneOrMany[Annotated[str, _make_setting_key_validator("per", KEYS)]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_axes(self) -> Self:
        if self.x and self.curves:
            raise InputError("A panel has either x or curves.")
        return self


class _ExperimentFile(TomlTable):
    format: Int64 = FORMAT
    title: str | None = None
    source: str = "the experiment file"
    notes: OneOrMany[str] = Field(default_factory=list)
    seeds: OneOrMany[Int64] = Field(default_factory=lambda: list(range(5)))
    correlation: bool = False
    baseline: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    settings: _Settings = Field(default_factory=_Settings)
    grid: OneOrMany[_Grid] = Field(default_factory=list)
    published: OneOrMany[_Published] = Field(default_factory=list)
    panel: OneOrMany[_Panel] = Field(default_factory=list)

    @field_validator("seeds", mode="wrap")
    @classmethod
    def _parse_seeds_field(cls, raw_value: Any, validate: Callable[[Any], list[int]]) -> list[int]:
        numbers = validate(raw_value)
        return _validate_seeds("seeds", numbers if isinstance(raw_value, list) else numbers[0])

    @field_validator("labels")
    @classmethod
    def _validate_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        for key, label in labels.items():
            if not 0 < len(label.strip()) <= _MAX_LABEL_LENGTH:
                raise InputError(
                    f"The label of {key} must have 1 to {_MAX_LABEL_LENGTH} characters; got {label!r:.80}."
                )
        return {key: label.strip() for key, label in labels.items()}

    @model_validator(mode="after")
    def _validate_grids_and_panels(self) -> Self:
        if not self.grid:
            raise InputError("An experiment needs at least one [[grid]].")
        if len(self.panel) > MAX_PANELS:
            raise InputError(f"A figure has at most {MAX_PANELS} panels.")
        for panel in self.panel:
            if panel.grid is not None and panel.grid not in {grid.name for grid in self.grid}:
                raise InputError(f"A panel draws the grid {panel.grid!r}, but no [[grid]] has that name.")
        return self
