"""Tests each method against values derived from its definition, to catch a mistake that both frameworks share."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

X = np.array([[1.0, 2.0], [10.0, 20.0], [100.0, 200.0]])
CYCLE = np.array([1, 2, 0])
GY = np.array([[1.0, 1.0], [2.0, 2.0], [4.0, 4.0]])


def run_with_draws(backend, layer, draws, inputs, gy=GY):
    backend.mirror.set_draws(layer, {"": draws})
    y, backward = backend.run_training(layer, inputs)
    return y, backward(gy)


def test_mixfeat_matches_equations_1_to_3(backend):
    r, theta = (
        backend.to_device(np.array([0.5, 0.25, -1.0])),
        backend.to_device(np.array([0, math.pi / 2, math.pi / 6])),
    )
    y, backward = backend.run_training(lambda x: backend.mirror.mixfeat(x, r, theta, backend.to_device(CYCLE)), [X])
    third_self_weight = 1 - math.sqrt(3) / 2
    assert_allclose(y[:, 0], [1.5, 10 + 25, 100 * third_self_weight - 0.5])
    assert_allclose(backward(GY)[0][:, 0], [1.5 - 0.5 * 4, 2, 4 * third_self_weight + 0.25 * 2])
    assert_array_equal(backend.run_inference(backend.mirror.MixFeat(), [X]), X)


def test_reference_mix_has_a_second_derivative():
    import chainer

    import chainer_ref

    x = chainer.Variable(np.array([1.0, 0.0]))
    y = chainer_ref.mix(x, np.array([1.0, 0.0]), np.array([3.0, 0.0]), np.array([1, 0]))
    (gx,) = chainer.grad([y[0] ** 2 / 2], [x], enable_double_backprop=True)
    assert_array_equal(chainer.grad([gx[0]], [x])[0].array, [4, 6])


@pytest.mark.parametrize("alpha", [0.02, 0.5, 1, 3])
def test_inner_mixfeat_scales_by_its_mean_at_inference(backend, alpha):
    mean = integrate.quad(lambda u: abs(special.betaincinv(alpha, alpha, u) - 0.5) - 0.5, 0, 1, points=[0.5])[0]
    assert_allclose(backend.run_inference(backend.mirror.InnerMixFeat(alpha), [X]), (1 + mean) * X, rtol=1e-7)


def test_gaussian_noise_is_added_and_has_the_identity_gradient(backend):
    y, (gx,) = run_with_draws(backend, backend.mirror.GaussianNoise(), [X / 2], [X])
    assert_array_equal(y, 1.5 * X)
    assert_array_equal(gx, GY)


def test_shake_shake_uses_alpha_forward_and_beta_backward(backend):
    layer, alpha, beta = backend.mirror.ShakeShake(), np.array([[0.25], [1], [0]]), np.array([[0.5], [0], [0.75]])
    y, (shortcut, first, second) = run_with_draws(backend, layer, [alpha, beta], [X, 4 * X, 8 * X])
    assert_array_equal(y[:, 0], [1 + 1 + 6, 10 + 40, 100 + 800])
    assert_array_equal([shortcut[:, 0], first[:, 0], second[:, 0]], [[1, 2, 4], [0.5, 0, 3], [0.5, 2, 1]])
    assert_array_equal(backend.run_inference(layer, [X, 4 * X, 8 * X]), 7 * X)


@pytest.mark.parametrize(("gate", "forward", "backward"), [(1.0, 1, 1), (0.0, -0.5, 0.25)])
def test_shakedrop_scales_the_branch_only_when_the_gate_is_zero(backend, gate, forward, backward):
    layer = backend.mirror.ShakeDrop(0.75)
    draws = [np.array([gate]), np.full_like(X, -0.5), np.full_like(X, 0.25)]
    y, gradients = run_with_draws(backend, layer, draws, [X, 4 * X])
    assert_array_equal(y, X + forward * 4 * X)
    assert_array_equal(gradients, [GY, backward * GY])
    assert_array_equal(backend.run_inference(layer, [X, 4 * X]), 4 * X)


def test_swapout_masks_both_terms(backend):
    layer, masks = backend.mirror.Swapout(0.75), np.array([[[1, 0], [1, 0], [0, 0]], [[1, 1], [0, 0], [0, 1]]], bool)
    y, gradients = run_with_draws(backend, layer, masks, [X, 3 * X])
    assert_array_equal(y, [[4, 6], [10, 0], [0, 600]])
    assert_array_equal(gradients, masks * GY)
    assert_array_equal(backend.run_inference(layer, [X, 3 * X]), 3 * X)


@pytest.mark.parametrize(("method", "rates"), [("shakedrop", [5 / 6, 4 / 6, 3 / 6]), ("swapout", [1, 0.75, 0.5])])
def test_keep_rates_decrease_with_depth(backend, method, rates):
    layers = backend.mirror.random_layers(backend.mirror.build_model("resnet8", 10, method))
    assert [layers[name].keep for name in sorted(layers)] == pytest.approx(rates)


def build_network(backend, model, method, **options):
    network = backend.mirror.place(backend.mirror.build_model(model, 10, method, **options), "float64")
    backend.mirror.initialize(network, np.random.default_rng(0))
    return network


IMAGES = np.random.default_rng(1).standard_normal((3, 3, 8, 8))
LABELS = np.array([7, 0, 3])


@pytest.mark.parametrize(("method", "depth"), [("mixup", 0), *(("manifold-mixup", depth) for depth in range(3))])
def test_mixup_mixes_features_and_labels_with_the_same_lambda(backend, method, depth):
    vanilla_model, h = build_network(backend, "resnet8", "vanilla"), IMAGES
    for current_depth, stages in enumerate(
        [
            (vanilla_model.stem, vanilla_model.stage1),
            (vanilla_model.stage2,),
            (vanilla_model.stage3, vanilla_model.head),
        ]
    ):
        h = 0.3 * h + 0.7 * h[CYCLE] if current_depth == depth else h
        for stage in stages:
            h = backend.run_training(stage, [h])[0]
    targets = 0.3 * np.eye(10)[LABELS] + 0.7 * np.eye(10)[LABELS[CYCLE]]
    expected = -(targets * special.log_softmax(h, 1)).sum(1).mean() + 0.01 / 2 * (h**2).sum(1).mean()

    model = build_network(backend, "resnet8", method)
    backend.mirror.set_draws(model, {"mixup": (np.array([0.3]), CYCLE, np.array([depth]))})
    assert_allclose(
        backend.run_training(lambda x: model.loss(x, backend.to_device(LABELS), 0.01)[0], [IMAGES])[0],
        expected,
        rtol=1e-12,
    )
    with pytest.raises(ValueError, match=r"call model\.loss"):
        backend.run_training(model, [IMAGES])


def test_input_mixfeat_mixes_only_the_images(backend):
    model, a, b = build_network(backend, "resnet8", "input-mixfeat"), 0.25, -0.5
    backend.mirror.set_draws(model, {"on_input": (np.full(3, a), np.full(3, b), CYCLE)})
    expected = backend.run_training(
        build_network(backend, "resnet8", "vanilla"), [(1 + a) * IMAGES + b * IMAGES[CYCLE]]
    )[0]
    assert_allclose(backend.run_training(model, [IMAGES])[0], expected, rtol=1e-10)


@pytest.mark.parametrize(("location", "site_count"), [(1, 19), (2, 19), (3, 21), (4, 21)])
def test_resnet20_has_the_expected_site_count_at_each_location(backend, location, site_count):
    assert len(backend.mirror.random_layers(backend.mirror.build_model("resnet20", location=location))) == site_count


@pytest.mark.parametrize("model", ["resnet8", "densenet-bc10"])
@pytest.mark.parametrize("seed", range(3))
def test_locations_3_and_4_compute_the_same_function(backend, model, seed):
    outputs = {}
    for location in (2, 3, 4):
        network = build_network(backend, model, "mixfeat", location=location)
        backend.mirror.set_source(network, np.random.default_rng(seed))
        outputs[location] = backend.run_training(network, [IMAGES])[0]
    assert_allclose(outputs[3], outputs[4], rtol=0, atol=1e-12)
    assert abs(outputs[2] - outputs[4]).max() > 1e-3


def sample_draws(backend, layer, shape, call_count=1):
    """Return each draw stacked over `call_count` calls, from the framework's global generator."""
    np.random.seed(0)
    if backend.name == "PyTorch":
        pytest.importorskip("torch").manual_seed(0)
    x = backend.to_device(np.zeros(shape))
    return [
        np.stack([np.asarray(values) for values in draw])
        for draw in zip(*(layer.draw(x) for _ in range(call_count)), strict=True)
    ]


