"""A counter-based generator of float32 pairs, so that threads and SIMD lanes can generate them in any order.

The bits are those of SplitMix64 (Steele, Lea and Flood, 2014). The transforms use only basic arithmetic, which LLVM
vectorises; a call to the C library's log or sin would prevent that.
"""

import math

import numpy as np

from cifar_runs.fused.kernels.vectors import jit_subroutine

_UNIFORM_SPACING = np.float32(2.0**-24)
_ONE, _TWO, _HALF = np.float32(1), np.float32(2), np.float32(0.5)
_SQRT_HALF_BITS = np.float32(math.sqrt(0.5)).view(np.int32)
# Taylor coefficients in x², highest order first: of sin x / x, of cos x, and of log((1 + x) / (1 - x)) / x.
_SIN_COEFFICIENTS = tuple(np.float32((-1) ** k / math.factorial(2 * k + 1)) for k in range(6, -1, -1))
_COS_COEFFICIENTS = tuple(np.float32((-1) ** k / math.factorial(2 * k)) for k in range(6, -1, -1))
_LOG_COEFFICIENTS = tuple(np.float32(2 / (2 * k + 1)) for k in range(6, -1, -1))


@jit_subroutine
def generate_bits(seed: np.uint64, counter: int) -> np.uint64:
    z = seed + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@jit_subroutine
def to_uniform_pair(z: np.uint64) -> tuple[np.float32, np.float32]:
    """Return two uniforms on [0, 1), from the top 24 bits of each 32-bit half of `z`."""
    high, low = np.int32(z >> np.uint64(40)), np.int32(np.uint32(z) >> np.uint32(8))
    return np.float32(high) * _UNIFORM_SPACING, np.float32(low) * _UNIFORM_SPACING


@jit_subroutine
def to_normal_pair(z: np.uint64) -> tuple[np.float32, np.float32]:
    """Return two standard normals by the Box-Muller transform. The angle spans π, and bit 0 of `z` sets the sign."""
    u, v = to_uniform_pair(z)
    radius, angle = np.sqrt(-_TWO * _compute_log(_ONE - u)), (v - _HALF) * np.float32(math.pi)
    radius = -radius if z & np.uint64(1) else radius
    return radius * _evaluate_series(_COS_COEFFICIENTS, angle), radius * angle * _evaluate_series(
        _SIN_COEFFICIENTS, angle
    )


@jit_subroutine
def _evaluate_series(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    """Evaluate a polynomial in x² by Horner's method."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * (x * x) + coefficient
    return total


@jit_subroutine
def _compute_log(x: np.float32) -> np.float32:
    """Return log x, by range reduction to x = 2ᵉ m with m between √½ and √2."""
    x_bits = np.float32(x).view(np.int32)
    exponent = np.int32(x_bits - _SQRT_HALF_BITS) >> 23
    m = np.int32(x_bits - (exponent << 23)).view(np.float32)
    s = (m - _ONE) / (m + _ONE)
    return np.float32(np.int32(exponent)) * np.float32(math.log(2)) + s * _evaluate_series(_LOG_COEFFICIENTS, s)
