"""The counts, stored in config.json, of a run's held-out images that its weights were trained on."""

from typing import NamedTuple

from cifar_runs.common.files import Record


class Overlap(NamedTuple):
    """Images are compared by their pixels. A source run is any run in the chain of `--init-from`."""

    test: int  # test images that the run or a source run trained on
    validation: int  # the same for validation images
    leaked_validation: int  # of those, the images that have no duplicate in the rest of the training split
    complete: bool  # False if the training images of a source run are unknown; the counts are then lower bounds


def read_overlap(config: Record) -> Overlap | None:
    """The stored counts, or None for a run that an earlier release wrote."""
    stored = config["data"].get("overlap")
    if isinstance(stored, dict) and all(isinstance(stored.get(name), int) for name in Overlap._fields):
        return Overlap(*(stored[name] for name in Overlap._fields))
    return None
