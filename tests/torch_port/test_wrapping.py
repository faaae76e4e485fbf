"""At σ = 0 an NCMN layer equals the layers that it wraps, in outputs, gradients and state, or raises an error."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torch_port import NCMN0, NCMN1, NCMN2, MixFeat, attach


class BatchNormWithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class SplitBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        return torch.cat([nn.BatchNorm2d.forward(self, half) for half in x.chunk(2)])


class ManualNorm(nn.BatchNorm2d):
    def forward(self, x):
        return x - x.mean((0, 2, 3), keepdim=True)


class SquaredInputNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x * x)


def apply_change(bn, change):
    change(bn)
    return bn


NORMS = {
    "stock": lambda: nn.BatchNorm2d(3),
    "no affine": lambda: nn.BatchNorm2d(3, affine=False),
    "no statistics": lambda: nn.BatchNorm2d(3, track_running_stats=False),
    "cumulative": lambda: nn.BatchNorm2d(3, momentum=None),
    "other settings": lambda: nn.BatchNorm2d(3, eps=0.1, momentum=0.7),
    "tracking switched off": lambda: apply_change(
        nn.BatchNorm2d(3), lambda bn: setattr(bn, "track_running_stats", False)
    ),
    "fixed scale": lambda: apply_change(nn.BatchNorm2d(3), lambda bn: bn.weight.requires_grad_(False)),
    "hook": lambda: apply_change(nn.BatchNorm2d(3), lambda bn: bn.register_forward_hook(lambda bn, x, y: y * y)),
    "subclass": lambda: BatchNormWithActivation(3),
}


def build_base_and_ncmn(method, bn, attached=False):
    """Return a Sequential, a copy of it, and NCMN at σ = 0 around the layers of the copy."""
    torch.manual_seed(0)
    first = [nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, track_running_stats=False), nn.ReLU()]
    base_model = nn.Sequential(
        *first[: 3 * (method is NCMN2)], *[nn.Conv2d(3, 3, 1)] * (method is not NCMN0), bn
    ).double()
    for parameter in base_model.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    model_copy = copy.deepcopy(base_model)
    if attached:
        return base_model, model_copy, attach(model_copy, 0.0, method=method.__name__)
    return base_model, model_copy, method(*(layer for layer in model_copy if not isinstance(layer, nn.ReLU)), sigma=0.0)


def assert_same_behaviour(base_model, model_copy, ncmn_model, call=None):
    for training, frozen in [(True, False), (True, False), (True, True), (False, True), (False, False)]:
        x = (2 + 3 * torch.randn(6, 3, 2, 2, dtype=torch.float64)).requires_grad_()
        gy, results = torch.randn_like(x), []
        for model, run, layers in (
            (base_model, base_model, base_model),
            (ncmn_model, ncmn_model if call is None else call, model_copy),
        ):
            model.train(training)
            layers[-1].training = not frozen
            y = run(x)
            trainable = [p for p in layers.parameters() if p.requires_grad]
            results.append([y, torch.autograd.grad(y, [x, *trainable], gy), layers.state_dict()])
        assert_close(*results, rtol=0, atol=1e-11)


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("method", [NCMN0, NCMN1, NCMN2])
def test_ncmn_with_zero_sigma_equals_the_wrapped_layers(method, norm, attached):
    assert_same_behaviour(*build_base_and_ncmn(method, NORMS[norm](), attached))


@pytest.mark.parametrize("method", [NCMN0, NCMN1])
def test_ncmn_preserves_timm_activation_eager_and_compiled(timm, method):
    for compiled in (False, True):
        base_model, model_copy, ncmn_model = build_base_and_ncmn(
            method, timm.layers.BatchNormAct2d(3, act_layer=nn.SiLU)
        )
        assert_same_behaviour(
            base_model,
            model_copy,
            ncmn_model,
            torch.compile(ncmn_model, fullgraph=True, backend="eager") if compiled else None,
        )


@pytest.mark.parametrize("method", [NCMN0, NCMN1])
def test_noise_is_applied_before_the_activation_of_a_subclass(method):
    outputs, x = [], torch.randn(6, 3, 2, 2, dtype=torch.float64)
    for bn in (nn.BatchNorm2d(3), BatchNormWithActivation(3)):
        layer = build_base_and_ncmn(method, bn)[2]
        layer.sigma = 0.35
        outputs.append(layer(x))
    assert_close(outputs[0].tanh(), outputs[1])


@pytest.mark.parametrize("method", [NCMN0, NCMN1, NCMN2])
def test_update_bn_gives_the_statistics_of_the_wrapped_layers(method):
    base_model, model_copy, ncmn_model = build_base_and_ncmn(method, nn.BatchNorm2d(3))
    batches = list(5 + torch.randn(3, 6, 3, 2, 2, dtype=torch.float64))
    for model in (base_model, ncmn_model):
        torch.optim.swa_utils.update_bn(batches, model)
    assert_close(model_copy.state_dict(), base_model.state_dict())


@pytest.mark.parametrize("norm", [SplitBatchNorm, ManualNorm, SquaredInputNorm, nn.InstanceNorm2d])
@pytest.mark.parametrize("method", [NCMN0, NCMN1, NCMN2])
def test_unsupported_normalisation_raises_with_its_name(method, norm):
    with pytest.raises(ValueError, match=f"cannot wrap {norm.__name__}"):
        build_base_and_ncmn(method, norm(3))[2](torch.randn(6, 3, 2, 2, dtype=torch.float64))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Dropout", lambda conv: conv.append(nn.Dropout())),
        ("MixFeat", lambda conv: conv.append(MixFeat())),
        ("BatchNorm2d", lambda conv: conv.append(nn.BatchNorm2d(3))),
        ("spectral_norm", lambda conv: nn.utils.spectral_norm(conv[0])),
        ("SpectralNorm", lambda conv: nn.utils.parametrizations.spectral_norm(conv[0])),
    ],
)
def test_non_repeatable_convolution_raises_with_the_cause(name, change):
    conv = nn.Sequential(nn.Conv2d(3, 3, 1))
    layer = NCMN1(conv, nn.BatchNorm2d(3))
    change(conv)
    with pytest.raises(ValueError, match=name):
        layer(torch.randn(6, 3, 2, 2))
    with pytest.raises(ValueError, match=name):
        NCMN2(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), conv, nn.BatchNorm2d(3))
