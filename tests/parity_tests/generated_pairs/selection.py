"""Selects the kind of pair, and the mutation, that a seed stands for."""

import numpy as np

from .direct_run import measure_direct_error
from .model_rules import GeneratedPair
from .resizable_pairs import ResizablePair
from .sequence_pairs import SequencePair
from .training_pairs import TrainingPair

PROBABILITY_BY_CLASS = {GeneratedPair: 0.55, SequencePair: 0.2, TrainingPair: 0.15, ResizablePair: 0.1}
SPECIFIC_MUTATION_PROBABILITY = 0.6  # that a fault of layout, size or training is preferred to a fault of a layer


def select_pair_class(seed):
    return np.random.default_rng([seed, 1]).choice(list(PROBABILITY_BY_CLASS), p=list(PROBABILITY_BY_CLASS.values()))


def find_detectable_mutation(seed, pair_class=GeneratedPair):
    """The index of a mutation whose error exceeds 1e-4 and 1000 times the correct port's rounding error, or None."""
    correct, rng = pair_class(seed), np.random.default_rng(seed)
    threshold = max(1e-4, 1000 * measure_direct_error(correct))
    indices = rng.permutation(correct.mutation_point_count).tolist()
    if rng.random() < SPECIFIC_MUTATION_PROBABILITY:
        indices.sort(key=lambda index: not correct.mutation_points[index].is_specific)
    return next((index for index in indices if measure_direct_error(pair_class(seed, index)) > threshold), None)
