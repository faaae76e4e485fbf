"""Tests the parameter counts, names and options of the built-in models."""

import numpy as np
import pytest


def count_parameters(backend, name, classes=10, method="vanilla"):
    model = backend.mirror.build_model(name, classes, method)
    return (
        sum(p.numel() for p in model.parameters()) if backend.name == "PyTorch" else sum(p.size for p in model.params())
    )


@pytest.mark.parametrize(
    ("name", "cifar10_count", "cifar100_count"),
    [
        ("resnet20", 272_282, 278_132),
        ("resnet110", 1_730_522, 1_736_372),
        ("resnet164", 1_703_258, 1_726_388),
        ("densenet40", 1_019_722, 1_060_132),
        ("densenet-bc100", 769_162, 800_032),
        ("pyramidnet272", 26_049_562, 26_127_412),
    ],
)
def test_mixfeat_models_have_the_expected_parameter_counts(backend, name, cifar10_count, cifar100_count):
    assert (count_parameters(backend, name), count_parameters(backend, name, 100, "mixfeat")) == (
        cifar10_count,
        cifar100_count,
    )


@pytest.mark.parametrize(
    ("name", "method", "expected"),
    [
        ("wrn-22-7.5", "ncmn0", 15_077_488),
        ("wrn-22-7.5", "ncmn1", 15_080_008),
        ("wrn-22-7.5", "ncmn2", 15_080_008),
        ("wrn-28-10", "ncmn2", 36_474_688),
    ],
)
def test_ncmn_models_have_the_expected_parameter_counts(backend, name, method, expected):
    assert count_parameters(backend, name, 10, method) == expected


@pytest.mark.parametrize(
    ("name", "millions"), [("densenet-bc40-48", 3.9), ("wrn-22-2", 1.1), ("wrn-22-5.4x2", 15.5), ("wrn-16-10", 17.1)]
)
def test_parameter_counts_round_to_those_of_the_poster(backend, name, millions):
    """The poster's 17.1M for CNN-16-10 is the count of the WRN, with the projections that a CNN lacks."""
    assert round(count_parameters(backend, name) / 1e6, 1) == millions


def test_cnn_is_the_wrn_without_projections(backend):
    assert count_parameters(backend, "wrn-16-3") - count_parameters(backend, "cnn-16-3") == 16 * 48 + 48 * 96 + 96 * 192


@pytest.mark.parametrize(
    ("paper_name", "name"),
    [
        ("ResNet-20", "resnet20"),
        ("ResNet-B-164", "resnet164"),
        ("resnet_b29", "resnet-b29"),
        ("DenseNet-BC-100", "densenet-bc100"),
        ("DenseNetBC 100", "densenet-bc100"),
        ("DenseNet-BC (40, 48)", "densenet-bc40-48"),
        ("WRN-22-5.4×2", "wrn-22-5.4x2"),
        ("PyramidNet-272", "pyramidnet272"),
    ],
)
def test_parse_model_accepts_the_names_in_the_papers(backend, paper_name, name):
    assert backend.mirror.parse_model(paper_name).name == name


@pytest.mark.parametrize(
    ("name", "method", "options", "message"),
    [
        ("densenet40", "swapout", {}, "residual block, and this model has none"),
        ("cnn-16-3", "shake-shake", {}, "residual block"),
        ("wrn-22-5.4x2", "shakedrop", {}, "one branch"),
        ("densenet-bc40-48", "ncmn2", {}, "two 3×3 convolutions"),
        ("resnet21", "mixfeat", {}, r"6n \+ 2"),
        ("resnet600000002", "mixfeat", {}, "at most 2000"),
        ("wrn-22-100000", "mixfeat", {}, "width"),
        ("resnte20", "mixfeat", {}, "Did you mean 'resnet20'"),
        ("resnet20", "mixfaet", {}, "Did you mean 'mixfeat'"),
        ("resnet20", "mixup", {"sigma": 0.1}, "mixup has no sigma"),
        ("resnet20", "mixfeat", {"location": 5}, "1, 2, 3 or 4"),
        ("resnet20", "inner-mixfeat", {"alpha": 0}, "above 0"),
    ],
)
def test_invalid_model_or_method_raises_with_the_reason(backend, name, method, options, message):
    with pytest.raises(ValueError, match=message):
        backend.mirror.build_model(name, 10, method, **options)


def test_build_model_accepts_a_custom_method(backend):
    package = backend.mirror
    custom_method = package.methods.Method("mine", sigma=0.3, location=2, site=package.GaussianNoise)
    for options, layer_count, sigma in (({}, 19, 0.3), ({"sigma": 0.5, "location": 4}, 21, 0.5)):
        layers = package.random_layers(package.build_model("resnet20", 10, custom_method, **options)).values()
        assert [(type(layer), layer.sigma) for layer in layers] == [(package.GaussianNoise, sigma)] * layer_count
    with pytest.raises(ValueError, match="mine has no alpha"):
        package.build_model("resnet20", 10, custom_method, alpha=1)


def test_same_seed_gives_every_method_the_same_filters(backend):
    def get_filters(method):
        model = backend.mirror.build_model("wrn-10-1", 10, method)
        backend.mirror.initialize(model, np.random.default_rng(0))
        return sorted(array.tobytes() for array in backend.mirror.get_state(model).values() if array.ndim > 1)

    assert (
        get_filters("vanilla")
        == get_filters("mixfeat")
        == get_filters("ncmn0")
        == get_filters("ncmn1")
        == get_filters("ncmn2")
    )


def test_set_state_with_a_wrong_shape_changes_nothing(backend):
    model = backend.mirror.build_model("resnet8")
    before = backend.mirror.get_state(model)
    with pytest.raises(ValueError, match=r"head\.fc.* has shape"):
        backend.mirror.set_state(model, backend.mirror.get_state(backend.mirror.build_model("resnet8", 100)))
    np.testing.assert_equal(backend.mirror.get_state(model), before)
