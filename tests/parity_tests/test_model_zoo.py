"""Published pairs of models, from the chainercv2 and pytorchcv packages."""

import functools
import importlib

import numpy as np
import pytest
import torch
from tiers import mark_full_except
from torch import nn

import torch_port
from parity_tests import CouldNotCheck, ParityError, verify_model

pytestmark = pytest.mark.chainer7
DEFAULT_EPS_CAUSE = "BatchNorm eps is 1e-5; the reference has 2e-5"

# model name: (module, image size, cause of every difference in the published pair or None)
ZOO = {
    "resnet20_cifar10": ("resnet_cifar", 32, None),
    "seresnet20_cifar10": ("seresnet_cifar", 32, None),
    "nin_cifar10": ("nin_cifar", 32, None),
    "preresnet20_cifar10": ("preresnet_cifar", 32, None),
    "sepreresnet20_cifar10": ("sepreresnet_cifar", 32, None),
    "diaresnet20_cifar10": ("diaresnet_cifar", 32, None),
    "densenet40_k12_bc_cifar10": ("densenet_cifar", 32, None),
    "xdensenet40_2_k24_bc_cifar10": ("xdensenet_cifar", 32, None),
    "ror3_56_cifar10": ("ror_cifar", 32, None),
    "pyramidnet110_a48_cifar10": ("pyramidnet_cifar", 32, None),
    "squeezenet_v1_1": ("squeezenet", 224, None),
    "mobilenet_wd4": ("mobilenet", 224, None),
    "mobilenetv2_wd4": ("mobilenetv2", 224, None),
    "darknet_tiny": ("darknet", 224, None),
    "shufflenet_g3_wd4": ("shufflenet", 224, DEFAULT_EPS_CAUSE),
    "menet108_8x1_g3": ("menet", 224, DEFAULT_EPS_CAUSE),
    "shufflenetv2_wd2": ("shufflenetv2", 224, "the max pooling ceil_mode is True; the reference has False"),
}
# Chainer's max pooling covers an odd size and PyTorch's does not, so this pair is compared at its published size only.
EVEN_SIZES_ONLY = "ror3_56_cifar10"


def get_published_factories(name):
    return [getattr(importlib.import_module(f"{p}.models.{ZOO[name][0]}"), name) for p in ("chainercv2", "pytorchcv")]


def get_layer_failures(name, reference, port):
    shape = (3, ZOO[name][1], ZOO[name][1])
    try:
        if name == EVEN_SIZES_ONLY:
            verify_model(reference, port, inputs=np.random.default_rng(0).standard_normal((2, *shape), np.float32))
        else:
            verify_model(reference, port, shape, batch_size=2)
    except ParityError as error:
        return [check for check in error.report.failures if not check.name.startswith("whole model")] or [error]
    return []


@pytest.mark.parametrize("name", mark_full_except(ZOO, ["seresnet20_cifar10"]))
def test_published_pair_has_only_known_differences(name):
    failures, cause = get_layer_failures(name, *get_published_factories(name)), ZOO[name][2]
    assert bool(failures) == (cause is not None)
    assert all(cause in check.cause for check in failures)


@pytest.mark.full
def test_published_port_that_raises_at_odd_sizes_does_not_agree():
    with pytest.raises(CouldNotCheck, match=r"shape \(3, 31, 31\).* the port raises"):
        verify_model(*get_published_factories(EVEN_SIZES_ONLY), (3, 32, 32), batch_size=2)


def freeze_weight(conv):
    conv.weight.requires_grad_(False)
    return "frozen"


def scale_input(conv):
    conv.register_forward_pre_hook(lambda _, inputs: inputs[0] * 1.0001)
    return "1.0001"


def clip_input(conv):
    conv.register_forward_pre_hook(lambda _, inputs: nn.functional.hardtanh(inputs[0], -5, 5))
    return "hardtanh"


def invert_bias_presence(conv):
    conv.bias = nn.Parameter(torch.zeros(conv.out_channels)) if conv.bias is None else None
    return "bias"


