"""Lets Keras be imported without TensorFlow, which is its default backend. This module does not import Keras."""

import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

KERAS_BACKENDS = ("torch", "jax")  # those that can be traced, in order of preference
_VARIABLE = "KERAS_BACKEND"


class _KerasImportListener:
    """A finder that finds nothing. It acts when Keras is imported, since a user's file may set the variable first."""

    has_set_variable = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name != "keras" or os.environ.get(_VARIABLE) or _read_configured_backend() != "tensorflow":
            return
        if importlib.util.find_spec("tensorflow") is None:
            for backend in filter(importlib.util.find_spec, KERAS_BACKENDS):
                os.environ[_VARIABLE], self.has_set_variable = backend, True
                return


@contextlib.contextmanager
def replace_missing_tensorflow() -> Iterator[None]:
    """Within the block, if Keras would default to a TensorFlow that is not installed, it uses PyTorch or else JAX."""
    listener = _KerasImportListener()
    sys.meta_path.insert(0, listener)
    try:
        yield
    finally:
        sys.meta_path.remove(listener)
        if listener.has_set_variable:
            os.environ.pop(_VARIABLE, None)


def _read_configured_backend() -> str:
    """Keras's first import writes "tensorflow" to keras.json, so that value does not show a choice by the user."""
    path = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    try:
        return json.loads(path.read_text()).get("backend", "tensorflow")
    except (OSError, ValueError):  # Keras too ignores a missing or malformed file
        return "tensorflow"
