"""Default horizontal flips: off for unrecognised data, but on for stored runs of 0.1.0, which always flipped."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cifar_runs.common.errors import InputError
from cifar_runs.data import Dataset
from cifar_runs.data.releases import RELEASES
from cifar_runs.protocol.settings import Settings, clear_method, parse_stored_settings
from cifar_runs.storage.run_directory import RunDirectory, is_older_than_setting

KEEPS_FLIPS_NOTICE = (
    "Keeping --augment flip-crop, which mirrors images, as the stored runs were started with it. "
    "For new runs that are not mirrored, give --augment crop."
)


def get_unrecognized_data_notice(dataset: Dataset) -> str | None:
    """The notice that CIFAR-shaped, unofficial data is not flipped, since it may be digits. None for other data."""
    if dataset.official or dataset.name not in RELEASES:
        return None
    title = RELEASES[dataset.name].title
    return (
        f"The data is not recognised as the official {title}, so its images are not mirrored (--augment crop). "
        f"If it is a copy or a part of {title}, give --augment flip-crop."
    )


def enable_flips(settings: Settings) -> Settings:
    """The settings that the same options gave before --augment existed."""
    return replace(settings, augment="flip-crop")


def should_keep_flips(requested: Iterable[Settings], run_directories: Iterable[Path]) -> bool:
    """Whether `requested` resumes a run of 0.1.0 in `run_directories`, or adds a seed or method to its comparison."""
    keys = {_get_comparison_key(enable_flips(settings)) for settings in requested if settings != enable_flips(settings)}
    if not keys:
        return False
    for path in run_directories:
        with contextlib.suppress(InputError, OSError):  # a corrupt run is reported by the code that uses it
            config = RunDirectory(path).read_config()
            if (
                config
                and is_older_than_setting(config, "augment")
                and _get_comparison_key(parse_stored_settings(config["settings"])) in keys
            ):
                return True
    return False


def _get_comparison_key(settings: Settings) -> Settings:
    """`settings` without the fields that vary within a comparison. A protocol may set lr and decay per method."""
    return replace(clear_method(settings), seed=0, lr=0.0, weight_decay=0.0)
