"""Multiplicative noise, and NCMN: the same noise with its gradient truncated. Equations are the poster's.

The wrappers take a convolution or linear layer, and a BatchNorm of any rank. They call the BatchNorm itself and
intercept only its normalisation, so its settings, counter and hooks, and a subclass's activation, are unaffected.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from torch_port._transforms import is_transformed
from torch_port._wrapping import (
    NoisyNorm,
    Normalization,
    call_without_grad,
    check_batch_norm,
    check_repeatable,
    run_batch_norm,
)
from torch_port.draws import Draws, RandomLayer, Randomness, Shape, check_sigma


def truncate(clean: Tensor, noisy: Tensor) -> Tensor:
    """Keep noise out of the gradient: clean + AsConst(noisy - clean).

    Args:
        clean: A result computed without noise.
        noisy: The same result computed with noise.

    Returns:
        The value of `noisy`, with the gradient of `clean`.

    >>> x = torch.tensor(2.0, requires_grad=True)
    >>> y = truncate(clean=3 * x, noisy=5 * x)
    >>> y.backward()
    >>> y.item(), x.grad.item()
    (10.0, 3.0)
    """
    if torch.compiler.is_compiling() or is_transformed(clean):
        return clean + (noisy - clean).detach()
    return _Truncate.apply(clean, noisy.detach())


class _Truncate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, clean: Tensor, noisy: Tensor) -> Tensor:
        return noisy.detach()

    @staticmethod
    def backward(ctx: Any, gy: Tensor) -> tuple[Tensor, None]:
        return gy, None


class MultiplicativeNoise(RandomLayer):
    """Eq. 1: u x, with u uniform on 1 ± √3 σ, drawn for each sample and channel. The gradient sees the noise.

    Args:
        sigma: The standard deviation of the noise u.

    Returns:
        When called on x, of shape (N, channels, ...), u x. At inference, x itself.

    >>> MultiplicativeNoise(sigma=0.35)(torch.ones(8, 16, 4, 4)).shape
    torch.Size([8, 16, 4, 4])
    """

    def __init__(self, sigma: float = 0.35) -> None:
        super().__init__()
        self.sigma = check_sigma(sigma)

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        return (1 + math.sqrt(3) * self.sigma * (2 * random.uniform(shape[:2]) - 1),)

    def perturb(self, x: Tensor, u: Tensor) -> Tensor:
        return x * _broadcast_over_maps(u, x)


class NCMN0(MultiplicativeNoise):
    """Eq. 9, in place of a BatchNorm: z + AsConst((u - 1) z) on the normalised value z.

    Args:
        bn: The BatchNorm. Its scale and shift come after the noise.
        sigma: The standard deviation of the noise u.

    Returns:
        When called on x, `bn(x)` with noise. At inference, without it.

    >>> NCMN0(nn.BatchNorm2d(8))(torch.ones(4, 8, 6, 6)).shape
    torch.Size([4, 8, 6, 6])
    """

    def __init__(self, bn: _BatchNorm, sigma: float = 0.35) -> None:
        super().__init__(sigma)
        self.bn = check_batch_norm(bn)

    def perturb(self, x: Tensor, u: Tensor) -> Tensor:
        return run_batch_norm(self.bn, self.bn, x, self._build_noisy_norm(x, u))

    def infer(self, x: Tensor) -> Tensor:
        return self.bn(x)

    def _build_noisy_norm(self, x: Tensor, u: Tensor) -> NoisyNorm:
        return functools.partial(_normalize_and_multiply, u)


class NCMN1(MultiplicativeNoise):
    """Eq. 8, in place of a convolution and its BatchNorm: both run on x and on u x, each with its batch statistics.

    Args:
        conv: The convolution or linear layer. It runs twice, so it must be deterministic and stateless.
        bn: The BatchNorm. Only the noisy pass updates its running statistics.
        sigma: The standard deviation of the noise u.

    Returns:
        When called on x, the value of `bn(conv(u x))` with the gradient of `bn(conv(x))`. At inference, the latter.

    >>> NCMN1(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))(torch.ones(4, 3, 6, 6)).shape
    torch.Size([4, 8, 4, 4])
    """

    def __init__(self, conv: nn.Module, bn: _BatchNorm, sigma: float = 0.35) -> None:
        super().__init__(sigma)
        self.conv = check_repeatable(conv)
        self.bn = check_batch_norm(bn)

    def perturb(self, x: Tensor, u: Tensor) -> Tensor:
        return run_batch_norm(self.bn, self.bn, self.conv(x), self._build_noisy_norm(x, u))

    def infer(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))

    def _build_noisy_norm(self, x: Tensor, u: Tensor) -> NoisyNorm:
        check_repeatable(self.conv)
        with torch.no_grad():
            return functools.partial(
                _normalize_and_truncate, call_without_grad(self.conv, x * _broadcast_over_maps(u, x))
            )


class NCMN2(MultiplicativeNoise):
    """Eqs. 10 and 11, in place of conv-BN-ReLU-conv-BN: a clean and a noisy pass are combined once, at the end.

    Args:
        conv1: The first convolution. Both run twice, so they must be deterministic and stateless.
        bn1: Its BatchNorm. As in the authors' code, both passes update its running statistics.
        conv2: The second convolution.
        bn2: Its BatchNorm. Only the noisy pass updates its running statistics.
        sigma: The standard deviation of the noise u on each convolution's input.

    Returns:
        When called on x, the noisy pass's value with the clean pass's gradient. At inference, the clean pass.

    >>> layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)
    >>> NCMN2(*layers)(torch.ones(4, 3, 6, 6)).shape
    torch.Size([4, 8, 2, 2])
    """

    def __init__(
        self, conv1: nn.Module, bn1: _BatchNorm, conv2: nn.Module, bn2: _BatchNorm, sigma: float = 0.35
    ) -> None:
        super().__init__(sigma)
        self.conv1 = conv1
        self.bn1 = bn1
        self.conv2 = conv2
        self.bn2 = check_batch_norm(bn2)
        self._check_repeatable()

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        # A lazy BatchNorm has num_features = 0 before its first call, and after it has loaded a state_dict.
        channels: Any = self.bn1.num_features or getattr(self.conv1, "out_channels", None) or self.conv1.out_features
        return super().sample(random, shape) + super().sample(random, (shape[0], channels))

    def perturb(self, x: Tensor, u1: Tensor, u2: Tensor) -> Tensor:  # type: ignore[override]
        return run_batch_norm(
            self.bn2, self.bn2, self.conv2(self._run_first_layer(x)), self._build_noisy_norm(x, u1, u2)
        )

    def infer(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self._run_first_layer(x)))

    def _build_noisy_norm(self, x: Tensor, u1: Tensor, u2: Tensor) -> NoisyNorm:
        self._check_repeatable()
        with torch.no_grad():
            h = call_without_grad(self.conv1, x * _broadcast_over_maps(u1, x))
            h = call_without_grad(self.bn1, h).relu_()
            return functools.partial(
                _normalize_and_truncate, call_without_grad(self.conv2, h.mul_(_broadcast_over_maps(u2, h)))
            )

    def _run_first_layer(self, x: Tensor) -> Tensor:
        return self.bn1(self.conv1(x)).relu_()

    def _check_repeatable(self) -> None:
        for layer in (self.conv1, *self.bn1.children(), self.conv2):
            check_repeatable(layer)


def _normalize_and_multiply(u: Tensor, x: Tensor, norm: Normalization) -> Tensor:
    z = _run_normalization(norm, x, update_statistics=True)
    with torch.no_grad():
        if _has_trainable_scale(norm) or norm.bias is None:
            noisy = z * _broadcast_over_maps(u, z)
        else:  # z holds the shift already, and the noise must not scale it
            noisy = torch.addcmul(_broadcast_over_maps((1 - u) * norm.bias, z), z, _broadcast_over_maps(u, z))
    return _scale_and_shift(norm, truncate(z, noisy))


def _normalize_and_truncate(noisy: Tensor, clean: Tensor, norm: Normalization) -> Tensor:
    clean = _run_normalization(norm, clean, update_statistics=False)
    with torch.no_grad():
        noisy = _run_normalization(norm, noisy, update_statistics=True)
    return _scale_and_shift(norm, truncate(clean, noisy))


def _broadcast_over_maps(u: Tensor, x: Tensor) -> Tensor:
    if u.shape != x.shape[:2]:
        raise ValueError(f"u needs one entry per sample and channel, {tuple(x.shape[:2])}, not {tuple(u.shape)}")
    return u.to(x.dtype).reshape(*u.shape, *(1,) * (x.ndim - 2))


def _has_trainable_scale(norm: Normalization) -> bool:
    return norm.weight is not None and norm.weight.requires_grad


def _run_normalization(norm: Normalization, x: Tensor, update_statistics: bool) -> Tensor:
    """A fixed scale and the shift commute with the truncation, so the kernel applies them here at no extra cost."""
    weight, bias = (None, None) if _has_trainable_scale(norm) else (norm.weight, norm.bias)
    mean, var = (norm.running_mean, norm.running_var) if update_statistics or not norm.training else (None, None)
    return norm.function(x, mean, var, weight, bias, norm.training, norm.momentum, norm.eps)


def _scale_and_shift(norm: Normalization, z: Tensor) -> Tensor:
    if norm.weight is None or not _has_trainable_scale(norm):
        return z
    channel_shape = (-1,) + (1,) * (z.ndim - 2)
    z = z * norm.weight.to(z.dtype).view(channel_shape)
    return z if norm.bias is None else z + norm.bias.to(z.dtype).view(channel_shape)
