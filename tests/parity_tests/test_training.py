"""`verify training`: whole steps of model, loss and optimiser."""

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from torch import nn

from parity_tests import verify_training

pytest.importorskip("chainer")

from generated_pairs import F, L, chainer
from small_pairs import build_port, build_reference, get_first_failure

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
hooks = chainer.optimizer_hooks
BATCH = (np.random.default_rng(0).normal(size=(6, 4)), np.array([0, 1, 2, 0, 1, 2]))


def build_arguments(
    chainer_optimizer=chainer.optimizers.SGD, torch_optimizer=torch.optim.SGD, activation=torch.tanh, reduction="mean"
):
    def setup_chainer():
        links = {"a": L.Linear(4, 5), "n": L.BatchNormalization(5), "b": L.Linear(5, 3)}
        links["n"].avg_var[...] = 1
        return build_reference(
            lambda m, x, t: F.softmax_cross_entropy(m.b(F.dropout(F.tanh(m.n(m.a(x))))), t), **links
        ), chainer_optimizer(0.1)

    def setup_torch():
        def forward(m, x, t):
            return T.cross_entropy(m.b(T.dropout(activation(m.n(m.a(x))))), t, reduction=reduction)

        model = build_port(forward, a=nn.Linear(4, 5), n=nn.BatchNorm1d(5, 2e-5), b=nn.Linear(5, 3))
        return model, torch_optimizer(model.parameters(), 0.1)

    return {"chainer_setup": setup_chainer, "torch_setup": setup_torch, "inputs": BATCH}


def test_training_steps_agree():
    assert sum("at step 8" in check.name for check in verify_training(**build_arguments()).checks) == 1
    assert verify_training(**build_arguments(chainer.optimizers.RMSprop, torch.optim.RMSprop)).verdict == "agrees"


def create_sgd_with_lr_halving(params, lr):
    optimizer, steps = torch.optim.SGD(params, lr), []
    optimizer.register_step_post_hook(lambda *_: optimizer.state["steps"].setdefault("all", []).append(steps))
    optimizer.register_step_pre_hook(
        lambda *_: optimizer.param_groups[0].update(lr=lr / (1 + (len(optimizer.state["steps"].get("all", [])) >= 2)))
    )
    return optimizer


@pytest.mark.parametrize(
    ("options", "expected_name", "expected_cause"),
    [
        ({"activation": T.hardtanh}, "step 1, the forward pass", "hardtanh"),
        ({"reduction": "sum"}, "step 1, the loss's normalisation", "6 times"),
        ({"activation": lambda x: x + (x.tanh() - x).detach()}, "step 1, the gradient", "detach"),
        (
            {"chainer_optimizer": chainer.optimizers.Adam, "torch_optimizer": torch.optim.Adam},
            "step 1, the update",
            "bias correction",
        ),
        ({"torch_optimizer": create_sgd_with_lr_halving}, "step 3, the update", ""),
    ],
)
def test_first_differing_step_and_stage_are_reported(options, expected_name, expected_cause):
    first = get_first_failure(**build_arguments(**options), verify=verify_training)
    assert first.name == expected_name and expected_cause in (first.cause or "")


def with_hook(hook):
    def create_optimizer(lr):
        optimizer = chainer.optimizers.SGD(lr)
        setup = optimizer.setup
        optimizer.setup = lambda model: setup(model).add_hook(hook)
        return optimizer

    return create_optimizer


def test_clipping_is_detected_when_batch_gradients_are_below_threshold():
    def create_clipped_sgd(params, lr):
        optimizer = torch.optim.SGD(params := list(params), lr)
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(params, 100))
        return optimizer

    by_norm, by_value = (
        with_hook(hook) for hook in (hooks.GradientClipping(40), hooks.GradientHardClipping(-100, 100))
    )
    first = get_first_failure(**build_arguments(by_norm), verify=verify_training)
    assert "not clipped" in first.cause and "with the loss times" in first.detail
    assert get_first_failure(**build_arguments(by_value), verify=verify_training).name == "step 1, the update"
    assert verify_training(**build_arguments(by_value, create_clipped_sgd)).verdict == "agrees"


@pytest.mark.parametrize("is_frozen_in_port", [True, False])
def test_disable_update_matches_requires_grad_false(is_frozen_in_port):
    defaults = build_arguments()

    def setup_chainer():
        model, optimizer = defaults["chainer_setup"]()
        optimizer.setup(model).target.b.disable_update()
        return model, optimizer

    def setup_torch():
        model, optimizer = defaults["torch_setup"]()
        model.b.requires_grad_(not is_frozen_in_port)
        return model, optimizer

    if is_frozen_in_port:
        assert verify_training(setup_chainer, setup_torch, inputs=BATCH).verdict == "agrees"
    else:
        assert (
            get_first_failure(setup_chainer, setup_torch, inputs=BATCH, verify=verify_training).name
            == "step 1, the update"
        )
