"""Atomic file writes: a process that is killed never leaves a truncated file under the final name."""

import contextlib
import errno
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

_TEMPORARY_FILE_PATTERN = ".mixfeat-{}-{}.partial"  # a hash of the final name, and a random token


def write_atomically(path: Path, content: bytes) -> None:
    """Create or replace `path` with one rename, so that it holds either its old content or `content`."""
    with _write_temporary_file(path, content) as temporary_path:
        temporary_path.replace(path)
    _remove_stale_files(path)


def create_files_atomically(contents: Mapping[Path, bytes]) -> None:
    """Create all of the files, or none if an exception is raised. An existing file is never modified.

    All are written to disk before the first gets its name, and they get their names in order, so the last one implies
    the others. A file that already has its content is skipped, so a call that was killed can be repeated.
    Any other existing file raises FileExistsError.
    """
    missing = {path: content for path, content in contents.items() if not _has_content(path, content)}
    for path in missing:
        _require_absent(path)
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as rollback:
        temporary_paths = {path: cleanup.enter_context(_write_temporary_file(path, missing[path])) for path in missing}
        for path, temporary_path in temporary_paths.items():
            _link_exclusively(temporary_path, path)
            rollback.callback(path.unlink)
        rollback.pop_all()
    for path in contents:
        _remove_stale_files(path)


def is_temporary_file(path: Path) -> bool:
    """Whether `path` is an unfinished write of this module."""
    return path.match(_TEMPORARY_FILE_PATTERN.format("*", "*"))


def _format_temporary_name(path: Path, token: str) -> str:
    return _TEMPORARY_FILE_PATTERN.format(f"{zlib.crc32(os.fsencode(path.name)):08x}", token)


@contextlib.contextmanager
def _write_temporary_file(path: Path, content: bytes) -> Iterator[Path]:
    # The token keeps concurrent writers of one path out of each other's file.
    temporary_path = path.with_name(_format_temporary_name(path, os.urandom(8).hex()))
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


def _remove_stale_files(path: Path) -> None:
    """Delete the temporary files that killed writers of `path` left."""
    for stale_path in path.parent.glob(_format_temporary_name(path, "*")):
        stale_path.unlink(missing_ok=True)


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def _require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))


def _link_exclusively(temporary_path: Path, path: Path) -> None:
    """Unlike a rename, a hard link fails if another process has created `path` in the meantime."""
    try:
        os.link(temporary_path, path)
    except OSError:  # FAT and many network file systems have no hard links
        _require_absent(path)
        temporary_path.rename(path)
