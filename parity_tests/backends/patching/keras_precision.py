"""Makes Keras compute in one float dtype, whatever the layers' dtype policies are."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
from keras.src.backend import config
from keras.src.backend.common import dtypes


def _create_dtype_property(attribute: str, dtype: str) -> property:
    return property(lambda policy: dtype if "float" in getattr(policy, attribute) else getattr(policy, attribute))


@contextlib.contextmanager
def _disable_float64_demotion() -> Iterator[None]:
    """Within the block, `result_type` and `convert_to_tensor` keep float64.

    Keras's `x64_mode` would also change integer dtypes and JAX's configuration, and keeps Python floats in float32.
    """
    with mock.patch.dict(dtypes.BIT64_TO_BIT32_DTYPE):
        del dtypes.BIT64_TO_BIT32_DTYPE["float64"]
        yield


@contextlib.contextmanager
def patch_float_dtype(dtype: str) -> Iterator[None]:
    """Within the block, `dtype` is the default float dtype, and that of every float policy. No layer is modified."""
    properties: dict[str, Any] = {
        name: _create_dtype_property(f"_{name}", dtype) for name in ("compute_dtype", "variable_dtype")
    }
    with (
        _disable_float64_demotion() if dtype == "float64" else contextlib.nullcontext(),
        mock.patch.object(config, "_FLOATX", dtype),
        mock.patch.multiple(keras.DTypePolicy, **properties),
    ):
        yield
