"""NumPy kernels for JAX's default random keys, which are those of Threefry-2x32 (Salmon et al., 2011).

A key is stored as one uint64. An array of keys thus has its logical shape, and the other kernels apply to it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parity_tests.backends.jax_kernels import Kernel

KEY_DTYPE = np.dtype(np.uint64)
_WORD_MASK = 0xFFFFFFFF
_KEY_SCHEDULE_PARITY = 0x1BD11BDA
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def pack_keys(words: np.ndarray) -> np.ndarray:
    """Convert key data of shape (..., 2) to keys."""
    return np.asarray(words[..., 0].astype(KEY_DTYPE) << 32 | words[..., 1])


def unpack_keys(keys: np.ndarray) -> np.ndarray:
    return np.stack([keys >> 32, keys & _WORD_MASK], -1).astype(np.uint32)


def hash_counters(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """The 20-round block cipher, element by element."""
    shape = np.broadcast_shapes(keys.shape, counters.shape)
    # For one block, Python's integers are several times faster than arrays.
    key, counter = (keys.item(), counters.item()) if math.prod(shape) == 1 else (keys, counters.astype(KEY_DTYPE))
    schedule = [key >> 32, key & _WORD_MASK]
    schedule.append(schedule[0] ^ schedule[1] ^ _KEY_SCHEDULE_PARITY)
    high, low = ((counter >> 32) + schedule[0]) & _WORD_MASK, (counter + schedule[1]) & _WORD_MASK
    for index in range(5):
        for rotation in _ROTATIONS[index % 2]:
            high = (high + low) & _WORD_MASK
            low = (low << rotation | low >> (32 - rotation)) & _WORD_MASK ^ high
        high = (high + schedule[(index + 1) % 3]) & _WORD_MASK
        low = (low + schedule[(index + 2) % 3] + index + 1) & _WORD_MASK
    return np.asarray(high << 32 | low, KEY_DTYPE).reshape(shape)


def _split_keys(keys: np.ndarray, *, shape: Sequence[int], **_: Any) -> np.ndarray:
    blocks = hash_counters(keys[..., None], np.arange(math.prod(shape), dtype=KEY_DTYPE))
    return blocks.reshape((*keys.shape, *shape))


def _generate_bits(keys: np.ndarray, *, bit_width: int, shape: Sequence[int], **_: Any) -> list[np.ndarray]:
    blocks = _split_keys(keys, shape=shape)
    return [blocks if bit_width == 64 else blocks >> 32 ^ blocks]  # the cast to the output's dtype keeps the low bits


KEY_KERNELS: dict[str, Kernel] = {
    "random_seed": lambda seeds, **_: seeds.astype(f"u{seeds.itemsize}"),
    "random_wrap": lambda words, **_: pack_keys(words),
    "random_unwrap": unpack_keys,
    "random_fold_in": hash_counters,
    "random_split": _split_keys,
    "random_bits": _generate_bits,
}
