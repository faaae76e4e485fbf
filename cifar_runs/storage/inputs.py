"""What a run records of the user's data and code, so that it can be evaluated and loaded later.

.mixfeat-inputs.json   their paths on the training machine, kept out of the config so that it can be published
code/HASH/             a copy of the code, which is executed only if the user names it
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cifar_runs.backends import load_backend
from cifar_runs.common.errors import InputError
from cifar_runs.common.files import read_bytes_with_limit, read_json, write_atomically
from cifar_runs.common.option_values import NO_OPTIONS
from cifar_runs.data import Dataset
from cifar_runs.protocol.settings import Settings, UserFiles
from cifar_runs.user.code import MANIFEST_KEY, Code, read_code
from cifar_runs.user.sources import MAX_SOURCE_BYTES
from cifar_runs.user.targets import is_target, split_method
from parity_tests.loading.scope import SourceFile

if TYPE_CHECKING:
    from cifar_runs.backends.shared.discovery import Discovery

_INPUTS_FILE = ".mixfeat-inputs.json"
_FORMAT = 1
_ROLES = ("model", "method", "mixup")  # the last is the second part of a combined method


def record_inputs(run: Path, settings: Settings, dataset: Dataset) -> None:
    """Store the paths of the run's data and code, and a copy of the code."""
    inputs: dict[str, Any] = {"data": str(dataset.path)} if dataset.path else {}
    for role in _ROLES:
        if code := getattr(settings.files, role):
            inputs[role] = str(code.path)
            if not code.unhashed_keys:
                paths = {key: str(source.path) for key, source in code.sources.items() if key != MANIFEST_KEY}
                inputs |= {f"{role}_sources": paths, f"{role}_manifest": code.manifest}
    if inputs:
        write_atomically(run / _INPUTS_FILE, json.dumps({"format": _FORMAT, **inputs}, indent=1).encode() + b"\n")
    for code in settings.files.codes:
        for key, source in code.hashed_sources.items():
            if not (copy := _get_copy_directory(run, code.sha256) / key).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(copy, source.content)


def get_recorded_path(run: Path, name: str) -> Path | None:
    """The recorded path of the run's "data", "model" or "method", if it still exists."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(text := _read_inputs(run).get(name), str) and Path(text).exists():
            return Path(text)
    return None


def find_user_files(run: Path, settings: Settings, model: str | None, method: str | None) -> UserFiles:
    """The code of a run's model and method, from the targets `model` and `method` or else their recorded paths."""
    names = dict(zip(_ROLES, (settings.model, *settings.method_parts), strict=False))
    user_roles = [role for role in names if getattr(settings, f"{role}_sha256")]
    targets = {"model": model} if model else {}
    if model and "model" not in user_roles:
        raise InputError(f"The model of {run} is the built-in {settings.model}, so leave out --model.")
    if method:
        if not (method_roles := [role for role in user_roles if role != "model"]):
            raise InputError(f"The method of {run} is the built-in {settings.method}, so leave out --method.")
        method_targets = [part for part in split_method(method) if is_target(part)] or [method]
        if len(method_targets) != len(method_roles):
            raise InputError(f"The method of {run} is {settings.method}, so --method must name the same parts.")
        targets |= dict(zip(method_roles, method_targets, strict=True))
    copies = {
        role: str(_get_copy_directory(run, getattr(settings, f"{role}_sha256")) / name) if role in user_roles else name
        for role, name in names.items()
    }
    model_copy, method_copy = copies.pop("model"), "+".join(copies.values())
    codes: dict[str, Any] = {
        role: _find_code(
            run, settings, role, names[role], targets.get(role), model_copy if role == "model" else method_copy
        )
        for role in user_roles
    }
    return UserFiles(**codes)


def _find_code(run: Path, settings: Settings, role: str, name: str, target: str | None, copy_target: str) -> Code:
    """The code `name` of one of `_ROLES`. An error offers `copy_target`, which names the run's own copy."""
    sha256, attribute = getattr(settings, f"{role}_sha256"), name.rpartition(":")[2]
    if target:
        code: Code | None = _find_target_code(run, role, target, sha256, settings.get_part_options(role))
    else:
        code = _find_recorded_code(run, role, attribute, sha256)
    if code and (code.sha256, code.attribute) == (sha256, attribute):
        return code
    if target:
        raise InputError(f"{target} is not the {role} that {run} was trained with. The run's own copy is {copy_target}")
    raise InputError(
        f"The {role} of {run} is {name}, and that file or one that it imports has been edited or is not where it was. "
        f"If you trust the run's own copy of it, give --{'model' if role == 'model' else 'method'} {copy_target}"
    )