def assert_distributed_as(sample, distribution):
    assert stats.kstest(sample.ravel(), distribution).pvalue > 1e-4


def assert_independent(first, second):
    assert abs(stats.spearmanr(first.ravel(), second.ravel()).statistic) < 4.5 / math.sqrt(first.size)


def test_mixfeat_draws_a_normal_radius_and_a_uniform_angle(backend):
    a, b, _ = sample_draws(backend, backend.mirror.MixFeat(), (50_000,))
    assert_distributed_as(np.hypot(a, b), stats.halfnorm(scale=0.2).cdf)
    assert_distributed_as(np.arctan2(b, a), stats.uniform(-math.pi, 2 * math.pi).cdf)
    assert_independent(np.hypot(a, b), np.arctan2(b, a))


def test_iid_mixfeat_draws_two_independent_normals(backend):
    a, b, _ = sample_draws(backend, backend.mirror.IIDMixFeat(), (50_000,))
    assert_distributed_as(np.concatenate([a, b]), stats.norm(scale=0.15).cdf)
    assert_independent(a, b)


def test_1d_mixfeat_draws_opposite_normal_coefficients(backend):
    a, b, _ = sample_draws(backend, backend.mirror.MixFeat1D(), (50_000,))
    assert_distributed_as(a, stats.norm(scale=0.1).cdf)
    assert_array_equal(b, -a)


