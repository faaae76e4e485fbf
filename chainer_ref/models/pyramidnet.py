"""The additive bottleneck PyramidNet, with α = 200."""

from chainer_ref.layers import HalvingPool, ZeroChannels
from chainer_ref.models.architecture import Architecture
from chainer_ref.models.blocks import ResidualBlock
from chainer_ref.models.layer_factory import LayerFactory, NamedLayers
from chainer_ref.models.network import Network


def build_pyramidnet(architecture: Architecture, factory: LayerFactory, classes: int) -> Network:
    method, blocks_per_stage = factory.method, architecture.blocks
    stem, channels = {**factory.build_conv("conv", 3, 16, 3), **factory.build_norm("bn", 16)}, 16
    stages: list[NamedLayers] = [{}, {}, {}]
    for block_index in range(3 * blocks_per_stage):
        stage, index = divmod(block_index, blocks_per_stage)
        inner_channels = 16 + 200 * (block_index + 1) // (3 * blocks_per_stage)
        stride = 2 if stage > 0 and index == 0 else 1
        shortcut: NamedLayers = {"pool": HalvingPool()} if stride > 1 else {}
        stages[stage][str(index)] = ResidualBlock(
            factory.build_activation(1, channels, relu=False),
            [_build_branch(factory, channels, inner_channels, stride) for _ in range(method.branches)],
            shortcut={**shortcut, "pad": ZeroChannels(4 * inner_channels - channels)},
            join=method.join(block_index + 1, 3 * blocks_per_stage) if method.join else None,
        )
        channels = 4 * inner_channels
    return Network(method, stem, stages, factory.build_head(channels, classes))


def _build_branch(factory: LayerFactory, channels: int, inner_channels: int, stride: int) -> NamedLayers:
    return {
        **factory.build_conv("conv1", channels, inner_channels, 1),
        **factory.build_activation(2, inner_channels),
        **factory.build_conv("conv2", inner_channels, inner_channels, 3, stride),
        **factory.build_activation(3, inner_channels),
        **factory.build_conv("conv3", inner_channels, 4 * inner_channels, 1),
        **factory.build_norm("bn4", 4 * inner_channels),
    }
