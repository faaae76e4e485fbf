"""Section 5's network for two-dimensional toy data."""

from torch_port.layers import Layer, Linear, Sequential, Tanh
from torch_port.methods.mixfeat import MixFeat


def checkerboard_network(sigma: float | None = 0.2) -> Sequential:
    """Build three stacks of fc(20) → tanh → MixFeat → fc(2), named stack1 to stack3.

    Args:
        sigma: MixFeat's strength, or None for no MixFeat.

    Returns:
        The network, from points of shape (N, 2) to the logits of two classes.

    >>> checkerboard_network()(torch.ones(5, 2)).shape
    torch.Size([5, 2])
    """
    stacks: dict[str, Layer] = {}
    for stack_number in (1, 2, 3):
        site = {} if sigma is None else {"mixfeat": MixFeat(sigma)}
        layers = {"fc1": Linear(2, 20), "tanh": Tanh(), **site, "fc2": Linear(20, 2)}
        stacks[f"stack{stack_number}"] = Sequential(layers)
    return Sequential(stacks)
