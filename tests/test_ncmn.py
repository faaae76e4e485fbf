"""Tests NCMN and the optimisers against NumPy implementations of their definitions, and against unwrapped layers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

RNG = np.random.default_rng(0)
X, GY = RNG.standard_normal((2, 5, 3, 4, 4))
U1, U2 = RNG.uniform(0.4, 1.6, (2, 5, 3))
FILTERS = RNG.standard_normal((2, 3, 3, 1, 1))
SHIFTS, SCALES = RNG.standard_normal((2, 3)), RNG.uniform(0.5, 1.5, (2, 3))


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-12)


def broadcast_over_maps(u):
    return u[..., None, None]


def apply_conv(x, layer):
    return np.einsum("oi,nihw->nohw", FILTERS[layer, :, :, 0, 0], x)


def apply_standardization(z, eps=1e-5):
    return (z - broadcast_over_maps(z.mean((0, 2, 3)))) / broadcast_over_maps(np.sqrt(z.var((0, 2, 3)) + eps))


def apply_batch_norm(z, layer):
    return apply_standardization(z) + broadcast_over_maps(SHIFTS[layer])


def build_conv_and_bn(backend, layer, learned_scale=False):
    conv = backend.mirror.place(backend.mirror.Conv(3, 3, 1), "float64")
    bn = backend.mirror.place(
        (backend.mirror.BatchNorm if learned_scale else backend.mirror.ShiftOnlyBatchNorm)(3), "float64"
    )
    backend.mirror.set_state(conv, {"weight": FILTERS[layer]})
    scale = {"weight": SCALES[layer]} if learned_scale else {}
    backend.mirror.set_state(
        bn, {"bias": SHIFTS[layer], "running_mean": np.zeros(3), "running_var": np.ones(3), **scale}
    )
    return conv, bn


def run_and_check_gradients(backend, wrapper, build_layers, *noise):
    """Assert that the wrapper has the gradients of the unwrapped layers, and return its output and their states."""
    results = []
    for is_wrapped in (True, False):
        layers = build_layers()
        if is_wrapped:
            module = wrapper(*layers)
            backend.mirror.set_draws(module, {"": noise})
        else:
            order = [*layers[:2], backend.mirror.layers.ReLU(), *layers[2:]] if len(layers) == 4 else layers
            module = backend.mirror.layers.Sequential({f"layer{index}": layer for index, layer in enumerate(order)})
        y, backward = backend.run_training(module, [X])
        gradients = backward(GY) + [g for layer in layers for g in backend.mirror.get_gradients(layer).values()]
        results.append((y, gradients, [backend.mirror.get_state(layer) for layer in layers]))
    (y, gradients, states), (_, clean_gradients, _) = results
    for gradient, clean in zip(gradients, clean_gradients, strict=True):
        assert_close(gradient, clean)
    return y, states


def assert_statistics_updated_by(state, *batches):
    mean, variance = np.zeros(3), np.ones(3)
    for z in batches:
        mean, variance = 0.9 * mean + 0.1 * z.mean((0, 2, 3)), 0.9 * variance + 0.1 * z.var((0, 2, 3), ddof=1)
    assert_close([state["running_mean"], state["running_var"]], [mean, variance])


def test_multiplicative_noise_is_in_the_gradient(backend):
    layer = backend.mirror.MultiplicativeNoise()
    backend.mirror.set_draws(layer, {"": (U1,)})
    y, backward = backend.run_training(layer, [X])
    assert_close([y, backward(GY)[0]], [broadcast_over_maps(U1) * X, broadcast_over_maps(U1) * GY])


def test_ncmn0_scales_the_normalised_value_and_has_the_clean_gradient(backend):
    y, states = run_and_check_gradients(backend, backend.mirror.NCMN0, lambda: build_conv_and_bn(backend, 0)[1:], U1)
    assert_close(y, broadcast_over_maps(U1) * apply_standardization(X) + broadcast_over_maps(SHIFTS[0]))
    assert_statistics_updated_by(states[0], X)


def test_ncmn1_has_the_noisy_output_and_the_clean_gradient(backend):
    y, states = run_and_check_gradients(backend, backend.mirror.NCMN1, lambda: build_conv_and_bn(backend, 0), U1)
    noisy = apply_conv(broadcast_over_maps(U1) * X, 0)
    assert_close(y, apply_batch_norm(noisy, 0))
    assert_statistics_updated_by(states[1], noisy)


def test_ncmn2_has_the_noisy_output_and_the_clean_gradient(backend):
    y, states = run_and_check_gradients(
        backend, backend.mirror.NCMN2, lambda: build_conv_and_bn(backend, 0) + build_conv_and_bn(backend, 1), U1, U2
    )
    middle = apply_conv(broadcast_over_maps(U1) * X, 0)
    last = apply_conv(broadcast_over_maps(U2) * np.maximum(apply_batch_norm(middle, 0), 0), 1)
    assert_close(y, apply_batch_norm(last, 1))
    assert_statistics_updated_by(states[1], apply_conv(X, 0), middle)
    assert_statistics_updated_by(states[3], last)


def test_trainable_scale_is_applied_after_the_truncation_as_in_equation_8(backend):
    conv, bn = build_conv_and_bn(backend, 0, learned_scale=True)
    layer = backend.mirror.NCMN1(conv, bn)
    backend.mirror.set_draws(layer, {"": (U1,)})
    y, backward = backend.run_training(layer, [X])
    backward(GY)
    noisy = apply_standardization(apply_conv(broadcast_over_maps(U1) * X, 0), 2e-5)
    assert_close(y, broadcast_over_maps(SCALES[0]) * noisy + broadcast_over_maps(SHIFTS[0]))
    assert_close(backend.mirror.get_gradients(bn)["weight"], (GY * noisy).sum((0, 2, 3)))


@pytest.mark.parametrize(
    ("method", "uses_raw_input"), [("vanilla", False), ("ncmn0", False), ("ncmn1", True), ("ncmn2", True)]
)
def test_strided_projections_take_the_raw_input_only_under_ncmn1_and_ncmn2(backend, method, uses_raw_input):
    model = backend.mirror.build_model("wrn-10-2", 10, method)
    uses_activation = [getattr(stage, "0").shortcut_after_pre for stage in (model.stage1, model.stage2, model.stage3)]
    assert uses_activation == [True, not uses_raw_input, not uses_raw_input]


def test_batch_norm_has_the_defaults_of_chainer_4_4_0(backend):
    bn = backend.mirror.place(backend.mirror.BatchNorm(3), "float64")
    assert_close(backend.run_training(bn, [X])[0], apply_standardization(X, 2e-5))
    assert_close(backend.mirror.get_state(bn)["running_var"], 0.1 * X.var((0, 2, 3), ddof=1))


def test_weights_are_he_normal_by_fan_in(backend):
    conv = backend.mirror.Conv(50, 200, 3)
    backend.mirror.initialize(conv, np.random.default_rng(0))
    assert backend.mirror.get_state(conv)["weight"].std() == pytest.approx(np.sqrt(2 / 450), rel=0.01)


def run_optimizer_steps(backend, name, weight_decay, rates):
    """Return the state after a step at each rate, from weights (3, 4) and bias 2 with gradients (1, 0) and 1."""
    layer = backend.mirror.place(backend.mirror.Linear(2, 1), "float64")
    backend.mirror.set_state(layer, {"weight": np.array([[3.0, 4.0]]), "bias": np.array([2.0])})
    optimizer = backend.create_optimizer(name, layer, weight_decay)
    for lr in rates:
        backend.run_training(layer, [np.array([[1.0, 0.0]])])[1](np.ones((1, 1)))
        backend.run_optimizer_step(layer, optimizer, lr)
    return backend.mirror.get_state(layer, optimizer)


def test_nesterov_includes_the_learning_rate_in_the_velocity(backend):
    assert_close(run_optimizer_steps(backend, "NesterovAG", 0, [1])["bias"], 2 - 2.71)
    assert_close(run_optimizer_steps(backend, "NesterovAG", 0, [1, 0.1])["bias"], 2 - 2.71 - 0.81 * (0.9 + 0.1) - 0.19)
    assert_close(run_optimizer_steps(backend, "NesterovAG", 0.5, [1])["bias"], 2 - 2.71 * 2)


def test_nd_adam_projects_without_dividing_and_decays_only_vectors(backend):
    state = run_optimizer_steps(backend, "NDAdam", 0.5, [0.04])
    g = np.array([1.0, 0.0]) - 3 * np.array([3.0, 4.0])
    updated_weight = np.array([3.0, 4.0]) - 0.04 * 0.1 * g / (0.1 * np.linalg.norm(g) + 1e-8)
    assert_close(state["weight"][0], updated_weight / np.linalg.norm(updated_weight))
    assert_close(state["weight/v"], [[0.01 * 208]])
    assert_close([state["bias/m"], state["bias"]], [[0.2], [2 - 0.04 * 0.2 / (0.2 + 1e-8)]])
