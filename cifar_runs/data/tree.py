"""One interface for directories on disk and in archives, so that every reader supports both."""

from __future__ import annotations

import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

from cifar_runs.data import checks


@dataclass(eq=False)
class ArchiveMember:
    """A file or directory of an archive, held in memory. Its methods are those of Path."""

    name: str
    parent: Node
    content: bytes | None = None
    children: dict[str, ArchiveMember] = field(default_factory=dict)

    def is_dir(self) -> bool:
        return self.content is None

    def is_file(self) -> bool:
        return self.content is not None

    def iterdir(self) -> Iterator[ArchiveMember]:
        return iter(self.children.values())

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BytesIO(self.content or b"")

    def __str__(self) -> str:
        return f"{self.parent}/{self.name}" if self.name else str(self.parent)


Node = Path | ArchiveMember

_SYSTEM_FILE_NAMES = {
    *("__macosx", "icon\r", "@eadir", "lost+found", "__pycache__"),
    *("thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
}
# On other file systems, NTFS alternate data streams become files such as a.png:Zone.Identifier.
_ALTERNATE_DATA_STREAM = re.compile(
    r"zone\.identifier(.\$data)?$|[:\uf03a](encryptable|mshield|com\.(dropbox|apple)\..*)$"
)


def is_system_file(name: str) -> bool:
    """Whether `name` is metadata of an operating system or tool, such as .DS_Store or .ipynb_checkpoints."""
    return (
        name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES or bool(_ALTERNATE_DATA_STREAM.search(name.lower()))
    )


def list_entries(directory: Node) -> dict[str, Node]:
    """The entries of `directory`, sorted by name, without system files."""
    entries_by_name: dict[str, Node] = {
        node.name: node for node in directory.iterdir() if not is_system_file(node.name)
    }
    return dict(sorted(entries_by_name.items()))


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10 and ignores case."""
    parts = re.split(r"([0-9]+)", unicodedata.normalize("NFC", name).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def open_file(file: Node) -> BinaryIO:
    """Open `file` for reading. Raises InputError unless it is a non-empty regular file within the size limit."""
    if not file.is_file():
        raise checks.create_error(file, "is not a regular file, or is a broken link.")
    if isinstance(file, Path):
        checks.check_limit(file, file.stat().st_size, checks.MAX_BYTES, "bytes")
    stream = file.open("rb")
    try:
        first_bytes = stream.read(256)
        if not first_bytes:
            raise checks.create_error(file, "is empty.")
        checks.check_not_placeholder(file, first_bytes)
    except BaseException:
        stream.close()
        raise
    stream.seek(0)
    return stream


def read_file(file: Node) -> bytes:
    with open_file(file) as stream:
        return stream.read()
