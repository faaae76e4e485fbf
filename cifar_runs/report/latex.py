"""Split tables into page-sized LaTeX floats, and escape text for pdflatex."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from cifar_runs.report.tables import Column, Table
from cifar_runs.report.wrapping import wrap_label

_MAX_LINES_PER_FLOAT = 36  # leaves room on a page for the caption and the footnotes
_HEADING_WIDTH, _CELL_WIDTH = 10, 28  # characters
_MAX_UNBROKEN_WORD_LENGTH = 20
_GREEK = (
    "α alpha β beta γ gamma δ delta ε varepsilon ζ zeta η eta θ theta ι iota κ kappa λ lambda μ mu µ mu ν nu ξ xi π pi "
    "ρ rho σ sigma τ tau υ upsilon φ varphi χ chi ψ psi ω omega Γ Gamma Δ Delta Θ Theta Λ Lambda Ξ Xi Π Pi Σ Sigma "
    "Φ Phi Ψ Psi Ω Omega"
)
_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # these would be read as options of a line break
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{'"': r"\texttt{\char34}", "`": r"\textasciigrave{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "†": r"\dag{}", "‡": r"\ddag{}", "–": "--", "—": "---"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "≤": r"$\le$", "≥": r"$\ge$", "→": r"$\to$"},
    **{letter: f"$\\{name}$" for letter, name in re.findall(r"(\S) (\w+)", _GREEK)},
    **{char: char for char in "ßæÆœŒøØłŁ‘’“”…°·²³§"},
}
_ACCENTS = (
    "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"  # the accents of TeX's default font
)


class Cell(NamedTuple):
    lines: list[str]
    is_bold: bool = False


class Float(NamedTuple):
    """The part of a table that fits on one page."""

    headings: list[Cell]
    rows: list[tuple[bool, list[Cell]]]  # (starts a new condition, cells)
    alignments: list[str]


def split_into_floats(table: Table) -> Iterator[Float]:
    """Paginate `table`. The cells of a "condition" column are written only in the first row of a group or a float."""
    headings = [Cell(wrap_label(column.heading, _get_heading_width(column))) for column in table.columns]
    alignments = ["r" if column.kind == "number" else "l" for column in table.columns]
    current_float, float_line_count = Float(headings, [], alignments), 0
    cells_by_row = [[_wrap_cell(column, index) for column in table.columns] for index in range(len(table.lines))]
    line_counts = [max(len(cell.lines) for cell in cells) for cells in cells_by_row]
    group_line_counts = {
        start: sum(line_counts[start:stop]) for start, stop in pairwise([*sorted(table.breaks), len(line_counts)])
    }
    for index, (cells, line_count) in enumerate(zip(cells_by_row, line_counts, strict=True)):
        # A group of rows is split only if no float can hold it.
        group_line_count = group_line_counts.get(index, line_count)
        required_lines = group_line_count if group_line_count <= _MAX_LINES_PER_FLOAT else line_count
        if current_float.rows and float_line_count + required_lines > _MAX_LINES_PER_FLOAT:
            yield current_float
            current_float, float_line_count = Float(headings, [], alignments), 0
        continues_group = current_float.rows and index not in table.breaks
        visible_cells = [
            Cell([])
            if continues_group and column.kind == "condition" and column.cells[index] == column.cells[index - 1]
            else cell
            for column, cell in zip(table.columns, cells, strict=True)
        ]
        current_float.rows.append((index in table.breaks and bool(current_float.rows), visible_cells))
        float_line_count += line_count
    yield current_float


def _get_heading_width(column: Column) -> int:
    return max(_HEADING_WIDTH, min(_CELL_WIDTH, max(map(len, column.cells)) + 4))


def _wrap_cell(column: Column, index: int) -> Cell:
    text = column.cells[index]
    return Cell([text] if column.kind == "number" else wrap_label(text, _CELL_WIDTH), index in column.bold_indices)


def format_reference_key(name: str) -> "Verbatim":
    """`name` in the characters that are safe in a `\\label`. Any other becomes its code point."""
    return Verbatim(re.sub(r"[^a-z0-9:-]", lambda match: f"u{ord(match[0]):04x}", name))


class Verbatim(str):
    """Text that `escape_latex` returns unchanged."""

    __slots__ = ()


def escape_latex(text: object) -> str:
    """Escape `text`. A character that pdflatex lacks becomes its code point, and long words get break points."""
    if isinstance(text, Verbatim):
        return text
    words = unicodedata.normalize("NFC", str(text)).split(" ")
    return " ".join(map(_escape_word, words)).replace(" = ", "~=~")


def _escape_word(word: str) -> str:
    separator = r"\allowbreak{}" if len(word) > _MAX_UNBROKEN_WORD_LENGTH else ""
    escaped_characters = (
        _escape_character(char) + ("{}" if char in "-'," and word[index + 1 : index + 2] == char else "")  # no ligature
        for index, char in enumerate(word)
    )
    return separator.join(escaped_characters)


def _escape_character(char: str) -> str:
    letter, *accents = list(unicodedata.normalize("NFD", char))
    is_supported = letter.isascii() and (not accents or (char < "\u0180" and accents[0] in _ACCENTS))
    return _ESCAPES.get(char) or (char if is_supported else f"(U+{ord(char):04X})")
