"""Sites under PyTorch's tools that convert, wrap, freeze or reparametrise modules."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from torch_port import NCMN0, NCMN1, NCMN2, attach, detach, random_layers, sites

METHODS = ["mixfeat", "mn", "ncmn0", "ncmn1", "ncmn2"]
X = torch.randn(6, 3, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def build_model():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
    return nn.Sequential(*layers).double()


def run_seeded(model):
    torch.manual_seed(1)
    return model(X)


def is_noisy(model):
    return not torch.equal(model(X), model(X))


@pytest.mark.parametrize("method", METHODS)
def test_site_follows_the_mode_of_its_parent(method):
    model = attach(build_model(), method=method)
    for module in model:
        module.eval()
    assert is_noisy(model)
    assert not is_noisy(nn.Sequential(*model).eval())  # the same modules in another container
    assert not is_noisy(model.eval())
    model[1].train(), model[4].train()  # as in test-time adaptation
    assert not is_noisy(model)
    assert is_noisy(model.train())


def test_submodule_in_eval_mode_has_no_noise():
    model = attach(nn.Sequential(build_model()), method="ncmn1")
    model[0].eval()
    assert not is_noisy(model)


@pytest.mark.parametrize("method", METHODS)
def test_convert_sync_batchnorm_keeps_the_result(method):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(attach(build_model(), method=method))
    unused_copy = copy.deepcopy(model)
    assert_close(run_seeded(model), run_seeded(attach(build_model(), method=method)))
    assert not random_layers(detach(model)) and not random_layers(detach(unused_copy))


def get_noise_widths(layer):
    if isinstance(layer, NCMN0):
        return [layer.bn.num_features]
    return [conv.in_channels for conv in ([layer.conv] if isinstance(layer, NCMN1) else [layer.conv1, layer.conv2])]


def compute_step(model, rows, is_distributed):
    """Return the output, the input's gradient and the state, with fixed noise for the samples in `rows`."""
    for layer in random_layers(model).values():
        generator = torch.Generator().manual_seed(2)
        layer.draws = [0.5 + torch.rand(len(X), width, generator=generator)[rows] for width in get_noise_widths(layer)]
    x = X[rows].clone().requires_grad_()
    y = model(x)
    y.sin().sum().backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    if is_distributed:
        torch.distributed.all_reduce(gradient)
    return y.detach(), x.grad, gradient, model.state_dict()


def build_ncmn_models():
    conv, bn, *_ = build_model()
    return [NCMN1(conv, bn), *(attach(build_model(), method=method) for method in ("ncmn0", "ncmn1", "ncmn2"))]


def freeze_inner_batch_norm(model):
    """NCMN-2 calls its first BatchNorm as it is, and a stock SyncBatchNorm in training mode needs a GPU."""
    if any(isinstance(layer, NCMN2) for layer in random_layers(model).values()):
        model[1].eval()
    return model


