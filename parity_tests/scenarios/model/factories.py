"""Builds a model from a built-in name, "file.py:Name", a class, a factory or an instance."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from parity_tests.backends.base import Backend, ModelAdapter, Role
from parity_tests.backends.patching.generators import seed_global_rngs
from parity_tests.errors import CouldNotCheck, wrap_user_errors
from parity_tests.loading.errors import LoadError
from parity_tests.loading.literal_arguments import LiteralArguments, split_arguments
from parity_tests.loading.signatures import get_named_parameters
from parity_tests.loading.targets import Target
from parity_tests.scenarios.reference_target import load_port_target, load_reference_target
from parity_tests.scenarios.targets import load_user_target


@dataclass(frozen=True)
class ModelFactory:
    """The target may return (model, optimiser[, schedule]), and must if `requires_optimizer` is set."""

    target: Target
    backend: Backend
    role: Role
    is_instance: bool  # the target is the model itself, so it cannot be constructed again
    requires_optimizer: bool
    epoch_length: int = 1  # in iterations, for the schedule
    arguments: LiteralArguments | None = None  # for the target

    @property
    def is_builtin(self) -> bool:
        return is_builtin_name(self.target.spec)

    def build_model(self, seed: int) -> ModelAdapter:
        backend, target = self.backend, self.target
        subject = f"Building the {backend.name} model"
        with seed_global_rngs(seed), target.enable_modules(), wrap_user_errors(self._describe_arguments(), subject):
            constructor = target.value if self.arguments is None else self.arguments.bind_to(target.value)
            value = target.value if self.is_instance else backend.build_user_model(constructor)
        has_optimizer = isinstance(value, tuple | list) and len(value) in (2, 3)
        if self.requires_optimizer and not has_optimizer:
            raise CouldNotCheck(f"{target.title} must give (model, optimiser); got {type(value).__name__}.")
        model, optimizer, schedule = (*value, None)[:3] if has_optimizer else (value, None, None)
        if not isinstance(model, backend.model_type):
            type_name = backend.model_type.__name__
            raise CouldNotCheck(f"The {backend.name} model must be a {type_name}; got {type(model).__name__}.")
        if has_optimizer and not backend.is_optimizer(optimizer):
            raise CouldNotCheck(f"{target.title} gives a {type(optimizer).__name__} as its {backend.name} optimiser.")
        adapter = backend.wrap_model(model, target, optimizer, self.role)
        if schedule is not None:
            from parity_tests.backends.schedules import Schedule  # it imports Chainer

            adapter.schedule = Schedule(schedule, optimizer, f"The {backend.name} schedule")
            adapter.schedule.epoch_length = self.epoch_length
        return adapter

    def _describe_arguments(self) -> str:
        if self.arguments is not None:
            return f"for {self.target.spec}"
        parameters = get_named_parameters(self.target.value) if self.target.spec and not self.is_instance else []
        required = [f"{parameter.name}=..." for parameter in parameters if parameter.default is parameter.empty]
        hint = f". Give them as in '{self.target.spec}({', '.join(required)})'" if required else ""
        return f"with no arguments{hint}"


def is_builtin_name(model: Any) -> bool:
    return isinstance(model, str) and ":" not in model


def create_factories(
    reference: tuple[Any, Backend],
    port: tuple[Any, Backend],
    builtin_options: Mapping[str, Any],
    requires_optimizer: bool = False,
    epoch_length: int = 1,
) -> tuple[ModelFactory, ModelFactory]:
    """`reference` and `port` are (model, backend). Options that are None are ignored."""
    options = {name: value for name, value in builtin_options.items() if value is not None}
    if options and not is_builtin_name(reference[0]) and not is_builtin_name(port[0]):
        raise CouldNotCheck(
            f"The option {next(iter(options))} is for our own models, and neither model is one of them."
        )

    def load_model_target(model: Any, backend: Backend, role: Role) -> Target:
        model, _ = _split_arguments(model)
        if is_builtin_name(model):
            return Target(functools.partial(_build_builtin_model, backend, model, options), spec=model)
        if reference[1].framework != "chainer":  # only Chainer code may need the APIs of 2018
            return load_user_target(model)
        if role == "reference":
            return load_reference_target(model)
        return load_port_target(model, _split_arguments(reference[0])[0])

    reference_target, port_target = load_model_target(*reference, "reference"), load_model_target(*port, "port")
    model_types = reference[1].model_type, port[1].model_type  # after loading, since a user's file may configure Keras

    def create_factory(target: Target, model: Any, backend: Backend, role: Role) -> ModelFactory:
        is_instance = not callable(target.value) or isinstance(target.value, model_types)
        if (arguments := _split_arguments(model)[1]) is not None:
            if is_instance:
                raise CouldNotCheck(f"{target.title} is an instance, and takes no arguments.")
            target = replace(target, spec=model)
        return ModelFactory(target, backend, role, is_instance, requires_optimizer, epoch_length, arguments)

    return create_factory(reference_target, *reference, "reference"), create_factory(port_target, *port, "port")


def _split_arguments(model: Any) -> tuple[Any, LiteralArguments | None]:
    try:
        return split_arguments(model) if isinstance(model, str) else (model, None)
    except LoadError as error:
        raise CouldNotCheck(str(error)) from None


def _build_builtin_model(backend: Backend, name: str, options: Mapping[str, Any]) -> Any:
    if backend.mirror is None:
        raise CouldNotCheck(
            f"Our models exist in Chainer and PyTorch only. Name the {backend.name} model as file.py:Name or "
            f"module:Name; got {name!r}."
        )
    try:
        backend.mirror.parse_model(name)
    except ValueError as error:
        raise CouldNotCheck(f"{error} Your own model is named as file.py:Name or module:Name.") from None
    try:
        return backend.mirror.build_model(name, **options)
    except ValueError as error:
        raise CouldNotCheck(str(error)) from None
