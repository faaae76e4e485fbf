"""The NumPy evaluation of JAX code gives JAX's own values and gradients."""

import functools

import numpy as np
import pytest

pytest.importorskip("jax")

import jax
import jax.numpy as jnp
from jax import lax

from parity_tests.backends import jax_operations
from parity_tests.backends.jax_kernels import KERNELS
from parity_tests.backends.jax_keys import KEY_KERNELS
from parity_tests.backends.jax_tape import compute_leaf_gradients
from parity_tests.backends.patching.jax_trace import Observer, create_tracer, evaluate_with_numpy, to_numpy

FAST_COMPILATION = {"xla_backend_optimization_level": 0}
INDICES = np.array([[2, -1, 0], [7, 2, 1]])  # with a repeated, a negative and an out-of-range index


def apply_elementwise(x):
    positive, unit = abs(x) + 0.5, jnp.tanh(x) * 0.9
    rounded, integers = jnp.round(2 * x), lax.stop_gradient(9 * x).astype(int)
    unary = (lax.sin, lax.cos, lax.tan, lax.atan, lax.sinh, lax.cosh, lax.exp, lax.exp2, lax.expm1, lax.erf, lax.erfc)
    return [
        *(function(x) for function in (*unary, lax.logistic, lax.square, lax.neg, lax.sign, lax.floor, lax.ceil)),
        *(function(positive) for function in (lax.log, lax.log1p, lax.sqrt, lax.rsqrt, lax.cbrt)),
        *(function(unit) for function in (lax.asin, lax.acos, lax.erf_inv)),
        *(function(positive, x) for function in (lax.pow, lax.atan2, lax.rem, lax.div, lax.sub, lax.min)),
        *(function(rounded, 1.0) for function in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max)),
        *(function(integers, 3) for function in (lax.div, lax.rem, lax.shift_left, lax.shift_right_logical)),
        *(function(integers, 5) for function in (lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor)),
        ~integers,
        x**3 + x**-2,
        jnp.isfinite(1 / rounded),
        lax.clamp(-0.5, x, 0.5),
        lax.select_n(abs(integers) % 3, x, unit, positive),
        lax.polynomial(x, [1.0, 5.0, 2.0]),
        jnp.copy(x),
    ]


def apply_activations(x):
    functions = ("relu", "relu6", "elu", "selu", "silu", "softplus", "log_softmax", "softmax", "hard_swish", "mish")
    x = x.at[0, 0].set(0.0)
    return [getattr(jax.nn, name)(x) for name in functions] + [jax.nn.gelu(x), jax.nn.gelu(x, False)]


def apply_rearrangements(x):
    return [
        *jnp.split(x, [1, 3], 1),
        *jnp.unstack(x, axis=3),
        lax.reshape(x, (6, 20), (3, 1, 0, 2)),
        jnp.concatenate([x, x[:, ::-2]], 1),
        jnp.stack([x, 2 * x], 2),
        jnp.tile(x, (2, 1, 1, 2))[1, 1:, ::2],
        lax.pad(x, x[0, 0, 0, 0], [(0, 0, 0), (-1, 2, 1), (1, -2, 2), (-1, -1, 0)]),
        jnp.pad(x, 1, "reflect"),
        lax.dynamic_slice(x, (1, 9, 1, 0), (1, 2, 2, 3)),
        lax.dynamic_update_slice(x, 2 * x[:1, :2], (1, 4, 0, 0)),
        jnp.einsum("nhwc,ngwd->wdnhgc", x, x),
        jnp.einsum("nhwc,nhwd->dnc", x, x),
    ]


def apply_indexing(x):
    return [
        x[:, INDICES],
        jnp.take(x, INDICES, 2, mode="fill", fill_value=3.0),
        jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
        x[jnp.array([1, 0]), :, jnp.array([3, 3])],
        x.at[:, INDICES].add(x[:, :1, None]),
        x.at[:, INDICES].add(1.5 * x[:, :1, None], mode="clip"),
        x.at[1, jnp.array([0, 9, 3])].set(x[0, :3]),
        x.at[...].set(2 * x),
        jax.vmap(lambda sample, index: lax.dynamic_slice_in_dim(sample, index, 2))(x, jnp.array([1, 2])),
        jnp.sort(x, 2),
    ]


def apply_reductions(x):
    return [
        *(function(x, (1, 3)) for function in (jnp.sum, jnp.max, jnp.min, jnp.prod, jnp.var)),
        *(function(x > 1, 1) for function in (jnp.any, jnp.all)),
        *(function(x, 2) for function in (jnp.argmax, jnp.argmin, lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)),
        lax.cumsum(x, 1, reverse=True),
    ]


def apply_pooling(x):
    padding = [(0, 0), (1, 1), (0, 2), (0, 0)]
    has_ties = jax.nn.relu(x)
    return [
        lax.reduce_window(has_ties, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 1, 1), "SAME"),
        lax.reduce_window(x, jnp.inf, lax.min, (1, 2, 3, 2), (1, 1, 2, 1), padding),
        lax.reduce_window(x, 0.0, lax.add, (1, 2, 3, 1), (1, 2, 2, 1), padding, (1, 2, 1, 1), (1, 1, 2, 1)),
        jax.image.resize(x, (2, 7, 3, 3), "bilinear"),
    ]


