"""Calls a user's layer in one way, whether it is a class, an instance, a function, a factory or a graph node."""

import copy
import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

import numpy as np

from parity_tests.backends.base import Backend, ForwardPass, set_training_mode
from parity_tests.errors import CouldNotCheck, wrap_user_errors
from parity_tests.loading.signatures import get_signature
from parity_tests.scenarios.arguments import ArgumentBinder, map_names_to_roles

_ROLES_BY_NAME = map_names_to_roles(
    x="x h input inputs features",
    strength="sigma noise_std std stddev std_dev stdev sd noise_level noise_scale strength scale s",
    variance="var variance sigma2",
    train="train training is_train is_training train_mode",
    test="test deterministic inference eval",
    seed="seed random_seed rng_seed",
    rng="rng random_state",
    generator="generator",
)
_SEED_ROLES = ("seed", "rng", "generator")
_NON_STRENGTH_NAMES = ("p", "prob", "probability", "eps", "epsilon", "momentum")
_SIZE_WORDS = ("channel", "features", "dim", "size")
_UNBOUND_HINT = "Name an instance or a function that passes them, or a functools.partial."


@dataclass(frozen=True)
class CallingConvention:
    """What a method passes to its ports besides the input. Roles are in the order in which they bind by position."""

    strength: float
    draw_roles: tuple[str, ...] = ()
    layer_roles: tuple[str, ...] = ()
    roles_by_name: Mapping[str, str] = field(default_factory=dict)


