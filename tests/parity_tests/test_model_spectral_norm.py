"""PyTorch's stock reparametrisations against Chainer links that normalise their weights as SNGAN does."""

import numpy as np
import pytest
import torch
from generated_pairs import F, L, chainer
from small_pairs import build_port, build_reference, get_first_failure
from torch import nn
from torch.nn.utils import parametrizations

from parity_tests import ParityError, verify_model, verify_training
from parity_tests.convert import convert_checkpoint

SHAPE = (2, 4, 4)


class SpectralConvolution(L.Convolution2D):
    """It makes one power iteration in each call, and stores u in training."""

    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 3)
        self.add_persistent("u", np.random.normal(size=(1, out_channels)).astype("f"))

    def __call__(self, x):
        matrix = self.W.reshape(len(self.W), -1)
        v = self.u @ matrix.array
        v /= np.linalg.norm(v)
        u = v @ matrix.array.T
        u /= np.linalg.norm(u)
        if chainer.config.train:
            self.u = u
        sigma = F.sum(F.linear(v, matrix) * u)
        return F.convolution_2d(x, self.W / F.broadcast_to(sigma, self.W.shape), self.b)


def create_reference():
    links = {"first": SpectralConvolution(2, 5), "last": L.Linear(20, 1)}
    return build_reference(lambda m, x: F.mean(m.last(F.tanh(m.first(x))) ** 2), **links)


def create_port(normalize, slope=1.0):
    modules = {"a": normalize(nn.Conv2d(2, 5, 3)), "b": nn.Linear(20, 1)}
    return build_port(lambda m, x: (m.b((slope * m.a(x)).tanh().flatten(1)) ** 2).mean(), **modules)


def verify_steps(normalize):
    def create_torch_setup():
        model = create_port(normalize)
        return model, torch.optim.SGD(model.parameters(), 0.01)

    return verify_training(
        lambda: (create_reference(), chainer.optimizers.SGD(0.01)), create_torch_setup, SHAPE, steps=3
    )


def test_spectral_norm_hook_agrees_in_training():
    assert verify_steps(nn.utils.spectral_norm).verdict == "agrees"
    with pytest.raises(ParityError):
        verify_steps(lambda module: nn.utils.spectral_norm(module, n_power_iterations=2))


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_stock_spectral_norm_differs_in_its_power_iteration(normalize):
    failure = get_first_failure(create_reference, lambda: create_port(normalize), SHAPE)
    assert failure.name == "first ↔ a"
    assert "another step of the power iteration" in failure.cause


def test_missing_spectral_norm_differs_at_its_layer():
    failure = get_first_failure(create_reference, lambda: create_port(lambda module: module), SHAPE)
    assert failure.name == "first ↔ a"
    assert "power iteration" not in (failure.cause or "")


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_converted_spectral_norm_gives_the_reference_output(normalize, tmp_path):
    reference, port = create_reference(), create_port(normalize).eval()
    chainer.serializers.save_npz(tmp_path / "source.npz", reference)
    models = {"chainer_model": create_reference, "torch_model": lambda: create_port(normalize), "input_shape": SHAPE}
    convert_checkpoint(tmp_path / "source.npz", tmp_path / "port.pt", **models)
    port.load_state_dict(torch.load(tmp_path / "port.pt"))
    x = np.random.default_rng(0).standard_normal((3, *SHAPE), np.float32)
    with chainer.using_config("train", False):
        np.testing.assert_allclose(port(torch.from_numpy(x)).item(), reference(x).array, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
@pytest.mark.parametrize("normalize", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_stock_weight_norm_agrees_on_the_same_axis(normalize):
    def run_reference(model, x):
        layer = model.layer
        return F.linear(x, F.normalize(layer.W, eps=0) * F.broadcast_to(layer.g[:, None], layer.W.shape), layer.b)

    link = L.Linear(3, 3)
    with link.init_scope():
        link.g = chainer.Parameter(1.0, (3,))
    reference = build_reference(run_reference, layer=link)
    assert verify_model(reference, normalize(nn.Linear(3, 3)), (3,)).verdict == "agrees"
    get_first_failure(reference, normalize(nn.Linear(3, 3), dim=1), (3,))


class SpectralDeconvolution(L.Deconvolution2D):
    """Its channel counts are equal, and u runs along the second axis of W."""

    def __init__(self):
        super().__init__(3, 3, 2)
        self.add_persistent("u", np.random.normal(size=3).astype("f"))

    def __call__(self, x):
        matrix = self.W.array.swapaxes(0, 1).reshape(3, -1)
        v = self.u @ matrix
        sigma = np.linalg.norm(matrix @ v) / np.linalg.norm(v)
        return F.deconvolution_2d(x, self.W / float(sigma), self.b)


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_converted_square_transposed_convolution_gives_the_reference_output(normalize, tmp_path):
    reference, port = SpectralDeconvolution(), normalize(nn.ConvTranspose2d(3, 3, 2)).eval()
    chainer.serializers.save_npz(tmp_path / "source.npz", reference)
    models = SpectralDeconvolution, lambda: normalize(nn.ConvTranspose2d(3, 3, 2))
    convert_checkpoint(tmp_path / "source.npz", tmp_path / "port.pt", *models, (3, 2, 2))
    port.load_state_dict(torch.load(tmp_path / "port.pt"))
    x = np.random.default_rng(0).standard_normal((2, 3, 2, 2), np.float32)
    np.testing.assert_allclose(port(torch.from_numpy(x)).detach(), reference(x).array, atol=1e-5)