@pytest.mark.parametrize("alpha", [0.02, 2.0])
def test_inner_mixfeat_draws_a_folded_beta(backend, alpha):
    a, b, _ = sample_draws(backend, backend.mirror.InnerMixFeat(alpha), (50_000,))
    edges = np.array([0, 1e-12, 1e-6, 0.01, 0.1, 0.2, 0.3, 0.4, 0.5] if alpha < 1 else np.linspace(0, 0.5, 11))
    expected = 2 * np.diff(stats.beta(alpha, alpha).cdf(edges)) * b.size
    assert stats.chisquare(np.histogram(b, edges)[0], expected).pvalue > 1e-4
    assert_array_equal(b, -a)


@pytest.mark.parametrize("name", ["MixFeat", "IIDMixFeat", "MixFeat1D", "InnerMixFeat", "Mixup"])
def test_permutation_is_uniformly_distributed(backend, name):
    draws = sample_draws(backend, getattr(backend.mirror, name)(), (3,), call_count=900)
    counts = np.unique(draws[1 if name == "Mixup" else 2], axis=0, return_counts=True)[1]
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize(("name", "alpha", "depth_count"), [("Mixup", 1, 1), ("ManifoldMixup", 2, 3)])
def test_mixup_draws_one_lambda_and_one_depth_per_batch(backend, name, alpha, depth_count):
    lam, _, depth = sample_draws(backend, getattr(backend.mirror, name)(), (4,), call_count=2000)
    assert lam.shape == depth.shape == (2000, 1)
    assert_distributed_as(lam, stats.beta(alpha, alpha).cdf)
    assert np.bincount(depth.ravel()) / 2000 == pytest.approx([1 / depth_count] * depth_count, abs=0.045)