class LayerCaller:
    """`layers` are the convention's layers by role.

    `rng` seeds a port that requires a seed or a generator and, with `passes_optional_seeds`, one that accepts either.
    """

    def __init__(
        self,
        port: Any,
        backend: Backend,
        convention: CallingConvention,
        rng: np.random.Generator,
        layers: Mapping[str, Any] | None = None,
        passes_optional_seeds: bool = False,
    ) -> None:
        self._passes_optional_seeds = passes_optional_seeds
        self.port, self.backend, self.convention, self.rng = port, backend, convention, rng
        port = backend.wrap_layer(port)
        self._factory, self.layer = port, _get_callable(port)
        self._values = {"strength": convention.strength, "variance": convention.strength**2, **(layers or {})}
        self._roles_by_name = {**convention.roles_by_name, **_ROLES_BY_NAME}
        self._constructor: ArgumentBinder | None = None
        self._training: bool | None = None
        unwrapped: Any = port.func if isinstance(port, functools.partial) else port
        self._is_graph_node = _has_base_class(unwrapped, "chainer", "FunctionNode", "Function")
        if _has_base_class(getattr(unwrapped, "__self__", None), "torch", "Function"):  # the port is `Function.apply`
            unwrapped = unwrapped.__self__
        if autograd_function := _find_base_class(unwrapped, "torch", "Function"):
            takes_ctx = unwrapped.setup_context is autograd_function.setup_context
            self._forward = self._create_binder(unwrapped.forward, skip_count=int(takes_ctx), positional_only=True)
            self.layer = unwrapped.apply
        else:
            if inspect.isclass(unwrapped) or (inspect.isroutine(unwrapped) and self._is_factory(port)):
                self._constructor = self._create_binder(port, takes_input=False)
                self.layer = None if self._is_graph_node else self._create_layer({})
            self._forward = self._create_binder((lambda x: x) if self._is_graph_node else _get_forward(self.layer))
        if backend.device != "cpu" and _has_base_class(self.layer, "torch", "Module"):
            self.layer.to(backend.device)
        self._instance = getattr(self.layer, "__self__", self.layer)
        self._binders = [binder for binder in (self._constructor, self._forward) if binder is not None]

    def has_any_role(self, *roles: str) -> bool:
        return any(role in binder.roles for binder in self._binders for role in roles)

    def requires_any(self, *roles: str) -> bool:
        return any(binder.is_required(role) for binder in self._binders for role in roles)

    @property
    def is_constructed(self) -> bool:
        """Whether each `LayerCaller` has an instance of its own, which persists between calls."""
        return self._constructor is not None and not self._is_graph_node

    @property
    def optional_seed_roles(self) -> list[str]:
        return [role for role in _SEED_ROLES if self.has_any_role(role) and not self.requires_any(role)]

    @property
    def has_inaccessible_seed(self) -> bool:
        """Whether the layer's class takes a seed that cannot be passed, as through a factory that fixes it."""
        names = get_signature(type(self._instance)).parameters
        takes_seed = any("seed" in name or _ROLES_BY_NAME.get(name) in _SEED_ROLES for name in names)
        return takes_seed and not self.has_any_role(*_SEED_ROLES)

    @property
    def strength_parameter(self) -> Parameter | None:
        roles = ("strength", "variance")
        return next((binder.roles[role] for binder in self._binders for role in roles if role in binder.roles), None)

    @property
    def has_inference_mode(self) -> bool:
        instance = self._instance
        has_mode = not inspect.isclass(instance) and (hasattr(instance, "eval") or hasattr(instance, "training"))
        return self.has_any_role("train", "test") or has_mode or self.backend.has_global_train_flag

    @property
    def may_be_training_only(self) -> bool:
        """By convention, the caller of a graph node or of a function of explicit draws skips it at inference."""
        is_pure_function = inspect.isfunction(self.layer) and self.requires_any(*self.convention.draw_roles)
        return (self._is_graph_node or is_pure_function) and not self.has_any_role("train", "test")

    def find_learned_parameters(self) -> list[str]:
        """The names of the layer's parameters that have a non-zero gradient."""
        list_parameters = getattr(self._instance, "named_parameters", None) or getattr(
            self._instance, "namedparams", None
        )
        if list_parameters is None or inspect.isclass(self._instance):
            return []
        return [name for name, p in list_parameters() if p.grad is not None and bool((p.grad != 0).any())]

    def run_layer(
        self, x: np.ndarray, draws: Mapping[str, np.ndarray] | None = None, train: bool = True, grad: bool = True
    ) -> ForwardPass:
        device_draws = {role: self.backend.to_device(array) for role, array in (draws or {}).items()}
        values = {**self._values, **device_draws, "train": train, "test": not train}
        with wrap_user_errors(f"on a {x.dtype} input of shape {x.shape}, called as {self.backend.name}"):
            if train != self._training:
                set_training_mode(self._instance, train)
                self._training = train
            forward_pass = self.backend.forward(lambda x: self._call_layer({**values, "x": x}), [x], train, grad)

        def backward(gy: np.ndarray) -> list[Any]:
            with wrap_user_errors(f"in backward, on a {gy.dtype} gradient of shape {gy.shape}"):
                return forward_pass.backward(gy)

        return replace(forward_pass, backward=backward)

    def _call_layer(self, values: Mapping[str, Any]) -> Any:
        if not self._is_graph_node:
            return self._call_with_roles(self._forward, self.layer, values)
        node = copy.copy(self.port) if self._constructor is None else self._create_layer(values)  # a node is single-use
        return node.apply((values["x"],)) if _has_base_class(node, "chainer", "FunctionNode") else node(values["x"])

    def _create_layer(self, values: Mapping[str, Any]) -> Any:
        assert self._constructor is not None
        if not self._is_graph_node and any(map(self._constructor.is_required, self.convention.draw_roles)):
            raise CouldNotCheck("The port takes its draws in its constructor. Name a function of x and the draws.")
        with wrap_user_errors("when it was constructed"):
            layer = _get_callable(self._call_with_roles(self._constructor, self._factory, {**self._values, **values}))
        if not callable(layer) and not self._is_graph_node:
            raise CouldNotCheck(f"The port was called as a layer's factory, but it returned {type(layer).__name__}.")
        return layer

    def _call_with_roles(self, binder: ArgumentBinder, function: Any, values: Mapping[str, Any]) -> Any:
        if self._passes_optional_seeds:
            values = {role: self._create_default(role) for role in _SEED_ROLES if role in binder.roles} | dict(values)
        return binder.call_function(function, values, self._create_default)

    def _create_default(self, role: str) -> Any:
        """The value of a required parameter that the method does not define."""
        seed = int(self.rng.integers(2**31))
        if role == "generator":
            return self.backend.create_generator(seed)
        if role == "rng":
            return np.random.default_rng(seed)
        return {"seed": seed, "train": True, "test": False}.get(role)

    def _is_factory(self, function: Any) -> bool:
        """Whether `function` has no parameter that could be the input."""
        binder = ArgumentBinder(function, self._roles_by_name)
        if not binder.parameters or "x" in binder.roles:
            return "x" not in binder.roles and not _has_var_positional(function)
        return binder.parameters[0] not in binder.unbound_required

    def _create_binder(self, function: Any, takes_input: bool = True, **options: Any) -> ArgumentBinder:
        binder, constructor = ArgumentBinder(function, self._roles_by_name, **options), self._constructor
        for role, parameter in list(binder.roles.items()):
            has_numeric_default = isinstance(parameter.default, int | float)
            if role == "strength" and constructor and "strength" in constructor.roles and has_numeric_default:
                del binder.roles[role]  # the constructor took σ, so this is another factor
            elif role == "x" and not takes_input:
                del binder.roles[role]
            elif role in self.convention.roles_by_name.values() and has_numeric_default:
                del binder.roles[role]  # `noise=0.35` is a strength, whereas `noise=None` is a draw
        if takes_input and "x" not in binder.roles:
            if not binder.parameters:
                binder.parameters.append(Parameter("x", Parameter.POSITIONAL_ONLY))
            binder.roles["x"] = (binder.unbound or binder.parameters)[0]
        if constructor is None:
            binder.bind_in_order(self.convention.layer_roles)
        if takes_input or self._is_graph_node:
            binder.bind_in_order(
                ("a", "b", "perm") if {"a", "b"} <= binder.roles.keys() else self.convention.draw_roles
            )
        if not any({"strength", "variance"} & source.roles.keys() for source in (binder, constructor) if source):
            _infer_strength_parameter(binder)
        binder.require_all_bound(_UNBOUND_HINT)
        return binder


