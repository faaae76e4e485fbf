"""Reading a `torch.save` file without running code from it.

`torch.load(weights_only=True)` refuses a whole file for one object of an unlisted class, such as a `Namespace` of
hyperparameters. Here the unpickler imports nothing: each class or function that the file names becomes a stub that
only records its arguments. Tensors are then built from those records, and other objects are skipped.
"""

import math
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Self

import numpy as np
import torch

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "QInt32Storage": torch.int32,
}  # the elements of any other storage are single bytes
_UNSUPPORTED_TENSORS = {
    "_rebuild_qtensor": "a quantized tensor",
    "_rebuild_meta_tensor_no_storage": "a tensor on the meta device, which has no values",
    "_rebuild_wrapper_subclass": "a wrapper subclass of Tensor, such as a sharded DTensor",
    "_rebuild_nested_tensor": "a nested tensor",
}
# Functions that wrap a tensor as their first argument: in a Parameter, or for a device without storages, such as XLA.
_TENSOR_WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
)


class UnsupportedFormatError(ValueError):
    """The file is not one that `torch.save` writes. The message describes what it is."""


@dataclass(frozen=True)
class TorchFile:
    """The leaves of a file's nested dictionaries, lists and tuples, by their dotted paths."""

    tensors: Mapping[str, torch.Tensor]
    scalars: Mapping[str, float]
    unsupported_tensors: Mapping[str, str]  # a description of each
    modules: Mapping[str, str]  # the class of each pickled nn.Module


class _Stub:
    """Records how the pickle would have built an object. Each global that it names gets a subclass."""

    module_name = global_name = ""
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        stub = super().__new__(cls)
        stub.args, stub.state, stub.entries, stub.elements = args, None, {}, []
        return stub

    def __call__(self, /, *args: Any) -> "_Stub":
        return _Stub(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


class _StorageReference(NamedTuple):
    key: str
    dtype: torch.dtype
    offset: int  # in elements; before PyTorch 0.4.1 a storage could be a view of another


class _StubUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # for the byte strings of Python 2
        self.storage_dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module_name: str, global_name: str, /) -> Any:
        if module_name in ("builtins", "__builtin__") and global_name == "getattr":
            # Protocol 2 names a nested class in this way, and the NEWOBJ opcode needs a class.
            return lambda _, attribute: self.find_class("", str(attribute))
        return type("Stub", (_Stub,), {"module_name": module_name, "global_name": global_name})

    def persistent_load(self, persistent_id: Any, /) -> Any:
        kind, stub_class, *details = persistent_id
        if kind == "module":  # the legacy format stores a module's class with its source code
            return stub_class
        key, _device, _element_count, *view = details
        dtype = _STORAGE_DTYPES.get(stub_class.global_name, torch.uint8)
        self.storage_dtypes.setdefault(key, dtype)
        return _StorageReference(key, dtype, view[0][1] if view and view[0] else 0)


def read_zip_format(archive: zipfile.ZipFile) -> TorchFile:
    """Read the format of PyTorch 1.6 and later: a pickle, and an archive member for each storage."""
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "constants.pkl" in members:
        raise UnsupportedFormatError("a TorchScript archive. Save the model's state_dict() instead")
    if "data.pkl" not in members:
        raise UnsupportedFormatError("a zip archive that is neither an npz nor a torch.save file")
    for member in members.values():
        if not member.CRC:  # `set_crc32_options(False)` writes zeros, and zipfile checks only a CRC that is present
            del member.CRC
    with archive.open(members["data.pkl"]) as file:
        unpickler = _StubUnpickler(file)
        root = unpickler.load()
    storages = {key: bytearray(archive.read(members[f"data/{key}"])) for key in unpickler.storage_dtypes}
    is_big_endian = "byteorder" in members and archive.read(members["byteorder"]) == b"big"
    return _collect_leaves(root, _TensorBuilder(storages, is_big_endian))


def read_legacy_format(file: IO[bytes], file_size: int) -> TorchFile:
    """Read the format before PyTorch 1.6: five pickles, then each storage's element count and data."""
    magic_number = _StubUnpickler(file).load()
    if magic_number != _LEGACY_MAGIC_NUMBER:
        raise UnsupportedFormatError("a pickle that torch.save did not write. Save the state_dict with torch.save")
    _protocol_version, _system_info = _StubUnpickler(file).load(), _StubUnpickler(file).load()
    unpickler = _StubUnpickler(file)
    root = unpickler.load()
    storages = {}
    for key in _StubUnpickler(file).load():
        byte_count = int.from_bytes(file.read(8), "little") * unpickler.storage_dtypes[key].itemsize
        if byte_count > file_size - file.tell():
            raise EOFError(f"storage {key} needs {byte_count} bytes, which is more than the file holds")
        storages[key] = bytearray(file.read(byte_count))
    return _collect_leaves(root, _TensorBuilder(storages, is_big_endian=False))