@pytest.mark.parametrize("name", mark_full_except(ZOO, ["resnet20_cifar10"]))
def test_injected_fault_is_localized_with_its_cause(name):
    reference, build = get_published_factories(name)
    port = build()
    convolutions = [(path, module) for path, module in port.named_modules() if isinstance(module, nn.Conv2d)]
    path, conv = convolutions[len(convolutions) // 2]
    cause = (scale_input, freeze_weight, invert_bias_presence, clip_input)[list(ZOO).index(name) % 4](conv)
    known_cause = ZOO[name][2] or "nothing"
    (new_failure,) = [check for check in get_layer_failures(name, reference, port) if known_cause not in check.cause]
    assert new_failure.name.endswith(f"↔ {path}")
    assert cause in new_failure.cause


def set_batchnorm_defaults(model, eps):
    """Set `eps` and a running variance of 1, as in the Chainer 7 models. The built-in ones follow Chainer 4.4.0."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eps = eps
            layer.running_var.fill_(1)
    return model


def build_published_model(module, name, **options):
    return getattr(importlib.import_module(f"chainercv2.models.{module}"), name)(**options)


def verify_against_builtin(reference, name):
    return verify_model(
        reference,
        set_batchnorm_defaults(torch_port.build_model(name, method="vanilla"), 1e-5),
        (3, 32, 32),
        batch_size=2,
    )


@pytest.mark.parametrize(
    ("builtin_name", "module", "name"),
    [
        ("resnet20", "preresnet_cifar", "preresnet20_cifar10"),
        pytest.param("resnet164", "preresnet_cifar", "preresnet164bn_cifar10", marks=pytest.mark.full),
        pytest.param("densenet-bc100", "densenet_cifar", "densenet100_k12_bc_cifar10", marks=pytest.mark.full),
    ],
)
def test_builtin_model_matches_chainercv2_except_batchnorm_defaults(builtin_name, module, name):
    """The suite compares chainer_ref with torch_port, so this checks both against third-party code."""
    assert verify_against_builtin(build_published_model(module, name), builtin_name).verdict == "agrees"


@pytest.mark.full
def test_builtin_densenet40_matches_chainercv2_with_16_channel_stem_and_no_compression():
    import chainer
    from chainercv2.models import densenet_cifar

    layers, channels = [densenet_cifar.conv3x3(3, 16)], 16
    for unit in range(36):
        layers += [densenet_cifar.TransitionBlock(channels, channels)] if unit in (12, 24) else []
        layers.append(densenet_cifar.DenseSimpleUnit(channels, channels := channels + 12, dropout_rate=0))
    pool = functools.partial(chainer.functions.average_pooling_2d, ksize=8)
    reference = chainer.Sequential(
        *layers, densenet_cifar.PreResActivation(channels), pool, chainer.links.Linear(channels, 10)
    )
    assert verify_against_builtin(reference, "densenet40").verdict == "agrees"
    assert densenet_cifar.densenet40_k12_cifar10().count_params() == 599_050


@pytest.mark.full
def test_builtin_pyramidnet_matches_chainercv2_with_floored_widths():
    from chainercv2.models import pyramidnet_cifar

    def build_with_floored_widths(block_count):
        widths = [4 * (16 + 200 * (block + 1) // block_count) for block in range(block_count)]
        return pyramidnet_cifar.CIFARPyramidNet(np.reshape(widths, (3, -1)).tolist(), 16, bottleneck=True)

    assert verify_against_builtin(build_with_floored_widths(6), "pyramidnet20").verdict == "agrees"
    builtin_shapes = sorted(tuple(p.shape) for p in torch_port.build_model("pyramidnet272").parameters())
    assert sorted(p.shape for p in build_with_floored_widths(90).params()) == builtin_shapes
    assert pyramidnet_cifar.pyramidnet272_a200_bn_cifar10().count_params() == 26_210_842
