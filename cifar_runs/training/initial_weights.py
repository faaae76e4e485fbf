"""`--init-from`: initialising a new run with the weights of a source run."""

import contextlib
import hashlib
import re
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cifar_runs.common.errors import InputError
from cifar_runs.protocol.settings import InitialWeights
from cifar_runs.storage import checkpoints
from cifar_runs.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    import numpy as np

# Matches the state of a method's layers, and the attributes that a user's layers store beside their weights.
_NON_MODEL_KEY = re.compile(r"(^|\.)(mixup|on_input|join|mixfeat|method_layers|(before|after)_(conv|bn)\d?)\.|#")


def apply_initial_weights(
    source: InitialWeights, initial_state: "dict[str, np.ndarray]", class_count: int
) -> "dict[str, np.ndarray]":
    """`initial_state` with the weights of `source` copied into it.

    These keep their initial values: the optimiser's state, the classifier if the class count differs, and any layer
    of a method that the source run lacks.
    """
    current, source_state = _read_weights(source.run)
    if current.sha256 != source.sha256:
        raise InputError(f"The weights in {source.run} have changed since this command started.")
    model_keys, source_keys = _get_model_keys(initial_state), _get_model_keys(source_state)
    if unmatched_keys := sorted(model_keys ^ source_keys):
        raise InputError(
            f"--init-from needs the same model, and the one in {source.run} differs in {len(unmatched_keys)} of its "
            f"tensors, such as {unmatched_keys[0]}."
        )
    for name in sorted(model_keys):
        shape, source_shape = initial_state[name].shape, source_state[name].shape
        is_classifier = shape[:1] == (class_count,) and shape[1:] == source_shape[1:]
        if shape != source_shape and not is_classifier:
            raise InputError(
                f"--init-from needs the same model, and {name} has shape {source_shape} in {source.run} "
                f"but {shape} in this run."
            )
    return initial_state | {
        name: source_state[name].astype(array.dtype)
        for name, array in initial_state.items()
        if name in source_state and source_state[name].shape == array.shape
    }


def find_weights(run: str | Path) -> InitialWeights:
    """The name and hash of the weights in the run directory `run`. Raises InputError."""
    directory = Path(run).expanduser().resolve()
    if not (directory / checkpoints.CHECKPOINT_FILE).is_file():
        raise InputError(f"--init-from needs a run directory, and {directory} has no {checkpoints.CHECKPOINT_FILE}.")
    file_status = (directory / checkpoints.CHECKPOINT_FILE).stat()
    return _read_weights_cached(directory, file_status.st_ino, file_status.st_mtime_ns)


def read_preprocessing_settings(source: InitialWeights | None) -> dict[str, Any]:
    """The defaults of `image_size` and `normalization`: those that the weights of `source` were trained with."""
    if source:
        with contextlib.suppress(InputError):  # the weights can be used without a config
            settings = RunDirectory(source.run).read_required_config()["settings"]
            return {name: settings[name] for name in ("image_size", "normalization")}
    return {"image_size": None, "normalization": "dataset"}


@lru_cache(maxsize=64)
def _read_weights_cached(directory: Path, *file_version: int) -> InitialWeights:
    """Cached because an experiment calls it for each run. `file_version` invalidates the entry of a replaced file."""
    return _read_weights(directory)[0]


def _read_weights(directory: Path) -> "tuple[InitialWeights, dict[str, np.ndarray]]":
    try:
        state, metadata = checkpoints.decode_checkpoint((directory / checkpoints.CHECKPOINT_FILE).read_bytes())
    except ValueError as error:
        raise InputError(
            f"{directory / checkpoints.CHECKPOINT_FILE} cannot be read as a run's checkpoint: {error}."
        ) from None
    if metadata.get("epoch") == "0":
        raise InputError(f"{directory} has no trained weights: it stopped before its first checkpoint.")
    # A scalar attribute is a step counter or a size, which a new run must not inherit.
    weights = checkpoints.drop_python_state(checkpoints.drop_optimizer_state(state))
    digest = hashlib.sha256()
    for name, array in sorted(weights.items()):
        digest.update(f"{name} {array.shape} {array.dtype}\n".encode() + array.tobytes())
    return InitialWeights(directory, metadata.get("run", directory.name), digest.hexdigest()), weights


def _get_model_keys(state: "dict[str, np.ndarray]") -> set[str]:
    return {name for name in checkpoints.drop_optimizer_state(state) if not _NON_MODEL_KEY.search(name)}
