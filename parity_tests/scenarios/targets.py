"""Loads a user's object for verification."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from parity_tests.backends.patching.generators import seed_global_rngs
from parity_tests.backends.patching.keras_default import replace_missing_tensorflow
from parity_tests.backends.patching.snapshots import preserve_training_mode
from parity_tests.backends.registry import get_backend, is_chainer_installed
from parity_tests.errors import CouldNotCheck
from parity_tests.loading.errors import LoadError
from parity_tests.loading.targets import Target, load_target


def load_user_target(spec_or_value: Any) -> Target:
    """`load_target`, with Chainer and Keras made importable, and LoadError raised as CouldNotCheck."""
    if isinstance(spec_or_value, str) and is_chainer_installed():
        importlib.import_module("chainer_ref")
    try:
        with replace_missing_tensorflow():
            return load_target(spec_or_value)
    except LoadError as error:
        raise CouldNotCheck(str(error)) from error.__cause__


@contextlib.contextmanager
def open_port(
    port: Any, seed: int = 0, device: str = "cpu", load: Callable[[Any], Target] = load_user_target
) -> Iterator[Target]:
    """Load and activate a layer or an optimiser, with seeded generators. Its training mode is restored on exit."""
    if device != "cpu":
        get_backend("torch", device)  # initialises CUDA, so that its generators are seeded too
    with seed_global_rngs(seed):
        target = load(port)
    if not callable(target.value) and not hasattr(target.value, "forward"):
        type_name = type(target.value).__name__
        raise CouldNotCheck(f"{target.spec or 'The port'} is of type {type_name}, not a class, layer or function.")
    layer = getattr(target.value, "__self__", target.value)
    with (
        seed_global_rngs(seed),
        target.enable_modules(),
        preserve_training_mode(layer),
    ):  # loading may have imported PyTorch
        yield target
