"""Case directories: cases.json, and one safetensors file for each case in inputs/, expected/ and actual/.

A network's case also has a file in activations/.

The package ships one, recorded from Chainer 4.4.0. It replaces the reference where Chainer is not installed.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from parity_tests.atomic import write_atomically
from parity_tests.backends import CASE_KINDS
from parity_tests.backends.registry import get_backend, is_chainer_installed
from parity_tests.comparison.arrays import Arrays, compare_arrays
from parity_tests.comparison.codes import Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, merge_results
from parity_tests.errors import CouldNotCheck

RECORDING_DIRECTORY = Path(__file__).with_name("recorded")
FORMAT, VERSION = "mixfeat-cases", 1
MANIFEST = "cases.json"
FLOAT64_TOLERANCE_RATIO = 2.0**-29  # float64's eps divided by float32's
ACTIVATION_MODES = {True: "training", False: "inference"}  # by `train`, in the order of the calls
_MAX_FILE_BYTES = 256 * 2**20


class CaseLayer(NamedTuple):
    name: str
    kind: str  # "conv", "norm" or "linear"
    settings: dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    settings: dict[str, Any]
    inputs: Arrays  # floats are float32, so that they have the same values in either precision
    expected: Arrays = field(default_factory=dict)  # float64
    tolerances: dict[str, float] = field(default_factory=dict)  # for results in float32
    layers: tuple[CaseLayer, ...] = ()  # of a network, in order of execution
    activations: Arrays = field(default_factory=dict)  # of those layers, in float64, by `get_activation_key`

    @property
    def parameter_names(self) -> list[str]:
        """In an optimiser's case, the inputs that come with gradients."""
        return [name for name in self.inputs if f"grad.{name}" in self.inputs]

    def cast_inputs(self, dtype: str) -> Arrays:
        """Copies of the inputs, with floats in `dtype`."""
        return {name: x.astype(dtype) if x.dtype.kind == "f" else x.copy() for name, x in self.inputs.items()}

    def compare_results(
        self, title: Text, actual: Mapping[str, Any], dtype: str, keys: Iterable[str] | None = None
    ) -> Result:
        """Compare the arrays `keys` (by default all), which must have `dtype`, with the expected ones."""
        scale = FLOAT64_TOLERANCE_RATIO if dtype == "float64" else 1.0
        results = (
            compare_arrays(key, actual.get(key), self.expected[key].astype(dtype), scale * self.tolerances[key])
            for key in (self.expected if keys is None else keys)
        )
        return merge_results(title, results)


def get_activation_key(train: bool, layer: str, endpoint: str) -> str:
    """`endpoint` is "x" for the layer's input, or "y" for its output."""
    return f"{ACTIVATION_MODES[train]}.{layer}.{endpoint}"


def describe_reference() -> Text:
    """The installed Chainer or, without one, the recording."""
    if is_chainer_installed():
        backend = get_backend("chainer")
        return Title.LIVE_REFERENCE(framework=backend.name, version=backend.version)
    return Title.RECORDED_REFERENCE(name=read_cases(RECORDING_DIRECTORY, ())[0])


def write_cases(directory: Path, reference: str, cases: Sequence[Case]) -> None:
    for path, content in encode_cases(directory, reference, cases).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)


def encode_cases(directory: Path, reference: str, cases: Sequence[Case]) -> dict[Path, bytes]:
    """The content of each file of a case directory. The manifest is last, so that it marks a complete directory."""
    contents = {}
    entries: list[dict[str, Any]] = []
    for case in cases:
        entries.append({"name": case.name, "kind": case.kind, "settings": case.settings, "allowance": case.tolerances})
        contents[get_case_path(directory, "inputs", case.name)] = _encode_arrays(case.inputs)
        contents[get_case_path(directory, "expected", case.name)] = _encode_arrays(case.expected)
        if case.layers:
            entries[-1]["layers"] = [layer._asdict() for layer in case.layers]
            contents[get_case_path(directory, "activations", case.name)] = _encode_arrays(case.activations)
    manifest = {"format": FORMAT, "version": VERSION, "reference": reference, "cases": entries}
    return contents | {directory / MANIFEST: json.dumps(manifest, indent=1).encode() + b"\n"}


def read_cases(directory: Path, kinds: Iterable[str] = CASE_KINDS) -> tuple[str, list[Case]]:
    """Return the name of the reference, and the cases of `kinds`."""
    path = directory / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT or manifest["version"] != VERSION:
            actual_format = f"{manifest['format']} version {manifest['version']!r}"
            raise CouldNotCheck(f"{path} is {actual_format}; this program reads {FORMAT} version {VERSION}.")
        for entry in manifest["cases"]:
            _validate_entry(entry)
        cases = [_read_case(directory, entry) for entry in manifest["cases"] if entry["kind"] in kinds]
        return str(manifest["reference"]), cases
    except OSError as error:
        raise CouldNotCheck(f"{path} cannot be read ({error.strerror}). `mixfeat cases export` writes it.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CouldNotCheck(f"{path} is not a list of cases ({type(error).__name__}: {error}).") from None


def get_case_path(directory: Path, subdirectory: str, name: str) -> Path:
    return directory / subdirectory / f"{name}.safetensors"


def write_arrays(directory: Path, subdirectory: str, name: str, arrays: Arrays) -> None:
    (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    write_atomically(get_case_path(directory, subdirectory, name), _encode_arrays(arrays))


def read_arrays(directory: Path, subdirectory: str, name: str) -> Arrays:
    path = get_case_path(directory, subdirectory, name)
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise CouldNotCheck(f"{path} is over {_MAX_FILE_BYTES // 2**20} MiB, far more than any case needs.")
        return load_file(path)
    except (OSError, SafetensorError, TypeError, AttributeError) as error:  # the last two: a dtype that NumPy lacks
        raise CouldNotCheck(f"{path} cannot be read as safetensors ({error}).") from None


def _encode_arrays(arrays: Arrays) -> bytes:
    return save({key: np.array(array, order="C") for key, array in arrays.items()})


def _validate_entry(entry: dict[str, Any]) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]*", entry["name"]) or entry["kind"] not in CASE_KINDS:
        raise ValueError(f"no case can have the name {entry['name']!r} and the kind {entry['kind']!r}")
    if not all(0 <= tolerance < math.inf for tolerance in entry["allowance"].values()):
        raise ValueError(f"a value in the `allowance` of {entry['name']} is negative or not finite")


def _read_case(directory: Path, entry: dict[str, Any]) -> Case:
    inputs, expected = (read_arrays(directory, subdirectory, entry["name"]) for subdirectory in ("inputs", "expected"))
    if expected.keys() != entry["allowance"].keys():
        raise ValueError(f"the `allowance` of {entry['name']} does not have the keys of its expected results")
    layers = tuple(CaseLayer(**layer) for layer in entry.get("layers", ()))
    activations = read_arrays(directory, "activations", entry["name"]) if layers else {}
    keys = {
        get_activation_key(train, layer.name, end) for train in ACTIVATION_MODES for layer in layers for end in "xy"
    }
    if activations.keys() != keys:
        raise ValueError(f"the `layers` of {entry['name']} are not those of its activations")
    settings = dict(entry["settings"])
    return Case(entry["name"], entry["kind"], settings, inputs, expected, entry["allowance"], layers, activations)
