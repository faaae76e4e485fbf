"""Intercepts and replaces Chainer's functions and links."""

import chainer_ref  # noqa: F401  (first: it makes Chainer importable)

# isort: split
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from parity_tests.backends.patching.draws import DrawStream

apply_function = chainer.FunctionNode.apply  # the original, which `intercept_functions` does not intercept


@contextlib.contextmanager
def configure_chainer(train: bool, dtype: np.dtype) -> Iterator[None]:
    with (
        chainer.using_config("train", train),
        chainer.using_config("dtype", dtype),
        chainer.using_config("type_check", False),  # some functions require float32, but work in float64
        chainer.force_backprop_mode(),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),  # from Chainer's use of NumPy
    ):
        yield


def intercept_functions(handler: Callable[[Any, Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Within the block, `function.apply(inputs)` calls `handler(function, inputs)`."""
    return mock.patch.object(chainer.FunctionNode, "apply", lambda function, inputs: handler(function, inputs))


@contextlib.contextmanager
def intercept_link(link: chainer.Link, handler: Callable[..., Any]) -> Iterator[None]:
    """Within the block, `link(...)` calls `handler(original_call, ...)`. Chainer 4.4.0 has no link hooks."""
    original_class: Any = type(link)
    link.__class__ = _create_intercepting_subclass(original_class)
    vars(link)["_call_handler"] = functools.partial(handler, original_class.__call__.__get__(link))
    try:
        yield
    finally:
        link.__class__ = original_class
        del vars(link)["_call_handler"]


@functools.lru_cache(maxsize=256)
def _create_intercepting_subclass(base: type) -> type:
    return type(base.__name__, (base,), {"__call__": lambda self, *args, **kwargs: self._call_handler(*args, **kwargs)})


def inject_dropout_mask(function: Any, x: np.ndarray, draws: DrawStream) -> None:
    """Give a Dropout node its mask from `draws`, unless the caller passed one."""
    if function.mask is None:
        draws.generator_samples.append(np.random.mtrand.random_sample())  # `mtrand` is not patched
        function.mask = draws.draw_dropout_mask(x.shape, function.dropout_ratio, lambda: x)


def disable_gradient_type_check() -> contextlib.AbstractContextManager[Any]:
    """A function that computes in float32 whatever its input returns a float32 gradient, which Chainer would reject."""
    return mock.patch("chainer.variable._check_grad_type", lambda *_: None)


def replace_relu(relu: Callable[[Any], Any]) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(F, "relu", relu)


@contextlib.contextmanager
def record_relu_inputs() -> Iterator[list[np.ndarray]]:
    """Yield a list that receives the input of each ReLU in training mode."""
    original_relu, inputs = F.relu, []

    def relu(x: Any) -> Any:
        if chainer.config.train:
            inputs.append(x.array)
        return original_relu(x)

    with replace_relu(relu):
        yield inputs


# The remaining patches make Chainer compute what PyTorch does. They test a diagnosis, and never affect a verdict.


def patch_pad_gradient() -> contextlib.AbstractContextManager[Any]:
    """Chainer's backward of `F.pad` crops in every mode, also in those that copy elements of the input."""
    crop_gradient = F.array.pad.Pad.backward

    def backward(self: Any, indexes: Any, grad_outputs: Any) -> Any:
        if self.mode not in ("edge", "reflect", "symmetric", "wrap"):
            return crop_gradient(self, indexes, grad_outputs)
        shape = self.inputs[0].shape
        source_indices = np.pad(np.arange(np.prod(shape)).reshape(shape), self.pad_width, self.mode)
        return (chainer.Variable(np.bincount(source_indices.ravel(), grad_outputs[0].array.ravel()).reshape(shape)),)

    return mock.patch.object(F.array.pad.Pad, "backward", backward)


def patch_layer_normalization_gradient() -> contextlib.AbstractContextManager[Any]:
    """Chainer 4.4.0's backward of `F.layer_normalization` omits eps from one term."""

    def backward(self: Any, indexes: Any, grad_outputs: Any) -> Any:
        x, gamma = (variable.array for variable in self.get_retained_inputs())
        gy = grad_outputs[0].array
        inverse_std = 1 / np.sqrt(x.var(axis=1, keepdims=True) + self.eps)
        z, gz = (x - x.mean(axis=1, keepdims=True)) * inverse_std, gy * gamma
        gx = inverse_std * (gz - gz.mean(axis=1, keepdims=True) - z * (gz * z).mean(axis=1, keepdims=True))
        return tuple(map(chainer.Variable, (gx, (gy * z).sum(axis=0), gy.sum(axis=0))))

    return mock.patch.object(F.normalization.layer_normalization.LayerNormalization, "backward", backward)


@contextlib.contextmanager
def patch_gru_reset_gate() -> Iterator[None]:
    """Within the block, the GRU links apply the reset gate after the product with U."""

    def call_stateless(link: Any, h: Any, x: Any) -> Any:
        r, z = F.sigmoid(link.W_r(x) + link.U_r(h)), F.sigmoid(link.W_z(x) + link.U_z(h))
        return z * F.tanh(link.W(x) + r * link.U(h)) + (1 - z) * h

    def call_stateful(link: Any, x: Any) -> Any:
        link.h = call_stateless(link, np.zeros((len(x), link.state_size)) if link.h is None else link.h, x)
        return link.h

    method = "forward" if hasattr(L.StatelessGRU, "forward") else "__call__"
    with (
        mock.patch.object(L.StatelessGRU, method, call_stateless),
        mock.patch.object(L.StatefulGRU, method, call_stateful),
    ):
        yield
