"""Encode a figure in the formats that papers and web pages need."""

import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OUTPUT_STYLE = {
    "svg.hashsalt": "mixfeat",  # makes the SVG's element IDs deterministic
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
}


def encode_figure(figure: "Figure", caption: str, dpi: int = 200) -> dict[str, bytes]:
    """The figure as SVG, PDF and PNG, by suffix. Each has `caption` in its metadata, and no date."""
    import matplotlib.style

    metadata_by_suffix: dict[str, dict[str, str | None]] = {
        "svg": {"Description": caption, **dict.fromkeys(("Date", "Creator", "Format", "Type"))},
        "pdf": {"Subject": caption, **dict.fromkeys(("CreationDate", "Creator", "Producer"))},
        "png": {"Description": caption, "Software": None},
    }
    files = {}
    with matplotlib.style.context(_OUTPUT_STYLE):
        for suffix, metadata in metadata_by_suffix.items():
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, metadata=metadata, dpi=dpi)
            figure.set_layout_engine("none")  # reuse the layout of the first format
            files[suffix] = buffer.getvalue()
    return files
