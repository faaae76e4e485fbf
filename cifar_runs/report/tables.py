"""Build a report's tables as unescaped text. Each output format applies its own escaping."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from cifar_runs.analyses.statistics import Difference, compute_difference
from cifar_runs.common.text import format_plural, replace_control_characters
from cifar_runs.experiments.definition import PublishedResult
from cifar_runs.protocol.settings import clear_method
from cifar_runs.report.collect import Results, Section
from cifar_runs.report.comparison import Entry, select_entries
from cifar_runs.report.labels import (
    METHOD_HASH_FIELDS,
    describe_fields,
    describe_shared_settings,
    find_common_marks,
    find_differing_fields,
    format_banner,
    format_field,
    get_heading,
    is_field_in,
    list_fields,
)
from cifar_runs.report.rows import HYPERPARAMETERS, Row, pair_frameworks

_CONDITION_FIELDS = (
    "dataset",
    "digest",
    "model",
    "protocol",
    "label_noise",
    "train_size",
    "test_size",
    "image_size",
    "normalization",
    "augment",
    "epochs",
)


class Column(NamedTuple):
    heading: str
    cells: list[str]
    kind: str = "text"  # or "condition", "number", "verdict", "marks"
    bold_indices: frozenset[int] = frozenset()


@dataclass
class Table:
    name: str  # "comparison", "sweep" or "frameworks"
    title: str
    banner: str  # the marks that all rows have
    caption: str  # the settings that all rows share
    columns: list[Column]
    breaks: set[int]  # the indices of rows that start a new condition
    footnotes: list[str] = field(default_factory=list)  # explanations of the columns

    def has_other_caption(self, other: "Table | None") -> bool:
        """Whether the banner and the caption must be shown again after the table `other`."""
        return other is None or (self.banner, self.caption) != (other.banner, other.caption)

    @property
    def lines(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))


def build_comparison_table(section: Section) -> Table:
    """The table that a paper prints: a line for each method at its picked setting, with the lowest error in bold."""
    groups = select_entries(section.rows, section.baseline_method)
    entries = [entry for group in groups for entry in group]
    rows = [entry.row for entry in entries]
    differing_fields = find_differing_fields(section.rows)
    setting_fields = [name for name in differing_fields if is_field_in(name, HYPERPARAMETERS)]
    row_fields = find_differing_fields(rows, ignore=(*HYPERPARAMETERS, "method", "eval_every"))
    method_fields = ["method", *(name for name in row_fields if name in METHOD_HASH_FIELDS)]
    run_counts = [_format_run_count(row) for row in rows]
    has_common_count = len(set(run_counts)) == 1 and run_counts[0].isdigit()
    notes, common_notes = _split_common_notes(
        rows, [_list_notes(entry.row, entry.baseline, section) for entry in entries]
    )
    best_indices = frozenset(index for index, entry in enumerate(entries) if entry.is_best)
    columns = [
        *(
            Column(get_heading(name), [format_field(row, name) for row in rows], "condition")
            for name in row_fields
            if name not in method_fields
        ),
        Column("Method", [describe_fields(row, method_fields) for row in rows]),
        Column("Setting", [describe_fields(row, setting_fields) for row in rows]),
        Column("Test error (%)", list(map(_format_test_error, rows)), "number", best_indices),
        *([] if has_common_count else [Column("n", run_counts, "number")]),
        Column(f"Gain over {section.baseline_label}", [_format_difference(entry.gain) for entry in entries], "number"),
        Column("Notes", notes, "marks"),
    ]
    breaks = set(accumulate(map(len, groups[:-1])))
    table = _create_table("comparison", section.title, rows, columns, breaks)
    table.caption = replace_control_characters(f"{describe_shared_settings(section.rows)}.")
    sample = f"{run_counts[0]} seeds" if has_common_count else "the n finished runs"
    statistic = "of one seed" if sample == "1 seeds" else f"the mean ± standard error of {sample}"
    table.footnotes = _select_footnotes(
        {
            f"Test error is the last epoch's, {statistic}.": True,
            "The lowest is in bold." if len(groups) == 1 else "The lowest of each group is in bold.": best_indices,
            "Settings were picked by validation error.": any(row.picked for row in rows),
            **_build_unpicked_footnotes(entries),
            **_build_gain_footnotes(section, [entry.gain for entry in entries]),
            f"In every row: {common_notes}.": common_notes,
        }
    )
    return table


def build_results_table(section: Section) -> Table:
    """A line for each row: its error, the paper's, the verdict and the gain over the baseline."""
    rows = section.rows
    verdicts = {row.verdict for row in rows}
    has_common_verdict = len(rows) > 1 and len(verdicts) == 1 and rows[0].verdict.startswith("none")
    notes, common_notes = _split_common_notes(rows, [_list_notes(row, row.baseline, section) for row in rows])
    table = _build_table(
        "sweep",
        "All settings",
        rows,
        notes,
        [
            ("Validation error (%)", _format_validation_error, "number"),
            ("Picked", lambda row: "yes" if row.picked else "", "text"),
            ("Test error (%)", _format_test_error, "number"),
            ("n", _format_run_count, "number"),
            ("Paper (%)", lambda row: _format_published(row.published), "number"),
            ("Ours − paper", lambda row: _format_difference(row.difference_from_paper, mark_unpaired=False), "number"),
            ("Verdict", lambda row: "" if has_common_verdict else _format_verdict(row), "verdict"),
            (f"Gain over {section.baseline_label}", lambda row: _format_difference(row.gain), "number"),
            (
                "Paper's gain",
                lambda row: "" if row.published_gain is None else _format_signed(row.published_gain),
                "number",
            ),
        ],
    )
    published = [row.published for row in rows if row.published]
    counts = " or ".join(map(str, sorted({entry.runs for entry in published if entry.runs})))
    footnotes = {
        "Test error is the last epoch's: the mean ± standard error of the n finished runs.": True,
        "Picked: the settings with the lowest validation error for that method. Test errors have no part in it.": any(
            row.picked for row in rows
        ),
        f"Paper: {section.source}.": published,
        f"Its ± is the standard error of {counts} runs.": any(entry.standard_error is not None for entry in published),
        "† The source does not say what this ± is.": any(entry.plus_minus is not None for entry in published),
        "Ours − paper has Welch's 95% interval from both standard errors, and is consistent if that holds 0.": any(
            row.difference_from_paper and row.difference_from_paper.interval for row in rows
        ),
        **_build_gain_footnotes(section, [row.gain for row in rows]),
        f"The verdict of every row is {rows[0].verdict}.": has_common_verdict,
        "A shortened run is no reproduction, and gets no verdict.": any(
            row.shortened and row.published and not has_common_verdict for row in rows
        ),
        f"In every row: {common_notes}.": common_notes,
    }
    table.footnotes = _select_footnotes(footnotes)
    return table


