"""Print the report, and write its HTML, Markdown, LaTeX, CSV and figure files."""

import base64
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import jinja2
import typer
from rich.cells import cell_len

from cifar_runs.common.errors import InputError
from cifar_runs.common.text import replace_control_characters
from cifar_runs.report.collect import Results, collect_results
from cifar_runs.report.figures import RenderedFigure, render_figures
from cifar_runs.report.latex import escape_latex, format_reference_key, split_into_floats
from cifar_runs.report.spreadsheet import to_csv
from cifar_runs.report.tables import (
    Table,
    build_comparison_table,
    build_frameworks_table,
    build_results_table,
    summarize_runs,
)
from cifar_runs.storage.report_files import write_report_files, write_report_files_with_fallback

_MAX_PROBLEMS_PRINTED = 10


@dataclass(frozen=True)
class Chapter:
    """A section's tables, figures and notes, as passed to the templates."""

    name: str  # unique in the report, and safe in a path
    tables: list[Table]  # the comparison, the whole sweep, and the frameworks if both ran
    figures: dict[str, RenderedFigure]  # by file name without the suffix
    notes: list[str]


def write_report(directory: Path, output_directory: Path | None = None, baseline: str | None = None) -> None:
    """Print the report of `directory`, and write its files into `output_directory` (default: `directory`/report)."""
    results = collect_results(directory, baseline)
    chapters = _build_chapters(results)
    summary_lines, problems = summarize_runs(results), list(map(replace_control_characters, results.problems))
    _print_report(chapters, summary_lines, problems)
    context = {"chapters": chapters, "summary": summary_lines, "problems": problems}
    files = {"report.csv": to_csv(results.sections).encode()}
    for name in ("report.html", "report.md", "report.tex"):
        files[name] = _create_jinja_environment(name).get_template(f"{name}.jinja").render(context).encode()
    latex_template = _create_jinja_environment("report.tex").get_template("report.tex.jinja")
    for chapter in chapters:
        comparison = replace(chapter, tables=chapter.tables[:1], notes=[])
        files[f"{chapter.name}.table.tex"] = latex_template.render(context | {"chapters": [comparison]}).encode()
        for stem, figure in chapter.figures.items():
            files |= {f"{stem}.{suffix}": content for suffix, content in figure.files.items()}
    if output_directory is None:
        output_directory = write_report_files_with_fallback(
            files, directory / "report", directory / "report", typer.echo
        )
    elif conflicting_file := write_report_files(files, output_directory):
        raise InputError(f"{conflicting_file} was not written by mixfeat, or was edited. Move it, or change --out.")
    html_path = replace_control_characters(str(output_directory / "report.html"))
    typer.echo(f"The report is {html_path}, with Markdown, CSV, LaTeX and figures beside it.")


def escape_markdown(text: object) -> str:
    """Escape `text`, so that Markdown renders it literally."""
    escaped = re.sub(r"[\\`*_\[\]<>|&#~$]|^[-+]|(?<=:)/(?=/)", r"\\\g<0>", str(text).strip())
    return re.sub(r"^(\d+)([.)](?: |$))", r"\1\\\2", escaped)


def _create_jinja_environment(name: str) -> jinja2.Environment:
    """An environment that escapes every value for the format of the file `name`, so that templates need not."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=name.endswith(".html"),
        finalize={"report.md": escape_markdown, "report.tex": escape_latex}.get(name),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "link": quote,
        "reference_key": format_reference_key,
        "split_into_floats": split_into_floats,
    }
    return environment


def _build_chapters(results: Results) -> list[Chapter]:
    chapters: dict[str, Chapter] = {}
    for section in results.sections:
        name = section.name
        while name in chapters:
            name += "-again"
        rendered_figures = render_figures(section, results.record_problem)
        figures = {
            f"{name}.{number}" if len(rendered_figures) > 1 else name: figure
            for number, figure in enumerate(rendered_figures, 1)
        }
        builders = (build_comparison_table, build_results_table, build_frameworks_table)
        tables = [table for build_table in builders if (table := build_table(section))]
        notes = section.experiment.notes if section.experiment else []
        chapters[name] = Chapter(name, tables, figures, list(map(replace_control_characters, notes)))
    return list(chapters.values())


def _print_report(chapters: list[Chapter], summary_lines: list[str], problems: list[str]) -> None:
    """Print aligned plain text, so that no number is truncated or wrapped to fit a narrow terminal."""
    for chapter in chapters:
        comparison, sweep, *other_tables = chapter.tables
        if len(comparison.lines) < len(sweep.lines):
            _print_table(comparison)
            _print_table(sweep, previous_table=comparison)
        else:  # the sweep has the same rows, with more columns
            _print_table(replace(sweep, title=comparison.title))
        for table in other_tables:
            _print_table(table, previous_table=sweep)
    hidden_count = len(problems) - _MAX_PROBLEMS_PRINTED
    overflow_note = [f"The report's files list {hidden_count:,} more problems."] if hidden_count > 0 else []
    typer.echo("\n".join(["", *summary_lines, *problems[:_MAX_PROBLEMS_PRINTED], *overflow_note]))


def _print_table(table: Table, previous_table: Table | None = None) -> None:
    padded_columns = []
    for heading, cells, kind, bold_indices in table.columns:
        width, padded_cells = max(map(cell_len, (heading, *cells))), []
        for index, text in enumerate((heading, *cells), -1):
            padding = " " * (width - cell_len(text))
            styled_text = typer.style(text, bold=True) if index in bold_indices else text
            padded_cells.append(padding + styled_text if kind == "number" else styled_text + padding)
        padded_columns.append(padded_cells)
    header, *lines = ("  ".join(line).rstrip() for line in zip(*padded_columns, strict=True))
    typer.secho(f"\n{table.title}", bold=True)
    typer.echo(f"{table.banner} {table.caption}\n".lstrip() if table.has_other_caption(previous_table) else "")
    typer.secho(header, bold=True)
    typer.echo("\n".join([*lines, "", *table.footnotes]))
