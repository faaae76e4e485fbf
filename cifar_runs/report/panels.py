"""Draw the three panel types: curves over epochs, final error against a setting, and final error by seed."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from cifar_runs.analyses.statistics import compute_standard_error
from cifar_runs.common.errors import InputError
from cifar_runs.common.option_values import split_option_key
from cifar_runs.common.text import format_plural, replace_control_characters
from cifar_runs.experiments.cells import get_effective_value
from cifar_runs.experiments.definition import Panel
from cifar_runs.report.labels import describe_fields, find_differing_fields, get_heading
from cifar_runs.report.rows import Row
from cifar_runs.report.wrapping import fill_label
from cifar_runs.storage.run_directory import RunDirectory

# Okabe and Ito's colour-blind-safe palette, followed by some of Tol's colours.
_COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#d55e00",
    "#56b4e9",
    "#882255",
    "#999933",
    "#332288",
    "#44aa99",
)
_LINE_STYLES: tuple[Literal["-", "--", ":", "-."], ...] = ("-", "--", ":", "-.")
_LEGEND_WIDTH = 56  # characters
_FINAL_ERROR_LABEL = "Test error (%), mean ± standard error"


class Palette:
    """Assigns each series a colour that is the same in every panel."""

    def __init__(self) -> None:
        self.colour_indices: dict[str, int] = {}

    def __call__(self, series: str, row: Row) -> str:
        if row.settings.method == "vanilla" and series == row.method_label:
            return "#555555"
        return _COLOURS[self.colour_indices.setdefault(series, len(self.colour_indices)) % len(_COLOURS)]


def draw_panel(
    axes: Axes,
    panel: Panel,
    rows: list[Row],
    caption_marks: list[str],
    palette: Palette,
    record_problem: Callable[[str], None],
) -> None:
    """Draw `rows` as `panel` specifies. The labels omit `caption_marks`, which the figure's caption gives."""
    if panel.curves:
        _plot_curves(axes, panel.curves, rows, caption_marks, palette, record_problem)
    elif panel.x and _is_numeric_axis(panel.x, rows):
        _plot_error_against_setting(axes, panel.x, rows, caption_marks, palette)
    else:
        _plot_errors_by_seed(axes, rows, caption_marks, palette)


def build_legend_labels(rows: list[Row], caption_marks: list[str]) -> dict[Row, str]:
    """Each row's legend label: its distinguishing settings, marks other than `caption_marks`, and missing runs."""
    names = _find_label_fields(rows)
    return {
        row: _format_label(
            describe_fields(row, names), [*(mark for mark in row.marks if mark not in caption_marks), *row.missing]
        )
        for row in rows
    }


def _find_label_fields(rows: list[Row], ignore: Collection[str] = ()) -> list[str]:
    return find_differing_fields(rows, ignore) or ["method"]


def _format_label(name: str, remarks: list[str]) -> str:
    return replace_control_characters(name + (f" ({', '.join(remarks)})" if remarks else ""))


