"""The result of a conversion, and writing it to files."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from parity_tests.atomic import create_files_atomically
from parity_tests.checkpoints.readers import ConversionError

TORCH_SUFFIXES = (".pt", ".pth")
SUFFIXES = (".npz", ".safetensors", *TORCH_SUFFIXES)


@dataclass(frozen=True)
class ConversionResult:
    model_state: Mapping[str, np.ndarray]
    messages: tuple[str, ...] = ()  # for the user
    optimizer_state: Mapping[str, Any] | None = None
    encoded_model: bytes | None = None  # the file's content, if the model's framework encodes it


def write_checkpoints(contents: Mapping[Path, Mapping[str, Any] | bytes]) -> None:
    """Create all of the files or none, in order, and never over an existing one."""
    encoded = {
        path: content if isinstance(content, bytes) else _encode_checkpoint(path.suffix.lower(), content)
        for path, content in contents.items()
    }
    try:
        create_files_atomically(encoded)
    except FileExistsError as error:
        raise ConversionError(f"{error.filename} exists with other content, and is never overwritten.") from None
    except OSError as error:
        raise ConversionError(f"Cannot write {' and '.join(map(str, contents))}: {error.strerror}.") from None


def _encode_checkpoint(suffix: str, content: Mapping[str, Any]) -> bytes:
    """Equal content gives equal bytes, which lets a repeated conversion recognise its own output."""
    file = io.BytesIO()
    arrays: dict[str, Any] = {
        name: np.array(value, order="C")
        for name, value in content.items()
        if isinstance(value, np.ndarray | np.generic)
    }
    if suffix == ".npz":
        np.savez(file, **arrays)
    elif suffix == ".safetensors":
        from safetensors.numpy import save

        file.write(save(arrays, {"format": "pt"}))
    else:
        import torch

        torch.save({**content, **{name: torch.from_numpy(array) for name, array in arrays.items()}}, file)
    return file.getvalue()
