"""The state of a model's optimiser: its arrays, their saved form, and steps taken from them."""

import chainer_ref  # noqa: F401  (first: it makes Chainer importable)

# isort: split
import abc
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import chainer
import numpy as np
import torch

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.chainer_model import ChainerModelAdapter
from parity_tests.backends.patching.draws import create_keyed_rng
from parity_tests.backends.torch_model import TorchModelAdapter
from parity_tests.comparison.arrays import Arrays
from parity_tests.errors import wrap_user_errors

OptimizerState = dict[str, Arrays]  # by the parameter's name, and then by the optimiser's own key


class ModelOptimizer(abc.ABC):
    """The optimiser of `model`. `state_template` has every array of its state, in the right shape."""

    parameters: dict[str, Any]
    state_template: OptimizerState

    def __init__(self, model: ModelAdapter) -> None:
        self.model, self.optimizer = model, model.optimizer

    @abc.abstractmethod
    def get_key_prefixes(self, name: str) -> list[str]:
        """The prefixes that the state keys of the parameter `name` may have in a file."""

    @abc.abstractmethod
    def serialize_state(self, state: OptimizerState) -> dict[str, Any]:
        """`state` in the form in which the framework itself saves it."""

    @abc.abstractmethod
    def _load_serialized_state(self, serialized: dict[str, Any]) -> None: ...

    def compute_updates(self, weights: Arrays, state: OptimizerState, gradients: Sequence[Arrays]) -> Iterator[Arrays]:
        """Load `state` with the framework's own loader. Yield the change of `weights` for each gradient in turn."""
        self.model.reset_state()
        with (
            self.model.target.enable_modules(),
            wrap_user_errors("on the converted state", f"The {self.model.name} optimiser"),
        ):
            self._load_serialized_state(copy.deepcopy(self.serialize_state(state)))
        for gradient in gradients:
            self.model.load_state(weights)
            self._apply_gradients(gradient)
            yield {name: array - weights[name] for name, array in self.model.iter_state() if name in self.parameters}

    def _apply_gradients(self, gradients: Arrays) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = self.model.backend.to_device(np.asarray(gradients[name], np.float64))
        with self.model.target.enable_modules(), wrap_user_errors("in a step", f"The {self.model.name} optimiser"):
            self.model.backend.apply_gradients(self.optimizer)


class ChainerOptimizer(ModelOptimizer):
    def __init__(self, model: ModelAdapter) -> None:
        assert isinstance(model, ChainerModelAdapter)
        super().__init__(model)
        named_parameters = self.optimizer.target.namedparams()
        parameters = {path[1:]: p for path, p in named_parameters if p.update_rule is not None}
        self._parameters_by_path = {path: p for path, p in parameters.items() if p.array is not None}
        self._shapeless_paths = parameters.keys() - self._parameters_by_path.keys()  # of links that are never called
        self.parameters = {model.parameter_names[id(p)]: p for p in self._parameters_by_path.values()}
        self._hyperparameters: dict[str, float] = {}  # those that replace the setup's
        self.state_template = {}
        for name, parameter in self.parameters.items():
            rule = copy.copy(parameter.update_rule)
            rule._state = {}
            rule.init_state(parameter)
            self.state_template[name] = {"t": np.array(0), **rule.state}

    def get_key_prefixes(self, name: str) -> list[str]:
        """The optimiser may have been set up on a child link, in which case its paths are relative to that link."""
        return [
            f"{path}/" for path, parameter in self._parameters_by_path.items() if parameter is self.parameters[name]
        ]

    def get_group_settings(self, name: str) -> dict[str, Any]:
        return self.model.backend.get_group_settings(self.optimizer, self.parameters[name].update_rule.hyperparam)

    def set_hyperparameters(self, values: Mapping[str, float]) -> None:
        """Set them now, and again whenever the state is loaded, since Chainer's file has none."""
        self._hyperparameters |= values
        for key, value in self._hyperparameters.items():
            setattr(self.optimizer.hyperparam, key, value)

    def get_named_extensions(self) -> dict[str, Any]:
        """The schedule's extensions, by the names that a `Trainer` gives them."""
        extensions: dict[str, Any] = {}
        for extension in self.model.schedule.schedulers:
            name = getattr(extension, "name", None) or getattr(extension, "default_name", None) or "function"
            candidates = (f"{name}_{index}" if index else name for index in range(len(extensions) + 1))
            extensions[next(candidate for candidate in candidates if candidate not in extensions)] = extension
        return extensions

    def resume_schedule(self, arrays: Arrays) -> dict[str, float]:
        """Load the extensions from `arrays`, as a `Trainer` does. Return the hyperparameters that they then change."""
        values_before = self.optimizer.hyperparam.get_dict()
        for name, extension in self.get_named_extensions().items():
            if hasattr(extension, "serialize"):
                extension.serialize(chainer.serializers.NpzDeserializer(arrays, f"{name}/"))
        with self.model.target.enable_modules():
            self.model.schedule.initialize_extensions()
        values = self.optimizer.hyperparam.get_dict()
        self.set_hyperparameters(values)
        return {key: value for key, value in values.items() if value != values_before.get(key)}

    def get_velocity_factor(self, name: str) -> float:
        """Chainer's velocity divided by PyTorch's `momentum_buffer`, which includes neither `lr` nor the sign."""
        rule = self.parameters[name].update_rule
        return -1.0 if type(rule).__name__ == "CorrectedMomentumSGDRule" else -rule.hyperparam.lr

    def serialize_state(self, state: OptimizerState) -> dict[str, Any]:
        step_count = max((int(arrays["t"]) for arrays in state.values()), default=0)
        serialized = {"t": np.array(step_count), "epoch": np.array(0)}
        for path in sorted(self._shapeless_paths):  # Chainer's loader requires their keys
            keys = {key for template in self.state_template.values() for key in template}
            serialized |= {f"{path}/{key}": np.array(0) for key in sorted(keys)}
        for name, template in self.state_template.items():
            arrays, dtype = template | state.get(name, {}), self.model.initial_state[name].dtype
            for prefix in self.get_key_prefixes(name):
                serialized |= {prefix + key: arrays[key].astype(np.int64 if key == "t" else dtype) for key in template}
        return serialized

    def _load_serialized_state(self, serialized: dict[str, Any]) -> None:
        chainer.serializers.NpzDeserializer(serialized).load(self.optimizer)
        self.set_hyperparameters({})


