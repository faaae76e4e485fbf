"""Framework-independent names and settings of operations. Only diagnosis uses them; they never affect a verdict."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parity_tests.backends.patching.arguments import bind_arguments
from parity_tests.backends.records import GraphNode

Description = tuple[str, dict[str, Any]]  # an operation's name and settings
_NAME_BY_CHAINER_CLASS = {
    "ReLU": "relu",
    "LeakyReLU": "leaky_relu",
    "ClippedReLU": "clipped_relu",
    "ELU": "elu",
    "Depth2Space": "depth2space",
    "Space2Depth": "space2depth",
    "ResizeImages": "interpolate",
    "LocalResponseNormalization": "local_response_norm",
    "Transpose": "permute",
    "AddConstant": "add",
    "Clip": "clamp",
    "NormalizeL2": "normalize",
    "MulConstant": "scaling",
    "_Mix": "mixing",
    "SoftmaxCrossEntropy": "cross_entropy",
    "LSTM": "lstm",
}
_SETTING_BY_CHAINER_ATTRIBUTE = {
    "slope": "slope",
    "cap": "cap",
    "beta": "beta",
    "x_min": "min",
    "x_max": "max",
    "alpha": "alpha",
    "dropout_ratio": "rate",
    "cover_all": "ceil_mode",
    "ksize": "size",
    "stride": "stride",
    "pad": "padding",
    "eps": "eps",
    "ignore_label": "ignore_index",
}
_CHAINER_POOLING_ATTRIBUTES = {"size": ("kh", "kw"), "stride": ("sy", "sx"), "padding": ("ph", "pw")}
_NAME_BY_TORCH_FUNCTION = {"clip": "clamp", **dict.fromkeys(("transpose", "movedim", "swapaxes"), "permute")}
# The parameters after the input, in order, with their defaults.
_TORCH_PARAMETERS: dict[str, dict[str, Any]] = {
    "elu": {"alpha": 1.0},
    "softplus": {"beta": 1.0},
    **{name: {"min": None, "max": None} for name in ("clamp", "clip")},
    "local_response_norm": {"size": None, "alpha": 1e-4},
    "cross_entropy": {"target": None, "weight": None, "size_average": None, "ignore_index": -100},
    **{name: {"dim": None} for name in ("softmax", "log_softmax")},
}
_TORCH_POOLING_PARAMETERS: dict[str, dict[str, Any]] = {  # those after kernel_size, stride and padding
    "max_pool2d": {"dilation": 1, "ceil_mode": False},
    "avg_pool2d": {"ceil_mode": False, "count_include_pad": True},
}


def describe_chainer_function(function: Any, parents: Sequence[GraphNode]) -> Description:
    function = function.function if type(function).__name__ == "FunctionAdapter" else function
    class_name, attributes = type(function).__name__, vars(function)
    settings = {
        _SETTING_BY_CHAINER_ATTRIBUTE[key]: value
        for key, value in attributes.items()
        if key in _SETTING_BY_CHAINER_ATTRIBUTE
    }
    if "Pooling" in class_name:
        for setting, (vertical, horizontal) in _CHAINER_POOLING_ATTRIBUTES.items():
            if vertical in attributes:
                settings[setting] = attributes[vertical], attributes[horizontal]
        if class_name.startswith("Max"):
            return "max pooling", settings
        return "average pooling", settings | {"ceil_mode": False, "count_include_pad": True}
    if class_name == "Mean" or (class_name == "MulConstant" and parents[0].name == "sum"):  # F.mean scales a sum
        return "average pooling", {}
    if class_name == "ResizeImages":
        settings = {"mode": attributes.get("mode", "bilinear"), "align_corners": attributes.get("align_corners", True)}
    elif class_name == "AddConstant" and np.isscalar(function.value):
        settings = {"constant": function.value}
    elif class_name in ("Softmax", "LogSoftmax"):
        settings = {"axis": attributes.get("axis", 1)}
    snake_case_name = re.sub(r"(?<=[a-z])([A-Z])", r"_\1", class_name).lower()
    return _NAME_BY_CHAINER_CLASS.get(class_name, snake_case_name), settings


def describe_torch_function(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Description:
    def bind_settings(**defaults: Any) -> dict[str, Any]:
        return bind_arguments(args[1:], kwargs, **defaults)

    name = name.strip("_")
    if name == "leaky_relu":
        return name, {"slope": bind_settings(negative_slope=0.01)["negative_slope"]}
    if name in ("add", "radd", "iadd") and np.isscalar(constant := bind_settings(other=None)["other"]):
        return "add", {"constant": constant}
    if name == "hardtanh" and bind_settings(min_val=-1, max_val=1) == {"min_val": 0, "max_val": 6}:
        return "relu6", {}
    if name.startswith("dropout"):
        return "dropout", {"rate": bind_settings(p=0.5)["p"]}
    if "pool" in name or name in ("mean", "amax"):
        settings = {}
        if name in _TORCH_POOLING_PARAMETERS:
            arguments = bind_settings(kernel_size=None, stride=None, padding=0, **_TORCH_POOLING_PARAMETERS[name])
            size = arguments.pop("kernel_size")
            settings = {"size": size, **arguments, "stride": arguments["stride"] or size}
        return "max pooling" if "max" in name else "average pooling", settings
    if name == "interpolate":
        arguments = bind_settings(size=None, scale_factor=None, mode="nearest", align_corners=False)
        return name, {"mode": arguments["mode"], "align_corners": bool(arguments["align_corners"])}
    settings = {
        key.replace("dim", "axis"): value for key, value in bind_settings(**_TORCH_PARAMETERS.get(name, {})).items()
    }
    return _NAME_BY_TORCH_FUNCTION.get(name, name), settings
