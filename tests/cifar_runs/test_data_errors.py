"""Invalid input raises an error that names the file and the cause, before memory is allocated or code is run."""

import gzip
import io
import os
import pickle
import struct
import tarfile
import tracemalloc

import numpy as np
import pytest
from data_files import (
    assert_load_error,
    create_binary_files,
    create_chainer_files,
    create_image_files,
    create_parquet_files,
    create_python_files,
    encode_tar,
    encode_zip,
    make_arrays,
    write_files,
)

from cifar_runs.data import checks

CIFAR10_ARRAYS, CIFAR100_ARRAYS = make_arrays(10), make_arrays(100)


def create_tar_gz_files(arrays, classes=10):
    return {"download.tar.gz": encode_tar(create_binary_files(arrays, classes))}


def create_zip_files(arrays, classes=10):
    return {"download.zip": encode_zip(create_python_files(arrays, classes))}


WRITERS = [
    create_binary_files,
    create_python_files,
    create_chainer_files,
    create_image_files,
    create_parquet_files,
    create_tar_gz_files,
    create_zip_files,
]


def test_invalid_name_or_path_raises(tmp_path):
    assert_load_error("cifar1000", None, "Did you mean 'cifar100'")
    assert_load_error("synthetic", tmp_path, "Leave out --data")
    assert_load_error("custom", None, "needs --data")
    assert_load_error("cifar10", tmp_path / "absent", "absent", "does not exist")
    assert_load_error("cifar10", tmp_path, tmp_path, "no supported dataset")
    os.mkfifo(tmp_path / "pipe")
    assert_load_error("cifar10", tmp_path / "pipe", "pipe", "not a regular file")
    assert_load_error("cifar10", write_files(tmp_path, {"cifar.h5": b"\x89HDF"}), "an unsupported format", "npz")


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2 + 1], "truncated"),
        (lambda data: b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (lambda data: b"", "is empty"),
    ],
)
def test_damaged_file_error_names_the_file(tmp_path, writer, damage, cause):
    files = writer(CIFAR10_ARRAYS)
    name = list(files)[-1]
    assert_load_error("cifar10", write_files(tmp_path, files | {name: damage(files[name])}), name, cause)


@pytest.mark.parametrize("writer", WRITERS)
def test_wrong_release_error_suggests_the_other(tmp_path, writer):
    path = write_files(tmp_path / "a", writer(CIFAR100_ARRAYS, 100))
    assert_load_error("cifar10", path.parent, path, "CIFAR-100", "--dataset cifar100")
    path = write_files(tmp_path / "b", writer(CIFAR10_ARRAYS))
    assert_load_error("cifar100", path, path, "--dataset cifar10")


def test_class_directory_named_train_is_not_a_split(tmp_path):
    files = create_image_files(CIFAR100_ARRAYS, names=["train", *map(str, range(99))])
    assert_load_error("cifar10", write_files(tmp_path, files), "--dataset cifar100")


@pytest.mark.parametrize("writer", [create_binary_files, create_python_files])
def test_foreign_or_missing_batch_file_raises(tmp_path, writer):
    files = writer(CIFAR10_ARRAYS)
    name = list(files)[2]
    files[name] = next(iter(writer(CIFAR100_ARRAYS, 100).values()))
    assert_load_error("cifar10", write_files(tmp_path, files), name, "CIFAR-100")
    (tmp_path / name).unlink()
    assert_load_error("cifar10", tmp_path, "lacks data_batch_3")


@pytest.mark.parametrize(
    ("writer", "location"),
    [
        (create_binary_files, "data_batch_1.bin"),
        (create_python_files, "data_batch_1"),
        (create_chainer_files, "npz, train_y"),
    ],
)
@pytest.mark.parametrize("label", [10, 99])
def test_out_of_range_label_raises(tmp_path, writer, location, label):
    labels = CIFAR10_ARRAYS.train_labels.copy()
    labels[1] = label
    labels[2] = 11
    path = write_files(tmp_path, writer(CIFAR10_ARRAYS._replace(train_labels=labels)))
    assert_load_error("cifar10", path, location, f"label {label} of image 1 is out of range", "0 to 9")


