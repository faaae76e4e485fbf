"""A user's ResNet against the built-in one: correct styles agree, and each fault is localized and explained."""

import re
from pathlib import Path

import pytest
import torch.utils.checkpoint
from model_ports import CORRECT, WRONG_WITH_MIXING, WRONG_WITHOUT_MIXING, MixingLayer, build_vanilla_net, set_attributes
from right_layers import mix_functional
from tiers import mark_full_except
from torch import nn

import torch_port
from parity_tests import CouldNotCheck, ParityError, verify_model

pytest.importorskip("chainer")
EXAMPLE = Path(__file__).parents[2] / "examples" / "user_resnet20.py"
TINY_SHAPE = (3, 4, 4)


def get_failures(port, shape=TINY_SHAPE, **options):
    with pytest.raises(ParityError) as caught:
        verify_model("resnet8", port, shape, **options)
    return caught.value.report.failures


@pytest.mark.parametrize(
    "style", mark_full_except(CORRECT, ("attach", "fused into the convolution", "numpy draws, custom backward"))
)
def test_correct_port_agrees(style):
    report = verify_model("resnet8", CORRECT[style], TINY_SHAPE)
    assert {check.name: check.compared for check in report.checks}["MixFeat sites"] == 9


@pytest.mark.parametrize("fault", WRONG_WITHOUT_MIXING)
def test_faulty_layer_is_localized_with_its_cause(fault):
    port, location, cause = WRONG_WITHOUT_MIXING[fault]
    first = get_failures(port, (3, 8, 8), method="vanilla", batch_size=3)[0]
    assert location in first.name
    assert cause in first.cause


@pytest.mark.parametrize(
    "fault",
    mark_full_except(
        WRONG_WITH_MIXING, ("missing site", "site after BatchNorm", "shared permutation", "one r", "backward")
    ),
)
def test_faulty_mixing_is_localized_with_its_cause(fault):
    port, location, cause = WRONG_WITH_MIXING[fault]
    first = get_failures(port)[0]
    assert location in first.name
    assert cause in first.cause


def test_multiple_faults_are_all_reported():
    port = build_vanilla_net({"b.0.a2": nn.Tanh(), "b.1.n1.eps": 1e-5})
    set_attributes(port, {"b.1.join": lambda x, h: x - h, "b.2.n1.eps": 1e-3})
    names = [check.name for check in get_failures(port, method="vanilla") if not check.name.startswith("whole model")]
    assert names == [
        "input of stage1.0.branch.conv2 ↔ b.0.c2",
        "stage2.0.pre.bn1 ↔ b.1.n1",
        "input of stage3.0.pre.bn1 ↔ b.2.n1",
        "stage3.0.pre.bn1 ↔ b.2.n1",
    ]


def test_unrecognized_fault_reports_unknown_cause():
    with pytest.raises(ParityError, match=r"Likely cause: unknown\n  .*element \[.*expected"):
        verify_model(
            "resnet8", build_vanilla_net({"b.1.join": lambda x, h: x + h * x.tanh()}), TINY_SHAPE, method="vanilla"
        )


def test_wrong_sigma_is_reported_for_sites_before_batchnorm():
    def build_batchnorm_with_site(channels):
        layer = nn.BatchNorm2d(channels, eps=2e-5)
        layer.running_var.zero_()
        return nn.Sequential(MixingLayer(), layer)

    (failure,) = get_failures(build_vanilla_net(norm=build_batchnorm_with_site), location=1, sigma=0.1)
    assert float(re.fullmatch(r"σ is about (.*), not 0.1", failure.cause)[1]) == pytest.approx(0.2, rel=0.05)


@pytest.mark.parametrize(
    "method", mark_full_except(torch_port.METHODS, ("mixfeat", "gaussian", "shake-shake", "mixup", "ncmn2"))
)
def test_each_method_agrees_and_scaled_draws_differ(method):
    assert verify_model("resnet8", "resnet8", TINY_SHAPE, method=method, batch_size=4).verdict == "agrees"
    port = torch_port.build_model("resnet8", method=method)
    for layer in torch_port.random_layers(port).values():
        layer.sample = lambda random, shape, original=layer.sample: [
            scale_draws(draws) for draws in original(random, shape)
        ]
    if method in ("mixfeat", "gaussian", "shake-shake"):
        assert get_failures(port, method=method)


def scale_draws(draws):
    return draws / 4 if draws.is_floating_point() else draws


def test_sites_in_user_chainer_model_agree():
    import chainer_ref

    assert verify_model(chainer_ref.checkerboard_network, torch_port.checkerboard_network, (2,)).verdict == "agrees"


@pytest.mark.full
def test_site_with_low_rank_input_requires_shared_draws():
    import chainer_ref

    reference = chainer_ref.layers.Sequential({"fc": chainer_ref.Linear(2, 20), "site": chainer_ref.MixFeat()})
    assert verify_model(reference, nn.Sequential(nn.Linear(2, 20), torch_port.MixFeat()), (2,)).verdict == "agrees"
    with pytest.raises(CouldNotCheck, match="cannot be matched"):  # draws from a private RNG are unrecoverable here
        verify_model(reference, nn.Sequential(nn.Linear(2, 20), MixingLayer(lambda x: mix_functional(x, 0.2))), (2,))


def test_gradient_checkpointing_is_rejected():
    model = build_vanilla_net()
    block = model.b[0].forward
    model.b[0].forward = lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
    with pytest.raises(CouldNotCheck, match="checkpointing"):
        verify_model("resnet8", model, TINY_SHAPE, method="vanilla")


@pytest.mark.full
@pytest.mark.parametrize("model", ["resnet8", "resnet-b11", "densenet7", "pyramidnet11"])
@pytest.mark.parametrize(
    "options",
    [
        *({"location": location} for location in (1, 2, 3, 4)),
        *({"method": method} for method in ("input-mixfeat", "iid-mixfeat", "1d-mixfeat", "inner-mixfeat")),
    ],
    ids=str,
)
def test_builtin_port_agrees(model, options):
    assert verify_model(model, model, TINY_SHAPE, **options).verdict == "agrees"


@pytest.mark.full
def test_resnet20_example_agrees():
    assert verify_model("resnet20", f"{EXAMPLE}:ResNet20").verdict == "agrees"


@pytest.mark.full
@pytest.mark.parametrize("seed", range(1, 201))
def test_correct_ports_agree_on_200_seeds(seed):
    ports = [port for style, port in CORRECT.items() if style != "sample by sample"]  # that one is ten times slower
    assert verify_model("resnet8", ports[seed % len(ports)], TINY_SHAPE, seed=seed).verdict == "agrees"
