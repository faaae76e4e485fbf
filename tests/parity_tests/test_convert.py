import io
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from model_ports import Net
from safetensors.numpy import save_file
from safetensors.torch import load_file

import torch_port
from cifar_runs.storage import checkpoints
from parity_tests.checkpoints.writers import write_checkpoints
from parity_tests.convert import ConversionError, convert_checkpoint

chainer = pytest.importorskip("chainer")
from model_pairs import SHAPE, ParallelLinears, ParallelLinearsPort, Port, Reference  # noqa: E402

import chainer_ref  # noqa: E402

IMAGES = np.random.default_rng(0).standard_normal((4, 3, 7, 7)).astype(np.float32)


def perturb_state(model, x=IMAGES):
    """Move every running statistic and parameter away from its initial value."""
    for _ in range(30):
        model(x)
    for parameter in model.params():
        parameter.array += np.random.default_rng(parameter.size).normal(0, 0.05, parameter.shape).astype(np.float32)
    return model


def compute_logits(model, x=IMAGES):
    if isinstance(model, torch.nn.Module):
        return model.eval()(torch.from_numpy(x)).detach().numpy()
    with chainer.using_config("train", False):
        return model(x).array


def load_weights(model, path):
    if path.suffix == ".npz":
        chainer.serializers.load_npz(str(path), model)
    else:
        model.load_state_dict(torch.load(path, weights_only=True) if path.suffix == ".pt" else load_file(path))
    return model


def assert_npz_equal(expected_path, actual_path):
    with np.load(expected_path) as expected, np.load(actual_path) as actual:
        assert sorted(expected) == sorted(actual)
        for name in expected:
            assert np.array_equal(expected[name], actual[name]) and expected[name].dtype == actual[name].dtype


@pytest.fixture(scope="module")
def builtin_model():
    return perturb_state(chainer_ref.build_model("resnet8"))


@pytest.fixture
def npz_path(tmp_path, builtin_model):
    chainer.serializers.save_npz(str(tmp_path / "model.npz"), builtin_model)
    return tmp_path / "model.npz"


@pytest.mark.parametrize(
    ("name", "method", "suffix"),
    [("resnet8", "mixfeat", ".pt"), ("wrn-10-1", "ncmn2", ".safetensors"), ("densenet7", "vanilla", ".safetensors")],
)
def test_builtin_model_round_trips(tmp_path, name, method, suffix):
    model, converted_path = perturb_state(chainer_ref.build_model(name, method=method)), tmp_path / f"converted{suffix}"
    chainer.serializers.save_npz(str(tmp_path / "model.npz"), model)
    convert_checkpoint(tmp_path / "model.npz", converted_path)
    port = load_weights(torch_port.build_model(name, method=method), converted_path)
    np.testing.assert_allclose(compute_logits(port), compute_logits(model), rtol=1e-3, atol=1e-4)
    convert_checkpoint(converted_path, tmp_path / "round_trip.npz", torch_model=name, method=method)
    assert_npz_equal(tmp_path / "model.npz", tmp_path / "round_trip.npz")


@pytest.mark.parametrize("environment", ["default", pytest.param("7.8.1", marks=pytest.mark.chainer7)])
def test_user_model_round_trips(tmp_path, environment):
    model = perturb_state(Reference())
    chainer.serializers.save_npz(str(tmp_path / "model.npz"), model)
    convert_checkpoint(tmp_path / "model.npz", tmp_path / "converted.pt", Reference, Port, SHAPE)
    np.testing.assert_allclose(
        compute_logits(load_weights(Port(), tmp_path / "converted.pt")), compute_logits(model), rtol=1e-3, atol=1e-4
    )
    convert_checkpoint(tmp_path / "converted.pt", tmp_path / "round_trip.npz", Reference, Port, SHAPE)
    assert_npz_equal(tmp_path / "model.npz", tmp_path / "round_trip.npz")


