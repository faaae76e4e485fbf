"""Pairs of fully convolutional models, with faults that have no effect at the given image size."""

import torch.nn.functional as T

from .builder import describe_scaling, record_rule
from .frameworks import F
from .model_rules import GeneratedPair


class ResizablePair(GeneratedPair):
    def build_models(self):
        height = self.choose_option(4, 6, 8)
        self.input_shape = (2, height, self.choose_option(height, height + 2))
        self.other_shapes = [(2, height + 1, height + 1), (2, 2 * height, height + 3)]
        size_rules = (self.build_strided_pooling, self.build_upsampling, self.build_cropping)
        rules = [self.build_shape_preserving_layer, self.build_activation, self.choose_option(*size_rules)]
        rules += [self.build_convolution, self.choose_option(self.build_activation, self.build_residual)]
        rules += [self.build_global_pooling, lambda shape: self.build_heads(*shape)]
        self.reference.function, self.port.function, _ = self.build_sequence(self.input_shape, *rules)
        self.reference.function, self.port.function = (
            lambda x, function=model.function: function(x) for model in (self.reference, self.port)
        )

    @record_rule
    def build_strided_pooling(self, shape):
        cover_all = self.draw_bool()
        causes = {"cover_all": {"expected": cover_all}}
        ceil_mode = self.mutate_specific("ceil_mode", cover_all, not cover_all, causes)
        return (
            lambda x: F.max_pooling_2d(x, 2, cover_all=cover_all),
            lambda x: T.max_pool2d(x, 2, ceil_mode=ceil_mode),
            (shape[0], shape[1] // 2, shape[2] // 2),
        )

    @record_rule
    def build_upsampling(self, shape):
        size = (shape[1] + 2, shape[2] + 2)
        is_fixed = self.mutate_specific("hard-coded output size", False, True)

        def run_port(x):
            output_size = size if is_fixed else (x.shape[2] + 2, x.shape[3] + 2)
            return T.interpolate(x, output_size, mode="bilinear", align_corners=True)

        return lambda x: F.resize_images(x, (x.shape[2] + 2, x.shape[3] + 2)), run_port, (shape[0], *size)

    @record_rule
    def build_cropping(self, shape):
        stop = self.mutate_specific("hard-coded crop", -1, shape[1] - 1)
        return lambda x: x[:, :, :-1], lambda x: x[:, :, :stop], (shape[0], shape[1] - 1, shape[2])

    @record_rule
    def build_global_pooling(self, shape):
        name, faulty, causes = self.choose_option(
            (
                "hard-coded area",
                lambda x: x.sum((2, 3)) / (shape[1] * shape[2]),
                {key: {} for key in describe_scaling(None)},
            ),
            ("hard-coded window", lambda x: x[:, :, : shape[1], : shape[2]].mean((2, 3)), {}),
        )
        correct = self.choose_option(lambda x: x.mean((2, 3)), lambda x: T.adaptive_avg_pool2d(x, 1).flatten(1))
        return lambda x: F.mean(x, (2, 3)), self.mutate_specific(name, correct, faulty, causes), shape[:1]
