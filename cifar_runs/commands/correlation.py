"""`mixfeat correlation`."""

from pathlib import Path
from typing import Annotated

import typer

from cifar_runs.commands import Data, handle_command_errors
from cifar_runs.common.errors import InputError

# The keys of config["data"] that every release stores. The others, such as the image size, follow from these.
_DATA_KEYS = ("sha256", "official", "classes", "train_size", "test_size", "test_subset")


def correlation(
    runs: Annotated[list[Path], typer.Argument(help="Run directories, or directories that contain them.")],
    data: Data = None,
    figure: Annotated[Path | None, typer.Option(help="Draw the figure into this .png, .svg or .pdf file.")] = None,
) -> None:
    """Measure feature correlation and the signal-to-noise ratio in runs' checkpoints."""
    with handle_command_errors():
        import functools
        import io

        import numpy as np

        from cifar_runs.analyses.correlation import (
            compute_means_by_map_size,
            measure_run,
            plot_correlation,
            read_correlation,
        )
        from cifar_runs.analyses.statistics import compute_standard_error
        from cifar_runs.common.files import Record, write_atomically
        from cifar_runs.data import load_dataset
        from cifar_runs.storage.run_directory import RunDirectory

        if figure is not None and (figure.suffix not in (".png", ".svg", ".pdf") or figure.exists()):
            raise InputError(f"--figure must name a new .png, .svg or .pdf file, which {figure} is not.")
        load_cached_dataset = functools.cache(load_dataset)
        groups: dict[str, tuple[Record, list[Record]]] = {}
        for path in _find_run_directories(runs):
            run_directory = RunDirectory(path)
            config, result = run_directory.read_required_config(), read_correlation(path)
            has_checkpoint = run_directory.checkpoint_path.exists()
            if result is None or (has_checkpoint and result["epoch"] != len(run_directory.read_log())):
                name, image_size = (config["settings"][key] for key in ("dataset", "image_size"))
                result = measure_run(path, load_cached_dataset(name, data, image_size))
            data_config = {key: config["data"].get(key) for key in _DATA_KEYS}
            group_config = config["settings"] | data_config | {"seed": None, "epochs_done": result["epoch"]}
            groups.setdefault(str(group_config), (group_config, []))[1].append(result)

        group_configs = [group_config for group_config, _ in groups.values()]
        group_results = [results for _, results in groups.values()]
        results_by_label = dict(zip(_build_labels(group_configs), group_results, strict=True))
        for label, results in results_by_label.items():
            measures = ("correlation", "snr")
            table = np.array(
                [[compute_means_by_map_size(result, measure)[None] for measure in measures] for result in results]
            )
            mean, error = table.mean(0), compute_standard_error(table)
            cells = [
                f"{value:.3f}" + (f" ± {spread:.3f}" if len(results) > 1 else "")
                for value, spread in zip(mean, error, strict=True)
            ]
            typer.echo(f"{label}: correlation {cells[0]}, SNR {cells[1]} (n = {len(results)})")
        if figure is not None:
            buffer = io.BytesIO()
            plot_correlation(results_by_label, _build_title(group_configs)).savefig(
                buffer, format=figure.suffix[1:], dpi=130
            )
            write_atomically(figure, buffer.getvalue())


def _find_run_directories(paths: list[Path]) -> list[Path]:
    directories: dict[Path, None] = {}
    for path in paths:
        run_directories = sorted(config.parent.resolve() for config in path.rglob("config.json"))
        if not run_directories:
            raise InputError(f"There is no run in {path}.")
        directories |= dict.fromkeys(run_directories)
    return list(directories)


def _build_labels(groups: list[dict[str, object]]) -> list[str]:
    """Label each group with its method and the settings that distinguish it from other groups."""
    global_keys = ("model", "dataset", "train_size", "epochs_done")
    labels = []
    for group in groups:
        same_method = [other for other in groups if other["method"] == group["method"]]
        differing = [
            key
            for key in group
            if any(other[key] != group[key] for other in (groups if key in global_keys else same_method))
        ]
        labels.append(" ".join([str(group["method"]), *(f"{key}={group[key]!s:.16}" for key in differing)]))
    return labels


def _build_title(groups: list[dict[str, object]]) -> str:
    """Describe the model, data and training length that all groups share."""
    templates = {
        "model": "{}",
        "dataset": "{}",
        "train_size": "{:,} training images",
        "epochs_done": "{} epochs",
        "test_size": "measured on {:,} test images",
    }
    shared = [
        text.format(groups[0][key])
        for key, text in templates.items()
        if all(group[key] == groups[0][key] for group in groups)
    ]
    return ", ".join(shared + ([] if all(group["official"] for group in groups) else ["not the official data"]))
