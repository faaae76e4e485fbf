"""Checks the type of a user's layer or model, and what each call of it returns."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from cifar_runs.common.errors import InputError
from cifar_runs.protocol.settings import Settings


def check_is_layer(adapter: ModuleType, name: str, value: Any) -> None:
    if not isinstance(value, adapter.LAYER):
        raise InputError(
            f"{name} must give a {adapter.LAYER_NAME}, and it gave a {type(value).__name__}. Is --framework right?"
        )


def check_is_mixup(adapter: ModuleType, name: str, layer: Any) -> None:
    base = adapter.mirror.Mixup
    if not isinstance(layer, base):
        raise InputError(f"The mixup of {name} must be a subclass of {adapter.mirror.__name__}.Mixup.")

    def has_override(*methods: str) -> bool:
        return any(getattr(type(layer), method, None) is not getattr(base, method, None) for method in methods)

    if has_override("forward", "__call__") and not has_override("draw", "sample", "perturb"):
        raise InputError(
            f"{name} overrides only how the layer is called, so it would train as plain mixup. The loss needs the "
            "draws, and calls `draw` and `perturb` directly: override `sample` or `perturb`."
        )


def intercept_calls(layer: Any, method_name: str, callback: Callable[[tuple[Any, ...], Any], None]) -> None:
    """Pass the arguments and the result of each call of the layer's method to `callback`.

    Chainer 4.4.0 has no hooks on links, so the layer becomes an instance of a subclass.
    """
    base = type(layer)

    def call_and_report(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(base, method_name)(self, *args, **kwargs)
        callback(args, result)
        return result

    def set_class_attribute(cls: type, name: str, value: Any) -> None:
        """`type(self).count += 1` must reach the user's class, which all its instances share."""
        if name.startswith(("__", "_abc_")):
            type.__setattr__(cls, name, value)
        else:
            setattr(base, name, value)

    metaclass = type("CheckedLayerType", (type(base),), {"__setattr__": set_class_attribute})
    namespace = {method_name: call_and_report, "__module__": base.__module__, "_checked_class": base}
    layer.__class__ = metaclass(base.__name__, (base,), namespace)


def check_logits(adapter: ModuleType, name: str, images: Any, logits: Any, class_count: int) -> None:
    expected_shape = len(images), class_count
    if not isinstance(logits, adapter.TENSOR) or tuple(logits.shape) != expected_shape:
        raise InputError(
            f"{name} must return logits of shape {expected_shape} for images of shape {tuple(images.shape)}, "
            f"and it returned {_describe_value(adapter, logits)}. "
            "The number of classes is passed to a parameter such as `classes` or `num_classes`."
        )


def check_features(adapter: ModuleType, settings: Settings, x: Any, y: Any) -> None:
    has_input_shape = isinstance(y, adapter.TENSOR) and y.shape == x.shape
    if not has_input_shape or (y.dtype != x.dtype and settings.precision != "bf16"):
        raise InputError(
            f"{settings.method} must return the shape and dtype of its input, {_describe_value(adapter, x)}, and it "
            f"returned {_describe_value(adapter, y)}."
        )


def _describe_value(adapter: ModuleType, value: Any) -> str:
    if isinstance(value, adapter.TENSOR):
        return f"a {type(value).__name__} of shape {tuple(value.shape)} and dtype {value.dtype}"
    return "None" if value is None else f"a {type(value).__name__}"
