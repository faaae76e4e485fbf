"""Tests `attach`, `sites` and `detach` on third-party models, eager and compiled."""

import copy
import functools
import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_port
from torch_port import attach, detach, sites

BATCH_SIZE = 5  # no other axis of any model here has this length
compile_fullgraph = functools.partial(torch.compile, fullgraph=True, backend="eager")


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0), 2, enable_nested_tensor=False)
        self.head = nn.Linear(56, 3)

    def forward(self, x):
        h = self.encoder(x if x.shape[2] == 8 else self.gru(x)[0])
        return self.head(h.view(7, -1, 8).transpose(0, 1).flatten(1))


@pytest.fixture(params=["resnet", "efficientnet", "vit", "sequence-first"])
def third_party_case(request):
    """A model, its input, the options of `attach`, and the expected site names."""
    torch.manual_seed(0)
    if request.param == "sequence-first":
        options = {"where": nn.TransformerEncoderLayer, "batch_dim": 1}
        return SequenceFirst(), torch.randn(7, BATCH_SIZE, 8), options, ["encoder.layers.0", "encoder.layers.1"]
    timm, images = request.getfixturevalue("timm"), torch.randn(BATCH_SIZE, 3, 32, 32)
    if request.param == "vit":
        model = timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=8, depth=2, embed_dim=12)
        return model, images, {"where": "blocks.*"}, ["blocks.0", "blocks.1"]
    model = timm.create_model(f"test_{request.param}")
    return model, images, {}, [name for name, module in model.named_modules() if isinstance(module, nn.Conv2d)]


def run_training_pass(model, x, call=None):
    """Return the output, the gradients and the state after one training pass."""
    model.zero_grad()
    y = (model if call is None else call)(x)
    y.square().mean().backward()
    return y.detach(), [p.grad for p in model.parameters() if p.grad is not None], copy.deepcopy(model.state_dict())


def describe_modules(model):
    return {
        name: (type(module), sorted(vars(module)), len(module._forward_hooks), len(module._forward_pre_hooks))
        for name, module in model.named_modules()
    }


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_attach_mixes_only_along_the_batch_and_detach_restores_the_model(third_party_case, compiled):
    model, x, options, names = third_party_case
    model, x = model.double(), x.double()
    base_model, manual_model = copy.deepcopy(model), copy.deepcopy(model)
    call = compile_fullgraph(model) if compiled else model
    assert_close(run_training_pass(model, x, call), run_training_pass(base_model, x))  # compiled before it is attached
    before = describe_modules(model)

    attach(model, **options)
    assert list(sites(model)) == names and list(model.state_dict()) == list(base_model.state_dict())
    manual_model.load_state_dict(model.state_dict())
    for name, layer in sites(model).items():
        a, b, perm = layer.draws = *torch.randn(2, BATCH_SIZE, dtype=x.dtype) / 4, torch.arange(BATCH_SIZE).roll(1)
        matrix = torch.diag(1 + a) + torch.diag(b) @ torch.eye(BATCH_SIZE, dtype=x.dtype)[perm]
        subscripts = "ij,tj...->ti..." if options.get("batch_dim") else "ij,j...->i..."
        manual_model.get_submodule(name).register_forward_hook(
            lambda module, inputs, y, matrix=matrix, subscripts=subscripts: torch.einsum(
                subscripts, matrix, y
            ).contiguous()
        )
    assert_close(run_training_pass(model, x, call), run_training_pass(manual_model, x))

    base_model.load_state_dict(model.state_dict())
    assert torch.equal(model.eval()(x), base_model.eval()(x))
    detach(model.train())
    assert describe_modules(model) == before and not sites(model)
    assert_close(
        run_training_pass(model, x, call),
        run_training_pass(base_model.train(), x),
        **({} if compiled else {"rtol": 0, "atol": 0}),
    )


class ResidualUnit(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv1, self.bn1 = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 3, 1), nn.BatchNorm2d(3)

    def forward(self, x):
        return x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))


X = torch.randn(BATCH_SIZE, 3, 2, 2, generator=torch.Generator().manual_seed(0))


