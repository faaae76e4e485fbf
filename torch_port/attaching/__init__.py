"""Adds MixFeat, its variants and NCMN to a model that was written without them."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from torch_port import _attach, _guard
from torch_port._classifier import find_classifiers
from torch_port._conv_bn import find_sequences
from torch_port._where import CONVOLUTIONS, NamedModules, Where, get_named_modules, list_candidates, select_modules
from torch_port.draws import RandomLayer
from torch_port.methods import METHODS, Method, resolve_method
from torch_port.methods.gaussian import GaussianNoise
from torch_port.methods.ncmn import NCMN0, NCMN1, NCMN2, MultiplicativeNoise
from torch_port.mixing import MixLayer

_CONTAINERS = nn.Sequential | nn.ModuleList | nn.ModuleDict
_TRANSFORMERS = nn.TransformerEncoderLayer | nn.TransformerDecoderLayer | nn.TransformerEncoder | nn.TransformerDecoder


def attach[Model: nn.Module](
    model: Model,
    sigma: float | None = None,
    where: Where | None = None,
    batch_dim: int = 0,
    *,
    method: str = "mixfeat",
    alpha: float | None = None,
) -> Model:
    """Add MixFeat, one of its variants or NCMN to `model`, in place.

    The keys of `state_dict` stay as they are, and `model.eval()` switches the noise off.

    Args:
        model: Any module, compiled or not. If `attach` raises, it is unchanged.
        sigma: The noise strength. Defaults to the method's value, which is 0.2 for MixFeat.
        where: A module type, a name pattern, a module, a function of (name, module), or a list of those. In a
            pattern, `*` stays within one part of a dotted name and `**` crosses dots. By default each convolution
            except a classifier, or each BatchNorm for "ncmn0".
        batch_dim: The axis of the samples in those modules' outputs: 1 for (time, batch, features).
        method: "mixfeat", "iid-mixfeat", "1d-mixfeat", "inner-mixfeat" and "gaussian" act on a module's output, and
            "mn" on its input. "ncmn0" acts in a BatchNorm. "ncmn1" and "ncmn2" act on the conv-BN or
            conv-BN-ReLU-conv-BN that starts at the module.
        alpha: The strength of "inner-mixfeat", which has no `sigma`.

    Returns:
        `model`.

    >>> model = attach(nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)), where=nn.ReLU)
    >>> sites(model)
    {'1': MixFeat(sigma=0.2)}
    """
    resolved_method = resolve_method(method, sigma, alpha)
    _check_method(resolved_method, batch_dim)
    _guard.update_sites(model)
    selected = _select_default_modules(model, resolved_method) if where is None else select_modules(model, where)
    intermediates: list[list[nn.Module]]
    if resolved_method.noise in (NCMN1, NCMN2):
        groups, intermediates = _select_sequences(model, selected, resolved_method, is_explicit=where is not None)
    else:
        member_index = 0 if resolved_method.noise is MultiplicativeNoise else -1
        hosts = dict.fromkeys(_resolve_host(model, name, module, member_index) for name, module in selected.items())
        groups = [[host] for host in hosts]
        intermediates = [[] for _ in groups]
    _check_no_existing_site(model, groups, resolved_method)
    if resolved_method.site is not GaussianNoise:
        _check_batch_axis(model, groups, batch_dim)
    layers = [
        _create_layer(resolved_method, group, batch_dim) for group in groups
    ]  # before any change, since any may raise

    placement = _get_placement(resolved_method)
    for group, layer in zip(groups, layers, strict=True):
        _attach.install_site(group, layer, placement)
    _guard.register_sites(model, groups, intermediates, placement)
    return model


def sites(model: nn.Module) -> dict[str, RandomLayer]:
    """List the layers that `attach` has added to a model.

    Args:
        model: Any module.

    Returns:
        Each layer, by the name of the module at which it acts. For NCMN-1 and -2 that is the last BatchNorm. A layer's
        `sigma` may be changed between steps.

    >>> list(sites(attach(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), method="ncmn1")))
    ['1']
    """
    _guard.update_sites(model)
    layers = {name: _attach.get_layer(module) for name, module in get_named_modules(model).items()}
    return {name: layer for name, layer in layers.items() if layer is not None}


def detach[Model: nn.Module](model: Model) -> Model:
    """Remove from a model, in place, everything that `attach` has added.

    Args:
        model: Any module. It keeps its current weights.

    Returns:
        `model`.

    >>> sites(detach(attach(nn.Conv2d(3, 8, 3))))
    {}
    """
    for module in list(model.modules()):
        _guard.remove_guard(module)
        _attach.remove_site(module)
    return model


def _get_placement(method: Method) -> _attach.Placement:
    if method.noise is None:
        return "after"
    return "before" if method.noise is MultiplicativeNoise else "within"


def _is_attachable(method: Method) -> bool:
    return method.mixup is None and (method.site is not None or method.noise is not None)


def _check_method(method: Method, batch_dim: int) -> None:
    if not _is_attachable(method):
        names = ", ".join(name for name, other in METHODS.items() if _is_attachable(other))
        raise ValueError(f"attach does not support {method.name}. It supports {names}.")
    if method.noise is not None and batch_dim != 0:
        raise ValueError(
            f"{method.name} needs the samples on axis 0 and the channels on axis 1, so batch_dim must be 0."
        )


def _select_default_modules(model: nn.Module, method: Method) -> NamedModules:
    layer_family = MixLayer if method.noise is None else MultiplicativeNoise
    attached = list(sites(model).values())
    for module in model.modules():
        if isinstance(module, layer_family) and module not in attached:
            raise ValueError(f"{type(model).__name__} has {type(module).__name__} already, and would mix twice")
    default_type, type_name = (_BatchNorm, "BatchNorm") if method.noise is NCMN0 else (CONVOLUTIONS, "convolution")
    selected: NamedModules = {
        name: module for name, module in list_candidates(model).items() if isinstance(module, default_type)
    }
    if not selected:
        raise ValueError(f"{type(model).__name__} has no {type_name} module. Select other modules with `where`.")
    if method.noise in (None, MultiplicativeNoise):
        classifiers = find_classifiers(model)
        return {name: module for name, module in selected.items() if module not in classifiers} or selected
    return selected


def _resolve_host(model: nn.Module, name: str, module: nn.Module, member_index: int) -> nn.Module:
    """Resolve a Sequential to its member at `member_index`, since a container would treat the layer as a member."""
    while isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward and len(module):
        module = module[member_index]
        if sum(other is module for _, other in model.named_modules(remove_duplicate=False)) > 1:
            raise ValueError(f"The site at {name!r} resolves to a {type(module).__name__} that is also used elsewhere.")
    if isinstance(module, _CONTAINERS):
        raise ValueError(
            f"The site at {name!r} resolves to a {type(module).__name__}. Select modules inside that container."
        )
    return module


def _select_sequences(
    model: nn.Module, selected: NamedModules, method: Method, is_explicit: bool
) -> tuple[list[list[nn.Module]], list[list[nn.Module]]]:
    """Return the non-overlapping sequences that start at `selected` modules, and each one's intermediates.

    If the user selected the modules (`is_explicit`), each must be in a sequence.
    """
    all_sequences = find_sequences(model, 1 if method.noise is NCMN1 else 2, is_explicit)
    modules = get_named_modules(model)
    sequences, intermediates, used_names = [], [], set[str]()
    for first_name, (sequence, intermediate_names) in all_sequences.items():
        if first_name in selected and used_names.isdisjoint(sequence):
            sequences.append([modules[name] for name in sequence])
            intermediates.append([modules[name] for name in intermediate_names])
            used_names.update(sequence)
    unmatched_names = [name for name in selected if name not in used_names]
    if not sequences or (is_explicit and unmatched_names):
        pattern = "conv-BN" if method.noise is NCMN1 else "conv-BN-ReLU-conv-BN"
        raise ValueError(
            f"{method.name} needs a {pattern} in which each layer feeds only the next, "
            f"and tracing {type(model).__name__} shows none at {', '.join(map(repr, unmatched_names[:8]))}. "
            "Choose others with `where`, or wrap the layers yourself."
        )
    return sequences, intermediates


def _check_no_existing_site(model: nn.Module, groups: list[list[nn.Module]], method: Method) -> None:
    names = {module: name for name, module in get_named_modules(model).items()}
    wrapped = {descendant for module in names if isinstance(module, RandomLayer) for descendant in module.modules()}
    for module in (module for group in groups for module in group):
        if module in wrapped:
            raise ValueError(f"{names[module]!r} is inside an NCMN layer, and cannot take {method.name} as well.")
        if hasattr(module, "mixfeat") or _attach.find_ncmn_host(module) is not None:
            raise ValueError(f"{names[module]!r} has a site (`mixfeat`) already, and would mix twice.")
    if method.noise in (NCMN0, NCMN1, NCMN2):
        for *_, bn in groups:
            if "forward" in vars(bn):
                raise ValueError(f"NCMN cannot be attached to {names[bn]!r}, whose forward has been replaced.")


def _check_batch_axis(model: nn.Module, groups: list[list[nn.Module]], batch_dim: int) -> None:
    """Raise if `batch_dim` contradicts the batch axis of a stock layer, which would mix along time or channels."""
    selected = {group[0] for group in groups}
    for name, module in get_named_modules(model).items():
        axes = _get_batch_axes(module)
        if axes and batch_dim not in axes and not selected.isdisjoint(module.modules()):
            raise ValueError(
                f"{type(module).__name__} {name!r} has its batch on axis {axes[0]}, but batch_dim is {batch_dim}. "
                f"Pass batch_dim={axes[0]}; modules with different axes need an attach each."
            )


def _get_batch_axes(module: nn.Module) -> tuple[int, ...]:
    """Return the batch axis as a positive and a negative index, or () if the module does not define one."""
    if isinstance(module, CONVOLUTIONS):
        return 0, -2 - len(module.kernel_size)
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention | nn.Transformer | _TRANSFORMERS):
        batch_first = next(
            descendant.batch_first for descendant in module.modules() if hasattr(descendant, "batch_first")
        )
        return (0, -3) if batch_first else (1, -2)
    return ()


def _create_layer(method: Method, group: list[nn.Module], batch_dim: int) -> RandomLayer:
    strength = method.alpha if method.sigma is None else method.sigma
    layer_type: Any = method.site or method.noise
    layer = layer_type(*group, strength) if method.noise in (NCMN0, NCMN1, NCMN2) else layer_type(strength)
    if isinstance(layer, MixLayer):
        layer.batch_dim = batch_dim
    return layer
