"""Tests the reference's layers inside third-party Chainer code, in 4.4.0 and 7.8.1."""

import copy
import functools

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from numpy.testing import assert_allclose

import chainer_ref
from chainer_ref import NCMN0, NCMN1, NCMN2, MixFeat, attach, sites

X, GY = np.random.default_rng(0).standard_normal((2, 6, 3, 2, 2))
requires_chainer_5 = pytest.mark.skipif(chainer.__version__ < "5", reason="Chainer 4.4.0 lacks this")


def compute_output_and_gradient(model, call):
    np.random.seed(0)
    model.cleargrads()
    x = chainer.Variable(X)
    y = call(x)
    y.grad = GY
    y.backward()
    return y.array, x.grad


@pytest.mark.parametrize("source", [False, True])
@pytest.mark.parametrize("method", ["mixfeat", "gaussian", "mn", "ncmn0", "ncmn1", "ncmn2", "shakedrop", "swapout"])
def test_forget_recomputes_with_the_draws_of_its_forward_pass(method, source):
    stage = chainer_ref.build_model("resnet8", 10, method).stage2
    model = chainer.Sequential(chainer_ref.Conv(3, 16, 1), stage, chainer_ref.Conv(32, 3, 1), F.tanh, MixFeat())
    model.append(functools.partial(F.tile, reps=(1, 1, 2, 2)))
    chainer_ref.place(model, "float64")
    results = []
    for call in (model, functools.partial(F.forget, model)):
        chainer_ref.set_source(model, np.random.default_rng(0) if source else None)
        results.append(compute_output_and_gradient(model, call))
    assert_allclose(*results, rtol=0, atol=1e-10)


def test_nested_forget_replays_a_shared_layer_in_two_backward_passes():
    layer = MixFeat(0.5)

    def run_nested(forget, x):
        inner = functools.partial(forget, lambda h: F.tanh(layer(h)))
        return forget(lambda h: layer(inner(inner(layer(h)))), forget(layer, x))

    expected = compute_output_and_gradient(layer, functools.partial(run_nested, lambda f, x: f(x)))
    np.random.seed(0)
    x = chainer.Variable(X)
    y = run_nested(F.forget, x)
    for _ in range(2):
        x.cleargrad()
        y.grad = GY
        y.backward()
        assert_allclose([y.array, x.grad], expected, rtol=0, atol=1e-12)


def test_forget_raises_when_the_train_mode_has_changed():
    with chainer.using_config("train", False):
        y = F.sum(F.forget(lambda x: 2 * MixFeat()(x), chainer.Variable(X)))
    with pytest.raises(RuntimeError, match="train off"):
        y.backward()


@requires_chainer_5
def test_static_graph_raises():
    class Static(chainer.Chain):
        @chainer.static_graph
        def forward(self, x):
            return MixFeat()(x)

    with pytest.raises(RuntimeError, match="static_graph"):
        Static()(chainer.Variable(X))


@pytest.mark.parametrize("uses_forget", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"use_gamma": False}, {"use_beta": False}, {"decay": 0.3, "eps": 0.1}], ids=str
)
@pytest.mark.parametrize("method", [NCMN0, NCMN1])
def test_ncmn_with_zero_sigma_equals_the_wrapped_links(method, options, uses_forget):
    links = [L.Convolution2D(3, 3, 1)] * (method is NCMN1) + [L.BatchNormalization(3, **options)]
    base_model = chainer_ref.place(chainer.Sequential(*links), "float64")
    link_copies = copy.deepcopy(links)
    noiseless_layer = method(*link_copies, sigma=0)
    results = [
        compute_output_and_gradient(model, functools.partial(F.forget, model) if uses_forget else model)
        for model in (base_model, noiseless_layer)
    ]
    assert_allclose(*results, rtol=0, atol=1e-12)
    assert_allclose(
        [link_copies[-1].avg_mean, link_copies[-1].avg_var], [links[-1].avg_mean, links[-1].avg_var], atol=1e-12
    )


