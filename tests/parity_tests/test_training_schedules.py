"""`verify training` with schedules, changes of the learning rate, stateful hooks and gradient clipping."""

import itertools
import math

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import torch_port
from parity_tests import CouldNotCheck, ParityError, verify_optimizer, verify_training

chainer = pytest.importorskip("chainer")
import chainer.functions as F  # noqa: E402
import chainer.links as L  # noqa: E402
from chainer import optimizers  # noqa: E402
from chainer.training.extensions import ExponentialShift, LinearShift  # noqa: E402
from chainer.training.triggers import ManualScheduleTrigger  # noqa: E402

import chainer_ref  # noqa: E402

global_step_count = 0


class ChainerModel(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.hidden, self.out = L.Linear(4, 5), L.Linear(5, 2)

    def __call__(self, x):
        return F.mean(self.out(F.tanh(self.hidden(x))) ** 2)


class TorchModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(4, 5), nn.Linear(5, 2)

    def forward(self, x):
        return self.out(self.hidden(x).tanh()).square().mean()


def compare_training(
    configure_reference=lambda optimizer: None,
    configure_port=lambda optimizer: None,
    reference_rule=lambda: optimizers.SGD(0.1),
    port_rule=lambda parameters: optim.SGD(parameters, 0.1),
    **options,
):
    """Return the report, whatever its verdict. Each `configure_` function may add hooks, and returns the schedule."""

    def set_up_reference():
        model = ChainerModel()
        optimizer = reference_rule().setup(model)
        return model, optimizer, configure_reference(optimizer)

    def set_up_port():
        model = TorchModel()
        optimizer = port_rule(list(model.parameters()))
        return model, optimizer, configure_port(optimizer)

    try:
        return verify_training(set_up_reference, set_up_port, (4,), **{"steps": 4} | options)
    except (ParityError, CouldNotCheck) as error:
        if error.report is None:
            raise
        return error.report


MOMENTUM_RULES = {
    "reference_rule": lambda: optimizers.MomentumSGD(0.1),
    "port_rule": lambda parameters: optim.SGD(parameters, 0.1, 0.9),
}


def create_step_decay(optimizer):
    return ExponentialShift("lr", 0.1), (50, "iteration")


def create_milestone_decay(optimizer):
    return ExponentialShift("lr", 0.1), ManualScheduleTrigger([150, 225], "epoch")


def set_falling_lr(trainer):
    if (iteration := trainer.updater.iteration) > 49:
        trainer.updater.get_optimizer("main").lr = 0.1 - 0.09 * (iteration - 49) / 50


def create_cosine_annealing(optimizer):
    def set_lr(trainer):
        optimizer.lr = 0.05 * (1 + math.cos(math.pi * trainer.updater.epoch / 300))

    return set_lr, (1, "epoch")


def test_momentum_rules_differ_after_lr_change():
    (failure,) = compare_training(**MOMENTUM_RULES).failures
    assert failure.name == "step 3, the update" and "lr times 0.1" in failure.detail
    assert "torch_port.MomentumSGD" in failure.cause
    assert compare_training(**MOMENTUM_RULES, constant_lr=True).verdict == "agrees"


def test_momentum_rules_differ_at_scheduled_change():
    report = compare_training(
        create_milestone_decay, lambda o: lr_scheduler.MultiStepLR(o, [150, 225]), **MOMENTUM_RULES
    )
    (failure,) = report.failures
    assert failure.name == "step 151, the update" and "torch_port.MomentumSGD" in failure.cause


@pytest.mark.parametrize(
    ("reference_rule", "port_rule"),
    [
        (lambda: optimizers.MomentumSGD(0.1, 0.8), lambda p: torch_port.MomentumSGD(p, 0.1, 0.8)),
        (lambda: optimizers.Adam(0.01, eps=1e-3), lambda p: torch_port.Adam(p, 0.01, eps=1e-3)),
        (
            lambda: optimizers.Adam(0.1, beta2=0.5, eta=0.7, weight_decay_rate=0.01, amsgrad=True),
            lambda p: torch_port.Adam(p, 0.1, (0.9, 0.5), amsgrad=True, eta=0.7, decoupled_decay=0.01),
        ),
        (lambda: optimizers.AdaGrad(0.1, 1e-4), lambda p: optim.Adagrad(p, 0.1, eps=1e-4)),
        (optimizers.AdaDelta, lambda p: optim.Adadelta(p, rho=0.95)),
        (lambda: optimizers.SGD(0.1), lambda p: optim.SGD(p, torch.tensor(0.1, dtype=torch.float64))),
    ],
)
def test_equal_rules_agree_across_lr_change(reference_rule, port_rule):
    assert compare_training(reference_rule=reference_rule, port_rule=port_rule).verdict == "agrees"


@pytest.mark.parametrize("name", ["MomentumSGD", "Adam"])
def test_mirror_optimizers_agree(name):
    report = verify_optimizer(getattr(torch_port, name), chainer=getattr(chainer_ref, name))
    assert report.verdict == "agrees"


def test_adam_cause_names_port_class():
    report = compare_training(reference_rule=optimizers.Adam, port_rule=optim.Adam)
    assert "torch_port.Adam" in report.failures[0].cause


@pytest.mark.parametrize(
    ("reference_schedule", "port_schedule", "options"),
    [
        (create_step_decay, lambda o: lr_scheduler.StepLR(o, 50), {}),
        (create_step_decay, lambda o: (lr_scheduler.ExponentialLR(o, 0.1), (50, "iteration")), {}),
        (create_step_decay, lambda o: lr_scheduler.MultiStepLR(o, [50, 100]), {"schedule_steps": 140}),
        (create_milestone_decay, lambda o: lr_scheduler.MultiStepLR(o, [1500, 2250]), {"epoch_length": 10}),
        (create_cosine_annealing, lambda o: lr_scheduler.CosineAnnealingLR(o, 300), {}),
        (lambda o: LinearShift("lr", (0.01, 0.1), (0, 20)), lambda o: lr_scheduler.LinearLR(o, 0.1, 1, 20), {}),
    ],
)
def test_equal_schedules_agree(reference_schedule, port_schedule, options):
    rules = MOMENTUM_RULES | {"port_rule": lambda parameters: torch_port.MomentumSGD(parameters, 0.1)}
    report = compare_training(reference_schedule, port_schedule, **rules, **options)
    assert report.verdict == "agrees", report.explain()
    assert [check.compared for check in report.checks if check.topic == "Schedule"] == [
        options.get("schedule_steps", 10_000)
    ]


@pytest.mark.parametrize(
    ("port_schedule", "step", "cause"),
    [
        (lambda o: lr_scheduler.MultiStepLR(o, [150]), 226, "unknown"),
        (lambda o: lr_scheduler.MultiStepLR(o, [151, 226]), 151, "one step behind"),
        (lambda o: lr_scheduler.MultiStepLR(o, [149, 224]), 150, "one step ahead"),
        (lambda o: lr_scheduler.MultiStepLR(o, [150, 225], 0.2), 151, "unknown"),
        (lambda o: (lr_scheduler.MultiStepLR(o, [300, 450]), (1, "epoch")), 151, "unknown"),
    ],
)
def test_unequal_schedules_differ_at_first_unequal_step(port_schedule, step, cause):
    (failure,) = compare_training(create_milestone_decay, port_schedule).failures
    assert f"at step {step} " in failure.detail and cause in (failure.cause or "unknown")


def test_constant_weight_decay_in_port_hook_agrees():
    def configure_reference(optimizer):
        optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.01))
        return create_step_decay(optimizer)

    def configure_port(optimizer):
        def add_decay(*hook_arguments):
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad += 0.01 * parameter.detach()

        optimizer.register_step_pre_hook(add_decay)
        return lr_scheduler.StepLR(optimizer, 50)

    assert compare_training(configure_reference, configure_port).verdict == "agrees"


