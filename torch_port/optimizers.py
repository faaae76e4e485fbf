"""The two papers' optimisers, and Chainer's rules where PyTorch's differ.

`lr` may be a tensor, so that a captured step follows a schedule.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

Tensors = list[Tensor] | tuple[Tensor, ...]

_MAX_STACKED_ELEMENTS = 2**20  # copying a larger weight should cost more than the kernel launches that it saves


class _Optimizer(torch.optim.Optimizer):
    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        for name, value in defaults.items():
            if not (torch.as_tensor(value) >= 0).all():
                raise ValueError(f"{name} must not be negative; got {value}")
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                params = [p for p in group["params"] if p.grad is not None]
                if params:
                    self._update_group(params, [p.grad for p in params], group)
        return loss

    def _get_or_init_state(self, p: Tensor) -> dict[str, Tensor]:
        if not self.state[p]:
            self.state[p] = self._init_state(p)
        return self.state[p]

    def _init_state(self, p: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def _update_group(self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]) -> None:
        raise NotImplementedError


class _MomentumBase(_Optimizer):
    def _init_state(self, p: Tensor) -> dict[str, Tensor]:
        return {"v": torch.zeros_like(p)}

    def _update_velocities(
        self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]
    ) -> tuple[Tensors, Tensors]:
        """Set v ← μ v - lr g for each parameter, and return its v and its lr g."""
        v = [self._get_or_init_state(p)["v"] for p in params]
        lr_g = torch._foreach_add(grads, params, alpha=group["weight_decay"])
        torch._foreach_mul_(lr_g, group["lr"])
        torch._foreach_mul_(v, group["momentum"])
        torch._foreach_sub_(v, lr_g)
        return v, lr_g


class NesterovAG(_MomentumBase):
    """Nesterov momentum by Chainer's rule: v ← μ v - lr g, then p ← p + μ² v - (1 + μ) lr g.

    This is not PyTorch's `SGD(nesterov=True)`: the first step is 2.71 lr g, not 1.9 lr g, and lr sits inside v.

    Args:
        params: The parameters, or groups of them, as for any PyTorch optimiser.
        lr: The learning rate.
        momentum: μ.
        weight_decay: This multiple of each parameter is added to its gradient. The paper's is 5e-4.

    >>> model = Linear(3, 2)
    >>> optimizer = NesterovAG(model.parameters(), lr=1.0)
    >>> model(torch.ones(1, 3)).sum().backward()
    >>> optimizer.step()
    >>> round(get_state(model)["bias"][0].item(), 4)  # from 0, with a gradient of 1
    -2.71
    """

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 0.05, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def _update_group(self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]) -> None:
        mu = group["momentum"]
        v, lr_g = self._update_velocities(params, grads, group)
        torch._foreach_add_(params, v, alpha=mu * mu)
        torch._foreach_sub_(params, lr_g, alpha=1 + mu)


class MomentumSGD(_MomentumBase):
    """Momentum by Chainer's rule: v ← μ v - lr g, then p ← p + v.

    It equals PyTorch's `SGD(momentum=μ)` only while lr is constant: here a new lr does not rescale the velocity.

    Args:
        params: The parameters, or groups of them, as for any PyTorch optimiser.
        lr: The learning rate.
        momentum: μ.
        weight_decay: This multiple of each parameter is added to its gradient.

    >>> model = Linear(3, 2)
    >>> optimizer = MomentumSGD(model.parameters(), lr=1.0)
    >>> model(torch.ones(1, 3)).sum().backward()
    >>> optimizer.step()
    >>> get_state(model)["bias"][0].item()  # from 0, with a gradient of 1
    -1.0
    """

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 0.01, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def _update_group(self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]) -> None:
        torch._foreach_add_(params, self._update_velocities(params, grads, group)[0])


class _AdamBase(_Optimizer):
    """Chainer's moments and bias correction. The state is at least float32."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state without the base class's cast to each parameter's dtype."""
        state = {key: _UncastState(values) for key, values in state_dict["state"].items()}
        super().load_state_dict({**state_dict, "state": state})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Called by both `load_state_dict` and pickle, either of which may bring half-precision state."""
        super().__setstate__(state)
        for p, saved in self.state.items():
            values = saved.values if isinstance(saved, _UncastState) else saved
            self.state[p] = {key: value.to(p.device, _get_state_dtype(p)) for key, value in values.items()}

    def _update_moments(
        self, params: list[Tensor], g: Tensors, squares: Tensors, group: dict[str, Any]
    ) -> tuple[Tensors, Tensors, Tensors]:
        """Update each parameter's t, m and v, and return its m, its √v + ε and its bias-corrected step size."""
        beta1, beta2 = group["betas"]
        t, m, v = ([self._get_or_init_state(p)[key] for p in params] for key in ("t", "m", "v"))
        torch._foreach_add_(t, 1)
        torch._foreach_lerp_(m, g, 1 - beta1)
        torch._foreach_lerp_(v, squares, 1 - beta2)
        if group.get("amsgrad"):
            maxima = [self.state[p]["vhat"] for p in params]
            torch._foreach_maximum_(maxima, v)
            v = maxima
        denominators = torch._foreach_sqrt(v)
        torch._foreach_add_(denominators, group["eps"])
        steps = torch.stack(t).double()  # 1 - β₂ᵗ cancels two of float32's seven digits in the first steps
        step_sizes = group["lr"] * torch.sqrt(1 - beta2**steps) / (1 - beta1**steps)
        return m, denominators, step_sizes.to(t[0].dtype).unbind()


