"""Every format of the same data gives the same arrays, from every supported location."""

import dataclasses
import hashlib
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from data_files import (
    Arrays,
    assert_arrays_equal,
    assert_load_error,
    create_binary_files,
    create_chainer_files,
    create_image_files,
    create_parquet_files,
    create_python_files,
    encode_tar,
    encode_zip,
    get_batch_names,
    make_arrays,
    split_into_batches,
    to_flat_rows,
    write_files,
)

from cifar_runs.data import load_dataset
from cifar_runs.data.dataset import DatasetContent, Split
from cifar_runs.data.releases import RELEASES

WRITERS = [create_binary_files, create_python_files, create_chainer_files, create_image_files, create_parquet_files]
CIFAR10_ARRAYS, CIFAR100_ARRAYS = make_arrays(10), make_arrays(100)


def create_content(arrays, classes=10):
    return DatasetContent(Split(*arrays[:2]), Split(*arrays[2:]), classes)


def add_system_files(files):
    directories = {str(parent) for name in files for parent in Path(name).parents}
    system_files = (".DS_Store", "._0.png", "._cifar-10.npz", "Thumbs.db", "__MACOSX/train/x/._a", "notes.txt")
    return files | {
        f"{directory}/{system_file}": b"stray"
        for directory in directories
        if directory.count("/") < 2 or "cat" in directory
        for system_file in system_files
    }


@pytest.mark.parametrize("packing", ["direct", "parent", "tar.gz", "tar", "zip"])
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("classes", [10, 100])
def test_every_format_gives_the_same_arrays_and_digest(tmp_path, classes, writer, packing):
    arrays = CIFAR10_ARRAYS if classes == 10 else CIFAR100_ARRAYS
    files = add_system_files(writer(arrays, classes))
    if packing == "zip":
        files = {"copy (1).zip": encode_zip(files)}
    elif packing.startswith("tar"):
        files = {f"copy (1).{packing}": encode_tar(files, packing[4:])}
    parent = tmp_path / "mes données à moi"
    data_path = write_files(parent, files)
    dataset = load_dataset(f"CIFAR-{classes}", parent if packing == "parent" else data_path)
    assert_arrays_equal(dataset, arrays)
    assert (dataset.name, dataset.classes, dataset.official) == (f"cifar{classes}", classes, False)
    assert dataset.digest == create_content(arrays, classes).compute_digest()


@pytest.mark.parametrize("writer", WRITERS)
def test_read_only_data_loads_unmodified(tmp_path, writer):
    write_files(
        tmp_path,
        writer(CIFAR10_ARRAYS) | {"cifar-100-binary.tar.gz": encode_tar(create_binary_files(CIFAR100_ARRAYS, 100))},
    )
    mtimes_before = {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}
    for path in mtimes_before:
        path.chmod(0o555)
    assert_arrays_equal(load_dataset("cifar10", tmp_path), CIFAR10_ARRAYS)
    assert_arrays_equal(load_dataset("cifar100", tmp_path), CIFAR100_ARRAYS)
    assert {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]} == mtimes_before


@pytest.mark.parametrize("writer", WRITERS)
def test_parent_with_both_releases_loads_either(tmp_path, writer):
    cifar100_files = {name.replace("images/", "more/"): data for name, data in writer(CIFAR100_ARRAYS, 100).items()}
    write_files(tmp_path, writer(CIFAR10_ARRAYS) | cifar100_files)
    assert_arrays_equal(load_dataset("cifar10", tmp_path), CIFAR10_ARRAYS)
    assert_arrays_equal(load_dataset("cifar100", tmp_path), CIFAR100_ARRAYS)


@pytest.mark.parametrize(
    ("writer", "archive"), [(create_python_files, "cifar-10-python.tar.gz"), (create_image_files, "images.zip")]
)
def test_extracted_directory_is_preferred_to_its_archive(tmp_path, writer, archive):
    write_files(tmp_path, writer(CIFAR10_ARRAYS) | {archive: b"never opened"})
    assert_arrays_equal(load_dataset("cifar10", tmp_path), CIFAR10_ARRAYS)


