"""Small generated data sets and command wrappers for the tests of stored runs."""

import json
from pathlib import Path

import numpy as np
from data_files import encode_parquet
from PIL import Image
from sweep_helpers import run_mixfeat

import cifar_runs

_RANDOM = np.random.default_rng(1)
LABELS = np.arange(48) % 3
IMAGES = (_RANDOM.integers(0, 200, (3, 1, 1, 3))[LABELS] + _RANDOM.integers(0, 56, (48, 8, 8, 3))).astype(np.uint8)
TRAIN_INDICES, TEST_INDICES = np.arange(36), np.arange(36, 48)
TINY_OPTIONS = {
    "framework": "chainer",
    "model": "wrn-10-0.25",
    "protocol": "mixfeat",
    "method": "vanilla",
    "dataset": "custom",
    "epochs": 1,
    "batch_size": 6,
    "precision": "fp64",
    "device": "cpu",
}


def train_tiny(out, data, **options):
    return cifar_runs.train(**TINY_OPTIONS | options, out=out, data=data, quiet=True)


def format_flags(options):
    return [text for name, value in options.items() for text in (f"--{name.replace('_', '-')}", value)]


def write_npz(path, train_indices=TRAIN_INDICES, test_indices=TEST_INDICES):
    train = {"x_train": IMAGES[train_indices], "y_train": LABELS[train_indices]}
    np.savez(path, **train, x_test=IMAGES[test_indices], y_test=LABELS[test_indices])
    return path


def write_parquet(directory, class_names):
    Path(directory).mkdir(exist_ok=True)
    for split, indices in (("train", TRAIN_INDICES), ("test", TEST_INDICES)):
        Path(directory, f"{split}.parquet").write_bytes(encode_parquet(IMAGES[indices], LABELS[indices], class_names))
    return directory


def write_image_split(directory, images, image_class_names):
    for index, (image, name) in enumerate(zip(images, image_class_names, strict=True)):
        Path(directory, name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(directory, name, f"{index}.png"))


def write_image_directories(directory, class_names, splits=("train", "test")):
    for split in splits:
        indices = TRAIN_INDICES if split == "train" else TEST_INDICES
        write_image_split(Path(directory, split), IMAGES[indices], [class_names[label] for label in LABELS[indices]])
    return directory


def write_mixed_size_jpegs(directory):
    """IMAGES, each enlarged to another size, in train/<class>/ and test/<class>/. Returns the test images' paths."""
    paths = []
    for index, (pixels, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        path = Path(directory, "train" if index in TRAIN_INDICES else "test", "abc"[label], f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((20 + index, 61 - index)).save(path)
        paths.append(str(path))
    return paths[len(TRAIN_INDICES) :]


def run_successfully(*arguments):
    result = run_mixfeat(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def evaluate_json(*arguments):
    return json.loads(run_successfully("evaluate", *arguments, "--json"))


def get_input_error(*arguments):
    """The stderr of a command that must exit with status 2."""
    result = run_mixfeat(*arguments)
    assert result.exit_code == 2, result.output
    return result.stderr
