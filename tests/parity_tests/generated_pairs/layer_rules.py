"""Grammar rules for layers with weights or state."""

import numpy as np
import torch
import torch.nn.functional as T
from torch import nn

from parity_tests.comparison.codes import Cause

from .builder import PairBuilder, describe_scaling, describe_substitution, record_rule
from .frameworks import F, FunctionLayer, L, broadcast_like, chainer, create_parameter


class LayerRules(PairBuilder):
    @record_rule
    def build_linear(self, shape, width=None):
        width, has_bias = width or int(self.rng.integers(3, 7)), self.draw_bool(0.8)
        link = L.Linear(self.choose_option(None, shape[0]), width, nobias=not has_bias)
        link.true_shape = (width, shape[0])
        if has_bias and self.draw_bool(0.2):
            module = FunctionLayer(
                lambda m, x: x @ m.kernel + m.offset,
                kernel=create_parameter(shape[0], width),
                offset=create_parameter(width),
            )
            self.add_layers(link, module, kernel=lambda get: get(link, "W").T, offset=lambda get: get(link, "b"))
            return link, module, (width,)
        cause = Cause.MISSING_TENSOR if has_bias else Cause.EXTRA_TENSOR
        module = nn.Linear(
            shape[0], width, self.mutate_layer("bias", has_bias, not has_bias, {cause: {"role": "bias"}})
        )
        return *self.add_standard_layers(link, module), (width,)

    @record_rule
    def build_convolution(self, shape, width=None):
        stride = 1 if width else self.choose_option(1, 1, 2)
        width, size, dilation = (
            width or int(self.rng.integers(2, 5)),
            self.choose_option(1, 3, 3),
            self.choose_option(1, 1, 2),
        )
        pad = dilation * (size // 2)
        link = L.Convolution2D(shape[0], width, size, stride, pad, dilate=dilation)
        mode = self.mutate_setting("padding mode", "zeros", "replicate")
        dilation = self.mutate_setting("dilation", dilation, 3 - dilation)
        pad, explicit = dilation * (size // 2), self.draw_bool(0.15) and mode == "zeros"
        module = nn.Conv2d(shape[0], width, size, stride, 0 if explicit else pad, dilation, padding_mode=mode)
        self.add_standard_layers(link, module)
        port = (lambda x: module(T.pad(x, [pad] * 4))) if explicit else module
        return link, port, (width, *(-(-length // stride) for length in shape[1:]))

    @record_rule
    def build_depthwise(self, shape):
        link, module = (
            L.DepthwiseConvolution2D(shape[0], 2, 3, pad=1),
            nn.Conv2d(shape[0], 2 * shape[0], 3, 1, 1, groups=shape[0]),
        )
        self.add_standard_layers(link, module, lambda w: w.swapaxes(0, 1).reshape(-1, 1, 3, 3))
        return link, module, (2 * shape[0], *shape[1:])

    @record_rule
    def build_deconvolution(self, shape):
        link, module = L.Deconvolution2D(shape[0], 3, 2), nn.ConvTranspose2d(shape[0], 3, 2)
        return *self.add_standard_layers(link, module), (3, shape[1] + 1, shape[2] + 1)

    @record_rule
    def build_batchnorm(self, shape):
        eps, decay = self.choose_option(2e-5, 1e-3), self.choose_option(0.9, 0.99)
        link = L.BatchNormalization(shape[0], decay, eps)
        module_class = nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d
        port_eps = self.mutate_layer("eps", eps, eps / 2, {"another eps": {"expected": eps, "actual": eps / 2}})
        causes = {"momentum": {"expected": 1 - decay, "actual": decay}}
        module = module_class(shape[0], port_eps, self.mutate_layer("momentum", 1 - decay, decay, causes))
        module.running_var.fill_(float(link.avg_var[0]))
        names = {"weight": "gamma", "bias": "beta", "running_mean": "avg_mean", "running_var": "avg_var"}
        self.add_layers(link, module, **{key: lambda get, name=name: get(link, name) for key, name in names.items()})
        always_trains = self.mutate_layer(
            "stuck in training", False, True, {"stuck in training": {}, "state stored at inference": {}}
        )
        return link, lambda x: module.train(always_trains or self.port.training)(x), shape

    @record_rule
    def build_layer_norm(self, shape):
        link = L.Scale(W_shape=shape)
        eps = self.mutate_layer("eps", 1e-6, 1e-5, {"another eps": {"expected": 1e-6, "actual": 1e-5}})
        module = nn.LayerNorm(shape, eps, bias=False)
        self.add_layers(link, module, is_one_to_one=False, weight=lambda get: get(link, "W"))

        def run_reference(x):
            centred = x - broadcast_like(F.mean(x, 1, keepdims=True), x)
            return link(centred / broadcast_like(F.sqrt(F.mean(centred**2, 1, keepdims=True) + 1e-6), x))

        return run_reference, module, shape

    @record_rule
    def build_prelu(self, shape):
        link, module = L.PReLU(shape), nn.PReLU(shape[0])
        return *self.add_layers(link, module, weight=lambda get: get(link, "W")), shape

    @record_rule
    def build_weight_norm(self, shape):
        link = chainer.Link()
        with link.init_scope():
            link.V, link.g, link.b = (chainer.Parameter(1.0, size) for size in ((4, shape[0]), (4, 1), (4,)))
        module = nn.utils.parametrizations.weight_norm(nn.Linear(shape[0], 4))
        names = {"parametrizations__weight__original0": "g", "parametrizations__weight__original1": "V", "bias": "b"}
        converters = {key: lambda get, name=name: get(link, name) for key, name in names.items()}
        self.add_layers(link, module, is_one_to_one=False, **converters)

        def run_reference(x):
            return F.linear(
                x, link.V * broadcast_like(link.g / F.sqrt(F.sum(link.V**2, 1, keepdims=True)), link.V), link.b
            )

        return run_reference, module, (4,)

    @record_rule
    def build_fused_linear(self, shape):
        """One fused layer in one framework, and two layers of half its width in the other."""
        gate = self.mutate_value("gate", torch.sigmoid, torch.tanh, describe_substitution("sigmoid", "tanh"))
        if self.draw_bool():
            links, module = [self.add_layers(L.Linear(shape[0], 3), None)[0] for _ in range(2)], nn.Linear(shape[0], 6)
            order = self.choose_option(1, -1)
            converters = {
                key: lambda get, n=n: np.concatenate([get(part, n) for part in links[::order]])
                for key, n in (("weight", "W"), ("bias", "b"))
            }
            self.add_layers(None, module, **converters)
            return (
                lambda x: links[0](x) * F.sigmoid(links[1](x)),
                lambda x: (lambda a, b: a * gate(b))(*module(x).chunk(2, 1)[::order]),
                (3,),
            )
        link, modules = self.add_layers(L.Linear(shape[0], 6), None)[0], [nn.Linear(shape[0], 3) for _ in range(2)]
        for module, rows in zip(modules, (slice(3), slice(3, 6)), strict=True):
            self.add_layers(
                None, module, weight=lambda get, r=rows: get(link, "W")[r], bias=lambda get, r=rows: get(link, "b")[r]
            )
        return (
            lambda x: (lambda h: h[:, :3] * F.sigmoid(h[:, 3:]))(link(x)),
            lambda x: gate(modules[1](x)) * modules[0](x),
            (3,),
        )

    @record_rule
    def build_embedding(self, shape):
        ignore_label = self.choose_option(None, 0)
        link, module = L.EmbedID(6, 4, ignore_label=ignore_label), nn.Embedding(6, 4)
        self.add_layers(link, module, is_one_to_one=False, weight=lambda get: get(link, "W"))
        causes = {"ignored label": {"label": 0}} if ignore_label == 0 else {"extra operation": {"name": "mul"}}
        is_masked = self.mutate_layer("ignored label", ignore_label == 0, ignore_label != 0, causes)
        return link, lambda ids: module(ids) * (ids != 0)[..., None] if is_masked else module(ids), (*shape, 4)

    @record_rule
    def build_counter(self, shape):
        link, step = chainer.Link(), self.mutate_layer("counts by two", 1, 2, {"a factor": {}, "scaled branch": {}})
        link.add_persistent("count", 0)
        counts_at_inference = self.mutate_layer(
            "counts at inference", False, True, {"state stored at inference": {}, "a factor": {}, "scaled branch": {}}
        )

        def run_reference(x):
            link.count += chainer.config.train
            return x / (1 + link.count)

        def run_port(module, x):
            module.calls += step * (module.training or counts_at_inference)
            return x / (1 + int(module.calls))

        return run_reference, self.add_layers(link, FunctionLayer(run_port, calls=torch.tensor(0)))[1], shape

    @record_rule
    def build_moving_mean(self, shape):
        link, port_decay = chainer.Link(), self.mutate_layer("moving mean's decay", 0.75, 0.7)
        link.add_persistent("centre", np.zeros(shape, "f"))

        def run_reference(x):
            y = x - np.broadcast_to(link.centre, x.shape)
            if chainer.config.train:
                link.centre = 0.75 * link.centre + 0.25 * x.array.mean(0)
            return y

        def run_port(module, x):
            y = x - module.centre
            if module.training:
                module.centre = port_decay * module.centre + (1 - port_decay) * x.detach().mean(0)
            return y

        return run_reference, self.add_layers(link, FunctionLayer(run_port, centre=torch.zeros(shape)))[1], shape

    @record_rule
    def build_constant(self, shape):
        values = self.rng.uniform(0.5, 1.5, shape)
        causes = describe_scaling(1.01) | {Cause.CONSTANT_DIFFERS: {}}
        link, port_values = chainer.Link(), values * self.mutate_layer("wrong constant", 1, 1.01, causes)
        link.add_persistent("gain", values.astype("f"))
        module = self.add_layers(
            link, FunctionLayer(lambda m, x: x * m.gain, gain=torch.tensor(port_values, dtype=torch.float32))
        )[1]
        port = self.choose_option(module, lambda x: x * torch.from_numpy(port_values).to(x))  # the lambda keeps float64
        return lambda x: x * np.broadcast_to(link.gain, x.shape), port, shape
