"""Selects the links of a model that match the `where` argument of `attach`."""

import re
from collections.abc import Callable, Iterable, Iterator
from types import UnionType

import chainer
import chainer.links as L

from chainer_ref.draws import RandomLayer

type Rule = type | UnionType | str | chainer.Link | Callable[[str, chainer.Link], bool]
type Where = Rule | Iterable[Rule]
type NamedLinks = dict[str, chainer.Link]

CONVOLUTIONS = (
    L.Convolution2D,
    L.ConvolutionND,
    L.Deconvolution2D,
    L.DeconvolutionND,
    L.DepthwiseConvolution2D,
    L.DilatedConvolution2D,
)


def get_children(link: chainer.Link) -> NamedLinks:
    """Return the children in order of definition, which `Chain.children` does not preserve."""
    if isinstance(link, chainer.Chain):
        return {name: child for name, child in vars(link).items() if name in link._children}
    children_by_name = {str(index): child for index, child in enumerate(link.children())}
    if isinstance(link, chainer.Sequential):  # the names of its links are not always in the order of its layers
        return {name: child for layer in link for name, child in children_by_name.items() if child is layer}
    return children_by_name


def get_named_links(model: chainer.Link) -> NamedLinks:
    """Return each link once, by its dotted name, in order of definition."""
    names: dict[chainer.Link, str] = {}
    for name, link in _walk_links("", model):
        names.setdefault(link, name)
    return {name: link for link, name in names.items()}


def list_candidates(model: chainer.Link) -> NamedLinks:
    """Return all links except random layers."""
    return {name: link for name, link in get_named_links(model).items() if not isinstance(link, RandomLayer)}


def select_links(model: chainer.Link, where: Where) -> NamedLinks:
    """Return the links that any rule of `where` matches, in model order. Each rule must match at least one."""
    is_single_rule = isinstance(where, str | chainer.Link) or not isinstance(where, Iterable)
    rules = [where] if is_single_rule else list(where)  # type: ignore[arg-type]
    if not rules:
        raise ValueError("where is empty")
    links, selected = list_candidates(model), set()
    for rule in rules:
        matched = {name for name, link in links.items() if _match_rule(rule, name, link)}
        if not matched:
            examples = ", ".join([name for name in links if name][:8])
            raise ValueError(f"where={rule!r} matches no link of {type(model).__name__}. It has {examples}, …")
        selected |= matched
    return {name: link for name, link in links.items() if name in selected}


def _walk_links(name: str, link: chainer.Link) -> Iterator[tuple[str, chainer.Link]]:
    yield name, link
    for child_name, child in get_children(link).items():
        yield from _walk_links(f"{name}.{child_name}" if name else child_name, child)


def _match_rule(rule: object, name: str, link: chainer.Link) -> bool:
    if isinstance(rule, type | UnionType):
        return isinstance(link, rule)
    if isinstance(rule, str):
        pattern = re.escape(rule).replace(r"\*\*", ".*").replace(r"\*", "[^.]*")
        return name != "" and re.fullmatch(pattern, name) is not None
    if isinstance(rule, chainer.Link):
        return link is rule
    if callable(rule):
        return bool(rule(name, link))
    raise TypeError(f"where takes types, name patterns, links or a function of (name, link), not {rule!r}")
