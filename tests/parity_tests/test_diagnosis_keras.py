"""Each of Keras's defaults that differs from PyTorch's or Flax's is named."""

import pytest
import torch
from keras_pairs import keras, layers
from torch import nn

from parity_tests import ParityError, verify_model


def assert_causes(expected_causes, topic="Layers", input_shape=(2, 6, 6), **arguments):
    with pytest.raises(ParityError) as caught:
        verify_model(input_shape=input_shape, **arguments)
    causes = [check.cause or "unknown" for check in caught.value.report.failures if check.topic == topic]
    assert len(causes) == len(expected_causes) and all(map(str.__contains__, causes, expected_causes)), causes


def test_every_default_of_keras_is_named_in_one_run():
    reference = nn.Sequential(
        *(nn.Conv2d(2, 3, 3, 2, 1), nn.BatchNorm2d(3), nn.AvgPool2d(3, 1, 1)),
        *(nn.Flatten(), nn.Linear(27, 4), nn.LayerNorm(4)),
    )
    features = layers.Conv2D(3, 3, 2, "same"), layers.BatchNormalization(), layers.AveragePooling2D(3, 1, "same")
    port = keras.Sequential([*features, layers.Flatten(), layers.Dense(4), layers.LayerNormalization()])
    expected_causes = [
        "the port has SAME padding",
        "BatchNorm eps is 0.001",
        "momentum is 0.99; the reference's is 0.9 in Keras's convention",
        "takes the biased batch variance",
        "pooling's padding is ignored; the reference's is counted as zeros",
        "LayerNorm eps is 0.001",
    ]
    assert_causes(expected_causes, torch_model=reference, keras_model=port)


def test_conventions_of_a_flax_reference_are_named():
    nnx = pytest.importorskip("flax.nnx")

    def build_reference(rngs):
        first, second = nnx.Conv(2, 3, (3, 3), 2, rngs=rngs), nnx.Conv(3, 4, (1, 1), rngs=rngs)
        return nnx.Sequential(first, nnx.gelu, second, lambda x: nnx.avg_pool(x, (3, 3), padding="SAME"))

    first = layers.ZeroPadding2D(1), layers.Conv2D(3, 3, 2, activation="gelu")
    port = keras.Sequential([*first, layers.Conv2D(4, 1), layers.AveragePooling2D(3, 1, "same")])
    expected_causes = ["the reference has SAME padding", "GELU is exact; the reference's is the tanh", "is ignored"]
    assert_causes(expected_causes, input_shape=(6, 6, 2), flax_model=build_reference, keras_model=port)


def test_flatten_order_in_a_converted_checkpoint_is_named(tmp_path):
    reference = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(48, 2))
    port = keras.Sequential([keras.Input((6, 6, 2)), layers.Conv2D(3, 3), layers.Flatten(), layers.Dense(2)])
    kernel, bias, matrix, offset = (tensor.numpy() for tensor in reference.state_dict().values())
    port.set_weights([kernel.transpose(2, 3, 1, 0), bias, matrix.T, offset])
    paths = {"weights": tmp_path / "reference.pt", "keras_weights": tmp_path / "port.weights.h5"}
    torch.save(reference.state_dict(), paths["weights"])
    port.save_weights(paths["keras_weights"])
    assert_causes(["other flatten order"], "Tensors", torch_model=reference, keras_model=port, **paths)
