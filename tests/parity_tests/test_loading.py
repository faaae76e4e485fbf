"""The importer of `file.py:Name`."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from parity_tests.loading.errors import LoadError
from parity_tests.loading.scope import ModuleScope, SourceFile
from parity_tests.loading.signatures import get_named_parameters
from parity_tests.loading.targets import load_target


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(files):
    for name, source in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source)


@pytest.mark.parametrize(
    "statement",
    [
        "import config",
        "from . import config",
        "config = __import__('config')",
        "import importlib; config = importlib.import_module('config')",
        "from importlib import import_module; config = import_module('config')",
    ],
)
def test_import_in_function_resolves_to_own_directory(statement, monkeypatch):
    monkeypatch.delitem(sys.modules, "config", raising=False)  # an earlier training run may have exported its own
    for name in "ab":
        source = f"def get_name():\n    {statement}\n    return config.NAME"
        write_files({f"{name}/config.py": f"NAME = {name!r}", f"{name}/net.py": source})
    first, second = load_target("a/net.py:get_name"), load_target("b/net.py:get_name")
    assert [first.value(), second.value()] == ["a", "b"]
    with first.enable_modules():
        assert [first.value(), second.value(), first.value()] == ["a", "b", "a"]
    assert "config" not in sys.modules


def test_scope_leaves_import_state_unchanged():
    source = (
        "import sys\nsys.path.insert(0, 'lib')\ndef get_value():\n    import pkg.helper\n    return pkg.helper.VALUE"
    )
    write_files({"lib/pkg/helper.py": "VALUE = 1", "src/net.py": source})
    expected = sys.path[:], sys.meta_path[:]
    target = load_target("src/net.py:get_value")
    assert target.value() == target.value() == 1
    assert (sys.path, sys.meta_path) == expected and "pkg" not in sys.modules
    assert list(target.scope.executed_files) == ["user_code.net", "pkg.helper"]


def test_module_imported_by_caller_is_executed_again_and_restored(monkeypatch):
    write_files({"lib/loading_helper.py": "VALUE = 1", "src/net.py": "from loading_helper import VALUE"})
    monkeypatch.syspath_prepend("lib")
    callers_module = importlib.import_module("loading_helper")
    status = Path("lib/loading_helper.py").stat()
    write_files({"lib/loading_helper.py": "VALUE = 2"})
    os.utime("lib/loading_helper.py", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_target("src/net.py:VALUE").value == 2
    assert sys.modules.pop("loading_helper") is callers_module


def test_package_installed_outside_site_packages_is_shared(monkeypatch):
    write_files({"target/loading_library/__init__.py": "", "target/loading_library-1.dist-info/RECORD": ""})
    write_files({"src/net.py": "import loading_library"})
    monkeypatch.syspath_prepend("target")
    first, second = (load_target("src/net.py:loading_library").value for _ in range(2))
    assert first is second is sys.modules.pop("loading_library")


@pytest.mark.parametrize("name", ["colorsys", "pytest"])
def test_file_named_like_a_library_imports_the_library(name, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    write_files({f"{name}.py": f"import {name} as library"})
    assert load_target(f"{name}.py:library").value is sys.modules[name]


def test_file_imported_by_path_is_recorded():
    source = """import importlib.util
spec = importlib.util.spec_from_file_location("blocks", "lib/blocks.py")
spec.loader.exec_module(blocks := importlib.util.module_from_spec(spec))"""
    write_files({"lib/blocks.py": "VALUE = 1", "net.py": source})
    assert load_target("net.py:blocks").scope.executed_files["blocks"].content == b"VALUE = 1"


def test_frozen_scope_imports_only_its_snapshot(tmp_path):
    write_files({"other.py": "VALUE = 2"})
    scope = ModuleScope(tmp_path, {"pkg.helper": SourceFile(tmp_path / "absent.py", b"VALUE = 1")}, frozen=True)
    assert scope.import_module("pkg.helper").VALUE == 1
    with pytest.raises(LoadError, match=r"other\.py is imported, but is not among the files that were hashed"):
        scope.import_module("other")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("net.py", "not of the form"),
        ("absent.py:Net", "There is no file absent.py"),
        ("net.py:net", "Did you mean 'Net'"),
        ("net:net", "Did you mean 'Net'"),
        ("exits.py:Net", "could not be loaded"),
    ],
)
def test_invalid_target_raises_load_error(spec, message):
    write_files({"net.py": "class Net: pass", "exits.py": "raise SystemExit(0)"})
    with pytest.raises(LoadError, match=message):
        load_target(spec)


def test_forwarding_constructor_has_parameters_of_its_base():
    class Base:
        def __init__(self, sigma=0.1): ...

    class Derived(Base):
        def __init__(self, *args, **kwargs): ...

    assert [parameter.name for parameter in get_named_parameters(Derived)] == ["sigma"]


def test_package_imports_no_third_party_library():
    script = "import sys, parity_tests.loading.targets, parity_tests.loading.signatures; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "chainer", "numpy", "hypothesis", "cifar_runs"} & set(loaded)