def apply_convolutions(x):
    channels_last = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    kernel = x.reshape(2, 5, 3, 4)[:, :3]
    return [
        channels_last(x, kernel, (2, 1), "SAME"),
        channels_last(x, kernel, (1, 2), [(2, -1), (1, 3)], (2, 1), (1, 2)),
        channels_last(x, x.reshape(4, 5, 1, 6)[:2, :2], (2, 2), "VALID", feature_group_count=3),
        channels_last(x, kernel, (1, 1), "SAME", batch_group_count=2),
        lax.conv(x[..., 0], x.reshape(6, 5, 4)[..., :2], (1,), "VALID"),
        lax.conv_transpose(x, kernel, (2, 3), "SAME"),
    ]


def apply_control_flow(x):
    @jax.custom_vjp
    def scale_gradient(x, factor):
        return x, x * x

    scale_gradient.defvjp(lambda x, factor: ((x, x * x), (x, factor)), lambda saved, gys: (saved[1] * gys[0], None))

    @jax.checkpoint
    def apply_branches(x):
        count, _ = lax.while_loop(lambda carry: carry[0] < carry[1], lambda c: (c[0] + 1, c[1]), (0, x.argmax() % 5))
        return lax.cond(x.sum() > 0, jnp.sin, jax.nn.relu, x) * count

    return [
        *lax.scan(lambda carry, row: (jnp.tanh(carry + row), carry * row), x[0], x),
        *scale_gradient(x, 3.0),
        apply_branches(x),
        apply_branches(-x),
        jax.jit(jax.vmap(jax.nn.softplus))(x),
        jax.grad(lambda x: jnp.sin(x).prod(0).sum())(x),
        lax.lgamma(abs(x) + 1),  # it has no kernel
    ]


FUNCTIONS = (
    *(apply_elementwise, apply_activations, apply_rearrangements, apply_indexing, apply_reductions, apply_pooling),
    *(apply_convolutions, apply_control_flow),
)


def create_output_gradient(y):
    return np.random.default_rng(y.size).uniform(-1, 1, y.shape)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_numpy_evaluation_matches_jax_values_and_gradients(function):
    def evaluate_with_jax(x):
        def compute_loss(x):
            ys = function(x)
            return sum((y * create_output_gradient(y)).sum() for y in ys if y.dtype.kind == "f"), ys

        return jax.grad(compute_loss, has_aux=True)(x)

    x = np.random.default_rng(0).standard_normal((2, 5, 4, 3))
    with jax.enable_x64(True):
        expected_gradient, expected_outputs = jax.jit(evaluate_with_jax, compiler_options=FAST_COMPILATION)(x)
    tracer = create_tracer(x, needs_gradient=True)
    with evaluate_with_numpy(Observer()):
        outputs = function(tracer)
        gradients = compute_leaf_gradients((y.edge, create_output_gradient(y)) for y in outputs if y.edge)
    for index, (actual, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
        np.testing.assert_allclose(to_numpy(actual), expected, 1e-12, 1e-14, err_msg=f"output {index}", strict=True)
    np.testing.assert_allclose(gradients[tracer.edge], expected_gradient, 1e-10, 1e-12)


def draw_samples(seed):
    key = jax.random.fold_in(jax.random.key(seed), 7)
    keys = jax.random.split(key, (2, 3))
    return [
        jax.random.key_data(keys),
        *(jax.random.bits(keys[0, 1], (5,), dtype) for dtype in (jnp.uint8, jnp.uint32)),
        jax.vmap(lambda key: jax.random.uniform(key, (2,)))(keys[1]),
        jax.random.permutation(jax.random.PRNGKey(3), 9),
        jax.random.truncated_normal(key, -2, 2, (4, 2)),
    ]


def test_numpy_evaluation_without_observer_returns_jax_random_numbers():
    expected_samples = jax.jit(draw_samples, compiler_options=FAST_COMPILATION)(-5)
    with evaluate_with_numpy():
        samples = draw_samples(-5)
    for actual, expected in zip(samples, expected_samples, strict=True):
        assert not isinstance(actual, jax.core.Tracer)
        np.testing.assert_allclose(np.asarray(actual), expected, 1e-5 * (expected.dtype.kind == "f"), strict=True)


def test_kernels_are_all_compared_with_jax(monkeypatch):
    names, evaluate = set(), jax_operations.Operation.compute_outputs

    def record_name(operation, *values):
        names.add(operation.name)
        return evaluate(operation, *values)

    monkeypatch.setattr(jax_operations.Operation, "compute_outputs", record_name)
    jax_operations.get_operation.cache_clear()
    with evaluate_with_numpy(Observer()):
        draw_samples(0)
        for function in FUNCTIONS:
            outputs = function(create_tracer(np.random.default_rng(0).standard_normal((2, 5, 4, 3)), True))
            compute_leaf_gradients((y.edge, np.ones(y.shape)) for y in outputs if y.edge)
    jax_operations.get_operation.cache_clear()
    assert {*KERNELS, *KEY_KERNELS} - names == set()


def test_float32_cast_keeps_float64_values_and_reports_rounded_constants():
    x, observer = np.random.default_rng(0).standard_normal(4), Observer()
    with evaluate_with_numpy(observer):
        y = jnp.exp(create_tracer(x).astype(jnp.float32)) * 0.5
        assert (y.dtype, observer.used_float32) == (jnp.float32, False)
        np.testing.assert_array_equal(to_numpy(y), np.exp(x) * 0.5)
        y * 0.1
    assert observer.used_float32


def test_numpy_evaluation_restores_jax_settings_after_an_exception():
    checkpoint = jax.checkpoint
    with pytest.raises(ZeroDivisionError), evaluate_with_numpy(Observer()):
        _ = 1 / 0
    assert (jax.checkpoint, jax.config.jax_enable_x64, jax.config.jax_disable_jit) == (checkpoint, False, False)
    assert not isinstance(jax.device_put(np.ones(1)), jax.core.Tracer)
