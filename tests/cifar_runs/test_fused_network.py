"""A fused network against the model that it was made from."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch

import torch_port
from cifar_runs.backends import load_backend
from cifar_runs.fused.network import fuse_network
from cifar_runs.fused.noise import ParallelNoiseGenerator
from cifar_runs.fused.numba_backend import NumbaBackend
from cifar_runs.protocol.batches import Batches


def build_model_with_random_norms(name, method, **options):
    torch.manual_seed(0)
    model = torch_port.build_model(name, 7, method, **options).double()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def collect_results(model, network, shape):
    x, labels = torch.tensor(np.random.default_rng(1).normal(size=shape)), torch.arange(shape[0]) % 7
    torch_port.set_source(model, np.random.default_rng(0))
    for _ in range(2):
        loss, _ = network.loss(x, labels)
        loss.backward()
    with torch.no_grad():
        results = {"loss": loss.numpy(force=True), "inference": network.eval()(x).numpy()}
    return results | torch_port.get_state(model) | {f"d {k}": g for k, g in torch_port.get_gradients(model).items()}


def assert_fused_matches_unfused(model, shape=(5, 3, 12, 8)):
    fused_model = copy.deepcopy(model)
    expected, actual = (
        collect_results(model, model, shape),
        collect_results(fused_model, fuse_network(fused_model, NumbaBackend()), shape),
    )
    assert list(actual) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=1e-11 * max(1, abs(values).max()), err_msg=name)


@pytest.mark.parametrize("method", torch_port.METHODS)
@pytest.mark.parametrize(("name", "shape"), [("resnet14", (3, 3, 12, 8)), ("wrn-10-1.3", (5, 3, 9, 11))])
def test_every_method_matches_the_unfused_model(name, shape, method):
    assert_fused_matches_unfused(build_model_with_random_norms(name, method), shape)


@pytest.mark.parametrize("method", ["mixfeat", "gaussian", "mn", "ncmn0"])
@pytest.mark.parametrize(
    "name", ["resnet-b11", "densenet10", "densenet-bc16", "pyramidnet11", "cnn-10-1", "wrn-10-0.6x2"]
)
def test_every_family_matches_the_unfused_model(name, method):
    assert_fused_matches_unfused(build_model_with_random_norms(name, method))


@pytest.mark.parametrize("location", [1, 2, 3])
@pytest.mark.parametrize("method", ["mixfeat", "inner-mixfeat", "gaussian"])
@pytest.mark.parametrize("name", ["resnet8", "pyramidnet11"])
def test_every_location_matches_the_unfused_model(name, method, location):
    assert_fused_matches_unfused(build_model_with_random_norms(name, method, location=location))


def test_batch_size_one_matches_the_unfused_model():
    assert_fused_matches_unfused(build_model_with_random_norms("resnet8", "mixfeat"), (1, 3, 8, 8))


class Doubled(torch_port.BatchNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class Squared(torch_port.MixFeat):
    def forward(self, x):
        return super().forward(x) ** 2


def test_unsupported_layers_run_through_pytorch():
    model = build_model_with_random_norms("resnet8", "mixfeat")
    model.stage1[0].branch.bn2 = Doubled(16).double()
    model.stage1[0].branch.after_conv2 = Squared()
    model.stage2[0].branch.conv2 = torch_port.Conv(32, 32, 5).double()
    model.stage3[0].branch.relu2 = torch.nn.SiLU()
    model.stage3[0].branch.conv2.register_forward_hook(lambda layer, inputs, y: y + 1)
    assert_fused_matches_unfused(model)


@pytest.mark.parametrize("method", ["mixfeat", "ncmn2"])
def test_the_trainer_leaves_no_convolution_or_batchnorm_to_pytorch(tiny_data, tiny_settings, method):
    settings = tiny_settings(method=method, precision="fp32")
    trainer = load_backend("torch").Trainer(settings, Batches(settings, tiny_data), "cpu")
    with torch.profiler.profile() as profile:
        trainer.train_step(0, 0.1)
        trainer.evaluate_split()
    names = " ".join(event.key for event in profile.key_averages())
    assert "aten::addmm" in names and "conv" not in names and "batch_norm" not in names


@pytest.mark.parametrize("method", torch_port.METHODS)
def test_fused_and_unfused_trainers_agree(tiny_data, tiny_settings, method):
    settings, losses = tiny_settings(method=method), []
    for kernels in ("numba", "torch"):
        trainer = load_backend("torch").Trainer(settings, Batches(settings, tiny_data), "cpu", kernels)
        for step in range(3):
            trainer.train_step(step, 0.05)
        losses.append((*trainer.pop_totals(), *trainer.evaluate_split()))
    np.testing.assert_allclose(*losses, rtol=1e-11)


def test_noise_stream_advances_between_calls_and_restarts_when_seeded():
    noise = ParallelNoiseGenerator()
    noise.manual_seed(5)
    first, second = (noise.draw_noise("uniform", (3, 5, 7)) for _ in range(2))
    assert len(torch.cat([first, second]).unique()) == 210
    noise.manual_seed(5)
    assert torch.equal(noise.draw_noise("uniform", (3, 5, 7)), first)


def test_importing_the_port_imports_no_kernel_compiler():
    script = "import sys, cifar_runs.backends.torch.backend; assert not {'numba', 'triton'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)
