"""A small generated dataset with CIFAR-10's shape: noisy stripes in one of five tints and two directions."""

import numpy as np

from cifar_runs.data.dataset import Dataset, DatasetContent, Split

TRAIN_SIZE, TEST_SIZE, IMAGE_SIZE = 1024, 256, 32
TINTS = np.array([[40, -20, -20], [-20, 40, -20], [-20, -20, 40], [25, 25, -45], [-45, 20, 25]])
CLASS_COUNT = 2 * len(TINTS)


def generate_dataset() -> Dataset:
    # RandomState's stream is frozen and all arithmetic is on integers, so the bytes are platform-independent.
    rng = np.random.RandomState(2019)
    content = DatasetContent(_generate_split(rng, TRAIN_SIZE), _generate_split(rng, TEST_SIZE), CLASS_COUNT)
    return Dataset("synthetic", *content.train, *content.test, CLASS_COUNT, content.compute_digest(), official=False)


def _generate_split(rng: np.random.RandomState, image_count: int) -> Split:
    """Tint and direction are invariant to flips and crops. Similar tints overlap, so the Bayes error is not zero."""
    labels = rng.permutation(image_count).astype(np.int64) % CLASS_COUNT
    period = rng.randint(4, 11, (image_count, 1))
    phase = (np.arange(IMAGE_SIZE) + rng.randint(0, IMAGE_SIZE, (image_count, 1))) % period
    stripes = np.where(2 * phase < period, 1, -1) * rng.randint(15, 45, (image_count, 1))
    is_vertical = (labels % 2 == 1)[:, None, None]
    pattern = np.where(is_vertical, stripes[:, None, :], stripes[:, :, None])
    colour = 128 + TINTS[labels // 2] + rng.randint(-30, 31, (image_count, 3))
    noise = rng.randint(-40, 41, (image_count, IMAGE_SIZE, IMAGE_SIZE, 3))
    images = colour[:, None, None, :] + pattern[..., None] + noise
    return Split(np.ascontiguousarray(images.clip(0, 255), np.uint8), labels)
