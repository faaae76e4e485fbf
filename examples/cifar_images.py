"""Real images for `mixfeat verify model --inputs examples/cifar_images.py:images`.

CIFAR10 may name a directory or archive that holds the data. Otherwise it comes from the download cache.
"""

import os
from pathlib import Path

import numpy as np

from cifar_runs.data import load_dataset


def images(count=16):
    """The first test images, as (N, 3, 32, 32), normalised by the training set's channels as in training."""
    data = load_dataset("cifar10", Path(os.environ["CIFAR10"]) if os.environ.get("CIFAR10") else None)
    channels = [data.train_images[..., channel] for channel in range(3)]
    mean, std = np.array([(values.mean(), values.std()) for values in channels]).T
    return ((data.test_images[:count] - mean) / std).transpose(0, 3, 1, 2).astype(np.float32)
