"""The batches on which two models are called: random ones of a given shape, or the user's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from parity_tests.backends.patching.draws import create_keyed_rng
from parity_tests.backends.pytree import tree_leaves_with_path, tree_map_with_path
from parity_tests.backends.records import ModelCall
from parity_tests.checkpoints.readers import open_checkpoint
from parity_tests.comparison.messages import Text
from parity_tests.errors import CouldNotCheck, wrap_user_errors
from parity_tests.scenarios.targets import load_user_target

_MAX_ELEMENTS = 2**24
_DEFAULT_BATCH_SIZE = 8
_DEFAULT_BATCH_ELEMENTS = 2**17  # the default batch is smaller if it would exceed this
_CIFAR_SHAPE = (3, 32, 32)
# "sparse": half of the elements are 0. "zero sample": so is the whole first sample.
ValueKind = Literal["normal", "positive", "sparse", "zero sample"]


class LabelFormat(NamedTuple):
    shape: tuple[int, ...]  # of one sample's labels
    class_count: int | None  # None for float targets

    def sample_labels(self, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        shape = (batch_size, *self.shape)
        return rng.random(shape, np.float32) if self.class_count is None else rng.integers(self.class_count, size=shape)


@dataclass(frozen=True)
class Inputs:
    """Creates calls with the arguments of `user_call` or, if that is None, with a random batch of `shape`."""

    shape: tuple[int, ...] = ()
    user_call: ModelCall | None = None
    seed: int = 0
    vocabulary_size: int | None = None  # set if the model takes ids
    required_id: int | None = None  # occurs in every batch
    nonnegative: bool = False  # the reference returns NaN for negative inputs
    class_count: int | None = None  # set if training calls `loss(x, labels)`
    label_format: LabelFormat | None = None  # set if random labels are passed after the other arguments
    returns_predictions: bool = False  # the reference's loss is bypassed

    @property
    def has_fixed_size(self) -> bool:
        """Whether `user_call` holds images or sequences, which are compared at no other size."""
        arguments = (*self.user_call.args, *self.user_call.kwargs.values()) if self.user_call else ()
        arrays = (x for _, x in tree_leaves_with_path(arguments, np.ndarray) if isinstance(x, np.ndarray))
        has_list = any(isinstance(argument, list) for argument in arguments)
        return has_list or any(array.ndim > (2 if array.dtype.kind == "f" else 1) for array in arrays)

    def create_call(
        self, title: Text, seed_key: str, train: bool, values: ValueKind = "normal", scale: float = 1.0, **options: Any
    ) -> ModelCall:
        """`seed_key` selects the random batch, and is never displayed. `options` are fields of ModelCall."""
        call = self.user_call or ModelCall(title, (self._sample_batch(seed_key, values, scale),))
        has_zeros = values in ("sparse", "zero sample") and not self.user_call
        call = replace(call, title=title, train=train, at_nondifferentiable_points=has_zeros, **options)
        call = replace(call, returns_predictions=self.returns_predictions)
        if self.label_format:
            labels = self.label_format.sample_labels(len(call.args[0]), create_keyed_rng(self.seed, seed_key, "labels"))
            return replace(call, args=(*call.args, labels))
        if self.class_count and train:
            labels = create_keyed_rng(self.seed, seed_key, "labels").integers(self.class_count, size=len(call.args[0]))
            return replace(call, args=(call.args[0], labels), method="loss")
        return call

    def create_first_calls(self, modes: Sequence[bool], scale: float = 1.0) -> list[ModelCall]:
        """A forward pass for each value of `train` in `modes`, to initialise and pair layers. None is reported."""
        return [self.create_call("", "first", train, scale=scale, backward=False) for train in modes]

    def _sample_batch(self, seed_key: str, values: ValueKind, scale: float) -> np.ndarray:
        rng = create_keyed_rng(self.seed, seed_key)
        if self.vocabulary_size:  # up to half of the ids count up from 0, so that an ignored one is among them
            count = math.prod(self.shape)
            lowest_ids = np.arange(min(self.vocabulary_size, count // 2))
            ids = np.concatenate([lowest_ids, rng.integers(self.vocabulary_size, size=count)])[:count]
            if self.required_id is not None:
                ids[-1] = self.required_id
            return rng.permutation(ids).reshape(self.shape)
        x = scale * rng.standard_normal(self.shape, np.float32)
        if values in ("sparse", "zero sample"):
            x[rng.random(self.shape) < 0.5] = 0
        if values == "zero sample":
            x[0] = 0
        return abs(x) if self.nonnegative or values == "positive" else x


def parse_inputs(
    shape: Sequence[int] | str | None, user_inputs: Any, batch_size: int | None, seed: int, has_builtin_model: bool
) -> Inputs:
    """Validate --input, --inputs and --batch-size. For a built-in model, the shape defaults to CIFAR's."""
    if user_inputs is not None:
        if shape is not None or batch_size is not None:
            raise CouldNotCheck("--inputs gives the whole batch, so it goes with neither --input nor --batch-size.")
        return Inputs(user_call=_load_user_call(user_inputs), seed=seed)
    if shape is None and not has_builtin_model:
        raise CouldNotCheck("Give the shape of one input sample, such as --input 3,32,32, or a batch with --inputs.")
    lengths = shape.strip("()[], ").replace("x", ",").split(",") if isinstance(shape, str) else shape or _CIFAR_SHAPE
    try:
        sample_shape = tuple(int(length) for length in lengths)
    except (TypeError, ValueError):
        raise CouldNotCheck(f"The input is one sample's shape, such as 3,32,32; got {shape!r}.") from None
    if batch_size is None:
        batch_size = max(2, min(_DEFAULT_BATCH_SIZE, _DEFAULT_BATCH_ELEMENTS // max(math.prod(sample_shape), 1)))
    batch_shape = (batch_size, *sample_shape)
    if min(sample_shape) < 1 or batch_size < 2:
        raise CouldNotCheck(f"A batch needs at least 2 samples and lengths above 0; got {batch_shape}.")
    _check_size_limit(math.prod(batch_shape))
    return Inputs(batch_shape, seed=seed)


def _load_user_call(source: Any) -> ModelCall:
    if isinstance(source, Path) or (isinstance(source, str) and (":" not in source or Path(source).is_file())):
        with open_checkpoint(Path(source)) as file:
            if not file.is_chainer_format:
                raise CouldNotCheck(f"{source} is not an npz file. Save the arguments in order, with numpy.savez.")
            arguments: Any = tuple(file.read_array(name) for name in file.names)
    else:
        target = load_user_target(source)
        with target.enable_modules(), wrap_user_errors("when it was called", "The function of the inputs"):
            arguments = target.value() if callable(target.value) else target.value
    sizes = []

    def validate_array(path: str, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise CouldNotCheck(f"The inputs{path} hold NaN.")
        sizes.append(array.size)
        return array

    arguments = tree_map_with_path(arguments, validate_array)
    _check_size_limit(sum(sizes))
    if isinstance(arguments, Mapping):
        return ModelCall("", (), arguments)
    return ModelCall("", arguments if isinstance(arguments, tuple) else (arguments,))


def _check_size_limit(element_count: int) -> None:
    if element_count > _MAX_ELEMENTS:
        raise CouldNotCheck(f"A batch of {element_count:,} elements is over the limit of {_MAX_ELEMENTS:,}.")
