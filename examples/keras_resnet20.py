"""A pre-activation ResNet-20 with MixFeat in Keras 3, for its PyTorch and JAX backends.

mixfeat verify model --chainer resnet20 --method mixfeat --keras examples/keras_resnet20.py:build_resnet20
mixfeat verify layer examples/keras_resnet20.py:MixFeat
"""

import math

import keras
from keras import layers, ops


class MixFeat(layers.Layer):
    def __init__(self, sigma=0.2, seed=None, **kwargs):
        super().__init__(**kwargs)
        self.sigma, self.seed_generator = sigma, keras.random.SeedGenerator(seed)

    def call(self, x, training=False):
        if not training:
            return x
        batch_size = ops.shape(x)[0]
        draw_shape = (batch_size,) + (1,) * (ops.ndim(x) - 1)
        r = keras.random.normal(draw_shape, stddev=self.sigma, dtype=x.dtype, seed=self.seed_generator)
        theta = keras.random.uniform(draw_shape, -math.pi, math.pi, dtype=x.dtype, seed=self.seed_generator)
        # On JAX, keras.random.shuffle(x) would give each feature its own permutation.
        partners = ops.take(x, keras.random.shuffle(ops.arange(batch_size), seed=self.seed_generator), axis=0)
        return x + r * ops.cos(theta) * x + r * ops.sin(theta) * partners

    def compute_output_shape(self, input_shape):
        return input_shape


class BatchNorm(layers.BatchNormalization):
    """As in Chainer 4.4.0. Keras's own layer accumulates the biased variance, and has other defaults."""

    def __init__(self, momentum=0.9, epsilon=2e-5, moving_variance_initializer="zeros", **kwargs):
        super().__init__(
            momentum=momentum, epsilon=epsilon, moving_variance_initializer=moving_variance_initializer, **kwargs
        )

    def call(self, x, training=False):
        decayed_variance = self.momentum * self.moving_variance
        y = super().call(x, training=training)
        if training and self.trainable:  # multiply the batch's term by count / (count - 1)
            count = math.prod(ops.shape(x)[:-1])
            self.moving_variance.assign_add((self.moving_variance - decayed_variance) / max(count - 1, 1))
        return y


def create_he_initializer():
    return keras.initializers.VarianceScaling(2.0, distribution="untruncated_normal")


def build_conv(filters, kernel_size, stride, name):
    # With a stride, padding="same" would pad the bottom and right edges more than the top and left.
    padding = [layers.ZeroPadding2D(kernel_size // 2)] if kernel_size > 1 else []
    conv = layers.Conv2D(
        filters, kernel_size, stride, use_bias=False, kernel_initializer=create_he_initializer(), name="conv"
    )
    return keras.Sequential([*padding, conv, MixFeat()], name=name)


def apply_block(x, filters, stride, name):
    h = layers.ReLU()(BatchNorm(name=f"{name}_bn1")(x))
    branch = build_conv(filters, 3, stride, f"{name}_conv1")(h)
    branch = layers.ReLU()(BatchNorm(name=f"{name}_bn2")(branch))
    branch = build_conv(filters, 3, 1, f"{name}_conv2")(branch)
    shortcut = build_conv(filters, 1, stride, f"{name}_shortcut")(h) if stride > 1 else x
    return layers.Add()([shortcut, branch])


def build_resnet20(classes=10):
    images = keras.Input((None, None, 3))
    x = build_conv(16, 3, 1, "stem")(images)
    for stage, filters in enumerate((16, 32, 64), start=1):
        for index in range(3):
            x = apply_block(x, filters, 2 if stage > 1 and index == 0 else 1, f"stage{stage}_block{index}")
    x = layers.GlobalAveragePooling2D()(layers.ReLU()(BatchNorm(name="head_bn")(x)))
    return keras.Model(images, layers.Dense(classes, kernel_initializer=create_he_initializer(), name="head_fc")(x))
