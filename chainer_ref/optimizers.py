"""The two papers' optimisers, and the stock ones whose rule differs from PyTorch's."""

import math
from typing import Self

import chainer
import numpy as np
from chainer.backends import cuda
from chainer.optimizer import HyperparameterProxy


class _WeightDecayMixin(chainer.GradientMethod):
    weight_decay: float

    def setup(self, link: chainer.Link) -> Self:
        super().setup(link)
        if self.weight_decay:
            self.add_hook(chainer.optimizer_hooks.WeightDecay(self.weight_decay))
        return self


class NesterovAG(_WeightDecayMixin, chainer.optimizers.NesterovAG):
    """Nesterov momentum by Chainer's own rule: v ← μ v - lr g, then p ← p + μ² v - (1 + μ) lr g.

    This is not PyTorch's `SGD(nesterov=True)`: the first step is 2.71 lr g, not 1.9 lr g, and lr sits inside v.

    Args:
        lr: The learning rate.
        momentum: μ.
        weight_decay: This multiple of each parameter is added to its gradient. The paper's is 5e-4.

    >>> model = Linear(3, 2)
    >>> optimizer = NesterovAG(lr=1.0).setup(model)
    >>> optimizer.update(lambda: F.sum(model(np.ones((1, 3), "f"))))
    >>> round(get_state(model)["bias"][0].item(), 4)  # from 0, with a gradient of 1
    -2.71
    """

    def __init__(self, lr: float = 0.05, momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        super().__init__(lr, momentum)
        self.weight_decay = weight_decay


class MomentumSGD(_WeightDecayMixin, chainer.optimizers.MomentumSGD):
    """Momentum by Chainer's own rule: v ← μ v - lr g, then p ← p + v.

    It equals PyTorch's `SGD(momentum=μ)` only while lr is constant: here a new lr does not rescale the velocity.

    Args:
        lr: The learning rate.
        momentum: μ.
        weight_decay: This multiple of each parameter is added to its gradient.

    >>> model = Linear(3, 2)
    >>> optimizer = MomentumSGD(lr=1.0).setup(model)
    >>> optimizer.update(lambda: F.sum(model(np.ones((1, 3), "f"))))
    >>> get_state(model)["bias"][0].item()  # from 0, with a gradient of 1
    -1.0
    """

    def __init__(self, lr: float = 0.01, momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        super().__init__(lr, momentum)
        self.weight_decay = weight_decay


class Adam(_WeightDecayMixin, chainer.optimizers.Adam):
    """Adam by Chainer's own rule: p ← p - η (α √(1 - β₂ᵗ) / (1 - β₁ᵗ) m / (√v + ε) + λ p).

    PyTorch's `Adam` adds ε after the bias correction of v, and its `AdamW` multiplies λ by lr.

    Args:
        alpha: The learning rate, α.
        beta1: The decay rate of the first moment.
        beta2: The decay rate of the second moment.
        eps: ε.
        weight_decay: This multiple of each parameter is added to its gradient.
        amsgrad: Divide by the largest v so far.
        eta: η.
        decoupled_decay: λ, which Chainer calls `weight_decay_rate`.

    >>> model = Linear(3, 2)
    >>> optimizer = Adam(alpha=0.5).setup(model)
    >>> optimizer.update(lambda: F.sum(model(np.ones((1, 3), "f"))))
    >>> round(get_state(model)["bias"][0].item(), 4)  # from 0
    -0.5
    """

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        eta: float = 1.0,
        decoupled_decay: float = 0.0,
    ) -> None:
        super().__init__(alpha, beta1, beta2, eps, eta, decoupled_decay, amsgrad)
        self.weight_decay = weight_decay


class NDAdam(chainer.GradientMethod):
    """Normalised direction-preserving Adam: each filter moves on the unit sphere, with one second moment.

    A filter is one output channel of a parameter of rank 2 or more. Vectors, such as BatchNorm's shifts, get standard
    Adam. For half-precision parameters, the state and the arithmetic are in float32.

    Args:
        lr: The learning rate.
        beta1: The decay rate of the first moment.
        beta2: The decay rate of the second moment.
        eps: Added to the root of the second moment.
        weight_decay: This multiple of each vector is added to its gradient. Filters have no decay.

    >>> model = Linear(3, 2)
    >>> optimizer = NDAdam(lr=0.04).setup(model)
    >>> optimizer.update(lambda: F.sum(model(np.ones((1, 3), "f"))))
    >>> np.linalg.norm(get_state(model)["weight"], axis=1).round(4).tolist()
    [1.0, 1.0]
    """

    lr = HyperparameterProxy("lr")

    def __init__(
        self,
        lr: float = 0.04,
        beta1: float = 0.9,
        beta2: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        self.hyperparam.lr = lr
        self.hyperparam.beta1 = beta1
        self.hyperparam.beta2 = beta2
        self.hyperparam.eps = eps
        self.hyperparam.weight_decay = weight_decay

    def create_update_rule(self) -> chainer.UpdateRule:
        return _NDAdamRule(self.hyperparam)


class _NDAdamRule(chainer.UpdateRule):
    def init_state(self, param: chainer.Parameter) -> None:
        xp = cuda.get_array_module(param)
        v_shape = (len(param),) + (1,) * (param.ndim - 1) if param.ndim > 1 else param.shape
        dtype = np.promote_types(param.dtype, np.float32)  # in float16, g² and eps underflow
        self.state["m"] = xp.zeros(param.shape, dtype)
        self.state["v"] = xp.zeros(v_shape, dtype)

    def update_core(self, param: chainer.Parameter) -> None:
        xp, hyperparam = cuda.get_array_module(param), self.hyperparam
        m, v = self.state["m"], self.state["v"]
        w, g = param.array.astype(m.dtype, copy=False), param.grad.astype(m.dtype, copy=False)
        filter_axes = tuple(range(1, w.ndim))
        if filter_axes:
            g = g - (g * w).sum(filter_axes, keepdims=True) * w
            square = (g * g).sum(filter_axes, keepdims=True)
        else:
            g = g + hyperparam.weight_decay * w
            square = g * g
        m[...] = hyperparam.beta1 * m + (1 - hyperparam.beta1) * g
        v[...] = hyperparam.beta2 * v + (1 - hyperparam.beta2) * square
        w -= (
            hyperparam.lr
            * math.sqrt(1 - hyperparam.beta2**self.t)
            / (1 - hyperparam.beta1**self.t)
            * m
            / (xp.sqrt(v) + hyperparam.eps)
        )
        if filter_axes:
            w /= xp.sqrt((w * w).sum(filter_axes, keepdims=True))
        if w is not param.array:
            param.array[...] = w
