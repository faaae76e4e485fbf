"""Pairs of training setups: a small model with a loss, an optimiser and a schedule."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from torch import optim
from torch.optim import lr_scheduler

import torch_port
from parity_tests import verify_training
from parity_tests.comparison.codes import Cause
from parity_tests.diagnosis.optimizers import FAULTS

from .builder import record_rule
from .frameworks import F, chainer
from .model_rules import GeneratedPair

DIRECT_STEP_COUNT = 45  # past every milestone
WRONG_RATE = {Cause.WRONG_HYPERPARAMETER: {"name": "lr"}}
extensions = chainer.training.extensions


class TrainingPair(GeneratedPair):
    def build_models(self):
        self.input_shape = (5,)
        rules = [
            self.build_activation,
            self.build_shared_layer,
            self.build_residual,
            *[self.build_dropout] * self.is_random,
        ]
        reference_fn, port_fn, _ = self.build_sequence(
            self.input_shape, self.build_linear, self.choose_option(*rules), self.build_linear, self.build_loss
        )
        self.reference.function, self.port.function = lambda x: reference_fn(x), lambda x: port_fn(x)
        self.first_optimizer_point = self.mutation_point_count
        self.lr = self.choose_option(0.01, 0.03)
        self.create_optimizers = self.build_optimizers()
        self.first_schedule_point = self.mutation_point_count
        schedules = (self.build_milestones, self.build_step_decay, self.build_warmup, self.build_cosine_annealing)
        self.create_schedules = self.choose_option(*schedules, lambda: (lambda optimizer: None,) * 2)()

    def run_verifier(self):
        def set_up(framework_index):
            return type(self)(self.seed, self.mutation_index).set_up_training(framework_index)

        return verify_training(lambda: set_up(0), lambda: set_up(1), self.input_shape, steps=4, seed=self.seed)

    def set_up_training(self, framework_index):
        model = (self.reference, self.port)[framework_index]
        optimizer = self.create_optimizers[framework_index](model)
        return model, optimizer, self.create_schedules[framework_index](optimizer)

    def train_directly(self, rng):
        """Yield (expected, actual) for each parameter after training. Without a schedule, lr is changed once."""
        (_, reference_optimizer, extension), (_, port_optimizer, scheduler) = map(self.set_up_training, (0, 1))
        updater = SimpleNamespace(iteration=0, get_optimizer=lambda name: reference_optimizer)
        trainer = SimpleNamespace(updater=updater)
        if extension:
            extension, trigger = extension[0], chainer.training.get_trigger(extension[1])
            getattr(extension, "initialize", lambda trainer: None)(trainer)
        self.port.train()
        for self.direct_call_index in range(DIRECT_STEP_COUNT):
            x = rng.normal(size=(4, *self.input_shape))
            with chainer.using_config("type_check", False):
                reference_optimizer.update(self.reference, chainer.Variable(x))
            port_optimizer.zero_grad()
            self.port(torch.tensor(x)).backward()
            port_optimizer.step()
            updater.iteration = updater.epoch_detail = updater.iteration + 1
            if scheduler:
                scheduler.step()
                if trigger(trainer):
                    extension(trainer)
            elif updater.iteration == 2:
                setattr(reference_optimizer, self.lr_attribute, self.lr / 10)
                port_optimizer.param_groups[0]["lr"] /= 10
        for module, name, converter in self.converters:
            expected = converter(lambda link, key: np.asarray(getattr(getattr(link, key), "array", getattr(link, key))))
            yield expected, module.state_dict()[name].numpy()

    @record_rule
    def build_loss(self, shape):
        factor = self.mutate_value(
            "loss halved", 1, 0.5, {Cause.LOSS_SCALED: {"factor": 0.5}, "a factor": {"factor": 0.5}}
        )
        return lambda y: F.mean((y - 1) ** 2), lambda y: factor * (y - 1).square().mean(), ()

    def build_optimizers(self):
        optimizers, momentum = chainer.optimizers, {"momentum": self.choose_option(0.9, 0.5)}
        name, reference_class, port_class, settings, stock_class, stock_fault = self.choose_option(
            ("sgd", optimizers.SGD, optim.SGD, {}, None, None),
            ("momentumsgd", optimizers.MomentumSGD, torch_port.MomentumSGD, momentum, optim.SGD, "lr outside"),
            ("nesterov", optimizers.NesterovAG, torch_port.NesterovAG, momentum, torch_port.MomentumSGD, "classical"),
            ("adam", optimizers.Adam, torch_port.Adam, {"eps": 1e-4}, optim.Adam, "eps corrected"),
            ("adagrad", optimizers.AdaGrad, optim.Adagrad, {"eps": 1e-4}, None, None),
            ("rmsprop", optimizers.RMSprop, optim.RMSprop, {"eps": 1e-4}, None, None),
        )
        self.lr_attribute, decay = "alpha" if name == "adam" else "lr", self.choose_option(0, 0.01)
        if stock_class:
            port_class = self.mutate_specific("update rule", port_class, stock_class, {FAULTS[name][stock_fault]: {}})
        port_settings = {"lr": self.mutate_specific("lr", self.lr, 1.1 * self.lr, WRONG_RATE)}
        for key, value in settings.items():
            causes = {Cause.WRONG_HYPERPARAMETER: {"name": key, "expected": value, "actual": value / 2}}
            port_settings[key] = self.mutate_specific(key, value, value / 2, causes)
        if decay:
            causes = {FAULTS[name]["no decay"]: {}, Cause.WRONG_HYPERPARAMETER: {"name": "weight_decay", "actual": 0}}
            port_settings["weight_decay"] = self.mutate_specific("weight decay", decay, 0.0, causes)

        def create_reference_optimizer(model):
            optimizer = reference_class(self.lr, **settings).setup(model)
            if decay:
                optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(decay))
            return optimizer

        return create_reference_optimizer, lambda model: port_class(model.parameters(), **port_settings)

    # A schedule rule returns, for each framework, a function from the optimiser to the schedule.

    def build_milestones(self):
        first, factor = int(self.rng.integers(2, 20)), self.choose_option(0.1, 0.5)
        milestones = [first, first + int(self.rng.integers(2, 15))]
        late_causes = WRONG_RATE | {Cause.SCHEDULE_LATE: {}, FAULTS["sgd"]["late rate"]: {}}
        shift = self.mutate_specific("milestones late", 0, 1, late_causes)
        shift += self.mutate_specific("milestones early", 0, -1, WRONG_RATE | {Cause.SCHEDULE_EARLY: {}})
        port_milestones = [step + shift for step in milestones[: self.mutate_specific("milestone missing", 2, 1)]]
        port_factor = self.mutate_specific("decay factor", factor, 1.2 * factor, WRONG_RATE)
        trigger = chainer.training.triggers.ManualScheduleTrigger(milestones, "iteration")
        return (
            lambda optimizer: (extensions.ExponentialShift(self.lr_attribute, factor), trigger),
            lambda optimizer: lr_scheduler.MultiStepLR(optimizer, port_milestones, port_factor),
        )

    def build_step_decay(self):
        period, factor = int(self.rng.integers(2, 20)), self.choose_option(0.5, 0.97)
        port_period = self.mutate_specific("decay period", period, period + 1, WRONG_RATE)
        port_factor = self.mutate_specific("decay factor", factor, 0.99 * factor, WRONG_RATE)
        return (
            lambda optimizer: (extensions.ExponentialShift(self.lr_attribute, factor), (period, "iteration")),
            self.choose_option(
                lambda optimizer: lr_scheduler.StepLR(optimizer, port_period, port_factor),
                lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: port_factor ** (step // port_period)),
            ),
        )

    def build_warmup(self):
        length = int(self.rng.integers(3, 30))
        port_length = self.mutate_specific("warm-up length", length, length + 1, WRONG_RATE)
        rates = (self.lr / 10, self.lr)
        return (
            lambda optimizer: (extensions.LinearShift(self.lr_attribute, rates, (0, length)), (1, "iteration")),
            lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1, 1, port_length),
        )

    def build_cosine_annealing(self):
        length = int(self.rng.integers(50, 200))
        port_length = self.mutate_specific("annealing length", length, length + 5, WRONG_RATE)

        def set_rate(trainer):
            rate = self.lr * (1 + math.cos(math.pi * trainer.updater.iteration / length)) / 2
            setattr(trainer.updater.get_optimizer("main"), self.lr_attribute, rate)

        return (
            lambda optimizer: (set_rate, (1, "iteration")),
            lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, port_length),
        )
