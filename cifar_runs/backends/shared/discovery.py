"""Finds everything that a user's code depends on, by importing it and calling it once on small inputs."""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from cifar_runs.backends.shared.generators import preserve_global_generators, seed_global_generators
from cifar_runs.backends.shared.networks import has_classifier_to_skip
from cifar_runs.common.errors import InputError
from cifar_runs.common.option_values import NO_OPTIONS, OptionValues
from cifar_runs.user.arguments import Constructor
from cifar_runs.user.code import MANIFEST_KEY, Code, read_code
from cifar_runs.user.external_inputs import InputWatcher, hash_file, hash_variable, trace_inputs
from cifar_runs.user.library_patches import record_library_patches, restore_patched_libraries
from cifar_runs.user.methods import create_method, get_default_options, get_method_constructors
from cifar_runs.user.models import create_model, find_class_count_keyword, get_model_constructor
from cifar_runs.user.sources import Sources, add_imported_sources
from parity_tests.loading.locations import is_user_path
from parity_tests.loading.scope import ModuleScope, SourceFile

_PROBE_IMAGES = np.zeros((2, 3, 32, 32), "float32")
_PROBE_CLASS_COUNTS = (10, 100)
_PROBE_STRENGTH = 0.1  # for a sigma or alpha that has no default
_PROBE_KEYWORD = "mixfeat_undefined_option"


@dataclass(frozen=True)
class Discovery:
    """The result of `trace_code`.

    Attributes:
        code: The code with all its dependencies.
        directory_code: The code with only the files of its own directory, as `read_code` gives it.
        definition: The named object, for reading its signature. No network is built from it.
        data_files: The SHA-256 of each other file that the code reads.
        variables: The result of `hash_variable` for each environment variable that it looks up.
        constructors: The parameters of `definition`, or of each layer of a `Method`.
        rejected_keywords: A cache for `is_keyword_forwarded`.
    """

    code: Code
    directory_code: Code
    definition: Any
    data_files: dict[Path, str]
    variables: dict[str, str | None]
    constructors: list[Constructor]
    rejected_keywords: dict[str, bool] = field(default_factory=dict)

    @property
    def dependency_paths(self) -> list[Path]:
        """The files that `code` has and `directory_code` lacks."""
        keys = self.code.sources.keys() - self.directory_code.sources.keys() - {MANIFEST_KEY}
        return [*(self.code.sources[key].path for key in sorted(keys)), *self.data_files]

    def get_directory_hashed_code(self) -> Code:
        """The code as release 0.2.0 hashed and called it, for the runs that it stored."""
        code = replace(self.code, sources=self.code.sources | self.directory_code.sources)
        code = code.with_manifest(
            {key: code.manifest[key] for key in code.manifest.keys() & {"data_files", "environment"}}
        )
        return replace(code, unhashed_keys=frozenset(code.sources.keys() - self.directory_code.sources.keys()))

    def is_current(self) -> bool:
        if any(hash_variable(name) != digest for name, digest in self.variables.items()):
            return False
        try:
            sources = (source for key, source in self.code.sources.items() if key != MANIFEST_KEY)
            is_source_current = all(source.path.read_bytes() == source.content for source in sources)
            return is_source_current and all(hash_file(path) == digest for path, digest in self.data_files.items())
        except OSError:
            return False


_discoveries: dict[tuple[Any, ...], Discovery] = {}  # an experiment asks several times for each of its runs


def trace_code(adapter: ModuleType, role: str, target: str, options: Mapping[str, Any] = NO_OPTIONS) -> Discovery:
    """Execute the "model" or "method" that `target` names, and record what it imports and reads. Raises InputError.

    `options` are its stored options, which may decide what it reads.
    """
    directory_code = read_code(target)
    key = (adapter, role, directory_code.path, directory_code.attribute, OptionValues(options), Path.cwd(), *sys.path)
    cached = _discoveries.get(key)
    if cached is None or cached.directory_code != directory_code or not cached.is_current():
        _discoveries[key] = _run_discovery(adapter, role, directory_code, options)
    return _discoveries[key]


def is_keyword_forwarded(adapter: ModuleType, discovery: Discovery, name: str) -> bool:
    """Whether the constructor passes `name` through its `**kwargs` to something that accepts it.

    A constructor that accepts every name has none, since a misspelt option would have no effect.
    """
    constructor = next((other for other in discovery.constructors if other.factory is discovery.definition), None)
    if not constructor or not constructor.has_var_keyword or name in constructor.reserved_names:
        return False

    def is_rejected(keyword: str) -> bool:
        if keyword not in discovery.rejected_keywords:
            scope = ModuleScope(discovery.code.path.parent)
            with _run_in_isolation(adapter, scope):
                factory = discovery.directory_code.load_definition(scope)
                discovery.rejected_keywords[keyword] = Constructor(adapter, factory).is_keyword_rejected(keyword)
        return discovery.rejected_keywords[keyword]

    return name.isidentifier() and is_rejected(_PROBE_KEYWORD) and not is_rejected(name)


