"""The NCMN poster's measures of a trained network: feature correlation, and the signal-to-noise ratio of eq. 5."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cifar_runs.analyses.statistics import compute_standard_error
from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record, read_json, write_atomically
from cifar_runs.data import Dataset
from cifar_runs.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT = 1
_FILENAME = "correlation.json"


def measure_run(run_directory: Path, dataset: Dataset) -> Record:
    """Measure a run's checkpoint on its test images, whichever framework wrote it, and store the result."""
    from cifar_runs.analyses.torch_moments import collect_layer_moments
    from cifar_runs.protocol.recipes import get_default_noise_sigma
    from cifar_runs.protocol.settings import parse_stored_settings
    from cifar_runs.storage.image_records import load_batches

    run_files = RunDirectory(run_directory)
    config = run_files.read_required_config()
    if config["data"]["sha256"] != dataset.digest:
        raise InputError(f"The run in {run_directory} was trained on different data.")
    settings = parse_stored_settings(config["settings"])
    if settings.has_user_code:
        raise InputError(
            f"Feature correlation is measured only with our own models and methods, unlike those of {run_directory}."
        )
    epoch, state, _ = run_files.read_checkpoint()
    # One σ for every method, so that the ratios compare networks and not noise levels.
    sigma = get_default_noise_sigma(settings.model, "vanilla", settings.dataset)
    batches = load_batches(run_files, config, settings, dataset)
    norm_moments, conv_moments = collect_layer_moments(settings, batches, state, sigma)
    result = {
        "format": _FORMAT,
        "epoch": epoch,
        "images": len(batches.test_labels),
        "sigma": sigma,
        "correlation": [
            {"layer": name, "side": moments.map_size, "value": moments.compute_correlation()}
            for name, moments in norm_moments.items()
        ],
        "snr": [
            {"layer": name, "side": moments.map_size, "value": moments.compute_snr()}
            for name, moments in conv_moments.items()
        ],
    }
    write_atomically(run_directory / _FILENAME, json.dumps(result, indent=1, allow_nan=False).encode() + b"\n")
    return result


def read_correlation(run_directory: Path) -> Record | None:
    """Return the measurement stored in `run_directory`, or None."""
    path = run_directory / _FILENAME
    if not path.exists():
        return None
    result = read_json(path)
    if result.get("format") != _FORMAT or not all(isinstance(result.get(key), list) for key in ("correlation", "snr")):
        raise InputError(f"{path} is not a measurement in format {_FORMAT}.")
    return result


def compute_means_by_map_size(result: Record, measure: str = "correlation") -> dict[int | None, float]:
    """Average `measure` over the layers of each feature map size. The key None holds the mean over all layers."""
    layers = [layer for layer in result[measure] if layer["value"] is not None]
    means: dict[int | None, float] = {}
    for map_size in (*dict.fromkeys(layer["side"] for layer in layers), None):
        values = [layer["value"] for layer in layers if map_size in (None, layer["side"])]
        means[map_size] = float(np.mean(values)) if values else np.nan
    return means


def plot_correlation(results_by_label: dict[str, list[Record]], title: str = "") -> "Figure":
    """Plot a bar chart by feature map size and a line chart by layer. Each label has one result for each seed."""
    from matplotlib.container import BarContainer
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    bar_axes, line_axes = figure.subplots(1, 2, sharey=True)
    map_sizes = list(
        dict.fromkeys(
            map_size
            for results in results_by_label.values()
            for map_size in compute_means_by_map_size(results[0])
            if map_size
        )
    )
    width = 0.8 / len(results_by_label)
    for index, results in enumerate(results_by_label.values()):
        table = np.array(
            [[compute_means_by_map_size(result).get(map_size, np.nan) for map_size in map_sizes] for result in results]
        )
        positions = np.arange(len(map_sizes)) + (index + 0.5) * width - 0.4
        bar_axes.bar(positions, table.mean(0), width, yerr=compute_standard_error(table))
        layers = np.array([[layer["value"] for layer in result["correlation"]] for result in results], float)
        line_axes.errorbar(
            np.arange(1, layers.shape[1] + 1), layers.mean(0), compute_standard_error(layers), marker="o", markersize=3
        )
    bar_axes.set_xticks(range(len(map_sizes)), [f"{map_size}×{map_size}" for map_size in map_sizes])
    bar_axes.set(xlabel="Map size", ylabel="Mean |correlation| between channels")
    line_axes.set(xlabel="Layer, in order of execution")
    line_axes.locator_params("x", integer=True)
    # Explicit handles, because matplotlib otherwise omits a label that starts with an underscore.
    bars = [container[0] for container in bar_axes.containers if isinstance(container, BarContainer)]
    labels = [f"{label} (n = {len(results)})" for label, results in results_by_label.items()]
    texts = figure.legend(bars, labels, loc="outside right center").get_texts()
    for text in [*texts, figure.suptitle(title, fontsize=10)] if title else texts:
        text.set_parse_math(False)
    return figure
