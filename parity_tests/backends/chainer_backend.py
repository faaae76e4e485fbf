"""Chainer, on NumPy or CuPy."""

import chainer_ref  # first: it makes Chainer importable

# isort: split
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import chainer
import numpy as np
from chainer.backends import cuda

from parity_tests.backends.base import Backend, ForwardPass, ModelAdapter, Role, apply_eta, get_first_output
from parity_tests.backends.chainer_model import ChainerModelAdapter
from parity_tests.backends.patching.chainer_operators import replace_relu
from parity_tests.backends.records import get_tensor_role
from parity_tests.loading.targets import Target


class ChainerBackend(Backend):
    framework, name, version, mirror = "chainer", "Chainer", chainer.__version__, chainer_ref
    model_type, tensor_type = chainer.Link, chainer.Variable
    model_roles = ("reference",)
    checkpoint_suffixes = (".npz",)
    has_global_train_flag = True

    @property
    def has_gpu(self) -> bool:
        return cuda.available and cuda.cupy.is_available()

    def to_device(self, array: np.ndarray) -> Any:
        if self.device == "cpu":
            return array.copy(order="K")
        cuda.get_device_from_id(int(self.device.partition(":")[2] or 0)).use()
        return cuda.to_gpu(array)

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return cuda.to_cpu(tensor.array)

    def forward(
        self, function: Callable[..., Any], inputs: Sequence[np.ndarray], train: bool = True, grad: bool = True
    ) -> ForwardPass:
        variables = [chainer.Variable(self.to_device(x)) for x in inputs]
        with chainer.using_config("train", train), chainer.using_config("enable_backprop", grad):
            y = get_first_output(function(*variables))
        if not isinstance(y, chainer.Variable | np.ndarray):
            raise TypeError(f"the port returned {type(y).__name__}, not a Variable")
        y = chainer.as_variable(y)

        def backward(gy: np.ndarray) -> list[Any]:
            y.grad = gy if self.device == "cpu" else self.to_device(gy)
            with chainer.using_config("train", train):
                y.backward()
            return [None if x.grad is None else cuda.to_cpu(x.grad) for x in variables]

        return ForwardPass([self.to_numpy(x) for x in variables], self.to_numpy(y), backward)

    def create_batch_norm(self, channels: int, eps: float) -> Any:
        return chainer.links.BatchNormalization(channels, eps=eps)

    def clear_gradients(self, model: Any) -> None:
        model.cleargrads()

    def replay_relu_masks(self, masks: Sequence[np.ndarray]) -> contextlib.AbstractContextManager[None]:
        remaining_masks = iter(masks)

        def relu(x: Any) -> Any:
            mask = next(remaining_masks, None)
            if mask is None or mask.shape != x.shape:
                raise AssertionError("the reference and the port do not apply the same ReLUs")
            return x * self.to_device(mask.astype(x.dtype))

        return replace_relu(relu)

    def _create_model_adapter(self, model: Any, target: Target, optimizer: Any, role: Role) -> ModelAdapter:
        if optimizer is not None and getattr(optimizer, "target", None) is None:
            optimizer.setup(model)
        return ChainerModelAdapter(self, model, target, optimizer, role)

    def get_parameter(self, layer: Any, role: str) -> Any:
        return next(parameter for path, parameter in layer.namedparams() if get_tensor_role(path[1:]) == role)

    def add_parameter(self, model: Any, name: str, array: np.ndarray) -> Any:
        with model.init_scope():
            setattr(model, name, chainer.Parameter(array.copy()))
        return getattr(model, name)

    def set_update_enabled(self, parameter: Any, enabled: bool) -> None:
        parameter.update_rule.enabled = enabled

    def create_optimizer(self, name: str, model: Any, weight_decay: float) -> Any:
        return getattr(self.mirror, name)(weight_decay=weight_decay).setup(model)

    def is_optimizer(self, value: Any) -> bool:
        return hasattr(value, "update") and (hasattr(value, "setup") or hasattr(value, "target"))

    def attach_optimizer(self, optimizer: Any, model: Any, weight_decay: float | None) -> bool:
        if getattr(optimizer, "target", None) is model:
            return False
        optimizer.setup(model)
        if weight_decay is None or self.has_optimizer_hooks(optimizer):
            return False
        optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(weight_decay))
        return True

    def apply_gradients(self, optimizer: Any) -> None:
        optimizer.update()

    def run_optimizer_step(self, model: Any, optimizer: Any, lr: float) -> None:
        optimizer.lr = lr
        optimizer.update()
        model.cleargrads()

    def get_optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        if not hasattr(optimizer, "hyperparam"):
            return {}
        return _read_settings(optimizer.hyperparam, _get_hooks(optimizer))

    def get_group_settings(self, optimizer: Any, group: Any) -> dict[str, Any]:
        return apply_eta(_read_settings(group, _get_hooks(optimizer)))

    def scale_learning_rate(self, optimizer: Any, factor: float) -> None:
        key = "lr" if hasattr(optimizer.hyperparam, "lr") else "alpha"
        rules = (parameter.update_rule for parameter in optimizer.target.params())
        for hyperparam in {optimizer.hyperparam, *(rule.hyperparam for rule in rules if rule is not None)}:
            if hyperparam is optimizer.hyperparam or key in vars(hyperparam):  # the others inherit it
                setattr(hyperparam, key, getattr(hyperparam, key) * factor)

    def get_optimizer_state(self, optimizer: Any, parameters: Iterable[Any]) -> Any:
        return [vars(optimizer), [parameter.update_rule.state for parameter in parameters]]

    def has_optimizer_hooks(self, optimizer: Any) -> bool:
        return bool(_get_hooks(optimizer))


def _get_hooks(optimizer: Any) -> dict[str, Any]:
    """Chainer has no public API to list them, and 7.8.1 stores them on `_hookable`."""
    return getattr(getattr(optimizer, "_hookable", optimizer), "_pre_update_hooks", None) or {}


def _read_settings(hyperparam: Any, hooks: dict[str, Any]) -> dict[str, Any]:
    settings = hyperparam.get_dict()
    hooks = {getattr(hook, "name", ""): hook for hook in hooks.values()}  # `add_hook` may have given another name
    if "lr" not in settings and "alpha" in settings:
        settings["lr"] = settings.pop("alpha")
    if decoupled_decay := settings.pop("weight_decay_rate", 0):
        settings |= {"weight_decay": decoupled_decay, "decay is decoupled": True}
    if "WeightDecay" in hooks:
        settings["weight_decay"] = hooks["WeightDecay"].rate
    if "GradientClipping" in hooks:
        settings["clip"] = hooks["GradientClipping"].threshold
    return {name: value for name, value in settings.items() if isinstance(value, int | float | np.floating)}
