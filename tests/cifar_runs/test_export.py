"""`mixfeat export`: the file loads strictly into the unmodified model, and gives the run's logits."""

import importlib.util
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from run_helpers import (
    IMAGES,
    format_flags,
    get_input_error,
    run_successfully,
    train_tiny,
    write_image_directories,
    write_mixed_size_jpegs,
    write_npz,
)

import chainer_ref
import cifar_runs
import torch_port
from cifar_runs.data import load_dataset
from parity_tests.loading.targets import load_target

FIXTURES = Path(__file__).parent
TORCH_CODE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, classes, kernel_size=3):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, kernel_size), nn.BatchNorm2d(4), nn.ReLU())
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, classes)
        self.second.weight = self.first.weight
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)

    def forward(self, x):
        return self.head(self.second(self.first(self.features(x).mean((2, 3))))) * self.scale

class CountingNet(Net):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * (1 + self.steps)

class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return x * self.gain

class TrainingGain(Gain):
    def forward(self, x):
        return x * self.gain if self.training else x
"""
CHAINER_CODE = """
import chainer
import chainer.functions as F
import chainer.links as L

class Net(chainer.Chain):
    def __init__(self, classes):
        super().__init__()
        with self.init_scope():
            self.conv, self.bn, self.head = L.Convolution2D(3, 4, 3), L.BatchNormalization(4), L.Linear(None, classes)

    def forward(self, x):
        return self.head(F.mean(F.relu(self.bn(self.conv(x))), (2, 3)))
"""
# timm imports torchvision, which the tests do not install, only for its data pipeline and one `isinstance` check.
TORCHVISION_STUBS = """
import sys, unittest.mock
for name in ("", ".datasets", ".models", ".models.feature_extraction", ".ops", ".ops.misc", ".transforms",
             ".transforms.functional"):
    sys.modules["torchvision" + name] = unittest.mock.MagicMock()
"""
TIMM_MODEL = """
import timm

def create_resnet(num_classes):
    return timm.create_model("resnet18", num_classes=num_classes)
"""
TIMM_TRAINING = """
import numpy as np
import cifar_runs
from mixfeat_cli import app

for arguments in {commands}:
    assert not app(arguments, standalone_mode=False)
np.save("run_logits.npy", cifar_runs.load_run("run")({paths}))
"""
TIMM_LOADING = """
import json
import numpy as np, safetensors.torch, timm, torch
from PIL import Image

metadata = {{k: json.loads(v) for k, v in safetensors.safe_open("model.safetensors", "pt").metadata().items()
            if k != "sha256"}}
