"""The checkpoint format: safetensors, with a checksum of the whole file in its metadata."""

import hashlib
import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

CHECKPOINT_FILE = "checkpoint.safetensors"
_CHECKSUM_PLACEHOLDER = "0" * 64  # replaces the checksum while the file is hashed
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header


def encode_checkpoint(state: "dict[str, np.ndarray]", metadata: dict[str, str]) -> bytes:
    """The file's content. The same state and metadata always give the same bytes."""
    from safetensors.numpy import save

    content = save(state, metadata | {"sha256": _CHECKSUM_PLACEHOLDER})
    header, header_end = _parse_header(content)
    # safetensors writes the metadata in a different order each time.
    sorted_header = json.dumps(header, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    content = content[:_LENGTH_BYTES] + sorted_header.ljust(header_end - _LENGTH_BYTES) + content[header_end:]
    return _replace_checksum(content, _CHECKSUM_PLACEHOLDER, hashlib.sha256(content).hexdigest())


def decode_checkpoint(content: bytes) -> "tuple[dict[str, np.ndarray], dict[str, str]]":
    """The state and the metadata. Raises ValueError if the file is damaged."""
    from safetensors import SafetensorError
    from safetensors.numpy import load

    try:
        state = load(content)
    except (SafetensorError, KeyError) as error:  # a KeyError is a dtype that NumPy lacks
        raise ValueError(error) from None
    metadata = _parse_header(content)[0].get("__metadata__") or {}
    if metadata.keys() != {"epoch"}:  # release 0.1.0 stored no other metadata
        stored_checksum = metadata.get("sha256", "")
        hashed_content = _replace_checksum(content, stored_checksum, _CHECKSUM_PLACEHOLDER)
        if hashlib.sha256(hashed_content).hexdigest() != stored_checksum:
            raise ValueError("it does not match its checksum, so it has been damaged or edited")
    return state, metadata


def drop_optimizer_state(state: "dict[str, np.ndarray]") -> "dict[str, np.ndarray]":
    """The network's part of a state. The optimiser's arrays have a slash in their names."""
    return {name: array for name, array in state.items() if "/" not in name}


def drop_python_state(state: "dict[str, np.ndarray]") -> "dict[str, np.ndarray]":
    """A state without the Python state of a user's code (`#attributes`) and its scalar extras (`layer#name`)."""
    return {name: array for name, array in state.items() if "#" not in name or (array.ndim and name[0] != "#")}


def _parse_header(content: bytes) -> tuple[dict[str, Any], int]:
    """The JSON header, and the offset of its end."""
    header_end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    return json.loads(content[_LENGTH_BYTES:header_end]), header_end


def _replace_checksum(content: bytes, old: str, new: str) -> bytes:
    return content.replace(f'"sha256":"{old}"'.encode(), f'"sha256":"{new}"'.encode(), 1)