def save_and_load(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def is_stochastic(call):
    return not torch.equal(call(X), call(X))


@pytest.mark.parametrize("order", list(itertools.permutations(["compile", "copy", "attach"])), ids="-".join)
@pytest.mark.parametrize("method", ["mixfeat", "mn", "ncmn1"])
def test_site_is_active_in_every_order_of_compile_copy_and_attach(method, order):
    unattached_model = compile_fullgraph(ResidualUnit())
    assert not is_stochastic(unattached_model)
    model = ResidualUnit()
    actions = {"compile": compile_fullgraph, "copy": copy.deepcopy, "attach": functools.partial(attach, method=method)}
    for action in order:
        model = actions[action](model)
        model(X)
    assert is_stochastic(model) and not is_stochastic(unattached_model)
    assert not is_stochastic(detach(model))


@pytest.mark.parametrize("method", ["mixfeat", "ncmn2"])
def test_copies_have_separate_weights_and_share_one_compiled_graph(method):
    model, graphs = attach(ResidualUnit(), method=method), []
    copies = [copy.deepcopy(model), save_and_load(model), pickle.loads(pickle.dumps(model))]
    torch.manual_seed(0)
    expected = run_training_pass(model, X)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    for model_copy in copies:
        torch.manual_seed(0)
        assert_close(run_training_pass(model_copy, X), expected, rtol=0, atol=0)
        assert is_stochastic(torch.compile(model_copy, fullgraph=True, backend=record_graph))
        assert describe_modules(detach(model_copy).conv1) == describe_modules(
            ResidualUnit().conv1
        ) and not is_stochastic(model_copy)
    assert len(graphs) == 1


def test_user_defined_instance_forward_is_preserved():
    model = ResidualUnit()
    custom_forward = model.conv1.forward = functools.partial(nn.Conv2d.forward, model.conv1)
    compiled = compile_fullgraph(model)
    assert not is_stochastic(compiled)
    attach(model, where="conv1")
    assert is_stochastic(compiled) and detach(model).conv1.forward is custom_forward


def test_data_parallel_replica_uses_its_own_weights():
    conv = attach(nn.Conv2d(3, 3, 1, bias=False))
    replica = conv._replicate_for_data_parallel()  # the step of DataParallel that needs no GPU
    replica.weight, replica.bias = torch.zeros(3, 3, 1, 1), None
    assert not replica(X).any()
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        attach(ResidualUnit(), method="ncmn0").bn1._replicate_for_data_parallel()


def test_attach_supports_lazy_layers_and_sequential_blocks():
    block = nn.Sequential(nn.LazyConv2d(4, 1), nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh()))
    assert list(sites(attach(block, where=["0", "1"]))) == ["0", "1.1"]
    assert is_stochastic(block) and len(block[1]) == 2
    assert not is_stochastic(detach(block))


def test_recurrent_and_attention_features_are_mixed():
    model = attach(SequenceFirst(), where=[nn.GRU, nn.MultiheadAttention, "**.linear1"], batch_dim=1)
    x = torch.randn(7, BATCH_SIZE, 4)
    _, _, perm = sites(model)["gru"].draws = (
        torch.zeros(BATCH_SIZE),
        torch.ones(BATCH_SIZE),
        torch.arange(BATCH_SIZE).roll(1),
    )
    (y, state), (base_y, base_state) = model.gru(x), model.gru.forward(x)
    assert_close([y, state], [base_y + base_y[:, perm], base_state])
    assert len(sites(model)) == 5 and model(x).shape == (BATCH_SIZE, 3)
    with pytest.raises(ValueError, match="PackedSequence"):
        model.gru(nn.utils.rnn.pack_padded_sequence(x, [7] * BATCH_SIZE))
    with pytest.raises(ValueError, match="unbatched"):
        model.gru(x[:, 0])


def test_attention_out_proj_gets_no_site():
    assert list(sites(attach(nn.TransformerEncoderLayer(8, 2, batch_first=True), where=nn.Linear))) == [
        "linear1",
        "linear2",
    ]


@pytest.mark.parametrize("where", [nn.GRU, "encoder", nn.TransformerEncoderLayer, "**.linear1"])
def test_mixing_along_time_raises(where):
    with pytest.raises(ValueError, match="Pass batch_dim=1"):
        attach(SequenceFirst(), where=where)


