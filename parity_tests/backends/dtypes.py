"""Upcasting to 64 bits, and detecting values that were rounded to float32 before."""

from typing import Any

import numpy as np


def upcast_to_64_bit(array: Any) -> np.ndarray:
    array = np.asarray(array)
    return array.astype({"f": np.float64, "i": np.int64, "u": np.int64}.get(array.dtype.kind, array.dtype))


def has_long_mantissa(values: np.ndarray) -> bool:
    """Whether any value needs over 12 mantissa bits. Values such as 0, 1 and 0.75 are exact in every dtype."""
    with np.errstate(all="ignore"):
        return bool((np.frexp(values)[0] * 2**12 % 1 > 0).any())


def is_rounded_to_float32(values: Any) -> bool:
    values = np.asarray(values)
    if values.dtype.kind != "f":
        return False
    with np.errstate(all="ignore"):
        return bool((values.astype(np.float32) == values).all()) and has_long_mantissa(values)
