"""Keeps attached layers effective when the model changes after `attach`.

A site's own hooks are lost with its module, and cannot distinguish `model.eval()` from `bn.eval()`. So the attached
model and each site's parent have a forward pre-hook, a `SiteGuard`. It gives each layer its parent's mode, and moves
the layer to a module that has replaced the original one, or raises.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from torch_port import _attach
from torch_port._conv_bn import LayerSequence, find_sequences
from torch_port._where import CONVOLUTIONS, get_named_modules
from torch_port._wrapping import check_batch_norm, check_repeatable
from torch_port.draws import RandomLayer

Path = tuple[str, ...]
_TraceSequences = Callable[[int], dict[str, LayerSequence]]


@dataclass(eq=False)
class Site:
    """Shared by the guards of the model and of `parent`, the innermost module that contains all of `modules`."""

    modules: list[nn.Module]
    intermediates: list[nn.Module]  # the ReLU and Identity modules that the noisy pass of NCMN stands in for
    placement: _attach.Placement
    parent: nn.Module


class SiteGuard:
    """The sites below one module, each with the paths from that module to its `intermediates` and `modules`."""

    def __init__(self) -> None:
        self.entries: list[tuple[Site, list[Path]]] = []

    def check_sites(self, owner: nn.Module, inputs: tuple[Any, ...]) -> None:
        if getattr(owner, "_is_replica", False):
            self._check_replica(owner)
            return
        is_tracing = len(inputs) > 0 and isinstance(inputs[0], fx.Proxy)
        if not is_tracing and self._list_changed_entries(owner, owner.training):
            # As a decorator, `disable` would import Dynamo and Triton with this package.
            update = torch.compiler.disable(self.update_sites) if torch.compiler.is_compiling() else self.update_sites
            update(owner, owner.training)
        for site, _ in self.entries:
            _synchronize_mode(site.modules[-1], site.parent)

    def _check_replica(self, owner: nn.Module) -> None:
        """DataParallel's replicas share this guard but have their own modules, which last for one call."""
        for _, paths in self.entries:
            host, parent = _get_submodule(owner, paths[-1]), _get_submodule(owner, paths[-1][:-1])
            if host is None or parent is None or _attach.get_layer(host) is None:
                raise ValueError(
                    f"The module at the site {'.'.join(paths[-1])!r} was replaced or detached after attach. "
                    "Under DataParallel, call detach and attach on the whole model again."
                )
            _synchronize_mode(host, parent)

    def _list_changed_entries(self, owner: nn.Module, training: bool) -> list[tuple[Site, list[Path]]]:
        return [
            (site, paths)
            for site, paths in self.entries
            if (training or _is_active_at_inference(site)) and not _is_intact(owner, site, paths)
        ]

    def update_sites(self, owner: nn.Module, training: bool) -> None:
        """Follow modules that were moved or replaced. At inference, do so only for the layers that act there."""
        trace_sequences = functools.cache(lambda conv_count: find_sequences(owner, conv_count, is_explicit=True))
        for site, paths in self._list_changed_entries(owner, training):
            self._update_site(owner, site, paths, trace_sequences)

    def _update_site(self, owner: nn.Module, site: Site, paths: list[Path], trace_sequences: _TraceSequences) -> None:
        first, host = site.modules[0], site.modules[-1]
        layer: Any = host._modules.get("mixfeat")
        if layer is None or _attach.is_ncmn_host(host) != (site.placement == "within"):  # a submodule was detached
            if _attach.find_ncmn_host(first) is host:
                _attach.remove_site(first)
            self.remove_site(site)
            return
        try:
            modules = _find_current_modules(owner, site, paths[len(site.intermediates) :])
            intermediates = _check_ncmn_layers(owner, modules, trace_sequences) if site.placement == "within" else []
        except ValueError as error:
            raise ValueError(
                f"{type(layer).__name__} at {'.'.join(paths[-1])!r} of {type(owner).__name__} cannot be applied, "
                f"because the model changed after attach: {error} Call detach, then attach again."
            ) from None
        for module in modules:  # conversions copy the child `mixfeat` or the hooks, but not both
            if module._modules.get("mixfeat") is layer:
                del module.mixfeat
        for module in site.modules + modules:
            _attach.remove_site(module)
        mode = layer.training
        _attach.install_site(modules, layer, site.placement)
        layer.training = mode
        for guard in (self, find_guard(site.parent)):
            if guard is not None:
                guard.remove_site(site)
        site.modules, site.intermediates = modules, intermediates
        _register_site(owner, site)

    def remove_site(self, site: Site) -> None:
        self.entries = [entry for entry in self.entries if entry[0] is not site]


def register_sites(
    model: nn.Module, groups: list[list[nn.Module]], intermediates: list[list[nn.Module]], placement: _attach.Placement
) -> None:
    """Register a site for each group of modules with the guards of `model` and of the group's parent."""
    root = get_named_modules(model)[""]
    paths = _get_paths(root)
    for modules, site_intermediates in zip(groups, intermediates, strict=True):
        if modules[-1] is not root:
            _register_site(root, Site(modules, site_intermediates, placement, root), paths)


def find_guard(module: nn.Module) -> SiteGuard | None:
    hook_owners = (getattr(hook, "__self__", None) for hook in module._forward_pre_hooks.values())
    return next((owner for owner in hook_owners if isinstance(owner, SiteGuard)), None)


def update_sites(model: nn.Module) -> None:
    """Apply the updates that the next call of `model` in training mode would."""
    for module in list(model.modules()):
        if guard := find_guard(module):
            guard.update_sites(module, training=True)


