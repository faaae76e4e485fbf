"""Finds the sequences of links in a model to which NCMN-1 and NCMN-2 apply."""

import chainer
import chainer.links as L

from chainer_ref._where import CONVOLUTIONS, get_children, get_named_links

LayerNames = tuple[str, ...]  # the names of (conv, bn) or of (conv1, bn1, conv2, bn2)

_CONV_BN_TYPES = ((*CONVOLUTIONS, L.Linear), L.BatchNormalization)


def find_sequences(model: chainer.Link, conv_count: int, is_explicit: bool) -> dict[str, LayerNames]:
    """Return each conv, BN (`conv_count` = 1) or conv, BN, conv, BN (2) that is defined consecutively, by first name.

    Chainer has no graph without data, so each call checks that they also run consecutively. Unless the user selected
    the sequences (`is_explicit`), their links must share a parent: a block's last link seldom feeds the next block's
    first directly.
    """
    links = get_named_links(model)
    names = {link: name for name, link in links.items()}
    if is_explicit:
        link_lists = [[link for link in names if not get_children(link)]]
    else:
        link_lists = [list(get_children(parent).values()) for parent in names]
    link_types, sequences = _CONV_BN_TYPES * conv_count, {}
    for link_list in link_lists:
        link_list = [link for link in link_list if isinstance(link, _CONV_BN_TYPES) or list(link.params())]
        for start in range(len(link_list) - len(link_types) + 1):
            sequence = link_list[start : start + len(link_types)]
            if all(isinstance(link, link_type) for link, link_type in zip(sequence, link_types, strict=True)):
                sequences[names[sequence[0]]] = tuple(names[link] for link in sequence)
    return sequences
