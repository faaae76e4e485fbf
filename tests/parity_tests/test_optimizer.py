import functools
import itertools
import math
import re

import pytest
import torch
from right_layers import chainer

import chainer_ref
import torch_port
from parity_tests import CouldNotCheck, ParityError, verify_optimizer


def make_nesterov(fault=None):
    class Nesterov(torch.optim.Optimizer):
        def __init__(self, parameters, learning_rate, momentum=0.9, wd=0.0):
            super().__init__(parameters, {"lr": learning_rate})
            self.initial_lr, self.mu, self.wd = learning_rate, 0.9 if fault == "hard-coded momentum" else momentum, wd

        @torch.no_grad()
        def step(self):
            (group,), mu = self.param_groups, self.mu
            lr = self.initial_lr if fault == "lr read once" else group["lr"]
            for p in group["params"]:
                g = p.grad + self.wd * p * (fault != "decoupled")
                p.mul_(1 - lr * self.wd * (fault == "decoupled"))
                previous_v = self.state[p].get("v", 0)
                v = mu * previous_v - (g if fault == "lr outside" else lr * g)
                self.state[p]["v"] = v.float().double() if fault == "float32 state" else v
                v = lr * v if fault == "lr outside" else previous_v if fault == "old v" else v
                p.add_(mu * mu * v - (1 + mu) * lr * g + (math.nan if fault == "NaN" else 0))

    return Nesterov


def make_ndadam(fault=None):
    class NDAdam(torch.optim.Optimizer):
        def __init__(self, params, lr, beta1, beta2, eps, weight_decay):
            super().__init__(params, {"lr": lr})
            self.settings, self.t = (beta1, beta2, eps, weight_decay), 0

        @torch.no_grad()
        def step(self):
            (group,), (beta1, beta2, eps, decay) = self.param_groups, self.settings
            self.t += 1
            for p in group["params"]:
                w, g, state = p.view(len(p), -1), p.grad.view(len(p), -1), self.state[p]
                if p.ndim == 1 or fault == "filters decay":
                    g = g + decay * w
                if p.ndim > 1:
                    g = g - (g * w).sum(1, True) * w / (w.square().sum(1, True) if fault == "divided" else 1)
                square = g.square() if fault == "elementwise" else g.square().sum(1, True)
                m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
                v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * square
                root = math.sqrt(1 - beta2**self.t)
                w -= group["lr"] * root / (1 - beta1**self.t) * m / (v.sqrt() + eps * (root if fault == "eps" else 1))
                if p.ndim > 1 and fault != "no norm":
                    w /= w.norm(dim=1, keepdim=True)

    return NDAdam


def make_decay_skipping_factory(skips_decay):
    def create_optimizer(model, lr, weight_decay):
        groups = [
            {"params": [p], "weight_decay": 0 if skips_decay(name, p) else weight_decay}
            for name, p in model.named_parameters()
        ]
        return torch_port.NesterovAG(groups, lr)

    return create_optimizer


def create_chainer_optimizer(model):
    optimizer = chainer.optimizers.NesterovAG(0.1, 0.9)
    optimizer.setup(model)
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(5e-4))
    return optimizer


class HookedNesterovAG(torch_port.NesterovAG):
    """The built-in port, which calls `hook(optimizer, params)` before each step."""

    def __init__(self, params, lr, momentum, weight_decay, hook):
        super().__init__(params, lr, momentum, weight_decay)
        self.hook, self.steps = hook, 0

    def step(self):
        self.steps += 1
        groups = self.param_groups
        self.hook(self, [p for group in groups for p in group["params"]])
        super().step()
        self.param_groups = groups


def with_step_hook(hook):
    return functools.partial(HookedNesterovAG, hook=hook)


def with_gradient_transform(transform):
    def transform_gradients(optimizer, params):
        for p in (p for p in params if p.grad is not None):
            p.grad = transform(optimizer, p.grad)

    return with_step_hook(transform_gradients)


def drop_gradients_after_missing(optimizer, params):
    for previous, p in itertools.pairwise(params):
        p.grad = None if previous.grad is None else p.grad


def reset_decay_to_default(optimizer, params):
    for group in optimizer.param_groups:
        group["weight_decay"] = optimizer.defaults["weight_decay"]


class Float32Moments(torch_port.NesterovAG):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                update, mu = group["lr"] * (p.grad + group["weight_decay"] * p), group["momentum"]
                v = self.state[p].setdefault("v", torch.zeros(p.shape)).mul_(mu).sub_(update)
                p.add_(mu * mu * v - (1 + mu) * update)


