"""Selects the modules of a model that match the `where` argument of `attach`."""

import re
from collections.abc import Callable, Iterable
from types import UnionType

from torch import nn

from torch_port.draws import RandomLayer

Rule = type | UnionType | str | nn.Module | Callable[[str, nn.Module], bool]
Where = Rule | Iterable[Rule]
NamedModules = dict[str, nn.Module]

CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d


def get_named_modules(model: nn.Module) -> NamedModules:
    """Return the modules by their names without `torch.compile`. The wrapped module takes its wrapper's name."""
    return {
        ".".join(part for part in name.split(".") if part != "_orig_mod"): module
        for name, module in model.named_modules()
    }


def list_candidates(model: nn.Module) -> NamedModules:
    """Return all modules except random layers and attention's `out_proj`, whose forward is never called."""
    uncalled = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return {
        name: module
        for name, module in get_named_modules(model).items()
        if module not in uncalled and not isinstance(module, RandomLayer)
    }


def select_modules(model: nn.Module, where: Where) -> NamedModules:
    """Return the modules that any rule of `where` matches, in model order. Each rule must match at least one."""
    is_single_rule = isinstance(where, str | nn.Module) or not isinstance(where, Iterable)
    rules = [where] if is_single_rule else list(where)  # type: ignore[arg-type]
    if not rules:
        raise ValueError("where is empty")
    modules, selected = list_candidates(model), set()
    for rule in rules:
        matched = {name for name, module in modules.items() if _match_rule(rule, name, module)}
        if not matched:
            examples = ", ".join([name for name in modules if name][:8])
            raise ValueError(
                f"where={rule!r} matches no module that {type(model).__name__} calls. It has {examples}, …"
            )
        selected |= matched
    return {name: module for name, module in modules.items() if name in selected}


def _match_rule(rule: object, name: str, module: nn.Module) -> bool:
    if isinstance(rule, type | UnionType):
        return isinstance(module, rule)
    if isinstance(rule, str):
        pattern = re.escape(rule).replace(r"\*\*", ".*").replace(r"\*", "[^.]*")
        return name != "" and re.fullmatch(pattern, name) is not None
    if isinstance(rule, nn.Module):
        return module is rule
    if callable(rule):
        return bool(rule(name, module))
    raise TypeError(f"where takes types, name patterns, modules or a function of (name, module), not {rule!r}")
