"""Binds the verifier's values to a port's parameters. A *role* is what a parameter means, such as "strength"."""

import functools
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from parity_tests.errors import CouldNotCheck
from parity_tests.loading.signatures import get_named_parameters


def map_names_to_roles(**names_by_role: str) -> dict[str, str]:
    """Invert `role="space-separated parameter names"`. If a port has two names of one role, the earlier one is used."""
    return {name: role for role, names in names_by_role.items() for name in names.split()}


class ArgumentBinder:
    """The parameters of a function or a constructor. `roles` has the parameter of each role that was recognised."""

    def __init__(
        self, function: Any, roles_by_name: Mapping[str, str], skip_count: int = 0, positional_only: bool = False
    ) -> None:
        bound_keywords = function.keywords if isinstance(function, functools.partial) else {}
        self.parameters = [p for p in get_named_parameters(function)[skip_count:] if p.name not in bound_keywords]
        self.positional_only = positional_only
        self.roles: dict[str, Parameter] = {}
        parameters_by_name = {parameter.name.lower().strip("_"): parameter for parameter in self.parameters}
        for name, role in roles_by_name.items():
            if name in parameters_by_name:
                self.roles.setdefault(role, parameters_by_name[name])

    @property
    def unbound(self) -> list[Parameter]:
        bound_names = {parameter.name for parameter in self.roles.values()}
        return [parameter for parameter in self.parameters if parameter.name not in bound_names]

    @property
    def unbound_required(self) -> list[Parameter]:
        return [parameter for parameter in self.unbound if parameter.default is Parameter.empty]

    def is_required(self, role: str) -> bool:
        return role in self.roles and self.roles[role].default is Parameter.empty

    def bind_in_order(self, roles: Sequence[str]) -> None:
        """Bind those of `roles` that no name matched to the unbound required parameters, if there are enough."""
        missing_roles = [role for role in roles if role not in self.roles]
        if len(self.unbound_required) >= len(missing_roles):
            self.roles |= dict(zip(missing_roles, self.unbound_required, strict=False))

    def require_all_bound(self, hint: str) -> None:
        if self.unbound_required:
            names = ", ".join(parameter.name for parameter in self.unbound_required)
            raise CouldNotCheck(f"Cannot infer values for the required parameters {names}. {hint}")

    def call_function(
        self, function: Callable[..., Any], values: Mapping[str, Any], get_default: Callable[[str], Any]
    ) -> Any:
        """Call `function` with `values`, by role. A required role that `values` lacks gets `get_default(role)`."""
        arguments = {
            parameter.name: values[role] if role in values else get_default(role)
            for role, parameter in self.roles.items()
            if role in values or self.is_required(role)
        }
        args, kwargs = [], {}
        for p in self.parameters:
            is_positional = self.positional_only or p.kind is p.POSITIONAL_ONLY or p.default is p.empty
            if is_positional and p.kind is not p.KEYWORD_ONLY:
                args.append(arguments.get(p.name, p.default))
            elif p.name in arguments:
                kwargs[p.name] = arguments[p.name]
        return function(*args, **kwargs)
