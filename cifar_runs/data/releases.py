"""The two official releases: their URLs, file layouts and checksums."""

import re
from dataclasses import dataclass
from typing import NamedTuple

IMAGE_SIZE = 32
PIXEL_BYTES = 3 * IMAGE_SIZE * IMAGE_SIZE


class Layout(NamedTuple):
    """The binary or the Python version of a release."""

    directory: str
    train_files: tuple[str, ...]
    test_file: str
    class_names_file: str
    # Published (algorithm, checksum) of each file, for a release whose content digest is not known.
    checksums: tuple[tuple[str, str], ...] = ()

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.train_files, self.test_file)


@dataclass(frozen=True)
class Release:
    """CIFAR-10 or CIFAR-100 as it was published: its files, sizes and checksums."""

    name: str
    title: str
    class_names: tuple[str, ...]
    url: str  # of the binary version
    md5: str
    binary: Layout
    python: Layout
    label_bytes: int  # at the start of a binary record; the last is the class
    label_key: str  # in a pickle
    train_size: int = 50_000
    digest: str | None = None
    unordered_digest: str | None = None

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def standard_names(self) -> set[str]:
        """The names of the official archives, their directories and Chainer's cache file, without extensions."""
        stem = self.title.lower()
        return {stem, f"{stem}-binary", f"{stem}-python", self.binary.directory, self.python.directory}


CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CIFAR100_CLASSES = (
    "apple", "aquarium_fish", "baby", "bear", "beaver", "bed", "bee", "beetle", "bicycle", "bottle", "bowl", "boy",
    "bridge", "bus", "butterfly", "camel", "can", "castle", "caterpillar", "cattle", "chair", "chimpanzee", "clock",
    "cloud", "cockroach", "couch", "crab", "crocodile", "cup", "dinosaur", "dolphin", "elephant", "flatfish",
    "forest", "fox", "girl", "hamster", "house", "kangaroo", "keyboard", "lamp", "lawn_mower", "leopard", "lion",
    "lizard", "lobster", "man", "maple_tree", "motorcycle", "mountain", "mouse", "mushroom", "oak_tree", "orange",
    "orchid", "otter", "palm_tree", "pear", "pickup_truck", "pine_tree", "plain", "plate", "poppy", "porcupine",
    "possum", "rabbit", "raccoon", "ray", "road", "rocket", "rose", "sea", "seal", "shark", "shrew", "skunk",
    "skyscraper", "snail", "snake", "spider", "squirrel", "streetcar", "sunflower", "sweet_pepper", "table", "tank",
    "telephone", "television", "tiger", "tractor", "train", "trout", "tulip", "turtle", "wardrobe", "whale",
    "willow_tree", "wolf", "woman", "worm",
)  # fmt: skip

_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))

RELEASES = {
    "cifar10": Release(
        name="cifar10",
        title="CIFAR-10",
        class_names=CIFAR10_CLASSES,
        url="https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        md5="c32a1d4ab5d03f1284b67883e8d87530",
        binary=Layout(
            "cifar-10-batches-bin", tuple(f"{name}.bin" for name in _BATCHES), "test_batch.bin", "batches.meta.txt"
        ),
        python=Layout("cifar-10-batches-py", _BATCHES, "test_batch", "batches.meta"),
        label_bytes=1,
        label_key="labels",
        # Computed from binary files that have the SHA-1 checksums listed in MXNet's gluon/data/vision.
        digest="f4519621c27d390bc5dd5c9fcf5f334042785b2da6c0721285991d9b83cced87",
        unordered_digest="b6b5a79dfe27f018e70cc107d34c4b57803003b612cacd4dc8983fef7dbb8696",
    ),
    "cifar100": Release(
        name="cifar100",
        title="CIFAR-100",
        class_names=CIFAR100_CLASSES,
        url="https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        md5="03b5dce01913d631647c71ecec9e9cb8",
        binary=Layout(
            "cifar-100-binary",
            ("train.bin",),
            "test.bin",
            "fine_label_names.txt",
            checksums=(  # from MXNet's gluon/data/vision/datasets.py
                ("sha1", "e207cd2e05b73b1393c74c7f5e7bea451d63e08e"),
                ("sha1", "8fb6623e830365ff53cf14adec797474f5478006"),
            ),
        ),
        python=Layout(
            "cifar-100-python",
            ("train",),
            "test",
            "meta",
            checksums=(  # from torchvision's datasets/cifar.py
                ("md5", "16019d7e3df5f24257cddd939b257f8d"),
                ("md5", "f0ef6b0ae62326f3e7ffdfab6717acfc"),
            ),
        ),
        label_bytes=2,
        label_key="fine_labels",
    ),
}


def find_named_release(name: str) -> Release | None:
    """The release that a file, directory or config name mentions, or None."""
    match = re.search(r"cifar[-_ ]?(100?)(?![0-9])", name.lower())
    return RELEASES[f"cifar{match[1]}"] if match else None


def is_in_published_order(name: str, digest: str) -> bool:
    """Whether official data with `digest` is in the published order.

    A release without a known digest is recognised only by its files' checksums, which imply that order.
    """
    return name in RELEASES and RELEASES[name].digest in (None, digest)