class BatchNormWithActivation(L.BatchNormalization):
    def __call__(self, x):
        return F.relu(super().__call__(x))


@pytest.mark.parametrize("norm", [L.BatchRenormalization, BatchNormWithActivation, L.LayerNormalization])
def test_unsupported_normalisation_raises_with_its_name(norm):
    conv = L.Convolution2D(3, 3, 1)
    for method, first in ((NCMN0, []), (NCMN1, [conv]), (NCMN2, [conv, L.BatchNormalization(3), conv])):
        with pytest.raises(ValueError, match=f"cannot wrap {norm.__name__}"):
            method(*first, norm(3))


@pytest.mark.parametrize(
    ("name", "layer"),
    [("dropout", functools.partial(F.dropout, ratio=0.1)), ("MixFeat", MixFeat()), ("Batch", L.BatchNormalization(3))],
)
def test_non_repeatable_convolution_raises_with_the_cause(name, layer):
    with pytest.raises(ValueError, match=name):
        NCMN1(chainer.Sequential(L.Convolution2D(3, 3, 1), layer), L.BatchNormalization(3))


@requires_chainer_5
def test_link_options_from_chainer_5_are_supported_or_raise():
    from chainer.link_hooks import SpectralNormalization

    with pytest.raises(ValueError, match="no size"):
        NCMN0(L.BatchNormalization(axis=(0, 2, 3)))
    with pytest.raises(ValueError, match="axis"):
        NCMN0(L.BatchNormalization(2, axis=(0, 1, 2)))(X.astype("f"))
    with pytest.raises(ValueError, match="SpectralNormalization"):
        NCMN1(L.Convolution2D(3, 3, 1).add_hook(SpectralNormalization()), L.BatchNormalization(3))
    bn, x = L.BatchNormalization(3, dtype=chainer.mixed16, axis=(0, 2, 3)), X.astype("float16")
    assert_allclose(NCMN0(bn, 0)(x).array, bn(x).array, rtol=np.finfo("float16").eps)


class ReLUBeforeBatchNorm(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.conv = L.Convolution2D(None, 3, 1)
            self.bn = L.BatchNormalization(3)

    def __call__(self, x):
        return self.bn(F.relu(self.conv(x)))


def test_attached_ncmn_raises_for_non_consecutive_links():
    with pytest.raises(ValueError, match="to run consecutively"):
        attach(ReLUBeforeBatchNorm(), method="ncmn1")(X.astype("f"))


def test_saved_files_are_compatible_between_attached_and_unattached_models(tmp_path):
    attached, base_model = attach(ReLUBeforeBatchNorm()), ReLUBeforeBatchNorm()
    attached(X.astype("f"))
    chainer.serializers.save_npz(tmp_path / "model.npz", attached)
    chainer.serializers.load_npz(tmp_path / "model.npz", base_model)
    assert sorted(np.load(tmp_path / "model.npz")) == sorted(list_serialized_names(base_model))
    with chainer.using_config("train", False):
        assert_allclose(attached(X.astype("f")).array, base_model(X.astype("f")).array, rtol=0)


def list_serialized_names(model):
    serializer = chainer.serializers.DictionarySerializer()
    serializer.save(model)
    return serializer.target


def test_shared_copy_has_separate_sites_and_gradients():
    model = chainer.Sequential(L.Convolution2D(3, 3, 1), L.BatchNormalization(3), F.tanh)
    attach(chainer_ref.place(model, "float64"), method="ncmn1")
    model_copy = model.copy()
    assert_allclose(
        compute_output_and_gradient(model_copy, model_copy), compute_output_and_gradient(model, model), rtol=0
    )
    assert_allclose(model_copy[0].W.grad, model[0].W.grad, rtol=0)
    assert sites(model_copy)["1"] is not sites(model)["1"]


def test_link_that_returns_a_tuple_raises():
    with pytest.raises(ValueError, match="needs a Variable, but got tuple"):
        attach(L.NStepGRU(1, 2, 2, 0.0), where=L.NStepGRU)(None, [np.ones((3, 2), "f")])
