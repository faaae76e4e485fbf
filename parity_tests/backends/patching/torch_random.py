"""Replacements for PyTorch's random functions, which return the numbers of a `DrawStream`."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from parity_tests.backends.patching.arguments import bind_arguments
from parity_tests.backends.patching.draws import DrawStream

_DROPOUTS = ("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d")
_SAMPLERS = (
    *("rand", "rand_like", "uniform_", "randn", "randn_like", "normal", "normal_"),
    *("bernoulli", "bernoulli_", "randperm"),
)


def inject_random_numbers(function: Any, name: str, args: Any, kwargs: Any, draws: DrawStream) -> Callable[..., Any]:
    """Return `function` itself or, if this call of it is random, an equivalent that takes its numbers from `draws`."""
    if name in _DROPOUTS:
        return _replace_dropout(function, name, args, kwargs, draws)
    if name in _FUNCTIONS_WITH_INTERNAL_DROPOUT:
        return functools.partial(_FUNCTIONS_WITH_INTERNAL_DROPOUT[name], function, draws)
    if name in _SAMPLERS:
        return functools.partial(_run_sampler, function, name, draws)
    return function


def _replace_dropout(function: Any, name: str, args: Any, kwargs: Any, draws: DrawStream) -> Callable[..., Any]:
    training, in_place = kwargs.get("train", True), name == "dropout_"
    arguments = bind_arguments(args, kwargs, input=None, p=0.5, training=training, inplace=in_place)
    if not arguments["training"] or arguments["p"] == 0:
        return function
    x, drops_channels = arguments["input"], name.endswith("d")
    shape = (*x.shape[:2], *(1,) * (x.ndim - 2)) if drops_channels else tuple(x.shape)
    mask = _draw_mask(x, shape, arguments["p"], draws)
    return lambda input, *_, **__: input.mul_(mask) if arguments["inplace"] else input * mask


def _run_sampler(function: Any, name: str, draws: DrawStream, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    result = function(*args, **kwargs)  # determines the shape, dtype and device
    sample = torch.rand((), generator=kwargs.get("generator"), dtype=torch.float64, device=result.device)
    draws.generator_samples.append(float(sample))
    values = torch.from_numpy(np.asarray(_draw_values(name, args, kwargs, tuple(result.shape), draws)))
    if name.endswith("_") or "out" in kwargs or result.dtype != torch.float32:
        return result.copy_(values)
    return values.to(result.device)


def _draw_values(name: str, args: Any, kwargs: Any, shape: tuple[int, ...], draws: DrawStream) -> np.ndarray:
    def bind_as_arrays(positional: Any, **defaults: Any) -> list[Any]:
        values = bind_arguments(positional, kwargs, **defaults).values()
        return [x.numpy(force=True) if torch.is_tensor(x) else x for x in values]

    if name == "randperm":
        return draws.draw_permutation(shape[0])
    if name.startswith("bernoulli"):
        (p,) = bind_as_arrays(args[1:], p=args[0] if name == "bernoulli" and args else kwargs.get("input", 0.5))
        return draws.draw_bernoulli(shape, 1 - p)
    if name == "uniform_":
        low, high = bind_as_arrays(args[1:], **{"from": 0.0, "to": 1.0})
        return low + (high - low) * draws.draw_uniform(shape)
    if name.startswith("normal"):
        mean, std = bind_as_arrays(args[1:] if name == "normal_" else args, mean=0.0, std=1.0)
        return mean + std * draws.draw_normal(shape)
    return draws.draw_normal(shape) if name.startswith("randn") else draws.draw_uniform(shape)


def _draw_mask(x: torch.Tensor, shape: tuple[int, ...], rate: float, draws: DrawStream) -> torch.Tensor:
    draws.generator_samples.append(float(torch.rand((), dtype=torch.float64)))
    return torch.from_numpy(draws.draw_dropout_mask(shape, rate, lambda: x.numpy(force=True))).to(x.device)


def _apply_dropout(draws: DrawStream, x: torch.Tensor, p: float) -> torch.Tensor:
    return x * _draw_mask(x, tuple(x.shape), p, draws)


def _run_stacked_rnn(function: Any, draws: DrawStream, x: torch.Tensor, *args: Any) -> Any:
    """Run one layer at a time. The dropout between layers is drawn for each time step, as Chainer draws it."""
    is_packed = torch.is_tensor(args[0]) and not args[0].is_floating_point()
    batch_sizes = args[:1] if is_packed else ()
    hx, weights, has_bias, layer_count, rate, train, bidirectional, *batch_first = args[len(batch_sizes) :]
    if not train or rate == 0 or layer_count == 1:
        return function(x, *args)
    weights_per_layer, time_axis = len(weights) // layer_count, int(any(batch_first))
    final_states = []
    for layer in range(layer_count):
        if layer:
            time_steps = x.split(batch_sizes[0].tolist() if is_packed else 1, time_axis)
            x = torch.cat([_apply_dropout(draws, step, rate) for step in time_steps], time_axis)
        state = hx.chunk(layer_count)[layer] if torch.is_tensor(hx) else [h.chunk(layer_count)[layer] for h in hx]
        layer_weights = weights[layer * weights_per_layer : (layer + 1) * weights_per_layer]
        x, *state = function(
            x, *batch_sizes, state, layer_weights, has_bias, 1, 0.0, train, bidirectional, *batch_first
        )
        final_states.append(state)
    return x, *map(torch.cat, zip(*final_states, strict=True))


def _run_attention(function: Any, draws: DrawStream, *args: Any, **kwargs: Any) -> torch.Tensor:
    """With an identity matrix as `value`, attention returns its weights, to which its dropout applies."""
    arguments = bind_arguments(
        args, kwargs, query=None, key=None, value=None, attn_mask=None, dropout_p=0.0, is_causal=False
    )
    if arguments["dropout_p"] == 0:
        return function(*args, **kwargs)
    value = arguments["value"]
    length = value.shape[-2]
    identity = torch.eye(length, dtype=value.dtype, device=value.device).expand(*value.shape[:-1], length)
    weights = function(**kwargs | arguments | {"value": identity, "dropout_p": 0.0})
    if kwargs.get("enable_gqa"):
        value = value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3)
    return _apply_dropout(draws, weights, arguments["dropout_p"]) @ value


def _run_multi_head_attention(function: Any, draws: DrawStream, *args: Any, **kwargs: Any) -> Any:
    """This function is written in Python, but a TorchFunctionMode does not see the calls that it makes."""
    attention = functools.partial(_run_attention, F.scaled_dot_product_attention, draws)
    dropout = functools.partial(_apply_dropout, draws)
    with mock.patch.multiple(F, dropout=dropout, scaled_dot_product_attention=attention):
        return function(*args, **kwargs)


_FUNCTIONS_WITH_INTERNAL_DROPOUT: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _run_stacked_rnn),
    "scaled_dot_product_attention": _run_attention,
    "multi_head_attention_forward": _run_multi_head_attention,
}
