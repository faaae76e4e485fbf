"""Dropout that PyTorch applies inside one operator: between recurrent layers, and on attention's weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from torch import nn

from parity_tests import CouldNotCheck, ParityError, verify_model
from parity_tests.backends.patching.draws import Coupling, DrawStream
from parity_tests.backends.patching.torch_random import inject_random_numbers

pytest.importorskip("chainer")

from generated_pairs import F, L
from small_pairs import build_port, build_reference

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SEQUENCES = ([np.random.default_rng(length).normal(size=(length, 2)) for length in (3, 5, 2)],)
RNN_CLASSES = {"LSTM": nn.LSTM, "GRU": nn.GRU, "RNNTanh": nn.RNN}


def build_rnn_pair(kind, layout, rate, bidirectional=False):
    def run_reference(model, xs):
        initial_states = (None, None) if kind == "LSTM" else (None,)
        final_state, *_, ys = model.stack(*initial_states, xs if layout == "packed" else list(F.separate(xs)))
        return final_state, F.pad_sequence(ys)

    def run_port(model, xs):
        if layout == "packed":
            ys, final_state = model.stack(nn.utils.rnn.pack_sequence(xs, enforce_sorted=False))
            ys = nn.utils.rnn.pad_packed_sequence(ys, batch_first=True)[0]
        elif layout == "time first":
            ys, final_state = model.stack(xs.transpose(0, 1))
            ys = ys.transpose(0, 1)
        else:
            ys, final_state = model.stack(xs)
        return final_state[0] if kind == "LSTM" else final_state, ys

    link = getattr(L, f"NStep{'Bi' * bidirectional}{kind}")(3, 2, 4, 0.3)
    module = RNN_CLASSES[kind](2, 4, 3, dropout=rate, batch_first=layout == "batch first", bidirectional=bidirectional)
    inputs = {"inputs": SEQUENCES} if layout == "packed" else {"input_shape": (3, 2)}
    return {
        "chainer_model": build_reference(run_reference, stack=link),
        "torch_model": build_port(run_port, stack=module),
        **inputs,
    }


def build_attention_pair(form, rate):
    def run_reference(model, x):
        def split_heads(layer):
            y = layer(x.reshape(-1, 4)).reshape(len(x), 3, 2, 2)
            return y.transpose(0, 2, 1, 3).reshape(-1, 3, 2)

        q, k, v = split_heads(model.q), split_heads(model.k), split_heads(model.v)
        y = F.matmul(F.dropout(F.softmax(F.matmul(q, k, transb=True) / 2**0.5, 2), 0.3), v)
        return model.out(y.reshape(len(x), 2, 3, 2).transpose(0, 2, 1, 3).reshape(-1, 4))

    def run_functional_port(model, x):
        q, k, v = (layer(x).view(len(x), 3, 2, 2).transpose(1, 2) for layer in (model.q, model.k, model.v))
        y = T.scaled_dot_product_attention(q, k, v, dropout_p=rate if model.training else 0.0)
        return model.out(y.transpose(1, 2).reshape(-1, 4))

    def run_module_port(model, x):
        return model.all(x, x, x, need_weights=form == "module with weights")[0].reshape(-1, 4)

    names = ("q", "k", "v", "out")
    torch_model = build_port(run_module_port, all=nn.MultiheadAttention(4, 2, rate, batch_first=True))
    if form == "function":
        torch_model = build_port(run_functional_port, **{name: nn.Linear(4, 4) for name in names})
    chainer_model = build_reference(run_reference, **{name: L.Linear(4, 4) for name in names})
    return {"chainer_model": chainer_model, "torch_model": torch_model, "input_shape": (3, 4)}


PAIRS = [
    *((build_rnn_pair, ("LSTM", layout)) for layout in ("batch first", "time first", "packed")),
    (build_rnn_pair, ("GRU", "packed")),
    (build_rnn_pair, ("RNNTanh", "batch first")),
    *((build_attention_pair, (form,)) for form in ("function", "module", "module with weights")),
]


@pytest.mark.parametrize("environment", ["default", pytest.param("7.8.1", marks=pytest.mark.chainer7)])
@pytest.mark.parametrize(("build_pair", "arguments"), PAIRS)
def test_equal_dropout_rate_agrees(build_pair, arguments, environment):
    assert verify_model(**build_pair(*arguments, 0.3)).verdict == "agrees"


@pytest.mark.parametrize(("build_pair", "arguments"), [PAIRS[2], PAIRS[6]])
def test_unequal_dropout_rate_differs(build_pair, arguments):
    with pytest.raises(ParityError):
        verify_model(**build_pair(*arguments, 0.1))


@pytest.mark.full
def test_per_direction_dropout_masks_do_not_pass():
    with pytest.raises((ParityError, CouldNotCheck)):
        verify_model(**build_rnn_pair("GRU", "packed", 0.3, bidirectional=True))


@pytest.mark.parametrize("options", [{"is_causal": True, "scale": 0.3}, {"enable_gqa": True}])
def test_patched_attention_without_noise_matches_pytorch(options):
    q = torch.randn(2, 4, 3, 5, dtype=torch.float64)
    k, v = torch.randn(2, 2, 2 if "enable_gqa" in options else 4, 3, 5, dtype=torch.float64)
    function = T.scaled_dot_product_attention
    noiseless_attention = inject_random_numbers(
        function, function.__name__, (), {}, DrawStream(Coupling(suppress_noise=True), 0, True)
    )
    torch.testing.assert_close(noiseless_attention(q, k, v, None, 0.5, **options), 2 * function(q, k, v, **options))
