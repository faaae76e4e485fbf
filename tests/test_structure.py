"""The mirrors have the same public API, and the import contracts in pyproject.toml detect violations."""

import importlib
import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import chainer_ref
import torch_port

ROOT = Path(__file__).parents[1]
PACKAGES = ("chainer_ref", "torch_port", "cifar_runs", "parity_tests")
OPTIMIZER_CLASSES = {"Adam", "MomentumSGD", "NDAdam", "NesterovAG"}  # each follows its framework's constructor


def list_public_modules(package):
    paths = [path.relative_to(ROOT / package).with_suffix("") for path in (ROOT / package).rglob("*.py")]
    names = {".".join(("", *path.parts)).removesuffix(".__init__") for path in paths}
    return {name for name in names if "._" not in name}


def describe_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


def describe_public_api(module):
    """Map each public function, class and method that `module` defines to its parameters."""
    api = {}
    for name, value in vars(module).items():
        if name.startswith("_") or getattr(value, "__module__", None) != module.__name__:
            continue
        if inspect.isfunction(value):
            api[name] = describe_parameters(value)
        elif inspect.isclass(value):
            defines_init = getattr(value.__init__, "__module__", "").partition(".")[0] in PACKAGES
            api[name] = describe_parameters(value.__init__) if defines_init and name not in OPTIMIZER_CLASSES else None
            framework_bases = [base for base in value.__mro__ if base.__module__.startswith(("torch.", "chainer."))]
            for method_name, method in inspect.getmembers(value, inspect.isfunction):
                is_inherited = method_name == "forward" or any(hasattr(base, method_name) for base in framework_bases)
                if not method_name.startswith("_") and not is_inherited:
                    api[f"{name}.{method_name}"] = describe_parameters(method)
    return api


def test_mirrors_have_same_modules_and_exports():
    assert list_public_modules("chainer_ref") == list_public_modules("torch_port")
    assert chainer_ref.__all__ == torch_port.__all__


@pytest.mark.parametrize("name", sorted(list_public_modules("torch_port")))
def test_mirrors_have_same_names_and_signatures(name):
    reference, port = importlib.import_module(f"chainer_ref{name}"), importlib.import_module(f"torch_port{name}")
    assert describe_public_api(reference) == describe_public_api(port)


def test_mirrors_have_same_method_and_model_tables():
    def describe_methods(package):
        return [
            {key: getattr(value, "__name__", value) for key, value in vars(method).items()}
            for method in package.METHODS.values()
        ]

    assert describe_methods(chainer_ref) == describe_methods(torch_port)
    assert chainer_ref.MODELS == torch_port.MODELS


@pytest.mark.parametrize(
    ("sources", "broken_contract"),
    [
        (
            {"cifar_runs/a.py": "from cifar_runs import b", "cifar_runs/b.py": "def f():\n    import cifar_runs.a"},
            "have no import cycles",
        ),
        (
            {"cifar_runs/data/a.py": "import cifar_runs.sweep.b", "cifar_runs/sweep/b.py": ""},
            "have no import cycles",
        ),
        ({"torch_port/a.py": "import parity_tests"}, "the mirrors are independent"),
        ({"torch_port/a.py": "import chainer_ref"}, "the mirrors are independent"),
        ({"parity_tests/a.py": "import mixfeat_cli"}, "entry point"),
        ({"cifar_runs/report/a.py": "import chainer"}, "imports Chainer"),
        ({"chainer_ref/a.py": "from torch import nn"}, "imports PyTorch"),
    ],
)
def test_lint_imports_rejects_violation(tmp_path, sources, broken_contract):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    script = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    command = [sys.executable, "-c", script, "--no-cache", "--config", ROOT / "pyproject.toml"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert f"{broken_contract} BROKEN" in " ".join(process.stdout.split())


def test_no_import_cycle_passes_through_package_init():
    """import-linter's acyclic-siblings contract does not count a package's __init__.py as a sibling."""
    import grimp  # only the environments that run import-linter have it

    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    for package in filter(graph.find_children, graph.modules):
        for importer in graph.find_modules_that_directly_import(package) - {package}:
            assert graph.find_shortest_chain(package, importer) is None


def test_cifar_runs_has_no_top_level_module_but_cli():
    assert {path.name for path in (ROOT / "cifar_runs").glob("*.py")} == {"__init__.py", "cli.py"}


def test_help_imports_no_heavy_library():
    script = "import sys, mixfeat_cli; mixfeat_cli.app(['--help'], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "mixfeat_cli" in modules
    assert not {"torch", "chainer", "numpy", "scipy", "matplotlib", "hypothesis", "distributed"} & set(modules)
