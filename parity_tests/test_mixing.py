"""Eqs. 1 and 2: each mirror against the dense matrix and numerical gradients, and the two against each other."""

from dataclasses import replace

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from parity_tests.assertions import assert_agrees
from parity_tests.backends.base import Backend
from parity_tests.comparison.arrays import compare_arrays
from parity_tests.comparison.codes import Section
from parity_tests.methods.mixing_matrix import apply_matrix, build_mixing_matrix, compute_mixing_tolerance
from parity_tests.strategies import THREE_CYCLE, Batch, batches, make_settings

SECTION = Section.MIXING


def run_mixing(backend: Backend, function: str, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Return the output and the input's gradient of the mirror's `mix` or `mixfeat`."""
    draws = [backend.to_device(values) for values in (*batch.draws, batch.perm)]
    y, backward = backend.run_training(lambda x: getattr(backend.mirror, function)(x, *draws), [batch.x])
    return y, backward(batch.gy)[0]


def compute_tolerances(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Twice the rounding bound for terms of magnitude |r|: each mirror's sine and cosine may also be off by 2 ulp."""
    r, perm = batch.draws[0], batch.perm
    return 2 * compute_mixing_tolerance(r, r, perm, batch.x), 2 * compute_mixing_tolerance(
        r, r, perm, batch.gy, backward=True
    )


def assert_exact(backend: Backend, batch: Batch) -> None:
    y, gx = run_mixing(backend, "mix", batch)
    matrix = build_mixing_matrix(*batch.draws, batch.perm)
    assert_agrees(compare_arrays("the output", y, apply_matrix(matrix, batch.x)))
    assert_agrees(compare_arrays("the gradient", gx, apply_matrix(matrix.T, batch.gy)))


@make_settings(100)
@given(batch=batches(exact=True))
@example(batch=THREE_CYCLE)
def test_mix_is_the_dense_matrix_bit_for_bit(backend: Backend, batch: Batch) -> None:
    assert_exact(backend, batch)


def test_every_kernel_of_mix_is_exact(backend: Backend) -> None:
    """The port chooses its kernel by size and dtype. Above 32 MiB it works in blocks, of several samples or of one."""
    sizes = [(3, elements, dtype) for elements in (2**4, 2**17) for dtype in ("float64", "float32", "float16")]
    rng = np.random.default_rng(0)
    for n, elements, dtype in [*sizes, (5, 2**22, "float64"), (100, 2**22, "float64")]:
        x, gy = rng.integers(-8, 9, (2, n, elements // n + 1), np.int8).astype(dtype)
        a, b = rng.integers(1, 65, (2, n)) / 64
        assert_exact(backend, Batch(x, gy, (a, b), np.roll(np.arange(n), 1)))


@make_settings(20)
@given(data=st.data())
def test_mixfeat_is_the_dense_matrix(backend: Backend, dtype: str, data: st.DataObject) -> None:
    batch = data.draw(batches(dtype))
    r, theta = (values.astype(np.float64) for values in batch.draws)
    matrix = build_mixing_matrix(r * np.cos(theta), r * np.sin(theta), batch.perm)
    y, gx = run_mixing(backend, "mixfeat", batch)
    forward, backward = compute_tolerances(batch)
    assert_agrees(compare_arrays("the output", y, apply_matrix(matrix, batch.x), forward))
    assert_agrees(compare_arrays("the gradient", gx, apply_matrix(matrix.T, batch.gy), backward))


@make_settings(40)
@given(data=st.data())
def test_mixfeat_is_the_same_in_both(reference: Backend, port: Backend, dtype: str, data: st.DataObject) -> None:
    batch = data.draw(batches(dtype))
    (y, gx), (expected_y, expected_gx) = run_mixing(port, "mixfeat", batch), run_mixing(reference, "mixfeat", batch)
    forward, backward = compute_tolerances(batch)
    assert_agrees(compare_arrays("the output", y, expected_y, forward))
    assert_agrees(compare_arrays("the gradient", gx, expected_gx, backward))


@make_settings(15)
@given(batch=batches("float64", small=True))
@example(batch=THREE_CYCLE)
def test_mixfeat_has_its_numerical_gradient(backend: Backend, batch: Batch) -> None:
    """The layer is linear, so a difference from 0 has no truncation error: column j of its Jacobian is f(e_j)."""
    basis = np.eye(batch.x.size).reshape(-1, *batch.x.shape)
    at_zero = run_mixing(backend, "mixfeat", replace(batch, x=np.zeros_like(batch.x)))[0]
    slopes = [
        np.vdot(run_mixing(backend, "mixfeat", replace(batch, x=vector))[0] - at_zero, batch.gy) for vector in basis
    ]
    gx = run_mixing(backend, "mixfeat", batch)[1]
    assert_agrees(compare_arrays("the gradient", gx, np.reshape(slopes, gx.shape), compute_tolerances(batch)[1]))
