"""Adapts the random functions of Keras's PyTorch backend, so that they take the same numbers as PyTorch's own."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
import torch
import torch.nn.functional as F
from keras.src.backend.torch import random as samplers

from parity_tests.backends.channels_last import Layout
from parity_tests.backends.patching.draws import DrawStream


@contextlib.contextmanager
def patch_keras_samplers(draws: DrawStream, get_layout: Callable[[tuple[int, ...]], Layout]) -> Iterator[None]:
    """`get_layout` gives the layout of the activation to which numbers of a given shape apply."""
    original_dropout, original_shuffle = samplers.dropout, samplers.shuffle

    def draw_in_canonical_order(draw: Callable[..., np.ndarray], shape: tuple[int, ...], *args: Any) -> np.ndarray:
        random.getrandbits(1)  # Keras uses no global generator, so Python's shows that numbers were drawn
        layout = get_layout(shape)
        return np.array(layout.to_native(draw(layout.get_canonical_shape(shape), *args)), order="C")

    def apply_dropout(inputs: Any, rate: float, noise_shape: Any = None, seed: Any = None) -> Any:
        """With a seed or a shape, the original would draw a Bernoulli mask with a float32 rate."""
        if rate in (0, 1):
            return original_dropout(inputs, rate)
        x = keras.ops.convert_to_tensor(inputs)
        if noise_shape is None:
            y = F.dropout(x, rate)
        else:
            y = x * F.dropout(x.new_ones(samplers._get_concrete_noise_shape(x, noise_shape)), rate)
        with torch._C.DisableTorchFunction():  # a fixed `seed` must show as a repeated sample
            generator = samplers.torch_seed_generator(seed)
            draws.generator_samples[-1] = float(torch.rand((), generator=generator, dtype=torch.float64))
        return y

    def shuffle_rows(x: Any, axis: int = 0, seed: Any = None) -> Any:
        """The original sorts uniforms."""
        if axis != 0:
            return original_shuffle(x, axis, seed)
        x = keras.ops.convert_to_tensor(x)
        random.getrandbits(1)
        return x[torch.randperm(len(x), generator=samplers.torch_seed_generator(seed))]

    replacements: dict[str, Any] = {
        name: functools.partial(draw_in_canonical_order, getattr(draws, name))
        for name in ("draw_uniform", "draw_normal")
    }
    with (
        mock.patch.multiple(draws, **replacements),
        mock.patch.multiple(samplers, dropout=apply_dropout, shuffle=shuffle_rows),
    ):
        yield
