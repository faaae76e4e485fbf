"""Tests MixFeat with PyTorch's dtypes, memory layouts, autograd APIs, compiler and distributed training."""

import copy
import functools
import io
import os

import numpy as np
import pytest
import torch
from tiers import mark_full_except
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_port
from torch_port import MixFeat, _kernels, attach, mix


@pytest.fixture(params=["formula", "one pass", "blocks", "rows"])
def kernel(request, monkeypatch):
    """Select each of the port's kernels, even for small tensors."""
    if request.param != "formula":
        monkeypatch.setattr(_kernels, "_MAX_SMALL_ELEMENTS", 0)
    if request.param in ("blocks", "rows"):
        monkeypatch.setattr(_kernels, "_HUGE_BYTES", 0)
        monkeypatch.setattr(_kernels, "_BLOCK_ELEMENTS", 1 if request.param == "rows" else 150)


LAYOUTS = {
    "vector": lambda create_tensor: create_tensor(5),
    "one sample": lambda create_tensor: create_tensor(1, 3, 4, 4),
    "no samples": lambda create_tensor: create_tensor(0, 3),
    "no features": lambda create_tensor: create_tensor(3, 0),
    "channels-last": lambda create_tensor: create_tensor(5, 3, 4, 4).contiguous(memory_format=torch.channels_last),
    "channels-last, one channel": lambda create_tensor: create_tensor(5, 4, 4, 1).permute(0, 3, 1, 2),
    "channels-last 3d": lambda create_tensor: create_tensor(5, 3, 2, 2, 2).contiguous(
        memory_format=torch.channels_last_3d
    ),
    "batch axis innermost": lambda create_tensor: create_tensor(6, 5).t(),
    "sliced, with an offset": lambda create_tensor: create_tensor(12, 9)[2::2, 1::3],
    "the tail of a batch": lambda create_tensor: create_tensor(7, 9)[2:],
    "expanded": lambda create_tensor: create_tensor(5, 1).expand(5, 7),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_mix_supports_every_float_dtype_and_layout(kernel, dtype):
    for name, layout in LAYOUTS.items():
        x, gy = (layout(lambda *shape: torch.randint(-4, 5, shape).to(dtype)) for _ in range(2))
        x.requires_grad_()
        a, b = torch.randint(-4, 5, (2, len(x))) / 4  # exact even in bfloat16
        perm = torch.arange(len(x)).roll(1)
        matrix = torch.diag(1 + a) + torch.diag(b) @ torch.eye(len(x))[perm]
        y = mix(x, a, b, perm)
        actual = y, torch.autograd.grad(y, x, gy)[0]
        expected = [torch.tensordot(m, t.detach().float(), 1).to(dtype) for m, t in ((matrix, x), (matrix.T, gy))]
        assert_close(list(actual), expected, rtol=0, atol=0, msg=lambda message, name=name: f"{name}: {message}")
        assert (output := MixFeat()(x)).shape == x.shape and output.dtype == dtype


def test_channels_last_is_preserved(kernel):
    x = torch.randn(4, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    assert MixFeat()(x).stride() == x.stride()


def test_in_place_relu_can_follow_and_no_activation_is_saved(kernel):
    x, saved = torch.randn(4, 30, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        y = MixFeat()(x)
    assert saved and max(saved) <= len(x)
    y.relu_().sum().backward()
    assert x.grad.abs().sum() > 0


def test_double_backward_passes_gradgradcheck(kernel):
    layer, x = MixFeat(1.0), torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    torch_port.set_draws(layer, {"": (*layer.draw(x)[:2], torch.tensor([1, 2, 0]))})
    assert torch.autograd.gradgradcheck(lambda x: layer(x) ** 3, x)


def test_non_finite_sample_affects_only_itself_and_its_partner(kernel):
    x = torch.ones(4, 2).index_fill(0, torch.tensor(0), torch.inf)
    y = mix(x, torch.ones(4), torch.ones(4), torch.tensor([1, 2, 3, 0]))
    assert y.isfinite().all(1).tolist() == [False, True, True, False]


def test_manual_seed_determines_the_draws():
    x = torch.randn(8, 4)
    outputs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        outputs.append(MixFeat()(x))
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])


def test_draws_that_require_grad_raise():
    with pytest.raises(ValueError, match="constants"):
        torch_port.mixfeat(torch.ones(2), torch.ones(2, requires_grad=True), torch.ones(2), torch.arange(2))


def build_small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Sequential(nn.ConvTranspose2d(4, 2, 3)))