def check_rank(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    rows = slice(0, 2) if rank == 0 else slice(2, None)
    for model, whole_batch_model in zip(build_ncmn_models(), build_ncmn_models(), strict=True):
        model = freeze_inner_batch_norm(nn.SyncBatchNorm.convert_sync_batchnorm(model))
        y, x_grad, gradient, state = compute_step(freeze_inner_batch_norm(whole_batch_model), slice(None), False)
        assert_close(compute_step(model, rows, True), (y[rows], x_grad[rows], gradient, state))
    torch.distributed.destroy_process_group()


@pytest.mark.full
def test_sync_batchnorm_on_two_ranks_equals_batchnorm_on_the_whole_batch(tmp_path):
    torch.multiprocessing.spawn(check_rank, (tmp_path,), 2)


REPARAMETRIZATIONS = {
    "prune": lambda conv: prune.l1_unstructured(conv, "weight", 0.5),
    "weight_norm hook": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("attach_first", [False, True])
@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
@pytest.mark.parametrize("method", ["mixfeat", "ncmn1", "ncmn2"])
def test_reparametrised_convolution_equals_one_with_its_weight(method, name, attach_first):
    model, expected_model = build_model(), attach(build_model(), method=method)
    if attach_first:
        attach(model, method=method)
    for index in (0, 3):
        REPARAMETRIZATIONS[name](model[index])
        expected_model[index].weight = nn.Parameter(model[index].weight.detach())
    if not attach_first:
        attach(model, method=method)
    assert_close(run_seeded(model), run_seeded(expected_model))
    assert model[0].weight.requires_grad and model[3].weight.requires_grad  # for a penalty on the weights


@pytest.mark.parametrize("method", [*METHODS, "wrapper"])
def test_lazy_model_equals_the_initialised_one(method):
    def add_noise(model):
        return NCMN2(*model[:2], *model[3:]) if method == "wrapper" else attach(model, method=method)

    layers = nn.LazyConv2d(4, 1), nn.LazyBatchNorm2d(), nn.ReLU(), nn.LazyConv2d(4, 1), nn.LazyBatchNorm2d()
    model, expected_model = add_noise(nn.Sequential(*layers).double()), add_noise(build_model())
    model(X)
    expected_model.load_state_dict(model.state_dict())
    assert_close(run_seeded(model), run_seeded(expected_model))


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x[:, :1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.__setitem__(3, Adapter(model[3])), "each layer must feed only the next"),
        (lambda model: model.__setitem__(2, nn.Tanh()), "each layer must feed only the next"),
        (lambda model: model.insert(4, nn.Tanh()), "each layer must feed only the next"),
        (lambda model: attach(model, where=nn.ReLU), "each layer must feed only the next"),
        (lambda model: model.__delitem__(4), "'4' was removed"),
        (lambda model: model.__setitem__(4, nn.GroupNorm(2, 4)), "replaced by GroupNorm"),
        (lambda model: setattr(model[4], "forward", torch.tanh), "the forward of '4' was replaced"),
    ],
)
def test_change_that_breaks_an_ncmn_sequence_raises(change, message):
    model = attach(build_model(), method="ncmn2")
    change(model)
    with pytest.raises(ValueError, match=message):
        model(X)
    assert not random_layers(detach(model))


@pytest.mark.parametrize("method", METHODS)
def test_site_stays_with_a_module_that_is_moved_or_wrapped(method):
    model = attach(build_model(), method=method)
    expected = run_seeded(model)
    model.insert(0, nn.Identity())
    model[4] = nn.Sequential(model[4])
    assert_close(run_seeded(model), expected)


@pytest.mark.parametrize("method", ["mixfeat", "ncmn2"])
def test_compiled_model_follows_freezing_and_replacement(method):
    model, expected_model = (attach(build_model(), method=method) for _ in range(2))
    compiled = torch.compile(nn.Sequential(model), backend="eager")
    compiled(X), expected_model(X)
    for layer in [*sites(model).values(), *sites(expected_model).values()]:
        layer.sigma = 0.0
    model[3] = nn.Conv2d(4, 4, 1).double()
    expected_model[3].load_state_dict(model[3].state_dict())
    assert_close(compiled(X), expected_model(X))
    for layer in sites(model).values():
        layer.sigma = 0.3
    model[0].eval(), model[3].eval(), model[4].eval()
    assert is_noisy(compiled)


@pytest.mark.parametrize(
    ("name", "options", "classifier"),
    [
        ("resnetv2_50", {}, "head.fc"),
        ("dpn48b", {}, "classifier"),
        ("resnetv2_50", {"num_classes": 0}, None),
        ("mobilenetv3_small_050", {"num_classes": 0}, None),
        ("tf_mobilenetv3_small_minimal_100", {"num_classes": 0}, None),
        ("test_efficientnet", {"features_only": True}, None),
    ],
)
def test_timm_model_has_a_site_on_each_convolution_except_its_classifier(timm, name, options, classifier):
    with torch.device("meta"):
        model = timm.create_model(name, **options)
    convolutions = {name for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}
    assert convolutions - set(sites(attach(model))) == ({classifier} if classifier else set())
