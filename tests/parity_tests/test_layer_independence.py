"""Draws are independent across instances and mode switches, and a layer is checked on non-negative inputs."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from parity_tests import CouldNotCheck, ParityError, verify_layer
from parity_tests.methods.repetition import CallDraws, check_repetition
from parity_tests.verification.layer import verify

INSTANCES_CHECK = "instances draw independently"


@pytest.fixture(autouse=True)
def reduce_conditions(monkeypatch):
    monkeypatch.setattr(verify, "MAIN_CONDITION", replace(verify.MAIN_CONDITION, call_count=20))
    monkeypatch.setattr(verify, "CONDITIONS", [condition for condition in verify.CONDITIONS if condition.nonnegative])


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


class MixFeat(nn.Module):
    def __init__(self):
        super().__init__()
        self.generators = {}

    def forward(self, x):
        if not self.training:
            return x
        shape = (len(x),) + (1,) * (x.ndim - 1)
        r = 0.2 * torch.randn(shape, generator=self.generators.get("r"))
        theta = math.tau * torch.rand(shape, generator=self.generators.get("theta"))
        perm = torch.randperm(len(x), generator=self.generators.get("perm"))
        return x + r * theta.cos() * x + r * theta.sin() * x[perm]


class OptionalSeed(MixFeat):
    def __init__(self, seed=0):
        super().__init__()
        self.generators = dict.fromkeys(("r", "theta", "perm"), create_generator(seed))


class GaussianNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generators = {}

    def forward(self, x):
        return x + 0.1 * torch.randn(x.shape, generator=self.generators.get("noise")) if self.training else x


class MultiplicativeNoise(GaussianNoise):
    def forward(self, x, u=None):
        if not self.training:
            return x
        if u is None:
            u = 1 + 0.35 * math.sqrt(3) * (2 * torch.rand(x.shape[:2], generator=self.generators.get("noise")) - 1)
        return x * u[..., None, None]


VARIABLES = [
    *((MixFeat, "mixfeat", variable) for variable in ("r", "theta", "perm")),
    (GaussianNoise, "gaussian", "noise"),
    (MultiplicativeNoise, "mn", "noise"),
]


def get_only_failure(port, **options):
    with pytest.raises(ParityError) as caught:
        verify_layer(port, **options)
    (failure,) = caught.value.report.failures
    return failure


def get_status(report, name):
    return next(check.status for check in report.checks if check.name == name)


@pytest.mark.parametrize(("base", "method", "variable"), VARIABLES)
def test_instances_with_one_seed_differ(base, method, variable):
    class SharedSeed(base):
        def __init__(self):
            super().__init__()
            self.generators[variable] = create_generator()

    failure = get_only_failure(SharedSeed, method=method)
    assert failure.name == INSTANCES_CHECK and "every instance" in failure.cause


@pytest.mark.parametrize(("base", "method", "variable"), VARIABLES)
def test_reseeding_on_mode_switch_differs(base, method, variable):
    class ReseedsOnTrain(base):
        def train(self, mode=True):
            self.generators[variable] = create_generator()
            return super().train(mode)

    assert "every epoch" in get_only_failure(ReseedsOnTrain, method=method).cause


def test_reseeding_on_batch_size_change_differs():
    class ReseedsOnResize(MixFeat):
        batch_size = None

        def forward(self, x):
            if len(x) != self.batch_size:
                self.batch_size, self.generators["r"] = len(x), create_generator()
            return super().forward(x)

    assert "batch size changes" in get_only_failure(ReseedsOnResize).cause


def test_optional_seed_gets_different_values():
    report = verify_layer(OptionalSeed)
    assert get_status(report, INSTANCES_CHECK) == "agrees" and "seed each one differently" in report.notes[-1]


def test_ignored_seed_differs():
    assert get_only_failure(lambda seed=0: OptionalSeed(0)).name == INSTANCES_CHECK


@pytest.mark.parametrize("port", [functools.partial(OptionalSeed, seed=3), lambda: OptionalSeed(3)])
def test_seed_fixed_by_target_is_named_in_verdict(port):
    assert INSTANCES_CHECK in verify_layer(port).format_verdict()


def test_rejected_generator_gives_no_verdict():
    with pytest.raises(CouldNotCheck, match="given a seed"):
        verify_layer(lambda random_state=0: OptionalSeed(int(random_state)))


def test_constructor_that_seeds_global_generator_agrees():
    class SeedsGlobally(MixFeat):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)

    assert get_status(verify_layer(SeedsGlobally), INSTANCES_CHECK) == "agrees"


@pytest.mark.parametrize(("base", "method"), [(MixFeat, "mixfeat"), (GaussianNoise, "gaussian")])
def test_clamp_on_nonnegative_input_differs(base, method):
    class KeepsSign(base):
        def forward(self, x):
            y = super().forward(x)
            return y.relu() if self.training and (x >= 0).all() else y

    assert get_only_failure(KeepsSign, method=method).name == "non-negative input"


def test_inference_is_checked_on_nonnegative_input():
    class ScalesAtInference(MixFeat):
        def forward(self, x):
            return 0.5 * x if not self.training and (x >= 0).all() else super().forward(x)

    assert get_only_failure(ScalesAtInference).name == "inference"


def test_repetition_p_value_is_conservative_with_ties():
    rng = np.random.default_rng(0)

    def sample_call():
        return CallDraws(rng.integers(3, size=(2, 40)).astype(float), rng.permutation(40))

    p_values = np.array([check_repetition([[sample_call()], [sample_call()]], "", rng).p_value for _ in range(1000)])
    assert 0 < (p_values <= 0.2).mean() <= 0.2 and (p_values <= 0.01).mean() <= 0.01
