"""Converting weights between the checkpoints of Chainer, PyTorch, Flax and Keras."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parity_tests.checkpoints.model_state import (
    derive_chainer_names,
    describe_skipped_entries,
    read_builtin_shapes,
    read_tensors,
)
from parity_tests.checkpoints.readers import OPTIMIZER_REQUIREMENT, Checkpoint, ConversionError, open_checkpoint
from parity_tests.checkpoints.writers import SUFFIXES, TORCH_SUFFIXES, ConversionResult, write_checkpoints

__all__ = ["ConversionError", "convert_checkpoint"]

_MODEL_FLAGS = "two of --chainer, --torch, --flax and --keras"
_EXPORT_HINT = "For the weights of a run of `mixfeat train`, use `mixfeat export RUN model.safetensors` instead."


def convert_checkpoint(
    source: str | Path,
    destination: str | Path,
    chainer_model: Any = None,
    torch_model: Any = None,
    input_shape: Sequence[int] | str | None = None,
    *,
    flax_model: Any = None,
    keras_model: Any = None,
    reference_model: Any = None,
    inputs: Any = None,
    weight_map: Any = None,
    pairs: Mapping[str, str] | None = None,
    method: str | None = None,
    classes: int | None = None,
    prefix: str | None = None,
    optimizer_state: str | Path | None = None,
    check: bool = True,
) -> list[str]:
    """Write the weights in one framework's checkpoint to a new file, and its optimiser's state to another.

    Args:
        source: A Chainer npz, snapshot or HDF5 file, a torch.save or safetensors file, a run directory, or a checkpoint
            of Flax or Keras.
        destination: The new file. Its suffix gives the format: .npz, .safetensors, .pt, .pth, .msgpack or .weights.h5.
        chainer_model: As for `verify_model`. Two models are required, except between the Chainer and PyTorch files of
            a built-in one. If this and `torch_model` return (model, optimiser), the optimiser's state is written too,
            as NAME.optimizer.npz or NAME.optimizer.pt.
        torch_model: The same, in PyTorch.
        input_shape: The shape of one sample, for random inputs.
        flax_model: The model in Flax NNX or Linen.
        keras_model: The model in Keras 3.
        reference_model: With only one other model, the model of `source`, in the same framework.
        inputs: A batch to use instead of random inputs, as for `verify_model`.
        weight_map: A function from the reference's arrays, by name, to the port's tensors that have a custom layout.
        pairs: The port's name for some of the reference's layers.
        method: The method of a built-in model.
        classes: The class count of a built-in model.
        prefix: The model's key prefix, in a file that holds several.
        optimizer_state: The optimiser's file, if its state is not in `source`.
        check: Refuses two models whose outputs on these weights differ by over 0.1%, and two optimisers whose next
            steps differ by over 1%.

    Returns:
        Messages for the user. If nothing was written, ConversionError or CouldNotCheck is raised instead.

    >>> import torch, torch_port
    >>> torch.save(torch_port.build_model("resnet8").state_dict(), "resnet8.pt")
    >>> convert_checkpoint("resnet8.pt", "resnet8.npz")
    ['Wrote ... tensors (... numbers) to resnet8.npz.']
    """
    source, destination = Path(source), Path(destination)
    if not destination.parent.is_dir():
        raise ConversionError(f"There is no directory {destination.parent}.")
    model_options = {name: value for name, value in (("method", method), ("classes", classes)) if value is not None}
    models = {"chainer": chainer_model, "torch": torch_model, "flax": flax_model, "keras": keras_model}
    mirrored_models = [model for model in (chainer_model, torch_model) if model is not None]
    other_models = [model for model in (flax_model, keras_model, reference_model) if model is not None]
    if not other_models and all(isinstance(model, str) and ":" not in model for model in mirrored_models):
        if destination.suffix.lower() not in SUFFIXES:
            raise ConversionError(
                f"The destination's suffix selects its format, and must be one of {', '.join(SUFFIXES)}. "
                "For a file of Flax or Keras, give both models."
            )
        if optimizer_state is not None:
            raise ConversionError(f"An optimiser's state needs {OPTIMIZER_REQUIREMENT}.")
        with open_checkpoint(source) as checkpoint:
            to_chainer = destination.suffix.lower() == ".npz"
            result = _convert_builtin_model(checkpoint, mirrored_models, model_options, prefix, to_chainer)
    elif len(mirrored_models) + len(other_models) > 1:
        from parity_tests.conversion.user_model import PairingOptions, convert_user_model

        options = PairingOptions(models, reference_model, input_shape, inputs, model_options, pairs, weight_map)
        optimizer_path = None if optimizer_state is None else Path(optimizer_state)
        result = convert_user_model(options, source, destination, optimizer_path, prefix, check)
    else:
        raise ConversionError(
            f"Give both models, with {_MODEL_FLAGS}. A built-in model is given by name. {_EXPORT_HINT}"
        )
    return _write_result(result, destination)


def _write_result(result: ConversionResult, destination: Path) -> list[str]:
    """Write the files, and return the messages that describe them."""
    contents: dict[Path, Mapping[str, Any] | bytes] = {destination: result.encoded_model or result.model_state}
    element_count = sum(array.size for array in result.model_state.values())
    messages = [f"Wrote {len(result.model_state)} tensors ({element_count:,} numbers) to {destination}."]
    messages += result.messages
    if result.optimizer_state is not None:
        suffix = ".optimizer.npz" if destination.suffix.lower() == ".npz" else ".optimizer.pt"
        optimizer_path = destination.with_suffix(suffix)
        contents = {optimizer_path: result.optimizer_state, **contents}  # the model is last, so it never exists alone
        messages.insert(1, f"Wrote the optimiser's state to {optimizer_path}.")
    if any(path.suffix.lower() in TORCH_SUFFIXES for path in contents):
        messages.append("A torch.save file is a pickle. This output holds no code: load it with weights_only=True.")
    write_checkpoints(contents)
    return messages


def _convert_builtin_model(
    checkpoint: Checkpoint, model_names: list[str], options: Mapping[str, Any], prefix: str | None, to_chainer: bool
) -> ConversionResult:
    """Both implementations use the same layer names, so no framework is imported unless `model_names` has a name."""
    shapes = _build_model_shapes(model_names, options) if model_names else read_builtin_shapes(checkpoint, prefix)
    if options and not model_names:
        raise ConversionError(f"--{next(iter(options))} applies to a built-in model: name it with --torch.")
    if checkpoint.skipped_weights_hint and not checkpoint.names:
        raise ConversionError(f"The source has no readable tensors.{checkpoint.skipped_weights_hint}")
    if shapes is None:
        raise ConversionError(
            "The source is not a checkpoint of a built-in model, so its layers must be paired: "
            f"give both models, with {_MODEL_FLAGS}, and --input."
            f"{checkpoint.skipped_weights_hint} {_EXPORT_HINT}"
        )
    tensor_names, counter_names = derive_chainer_names(shapes)
    stored_names = {name: tensor_names[name] if checkpoint.is_chainer_format else name for name in shapes}
    prefix, stored_arrays = read_tensors(checkpoint, {stored_names[name]: shapes[name] for name in shapes}, prefix)
    arrays = {name: stored_arrays[stored_names[name]] for name in shapes}
    arrays |= dict.fromkeys(counter_names, np.array(0, np.int64))
    if to_chainer:
        chainer_names = tensor_names | counter_names
        arrays = {chainer_names[name]: array for name, array in arrays.items()}
    return ConversionResult(arrays, tuple(describe_skipped_entries(checkpoint, prefix)))


def _build_model_shapes(model_names: list[str], options: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    import torch_port

    try:
        if len({torch_port.parse_model(name) for name in model_names}) > 1:
            raise ValueError(f"{model_names[0]} and {model_names[1]} are different models.")
        state = torch_port.get_state(torch_port.build_model(model_names[0], **options))
    except ValueError as error:
        raise ConversionError(str(error)) from None
    return {name: array.shape for name, array in state.items()}
