"""Adds MixFeat, its variants and NCMN to a model that was written without them."""

import copy
import uuid
from typing import Any

import chainer
import chainer.links as L

from chainer_ref._classifier import find_classifiers
from chainer_ref._conv_bn import find_sequences
from chainer_ref._where import CONVOLUTIONS, NamedLinks, Where, get_named_links, list_candidates, select_links
from chainer_ref.attaching import _attach, _guard
from chainer_ref.draws import RandomLayer
from chainer_ref.methods import METHODS, Method, resolve_method
from chainer_ref.methods.ncmn import NCMN0, NCMN1, NCMN2, MultiplicativeNoise
from chainer_ref.mixing import MixLayer


def attach(
    model: chainer.Link,
    sigma: float | None = None,
    where: Where | None = None,
    batch_dim: int = 0,
    *,
    method: str = "mixfeat",
    alpha: float | None = None,
) -> chainer.Link:
    """Add MixFeat, one of its variants or NCMN to `model`, in place.

    The names in saved files stay as they are, and the noise is on only while `chainer.config.train` is.

    Args:
        model: Any link. If `attach` raises, it is unchanged.
        sigma: The noise strength. Defaults to the method's value, which is 0.2 for MixFeat.
        where: A link type, a name pattern, a link, a function of (name, link), or a list of those. In a
            pattern, `*` stays within one part of a dotted name and `**` crosses dots. By default each convolution
            except a classifier, or each BatchNorm for "ncmn0".
        batch_dim: The axis of the samples in those links' outputs: 1 for (time, batch, features).
        method: "mixfeat", "iid-mixfeat", "1d-mixfeat", "inner-mixfeat" and "gaussian" act on a link's output, and
            "mn" on its input. "ncmn0" acts in a BatchNorm. "ncmn1" and "ncmn2" act on the conv-BN or
            conv-BN-ReLU-conv-BN that starts at the link.
        alpha: The strength of "inner-mixfeat", which has no `sigma`.

    Returns:
        `model`.

    >>> list(sites(attach(chainer.Sequential(L.Linear(3, 8), L.Linear(8, 2)), where="0")))
    ['0']
    """
    resolved_method = resolve_method(method, sigma, alpha)
    _check_method(resolved_method, batch_dim)
    _guard.update_sites(model)
    selected = _select_default_links(model, resolved_method) if where is None else select_links(model, where)
    if resolved_method.noise in (NCMN1, NCMN2):
        groups = _select_sequences(model, selected, resolved_method, is_explicit=where is not None)
    else:
        member_index = 0 if resolved_method.noise is MultiplicativeNoise else -1
        hosts = dict.fromkeys(_resolve_host(model, name, link, member_index) for name, link in selected.items())
        groups = [[host] for host in hosts]
    _check_no_existing_site(model, groups, resolved_method)
    _check_batch_axis(model, groups, batch_dim)
    layers = [
        _create_layer(resolved_method, group, batch_dim) for group in groups
    ]  # before any change, since any may raise

    placement = _get_placement(resolved_method)
    groups_by_key = {uuid.uuid4().hex: group for group in groups}
    for (key, group), layer in zip(groups_by_key.items(), layers, strict=True):
        _attach.install_site(group, layer, placement, key)
    _guard.register_sites(model, groups_by_key, placement)
    return model


def sites(model: chainer.Link) -> dict[str, RandomLayer]:
    """List the layers that `attach` has added to a model.

    Args:
        model: Any link.

    Returns:
        Each layer, by the name of the link at which it acts. For NCMN-1 and -2 that is the last BatchNorm. A layer's
        `sigma` may be changed between steps.

    >>> list(sites(attach(chainer.Sequential(L.Convolution2D(3, 8, 3), L.BatchNormalization(8)), method="ncmn1")))
    ['1']
    """
    _guard.update_sites(model)
    layers = {name: _attach.get_layer(link) for name, link in get_named_links(model).items()}
    return {name: layer for name, layer in layers.items() if layer is not None}


def detach(model: chainer.Link) -> chainer.Link:
    """Remove from a model, in place, everything that `attach` has added.

    Args:
        model: Any link. It keeps its current weights.

    Returns:
        `model`.

    >>> sites(detach(attach(L.Convolution2D(3, 8, 3))))
    {}
    """
    for link in list(model.links()):
        _guard.mark_detached(link)
        _attach.remove_site(link)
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