@dataclass(frozen=True)
class _TensorBuilder:
    """Builds CPU tensors from the recorded calls of the functions in `torch._utils`, whatever their device was."""

    storages: Mapping[str, bytearray]
    is_big_endian: bool

    def build_tensor(self, stub: _Stub) -> torch.Tensor | None:
        """Return None if `stub` is not a tensor or a numeric NumPy array."""
        stub = _unwrap_tensor(stub)
        if stub.module_name.startswith("numpy"):
            array = _build_numpy_array(stub)
            return None if array is None else torch.from_numpy(array)
        if stub.global_name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return self._build_dense_tensor(stub)
        if stub.global_name == "_rebuild_sparse_tensor":
            return self._build_sparse_tensor(*stub.args)
        return None

    def _build_dense_tensor(self, stub: _Stub) -> torch.Tensor:
        storage, offset, shape, strides = stub.args[:4]
        extra_args = list(stub.args[6:])  # after `requires_grad` and `backward_hooks`
        dtype = vars(torch)[extra_args.pop(0).global_name] if stub.global_name.endswith("v3") else storage.dtype
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        data = torch.frombuffer(self.storages[storage.key], dtype=torch.uint8)
        if self.is_big_endian:
            data = data.view(-1, dtype.to_real().itemsize).flip(1).flatten()
        tensor = data.view(dtype).as_strided(shape, strides, storage.offset + offset)  # checks the bounds
        flags = extra_args[0] if extra_args and extra_args[0] else {}
        tensor = tensor.conj() if flags.get("conj") else tensor
        return -tensor if flags.get("neg") else tensor

    def _build_sparse_tensor(self, layout_stub: _Stub, data: tuple[Any, ...]) -> torch.Tensor:
        layout = vars(torch)[layout_stub.args[0].removeprefix("torch.")]
        tensor_count = 2 if layout == torch.sparse_coo else 3
        arguments: list[Any] = [*map(self.build_tensor, data[:tensor_count]), data[tensor_count].args[0]]
        if layout == torch.sparse_coo:
            return torch.sparse_coo_tensor(*arguments, check_invariants=True)
        return torch.sparse_compressed_tensor(*arguments, layout=layout, check_invariants=True)


def _unwrap_tensor(stub: _Stub) -> _Stub:
    if stub.global_name in _TENSOR_WRAPPERS:
        return _unwrap_tensor(stub.args[0])
    if stub.global_name == "_rebuild_from_type_v2":  # a subclass, or a tensor with attributes
        function_stub, _subclass, args, _attributes = stub.args
        return _unwrap_tensor(function_stub(*args))
    return stub


def _build_numpy_array(stub: _Stub) -> np.ndarray | None:
    """Return None unless `stub` is a NumPy array or scalar of a numeric type that PyTorch has."""
    if stub.global_name == "scalar":
        (dtype_stub, data), shape, is_fortran = stub.args, (), False
    elif stub.global_name == "_reconstruct":
        shape, dtype_stub, is_fortran, data = stub.state[-4:]
    elif stub.global_name == "_frombuffer" and stub.args[3] in ("C", "F"):  # protocol 5
        (data, dtype_stub, shape), is_fortran = stub.args[:3], stub.args[3] == "F"
    else:
        return None
    type_code = dtype_stub.args[0] if dtype_stub.global_name == "dtype" else None
    if type_code not in ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"):
        return None
    if isinstance(data, _Stub):  # protocol 2 stores bytes as `_codecs.encode(text, "latin1")`, or as `bytes()`
        data = data.args[0] if data.args else b""
    array = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype_stub.state[1] + type_code)
    return array.reshape(shape, order="F" if is_fortran else "C").astype(type_code)


def _list_children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if not isinstance(value, _Stub):
        return ()
    if value.global_name == "OrderedDict" and value.args:  # Python 2 passes the items to the constructor
        return list(value.args[0])
    return value.entries.items() or enumerate(value.elements)


def _collect_leaves(root: Any, builder: _TensorBuilder) -> TorchFile:
    tensors, scalars, unsupported_tensors, modules = {}, {}, {}, {}
    visited_ids = set()

    def visit_value(value: Any, name: str) -> None:
        if isinstance(value, int | float):
            scalars[name] = value
            return
        if isinstance(value, _Stub):
            if (tensor := builder.build_tensor(value)) is not None:
                if value.global_name == "scalar":
                    scalars[name] = tensor.item()
                else:
                    tensors[name] = tensor
                return
            if description := _UNSUPPORTED_TENSORS.get(_unwrap_tensor(value).global_name):
                unsupported_tensors[name] = description
            elif isinstance(value.state, dict) and "_parameters" in value.state:
                modules[name] = f"{value.module_name}.{value.global_name}"
        if id(value) not in visited_ids:  # a container may be shared, or contain itself
            visited_ids.add(id(value))
            for key, child in _list_children(value):
                visit_value(child, f"{name}.{key}" if name else str(key))

    visit_value(root, "")
    return TorchFile(tensors, scalars, unsupported_tensors, modules)
