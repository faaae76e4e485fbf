"""Grammar rules that combine other rules into blocks and whole models."""

from types import SimpleNamespace

import torch
import torch.nn.functional as T

from .builder import describe_scaling, record_rule
from .frameworks import F
from .function_rules import FunctionRules
from .layer_rules import LayerRules
from .recurrent_rules import RecurrentRules


class GeneratedPair(LayerRules, RecurrentRules, FunctionRules):
    """A reference and its port, determined by `seed`. `mutation_index` selects the mutation point to make faulty."""

    def build_models(self):
        kind = self.choose_option("vector", "vector", "image", "image", "image", "sequence", "ids")
        shape = {"vector": (5,), "image": (2, 6, 5), "sequence": (3, 4), "ids": (3,)}[kind]
        rules = [self.build_embedding] if kind == "ids" else []
        if kind == "image":
            rules += [
                self.build_convolution,
                *(self.build_image_layer for _ in range(self.rng.integers(1, 5))),
                self.build_flatten,
            ]
        if kind in ("sequence", "ids"):
            rules += [self.choose_option(self.build_lstm, self.build_rnn_stack, self.build_attention)]
        reference_fn, port_fn, (width,) = self.build_sequence(
            shape, *rules, self.build_linear, *[self.build_vector_layer] * self.rng.integers(1, 5)
        )
        reference_heads, port_heads, _ = self.build_heads(width)
        if kind == "vector" and self.draw_bool(0.4):  # a user-supplied batch, with a second argument
            mask = (self.rng.random((4, width)) < 0.7).astype("f")
            self.inputs = {"x": self.rng.normal(size=(4, *shape)).astype("f"), "mask": mask}
            mask_reference, mask_port, _ = self.build_masking((width,))
            self.reference.function = lambda x, mask: reference_heads(mask_reference(reference_fn(x), mask))
            self.port.function = lambda x, mask: port_heads(mask_port(port_fn(x), mask))
        else:
            self.input_shape, self.takes_ids = shape, kind == "ids"
            self.reference.function = lambda x: reference_heads(reference_fn(x))
            self.port.function = lambda x: port_heads(port_fn(x))

    def build_sequence(self, shape, *rules):
        steps = []
        for rule in rules:
            *functions, shape = rule(shape)
            steps.append(functions)

        def run_steps(framework_index, x):
            for functions in steps:
                x = functions[framework_index](x)
            return x

        return lambda x: run_steps(0, x), lambda x: run_steps(1, x), shape

    @record_rule
    def build_heads(self, width):
        first_link, first_module, _ = self.build_linear((width,), 3)
        second_link, second_module, _ = self.build_linear((width,), 3)
        if self.has_same_names:  # if the names differ, a port with swapped heads is still correct
            first_module, second_module = self.mutate_value(
                "heads swapped", (first_module, second_module), (second_module, first_module)
            )
        _, scale_output, _ = self.build_output_scaling((3,))
        output_packers = {
            "tuple": (lambda a, b: (a, b),) * 2,
            "dict": (lambda a, b: {"mu": a, "logvar": b}, lambda a, b: {"logvar": b, "mu": a}),
            "nested": (
                lambda a, b: [a, {"rest": (b, F.argmax(a, 1))}],
                lambda a, b: (a, {"rest": [b, a.argmax(1)]}),
            ),
            "object": (lambda a, b: SimpleNamespace(q=a, v=b),) * 2,
            # In a symmetric loss the heads could be paired either way, and a fault would have two true locations.
            "loss": (lambda a, b: F.mean_squared_error(a, 2 * b), lambda a, b: T.mse_loss(a, 2 * b)),
        }
        pack_reference, pack_port = output_packers[self.choose_option(*output_packers)]
        is_order_reversed = self.draw_bool()

        def run_port(h):
            if is_order_reversed:
                b, a = second_module(h), first_module(h)
            else:
                a, b = first_module(h), second_module(h)
            return pack_port(a, scale_output(b))

        return lambda h: pack_reference(first_link(h), second_link(h)), run_port, None

    def build_vector_layer(self, shape):
        rules = [
            self.build_linear,
            self.build_linear,
            self.build_activation,
            self.build_activation,
            self.build_batchnorm,
            self.build_residual,
            self.build_branches,
            self.build_shared_layer,
            self.build_counter,
            self.build_moving_mean,
            self.build_constant,
            self.build_fused_linear,
            self.build_layer_norm,
            self.build_weight_norm,
            self.build_prelu,
        ]
        if self.is_random:
            rules += [self.build_dropout, self.build_dropout, self.build_noise, self.build_shuffle]
        return self.choose_option(*rules)(shape)

    def build_image_layer(self, shape):
        rules = [
            self.build_convolution,
            self.build_activation,
            self.build_activation,
            self.build_batchnorm,
            self.build_residual,
            self.build_branches,
            self.build_pooling,
            self.build_resize,
            self.build_depthwise,
            self.build_deconvolution,
            self.build_shared_layer,
            self.build_constant,
        ]
        if self.is_random:
            rules.append(self.build_dropout)
        return self.choose_option(*rules)(shape)

    def build_shape_preserving_layer(self, shape):
        return (self.build_linear if len(shape) == 1 else self.build_convolution)(shape, shape[0])

    @record_rule
    def build_residual(self, shape):
        reference_fn, port_fn, _ = self.build_sequence(
            shape,
            self.build_shape_preserving_layer,
            self.build_activation,
            *[self.build_batchnorm] * (self.draw_bool() and self.has_channel_axis),
        )
        wrong_factor = self.choose_option(0, 0.999, -1)
        causes = {"scaled branch": {"factor": wrong_factor}} | ({} if wrong_factor else {"missing shortcut": {}})
        factor = self.mutate_value("shortcut", 1, wrong_factor, causes)
        detached = self.mutate_value("detach", False, True, {"detach": {}, "no gradient": {}})
        return lambda x: x + reference_fn(x), lambda x: port_fn(x) + factor * (x.detach() if detached else x), shape

    @record_rule
    def build_branches(self, shape):
        (first_reference, first_port, _), (second_reference, second_port, _) = (
            self.build_sequence(shape, self.build_shape_preserving_layer, *[self.build_activation] * self.draw_bool())
            for _ in range(2)
        )
        merge_reference, merge_port, width_factor = self.choose_option(
            (lambda a, b: F.concat([a, b]), lambda a, b: torch.cat([a, b], 1), 2),
            (lambda a, b: a - b, torch.sub, 1),
            (lambda a, b: a * F.tanh(b), lambda a, b: a * b.tanh(), 1),
        )
        is_order_reversed = self.draw_bool()
        causes = describe_scaling(-1) if merge_port is torch.sub else {}  # b - a is -(a - b)
        order = self.mutate_value("branches swapped", 1, -1, causes) if self.has_same_names else 1

        def run_port(x):
            if is_order_reversed:
                b, a = second_port(x), first_port(x)
            else:
                a, b = first_port(x), second_port(x)
            return merge_port(*(a, b)[::order])

        return (
            lambda x: merge_reference(first_reference(x), second_reference(x)),
            run_port,
            (width_factor * shape[0], *shape[1:]),
        )

    @record_rule
    def build_shared_layer(self, shape):
        reference_fn, port_fn, _ = self.build_sequence(shape, self.build_shape_preserving_layer, self.build_activation)
        second_call = self.mutate_value("shared layer applied once", port_fn, lambda x: x)
        return lambda x: reference_fn(reference_fn(x)), lambda x: second_call(port_fn(x)), shape