class Adam(_AdamBase):
    """Adam by Chainer's rule: p ← p - η (lr √(1 - β₂ᵗ) / (1 - β₁ᵗ) m / (√v + ε) + λ p).

    PyTorch's `Adam` adds ε after the bias correction of v, and its `AdamW` multiplies λ by lr. For half-precision
    parameters, the state is in float32.

    Args:
        params: The parameters, or groups of them, as for any PyTorch optimiser.
        lr: The learning rate, which Chainer calls `alpha`.
        betas: The decay rates of the first and the second moment.
        eps: ε.
        weight_decay: This multiple of each parameter is added to its gradient, as by Chainer's `WeightDecay` hook.
        amsgrad: Divide by the largest v so far.
        eta: η.
        decoupled_decay: λ, which Chainer calls `weight_decay_rate`.

    >>> model = Linear(3, 2)
    >>> optimizer = Adam(model.parameters(), lr=0.5)
    >>> model(torch.ones(1, 3)).sum().backward()
    >>> optimizer.step()
    >>> round(get_state(model)["bias"][0].item(), 4)  # from 0
    -0.5
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        eta: float = 1.0,
        decoupled_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, defaults | {"eta": eta, "decoupled_decay": decoupled_decay})

    def _init_state(self, p: Tensor) -> dict[str, Tensor]:
        m = torch.zeros_like(p, dtype=_get_state_dtype(p))
        return {"t": m.new_zeros(()), "m": m, "v": torch.zeros_like(m)}

    def _update_group(self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]) -> None:
        for state in map(self._get_or_init_state, params):
            if group["amsgrad"] and "vhat" not in state:
                state["vhat"] = torch.zeros_like(state["v"])
        for bucket in _group_by(params, lambda p: (p.device, p.dtype)):
            g = torch._foreach_add(_upcast_to_state_dtype(_get_gradients(bucket)), bucket, alpha=group["weight_decay"])
            m, denominators, step_sizes = self._update_moments(bucket, g, torch._foreach_mul(g, g), group)
            if group["decoupled_decay"]:
                torch._foreach_mul_(bucket, 1 - group["eta"] * group["decoupled_decay"])
            torch._foreach_addcmul_(bucket, m, torch._foreach_div(step_sizes, denominators), value=-group["eta"])


class NDAdam(_AdamBase):
    """Normalised direction-preserving Adam: each filter moves on the unit sphere, with one second moment.

    A filter is one output channel of a parameter of rank 2 or more. Vectors, such as BatchNorm's shifts, get standard
    Adam. For half-precision parameters, the state and the arithmetic are in float32.

    Args:
        params: The parameters, or groups of them, as for any PyTorch optimiser.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: Added to the root of the second moment.
        weight_decay: This multiple of each vector is added to its gradient. Filters have no decay.

    >>> model = Linear(3, 2)
    >>> optimizer = NDAdam(model.parameters(), lr=0.04)
    >>> model(torch.ones(1, 3)).sum().backward()
    >>> optimizer.step()
    >>> np.linalg.norm(get_state(model)["weight"], axis=1).round(4).tolist()
    [1.0, 1.0]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.04,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _init_state(self, p: Tensor) -> dict[str, Tensor]:
        v_shape = (len(p),) + (1,) * (p.ndim - 1) if p.ndim > 1 else p.shape
        dtype = _get_state_dtype(p)
        m = torch.zeros_like(p, dtype=dtype)
        return {"t": m.new_zeros(()), "m": m, "v": m.new_zeros(v_shape)}

    def _update_group(self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]) -> None:
        for bucket in _group_by(params, lambda p: (p.device, p.dtype, p.ndim)):
            update = self._update_filters if bucket[0].ndim > 1 else self._update_vectors
            update(bucket, group)

    def _update_vectors(self, vectors: list[Tensor], group: dict[str, Any]) -> None:
        g = torch._foreach_add(_upcast_to_state_dtype(_get_gradients(vectors)), vectors, alpha=group["weight_decay"])
        m, denominators, step_sizes = self._update_moments(vectors, g, torch._foreach_mul(g, g), group)
        torch._foreach_addcmul_(vectors, m, torch._foreach_div(step_sizes, denominators), value=-1)

    def _update_filters(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        stacks = _FilterStacks(weights)
        w = _upcast_to_state_dtype(stacks.concatenate_stacks(stacks.weights))
        g = _remove_radial_gradients(
            _upcast_to_state_dtype(stacks.concatenate_stacks(_get_gradients(stacks.weights))), w
        )
        norms = [_compute_filter_norms(stack) for stack in g]
        squares = torch._foreach_mul(norms, norms)
        m, denominators, step_sizes = self._update_moments(
            stacks.weights, stacks.split_stacks(g), stacks.split_stacks(squares), group
        )
        filter_step_sizes = [
            step_size.expand_as(denominator) for step_size, denominator in zip(step_sizes, denominators, strict=True)
        ]
        factors = torch.cat(filter_step_sizes) / torch.cat(denominators)
        torch._foreach_addcmul_(w, stacks.concatenate_stacks(m), factors.split([len(stack) for stack in w]), value=-1)
        torch._foreach_div_(w, [_compute_filter_norms(stack) for stack in w])
        stacks.write_back(w)


@dataclass
class _UncastState:
    """One parameter's state. `Optimizer.load_state_dict` casts tensors and containers, but not other objects."""

    values: dict[str, Tensor]


def _get_state_dtype(p: Tensor) -> torch.dtype:
    """At least float32. In bfloat16, t stops at 256 and v loses small updates; in float16, g² and eps underflow."""
    return torch.float32 if p.dtype in (torch.float16, torch.bfloat16) else p.dtype


def _upcast_to_state_dtype(tensors: list[Tensor]) -> list[Tensor]:
    """Return `tensors`, which share a dtype, in the dtype of the optimiser's state."""
    dtype = _get_state_dtype(tensors[0])
    return tensors if tensors[0].dtype == dtype else [tensor.to(dtype) for tensor in tensors]


class _FilterStacks:
    """Groups weights by the shape of their filters. A stack is one group, concatenated along axis 0.

    On a GPU, a sum over each filter takes one kernel launch per tensor, and so does a foreach operator that broadcasts.
    """

    def __init__(self, weights: list[Tensor]) -> None:
        self.groups = _group_by(weights, lambda w: w.shape[1:] if w.numel() <= _MAX_STACKED_ELEMENTS else id(w))
        self.weights = [w for stack in self.groups for w in stack]

    def concatenate_stacks(self, tensors: Tensors) -> list[Tensor]:
        """Return a tensor for each stack, given one for each of `self.weights`. A stack of one is not copied."""
        remaining = iter(tensors)
        parts = [[next(remaining) for _ in stack] for stack in self.groups]
        return [torch.cat(part) if len(part) > 1 else part[0] for part in parts]

    def split_stacks(self, stacked: Tensors) -> list[Tensor]:
        """Invert `concatenate_stacks`, returning views."""
        return [
            part
            for tensor, stack in zip(stacked, self.groups, strict=True)
            for part in (tensor.split([len(w) for w in stack]) if len(stack) > 1 else [tensor])
        ]

    def write_back(self, stacked: Tensors) -> None:
        copies = [(w, new) for w, new in zip(self.weights, self.split_stacks(stacked), strict=True) if new is not w]
        if copies:
            torch._foreach_copy_([w for w, _ in copies], [new for _, new in copies])


def _group_by(tensors: list[Tensor], key: Callable[[Tensor], Hashable]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor)].append(tensor)
    return list(groups.values())


def _get_gradients(params: list[Tensor]) -> list[Tensor]:
    return [cast(Tensor, p.grad) for p in params]


def _remove_radial_gradients(grads: Tensors, weights: Tensors) -> Tensors:
    """Return g - (g·w) w for each filter."""
    products = torch._foreach_mul(grads, weights)
    dots = [product.sum(_get_filter_axes(product), keepdim=True) for product in products]
    projected = products  # on a CPU, a copy into the same memory costs less than an allocation
    torch._foreach_copy_(projected, grads)
    torch._foreach_addcmul_(projected, dots, weights, value=-1)
    return projected


def _get_filter_axes(weight: Tensor) -> tuple[int, ...]:
    return tuple(range(1, weight.ndim))


def _compute_filter_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=_get_filter_axes(weight), keepdim=True)
