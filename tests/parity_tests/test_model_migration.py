"""`verify model` on typical migrations: state, constants, user inputs and weights, layouts, and known faults."""

import contextlib
import json
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from safetensors.numpy import save_file
from torch import nn

from parity_tests import CouldNotCheck, ParityError, verify_model
from parity_tests.convert import convert_checkpoint
from parity_tests.diagnosis import checkpoints, layers, models, ncmn, optimizers, paths

pytest.importorskip("chainer")

from generated_pairs import F, FunctionLayer, L, chainer, chainer_ref, create_parameter
from model_ports import Net, build_vanilla_net
from small_pairs import build_port, build_reference, get_first_failure, wrap_in_layers

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
ROOT = Path(__file__).parents[2]


def build_layer_norm_pair(function):
    def forward(module, x):
        return function(x - x.mean(1, keepdim=True), x) * module.weight + module.bias

    return (
        build_reference(lambda m, x: m.n(x), n=L.LayerNormalization(5)),
        FunctionLayer(forward, weight=create_parameter(5), bias=create_parameter(5)),
        (5,),
    )


def build_recurrent_pair(link, step, **modules):
    def run_reference(model, x):
        model.cell.reset_state()
        return [model.cell(x_t) for x_t in F.separate(x, 1)][-1]

    def run_port(model, x):
        state = (x.new_zeros(len(x), 3),) * 2
        for x_t in x.unbind(1):
            state = step(model, x_t, *state)
        return state[0]

    return build_reference(run_reference, cell=link), build_port(run_port, **modules), (4, 2)


