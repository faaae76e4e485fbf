"""Third-party pairs other than image classifiers: ChainerRL against PFRL, and links against modules."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiers import mark_full_except
from torch import nn

from parity_tests import ParityError, verify_model
from parity_tests.backends.pytree import tree_leaves_with_path, tree_map_with_path
from parity_tests.convert import convert_checkpoint

pytest.importorskip("chainer")

from generated_pairs import F, L, chainer
from small_pairs import build_port, build_reference

pytestmark = [pytest.mark.chainer7, pytest.mark.filterwarnings("ignore")]


def draw_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def make_library_pair(name, *arguments, inputs, pfrl_name=None):
    """Return factories of the class `name` in ChainerRL and in PFRL (there `pfrl_name`, if set), and `inputs`."""

    def build_model(package, path):
        module, _, attribute = f"{package}.{path}".rpartition(".")
        return getattr(importlib.import_module(module), attribute)(*arguments)

    return (
        lambda: build_model("chainerrl", name),
        lambda: build_model("pfrl", pfrl_name or name.replace("links.", "nn.")),
        inputs,
    )


def make_policy_pair(name, *arguments, head, outputs=3, hidden=(8,), **options):
    """ChainerRL's policy, against PFRL's MLP with one of its heads."""
    return (
        lambda: getattr(importlib.import_module("chainerrl.policies"), name)(*arguments, **options),
        lambda: nn.Sequential(
            importlib.import_module("pfrl.nn").MLP(5, outputs, hidden), head(importlib.import_module("pfrl.policies"))
        ),
        VECTORS,
    )


def make_rnn_pair(link, module):
    state_count = 2 if module is nn.LSTM else 1

    def run_reference(model, x):
        *last, ys = model.rnn(*[None] * state_count, list(F.separate(x)))
        return F.stack(ys), last[0] if state_count == 1 else tuple(last)

    return (
        lambda: build_reference(run_reference, rnn=link(2, 5, 4, 0.0)),
        lambda: module(5, 4, 2, batch_first=True, bidirectional="Bi" in link.__name__),
        (draw_normal(3, 6, 5),),
    )


def make_variable_length_pair():
    def run_port(model, xs):
        return model.rnn(nn.utils.rnn.pack_sequence(xs, enforce_sorted=False))[1]

    sequences = [draw_normal(length, 5) for length in (2, 6, 4)]
    create_reference = lambda: build_reference(lambda m, xs: m.rnn(None, xs)[0], rnn=L.NStepGRU(1, 5, 4, 0.0))  # noqa: E731
    return create_reference, lambda: build_port(run_port, rnn=nn.GRU(5, 4)), (sequences,)


VECTORS = (draw_normal(6, 5),)
ACTIONS = (draw_normal(6, 5), draw_normal(6, 2))
FRAMES = (abs(draw_normal(2, 4, 84, 84)),)
BOX = SimpleNamespace(low=np.float32([-1, -2]), high=np.float32([1, 2]))
# name: (Chainer model factory, PyTorch model factory, inputs)
AGREEING = {
    "MLP": make_library_pair("links.MLP", 5, 3, (8, 8), inputs=VECTORS),
    "NIPS DQN head": make_library_pair("links.NIPSDQNHead", inputs=FRAMES, pfrl_name="nn.SmallAtariCNN"),
    "Nature DQN head": make_library_pair("links.NatureDQNHead", inputs=FRAMES, pfrl_name="nn.LargeAtariCNN"),
    "dueling DQN": make_library_pair("q_functions.DuelingDQN", 3, inputs=FRAMES),
    "distributional dueling DQN": make_library_pair("q_functions.DistributionalDuelingDQN", 3, 5, -1, 1, inputs=FRAMES),
    "discrete Q": make_library_pair("q_functions.FCStateQFunctionWithDiscreteAction", 5, 3, 8, 2, inputs=VECTORS),
    "distributional Q": make_library_pair(
        "q_functions.DistributionalFCStateQFunctionWithDiscreteAction", 5, 3, 7, -1, 1, 8, 2, inputs=VECTORS
    ),
    "quadratic Q": make_library_pair("q_functions.FCQuadraticStateQFunction", 5, 2, 8, 2, BOX, inputs=VECTORS),
    "state-action Q": make_library_pair("q_functions.FCSAQFunction", 5, 2, 8, 2, inputs=ACTIONS),
    "late-action Q": make_library_pair("q_functions.FCLateActionSAQFunction", 5, 2, 8, 2, inputs=ACTIONS),
    "cosine basis": make_library_pair("agents.iqn.CosineBasisLinear", 4, 3, inputs=(abs(draw_normal(6, 5)) % 1,)),
    "noisy linear": (
        lambda: importlib.import_module("chainerrl.links").FactorizedNoisyLinear(L.Linear(5, 3)),
        lambda: importlib.import_module("pfrl.nn").FactorizedNoisyLinear(nn.Linear(5, 3)),
        VECTORS,
    ),
    "softmax policy": make_policy_pair(
        "FCSoftmaxPolicy", 5, 3, 1, 8, head=lambda heads: heads.SoftmaxCategoricalHead()
    ),
    "Gaussian policy": make_policy_pair(
        "FCGaussianPolicyWithStateIndependentCovariance",
        5,
        3,
        1,
        8,
        var_type="diagonal",
        head=lambda heads: heads.GaussianHeadWithStateIndependentCovariance(3, "diagonal"),
    ),
    "Gaussian policy of two heads": make_policy_pair(
        "FCGaussianPolicy",
        5,
        3,
        1,
        8,
        var_type="diagonal",
        outputs=6,
        head=lambda heads: heads.GaussianHeadWithDiagonalCovariance(),
    ),
    "LSTM stack": make_rnn_pair(L.NStepLSTM, nn.LSTM),
    "bidirectional LSTM": make_rnn_pair(L.NStepBiLSTM, nn.LSTM),
    "GRU stack": make_rnn_pair(L.NStepGRU, nn.GRU),
    "bidirectional GRU": make_rnn_pair(L.NStepBiGRU, nn.GRU),
    "plain RNN": make_rnn_pair(L.NStepRNNTanh, nn.RNN),
    "sequences of unequal length": make_variable_length_pair(),
    "LSTM cell": (
        lambda: build_reference(lambda m, x, h, c: m.cell(c, h, x)[::-1], cell=L.StatelessLSTM(5, 4)),
        lambda: build_port(lambda m, x, h, c: m.cell(x, (h, c)), cell=nn.LSTMCell(5, 4)),
        (draw_normal(6, 5), draw_normal(6, 4), draw_normal(6, 4) ** 2),
    ),
    "embedding": (lambda: L.EmbedID(9, 4), lambda: nn.Embedding(9, 4), (np.arange(12).reshape(3, 4) % 9,)),
    "1-D convolution": (
        lambda: L.ConvolutionND(1, 3, 4, 3, 2, 1),
        lambda: nn.Conv1d(3, 4, 3, 2, 1),
        (draw_normal(2, 3, 9),),
    ),
    "3-D deconvolution": (
        lambda: L.DeconvolutionND(3, 2, 3, 2, 2),
        lambda: nn.ConvTranspose3d(2, 3, 2, 2),
        (draw_normal(2, 2, 3, 3, 3),),
    ),
    "group normalisation": (lambda: L.GroupNormalization(2, 6), lambda: nn.GroupNorm(2, 6), (draw_normal(3, 6, 4),)),
    "bilinear": (lambda: L.Bilinear(5, 2, 3, nobias=True), lambda: nn.Bilinear(5, 2, 3, bias=False), ACTIONS),
}
EPS_CAUSE = "BatchNorm eps is 1e-5; the reference has 2e-5"
DIFFERING = {
    # ChainerRL normalises a batch before it updates the statistics, and PFRL after.
    "empirical normalisation": (
        make_library_pair("links.EmpiricalNormalization", 5, inputs=VECTORS),
        "EmpiricalNormalization",
    ),
    "MLP with BatchNorm": (make_library_pair("links.MLPBN", 5, 3, (8,), inputs=VECTORS), EPS_CAUSE),
    "state-action Q with BatchNorm": (
        make_library_pair("q_functions.FCBNSAQFunction", 5, 2, 8, 1, inputs=ACTIONS),
        EPS_CAUSE,
    ),
    "layer normalisation": (
        (lambda: L.LayerNormalization(5), lambda: nn.LayerNorm(5), VECTORS),
        "eps is 1e-5; the reference has 1e-6",
    ),
    "GRU cell": (
        (
            lambda: build_reference(lambda m, x, h: m.cell(h, x), cell=L.StatelessGRU(5, 2)),
            lambda: build_port(lambda m, x, h: m.cell(x, h), cell=nn.GRUCell(5, 2)),
            ACTIONS,
        ),
        "reset gate",
    ),
}


def measure_direct_error(reference, port, inputs):
    """The maximum relative error of the outputs at inference, in float32 and without the verifier."""
    with chainer.using_config("train", False):
        expected = dict(
            tree_leaves_with_path(
                reference(*tree_map_with_path(inputs, lambda _, a: a if a.dtype.kind == "f" else a.astype("i"))),
                chainer.Variable,
            )
        )
    actual = dict(
        tree_leaves_with_path(port.eval()(*tree_map_with_path(inputs, lambda _, a: torch.tensor(a))), torch.Tensor)
    )
    expected, actual = tree_map_with_path([expected, actual], lambda _, array: array)
    return max(abs(actual[name] - y).max() / abs(y).max() for name, y in expected.items())


def iter_converted_models(directory, create_reference, create_port, inputs, **options):
    """Yield (reference, port) for each direction of conversion. The target's own framework loads the weights."""
    reference, port = create_reference(), create_port()
    measure_direct_error(reference, port, inputs)  # initializes lazy links
    chainer.serializers.save_npz(str(directory / "a.npz"), reference)
    convert_checkpoint(directory / "a.npz", directory / "a.pt", create_reference, create_port, inputs=inputs, **options)
    port.load_state_dict(torch.load(directory / "a.pt", weights_only=True))
    yield reference, port
    reference, port = create_reference(), create_port()
    torch.save(port.state_dict(), directory / "b.pt")
    convert_checkpoint(directory / "b.pt", directory / "b.npz", create_reference, create_port, inputs=inputs, **options)
    chainer.serializers.load_npz(str(directory / "b.npz"), reference)
    yield reference, port


