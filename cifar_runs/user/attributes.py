"""Saves and restores the Python state of a user's code: attributes, containers, globals and closures.

When a network has been built, every object that its layers and the user's modules refer to is recorded under the path
by which it is first reached. This is the baseline, and building the network again reproduces it. A checkpoint holds, as
JSON, only what differs from the baseline, so a constant such as a device or a directory is never overwritten. Objects
are restored in place, which preserves shared references. Restoring calls nothing that the checkpoint names.

A value is encoded as None, a bool, a str, or a list that starts with a tag. An object with an identity is encoded as
["ref", path], and its record has its "attributes", its "payload" and, if it is not in the baseline, its "type".
"""

import abc
import base64
import collections
import functools
import json
import types
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from cifar_runs.common.errors import InputError
from cifar_runs.user.payloads import CODECS, DICT_TYPES, NAMESPACE_TYPES, FrameworkObjects, PayloadCodec

Record = dict[str, Any]
_DELETED = ["deleted"]
_BYTES_KEY = "$bytes"


class UnsavedValue:
    """Takes the place of a value that the checkpoint could not hold. It may be overwritten, and any use raises."""

    def __init__(self, path: str, type_name: str) -> None:
        self._unsaved = path, type_name

    def _raise_error(self, *args: Any, **kwargs: Any) -> NoReturn:
        path, type_name = self._unsaved
        raise InputError(
            f"{path} is a {type_name} that was created during training, which a checkpoint cannot hold. "
            "Create it in the constructor, or at each use."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_unsaved":  # copy, pickle and isinstance look for such names
            raise AttributeError(name)
        self._raise_error()

    __call__ = __bool__ = __iter__ = __next__ = __len__ = __getitem__ = __eq__ = __format__ = _raise_error
    __hash__ = object.__hash__


class AttributeTracker:
    """The baseline of one network.

    Args:
        framework: Reads and writes the objects of the network's framework.
        is_user_module: Whether a module name is one of the user's.
    """

    def __init__(self, framework: FrameworkObjects, is_user_module: Callable[[str], bool]) -> None:
        self._framework, self._is_user_module = framework, is_user_module
        self._codecs = (*framework.codecs, *CODECS)
        self._namespace_types = (*NAMESPACE_TYPES, *framework.namespace_types)
        library_types = (*(codec.base for codec in self._codecs), *self._namespace_types, *DICT_TYPES)
        self._library_types = {_get_type_name(cls): cls for cls in library_types} | dict(framework.type_aliases)
        self._objects: dict[str, Any] = {}  # by path
        self._paths: dict[int, str] = {}  # by id
        self._baseline: dict[str, Record] = {}
        self._network_layer_ids: set[int] = set()
        self._parameter_ids: set[int] = set()

    def add_network(self, network: Any, layers: dict[str, Any], modules: dict[str, ModuleType]) -> None:
        """Record the baseline of the network's `layers` and of the user's `modules`."""
        self._network_layer_ids = set(map(id, layers.values()))
        parameters = self._framework.get_named_parameters(network)
        self._parameter_ids = set(map(id, parameters.values()))
        self.add_objects(
            {f"network.{name}".rstrip("."): value for name, value in (layers | parameters).items()} | modules
        )

    def add_objects(self, roots: dict[str, Any]) -> None:
        """Add `roots`, and all that they refer to, to the baseline."""
        pending: collections.deque[str] = collections.deque()

        def add_object(value: Any, path: str) -> list[Any]:
            if id(value) not in self._paths:
                while path in self._objects:
                    path += "'"
                self._objects[path], self._paths[id(value)] = value, path
                pending.append(path)
            return ["ref", self._paths[id(value)]]

        for path, value in roots.items():
            add_object(value, path)
        while pending:
            path = pending.popleft()
            self._baseline[path] = self._read_record(self._objects[path], path, add_object)
            for suffix, value in self._list_indirect_references(self._objects[path]).items():
                self._encode_value(value, f"{path}.{suffix}", add_object)

    def get_changes(self) -> dict[str, Record]:
        """The record of each object that is new or differs from the baseline, with only the attributes that differ."""
        new_paths: dict[int, str] = {}
        pending = collections.deque(self._objects.items())
        visited = []  # keeps temporary objects alive, so that their ids stay unique

        def encode_reference(value: Any, path: str) -> list[Any]:
            if id(value) not in self._paths and id(value) not in new_paths:
                if isinstance(value, UnsavedValue):
                    return ["unsaved", *value._unsaved]
                if not self._can_create(value):
                    return ["unsaved", path, type(value).__name__]
                new_paths[id(value)] = f"new {len(new_paths)}"
                pending.append((path, value))
                visited.append(value)
            return ["ref", self._paths.get(id(value)) or new_paths[id(value)]]

        changes = {}
        while pending:
            path, value = pending.popleft()
            record = self._read_record(value, path, encode_reference)
            if id(value) in new_paths:
                changes[new_paths[id(value)]] = record | {
                    "type": self._encode_value(type(value), path, encode_reference)
                }
            elif difference := _compare_records(self._baseline[path], record):
                changes[path] = difference
        return changes

    def apply_changes(self, changes: dict[str, Record]) -> None:
        """Put every object into the state that `get_changes` described. Raises ValueError if they do not fit."""
        objects = dict(self._objects)
        records = {path: self._get_reset_record(path, change) for path, change in self.get_changes().items()}
        for path, change in changes.items():
            if "type" in change:
                objects[path] = self._create_object(change, objects)
            elif path not in objects:
                raise ValueError(f"the model has no {path}")
            reset = records.get(path, {})
            records[path] = reset | change | {"attributes": reset.get("attributes", {}) | change.get("attributes", {})}
        # Attributes come first, since an object's hash may depend on them when it is put into a dict or a set.
        for path, record in records.items():
            for name, encoded in record.get("attributes", {}).items():
                _write_attribute(
                    objects[path], name, _DELETED if encoded == _DELETED else self._decode_value(encoded, objects)
                )
        for path, record in records.items():
            if "payload" in record and (codec := self._find_codec(objects[path])):
                codec.write(objects[path], self._decode_value(record["payload"], objects))

    def _get_reset_record(self, path: str, change: Record) -> Record:
        """The record that undoes `change`."""
        if "type" in change:
            return {}
        baseline = self._baseline[path]
        attributes = {name: baseline["attributes"].get(name, _DELETED) for name in change.get("attributes", {})}
        return {"attributes": attributes} | ({"payload": baseline["payload"]} if "payload" in change else {})

    def _read_record(self, value: Any, path: str, encode_reference: Callable[[Any, str], list[Any]]) -> Record:
        attributes = {
            name: self._encode_value(attribute, f"{path}.{name}", encode_reference)
            for name, attribute in sorted(self._read_attributes(value).items())
            # An import that is repeated gives the module again.
            if not isinstance(attribute, ModuleType) and not (name.startswith("__") and name.endswith("__"))
        }
        if (codec := self._find_codec(value)) is None:
            return {"attributes": attributes}
        return {"attributes": attributes, "payload": self._encode_value(codec.read(value), path, encode_reference)}

    def _read_attributes(self, value: Any) -> dict[str, Any]:
        if isinstance(value, self._framework.layer_type):
            return self._framework.get_layer_attributes(value, id(value) in self._network_layer_ids)
        if isinstance(value, types.CellType):
            try:
                return {"cell_contents": value.cell_contents}
            except ValueError:  # the variable is unbound
                return {}
        if isinstance(value, ModuleType):
            return vars(value) if self._is_user_module(value.__name__) else {}
        if isinstance(value, type | types.FunctionType):
            return dict(vars(value)) if self._is_user_module(value.__module__) else {}
        if not self._is_user_class(type(value)) and not isinstance(value, self._namespace_types):
            return {}
        state: Any = object.__getstate__(value)  # the instance's dict, or a pair of that and its slots
        return {
            name: item
            for part in (state if isinstance(state, tuple) else [state])
            for name, item in (part or {}).items()
        }

    def _list_indirect_references(self, value: Any) -> dict[str, Any]:
        """What `value` refers to other than by its attributes. The references are fixed; their objects are not."""
        if isinstance(value, types.FunctionType) and self._is_user_module(value.__module__):
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            return cells | (value.__kwdefaults__ or {}) | {"__defaults__": value.__defaults__}
        if isinstance(value, functools.partial):
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        if isinstance(value, staticmethod | classmethod):
            return {"__func__": value.__func__}
        if isinstance(value, property):
            return {"fget": value.fget}
        # A class that only checks a layer's calls is left out: it exists in training and not at inference.
        classes = [cls for cls in type(value).__mro__ if "_checked_class" not in vars(cls)]
        references: dict[str, Any] = {cls.__name__: cls for cls in classes if self._is_user_module(cls.__module__)}
        if isinstance(value, self._framework.layer_type):
            references["hooks"] = self._framework.get_hooks(value)
        return references

    def _is_user_class(self, cls: type) -> bool:
        return any(self._is_user_module(base.__module__) for base in cls.__mro__)

    def _find_codec(self, value: Any) -> PayloadCodec | None:
        if id(value) in self._parameter_ids:
            return self._framework.parameter_codec
        if id(value) in self._network_layer_ids:
            return self._framework.layer_codec
        if self._framework.is_opaque(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "OV"):
            return None
        return next((codec for codec in self._codecs if isinstance(value, codec.base)), None)

    def _can_create(self, value: Any) -> bool:
        cls = type(value)
        if isinstance(value, self._framework.layer_type):
            return False
        if self._library_types.get(_get_type_name(cls)) is cls:
            return isinstance(value, self._namespace_types) or self._find_codec(value) is not None
        bases = (object, abc.ABC, *self._library_types.values())
        has_supported_bases = all(base in bases or self._is_user_module(base.__module__) for base in cls.__mro__)
        codec = self._find_codec(value)
        return id(cls) in self._paths and has_supported_bases and not (codec and codec.create)

    def _create_object(self, record: Record, objects: dict[str, Any]) -> Any:
        cls = self._decode_value(record["type"], objects)
        codec = next((codec for codec in self._codecs if issubclass(cls, codec.base)), None)
        if codec and codec.create:
            return codec.create(self._decode_value(record["payload"], objects))
        base: Any = next(base for base in cls.__mro__ if not self._is_user_module(base.__module__))
        return base.__new__(cls)

    def _encode_value(self, value: Any, path: str, encode_reference: Callable[[Any, str], list[Any]]) -> Any:
        """Numbers are tagged, so that 1, 1.0 and True differ, and are in hexadecimal, which is exact at any size."""
        cls = type(value)
        if value is None or cls in (bool, str):
            return value
        if cls is int:
            return ["int", hex(value)]
        if cls is float:
            return ["float", value.hex()]
        if cls is complex:
            return ["complex", value.real.hex(), value.imag.hex()]
        if cls is bytes:
            return ["bytes", value]
        if isinstance(value, np.generic):
            return ["scalar", value.dtype.str, value.tobytes()]
        if isinstance(value, np.dtype):
            return ["dtype", value.str]
        if constant := self._framework.encode_constant(value):
            return ["constant", *constant]
        if isinstance(value, type) and self._library_types.get(_get_type_name(value)) is value:
            return ["type", _get_type_name(value)]
        if cls is types.MethodType:
            return [
                "method",
                encode_reference(value.__func__, f"{path}.__func__"),
                encode_reference(value.__self__, f"{path}.__self__"),
            ]
        if cls is frozenset:
            return [
                "frozenset",
                *sorted((self._encode_value(item, f"{path}[]", encode_reference) for item in value), key=repr),
            ]
        if cls is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            items = [self._encode_value(item, f"{path}[{index}]", encode_reference) for index, item in enumerate(value)]
            return (
                ["tuple", *items]
                if cls is tuple
                else ["namedtuple", encode_reference(cls, f"{path}.__class__"), *items]
            )
        return encode_reference(value, path)

    def _decode_value(self, encoded: Any, objects: dict[str, Any]) -> Any:
        match encoded:
            case None | bool() | str():
                return encoded
            case ["int", digits]:
                return int(digits, 16)
            case ["float", digits]:
                return float.fromhex(digits)
            case ["complex", real, imaginary]:
                return complex(float.fromhex(real), float.fromhex(imaginary))
            case ["bytes", content]:
                return content
            case ["scalar", dtype, content]:
                return np.frombuffer(content, dtype)[0]
            case ["dtype", name]:
                return np.dtype(name)
            case ["constant", *constant]:
                return self._framework.decode_constant(*constant)
            case ["type", name] if name in self._library_types:
                return self._library_types[name]
            case ["method", function, instance]:
                return types.MethodType(self._decode_value(function, objects), self._decode_value(instance, objects))
            case ["frozenset", *items]:
                return frozenset(self._decode_value(item, objects) for item in items)
            case ["tuple", *items] | ["namedtuple", ["unsaved", *_], *items]:
                return tuple(self._decode_value(item, objects) for item in items)
            case ["namedtuple", cls, *items]:
                return tuple.__new__(
                    self._decode_value(cls, objects), [self._decode_value(item, objects) for item in items]
                )
            case ["unsaved", path, type_name]:
                return UnsavedValue(path, type_name)
            case ["ref", path] if path in objects:
                return objects[path]
        raise ValueError(f"the model has no {encoded!r:.200}")


def encode_document(document: Any) -> np.ndarray:
    """`document` as JSON in an array of bytes, which a checkpoint can hold."""
    text = json.dumps(document, default=lambda content: {_BYTES_KEY: base64.b64encode(content).decode()})
    return np.frombuffer(text.encode(), np.uint8)


def decode_document(array: np.ndarray) -> Any:
    def decode_bytes(item: dict[str, Any]) -> Any:
        return base64.b64decode(item[_BYTES_KEY]) if _BYTES_KEY in item else item

    return json.loads(array.tobytes(), object_hook=decode_bytes)


def _get_type_name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__qualname__}"


def _compare_records(baseline: Record, current: Record) -> Record:
    old, new = baseline["attributes"], current["attributes"]
    attributes = {
        name: new.get(name, _DELETED) for name in old | new if old.get(name, _DELETED) != new.get(name, _DELETED)
    }
    difference: Record = {"attributes": attributes} if attributes else {}
    if baseline.get("payload") != current.get("payload"):
        difference["payload"] = current["payload"]
    return difference


def _write_attribute(owner: Any, name: str, value: Any) -> None:
    """Bypass the owner's `__setattr__`, which may be frozen or may register a tensor."""
    base = type if isinstance(owner, type) else ModuleType if isinstance(owner, ModuleType) else object
    if value is _DELETED:
        if hasattr(owner, name):
            base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)
