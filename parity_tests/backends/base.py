"""The one interface to a framework. Code outside this package uses a framework only through it."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from parity_tests.backends.channels_last import Boundary
from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.patching.reachable_state import ReachableState
from parity_tests.backends.records import LayerInfo, ModelCall, RunOptions, TensorInfo
from parity_tests.backends.stock_layers import BatchNormSpec, ConvSpec, LayerSpecs, StockLayers
from parity_tests.backends.tracer import Tracer
from parity_tests.comparison.arrays import Arrays
from parity_tests.errors import CouldNotCheck
from parity_tests.loading.targets import Target

Role = Literal["reference", "port"]
Backward = Callable[[np.ndarray], list[Any]]  # maps the output's gradient to each input's gradient, or None


@dataclass(frozen=True)
class ForwardPass:
    """On the CPU, the arrays share memory with the framework's tensors, so later in-place changes are visible."""

    inputs: list[np.ndarray]
    y: np.ndarray
    backward: Backward  # passes its argument to the port without a copy


class Backend(abc.ABC):
    """A framework on a device. Only `to_device` and `forward` are required; they suffice to verify a MixFeat layer.

    Attributes:
        framework: The key in the registry and on the command line.
        name: The name in messages.
        mirror: Our package in this framework, or None.
        model_type: The base class of the framework's models.
        tensor_type: The class of the framework's tensors.
        model_roles: The roles for which the framework's tracer implements all of `RunOptions`.
        checkpoint_suffixes: The endings of the names of the checkpoint files that `convert` writes.
        has_global_train_flag: Any function can read whether it is in training.
        has_parameter_groups: Optimisers are constructed from parameters, and not attached to a model.
        is_channels_last: Images have the shape (N, H, W, C).
    """

    framework: str
    name: str
    version: str
    mirror: Any = None
    model_type: type
    tensor_type: type
    model_roles: tuple[Role, ...] = ()
    checkpoint_suffixes: tuple[str, ...] = ()
    has_global_train_flag = False
    has_parameter_groups = False
    is_channels_last = False

    def __init__(self, device: str = "cpu") -> None:
        self.device = device

    @property
    def has_gpu(self) -> bool:
        return False

    # Functions and layers

    @abc.abstractmethod
    def to_device(self, array: np.ndarray) -> Any:
        """Copy `array` to the backend's device, in the framework's array type."""

    def to_numpy(self, tensor: Any) -> np.ndarray:
        """The values of a tensor or parameter, without a copy where possible."""
        return np.asarray(tensor)

    @abc.abstractmethod
    def forward(
        self, function: Callable[..., Any], inputs: Sequence[np.ndarray], train: bool = True, grad: bool = True
    ) -> ForwardPass:
        """Call `function` once. If it returns a tuple, the first item is the output."""

    def run_training(self, function: Callable[..., Any], inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, Backward]:
        """Return a copy of the output in training mode, and the backward function."""
        forward_pass = self.forward(function, inputs)
        return forward_pass.y.copy(), lambda gy: forward_pass.backward(gy.copy())

    def run_inference(self, model: Any, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return the output in inference mode. `model` is left in training mode."""
        set_training_mode(model, train=False)
        y = self.forward(model, inputs, train=False).y.copy()
        set_training_mode(model, train=True)
        return y

    def create_generator(self, seed: int) -> Any:
        """A random generator of the type that the framework's own functions accept."""
        return np.random.default_rng(seed)

    def create_batch_norm(self, channels: int, eps: float) -> Any:
        """The framework's stock BatchNorm layer."""
        raise NotImplementedError

    def wrap_layer(self, port: Any) -> Any:
        """The class, function or callable to whose signature `verify layer` binds its arguments."""
        return port

    def create_stock_layers(self, port: Any, specs: LayerSpecs, dtype: str) -> StockLayers:
        """The layers from which `port`, a port of NCMN, is constructed."""
        return _MirrorStockLayers(self, specs, dtype)

    def clear_gradients(self, model: Any) -> None:
        raise NotImplementedError

    def record_relu_masks(self, masks: list[np.ndarray]) -> contextlib.AbstractContextManager[None]:
        """For the suite's port: within the block, append `x > 0` to `masks` for each ReLU."""
        raise NotImplementedError

    def replay_relu_masks(self, masks: Sequence[np.ndarray]) -> contextlib.AbstractContextManager[None]:
        """For the suite's reference: within the block, each ReLU multiplies by the next of `masks`."""
        raise NotImplementedError

    # Models

    def build_user_model(self, factory: Callable[..., Any]) -> Any:
        """Call a user's class or function, with the arguments that the framework itself requires."""
        return factory()

    def wrap_model(self, model: Any, target: Target, optimizer: Any, role: Role) -> "ModelAdapter":
        if role not in self.model_roles:
            raise CouldNotCheck(f"A {self.name} model cannot be the {role}.")
        return self._create_model_adapter(model, target, optimizer, role)

    def _create_model_adapter(self, model: Any, target: Target, optimizer: Any, role: Role) -> "ModelAdapter":
        raise NotImplementedError

    # Optimisers

    def get_parameter(self, layer: Any, role: str) -> Any:
        """The "weight" or "bias" of a stock layer."""
        raise NotImplementedError

    def add_parameter(self, model: Any, name: str, array: np.ndarray) -> Any:
        """Register a copy of `array` as a parameter of `model`, and return the parameter."""
        raise NotImplementedError

    def set_update_enabled(self, parameter: Any, enabled: bool) -> None:
        """Include `parameter` in, or exclude it from, the following optimiser steps."""
        raise NotImplementedError

    def create_optimizer(self, name: str, model: Any, weight_decay: float) -> Any:
        """Construct the mirror's optimiser class `name` for `model`."""
        raise NotImplementedError

    def is_optimizer(self, value: Any) -> bool:
        raise CouldNotCheck(
            f"A {self.name} optimiser's state can be neither checked nor converted. Give the model alone, not a tuple."
        )

    def attach_optimizer(self, optimizer: Any, model: Any, weight_decay: float | None) -> bool:
        """Finish setting up a new optimiser, where the framework requires it. Return whether decay was added."""
        return False

    def apply_gradients(self, optimizer: Any) -> None:
        """Take one optimiser step."""
        raise NotImplementedError

    def run_optimizer_step(self, model: Any, optimizer: Any, lr: float) -> None:
        """Take one step of a mirror's optimiser with the learning rate `lr`, and clear the gradients."""
        raise NotImplementedError

    def get_optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        """The numeric hyperparameters, under canonical names, which are PyTorch's."""
        raise NotImplementedError

    def get_group_settings(self, optimizer: Any, group: Any) -> dict[str, Any]:
        """The hyperparameters that take effect in `group`, which is from `ModelAdapter.get_parameter_group`."""
        raise NotImplementedError

    def scale_learning_rate(self, optimizer: Any, factor: float) -> None:
        """Multiply the learning rate of every parameter by `factor`."""
        raise NotImplementedError

    def disable_clipping_eps(self, thresholds: list[float]) -> contextlib.AbstractContextManager[None]:
        """Within the block, stock clipping divides by the norm alone. Append each affected call's threshold."""
        return contextlib.nullcontext()

    def get_optimizer_state(self, optimizer: Any, parameters: Iterable[Any]) -> Any:
        """Nested containers that hold every array that the optimiser stores."""
        return vars(optimizer)

    def has_optimizer_hooks(self, optimizer: Any) -> bool:
        return False


class ModelAdapter(abc.ABC):
    """A user's model, as `Backend.wrap_model` returns it. Use it inside `preserve_state`, after `prepare`.

    Attributes:
        layers: The modules that own tensors, by name.
        aliases: The first name of a shared tensor, by each of its other names.
        batch_counters: BatchNorm's batch counts. Their meaning differs between frameworks, so they are not compared.
        initial_state: The tensors before any call, in the model's own dtypes.
        mixing_layers: The model's MixFeat layers that come from our mirror, by name.
        wraps_inputs: Float inputs are passed as tensors. Otherwise they are plain arrays, which have no gradient.
        supplied_parameters: The parameters of the model's call that the adapter passes itself, such as a mode flag.
        input_conventions: The values of `wraps_inputs` that a model of this framework may need, likeliest first.
        calls_predictor: Calls go to `predictor`, and bypass the loss.
        schedule: The optimiser's `Schedule`, if the setup returned one.
        has_iterator: The optimiser's hooks or schedule refer to an iterator, which `reset` cannot rewind.
        boundary: For a channels-last port, which inputs and outputs are transposed. It is set before `prepare`.
    """

    layers: dict[str, LayerInfo]
    aliases: dict[str, str]
    batch_counters: Arrays
    initial_state: Arrays
    input_conventions: tuple[bool, ...] = (True,)
    supplied_parameters: tuple[str, ...] = ("training",)

    def __init__(self, backend: Backend, model: Any, target: Target, optimizer: Any, role: Role) -> None:
        self.backend, self.model, self.target, self.optimizer, self.role = backend, model, target, optimizer, role
        self.layers = {}
        self.mixing_layers: dict[str, Any] = {}
        self.wraps_inputs = True
        self.calls_predictor = False
        self.schedule: Any = None
        self.has_iterator = False
        self.boundary = Boundary()

    @property
    def name(self) -> str:
        return self.backend.name

    @property
    def is_port(self) -> bool:
        return self.role == "port"

    @functools.cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {tensor.name: tensor for layer in self.layers.values() for tensor in layer.tensors.values()}

    @property
    @abc.abstractmethod
    def checkpoint_keys(self) -> list[str]:
        """The keys of a checkpoint that the framework itself would write."""

    @property
    def float_attributes(self) -> list[float]:
        """The Python floats that the model's modules hold, such as a rate that its constructor computed."""
        return []

    @property
    def predictor(self) -> Any:
        """The network inside the model, if that is the framework's stock wrapper that adds a loss, or else None."""
        return None

    def get_method(self, name: str) -> Callable[..., Any]:
        """The function to which a `ModelCall` with this `method` goes."""
        return getattr(self.predictor if self.calls_predictor else self.model, name)

    @property
    def uninitialized_parameters(self) -> list[str]:
        """The parameters of lazy layers that never ran."""
        return []

    def read_checkpoint(self, path: Path) -> Arrays:
        """Each tensor in a file of the framework's own format, in the layout of `load_state`, or CouldNotCheck.

        The `checkpoints` package reads and writes the files of Chainer and PyTorch, which are in that layout already.
        """
        raise NotImplementedError

    def encode_checkpoint(self, state: Arrays, suffix: str) -> bytes:
        """The inverse of `read_checkpoint`, for one of `Backend.checkpoint_suffixes`. `state` has every tensor."""
        raise NotImplementedError

    @property
    def ignored_ids(self) -> set[int]:
        """The ids for which an embedding returns zeros."""
        return set()

    @property
    def frozen_parameters(self) -> set[str]:
        """The parameters that receive a gradient, but that the optimiser is told not to update."""
        return set()

    def is_shape_accepted(self, shape: tuple[int, ...]) -> bool:
        """False if the model declares an input shape that excludes a batch of `shape`, in the reference's layout."""
        return True

    def merge_redundant_tensors(self, state: Arrays) -> Arrays:
        """`state` as `read_checkpoint` would return it, for a model that stores only the sum of some tensors."""
        return state

    def get_parameter_group(self, name: str) -> Any:
        """A key that parameters share if they share their hyperparameters, or None if `name` is not optimised."""
        return None

    def _capture_optimizer_state(
        self, roots: Iterable[Any], capture_tensor: Callable[[Any], list[Callable[[], None]] | None]
    ) -> Callable[[], None]:
        """Return a function that restores all that the optimiser, its schedule and `roots` refer to."""
        state = ReachableState([self.optimizer, self.schedule, *roots] if self.optimizer else [], capture_tensor)
        self.has_iterator = state.has_iterator
        return state.restore_values

    @abc.abstractmethod
    def preserve_state(self) -> contextlib.AbstractContextManager[None]:
        """On exit, restore the user's model and optimiser to their state at entry."""

    @abc.abstractmethod
    def prepare_for_calls(self, calls: Sequence[ModelCall], wraps_inputs: bool = True) -> None:
        """Initialise lazy layers by making `calls`, and record the state to which `reset` returns."""

    @abc.abstractmethod
    def reset_state(self) -> None:
        """Discard whatever earlier calls stored on the model and its optimiser."""

    @abc.abstractmethod
    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Copy these tensors into the model, with floats as float64."""

    @abc.abstractmethod
    def iter_state(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each tensor's name and current value, without a copy."""

    @abc.abstractmethod
    def convert_input(self, array: np.ndarray) -> tuple[Any, Any | None]:
        """Return the argument for the model, and the leaf tensor that receives its gradient, if there is one."""

    def call_model(self, call: ModelCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make `call` with the converted arguments, within the tracer's `trace_forward`."""
        return self.get_method(call.method)(*args, **kwargs)

    @abc.abstractmethod
    def create_tracer(self, call: ModelCall, options: RunOptions, draws: DrawStream) -> Tracer: ...


class _MirrorStockLayers(StockLayers):
    def __init__(self, backend: Backend, specs: LayerSpecs, dtype: str) -> None:
        self._backend, self._mirror = backend, backend.mirror
        self.layers = {role: self._create_layer(spec) for role, spec in specs.items()}
        self._container = self._mirror.place(self._mirror.layers.Sequential(self.layers), dtype, backend.device)

    def get_state(self) -> Arrays:
        return dict(self._mirror.get_state(self._container))

    def set_state(self, state: Arrays) -> None:
        self._mirror.set_state(self._container, state)

    def get_gradients(self) -> Arrays:
        return dict(self._mirror.get_gradients(self._container))

    def clear_gradients(self) -> None:
        self._backend.clear_gradients(self._container)

    def set_mode(self, train: bool) -> None:
        set_training_mode(self._container, train)

    def _create_layer(self, spec: ConvSpec | BatchNormSpec) -> Any:
        if isinstance(spec, ConvSpec):
            return self._mirror.Conv(*spec)
        if spec.shift_only:
            return self._mirror.ShiftOnlyBatchNorm(spec.channels)
        return self._backend.create_batch_norm(spec.channels, spec.eps)


def set_training_mode(layer: Any, train: bool) -> None:
    """Call `train()` or `eval()`, or else set a boolean attribute `train` or `training`."""
    if inspect.isclass(layer):
        return
    if callable(getattr(layer, "train", None)) and callable(getattr(layer, "eval", None)):
        (layer.train if train else layer.eval)()
        return
    for flag in ("train", "training"):
        if isinstance(getattr(layer, flag, None), bool):
            setattr(layer, flag, train)


def apply_eta(settings: dict[str, Any]) -> dict[str, Any]:
    """Include in lr the factor `eta` of Chainer's Adam, which a schedule may change instead of it."""
    return settings | ({"lr": settings["lr"] * settings["eta"]} if settings.keys() >= {"lr", "eta"} else {})


def is_adapter_result(result: Any) -> bool:
    """Whether `result` is the (y, backward) pair of a NumPy adapter."""
    return isinstance(result, tuple) and len(result) == 2 and callable(result[1])


def get_first_output(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result and not is_adapter_result(result) else result