def mark_slow_cases(table):
    return [
        pytest.param(name, marks=pytest.mark.full if "DQN" in name and "NIPS" not in name else ()) for name in table
    ]


@pytest.mark.parametrize("name", mark_slow_cases(AGREEING))
def test_library_pair_agrees_and_its_weights_convert(name, tmp_path, monkeypatch):
    create_reference, create_port, inputs = AGREEING[name]
    assert verify_model(create_reference, create_port, inputs=inputs).verdict == "agrees"
    for models in iter_converted_models(tmp_path, create_reference, create_port, inputs):
        with monkeypatch.context() as patch:  # the noisy layer draws at inference too
            patch.setattr(np.random, "standard_normal", lambda size, **_: np.ones(size))
            patch.setattr(torch, "normal", lambda mean, std, size, **_: torch.ones(size))
            assert measure_direct_error(*models, inputs) < 1e-5


@pytest.mark.parametrize("name", mark_full_except(AGREEING, ("MLP", "noisy linear", "Gaussian policy", "GRU stack")))
def test_injected_gradient_fault_is_detected(name):
    create_reference, create_correct_port, inputs = AGREEING[name]

    def create_faulty_port():
        model = create_correct_port()
        parameters = list(model.parameters())
        parameters[len(parameters) // 2].register_hook(lambda gradient: 1.001 * gradient)
        return model

    with pytest.raises(ParityError):
        verify_model(create_reference, create_faulty_port, inputs=inputs)


@pytest.mark.parametrize("name", DIFFERING)
def test_reported_difference_reproduces_without_the_verifier(name, tmp_path):
    (create_reference, create_port, inputs), pattern = DIFFERING[name]
    with pytest.raises(ParityError, match=pattern):
        verify_model(create_reference, create_port, inputs=inputs)
    models = next(iter_converted_models(tmp_path, create_reference, create_port, inputs, check=False))
    scaled_inputs = (tree_map_with_path(inputs, lambda _, a, scale=scale: scale * a) for scale in (1, 0.01))
    assert max(measure_direct_error(*models, arrays) for arrays in scaled_inputs) > 2e-6
