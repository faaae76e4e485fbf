"""Chainer's part in building, saving and calling a network that contains a user's code."""

import contextlib
from typing import Any

import chainer_ref as mirror  # before Chainer, which needs it to import

# isort: split
import chainer
import numpy as np
from chainer.backends import cuda

from cifar_runs.backends.chainer.attributes import ChainerObjects
from cifar_runs.common.errors import InputError
from cifar_runs.user.code import Code

LAYER, LAYER_NAME, TENSOR = chainer.Link, "chainer.Link", chainer.Variable
BATCH_NORMS = chainer.links.BatchNormalization
OBJECTS = ChainerObjects
PATCHABLE_NAMESPACES = (
    chainer,
    chainer.Variable,
    chainer.functions,
    chainer.links,
    chainer.initializers,
    chainer.global_config,
    mirror,
)
_PARAMETER_ALIASES = ({"W", "gamma", "weight"}, {"b", "beta", "bias"})  # each set has one name in a checkpoint

preserve_generator_state = contextlib.nullcontext  # Chainer has no generator of its own


def get_default_dtype() -> None:
    """Chainer's is an attribute of `global_config`, which is among the patchable namespaces."""


def seed_generator(seed: int, device: str) -> None:
    """Seed CuPy's generator. On the CPU, Chainer draws from NumPy's."""
    if device != "cpu":
        cuda.cupy.random.seed(seed)


def get_named_layers(model: chainer.Link) -> dict[str, chainer.Link]:
    """In order of their names: a Chain keeps its children in a set."""
    named = sorted(model.namedlinks(), key=lambda pair: pair[0])
    return {path[1:].replace("/", "."): link for path, link in named}


def initialize_lazy_parameters(model: chainer.Link, images: np.ndarray) -> None:
    """Links such as `Linear(None, n)` create their parameters in the first call."""
    if any(parameter.array is None for parameter in model.params()):
        run_inference(model, images)
    for name, link in get_named_layers(model).items():
        for names in _PARAMETER_ALIASES:
            if len(conflicts := sorted(names & set(link._params))) > 1:
                raise InputError(
                    f"{' and '.join(conflicts)} of {name!r} would share a name in a checkpoint. Rename one."
                )


def prepare_method_layer(layer: chainer.Link, code: Code) -> None:
    """NumPy and CuPy reshape any array, so a layer needs no preparation."""


def register_attached_layers(network: chainer.Chain, layers: list[chainer.Link]) -> None:
    """An attached layer is no child of its link, so its own parameters and links would not be trained or saved."""
    with network.init_scope():
        network.method_layers = chainer.ChainList(*layers)


def is_training(link: chainer.Link) -> bool:
    return chainer.config.train


def compute_gradients(network: Any, images: chainer.Variable, labels: Any) -> None:
    network.cleargrads()
    network.loss(images, labels)[0].backward()


def is_unused(link: chainer.Link) -> bool:
    """After `compute_gradients`, whether the link has parameters and none took part in the loss."""
    parameters = list(link.params())
    return bool(parameters) and all(parameter.grad is None for parameter in parameters)


def get_unsaved_arrays(link: chainer.Link) -> dict[str, Any]:
    """The link's own arrays that the mirror's `get_state` omits."""
    saved = {"avg_mean", "avg_var"} if isinstance(link, BATCH_NORMS) else set()
    values = {name: getattr(link, name) for name in sorted(set(link._persistent) - saved)}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray | cuda.ndarray)}


def get_native_state(model: chainer.Link) -> dict[str, np.ndarray]:
    """The arrays that `save_npz` would write, under its keys, such as `conv/W`."""
    serializer = chainer.serializers.DictionarySerializer()
    serializer.save(model)
    return {name: array.copy() for name, array in serializer.target.items() if array.dtype.kind in "biuf"}


def set_native_state(model: chainer.Link, state: dict[str, np.ndarray]) -> None:
    chainer.serializers.NpzDeserializer(state, strict=False).load(model)  # non-numeric persistents are not in `state`


def to_numpy(array: Any) -> np.ndarray:
    return cuda.to_cpu(array).copy()


def copy_into(array: Any, values: np.ndarray) -> None:
    array[...] = cuda.get_array_module(array).asarray(values)


def as_input(array: np.ndarray, device: str = "cpu") -> chainer.Variable:
    """A batch of images as a model takes it, on `device`."""
    array = np.ascontiguousarray(array)
    return chainer.Variable(array if device == "cpu" else cuda.to_gpu(array), requires_grad=False)


def create_labels(count: int, device: str) -> Any:
    """Labels of class 0, for a pass whose loss does not matter."""
    return as_input(np.zeros(count, "int32"), device).array


def set_contiguous_memory_format(network: chainer.Link) -> None:
    """Chainer has no other memory layout."""


def prepare_for_inference(network: chainer.Link) -> None:
    """Chainer's mode belongs to the call, not to the link."""


def run_inference(model: chainer.Link, x: Any) -> np.ndarray:
    """The model's output at inference, in NumPy."""
    with chainer.using_config("train", False), chainer.no_backprop_mode():
        y = model(chainer.as_variable(x))
    return to_numpy(y.array) if isinstance(y, chainer.Variable) else y
