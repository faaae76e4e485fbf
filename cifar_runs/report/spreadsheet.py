"""The report as CSV: a line for each row, with every setting and unrounded numbers."""

import csv
import io
from typing import Any

from cifar_runs.analyses.statistics import Difference, compute_difference
from cifar_runs.common.option_values import OPTION_TABLES, format_option_value
from cifar_runs.common.text import replace_control_characters
from cifar_runs.experiments.definition import SETTING_TYPES
from cifar_runs.report.collect import Section
from cifar_runs.report.rows import Row, pair_frameworks


def to_csv(sections: list[Section]) -> str:
    records = []
    for section in sections:
        framework_differences = {
            port: compute_difference(port.errors, row.errors) for row, port in pair_frameworks(section.rows)
        }
        records += [_build_record(section, row, framework_differences.get(row)) for row in section.rows]
    text = io.StringIO()
    column_names = dict.fromkeys(name for record in records for name in record)
    writer = csv.DictWriter(text, list(column_names), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _format_cell(value) for key, value in record.items()} for record in records)
    return text.getvalue()


def _build_record(section: Section, row: Row, framework_difference: Difference | None) -> dict[str, Any]:
    published = ("error", "standard_error", "runs", "plus_minus")
    return {
        "experiment": section.name,
        "title": section.title,
        "framework": row.framework,
        **{name: getattr(row.settings, name) for name in SETTING_TYPES},
        "data_sha256": row.digest,
        "test_subset": row.data and row.data.test_subset,
        "marks": "; ".join(row.marks),
        "runs": len(row.runs),
        "n": len(row.errors),
        "missing": "; ".join(row.missing),
        "test_error": row.mean and row.mean.value,
        "standard_error": row.mean and row.mean.standard_error,
        "errors_by_seed": "; ".join(f"seed {seed}: {error}" for seed, error in row.errors.items()),
        **{f"paper_{name}": row.published and getattr(row.published, name) for name in published},
        **_build_interval_columns("ours_minus_paper", row.difference_from_paper),
        "verdict": row.verdict,
        **_build_interval_columns("gain", row.gain),
        "paper_gain": row.published_gain,
        **_build_interval_columns("torch_minus_chainer", framework_difference),
        "validation_error": row.validation and row.validation.value,
        "validation_standard_error": row.validation and row.validation.standard_error,
        "picked": "yes" if row.picked else "",
        "label": row.method_label,
        "baseline": section.baseline_method,
        **{
            f"{table}.{name}": value if type(value) in (int, float) else format_option_value(value)
            for table in OPTION_TABLES
            for name, value in row.settings.get_arguments(table).items()
        },
    }


def _build_interval_columns(name: str, estimate: Difference | None) -> dict[str, Any]:
    low, high = (estimate and estimate.interval) or (None, None)
    kind = estimate.kind if estimate and estimate.interval else None
    return {name: estimate and estimate.value, f"{name}_low": low, f"{name}_high": high, f"{name}_interval": kind}


def _format_cell(value: Any) -> Any:
    """Format `value`. Text that begins like a formula gets a leading quote, so that spreadsheets do not evaluate it."""
    if isinstance(value, float):
        return f"{value:.12g}"
    if not isinstance(value, str):
        return value
    text = replace_control_characters(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