def test_batch_file_path_and_nested_home_path_load(tmp_path, monkeypatch):
    directory = write_files(tmp_path / "binary", create_binary_files(CIFAR10_ARRAYS))
    assert_arrays_equal(load_dataset("cifar10", directory / "data_batch_1.bin"), CIFAR10_ARRAYS)
    assert_arrays_equal(load_dataset("custom", directory), CIFAR10_ARRAYS)
    write_files(
        tmp_path / ".chainer/dataset/pfnet/chainer/cifar",
        create_chainer_files(CIFAR10_ARRAYS) | create_chainer_files(CIFAR100_ARRAYS, 100),
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_arrays_equal(load_dataset("cifar100", Path("~/.chainer/dataset")), CIFAR100_ARRAYS)


def test_several_candidate_datasets_raise(tmp_path):
    (clean,), (noisy,) = (
        create_chainer_files(CIFAR10_ARRAYS).values(),
        create_chainer_files(make_arrays(seed=1)).values(),
    )
    write_files(tmp_path, {"clean.npz": clean, "noisy.npz": noisy})
    assert_load_error("cifar10", tmp_path, "clean.npz", "noisy.npz", "Pass one as --data")


def test_links_in_a_tar_archive_are_followed(tmp_path):
    directory = write_files(tmp_path, create_binary_files(CIFAR10_ARRAYS))
    (directory / "data_batch_2.bin").rename(directory / "a")
    (directory / "data_batch_2.bin").symlink_to("a")
    (directory / "b").hardlink_to(directory / "data_batch_3.bin")
    (directory / "unused").symlink_to("nowhere")
    with tarfile.open(tmp_path / "links.tgz", "w:gz") as archive:
        archive.add(directory, "./directory")
    assert_arrays_equal(load_dataset("cifar10", tmp_path / "links.tgz"), CIFAR10_ARRAYS)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("convert_labels", [np.ndarray.tolist, list, lambda labels: labels.astype(">i4")])
def test_python3_pickles_load_in_every_protocol(tmp_path, protocol, convert_labels):
    for index, (name, images, labels) in enumerate(split_into_batches(CIFAR10_ARRAYS, get_batch_names(10))):
        data = np.asarray(to_flat_rows(images), order="CF"[index % 2])
        batch = {b"data": data, "labels": convert_labels(labels), "filenames": [b"a.png", "é.png"]}
        (tmp_path / name).write_bytes(pickle.dumps(batch, protocol))
    assert_arrays_equal(load_dataset("cifar10", tmp_path), CIFAR10_ARRAYS)


def test_digest_depends_on_arrays_shapes_and_class_count():
    digests = {create_content(CIFAR10_ARRAYS).compute_digest(), create_content(CIFAR10_ARRAYS, 11).compute_digest()}
    for name, array in CIFAR10_ARRAYS._asdict().items():
        changed = array.copy()
        changed.flat[-1] ^= 1
        digests.add(create_content(CIFAR10_ARRAYS._replace(**{name: changed})).compute_digest())
    reshaped = Arrays(*(a.reshape(-1, 16, 64, 3) if a.ndim == 4 else a for a in CIFAR10_ARRAYS))
    assert len(digests | {create_content(reshaped).compute_digest()}) == 7


def test_official_cifar10_is_the_same_labelled_images_in_any_order(tmp_path, monkeypatch):
    official_content = create_content(CIFAR10_ARRAYS)
    digests = {
        "digest": official_content.compute_digest(),
        "unordered_digest": official_content.compute_unordered_digest(),
    }
    monkeypatch.setitem(RELEASES, "cifar10", dataclasses.replace(RELEASES["cifar10"], train_size=10, **digests))
    relabelled = CIFAR10_ARRAYS._replace(train_labels=CIFAR10_ARRAYS.train_labels[::-1])
    reordered = relabelled._replace(train_images=CIFAR10_ARRAYS.train_images[::-1])
    same, shuffled, mislabelled = (
        load_dataset("cifar10", write_files(tmp_path, create_chainer_files(arrays)))
        for arrays in (CIFAR10_ARRAYS, reordered, relabelled)
    )
    assert (same.official, shuffled.official, mislabelled.official) == (True, True, False)
    assert shuffled.digest != same.digest


@pytest.mark.parametrize(("layout", "writer"), [("binary", create_binary_files), ("python", create_python_files)])
def test_official_cifar100_needs_the_checksum_of_each_file(tmp_path, monkeypatch, layout, writer):
    files, release = writer(CIFAR100_ARRAYS, 100), RELEASES["cifar100"]
    official_layout = getattr(release, layout)
    checksums = tuple(
        (algorithm, hashlib.new(algorithm, data).hexdigest())
        for (algorithm, _), data in zip(official_layout.checksums, files.values(), strict=True)
    )
    patched_release = dataclasses.replace(release, **{layout: official_layout._replace(checksums=checksums)})
    monkeypatch.setitem(RELEASES, "cifar100", patched_release)
    assert load_dataset("cifar100", write_files(tmp_path, {"a.tar.gz": encode_tar(files)})).official
    assert load_dataset("cifar100", write_files(tmp_path, files)).official
    other_test = writer(CIFAR100_ARRAYS._replace(test_labels=CIFAR100_ARRAYS.test_labels ^ 1), 100)
    assert not load_dataset("cifar100", write_files(tmp_path, other_test)).official


def test_synthetic_dataset_has_a_fixed_digest():
    dataset = load_dataset("synthetic")
    assert (dataset.train_images.shape, dataset.test_images.shape) == ((1024, 32, 32, 3), (256, 32, 32, 3))
    assert (dataset.classes, dataset.official) == (10, False)
    assert set(dataset.train_labels) == set(dataset.test_labels) == set(range(10))
    assert dataset.digest == "ca0d0c04af237868a19c83d0f5cd2b5dba836f7e81fb92c7cf0eedf65f094f08"


def test_package_import_does_not_import_numpy():
    code = "import sys, cifar_runs.data; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
