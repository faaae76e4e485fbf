"""Installs an attached layer in a link's call and removes it again, without changing the names in saved files.

Chainer 4.4.0 has no hooks for links, so the link becomes an instance of a subclass of its own class. The layer is its
attribute `mixfeat`. No link refers to another, because `Chain.copy` copies them one by one. Pickled models refer to the
mixin classes, their attributes and `_new` by name.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import chainer
import chainer.functions as F
from chainer import Variable
from chainer.backends import cuda

from chainer_ref._recomputing import is_inside_forget
from chainer_ref.draws import RandomLayer

Placement = Literal["after", "before", "within"]

_NCMN_ROLES = {1: ("bn",), 2: ("conv", "bn"), 4: ("conv1", "bn1", "conv2", "bn2")}
_clean_passes = threading.local()  # by site key: the calls that the links of an attached NCMN have made so far
parent_modes = threading.local()  # by site key: `chainer.config.train` at the running call of the site's parent


def install_site(links: list[chainer.Link], layer: RandomLayer, placement: Placement, key: str) -> None:
    """Apply `layer` to the output of a link ("after"), to its first input ("before"), or as NCMN ("within").

    `key` identifies the site, also in copies of the links.
    """
    if placement != "within":
        _add_mixin(links[0], _After if placement == "after" else _Before, mixfeat=layer, _site_key=key)
        return
    roles = _NCMN_ROLES[len(links)]
    for role in roles:
        if hasattr(layer, role):
            delattr(layer, role)
    for role, link in zip(roles[:-1], links, strict=False):
        _add_mixin(link, _InCleanPass, mixfeat=None, _site_key=key, _ncmn=(key, role))
    _add_mixin(links[-1], _LastBatchNorm, mixfeat=layer, _site_key=key, _ncmn=(key, roles))


def get_layer(link: chainer.Link) -> RandomLayer | None:
    """Return the layer that is attached to `link`, or None."""
    return link.mixfeat if isinstance(link, _SiteLink) else None


def get_site_position(link: chainer.Link) -> tuple[str, int] | None:
    """Return the key of the site that `link` belongs to and its index among the site's links, with -1 for the last."""
    if "_site_key" not in vars(link):
        return None
    if not isinstance(link, _InCleanPass):
        return link._site_key, -1
    role = link._ncmn[1]
    return link._site_key, next(roles.index(role) for roles in _NCMN_ROLES.values() if role in roles[:-1])


def get_original_type(link: chainer.Link) -> type:
    return link._bases[1] if isinstance(link, _PatchedLink) else type(link)


def install_guard(link: chainer.Link, guard: Any) -> None:
    """Run each call of `link` inside `guard.wrap_call(link)`."""
    if not isinstance(link, _PatchedLink):
        _add_mixin(link, _PatchedLink)
    link._site_guard = guard


def get_guard(link: chainer.Link) -> Any:
    return vars(link).get("_site_guard")


def remove_site(link: Any) -> None:
    """Undo the changes of `install_site` and `install_guard` to `link`."""
    if isinstance(link, _SiteLink):
        for name in ("mixfeat", "_site_key", "_ncmn"):
            link.__dict__.pop(name, None)
    if isinstance(link, _PatchedLink):
        link.__class__ = get_original_type(link)
        link.__dict__.pop("_site_guard", None)


def _add_mixin(link: chainer.Link, mixin: type, **attributes: Any) -> None:
    link.__class__ = _create_subclass(mixin, get_original_type(link))
    vars(link).update(attributes)


@functools.cache
def _create_subclass(mixin: type, original_type: type) -> type:
    return type(original_type.__name__, (mixin, original_type), {"_bases": (mixin, original_type)})


def _new(mixin: type, original_type: type) -> Any:
    return object.__new__(_create_subclass(mixin, original_type))


class _PatchedLink(chainer.Link):
    """The mixin of a link that has a site, or that contains one and so has a guard."""

    _bases: tuple[type, type]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new, self._bases, vars(self)  # pickle cannot find the subclass by its name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        guard = get_guard(self)
        with contextlib.nullcontext() if guard is None else guard.wrap_call(self):
            return super().__call__(*args, **kwargs)

    def copy(self, mode: str = "share") -> chainer.Link:
        guard = get_guard(self)
        copied = super().copy(mode)
        if guard is not None:  # the copy has its own layers, and that of a Sequential is a plain Sequential
            install_guard(copied, guard.copy_for(copied))
        return copied


