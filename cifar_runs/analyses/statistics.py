"""Means over seeds, and 95% intervals for their differences."""

import math
import statistics
from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np


class Mean(NamedTuple):
    value: float
    standard_error: float | None  # None for a single run
    n: int


class Difference(NamedTuple):
    """The difference of two means, with its 95% confidence interval."""

    value: float
    half_width: float | None  # of the 95% interval; None if a standard error is missing
    kind: Literal["paired", "Welch"]

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.half_width is None else (self.value - self.half_width, self.value + self.half_width)


def compute_mean(values: Collection[float]) -> Mean:
    n = len(values)
    return Mean(statistics.fmean(values), statistics.stdev(values) / math.sqrt(n) if n > 1 else None, n)


def compute_standard_error(table: np.ndarray) -> np.ndarray:
    """Return the standard error of the mean over axis 0, the seeds, or NaN for a single seed."""
    if len(table) < 2:
        return np.full(table.shape[1:], np.nan)
    return table.std(0, ddof=1) / np.sqrt(len(table))


def compute_welch_difference(first: Mean, second: Mean) -> Difference:
    """Return first − second with Welch's interval, for independent samples whose variances may differ."""
    value = first.value - second.value
    if first.standard_error is None or second.standard_error is None:
        return Difference(value, None, "Welch")
    first_variance, second_variance = first.standard_error**2, second.standard_error**2
    if first_variance + second_variance == 0:
        return Difference(value, 0.0, "Welch")
    degrees_of_freedom = (first_variance + second_variance) ** 2 / (
        first_variance**2 / (first.n - 1) + second_variance**2 / (second.n - 1)
    )
    return Difference(
        value, _compute_t_critical_value(degrees_of_freedom) * math.sqrt(first_variance + second_variance), "Welch"
    )


def compute_difference(first: dict[int, float], second: dict[int, float]) -> Difference:
    """Compare two results by seed. A seed fixes the weights, batches and label noise, so equal seeds are paired."""
    if first.keys() != second.keys():
        return compute_welch_difference(compute_mean(first.values()), compute_mean(second.values()))
    mean = compute_mean([first[seed] - second[seed] for seed in first])
    half_width = None if mean.standard_error is None else _compute_t_critical_value(mean.n - 1) * mean.standard_error
    return Difference(mean.value, half_width, "paired")


def _compute_t_critical_value(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # scipy.stats takes three times as long to import

    return float(stdtrit(degrees_of_freedom, 0.975))