def build_frameworks_table(section: Section) -> Table | None:
    """The table that compares Chainer with PyTorch, or None if no settings were run in both."""
    if not (port_rows := dict(pair_frameworks(section.rows))):
        return None
    rows = list(port_rows)
    differences = {row: compute_difference(port.errors, row.errors) for row, port in port_rows.items()}

    def list_notes(row: Row) -> list[str]:
        missing = [
            f"{text} in {format_field(paired_row, 'framework')}"
            for paired_row in (row, port_rows[row])
            for text in paired_row.missing
        ]
        return [*row.marks, *missing]

    notes, common_notes = _split_common_notes(rows, list(map(list_notes, rows)))
    table = _build_table(
        "frameworks",
        "Chainer against PyTorch",
        rows,
        notes,
        [
            ("Chainer (%)", _format_test_error, "number"),
            ("n", _format_run_count, "number"),
            ("PyTorch (%)", lambda row: _format_test_error(port_rows[row]), "number"),
            ("n", lambda row: _format_run_count(port_rows[row]), "number"),
            ("PyTorch − Chainer", lambda row: _format_difference(differences[row]), "number"),
        ],
    )
    table.caption = replace_control_characters(f"{describe_shared_settings(rows, ignore=('framework',))}.")
    table.footnotes = _select_footnotes(
        {
            "The difference has a 95% interval paired by seed.": True,
            **_build_unpaired_footnote(list(differences.values())),
            f"In every row: {common_notes}.": common_notes,
        }
    )
    return table


def summarize_runs(results: Results) -> list[str]:
    """Lines that count the runs in each state, and give the verdicts of the initial parity checks."""
    states = Counter(run.state for run in results.runs.values())
    counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    lines = [f"{states.total():,} {format_plural('run', states.total())}: {counts}."]
    devices = defaultdict(list)
    for check in sorted(results.parity, key=lambda check: check["checked"]):
        devices[check["verdict"], check["reference"]].append(check["device"])
    for (verdict, reference), names in devices.items():
        device_text = ", ".join(names) if len(names) <= 4 else f"{len(names)} devices"
        lines.append(f"Opening parity check on {device_text}: {verdict} (reference: {reference}).")
    return [replace_control_characters(line) for line in lines]


def _build_table(
    name: str,
    title: str,
    rows: list[Row],
    notes: list[str],
    result_columns: list[tuple[str, Callable[[Row], str], str]],
) -> Table:
    """A table with a column for each field that distinguishes `rows`, followed by `result_columns` and `notes`."""
    differing_fields = find_differing_fields(rows)
    fields = [key for key in list_fields(rows) if key in differing_fields or key == "method"]
    columns = [Column(get_heading(key), [format_field(row, key) for row in rows]) for key in fields]
    columns += [Column(heading, list(map(format_cell, rows)), kind) for heading, format_cell, kind in result_columns]
    conditions = [[format_field(row, key) for key in fields if key in _CONDITION_FIELDS] for row in rows]
    breaks = {index for index in range(1, len(rows)) if conditions[index] != conditions[index - 1]}
    return _create_table(name, title, rows, [*columns, Column("Notes", notes, "marks")], breaks)