@pytest.mark.parametrize(("method", "count"), [("ncmn0", 15), ("ncmn1", 15), ("ncmn2", 5)])
def test_ncmn_attaches_to_a_timm_resnet(timm, method, count):
    model = timm.create_model("resnet10t", channels=(8, 16, 16, 24), zero_init_last=False).double()
    x, before = torch.randn(BATCH_SIZE, 3, 32, 32, dtype=torch.float64), describe_modules(model)
    base_model = copy.deepcopy(model)
    attach(model, 0.0, method=method)
    assert len(sites(model)) == count and list(model.state_dict()) == list(base_model.state_dict())
    assert_close(run_training_pass(model, x)[:2], run_training_pass(base_model, x)[:2])
    for layer in sites(model).values():
        layer.sigma = 0.35
    assert not torch.equal(model(x), model(x))
    assert describe_modules(detach(model)) == before


@pytest.mark.parametrize("mode", ["eager", "compiled", "checkpointed"])
@pytest.mark.parametrize("method", ["ncmn0", "ncmn1", "ncmn2"])
def test_attached_ncmn_equals_the_wrapper(method, mode):
    model, source_model = attach(ResidualUnit(), method=method), ResidualUnit()
    conv1, bn1, conv2, bn2 = source_model.children()
    manual_layers = {
        "ncmn0": lambda: [conv1, torch_port.NCMN0(bn1), nn.ReLU(), conv2, torch_port.NCMN0(bn2)],
        "ncmn1": lambda: [torch_port.NCMN1(conv1, bn1), nn.ReLU(), torch_port.NCMN1(conv2, bn2)],
        "ncmn2": lambda: [torch_port.NCMN2(conv1, bn1, conv2, bn2)],
    }[method]()
    call = compile_fullgraph(model) if mode == "compiled" else model
    results = []
    for owner, forward in ((model, call), (source_model, lambda x: x + nn.Sequential(*manual_layers)(x))):
        torch.manual_seed(1)
        wrapped = functools.partial(checkpoint, forward, use_reentrant=False) if mode == "checkpointed" else forward
        results.append(run_training_pass(owner, X, wrapped))
    assert_close(*(result[: 2 if mode == "checkpointed" else 3] for result in results))


class NonConsecutiveUnit(ResidualUnit):
    def forward(self, x):
        h = self.conv1(x)
        h.relu_()
        return self.bn2(self.conv2(self.bn1(h).tanh()))


class PartlyUntraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.block = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), ResidualUnit()

    def forward(self, x):
        self.last = h = self.bn(self.conv(x))
        return self.block(h) if h.ndim == 4 else h


def test_ncmn_sequences_follow_call_order():
    assert list(sites(attach(NonConsecutiveUnit(), method="ncmn1"))) == ["bn2"]
    for options in ({"method": "ncmn2"}, {"method": "ncmn1", "where": "conv*"}):
        with pytest.raises(ValueError, match="shows none at 'conv1'"):
            attach(NonConsecutiveUnit(), **options)
    model = attach(PartlyUntraceable(), method="ncmn1")
    assert list(sites(model)) == ["bn", "block.bn1", "block.bn2"] and not hasattr(model, "last")
    with pytest.raises(ValueError, match="without its convolution"):
        model.bn(X)


class FullyUntraceable(PartlyUntraceable):
    def forward(self, x):
        return super().forward(x) if x.ndim == 4 else x


def test_ncmn_raises_for_an_untraced_batch_norm():
    with pytest.raises(ValueError, match="traced as far as 'bn'"):
        attach(FullyUntraceable(), method="ncmn1")
    assert list(sites(attach(FullyUntraceable(), where="block.conv1", method="ncmn2"))) == ["block.bn2"]


def test_attached_and_built_in_sites_get_the_same_draws_from_a_source():
    attached = attach(torch_port.build_model("resnet8", 10, "vanilla"))
    built = torch_port.build_model("resnet8", 10, "mixfeat")
    built.load_state_dict(attached.state_dict())
    for model in (attached, built):
        torch_port.set_source(model, np.random.default_rng(0))
    assert torch.equal(attached(X), built(X))
