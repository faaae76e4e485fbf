"""Builders of small datasets in every supported format, independent of the readers."""

import io
import json
import struct
import tarfile
import zipfile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from cifar_runs.common.errors import InputError
from cifar_runs.data import load_dataset

CIFAR10_NAMES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


class Arrays(NamedTuple):
    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray


def make_arrays(classes=10, size=(32, 32), seed=0):
    """One training image of each class, and five test images."""
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 256, (classes + 5, *size, 3), np.uint8)
    return Arrays(images[5:], rng.permutation(classes), images[:5], rng.integers(0, classes, 5))


def assert_arrays_equal(dataset, arrays):
    for name, expected in arrays._asdict().items():
        actual = getattr(dataset, name)
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.c_contiguous and actual.flags.writeable


def assert_load_error(name, path, *phrases):
    with pytest.raises(InputError) as exc_info:
        load_dataset(name, path)
    message = str(exc_info.value)
    assert "\n" not in message
    for phrase in phrases:
        assert str(phrase) in message
    return message


def to_flat_rows(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def split_into_batches(arrays, names):
    images = [*np.array_split(arrays.train_images, len(names) - 1), arrays.test_images]
    labels = [*np.array_split(arrays.train_labels, len(names) - 1), arrays.test_labels]
    return zip(names, images, labels, strict=True)


def get_batch_names(classes):
    return [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if classes == 10 else ["train", "test"]


def create_binary_files(arrays, classes=10):
    directory = "cifar-10-batches-bin" if classes == 10 else "cifar-100-binary"
    files = {}
    for name, images, labels in split_into_batches(arrays, get_batch_names(classes)):
        label_columns = [labels] if classes == 10 else [labels // 5, labels]
        records = np.column_stack([*(column.astype(np.uint8) for column in label_columns), to_flat_rows(images)])
        files[f"{directory}/{name}.bin"] = records.tobytes()
    return files


def encode_python2_pickle(pixels, labels, key=b"labels"):
    """The instructions that Python 2.7's cPickle writes for a batch, with NumPy 1.16."""
    return b"".join(
        [
            b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04",
            b"K\x00\x85U\x01b\x87Rq\x05(K\x01M" + struct.pack("<H", len(pixels)) + b"M\x00\x0c\x86",
            b"cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07",
            b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb",
            b"\x89T" + struct.pack("<I", pixels.size) + pixels.tobytes() + b"tb",
            b"U" + bytes([len(key)]) + key + b"q\x08]q\t(",
            *(b"K" + bytes([label]) for label in labels),
            b"eU\x0bbatch_labelq\nU\x15training batch 1 of 5q\x0bU\tfilenamesq\x0c]q\r(U\x05a.pngq\x0eeu.",
        ]
    )


def create_python_files(arrays, classes=10):
    directory, key = ("cifar-10-batches-py", b"labels") if classes == 10 else ("cifar-100-python", b"fine_labels")
    return {
        f"{directory}/{name}": encode_python2_pickle(to_flat_rows(images), labels, key)
        for name, images, labels in split_into_batches(arrays, get_batch_names(classes))
    }


def encode_npz(save=np.savez, **arrays):
    stream = io.BytesIO()
    save(stream, **arrays)
    return stream.getvalue()


def encode_keras_npz(arrays, save=np.savez, **overrides):
    arrays_by_key = dict(zip(("x_train", "y_train", "x_test", "y_test"), arrays, strict=True))
    return encode_npz(save, **(arrays_by_key | overrides))


def create_chainer_files(arrays, classes=10):
    content = encode_npz(
        train_x=to_flat_rows(arrays.train_images),
        train_y=arrays.train_labels.astype(np.uint8),
        test_x=to_flat_rows(arrays.test_images),
        test_y=arrays.test_labels.astype(np.uint8),
    )
    return {f"cifar-{classes}.npz": content}


def encode_image(pixels, image_format="PNG", **options):
    stream = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(stream, image_format, **options)
    return stream.getvalue()


def create_image_files(arrays, classes=10, names=None):
    names = names or (CIFAR10_NAMES if classes == 10 else [str(label) for label in range(classes)])
    return {
        f"images/{split}/{names[label]}/{index}.png": encode_image(image)
        for split, images, labels in (("train", *arrays[:2]), ("test", *arrays[2:]))
        for index, (image, label) in enumerate(zip(images, labels, strict=True))
    }


def encode_parquet(images, labels, names=None, column="label", **extra_columns):
    """A Parquet file with the columns and the metadata that Hugging Face's library writes."""
    table = pa.table(
        {"img": [{"bytes": encode_image(image), "path": None} for image in images], **extra_columns, column: labels}
    )
    if names:
        features = {"img": {"_type": "Image"}, column: {"names": names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    stream = io.BytesIO()
    pq.write_table(table, stream, row_group_size=4)
    return stream.getvalue()


def create_parquet_files(arrays, classes=10):
    files, names = {}, [f"class {label}" for label in range(classes)]
    for split, images, labels in (("train", *arrays[:2]), ("test", *arrays[2:])):
        if classes == 100:
            name, content = (
                "cifar100/cifar100",
                encode_parquet(images, labels, names, "fine_label", coarse_label=labels // 5),
            )
        else:
            name, content = "cifar10/plain_text", encode_parquet(images, labels, names)
        files[f"{name}/{split}-00000-of-00001.parquet"] = content
    return files


def encode_tar(files, compression="gz"):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def encode_zip(files, compression=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return stream.getvalue()


def write_files(directory, files):
    """Write `files` under `directory`, and return the top-level file or directory of the first."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory / next(iter(files)).split("/")[0]
