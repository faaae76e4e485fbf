"""Render a section's figures as SVG, PDF and PNG. Runs with different settings are never joined by a line."""

import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

from cifar_runs.analyses.correlation import plot_correlation, read_correlation
from cifar_runs.analyses.figure_files import encode_figure
from cifar_runs.common.errors import InputError
from cifar_runs.common.option_values import split_option_key
from cifar_runs.common.text import format_plural, replace_control_characters
from cifar_runs.experiments.cells import get_effective_value
from cifar_runs.experiments.definition import MAX_PANELS, Panel
from cifar_runs.protocol.settings import get_default_augmentation
from cifar_runs.report.collect import Section
from cifar_runs.report.comparison import select_entries
from cifar_runs.report.labels import (
    METHOD_FIELDS,
    METHOD_HASH_FIELDS,
    describe_fields,
    describe_shared_settings,
    find_common_marks,
    find_differing_fields,
    format_banner,
    is_field_in,
)
from cifar_runs.report.panels import Palette, build_legend_labels, draw_panel
from cifar_runs.report.rows import Row, clear_hyperparameters
from cifar_runs.report.wrapping import fill_label, wrap_label

_MAX_DEFAULT_PANELS = 4
_MAX_DEFAULT_ROWS = 12
_PANEL_INCHES = (4.2, 3.9)
_MAX_LABEL_LENGTH, _INCHES_PER_CHARACTER = 28, 0.09  # a panel is widened for a longer word
_INCHES_PER_LINE, _MIN_AXES_INCHES, _TITLE_AND_AXIS_INCHES = 0.16, 2.5, 0.9
_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
}


class RenderedFigure(NamedTuple):
    description: str
    caption: str  # not drawn, so that a paper can supply its own
    files: dict[str, bytes]  # by suffix


def render_figures(section: Section, record_problem: Callable[[str], None]) -> list[RenderedFigure]:
    """Render the figures that the section's experiment declares, or else the default ones."""
    rows = [row for row in section.rows if any(run.epochs for run in row.runs.values())]
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        measures_correlation = section.experiment and section.experiment.correlation
        correlation_figures = (
            list(_render_correlation_figures(section, rows, record_problem)) if measures_correlation else []
        )
        declared_panels = section.experiment.panels if section.experiment else []
        panels = [facet for panel in declared_panels for facet in _split_into_facets(panel, rows)]
        if not declared_panels and not correlation_figures:
            groups = select_entries(section.rows, section.baseline_method)
            listed_rows = {entry.row for group in groups for entry in group}
            panels = _create_default_panels([row for row in rows if row in listed_rows])
        if len(panels) > MAX_PANELS:
            record_problem(
                f"The figure of {section.name} would have {len(panels)} panels; the first {MAX_PANELS} are drawn."
            )
        if not panels:
            return correlation_figures
        return [_render_panels(section, panels[:MAX_PANELS], record_problem), *correlation_figures]


def _render_panels(
    section: Section, panels: list[tuple[Panel, list[Row]]], record_problem: Callable[[str], None]
) -> RenderedFigure:
    grid_columns = 2 if len(panels) == 4 else min(3, len(panels))
    grid_rows = math.ceil(len(panels) / grid_columns)
    all_rows = list(dict.fromkeys(row for _, rows in panels for row in rows))
    labels = build_legend_labels(all_rows, []).values()
    longest_line = max(len(line) for label in labels for line in wrap_label(label, _MAX_LABEL_LENGTH))
    extra_width = min(10, max(0, longest_line - _MAX_LABEL_LENGTH) * _INCHES_PER_CHARACTER)
    width = max(6, grid_columns * (_PANEL_INCHES[0] + extra_width))
    figure = Figure(figsize=(width, grid_rows * _PANEL_INCHES[1]))
    figure.set_layout_engine("constrained", wspace=0.05, hspace=0.05)
    palette = Palette()
    marks = find_common_marks(all_rows)
    for number, (panel, rows) in enumerate(panels, 1):
        axes = figure.add_subplot(grid_rows, grid_columns, number)
        # The title shows the settings that are constant within this panel and differ between panels.
        title_fields = [
            name
            for name in find_differing_fields(all_rows)
            if name in panel.per or not _is_shown_elsewhere(name, panel, rows)
        ]
        title = ": ".join(filter(None, (panel.title, describe_fields(rows[0], title_fields))))
        axes.set_title(fill_label(replace_control_characters(title), 48))
        draw_panel(axes, panel, rows, marks, palette, record_problem)
    figure.set_figheight(grid_rows * _compute_panel_height(figure))
    return _encode_figure(section.title, _format_caption(all_rows, section.rows), figure)


def _compute_panel_height(figure: Figure) -> float:
    """The height in inches at which no panel's tick labels overlap, and each legend fits below its axes."""
    labels_by_axes = [axes.get_yticklabels() for axes in figure.axes]
    tick_height = max(
        len(labels) * _INCHES_PER_LINE * (label.get_text().count("\n") + 1.5)
        for labels in labels_by_axes
        for label in labels
    )
    legends = [legend for axes in figure.axes if (legend := axes.get_legend())]
    legend_height = max((legend.get_window_extent().height / figure.dpi for legend in legends), default=0)
    return max(_PANEL_INCHES[1], max(_MIN_AXES_INCHES, tick_height) + legend_height + _TITLE_AND_AXIS_INCHES)


