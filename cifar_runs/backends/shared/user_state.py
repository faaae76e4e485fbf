"""The user's code of one network: its own import of the modules, and the state that a mirror's `get_state` omits.

In a checkpoint, a buffer outside the `state_dict` is named `layer#buffer`, and `#attributes` holds all Python state.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from cifar_runs.backends.shared.generators import seed_new_generators
from cifar_runs.common.errors import InputError
from cifar_runs.user.attributes import AttributeTracker, decode_document, encode_document
from cifar_runs.user.code import Code
from cifar_runs.user.external_inputs import InputWatcher, hash_file, hash_variable, trace_inputs
from parity_tests.loading.scope import ModuleScope

_ATTRIBUTES_KEY = "#attributes"


class UserCodeInstance:
    """One execution of the user's modules. No two networks share one, so no module-level state passes between them.

    Attributes:
        method_sites: The layers that the run's method has put into a user's model.
    """

    def __init__(self, codes: list[Code]) -> None:
        self.method_sites: list[Any] = []
        self._modules: dict[str, ModuleType] = {}
        self._tracker: AttributeTracker | None = None
        self._late_imports: list[tuple[int, str]] = []  # the scope's index and the module's name
        # A model and a method share the modules that they have in common, as they would in a script.
        self._groups: list[list[Code]] = []
        for code in codes:
            compatible = (group for group in self._groups if all(_can_share_modules(other, code) for other in group))
            if group := next(compatible, None):
                group.append(code)
            else:
                self._groups.append([code])
        self._scopes = [self._create_scope(index, group) for index, group in enumerate(self._groups)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the network is an ordinary model, without this object."""
        return type(None), ()

    def load_definition(self, code: Code) -> Any:
        """The object that `code` names."""
        index = next(index for index, group in enumerate(self._groups) if code in group)
        first = next(other for other in self._groups[index] if _get_main_file(other) == _get_main_file(code))
        return replace(first, attribute=code.attribute).load_definition(self._scopes[index])  # one file is one module

    @contextlib.contextmanager
    def enable_modules(self) -> Iterator[None]:
        """The block in which the code runs. Any other scope activates itself when its code imports."""
        with self._scopes[0].enable_modules(), seed_new_generators(), trace_inputs():
            yield

    def export_modules(self) -> None:
        for scope in self._scopes:
            scope.export_modules()

    def record_baseline(self, adapter: ModuleType, network: Any, device: str) -> None:
        """Call this once `network` is built, and before it is first used."""
        self._tracker = AttributeTracker(adapter.OBJECTS(device), self._is_user_module)
        self._tracker.add_network(network, adapter.get_named_layers(network), self._modules)
        vars(network)["_user_code"] = self

    def get_attributes(self) -> dict[str, np.ndarray]:
        assert self._tracker is not None
        changes = self._tracker.get_changes()
        return (
            {_ATTRIBUTES_KEY: encode_document({"imports": self._late_imports, "objects": changes})} if changes else {}
        )

    def set_attributes(self, state: dict[str, np.ndarray]) -> None:
        assert self._tracker is not None
        document = (
            decode_document(state[_ATTRIBUTES_KEY]) if _ATTRIBUTES_KEY in state else {"imports": [], "objects": {}}
        )
        for index, name in document["imports"]:
            if name in (scope := self._scopes[index]).snapshot:
                scope.import_module(name)
        self._tracker.apply_changes(document["objects"])

    def _create_scope(self, index: int, codes: list[Code]) -> ModuleScope:
        snapshot = {name: source for code in codes for name, source in code.get_snapshot().items()}
        scope = ModuleScope(codes[0].path.parent, snapshot, frozen=True)
        scope.on_import = functools.partial(self._add_module, index)
        digests = {digest for code in codes for digest in code.manifest.get("data_files", ())}
        variables = {name: digest for code in codes for name, digest in code.manifest.get("environment", {}).items()}
        InputWatcher(scope, functools.partial(_check_data_file, digests), functools.partial(_check_variable, variables))
        return scope

    def _add_module(self, scope_index: int, module: ModuleType) -> None:
        path = f"<module {module.__name__}>" + "'" * scope_index
        self._modules[path] = module
        if self._tracker:  # imported inside a function, during training
            self._late_imports.append((scope_index, module.__name__))
            self._tracker.add_objects({path: module})

    def _is_user_module(self, name: str) -> bool:
        return any(name in scope.executed_files for scope in self._scopes)


def get_user_code(network: Any) -> UserCodeInstance | None:
    """The instance that `network` was built from. None if it has only built-in layers."""
    return vars(network).get("_user_code")


def get_extra_state(adapter: ModuleType, network: Any) -> dict[str, np.ndarray]:
    """The state of a network with a user's code that the mirror's `get_state` omits, by its name in a checkpoint."""
    user_code = get_user_code(network)
    assert user_code is not None
    extras = user_code.get_attributes()
    for layer_name, layer in adapter.get_named_layers(network).items():
        for name, array in adapter.get_unsaved_arrays(layer).items():
            extras[f"{layer_name}#{name}"] = adapter.to_numpy(array)
    return extras


def set_extra_state(adapter: ModuleType, network: Any, state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Write the result of `get_extra_state` into `network`, and return the rest of `state`. Raises ValueError."""
    if user_code := get_user_code(network):
        user_code.set_attributes(state)
    layers = adapter.get_named_layers(network)
    for key in (key for key in state if "#" in key and key != _ATTRIBUTES_KEY):
        layer_name, _, name = key.rpartition("#")
        if layer_name not in layers:
            raise ValueError(f"the model has no layer {layer_name}")
        layer = layers[layer_name]
        if (array := adapter.get_unsaved_arrays(layer).get(name)) is not None:
            adapter.copy_into(array, state[key])
        elif vars(layer).get(name) != state[key].item():  # release 0.2.0 stored each numeric attribute in this way
            setattr(layer, name, state[key].item())
    return {key: array for key, array in state.items() if "#" not in key}


def _can_share_modules(first: Code, second: Code) -> bool:
    """Whether every module name means the same source to both. This goes by content, as a run's identity does."""
    sources = [{name: source.content for name, source in code.get_snapshot().items()} for code in (first, second)]
    names = sources[0].keys() & sources[1].keys() | first.get_imported_names() & sources[1].keys()
    names |= second.get_imported_names() & sources[0].keys()
    return all(sources[0].get(name) == sources[1].get(name) for name in names)


def _get_main_file(code: Code) -> tuple[str, bytes]:
    return code.path.name, code.sources[code.path.name].content


def _check_variable(digests: dict[str, str], name: str) -> None:
    if hash_variable(name) != digests.get(name):
        raise InputError(
            f"Your code reads the environment variable {name}, which differs from when the run was defined."
        )


def _check_data_file(digests: set[str], path: Path) -> None:
    if hash_file(path) not in digests:
        raise InputError(
            f"{path} is read by your code, but is not among the files that were hashed, or has changed since. "
            "A file is hashed if it is read when the code is imported or the model is created."
        )
