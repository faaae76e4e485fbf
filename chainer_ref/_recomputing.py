"""Supports `F.forget` and rejects `static_graph`. Both repeat a forward pass without restoring the generator."""

import inspect
from collections import deque
from collections.abc import Callable

import chainer
from chainer.functions.util.forget import Forget


def replay_on_recompute[Draws](draw: Callable[[], Draws]) -> Draws:
    """Call `draw`, unless `F.forget` is recomputing: then return what the same call gave in its forward pass."""
    if getattr(chainer.config, "schedule_func", None) is not None:  # the setting exists from v5
        raise RuntimeError("static_graph would repeat the first step's draws at every step. Train without it.")
    forward_nodes, recomputing_node = _find_active_forget_nodes()
    if recomputing_node is None:
        draws = draw()
    else:
        saved_draws = _get_saved_draws(recomputing_node)
        if not saved_draws:
            raise RuntimeError(
                "F.forget ran its forward pass with chainer.config.train off, and its backward with it on."
            )
        draws = saved_draws[0]
        saved_draws.rotate(-1)  # after a whole pass they are in order again, for another backward
    for node in forward_nodes:
        _get_saved_draws(node).append(draws)
    return draws


def is_inside_forget() -> bool:
    """Return whether the caller runs in the forward pass of an `F.forget`, or in its recomputation."""
    return _find_active_forget_nodes() != ([], None)


def _get_saved_draws(node: Forget) -> deque:
    """Return the draws of `node`. They are stored on the node, so that they live as long as the graph."""
    return vars(node).setdefault("saved_draws", deque())


def _find_active_forget_nodes() -> tuple[list[Forget], Forget | None]:
    """Return the nodes in their forward pass, from the innermost up to the first that is recomputing, and that node.

    Chainer exposes neither to a layer, so they are read from the call stack.
    """
    forward_nodes: list[Forget] = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is Forget.backward.__code__:
            return forward_nodes, frame.f_locals["self"]
        if frame.f_code is Forget.forward.__code__:
            forward_nodes.append(frame.f_locals["self"])
        frame = frame.f_back
    return forward_nodes, None
