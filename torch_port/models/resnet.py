"""Pre-activation ResNets, and NCMN's wide ResNets and shortcut-free CNNs, which have the same block."""

from torch_port.layers import Conv, ReLU, Sequential
from torch_port.methods.ncmn import NCMN1, NCMN2
from torch_port.models.architecture import Architecture
from torch_port.models.blocks import ResidualBlock
from torch_port.models.layer_factory import LayerFactory, NamedLayers
from torch_port.models.network import Network


def build_resnet(architecture: Architecture, factory: LayerFactory, classes: int) -> Network:
    method, blocks_per_stage = factory.method, architecture.blocks
    has_bottleneck = architecture.family == "resnet-b"
    build_branch = _build_bottleneck_branch if has_bottleneck else _build_basic_branch
    branch_count = max(architecture.branches, method.branches)
    stem, channels = factory.build_conv("conv", 3, 16, 3), 16
    stages: list[NamedLayers] = [{}, {}, {}]
    for block_index in range(3 * blocks_per_stage):
        stage, index = divmod(block_index, blocks_per_stage)
        width = int(16 * 2**stage * (architecture.width or 1)) * (4 if has_bottleneck else 1)
        stride = 2 if stage > 0 and index == 0 else 1
        pre = factory.build_activation(1, channels)
        branches = [build_branch(factory, channels, width, stride) for _ in range(branch_count)]
        if architecture.family == "cnn":
            stages[stage][str(index)] = Sequential({**pre, **branches[0]})
        else:
            has_projection = stride > 1 or channels != width
            stages[stage][str(index)] = ResidualBlock(
                pre,
                branches,
                shortcut=factory.build_conv("conv", channels, width, 1, stride) if has_projection else {},
                join=method.join(block_index + 1, 3 * blocks_per_stage) if method.join else None,
                # As in NCMN's own code, the strided projections of NCMN-1 and -2 take the raw input.
                shortcut_after_pre=has_projection and not (stride > 1 and method.noise in (NCMN1, NCMN2)),
            )
        channels = width
    return Network(method, stem, stages, factory.build_head(channels, classes))


def _build_basic_branch(factory: LayerFactory, channels: int, width: int, stride: int) -> NamedLayers:
    if factory.method.noise in (NCMN1, NCMN2):
        first = Conv(channels, width, 3, stride), factory.create_batch_norm(width)
        second = Conv(width, width, 3), factory.create_batch_norm(width)
        if factory.method.noise is NCMN2:
            return {"layers": NCMN2(*first, *second, factory.sigma)}
        return {"layer1": NCMN1(*first, factory.sigma), "relu2": ReLU(), "layer2": NCMN1(*second, factory.sigma)}
    return {
        **factory.build_conv("conv1", channels, width, 3, stride),
        **factory.build_activation(2, width),
        **factory.build_conv("conv2", width, width, 3),
    }


def _build_bottleneck_branch(factory: LayerFactory, channels: int, width: int, stride: int) -> NamedLayers:
    inner_channels = width // 4
    return {
        **factory.build_conv("conv1", channels, inner_channels, 1),
        **factory.build_activation(2, inner_channels),
        **factory.build_conv("conv2", inner_channels, inner_channels, 3, stride),
        **factory.build_activation(3, inner_channels),
        **factory.build_conv("conv3", inner_channels, width, 1),
    }
