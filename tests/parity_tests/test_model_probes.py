"""Faults that show only at some weights or batch sizes, which the verifier's scenarios must cover."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from torch import nn

import torch_port
from parity_tests import CouldNotCheck, verify_model
from parity_tests.backends.records import LayerCall
from parity_tests.diagnosis.layers import STATE_CAUSES, StateEvidence
from parity_tests.diagnosis.registry import find_matching_cause

pytest.importorskip("chainer")

from generated_pairs import F, L, chainer, create_parameter
from small_pairs import build_port, build_reference, get_first_failure, wrap_in_layers

from parity_tests.report.rendering import render_text

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def build_custom_offset_pair(slope):
    link, module = chainer.Link(), nn.Module()
    with link.init_scope():
        link.offset = chainer.Parameter(0.0, (4,))
    module.offset = create_parameter(4)
    return (
        build_reference(lambda m, x: F.leaky_relu(0.1 * F.tanh(x) + F.broadcast_to(m.a.offset, x.shape)), a=link),
        build_port(lambda m, x: T.leaky_relu(0.1 * x.tanh() + m.a.offset, slope), a=module),
        (4,),
    )


def build_lstm_pair(slope):
    def run_reference(model, x):
        return F.leaky_relu(model.stack(None, None, list(F.separate(0.1 * F.tanh(x))))[0])

    stack = nn.LSTM(2, 3, batch_first=True)
    port = build_port(lambda m, x: T.leaky_relu(m.stack(0.1 * x.tanh())[1][0], slope), stack=stack)
    return build_reference(run_reference, stack=L.NStepLSTM(1, 2, 3, 0.0)), port, (4, 2)


@pytest.mark.parametrize("build_pair", [build_custom_offset_pair, build_lstm_pair])
def test_offset_of_any_name_is_tested_with_both_signs(build_pair):
    """With positive shifts alone, the activation would never receive a negative input."""
    assert verify_model(*build_pair(0.2)).verdict == "agrees"
    assert "slope is 0.01" in get_first_failure(*build_pair(0.01)).cause


def build_custom_gain_pair(initial_value, reference_fn, port_fn):
    link, module = chainer.Link(), nn.Module()
    with link.init_scope():
        link.gain = chainer.Parameter(initial_value, (4,))
    module.gain = create_parameter(4)
    return (
        build_reference(lambda m, x: x * F.broadcast_to(reference_fn(m.a.gain), x.shape), a=link),
        build_port(lambda m, x: x * port_fn(m.a.gain), a=module),
        (4,),
    )


@pytest.mark.parametrize(
    ("initial_value", "reference_fn", "correct_fn", "faulty_fn"),
    [
        (1.0, F.identity, torch.clone, torch.abs),
        (0.0, lambda s: F.exp(F.clip(s, -20.0, 2.0)), lambda s: s.clamp(-20, 2).exp(), lambda s: s.clamp(max=2).exp()),
        (14.0, lambda s: F.clip(s, -1e9, 100.0), lambda s: s.clamp(max=100), torch.clone),
        (0.0, lambda s: F.sqrt(s + 0.001), lambda s: (s + 0.001).sqrt(), torch.sqrt),
    ],
)
def test_custom_parameter_is_tested_at_extreme_values(initial_value, reference_fn, correct_fn, faulty_fn):
    assert verify_model(*build_custom_gain_pair(initial_value, reference_fn, correct_fn)).verdict == "agrees"
    assert get_first_failure(*build_custom_gain_pair(initial_value, reference_fn, faulty_fn))


def test_hard_coded_batch_size_is_detected():
    assert "batch of 3" in get_first_failure(*wrap_in_layers(lambda x: x / len(x), lambda x: x / 8, 128)).detail
    report = verify_model(*wrap_in_layers(lambda x: x.reshape(8, 128), lambda x: x.reshape(8, 128), 128))
    assert "Does not apply: in training, on a batch of 3" in report.format_verdict()


def build_embedding_pair(lookup_fn, ignore_label=None, padding_idx=None):
    reference = build_reference(lambda m, ids: m.table(ids), table=L.EmbedID(5000, 3, ignore_label=ignore_label))
    return reference, build_port(lambda m, ids: lookup_fn(m.table, ids), table=nn.Embedding(5000, 3, padding_idx)), (4,)


def test_boundary_embedding_ids_are_tested():
    masked = build_embedding_pair(lambda table, ids: table(ids.clamp(min=0)) * (ids >= 0)[..., None], -1)
    assert verify_model(*masked).verdict == "agrees"
    assert (
        "on the id -1"
        in get_first_failure(*build_embedding_pair(lambda table, ids: table(ids.clamp(min=0)), -1)).detail
    )
    assert "on the id 4999" in get_first_failure(*build_embedding_pair(nn.Embedding.__call__, padding_idx=-1)).detail


def validate_as_normal_scale(s):
    return torch.distributions.Normal(0, s, validate_args=True).scale  # torch.compile switches the default off


@pytest.mark.parametrize(
    ("build_pair", "call"),
    [
        (lambda: wrap_in_layers(lambda x: x, lambda x: x.reshape(8, 128), 128), "on a batch of 3"),
        (lambda: build_embedding_pair(nn.Embedding.__call__, -1), "on the id -1"),
        (lambda: build_custom_gain_pair(1.0, F.identity, validate_as_normal_scale), "near -1"),
    ],
)
def test_exception_in_port_only_is_inconclusive(build_pair, call):
    with pytest.raises(CouldNotCheck, match=f"{call}: the Chainer model has a result, but the port raises"):
        verify_model(*build_pair())


def test_user_inputs_allow_fixed_batch_size():
    reference, port, _ = wrap_in_layers(lambda x: x, lambda x: x.reshape(8, 128), 128)
    batch = np.random.default_rng(0).standard_normal((8, 2, 4, 4))
    assert verify_model(reference, port, inputs=(batch,)).verdict == "agrees"


class CappedMixing(nn.Module):
    """Uses a private generator, so its draws must be recovered from the output, which fails where `cap` clamps it."""

    def __init__(self, cap, seed):
        super().__init__()
        self.cap, self.random = cap, np.random.default_rng(seed)

    def forward(self, x):
        if not self.training:
            return x
        r, theta = self.random.normal(0, 0.2, len(x)), self.random.uniform(-np.pi, np.pi, len(x))
        a, b = (torch.from_numpy(r * f(theta)).to(x.dtype).view(-1, 1, 1, 1) for f in (np.cos, np.sin))
        return x + (a * x + b * x[self.random.permutation(len(x))]).clamp(-self.cap, self.cap)


def test_unrecoverable_draws_at_large_values_are_inconclusive():
    def verify_capped_model(cap):
        model = torch_port.build_model("resnet8", method="mixfeat")
        for seed, name in enumerate(torch_port.random_layers(model)):
            model.set_submodule(name, CappedMixing(cap, seed))
        return verify_model("resnet8", model, (3, 8, 8), method="mixfeat")

    assert "Does not apply" not in verify_capped_model(np.inf).format_verdict()
    with pytest.raises(CouldNotCheck, match="values near 1000: the outputs differ"):
        verify_capped_model(500)


def make_stochastic_branch(draw, rate, branch):
    """A function that applies `branch` with probability `rate`, else the identity, as in stochastic depth."""
    return lambda x: branch(x) if draw() < rate else x


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), lambda: random.random()], ids=["torch", "python"])
def test_rare_branch_is_compared(draw):
    def build_pair(rate, port_rate, factor):
        reference_fn = make_stochastic_branch(lambda: np.random.rand(), rate, lambda x: 0 * x)
        return wrap_in_layers(reference_fn, make_stochastic_branch(draw, port_rate, lambda x: factor * x), 128)

    assert verify_model(*build_pair(0.02, 0.02, 0)).verdict == "agrees"
    complement_branch = make_stochastic_branch(lambda: 1 - draw(), 0.02, lambda x: 0 * x)
    assert (
        verify_model(build_pair(0.02, 0, 0)[0], *wrap_in_layers(None, complement_branch, 128)[1:]).verdict == "agrees"
    )
    for faulty_arguments in ((0.02, 0.02, -1), (0, 0.001, 0), (0.05, 0.1, 0)):
        assert get_first_failure(*build_pair(*faulty_arguments))


@pytest.mark.full
def test_two_rare_branches_with_one_complemented_draw_are_inconclusive():
    def combine_branches(first, second):
        return lambda x: make_stochastic_branch(second, 0.01, lambda x: -x)(
            make_stochastic_branch(first, 0.01, lambda x: 0 * x)(x)
        )

    def draw_uniform():
        return np.random.rand()

    with pytest.raises(CouldNotCheck, match="cannot be matched"):
        verify_model(
            *wrap_in_layers(
                combine_branches(draw_uniform, draw_uniform),
                combine_branches(draw_uniform, lambda: 1 - draw_uniform()),
                128,
            )
        )


def test_rejection_sampling_loop_terminates():
    def scale_by_rejection_sample(x):
        while (u := np.random.rand()) > 0.9:
            pass
        return x * float(u)

    assert verify_model(*wrap_in_layers(scale_by_rejection_sample, scale_by_rejection_sample, 128)).verdict == "agrees"


def build_weight_transform_pair(reference_fn, port_fn):
    """Linear layers whose weights pass through a function. The fan-in keeps all random weights far below 1."""
    return (
        build_reference(lambda m, x: F.linear(x, reference_fn(m.a.W), m.a.b), a=L.Linear(400, 3)),
        build_port(lambda m, x: T.linear(x, port_fn(m.a.weight), m.a.bias), a=nn.Linear(400, 3)),
        (400,),
    )


@pytest.mark.parametrize("faulty_fn", [torch.clone, lambda w: w.clamp(min=-1), lambda w: w.clamp(max=1)])
def test_weight_clipping_mismatch_is_detected(faulty_fn):
    def clip_weight(w):
        return F.clip(w, -1.0, 1.0)

    assert verify_model(*build_weight_transform_pair(clip_weight, lambda w: w.clamp(-1, 1))).verdict == "agrees"
    assert get_first_failure(*build_weight_transform_pair(clip_weight, faulty_fn))


def test_row_norm_constraint_is_detected():
    assert get_first_failure(*build_weight_transform_pair(F.identity, lambda w: w.renorm(2, 0, 5)))


def test_gradient_clipping_hook_is_detected():
    def clip_gradient(x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient.clamp(-100, 100))
        return x

    assert "large weights and gradients" in get_first_failure(*wrap_in_layers(lambda x: x, clip_gradient, 128)).detail


def test_equal_momentum_is_not_reported_as_cause():
    """Simulates a batch mean perturbed by another fault that is too small to localize."""
    x, before = np.random.default_rng(0).normal(1, 1, (8, 3)), np.zeros(3)
    call = LayerCall("bn", 0, 0, x, None, {"momentum": 1 - 0.9})

    def find_cause(momentum):
        state = StateEvidence(None, "running_mean", before, 0.1 * x.mean(0), momentum * x.mean(0), call, True)
        cause = find_matching_cause(STATE_CAUSES, state)
        return cause and render_text(cause)

    assert "momentum is 0.2" in find_cause(0.2) and find_cause(0.1 + 1e-9) is None


def test_squeeze_of_batch_axis_is_detected():
    reference = build_reference(lambda m, x: F.mean(m.a(x), (2, 3)), a=L.Convolution2D(2, 8, 1))
    port = build_port(lambda m, x: T.adaptive_avg_pool2d(m.a(x), 1).squeeze(), a=nn.Conv2d(2, 8, 1))
    assert "batch of 1" in str(get_first_failure(reference, port, (2, 4, 4)))
