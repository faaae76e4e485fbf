"""Section 5's toy experiment: the latent spaces of a small network on a checkerboard, with and without MixFeat.

The paper gives the network and 1,200 epochs. The data, the optimiser and the measure of separation are ours.
"""

import json
from pathlib import Path

import numpy as np
import typer

from cifar_runs.analyses.figure_files import encode_figure
from cifar_runs.analyses.statistics import compute_difference, compute_mean
from cifar_runs.backends import load_backend, parse_framework_name
from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record, read_json
from cifar_runs.experiments.names import get_default_label
from cifar_runs.protocol.streams import create_rng
from cifar_runs.storage.report_files import write_report_files_with_fallback

EPOCHS = 1200
SEED_COUNT = 40  # the measures vary so much between seeds that a few seeds detect no difference
_SQUARES_PER_ROW = 4  # of the board [-2, 2]²
_TRAIN_POINTS = 1024
_TEST_POINTS = 2000
_BATCH_SIZE = 128
_LR = 0.01
_NEIGHBOUR_COUNT = 10
_SIGMA_BY_METHOD = {"vanilla": None, "mixfeat": 0.2}
_DEPTHS = ("input", "after layer 2", "after layer 4", "output")
_MEASURES = {"fisher": "Fisher's criterion", "same_class_neighbours": "same-class neighbours, %"}


