"""The tensors and state of a PyTorch model."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.parameter import is_lazy

import torch_port
from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.dtypes import upcast_to_64_bit
from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.patching.snapshots import capture_objects
from parity_tests.backends.patching.torch_operators import disable_compilation
from parity_tests.backends.pytree import tree_map_with_path
from parity_tests.backends.records import LayerInfo, ModelCall, RunOptions
from parity_tests.backends.torch_reference_tracer import TorchReferenceTracer
from parity_tests.backends.torch_tracer import TorchTracer
from parity_tests.errors import CouldNotCheck, wrap_user_errors

_MODULE_TYPE_BY_KIND = {
    "conv": _ConvNd,
    "linear": nn.Linear,
    "norm": _BatchNorm,
    "layernorm": nn.LayerNorm,
    "embedding": nn.Embedding,
}


class TorchModelAdapter(ModelAdapter):
    @contextlib.contextmanager
    def preserve_state(self) -> Iterator[None]:
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.model.modules()):
            raise CouldNotCheck("TorchScript hides a model's layers. Pass the model as it was before scripting.")
        if not self.is_port:  # its embeddings decide whether it is called with ids
            self._collect_tensors()
        tensors = [*self.model.parameters(), *self.model.buffers()]
        saved_values = [(tensor.data, None if is_lazy(tensor) else tensor.grad) for tensor in tensors]
        restore = self._create_snapshot(*tensors)
        try:
            with disable_compilation():
                yield
        finally:
            for tensor, (data, grad) in zip(tensors, saved_values, strict=True):
                tensor.data = data
                if not is_lazy(tensor):
                    tensor.grad = grad
            restore()

    def prepare_for_calls(self, calls: Sequence[ModelCall], wraps_inputs: bool = True) -> None:
        self._collect_tensors()
        state_before_calls = self.initial_state
        if any(map(is_lazy, itertools.chain(self.model.parameters(), self.model.buffers()))):
            for name, array in state_before_calls.items():
                self.get_tensor(name).data = torch.from_numpy(array.copy())  # the user's tensors are never written to
            call = calls[0]
            args, kwargs = (tree_map_with_path(tree, _to_default_tensor) for tree in (call.args, call.kwargs))
            with (
                self.target.enable_modules(),
                wrap_user_errors("when it first ran", "The PyTorch model"),
                torch.no_grad(),
            ):
                getattr(self.model.eval(), call.method)(*args, **kwargs)
            self._collect_tensors()
        self.initial_state |= state_before_calls
        self._restore_prepared_state = self._create_snapshot()

    def reset_state(self) -> None:
        self._restore_prepared_state()
        self.load_state(self.batch_counters)

    @property
    def checkpoint_keys(self) -> list[str]:
        return list(self.model.state_dict(keep_vars=True))

    @property
    def float_attributes(self) -> list[float]:
        return [value for module in self.model.modules() for value in vars(module).values() if isinstance(value, float)]

    def get_tensor(self, name: str) -> torch.Tensor:
        """The parameter or buffer that is currently registered as `name`."""
        module, attribute = self._owners[name]
        return (module._parameters | module._buffers)[attribute]  # type: ignore[return-value]

    def get_parameter_group(self, name: str) -> int | None:
        tensor, groups = self.get_tensor(name), getattr(self.optimizer, "param_groups", ())
        indices = (index for index, group in enumerate(groups) if any(p is tensor for p in group["params"]))
        return next(indices, None) if tensor.requires_grad else None

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, values in state.items():
            dtype = self.initial_state.get(name, values).dtype
            array = values.astype(np.float64 if dtype.kind == "f" else dtype, "C")
            tensor = self.get_tensor(name)
            tensor.grad = None
            tensor.data = torch.from_numpy(array).to(self.backend.device)

    def iter_state(self) -> Iterator[tuple[str, np.ndarray]]:
        for name in self._owners:
            if name not in self.batch_counters:
                yield name, self.backend.to_numpy(self.get_tensor(name))

    def convert_input(self, array: np.ndarray) -> tuple[Any, Any | None]:
        array = array.copy() if array.dtype == np.uint8 else upcast_to_64_bit(array)
        tensor = torch.from_numpy(array).to(self.backend.device)
        if not tensor.is_floating_point():
            return tensor, None
        return tensor.requires_grad_().clone(), tensor  # ReLU(inplace=True) cannot write to a leaf

    def create_tracer(self, call: ModelCall, options: RunOptions, draws: DrawStream) -> TorchTracer:
        if call.update:
            self._cast_optimizer_state()
        tracer_class = TorchTracer if self.is_port else TorchReferenceTracer
        return tracer_class(self, self._layer_modules, self.get_tensor, call, options, draws)

    def _cast_optimizer_state(self) -> None:
        """Adagrad creates its state in its constructor, before the parameters are float64. `reset` undoes this."""
        for parameter, state in getattr(self.optimizer, "state", {}).items():
            for key, value in state.items() if isinstance(state, Mapping) else ():
                if key != "step" and torch.is_tensor(value) and value.dtype == torch.float32:
                    value.data = value.data.to(parameter.device, torch.float64)

    def _create_snapshot(self, *extra_objects: Any) -> Callable[[], None]:
        model_tensor_ids = set(map(id, itertools.chain(self.model.parameters(), self.model.buffers())))

        def capture_tensor(value: Any) -> list[Callable[[], None]] | None:
            if not torch.is_tensor(value):
                return None
            if id(value) in model_tensor_ids or value.requires_grad:
                return []
            saved = value.clone()
            return [lambda: setattr(value, "data", saved.clone())]

        return capture_objects(
            [*self.model.modules(), *extra_objects], self._capture_optimizer_state([], capture_tensor)
        )

    def _collect_tensors(self) -> None:
        self.layers, self.aliases, self.batch_counters = {}, {}, {}
        self._layer_modules: dict[str, nn.Module] = {}
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        first_names: dict[int, str] = {}  # by `id`
        for path, module in self.model.named_modules(remove_duplicate=False):
            for attribute, tensor in itertools.chain(module._parameters.items(), module._buffers.items()):
                if tensor is None or is_lazy(tensor):
                    continue
                name = f"{path}.{attribute}".lstrip(".")
                if attribute == "num_batches_tracked":
                    self.batch_counters[name] = self.backend.to_numpy(tensor).copy()
                    self._owners.setdefault(name, (module, attribute))
                elif first_names.setdefault(id(tensor), name) != name:
                    self.aliases[name] = first_names[id(tensor)]
                else:
                    layer, is_parameter = self._register_layer(path), attribute in module._parameters
                    layer.add_tensor(name, attribute, tensor.shape, is_parameter, tensor.requires_grad)
                    if (v := layer.tensors.get("v")) and v.name == name:
                        layer.tensors["v"] = v._replace(row_axis=_get_spectral_norm_axis(module))
                    self._owners[name] = module, attribute
        self.initial_state = {name: array.copy() for name, array in self.iter_state()}
        self.mixing_layers = {  # a port's sites are detected along axis 0
            name: module
            for name, module in self.model.named_modules()
            if isinstance(module, torch_port.MixLayer) and module.batch_dim == 0
        }

    def _register_layer(self, module_path: str) -> LayerInfo:
        """The layer that owns a module's tensors: the module itself or, for a parametrisation, its parent."""
        layer_path = module_path.partition("parametrizations.")[0].rstrip(".")
        name = ".".join(part for part in layer_path.split(".") if part != "_orig_mod") or type(self.model).__name__
        module = self._layer_modules[name] = self.model.get_submodule(layer_path)
        kind = next((kind for kind, base in _MODULE_TYPE_BY_KIND.items() if isinstance(module, base)), "other")
        return self.layers.setdefault(name, LayerInfo(name, kind))


def _get_spectral_norm_axis(owner: nn.Module) -> int:
    """The `dim` of the parametrisation `owner`, or of its hook. PyTorch makes it 1 for a transposed convolution."""
    dims = (getattr(candidate, "dim", None) for candidate in (owner, *owner._forward_pre_hooks.values()))
    return next((dim for dim in dims if isinstance(dim, int)), 0)


def _to_default_tensor(path: str, array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "f" else upcast_to_64_bit(array))
