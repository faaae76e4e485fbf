"""BatchNorm's per-channel arithmetic, in float64. The elementwise part is in `maps`."""

import math
from typing import Any, NamedTuple

from numba import float64

from cifar_runs.fused.kernels.vectors import jit_subroutine


class Norm(NamedTuple):
    """BatchNorm's parameters, and the statistics that it normalises with."""

    moments: Any  # (2, C) in float64: the mean and the biased variance
    weight: Any
    bias: Any
    eps: float
    uses_batch_statistics: bool  # `moments` are those of x, so x's gradient also flows through them


@jit_subroutine
def compute_affine(norm: Norm, affine: Any) -> None:
    """Express `norm` as (x - mean) * slope + offset, and write mean, slope and offset to the rows of `affine`."""
    for c in range(len(norm.weight)):
        mean = norm.moments[0, c]
        slope = norm.weight[c] / math.sqrt(norm.moments[1, c] + norm.eps)
        affine[0, c] = mean
        affine[1, c] = slope
        affine[2, c] = norm.bias[c] + (affine[0, c] - mean) * slope  # compensates for rounding the mean


@jit_subroutine
def pool_moments(sums: Any, pixel_count: int, moments: Any) -> None:
    """Compute the batch's `moments` from the per-image shifted `sums` that `maps.write_output` accumulates."""
    element_count = len(sums) * pixel_count
    for c in range(moments.shape[1]):
        total, squared_deviations = 0.0, 0.0
        for sample in range(len(sums)):
            total += sums[sample, 0, c] + pixel_count * float64(sums[sample, 2, c])
        mean = total / element_count
        for sample in range(len(sums)):
            pivot_offset = sums[sample, 2, c] - mean
            squared_deviations += sums[sample, 1, c] + pivot_offset * (
                2.0 * sums[sample, 0, c] + pixel_count * pivot_offset
            )
        moments[0, c] = mean
        moments[1, c] = 0.0 if squared_deviations < 0 else squared_deviations / element_count


@jit_subroutine
def backward(norm: Norm, noise: Any, sums: Any, pixel_count: int, d_norm: Any, affine: Any) -> None:
    """Reduce the per-image Σ dz and Σ dz (x - mean) that `maps.write_input_gradient` accumulates in `sums`.

    `d_norm` receives the gradients of the weight and the bias. `affine` must come from `compute_affine`. It is
    overwritten with the affine function of x that is the part of dx which flows through the batch statistics.
    """
    element_count = len(sums) * pixel_count
    for c in range(d_norm.shape[1]):
        mean_rounding = affine[0, c] - norm.moments[0, c]
        variance = norm.moments[1, c] + norm.eps
        dz_sum, centred_sum, noisy_centred_sum = 0.0, 0.0, 0.0
        for sample in range(len(sums)):
            term = sums[sample, 1, c] + mean_rounding * sums[sample, 0, c]
            dz_sum += sums[sample, 0, c]
            centred_sum += term
            noisy_centred_sum += term * noise[min(sample, len(noise) - 1), c]
        d_norm[0, c], d_norm[1, c] = noisy_centred_sum / math.sqrt(variance), dz_sum
        factor = -affine[1, c] / element_count
        affine[1, c] = factor * centred_sum / variance
        affine[2, c] = factor * dz_sum + mean_rounding * affine[1, c]