def sample_checkerboard(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample uniform points on the board. A point's class is the colour of its square."""
    points = rng.uniform(-_SQUARES_PER_ROW / 2, _SQUARES_PER_ROW / 2, (count, 2))
    return points, np.floor(points).sum(1).astype(np.int64) % 2


def measure_separation(points: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Return two measures of class separation. Both are invariant to linear maps, so a layer's scale has no effect.

    Fisher's criterion is the paper's measure, but detects only linear separation. The share of same-class nearest
    neighbours also detects non-linear separation.
    """
    from scipy.spatial import KDTree

    classes = [points[labels == label] for label in (0, 1)]
    mean_difference = classes[0].mean(0) - classes[1].mean(0)
    fisher = mean_difference @ np.linalg.pinv(np.cov(classes[0].T) + np.cov(classes[1].T)) @ mean_difference
    whitened = np.linalg.svd(points - points.mean(0), full_matrices=False)[0]
    neighbours = KDTree(whitened).query(whitened, _NEIGHBOUR_COUNT + 1)[1][:, 1:]
    return {
        "fisher": float(fisher),
        "same_class_neighbours": float(100 * (labels[neighbours] == labels[:, None]).mean()),
    }


def compute_latent_spaces(
    framework: str, sigma: float | None, seed: int, epochs: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Train the network, and return the test points' activations at each depth, and their labels.

    The seed determines the initial weights, the points and the batches, so two methods with one seed are paired.
    """
    backend = load_backend(framework)
    network = backend.mirror.place(backend.mirror.checkerboard_network(sigma), "float64")
    backend.mirror.initialize(network, create_rng(seed, "weights"))
    backend.mirror.set_source(network, create_rng(seed, "draws"))
    points, labels = sample_checkerboard(create_rng(seed, "training points"), _TRAIN_POINTS)
    orders = (create_rng(seed, "order", epoch).permutation(_TRAIN_POINTS) for epoch in range(epochs))
    backend.fit_network(
        network, ((points[batch], labels[batch]) for order in orders for batch in order.reshape(-1, _BATCH_SIZE)), _LR
    )
    points, labels = sample_checkerboard(create_rng(seed, "test points"), _TEST_POINTS)
    spaces = [points]
    for stack in (network.stack1, network.stack2, network.stack3):
        spaces.append(backend.predict_logits(stack, spaces[-1]))
    return spaces, labels


def compare_paired_seeds(vanilla: list[float], mixfeat: list[float]) -> Record:
    """Compare one measure of the two methods, each given as a list in the same order of seeds.

    The result has both means, the mean of MixFeat − vanilla with its 95% t interval (None for one seed), and the
    numbers of seeds in which MixFeat is higher and lower. Fisher's criterion has a long tail, so the sign test's
    two-sided p, which assumes no distribution, is included.

    >>> compare_paired_seeds([1.0, 5.0, 9.0], [2.0, 6.0, 10.0])["interval"]
    (1.0, 1.0)
    """
    from scipy.stats import binomtest

    gain = compute_difference(dict(enumerate(mixfeat)), dict(enumerate(vanilla)))
    higher, lower = int(np.greater(mixfeat, vanilla).sum()), int(np.less(mixfeat, vanilla).sum())
    return {
        "vanilla": compute_mean(vanilla).value,
        "mixfeat": compute_mean(mixfeat).value,
        "difference": gain.value,
        "interval": gain.interval,
        "higher": higher,
        "lower": lower,
        "sign_test_p": float(binomtest(higher, higher + lower).pvalue) if higher + lower else 1.0,
    }


def run_figure7_experiment(output_directory: Path, framework: str, seeds: list[int] | None, epochs: int | None) -> None:
    """Train both methods with each seed, print the paired comparisons, and write figure7.json and the figure."""
    seeds, epochs = seeds or list(range(SEED_COUNT)), EPOCHS if epochs is None else epochs
    if not 1 <= epochs <= 1_000_000:
        raise InputError(f"epochs must be from 1 to 1,000,000; got {epochs}.")
    setup = {"format": 1, "framework": parse_framework_name(framework), "epochs": epochs, "seeds": seeds}
    record_path = output_directory / "figure7.json"
    if record_path.exists() and not setup.items() <= read_json(record_path).items():
        raise InputError(f"{output_directory} holds a Figure 7 with other settings. Choose another --out.")
    output_directory.mkdir(parents=True, exist_ok=True)

    first_seed_spaces: dict[str, tuple[list[np.ndarray], np.ndarray]] = {}
    measures: dict[str, Record] = {method: {key: [] for key in ("test_error", *_DEPTHS)} for method in _SIGMA_BY_METHOD}
    for number, seed in enumerate(seeds, 1):
        for method, sigma in _SIGMA_BY_METHOD.items():
            spaces, labels = compute_latent_spaces(framework, sigma, seed, epochs)
            first_seed_spaces.setdefault(method, (spaces, labels))
            measures[method]["test_error"].append(float(100 * (spaces[-1].argmax(1) != labels).mean()))
            for depth, points in zip(_DEPTHS, spaces, strict=True):
                measures[method][depth].append(measure_separation(points, labels))
        typer.echo(f"Trained pair {number} of {len(seeds)}", err=True)

    vanilla, mixfeat = _flatten_measures(measures["vanilla"]), _flatten_measures(measures["mixfeat"])
    paired = {name: compare_paired_seeds(vanilla[name], mixfeat[name]) for name in vanilla}
    epochs_note = f"{epochs:,} epochs" + ("" if epochs == EPOCHS else f" (the paper has {EPOCHS:,})")
    files = _render_figure(
        first_seed_spaces,
        vanilla,
        mixfeat,
        f"Test points of seed {seeds[0]}, and every seed's measures, after {epochs_note}",
    )
    files[record_path.name] = json.dumps(setup | measures | {"paired": paired}, indent=1).encode() + b"\n"
    figure_path = (
        write_report_files_with_fallback(files, output_directory, output_directory / "figure7", typer.echo)
        / "figure7.png"
    )
    for name, comparison in paired.items():
        typer.echo(f"{name}: {_format_comparison(comparison)}")
    typer.echo(f"Means over {len(seeds)} paired seeds with 95% intervals, {epochs_note}. The figure is {figure_path}")


def _flatten_measures(measures: Record) -> dict[str, list[float]]:
    """Map each measure's name to its values for all seeds. The input is omitted, since both methods share it."""
    return {"Test error, %": measures["test_error"]} | {
        _format_measure_name(depth, key): [run[key] for run in measures[depth]]
        for depth in _DEPTHS[1:]
        for key in _MEASURES
    }


def _format_measure_name(depth: str, measure: str) -> str:
    return f"{depth.capitalize()}, {_MEASURES[measure]}"


def _format_comparison(comparison: Record) -> str:
    interval = " [{:+.2f}, {:+.2f}]".format(*comparison["interval"]) if comparison["interval"] else ""
    return (
        f"vanilla {comparison['vanilla']:.2f}, MixFeat {comparison['mixfeat']:.2f}, "
        f"difference {comparison['difference']:+.2f}{interval}; higher in {comparison['higher']} seeds "
        f"and lower in {comparison['lower']} (sign test p = {comparison['sign_test_p']:.2g})"
    )


def _render_figure(
    first_seed_spaces: dict[str, tuple[list[np.ndarray], np.ndarray]],
    vanilla: dict[str, list[float]],
    mixfeat: dict[str, list[float]],
    caption: str,
) -> dict[str, bytes]:
    """Plot a row of latent spaces for each method, and a row of MixFeat against vanilla with one point per seed."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 8.6), layout="constrained")
    *space_rows, seed_row = figure.subplots(3, 4)
    for row, (method, (spaces, labels)) in zip(space_rows, first_seed_spaces.items(), strict=True):
        row[0].set_ylabel(get_default_label(method))
        for axes, depth, points in zip(row, _DEPTHS, spaces, strict=True):
            axes.scatter(*points.T, c=np.where(labels, "tab:orange", "tab:blue"), s=4, linewidths=0)
            axes.set_title(depth, fontsize=10)
    for axes, name in zip(
        seed_row, ["Test error, %", *(_format_measure_name(depth, "fisher") for depth in _DEPTHS[1:])], strict=True
    ):
        axes.scatter(vanilla[name], mixfeat[name], c="black", s=10)
        all_values = vanilla[name] + mixfeat[name]
        axes.plot([min(all_values), max(all_values)], [min(all_values), max(all_values)], color="grey", linewidth=0.8)
        axes.set(xlabel="Vanilla", ylabel="MixFeat")
        axes.set_title(name, fontsize=10)
    return {f"figure7.{suffix}": content for suffix, content in encode_figure(figure, caption, dpi=100).items()}
