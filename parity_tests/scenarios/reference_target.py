"""Loads and runs a user's Chainer code of 2018 as it is, and names the change that Chainer 1's API needs."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from parity_tests.backends.patching.numpy_aliases import restore_numpy_aliases
from parity_tests.errors import CouldNotCheck
from parity_tests.loading.locations import get_top_level_name
from parity_tests.loading.targets import Target, is_source_path
from parity_tests.scenarios.targets import load_user_target

_LINK_NAMES = "Linear|Convolution2D|BatchNormalization|EmbedID|Bilinear|PReLU|Parameter|Inception|InceptionBN"
_UNEXPECTED_KEYWORD = "unexpected keyword argument.*"
# By a pattern of the exception's message. Each is a template for `re.Match.expand`.
_CHAINER_1_CHANGES = {
    r"'chainer' has no attribute 'FunctionSet'|name 'FunctionSet' from 'chainer'": (
        "replace FunctionSet with chainer.Chain"
    ),
    rf"'chainer.functions' has no attribute '({_LINK_NAMES})'": r"replace F.\1 with chainer.links.\1",
    r"volatile argument is not supported|'Variable' object has no attribute 'volatile'": (
        "remove volatile, which chainer.no_backprop_mode() replaces"
    ),
    r"\b(train|test) argument is not supported": r"remove the argument \1, which chainer.config.train replaces",
    r"use_cudnn argument is not supported": "remove the argument use_cudnn, which chainer.config.use_cudnn replaces",
    rf"{_UNEXPECTED_KEYWORD}'wscale'": "replace wscale=s with initialW=chainer.initializers.LeCunNormal(s)",
    rf"__init__\(\) got .*{_UNEXPECTED_KEYWORD}'bias'": "replace bias=b with initial_bias=b",
}
_HINT_PREFIX = "If this is Chainer 1's API,"


@dataclass(frozen=True)
class ReferenceTarget(Target):
    """A user's Chainer object. `package` is the top-level package that defines it."""

    package: str = ""

    @contextlib.contextmanager
    def enable_modules(self) -> Iterator[None]:
        with _enable_legacy_apis(self.package), Target.enable_modules(self):
            yield


def load_reference_target(spec_or_value: Any) -> Target:
    if isinstance(spec_or_value, str):
        module_name = "" if is_source_path(location := _get_location(spec_or_value)) else location
    else:
        module_name = getattr(spec_or_value, "__module__", None) or ""
    package = get_top_level_name(module_name)
    with _enable_legacy_apis(package):
        target = load_user_target(spec_or_value)
    return ReferenceTarget(target.value, target.spec, target.scope, package)


def load_port_target(spec_or_value: Any, reference: Any) -> Target:
    """A port in the reference's file executes the reference's module-level code too, but runs with NumPy as it is."""
    are_specs = isinstance(spec_or_value, str) and isinstance(reference, str)
    if not are_specs or _get_location(spec_or_value) != _get_location(reference):
        return load_user_target(spec_or_value)
    target = load_reference_target(spec_or_value)
    return Target(target.value, target.spec, target.scope)


def _get_location(spec: str) -> str:
    return spec.rpartition(":")[0]


@contextlib.contextmanager
def _enable_legacy_apis(package: str) -> Iterator[None]:
    try:
        with restore_numpy_aliases(package):
            yield
    except CouldNotCheck as error:
        for pattern, change in _CHAINER_1_CHANGES.items():
            if _HINT_PREFIX not in str(error) and (match := re.search(pattern, str(error.__cause__))):
                error.args = (f"{error} {_HINT_PREFIX} {match.expand(change)}.",)
        raise
