"""Every model of the two papers, with any method that is defined for it."""

from chainer_ref.methods import Method, resolve_method
from chainer_ref.methods.ncmn import NCMN1, NCMN2
from chainer_ref.models.architecture import Architecture, parse_model
from chainer_ref.models.densenet import build_densenet
from chainer_ref.models.layer_factory import LayerFactory
from chainer_ref.models.network import Network
from chainer_ref.models.pyramidnet import build_pyramidnet
from chainer_ref.models.resnet import build_resnet

_BUILDERS = {
    "resnet": build_resnet,
    "resnet-b": build_resnet,
    "wrn": build_resnet,
    "cnn": build_resnet,
    "pyramidnet": build_pyramidnet,
    "densenet": build_densenet,
    "densenet-bc": build_densenet,
}
_MAX_CLASSES = 100_000


def build_model(
    name: str,
    classes: int = 10,
    method: str | Method = "mixfeat",
    *,
    sigma: float | None = None,
    alpha: float | None = None,
    location: int | None = None,
) -> Network:
    """Build one of the papers' networks, with a method in it.

    Args:
        name: One of `MODELS`, or the same at another depth or width.
        classes: The number of logits.
        method: A name in `METHODS`, or a `Method` of your own.
        sigma: The strength, overriding the method's default.
        alpha: Likewise, for a method that draws from Beta(α, α).
        location: Where the layers go in (1) BN (2) ReLU (3) Conv (4).

    Returns:
        The network, with newly initialised weights. An unsupported option raises ValueError.

    >>> build_model("resnet20", 10, "mixfeat", sigma=0.1)(np.ones((2, 3, 32, 32), "f")).shape
    (2, 10)
    """
    architecture = parse_model(name)
    base_method = resolve_method(method) if isinstance(method, str) else method
    resolved_method = base_method.with_options(sigma, alpha, location)
    check_combination(architecture, resolved_method)
    if not 1 <= classes <= _MAX_CLASSES:
        raise ValueError(f"classes must be from 1 to {_MAX_CLASSES}; got {classes}")
    return _BUILDERS[architecture.family](architecture, LayerFactory(resolved_method, architecture.paper), classes)


def check_combination(architecture: Architecture, method: Method) -> None:
    """Raise ValueError, with the reason, if a method is not defined for a model.

    Args:
        architecture: The model, from `parse_model`.
        method: The method, from `resolve_method`.

    >>> check_combination(parse_model("densenet40"), resolve_method("swapout"))
    Traceback (most recent call last):
    ValueError: swapout cannot be used on densenet40: it replaces the addition of a residual block, ...
    """
    if method.join is not None and architecture.family in ("densenet", "densenet-bc", "cnn"):
        reason = "it replaces the addition of a residual block, and this model has none"
    elif method.join is not None and method.branches < architecture.branches:
        reason = "it is defined for blocks of one branch, and this model's have two"
    elif method.noise in (NCMN1, NCMN2) and architecture.family not in ("resnet", "wrn", "cnn"):
        reason = "it is defined for blocks of two 3×3 convolutions, which this model lacks (ncmn0 works)"
    else:
        return
    raise ValueError(f"{method.name} cannot be used on {architecture.name}: {reason}.")
