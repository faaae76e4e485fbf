"""Framework-independent descriptions of a model, of a call, and of what was observed in it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from parity_tests.backends.channels_last import Layout
from parity_tests.backends.patching.draws import Coupling, DrawRequest
from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.messages import Text
from parity_tests.comparison.output_layouts import OutputLayout

RUNNING_STATISTICS = ("running_mean", "running_var")
MATRIX_KINDS = ("conv", "depthwise", "linear", "embedding")  # layers whose weight is a matrix, whatever its shape
INPUT_LAYER = "<input>"  # the layer name that stands for the model's input
Endpoint = Literal["x", "y"]  # a layer's input or output
_ROLE_BY_ATTRIBUTE = {
    **dict.fromkeys(("W", "w", "gamma", "scale", "weight_orig", "weight_bar", "in_proj_weight"), "weight"),
    **dict.fromkeys(("b", "beta", "shift", "in_proj_bias"), "bias"),
    **dict.fromkeys(("avg_mean", "moving_mean"), "running_mean"),
    **dict.fromkeys(("avg_var", "moving_var"), "running_var"),
    **dict.fromkeys(("weight_u", "W_u", "_u"), "u"),
    **dict.fromkeys(("weight_v", "original1", "original", "V"), "weight"),
    **dict.fromkeys(("weight_g", "original0"), "g"),
    "_v": "v",
}


def get_tensor_role(attribute: str) -> str:
    """The canonical name, which is PyTorch's, of the tensor that a layer stores as `attribute`."""
    return _ROLE_BY_ATTRIBUTE.get(attribute, attribute)


class TensorInfo(NamedTuple):
    """A parameter or a buffer."""

    name: str  # the key in the model's own checkpoint
    layer: str
    role: str
    shape: tuple[int, ...]
    is_parameter: bool
    is_trainable: bool
    row_axis: int = 0  # for spectral norm's v, the axis of the weight that u runs along

    @property
    def is_matrix(self) -> bool:
        """Whether more than one axis is longer than 1."""
        return sum(length > 1 for length in self.shape) > 1


@dataclass
class LayerInfo:
    """A module that owns tensors. A module without any counts as part of the path between two layers."""

    name: str
    kind: str  # "conv", "depthwise", "linear", "norm", "layernorm", "embedding" or "other"
    tensors: dict[str, TensorInfo] = field(default_factory=dict)  # by role
    # By tensor name: if the presented layout is a guess, those whose `to_canonical` may give the other model's instead.
    other_layouts: dict[str, list[Layout]] = field(default_factory=dict)

    def add_tensor(self, name: str, attribute: str, shape: Sequence[int], is_parameter: bool, trainable: bool) -> None:
        role = attribute if get_tensor_role(attribute) in self.tensors else get_tensor_role(attribute)
        if attribute == "weight_v" and "u" in self.tensors:  # of spectral norm, and not weight norm's direction
            role = "v"
        self.tensors[role] = TensorInfo(name, self.name, role, tuple(shape), is_parameter, trainable)


@dataclass(frozen=True)
class ModelCall:
    """One call of a model. The arguments may nest NumPy arrays in tuples, lists and dictionaries."""

    title: Text
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    train: bool = True
    backward: bool = True
    # Exact zeros reach points such as ReLU's 0, where any subgradient is valid, so gradients need only be finite.
    at_nondifferentiable_points: bool = False
    update: bool = False  # the first output is a loss, and the optimiser takes a step
    iteration: int = 0  # with `update`, the number of iterations that the schedule has completed
    lr_factor: float = 1.0  # with `update`, multiplies the learning rate from this step on
    disable_clipping_eps: bool = False  # with `update`, `clip_grad_norm_` adds nothing to the norm
    loss_factor: float = 1.0  # scales that loss or, without `update`, the output gradients
    scalar_uniform: float | None = None  # the fixed value of every draw of a single uniform
    method: str = "__call__"
    returns_predictions: bool = False  # with `update`, the first output is no loss, and mean(log cosh(y)) is minimised


@dataclass(eq=False)
class GraphNode:
    """An operation's result. `recompute`, if available, repeats the operation on other values of the parents."""

    name: str
    parents: Sequence["GraphNode"] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    recompute: Callable[..., np.ndarray] | None = None
    value: Any = None


