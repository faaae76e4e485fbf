"""Small PyTorch models, each with a correct port to Keras. `PAIRS` has (reference, port, input shape) by name."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from parity_tests.backends.patching.keras_default import replace_missing_tensorflow

with replace_missing_tensorflow():
    keras = pytest.importorskip("keras")
    from keras import layers, ops


class UnbiasedBatchNorm(layers.BatchNormalization):
    def __init__(self, momentum=0.9, epsilon=1e-5, **kwargs):
        super().__init__(momentum=momentum, epsilon=epsilon, **kwargs)

    def call(self, x, training=False):
        y = super().call(x, training=training)
        if training:
            count = math.prod(x.shape) // x.shape[self.axis]
            self.moving_variance.assign_add((1 - self.momentum) * ops.var(x, self._reduction_axes) / (count - 1))
        return y


class Apply(nn.Module):
    """Calls `function(self, *inputs)`. The keyword arguments become attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def build_torch_classifier():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Dropout(0.3)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(24, 5), nn.Tanh()),
    )


def build_keras_classifier(norm=UnbiasedBatchNorm, pool=layers.MaxPooling2D, activation="relu", rate=0.3, dtype=None):
    """It has no `Input`, so it is built in its first call."""
    return keras.Sequential(
        [
            layers.Conv2D(4, 3, padding="same", activation=activation, dtype=dtype, name="conv"),
            *(norm(name="norm"), pool(2), layers.Dropout(rate, seed=7), layers.Flatten(), layers.Dropout(0.2)),
            layers.Dense(5, activation="tanh", dtype=dtype, name="head"),
        ]
    )


def build_torch_mobile():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU6(), nn.Conv2d(4, 8, 3, padding=1, groups=4), nn.GroupNorm(2, 8)),
        *(nn.Dropout2d(0.25), nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8, bias=False), nn.Conv2d(8, 6, 1)),
        *(nn.PReLU(6), nn.ConvTranspose2d(6, 2, 3, 2)),
    )


def build_keras_mobile():
    images = keras.Input((6, 4, 3))
    x = layers.ReLU(6)(layers.Conv2D(4, 3, 2)(layers.ZeroPadding2D(1)(images)))
    x = layers.GroupNormalization(2, epsilon=1e-5)(layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2)(x))
    x = layers.SeparableConv2D(6, 3, padding="same", dilation_rate=2)(layers.SpatialDropout2D(0.25)(x))
    return keras.Model(images, layers.Conv2DTranspose(2, 3, 2)(layers.PReLU(shared_axes=(1, 2))(x)))


def build_torch_shared():
    def forward(self, x):
        h = self.conv(F.relu(self.conv(x))) * self.gain.view(-1, 1, 1) + self.offset
        return self.head(h.mean((2, 3)))

    gain, offset = nn.Parameter(torch.ones(3)), nn.Parameter(torch.zeros(1, 3, 1, 1))
    return Apply(forward, conv=nn.Conv2d(3, 3, 3, padding=1), head=nn.Linear(3, 2), gain=gain, offset=offset)


class KerasShared(keras.Model):
    """A subclassed model with a shared layer, a nested model and weights of its own, all of which are lazy."""

    def __init__(self):
        super().__init__()
        self.blocks = [layers.Conv2D(3, 3, padding="same")]

    def build(self, input_shape):
        self.gain = self.add_weight((input_shape[-1],), "ones")
        self.offset = self.add_weight((input_shape[-1],), "zeros")
        self.top = keras.Sequential([layers.GlobalAveragePooling2D(), layers.Dense(2)])

    def call(self, x):
        return self.top(self.blocks[0](ops.relu(self.blocks[0](x))) * self.gain + self.offset)


