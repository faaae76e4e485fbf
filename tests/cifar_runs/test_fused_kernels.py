"""Tests of the Numba kernels against PyTorch in float64. `test_fused_cache.py` reruns them with bounds checks."""

import numpy as np
import pytest
import torch
from fused_unit_cases import EPS, Case, assert_matches_pytorch, cases, make_inputs, make_strided, run_pytorch
from hypothesis import example, given, settings
from scipy import special, stats

from cifar_runs.fused.kernels import calls, winograd
from cifar_runs.fused.kernels.batchnorm import Norm
from cifar_runs.fused.kernels.maps import Mixing


@pytest.fixture(autouse=True, scope="module")
def restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


def run_kernels(case, arrays):
    torch.set_num_threads(case.thread_count)
    if "strided" in case.features:
        arrays = arrays | {
            name: make_strided(arrays[name]) for name in arrays.keys() & {"x", "dy", "residual", "dx_addend"}
        }
    x, norm = arrays["x"], None
    if "weight" in arrays:
        moments = arrays["running"].astype(float) if "running" in arrays else calls.compute_moments(x)
        norm = Norm(moments, arrays["weight"], arrays["bias"], EPS, "running" not in arrays)
    mixing = Mixing(arrays["a"], arrays["b"], arrays["perm"]) if "a" in arrays else None
    unit = calls.Unit(
        norm,
        arrays.get("noise"),
        "relu" in case.features,
        arrays.get("gain"),
        mixing,
        arrays.get("filters"),
        case.stride,
    )
    y, (mean, variance) = calls.forward(unit, x, arrays.get("residual"))
    gradients = calls.backward(unit, x, arrays["dy"], arrays.get("dx_addend"))._asdict()
    return {"y": y, "mean": mean, "variance": variance} | {k: v for k, v in gradients.items() if v is not None}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@settings(max_examples=150, deadline=None, derandomize=True)
@given(cases())
@example(Case())
@example(Case(shape=(5, 37, 37, 31), kernel_size=0, features=frozenset({"mixing"}), mean=100.0, seed=8))
@example(Case(shape=(1, 1, 1, 1), out_channels=1))
@example(Case(shape=(5, 32, 32, 16), out_channels=32, stride=2))
@example(Case(shape=(3, 37, 9, 70), out_channels=90, kernel_size=1))
@example(Case(shape=(7, 20, 20, 70), out_channels=90))
def test_unit_matches_pytorch(dtype, case):
    arrays = make_inputs(case, "float32")
    actual = run_kernels(
        case, {name: array if name == "perm" else array.astype(dtype) for name, array in arrays.items()}
    )
    growth = winograd.ROUNDING_GROWTH if (case.kernel_size, case.stride) == (3, 1) else 1
    assert_matches_pytorch(case, arrays, actual, dtype, growth)


def test_winograd_rounding_error_is_within_derived_bound():
    case = Case(shape=(4, 16, 16, 32), out_channels=32, features=frozenset())
    arrays = make_inputs(case, "float32")
    expected = run_pytorch(case, arrays, torch.float64)["y"]
    errors = (run_kernels(case, arrays)["y"] - expected).reshape(4, 4, 4, 4, 4, 32)
    worst_pixel_error = errors.std((0, 1, 3, 5)).max()
    # The RMS error of one rounding. Direct convolution, summed over 32 channels, would have about √32 times as much.
    rounding_error = np.finfo("float32").eps / 2 / np.sqrt(3) * expected.std()
    assert rounding_error < worst_pixel_error < winograd.ROUNDING_GROWTH * np.sqrt(32) * rounding_error


@pytest.mark.parametrize("shape", [(8, 32, 32, 5), (2, 224, 224, 3), (300, 1, 1, 20)])
@pytest.mark.parametrize("mean", [1e2, 1e4, -1e6])
def test_variance_is_accurate_with_large_mean(shape, mean):
    x = (mean + np.random.default_rng(0).normal(size=shape)).astype("float32")
    expected = x.mean((0, 1, 2), dtype=float), x.var((0, 1, 2), dtype=float)
    moments = calls.compute_moments(x)
    np.testing.assert_allclose(moments, expected, rtol=1e-5)
    unit = calls.Unit(Norm(moments, np.ones(shape[3], "float32"), np.zeros(shape[3], "float32"), 0.0, True))
    np.testing.assert_allclose(calls.forward(unit, x)[0], (x - expected[0]) / np.sqrt(expected[1]), rtol=0, atol=3e-5)


