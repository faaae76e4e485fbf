"""Select the best run in a directory by validation error. Test errors are never used."""

from pathlib import Path

from cifar_runs.common.errors import InputError
from cifar_runs.report.collect import collect_results
from cifar_runs.report.rows import get_validation_key
from cifar_runs.user.targets import is_target, split_method


def select_best_run(directory: Path, method: str | None) -> tuple[Path, str | None]:
    """The run for `evaluate --best --method`, and `method` again if it also gives the location of the code."""
    targets = [part for part in split_method(method or "") if is_target(part)]
    if not (method and targets and all(Path(part.rpartition(":")[0]).expanduser().is_file() for part in targets)):
        return best_run(directory, method), None
    try:
        collect_results(directory.expanduser()).resolve_method("The method", method)
    except InputError:  # a file may have been renamed; its hash is checked when the run is loaded
        return best_run(directory, "+".join(part.rpartition(":")[2] for part in split_method(method))), method
    return best_run(directory, method), method


def best_run(folder: str | Path, method: str | None = None) -> Path:
    """The run with the lowest validation error, among those of the settings with the lowest mean validation error.

    Args:
        folder: A sweep's directory, or any directory that contains runs.
        method: Consider only this method's runs. Give its name, its class name or its label.

    Returns:
        That run's directory. Only settings whose runs have all finished are considered, and test errors are ignored.

    Raises:
        InputError: No run has `method`, no such settings have a validation split, they were validated on different
            images, or a source run (`init_from`) may have trained on a validation split.

    >>> import cifar_runs
    >>> tiny = {"model": "resnet8", "dataset": "synthetic", "train_size": 16, "test_size": 16, "batch_size": 8}
    >>> for lr in (0.0, 0.01):
    ...     _ = cifar_runs.train(**tiny, lr=lr, epochs=1, validation_size=20, out=f"tried/{lr}", quiet=True)
    >>> cifar_runs.best_run("tried").parent.name
    'tried'
    """
    results = collect_results(Path(folder).expanduser())
    rows = [row for section in results.sections for row in section.rows if row.validation and not row.missing]
    if method is not None:
        method = results.resolve_method("The method", method)
        rows = [row for row in rows if row.settings.method == method]
    if not rows:
        subject = "settings" if method is None else f"settings of {method}"
        raise InputError(
            f"{folder} has no {subject} whose runs all have a validation split and have finished. Choosing by the test "
            "error would bias it, so train with --validation-size."
        )
    if leaking_row := next((row for row in rows if row.may_leak_validation), None):
        path = next(iter(leaking_row.runs.values())).path
        if leaking_row.has_unchecked_source:
            raise InputError(
                f"The validation images of {path} have not been checked against the training images of its source "
                "run. Repeat the command that trained it: that runs the check, and trains no epoch again."
            )
        raise InputError(
            f"The source run of {path} trained on its validation images, so it cannot be ranked. "
            "Train it again in a new directory, and move this one away."
        )
    if len({get_validation_key(row) for row in rows}) > 1:
        raise InputError(f"The runs in {folder} were validated on different images, so they cannot be ranked.")
    best_row = min(rows, key=lambda row: row.validation_rank)
    return min(best_row.runs.values(), key=lambda run: run.validation or ()).path