CORRECT_PORTS = {
    "state in float32": (Float32Moments,),
    "built-in": (torch_port.NesterovAG,),
    "other names": (make_nesterov(),),
    "fixed settings": (lambda params: torch_port.NesterovAG(params, 0.1, weight_decay=5e-4),),
    "a partial": (functools.partial(torch_port.NesterovAG, momentum=0.9),),
    "a rate in a tensor": (lambda p, lr: torch_port.NesterovAG(p, torch.tensor(lr, dtype=torch.float64)),),
    "a factory of a model": (make_decay_skipping_factory(lambda name, p: False),),
    "Chainer's NesterovAG": (chainer.optimizers.NesterovAG,),
    "a Chainer factory": (create_chainer_optimizer,),
    "built-in ND-Adam": (torch_port.NDAdam, "ndadam"),
    "the reference's ND-Adam": (chainer_ref.NDAdam, "ND-Adam"),
    "another ND-Adam": (make_ndadam(), "ndadam"),
}
FAULTY_PORTS = {
    "clipped norm": (with_step_hook(lambda _, params: torch.nn.utils.clip_grad_norm_(params, 100.0)), "clipped at 100"),
    "clipped values": (with_gradient_transform(lambda _, g: g.clamp(-1e4, 1e4)), ""),
    "tiny gradients dropped": (with_gradient_transform(lambda _, g: g * (g.abs() > 1e-10)), ""),
    "a late change": (with_gradient_transform(lambda self, g: g * (1 if self.steps < 1000 else 0.5)), ""),
    "rank 3 left out": (with_gradient_transform(lambda _, g: g * (g.ndim != 3)), ""),
    "first group only": (
        with_step_hook(lambda self, _: setattr(self, "param_groups", self.param_groups[:1])),
        "first parameter group",
    ),
    "a group's decay ignored": (with_step_hook(reset_decay_to_default), ""),
    "stops at a missing gradient": (with_step_hook(drop_gradients_after_missing), ""),
    "SGD": (torch.optim.SGD, "PyTorch's Nesterov"),
    "SGD, fixed": (lambda p: torch.optim.SGD(p, 0.1, 0.9, nesterov=True), "PyTorch's Nesterov"),
    "momentum": (functools.partial(torch.optim.SGD, nesterov=False), "classical momentum"),
    "MomentumSGD": (chainer.optimizers.MomentumSGD, "classical momentum"),
    "lr outside": (make_nesterov("lr outside"), "outside the momentum buffer"),
    "lr read once": (make_nesterov("lr read once"), "later changes are ignored"),
    "old v": (make_nesterov("old v"), "old v"),
    "decoupled": (make_nesterov("decoupled"), "decoupled"),
    "float32 state": (make_nesterov("float32 state"), "precision"),
    "NaN": (make_nesterov("NaN"), "NaN"),
    "hard-coded momentum": (make_nesterov("hard-coded momentum"), "ignores its momentum"),
    "vectors without decay": (make_decay_skipping_factory(lambda name, p: p.ndim == 1), "skips the vectors"),
    "biases without decay": (make_decay_skipping_factory(lambda name, p: "bias" in name), "skips the biases"),
    "other decay": (lambda p, lr: torch_port.NesterovAG(p, lr, weight_decay=1e-4), "weight_decay is 0.0001"),
    "divided": (make_ndadam("divided"), "divides by", "ndadam"),
    "elementwise": (make_ndadam("elementwise"), "for each element", "ndadam"),
    "no norm": (make_ndadam("no norm"), "not normalised", "ndadam"),
    "eps": (make_ndadam("eps"), "after the bias correction", "ndadam"),
    "filters decay": (make_ndadam("filters decay"), "reaches the filters", "ndadam"),
    "Adam": (torch.optim.Adam, "plain Adam", "ndadam"),
}


@pytest.mark.parametrize("name", CORRECT_PORTS)
def test_correct_optimizer_agrees(name):
    assert verify_optimizer(*CORRECT_PORTS[name]).checks[0].compared == 12 * 68


@pytest.mark.parametrize("name", FAULTY_PORTS)
def test_faulty_optimizer_is_reported_with_its_cause(name):
    port, pattern, *rule = FAULTY_PORTS[name]
    with pytest.raises(ParityError) as caught:
        verify_optimizer(port, *rule)
    assert re.search(pattern, caught.value.report.failures[0].cause or "unknown"), caught.value