@pytest.mark.parametrize(("kernel_size", "stride"), [(0, 1), (1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize("nan_input", ["x", "dy"])
def test_nan_propagates_as_in_pytorch_and_does_not_affect_next_call(kernel_size, stride, nan_input):
    case = Case(shape=(4, 9, 9, 5), kernel_size=kernel_size, stride=stride, features=frozenset({"relu"}))
    arrays = make_inputs(case, "float32")
    clean_results = run_kernels(case, arrays)
    arrays_with_nan = arrays | {nan_input: arrays[nan_input].copy()}
    arrays_with_nan[nan_input][1, 2, 2] = np.nan
    actual = run_kernels(case, arrays_with_nan)
    expected = run_pytorch(case, arrays_with_nan, torch.float32)
    assert any(np.isnan(values).any() for values in actual.values())
    for name, values in actual.items():
        assert np.isnan(values)[np.isnan(expected[name])].all(), name
    assert not np.isnan(actual["y"][[0, 2, 3]]).any() and not np.isnan(actual["x"][[0, 2, 3]]).any()
    np.testing.assert_equal(run_kernels(case, arrays), clean_results)


X = np.zeros((3, 4, 4, 5), "float32")
ONES = np.ones(3, "float32")
FILTERS = np.zeros((2, 5, 3, 3), "float32")
PERMUTATION_ERROR = r"permutation of range\(3\)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: calls.forward(calls.Unit(), X.astype("float16")), "float32 or float64"),
        (lambda: calls.forward(calls.Unit(), X[:0]), "non-empty"),
        (lambda: calls.compute_moments(X[0]), r"\(N, H, W, C\)"),
        (lambda: calls.forward(calls.Unit(), X[..., ::2]), "contiguous channels"),
        (lambda: calls.forward(calls.Unit(), X, X[:2]), "residual must be"),
        (lambda: calls.forward(calls.Unit(filters=FILTERS), X, X), "residual must be"),
        (lambda: calls.forward(calls.Unit(filters=FILTERS[:, :4]), X), "with 5 input channels"),
        (lambda: calls.forward(calls.Unit(filters=FILTERS[..., :2]), X), "1×1 or 3×3"),
        (lambda: calls.forward(calls.Unit(filters=FILTERS.astype(float)), X), "filters must be float32"),
        (lambda: calls.forward(calls.Unit(filters=FILTERS, stride=0), X), "stride"),
        (lambda: calls.forward(calls.Unit(stride=2), X), "stride"),
        (lambda: calls.forward(calls.Unit(gain=X[:2, 0, 0].copy()), X), "gain must be"),
        (lambda: calls.forward(calls.Unit(noise=X[:, 0, 0]), X), "noise must be contiguous"),
        (lambda: calls.forward(calls.Unit(Norm(np.ones((2, 5)), ONES, ONES, EPS, True)), X), "weight must be"),
        (lambda: calls.forward(calls.Unit(mixing=Mixing(ONES, ONES, np.array([0, 1, 3]))), X), PERMUTATION_ERROR),
        (lambda: calls.forward(calls.Unit(mixing=Mixing(ONES, ONES, np.array([0, 1, -1]))), X), PERMUTATION_ERROR),
        (lambda: calls.forward(calls.Unit(mixing=Mixing(ONES, ONES, np.array([0, 1, 1]))), X), PERMUTATION_ERROR),
        (lambda: calls.forward(calls.Unit(mixing=Mixing(ONES[:2], ONES, np.arange(3))), X), "a must be"),
        (lambda: calls.backward(calls.Unit(filters=FILTERS), X, X), "dy must be"),
        (lambda: calls.backward(calls.Unit(), X, X, X[:, :3]), "dx_addend must be"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_random_numbers_match_splitmix64_and_box_muller():
    def iter_splitmix64(state):
        while True:
            state = (state + 0x9E3779B97F4A7C15) % 2**64
            z = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
            yield z ^ z >> 31

    words = np.fromiter(iter_splitmix64(1234567), np.uint64, 20_003)
    assert words[0] == 6457827717110365317  # the generator's published first output for this seed
    words = words[3:]
    u, v = (words >> 40) / 2**24, (words % 2**32 >> 8) / 2**24
    np.testing.assert_array_equal(calls.generate_random(1234567, 3, 40_000, normal=False), [*u, *v])
    point = np.where(words % 2, -1, 1) * np.sqrt(-2 * np.log1p(-u)) * np.exp(1j * np.pi * (v - 0.5))
    np.testing.assert_allclose(
        calls.generate_random(1234567, 3, 40_000, True), [*point.real, *point.imag], rtol=0, atol=2e-6
    )


@pytest.mark.parametrize("normal", [False, True])
def test_random_numbers_are_independent_and_correctly_distributed(normal):
    numbers = calls.generate_random(7, 0, 2**20 + 1, normal).astype(float)
    uniform = special.ndtr(numbers) if normal else numbers
    assert len(numbers) == 2**20 + 1 and stats.kstest(uniform, "uniform").pvalue > 1e-3
    for lag in (1, 16, 2**19 + 1):  # the last lag compares the two numbers of each pair
        counts = np.histogram2d(uniform[:-lag], uniform[lag:], 16, [[0, 1]] * 2)[0]
        assert stats.chisquare(counts.ravel()).pvalue > 1e-3
