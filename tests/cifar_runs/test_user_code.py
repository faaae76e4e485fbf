"""A user's own model and method in training and in sweeps."""

import hashlib
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from inline_worker import install_in_process_worker
from sweep_helpers import read_report_csv, run_mixfeat, write_experiment_file
from user_files import TORCH_SOURCE, create_train_function, get_untimed_log

import cifar_runs
import torch_port
from cifar_runs.backends import load_backend
from cifar_runs.common.errors import InputError
from cifar_runs.data import load_dataset
from cifar_runs.protocol.batches import Batches
from cifar_runs.storage.run_directory import RunDirectory
from cifar_runs.training.options import resolve_settings
from cifar_runs.user.code import read_code

pytestmark = pytest.mark.usefixtures("train")
EXAMPLES = Path(__file__).parents[2] / "examples"
both_frameworks = pytest.mark.parametrize("framework", ["torch", "chainer"])


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return create_train_function(tmp_path)


def create_trainer(framework="torch", **options):
    settings = resolve_settings(framework, **{"model": "resnet8", "dataset": "custom", "batch_size": 8} | options)
    batches = Batches(settings, load_dataset("custom", Path("tiny0.npz")))
    return load_backend(framework).Trainer(settings, batches, "cpu")


def write_module(source, name="more.py"):
    Path(name).write_text(TORCH_SOURCE + source)
    return name


