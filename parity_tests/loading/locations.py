"""Tells a user's modules from installed ones."""

import functools
import site
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from pathlib import Path

# Top-level names that a user's file never shadows, and that are never imported a second time.
RESERVED_NAMES = frozenset(
    {
        *sys.stdlib_module_names,
        *("__main__", "__mp_main__", "sitecustomize", "usercustomize"),
        *("chainer", "cupy", "flax", "jax", "keras", "numpy", "torch"),
        *("chainer_ref", "cifar_runs", "mixfeat_cli", "parity_tests", "torch_port"),
    }
)
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def get_top_level_name(module_name: str) -> str:
    return module_name.partition(".")[0]


def is_library_path(path: Path) -> bool:
    """Whether `path` is inside the standard library or a site-packages directory."""
    in_site_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_site_packages or any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))


def is_user_path(module_name: str, path: Path) -> bool:
    """Whether the module's file, or its namespace package's directory, is outside the installed packages."""
    if get_top_level_name(module_name) in RESERVED_NAMES or is_library_path(path):
        return False
    depth = module_name.count(".") + (path.stem == "__init__")
    return depth >= len(path.parents) or not _is_installation_directory(path.parents[depth])


def is_user_spec(spec: object) -> bool:
    """Whether `spec` describes Python source, or a namespace package, outside the installed packages."""
    if not isinstance(spec, ModuleSpec):
        return False
    if spec.origin is not None:
        return _is_user_source(spec.name, spec.origin)
    directories = [Path(entry) for entry in spec.submodule_search_locations or ()]
    return bool(directories) and all(path.is_dir() and is_user_path(spec.name, path) for path in directories)


@functools.cache
def _is_user_source(module_name: str, origin: str) -> bool:
    """Cached, since each activation of a scope classifies all of the caller's own modules."""
    return origin.endswith(".py") and is_user_path(module_name, Path(origin))


@functools.cache
def _is_installation_directory(directory: Path) -> bool:
    """`pip install --target` and Nix install outside site-packages, and leave each package's metadata beside it."""
    return any(directory.glob("*.dist-info"))
