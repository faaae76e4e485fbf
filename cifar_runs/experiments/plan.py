"""Expands an experiment and the command's options into the cells to run."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cifar_runs.backends import load_backend
from cifar_runs.common.errors import InputError, match_choice
from cifar_runs.common.option_values import OPTION_TABLES, parse_option_table, split_option_key
from cifar_runs.data import DATASETS
from cifar_runs.data.releases import RELEASES
from cifar_runs.experiments.cells import CIFAR_SIZES, METHOD_OPTIONS, Cell, get_effective_value
from cifar_runs.experiments.definition import MAX_RUNS, SETTING_TYPES, Experiment, Grid
from cifar_runs.experiments.names import check_labels, resolve_name
from cifar_runs.protocol.settings import OPTIONS, Settings
from cifar_runs.training.constructor_options import (
    Part,
    create_option_error,
    find_option,
    get_setting_names,
    load_method_parts,
    load_model_part,
    normalize_method_name,
)
from cifar_runs.training.initial_weights import find_weights
from cifar_runs.training.options import resolve_settings
from cifar_runs.user.targets import is_target, strip_target_directory

_CHOICES = {name: option.choices for name, option in OPTIONS.items() if option.choices} | {"dataset": DATASETS}
# The settings that must match a published value's. eval_every changes no result, and a verdict states its precision.
_RESULT_SETTINGS = [name for name in (*SETTING_TYPES, *OPTION_TABLES) if name not in ("eval_every", "precision")]


@dataclass(frozen=True)
class Selection:
    """The part of an experiment to run, and the settings to override."""

    filters: dict[str, list[str]] = field(default_factory=dict)  # names of models, methods and data sets
    changes: dict[str, Any] = field(default_factory=dict)  # a grid that lists the value is filtered instead
    seeds: list[int] | None = None
    default_augmentations: dict[str, str] = field(
        default_factory=dict
    )  # by data set, for runs that name no augmentation


class _GridPoint(NamedTuple):
    grid: Grid
    options: dict[str, Any]
    settings: Settings  # before the command's overrides


def plan_cells(experiment: Experiment, selection: Selection, framework: str = "torch") -> list[Cell]:
    """Return the selected cells in the experiment's order. A cell that is in several grids is returned once."""
    seeds = selection.seeds or experiment.seeds
    run_count = len(seeds) * sum(math.prod(map(len, grid.axes.values())) for grid in experiment.grids)
    if run_count > MAX_RUNS:
        raise InputError(f"{experiment.name} has {run_count:,} runs; the limit is {MAX_RUNS:,}.")
    overrides = dict(selection.changes)
    for table in OPTION_TABLES:
        overrides |= {
            f"{table}.{name}": text for name, text in parse_option_table(table, overrides.pop(table, {})).items()
        }
    _check_shared_options(experiment, overrides, framework)
    points = list(_expand_grids(experiment, framework))
    if experiment.correlation and any(point.settings.has_user_code for point in points):
        raise InputError(f"{experiment.name}: feature correlation is measured only with our own models and methods.")
    published = _match_published_values(experiment, points, framework)
    _check_panels(experiment, points, framework)
    _check_report_names(experiment, points)
    filters = {
        key: [_normalize_value(key, name, framework) for name in names]
        for key, names in selection.filters.items()
        if names
    }
    if not set(filters.get("dataset", [])) <= {*RELEASES, *(point.settings.dataset for point in points)}:
        if len(set(filters["dataset"])) > 1:
            raise InputError(
                "--dataset synthetic or custom replaces the experiment's data, so it must be the only --dataset."
            )
        overrides["dataset"] = filters.pop("dataset")[0]

    cells: dict[Settings, Cell] = {}
    for point in _filter_by_overrides(_filter_points(experiment, points, filters), overrides):
        settings = _apply_overrides(point, overrides, selection.default_augmentations, framework)
        unchanged_settings = {
            name
            for name in _RESULT_SETTINGS
            if get_effective_value(settings, name) == get_effective_value(point.settings, name)
        }
        index = published.get(point.settings) if unchanged_settings >= {"dataset", "label_noise"} else None
        cell = cells.setdefault(settings, Cell(settings, seeds, [], None, False))
        if point.grid.name not in cell.grids:
            cell.grids.append(point.grid.name)
        if index is not None and not cell.as_published:
            cells[settings] = replace(
                cell, published=index, as_published=len(unchanged_settings) == len(_RESULT_SETTINGS)
            )
    return sorted(cells.values(), key=lambda cell: DATASETS.index(cell.settings.dataset))


