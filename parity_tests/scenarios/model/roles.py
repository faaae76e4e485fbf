"""Decides which of a command's two models is the reference, and which is the port."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from parity_tests.backends.base import Backend
from parity_tests.backends.registry import MODEL_FRAMEWORKS, get_backend
from parity_tests.errors import CouldNotCheck

_FRAMEWORK_FLAGS = ", ".join(f"--{framework}" for framework in MODEL_FRAMEWORKS)


class ModelArgument(NamedTuple):
    """A model as the user gave it: a built-in name, "file.py:Name", a class, a factory or an instance."""

    model: Any
    backend: Backend


def assign_roles(
    models_by_framework: Mapping[str, Any], reference_model: Any = None, device: str = "cpu"
) -> tuple[ModelArgument, ModelArgument]:
    """Return the reference and the port. Models that are None are ignored.

    Of two frameworks, the first in `MODEL_FRAMEWORKS` has the reference. `reference_model` is a reference in the port's
    own framework. `device` applies to a PyTorch port.
    """
    models = [
        (name, models_by_framework[name]) for name in MODEL_FRAMEWORKS if models_by_framework.get(name) is not None
    ]
    if reference_model is not None and len(models) == 1:
        models.insert(0, (models[0][0], reference_model))
    elif reference_model is not None or len(models) != 2:
        flags = [*(["--reference"] if reference_model is not None else []), *(f"--{name}" for name, _ in models)]
        raise CouldNotCheck(
            f"Give two of {_FRAMEWORK_FLAGS}, or one of them and --reference for a second model in the same "
            f"framework; got {', '.join(flags) or 'none'}."
        )
    (reference_framework, reference), (port_framework, port) = models
    if device != "cpu" and port_framework != "torch":
        raise CouldNotCheck(
            f"--device {device} applies to a PyTorch port. The --{port_framework} model runs on the CPU."
        )
    return ModelArgument(reference, get_backend(reference_framework)), ModelArgument(
        port, get_backend(port_framework, device)
    )
