"""Reverse-mode differentiation of operations that were evaluated one by one."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

_creation_indices = itertools.count()


class TapeNode:
    """`backward` maps the outputs' gradients (None for an unused output) to the parents'. A leaf has no `backward`."""

    __slots__ = ("backward", "creation_index", "output_count", "parents")

    def __init__(
        self,
        parents: Sequence["TapeEdge"] = (),
        backward: Callable[[list[Any]], Sequence[Any]] | None = None,
        output_count: int = 1,
    ) -> None:
        self.parents, self.backward, self.output_count = parents, backward, output_count
        self.creation_index = next(_creation_indices)


class TapeEdge(NamedTuple):
    node: TapeNode
    output_index: int = 0


def compute_leaf_gradients(output_gradients: Iterable[tuple[TapeEdge, np.ndarray]]) -> dict[TapeEdge, np.ndarray]:
    """Return the gradient of each leaf that receives one."""
    pending: dict[TapeNode, list[Any]] = {}
    queue: list[tuple[int, TapeNode]] = []

    def add_gradients(pairs: Iterable[tuple[TapeEdge, Any]]) -> None:
        for (node, index), gradient in pairs:
            if gradient is None:
                continue
            if node not in pending:
                pending[node] = [None] * node.output_count
                heapq.heappush(queue, (-node.creation_index, node))
            sums = pending[node]
            sums[index] = gradient if sums[index] is None else sums[index] + gradient

    add_gradients(output_gradients)
    while queue:
        _, node = heapq.heappop(queue)
        if node.backward:
            add_gradients(zip(node.parents, node.backward(pending.pop(node)), strict=True))
    return {TapeEdge(leaf): np.asarray(gradient) for leaf, (gradient,) in pending.items()}
