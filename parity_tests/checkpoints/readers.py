"""Reading checkpoints. No code from a file is run, and sizes are checked before memory is allocated."""

import contextlib
import hashlib
import math
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

MAX_BYTES = 4 * 2**30
_RUN_METADATA_KEYS = {"epoch", "run", "data", "log"}
OPTIMIZER_REQUIREMENT = "a function that gives (model, optimiser) for each of --chainer and --torch"


class ConversionError(ValueError):
    """Nothing was converted or written, for the reason in the message.

    >>> try:
    ...     with open_checkpoint(Path("absent.npz")) as checkpoint:
    ...         print(checkpoint.names)
    ... except ConversionError as error:
    ...     print(error)
    There is no file absent.npz.
    """


@dataclass(frozen=True)
class Checkpoint:
    """Arrays are read on demand, because a trainer snapshot also holds pickles that must not be loaded."""

    is_chainer_format: bool
    names: list[str]
    read_array: Callable[[str], np.ndarray]
    scalars: dict[str, float] = field(default_factory=dict)  # of a torch.save file, such as the learning rate
    skipped_weights_hint: str = ""  # names weights in the file that cannot be read; appended to error messages

    @property
    def separator(self) -> str:
        return "/" if self.is_chainer_format else "."

    def read_array_or_scalar(self, name: str) -> np.ndarray:
        return np.asarray(self.scalars[name]) if name in self.scalars else self.read_array(name)


@contextlib.contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    """Open a file or a run directory. The content gives the format, because Chainer's snapshots have no suffix."""
    is_run_directory = path.is_dir()
    path = path / "checkpoint.safetensors" if is_run_directory else path
    if not path.is_file():
        raise ConversionError(f"There is no file {path}.")
    _check_size_limit(path, path.stat().st_size)
    with path.open("rb") as file:
        magic_bytes = file.read(9)
    if magic_bytes.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with _wrap_read_errors(path):
            archive = zipfile.ZipFile(path)
        with archive:
            _check_size_limit(path, sum(member.file_size for member in archive.infolist()))
            is_npz = all(name.endswith(".npy") for name in archive.namelist())
            yield _open_npz(path, archive) if is_npz else _read_torch_file(path, archive)
    elif magic_bytes.startswith(b"\x89HDF"):
        with _open_hdf5(path) as checkpoint:
            yield checkpoint
    elif magic_bytes.endswith(b"{"):
        yield _read_safetensors(path, is_run_directory)
    elif magic_bytes.startswith(b"\x80"):  # torch.save before PyTorch 1.6
        yield _read_torch_file(path, None)
    else:
        raise ConversionError(f"{path} is not an npz, HDF5, safetensors or torch.save file.")


def strip_compile_prefix(name: str) -> str:
    """Remove the component that `torch.compile` adds, at any depth, to a tensor's name."""
    return name.replace("_orig_mod.", "")


def _check_size_limit(path: Path, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        size_gib = byte_count / 2**30
        raise ConversionError(f"{path} holds {size_gib:,.1f} GiB, over the limit of {MAX_BYTES // 2**30} GiB.")


@contextlib.contextmanager
def _wrap_read_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    error_types += (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError)
    try:
        yield
    except ConversionError:
        raise
    except error_types as error:
        raise ConversionError(f"{path} is damaged or truncated: {error}") from None


def _open_npz(path: Path, archive: zipfile.ZipFile) -> Checkpoint:
    def read_array(name: str) -> np.ndarray:
        with _wrap_read_errors(path), archive.open(f"{name}.npy") as file:
            is_version_1 = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            shape, _, dtype = read_header(file)
            if dtype.kind not in "fiub":
                raise ConversionError(f"{name} in {path} holds {dtype}, not numbers. Was its link never initialised?")
            if math.prod(shape) * dtype.itemsize > archive.getinfo(f"{name}.npy").file_size:
                raise ValueError(f"{name} declares the shape {shape}, which exceeds its stored data")
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)

    return Checkpoint(True, [name.removesuffix(".npy") for name in archive.namelist()], read_array)