@pytest.mark.parametrize(
    ("attribute", "port_rule"),
    [
        ("alpha", lambda p: torch_port.Adam(p, 0.01, eps=0, decoupled_decay=0.001)),
        ("eta", lambda p: optim.AdamW(p, 0.01, eps=0, weight_decay=0.1)),
    ],
)
def test_adam_schedule_with_decoupled_decay_agrees(attribute, port_rule):
    report = compare_training(
        lambda o: (ExponentialShift(attribute, 0.1), (50, "iteration")),
        lambda o: lr_scheduler.StepLR(o, 50),
        lambda: optimizers.Adam(0.01, eps=0, weight_decay_rate=0.001),
        port_rule,
    )
    assert report.verdict == "agrees", report.explain()


def test_warmup_and_decay_in_sequence_agree():
    def configure_reference(optimizer):
        def set_lr(trainer):
            if optimizer.t > 20:
                optimizer.lr = 0.05 * (1 + math.cos(math.pi * (optimizer.t - 20) / 500))

        return [LinearShift("lr", (0.01, 0.1), (0, 20)), set_lr]

    def configure_port(optimizer):
        phases = [lr_scheduler.LinearLR(optimizer, 0.1, 1, 20), lr_scheduler.CosineAnnealingLR(optimizer, 500)]
        return lr_scheduler.SequentialLR(optimizer, phases, [20])

    report = compare_training(configure_reference, configure_port)
    assert report.verdict == "agrees", report.explain()