def _select_default_links(model: chainer.Link, method: Method) -> NamedLinks:
    layer_family = MixLayer if method.noise is None else MultiplicativeNoise
    attached = list(sites(model).values())
    for link in model.links():
        if isinstance(link, layer_family) and link not in attached:
            raise ValueError(f"{type(model).__name__} has {type(link).__name__} already, and would mix twice")
    default_type, type_name = (
        (L.BatchNormalization, "BatchNorm") if method.noise is NCMN0 else (CONVOLUTIONS, "convolution")
    )
    selected = {name: link for name, link in list_candidates(model).items() if isinstance(link, default_type)}
    if not selected:
        raise ValueError(f"{type(model).__name__} has no {type_name} link. Select other links with `where`.")
    if method.noise in (None, MultiplicativeNoise):
        classifiers = find_classifiers(model)
        return {name: link for name, link in selected.items() if link not in classifiers} or selected
    return selected


def _resolve_host(model: chainer.Link, name: str, link: chainer.Link, member_index: int) -> chainer.Link:
    """Resolve a Sequential to its member at `member_index`, since a copy of one keeps only its members."""
    while isinstance(link, chainer.Sequential):
        if not len(link) or not isinstance(link[member_index], chainer.Link):
            raise ValueError(f"The site at {name!r} resolves to no link of that Sequential. Select links inside it.")
        link = link[member_index]
        if sum(other is link for other in model.links()) > 1:
            raise ValueError(f"The site at {name!r} resolves to a {type(link).__name__} that is also used elsewhere.")
    if _attach.get_original_type(link) in (chainer.Chain, chainer.ChainList):
        raise ValueError(
            f"The site at {name!r} resolves to a {type(link).__name__}. Select links inside that container."
        )
    return link


def _select_sequences(
    model: chainer.Link, selected: NamedLinks, method: Method, is_explicit: bool
) -> list[list[chainer.Link]]:
    """Return the non-overlapping sequences that start at `selected` links.

    If the user selected the links (`is_explicit`), each must be in a sequence.
    """
    all_sequences = find_sequences(model, 1 if method.noise is NCMN1 else 2, is_explicit)
    links = get_named_links(model)
    sequences, used_names = [], set[str]()
    for first_name, sequence in all_sequences.items():
        if first_name in selected and used_names.isdisjoint(sequence):
            sequences.append([links[name] for name in sequence])
            used_names.update(sequence)
    unmatched_names = [name for name in selected if name not in used_names]
    if not sequences or (is_explicit and unmatched_names):
        pattern = "conv-BN" if method.noise is NCMN1 else "conv-BN-ReLU-conv-BN"
        raise ValueError(
            f"{method.name} needs a {pattern} whose links are defined consecutively, and {type(model).__name__} "
            f"has none at {', '.join(map(repr, unmatched_names[:8]))}. "
            "Choose others with `where`, or wrap the layers yourself."
        )
    return sequences


def _check_no_existing_site(model: chainer.Link, groups: list[list[chainer.Link]], method: Method) -> None:
    names = {link: name for name, link in get_named_links(model).items()}
    wrapped = {descendant for link in names if isinstance(link, RandomLayer) for descendant in link.links()}
    for link in (link for group in groups for link in group):
        if link in wrapped:
            raise ValueError(f"{names[link]!r} is inside an NCMN layer, and cannot take {method.name} as well.")
        if hasattr(link, "mixfeat"):
            raise ValueError(f"{names[link]!r} has a site (`mixfeat`) already, and would mix twice.")


def _check_batch_axis(model: chainer.Link, groups: list[list[chainer.Link]], batch_dim: int) -> None:
    """Raise if `batch_dim` would mix a convolution's output along its channels or positions."""
    selected = {group[0] for group in groups}
    for name, link in get_named_links(model).items():
        if link in selected and isinstance(link, CONVOLUTIONS) and batch_dim != 0:
            raise ValueError(
                f"{type(link).__name__} {name!r} has its batch on axis 0, but batch_dim is {batch_dim}. "
                "Pass batch_dim=0; links with different axes need an attach each."
            )


def _create_layer(method: Method, group: list[chainer.Link], batch_dim: int) -> RandomLayer:
    strength = method.alpha if method.sigma is None else method.sigma
    layer_type: Any = method.site or method.noise
    # Copies, because a Chain renames the links that it is given.
    wrapped = [copy.copy(link) for link in group] if method.noise in (NCMN0, NCMN1, NCMN2) else []
    layer = layer_type(*wrapped, strength)
    if isinstance(layer, MixLayer):
        layer.batch_dim = batch_dim
    return layer