def _is_shown_elsewhere(name: str, panel: Panel, rows: list[Row]) -> bool:
    """Whether the legend, the axis or the title already shows the setting `name`, or it has its default value."""
    if is_field_in(name, (*METHOD_FIELDS, "method", *METHOD_HASH_FIELDS)) or (name in panel.where and panel.title):
        return True
    defaults = {
        "train_size": None,
        "test_size": None,
        "label_noise": 0,
        "eval_every": 1,
        "augment": get_default_augmentation(rows[0].settings.dataset),
        "epochs": rows[0].paper_recipe.epochs,
    }
    if name in defaults and all(getattr(row.settings, name) == defaults[name] for row in rows):
        return True
    return len({describe_fields(row, [name]) for row in rows}) > 1


def _split_into_facets(panel: Panel, rows: list[Row]) -> Iterator[tuple[Panel, list[Row]]]:
    """The rows that match `panel`'s filters, grouped by their values of the fields in `panel.per`."""
    facets = defaultdict(list)
    for row in rows:
        matches = all(
            _normalize_value(name, get_effective_value(row.settings, name)) == _normalize_value(name, value)
            for name, value in panel.where.items()
        )
        if matches and panel.grid in (None, *row.grids) and (panel.curves or row.errors):
            facets[describe_fields(row, panel.per)].append(row)
    return ((panel, facet_rows) for facet_rows in facets.values())


def _normalize_value(name: str, value: object) -> object:
    """`value` for comparison: a name loses its case, its separators and any directory part."""
    if not isinstance(value, str) or split_option_key(name):
        return value
    return re.sub(r"[^a-z0-9]", "", PurePath(value).name.lower().replace("×", "x"))


def _create_default_panels(rows: list[Row]) -> list[tuple[Panel, list[Row]]]:
    """A panel of errors by seed for each dataset and model, and the training curves if there is only one of each."""
    per = [name for name in find_differing_fields(rows) if name in ("dataset", "model")]
    panels = list(_split_into_facets(Panel(per=per), rows))
    if not per:
        panels += _split_into_facets(Panel(curves=["test_error", "train_error"]), rows)
    is_legible = len(panels) <= _MAX_DEFAULT_PANELS and all(
        len(facet_rows) <= _MAX_DEFAULT_ROWS for _, facet_rows in panels
    )
    return panels if is_legible else []


def _render_correlation_figures(
    section: Section, rows: list[Row], record_problem: Callable[[str], None]
) -> Iterator[RenderedFigure]:
    """A figure for each condition, with a bar for each method."""
    condition = find_differing_fields(rows, ignore=("method", *METHOD_FIELDS))
    for _, facet_rows in _split_into_facets(Panel(per=condition), rows):
        by_label = {}
        for row, label in build_legend_labels(facet_rows, find_common_marks(facet_rows)).items():
            correlations = []
            for run in (row.runs[seed] for seed in row.errors):
                try:
                    if not (result := read_correlation(run.path)) or result.get("epoch") != run.epochs:
                        raise InputError(f"{run.path} has no feature correlation yet, and is not in the figure.")
                    correlations.append(result)
                except InputError as error:
                    record_problem(str(error))
            if correlations:
                by_label[label] = correlations
        if by_label:
            description = f"Feature correlation: {describe_fields(facet_rows[0], ('dataset', 'model'))}"
            yield _encode_figure(description, _format_caption(facet_rows, section.rows), plot_correlation(by_label))


def _format_caption(drawn_rows: list[Row], all_rows: list[Row]) -> str:
    """The settings, marks and missing runs, since a figure is often used without its table."""
    seed_counts = sorted({len(row.runs) for row in drawn_rows})
    seed_range = f"{seed_counts[0]} to {seed_counts[-1]}" if len(seed_counts) > 1 else str(seed_counts[0])
    settings = describe_shared_settings(drawn_rows, ignore=(*METHOD_FIELDS, "eval_every"))
    missing_counts = Counter(run.state for row in all_rows for run in row.runs.values() if run.error is None)
    missing_text = ", ".join(f"{count} {state}" for state, count in missing_counts.items())
    sentences = [format_banner(drawn_rows), f"{settings}, {seed_range} {format_plural('seed', seed_counts[-1])}."]
    picked_rows = [row for row in drawn_rows if row.picked]
    drawn_counts = Counter(clear_hyperparameters(row.settings) for row in drawn_rows)
    if picked_rows and all(drawn_counts[clear_hyperparameters(row.settings)] == 1 for row in picked_rows):
        sentences.append("Settings were picked by validation error.")
    if missing_text:
        sentences.append(f"Runs of this experiment: {missing_text}.")
    return replace_control_characters(" ".join(sentences).lstrip())


def _encode_figure(description: str, caption: str, figure: Figure) -> RenderedFigure:
    return RenderedFigure(replace_control_characters(description), caption, encode_figure(figure, caption))
