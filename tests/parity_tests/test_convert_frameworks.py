"""`convert` and `--weights` between PyTorch and Flax, and within PyTorch, checked by each framework's own loader."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from parity_tests import CouldNotCheck, ParityError, verify_model
from parity_tests.convert import ConversionError, convert_checkpoint

pytest.importorskip("flax")

from flax import linen, serialization

INPUT_SHAPE = (2, 4, 3)


def build_torch_model():
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(48, 3))


class FlaxModel(linen.Module):
    slope: float = 0.0

    @linen.compact
    def __call__(self, x):
        x = linen.leaky_relu(linen.Conv(4, (3, 3))(x), self.slope)
        return linen.Dense(3)(x.reshape(len(x), -1))


@pytest.fixture
def torch_path(tmp_path):
    torch.manual_seed(0)
    torch.save(build_torch_model().state_dict(), tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.fixture
def models():
    return {"torch_model": build_torch_model, "flax_model": FlaxModel, "input_shape": INPUT_SHAPE}


def test_converted_flax_file_gives_equal_outputs_and_converts_back(torch_path, models):
    flax_path, restored_path = torch_path.with_suffix(".msgpack"), torch_path.with_suffix(".safetensors")
    convert_checkpoint(torch_path, flax_path, **models)
    model, x = build_torch_model(), torch.randn(2, *INPUT_SHAPE)
    model.load_state_dict(torch.load(torch_path))
    actual = FlaxModel().apply(serialization.msgpack_restore(flax_path.read_bytes()), x.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(actual, model(x).detach(), atol=1e-5)

    convert_checkpoint(torch_path, flax_path, **models)  # equal bytes are accepted
    convert_checkpoint(flax_path, restored_path, **models)
    torch.testing.assert_close(load_file(restored_path), dict(model.state_dict()), rtol=0, atol=0)


def test_weights_with_unpermuted_dense_columns_differ(torch_path, models):
    flax_path = torch_path.with_suffix(".msgpack")
    convert_checkpoint(torch_path, flax_path, **models)
    assert verify_model(**models, weights=torch_path, flax_weights=flax_path).verdict == "agrees"
    variables = serialization.msgpack_restore(flax_path.read_bytes())
    variables["params"]["Dense_0"]["kernel"] = torch.load(torch_path)["3.weight"].numpy().T
    flax_path.write_bytes(serialization.msgpack_serialize(variables))
    with pytest.raises(ParityError, match="checkpoints"):
        verify_model(**models, torch_weights=torch_path, flax_weights=flax_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.msgpack", {"flax_model": FlaxModel(0.2)}, "give different outputs"),
        ("out.npz", {}, r"must be \.safetensors, \.pt, \.pth for PyTorch, or \.msgpack for Flax"),
        ("out.safetensors", {}, "cannot be read as a msgpack file"),
        ("out.safetensors", {"prefix": "ema"}, "--prefix applies to files of Chainer and PyTorch"),
        ("out.msgpack", {"optimizer_state": "state.pt"}, "only between Chainer and PyTorch"),
        ("out.msgpack", {"flax_model": lambda: (FlaxModel(), object())}, "Flax optimiser's state can be neither"),
        (
            "out.msgpack",
            {"torch_model": lambda: (model := build_torch_model(), torch.optim.SGD(model.parameters()))},
            "only between Chainer and PyTorch",
        ),
    ],
)
def test_refused_conversion_writes_nothing(torch_path, models, name, options, message):
    with pytest.raises((ConversionError, CouldNotCheck), match=message):
        convert_checkpoint(torch_path, torch_path.with_name(name), **models | options)
    assert list(torch_path.parent.iterdir()) == [torch_path]


def test_conversion_within_torch_renames_the_tensors(torch_path):
    destination = torch_path.with_suffix(".safetensors")
    port = nn.Sequential(build_torch_model())
    convert_checkpoint(torch_path, destination, None, port, INPUT_SHAPE, reference_model=build_torch_model)
    expected = {f"0.{name}": tensor for name, tensor in torch.load(torch_path).items()}
    torch.testing.assert_close(load_file(destination), expected, rtol=0, atol=0)