def test_trainer_snapshot_yields_its_predictor(tmp_path, mixfeat_command):
    classifier = chainer.links.Classifier(chainer_ref.build_model("resnet8"))
    optimizer = chainer.optimizers.NesterovAG().setup(classifier)
    batches = chainer.iterators.SerialIterator(chainer.datasets.TupleDataset(IMAGES, np.arange(4, dtype="i")), 4)
    trainer = chainer.training.Trainer(chainer.training.StandardUpdater(batches, optimizer), (2, "iteration"), tmp_path)
    trainer.extend(chainer.training.extensions.snapshot(), trigger=(2, "iteration"))
    trainer.run()
    result = mixfeat_command("convert", tmp_path / "snapshot_iter_2", tmp_path / "model.pt")
    assert "updater/model:main/predictor/" in result.stdout and "weights_only=True" in result.stdout
    actual = torch_port.get_state(load_weights(torch_port.build_model("resnet8"), tmp_path / "model.pt"))
    assert all(
        np.array_equal(actual[name], array) for name, array in chainer_ref.get_state(classifier.predictor).items()
    )


def test_run_directory_converts_to_builtin_and_user_models(tmp_path, builtin_model):
    state = chainer_ref.get_state(builtin_model)
    save_file(state | {"stem.conv.weight/v": state["stem.conv.weight"]}, tmp_path / "checkpoint.safetensors")
    convert_checkpoint(tmp_path, tmp_path / "model.npz")
    assert np.array_equal(
        compute_logits(load_weights(chainer_ref.build_model("resnet8"), tmp_path / "model.npz")),
        compute_logits(builtin_model),
    )
    convert_checkpoint(tmp_path, tmp_path / "user_model.pt", "resnet8", Net, (3, 7, 7))
    np.testing.assert_allclose(
        compute_logits(load_weights(Net(), tmp_path / "user_model.pt")),
        compute_logits(builtin_model),
        rtol=1e-3,
        atol=1e-4,
    )


def test_prefix_selects_one_of_two_bfloat16_models(tmp_path):
    state = torch_port.build_model("resnet8").bfloat16().state_dict()
    wrapped = {f"module.{name}": tensor for name, tensor in state.items()}
    torch.save({"epoch": 3, "net": wrapped, "average": dict(state)}, tmp_path / "last.pth")
    with pytest.raises(ConversionError, match=r"'average\.', 'net\.module\.'.*--prefix"):
        convert_checkpoint(tmp_path / "last.pth", tmp_path / "model.npz")
    convert_checkpoint(tmp_path / "last.pth", tmp_path / "model.npz", prefix="net.module")
    assert np.array_equal(np.load(tmp_path / "model.npz")["head/fc/W"], state["head.fc.weight"].float())


def test_builtin_model_converts_without_either_framework(npz_path):
    script = (
        "import sys; sys.modules['chainer'] = sys.modules['torch'] = None\n"
        "from parity_tests.convert import convert_checkpoint; convert_checkpoint(*sys.argv[1:])"
    )
    subprocess.run([sys.executable, "-c", script, npz_path, npz_path.with_suffix(".safetensors")], check=True)
    assert "head.fc.bias" in load_file(npz_path.with_suffix(".safetensors"))


def test_incorrect_pairing_is_refused(tmp_path):
    chainer.serializers.save_npz(str(tmp_path / "parallel.npz"), ParallelLinears())
    arguments = tmp_path / "parallel.npz", tmp_path / "parallel.pt", ParallelLinears, ParallelLinearsPort, (6,)
    with pytest.raises(ConversionError, match="give both models"):
        convert_checkpoint(*arguments[:2])
    with pytest.raises(ConversionError, match="different outputs"):
        convert_checkpoint(*arguments, pairs={"left": "v"})
    convert_checkpoint(*arguments, pairs={"left": "v"}, check=False)
    assert np.array_equal(torch.load(arguments[1], weights_only=True)["v.weight"], np.load(arguments[0])["left/W"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--torch", "resnet14"], "lacks the model's"),
        (["--torch", "resnet8", "--classes", "100"], "has shape (10, 64) in the source"),
        (["--torch", "net.py:Net"], "Give both models"),
    ],
)
def test_mismatched_model_is_refused(npz_path, mixfeat_command, options, message):
    result = mixfeat_command("convert", npz_path, npz_path.with_suffix(".pt"), *options)
    assert result.exit_code == 2 and message in result.stderr
    assert not npz_path.with_suffix(".pt").exists()


