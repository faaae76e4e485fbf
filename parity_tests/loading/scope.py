"""A private set of a user's modules, which is in `sys.modules` only while its code runs.

Each scope executes the user's modules anew, from source. So an edit takes effect, no module-level state passes from one
scope to another, and two projects that both have a config.py each import their own. Installed packages are shared.
"""

import builtins
import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from parity_tests.loading.errors import LoadError
from parity_tests.loading.locations import (
    RESERVED_NAMES,
    get_top_level_name,
    is_library_path,
    is_user_path,
    is_user_spec,
)

_active_scopes: "list[ModuleScope]" = []  # a stack, of which only the last is installed
_library_module_names: set[str] = set()  # a cache, so that activation does not classify thousands of modules again


class SourceFile(NamedTuple):
    path: Path
    content: bytes


class ModuleScope:
    """The modules that one target imports from outside the installed packages.

    Args:
        directory: Where top-level modules are searched first, as Python searches a script's directory.
        snapshot: Source files by module name. They are imported from memory, and need not exist on disk.
        frozen: Raise LoadError on the import of a user's module that is not in `snapshot`.

    Attributes:
        modules: The user's modules by name, as of the last deactivation.
        executed_files: The source that was executed for each module name, in order of import.
        on_import: Called with each of the user's modules once it has been executed.
    """

    def __init__(self, directory: Path, snapshot: Mapping[str, SourceFile] | None = None, frozen: bool = False) -> None:
        self.directory, self.snapshot, self.frozen = directory, dict(snapshot or {}), frozen
        self.modules: dict[str, ModuleType] = {}
        self.executed_files: dict[str, SourceFile] = {}
        self.on_import: Callable[[ModuleType], None] = lambda module: None
        self._snapshot_packages = {name.rsplit(".", n)[0] for name in self.snapshot for n in range(name.count(".") + 1)}
        self._reserved_names = set(RESERVED_NAMES)
        self._shadowing_names = set(
            map(get_top_level_name, self.snapshot)
        )  # top-level names; they shadow installed ones
        self._scope_path = [*sys.path, str(directory)] if frozen else [str(directory), *sys.path]
        self._process_path = sys.path[:]
        self._builtins = vars(builtins) | {"__import__": self._run_import_statement}
        importlib.invalidate_caches()

    @contextlib.contextmanager
    def enable_modules(self) -> Iterator[None]:
        """Within the block, this scope's modules replace all other users' modules. Blocks may be nested.

        An `import` statement or `importlib.import_module` in the scope's own code activates it automatically.
        """
        outer = _active_scopes[-1] if _active_scopes else None
        if outer is self:
            yield
            return
        if outer:
            outer._remove_import_hooks()
        _active_scopes.append(self)
        self._install_import_hooks()
        try:
            yield
        finally:
            self._remove_import_hooks()
            _active_scopes.pop()
            if outer:
                outer._install_import_hooks()

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        with self.enable_modules():
            return importlib.import_module(name, package)

    def import_file(self, path: Path, package: str = "user_code") -> ModuleType:
        """Import `path` as a module of `package`, which stands for its directory, so that relative imports work."""
        name = get_file_module_name(path, package)
        with self.enable_modules():
            if name not in sys.modules:
                self._shadowing_names.add(package)
                if is_user_path(path.stem, path) and self._is_installed(path.stem):
                    self._reserved_names.add(path.stem)  # a file called timm.py may import timm
                sys.modules.setdefault(
                    package, importlib.util.module_from_spec(_make_package_spec(package, path.parent))
                )
                if name not in self.snapshot:
                    self.snapshot[name] = SourceFile(path, path.read_bytes())
            return importlib.import_module(name)

    @property
    def added_directories(self) -> list[Path]:
        """The directories that the scope's code has added to `sys.path`."""
        return [Path(entry).resolve() for entry in self._scope_path if entry not in self._process_path]

    def export_modules(self) -> None:
        """Leave the modules in `sys.modules`, where pickle looks for classes. The caller's own modules are kept."""
        for name, module in self.modules.items():
            current = sys.modules.get(get_top_level_name(name))
            spec = getattr(current, "__spec__", None)
            if current is None or isinstance(spec, _PackageSpec) or (spec and isinstance(spec.loader, _ScopeLoader)):
                sys.modules[name] = module

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        """The finder protocol of `sys.meta_path`."""
        if get_top_level_name(name) in self._reserved_names:
            spec = self._find_with_other_finders(name, path)
            if path is None and spec and spec.origin and Path(spec.origin).is_relative_to(self.directory):
                return PathFinder.find_spec(name, self._process_path) or spec
            return spec
        if source := self.snapshot.get(name):
            return importlib.util.spec_from_file_location(name, source.path, loader=_ScopeLoader(self, name, source))
        spec = self._find_with_other_finders(name, path)
        if name in self._snapshot_packages and not (spec and spec.origin and not self.frozen):
            return _make_package_spec(name, *((spec and spec.submodule_search_locations) or ()))
        if spec and is_user_spec(spec):
            if spec.origin is None:  # a namespace package's path would otherwise follow sys.path
                return _make_package_spec(name, *spec.submodule_search_locations or ())
            spec.loader = _ScopeLoader(self, name, SourceFile(Path(spec.origin), Path(spec.origin).read_bytes()))
        return spec

    def _find_with_other_finders(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)

    def _is_installed(self, name: str) -> bool:
        spec = PathFinder.find_spec(name, self._process_path)
        return spec is not None and not is_user_spec(spec)

    def _execute_source(self, module: ModuleType, source: SourceFile) -> None:
        """Compile from source: Python trusts its bytecode cache after an edit of equal length within one second."""
        if self.frozen and all(source.content != known.content for known in self.snapshot.values()):
            raise LoadError(
                f"{source.path} is imported, but is not among the files that were hashed, or has changed since. "
                "Import it at the top level of the file that uses it."
            )
        self.executed_files[module.__name__] = source
        vars(module)["__builtins__"] = self._builtins
        exec(compile(source.content, source.path, "exec", dont_inherit=True), vars(module))
        self.on_import(module)

    def _execute_file(self, loader: SourceFileLoader, module: ModuleType) -> None:
        """Replaces `SourceFileLoader.exec_module`, which `spec_from_file_location` reaches without any finder."""
        path = Path(loader.path).resolve()
        if not is_user_path(loader.name, path):
            return super(SourceFileLoader, loader).exec_module(module)
        source = next((known for known in self.snapshot.values() if known.path == path), None)
        return self._execute_source(module, source or SourceFile(path, path.read_bytes()))

    def _run_import_statement(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """The `__import__` of the scope's modules. An import inside a function may run long after the scope's block."""
        top_level_name = get_top_level_name(name)
        is_library = (
            not level and top_level_name in _library_module_names and top_level_name not in self._shadowing_names
        )
        with contextlib.nullcontext() if is_library else self.enable_modules():
            module = builtins.__import__(name, globals, locals, fromlist, level)
        return _ScopedImportlib(self) if module is importlib else module

    def _install_import_hooks(self) -> None:
        self._hidden_modules = self._pop_user_modules()
        sys.modules.update(self.modules)
        self._process_path = sys.path[:]
        sys.path[:] = dict.fromkeys([*self._scope_path, *sys.path])
        sys.meta_path.insert(0, self)
        SourceFileLoader.exec_module = lambda loader, module: self._execute_file(loader, module)  # type: ignore

    def _remove_import_hooks(self) -> None:
        del SourceFileLoader.exec_module  # the inherited method applies again
        sys.meta_path.remove(self)
        # A library's additions to sys.path must outlive the block, since the library is imported only once.
        added_entries = [entry for entry in sys.path if entry not in (*self._scope_path, *self._process_path)]
        self._scope_path = sys.path[:]
        sys.path[:] = [*self._process_path, *(entry for entry in added_entries if is_library_path(Path(entry)))]
        self.modules = self._pop_user_modules()
        sys.modules.update(self._hidden_modules)

    def _pop_user_modules(self) -> dict[str, ModuleType]:
        candidates = sys.modules.keys() - _library_module_names
        if shadowed := self._shadowing_names & _library_module_names:
            candidates |= {name for name in list(sys.modules) if get_top_level_name(name) in shadowed}
        modules = {}
        for name in sorted(candidates, reverse=True):  # a namespace package computes its path from its parent's
            top_level_name, spec = get_top_level_name(name), getattr(sys.modules.get(name), "__spec__", None)
            belongs_to_scope = top_level_name in self._shadowing_names or isinstance(spec, _PackageSpec)
            if top_level_name not in RESERVED_NAMES and (belongs_to_scope or is_user_spec(spec)):
                modules[name] = sys.modules.pop(name)
            else:
                _library_module_names.add(name)
        return modules


def get_file_module_name(path: Path, package: str) -> str:
    """The name under which `ModuleScope.import_file` imports `path`."""
    return f"{package}.{path.stem.replace('.', '_')}"


def get_frame_scope(frame: FrameType) -> ModuleScope | None:
    """The scope whose code `frame` executes, or None for any other code."""
    scope = getattr(frame.f_builtins.get("__import__"), "__self__", None)
    return scope if isinstance(scope, ModuleScope) else None


class _PackageSpec(ModuleSpec):
    """The spec of a user's directory that is imported as a package without an __init__.py."""


def _make_package_spec(name: str, *directories: str | Path) -> ModuleSpec:
    spec = _PackageSpec(name, None, is_package=True)
    spec.submodule_search_locations = list(map(str, directories))
    return spec


class _ScopeLoader(SourceFileLoader):
    def __init__(self, scope: ModuleScope, name: str, source: SourceFile) -> None:
        super().__init__(name, str(source.path))
        self.scope, self.source = scope, source

    def get_data(self, path: str) -> bytes:
        """Tracebacks get their source lines here when the file is not on disk."""
        return self.source.content if path == self.path else super().get_data(path)

    def exec_module(self, module: ModuleType) -> None:
        self.scope._execute_source(module, self.source)


class _ScopedImportlib(ModuleType):
    """`importlib` as a scope's code sees it. The real `import_module` does not call `__import__`."""

    def __init__(self, scope: ModuleScope) -> None:
        super().__init__("importlib")
        self.import_module = scope.import_module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib, name)