def _plot_curves(
    axes: Axes,
    columns: list[str],
    rows: list[Row],
    caption_marks: list[str],
    palette: Palette,
    record_problem: Callable[[str], None],
) -> None:
    """Plot the mean of each row's finished runs or, if there are none, of its other runs up to the shortest log."""
    handles = []
    names = _find_label_fields(rows)
    for row, label in build_legend_labels(rows, caption_marks).items():
        runs = [row.runs[seed] for seed in row.errors] or [run for run in row.runs.values() if run.epochs]
        try:
            logs = [RunDirectory(run.path).read_log() for run in runs]
        except InputError as error:
            record_problem(f"{error} The curve of {label} is not drawn.")
            continue
        epoch_count, colour = min(map(len, logs)), palette(describe_fields(row, names), row)
        for column, line_style in zip(columns, _LINE_STYLES, strict=False):
            values = np.array([[record.get(column) for record in log[:epoch_count]] for log in logs], float)
            is_logged = ~np.isnan(values).any(0)
            epochs = np.flatnonzero(is_logged) + 1
            mean, spread = values[:, is_logged].mean(0), compute_standard_error(values[:, is_logged])
            axes.plot(epochs, mean, line_style, color=colour, linewidth=1.4, marker="o" if len(epochs) == 1 else "")
            axes.fill_between(epochs, mean - spread, mean + spread, color=colour, alpha=0.15, linewidth=0)
        handles.append(Line2D([], [], color=colour, label=fill_label(label, _LEGEND_WIDTH)))
    if len(columns) > 1:
        for column, line_style in zip(columns, _LINE_STYLES, strict=False):
            handles.append(
                Line2D([], [], color="black", linewidth=1, linestyle=line_style, label=column.replace("_", " "))
            )
    units = dict.fromkeys("Error (%)" if column.endswith("error") else "Loss" for column in columns)
    column_title = columns[0].replace("_", " ").replace("error", "error (%)").capitalize()
    quantity = " or ".join(units) if len(columns) > 1 else column_title
    axes.set(xlabel="Epoch", ylabel=f"{quantity}, mean ± standard error")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")
    _add_legend(axes, handles)


def _plot_error_against_setting(
    axes: Axes, x: str, rows: list[Row], caption_marks: list[str], palette: Palette
) -> None:
    handles = []
    for name, series_rows in _group_into_series(x, rows):
        remarks = list(dict.fromkeys(mark for row in series_rows for mark in row.marks if mark not in caption_marks))
        if missing_count := sum(len(row.runs) - len(row.errors) for row in series_rows):
            remarks.append(f"{missing_count} {format_plural('run', missing_count)} missing")
        colour = palette(name, series_rows[0])
        points = []
        for row in series_rows:
            assert row.mean is not None
            if (x_value := _get_x_value(row, x)) is None:  # vanilla has no σ
                axes.axhline(row.mean.value, color=colour, linewidth=1.2)
                if half_width := row.mean.standard_error:
                    axes.axhspan(
                        row.mean.value - half_width, row.mean.value + half_width, color=colour, alpha=0.15, linewidth=0
                    )
                continue
            points.append((x_value, row.mean.value, row.mean.standard_error or np.nan))
            if row.published and row.difference_from_paper:
                axes.plot(x_value, row.published.error, "D", color=colour, markerfacecolor="none")
                if half_width := row.published.standard_error:
                    low, high = row.published.error - half_width, row.published.error + half_width
                    axes.vlines(x_value, low, high, color=colour, linewidth=0.8)
        if points:
            xs, means, spreads = zip(*sorted(points), strict=True)
            axes.errorbar(xs, means, spreads, color=colour, marker="o", markersize=3.5, linewidth=1.4, capsize=2)
            axes.fill_between(xs, np.subtract(means, spreads), np.add(means, spreads), color=colour, alpha=0.15, lw=0)
        handles.append(Line2D([], [], color=colour, label=fill_label(_format_label(name, remarks), _LEGEND_WIDTH)))
    if any(row.difference_from_paper and _get_x_value(row, x) is not None for row in rows):
        handles.append(_create_paper_handle())
    values = sorted(value for value in {_get_x_value(row, x) for row in rows} if value is not None)
    if x != "strength" and values[0] > 0 and values[-1] >= 20 * values[0]:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    if axes.get_xscale() == "log" or (len(values) <= 8 and x != "strength"):
        axes.set_xticks(values, [f"{value:,g}" for value in values])
    heading = {"strength": "σ, or α for a method without σ", "label_noise": "Wrong labels (%)"}.get(x)
    axes.set(xlabel=heading or get_heading(x), ylabel=_FINAL_ERROR_LABEL)
    axes.grid(axis="y")
    _add_legend(axes, handles)