@contextlib.contextmanager
def _open_hdf5(path: Path) -> Iterator[Checkpoint]:
    import h5py

    datasets = {}

    def collect_dataset(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            datasets[name] = item

    def read_array(name: str) -> np.ndarray:
        if datasets[name].shape is None or datasets[name].dtype.kind not in "fiub":
            raise ConversionError(f"{name} in {path} holds no numbers. Was its link never initialised?")
        if datasets[name].external or datasets[name].is_virtual:
            raise ConversionError(f"{name} in {path} is stored in another file, which is not read.")
        with _wrap_read_errors(path, OSError):
            return np.asarray(datasets[name][()], datasets[name].dtype.newbyteorder("="))

    with _wrap_read_errors(path, OSError):
        file = h5py.File(path, "r")
    with file:
        file.visititems(collect_dataset)
        _check_size_limit(path, sum(item.nbytes for item in datasets.values() if item.shape is not None))
        yield Checkpoint(True, list(datasets), read_array)


def _read_safetensors(path: Path, is_run_directory: bool) -> Checkpoint:
    from safetensors import SafetensorError, safe_open

    with _wrap_read_errors(path, SafetensorError), safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        # In any other file, `sha256` may be the hash of anything, such as the training data.
        if (is_run_directory or metadata.keys() >= _RUN_METADATA_KEYS) and (checksum := metadata.get("sha256")):
            # A run's checkpoint is hashed with its checksum field set to zeros.
            field_format = b'"sha256":"%s"'
            content = path.read_bytes().replace(field_format % checksum.encode(), field_format % (b"0" * 64), 1)
            if hashlib.sha256(content).hexdigest() != checksum:
                raise ValueError("it does not match its checksum")
        if not any(file.get_slice(name).get_dtype().startswith(("BF", "F8")) for name in file.offset_keys()):
            arrays = {strip_compile_prefix(name): file.get_tensor(name) for name in file.offset_keys()}
            return Checkpoint(False, list(arrays), arrays.__getitem__)

    from safetensors.torch import load_file  # NumPy lacks these types

    return _wrap_tensors(path, load_file(path))


def _read_torch_file(path: Path, archive: zipfile.ZipFile | None) -> Checkpoint:
    """`archive` is None for the format before PyTorch 1.6."""
    from parity_tests.checkpoints import torch_pickle

    with _wrap_read_errors(
        path, pickle.UnpicklingError, LookupError, TypeError, AttributeError, OverflowError, MemoryError
    ):
        try:
            if archive is None:
                with path.open("rb") as file:
                    content = torch_pickle.read_legacy_format(file, path.stat().st_size)
            else:
                content = torch_pickle.read_zip_format(archive)
        except torch_pickle.UnsupportedFormatError as error:
            raise ConversionError(f"{path} is {error}.") from None
    hints = [
        f" {repr(name) if name else 'The file'} is a pickled {class_name}, which cannot be loaded without running its "
        "code. Save model.state_dict() instead."
        for name, class_name in content.modules.items()
    ]
    hints += [f" {name!r} cannot be read: it is {kind}." for name, kind in content.unsupported_tensors.items()]
    checkpoint = _wrap_tensors(path, content.tensors)
    return replace(checkpoint, scalars=dict(content.scalars), skipped_weights_hint="".join(hints[:3]))


def _wrap_tensors(path: Path, tensors: Mapping[str, Any]) -> Checkpoint:
    import torch

    _check_size_limit(
        path, sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    )  # a view can exceed its storage

    tensors = {strip_compile_prefix(name): tensor for name, tensor in tensors.items()}

    def read_array(name: str) -> np.ndarray:
        tensor = tensors[name].to_dense()
        has_numpy_dtype = (
            tensor.dtype in (torch.float16, torch.float32, torch.float64) or not tensor.is_floating_point()
        )
        return (tensor if has_numpy_dtype else tensor.float()).numpy(force=True)

    return Checkpoint(False, list(tensors), read_array)
