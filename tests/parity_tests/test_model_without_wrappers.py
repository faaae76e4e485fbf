"""Constructor arguments and labels need no wrapper."""

import shlex

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from generated_pairs import F, L, chainer
from small_pairs import build_reference, get_first_failure
from torch import nn

from parity_tests import CouldNotCheck, ParityError, verify_model, verify_training
from parity_tests.convert import convert_checkpoint
from parity_tests.loading.errors import LoadError
from parity_tests.loading.literal_arguments import split_arguments

MODELS = """
import chainer, chainer.links as L
from torch import nn

def Reference(widths, *, options):
    return chainer.Sequential(L.Linear(widths.pop(0), widths[0], nobias=options["nobias"]))

class Port(nn.Linear):
    def __init__(self, inputs, outputs, bias=True):
        super().__init__(inputs, outputs, bias)

instance = Port(4, 2)
"""
FLAX_MODELS = """
from flax import linen, nnx

class Nnx(nnx.Linear):
    def __init__(self, width, *, rngs):
        super().__init__(4, width, rngs=rngs)

class Linen(linen.Module):
    width: int

    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(self.width)(x)
"""


@pytest.fixture
def models(tmp_path):
    path = tmp_path / "models (old).py"
    path.write_text(MODELS)
    return f"{path}:Reference([4, 2], options={{'nobias': True}})", f"{path}:"


def test_literal_arguments_reach_the_constructors(models):
    reference, prefix = models
    report = verify_model(reference, f"{prefix}Port(4, 2, bias=False)", (4,))
    assert reference in shlex.split(report.replay)
    assert "learns a bias" in get_first_failure(reference, f"{prefix}Port(4, 2)", (4,)).cause


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Port", r"Give them as in .*Port\(inputs=\.\.\., outputs=\.\.\.\)"),
        ("Port(4)", r"raised TypeError for .*Port\(4\)"),
        ("instance(4)", "takes no arguments"),
    ],
)
def test_unsuitable_arguments_are_named(models, name, message):
    with pytest.raises(CouldNotCheck, match=message):
        verify_model(models[0], models[1] + name, (4,))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("(print('x'))", "is not a literal"),
        ("(act=relu)", "relu is not a literal"),
        ("(*[1])", "is not a literal"),
        ("(**{'a': 1})", "given once"),
        ("(a=1, a=2)", "given once"),
        ("(1", "not valid Python"),
        ("(1)(2)", "its one argument list"),
        ("(1).eval()", "its one argument list"),
        (f"({'1,' * 6000})", "exceed the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_arguments_other_than_literals_are_refused(arguments, message):
    with pytest.raises(LoadError, match=message):
        split_arguments(f"net.py:Net{arguments}")


def test_argument_list_is_split_at_the_name():
    assert split_arguments(r"C:\a (1)\net.py:Net") == (r"C:\a (1)\net.py:Net", None)
    assert split_arguments("a.b:c.Net (-1e-3, s='x:y(', ) ") == ("a.b:c.Net", ((-0.001,), {"s": "x:y("}))


def create_classifier(**options):
    predictor = build_reference(lambda m, x: m.fc2(F.tanh(m.fc1(x))), fc1=L.Linear(None, 5), fc2=L.Linear(None, 3))
    classifier = L.Classifier(predictor, **options)
    classifier.compute_accuracy = not options
    return classifier


class Predictor(nn.Module):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.fc1, self.fc2, self.activation = nn.Linear(4, 5), nn.Linear(5, 3), activation

    def forward(self, x):
        return self.fc2(self.activation(self.fc1(x)))


class PortWithLoss(Predictor):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x, labels):
        return self.loss(super().forward(x), labels)


BATCH = np.random.default_rng(0).normal(size=(6, 4)), np.arange(6) % 3


@pytest.mark.parametrize("inputs", [{"input_shape": (4,)}, {"inputs": BATCH}, {"inputs": BATCH[:1]}])
def test_classifier_is_compared_with_a_bare_predictor(inputs):
    assert "the Classifier's loss" in verify_model(create_classifier, Predictor, **inputs).format_verdict()
    assert get_first_failure(create_classifier, Predictor(torch.relu), **inputs).name == "input of fc2 ↔ fc2"


@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({}, T.cross_entropy),
        ({"lossfun": F.mean_squared_error}, T.mse_loss),
        ({"lossfun": F.sigmoid_cross_entropy}, lambda y, t: T.binary_cross_entropy_with_logits(y, t.to(y.dtype))),
    ],
)
def test_classifier_labels_are_inferred(options, loss):
    assert verify_model(create_classifier(**options), PortWithLoss(loss), (4,)).filter_checks("skipped") == []
    wrong_port = PortWithLoss(lambda y, labels: loss(y, labels.clamp(max=0.5 if options else 1).to(labels.dtype)))
    with pytest.raises(ParityError):
        verify_model(create_classifier(**options), wrong_port, (4,))


def test_labels_are_inferred_for_a_model_with_its_own_loss():
    class Reference(chainer.Chain):
        def __call__(self, x, t):
            return F.softmax_cross_entropy(self.network(x), t)

    reference = Reference()
    with reference.init_scope():
        reference.network = create_classifier().predictor
    assert verify_model(reference, PortWithLoss(T.cross_entropy), (4,)).verdict == "agrees"
    get_first_failure(reference, PortWithLoss(lambda y, labels: T.cross_entropy(y, labels.clamp(max=1))), (4,))


@pytest.mark.full
@pytest.mark.parametrize("name", ["Nnx(3)", "Nnx(width=3)", "Linen(3)"])
def test_flax_port_gets_its_generators_and_mode_beside_the_arguments(name, tmp_path):
    pytest.importorskip("flax")
    (tmp_path / "port.py").write_text(FLAX_MODELS)
    report = verify_model(L.Classifier(L.Linear(4, 3)), flax_model=f"{tmp_path}/port.py:{name}", input_shape=(4,))
    assert "the Classifier's loss" in report.format_verdict()


def test_classifier_trains_against_a_bare_predictor():
    def verify_steps(lr):
        model = Predictor()
        setups = (create_classifier(), chainer.optimizers.SGD(0.1)), (model, torch.optim.SGD(model.parameters(), lr))
        return verify_training(lambda: setups[0], lambda: setups[1], (4,), steps=2)

    assert "the Classifier's loss" in verify_steps(0.1).format_verdict()
    with pytest.raises(ParityError):
        verify_steps(0.2)


def test_classifier_checkpoint_converts_to_a_bare_predictor_and_back(tmp_path):
    classifier, models = create_classifier(), {"chainer_model": create_classifier, "torch_model": Predictor}
    expected = classifier.predictor(BATCH[0].astype("f")).array
    chainer.serializers.save_npz(tmp_path / "source.npz", classifier)
    convert_checkpoint(tmp_path / "source.npz", tmp_path / "port.pt", input_shape=(4,), **models)
    convert_checkpoint(tmp_path / "port.pt", tmp_path / "back.npz", input_shape=(4,), **models)
    chainer.serializers.load_npz(tmp_path / "back.npz", restored := create_classifier())
    np.testing.assert_array_equal(restored.predictor(BATCH[0].astype("f")).array, expected)
