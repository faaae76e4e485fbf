"""Mixing commutes with a convolution that has no bias, so it can be applied to the smaller of its input and output."""

from torch import nn

from torch_port import Conv, MixLayer


def move_mixing_to_smaller_tensor(model: nn.Module) -> None:
    """Swap adjacent layers in place. The function, the order of the draws and the state's keys do not change."""
    for sequential in model.modules():
        if not isinstance(sequential, nn.Sequential):
            continue
        names, layers = list(sequential._modules), dict(sequential._modules)
        for index, name in enumerate(list(names)):
            conv = layers[name]
            if isinstance(conv, Conv):
                size_ratio = conv.out_channels / (conv.in_channels * conv.stride[0] * conv.stride[1])
                site_name = f"after_{name}" if size_ratio > 1 else f"before_{name}"
                if size_ratio != 1 and isinstance(layers.get(site_name), MixLayer):
                    site_index = names.index(site_name)
                    names[index], names[site_index] = site_name, name
        sequential._modules = {name: layers[name] for name in names}
