"""Reads and writes the contents of mutable containers, arrays and random generators, for `attributes`.

A payload is what an object holds apart from its attributes, as immutable values and references to other objects.
"""

import abc
import argparse
import ast
import collections
import itertools
import random
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np


class PayloadCodec(NamedTuple):
    """How to save and restore instances of `base` and of its subclasses."""

    base: type
    read: Callable[[Any], Any]  # from the object to its payload
    write: Callable[[Any, Any], object]  # from a payload into the object, in place
    create: Callable[[Any], Any] | None = None  # from a payload to a new object, if `__new__` makes no usable one


class FrameworkObjects(abc.ABC):
    """What an `AttributeTracker` needs to know of a framework's objects, on one device."""

    layer_type: type
    namespace_types: tuple[type, ...] = ()  # library classes whose whole state is in their attributes
    type_aliases: Mapping[str, type] = {}  # the types that replace those of another device, by name
    codecs: tuple[PayloadCodec, ...]
    parameter_codec: PayloadCodec  # for the network's parameters, without their values
    layer_codec: PayloadCodec | None = None  # for the network's layers

    @abc.abstractmethod
    def get_named_parameters(self, network: Any) -> dict[str, Any]:
        """The network's parameters, by their dotted names."""

    @abc.abstractmethod
    def get_layer_attributes(self, layer: Any, is_in_network: bool) -> dict[str, Any]:
        """Without the framework's own. For a layer outside the network, with its parameters, buffers and children."""

    def get_hooks(self, layer: Any) -> tuple[Any, ...]:
        return ()

    def is_opaque(self, value: Any) -> bool:
        """Whether `value` is of a codec's type, but cannot be read."""
        return False

    def encode_constant(self, value: Any) -> list[Any] | None:
        """The arguments of `decode_constant`, if `value` is of one of the framework's immutable types."""
        return None

    def decode_constant(self, kind: str, content: Any) -> Any:
        raise ValueError(f"the framework has no constant of kind {kind!r}")


def read_array(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype.str, array.shape, np.isfortran(array), array.tobytes()


def create_array(payload: tuple[Any, ...]) -> np.ndarray:
    dtype, shape, is_fortran, content = payload
    return np.frombuffer(content, dtype).reshape(shape).copy("F" if is_fortran else "C")


def _write_items(container: Any, items: tuple[Any, ...]) -> None:
    container.clear()
    if isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _write_dict(mapping: dict[Any, Any], payload: tuple[Any, ...]) -> None:
    default_factory, items = payload
    mapping.clear()
    for key, value in items:
        mapping[key] = value
    if isinstance(mapping, collections.defaultdict):
        mapping.default_factory = default_factory


def _read_dict(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    return mapping.default_factory if isinstance(mapping, collections.defaultdict) else None, tuple(mapping.items())


def _read_count(counter: Any) -> Any:
    """The next value of an `itertools.count`, which only its repr shows."""
    return ast.literal_eval(repr(counter).removeprefix("count(").removesuffix(")").partition(",")[0])


def _write_count(counter: Any, next_value: Any) -> None:
    """An `itertools.count` can only be advanced."""
    while (distance := abs(next_value - _read_count(counter))) > 0:
        next(counter)
        if abs(next_value - _read_count(counter)) >= distance:
            raise ValueError(f"{counter} cannot be advanced to {next_value}")


def _convert_to_tuples(state: Any) -> Any:
    """A NumPy generator's state, which is a new nested dict at each call, as nested tuples."""
    if isinstance(state, dict):
        return "dict", tuple((key, _convert_to_tuples(value)) for key, value in state.items())
    return ("array", read_array(state)) if isinstance(state, np.ndarray) else ("value", state)


def _convert_from_tuples(tuples: tuple[str, Any]) -> Any:
    kind, content = tuples
    if kind == "dict":
        return {key: _convert_from_tuples(value) for key, value in content}
    return create_array(content) if kind == "array" else content


def _create_generator(payload: Any) -> np.random.Generator:
    bit_generators = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    return np.random.Generator(bit_generators[_convert_from_tuples(payload)["bit_generator"]](0))


CODECS = (
    PayloadCodec(list, tuple, _write_items),
    PayloadCodec(set, frozenset, _write_items),
    PayloadCodec(bytearray, bytes, _write_items),
    PayloadCodec(
        collections.deque,
        lambda queue: (queue.maxlen, tuple(queue)),
        lambda queue, payload: collections.deque.__init__(queue, payload[1], payload[0]),
    ),
    PayloadCodec(dict, _read_dict, _write_dict),
    PayloadCodec(np.ndarray, read_array, lambda array, payload: np.copyto(array, create_array(payload)), create_array),
    PayloadCodec(itertools.count, _read_count, _write_count),
    PayloadCodec(random.Random, random.Random.getstate, random.Random.setstate),
    PayloadCodec(
        np.random.RandomState,
        lambda generator: _convert_to_tuples(generator.get_state(legacy=False)),
        lambda generator, payload: generator.set_state(_convert_from_tuples(payload)),
        lambda payload: np.random.RandomState(0),
    ),
    PayloadCodec(
        np.random.Generator,
        lambda generator: _convert_to_tuples(generator.bit_generator.state),
        lambda generator, payload: setattr(generator.bit_generator, "state", _convert_from_tuples(payload)),
        _create_generator,
    ),
)
# Library classes whose whole state is in their attributes.
NAMESPACE_TYPES = (types.SimpleNamespace, argparse.Namespace)
DICT_TYPES = (collections.OrderedDict, collections.defaultdict, collections.Counter)