def _check_shared_options(experiment: Experiment, overrides: dict[str, Any], framework: str) -> None:
    """Check the options that are named outside the grids: in [settings], in panels and on the command line."""
    panel_keys = [key for panel in experiment.panels for key in (panel.x or "", *panel.per)]
    keys = [key for key in (*experiment.settings, *panel_keys, *overrides) if split_option_key(key)]
    try:
        _check_options_are_used(keys, _list_models_and_methods(experiment, experiment.grids), framework)
    except InputError as error:
        raise InputError(f"In {experiment.name}: {error}") from None


def _expand_grids(experiment: Experiment, framework: str) -> Iterator[_GridPoint]:
    for number, grid in enumerate(experiment.grids, 1):
        try:
            _check_options_are_used(grid.axes, _list_models_and_methods(experiment, [grid]), framework)
            for values in itertools.product(*grid.axes.values()):
                options = _drop_unsupported_options(
                    experiment.settings | dict(zip(grid.axes, values, strict=True)), framework
                )
                settings = _resolve_options(options, framework)
                yield _GridPoint(grid, options, _scale_to_equal_updates(settings) if grid.equal_updates else settings)
        except InputError as error:
            raise InputError(f"In grid {number} of {experiment.name}: {error}") from None


def _list_models_and_methods(experiment: Experiment, grids: list[Grid]) -> dict[str, list[str]]:
    """The models and the methods of `grids`, as the file names them."""
    return {
        role: [
            name
            for grid in grids
            for name in grid.axes.get(role, [experiment.settings.get(role, OPTIONS[role].default)])
        ]
        for role in OPTION_TABLES.values()
    }


def _check_options_are_used(keys: Iterable[str], names: dict[str, list[str]], framework: str) -> None:
    """Raise InputError for an option that none of the models or methods in `names` has."""
    for key in keys:
        if (role := _get_option_role(key)) is None:
            continue
        candidates = [_load_parts(role, name, framework) for name in dict.fromkeys(names[role])]
        if any(_has_option(parts, key) for parts in candidates):
            continue
        if option_key := split_option_key(key):
            raise create_option_error(
                f"None of its {role}s has the", [part for parts in candidates for part in parts], option_key[1]
            )
        raise InputError(f"None of its methods has a {key}.")


def _get_option_role(key: str) -> str | None:
    """Return "model" or "method" for a setting that only some models or methods have, and otherwise None."""
    if option_key := split_option_key(key):
        return OPTION_TABLES[option_key[0]]
    return "method" if key in METHOD_OPTIONS else None


def _load_parts(role: str, name: str, framework: str) -> list[Part]:
    adapter = load_backend(framework).adapter
    try:
        return [load_model_part(adapter, name)] if role == "model" else load_method_parts(adapter, name)
    except ValueError as error:
        raise InputError(str(error)) from None


def _has_option(parts: list[Part], key: str) -> bool:
    if option_key := split_option_key(key):
        return find_option(parts, option_key[1]) is not None
    return key in get_setting_names(parts)


def _resolve_options(options: dict[str, Any], framework: str) -> Settings:
    """Call `resolve_settings`, with keys such as "method_options.rate" gathered into their tables."""
    keywords: dict[str, Any] = {}
    for key, value in options.items():
        if option_key := split_option_key(key):
            keywords.setdefault(option_key[0], {})[option_key[1]] = value
        else:
            keywords[key] = value
    return resolve_settings(framework, **keywords)


def _drop_unsupported_options(options: dict[str, Any], framework: str) -> dict[str, Any]:
    """Remove the options that the model or the method does not take, so that a grid over σ can include vanilla."""
    roles = {key: role for key in options if (role := _get_option_role(key))}
    parts = {
        role: _load_parts(role, options.get(role, OPTIONS[role].default), framework) for role in set(roles.values())
    }
    return {key: value for key, value in options.items() if key not in roles or _has_option(parts[roles[key]], key)}


