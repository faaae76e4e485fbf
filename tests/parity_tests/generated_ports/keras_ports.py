"""The ports in Keras, on the backend that KERAS_BACKEND names."""

import math

import keras
import numpy as np
from keras import layers, ops

from .channels_last import ChannelsLastNetwork, get_sample_count, move_channels_first, move_channels_last
from .grammar import VOCABULARY_SIZE

KERNEL_INITIALIZER = keras.initializers.Constant(0.1)  # on JAX, a random one would be compiled for each shape


class UnbiasedBatchNormalization(layers.BatchNormalization):
    def call(self, x, training=False):
        y = super().call(x, training=training)
        if training:
            variance = ops.var(ops.stop_gradient(x), axis=tuple(range(len(x.shape) - 1)))
            self.moving_variance.assign_add((1 - self.momentum) * variance / (get_sample_count(x) - 1))
        return y


class NoiseLayer(layers.Layer):
    """In training, it returns `function(x, seed_generator)`."""

    def __init__(self, function, **options):
        super().__init__(**options)
        self.function, self.seed_generator = function, keras.random.SeedGenerator()

    def call(self, x, training=False):
        return self.function(x, self.seed_generator) if training else x

    def compute_output_shape(self, input_shape):
        return input_shape


class FixedMode(layers.Layer):
    """A functional model overrides the argument `training` of its layers, so a faulty port needs a wrapper."""

    def __init__(self, layer, training):
        super().__init__()
        self.layer, self.fixed_training = layer, training

    def build(self, input_shape):
        self.layer.build(input_shape)

    def call(self, x):
        return self.layer(x, training=self.fixed_training)

    def compute_output_shape(self, input_shape):
        return input_shape