def _run_discovery(
    adapter: ModuleType, role: str, code: Code, options: Mapping[str, Any], is_second_attempt: bool = False
) -> Discovery:
    manifest: dict[str, Any] = {}
    constructors: list[Constructor] = []
    data_files: dict[Path, str] = {}
    scope = ModuleScope(code.path.parent)
    variable_names: set[str] = set()
    watcher = InputWatcher(scope, lambda path: data_files.update({path: hash_file(path)}), variable_names.add)
    with _run_in_isolation(adapter, scope):
        definition = code.load_definition(scope)
        if role == "model" and not callable(definition):
            raise InputError(f"{code.name} must be a class, or a function that makes a model.")
        # The preflight reports errors. Here one may only mean that the model needs images of another size.
        with contextlib.suppress(Exception, SystemExit):
            if role == "method":
                constructors += get_method_constructors(adapter, definition).values()
                _call_method(adapter, code.name, definition, options)
            else:
                manifest["skips_classifier"] = True  # also if the model cannot be created with the probe's class count
                keyword = find_class_count_keyword(
                    definition, lambda name: _is_class_count_argument(adapter, code, name, options)
                )
                manifest |= {} if keyword is None else {"class_count_parameter": keyword}
                constructors.append(get_model_constructor(adapter, definition, keyword))
                model = create_model(adapter, definition, _PROBE_CLASS_COUNTS[0], keyword, options)
                if not has_classifier_to_skip(adapter, model):
                    del manifest["skips_classifier"]
                _call_model(adapter, model)
    if watcher.written_paths and not is_second_attempt:  # it may have filled a cache, which it reads from now on
        return _run_discovery(adapter, role, code, options, is_second_attempt=True)
    for path in watcher.written_paths:
        data_files.pop(path, None)
    if data_files:
        manifest["data_files"] = list(data_files.values())
    variables = {name: hash_variable(name) for name in variable_names}
    if set_variables := {name: digest for name, digest in variables.items() if digest}:
        manifest["environment"] = set_variables
    complete_code = replace(code, sources=_collect_sources(code, scope)).with_manifest(manifest)
    return Discovery(complete_code, code, definition, data_files, variables, constructors)


@contextlib.contextmanager
def _run_in_isolation(adapter: ModuleType, scope: ModuleScope) -> Iterator[None]:
    """Run the user's code from a fixed state, and leave the process as it was."""
    restore_patched_libraries()
    try:
        with (
            preserve_global_generators(adapter),
            record_library_patches(adapter),
            scope.enable_modules(),
            trace_inputs(),
        ):
            seed_global_generators(adapter, 0, "user's discovery")
            yield
    finally:
        restore_patched_libraries()


def _call_model(adapter: ModuleType, model: Any) -> None:
    with contextlib.suppress(Exception):
        model(adapter.as_input(_PROBE_IMAGES))
    adapter.run_inference(model, adapter.as_input(_PROBE_IMAGES))


def _call_method(adapter: ModuleType, name: str, definition: Any, options: Mapping[str, Any]) -> None:
    defaults = get_default_options(adapter.mirror, name, definition)
    overrides = {option: _PROBE_STRENGTH for option, value in defaults.items() if value is None}
    network = adapter.mirror.build_model("resnet8", 10, create_method(adapter, name, definition, options, **overrides))
    adapter.set_contiguous_memory_format(network)
    images = adapter.as_input(_PROBE_IMAGES[..., :8, :8])
    network.loss(images, adapter.create_labels(len(images), "cpu"))
    adapter.run_inference(network, images)


def _is_class_count_argument(adapter: ModuleType, code: Code, keyword: str | None, options: Mapping[str, Any]) -> bool:
    """Whether the model can be created with the argument, and its number of logits does not contradict it."""
    scope = ModuleScope(code.path.parent)
    is_accepted = False
    with scope.enable_modules():
        factory: Callable[..., Any] = code.load_definition(scope)
        for class_count in _PROBE_CLASS_COUNTS:
            with contextlib.suppress(Exception):
                model = create_model(adapter, factory, class_count, keyword, options)
                is_accepted = True
                if adapter.run_inference(model, adapter.as_input(_PROBE_IMAGES)).shape[1] != class_count:
                    return False
    return is_accepted


def _collect_sources(code: Code, scope: ModuleScope) -> Sources:
    """The sources of `code`, those that `scope` has executed, and those that their import statements name."""
    sources = dict(code.sources)
    directories = [code.path.parent, *scope.added_directories]
    for name, source in scope.executed_files.items():
        path = source.path.resolve()
        is_package = path.stem == "__init__"
        key = name.removeprefix(f"{code.package}.").replace(".", "/") + ("/__init__.py" if is_package else ".py")
        if source.path == code.path and key.count("/") == 0:
            continue
        if source.path.as_posix().endswith(f"/{key}") and key != code.path.name:
            directories.append(source.path.parents[key.count("/")].resolve())
        elif path.is_relative_to(code.path.parent):  # imported by its path, under an arbitrary name
            key = path.relative_to(code.path.parent).as_posix()
        else:
            key = f"external-{hashlib.sha256(source.content).hexdigest()[:12]}.py"
        if key not in sources or sources[key].content != source.content:
            sources[key] = SourceFile(path, source.content)
    # Only an import in a branch that was not taken can be left out at the size limit, and executing it raises.
    add_imported_sources(sources, [path for path in dict.fromkeys(directories) if is_user_path("", path / "module.py")])
    return sources