FEATURE_MAP_SHAPE = (50, 20, 4, 5)


def test_gaussian_noise_is_drawn_per_element(backend):
    (g,) = sample_draws(backend, backend.mirror.GaussianNoise(), FEATURE_MAP_SHAPE)
    assert g.shape[1:] == FEATURE_MAP_SHAPE
    assert_distributed_as(g, stats.norm(scale=0.1).cdf)


def test_shake_shake_draws_per_image(backend):
    alpha, beta = sample_draws(backend, backend.mirror.ShakeShake(), (5000, 2, 2, 2))
    assert alpha.shape[1:] == beta.shape[1:] == (5000, 1, 1, 1)
    assert_distributed_as(np.concatenate([alpha, beta]), "uniform")
    assert_independent(alpha, beta)


def test_shakedrop_draws_a_gate_per_batch_and_scales_per_element(backend):
    gate, alpha, beta = sample_draws(backend, backend.mirror.ShakeDrop(0.8), (2, 2, 2, 2), call_count=1000)
    assert gate.shape == (1000, 1) and alpha.shape == beta.shape == (1000, 2, 2, 2, 2)
    assert stats.binomtest(int(gate.sum()), 1000, 0.8).pvalue > 1e-4
    assert_distributed_as(alpha, stats.uniform(-1, 2).cdf)
    assert_distributed_as(beta, "uniform")
    assert_independent(alpha, beta)


def test_swapout_draws_independent_masks(backend):
    first, second = sample_draws(backend, backend.mirror.Swapout(0.7), FEATURE_MAP_SHAPE)
    assert first.shape[1:] == second.shape[1:] == FEATURE_MAP_SHAPE
    counts = np.bincount((2 * first + second).ravel())
    assert stats.chisquare(counts, first.size * np.array([0.09, 0.21, 0.21, 0.49])).pvalue > 1e-4


@pytest.mark.parametrize("method", ["mn", "ncmn0", "ncmn1", "ncmn2"])
def test_multiplicative_noise_is_uniform_per_sample_and_channel(backend, method):
    layers = backend.mirror.random_layers(backend.mirror.build_model("wrn-10-1", 10, method, sigma=0.3))
    assert all(name.startswith("stage") for name in layers)
    for u in sample_draws(backend, layers[min(layers)], (1000, 16, 2, 2)):
        assert u.shape[1:] == (1000, 16)
        assert_distributed_as(u, stats.uniform(1 - 0.3 * math.sqrt(3), 0.6 * math.sqrt(3)).cdf)


@pytest.mark.parametrize(
    ("perm", "message"),
    [
        ([0, 0, 1], "not a permutation"),
        ([0, 1, -1], "not a permutation"),
        ([0, 1], "one entry"),
        ([0.0, 1.0, 2.0], "integers"),
    ],
)
def test_invalid_perm_raises(backend, perm, message):
    ones = backend.to_device(np.ones(3))
    with pytest.raises(ValueError, match=message):
        backend.mirror.mixfeat(backend.to_device(X), ones, ones, backend.to_device(np.array(perm)))
    with pytest.raises(ValueError, match=message):
        run_with_draws(backend, backend.mirror.MixFeat(), (np.ones(3), np.ones(3), np.array(perm)), [X])


def test_invalid_draws_and_inputs_raise(backend):
    with pytest.raises(ValueError, match="one entry per sample"):
        backend.mirror.mixfeat(
            backend.to_device(X), backend.to_device(np.ones(1)), backend.to_device(np.ones(3)), backend.to_device(CYCLE)
        )
    with pytest.raises(ValueError, match="with a batch axis"):
        backend.mirror.MixFeat()(backend.to_device(CYCLE))
    with pytest.raises(ValueError, match=r"differ in .*stem\.after_conv"):
        backend.mirror.set_draws(backend.mirror.build_model("resnet8"), {})
    for sigma in (-0.1, math.nan, math.inf):
        with pytest.raises(ValueError, match="sigma"):
            backend.mirror.MixFeat(sigma)
