"""The public API of cifar_runs and parity_tests has complete docstrings, and every doctest passes."""

import doctest
import importlib
import inspect
import re
import shutil

import pytest
from manual import ROOT

import cifar_runs
import cifar_runs.data
import parity_tests
import parity_tests.convert

MODULES = (cifar_runs, cifar_runs.data, parity_tests, parity_tests.convert)
PUBLIC_OBJECTS = list(filter(callable, (getattr(module, name) for module in MODULES for name in module.__all__)))
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for package in ("cifar_runs", "parity_tests")
    for path in sorted((ROOT / package).rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def list_documented_names(public_object, title):
    section = re.search(rf"^{title}:\n((?: .*\n?)+)", inspect.getdoc(public_object), re.MULTILINE)
    return re.findall(r"^    \**(\w+): \S", section[1], re.MULTILINE) if section else []


@pytest.mark.parametrize("public_object", PUBLIC_OBJECTS, ids=lambda public_object: public_object.__name__)
def test_docstring_has_arguments_and_example(public_object):
    assert ">>> " in public_object.__doc__ and "+SKIP" not in public_object.__doc__
    if inspect.isclass(public_object):
        attributes = [name for name in inspect.get_annotations(public_object) if not name.startswith("_")]
        assert list_documented_names(public_object, "Attributes") == attributes
    else:
        assert list_documented_names(public_object, "Args") == list(inspect.signature(public_object).parameters)
        assert "Returns:" in public_object.__doc__


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
@pytest.mark.usefixtures("short_parity_suite")
def test_doctests_pass(name, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name), verbose=False, optionflags=doctest.ELLIPSIS)
    assert attempted and not failed
