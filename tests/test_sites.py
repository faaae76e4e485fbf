"""Tests `attach` and `batch_dim` in both frameworks against manually inserted layers."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

X, GY = np.random.default_rng(0).standard_normal((2, 5, 3, 4, 4))


def build_block(package, activation_name="ReLU"):
    """Build conv1, bn1, relu, conv2, bn2, with the same weights at each call."""
    layers = {
        "conv1": package.Conv(3, 4, 3),
        "bn1": package.BatchNorm(4),
        "relu": getattr(package.layers, activation_name)(),
    }
    model = package.layers.Sequential({**layers, "conv2": package.Conv(4, 3, 3), "bn2": package.BatchNorm(3)})
    package.initialize(package.place(model, "float64"), np.random.default_rng(0))
    return model


def insert_layers_manually(package, method, base_model):
    conv1, bn1, relu, conv2, bn2 = base_model.conv1, base_model.bn1, base_model.relu, base_model.conv2, base_model.bn2
    site = package.METHODS[method].site
    if site is not None:
        layers = [conv1, site(), bn1, relu, conv2, site(), bn2]
    elif method == "mn":
        layers = [package.MultiplicativeNoise(), conv1, bn1, relu, package.MultiplicativeNoise(), conv2, bn2]
    elif method == "ncmn0":
        layers = [conv1, package.NCMN0(bn1), relu, conv2, package.NCMN0(bn2)]
    elif method == "ncmn1":
        layers = [package.NCMN1(conv1, bn1), relu, package.NCMN1(conv2, bn2)]
    else:
        layers = [package.NCMN2(conv1, bn1, conv2, bn2)]
    return package.layers.Sequential({f"layer{index}": layer for index, layer in enumerate(layers)})


def collect_results(backend, model, owner=None):
    backend.mirror.set_source(model, np.random.default_rng(1))
    y, backward = backend.run_training(model, [X])
    results = {"y": y, "gx": backward(GY)[0], "inferred": backend.run_inference(model, [X])}
    gradients = {f"grad.{name}": g for name, g in backend.mirror.get_gradients(owner or model).items()}
    return results | gradients | backend.mirror.get_state(owner or model)


def assert_results_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_allclose(actual[name], expected[name], rtol=0, atol=1e-12, err_msg=name)


METHODS = ["mixfeat", "iid-mixfeat", "1d-mixfeat", "inner-mixfeat", "gaussian", "mn", "ncmn0", "ncmn1", "ncmn2"]


@pytest.mark.parametrize("method", METHODS)
def test_attach_equals_manually_inserted_layers_and_detach_restores_the_model(backend, method):
    package, base_model = backend.mirror, build_block(backend.mirror)
    expected = collect_results(backend, insert_layers_manually(package, method, base_model), base_model)
    model = package.attach(build_block(package), method=method)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model]
    if hasattr(model, "copy"):
        copies.insert(0, model.copy("copy"))
    for model_copy in copies:
        assert_results_close(collect_results(backend, model_copy), expected)

    model, base_model = package.detach(package.attach(build_block(package), method=method)), build_block(package)
    assert not package.sites(model) and not package.random_layers(model)
    for name in ("conv1", "bn1", "conv2", "bn2"):
        restored, original = getattr(model, name), getattr(base_model, name)
        assert type(restored) is type(original) and vars(restored).keys() == vars(original).keys()
        assert getattr(restored, "name", None) == getattr(original, "name", None)
    assert_results_close(collect_results(backend, model), collect_results(backend, base_model))


def test_where_accepts_types_patterns_layers_and_functions(backend):
    package = backend.mirror

    def list_selected_sites(where):
        model = package.layers.Sequential({"first": build_block(package), "bn": package.BatchNorm(3)})
        return list(package.sites(package.attach(model, where=where(model) if where is get_last_layer else where)))

    def get_last_layer(model):
        return model.bn

    assert list_selected_sites(package.BatchNorm) == ["first.bn1", "first.bn2", "bn"]
    assert list_selected_sites(package.Conv | package.layers.ReLU) == ["first.conv1", "first.relu", "first.conv2"]
    assert list_selected_sites("bn*") == list_selected_sites(get_last_layer) == ["bn"]
    assert list_selected_sites("**bn*") == list_selected_sites(package.BatchNorm)
    assert list_selected_sites(["*.conv2", package.layers.ReLU]) == ["first.relu", "first.conv2"]
    assert list_selected_sites(lambda name, layer: name.endswith("1") and isinstance(layer, package.Conv)) == [
        "first.conv1"
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": ["conv1", "cnov2"]}, "'cnov2' matches no .* It has conv1, bn1"),
        ({"where": []}, "empty"),
        ({"sigma": -1}, "sigma"),
        ({"alpha": 1}, "has no alpha"),
        ({"method": "mixfeet"}, "Did you mean"),
        ({"method": "mixfeat+mixup"}, "does not support"),
        ({"method": "swapout"}, "does not support"),
        ({"batch_dim": 1}, "has its batch on axis 0"),
        ({"method": "ncmn0", "batch_dim": 1}, "must be 0"),
        ({"method": "ncmn0", "where": ["bn1", "conv2"]}, "cannot wrap Conv"),
        ({"method": "ncmn1", "where": ["conv1", "relu"]}, "none at 'relu'"),
    ],
)
def test_invalid_options_raise_and_change_nothing(backend, options, message):
    model = build_block(backend.mirror)
    with pytest.raises(ValueError, match=message):
        backend.mirror.attach(model, **options)
    assert_results_close(collect_results(backend, model), collect_results(backend, build_block(backend.mirror)))


@pytest.mark.parametrize(("first", "second"), [("mixfeat", "1d-mixfeat"), ("mixfeat", "ncmn1"), ("ncmn1", "mixfeat")])
def test_second_site_on_a_layer_raises(backend, first, second):
    model = backend.mirror.attach(build_block(backend.mirror), method=first)
    with pytest.raises(ValueError, match="twice"):
        backend.mirror.attach(model, method=second)


def test_attach_raises_for_a_model_that_already_has_the_method(backend):
    for method, message in (("mixfeat", "mix twice"), ("ncmn1", "inside an NCMN layer")):
        with pytest.raises(ValueError, match=message):
            backend.mirror.attach(backend.mirror.build_model("resnet8", 10, method))


def test_ncmn2_spans_blocks_from_a_selected_convolution(backend):
    package, base_model, source_model = backend.mirror, build_block(backend.mirror), build_block(backend.mirror)
    first = package.layers.Sequential({"conv": source_model.conv1, "bn": source_model.bn1, "relu": source_model.relu})
    second = package.layers.Sequential({"conv": source_model.conv2, "bn": source_model.bn2})
    model = package.attach(package.layers.Sequential({"a": first, "b": second}), where="a.conv", method="ncmn2")
    assert list(package.sites(model)) == ["b.bn"]
    assert_results_close(
        collect_results(backend, model, source_model),
        collect_results(backend, insert_layers_manually(package, "ncmn2", base_model), base_model),
    )


def test_ncmn2_raises_for_another_activation(backend):
    with pytest.raises(ValueError, match="ReLU"):
        collect_results(backend, backend.mirror.attach(build_block(backend.mirror, "Tanh"), method="ncmn2"))


@pytest.mark.parametrize("batch_dim", [1, 2, -1, -4])
@pytest.mark.parametrize("name", ["MixFeat", "IIDMixFeat", "MixFeat1D", "InnerMixFeat"])
def test_batch_dim_selects_the_mixed_axis(backend, name, batch_dim):
    results = []
    for axis in (0, batch_dim):
        layer = getattr(backend.mirror, name)(0.5, axis)
        backend.mirror.set_source(layer, np.random.default_rng(0))
        y, backward = backend.run_training(layer, [np.moveaxis(X, 0, axis).copy()])
        results.append([np.moveaxis(array, axis, 0) for array in (y, backward(np.moveaxis(GY, 0, axis).copy())[0])])
    assert_array_equal(*results)
    with pytest.raises(ValueError, match="batch_dim is 4"):
        backend.run_training(getattr(backend.mirror, name)(0.5, 4), [X])