def remove_guard(module: nn.Module) -> None:
    """Remove the guard of `module`, and any of its layers that a conversion copied to a replacement module."""
    guard = find_guard(module)
    if guard is None:
        return
    for site, paths in guard.entries:
        host, layer = _get_submodule(module, paths[-1]), site.modules[-1]._modules.get("mixfeat")
        if host is not None and host is not site.modules[-1] and host._modules.get("mixfeat") is layer:
            host._modules.pop("mixfeat", None)
    for key, hook in list(module._forward_pre_hooks.items()):
        if hook == guard.check_sites:
            del module._forward_pre_hooks[key]


def _register_site(root: nn.Module, site: Site, paths_by_module: dict[nn.Module, Path] | None = None) -> None:
    paths_by_module = paths_by_module or _get_paths(root)
    paths = [paths_by_module[module] for module in site.modules]
    parent_path = paths[-1][:-1]
    while parent_path and not _is_common_parent(root, parent_path, paths):
        parent_path = parent_path[:-1]
    site.parent = root.get_submodule(".".join(parent_path))
    if site.intermediates:  # by their paths in the parent, since other blocks may share them
        local_paths = _get_paths(site.parent)
        site.intermediates = [module for module in site.intermediates if module in local_paths]
        paths = [parent_path + local_paths[module] for module in site.intermediates] + paths
    _add_entry(root, site, paths)
    if parent_path:
        _add_entry(site.parent, site, [path[len(parent_path) :] for path in paths])


def _is_common_parent(root: nn.Module, parent_path: Path, paths: list[Path]) -> bool:
    is_compile_wrapper = "_orig_mod" in root.get_submodule(".".join(parent_path))._modules
    return not is_compile_wrapper and all(path[: len(parent_path)] == parent_path for path in paths)


def _add_entry(owner: nn.Module, site: Site, paths: list[Path]) -> None:
    guard = find_guard(owner)
    if guard is None:
        guard = SiteGuard()
        owner.register_forward_pre_hook(guard.check_sites)
    # The guard of a copied block has an entry for this host already.
    other_entries = [entry for entry in guard.entries if entry[0].modules[-1] is not site.modules[-1]]
    guard.entries = [*other_entries, (site, paths)]


def _get_paths(root: nn.Module) -> dict[nn.Module, Path]:
    return {module: tuple(name.split(".")) for name, module in root.named_modules()}


def _get_submodule(root: nn.Module, path: Path) -> nn.Module | None:
    module: Any = root
    for name in path:
        module = module._modules.get(name)
        if module is None:
            return None
    return module


def _is_intact(owner: nn.Module, site: Site, paths: list[Path]) -> bool:
    for path, module in zip(paths, site.intermediates + site.modules, strict=True):
        if _get_submodule(owner, path) is not module:
            return False
    if any("mixfeat" in module._modules for module in site.intermediates):
        return False
    host = site.modules[-1]
    return "mixfeat" in host._modules and (site.placement != "within" or _attach.has_ncmn_forward(host))


def _is_active_at_inference(site: Site) -> bool:
    layer = site.modules[-1]._modules.get("mixfeat")
    return site.placement != "within" and getattr(type(layer), "infer", None) is not RandomLayer.infer


def _synchronize_mode(host: nn.Module, parent: nn.Module) -> None:
    """The layer follows `parent`, as a sibling of `host` would, even if `host` alone is in the other mode."""
    layer = host._modules.get("mixfeat")
    if layer is not None and host.training != parent.training and layer.training != parent.training:
        layer.train(parent.training)


def _find_current_modules(owner: nn.Module, site: Site, paths: list[Path]) -> list[nn.Module]:
    """Return each module of `site` if `owner` still contains it, and otherwise its replacement."""
    submodules = set(owner.modules())
    return [
        module if module in submodules else _get_replacement(owner, path, module, site)
        for module, path in zip(site.modules, paths, strict=True)
    ]


def _check_ncmn_layers(owner: nn.Module, modules: list[nn.Module], trace_sequences: _TraceSequences) -> list[nn.Module]:
    """Raise unless NCMN can be applied to `modules`, and return the modules that run between them."""
    modules_by_name = get_named_modules(owner)
    names = {module: name for name, module in modules_by_name.items()}
    bn: Any = modules[-1]
    check_batch_norm(bn)
    if "forward" in vars(bn) and not _attach.has_ncmn_forward(bn):
        raise ValueError(f"the forward of {names[bn]!r} was replaced.")
    if len(modules) == 1:
        return []
    for convolution in modules[::2]:
        check_repeatable(convolution)
    layer_names = tuple(names[module] for module in modules)
    sequence = trace_sequences(len(modules) // 2).get(layer_names[0])
    if sequence is None or sequence.layers != layer_names:
        raise ValueError(
            f"in {', '.join(map(repr, layer_names))}, each layer must feed only the next, "
            "with nothing in between but NCMN-2's ReLU."
        )
    return [modules_by_name[name] for name in sequence.intermediates]


def _get_replacement(owner: nn.Module, path: Path, original: nn.Module, site: Site) -> nn.Module:
    name, replacement = ".".join(path), _get_submodule(owner, path)
    if replacement is None or _is_in_other_site(owner, replacement, site):
        raise ValueError(f"the {type(original).__name__} {name!r} was removed.")
    families = (CONVOLUTIONS, _BatchNorm, nn.Linear)
    family = next((family for family in families if isinstance(original, family)), type(original))
    if not isinstance(replacement, family):
        raise ValueError(f"the {type(original).__name__} {name!r} was replaced by {type(replacement).__name__}.")
    return replacement


def _is_in_other_site(owner: nn.Module, module: nn.Module, site: Site) -> bool:
    """Return whether deleting from a `Sequential` has shifted `module` to the index of `site`."""
    guard = find_guard(owner)
    return guard is not None and any(other is not site and module in other.modules for other, _ in guard.entries)