class _SiteLink(_PatchedLink):
    """The mixin of a link that has a site."""

    mixfeat: Any

    def copy(self, mode: str = "share") -> chainer.Link:
        copied = super().copy(mode)
        copied.mixfeat = copy.copy(self.mixfeat)
        return copied

    def links(self, skipself: bool = False) -> Iterator[chainer.Link]:
        yield from super().links(skipself)
        if self.mixfeat is not None:
            yield self.mixfeat

    def namedlinks(self, skipself: bool = False) -> Iterator[tuple[str, chainer.Link]]:
        yield from super().namedlinks(skipself)
        if self.mixfeat is not None:
            yield "/mixfeat", self.mixfeat


class _After(_SiteLink):
    def __call__(self, *args: Any, **kwargs: Any) -> Variable:
        y = super().__call__(*args, **kwargs)
        if not isinstance(y, Variable):
            raise ValueError(
                f"{type(self.mixfeat).__name__} at {type(self).__name__} needs a Variable, but got {type(y).__name__}. "
                "Choose another link with `where`."
            )
        return self.mixfeat(y)


class _Before(_SiteLink):
    def __call__(self, x: Variable, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self.mixfeat(x), *args, **kwargs)


class _Call(NamedTuple):
    link: chainer.Link
    x: Variable
    y: Variable
    train: bool

    def call_in_same_mode(self, x: Variable) -> Variable:
        """Call the link on `x` in the mode of this call, so that a frozen BatchNormalization stays frozen."""
        with chainer.using_config("train", self.train):
            return self.link(x)


class _InCleanPass(_SiteLink):
    """A link of NCMN-1 or -2 other than the last. It records its call for the noisy pass."""

    _ncmn: tuple[str, str]

    def __call__(self, x: Variable, **kwargs: Any) -> Variable:
        x = chainer.as_variable(x)
        y = super().__call__(x, **kwargs)
        key, role = self._ncmn
        vars(_clean_passes).setdefault(key, {})[role] = _Call(self, x, y, chainer.config.train)
        return y


class _LastBatchNorm(_SiteLink):
    """The model's own code runs the clean pass. This link, the sequence's last, adds the noisy pass."""

    _ncmn: tuple[str, tuple[str, ...]]

    def __call__(self, clean: Variable, finetune: bool = False) -> Variable:
        key, roles = self._ncmn
        calls = vars(_clean_passes).pop(key, {})
        if not self._should_add_noise(calls):
            return super().__call__(clean, finetune=finetune)
        if finetune:
            raise ValueError("Attached NCMN does not take finetune=True. Call detach first.")
        layer = copy.copy(self.mixfeat)
        vars(layer).update({role: call.link for role, call in calls.items()} | {roles[-1]: self})
        if len(roles) == 1:
            clean = chainer.as_variable(clean)
            return layer.perturb(clean, *layer.draw(clean))
        if not _are_consecutive([calls.get(role) for role in roles[:-1]], clean):
            sequence = "conv and BN" if len(roles) == 2 else "conv, BN, ReLU, conv and BN"
            raise ValueError(
                f"{type(layer).__name__} at {self.name!r} needs its {sequence} to run consecutively, and they do not. "
                "Choose other links with `where`, or wrap them yourself."
            )
        x = calls[roles[0]].x
        draws = layer.draw(x)
        vars(layer).update({role: call.call_in_same_mode for role, call in calls.items()})
        y = layer._add_noisy_pass(clean, x, *draws)
        del vars(_clean_passes)[key]  # the noisy pass has recorded its calls too
        return y

    def _should_add_noise(self, calls: dict[str, _Call]) -> bool:
        """Return the mode of the surrounding code, which may have switched `train` for this link alone."""
        key, roles = self._ncmn
        if len(roles) > 1:
            return calls[roles[0]].train if roles[0] in calls else chainer.config.train
        train = vars(parent_modes).get(key, chainer.config.train)
        if train != chainer.config.train and is_inside_forget():
            raise ValueError(
                f"NCMN0 at {self.name!r} cannot run under F.forget while chainer.config.train differs between the "
                "BatchNormalization and its parent: the recomputation could not restore the parent's mode."
            )
        return train


def _are_consecutive(calls: list[Any], last_input: Variable) -> bool:
    """Return whether each call fed the next, through a ReLU after `bn1`, and the last one gave `last_input`."""
    if any(call is None for call in calls) or calls[-1].y is not last_input:
        return False
    if len(calls) == 1:
        return True
    conv1, bn1, conv2 = calls
    # Without backpropagation there is no graph, so only the values can be checked.
    is_relu = conv2.x.creator is None or conv2.x.creator.label == "ReLU"
    xp = cuda.get_array_module(last_input)
    return bn1.x is conv1.y and is_relu and xp.array_equal(conv2.x.array, F.relu(bn1.y.array).array, equal_nan=True)
