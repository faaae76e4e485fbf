"""Seeded property tests: a reader returns the right arrays or raises InputError, and does nothing else."""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from data_files import (
    assert_arrays_equal,
    create_binary_files,
    create_image_files,
    create_python_files,
    encode_keras_npz,
    encode_tar,
    encode_zip,
    make_arrays,
    write_files,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from cifar_runs.common.errors import InputError
from cifar_runs.data import load_dataset, pickles

# NumPy warns about some damaged headers before it raises.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")

CUSTOM_ARRAYS, CIFAR10_ARRAYS = make_arrays(3, (5, 6)), make_arrays(10)
CHECKSUMMED = {
    "npz": {"custom.npz": encode_keras_npz(CUSTOM_ARRAYS)},
    "compressed npz": {"custom.npz": encode_keras_npz(CUSTOM_ARRAYS, np.savez_compressed)},
    "png": create_image_files(CUSTOM_ARRAYS, 3),
    "zip": {"custom.zip": encode_zip(create_image_files(CUSTOM_ARRAYS, 3))},
    "tar.gz": {"custom.tar.gz": encode_tar(create_image_files(CUSTOM_ARRAYS, 3))},
    "tar of png": {"custom.tar": encode_tar(create_image_files(CUSTOM_ARRAYS, 3), "")},
}


def create_seeded_settings(example_count):
    return settings(max_examples=example_count, derandomize=True, deadline=None, database=None)


def load_files(files):
    with tempfile.TemporaryDirectory() as directory:
        return load_dataset("custom", write_files(Path(directory), files))


def mutate_one_file(data, files, truncate):
    """Truncate one of `files` or change one byte. Returns the new files, and the original bytes from that position."""
    name = data.draw(st.sampled_from(list(files)), label="file")
    content = bytearray(files[name])
    # Headers and trailers are at the two ends, so those positions are sampled more often.
    position = data.draw(st.integers(-len(content), len(content) - 1) | st.integers(-100, 100), label="position")
    if truncate:
        del content[position:]
    else:
        content[position] ^= data.draw(st.integers(1, 255), label="bits")
    return files | {name: bytes(content)}, files[name][position:]


@create_seeded_settings(25)
@given(
    arrays=st.builds(make_arrays, st.integers(2, 12), st.tuples(st.integers(5, 9), st.integers(5, 9)), st.integers(0)),
    writer=st.sampled_from(
        [lambda a: {"a.npz": encode_keras_npz(a)}, lambda a: create_image_files(a, len(a.train_labels))]
    ),
    pack=st.sampled_from([dict, lambda f: {"a.zip": encode_zip(f)}, lambda f: {"a.tar.bz2": encode_tar(f, "bz2")}]),
)
def test_written_arrays_load_unchanged(arrays, writer, pack):
    assert_arrays_equal(load_files(pack(writer(arrays))), arrays)


@pytest.mark.parametrize("data_format", CHECKSUMMED)
@create_seeded_settings(100)
@given(data=st.data(), truncate=st.booleans())
def test_corrupt_checksummed_file_raises_or_loads_unchanged(data_format, data, truncate):
    with suppress(InputError):
        assert_arrays_equal(load_files(mutate_one_file(data, CHECKSUMMED[data_format], truncate)[0]), CUSTOM_ARRAYS)


@pytest.mark.parametrize("writer", [create_binary_files, create_python_files])
@create_seeded_settings(100)
@given(data=st.data(), truncate=st.booleans())
def test_corrupt_batch_file_raises_or_changes_at_most_one_value(writer, data, truncate):
    """Batch files have no checksum: a changed pixel, label or order flag makes another valid file."""
    files, original_tail = mutate_one_file(data, writer(CIFAR10_ARRAYS), truncate)
    with suppress(InputError):
        dataset = load_files(files)
        if truncate:
            assert writer is create_binary_files and len(original_tail) % 3073 == 0
        elif not (writer is create_python_files and original_tail.startswith(b"\x89T")):
            assert sum((getattr(dataset, name) != array).sum() for name, array in CIFAR10_ARRAYS._asdict().items()) <= 1


INSTRUCTIONS = [
    *(bytes([opcode]) for opcode in b"(}])NtldaesuRb0\x85\x86\x87\x89\x93\x94"),
    *(b"K\x01", b"U\x04data", b"U\x02u1", b"q\x00", b"h\x00", b"cnumpy\ndtype\n", b"c_codecs\nencode\n"),
]


@create_seeded_settings(200)
@given(st.lists(st.sampled_from(INSTRUCTIONS), max_size=8))
def test_arbitrary_pickle_instructions_give_arrays_or_an_error(instructions):
    with suppress(InputError):
        arrays = pickles.read_arrays("file", b"}U\x04data" + b"".join(instructions) + b"s.", ("data",))
        assert all(array.dtype.kind in "iu" for array in arrays.values())
