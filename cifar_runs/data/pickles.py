"""Read a pickled dict of arrays and lists as data, without unpickling it.

Even with `find_class` restricted, `pickle.Unpickler` has unbounded cost: nine bytes can allocate a memo of gigabytes,
and a few hundred can make it hash nested tuples for years. So `pickletools` parses the file, and calls are recorded
but not executed. An array is then a view of bytes in the file.
"""

import pickletools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from cifar_runs.data import checks

_NUMPY_NAME = re.compile(
    r"numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))|_codecs\.encode"
)
_LITERAL = re.compile(r"(BIN)?(INT|FLOAT)\d?|LONG1?|(SHORT_)?(BIN)?(STRING|UNICODE|BYTES)8?|BYTEARRAY8")
_LITERALS = {opcode.name for opcode in pickletools.opcodes if _LITERAL.fullmatch(opcode.name)}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(repr=False, eq=False)
class _Call:
    """A recorded reference to a global, with the arguments and state that the pickle applies to it."""

    name: str
    arguments: Any = None
    state: Any = None


def read_arrays(location: object, data: bytes, keys: tuple[str, ...]) -> dict[str, np.ndarray]:
    """The array for each of `keys` that is in the pickled dict."""
    with checks.wrap_decoder_errors(location, "a CIFAR pickle"):
        batch = _parse_pickle(location, data)
        if not isinstance(batch, dict):
            raise ValueError("expected a dict")
        return {key: _to_array(batch[key]) for key in keys if key in batch}


def read_strings(location: object, data: bytes, key: str) -> list[str]:
    """The list of strings that the pickled dict has under `key`."""
    with checks.wrap_decoder_errors(location, "a CIFAR pickle"):
        return [
            item if isinstance(item, str) else _to_bytes(item).decode() for item in _parse_pickle(location, data)[key]
        ]


def _parse_pickle(location: object, data: bytes) -> Any:
    stack: list[Any] = []
    saved_stacks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    argument: Any
    for step, (opcode, argument, position) in enumerate(pickletools.genops(data)):
        if step == checks.MAX_PICKLE_STEPS:
            raise checks.create_error(location, f"has more than the limit of {step:,} pickle instructions.")
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "MARK":
                saved_stacks.append(stack)
                stack = []
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                length = int(opcode.name[-1])
                stack[-length:] = [tuple(stack[-length:])]
            case "TUPLE" | "LIST" | "DICT":
                items, stack = stack, saved_stacks.pop()
                constructor: Any = {"TUPLE": tuple, "LIST": list, "DICT": _build_dict}[opcode.name]
                stack.append(constructor(items))
            case "APPEND":
                stack[-2].append(stack.pop())
            case "APPENDS":
                items, stack = stack, saved_stacks.pop()
                stack[-1].extend(items)
            case "SETITEM":
                stack[-3].update(_build_dict([stack.pop(-2), stack.pop()]))
            case "SETITEMS":
                items, stack = stack, saved_stacks.pop()
                stack[-1].update(_build_dict(items))
            case "GLOBAL":
                stack.append(_record_global(location, *argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_record_global(location, stack.pop(-2), stack.pop()))
            case "REDUCE":
                stack.append(_Call(stack.pop(-2).name, stack.pop()))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case "STOP" if len(stack) == 1 and not saved_stacks and position == len(data) - 1:
                return stack[0]
            case name:
                raise ValueError(f"unexpected instruction {name}")


def _record_global(location: object, module: str, name: str) -> _Call:
    qualified_name = module + "." + name
    if not _NUMPY_NAME.fullmatch(qualified_name):
        raise checks.create_error(
            location, f"is not a CIFAR pickle: it references {qualified_name[:100]}. No code was run."
        )
    return _Call(name)


def _build_dict(items: list[Any]) -> dict[str, Any]:
    return {_to_key(key): value for key, value in zip(items[::2], items[1::2], strict=True)}


def _to_key(value: Any) -> str:
    """A dict key as str. Keys are bytes if Python 3 loaded a Python 2 pickle and saved it again."""
    key = _to_bytes(value)
    if len(key) > 256:  # repeated references to one long key would take quadratic time
        raise ValueError("a key is too long")
    return key.decode("latin-1")


def _to_bytes(value: Any) -> bytes | bytearray:
    match value:
        case bytes() | bytearray():
            return value
        # pickletools decodes Python 2's strings as Latin-1. Python 3 uses that encoding for bytes before protocol 3.
        case str(text) | _Call("encode", (str(text), "latin1")):
            return text.encode("latin-1")
    raise ValueError("expected a string")


def _to_array(value: Any) -> np.ndarray:
    match value:
        case list():
            return np.array([_to_integer(item) for item in value], np.int64)
        case _Call("_reconstruct", _, (1, tuple(shape), dtype, is_fortran_order, buffer)):
            order = "F" if is_fortran_order else "C"
        case _Call("_frombuffer", (buffer, dtype, tuple(shape), "C" | "F" as order)):
            pass
        case _:
            raise ValueError("expected an array or a list")
    return np.frombuffer(_to_bytes(buffer), _to_dtype(dtype)).reshape(shape, order="F" if order == "F" else "C")


def _to_integer(value: Any) -> int:
    match value:
        case int():
            return value
        case _Call("scalar", (dtype, buffer)):
            return np.frombuffer(_to_bytes(buffer), _to_dtype(dtype)).item()
    raise ValueError("expected an integer")


def _to_dtype(value: Any) -> np.dtype:
    match value:
        case _Call("dtype", (str(code), *_), (_, "<" | ">" | "|" as order, *_)) if re.fullmatch("[iu][1248]", code):
            return np.dtype(order + code)
    raise ValueError("expected an array of integers")
