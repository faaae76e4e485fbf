"""Steps an optimiser of any framework through a case's gradients and learning rates."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from parity_tests.backends.base import Backend
from parity_tests.backends.recording import Case
from parity_tests.comparison.arrays import Arrays
from parity_tests.errors import CouldNotCheck, wrap_user_errors
from parity_tests.scenarios.arguments import ArgumentBinder, map_names_to_roles

PARAMETER_SHAPES = {
    "conv.weight": (3, 2, 3, 3),
    "bn.weight": (3,),
    "bn.bias": (3,),
    "fc.weight": (2, 3),
    "fc.bias": (2,),
}
SECOND_GROUP = ("bn.bias", "fc.weight")  # the parameters to which a case's setting "second group" applies
_ROLES_BY_NAME = map_names_to_roles(
    params="params parameters param_groups",
    named_params="named_params named_parameters",
    model="model module net network link",
    lr="lr learning_rate step_size",
    momentum="momentum mu",
    weight_decay="weight_decay weight_decay_rate wd decay decay_rate l2 l2_reg",
    **{name: name for name in ("alpha", "rho", "betas", "amsgrad", "nesterov")},
    beta1="beta1 b1",
    beta2="beta2 b2",
    eps="eps epsilon",
)


def get_rule_name(optimizer: Any) -> str:
    """The key of a Chainer optimiser in `methods/update_rules.py`, if that module has its rule."""
    class_name = type(optimizer).__name__.lower()
    return {"nesterovag": "nesterov", "adamw": "adam", "amsgrad": "adam"}.get(class_name, class_name)


class OptimizerCaller:
    """The optimiser that `factory` creates for a convolution, a BatchNorm, a linear layer and the case's other tensors.

    `passed_settings` names the settings of the case that `factory` accepted. With `pass_settings=False` it gets none.
    """

    def __init__(
        self, factory: Any, backend: Backend, case: Case, dtype: str = "float64", pass_settings: bool = True
    ) -> None:
        self.backend, self.case, self._inputs = backend, case, case.cast_inputs(dtype)
        self._build_model(dtype)
        self.binder = ArgumentBinder(factory, _ROLES_BY_NAME)
        roles, settings = self.binder.roles, case.settings if pass_settings else {}
        if "alpha" in roles and "lr" not in roles:  # Chainer's Adam calls its rate alpha; RMSprop has alpha and lr
            roles["lr"] = roles.pop("alpha")
        self.passed_settings = {*roles, *(("beta1", "beta2") if "betas" in roles else ())} & settings.keys()
        with wrap_user_errors(f"when it was constructed, as {backend.name}"):
            self.optimizer = self._create_optimizer(factory, settings)

    def run_steps(self, skip_missing: bool = False) -> Arrays:
        """Return each parameter after each step, with the steps along the first axis.

        A gradient with NaN stands for a missing one. With `skip_missing`, its parameter is excluded from that step.
        """
        rates, snapshots = self.case.settings.get("lr"), []
        for step in range(len(self._inputs["grad.fc.bias"])):
            for name, parameter in self._parameters.items():
                gradient = self._inputs[f"grad.{name}"][step, ...]
                is_missing = bool(np.isnan(gradient).any())
                if is_missing or parameter.grad is None:
                    parameter.grad = None if is_missing else self.backend.to_device(gradient)
                else:  # in place, as backward does, to expose an optimiser that stores the gradient without a copy
                    parameter.grad[...] = self.backend.to_device(gradient)
                if skip_missing:
                    self.backend.set_update_enabled(parameter, not is_missing)
            with wrap_user_errors(f"at step {step + 1}"):
                if rates and step and rates[step] != rates[step - 1]:
                    self.set_learning_rate(rates[step])
                self.backend.apply_gradients(self.optimizer)
            snapshots.append([np.array(self.backend.to_numpy(parameter)) for parameter in self._parameters.values()])
        return dict(zip(self._parameters, map(np.stack, zip(*snapshots, strict=True)), strict=True))

    def set_learning_rate(self, lr: float) -> None:
        if hasattr(self.optimizer, "param_groups"):
            second_group = self.case.settings.get("second group")
            second_ids = {id(self._parameters[name]) for name in SECOND_GROUP}
            for group in self.optimizer.param_groups:
                is_second = second_group and any(id(parameter) in second_ids for parameter in group["params"])
                group_lr = lr * second_group["lr_factor"] if second_group and is_second else lr
                if hasattr(group["lr"], "fill_"):
                    group["lr"].fill_(group_lr)
                else:
                    group["lr"] = group_lr
        elif hasattr(self.optimizer, "alpha") and not hasattr(getattr(self.optimizer, "hyperparam", None), "lr"):
            self.optimizer.alpha = lr
        elif hasattr(self.optimizer, "lr"):
            self.optimizer.lr = lr
        else:
            raise CouldNotCheck("The optimiser has neither param_groups nor lr, so its rate cannot be changed.")

    def has_float32_state(self) -> bool:
        """Whether any state or setting is a float32 array. A step count is exact, and is ignored."""
        arrays = _iter_arrays(self.backend.get_optimizer_state(self.optimizer, self._parameters.values()))
        return any(str(array.dtype).endswith("float32") and (array.ndim or float(array) % 1) for array in arrays)

    def _build_model(self, dtype: str) -> None:
        mirror = self.backend.mirror
        layers = {"conv": mirror.Conv(2, 3, 3), "bn": mirror.BatchNorm(3), "fc": mirror.Linear(3, 2)}
        self._model = mirror.place(mirror.layers.Sequential(layers), dtype, self.backend.device)
        mirror.set_state(self._model, mirror.get_state(self._model) | {n: self._inputs[n] for n in PARAMETER_SHAPES})
        self._parameters = {}
        for name in PARAMETER_SHAPES:
            layer, _, role = name.partition(".")
            self._parameters[name] = self.backend.get_parameter(layers[layer], role)
        for name in self.case.parameter_names:
            if name not in PARAMETER_SHAPES:
                self._parameters[name] = self.backend.add_parameter(self._model, name, self._inputs[name])

    def _create_optimizer(self, factory: Any, settings: Mapping[str, Any]) -> Any:
        values = {**settings, "model": self._model, "nesterov": self.case.kind == "nesterov"}
        if "lr" in settings:
            values["lr"] = settings["lr"][0]
        if "beta1" in settings:
            values["betas"] = settings["beta1"], settings["beta2"]
        takes_parameters = self.backend.has_parameter_groups
        if takes_parameters:
            values |= {"params": self._create_parameter_groups(), "named_params": self._model.named_parameters()}
        if not {"params", "named_params", "model"} & self.binder.roles.keys():
            if takes_parameters:
                self.binder.bind_in_order(["params"])
            elif not inspect.isclass(factory.func if isinstance(factory, functools.partial) else factory):
                self.binder.bind_in_order(["model"])
        self.binder.require_all_bound("Name a function that passes them, or a functools.partial.")
        optimizer = self.binder.call_function(factory, values, lambda role: None)
        if not self.backend.is_optimizer(optimizer):
            raise CouldNotCheck(f"The port returned {type(optimizer).__name__}, which is not an optimiser.")
        weight_decay = None if "weight_decay" in self.passed_settings else settings.get("weight_decay")
        if self.backend.attach_optimizer(optimizer, self._model, weight_decay):
            self.passed_settings.add("weight_decay")
        return optimizer

    def _create_parameter_groups(self) -> Any:
        if "second group" not in self.case.settings:
            return self._model.parameters()
        overrides = dict(self.case.settings["second group"])
        if "lr" in self.case.settings:
            overrides["lr"] = overrides.pop("lr_factor") * self.case.settings["lr"][0]
        return [
            {"params": [parameter for name, parameter in self._parameters.items() if name not in SECOND_GROUP]},
            {"params": [self._parameters[name] for name in SECOND_GROUP], **overrides},
        ]


def _iter_arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_arrays(child)
    elif hasattr(value, "dtype") and hasattr(value, "ndim"):
        yield value