@pytest.mark.parametrize("cycle_momentum", [False, True])
def test_one_cycle_schedule_compares_momentum(cycle_momentum):
    report = compare_training(
        lambda o: [LinearShift("lr", (0.01, 0.1), (0, 49)), set_falling_lr],
        lambda o: lr_scheduler.OneCycleLR(
            o,
            0.1,
            100,
            pct_start=0.5,
            anneal_strategy="linear",
            div_factor=10,
            final_div_factor=1,
            cycle_momentum=cycle_momentum,
            max_momentum=0.9,
        ),
        MOMENTUM_RULES["reference_rule"],
        torch_port.MomentumSGD,
        schedule_steps=100,
    )
    assert report.verdict == ("differs" if cycle_momentum else "agrees"), report.explain()
    assert any(check.name.startswith("momentum at each step") for check in report.failures) == cycle_momentum


def test_schedule_of_second_parameter_group_is_compared():
    report = compare_training(
        create_step_decay,
        lambda o: lr_scheduler.LambdaLR(o, [lambda step: 0.1 ** (step // 50), lambda step: 1]),
        port_rule=lambda p: optim.SGD([{"params": p[:2]}, {"params": p[2:]}], 0.1),
    )
    (failure,) = report.failures
    assert "out." in failure.name and "at step 51 " in failure.detail


@pytest.mark.parametrize(
    ("reference_schedule", "port_schedule", "workaround"),
    [
        (create_step_decay, lambda o: lr_scheduler.ExponentialLR(o, 0.1), "with its trigger"),
        (create_milestone_decay, lambda o: lr_scheduler.MultiStepLR(o, [1500, 2250]), "--epoch-length"),
        (create_cosine_annealing, lambda o: lr_scheduler.CosineAnnealingLR(o, 3000), "--epoch-length"),
        (create_step_decay, lambda o: lr_scheduler.MultiStepLR(o, [50, 100]), "--schedule-steps"),
    ],
)
def test_ambiguous_schedules_are_unchecked(reference_schedule, port_schedule, workaround):
    report = compare_training(reference_schedule, port_schedule)
    assert report.verdict == "could not check" and workaround in report.explain()


@pytest.mark.parametrize(
    ("port_schedule", "options", "message"),
    [
        (lambda o: None, {}, "Only the Chainer setup"),
        (lambda o: 0.1, {}, "got float"),
        (lambda o: lr_scheduler.StepLR(o, 50), {"constant_lr": True}, "--constant-lr"),
        (lambda o: (lr_scheduler.StepLR(o, 5), (1, "epoch")), {}, "--epoch-length"),
        (lr_scheduler.ReduceLROnPlateau, {}, "PyTorch schedule raised TypeError"),
    ],
)
def test_invalid_schedule_raises(port_schedule, options, message):
    with pytest.raises(CouldNotCheck, match=message):
        compare_training(create_step_decay, port_schedule, **options)


def create_reference_warmup(optimizer):
    optimizer.add_hook(lambda o: setattr(o, "lr", 0.1 * min(1, (o.t + 1) / 5)), "warmup", timing="pre")


def create_scheduler_warmup(optimizer, compute_factor=lambda step: min(1, (step + 1) / 5)):
    scheduler = lr_scheduler.LambdaLR(optimizer, compute_factor)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())


def add_warmup_hook(optimizer, count_step):
    def set_lr(*hook_arguments):
        optimizer.param_groups[0]["lr"] = 0.1 * min(1, count_step() / 5)

    optimizer.register_step_pre_hook(set_lr)


def create_closure_warmup(optimizer):
    step_count = 0

    def count_step():
        nonlocal step_count
        step_count += 1
        return step_count

    add_warmup_hook(optimizer, count_step)


def create_global_variable_warmup(optimizer):
    def count_step():
        global global_step_count
        global_step_count += 1
        return global_step_count

    add_warmup_hook(optimizer, count_step)


def create_tensor_warmup(optimizer):
    step_count = torch.zeros(())
    add_warmup_hook(optimizer, lambda: step_count.add_(1).item())


@pytest.mark.parametrize(
    "warm_up_port",
    [create_scheduler_warmup, create_closure_warmup, create_global_variable_warmup, create_tensor_warmup],
)
def test_hook_state_does_not_leak_between_runs(warm_up_port):
    report = compare_training(create_reference_warmup, warm_up_port)
    assert report.verdict == "agrees" and "later changes of lr" in report.format_verdict()


def test_hook_with_iterator_is_unchecked():
    def create_iterator_warmup(optimizer):
        step_counts = itertools.count(1)
        add_warmup_hook(optimizer, lambda: next(step_counts))

    report = compare_training(create_reference_warmup, create_iterator_warmup)
    assert report.verdict == "could not check" and "iterator" in report.explain()


def test_late_warmup_differs_at_step_2():
    report = compare_training(
        create_reference_warmup, lambda o: create_scheduler_warmup(o, lambda n: min(1, max(1, n) / 5))
    )
    assert (report.failures[0].name, report.failures[0].cause) == ("step 2, the update", "its lr is 0.02, not 0.04")


def test_hook_that_overwrites_lr_change_agrees():
    def set_constant_lr(optimizer):
        optimizer.add_hook(lambda o: setattr(o, "lr", 0.1), "hold", timing="pre")

    assert compare_training(set_constant_lr, lambda o: create_scheduler_warmup(o, lambda step: 1)).verdict == "agrees"


def compare_clipping(clip_gradients, reference_hook=None, threshold=0.5):
    def configure_port(optimizer):
        def run_hook(*hook_arguments):
            clip_gradients(optimizer.param_groups[0]["params"])

        optimizer.register_step_pre_hook(run_hook)

    hook = reference_hook or chainer.optimizer_hooks.GradientClipping(threshold)
    return compare_training(lambda o: o.add_hook(hook, "clip", "pre"), configure_port)


def test_stock_clipping_agrees_with_note():
    report = compare_clipping(lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.5))
    assert report.verdict == "agrees" and any("2e-06 at most" in note for note in report.notes)


def test_stock_clipping_agrees_with_reference_that_adds_eps():
    def clip_with_eps(optimizer):
        gradients = [parameter.grad for parameter in optimizer.target.params()]
        factor = min(1, 0.5 / (math.sqrt(sum((g**2).sum() for g in gradients)) + 1e-6))
        for gradient in gradients:
            gradient *= factor

    assert compare_clipping(lambda p: nn.utils.clip_grad_norm_(p, 0.5), clip_with_eps).verdict == "agrees"


@pytest.mark.parametrize("threshold", [0.05, 0.5, 1.0, 40])
def test_clipping_per_parameter_is_diagnosed(threshold):
    report = compare_clipping(lambda params: [nn.utils.clip_grad_norm_(p, threshold) for p in params], None, threshold)
    assert report.failures[0].cause.startswith("each parameter's gradient is clipped separately")


def test_wrong_clipping_threshold_is_diagnosed():
    assert compare_clipping(lambda p: nn.utils.clip_grad_norm_(p, 5)).failures[0].cause == "its max_norm is 5, not 0.5"