def _group_into_series(x: str, rows: list[Row]) -> list[tuple[str, list[Row]]]:
    """Group rows that differ only in the setting `x`. Returns (series name, rows) pairs."""
    axis_fields = ("sigma", "alpha") if x == "strength" else (x,)
    names = _find_label_fields(rows, axis_fields)
    by_settings = defaultdict(list)
    for row in rows:
        # An argument that is None has no position on the axis, so it is a series of its own.
        by_settings[describe_fields(row, [*names, x] if _has_unset_argument(row, x) else names)].append(row)
    if x != "train_size":
        return list(by_settings.items())
    # A smaller training set may get more epochs to keep the number of updates equal. Such rows form one series.
    names = _find_label_fields(rows, (*axis_fields, "epochs", "eval_every"))
    by_updates = defaultdict(list)
    for row in rows:
        equivalent_epochs = f"{row.relative_length * row.paper_recipe.epochs:.3g}"
        evaluation_count = round(row.settings.epochs / row.settings.eval_every)
        by_updates[describe_fields(row, names), equivalent_epochs, evaluation_count].append(row)
    has_unique_x = all(
        len({_get_x_value(row, x) for row in series_rows}) == len(series_rows) for series_rows in by_updates.values()
    )
    if not (has_unique_x and 0 < len(by_updates) < len(by_settings)):
        return list(by_settings.items())
    has_several_lengths = len({epochs for _, epochs, _ in by_updates}) > 1
    return [
        (f"{name}, updates of {epochs} epochs" if has_several_lengths else name, series_rows)
        for (name, epochs, _), series_rows in by_updates.items()
    ]


def _has_unset_argument(row: Row, x: str) -> bool:
    return bool(split_option_key(x)) and _get_x_value(row, x) is None


def _is_numeric_axis(x: str, rows: list[Row]) -> bool:
    """Whether the setting `x` has several values, all numbers. A constructor argument may have any type."""
    values = [value for row in rows if (value := _get_x_value(row, x)) is not None]
    return all(type(value) in (int, float) for value in values) and len(set(values)) > 1


def _get_x_value(row: Row, x: str) -> float | None:
    if x == "strength":
        return row.settings.alpha if row.settings.sigma is None else row.settings.sigma
    return 100 * row.settings.label_noise if x == "label_noise" else get_effective_value(row.settings, x)


def _plot_errors_by_seed(axes: Axes, rows: list[Row], caption_marks: list[str], palette: Palette) -> None:
    names, labels = _find_label_fields(rows), build_legend_labels(rows, caption_marks)
    for position, row in enumerate(rows):
        assert row.mean is not None
        colour, errors = palette(describe_fields(row, names), row), list(row.errors.values())
        axes.plot(
            errors, [position + 0.22] * len(errors), "o", color=colour, markersize=3, alpha=0.5, markeredgewidth=0
        )
        axes.errorbar(row.mean.value, position, xerr=row.mean.standard_error, color=colour, marker="o", capsize=3)
        if row.published and row.difference_from_paper:
            spread = row.published.standard_error
            axes.errorbar(row.published.error, position - 0.22, xerr=spread, fmt="D", color="black", mfc="none", lw=0.8)
    axes.set_yticks(range(len(rows)), [fill_label(labels[row], _LEGEND_WIDTH // 2) for row in rows])
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=_FINAL_ERROR_LABEL)
    axes.grid(axis="x")
    handles = [Line2D([], [], color="grey", marker="o", markersize=3, linestyle="", label="one seed")]
    if any(row.difference_from_paper for row in rows):
        handles.append(_create_paper_handle())
    _add_legend(axes, handles)


def _create_paper_handle() -> Line2D:
    return Line2D([], [], color="black", marker="D", markerfacecolor="none", linestyle="", label="the paper's")


def _add_legend(axes: Axes, handles: list[Line2D]) -> None:
    """Put the legend below the panel, where it cannot cover data."""
    if handles:
        max_label_length = max(len(str(handle.get_label())) for handle in handles)
        columns = 1 if max_label_length > 26 else 3 if max_label_length < 15 and len(handles) > 4 else 2
        axes.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4, ncols=columns)
