"""Mixing as one operator per pass, with the indices and weights of all sites and both passes computed ahead."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Gather(NamedTuple):
    """Each output sample as a weighted sum of input samples, in the arguments of `embedding_bag`."""

    indices: Tensor
    weights: Tensor
    offsets: Tensor  # the start of each sum's terms in `indices` and `weights`

    def compute_sums(self, x: Tensor) -> Tensor:
        """Return the sums for the feature maps `x`: contiguous if `x` is, and otherwise channels-last."""
        x = x.detach() if x.is_contiguous() else x.detach().contiguous(memory_format=torch.channels_last)
        rows = (x if x.is_contiguous() else x.permute(0, 2, 3, 1)).flatten(1)
        y = torch.embedding_bag(rows, self.indices, self.offsets, per_sample_weights=self.weights)[0]
        return y.as_strided_(x.shape, x.stride())  # autograd forbids ReLU(inplace=True) on a view made in a Function


def build_gathers(a: Tensor, b: Tensor, permutations: Tensor) -> list[tuple[Gather, Gather]]:
    """Return each site's forward and backward pass, from draws with one row per site and one column per sample."""
    batch_size = permutations.shape[1]
    identity = torch.arange(batch_size, device=permutations.device).expand_as(permutations)
    inverse = torch.empty_like(permutations).scatter_(1, permutations, identity)
    # Half precision would round 1 + a too coarsely, so there a sample enters its own sum twice.
    identity_weights = [1 + a] if a.itemsize >= 4 else [torch.ones_like(a), a]
    term_count = len(identity_weights) + 1
    offsets = torch.arange(0, term_count * batch_size, term_count, device=permutations.device)

    def build_pass(partners: Tensor, partner_weights: Tensor) -> list[Gather]:
        indices = torch.stack([*[identity] * len(identity_weights), partners], 2).flatten(1)
        weights = torch.stack([*identity_weights, partner_weights], 2).flatten(1)
        return [Gather(*site, offsets) for site in zip(indices.unbind(), weights.unbind(), strict=True)]

    return list(zip(build_pass(permutations, b), build_pass(inverse, b.gather(1, inverse)), strict=True))


def apply_gathers(x: Tensor, forward: Gather, backward: Gather) -> Tensor:
    """Return `forward` applied to `x`, with `backward` as its gradient."""
    return _GatherFunction.apply(x, forward, backward)


class _GatherFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Gather, backward: Gather) -> Tensor:
        ctx.gather = backward
        return forward.compute_sums(x)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gather.compute_sums(grad_y), None, None
