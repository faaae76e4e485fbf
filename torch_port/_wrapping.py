"""Validates the layers that NCMN wraps, and intercepts the normalisation inside a BatchNorm's forward pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantizeBase
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.overrides import TorchFunctionMode

from torch_port._sync_batch_norm import compute_sync_batch_norm, is_synchronized, patch_local_forward
from torch_port.draws import RandomLayer

_RANDOM_TYPES = (RandomLayer, _DropoutNd, nn.RReLU)
_STATEFUL_TYPES = (_SpectralNorm, FakeQuantizeBase)


class Normalization(NamedTuple):
    """The arguments of `torch.nn.functional.batch_norm` after its input, and the function to call with them."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5
    function: Callable[..., Tensor] = nn.functional.batch_norm


NoisyNorm = Callable[[Tensor, Normalization], Tensor]


def run_batch_norm(bn: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor, noisy_norm: NoisyNorm) -> Tensor:
    """Return `forward(x)`, a pass through `bn`, with its single call of `batch_norm` replaced by `noisy_norm`."""
    if is_synchronized(bn):
        interceptor = _BatchNormInterceptor(x, functools.partial(_call_synchronized, noisy_norm, bn.process_group))
        with interceptor, patch_local_forward(bn):
            y = forward(x)
    else:
        interceptor = _BatchNormInterceptor(x, noisy_norm)
        with interceptor:
            y = forward(x)
    if interceptor.intercepted_calls != [True]:
        raise ValueError(
            f"NCMN cannot wrap {type(bn).__name__}: the noise goes into one call of torch.nn.functional.batch_norm "
            "on the layer's unchanged input, and this layer normalises in another way."
        )
    return y


def _call_synchronized(noisy_norm: NoisyNorm, process_group: Any, x: Tensor, norm: Normalization) -> Tensor:
    return noisy_norm(x, norm._replace(function=functools.partial(compute_sync_batch_norm, process_group)))


class _BatchNormInterceptor(TorchFunctionMode):
    def __init__(self, x: Tensor, noisy_norm: NoisyNorm) -> None:
        super().__init__()
        self.x, self.noisy_norm = x, noisy_norm
        self.intercepted_calls: list[bool] = []  # for each call of batch_norm, whether its input was `x`

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.batch_norm:
            self.intercepted_calls.append(len(args) > 0 and args[0] is self.x)
            if self.intercepted_calls[-1]:
                return self.noisy_norm(self.x, Normalization(*args[1:], **(kwargs or {})))
        return function(*args, **(kwargs or {}))


def call_without_grad(layer: nn.Module, x: Tensor) -> Tensor:
    """Return `layer(x)` for the noisy pass.

    Pruning and `weight_norm` store the weight that they compute as an attribute. The clean pass's is restored, so that
    a penalty on `layer.weight` keeps its gradient.
    """
    computed = {name: layer.__dict__[name] for name in ("weight", "bias") if name in layer.__dict__}
    with torch.no_grad():
        y = layer(x)
    for name, tensor in computed.items():
        setattr(layer, name, tensor)
    return y


def check_batch_norm(bn: _BatchNorm) -> _BatchNorm:
    if not isinstance(bn, _BatchNorm):
        raise ValueError(f"NCMN cannot wrap {type(bn).__name__}: it needs a BatchNorm1d, 2d or 3d, or a subclass.")
    return bn


def check_repeatable(layer: nn.Module) -> nn.Module:
    """NCMN-1 and -2 run `layer` twice, which is correct only if it is deterministic and stateless."""
    for module in layer.modules():
        tracks_statistics = isinstance(module, _NormBase) and module.track_running_stats
        has_spectral_norm_hook = "weight_u" in module._buffers
        if isinstance(module, _RANDOM_TYPES + _STATEFUL_TYPES) or tracks_statistics or has_spectral_norm_hook:
            name = "spectral_norm" if has_spectral_norm_hook else type(module).__name__
            raise ValueError(
                f"NCMN cannot wrap a layer with {name}: it runs the layer twice, and the two passes would differ."
            )
    return layer
