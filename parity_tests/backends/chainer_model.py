"""The tensors and state of a Chainer model."""

import chainer_ref  # first: it makes Chainer importable

# isort: split
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import chainer
import chainer.links as L
import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.chainer_tracer import ChainerTracer
from parity_tests.backends.dtypes import upcast_to_64_bit
from parity_tests.backends.patching.chainer_operators import configure_chainer
from parity_tests.backends.patching.draws import DrawStream
from parity_tests.backends.patching.snapshots import capture_objects
from parity_tests.backends.pytree import tree_map_with_path
from parity_tests.backends.records import LayerInfo, ModelCall, RunOptions
from parity_tests.errors import wrap_user_errors

_LINK_TYPES_BY_KIND = {
    "depthwise": (L.DepthwiseConvolution2D,),
    "conv": (L.Convolution2D, L.ConvolutionND, L.DilatedConvolution2D, L.Deconvolution2D, L.DeconvolutionND),
    "linear": (L.Linear,),
    "norm": (L.BatchNormalization,),
    "layernorm": (L.LayerNormalization,),
    "embedding": (L.EmbedID,),
}


class ChainerModelAdapter(ModelAdapter):
    """Always runs on NumPy. `parameter_names` has each parameter's name by its `id`."""

    input_conventions = (True, False)

    @contextlib.contextmanager
    def preserve_state(self) -> Iterator[None]:
        restore = self._create_snapshot()
        try:
            if self.model.xp is not np:
                self.model.to_cpu()
            self._collect_links()
            self._collect_tensors()
            yield
        finally:
            restore()

    def prepare_for_calls(self, calls: Sequence[ModelCall], wraps_inputs: bool = True) -> None:
        self.wraps_inputs = wraps_inputs
        saved_attributes = [(link, dict(vars(link))) for link in self.links.values()]
        self.load_state(self.initial_state, upcast=False)  # copies, so that the user's arrays are never written to
        state_before_calls = self.initial_state
        try:
            for call in calls:
                if self.uninitialized_parameters:
                    self._run_untraced(call, chainer.Variable if wraps_inputs else np.asarray)
        finally:  # after an error, the caller prepares the model again with another calling convention
            self._collect_tensors()
            self.initial_state |= state_before_calls
            for link, attributes in saved_attributes:  # restore, for example, a recurrent state or a call counter
                for name in attributes.keys() - {*link._params, *link._persistent, "in_size"}:
                    if isinstance(vars(link).get(name), chainer.Variable | np.ndarray | int | float):
                        vars(link)[name] = attributes[name]
        self._restore_prepared_state = self._create_snapshot()

    def reset_state(self) -> None:
        self._restore_prepared_state()

    @property
    def checkpoint_keys(self) -> list[str]:
        return [
            _join_path(path, attribute)
            for path, link in self.model.namedlinks()
            for attribute in sorted({*link._params, *link._persistent})
        ]

    @property
    def predictor(self) -> Any:
        is_stock_classifier = isinstance(self.model, L.Classifier) and all(
            getattr(type(self.model), name, None) is getattr(L.Classifier, name, None)
            for name in ("__call__", "forward")
        )
        return self.model.predictor if is_stock_classifier else None

    @property
    def uninitialized_parameters(self) -> list[str]:
        return [path[1:] for path, parameter in self.model.namedparams() if parameter.array is None]

    @property
    def ignored_ids(self) -> set[int]:
        embeddings = (link for link in self.links.values() if isinstance(link, L.EmbedID))
        return {link.ignore_label for link in embeddings if link.ignore_label is not None}

    @functools.cached_property
    def frozen_parameters(self) -> set[str]:
        frozen = (p for p in self.model.params() if p.update_rule is not None and not p.update_rule.enabled)
        return {self.parameter_names[id(parameter)] for parameter in frozen}

    def get_parameter_group(self, name: str) -> Any:
        link, attribute = self._owners[name]
        rule = getattr(getattr(link, attribute), "update_rule", None)
        if rule is None or not rule.enabled:
            return None
        overrides_optimizer = vars(rule.hyperparam).keys() != {"_parent"}
        return rule.hyperparam if overrides_optimizer else rule.hyperparam.parent

    def load_state(self, state: Mapping[str, np.ndarray], upcast: bool = True) -> None:
        for name, values in state.items():
            link, attribute = self._owners[name]
            dtype = self.initial_state[name].dtype
            array = values.astype(np.float64 if upcast and dtype.kind == "f" else dtype)
            if attribute in link._params:
                getattr(link, attribute).cleargrad()
                getattr(link, attribute).array = array
            else:
                vars(link)[attribute] = array if isinstance(getattr(link, attribute), np.ndarray) else array.item()
            if upcast and hasattr(link, "_highprec_dtype"):  # in 7.8.1, the dtype of BatchNorm's fixed scale
                link._highprec_dtype = np.dtype(np.float64)

    def iter_state(self) -> Iterator[tuple[str, np.ndarray]]:
        for name, (link, attribute) in self._owners.items():
            value = getattr(link, attribute)
            yield name, np.asarray(getattr(value, "array", value))

    def convert_input(self, array: np.ndarray) -> tuple[Any, Any | None]:
        if array.dtype.kind != "f":
            return _cast_to_int32(array), None
        if not self.wraps_inputs:
            return upcast_to_64_bit(array), None
        variable = chainer.Variable(upcast_to_64_bit(array))
        return variable, variable

    def create_tracer(self, call: ModelCall, options: RunOptions, draws: DrawStream) -> ChainerTracer:
        return ChainerTracer(self, self.links, self.parameter_names, call, options, draws)

    def _run_untraced(self, call: ModelCall, wrap_input: Callable[[np.ndarray], Any]) -> None:
        """Make `call` in the model's own dtype."""
        float_dtypes = (array.dtype for array in self.initial_state.values() if array.dtype.kind == "f")
        dtype = next(float_dtypes, np.dtype(np.float32))

        def convert_input(path: str, array: np.ndarray) -> Any:
            return wrap_input(array.astype(dtype)) if array.dtype.kind == "f" else _cast_to_int32(array)

        with (
            self.target.enable_modules(),
            wrap_user_errors("when it first ran", "The Chainer model"),
            configure_chainer(call.train, dtype),
        ):
            args, kwargs = (tree_map_with_path(tree, convert_input) for tree in (call.args, call.kwargs))
            self.get_method(call.method)(*args, **kwargs)

    def _create_snapshot(self) -> Callable[[], None]:
        parameters = list(self.model.params())
        rules = [p.update_rule for p in parameters if p.update_rule is not None]
        restore_optimizer = self._capture_optimizer_state(
            rules, lambda x: [] if isinstance(x, chainer.Variable) else None
        )
        return capture_objects(
            [*self.model.links(), *parameters, *(p.node for p in parameters), *rules], restore_optimizer
        )

    def _collect_links(self) -> None:
        self.links: dict[str, chainer.Link] = {}
        self._link_paths: dict[int, str] = {}  # by `id`; a link with several paths gets the first in sorted order
        for path, link in sorted(self.model.namedlinks(), key=lambda item: item[0]):
            if self._link_paths.setdefault(id(link), path.strip("/")) == path.strip("/"):
                name = path.removeprefix("/predictor/" if self.calls_predictor else "/").lstrip("/")
                self.links[name.replace("/", ".") or type(self.model).__name__] = link
        self.mixing_layers = {name: link for name, link in self.links.items() if isinstance(link, chainer_ref.MixLayer)}

    def _collect_tensors(self) -> None:
        self.layers, self.aliases, self.batch_counters = {}, {}, {}
        self._owners: dict[str, tuple[chainer.Link, str]] = {}
        self.parameter_names: dict[int, str] = {}
        for layer_name, link in self.links.items():
            kind = next((kind for kind, types in _LINK_TYPES_BY_KIND.items() if isinstance(link, types)), "other")
            layer = LayerInfo(layer_name, kind)
            for attribute, value in vars(link).items():
                is_parameter = attribute in link._params
                if not is_parameter and attribute not in link._persistent:
                    continue
                name = _join_path(self._link_paths[id(link)], attribute)
                array = np.asarray(value.array if is_parameter else value)
                if attribute == "N" and isinstance(link, L.BatchNormalization):
                    self.batch_counters[name] = array
                elif is_parameter and self.parameter_names.setdefault(id(value), name) != name:
                    self.aliases[name] = self.parameter_names[id(value)]
                elif array.dtype.kind in "fiub":
                    layer.add_tensor(name, attribute, array.shape, is_parameter, is_parameter and value.requires_grad)
                    self._owners[name] = link, attribute
            if layer.tensors:
                self.layers[layer_name] = layer
        self._collect_shared_links()
        self.initial_state = {name: array.copy() for name, array in self.iter_state()}

    def _collect_shared_links(self) -> None:
        for path, link in self.model.namedlinks():
            for attribute in (*link._params, *link._persistent):
                name, first_name = _join_path(path, attribute), _join_path(self._link_paths[id(link)], attribute)
                if name != first_name:
                    self.aliases[name] = self.aliases.get(first_name, first_name)


def _join_path(link_path: str, attribute: str) -> str:
    return f"{link_path}/{attribute}".lstrip("/")


def _cast_to_int32(array: np.ndarray) -> np.ndarray:
    """Chainer's functions expect int32 ids and labels. The result is always a copy."""
    return array.astype(np.int32) if array.dtype == np.int64 and abs(array).max(initial=0) < 2**31 else array.copy()
