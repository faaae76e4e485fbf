"""DenseNet and DenseNet-BC."""

from chainer_ref.layers import HalvingPool, Sequential
from chainer_ref.models.architecture import Architecture
from chainer_ref.models.blocks import DenseBlock
from chainer_ref.models.network import Network
from chainer_ref.models.parts import Named, Parts


def densenet(architecture: Architecture, parts: Parts, classes: int) -> Network:
    growth = int(architecture.width or 12)
    bottleneck = architecture.family == "densenet-bc"
    # NCMN's DenseNet-BC(40, 48) has the poster's 3.9M parameters only without compression.
    compresses = bottleneck and architecture.paper == "mixfeat"
    channels = 2 * growth if bottleneck else 16
    stem = parts.conv("conv", 3, channels, 3)
    stages: list[Named] = [{}, {}, {}]
    for number, stage in enumerate(stages):
        if number > 0:
            kept = channels // 2 if compresses else channels
            stage["transition"] = Sequential(
                {
                    **parts.activation(1, channels),
                    **parts.conv("conv", channels, kept, 1),
                    "pool": HalvingPool(),
                }
            )
            channels = kept
        for index in range(architecture.blocks):
            stage[str(index)] = DenseBlock(_branch(parts, channels, growth, bottleneck))
            channels += growth
    return Network(parts.method, stem, stages, parts.head(channels, classes))


def _branch(parts: Parts, channels: int, growth: int, bottleneck: bool) -> Named:
    if not bottleneck:
        return {**parts.activation(1, channels), **parts.conv("conv1", channels, growth, 3)}
    return {
        **parts.activation(1, channels),
        **parts.conv("conv1", channels, 4 * growth, 1),
        **parts.activation(2, 4 * growth),
        **parts.conv("conv2", 4 * growth, growth, 3),
    }
