import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from cifar_runs.common.errors import InputError
from cifar_runs.data.releases import RELEASES
from cifar_runs.protocol.batches import Batches, add_label_noise, build_augmented_batch


@pytest.mark.parametrize(("protocol", "padding"), [("mixfeat", "constant"), ("ncmn", "symmetric")])
def test_each_image_is_normalised_flipped_padded_and_cropped(tiny_data, tiny_settings, protocol, padding):
    wide = np.concatenate([tiny_data.train_images, tiny_data.train_images[:, :, :4] // 2], axis=2)
    batches = Batches(
        tiny_settings(protocol=protocol, augment="flip-crop"), dataclasses.replace(tiny_data, train_images=wide)
    )
    standardized = (wide - wide.mean((0, 1, 2))) / wide.std((0, 1, 2))
    padded = np.pad(
        np.stack([standardized, standardized[:, :, ::-1]], 1), [(0, 0), (0, 0), (4, 4), (4, 4), (0, 0)], padding
    )
    crops = np.lib.stride_tricks.sliding_window_view(padded, (8, 12), (2, 3))
    counts = np.zeros((2, 9, 9))
    for step in range(80):
        plan = batches.build_plan(step)
        x, labels = build_augmented_batch(wide, tiny_data.train_labels, batches.statistics, plan)
        assert_array_equal(labels, tiny_data.train_labels[plan[:, 0]])
        matches = abs(crops[plan[:, 0]] - x[:, None, None, None]).max((4, 5, 6)) < 1e-12
        assert (matches.sum((1, 2, 3)) == 1).all()
        counts += matches.sum(0)
    assert stats.chisquare(counts.ravel()).pvalue > 1e-4


@pytest.mark.parametrize(
    ("options", "is_flipped", "offset_count"),
    [
        ({}, False, 9),
        ({"augment": "none"}, False, 1),
        ({"augment": "Flip_Crop"}, True, 9),
        ({"dataset": "cifar10"}, True, 9),
        ({"dataset": "cifar100", "augment": "crop"}, False, 9),
    ],
)
def test_custom_images_are_flipped_only_on_request(tiny_data, tiny_settings, options, is_flipped, offset_count):
    batches = Batches(tiny_settings(**options), tiny_data)
    plans = np.concatenate([batches.build_plan(step) for step in range(20)])
    rows, columns = plans[:, 1:9], plans[:, 9:]
    assert any((np.diff(indices[indices >= 0]) < 0).any() for indices in columns) == is_flipped
    assert len(np.unique(rows, axis=0)) == offset_count
    assert offset_count > 1 or (rows == np.arange(8)).all() & (columns == np.arange(8)).all()


def test_epochs_end_as_in_chainers_serial_iterator(tiny_data, tiny_settings):
    import chainer

    batches, iterator = Batches(tiny_settings(), tiny_data), chainer.iterators.SerialIterator(list(range(40)), 16)
    ends = [step + 1 for step in range(10) if iterator.next() and iterator.is_new_epoch]
    assert [batches.get_epoch_steps(epoch).stop for epoch in range(1, 5)] == ends == [3, 5, 8, 10]
    shuffles = np.concatenate([batches.build_plan(step)[:, 0] for step in range(10)]).reshape(4, 40)
    assert_array_equal(np.sort(shuffles), np.tile(np.arange(40), (4, 1)))
    assert len(np.unique(shuffles, axis=0)) == 4


def test_label_noise_changes_exactly_the_given_fraction_to_other_classes():
    labels = np.arange(50_000) % 10
    shift_counts = np.bincount((add_label_noise(labels, 10, 0.3, seed=0) - labels) % 10)
    assert shift_counts[0] == 35_000 and stats.chisquare(shift_counts[1:]).pvalue > 1e-4


def test_subset_and_label_noise_depend_only_on_the_seed(tiny_data, tiny_settings):
    def get_training_bytes(**options):
        batches = Batches(tiny_settings(train_size=20, label_noise=0.5, **options), tiny_data)
        return batches.train_images.tobytes(), batches.train_labels.tobytes()

    assert get_training_bytes(method="vanilla") == get_training_bytes(method="mixup", epochs=9)
    assert all(first != second for first, second in zip(get_training_bytes(), get_training_bytes(seed=1), strict=True))


@pytest.mark.parametrize("dataset_fields", [{}, {"name": "cifar10", "official": True}])
def test_subsets_of_sorted_images_have_every_class(tiny_data, tiny_settings, dataset_fields):
    labels = {name: np.sort(getattr(tiny_data, name)) for name in ("train_labels", "test_labels")}
    batches = Batches(
        tiny_settings(train_size=16, test_size=12), dataclasses.replace(tiny_data, **labels, **dataset_fields)
    )
    assert set(batches.train_labels) == set(batches.test_labels) == {0, 1, 2, 3}


def test_cifar_in_its_published_order_is_tested_on_its_first_images(tiny_data, tiny_settings):
    official = dataclasses.replace(tiny_data, name="cifar10", official=True, digest=RELEASES["cifar10"].digest)
    assert_array_equal(Batches(tiny_settings(test_size=12), official).test_images, tiny_data.test_images[:12])


def test_ncmn_normalises_cifar100_as_cifar10(tiny_data, tiny_settings):
    batches = Batches(tiny_settings(protocol="ncmn"), dataclasses.replace(tiny_data, name="cifar100"))
    assert_allclose(batches.statistics[0], [125.307, 122.950, 113.865])


def test_constant_cifar10_statistics_match_the_data(real_cifar, tiny_settings):
    from cifar_runs.data import load_dataset

    data = load_dataset("cifar10", real_cifar)
    measured, constants = (Batches(tiny_settings(protocol=name), data).statistics for name in ("mixfeat", "ncmn"))
    assert_allclose(measured, constants, rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"train_size": 41}, "only 40"), ({"test_size": 24}, "only 23"), ({"batch_size": 41}, "smaller than a batch")],
)
def test_sizes_larger_than_the_data_are_rejected(tiny_data, tiny_settings, options, message):
    with pytest.raises(InputError, match=message):
        Batches(tiny_settings(**options), tiny_data)
