"""Reports the files and environment variables that a user's code reads, such as a configuration or weights."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from safetensors import safe_open

from parity_tests.loading.locations import is_library_path
from parity_tests.loading.scope import ModuleScope, get_frame_scope

_SAFETENSORS_MODULES = ("safetensors", "safetensors.numpy", "safetensors.torch")
_SYSTEM_DIRECTORIES = ("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share")
# These modules act for themselves, on source code or their own caches, even if the user's code called them.
_IGNORED_CALLERS = (
    *("importlib._bootstrap", "importlib.metadata", "linecache", "tokenize", "tempfile"),
    *("numba", "triton", "cupy", "torch._dynamo", "torch._inductor", "torch.utils.cpp_extension"),
    *("cifar_runs.user", "parity_tests.loading"),
)
# Variables that describe the machine or the job, or hold a credential. A run may be continued with other values.
_MACHINE_VARIABLE = re.compile(
    r"(SLURM|PBS|DASK|CUDA|NCCL|OMP|MKL|XDG|HF|WANDB|MASTER)_.*|.*_(DIR|HOME|PATH|ROOT|CACHE|TOKEN|KEY|PASSWORD|RANK)"
    r"|HOME|PATH|PWD|USER|HOSTNAME|TMPDIR|RANK|WORLD_SIZE"
)
_assigned_variables: dict[str, str] = {}  # what users' code has itself put into the environment
_watchers: "weakref.WeakKeyDictionary[ModuleScope, InputWatcher]" = weakref.WeakKeyDictionary()


class InputWatcher:
    """Reports what the code of `scope` reads within `trace_inputs()`, unless that code wrote it.

    Args:
        scope: The code.
        on_read: Called with the path of each file that it opens for reading.
        on_getenv: Called with the name of each environment variable that it looks up.
    """

    def __init__(self, scope: ModuleScope, on_read: Callable[[Path], None], on_getenv: Callable[[str], None]) -> None:
        self.on_read, self.on_getenv = on_read, on_getenv
        self.written_paths: set[Path] = set()
        _watchers[scope] = self
        _install_audit_hook()


@contextlib.contextmanager
def trace_inputs() -> Iterator[None]:
    """Intercept the reads that raise no audit event: those of `os.environ`, and of safetensors' compiled code."""
    environ_type: Any = type(os.environ)
    original_getitem = environ_type.__getitem__

    def get_variable(environ: Any, name: Any) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        watcher = _watchers.get(scope) if (scope := get_frame_scope(frame)) else None
        if watcher and isinstance(name, str) and not _MACHINE_VARIABLE.fullmatch(name):
            watcher.on_getenv(name)
        return original_getitem(environ, name)

    def open_safetensors(filename: Any, *args: Any, **kwargs: Any) -> Any:
        _report_open(sys._getframe(1), filename, os.O_RDONLY)
        return safe_open(filename, *args, **kwargs)

    modules: list[Any] = [sys.modules[name] for name in _SAFETENSORS_MODULES if name in sys.modules]
    originals = [module.safe_open for module in modules]
    environ_type.__getitem__ = get_variable
    for module in modules:
        module.safe_open = open_safetensors
    try:
        yield
    finally:
        environ_type.__getitem__ = original_getitem
        for module, original in zip(modules, originals, strict=True):
            module.safe_open = original


def hash_variable(name: str) -> str | None:
    """The SHA-256 of an environment variable's value. None if it is unset, or if a user's code assigned that value."""
    value = os.environ.get(name)
    if value is None or value == _assigned_variables.get(name):
        return None
    return hashlib.sha256(os.fsencode(value)).hexdigest()


def hash_file(path: Path) -> str:
    status = path.stat()
    return _hash_file_version(path, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=1024)
def _hash_file_version(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache  # an audit hook cannot be removed
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "os.putenv" and find_calling_scope(sys._getframe().f_back):
        name, value = map(os.fsdecode, arguments)
        _assigned_variables[name] = value
    elif event == "open" and not isinstance(arguments[0], int):
        _report_open(sys._getframe().f_back, arguments[0], arguments[2])


def _report_open(frame: FrameType | None, file: Any, flags: int) -> None:
    scope = find_calling_scope(frame)
    if scope is None or (watcher := _watchers.get(scope)) is None:
        return
    path = Path(os.fsdecode(file)).resolve()
    if flags & (os.O_WRONLY | os.O_RDWR):
        watcher.written_paths.add(path)
    elif path not in watcher.written_paths and _is_data_file(path, scope.directory):
        watcher.on_read(path)


def find_calling_scope(frame: FrameType | None) -> ModuleScope | None:
    """The scope of the innermost frame of a user's code, unless a library is acting for its own purposes."""
    while frame is not None:
        if scope := get_frame_scope(frame):
            return scope
        if frame.f_code.co_name == "<module>" or str(frame.f_globals.get("__name__")).startswith(_IGNORED_CALLERS):
            return None
        frame = frame.f_back
    return None


def _is_data_file(path: Path, code_directory: Path) -> bool:
    """Downloads under ~/.cache and the like count as part of the library that fetched them."""
    is_hidden = any(
        parent.name.startswith(".") and not code_directory.is_relative_to(parent) for parent in path.parents
    )
    is_system_file = any(map(path.is_relative_to, _SYSTEM_DIRECTORIES)) or is_library_path(path)
    return path.is_file() and not is_hidden and not is_system_file
