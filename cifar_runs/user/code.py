"""A user's `file.py:Name`. Its source is read once, and that source is what is hashed, sent to workers and executed."""

import contextlib
import functools
import hashlib
import json
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cifar_runs.common.errors import InputError
from cifar_runs.user.sources import Sources, parse_imports, read_directory_sources
from parity_tests.loading.errors import LoadError
from parity_tests.loading.scope import ModuleScope, SourceFile, get_file_module_name
from parity_tests.loading.targets import get_attribute, resolve_source_path, split_target_spec

# The key of a JSON document that is hashed and copied like a source file. It exists only if it has an entry:
#   "class_count_parameter": the keyword that takes the number of classes, or "" if the model takes none
#   "data_files": the SHA-256 of each other file that the code reads, in the order of first access
#   "environment": the SHA-256 of the value of each environment variable that it reads
#   "skips_classifier": true if the model's classifier is a convolution, on which release 0.2.0 put a site
MANIFEST_KEY = "mixfeat-manifest.json"


@dataclass(frozen=True)
class Code:
    """A name in a user's file, with the source of that file and of the user's modules that it imports.

    Attributes:
        path: The file.
        attribute: The dotted name in it.
        sources: The files, including this one.
        unhashed_keys: The sources that `sha256` omits. Only a stored run of release 0.2.0 has any, since that release
            hashed only the file's own directory.
    """

    path: Path
    attribute: str
    sources: Sources = field(repr=False)
    unhashed_keys: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        return f"{self.path.name}:{self.attribute}"

    @property
    def hashed_sources(self) -> Sources:
        return {key: source for key, source in self.sources.items() if key not in self.unhashed_keys}

    @functools.cached_property
    def sha256(self) -> str:
        """Of the file, followed by the key and hash of each other source. For a single file, it is `sha256sum`'s."""
        sources = self.hashed_sources
        digest = hashlib.sha256(sources.pop(self.path.name).content)
        for key, source in sorted(sources.items()):
            digest.update(b"\0" + key.encode() + b"\0" + hashlib.sha256(source.content).digest())
        return digest.hexdigest()

    @property
    def manifest(self) -> dict[str, Any]:
        return json.loads(self.sources[MANIFEST_KEY].content) if MANIFEST_KEY in self.sources else {}

    @property
    def package(self) -> str:
        """The package that stands for the file's directory. Pickled models refer to it."""
        return f"user_code_{self.sha256[:12]}"

    def with_manifest(self, manifest: dict[str, Any]) -> "Code":
        """This code with `manifest` in place of its own."""
        sources = {key: source for key, source in self.sources.items() if key != MANIFEST_KEY}
        if manifest:
            content = json.dumps(manifest, sort_keys=True).encode()
            sources[MANIFEST_KEY] = SourceFile(self.path.parent / MANIFEST_KEY, content)
        return replace(self, sources=sources)

    def get_imported_names(self, include_main: bool = True) -> set[str]:
        """The top-level names in the sources' absolute import statements."""
        keys = self.sources.keys() - {MANIFEST_KEY} - (set() if include_main else {self.path.name})
        return {parts[0] for key in keys for parts in parse_imports(self.sources[key].content, ())}

    def get_snapshot(self) -> dict[str, SourceFile]:
        """The sources by module name, for a `ModuleScope`."""
        snapshot = {}
        for key in sorted(self.sources.keys() - {self.path.name, MANIFEST_KEY}):
            module_name = key.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            snapshot[module_name] = snapshot[f"{self.package}.{module_name}"] = self.sources[key]
        if self.path.stem in self.get_imported_names(include_main=False):
            snapshot.setdefault(self.path.stem, self.sources[self.path.name])
        return snapshot | {get_file_module_name(self.path, self.package): self.sources[self.path.name]}

    def load_definition(self, scope: ModuleScope | None = None) -> Any:
        """The named object, imported in `scope`. By default the code is executed anew, in a scope of its own."""
        scope = scope or ModuleScope(self.path.parent, self.get_snapshot(), frozen=True)
        with wrap_user_errors(f"{self.path} could not be loaded", [self]):
            return get_attribute(scope.import_file(self.path, self.package), self.attribute, str(self.path))


def read_code(target: str) -> Code:
    """Read the file of `target` and its imports from its own directory, without executing them.

    `trace_code` adds what only executing the code reveals. Raises InputError.
    """
    try:
        file, attribute = split_target_spec(target, allow_module=False)
        path = resolve_source_path(file)
    except LoadError as error:
        raise InputError(str(error)) from None
    return Code(path, attribute, read_directory_sources(path))


@contextlib.contextmanager
def wrap_user_errors(summary: str, codes: list[Code]) -> Iterator[None]:
    """Convert any exception to an InputError with `summary` and the traceback from the user's first frame on.

    If `codes` is empty, the exception is not the user's, and it propagates.
    """
    try:
        yield
    except InputError:
        raise
    except LoadError as error:
        raise InputError(str(error)) from None
    except (Exception, SystemExit) as error:
        if not codes:
            raise
        user_files = {str(source.path) for code in codes for source in code.sources.values()}
        report = traceback.TracebackException.from_exception(error)
        user_frames = (index for index, frame in enumerate(report.stack) if frame.filename in user_files)
        del report.stack[: next(user_frames, len(report.stack))]
        report.stack[:] = [frame for frame in report.stack if Path(frame.filename).parent.name != "loading"]
        raise InputError(f"{summary}:\n\n{''.join(report.format()).rstrip()}") from None