@both_frameworks
@pytest.mark.parametrize(("model", "method"), [("Net", "mixfeat"), ("Net", "Noise"), ("resnet8", "Noise")])
def test_resumed_run_equals_uninterrupted_run_bitwise(train, monkeypatch, framework, model, method):
    targets = {name: f"my_{framework}.py:{name}" for name in ("Net", "Noise")}
    options = {
        "framework": framework,
        "model": targets.get(model, model),
        "method": targets.get(method, method),
        "epochs": 3,
    }
    uninterrupted = train(**options, out="whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("cifar_runs.training.single_run.format_epoch_record", lambda *_: 1 / 0)
        train(**options, out="parts", quiet=False)
    assert RunDirectory(Path("parts")).read_checkpoint().epoch == 1
    torch.rand(1), np.random.rand(), random.random()
    assert get_untimed_log(train(**options, out="parts")) == get_untimed_log(uninterrupted)
    assert Path("parts/checkpoint.safetensors").read_bytes() == Path("whole/checkpoint.safetensors").read_bytes()
    state = RunDirectory(uninterrupted.path).read_checkpoint().state
    momenta = [array for name, array in state.items() if name.endswith("gain/v")]
    assert all(momenta) and bool(momenta) == (method == "Noise")


@both_frameworks
@pytest.mark.parametrize(("builtin_method", "user_method"), [("mixfeat", "Copy"), ("input-mixfeat", "AT_THE_INPUT")])
@pytest.mark.parametrize("has_user_model", [False, True])
def test_user_subclass_of_builtin_method_gives_same_loss(train, framework, builtin_method, user_method, has_user_model):
    options = {
        "framework": framework,
        "precision": "fp64",
        "model": f"my_{framework}.py:Net" * has_user_model or "resnet8",
    }
    methods = builtin_method, f"my_{framework}.py:{user_method}", "vanilla"
    expected, actual, vanilla = (train(**options, method=method).log[-1]["train_loss"] for method in methods)
    assert actual == pytest.approx(expected, abs=1e-12) and abs(actual - vanilla) > 1e-6


@both_frameworks
def test_user_model_weights_and_dropout_are_independent_of_method(train, framework):
    options = {"framework": framework, "model": f"my_{framework}.py:Net", "precision": "fp64"}
    vanilla = train(**options, method="vanilla").log[-1]["train_loss"]
    assert train(**options, method="mixfeat", sigma=0).log[-1]["train_loss"] == pytest.approx(vanilla, abs=1e-12)
    assert train(**options, method="vanilla", seed=1).log[-1]["train_loss"] != vanilla
    methods = "vanilla", f"my_{framework}.py:Noise"
    vanilla_state, noise_state = (
        create_trainer(framework, model=options["model"], method=method).get_state() for method in methods
    )
    np.testing.assert_equal({name: noise_state[name] for name in vanilla_state}, vanilla_state)


@both_frameworks
@pytest.mark.parametrize("method", ["mixup", "gaussian", "inner-mixfeat", "mn", "ncmn0", "ncmn1"])
def test_builtin_method_changes_loss_of_user_model(train, framework, method):
    options = {"framework": framework, "model": f"my_{framework}.py:Net", "epochs": 1}
    assert (
        train(**options, method=method).log[0]["train_loss"] != train(**options, method="vanilla").log[0]["train_loss"]
    )


@pytest.mark.parametrize(
    ("location", "host", "pre_hook_count"), [(1, "norm", 1), (2, "norm", 0), (3, "conv", 1), (4, "conv", 0)]
)
def test_location_selects_layer_and_hook_in_user_model(location, host, pre_hook_count):
    model = create_trainer(model="my_torch.py:Net", location=location, sigma=0.3).model.stem.model
    assert {name: layer.sigma for name, layer in torch_port.sites(model).items()} == {host: 0.3}
    assert len(getattr(model, host)._forward_pre_hooks) == pre_hook_count


def test_model_without_convolutions_requires_mixfeat_where(train):
    file = write_module(
        """
def mlp(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 5), nn.ReLU(), nn.Linear(5, classes))
def mlp_with_sites(classes):
    model = mlp(classes)
    model.mixfeat_where = nn.ReLU
    return model
"""
    )
    with pytest.raises(InputError, match=r"no convolution.*mixfeat_where"):
        train(model=f"{file}:mlp")
    assert list(torch_port.sites(train(model=f"{file}:mlp_with_sites").model)) == ["2"]


def test_cutmix_example_mixes_labels_by_area_in_both_frameworks(train):
    layer, x = (
        read_code(f"{EXAMPLES}/cutmix.py:CutMix").load_definition()(),
        torch.arange(6.0).reshape(6, 1, 1, 1).expand(6, 3, 8, 8),
    )
    mixing_ratios = set()
    for _ in range(20):
        lam, perm, box = layer.draw(x)
        torch.testing.assert_close(
            layer.perturb(x, lam, perm, box).mean((1, 2, 3)), lam * x[:, 0, 0, 0] + (1 - lam) * perm
        )
        mixing_ratios.add(lam.item())
    assert len(mixing_ratios) > 5
    torch_run = train(method=f"{EXAMPLES}/cutmix.py:CutMix", precision="fp64")
    chainer_run = train(framework="chainer", method=f"{EXAMPLES}/cutmix_chainer.py:CutMix", precision="fp64")
    assert (torch_run.settings.alpha, torch_run.settings.location, torch_run.model.mixup.alpha) == (1.0, None, 1.0)
    assert torch_run.log[-1]["train_loss"] == pytest.approx(chainer_run.log[-1]["train_loss"], abs=1e-10)


def test_user_method_in_fused_network_matches_unfused():
    file = write_module(
        """
class VaryingMixFeat(torch_port.MixFeat):
    count = 0
    def __init__(self):
        VaryingMixFeat.count += 1
        super().__init__(0.05 * (VaryingMixFeat.count % 9))  # each site has a different sigma
class FlatteningRoll(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).roll(1, 1).view_as(x) if self.training and random.random() < 0.5 else x
"""
    )
    for name in ("VaryingMixFeat", "FlatteningRoll"):
        fused = create_trainer(method=f"{file}:{name}", precision="fp64")
        unfused = type(fused)(fused.settings, fused.batches, "cpu", "torch")
        for trainer in (fused, unfused):
            trainer.train_step(0, 0.1)
        assert fused.network is not fused.model and unfused.network is unfused.model
        assert fused.pop_totals() == pytest.approx(unfused.pop_totals(), abs=1e-10)


@pytest.mark.parametrize(
    ("conv", "flatten", "channels_last"),
    [
        ("3, 4, 3", "h.flatten(1)", True),
        ("3, 4, 3", "h.view(len(h), -1)", False),
        ("3, 4, 3", "h.as_strided((len(h), 144), (144, 1))", False),
        ("3, 4, 1, 2", "h.flatten(1)", False),
    ],
)
def test_user_model_is_channels_last_only_if_output_is_unchanged(conv, flatten, channels_last):
    file = write_module(
        f"""
class LayoutProbe(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv, self.fc = nn.Conv2d({conv}), nn.LazyLinear(classes)
    def forward(self, x):
        self.was_contiguous = x.is_contiguous()
        h = self.conv(x)
        return self.fc({flatten})
"""
    )
    trainer = create_trainer(model=f"{file}:LayoutProbe", method="vanilla")
    trainer.train_step(0, 0.1)
    assert trainer.model.stem.model.was_contiguous != channels_last


def test_example_resnet_is_channels_last():
    trainer = create_trainer(model=f"{EXAMPLES}/user_resnet20.py:ResNet20", method="vanilla")
    assert trainer.model.stem.model.blocks[0].conv_a[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_edited_import_gives_new_run_and_report_row(train):
    Path("parts").mkdir()
    Path("parts/width.py").write_text("from . import base\nWIDTH = base.ONE")
    Path("parts/base.py").write_text("ONE = 1")
    file = write_module("from parts.width import WIDTH\nclass Wide(Noise):\n    width = WIDTH")
    first = train(method=f"{file}:Wide")
    Path("parts/base.py").write_text("ONE = 2")
    with pytest.raises(InputError, match="its method's file differs"):
        train(method=f"{file}:Wide", out=first.path)
    second = train(method=f"{file}:Wide")
    assert [run.model.stem.after_conv.width for run in (first, second)] == [1, 2]
    report_output = run_mixfeat("report", "runs").output
    assert [row["n"] for row in read_report_csv(Path("runs"))] == ["1", "1"]
    assert all(run.settings.method_sha256[:12] in report_output for run in (first, second))
    assert resolve_settings(model="my_torch.py:Net").model_sha256 == hashlib.sha256(TORCH_SOURCE.encode()).hexdigest()


def test_pickled_settings_load_code_without_source_files():
    Path("helper.py").write_text("VALUE = 7")
    settings = resolve_settings(method=write_module("from .helper import VALUE\nNoise.value = VALUE") + ":Noise")
    Path("helper.py").write_text("VALUE = 8")
    Path("more.py").unlink()
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).files.method.load_definition().value)"
    assert subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(settings)).strip() == b"7"


