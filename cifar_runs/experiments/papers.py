"""Looks up the published value for a run that belongs to no sweep, without importing a framework."""

import functools
import re
from typing import Any

from cifar_runs.experiments import BUILT_IN_NAMES, load_experiment
from cifar_runs.experiments.cells import METHOD_OPTIONS
from cifar_runs.experiments.definition import PublishedResult
from cifar_runs.protocol.recipes import get_default_noise_sigma
from cifar_runs.protocol.settings import Settings

_KEY_SETTINGS = ("dataset", "model", "method", "protocol", *METHOD_OPTIONS)


def find_published_result(settings: Settings) -> PublishedResult | None:
    """Return the published value for this data set, model and method, regardless of the number of epochs."""
    return (
        None
        if settings.label_noise
        else _collect_published_values().get(tuple(getattr(settings, name) for name in _KEY_SETTINGS))
    )


@functools.cache
def _collect_published_values() -> dict[tuple[Any, ...], PublishedResult]:
    """Index the built-in values by their explicit settings. The first duplicate wins, since it has the spread."""
    values: dict[tuple[Any, ...], PublishedResult] = {}
    for experiment in map(load_experiment, BUILT_IN_NAMES):
        for entry in experiment.published:
            entry_settings = experiment.settings | entry.settings
            if re.fullmatch(r"mn|ncmn\d", entry_settings["method"]):  # the poster states no σ
                entry_settings["sigma"] = get_default_noise_sigma(
                    entry_settings["model"], entry_settings["method"], entry_settings["dataset"]
                )
            values.setdefault(tuple(map(entry_settings.get, _KEY_SETTINGS)), entry)
    return values
