"""`verify model` on user-defined models, as a function and as a command."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from parity_tests import CouldNotCheck, ParityError, verify_model

pytest.importorskip("chainer")
import model_pairs
from model_pairs import SHAPE, FunctionalParallelLinears, ParallelLinears, ParallelLinearsPort, Port, Reference

FILE = Path(model_pairs.__file__)


@pytest.fixture(params=["default", pytest.param("7.8.1", marks=pytest.mark.chainer7)])
def chainer_version():
    """Runs a test in the chainer7 environment too."""


def get_first_failure(*arguments, **options):
    with pytest.raises(ParityError) as caught:
        verify_model(*arguments, **options)
    return caught.value.report.failures[0]


def test_layers_are_paired_across_order_and_kind(chainer_version):
    check_names = [check.name for check in verify_model(Reference, Port, SHAPE).checks if "↔" in check.name]
    assert check_names == [
        "entry ↔ stem.0",
        "branch ↔ body.0",
        "branch_bn ↔ body.1",
        "twice ↔ body.3",
        "short ↔ down.0",
        "short_bn ↔ down.1",
        "depthwise ↔ spread",
        "fc ↔ classifier",
    ]


def test_in_place_dropout_module_agrees():
    assert verify_model(Reference, Port(nn.Dropout(0.25, inplace=True)), SHAPE).verdict == "agrees"


@pytest.mark.parametrize(
    ("dropout", "cause"),
    [
        (nn.Dropout(0.26), "the dropout rate is 0.26; the reference has 0.25"),
        (nn.Identity(), "dropout (rate 0.25) is missing"),
        (nn.Dropout2d(0.25), "dropout of channels"),
        (lambda x: F.dropout(x, 0.25), "stays on at inference"),
    ],
)
def test_faulty_dropout_is_reported_with_its_cause(dropout, cause, chainer_version):
    failure = get_first_failure(Reference, Port(dropout), SHAPE)
    assert failure.name == ("random numbers" if "channels" in cause else "input of fc ↔ classifier")
    assert cause in failure.cause


def test_max_pooling_without_ceil_mode_reports_cover_all(chainer_version):
    port = Port(ceil_mode=False)
    port.spread.padding = (1, 1)
    port.spread.stride = (2, 2)
    with pytest.raises(ParityError, match="cover_all"):
        verify_model(Reference, port, SHAPE)


@pytest.mark.parametrize(
    "mask",
    [
        lambda x: torch.rand_like(x) > 0.25,
        lambda x: torch.rand(x.shape) < 0.75,
        lambda x: torch.bernoulli(torch.full_like(x, 0.75)),
        lambda x: 1 - torch.empty_like(x).bernoulli_(0.25),
        lambda x: torch.from_numpy(np.random.binomial(1, 0.75, x.shape)),
    ],
)
def test_custom_dropout_mask_receives_shared_draws(mask):
    port = Port(lambda x: x * mask(x) / 0.75 if port.training else x)
    assert verify_model(Reference, port, SHAPE).verdict == "agrees"


def test_reseeding_is_detected_despite_shared_draws():
    def apply_reseeded_dropout(x):
        torch.manual_seed(0)
        return F.dropout(x, 0.25, port.training)

    port = Port(apply_reseeded_dropout)
    assert "reseeds" in get_first_failure(Reference, port, SHAPE).cause


class NoisyReference(ParallelLinears):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def __call__(self, x):
        return super().__call__(x) + self.generator.normal(size=(len(x), 4)).astype(x.dtype)


@pytest.mark.parametrize("generator", [np.random, np.random.default_rng(0)], ids=["global", "private"])
def test_noise_in_reference_only_differs(generator):
    assert get_first_failure(NoisyReference(generator), FunctionalParallelLinears, (6,))


def test_unmatched_draws_are_inconclusive():
    port = FunctionalParallelLinears()
    port.register_forward_hook(lambda module, inputs, y: y + torch.randn_like(y))
    with pytest.raises(CouldNotCheck, match="no difference in distribution"):
        verify_model(NoisyReference(np.random.default_rng(0)), port, (6,))


def test_explicit_pairs_override_matching():
    assert (
        get_first_failure(ParallelLinears, ParallelLinearsPort, (6,), pairs={"left": "v"}).name == "path to the output"
    )
    assert verify_model(ParallelLinears, ParallelLinearsPort, (6,), pairs={"/left": "u"}).verdict == "agrees"
    with pytest.raises(CouldNotCheck, match=r"no layer 'w'.*u, v"):
        verify_model(ParallelLinears, ParallelLinearsPort, (6,), pairs={"left": "w"})


def test_functionally_applied_weights_are_matched():
    assert verify_model(ParallelLinears, FunctionalParallelLinears, (6,)).verdict == "agrees"


def test_verification_leaves_models_unchanged(chainer_version):
    reference, port = Reference(), Port()
    port.body.eval()
    weight, classes = reference.twice.W.array, [type(link) for link in reference.links()]
    before = weight.copy(), port.spread.weight.detach().clone(), torch.get_rng_state(), np.random.get_state()[1]
    verify_model(reference, port, SHAPE)
    assert reference.twice.W.array is weight and weight.dtype == np.float32 and reference.entry.W.array is None
    assert not reference.short_bn.avg_mean.any() and [type(link) for link in reference.links()] == classes
    assert isinstance(port.stem[0], nn.LazyConv2d) and port.training and not port.body.training
    assert port.spread.weight.grad is None and port.down[1].num_batches_tracked == 0
    after = weight, port.spread.weight.detach(), torch.get_rng_state(), np.random.get_state()[1]
    assert all(np.array_equal(a, b) for a, b in zip(before, after, strict=True))
    assert torch.get_default_dtype() == torch.float32
    x = np.ones((2, *SHAPE), np.float32)
    assert reference(x).array.dtype == port(torch.from_numpy(x)).detach().numpy().dtype == np.float32


def test_model_exception_raises_could_not_check(mixfeat_command):
    with pytest.raises(CouldNotCheck) as caught:
        verify_model(ParallelLinears, model_pairs.RaisingPort, (6,))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    result = mixfeat_command(
        "verify", "model", "--chainer", f"{FILE}:ParallelLinears", "--torch", f"{FILE}:RaisingPort", "--input", 6
    )
    assert result.exit_code == 2
    assert 'raise ZeroDivisionError("the user\'s own error")' in result.stderr


def test_replay_command_reproduces_failure(mixfeat_command):
    with pytest.raises(ParityError) as caught:
        verify_model(ParallelLinears, ParallelLinearsPort, (6,), pairs={"left": "v"}, seed=5)
    report = caught.value.report
    result = mixfeat_command(*shlex.split(report.replay)[1:], "--json")
    assert result.exit_code == 1
    assert [check["detail"] for check in json.loads(result.stdout)["checks"]] == [c.detail for c in report.checks]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--chainer", "resnet21", "--torch", "resnet20"], "6n + 2"),
        (["--chainer", "resnet8", "--torch", "net.py"], "file.py:Name"),
        (["--chainer", "resnet8", "--torch", "resnet8", "--input", "3,a"], "such as 3,32,32"),
        (["--chainer", "resnet8", "--torch", "resnet8", "--input", "3,99999,99999"], "over the limit"),
        (["--chainer", f"{FILE}:ParallelLinears", "--torch", f"{FILE}:ParallelLinearsPort"], "--input"),
        (
            ["--chainer", f"{FILE}:ParallelLinearsPort", "--torch", f"{FILE}:ParallelLinears", "--input", "6"],
            "must be a Link",
        ),
        (
            [
                "--chainer",
                f"{FILE}:ParallelLinears",
                "--torch",
                f"{FILE}:ParallelLinearsPort",
                "--input",
                "6",
                "--sigma",
                "1",
            ],
            "our own",
        ),
        (["--chainer", "resnet8", "--torch", "resnet8", "--pair", "stem.conv"], "REFERENCE=PORT"),
    ],
)
def test_invalid_arguments_exit_2(mixfeat_command, arguments, message):
    result = mixfeat_command("verify", "model", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