class KerasNetwork(ChannelsLastNetwork):
    """The model is functional or a subclass, and its activations and pooling are layers or `keras.ops`."""

    xp = activations = ops
    stop_gradient = staticmethod(ops.stop_gradient)

    def build_model(self):
        network, specification = self, self.specification
        self.layers_by_name = layers_by_name = self.create_layers()
        self.is_functional = specification.style_index < 2

        class Model(keras.Model):
            def __init__(self):
                super().__init__()
                for name, layer in layers_by_name.items():
                    setattr(self, name, layer)

            def call(self, x, training=False):
                return network.run_nodes(specification.nodes, x, layers_by_name, training)

        if not self.is_functional:
            return Model()
        shape = move_channels_last(np.empty((0, *specification.input_shape))).shape[1:]
        x = keras.Input(shape, dtype="int32" if specification.takes_ids else "float32")
        return keras.Model(x, self.run_nodes(specification.nodes, x, layers_by_name, None))

    def create_layers(self):
        layers_by_name = super().create_layers()
        for name, layer in layers_by_name.items():
            layer.name = name
        return layers_by_name

    def get_layer(self, model, name):
        return model[name]

    def load_weights(self, model):
        for node in self.layer_nodes:
            layer, arrays = self.layers_by_name[self.get_layer_name(node)], self.sample_native_weights(node)
            if not layer.built:
                layer.build((None, *[None] * (len(node.shape) - 1), node.shape[0]))
            layer.set_weights([x.reshape(w.shape) for x, w in zip(arrays.values(), layer.weights, strict=True)])

    def run_directly(self, model, x, train):
        x, gx = self.to_tensor(x), None
        if train and not self.specification.takes_ids:
            gx = move_channels_first(ops.convert_to_numpy(self.compute_input_gradient(model, x)))
        return move_channels_first(ops.convert_to_numpy(model(x, training=train))), gx

    def compute_input_gradient(self, model, x):
        def compute_loss(x):
            with keras.StatelessScope():  # so that the running statistics stay as they are
                return ops.sum(ops.sin(model(x, training=True)))

        if keras.backend.backend() == "jax":
            import jax

            return jax.grad(compute_loss)(x)
        x = x.clone().requires_grad_()
        compute_loss(x).backward()
        return x.grad

    def get_running_statistics(self, model, node):
        return self.layers_by_name[self.get_layer_name(node)].get_weights()[2:]

    def to_tensor(self, array):
        return ops.convert_to_tensor(move_channels_last(array).astype(array.dtype.kind))

    def create_conv(self, node, s):
        padding = "same" if s.padding == "same" else "valid"
        options = {"dilation_rate": s.dilation, "groups": s.groups, "use_bias": s.has_bias}
        return layers.Conv2D(s.width, s.size, s.stride, padding, kernel_initializer=KERNEL_INITIALIZER, **options)

    def create_depthwise(self, node, s):
        return layers.DepthwiseConv2D(3, 1, "same", s.multiplier, depthwise_initializer=KERNEL_INITIALIZER)

    def create_deconv(self, node, s):
        return layers.Conv2DTranspose(s.width, 2, 2, kernel_initializer=KERNEL_INITIALIZER)

    def create_dense(self, node, s):
        return layers.Dense(s.width, use_bias=s.has_bias, kernel_initializer=KERNEL_INITIALIZER)

    def create_embedding(self, node, s):
        return layers.Embedding(VOCABULARY_SIZE, s.width)

    def create_batch_norm(self, node, s):
        layer_class = layers.BatchNormalization if s.is_biased else UnbiasedBatchNormalization
        return self.bind_mode(layer_class(momentum=s.decay, epsilon=s.eps), s)

    def create_layer_norm(self, node, s):
        return layers.LayerNormalization(epsilon=s.eps)

    def create_group_norm(self, node, s):
        return layers.GroupNormalization(s.groups, epsilon=s.eps)

    def create_dropout(self, node, s):
        return self.bind_mode(layers.Dropout(s.rate), s)

    def create_mixfeat(self, node, s):
        def mix_samples(x, seed):
            shape = ops.shape(x)[:1]
            draws = keras.random.normal(shape, seed=seed), keras.random.uniform(shape, seed=seed)
            return self.apply_mixing(x, s, *draws, keras.random.shuffle(ops.arange(shape[0]), seed=seed))

        return self.bind_mode(NoiseLayer(mix_samples), s)

    def bind_mode(self, layer, s):
        return layer if s.fixed_mode is None else FixedMode(layer, s.fixed_mode)

    def call_layer(self, kind, layer, x, s, train):
        """Keras itself passes the mode on to the layers."""
        if kind == "conv" and s.size > 1 and s.padding != "same":
            is_layer = self.is_functional and s.padding == "explicit"
            mode = "reflect" if s.padding == "reflect" else "constant"
            x = layers.ZeroPadding2D(s.dilation)(x) if is_layer else self.pad_images(x, s.dilation, mode=mode)
        return layer(x)

    def apply_in_training(self, function, x, train):
        if not self.is_functional:
            return super().apply_in_training(function, x, train)
        layer = NoiseLayer(lambda x, seed: function(x))
        return (layer if train is None else FixedMode(layer, train))(x)

    def apply_activation(self, x, s):
        if self.specification.style_index == 0 and s.function in ("relu", "tanh", "sigmoid", "elu", "silu", "gelu"):
            return layers.Activation(s.function)(x)
        return super().apply_activation(x, s)

    def apply_flatten(self, x, s):
        if self.specification.style_index == 0:
            return layers.Flatten()(layers.Permute((3, 1, 2))(x) if s.is_channels_first else x)
        return super().apply_flatten(x, s)

    def apply_pooling(self, x, s):
        padding = getattr(s, "padding", "explicit")
        if s.pad and padding != "same":
            is_masked = s.reduction == "max" and padding != "zeros"
            x = self.pad_images(x, s.pad, constant_values=-math.inf if is_masked else 0.0)
        pool = ops.max_pool if s.reduction == "max" else ops.average_pool
        return pool(x, s.size, s.stride, "same" if padding == "same" else "valid")