def test_pickle_code_is_not_executed(tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for protocol in (0, 2, 5):
        files = create_python_files(CIFAR10_ARRAYS) | {
            "cifar-10-batches-py/test_batch": pickle.dumps(MkdirPayload(), protocol)
        }
        assert_load_error("cifar10", write_files(tmp_path, files), "test_batch", "mkdir", "No code was run")
    assert not (tmp_path / "ran").exists()


def test_archive_member_names_are_escaped_and_not_extracted(tmp_path):
    files = create_image_files(CIFAR10_ARRAYS) | {
        "images/test/\x1b[2J\n/1.png": b"x",
        f"{'../' * 9}{tmp_path}/out": b"x",
    }
    assert_load_error("cifar10", write_files(tmp_path, {"a.tar": encode_tar(files, "")}), r"\x1b[2J\n")
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]


def test_tar_truncated_at_a_member_boundary_raises(tmp_path):
    archive_bytes = encode_tar(create_image_files(CIFAR10_ARRAYS), "")
    with tarfile.open(fileobj=io.BytesIO(archive_bytes)) as archive:
        last_offset = archive.getmembers()[-1].offset
    for content in (
        archive_bytes[:last_offset],
        archive_bytes[: last_offset + 100],
        archive_bytes[:last_offset] + b"?" + archive_bytes[last_offset + 1 :],
    ):
        assert_load_error("cifar10", write_files(tmp_path, {"a.tar": content}), "a.tar", "truncated")


def test_zip_with_corrupt_central_directory_raises(tmp_path):
    content = bytearray(encode_zip(create_image_files(CIFAR10_ARRAYS)))
    penultimate_offset = content.rindex(b"PK\x01\x02", 0, content.rindex(b"PK\x01\x02"))
    content[penultimate_offset + 32] = 255  # the length of its comment
    assert_load_error("cifar10", write_files(tmp_path, {"a.zip": content}), "a.zip", "damaged")


def create_tar_declaring(size, member_type):
    member = tarfile.TarInfo("data_batch_1.bin")
    member.size, member.type = size, member_type
    return {"a.tar.gz": gzip.compress(member.tobuf(tarfile.GNU_FORMAT) + bytes(2048))}


def create_npz_declaring(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": shape})
    names = ("train_x", "train_y", "test_x", "test_y")
    return {"a.npz": encode_zip({f"{name}.npy": header.getvalue() for name in names})}


def create_pickle_files(instructions):
    return create_python_files(CIFAR10_ARRAYS) | {"cifar-10-batches-py/data_batch_1": instructions}


BILLION = struct.pack("<I", 10**9)
OVERSIZED_HEADERS = {
    "tar member": (create_tar_declaring(2**40, tarfile.REGTYPE), "the limit is"),
    "tar name": (create_tar_declaring(2**31, tarfile.GNUTYPE_LONGNAME), "the limit is"),
    "npz over the limit": (create_npz_declaring((10**9, 3072)), "the limit is"),
    "npz under the limit": (create_npz_declaring((10**6, 3072)), "declares 3,072,000,000 bytes and has 0"),
    "pickle memo": (create_pickle_files(b"\x80\x02}r" + BILLION + b"."), "has no 'data'"),
    "pickle key": (create_pickle_files(b"\x80\x02})" + b"q\x00h\x00\x86" * 64 + b"Ns."), "expected a string"),
    "pickle bytes": (create_pickle_files(b"\x80\x03B" + BILLION + b"."), "truncated"),
    "pickle array": (create_pickle_files(b"}U\x04datacnumpy\nndarray\nJ" + BILLION + b"\x85Rs."), "expected an array"),
}


@pytest.mark.parametrize("case", OVERSIZED_HEADERS)
def test_oversized_header_raises_before_allocation(tmp_path, case):
    files, cause = OVERSIZED_HEADERS[case]
    path = write_files(tmp_path, files)
    assert_load_error("cifar10", path, path, cause)  # warm-up, so that imports are not measured
    tracemalloc.start()
    try:
        assert_load_error("cifar10", path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize(
    ("writer", "limit", "value"),
    [
        *((writer, "MAX_IMAGES", 9) for writer in WRITERS),
        *((writer, "MAX_BYTES", 30_000) for writer in WRITERS),
        (create_image_files, "MAX_CLASSES", 9),
        (create_python_files, "MAX_PICKLE_STEPS", 20),
    ],
)
def test_readers_enforce_limits(tmp_path, monkeypatch, writer, limit, value):
    monkeypatch.setattr(checks, limit, value)
    assert_load_error("cifar10", write_files(tmp_path, writer(CIFAR10_ARRAYS)), "limit", f"{value:,}")
