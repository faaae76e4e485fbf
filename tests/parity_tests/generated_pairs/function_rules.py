"""Grammar rules for functions without state, deterministic or random."""

import math

import numpy as np
import torch
import torch.nn.functional as T
from torch import nn

from parity_tests.comparison.codes import Cause

from .builder import PairBuilder, describe_scaling, describe_setting, describe_substitution, record_rule
from .frameworks import F, chainer


class FunctionRules(PairBuilder):
    @record_rule
    def build_activation(self, shape):
        def substitute_operation(function, expected, actual):
            return function, describe_substitution(expected, actual)

        def mutate_setting_value(function, key, expected, actual):
            return function, describe_setting(key, expected, actual)

        reference_fn, correct, (faulty, causes) = self.choose_option(
            (
                F.relu,
                self.choose_option(T.relu, nn.ReLU(), lambda x: x.clamp(min=0)),
                self.choose_option(
                    *(substitute_operation(f, "relu", f.__name__) for f in (T.relu6, T.leaky_relu, T.gelu))
                ),
            ),
            (F.leaky_relu, lambda x: T.leaky_relu(x, 0.2), mutate_setting_value(T.leaky_relu, "slope", 0.2, 0.01)),
            (F.clipped_relu, lambda x: x.clamp(0, 20), substitute_operation(T.relu, "clipped_relu", "relu")),
            (F.tanh, torch.tanh, substitute_operation(T.hardtanh, "tanh", "hardtanh")),
            (F.sigmoid, torch.sigmoid, substitute_operation(T.hardsigmoid, "sigmoid", "hardsigmoid")),
            (F.elu, T.elu, mutate_setting_value(lambda x: T.elu(x, 1.1), "alpha", 1, 1.1)),
            (F.softplus, T.softplus, mutate_setting_value(lambda x: T.softplus(x, 2), "beta", 1, 2)),
            *[(F.softmax, lambda x: x.softmax(1), mutate_setting_value(lambda x: x.softmax(0), "axis", 1, 0))]
            * self.has_channel_axis,
            (F.absolute, torch.abs, (lambda x: x + (x.abs() - x).detach(), {"detach": {}})),
        )
        return reference_fn, self.mutate_value("activation", correct, faulty, causes), shape

    @record_rule
    def build_pooling(self, shape):
        if min(shape[1:]) < 3:
            return self.build_activation(shape)
        if self.draw_bool():
            port = self.mutate_value(
                "pooling",
                lambda x: T.max_pool2d(x, 2, ceil_mode=True),
                lambda x: T.avg_pool2d(x, 2, ceil_mode=True),
                describe_substitution("max pooling", "average pooling"),
            )
            return lambda x: F.max_pooling_2d(x, 2), port, (shape[0], *(-(-length // 2) for length in shape[1:]))
        count_include_pad = self.mutate_value(
            "count_include_pad", True, False, describe_setting("count_include_pad", True, False)
        )
        return (
            lambda x: F.average_pooling_2d(x, 3, 1, 1),
            lambda x: T.avg_pool2d(x, 3, 1, 1, False, count_include_pad),
            shape,
        )

    @record_rule
    def build_resize(self, shape):
        if min(shape[1:]) < 2:
            return self.build_activation(shape)
        align_corners = self.mutate_value("align_corners", True, False, {"align_corners": {"actual": False}})
        return (
            lambda x: F.resize_images(x, (5, 4)),
            lambda x: T.interpolate(x, (5, 4), mode="bilinear", align_corners=align_corners),
            (shape[0], 5, 4),
        )

    @record_rule
    def build_flatten(self, shape):
        if self.draw_bool():
            causes = describe_scaling(shape[1] * shape[2]) | describe_substitution("average pooling", "sum")
            return (
                lambda x: F.mean(x, (2, 3)),
                self.mutate_value("sum instead of mean", lambda x: x.mean((2, 3)), lambda x: x.sum((2, 3)), causes),
                shape[:1],
            )
        axes = self.mutate_value("flatten order", (0, 1, 2, 3), (0, 2, 3, 1), {"flatten order": {}})
        return lambda x: x.reshape(len(x), -1), lambda x: x.permute(axes).flatten(1), (math.prod(shape),)

    @record_rule
    def build_output_scaling(self, shape):
        causes = describe_scaling(1.001) | {"extra operation": {"name": "mul"}}
        factor = self.mutate_value("second output scaled", 1, 1.001, causes)
        return lambda x: x, lambda x: x * factor, shape

    @record_rule
    def build_masking(self, shape):
        causes = {"missing operation": {"name": "mul"}, "extra operation": {"name": "pow"}}
        exponent = self.mutate_value("ignored argument", 1, 0, causes)
        return lambda x, mask: x * mask, lambda x, mask: x * mask**exponent, shape

    @record_rule
    def build_dropout(self, shape):
        key, rate = self.mutation_point_count, self.choose_option(0.2, 0.5)
        port_rate, drops_at_inference = (
            self.mutate_value("rate", rate, rate + 0.1, describe_setting("rate", rate, rate + 0.1)),
            self.mutate_value(
                "dropout at inference", False, True, {"dropout at inference": {}, Cause.DROPOUT_COUNT: {}}
            ),
        )
        handwritten_dropouts = (
            lambda x: x * (torch.rand_like(x) >= port_rate) / (1 - port_rate),
            lambda x: x * torch.empty_like(x).bernoulli_(1 - port_rate) / (1 - port_rate),
        )
        port_dropout = self.choose_option(
            *[lambda x: T.dropout(x, port_rate)] * 2, *handwritten_dropouts * self.allows_handwritten_masks
        )

        def run_reference(x):
            if self.direct_call_index is None or not chainer.config.train:
                return F.dropout(x, rate)
            return x * ((self.get_shared_draws(key, "random", x.shape) >= rate) / (1 - rate))

        def run_port(x):
            if not (self.port.training or drops_at_inference):
                return x
            return (
                port_dropout(x)
                if self.direct_call_index is None
                else x
                * torch.tensor(self.get_shared_draws(key, "random", x.shape) >= port_rate, device=x.device)
                / (1 - port_rate)
            )

        return run_reference, run_port, shape

    @record_rule
    def build_noise(self, shape):
        key, log_variance_factor = (
            self.mutation_point_count,
            self.mutate_value("variance instead of std", 0.5, 1, {"scaled branch": {"factor": 2}}),
        )

        def run_reference(x):
            if self.direct_call_index is None:
                return F.gaussian(x, F.tanh(x))
            return x + F.exp(F.tanh(x) / 2) * self.get_shared_draws(key, "standard_normal", x.shape)

        def run_port(x):
            z = (
                torch.randn_like(x)
                if self.direct_call_index is None
                else torch.tensor(self.get_shared_draws(key, "standard_normal", x.shape), device=x.device)
            )
            return x + z * (log_variance_factor * x.tanh()).exp()

        return run_reference, run_port, shape

    @record_rule
    def build_shuffle(self, shape):
        key, partner_weight = (
            self.mutation_point_count,
            self.mutate_value("partner's weight", 0.25, 0.5, {"scaled branch": {"factor": 2}}),
        )

        def draw_permutation(permute, n):
            return permute(n) if self.direct_call_index is None else self.get_shared_draws(key, "permutation", n)

        return (
            lambda x: x + 0.25 * x[draw_permutation(np.random.permutation, len(x))] if chainer.config.train else x,
            lambda x: x + partner_weight * x[draw_permutation(torch.randperm, len(x))] if self.port.training else x,
            shape,
        )