def test_first_differing_step_is_reported():
    with pytest.raises(ParityError, match=r"first after step 6 \(lr 0.005\)"):
        verify_optimizer(make_nesterov("lr outside"))


def test_weight_decay_check_is_skipped_if_unsupported():
    report = verify_optimizer(lambda params, lr, momentum: torch_port.NesterovAG(params, lr, momentum))
    assert {check.name: check.status for check in report.checks}["weight decay"] == "skipped"


def test_invalid_optimizer_or_rule_raises_could_not_check():
    with pytest.raises(CouldNotCheck) as caught:
        verify_optimizer(lambda params: 1 / 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(CouldNotCheck, match="not an optimiser"):
        verify_optimizer(lambda params: None)
    with pytest.raises(CouldNotCheck, match="not a class, layer or function"):
        verify_optimizer(torch_port.NesterovAG([torch.zeros(1)]))
    with pytest.raises(CouldNotCheck, match="Unknown rule"):
        verify_optimizer(torch_port.NesterovAG, "adam")


def test_unrecognized_decay_parameter_is_inconclusive():
    with pytest.raises(CouldNotCheck, match="whether shrink sets it"):
        verify_optimizer(lambda params, lr, momentum, shrink=0.0: torch_port.NesterovAG(params, lr, momentum, shrink))


def with_chainer_hooks(create_optimizer, *hooks):
    def setup(model):
        optimizer = create_optimizer().setup(model)
        for hook in hooks:
            optimizer.add_hook(hook)
        return optimizer

    return setup


class ClippedSGD(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 5.0)
        super().step()


OPTIMIZERS, HOOKS = chainer.optimizers, chainer.optimizer_hooks
# Optimisers in both frameworks. name: (Chainer's, PyTorch's, cause pattern or None if they agree)
OPTIMIZER_PAIRS = {
    "SGD": (OPTIMIZERS.SGD, torch.optim.SGD, None),
    "SGD with decay": (with_chainer_hooks(OPTIMIZERS.SGD, HOOKS.WeightDecay(0.01)), torch.optim.SGD, None),
    "AdaGrad": (OPTIMIZERS.AdaGrad, torch.optim.Adagrad, None),
    "AdaDelta": (OPTIMIZERS.AdaDelta, torch.optim.Adadelta, None),
    "RMSprop": (OPTIMIZERS.RMSprop, torch.optim.RMSprop, None),
    "MomentumSGD": (OPTIMIZERS.MomentumSGD, torch.optim.SGD, "^lr is outside the momentum buffer"),
    "NesterovAG": (OPTIMIZERS.NesterovAG, torch.optim.SGD, "PyTorch's Nesterov rule"),
    "Adam": (OPTIMIZERS.Adam, torch.optim.Adam, "^eps is added after the bias correction"),
    "AMSGrad": (lambda: OPTIMIZERS.Adam(amsgrad=True), torch.optim.Adam, "^eps is added after the bias correction"),
    "AdamW": (lambda: OPTIMIZERS.Adam(weight_decay_rate=0.01), torch.optim.AdamW, "multiplied by lr"),
    "RMSpropGraves": (
        OPTIMIZERS.RMSpropGraves,
        functools.partial(torch.optim.RMSprop, centered=True),
        "eps is outside",
    ),
    "clipping": (with_chainer_hooks(OPTIMIZERS.SGD, HOOKS.GradientClipping(5.0)), ClippedSGD, "norm plus 1e-6"),
    "no clipping": (with_chainer_hooks(OPTIMIZERS.SGD, HOOKS.GradientClipping(5.0)), torch.optim.SGD, "is not clipped"),
    "another default": (OPTIMIZERS.AdaDelta, lambda params: torch.optim.Adadelta(params), "its rho is 0.9, not 0.95"),
}


@pytest.mark.parametrize("environment", ["default", pytest.param("7.8.1", marks=pytest.mark.chainer7)])
@pytest.mark.parametrize("name", OPTIMIZER_PAIRS)
def test_any_chainer_optimizer_can_be_the_reference(name, environment):
    reference, port, pattern = OPTIMIZER_PAIRS[name]
    if pattern is None:
        assert not verify_optimizer(port, chainer=reference).filter_checks("skipped")
        return
    with pytest.raises(ParityError) as caught:
        verify_optimizer(port, chainer=reference)
    assert re.search(pattern, caught.value.report.failures[0].cause or "unknown"), caught.value