def _infer_strength_parameter(binder: ArgumentBinder) -> None:
    """Under an unknown name, the strength is the only required parameter, or else the only one with a float default."""
    candidates = binder.unbound_required or [p for p in binder.unbound if isinstance(p.default, float)]
    candidates = [p for p in candidates if p.name not in _NON_STRENGTH_NAMES and p.annotation is not int]
    if len(candidates) == 1 and not any(word in candidates[0].name for word in _SIZE_WORDS):
        binder.roles["strength"] = candidates[0]


def _get_callable(layer: Any) -> Any:
    """Before Chainer 5, a Link that defines only `forward` is not callable."""
    return layer.forward if _has_base_class(layer, "chainer", "Link") and not callable(layer) else layer


def _get_forward(layer: Any) -> Any:
    """The function that receives the arguments of `layer(...)`."""
    if _has_base_class(layer, "torch", "Module") or _has_base_class(layer, "chainer", "Link"):
        overrides_call = type(layer).__call__.__module__.partition(".")[0] not in ("torch", "chainer", "builtins")
        if not overrides_call or (hasattr(layer, "forward") and _has_var_positional(layer)):
            return getattr(layer, "forward", layer)
    return layer


def _has_var_positional(function: Any) -> bool:
    return any(p.kind is p.VAR_POSITIONAL for p in get_signature(function).parameters.values())


def _find_base_class(value: Any, package: str, *class_names: str) -> Any:
    """Compares names, so that no framework has to be imported. `value` is a class or an instance."""
    bases = (value if inspect.isclass(value) else type(value)).__mro__
    return next((b for b in bases if b.__name__ in class_names and b.__module__.partition(".")[0] == package), None)


def _has_base_class(value: Any, package: str, *class_names: str) -> bool:
    return _find_base_class(value, package, *class_names) is not None
