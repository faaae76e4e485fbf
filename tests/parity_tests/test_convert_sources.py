"""Checkpoints as training scripts save them are read without running code, or refused with the real cause."""

import argparse
import collections
import datetime
import enum
import functools
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from parity_tests.checkpoints.readers import open_checkpoint
from parity_tests.convert import ConversionError, convert_checkpoint

WEIGHT = torch.arange(24.0).reshape(2, 3, 2, 2)
STATE_DICT = collections.OrderedDict({"stem.conv.weight": WEIGHT})
both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


class AttributeDict(dict):
    pass


class Stage(enum.Enum):
    FIT = "fit"


class Config:
    class Nested:
        pass

    def __init__(self):
        self.parent, self.nested = self, Config.Nested()


class CreatesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


HYPERPARAMETERS = {
    "numpy scalars": [np.float64(0.1), np.int32(3), np.bool_(True), np.str_("text"), np.datetime64("2020-01-01")],
    "numpy arrays": [np.ones((2, 3)).T, np.zeros(0), np.array(["cat"]), np.array([None]), np.ma.masked_all(2)],
    "generator states": [np.random.RandomState(0).get_state(), np.random.default_rng(0), torch.get_rng_state()],
    "standard library": [Path("data"), argparse.Namespace(lr=0.1), datetime.date(2020, 1, 1), range(3), {1}, b"\xff"],
    "containers": [collections.deque([1]), collections.defaultdict(list, a=[1]), collections.Counter("ab")],
    "user classes": AttributeDict(stage=Stage.FIT, config=Config(), by_stage={Stage.FIT: 1}, cls=Config),
    "torch objects": [
        torch.nn.Linear(2, 2),
        functools.partial(torch.optim.SGD, lr=1),
        torch.device("cuda"),
        torch.half,
    ],
}


def save_checkpoint(directory, content, is_zip=True, **options):
    torch.save(content, directory / "source.ckpt", _use_new_zipfile_serialization=is_zip, **options)
    return directory / "source.ckpt"


def assert_weight_is_converted(source):
    convert_checkpoint(source, source.with_name("model.npz"))
    assert np.array_equal(np.load(source.with_name("model.npz"))["stem/conv/W"], WEIGHT)


@both_formats
@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", HYPERPARAMETERS)
def test_objects_beside_the_state_dict_are_skipped(tmp_path, kind, protocol, is_zip):
    content = {"state_dict": STATE_DICT, "hyper_parameters": HYPERPARAMETERS[kind]}
    assert_weight_is_converted(save_checkpoint(tmp_path, content, is_zip, pickle_protocol=protocol))


@both_formats
def test_code_in_the_file_is_not_run(tmp_path, is_zip):
    content = {"state_dict": STATE_DICT, "callback": CreatesDirectory(tmp_path / "marker")}
    assert_weight_is_converted(save_checkpoint(tmp_path, content, is_zip))
    assert not (tmp_path / "marker").exists()


@both_formats
def test_tensors_saved_on_cuda_are_read(tmp_path, monkeypatch, is_zip):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    source = save_checkpoint(tmp_path, STATE_DICT, is_zip)
    assert b"cuda:3" in source.read_bytes()
    assert_weight_is_converted(source)


def test_archive_without_checksums_is_read(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        source = save_checkpoint(tmp_path, STATE_DICT)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_weight_is_converted(source)


@both_formats
def test_tensor_values_equal_those_saved(tmp_path, is_zip):
    matrix = torch.randn(4, 6, generator=torch.Generator().manual_seed(0)) * 10
    with_attribute = matrix.clone()
    with_attribute.note = Path("note")
    dtypes = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int16, torch.int8]
    dtypes += [torch.uint8, torch.bool, torch.complex64, torch.float8_e4m3fn]
    tensors = {str(dtype): matrix.to(dtype) for dtype in dtypes} | {
        "view": matrix[1:, ::2].T,
        "expanded": matrix[2].expand(3, 6),
        "scalar": matrix[3, 1],
        "empty": torch.zeros(0, 3),
        "negated": torch.complex(matrix, matrix).conj().imag,
        "parameter": torch.nn.Parameter(matrix),
        "with_attribute": with_attribute,
        "coo": matrix.relu().to_sparse(),
    }
    arrays = {"fortran": np.asfortranarray(matrix.numpy()), "big_endian": matrix.numpy().astype(">f4")}
    with open_checkpoint(save_checkpoint(tmp_path, tensors | arrays | {"lr": np.float32(0.5)}, is_zip)) as checkpoint:
        for name, tensor in tensors.items():
            assert checkpoint.read_array(name).tolist() == tensor.to_dense().tolist(), name
        for name, array in arrays.items():
            assert np.array_equal(checkpoint.read_array(name), array)
        assert checkpoint.read_array_or_scalar("lr") == 0.5


@both_formats
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": torch.nn.Linear(2, 2), "optimizer": {"step": torch.ones(())}}, r"'model' is a pickled torch\.nn"),
        ({"stem.conv.weight": WEIGHT.to("meta")}, "meta device"),
    ],
)
def test_unreadable_weights_are_refused_with_the_cause(tmp_path, content, message, is_zip):
    with pytest.raises(ConversionError, match=message):
        assert_weight_is_converted(save_checkpoint(tmp_path, content, is_zip))


def test_other_formats_are_named(tmp_path):
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(STATE_DICT))
    for name, members in (("script.pt", ["model/data.pkl", "model/constants.pkl"]), ("other.zip", ["notes.txt"])):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for member in members:
                archive.writestr(member, "")
    for name, message in (("plain.pkl", "did not write"), ("script.pt", "TorchScript"), ("other.zip", "neither")):
        with pytest.raises(ConversionError, match=message):
            assert_weight_is_converted(tmp_path / name)


def test_truncated_legacy_file_is_refused_at_every_length(tmp_path):
    source = save_checkpoint(tmp_path, STATE_DICT, is_zip=False)
    content = source.read_bytes()
    for length in range(1, len(content)):
        source.write_bytes(content[:length])
        with pytest.raises(ConversionError, match="damaged or truncated"):
            assert_weight_is_converted(source)


@pytest.mark.parametrize("metadata", [{"sha256": "ab" * 32}, {"sha256": "ab" * 32, "epoch": "3"}])
def test_foreign_sha256_metadata_is_not_taken_as_a_checksum(tmp_path, metadata):
    save_file({"stem.conv.weight": WEIGHT.numpy()}, tmp_path / "checkpoint.safetensors", metadata)
    assert_weight_is_converted(tmp_path / "checkpoint.safetensors")


def test_safetensors_whose_header_length_spells_pk_is_read(tmp_path):
    source, arrays = tmp_path / "source.safetensors", {"stem.conv.weight": WEIGHT.numpy()}
    save_file(arrays, source, {"note": ""})
    padding = int.from_bytes(b"PK", "little") - int.from_bytes(source.read_bytes()[:8], "little")
    save_file(arrays, source, {"note": "x" * padding})
    assert source.read_bytes().startswith(b"PK")
    assert_weight_is_converted(source)