@dataclass
class LayerCall:
    """One call of a layer. The tracer fills in `y` and `gy` as they become known."""

    layer: str
    index: int  # among this layer's calls within one model call
    model_call_index: int
    x: np.ndarray | None
    input_node: GraphNode | None  # the end of the path from the preceding layers to `x`
    settings: Mapping[str, Any]
    y: np.ndarray | None = None
    gy: np.ndarray | None = None
    output_node: GraphNode = field(default_factory=lambda: GraphNode("layer"))  # the start of the paths from `y`


@dataclass
class MixingSite:
    """A point at which the samples of a batch are mixed. It directly follows `after` and precedes `before`."""

    size: int  # of one sample
    after: str | None
    before: str | None = None
    name: str = ""  # of the reference's MixFeat layer
    matrix: np.ndarray | None = None  # that the port applied along the batch axis
    tolerance: float = 0.0  # of the matrix's entries


class LayerHook(Protocol):
    """Callbacks for a model's layers as they run."""

    def on_layer_start(self, layer: str, x: np.ndarray | None) -> None:
        """Called before the layer's tensors are read. `x` is None if they are used without calling the layer."""

    def replace_activation(self, call: LayerCall, endpoint: Endpoint) -> np.ndarray | None:
        """Return the value with which the model continues in place of the layer's input or output, or None."""


class SiteDetector(Protocol):
    """Receives every tensor of a forward pass, and finds where samples were mixed."""

    def record_tensor(self, operands: Sequence[Any], tensor: Any, values: np.ndarray, layer: str | None, /) -> None: ...

    def collect_sites(self, outputs: Iterable[Any], /) -> list[MixingSite]: ...


@dataclass(frozen=True)
class RunOptions:
    """How calls are run and what is recorded. `Backend.model_roles` says which of the last two groups a backend has."""

    coupling: Coupling = field(default_factory=Coupling)
    reference_names: Mapping[str, str] = field(default_factory=dict)  # of the port's layers
    record: bool = False  # record each layer's calls, and the paths between them
    output_layouts: Sequence[OutputLayout] = ()  # of both models
    # For a reference:
    perturbation: float = 0.0  # the largest random relative error that is added to each operation
    perturbation_seed: int = 0
    site_draws: Sequence[Sequence[Any]] | None = None  # (a, b, perm) for each site of each call
    # For a port:
    layer_hook: LayerHook | None = None
    create_site_detector: Callable[[], SiteDetector] | None = None


@dataclass(frozen=True)
class OptimizerStep:
    """An optimiser's settings before and after one step. They differ if a hook runs a schedule."""

    settings_before: Mapping[str, Any]
    settings_after: Mapping[str, Any]
    clipping_thresholds: tuple[float, ...]  # of the calls that `ModelCall.disable_clipping_eps` affected

    @property
    def changes_lr(self) -> bool:
        return self.settings_before.get("lr") != self.settings_after.get("lr")


@dataclass(frozen=True)
class Observation:
    """Everything that was observed in one call. Floats are float64, and integers int64."""

    outputs: Arrays = field(default_factory=dict)  # by path
    unreadable_outputs: Mapping[str, str] = field(default_factory=dict)  # the types of outputs that hold no array
    input_gradients: Arrays = field(default_factory=dict)
    gradients: Arrays = field(default_factory=dict)  # of the parameters that received one
    changed_state: Arrays = field(default_factory=dict)  # the tensors that differ from the loaded state
    used_tensors: tuple[str, ...] = ()  # in order of first use
    layer_calls: tuple[LayerCall, ...] = ()
    output_nodes: Mapping[str, GraphNode] = field(default_factory=dict)
    sites: tuple[MixingSite, ...] = ()
    draw_requests: tuple[DrawRequest, ...] = ()
    generator_samples: tuple[float, ...] = ()  # what the model's own generator gave at each request
    dropout_inputs: Mapping[int, np.ndarray] = field(default_factory=dict)  # by index, if noise is suppressed
    step: OptimizerStep | None = None
    used_float32: bool = False  # a value that was rounded to float32 took part
    has_underflow: bool = False  # an operation took the logarithm of a value that had underflowed
    used_global_rng: bool = False
    used_global_rng_in_backward: bool = False
