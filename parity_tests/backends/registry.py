"""Selects a backend by name, and infers the framework of a user's object. Frameworks are imported on demand."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from parity_tests.backends.base import Backend
from parity_tests.backends.numpy_backend import NUMPY_ADAPTER_HINT, NumpyBackend
from parity_tests.errors import CouldNotCheck

MIRRORED_FRAMEWORKS = ("torch", "chainer")
NCMN_FRAMEWORKS = (*MIRRORED_FRAMEWORKS, "flax", "keras")
MODEL_FRAMEWORKS = ("chainer", "torch", "flax", "keras")  # of any two, the first has the reference
_FRAMEWORK_BY_PACKAGE = {
    **dict.fromkeys(("torch", "torch_port"), "torch"),
    **dict.fromkeys(("chainer", "chainer_ref"), "chainer"),
    **dict.fromkeys(("tf_keras", "tensorflow"), "TensorFlow"),
    "keras": "keras",
    **dict.fromkeys(("haiku", "equinox"), "JAX"),
    "flax": "flax",
    "jax": "numpy",
}
_UNSUPPORTED_FRAMEWORKS = {"TensorFlow", "JAX"}


def get_backend(framework: str, device: str = "cpu") -> Backend:
    """The backend of "numpy", or of one of `MODEL_FRAMEWORKS`. If it is not installed, CouldNotCheck is raised."""
    match framework:
        case "torch":
            from parity_tests.backends.torch_backend import TorchBackend

            return TorchBackend(device)
        case "chainer":
            try:
                from parity_tests.backends.chainer_backend import ChainerBackend
            except ModuleNotFoundError as error:
                if error.name != "chainer":
                    raise
                raise CouldNotCheck(str(error)) from None  # the reference's message has the install command

            return ChainerBackend(device)
        case "flax":
            _require_package("flax")
            from parity_tests.backends.flax_backend import FlaxBackend

            return FlaxBackend(device)
        case "keras":
            _require_package("keras")
            from parity_tests.backends.keras_backend import KerasBackend

            return KerasBackend(device)
        case "numpy":
            return NumpyBackend()
    raise ValueError(f"Unknown framework {framework!r}.")


def _require_package(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise CouldNotCheck(
            f"This needs {package.title()}, which a plain install leaves out. Install it with:\n\n"
            f"    python -m pip install {package}"
        )


def is_chainer_installed() -> bool:
    return importlib.util.find_spec("chainer") is not None


def sort_frameworks(
    port: Any, requested: str | None, supported: Sequence[str] = (*MIRRORED_FRAMEWORKS, "numpy", "flax", "keras")
) -> list[str]:
    """The frameworks to try for `port`, likeliest first: by its base class, or else by the names that it refers to."""
    if requested is not None:
        if requested not in supported:
            raise CouldNotCheck(f"Unknown framework {requested!r}. Choose from: {', '.join(supported)}.")
        return [requested]
    while isinstance(port, functools.partial):
        port = port.func
    base_frameworks = _detect_frameworks([getattr(port, "__self__", port)])
    if "keras" in base_frameworks and "keras" in supported:  # a Keras layer also inherits from its backend's class
        return ["keras"]
    if unsupported := base_frameworks & _UNSUPPORTED_FRAMEWORKS:
        raise CouldNotCheck(f"This is a {unsupported.pop()} layer. {NUMPY_ADAPTER_HINT}")
    if matches := [name for name in supported if name in base_frameworks]:
        return matches[:1]
    function = inspect.unwrap(port if inspect.isroutine(port) else port.__call__)
    function = getattr(function, "__func__", function)
    in_function = in_module = set()
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        in_function = _detect_frameworks([*variables.nonlocals.values(), *variables.globals.values()])
        in_module = _detect_frameworks(function.__globals__.values()) & set(supported) or {"numpy"}
    candidates = [name for name in supported if name == "torch" or name in sys.modules]
    if "flax" in supported and "flax" not in candidates and "jax" in sys.modules and importlib.util.find_spec("flax"):
        candidates.append("flax")  # its backend also runs a plain JAX function
    return sorted(candidates, key=lambda name: (name not in in_function, name not in in_module))


def _detect_frameworks(values: Iterable[Any]) -> set[str]:
    """The frameworks that define these modules, functions, classes or instances."""
    module_names: list[Any] = []
    for value in values:
        if inspect.ismodule(value):
            module_names.append(value.__name__)
        elif inspect.isroutine(value):
            module_names.append(getattr(value, "__module__", None))
        else:
            module_names += [base.__module__ for base in (value if inspect.isclass(value) else type(value)).__mro__]
    packages = {str(name).partition(".")[0] for name in module_names}
    return {_FRAMEWORK_BY_PACKAGE[package] for package in packages & _FRAMEWORK_BY_PACKAGE.keys()}