class TorchOptimizer(ModelOptimizer):
    def __init__(self, model: ModelAdapter) -> None:
        assert isinstance(model, TorchModelAdapter)
        super().__init__(model)
        names = {id(model.get_tensor(name)): name for name in model.tensors}
        optimized = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.parameter_count = len(optimized)
        self.indices = {names[id(p)]: index for index, p in enumerate(optimized) if id(p) in names}
        self.parameters = {name: model.get_tensor(name) for name in self.indices if model.tensors[name].is_trainable}
        self.param_groups = copy.deepcopy(self.optimizer.state_dict()["param_groups"])
        self._initial_groups = copy.deepcopy(self.param_groups)
        # PyTorch creates the state in the first step.
        self.optimizer.state.clear()
        model.load_state(model.initial_state)
        self._apply_gradients(
            {name: create_keyed_rng(name).standard_normal(p.shape) for name, p in self.parameters.items()}
        )
        self._first_state = {name: dict(self.optimizer.state[p]) for name, p in self.parameters.items()}
        self.state_template = {
            name: {key: np.asarray(value) for key, value in values.items() if value is not None}
            for name, values in self._first_state.items()
        }

    def update_group(self, name: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        """Change the saved group of the parameter `name` as the reference's settings changed. lr keeps its ratio."""
        index = next(i for i, group in enumerate(self.param_groups) if self.indices[name] in group["params"])
        group, initial_group = self.param_groups[index], self._initial_groups[index]
        for key in (key for key in after if after[key] != before.get(key)):
            if key == "lr" and before[key] and "eta" not in group:
                group[key] = initial_group[key] / before[key] * after[key]
            elif key == "lr" and "eta" in group:  # the reference's includes eta
                group[key] = after[key] / (after.get("eta") or 1)
            elif key in ("beta1", "beta2") and "betas" in group:
                group["betas"] = after["beta1"], after["beta2"]
            elif key in group:
                group[key] = after[key]

    def get_key_prefixes(self, name: str) -> list[str]:
        """The first is that of `optimizer.state_dict()`, and the second that of a run's checkpoint."""
        return [f"state.{self.indices[name]}.", f"{name}/"]

    def serialize_state(self, state: OptimizerState) -> dict[str, Any]:
        def serialize_value(name: str, key: str) -> Any:
            example, array = self._first_state[name][key], state[name][key]
            if not torch.is_tensor(example):
                return type(example)(array)
            like = (
                self.model.initial_state[name] if _has_parameter_dtype(key, example) else self.state_template[name][key]
            )
            return torch.from_numpy(np.array(array, like.dtype, order="C"))

        state_by_index = {
            self.indices[name]: {key: serialize_value(name, key) for key in arrays}
            for name, arrays in state.items()
            if arrays
        }
        return {"state": state_by_index, "param_groups": self.param_groups}

    def _load_serialized_state(self, serialized: dict[str, Any]) -> None:
        for values in serialized["state"].values():  # the model is run in float64
            values |= {key: value.double() for key, value in values.items() if _has_parameter_dtype(key, value)}
        self.optimizer.load_state_dict(serialized)


def _has_parameter_dtype(key: str, value: Any) -> bool:
    """Whether this state must have its parameter's dtype. PyTorch's loader warns that it will stop casting it."""
    return torch.is_tensor(value) and value.is_floating_point() and key != "step"