def test_file_name_does_not_select_protocol():
    settings = resolve_settings(model=write_module("", "pyramidnet.py") + ":Net")
    assert (settings.lr, settings.batch_size) == (0.05, 128) and settings.name.startswith("cifar10-Net-mixfeat-seed0-")


LAYER_TEMPLATE = "class Bad(nn.Module):\n    def forward(self, x):\n        return {}"
MODEL_TEMPLATE = "class Bad(Net):\n    def forward(self, x):\n        return {}"


@pytest.mark.parametrize(
    ("option", "code", "messages"),
    [
        ("--model absent.py:Net", "", ["There is no file"]),
        ("--model more.py", "", ["not of the form file.py:Name"]),
        ("--model more.py:net", "", ["Did you mean 'Net'"]),
        ("--model more.py:Net", "def broken(:", ["could not be loaded", "def broken(:", "SyntaxError"]),
        ("--model more.py:Net", "import no_such_package", ['more.py", line', "No module named 'no_such_package'"]),
        ("--model more.py:Net", "raise SystemExit(0)", ["could not be loaded", "SystemExit"]),
        ("--model more.py:Net --framework chainer", "", ["must give a chainer.Link"]),
        ("--model more.py:Bad", "Bad = 3", ["must be a class"]),
        ("--model more.py:Bad", "def Bad(classes): return {}['key']", ["in Bad", "KeyError: 'key'"]),
        (
            "--model more.py:Bad",
            MODEL_TEMPLATE.format("super().forward(x)[:, :2]"),
            ["logits of shape (8, 3)", "(8, 2)"],
        ),
        ("--model more.py:Bad", MODEL_TEMPLATE.format("super().forward(x), 1"), ["returned a tuple"]),
        ("--model more.py:Bad", MODEL_TEMPLATE.format("super().forward(x) if self.training else 1 / 0"), ["1 / 0"]),
        ("--model more.py:Net --method shakedrop", "", ["cannot be used on more.py:Net"]),
        ("--model more.py:Net --method manifold-mixup", "", ["cannot be used on more.py:Net"]),
        (
            "--method more.py:Bad",
            LAYER_TEMPLATE.format("x.mean(0)"),
            ["the shape and dtype of its input", "(16, 8, 8)"],
        ),
        ("--method more.py:Bad", LAYER_TEMPLATE.format("x.double()"), ["torch.float64"]),
        ("--method more.py:Bad", LAYER_TEMPLATE.format("None"), ["returned None"]),
        ("--method more.py:Bad", LAYER_TEMPLATE.format("x + self.absent"), ["in forward", "self.absent"]),
        ("--method more.py:Bad", "Bad = Noise()", ["must be a layer's class"]),
        ("--method more.py:Bad", "def Bad(sigma): return Noise(sigma)", ["no default for its sigma"]),
        ("--method more.py:Bad", "def Bad(channels): pass", ["--method-option channels=VALUE"]),
        ("--method more.py:Noise --alpha 1", "", ["has no alpha"]),
        ("--method more.py:Noise --sigma -1", "", ["not negative"]),
        (
            "--method more.py:Bad",
            "class Bad(Copy):\n    def sample(self, *given):\n        a, b, perm = super().sample(*given)\n"
            "        return a, b, perm + 99",
            ["not a permutation"],
        ),
    ],
)
def test_faulty_code_reports_user_traceback_and_creates_no_directory(option, code, messages):
    write_module(code)
    common_arguments = "train --model resnet8 --dataset custom --data tiny0.npz --batch-size 8 --epochs 1"
    result = run_mixfeat(*common_arguments.split(), *option.split())
    assert result.exit_code == 2 and all(message in result.stderr for message in messages), result.output
    assert "cifar_runs" not in result.stderr.partition('more.py", line')[0] and not Path("runs").exists()