def compute_gradient(model, call=None, seed=1):
    torch.manual_seed(seed)
    model.zero_grad()
    (call or model)(torch.randn(6, 3, 5, 5, requires_grad=True)).float().square().mean().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def test_autocast_preserves_dtypes_and_gradients(kernel):
    model = attach(build_small_network())
    with torch.autocast("cpu", torch.bfloat16):
        assert model(torch.randn(6, 3, 5, 5)).dtype == torch.bfloat16
        assert MixFeat()(torch.randn(6, 3)).dtype == torch.float32
        rounded = compute_gradient(model)
    assert (rounded - compute_gradient(model)).norm() < 8 * torch.finfo(torch.bfloat16).eps * rounded.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_recomputes_with_the_same_draws(kernel, reentrant):
    model = attach(build_small_network())
    assert torch.equal(
        compute_gradient(model, lambda x: checkpoint(model, x, use_reentrant=reentrant)), compute_gradient(model)
    )


@pytest.mark.parametrize(("reentrant", "compiled"), [(False, False), (True, False), (True, True)])
def test_activation_checkpointing_raises_for_a_layer_with_a_source(reentrant, compiled):
    model = attach(build_small_network())
    if compiled:
        model = torch.compile(model, backend="eager")
    torch_port.set_source(model, np.random.default_rng(0))
    with pytest.raises(RuntimeError, match="cannot be rewound"):
        compute_gradient(model, lambda x: checkpoint(model, x, use_reentrant=reentrant))


@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_inside_or_around_a_compiled_graph_preserves_the_draws(inside):
    layer, x = MixFeat(0.5), torch.eye(8, requires_grad=True)
    compile = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")

    def compute_square(x):
        return layer(x).square()

    run = functools.partial(checkpoint, use_reentrant=False)
    y = compile(lambda x: run(compute_square, x))(x) if inside else run(compile(compute_square), x)
    assert_close(
        (torch.autograd.grad(y.sum(), x)[0] * x).sum(), 2 * y.sum()
    )  # Euler's theorem for a homogeneous quadratic


def compute_jacobian_with_duals(f, x):
    with forward_ad.dual_level():
        columns = [
            forward_ad.unpack_dual(f(forward_ad.make_dual(x, e.view_as(x)))).tangent for e in torch.eye(x.numel())
        ]
    return torch.stack(columns, -1).view(*x.shape, *x.shape)


def compute_jacobian_with_grad(f, x):
    rows = [torch.func.grad(lambda x, i=i: f(x).flatten()[i])(x) for i in range(x.numel())]
    return torch.stack(rows).view(*x.shape, *x.shape)


