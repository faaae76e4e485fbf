"""Tests whether two calls of a layer used the same random numbers, for all of their draws or for one variable."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from parity_tests.comparison.codes import Reason
from parity_tests.comparison.messages import Text
from parity_tests.comparison.significance import Finding


class CallDraws(NamedTuple):
    """The draws of one call.

    Attributes:
        values: Shape (variable_count, sample_count). Each row is i.i.d. in a correct port, and NaN where unobserved.
        partners: Each sample's partner, or -1 where it is unobserved. None if the method draws no permutation.
    """

    values: np.ndarray
    partners: np.ndarray | None = None


def check_repetition(groups: Sequence[Sequence[CallDraws]], cause: Text, rng: np.random.Generator) -> Finding:
    """Test every two calls of different groups for samples whose draws have equal ranks, or equal partners.

    For independent calls, each such count is at most the number of fixed points of a uniform permutation, which
    reaches k with probability at most 1/k!. Bonferroni's correction makes all counts one test.
    """
    match_counts = [
        count
        for first_group, second_group in itertools.combinations(groups, 2)
        for first, second in itertools.product(first_group, second_group)
        for count in _count_matches(first, second, rng)
    ]
    p_value = min(1.0, len(match_counts) * float(special.rgamma(max(match_counts) + 1)))
    return Finding(p_value, Reason.CALLS_SHARE_DRAWS(count=max(match_counts)), cause)


def _count_matches(first: CallDraws, second: CallDraws, rng: np.random.Generator) -> list[int]:
    def compute_ranks(values: np.ndarray) -> np.ndarray:
        return np.lexsort((rng.random(len(values)), values)).argsort()  # ties in index order would match

    counts = []
    for x, y in zip(first.values, second.values, strict=True):
        is_observed = ~np.isnan(x + y)
        counts.append(int((compute_ranks(x[is_observed]) == compute_ranks(y[is_observed])).sum()))
    if first.partners is not None:
        counts.append(int(((first.partners == second.partners) & (first.partners >= 0)).sum()))
    return counts
