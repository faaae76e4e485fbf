"""Aligning one model's activation with the other's layout."""

import numpy as np
import pytest

from parity_tests.comparison.alignment import align_activation, find_exact_layout

LENGTHS = (2, 4, 3, 1)
LAYOUTS = {
    "batch-major": lambda x: x,
    "time-major": lambda x: x.swapaxes(0, 1),
    "channels first": lambda x: x.swapaxes(1, 2),
    "merged batch-major": lambda x: x.reshape(-1, x.shape[2]),
    "merged time-major": lambda x: x.swapaxes(0, 1).reshape(-1, x.shape[2]),
}


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def concatenate_sequences(x):
    return np.concatenate([sequence[:length] for sequence, length in zip(x, LENGTHS, strict=True)])


@pytest.mark.parametrize("shape", [(6, 4, 5), (4, 4, 4)])
@pytest.mark.parametrize("source_layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("target_layout", LAYOUTS.values(), ids=LAYOUTS)
def test_alignment_follows_values_that_are_equal_or_correlated(shape, source_layout, target_layout):
    x = sample_normal(*shape) + 2 * sample_normal(shape[2], seed=1)
    for target in (x, np.maximum(x, 0.3 * x), -2 * x):
        np.testing.assert_array_equal(align_activation(source_layout(x), target_layout(target)), target_layout(x))


def test_channels_last_image_is_aligned():
    x = sample_normal(3, 3, 3, 3)
    np.testing.assert_array_equal(align_activation(x, np.moveaxis(np.tanh(x), 1, 3)), np.moveaxis(x, 1, 3))


def test_unrelated_values_take_the_preceding_layout_or_none():
    x, y, unrelated = sample_normal(6, 4, 3), sample_normal(6, 4, 5, seed=1), sample_normal(4, 6, 5, seed=2)
    assert align_activation(y.reshape(24, 5), unrelated) is None
    known_layouts = []
    align_activation(x.reshape(24, 3), x.swapaxes(0, 1), known_layouts)
    np.testing.assert_array_equal(align_activation(y.reshape(24, 5), unrelated, known_layouts), y.swapaxes(0, 1))


@pytest.mark.parametrize("layout", ["batch-major", "time-major"])
def test_padded_rows_with_repeated_tokens_keep_their_positions(layout):
    arrange, known_layouts = LAYOUTS[layout], []
    is_valid = np.arange(4) < np.array(LENGTHS)[:, None]
    x = sample_normal(3, 5)[np.random.default_rng(0).integers(1, 3, (4, 4)) * is_valid]
    align_activation(concatenate_sequences(x), arrange(x), known_layouts)
    y = sample_normal(4, 4, 2)
    aligned = align_activation(concatenate_sequences(y), arrange(np.full(y.shape, 7.0)), known_layouts)
    np.testing.assert_array_equal(aligned, arrange(np.where(is_valid[..., None], y, 7)))


def test_permuted_features_and_cropped_sequences_are_no_layout():
    x = sample_normal(4, 6, 5)
    assert find_exact_layout(x.reshape(4, 30), x.swapaxes(1, 2).reshape(4, 30)) is None
    assert find_exact_layout(x, x[:, :-1]) is None
