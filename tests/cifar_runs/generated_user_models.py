"""User models generated as programs: each instruction reads two earlier tensors, and appends its result."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

import torch_port

CHANNELS = 4


def build_conv(kernel_size=3, **options):
    return nn.Conv2d(CHANNELS, CHANNELS, kernel_size, **{"padding": kernel_size // 2} | options)


def build_hooked_conv():
    conv = build_conv()
    conv.register_forward_pre_hook(lambda layer, inputs: inputs[0].relu())
    conv.register_forward_hook(lambda layer, inputs, y: y + inputs[0] * 0.5)
    return conv


def build_norm_with_backward_hook():
    norm = nn.BatchNorm2d(CHANNELS)
    norm.register_full_backward_hook(lambda layer, grad_inputs, _: [None if g is None else 2 * g for g in grad_inputs])
    return norm


class FrozenNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None if grad is None else -grad


def add_inplace(model, x, y):
    x += y
    return x


def scale_view(model, x, y):
    x[:, :2].mul_(0.5)
    return x


def zero_row(model, x, y):
    x[:, :, 0] = 0
    return x


def scale_parameters(model, x, y):
    with torch.no_grad():
        for tensor in (*model.layers["conv_bias"].parameters(), *model.layers["norm"].parameters()):
            tensor.mul_(0.9)
    return x


def scale_filter_data(model, x, y):
    model.layers["conv"].weight.data.mul_(0.9)
    return x


def run_conv_without_grad(model, x, y):
    with torch.no_grad():
        return model.layers["conv"](x).relu()


def run_conv_in_inference_mode(model, x, y):
    with torch.inference_mode():
        h = model.layers["conv"](x).relu()
    return h.clone()


def run_conv_under_autocast(model, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        return F.conv2d(x.float().round(), model.layers["conv"].weight.float().sign().detach(), padding=1).double() / 8


def normalize_in_both_modes(model, x, y):
    norm = model.layers["norm"]
    with torch.no_grad():
        frozen = F.batch_norm(x, norm.running_mean, norm.running_var)
    return norm(y) + frozen


def register_gradient_hook(model, x, y):
    h = model.layers["norm"](x)
    if h.requires_grad:
        h.register_hook(lambda grad: None if grad is None else 3 * grad)
    return h


def store_output(model, x, y):
    previous, model.kept = model.kept, model.layers["conv"](x)
    return x if previous is None else x + previous.detach()


LAYERS = {
    "conv": lambda: build_conv(bias=False),
    "conv_bias": build_conv,
    "conv_1x1": lambda: build_conv(1),
    "conv_same": lambda: build_conv(padding="same"),
    "conv_stride": lambda: nn.Sequential(build_conv(stride=2), nn.ReLU(), nn.Upsample(scale_factor=2)),
    "conv_1x1_stride": lambda: nn.Sequential(build_conv(1, stride=2), nn.Upsample(scale_factor=2)),
    "conv_row_stride": lambda: nn.Sequential(build_conv(stride=(2, 1)), nn.Upsample(scale_factor=(2, 1))),
    "conv_unpadded": lambda: nn.Sequential(build_conv(padding=0), nn.ZeroPad2d(1)),
    "conv_one_pixel": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), build_conv(), nn.Upsample((6, 4))),
    "conv_reflect": lambda: build_conv(padding_mode="reflect"),
    "conv_groups": lambda: build_conv(groups=2),
    "conv_dilation": lambda: nn.Sequential(build_conv(dilation=2), nn.ZeroPad2d(1)),
    "conv_frozen": lambda: build_conv().requires_grad_(False),
    "conv_weight_norm": lambda: nn.utils.parametrizations.weight_norm(build_conv()),
    "conv_hooks": build_hooked_conv,
    "conv_site": lambda: torch_port.attach(build_conv()),
    "norm": lambda: nn.BatchNorm2d(CHANNELS),
    "norm_frozen": lambda: FrozenNorm(CHANNELS).eval().requires_grad_(False),
    "norm_cumulative": lambda: nn.BatchNorm2d(CHANNELS, momentum=None),
    "norm_plain": lambda: nn.BatchNorm2d(CHANNELS, affine=False, track_running_stats=False),
    "norm_backward_hook": build_norm_with_backward_hook,
    "ncmn1": lambda: torch_port.attach(nn.Sequential(build_conv(), nn.BatchNorm2d(CHANNELS)), method="ncmn1"),
    "relu": nn.ReLU,
    "relu_inplace": lambda: nn.ReLU(inplace=True),
    "silu_inplace": lambda: nn.SiLU(inplace=True),
    "dropout": lambda: nn.Dropout2d(0.2),
    "mixfeat": torch_port.MixFeat,
    "inner_mixfeat": lambda: torch_port.InnerMixFeat(1.0),
    "mixfeat_on_channels": lambda: torch_port.MixFeat(batch_dim=1),
}
FUNCTIONS = {
    "relu_method": lambda model, x, y: x.relu_(),
    "relu_function": lambda model, x, y: torch.relu(x),
    "add": lambda model, x, y: x + y,
    "add_scaled": lambda model, x, y: torch.add(x, y, alpha=0.5),
    "add_broadcast": lambda model, x, y: x + y.mean(0, keepdim=True),
    "concatenate": lambda model, x, y: torch.cat([x, y], 1)[:, ::2],
    "view": lambda model, x, y: x.view_as(x),
    "contiguous": lambda model, x, y: x.contiguous(),
    "detach": lambda model, x, y: x.detach(),
    "branch": lambda model, x, y: x.relu() if y[0, 0, 1, 1] > 0.01 else model.layers["conv"](x),
    "custom_function": lambda model, x, y: ReverseGradient.apply(x),
} | {
    function.__name__: function
    for function in (
        *(add_inplace, scale_view, zero_row, scale_parameters, scale_filter_data, run_conv_without_grad),
        *(run_conv_in_inference_mode, run_conv_under_autocast, normalize_in_both_modes, register_gradient_hook),
        store_output,
    )
}
_FUSED_NAMES = ["conv", "conv_bias", "conv_site", "norm", "relu", "relu_inplace", "mixfeat", "add", "add_inplace"]

_distances = st.sampled_from([0, 0, 0, 1, 1, 2, 3])  # of an operand from the newest tensor
_names = st.sampled_from(_FUSED_NAMES) | st.sampled_from([*LAYERS, *FUNCTIONS])
programs = st.lists(st.tuples(_names, _distances, _distances), min_size=4, max_size=14)


class ProgramModel(nn.Module):
    """Returns its last two tensors, so some results are unused. Instructions of one name share their layer."""

    def __init__(self, program):
        super().__init__()
        names = {name for name, _, _ in program} | {"conv", "conv_bias", "norm"}
        self.program, self.kept, self.stem = program, None, nn.Conv2d(3, CHANNELS, 3, padding=1)
        self.layers = nn.ModuleDict({name: build() for name, build in LAYERS.items() if name in names})
        for tensor in (*self.parameters(), *self.buffers()):
            if tensor.ndim == 1:
                tensor.data += 0.3 * torch.rand_like(tensor)

    def forward(self, images):
        tensors = [self.stem(images)]
        for name, *distances in self.program:
            x, y = (tensors[-1 - distance % len(tensors)] for distance in distances)
            tensors.append(self.layers[name](x) if name in LAYERS else FUNCTIONS[name](self, x, y))
        return torch.stack(tensors[-2:])