def test_experiment_resolves_relative_targets_and_pairs_runs(tmp_path, monkeypatch):
    install_in_process_worker(monkeypatch)
    text = """seeds = 2
[settings]
model = "my_torch.py:Net"
dataset = "custom"
epochs = 1
batch_size = 8
[[grid]]
method = ["vanilla", "mixfeat", "./my_torch.py:Noise"]
sigma = 0.3
[[panel]]
where = { method = "my_torch.py:Noise" }
"""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    result = run_mixfeat("reproduce", write_experiment_file(tmp_path, text), "--data", tmp_path / "tiny0.npz")
    assert result.exit_code == 0, result.output
    rows = [(row["method"], row["sigma"], row["gain_interval"]) for row in read_report_csv(Path("results"))]
    assert rows == [("vanilla", "", ""), ("mixfeat", "0.3", "paired"), ("my_torch.py:Noise", "0.3", "paired")]
    assert Path("results/report/tiny.pdf").read_bytes().startswith(b"%PDF")

    (tmp_path / "my_torch.py").write_text(TORCH_SOURCE.replace("self.steps += 1", "self.steps += oops"))
    result = run_mixfeat("reproduce", tmp_path / "tiny.toml", "--data", tmp_path / "tiny0.npz", "--out", "again")
    assert result.exit_code == 2 and "self.steps += oops" in result.stderr and not Path("again/runs").exists()


def test_python_api_preserves_global_generators_and_raises_input_error(train):
    def draw_numbers():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def seed_generators():
        torch.manual_seed(5), np.random.seed(5), random.seed(5)

    seed_generators()
    expected = draw_numbers()
    seed_generators()
    cifar_runs.load_run(train(model="my_torch.py:Net", epochs=np.int64(1), sigma=np.float32(0.5)).path)
    assert draw_numbers() == expected
    for options, message in (({"epochs": 1.5}, "whole number"), ({"model": torch.nn.Linear}, r"file\.py:Name")):
        with pytest.raises(InputError, match=message):
            train(**options)


def test_unresolvable_annotations_are_accepted():
    name = write_module(
        "def net(classes: Count) -> Module: return Net(classes)\ndef noise(sigma: Real = 0.3): return Noise(sigma)\n"
    )
    assert create_trainer(model=f"{name}:net", method=f"{name}:noise").settings.sigma == 0.3