def build_keras_channels_first():
    options = {"data_format": "channels_first"}
    return keras.Sequential(
        [
            layers.Conv2D(4, 3, padding="same", activation="relu", **options),
            *(UnbiasedBatchNorm(axis=1), layers.MaxPooling2D(2, **options), layers.Dropout(0.3)),
            *(layers.Reshape((-1,)), layers.Dropout(0.2), layers.Dense(5, activation="tanh")),
        ]
    )


def build_torch_transformer():
    def forward(self, ids):
        x = self.embedding(ids)
        return self.head(self.norm(x + self.attention(x, x, x, need_weights=False)[0]))

    attention = nn.MultiheadAttention(6, 2, dropout=0.25, batch_first=True)
    return Apply(forward, embedding=nn.Embedding(9, 6), attention=attention, norm=nn.LayerNorm(6), head=nn.Linear(6, 3))


def build_keras_transformer():
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(9, 6)(ids)
    x = layers.LayerNormalization(epsilon=1e-5)(x + layers.MultiHeadAttention(2, 3, dropout=0.25)(x, x))
    return keras.Model(ids, layers.EinsumDense("abc,cd->abd", (None, 3), bias_axes="d")(x))


def build_torch_recurrent():
    lstm, gru = nn.LSTM(3, 2, batch_first=True, bidirectional=True), nn.GRU(4, 5, batch_first=True)
    return Apply(lambda self, x: self.gru(self.lstm(x)[0])[0][:, -1], lstm=lstm, gru=gru)


def build_keras_recurrent():
    return keras.Sequential([layers.Bidirectional(layers.LSTM(2, return_sequences=True)), layers.GRU(5)])


def build_torch_decoder():
    return nn.Sequential(nn.Linear(4, 18), nn.BatchNorm1d(18), nn.Unflatten(1, (3, 3, 2)), nn.Conv2d(3, 2, 1))


def build_keras_decoder():
    return keras.Sequential([layers.Dense(18), UnbiasedBatchNorm(), layers.Reshape((3, 2, 3)), layers.Conv2D(2, 1)])


def build_torch_audio():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.Dropout(0.2), nn.AvgPool1d(2), nn.Conv1d(4, 3, 1))


def build_keras_audio():
    return keras.Sequential([layers.Conv1D(4, 3), layers.Dropout(0.2), layers.AveragePooling1D(2), layers.Conv1D(3, 1)])


def build_torch_branches():
    def forward(self, x):
        left = F.dropout(self.left2(self.left1(x).relu()), 0.5, self.training)
        return left * self.right2(F.dropout(self.right1(x), 0.5, self.training))

    return Apply(forward, **{name: nn.Linear(3, 3) for name in ("left1", "left2", "right1", "right2")})


def build_keras_branches():
    """A Functional model runs its layers by their distance from the output, so its dropouts are in the other order."""
    x = keras.Input((3,))
    left = layers.Dropout(0.5)(layers.Dense(3)(layers.Dense(3, activation="relu")(x)))
    return keras.Model(x, left * layers.Dense(3)(layers.Dropout(0.5)(layers.Dense(3)(x))))


IMAGE_SHAPE = (3, 6, 4)
PAIRS = {
    "classifier": (build_torch_classifier, build_keras_classifier, IMAGE_SHAPE),
    "mixed precision": (build_torch_classifier, lambda: build_keras_classifier(dtype="mixed_bfloat16"), IMAGE_SHAPE),
    "channels first": (build_torch_classifier, build_keras_channels_first, IMAGE_SHAPE),
    "mobile": (build_torch_mobile, build_keras_mobile, IMAGE_SHAPE),
    "shared": (build_torch_shared, KerasShared, IMAGE_SHAPE),
    "transformer": (build_torch_transformer, build_keras_transformer, (5,)),
    "recurrent": (build_torch_recurrent, build_keras_recurrent, (4, 3)),
    "decoder": (build_torch_decoder, build_keras_decoder, (4,)),
    "branches": (build_torch_branches, build_keras_branches, (3,)),
    "audio": (build_torch_audio, build_keras_audio, (2, 8)),
}
