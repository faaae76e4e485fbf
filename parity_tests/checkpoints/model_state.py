"""Finding a model's tensors in a checkpoint, which may also hold an optimiser, a wrapper module or a second model."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.records import get_tensor_role
from parity_tests.checkpoints.readers import OPTIMIZER_REQUIREMENT, Checkpoint, ConversionError, strip_compile_prefix
from parity_tests.comparison.arrays import Arrays

# The first weight of a built-in convolutional model or MLP, by whether the checkpoint is Chainer's.
_BUILTIN_FIRST_WEIGHTS = {True: ("stem/conv/W", "stack1/fc1/W"), False: ("stem.conv.weight", "stack1.fc1.weight")}
_BUILTIN_NAME = re.compile(r"(stem|stage[123]|head|stack[123])(\.[a-z0-9]+)+\.(weight|bias|running_mean|running_var)")
_BATCH_COUNTERS = ("N", "num_batches_tracked")
_CHAINER_ROLES = {"weight": "W", "bias": "b"}
_CHAINER_BATCH_NORM_ROLES = {"weight": "gamma", "bias": "beta", "running_mean": "avg_mean", "running_var": "avg_var"}


def read_tensors(
    checkpoint: Checkpoint,
    shapes: Mapping[str, tuple[int, ...]],
    prefix: str | None,
    ignored_names: Collection[str] = (),
) -> tuple[str, Arrays]:
    """Return the prefix and values of the tensors in `shapes`. Any other there must be in `ignored_names`."""
    prefix = _find_prefix(checkpoint, shapes, prefix)
    missing = shapes.keys() - {name.removeprefix(prefix) for name in checkpoint.names if name.startswith(prefix)}
    unexpected = set(_list_model_names(checkpoint, prefix)) - {*shapes, *ignored_names}
    for names, problem in ((missing, "lacks the model's"), (unexpected, "has tensors that the model lacks:")):
        if names:
            raise ConversionError(f"The source {problem} {format_names(names)}.{checkpoint.skipped_weights_hint}")
    arrays = {name: checkpoint.read_array(prefix + name) for name in shapes}
    for name, array in arrays.items():
        if array.shape != shapes[name]:
            raise ConversionError(f"{name} has shape {array.shape} in the source, and {shapes[name]} in the model.")
    return prefix, arrays


def read_model_state(checkpoint: Checkpoint, model: ModelAdapter, prefix: str | None = None) -> tuple[str, Arrays]:
    """Return the prefix and values of `model`'s tensors. A built-in Chainer model also accepts a run's checkpoint."""
    stored_names = {name: strip_compile_prefix(name) for name in model.checkpoint_keys if name in model.tensors}
    if model.backend.framework == "chainer" and not checkpoint.is_chainer_format:
        stored_names = {name: _to_torch_name(name) for name in stored_names}
    shapes = {stored_name: model.tensors[name].shape for name, stored_name in stored_names.items()}
    ignored_names = [strip_compile_prefix(name) for name in (*model.aliases, *model.uninitialized_parameters)]
    prefix, arrays = read_tensors(checkpoint, shapes, prefix, ignored_names)
    return prefix, {name: arrays[stored_name] for name, stored_name in stored_names.items()}


def has_all_parameters(checkpoint: Checkpoint, model: ModelAdapter) -> bool:
    """Whether the checkpoint has, under some prefix, the name of each of `model`'s parameters."""
    suffixes = {name[start:] for name in checkpoint.names for start in _find_component_offsets(name, ".")}
    return all(strip_compile_prefix(name) in suffixes for name, tensor in model.tensors.items() if tensor.is_parameter)


def describe_skipped_entries(checkpoint: Checkpoint, model_prefix: str) -> list[str]:
    """A message if the checkpoint holds more than the model, which is all that was converted."""
    if not model_prefix and (checkpoint.is_chainer_format or all("/" not in name for name in checkpoint.names)):
        return []
    location = f", from the prefix {model_prefix!r}" if model_prefix else ""
    return [f"Only the model was converted{location}. An optimiser's state needs {OPTIMIZER_REQUIREMENT}."]


def format_names(names: Collection[str]) -> str:
    """The first three names, and the count of the rest."""
    return ", ".join(map(repr, sorted(names)[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def count_names_by_prefix(checkpoint: Checkpoint, names: set[str]) -> Counter[str]:
    """For each prefix, count how many of `names` the checkpoint has under it."""
    return Counter(
        stored_name[:offset]
        for stored_name in checkpoint.names
        for offset in _find_component_offsets(stored_name, checkpoint.separator)
        if stored_name[offset:] in names
    )


def read_builtin_shapes(checkpoint: Checkpoint, prefix: str | None) -> dict[str, tuple[int, ...]] | None:
    """The tensors' shapes by their PyTorch names, or None if the checkpoint is not of a built-in model."""
    first_weights = _BUILTIN_FIRST_WEIGHTS[checkpoint.is_chainer_format]
    prefix = _find_prefix(checkpoint, first_weights, prefix)
    torch_names = {name: _to_torch_name(name) for name in _list_model_names(checkpoint, prefix)}
    if torch_names.keys().isdisjoint(first_weights) or not all(map(_BUILTIN_NAME.fullmatch, torch_names.values())):
        return None
    return {torch_name: checkpoint.read_array(prefix + name).shape for name, torch_name in torch_names.items()}


def derive_chainer_names(torch_names: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Map PyTorch's names to Chainer's, for a built-in model's tensors and for its batch counters, without Chainer."""
    tensor_names, counter_names = {}, {}
    for name in torch_names:
        layer, _, role = name.rpartition(".")
        link_path, chainer_roles = layer.replace(".", "/"), _CHAINER_ROLES
        if f"{layer}.running_mean" in torch_names and f"{layer}.running_var" in torch_names:
            chainer_roles = _CHAINER_BATCH_NORM_ROLES
            counter_names[f"{layer}.num_batches_tracked"] = f"{link_path}/N"
        if role not in chainer_roles:
            raise ConversionError(f"The source has {name!r}, but not both running_mean and running_var of its layer.")
        tensor_names[name] = f"{link_path}/{chainer_roles[role]}"
    return tensor_names, counter_names


def _to_torch_name(chainer_name: str) -> str:
    """The name of a built-in model's tensor in PyTorch, and in a run's checkpoint from either framework."""
    *link_names, attribute = chainer_name.split("/")
    return ".".join([*link_names, get_tensor_role(attribute)])


def _find_component_offsets(name: str, separator: str) -> list[int]:
    return [0, *(match.end() for match in re.finditer(re.escape(separator), name))]


def _list_model_names(checkpoint: Checkpoint, prefix: str) -> list[str]:
    """The names under `prefix`, except batch counters and a run's optimiser entries, whose names contain "/"."""
    names = (name.removeprefix(prefix) for name in checkpoint.names if name.startswith(prefix))
    names = (name for name in names if checkpoint.is_chainer_format or "/" not in name)
    return [name for name in names if re.split("[./]", name)[-1] not in _BATCH_COUNTERS]


def _find_prefix(checkpoint: Checkpoint, names: Collection[str], user_prefix: str | None) -> str:
    """The prefix with the most of `names`, such as "", "updater/model:main/predictor/" or "module."."""
    if user_prefix is not None:
        return f"{user_prefix.strip('./')}{checkpoint.separator}".lstrip(checkpoint.separator)
    counts = count_names_by_prefix(checkpoint, set(names))
    prefixes = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if len(prefixes) > 1:
        raise ConversionError(
            f"The source holds several matching models, under {format_names(prefixes)}. Choose one with --prefix."
        )
    return prefixes[0] if prefixes else ""
