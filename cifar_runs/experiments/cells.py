"""A cell of a table or a point of a figure: one set of settings, run once for each seed."""

from dataclasses import dataclass, replace
from typing import Any

from cifar_runs.common.option_values import MIXUP_PREFIX, split_option_key
from cifar_runs.data.releases import RELEASES
from cifar_runs.protocol.settings import Settings

CIFAR_SIZES = {"train_size": 50_000, "test_size": 10_000}
METHOD_OPTIONS = ("sigma", "alpha", "location")


@dataclass(frozen=True)
class Cell:
    settings: Settings  # with seed 0
    seeds: list[int]
    grids: list[str]
    published: int | None  # an index into the experiment's published values
    as_published: bool  # no option changed the settings that the published value belongs to

    @property
    def runs(self) -> list[Settings]:
        return [replace(self.settings, seed=seed) for seed in self.seeds]


def get_effective_value(settings: Settings, name: str) -> Any:
    """Return a setting's value. On CIFAR, an unset train_size or test_size is the size of the full split.

    `name` may be a key such as "method_options.rate". Its value is None if the constructor has no such argument.
    """
    if option_key := split_option_key(name):
        table, argument = option_key
        arguments, bare_name = settings.get_arguments(table), argument.removeprefix(MIXUP_PREFIX)
        is_combined = table == "method_options" and len(settings.method_parts) > 1
        for stored_name in (argument, MIXUP_PREFIX + bare_name if is_combined else bare_name):
            if stored_name in arguments:
                return arguments[stored_name]
        return getattr(settings, bare_name) if table == "method_options" and bare_name in ("sigma", "alpha") else None
    value = getattr(settings, name)
    return CIFAR_SIZES.get(name) if value is None and settings.dataset in RELEASES else value