def _scale_to_equal_updates(settings: Settings) -> Settings:
    """Scale epochs and eval_every to give as many updates and evaluations as on the full CIFAR training set."""
    factor = CIFAR_SIZES["train_size"] / (settings.train_size or CIFAR_SIZES["train_size"])
    epochs, eval_every = (max(1, round(count * factor)) for count in (settings.epochs, settings.eval_every))
    return replace(
        settings, epochs=epochs, eval_every=eval_every, train_size=settings.train_size if factor != 1 else None
    )


def _apply_overrides(
    point: _GridPoint, overrides: dict[str, Any], default_augmentations: dict[str, str], framework: str
) -> Settings:
    default: dict[str, Any] = {"augment": default_augmentations.get(overrides.get("dataset", point.settings.dataset))}
    settings = _resolve_options(_drop_unsupported_options(default | point.options | overrides, framework), framework)
    keeps_grid_train_size = settings.train_size == point.options.get("train_size")
    return _scale_to_equal_updates(settings) if point.grid.equal_updates and keeps_grid_train_size else settings


def _filter_points(experiment: Experiment, points: list[_GridPoint], filters: dict[str, list[str]]) -> list[_GridPoint]:
    for key, names in filters.items():
        available = dict.fromkeys(getattr(point.settings, key) for point in points)
        if missing := [name for name in names if name not in available]:
            raise InputError(
                f"{experiment.name} has no such run with {key} {missing[0]}. It has: {', '.join(available)}."
            )
        points = [point for point in points if getattr(point.settings, key) in names]
    return points


def _filter_by_overrides(points: list[_GridPoint], overrides: dict[str, Any]) -> list[_GridPoint]:
    """Where a grid already lists an override's value, keep only the grid's points with that value."""
    for key, value in overrides.items():
        points = [
            point
            for point in points
            if value not in point.grid.axes.get(key, []) or point.options.get(key, value) == value
        ]
    return points


def _match_published_values(experiment: Experiment, points: list[_GridPoint], framework: str) -> dict[Settings, int]:
    """Map each cell's settings to the index of its published value. Defaults resolve an ambiguous match."""
    index_by_settings: dict[Settings, int] = {}
    for index, entry in enumerate(experiment.published):
        try:
            matches = _find_matching_settings(points, entry.settings, framework)
            if len(matches) > 1:
                options = _drop_unsupported_options(experiment.settings | entry.settings, framework)
                matches = matches & {_resolve_options(options, framework)} or matches
            if len(matches) != 1:
                raise InputError(f"It must match one cell of the grids, and matches {len(matches)}.")
            if index_by_settings.setdefault(matches.pop(), index) != index:
                raise InputError("An earlier value is for the same cell.")
        except InputError as error:
            raise InputError(f"In published {index + 1} of {experiment.name}: {error}") from None
    return index_by_settings


def _check_panels(experiment: Experiment, points: list[_GridPoint], framework: str) -> None:
    for number, panel in enumerate(experiment.panels, 1):
        if not _find_matching_settings(points, panel.where, framework):
            raise InputError(f"In panel {number} of {experiment.name}: no run of the grids matches its `where`.")


def _check_report_names(experiment: Experiment, points: list[_GridPoint]) -> None:
    methods, models = (dict.fromkeys(getattr(point.settings, key) for point in points) for key in ("method", "model"))
    try:
        check_labels(experiment.labels, methods | models)
        if experiment.baseline is not None:
            resolve_name("The baseline", experiment.baseline, methods, experiment.labels)
    except InputError as error:
        raise InputError(f"In {experiment.name}: {error}") from None


def _find_matching_settings(points: list[_GridPoint], criteria: dict[str, Any], framework: str) -> set[Settings]:
    values = [(key, _normalize_value(key, value, framework)) for key, value in criteria.items()]
    return {
        point.settings
        for point in points
        if all(get_effective_value(point.settings, key) == value for key, value in values)
    }


def _normalize_value(key: str, value: Any, framework: str) -> Any:
    """Convert a name to the form that Settings stores, such as ResNet-20 to resnet20."""
    if key in _CHOICES:
        return match_choice(key, value, _CHOICES[key])
    if key == "init_from":
        return find_weights(value).name
    if key == "method":
        return normalize_method_name(load_backend(framework).adapter, value)
    if key != "model":
        return value
    if is_target(value):
        return strip_target_directory(value)
    return _load_parts("model", value, framework)[0].name