def _create_table(name: str, title: str, rows: list[Row], columns: list[Column], breaks: set[int]) -> Table:
    """A table without empty columns or control characters, whose banner and caption describe `rows`."""
    printable_columns = [
        column._replace(
            heading=replace_control_characters(column.heading),
            cells=list(map(replace_control_characters, column.cells)),
        )
        for column in columns
        if any(column.cells)
    ]
    texts = (title, format_banner(rows), f"{describe_shared_settings(rows)}.")
    title, banner, caption = map(replace_control_characters, texts)
    return Table(name, title, banner, caption, printable_columns, breaks)


def _list_notes(row: Row, baseline: Row | None, section: Section) -> list[str]:
    baseline_missing = baseline.missing if baseline and baseline.errors and row.errors else []
    return [*row.marks, *row.missing, *(f"{text} in {section.baseline_label}" for text in baseline_missing)]


def _split_common_notes(rows: list[Row], notes_by_row: list[list[str]]) -> tuple[list[str], str]:
    """The cells of the Notes column, and the notes that all rows have. Neither repeats the banner's marks."""
    banner_marks = find_common_marks(rows)
    common_notes = [note for note in notes_by_row[0] if all(note in notes for notes in notes_by_row)]
    cells = [", ".join(note for note in notes if note not in common_notes) for notes in notes_by_row]
    return cells, ", ".join(note for note in common_notes if note not in banner_marks)


def _select_footnotes(conditions_by_sentence: dict[str, Any]) -> list[str]:
    return [replace_control_characters(sentence) for sentence, applies in conditions_by_sentence.items() if applies]


def _build_unpicked_footnotes(entries: list[Entry]) -> dict[str, Any]:
    labels_by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for row in (entry.row for entry in entries if not entry.is_selected):
        reason = (
            "the runs are incomplete or cannot be ranked"
            if row.settings.validation_size
            else "there is no validation split"
        )
        labels_by_reason[reason][row.method_label] = None
    return {
        f"All settings of {', '.join(labels)} are listed and none is picked, because {reason}.": True
        for reason, labels in labels_by_reason.items()
    }


def _build_gain_footnotes(section: Section, gains: list[Difference | None]) -> dict[str, Any]:
    label = section.baseline_label
    baseline_rows = [row for row in section.rows if row.settings.method == section.baseline_method]
    has_several_settings = len({clear_method(row.settings) for row in baseline_rows}) < len(
        {row.settings for row in baseline_rows}
    )
    has_finished_method = any(row.errors and row not in baseline_rows for row in section.rows)
    setting = " at its lowest validation error" if has_several_settings else ""
    interval = ", with a 95% interval paired by seed" if any(gain and gain.interval for gain in gains) else ""
    return {
        f"Gain is the test error of {label}{setting} less the method's, in points{interval}.": any(gains),
        f"There is no gain over {label}, since none of its settings is picked.": (
            has_several_settings
            and has_finished_method
            and not any(gains)
            and not any(row.picked for row in baseline_rows)
        ),
        **_build_unpaired_footnote(gains),
    }


def _build_unpaired_footnote(differences: list[Difference | None]) -> dict[str, Any]:
    unpaired = any(estimate and estimate.interval and estimate.kind == "Welch" for estimate in differences)
    return {"‡ The two sides finished different seeds, so the interval is Welch's.": unpaired}


def _format_test_error(row: Row) -> str:
    return _format_with_spread(row.mean.value, row.mean.standard_error) if row.mean else "–"


def _format_validation_error(row: Row) -> str:
    return _format_with_spread(row.validation.value, row.validation.standard_error) if row.validation else ""


def _format_run_count(row: Row) -> str:
    return f"{len(row.errors)} of {len(row.runs)}" if len(row.errors) < len(row.runs) else str(len(row.errors))


def _format_published(entry: PublishedResult | None) -> str:
    if entry and entry.plus_minus is not None:
        return _format_with_spread(entry.error, entry.plus_minus) + "†"
    return _format_with_spread(entry.error, entry.standard_error) if entry else ""


def _format_verdict(row: Row) -> str:
    has_interval = row.difference_from_paper and row.difference_from_paper.interval
    return f"{row.verdict} ({row.settings.precision})" if has_interval else row.verdict


def _format_with_spread(value: float, spread: float | None) -> str:
    return f"{value:.2f}" if spread is None else f"{value:.2f} ± {spread:.2f}"


def _format_difference(estimate: Difference | None, mark_unpaired: bool = True) -> str:
    if estimate is None or estimate.interval is None:
        return _format_signed(estimate.value) if estimate else ""
    low, high = map(_format_signed, estimate.interval)
    mark = "‡" if mark_unpaired and estimate.kind == "Welch" else ""
    return f"{_format_signed(estimate.value)} [{low}, {high}]{mark}"


def _format_signed(value: float) -> str:
    return f"{value:+z.2f}".replace("-", "−")