def test_existing_destination_is_not_overwritten(npz_path):
    original_bytes = npz_path.read_bytes()
    with pytest.raises(ConversionError, match="never overwritten"):
        convert_checkpoint(npz_path, npz_path)
    with pytest.raises(ConversionError, match="never overwritten"):
        write_checkpoints({npz_path.with_name("first.npz"): {}, npz_path: {}})
    assert npz_path.read_bytes() == original_bytes and not npz_path.with_name("first.npz").exists()


def test_pickled_objects_are_not_loaded(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    with pytest.raises(ConversionError, match=r"Save model\.state_dict"):
        convert_checkpoint(tmp_path / "module.pt", tmp_path / "model.npz")
    np.savez(tmp_path / "objects.npz", **{"stem/conv/W": np.array(None)})
    with pytest.raises(ConversionError, match="not numbers"):
        convert_checkpoint(tmp_path / "objects.npz", tmp_path / "model.pt")


@pytest.mark.parametrize("suffix", [".npz", ".pt", ".safetensors"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_file_is_refused(npz_path, suffix, kept_fraction):
    path = npz_path.with_name(f"truncated{suffix}")
    convert_checkpoint(npz_path, path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    with pytest.raises(ConversionError, match="truncated" if kept_fraction else "is not an npz"):
        convert_checkpoint(path, npz_path.with_name("out.npz"))


def test_sizes_are_checked_before_allocation(tmp_path: Path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    with zipfile.ZipFile(tmp_path / "oversized.npz", "w") as archive:
        archive.writestr("stem/conv/W.npy", header.getvalue())
    with pytest.raises(ConversionError, match="exceeds its stored data"):
        convert_checkpoint(tmp_path / "oversized.npz", tmp_path / "model.pt")
    torch.save({"stem.conv.weight": torch.zeros(1).expand(2**40)}, tmp_path / "view.pt")
    with pytest.raises(ConversionError, match="over the limit"):
        convert_checkpoint(tmp_path / "view.pt", tmp_path / "model.npz")


def test_output_check_uses_the_converted_weights(tmp_path):
    """PyTorch's default eps is negligible for typical variances, but not for a channel with a small one."""
    model = chainer.Sequential(chainer.links.BatchNormalization(3), chainer.links.Linear(3, 2))
    arguments = model, torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2)), (3,)
    for name, variances in (("typical", [1, 2, 3]), ("small", [1, 1, 1e-5])):
        model[0].avg_var[...] = variances
        chainer.serializers.save_npz(str(tmp_path / f"{name}.npz"), model)
    assert "BatchNorm eps" in convert_checkpoint(tmp_path / "typical.npz", tmp_path / "typical.pt", *arguments)[1]
    with pytest.raises(ConversionError, match="BatchNorm eps is 1e-5"):
        convert_checkpoint(tmp_path / "small.npz", tmp_path / "small.pt", *arguments)
    assert not (tmp_path / "small.pt").exists()


def test_compile_prefix_is_stripped_from_submodules(tmp_path, builtin_model):
    state = {
        name.replace("stage2.", "stage2._orig_mod."): torch.tensor(array)
        for name, array in chainer_ref.get_state(builtin_model).items()
    }
    torch.save(state, tmp_path / "compiled.pt")
    convert_checkpoint(tmp_path / "compiled.pt", tmp_path / "model.npz")
    assert np.array_equal(
        compute_logits(load_weights(chainer_ref.build_model("resnet8"), tmp_path / "model.npz")),
        compute_logits(builtin_model),
    )


def test_hdf5_source_converts_like_npz(tmp_path, npz_path, builtin_model):
    chainer.serializers.save_hdf5(str(tmp_path / "model.h5"), builtin_model)
    convert_checkpoint(tmp_path / "model.h5", tmp_path / "from_hdf5.npz")
    assert_npz_equal(npz_path, tmp_path / "from_hdf5.npz")


def test_run_checksum_is_verified(tmp_path, builtin_model):
    content = bytearray(checkpoints.encode_checkpoint(chainer_ref.get_state(builtin_model), {"epoch": "1"}))
    (tmp_path / "checkpoint.safetensors").write_bytes(content)
    convert_checkpoint(tmp_path, tmp_path / "intact.npz")
    content[-1] ^= 1
    (tmp_path / "checkpoint.safetensors").write_bytes(content)
    with pytest.raises(ConversionError, match="checksum"):
        convert_checkpoint(tmp_path, tmp_path / "damaged.npz")
