"""Validates the links that NCMN wraps."""

import chainer
from chainer.links import BatchNormalization

from chainer_ref.draws import RandomLayer


def check_batch_norm(bn: BatchNormalization) -> BatchNormalization:
    """NCMN computes the steps of `bn` one by one, which is correct only if `bn` has the stock forward."""
    is_stock = isinstance(bn, BatchNormalization) and all(
        name not in vars(bn) and getattr(type(bn), name, None) is getattr(BatchNormalization, name, None)
        for name in ("__call__", "forward")
    )
    if not is_stock:
        raise ValueError(
            f"NCMN cannot wrap {type(bn).__name__}: it needs a link with the stock forward of BatchNormalization."
        )
    if bn.avg_mean is None:
        raise ValueError("NCMN cannot wrap a BatchNormalization that has no size yet. Give it one, or call it once.")
    return bn


def check_repeatable(layer: chainer.Link) -> chainer.Link:
    """NCMN-1 and -2 run `layer` twice, which is correct only if it is deterministic and stateless."""
    for link in layer.links():
        names = [name for name in getattr(link, "local_link_hooks", ()) if name == "SpectralNormalization"]  # from v6
        if isinstance(link, RandomLayer | BatchNormalization | chainer.links.SimplifiedDropconnect):
            names.append(type(link).__name__)
        if isinstance(link, chainer.Sequential) and any(
            getattr(member, "func", member) is chainer.functions.dropout for member in link
        ):
            names.append("dropout")
        if names:
            raise ValueError(
                f"NCMN cannot wrap a link with {names[0]}: it runs the link twice, and the two passes would differ."
            )
    return layer
