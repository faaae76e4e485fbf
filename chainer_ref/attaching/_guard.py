"""Keeps attached layers effective when the model changes after `attach`.

A site is lost with its link. So each link that contains a site has a `SiteGuard`, which before each call moves the
layer to a link that has replaced the original one, or raises. It also tells NCMN-0 the mode of its parent.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import chainer
import chainer.links as L

from chainer_ref._where import CONVOLUTIONS, get_children
from chainer_ref._wrapping import check_batch_norm, check_repeatable
from chainer_ref.attaching import _attach
from chainer_ref.draws import RandomLayer

Path = tuple[str, ...]


@dataclass(frozen=True)
class Site:
    """Refers to its links by `key` and by path, because `Chain.copy` copies links one by one."""

    key: str
    layer: Any
    placement: _attach.Placement
    link_types: tuple[type, ...]
    paths: tuple[Path, ...]


class SiteGuard:
    """The sites below one link."""

    def __init__(self, sites: list[Site]) -> None:
        self.sites = sites

    @contextlib.contextmanager
    def wrap_call(self, owner: chainer.Link) -> Iterator[None]:
        self.update_sites(owner, at_inference=not chainer.config.train)
        modes = vars(_attach.parent_modes)
        outer_modes = dict(modes)
        modes.update({site.key: chainer.config.train for site in self.sites})
        try:
            yield
        finally:
            modes.clear()
            modes.update(outer_modes)

    def update_sites(self, owner: chainer.Link, at_inference: bool = False) -> None:
        """Follow links that were moved or replaced. At inference, do so only for the layers that act there."""
        if at_inference and not any(map(_is_active_at_inference, self.sites)):
            return
        index = _LinkIndex(owner)
        sites = [
            site if at_inference and not _is_active_at_inference(site) else _update_site(owner, index, site)
            for site in self.sites
            if not getattr(site.layer, "_is_detached", False)
        ]
        if sites != self.sites:
            self.sites = sites

    def copy_for(self, owner: chainer.Link) -> "SiteGuard":
        """Return the guard of `owner`, a copy of this guard's link that has its own layers."""
        members = _LinkIndex(owner).members
        hosts = [members.get((site.key, -1)) for site in self.sites]
        return SiteGuard(
            [
                site if host is None else replace(site, layer=host[1].mixfeat)
                for site, host in zip(self.sites, hosts, strict=True)
            ]
        )


class _LinkIndex:
    """The links below `owner` by path, and those that belong to a site by (site key, index in the site)."""

    def __init__(self, owner: chainer.Link) -> None:
        self.links = dict(_walk_links((), owner))
        self.members: dict[tuple[str, int], tuple[Path, chainer.Link]] = {}
        for path, link in self.links.items():
            if position := _attach.get_site_position(link):
                self.members.setdefault(position, (path, link))


def register_sites(model: chainer.Link, groups: dict[str, list[chainer.Link]], placement: _attach.Placement) -> None:
    """Register each group of links, by its site key, with the guard of each link that contains the whole group."""
    index = _LinkIndex(model)
    paths_by_link = {link: path for path, link in reversed(index.links.items())}
    for key, links in groups.items():
        paths = [paths_by_link[link] for link in links]
        link_types = tuple(map(_attach.get_original_type, links))
        for depth in range(len(paths[-1])):
            owner_path = paths[-1][:depth]
            if all(path[:depth] == owner_path for path in paths):
                owner = index.links[owner_path]
                site = Site(key, links[-1].mixfeat, placement, link_types, tuple(path[depth:] for path in paths))
                guard = _attach.get_guard(owner)
                _attach.install_guard(owner, SiteGuard([*(guard.sites if guard else []), site]))


def update_sites(model: chainer.Link) -> None:
    """Apply the updates that the next call of `model` in training mode would."""
    for link in list(model.links()):
        if guard := _attach.get_guard(link):
            guard.update_sites(link)


def mark_detached(link: chainer.Link) -> None:
    """Tell the guards above `link` that its layer is removed on purpose, so that they do not install it again."""
    if (layer := _attach.get_layer(link)) is not None:
        layer._is_detached = True


def _walk_links(path: Path, link: chainer.Link) -> Iterator[tuple[Path, chainer.Link]]:
    """In a Sequential, a path has the index of the layer: the names of its links change when one is replaced."""
    yield path, link
    if isinstance(link, chainer.Sequential):
        members = {str(index): layer for index, layer in enumerate(link) if isinstance(layer, chainer.Link)}
    else:
        members = get_children(link)
    for name, child in members.items():
        if isinstance(child, chainer.Link):
            yield from _walk_links((*path, name), child)


def _is_active_at_inference(site: Site) -> bool:
    return site.placement != "within" and getattr(type(site.layer), "infer", None) is not RandomLayer.infer


def _update_site(owner: chainer.Link, index: _LinkIndex, site: Site) -> Site:
    positions = [*range(len(site.paths) - 1), -1]
    paths, links = [], []
    try:
        for position in positions:
            path, link = _find_member(index, site, position)
            paths.append(path)
            links.append(link)
    except ValueError as error:
        raise ValueError(
            f"{type(site.layer).__name__} at {'.'.join(site.paths[-1])!r} of {type(owner).__name__} cannot be applied, "
            f"because the model changed after attach: {error} Call detach, then attach again."
        ) from None
    layer = _attach.get_layer(links[-1])
    layer = site.layer if layer is None else layer
    if any(_attach.get_site_position(link) is None for link in links):
        _attach.install_site(links, layer, site.placement, site.key)
    return replace(site, layer=layer, paths=tuple(paths))


def _find_member(index: _LinkIndex, site: Site, position: int) -> tuple[Path, chainer.Link]:
    """Return the link at `position` of `site`, wherever it is now, or else the link that has replaced it."""
    path, original_type = site.paths[position], site.link_types[position]
    link = index.links.get(path)
    if link is not None and _attach.get_site_position(link) == (site.key, position):
        return path, link
    if (site.key, position) in index.members:
        return index.members[site.key, position]
    name = ".".join(path)
    if link is None or _attach.get_site_position(link) is not None:  # a deletion has shifted another site's link here
        raise ValueError(f"the {original_type.__name__} {name!r} was removed.")
    families = (CONVOLUTIONS, L.BatchNormalization, L.Linear)
    family = next((family for family in families if issubclass(original_type, family)), original_type)
    if not isinstance(link, family):
        raise ValueError(f"the {original_type.__name__} {name!r} was replaced by {type(link).__name__}.")
    if site.placement == "within" and position == -1:
        check_batch_norm(link)
    elif site.placement == "within" and family is not L.BatchNormalization:
        check_repeatable(link)
    return path, link