JACOBIANS = {
    "func.grad": compute_jacobian_with_grad,
    "func.jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "func.jacfwd": lambda f, x: torch.func.jacfwd(f, randomness="same")(x),
    "func.vmap": lambda f, x: torch.func.vmap(torch.func.jacrev(f))(x[None])[0],
    "compiled func.jacrev": lambda f, x: torch.compile(torch.func.jacrev(f), backend="aot_eager")(x),
    "dual numbers": compute_jacobian_with_duals,
    "batched gradients": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.parametrize("api", JACOBIANS)
@pytest.mark.parametrize("name", ["mixfeat", "shake", "ncmn0", "ncmn1"])
def test_all_differentiation_apis_give_the_same_jacobian(monkeypatch, name, api):
    monkeypatch.setattr(_kernels, "_MAX_SMALL_ELEMENTS", 0)
    torch.manual_seed(0)
    x, bn = torch.randn(3, 2), nn.BatchNorm1d(2, track_running_stats=False)
    layer = {
        "mixfeat": MixFeat(1.0),
        "shake": torch_port.ShakeDrop(0.0),
        "ncmn0": torch_port.NCMN0(bn),
        "ncmn1": torch_port.NCMN1(nn.Linear(2, 2), bn),
    }[name]
    draws = layer.draw(x)
    layer.draws = (*draws[:2], torch.tensor([1, 2, 0])) if name == "mixfeat" else draws

    def call_layer(x):
        return layer(x, x) if name == "shake" else layer(x)

    assert_close(JACOBIANS[api](call_layer, x), torch.autograd.functional.jacobian(call_layer, x))


def test_func_grad_supports_a_large_tensor():
    x = torch.randn(8, _kernels._MAX_SMALL_ELEMENTS, requires_grad=True)
    torch.manual_seed(0)
    actual = torch.func.grad(lambda x: MixFeat()(x).square().sum())(x)
    torch.manual_seed(0)
    assert_close(actual, torch.autograd.grad(MixFeat()(x).square().sum(), x)[0])


def test_tensor_subclass_keeps_its_type(kernel):
    class Tagged(torch.Tensor):
        pass

    assert type(MixFeat()(torch.ones(4, 3).as_subclass(Tagged))) is Tagged


@pytest.mark.full
def test_fullgraph_layer_resamples_and_its_backward_is_its_transpose():
    layer = torch.compile(MixFeat(), fullgraph=True)
    x, gy = torch.eye(16, requires_grad=True), torch.randn(16, 16)
    torch.manual_seed(0)
    matrix, other = layer(x), layer(x)
    assert_close(torch.autograd.grad(matrix, x, gy)[0], matrix.T @ gy)
    assert (matrix != 0).sum(0).max() == (matrix != 0).sum(1).max() == 2
    torch.manual_seed(0)
    assert torch.equal(layer(x), matrix) and not torch.equal(other, matrix)


@pytest.mark.parametrize(
    "method", mark_full_except(["attached", "mixfeat+mixup", "ncmn2", "shakedrop"], ["attached", "ncmn2"])
)
def test_whole_models_compile_as_one_graph(method):
    if method == "attached":
        model = loss = attach(build_small_network())
    else:
        model = torch_port.build_model("wrn-10-0.25", 10, method)
        loss = lambda x: model.loss(x, torch.arange(6))[0]  # noqa: E731
    if method in ("attached", "mixfeat+mixup"):  # a compiled graph draws its permutations in another way
        x = torch.zeros(6)
        torch_port.set_draws(model, {name: layer.draw(x) for name, layer in torch_port.random_layers(model).items()})
    compiled, eager = (
        compute_gradient(model, torch.compile(loss, fullgraph=True, backend="aot_eager")),
        compute_gradient(model, loss),
    )
    assert (compiled - eager).norm() < 1e-4 * eager.norm()


def run_rank(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    model = attach(build_small_network())
    torch.save(compute_gradient(model, nn.parallel.DistributedDataParallel(model), seed=rank), f"{directory}/{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.full
def test_distributed_data_parallel_averages_the_gradients_of_per_rank_mixing(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)
    model = attach(build_small_network())
    for rank in (0, 1):
        assert_close(
            torch.load(tmp_path / f"{rank}.pt"), (compute_gradient(model, seed=0) + compute_gradient(model, seed=1)) / 2
        )


def test_attach_equals_mixfeat_after_each_convolution():
    base_model, attached = build_small_network(), attach(build_small_network(), sigma=0.3)
    manual_model = nn.Sequential(base_model[0], MixFeat(0.3), base_model[1], base_model[2], MixFeat(0.3))
    assert torch.equal(compute_gradient(attached), compute_gradient(manual_model))
    assert list(attached.state_dict()) == list(base_model.state_dict())
    assert torch.equal(compute_gradient(attached.eval()), compute_gradient(base_model))
    assert torch.equal(compute_gradient(attach(build_small_network().eval())), compute_gradient(base_model))


def test_attached_model_can_be_copied_and_saved():
    model, file = attach(build_small_network()), io.BytesIO()
    expected = compute_gradient(model)
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.eval()
    assert all(torch.equal(compute_gradient(model_copy), expected) for model_copy in copies)


def test_attach_raises_for_no_convolution_a_second_site_or_an_unbatched_input():
    with pytest.raises(ValueError, match="no convolution"):
        attach(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="mix twice"):
        attach(attach(build_small_network()))
    with pytest.raises(ValueError, match="unbatched"):
        attach(build_small_network())(torch.randn(3, 5, 5))


def test_narrow_projection_has_the_correct_weight_gradient():
    conv, x = torch_port.Conv(4, 8, 1, 2), torch.randn(32, 4, 32, 32).contiguous(memory_format=torch.channels_last)
    conv(x).sum().backward()
    assert_close(conv.weight.grad[0].flatten(), x[:, :, ::2, ::2].sum((0, 2, 3)), rtol=0, atol=0.01)
