"""Training resumes in the other framework, from files that its own loader reads."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn, optim

import torch_port
from parity_tests.convert import ConversionError, convert_checkpoint

chainer = pytest.importorskip("chainer")
import chainer.functions as F  # noqa: E402
import chainer.links as L  # noqa: E402
from chainer import optimizers, serializers  # noqa: E402

import chainer_ref  # noqa: E402

RNG = np.random.default_rng(0)
BATCHES = RNG.standard_normal((8, 5, 6)).astype(np.float32)


class ChainerModel(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.left, self.right, self.out = L.Linear(None, 4), L.Linear(6, 4), L.Linear(4, 3)

    def __call__(self, x):
        return F.mean((self.out(F.tanh(self.left(x)) * self.right(x)) - 1) ** 2)


class TorchModel(nn.Module):
    """The layers are declared in a different order, and two are concatenated."""

    def __init__(self):
        super().__init__()
        self.head, self.fused = nn.Linear(4, 3), nn.Linear(6, 8)

    def forward(self, x):
        left, right = self.fused(x).chunk(2, 1)
        return (self.head(left.tanh() * right) - 1).square().mean()


RULES = {
    "sgd": (lambda: optimizers.SGD(0.05), lambda p: optim.SGD(p, 0.05)),
    "momentum": (lambda: optimizers.MomentumSGD(0.05), lambda p: optim.SGD(p, 0.05, 0.9)),
    "adam": (lambda: optimizers.Adam(0.01, eps=1e-14), lambda p: optim.Adam(p, 0.01, eps=1e-14)),
    "amsgrad": (
        lambda: optimizers.Adam(0.01, beta2=0.5, eps=1e-14, amsgrad=True),
        lambda p: optim.Adam(p, 0.01, (0.9, 0.5), 1e-14, amsgrad=True),
    ),
    "adagrad": (lambda: optimizers.AdaGrad(0.05), lambda p: optim.Adagrad(p, 0.05, eps=1e-8)),
    "adadelta": (lambda: optimizers.AdaDelta(), lambda p: optim.Adadelta(p, rho=0.95)),
    "rmsprop": (lambda: optimizers.RMSprop(0.01), lambda p: optim.RMSprop(p, 0.01)),
    "graves": (
        lambda: optimizers.RMSpropGraves(0.002, eps=1e-20),
        lambda p: optim.RMSprop(p, 0.002, 0.95, 1e-10, momentum=0.9, centered=True),
    ),
    "builtin nesterov": (
        lambda: chainer_ref.NesterovAG(weight_decay=0.01),
        lambda p: torch_port.NesterovAG(p, weight_decay=0.01),
    ),
    "builtin ndadam": (chainer_ref.NDAdam, torch_port.NDAdam),
}


def make_setups(chainer_rule, torch_rule, chainer_class=ChainerModel, torch_class=TorchModel):
    def set_up_chainer():
        np.random.seed(0)
        model = chainer_class()
        return model, chainer_rule().setup(model)

    def set_up_torch():
        torch.manual_seed(0)
        model = torch_class()
        return model, torch_rule(model.parameters())

    return set_up_chainer, set_up_torch


def run_steps(model, optimizer, batches):
    step_losses = []
    for x in batches:
        if isinstance(model, nn.Module):
            optimizer.zero_grad()
            (loss := model(torch.from_numpy(x))).backward()
            optimizer.step()
            step_losses.append(loss.item())
        else:
            loss = model(x)
            model.cleargrads()
            loss.backward()
            optimizer.update()
            step_losses.append(float(loss.array))
    return step_losses


def train_and_save_in_chainer(setup, directory):
    model, optimizer = setup()
    run_steps(model, optimizer, BATCHES[:4])
    serializers.save_npz(str(directory / "chainer.npz"), model)
    serializers.save_npz(str(directory / "chainer.state"), optimizer)
    return model, optimizer


def load_in_torch(setup, directory):
    model, optimizer = setup()
    model.load_state_dict(torch.load(directory / "converted.pt", weights_only=True))
    optimizer.load_state_dict(torch.load(directory / "converted.optimizer.pt", weights_only=True))
    return model, optimizer


def convert_to_torch(directory, setups, **options):
    state = directory / "chainer.state"
    return convert_checkpoint(
        directory / "chainer.npz", directory / "converted.pt", *setups, (6,), optimizer_state=state, **options
    )


@pytest.mark.parametrize("environment", ["default", pytest.param("7.8.1", marks=pytest.mark.chainer7)])
@pytest.mark.parametrize("rule", RULES)
def test_training_resumes_across_a_round_trip(tmp_path, rule, environment):
    setups = make_setups(*RULES[rule])
    uninterrupted = train_and_save_in_chainer(setups[0], tmp_path)
    expected = run_steps(*uninterrupted, [*BATCHES[4:], *BATCHES[:4]])
    convert_to_torch(tmp_path, setups)
    model, optimizer = load_in_torch(setups[1], tmp_path)
    if rule != "sgd":  # the weights without the optimiser's state give different losses
        weights_only_model = load_in_torch(setups[1], tmp_path)[0]
        assert not np.allclose(
            run_steps(weights_only_model, RULES[rule][1](weights_only_model.parameters()), BATCHES[4:]),
            expected[:4],
            1e-3,
            0,
        )
    actual = run_steps(model, optimizer, BATCHES[4:])
    torch.save({"epoch": 2, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pth")
    convert_checkpoint(tmp_path / "last.pth", tmp_path / "round_trip.npz", *setups, (6,))
    model, optimizer = setups[0]()
    serializers.load_npz(str(tmp_path / "round_trip.npz"), model)
    serializers.load_npz(str(tmp_path / "round_trip.optimizer.npz"), optimizer)
    np.testing.assert_allclose(actual + run_steps(model, optimizer, BATCHES[:4]), expected, 1e-5)


class ChainerGate(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.gate = L.Linear(6, 3)

    def __call__(self, x):
        return F.mean(F.sigmoid(self.gate(x)) * x[:, :3])


class TorchGate(nn.Module):
    """Its gate is the complement of ChainerGate's, as in the two frameworks' GRUs, so the weights are negated."""

    def __init__(self):
        super().__init__()
        self.keep = nn.Linear(6, 3)

    def forward(self, x):
        return ((1 - self.keep(x).sigmoid()) * x[:, :3]).mean()


def test_negated_weight_negates_only_the_first_moment(tmp_path):
    setups = make_setups(*RULES["adam"], ChainerGate, TorchGate)
    expected = run_steps(*train_and_save_in_chainer(setups[0], tmp_path), BATCHES[4:])
    convert_to_torch(
        tmp_path, setups, weight_map=lambda arrays: {"keep.weight": -arrays["gate/W"], "keep.bias": -arrays["gate/b"]}
    )
    np.testing.assert_allclose(run_steps(*load_in_torch(setups[1], tmp_path), BATCHES[4:]), expected, 1e-5)


class ChainerCell(L.StatelessLSTM):
    def __init__(self):
        super().__init__(6, 3)

    def __call__(self, x):
        step = super().__call__
        return F.mean((step(*step(None, None, x), x)[1] - 1) ** 2)


class TorchCell(nn.LSTMCell):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        return (super().forward(x, super().forward(x))[0] - 1).square().mean()


def test_two_lstm_biases_are_summed(tmp_path):
    """Rounding their sum to float32 must not fail the check."""
    setups = make_setups(*RULES["adam"], ChainerCell, TorchCell)
    model, optimizer = setups[1]()
    run_steps(model, optimizer, BATCHES[:4])
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    messages = convert_checkpoint(tmp_path / "last.pt", tmp_path / "round_trip.npz", *setups, (6,))
    assert any("freeze 'bias_hh'" in message for message in messages)
    model.bias_hh.requires_grad_(False)
    resumed = setups[0]()
    serializers.load_npz(str(tmp_path / "round_trip.npz"), resumed[0])
    serializers.load_npz(str(tmp_path / "round_trip.optimizer.npz"), resumed[1])
    np.testing.assert_allclose(run_steps(*resumed, BATCHES[4:]), run_steps(model, optimizer, BATCHES[4:]), 1e-5)


def test_snapshot_with_two_models_and_a_frozen_layer_resumes(tmp_path):
    def set_up_chainer():
        model, optimizer = make_setups(*RULES["adam"])[0]()
        model.out.disable_update()
        return model, optimizer

    def set_up_torch():
        model = TorchModel()
        return model, RULES["adam"][1](model.fused.parameters())

    first, second = set_up_chainer(), set_up_chainer()
    run_steps(*first, BATCHES[:2]), run_steps(*second, BATCHES[:4])
    batches = chainer.iterators.SerialIterator([0], 1)
    updater = chainer.training.StandardUpdater(batches, {"main": first[1], "other": second[1]})
    trainer = chainer.training.Trainer(updater, lambda trainer: True, str(tmp_path))
    trainer.run()
    serializers.save_npz(str(tmp_path / "snapshot"), trainer)
    convert_checkpoint(
        tmp_path / "snapshot",
        tmp_path / "converted.pt",
        set_up_chainer,
        set_up_torch,
        (6,),
        prefix="updater/model:other",
    )
    actual = run_steps(*load_in_torch(set_up_torch, tmp_path), BATCHES[4:])
    np.testing.assert_allclose(actual, run_steps(*second, BATCHES[4:]), 1e-5)
    model, optimizer = load_in_torch(set_up_torch, tmp_path)
    torch.save({"net": model.state_dict(), "optimizers": [optimizer.state_dict()]}, tmp_path / "last.pt")
    convert_checkpoint(tmp_path / "last.pt", tmp_path / "round_trip.npz", set_up_chainer, set_up_torch, (6,))
    serializers.load_npz(str(tmp_path / "round_trip.optimizer.npz"), set_up_chainer()[1])


def test_scheduled_rate_is_reported_and_integer_step_is_read(tmp_path):
    setups = make_setups(*RULES["adam"])
    model, optimizer = setups[1]()
    run_steps(model, optimizer, BATCHES[:4])
    saved = optimizer.state_dict()
    saved["state"] = {index: state | {"step": 4} for index, state in saved["state"].items()}
    saved["param_groups"][0]["lr"] = 0.002
    torch.save({"model": model.state_dict(), "optimizer": saved}, tmp_path / "last.pt")
    messages = convert_checkpoint(tmp_path / "last.pt", tmp_path / "round_trip.npz", *setups, (6,))
    assert any("lr=0.002, and the setup gives 0.01" in message for message in messages)
    assert np.load(tmp_path / "round_trip.optimizer.npz")["out/W/t"] == 4


def test_run_directory_yields_its_optimizer_state(tmp_path, mixfeat_command):
    sizes = "--epochs 1 --train-size 16 --test-size 16 --batch-size 8"
    options = f"--framework chainer --model resnet8 --method vanilla --dataset synthetic {sizes}"
    assert mixfeat_command("train", *options.split(), "--out", tmp_path / "run").exit_code == 0
    models = [
        lambda package=package: package.build_model("resnet8", method="vanilla")
        for package in (chainer_ref, torch_port)
    ]
    setups = make_setups(*RULES["builtin nesterov"], *models)
    convert_checkpoint(tmp_path / "run", tmp_path / "chainer.npz", *setups, (3, 8, 8))
    velocity = load_file(tmp_path / "run/checkpoint.safetensors")["stem.conv.weight/v"]
    assert velocity.any() and np.array_equal(np.load(tmp_path / "chainer.optimizer.npz")["stem/conv/W/v"], velocity)


@pytest.mark.parametrize(
    ("saved_rule", "chainer_rule", "torch_rule", "message"),
    [
        (optimizers.NesterovAG, None, lambda p: optim.SGD(p, 0.01, 0.9, nesterov=True), "take different steps"),
        (optimizers.Adam, None, lambda p: optim.Adam(p, 0.002), "take different steps"),
        (optimizers.Adam, None, optim.Adamax, "different state keys"),
        (optimizers.MomentumSGD, None, lambda p: optim.SGD(p, 0.01), "different state keys"),
        (optimizers.MomentumSGD, optimizers.Adam, optim.Adam, "saved from another optimiser"),
    ],
)
def test_incompatible_optimizers_are_refused(tmp_path, saved_rule, chainer_rule, torch_rule, message):
    train_and_save_in_chainer(make_setups(saved_rule, torch_rule)[0], tmp_path)
    setups = make_setups(chainer_rule or saved_rule, torch_rule)
    with pytest.raises(ConversionError, match=message):
        convert_to_torch(tmp_path, setups)
    assert not list(tmp_path.glob("converted*"))
    if message == "take different steps":
        convert_to_torch(tmp_path, setups, check=False)
        assert load_in_torch(setups[1], tmp_path)[1].state


def test_missing_state_and_existing_output_are_refused(tmp_path):
    setups = make_setups(*RULES["adam"])
    train_and_save_in_chainer(setups[0], tmp_path)
    with pytest.raises(ConversionError, match="holds no state of this optimiser"):
        convert_checkpoint(tmp_path / "chainer.npz", tmp_path / "converted.pt", *setups, (6,))
    for models in ((setups[0], TorchModel), (ChainerModel, TorchModel), ()):
        with pytest.raises(ConversionError, match=r"gives \(model, optimiser\) for each"):
            convert_checkpoint(
                tmp_path / "chainer.npz",
                tmp_path / "converted.pt",
                *models,
                input_shape=(6,),
                optimizer_state=tmp_path / "chainer.state",
            )
    (tmp_path / "converted.optimizer.pt").write_text("user data")
    with pytest.raises(ConversionError, match="never overwritten"):
        convert_to_torch(tmp_path, setups)
    assert [path.read_text() for path in tmp_path.glob("converted*")] == ["user data"]
