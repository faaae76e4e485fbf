"""DenseNet and DenseNet-BC."""

from torch_port.layers import HalvingPool, Sequential
from torch_port.models.architecture import Architecture
from torch_port.models.blocks import DenseBlock
from torch_port.models.layer_factory import LayerFactory, NamedLayers
from torch_port.models.network import Network


def build_densenet(architecture: Architecture, factory: LayerFactory, classes: int) -> Network:
    growth_rate = int(architecture.width or 12)
    has_bottleneck = architecture.family == "densenet-bc"
    # NCMN's DenseNet-BC(40, 48) has the poster's 3.9M parameters only without compression.
    has_compression = has_bottleneck and architecture.paper == "mixfeat"
    channels = 2 * growth_rate if has_bottleneck else 16
    stem = factory.build_conv("conv", 3, channels, 3)
    stages: list[NamedLayers] = [{}, {}, {}]
    for stage_index, stage in enumerate(stages):
        if stage_index > 0:
            transition_channels = channels // 2 if has_compression else channels
            stage["transition"] = Sequential(
                {
                    **factory.build_activation(1, channels),
                    **factory.build_conv("conv", channels, transition_channels, 1),
                    "pool": HalvingPool(),
                }
            )
            channels = transition_channels
        for index in range(architecture.blocks):
            stage[str(index)] = DenseBlock(_build_branch(factory, channels, growth_rate, has_bottleneck))
            channels += growth_rate
    return Network(factory.method, stem, stages, factory.build_head(channels, classes))


def _build_branch(factory: LayerFactory, channels: int, growth_rate: int, has_bottleneck: bool) -> NamedLayers:
    if not has_bottleneck:
        return {**factory.build_activation(1, channels), **factory.build_conv("conv1", channels, growth_rate, 3)}
    return {
        **factory.build_activation(1, channels),
        **factory.build_conv("conv1", channels, 4 * growth_rate, 1),
        **factory.build_activation(2, 4 * growth_rate),
        **factory.build_conv("conv2", 4 * growth_rate, growth_rate, 3),
    }
