"""`convert` resumes a trainer snapshot at the hyperparameters that its schedule had reached."""

import numpy as np
import pytest
import torch
from torch import nn, optim

import torch_port
from parity_tests.convert import ConversionError, convert_checkpoint

chainer = pytest.importorskip("chainer")
import chainer.links as L  # noqa: E402
from chainer import optimizers, serializers, training  # noqa: E402
from chainer.training.extensions import ExponentialShift, LinearShift  # noqa: E402

INPUTS = np.random.default_rng(0).standard_normal((6, 4), np.float32)
LABELS = np.arange(6, dtype=np.int32) % 3
SAVED_STEP, RESUMED_STEP_COUNT = 11, 3
TRIGGER = (5, "iteration")  # it does not fire in the resumed steps


class TorchClassifier(nn.Linear):
    def forward(self, x, t):
        return nn.functional.cross_entropy(super().forward(x), t.long())


def create_momentum_sgd():
    return optimizers.MomentumSGD(0.1)


def create_torch_sgd(parameters):
    return optim.SGD(parameters, 0.1, 0.9)


def convert_snapshot(directory, create_extensions, returns_schedule, reference_rule, port_rule):
    """Return the messages, and the change of the weight in the resumed steps in Chainer and in PyTorch."""

    def set_up_reference():
        model = L.Classifier(L.Linear(4, 3))
        schedule = [(extension, TRIGGER) for extension in create_extensions()]
        return model, reference_rule().setup(model), schedule

    def set_up_port():
        model = TorchClassifier(4, 3)
        return model, port_rule(model.parameters())

    def build_trainer(step_count):
        model, optimizer, schedule = set_up_reference()
        batches = chainer.iterators.SerialIterator(list(zip(INPUTS, LABELS, strict=True)), 6, shuffle=False)
        updater = training.StandardUpdater(batches, optimizer)
        trainer = training.Trainer(updater, (step_count, "iteration"), str(directory))
        for extension, trigger in schedule:
            trainer.extend(extension, trigger=trigger)
        return model.predictor.W, trainer

    weight, trainer = build_trainer(SAVED_STEP)
    trainer.run()
    saved_weight, snapshot = weight.array.copy(), directory / "snapshot"
    serializers.save_npz(str(snapshot), trainer)
    weight, trainer = build_trainer(SAVED_STEP + RESUMED_STEP_COUNT)
    serializers.load_npz(str(snapshot), trainer)
    trainer.run()

    setups = (lambda: set_up_reference()[: 3 if returns_schedule else 2]), set_up_port
    messages = convert_checkpoint(snapshot, directory / "out.pt", *setups, inputs=(INPUTS, LABELS))
    model, optimizer = set_up_port()
    model.load_state_dict(torch.load(directory / "out.pt", weights_only=True))
    optimizer.load_state_dict(torch.load(directory / "out.optimizer.pt", weights_only=True))
    for _ in range(RESUMED_STEP_COUNT):
        optimizer.zero_grad()
        model(torch.from_numpy(INPUTS), torch.from_numpy(LABELS)).backward()
        optimizer.step()
    return "\n".join(messages), weight.array - saved_weight, model.weight.detach().numpy() - saved_weight


def create_two_extensions():
    return [ExponentialShift("lr", 0.5), ExponentialShift("momentum", 0.5)]


@pytest.mark.parametrize(
    ("create_extensions", "returns_schedule", "reference_rule", "port_rule", "settings"),
    [
        (lambda: [ExponentialShift("lr", 0.5)], False, create_momentum_sgd, create_torch_sgd, "lr=0.025"),
        (
            lambda: [ExponentialShift("lr", 0.5)],
            False,
            create_momentum_sgd,
            lambda p: torch_port.MomentumSGD(p, 0.1),
            "lr=0.025",
        ),
        (
            lambda: [ExponentialShift("alpha", 0.5)],
            False,
            lambda: optimizers.Adam(0.1),
            lambda p: torch_port.Adam(p, 0.1),
            "alpha=0.025",
        ),
        (
            lambda: [ExponentialShift("eta", 0.5)],
            True,
            lambda: optimizers.Adam(0.1),
            lambda p: torch_port.Adam(p, 0.1),
            "eta=0.25",
        ),
        (lambda: [LinearShift("lr", (0.1, 0.5), (0, 4))], True, create_momentum_sgd, create_torch_sgd, "lr=0.3"),
        (create_two_extensions, True, create_momentum_sgd, create_torch_sgd, "lr=0.025, momentum=0.225"),
    ],
)
def test_training_resumes_at_scheduled_settings(
    tmp_path, create_extensions, returns_schedule, reference_rule, port_rule, settings
):
    messages, expected, actual = convert_snapshot(
        tmp_path, create_extensions, returns_schedule, reference_rule, port_rule
    )
    assert f"resumes at {settings}" in messages
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("create_extensions", [create_two_extensions, lambda: [ExponentialShift("momentum", 0.9)]])
def test_ambiguous_extension_is_refused(tmp_path, create_extensions):
    with pytest.raises(ConversionError, match=r"return \(model, optimiser, schedule\)"):
        convert_snapshot(tmp_path, create_extensions, False, create_momentum_sgd, create_torch_sgd)
    assert not list(tmp_path.glob("out*"))
