"""Keeps the calls that build a Keras model from changing its state."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras


@contextlib.contextmanager
def drop_state_updates() -> Iterator[None]:
    """Within the block, assigning to a variable has an effect only while a layer is being built."""
    build_layer, assign_value = keras.Layer._maybe_build, keras.Variable.assign

    def build_with_assignments(layer: Any, call_spec: Any) -> None:
        with mock.patch.object(keras.Variable, "assign", assign_value):
            build_layer(layer, call_spec)

    with (
        mock.patch.object(keras.Layer, "_maybe_build", build_with_assignments),
        mock.patch.object(keras.Variable, "assign", lambda variable, value: value),
    ):
        yield