def match_stored_hashes(
    settings: Settings, framework: str, get_run_directories: Callable[[Settings], Iterable[Path]]
) -> Settings:
    """`settings`, with the hashes of release 0.2.0 if they continue runs that it stored.

    That release hashed only the imports from the file's own directory. Its runs are continued as long as no other
    dependency has been modified since they began. `get_run_directories` gives the directories that settings refer to.
    """
    if settings.model_options or settings.method_options or settings.mixup_sha256:  # that release had none
        return settings
    stored_settings, dependency_paths = settings, []
    for role in _ROLES:
        if code := getattr(settings.files, role):
            # That release built another model from the first kind of code, and did not record the variables.
            if code.manifest.keys() & {"class_count_parameter", "environment"}:
                return settings
            discovery = _trace_stored_code(framework, role, f"{code.path}:{code.attribute}")
            code = discovery.get_directory_hashed_code()
            changed_files: dict[str, Any] = {role: code}
            changes: dict[str, Any] = {
                f"{role}_sha256": code.sha256,
                "files": stored_settings.files._replace(**changed_files),
            }
            stored_settings = replace(stored_settings, **changes)
            dependency_paths += discovery.dependency_paths
    if stored_settings == settings:
        return settings
    codes = stored_settings.files.codes
    runs = [
        run
        for run in get_run_directories(stored_settings)
        if _has_copies(run, codes) and not _has_recorded_sources(run)
    ]
    return stored_settings if runs and all(_are_older(dependency_paths, run, codes[0]) for run in runs) else settings


def _find_target_code(run: Path, role: str, target: str, sha256: str, options: Mapping[str, Any]) -> Code:
    """The user has named this code, so it may be executed before its hash is known."""
    code = read_code(target)
    directory = code.path.parent
    is_fully_hashed = _has_recorded_sources(run)
    if is_fully_hashed and code.sha256 == sha256:  # two files with equal content share the directory of their copies
        return code
    if directory.name == sha256[:12] and (is_fully_hashed or code.sha256 != sha256):  # the copy has all hashed files
        paths = [code.path, *directory.rglob("*.py"), *directory.glob(MANIFEST_KEY)]
        return replace(code, sources={path.relative_to(directory).as_posix(): _read_source(path) for path in paths})
    discovery = _trace_stored_code(_read_framework(run), role, target, options)
    if is_fully_hashed or discovery.code.sha256 == sha256:
        return discovery.code
    return discovery.get_directory_hashed_code()


def _find_recorded_code(run: Path, role: str, attribute: str, sha256: str) -> Code | None:
    """Nothing is executed unless its hash matches.

    A directory from someone else must not get its own code executed, so a path into it, or through a link, is ignored.
    """

    def is_external(path: Path) -> bool:
        return path == path.resolve() and not path.is_relative_to(run.resolve())

    inputs, path = _read_inputs(run), get_recorded_path(run, role)
    if path is None or not is_external(path):
        return None
    if isinstance(source_paths := inputs.get(f"{role}_sources"), dict):
        with contextlib.suppress(InputError, OSError, TypeError, ValueError):
            paths = {key: Path(text) for key, text in source_paths.items()} | {path.name: path}
            if all(is_external(source_path.resolve()) for source_path in paths.values()):
                code = Code(path, attribute, {key: _read_source(source_path) for key, source_path in paths.items()})
                return code.with_manifest(inputs.get(f"{role}_manifest") or {})
        return None
    try:
        if read_code(f"{path}:{attribute}").sha256 != sha256:
            return None
    except InputError:
        return None
    discovery = _trace_stored_code(_read_framework(run), role, f"{path}:{attribute}")
    code = discovery.get_directory_hashed_code()
    if _has_copies(run, [code]) and not _are_older(discovery.dependency_paths, run, code):
        raise InputError(
            f"{run} did not record the hash of {', '.join(map(str, discovery.dependency_paths))}, and a modification "
            f"is more recent than the run. If the content is unchanged, give --{role} {path}:{attribute}"
        )
    return code


def _trace_stored_code(framework: str, role: str, target: str, options: Mapping[str, Any] = NO_OPTIONS) -> "Discovery":
    from cifar_runs.backends.shared.discovery import trace_code  # imports NumPy

    return trace_code(load_backend(framework).adapter, "model" if role == "model" else "method", target, options)


def _read_framework(run: Path) -> str:
    return read_json(run / "config.json")["environments"][-1]["framework"]


def _read_inputs(run: Path) -> dict[str, Any]:
    try:
        return read_json(run / _INPUTS_FILE)
    except (InputError, OSError):  # the file is optional
        return {}


def _read_source(path: Path) -> SourceFile:
    return SourceFile(path, read_bytes_with_limit(path, MAX_SOURCE_BYTES))


def _has_recorded_sources(run: Path) -> bool:
    """True if the run's hashes are known to cover all dependencies, which those of release 0.2.0 need not."""
    inputs = _read_inputs(run)
    return all(f"{role}_sources" in inputs for role in _ROLES if role in inputs) and not inputs.keys().isdisjoint(
        _ROLES
    )


def _has_copies(run: Path, codes: list[Code]) -> bool:
    return all((_get_copy_directory(run, code.sha256) / code.path.name).is_file() for code in codes)


def _are_older(paths: list[Path], run: Path, code: Code) -> bool:
    """Whether `paths` were last modified before the run began, which is when its copy of `code` was written."""
    start_time = (_get_copy_directory(run, code.sha256) / code.path.name).stat().st_mtime_ns
    return all(path.stat().st_mtime_ns <= start_time for path in paths)


def _get_copy_directory(run: Path, sha256: str) -> Path:
    return run / "code" / sha256[:12]