def run_lstm_with_block_gates(model, x, h, c):
    i, f, g, o = (model.upward(x) + model.lateral(h)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def build_spectral_norm_pair(should_update_u):
    def run_reference(model, x):
        weight, u = model.layer.W, model.layer.u
        u = weight.array @ (weight.array.T @ u)
        if chainer.config.train:
            model.layer.u = u / np.linalg.norm(u)
        return F.linear(x, weight) / np.linalg.norm(u)

    def run_port(module, x):
        u = module.weight.detach() @ (module.weight.detach().T @ module.u)
        if should_update_u(module.training):
            module.u = u / u.norm()
        return T.linear(x, module.weight) / u.norm()

    def create_reference():
        link = L.Linear(4, 3, nobias=True)
        link.add_persistent("u", np.random.normal(size=3).astype("f"))
        return build_reference(run_reference, layer=link)

    return create_reference, lambda: FunctionLayer(run_port, weight=create_parameter(3, 4), u=torch.randn(3)), (4,)


def build_loss_pair(**options):
    inputs = (np.random.default_rng(0).normal(size=(6, 4)), np.array([0, 1, 2, 0, 1, 2]))
    reference = build_reference(lambda m, x, t: F.softmax_cross_entropy(m.a(x), t, ignore_label=0), a=L.Linear(4, 3))
    return reference, build_port(lambda m, x, t: T.cross_entropy(m.a(x), t, **options), a=nn.Linear(4, 3)), None, inputs


def build_embedding_pair(masked):
    reference = build_reference(lambda m, ids: F.sum(m.table(ids), 1), table=L.EmbedID(5, 3, ignore_label=0))
    port = build_port(
        lambda m, ids: (m.table(ids) * ((ids != 0) | (not masked))[..., None]).sum(1), table=nn.Embedding(5, 3, 0)
    )
    return reference, port, (4,)


def build_lrn_pair(alpha):
    return wrap_in_layers(F.local_response_normalization, lambda x: T.local_response_norm(x, 5, alpha, 0.75, 2), 128)


def build_resize_pair(align_corners):
    return wrap_in_layers(
        lambda x: F.resize_images(x, (3, 3)), lambda x: T.interpolate(x, (3, 3), None, "bilinear", align_corners), 72
    )


KNOWN_FAULTS = {
    "flattened channels-last": lambda: wrap_in_layers(F.identity, lambda x: x.permute(0, 2, 3, 1), 128),
    "align_corners=False": lambda: build_resize_pair(False),
    "divides α by its size": lambda: build_lrn_pair(1e-4),
    "pixel_shuffle reads the channels": lambda: wrap_in_layers(lambda x: F.depth2space(x, 2), nn.PixelShuffle(2), 128),
    "is relu; the reference has clipped_relu": lambda: wrap_in_layers(F.clipped_relu, T.relu, 128),
    "hardsigmoid has the slope 1/6": lambda: wrap_in_layers(F.hard_sigmoid, T.hardsigmoid, 128),
    "normalize divides by max": lambda: wrap_in_layers(F.normalize, T.normalize, 128),
    "the softplus beta is 1; the reference has 2": lambda: wrap_in_layers(lambda x: F.softplus(x, 2), T.softplus, 128),
    "the clamp min is -1; the reference has -2": lambda: wrap_in_layers(
        lambda x: F.clip(x, -2.0, 2.0), lambda x: x.clamp(-1, 2), 128
    ),
    "the add constant is 1e-6; the reference has 1e-8": lambda: wrap_in_layers(
        lambda x: F.log(x * x + 1e-8), lambda x: (x * x + 1e-6).log(), 128
    ),
    "eps is added twice": lambda: build_layer_norm_pair(lambda c, x: c / (x.var(1, False, True) + 2e-6).sqrt()),
    "unbiased std plus eps": lambda: build_layer_norm_pair(lambda c, x: c / (x.std(1, keepdim=True) + 1e-6)),
    "eps outside the square root": lambda: build_layer_norm_pair(lambda c, x: c / (x.std(1, False, True) + 1e-6)),
    "the reference is at fault": lambda: build_layer_norm_pair(lambda c, x: c / (x.var(1, False, True) + 1e-6).sqrt()),
    "gate order": lambda: build_recurrent_pair(
        L.LSTM(2, 3), run_lstm_with_block_gates, upward=nn.Linear(2, 12), lateral=nn.Linear(3, 12, False)
    ),
    "reset gate": lambda: build_recurrent_pair(
        L.GRU(2, 3), lambda m, x, h, _: (m.cell(x, h), None), cell=nn.GRUCell(2, 3)
    ),
    "u is updated at inference": lambda: build_spectral_norm_pair(lambda training: True),
    "u is never updated": lambda: build_spectral_norm_pair(lambda training: False),
    "zeros for its ignore_label 0": lambda: build_embedding_pair(masked=False),
    "ignores the label -100; the reference's ignores 0": build_loss_pair,
}
FIXED_PAIRS = {
    "align_corners": lambda: build_resize_pair(True),
    "LRN": lambda: build_lrn_pair(5e-4),
    "LSTMCell": lambda: build_recurrent_pair(
        L.LSTM(2, 3), lambda m, x, *state: m.cell(x, state), cell=nn.LSTMCell(2, 3)
    ),
    "spectral norm": lambda: build_spectral_norm_pair(lambda training: training),
    "embedding": lambda: build_embedding_pair(masked=True),
    "loss": lambda: build_loss_pair(ignore_index=0),
}


def build_arguments(build_pair):
    reference, port, shape, *inputs = build_pair()
    return {"chainer_model": reference, "torch_model": port, "input_shape": shape, "inputs": next(iter(inputs), None)}


@pytest.mark.parametrize("expected_cause", KNOWN_FAULTS)
def test_known_fault_is_reported_with_its_cause(expected_cause):
    assert expected_cause in (get_first_failure(**build_arguments(KNOWN_FAULTS[expected_cause])).cause or "unknown")


@pytest.mark.parametrize("name", FIXED_PAIRS)
def test_fixed_port_agrees(name):
    assert verify_model(**build_arguments(FIXED_PAIRS[name])).verdict == "agrees"


def test_pitfalls_page_lists_every_cause():
    page = (ROOT / "docs" / "pitfalls.md").read_text("utf-8")
    tables = (*paths.CAUSES, *layers.OUTPUT_CAUSES, *layers.STATE_CAUSES, *layers.GRADIENT_CAUSES, *models.CAUSES)
    tables += tuple(checkpoints.CAUSES)
    names = {
        *(cause.name for cause in tables),
        *ncmn.FAULTS,
        *(name for rule in optimizers.FAULTS.values() for name in rule),
    }
    assert sorted(name for name in names if f"`{name}`" not in page) == []


def build_two_head_pair(reference_fn, port_fn, names=("mu", "logvar")):
    return (
        build_reference(lambda m, x: reference_fn(m.mu(x), m.logvar(x)), mu=L.Linear(4, 3), logvar=L.Linear(4, 3)),
        build_port(
            lambda m, x: port_fn(*(m.get_submodule(n)(x) for n in names)),
            **{n: nn.Linear(4, 3) for n in reversed(names)},
        ),
        (4,),
    )


def test_reordered_parallel_layers_are_matched_within_trial_limit(monkeypatch):
    def build_parallel_pair(count):
        link_names, module_names = [f"left{'x' * i}" for i in range(count)], [f"right{'x' * i}" for i in range(count)]
        return (
            build_reference(
                lambda m, x: sum(i * m[name](x) for i, name in enumerate(link_names, 1)),
                **{n: L.Linear(2, 2) for n in link_names},
            ),
            build_port(
                lambda m, x: sum(i * m.get_submodule(n)(x) for i, n in list(enumerate(module_names, 1))[::-1]),
                **{n: nn.Linear(2, 2) for n in module_names},
            ),
            (2,),
        )

    assert verify_model(*build_parallel_pair(5)).verdict == "agrees"
    monkeypatch.setattr("parity_tests.matching.search._TRIAL_LIMIT_BOUNDS", (10, 10))
    with pytest.raises(CouldNotCheck, match="too many ways"):
        verify_model(*build_parallel_pair(5))


def test_state_persists_between_calls():
    def create_port(keeps_state):
        def forward(model, x):
            state = model.cell(x, getattr(model, "state", None))
            model.state = state if keeps_state else None
            return state[0]

        return build_port(forward, cell=nn.LSTMCell(4, 3))

    assert verify_model(L.LSTM(4, 3), create_port(True), (4,)).verdict == "agrees"
    assert get_first_failure(L.LSTM(4, 3), create_port(False), (4,))


def test_lstm_function_agrees_with_pytorch_lstm():
    def run_reference(model, x):
        c = h = np.zeros((len(x), 3), "f")
        for step in F.separate(x, 1):
            c, h = F.lstm(c, model.up(step) + model.across(h))
        return h

    links = {"up": L.Linear(2, 12), "across": L.Linear(3, 12, nobias=True)}
    port = build_port(lambda m, x: m.stack(x)[1][0][0], stack=nn.LSTM(2, 3, batch_first=True))
    assert verify_model(build_reference(run_reference, **links), port, (4, 2)).verdict == "agrees"


@pytest.mark.parametrize("activation", [torch.tanh, torch.sigmoid])
def test_verification_retains_no_arrays(activation):
    def run_verification():
        reference = build_reference(
            lambda m, x: m.b(F.tanh(m.a(x))), a=L.Convolution2D(2, 8, 1), b=L.Convolution2D(8, 8, 1)
        )
        port = build_port(
            lambda m, x: m.second(activation(m.first(x))), first=nn.Conv2d(2, 8, 1), second=nn.Conv2d(8, 8, 1)
        )
        with contextlib.suppress(ParityError):
            verify_model(reference, port, (2, 48, 48))

    run_verification()  # warm-up, so that imports are not measured
    tracemalloc.start()
    try:
        run_verification()
        assert tracemalloc.get_traced_memory()[0] < 8 * 8 * 48 * 48 * 8  # one layer's output
    finally:
        tracemalloc.stop()


def test_difference_at_float32_precision_is_inconclusive():
    assert "1.00001 times" in get_first_failure(*wrap_in_layers(F.tanh, lambda x: 1.00001 * x.tanh(), 128)).cause
    with pytest.raises(CouldNotCheck, match="float32's rounding"):
        verify_model(*wrap_in_layers(F.tanh, lambda x: (1 + 1e-8) * x.tanh(), 128))
    rounded = np.float32(0.1) * np.ones((8, 8, 4, 4), "f")
    assert "float32" in verify_model(*wrap_in_layers(lambda x: x * rounded, lambda x: 0.1 * x, 128)).notes[0]


def test_layers_with_equal_names_are_always_paired():
    assert get_first_failure(*build_two_head_pair(lambda a, b: (a, b), lambda a, b: (b, a)))
    assert (
        verify_model(*build_two_head_pair(lambda a, b: (a, b), lambda a, b: (b, a), ("one", "other"))).verdict
        == "agrees"
    )


class Gaussian(SimpleNamespace):
    pass


def test_distribution_output_is_compared_by_its_parameters():
    def build_gaussian(a, b):
        return Gaussian(mean=a, var=F.sigmoid(b) ** 2)

    assert (
        verify_model(
            *build_two_head_pair(build_gaussian, lambda a, b: torch.distributions.Normal(a, b.sigmoid() + 1e-300))
        ).verdict
        == "agrees"
    )
    assert (
        "variance"
        in get_first_failure(*build_two_head_pair(build_gaussian, lambda a, b: torch.distributions.Normal(a, 2.0))).name
    )


@pytest.mark.parametrize(
    ("reference_fn", "port_fn", "error"),
    [
        (lambda a, b: (a, b, F.argmax(a, 1)), lambda a, b: (a, b, a.argmin(1)), ParityError),
        (lambda a, b: (a, b, 3), lambda a, b: (a, b, 4), ParityError),
        (lambda a, b: (a + b,), lambda a, b: (a + b, a), ParityError),
        (lambda a, b: (a, lambda: b), lambda a, b: (a, lambda: 2 * b), CouldNotCheck),
        (
            lambda a, b: SimpleNamespace(first=a, second=b),
            lambda a, b: SimpleNamespace(first=a, other=b),
            CouldNotCheck,
        ),
        (lambda a, b: {"a": a, "b": b}, lambda a, b: (a, b), CouldNotCheck),
    ],
)
def test_output_mismatch_is_never_ignored(reference_fn, port_fn, error):
    with pytest.raises(error):
        verify_model(*build_two_head_pair(reference_fn, port_fn))


def make_buffer_factories(make_values):
    def create_reference():
        link = chainer.Link()
        link.add_persistent("gain", make_values().astype("f"))
        return build_reference(lambda m, x: m.a(x * np.broadcast_to(m.k.gain, x.shape)), a=L.Linear(4, 3), k=link)

    def create_port(factor=1.0):
        layer = FunctionLayer(lambda m, x: x * m.gain, gain=torch.tensor(factor * make_values(), dtype=torch.float32))
        return build_port(lambda m, x: m.a(m.k(x)), a=nn.Linear(4, 3), k=layer)

    return create_reference, create_port


def test_constant_buffer_is_compared_and_random_buffer_is_copied():
    create_reference, create_port = make_buffer_factories(lambda: np.linspace(0.3, 0.9, 4))
    assert "part of the function" in get_first_failure(create_reference, lambda: create_port(1.001), (4,)).cause
    assert verify_model(*make_buffer_factories(lambda: np.random.normal(size=4)), (4,)).verdict == "agrees"


def test_random_attribute_is_inconclusive():
    def create_reference():
        shift = np.random.normal(size=())
        return build_reference(lambda m, x: m.a(x) + shift, a=L.Linear(4, 3))

    with pytest.raises(CouldNotCheck, match="two constructions"):
        verify_model(create_reference, lambda: nn.Linear(4, 3), (4,))


def test_same_named_modules_of_two_projects_are_isolated(tmp_path):
    sources = {
        "old": "import chainer\ndef Net():\n    return chainer.Sequential(chainer.links.Linear(3, 3), lambda x: K * x)",
        "new": "from torch import nn\nclass Net(nn.Linear):\n    def __init__(self):\n        super().__init__(3, 3)\n"
        "    def forward(self, x):\n        return K * super().forward(x)",
    }
    for factor, (name, source) in enumerate(sources.items(), 1):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.py").write_text(f"K = {factor}")
        (tmp_path / name / "model.py").write_text(f"from config import K\n{source}")
    assert "2 times" in get_first_failure(*(f"{tmp_path / name}/model.py:Net" for name in sources), (3,)).cause


def build_channels_last_pair():
    def forward(module, x):
        return T.conv2d(x, module.kernel.permute(3, 2, 0, 1))

    return (
        build_reference(lambda m, x: m.c(x), c=L.Convolution2D(2, 4, 3, nobias=True)),
        FunctionLayer(forward, kernel=create_parameter(3, 3, 2, 4)),
        (2, 4, 4),
    )


def test_unknown_layout_is_inconclusive_without_weight_map(tmp_path):
    def map_weights(arrays):
        return {"kernel": arrays["c/W"].transpose(2, 3, 1, 0)}

    with pytest.raises(CouldNotCheck, match="--map"):
        verify_model(*build_channels_last_pair())
    with pytest.raises(CouldNotCheck, match="may only move"):
        verify_model(
            *build_channels_last_pair(), weight_map=lambda arrays: {"kernel": 2 * map_weights(arrays)["kernel"]}
        )
    assert verify_model(*build_channels_last_pair(), weight_map=map_weights).verdict == "agrees"
    models = build_channels_last_pair()
    torch.save(models[1].state_dict(), tmp_path / "port.pt")
    convert_checkpoint(tmp_path / "port.pt", tmp_path / "reference.npz", *models, weight_map=map_weights)
    assert np.array_equal(map_weights(np.load(tmp_path / "reference.npz"))["kernel"], models[1].kernel.detach())


def test_inference_only_skips_training():
    reference = build_reference(lambda m, x: F.dropout(m.a(x)), a=L.Linear(4, 3))
    assert (
        "Does not apply: training"
        in verify_model(reference, nn.Linear(4, 3), (4,), inference_only=True).format_verdict()
    )
    assert "dropout (rate 0.5) is missing" in get_first_failure(reference, nn.Linear(4, 3), (4,)).cause


def test_user_weights_expose_fault_that_random_weights_miss(tmp_path):
    reference = build_reference(lambda m, x: m.a(x), a=L.Linear(4, 3))
    port = build_port(lambda m, x: T.linear(x, m.a.weight.clamp(-50, 50), m.a.bias), a=nn.Linear(4, 3))
    assert verify_model(reference, port, (4,)).verdict == "agrees"
    reference.a.W.array[0, 0] = port.a.weight.data[0, 0] = 60
    chainer.serializers.save_npz(str(tmp_path / "model.npz"), L.Classifier(reference))
    torch.save(port.state_dict(), tmp_path / "model.pt")
    files = {"weights": tmp_path / "model.npz", "torch_weights": tmp_path / "model.pt"}
    for key, path in files.items():
        assert "with the given weights" in get_first_failure(reference, port, (4,), **{key: path}).detail
    assert "other weights" in get_first_failure(reference, port, (4,), **files).cause
    with pytest.raises(CouldNotCheck, match="lacks the model's"):
        verify_model(*build_two_head_pair(F.add, torch.add), weights=files["weights"])


def test_command_accepts_run_checkpoint_and_input_file(tmp_path, mixfeat_command):
    state = chainer_ref.get_state(chainer_ref.build_model("resnet8"))
    state |= {name: array + 1 for name, array in state.items() if "running_var" in name}
    save_file(state | {"stem.conv.weight/v": state["stem.conv.weight"]}, tmp_path / "checkpoint.safetensors")
    np.savez(tmp_path / "images.npz", np.random.default_rng(0).normal(size=(4, 3, 8, 8)).astype("f"))
    options = ["--chainer", "resnet8", "--weights", tmp_path, "--inputs", tmp_path / "images.npz", "--json"]
    for model, status in ((Net, 0), (build_vanilla_net, 1)):
        result = mixfeat_command(
            "verify", "model", "--torch", f"{Path(__file__).with_name('model_ports.py')}:{model.__name__}", *options
        )
        assert result.exit_code == status, result.output
        assert any("with the given weights" in check["name"] for check in json.loads(result.stdout)["checks"])