model = timm.create_model("resnet18", num_classes=len(metadata["class_names"]))
model.load_state_dict(safetensors.torch.load_file("model.safetensors"), strict=True)
size, images = metadata["image_size"][0], []
for image in map(Image.open, {paths}):
    image = image.resize([size * side // min(image.size) for side in image.size], Image.Resampling.BICUBIC)
    left, top = (round((side - size) / 2) for side in image.size)
    images.append((np.asarray(image)[top : top + size, left : left + size] / 255 - metadata["mean"]) / metadata["std"])
np.save("timm_logits.npy", model.eval()(torch.tensor(np.array(images)).float().permute(0, 3, 1, 2)).detach().numpy())
assert not {{"cifar_runs", "torch_port", "chainer_ref", "parity_tests"}} & sys.modules.keys()
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_npz("all.npz")
    Path("net.py").write_text(TORCH_CODE)


def train_torch(**options):
    return train_tiny("run", "all.npz", framework="torch", kernels="torch", **options)


def read_metadata(path="model.safetensors"):
    with safetensors.safe_open(path, "numpy") as file:
        return {name: json.loads(value) for name, value in file.metadata().items() if name != "sha256"}


def normalize_by_metadata(images):
    metadata = read_metadata()
    return ((images / 255 - metadata["mean"]) / metadata["std"]).transpose(0, 3, 1, 2).copy()


def assert_same_logits(model, run, images=IMAGES, tolerance=1e-9):
    tensors = safetensors.torch.load_file("model.safetensors")
    assert tensors.keys() == model.state_dict().keys()
    model.double().load_state_dict(tensors, strict=True)
    logits, expected = model.eval()(torch.from_numpy(normalize_by_metadata(images))).detach().numpy(), run(images)
    assert np.abs(logits - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.parametrize("method", ["vanilla", "mixfeat", "mixfeat+mixup", "ncmn1", "net.py:TrainingGain"])
def test_user_model_loads_strictly_without_the_method(method):
    run = train_torch(model="net.py:Net", method=method)
    assert "with no method in it" in run_successfully("export", "run", "model.safetensors")
    assert_same_logits(runpy.run_path("net.py")["Net"](3), run)


@pytest.mark.parametrize(
    ("model", "method"), [("Net", "inner-mixfeat"), ("Net", "net.py:Gain"), ("CountingNet", "vanilla")]
)
def test_user_model_that_gives_other_logits_alone_needs_allow_mismatch(model, method):
    train_torch(model=f"net.py:{model}", method=method)
    assert "--allow-mismatch" in get_input_error("export", "run", "model.safetensors")
    assert not Path("model.safetensors").exists()
    assert "does NOT give" in run_successfully("export", "run", "model.safetensors", "--allow-mismatch")
    assert read_metadata()["matches_without_method"] is False
    runpy.run_path("net.py")[model](3).load_state_dict(safetensors.torch.load_file("model.safetensors"), strict=True)


def test_model_options_and_a_combined_method_export():
    run = train_torch(model="net.py:Net", model_options={"kernel_size": 5}, method="net.py:TrainingGain+mixup")
    run_successfully("export", "run", "model.safetensors")
    assert read_metadata()["settings"]["model_options"] == {"kernel_size": 5}
    assert_same_logits(runpy.run_path("net.py")["Net"](3, kernel_size=5), run)


def test_attaching_inner_mixfeat_again_restores_the_logits():
    run = train_torch(model="net.py:Net", method="inner-mixfeat", alpha=0.5)
    run_successfully("export", "run", "model.safetensors", "--allow-mismatch")
    assert_same_logits(torch_port.attach(runpy.run_path("net.py")["Net"](3), method="inner-mixfeat", alpha=0.5), run)


@pytest.mark.parametrize(
    ("framework", "method", "is_needed"),
    [
        ("torch", "mixfeat", False),
        ("torch", "net.py:TrainingGain", False),
        ("chainer", "mixfeat", False),
        ("chainer", "mixup", False),
        *(("chainer", method, True) for method in ("inner-mixfeat", "shake-shake", "shakedrop", "ncmn0", "ncmn2")),
    ],
)
def test_builtin_model_loads_strictly_in_pytorch(framework, method, is_needed):
    kernels = {"kernels": "torch"} if framework == "torch" else {}
    run = train_tiny("run", "all.npz", framework=framework, method=method, **kernels)
    output = run_successfully("export", "run", "model.safetensors")
    assert (f"build_model('wrn-10-0.25', 3, '{method}'" in output) == is_needed
    assert read_metadata()["matches_without_method"] != is_needed
    model = torch_port.build_model("wrn-10-0.25", 3, method if is_needed else "vanilla")
    assert_same_logits(model, run)


def test_chainer_user_model_loads_with_chainer_deserializer():
    import chainer

    Path("chain.py").write_text(CHAINER_CODE)
    run = train_tiny("run", "all.npz", model="chain.py:Net", method="mixfeat", precision="fp32")
    run_successfully("export", "run", "model.safetensors")
    model = runpy.run_path("chain.py")["Net"](3)
    chainer.serializers.NpzDeserializer(safetensors.numpy.load_file("model.safetensors"), strict=True).load(model)
    assert chainer_ref.sites(model) == {}
    with chainer.using_config("train", False):
        logits = model(normalize_by_metadata(IMAGES).astype("float32")).array
    np.testing.assert_allclose(logits, run(IMAGES), atol=1e-5)


def test_metadata_has_class_names_normalization_and_image_size():
    names = ['"a", b', "Käse", "猫"]
    train_tiny("run", write_image_directories("images", names), image_size=12, normalization="imagenet")
    shutil.rmtree("images")
    run_successfully("export", "run", "model.safetensors")
    metadata = read_metadata()
    assert (metadata["class_names"], metadata["image_size"], metadata["resize"]) == (names, [12, 12], True)
    assert metadata["mean"] + metadata["std"] == pytest.approx([0.485, 0.456, 0.406, 0.229, 0.224, 0.225])


def test_existing_file_is_accepted_only_if_identical():
    train_tiny("run", "all.npz")
    assert "no class names" in run_successfully("export", "run", "model.safetensors")
    run_successfully("export", "run", "model.safetensors")
    checkpoint = Path("run/checkpoint.safetensors")
    content = checkpoint.read_bytes()
    assert "exists with other content" in get_input_error("export", "run", checkpoint)
    assert checkpoint.read_bytes() == content
    for destination in ("model.pt", "missing/model.safetensors"):
        assert "must be a .safetensors file in an existing directory" in get_input_error("export", "run", destination)
    assert "not a run directory" in get_input_error("export", "missing", "other.safetensors")


def test_failed_write_leaves_no_file(monkeypatch):
    train_tiny("run", "all.npz")
    Path("exports").mkdir()

    def raise_on_sync(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", raise_on_sync)
    assert "No space left" in get_input_error("export", "run", "exports/model.safetensors")
    assert list(Path("exports").iterdir()) == []


def test_convert_names_export_for_a_run_with_a_user_model(mixfeat_command):
    train_torch(model="net.py:Net")
    for options in ([], ["--torch", "net.py:Net"]):
        assert (
            "mixfeat export RUN" in mixfeat_command("convert", "run/checkpoint.safetensors", "out.pt", *options).output
        )


def test_moved_model_file_is_given_with_the_model_option():
    run = train_torch(model="net.py:Net", method="mixfeat")
    Path("moved").mkdir()
    Path("net.py").rename("moved/net.py")
    assert "--model" in get_input_error("export", "run", "model.safetensors")
    run_successfully("export", "run", "model.safetensors", "--model", "moved/net.py:Net")
    assert_same_logits(runpy.run_path("moved/net.py")["Net"](3), run)


@pytest.mark.parametrize(
    ("fixture", "run_path", "data"),
    [
        ("format1_commands", "runs/torch/custom-wrn-10-0.25-mixfeat-seed3-08b86246d2", "images.npz"),
        ("format1_release_0_2", "runs/interrupted", "data"),
    ],
)
def test_run_of_an_earlier_release_exports(fixture, run_path, data):
    shutil.copytree(FIXTURES / fixture, ".", dirs_exist_ok=True)
    assert "(unfinished)" in run_successfully("export", run_path, "model.safetensors", "--data", data)
    run, dataset = cifar_runs.load_run(run_path, data=data), load_dataset("custom", data)
    metadata = read_metadata()
    assert metadata["class_names"] == (dataset.class_names and list(dataset.class_names))
    assert metadata["image_size"] == list(dataset.test_images.shape[1:3])
    model = torch_port.build_model("wrn-10-0.25", run.classes, "vanilla")
    assert_same_logits(model, run, dataset.test_images, tolerance=1e-5)


def test_user_model_of_release_0_2_exports():
    shutil.copytree(FIXTURES / "release_0_2_0_user_code", ".", dirs_exist_ok=True)
    run_path, target = "runs/torch/custom-conv_classifier-mixfeat-seed0-2865690272", "models/net.py:conv_classifier"
    run_successfully("export", run_path, "model.safetensors", "--model", target)
    run = cifar_runs.load_run(run_path, model=target)
    model = load_target(target).value(run.classes)
    assert_same_logits(model, run, load_dataset("custom", "images.npz").test_images)


@pytest.mark.full
def test_timm_resnet18_loads_in_a_process_without_this_package():
    if importlib.util.find_spec("timm") is None:
        pytest.skip("needs `pip install --no-deps timm`")
    paths = write_mixed_size_jpegs(Path("photos"))
    Path("resnet.py").write_text(TIMM_MODEL)
    flags = format_flags({"model": "resnet.py:create_resnet", "dataset": "custom", "data": "photos", "out": "run"})
    flags += format_flags({"image_size": 32, "normalization": "imagenet", "epochs": 1, "batch_size": 6, "lr": 0.001})
    commands = [["train", *map(str, flags), "--device", "cpu"], ["export", "run", "model.safetensors"]]
    for code in (TIMM_TRAINING.format(commands=commands, paths=paths), TIMM_LOADING.format(paths=paths)):
        subprocess.run([sys.executable, "-c", TORCHVISION_STUBS + code], check=True, timeout=300)
    expected = np.load("run_logits.npy")
    assert len(np.unique(expected[:, 0])) == len(paths)
    np.testing.assert_allclose(np.load("timm_logits.npy"), expected, atol=1e-4 * np.abs(expected).max())
