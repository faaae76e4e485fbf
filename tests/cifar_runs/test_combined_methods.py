"""A method is combined with mixup or a subclass of Mixup, and each setting and option goes to one of the two parts."""

import json
import re
import shutil
from pathlib import Path

import pytest
from sweep_helpers import run_mixfeat, write_experiment_file
from user_files import create_train_function, get_untimed_log

import cifar_runs
from cifar_runs.backends.shared.networks import build_network
from cifar_runs.backends.torch import adapter
from cifar_runs.common.errors import InputError
from cifar_runs.experiments import load_experiment
from cifar_runs.experiments.plan import Selection, plan_cells
from cifar_runs.training.options import resolve_settings
from torch_port import METHODS, Mixup, random_layers

pytestmark = pytest.mark.usefixtures("train")
both_frameworks = pytest.mark.parametrize("framework", ["torch", "chainer"])

EXAMPLES = Path(__file__).parents[2] / "examples"
PARTS_SOURCE = """
import torch_port
from torch import nn

class Cut(nn.Identity):
    def __init__(self, sigma=0.1, alpha=0.2, p=0.3):
        super().__init__()
        self.values = sigma, alpha, p

class Blend(torch_port.Mixup):
    def __init__(self, alpha=0.4, sigma=0.5, p=0.6, size=7):
        super().__init__(alpha)
        self.values = sigma, alpha, p, size
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts.py").write_text(PARTS_SOURCE)
    return create_train_function(tmp_path)


def build_combination(**options):
    return build_network(adapter, resolve_settings(model="resnet8", **options), 3, (8, 8), "cpu")


@both_frameworks
def test_copies_of_both_parts_train_as_built_in_combination(train, framework):
    package = {"torch": "torch_port", "chainer": "chainer_ref"}[framework]
    Path("blend.py").write_text(f"import {package}\nclass Blend({package}.Mixup): pass")
    options = {"framework": framework, "sigma": 0.3, "alpha": 0.5, "precision": "fp64", "epochs": 1}
    (expected,) = train(method="mixfeat+mixup", **options).log
    for method in (f"my_{framework}.py:Copy+mixup", "mixfeat+blend.py:Blend", f"my_{framework}.py:Copy+blend.py:Blend"):
        (record,) = train(method=method, **options).log
        assert record["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-9)


@both_frameworks
def test_three_user_files_are_trained_evaluated_and_found_again(train, framework):
    shutil.copy(EXAMPLES / {"torch": "cutmix.py", "chainer": "cutmix_chainer.py"}[framework], "cutmix.py")
    shutil.copy(f"my_{framework}.py", "net.py")
    run = train(framework=framework, model="net.py:Net", method=f"my_{framework}.py:Noise+cutmix.py:CutMix")
    assert run.path.name.startswith("custom-Net-Noise+CutMix-seed0-")
    assert json.loads(run_mixfeat("evaluate", run.path, "--json").stdout)["test_loss"] == run.log[-1]["test_loss"]

    Path("cutmix.py").write_text(Path("cutmix.py").read_text() + "# edited\n")
    with pytest.raises(InputError, match="its mixup's file differs"):
        train(framework=framework, model="net.py:Net", method=run.settings.method, out=run.path)
    with pytest.raises(InputError, match=r"The mixup of .* is cutmix\.py:CutMix") as error:
        cifar_runs.load_run(run.path)
    copy_target = re.search(r"give --method (.*)", str(error.value))[1]
    assert get_untimed_log(cifar_runs.load_run(run.path, method=copy_target)) == get_untimed_log(run)


@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if not method.mixup])
def test_built_in_method_keeps_its_layers_and_defaults_beside_mixup(name):
    alone, combined = (resolve_settings(model="wrn-22-7.5", method=method) for method in (name, f"{name}+mixup"))
    assert (combined.sigma, combined.lr, combined.location, combined.alpha) == (
        alone.sigma,
        alone.lr,
        alone.location,
        1,
    )

    def describe_layers(method):
        network = build_network(adapter, resolve_settings(model="resnet14", method=method), 3, (8, 8), "cpu")
        return {
            key: (type(layer), getattr(layer, "sigma", None), getattr(layer, "alpha", None))
            for key, layer in random_layers(network).items()
        }

    assert describe_layers(f"{name}+mixup") == describe_layers(name) | {"mixup": (Mixup, None, 1)}


@pytest.mark.parametrize("method", ["ncmn1+mixup", "inner-mixfeat+manifold-mixup", "shakedrop+mixup"])
def test_built_in_combination_trains_alike_in_both_frameworks(train, method):
    runs = [train(framework=name, method=method, precision="fp64", epochs=1) for name in ("torch", "chainer")]
    assert runs[0].log[0]["train_loss"] == pytest.approx(runs[1].log[0]["train_loss"], rel=1e-8)


@pytest.mark.parametrize(
    ("options", "cut_values", "blend_values"),
    [
        ({}, (0.1, 0.2, 0.3), (0.5, 0.4, 0.6, 7)),
        ({"sigma": 1, "alpha": 2}, (1, 0.2, 0.3), (0.5, 2, 0.6, 7)),
        ({"method_options": ["p=3", "size=4", "alpha=5"]}, (0.1, 5, 3), (0.5, 0.4, 0.6, 4)),
        ({"method_options": {"mixup": {"p": 3, "sigma": 4, "alpha": 5}}}, (0.1, 0.2, 0.3), (4, 5, 3, 7)),
    ],
)
def test_each_value_goes_to_its_part(options, cut_values, blend_values):
    network = build_combination(method="parts.py:Cut+parts.py:Blend", **options)
    assert {layer.values for layer in network.modules() if type(layer).__name__ == "Cut"} == {cut_values}
    assert network.mixup.values == blend_values


def test_alpha_of_built_in_first_part_is_an_option():
    layers = random_layers(build_combination(method="inner-mixfeat+mixup", alpha=0.5, method_options={"alpha": 0.25}))
    assert layers.pop("mixup").alpha == 0.5 and {layer.alpha for layer in layers.values()} == {0.25}


@pytest.mark.parametrize(
    ("name", "canonical_name"),
    [
        ("Mixup + MixFeat", "mixfeat+mixup"),
        ("mixfeat-mixup", "mixfeat+mixup"),
        ("mixup+./parts.py:Cut", "parts.py:Cut+mixup"),
        ("parts.py:Blend+NCMN-1", "ncmn1+parts.py:Blend"),
        ("parts.py:Blend+parts.py:Cut", "parts.py:Cut+parts.py:Blend"),
        ("vanilla+parts.py:Blend", "parts.py:Blend"),
    ],
)
def test_spellings_of_a_combination_are_one_run(name, canonical_name):
    settings = resolve_settings(method=name)
    assert settings.method == canonical_name and settings == resolve_settings(method=canonical_name)


def test_plus_in_a_path_is_not_a_separator():
    Path("c++").mkdir()
    shutil.copy("parts.py", "c++/a+b.py")
    shutil.copy("parts.py", "mixfeat+b.py")
    for name, parts in {
        "mixfeat+b.py:Blend": ["mixfeat+b.py:Blend"],
        "c++/a+b.py:Cut+mixup": ["a+b.py:Cut", "mixup"],
        "mixfeat+c++/a+b.py:Blend": ["mixfeat", "a+b.py:Blend"],
    }.items():
        assert resolve_settings(method=name).method_parts == parts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mixfeat+gaussian"}, "cannot be combined"),
        ({"method": "mixup+parts.py:Blend"}, "cannot be combined"),
        ({"method": "mixfeat+mixup+parts.py:Cut"}, "cannot be combined"),
        ({"method": "parts.py:Cut+mixpu"}, "Did you mean 'mixup'"),
        ({"method": "mixfeat+"}, "Unknown method ''"),
        ({"method": "swapout+parts.py:Blend", "sigma": 1}, "has no sigma.*--method-option sigma="),
        ({"method": "swapout+mixup", "model": "densenet40"}, "cannot be used on densenet40"),
        ({"method": "parts.py:Cut+mixup", "method_options": {"mixup.p": 1}}, "has no option 'mixup.p'"),
        ({"method": "mixfeat+parts.py:Blend", "method_options": {"p": 1, "mixup.p": 2}}, "given twice"),
    ],
)
def test_invalid_combination_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        resolve_settings(**options)


def test_experiment_file_resolves_each_part_against_its_directory():
    directory = Path("study")
    directory.mkdir()
    shutil.move("parts.py", directory)
    text = """
[[grid]]
method = ["parts.py:Cut+mixup", "mixfeat+parts.py:Blend", "parts.py:Blend"]
method_options.mixup.p = [0.6, 1]
"""
    experiment = load_experiment(str(write_experiment_file(directory, text)))
    assert [(cell.settings.method, cell.settings.method_options) for cell in plan_cells(experiment, Selection())] == [
        ("parts.py:Cut+mixup", {}),
        ("mixfeat+parts.py:Blend", {}),
        ("mixfeat+parts.py:Blend", {"mixup.p": 1}),
        ("parts.py:Blend", {}),
        ("parts.py:Blend", {"p": 1}),
    ]
    (cell,) = plan_cells(experiment, Selection({"method": ["Mixup+study/parts.py:Cut"]}))
    assert cell.settings.method == "parts.py:Cut+mixup"
