"""Finds the source files that a user's import statements name, without executing anything."""

import ast
import functools
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from cifar_runs.common.errors import InputError
from parity_tests.loading.locations import RESERVED_NAMES
from parity_tests.loading.scope import SourceFile

MAX_SOURCE_BYTES = 2**24  # of a file together with the files that it imports

# A source's key is its path below the directory that it is imported from, such as "models/blocks.py".
Sources = dict[str, SourceFile]


def read_directory_sources(path: Path) -> Sources:
    """The file at `path`, and the files of its directory that it imports, directly or not. Raises InputError."""
    if path.stat().st_size <= MAX_SOURCE_BYTES:
        sources = {path.name: SourceFile(path, path.read_bytes())}
        if add_imported_sources(sources, [path.parent]):
            return sources
    raise InputError(f"{path}, with the files that it imports, is larger than the limit of 16 MiB.")


def add_imported_sources(sources: Sources, directories: list[Path]) -> bool:
    """Add the files in `directories` that `sources` import, directly or not. False if the size limit stopped it."""
    pending_keys = sorted(sources)
    total_bytes = sum(len(source.content) for source in sources.values())
    while pending_keys:
        key = pending_keys.pop()
        for name_parts in parse_imports(sources[key].content, PurePosixPath(key).parent.parts):
            for imported_key, path in _find_module_files(directories, name_parts):
                if imported_key not in sources:
                    total_bytes += path.stat().st_size
                    if total_bytes > MAX_SOURCE_BYTES:
                        return False
                    sources[imported_key] = SourceFile(path, path.read_bytes())
                    pending_keys.append(imported_key)
    return True


@functools.lru_cache(maxsize=256)
def parse_imports(source: bytes, package: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The dotted names, split into parts, that the import statements of a file in `package` may refer to."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # executing the file reports it
        return []
    names: list[tuple[str, ...]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package) + 1:
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            names += [(*base, *module, alias.name) for alias in node.names]
    return [parts for parts in names if parts[0] not in RESERVED_NAMES]


def _find_module_files(directories: list[Path], name_parts: tuple[str, ...]) -> Iterable[tuple[str, Path]]:
    """The key and path of each file that importing a dotted name executes."""
    for length in range(1, len(name_parts) + 1):
        stem = "/".join(name_parts[:length])
        for key in (f"{stem}/__init__.py", f"{stem}.py"):
            yield from ((key, directory / key) for directory in directories if (directory / key).is_file())
