"""Separates sampling from applying: a random layer is a small sampler plus a pure function of its draws."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]
Draws = tuple[Tensor, ...]


class Source(Protocol):
    """A generator of raw random numbers with these three methods, such as a `numpy.random.Generator`.

    Equal sources give the two frameworks the same weights (`initialize`) and the same draws (`set_source`).

    >>> source: Source = np.random.default_rng(0)
    >>> source.standard_normal((2, 3)).shape
    (2, 3)
    """

    def random(self, size: Shape, /) -> Any: ...

    def standard_normal(self, size: Shape, /) -> Any: ...

    def permutation(self, n: int, /) -> Any: ...


class Randomness:
    """The generator that a layer's `sample` uses: uniform, normal and Beta variates, and permutations.

    Args:
        source: The source of the raw numbers. None selects PyTorch's global generator.
        like: The results are on its device. Their dtype is float64 if its dtype is, and otherwise float32.

    >>> random = Randomness(np.random.default_rng(0), like=torch.ones(3))
    >>> sorted(random.permutation(3).tolist())
    [0, 1, 2]
    """

    def __init__(self, source: Source | None, like: Tensor) -> None:
        self.source = source
        self.like = like
        self.dtype = torch.float64 if like.dtype == torch.float64 else torch.float32

    def uniform(self, shape: Shape) -> Tensor:
        if self.source is not None:
            return self.to_device(self.source.random(shape))
        return self._sample_in_memory_format(torch.rand, shape)

    def normal(self, shape: Shape) -> Tensor:
        if self.source is not None:
            return self.to_device(self.source.standard_normal(shape))
        return self._sample_in_memory_format(torch.randn, shape)

    def permutation(self, n: int) -> Tensor:
        if self.source is not None:
            return self.to_device(self.source.permutation(n))
        if torch.compiler.is_compiling():  # Inductor 2.13 crashes on randperm used as an index
            return torch.randint(2**62, (n,), device=self.like.device).argsort()
        return torch.randperm(n, device=self.like.device)

    def symmetric_beta(self, alpha: float, shape: Shape) -> Tensor:
        """Sample Beta(α, α) from two uniforms, via Student's t: no rejection loop, so no host sync."""
        w = self.uniform(shape) ** (1 / alpha)
        t = torch.sqrt(1 - w) * torch.cos(2 * math.pi * self.uniform(shape))
        return 0.5 + 0.5 * t / torch.sqrt(w + t * t)

    def to_device(self, values: Any) -> Tensor:
        tensor = torch.as_tensor(values)
        return tensor.to(self.like.device, self.dtype if tensor.is_floating_point() else torch.int64)

    def _sample_in_memory_format(self, sampler: Callable[..., Tensor], shape: Shape) -> Tensor:
        """Sample in the memory format of `like`, which is faster to apply. `randn_like` is ten times slower at that."""
        is_elementwise = len(shape) == 4 and shape == self.like.shape
        if is_elementwise and self.like.is_contiguous(memory_format=torch.channels_last):
            return sampler((shape[0], *shape[2:], shape[1]), dtype=self.dtype, device=self.like.device).movedim(3, 1)
        return sampler(shape, dtype=self.dtype, device=self.like.device)


class RandomLayer(nn.Module):
    """The base class of layers that add noise in training. A layer's draws are its random numbers for one call.

    A subclass defines `sample`, which makes the draws, and `perturb`, which applies them. It defines `infer` unless it
    is the identity at inference.

    Returns:
        When called, `perturb(*inputs, *draws)` in training and `infer(*inputs)` at inference.

    >>> class Shift(RandomLayer):
    ...     def sample(self, random, shape):
    ...         return (random.normal(shape),)
    ...
    ...     def perturb(self, x, shift):
    ...         return x + shift
    >>> Shift()(torch.ones(2, 3)).shape
    torch.Size([2, 3])
    """

    source: Source | None = None
    draws: Sequence[Any] | None = None

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        """Return the draws for an input of `shape`."""
        raise NotImplementedError

    def perturb(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the output in training, from the inputs followed by the draws. It is deterministic."""
        raise NotImplementedError

    def infer(self, *inputs: Any, **kwargs: Any) -> Tensor:
        """Return the output at inference."""
        return inputs[0]

    def draw(self, x: Tensor) -> Draws:
        """Return the draws from `set_draws`, or else sample new ones for `x`."""
        if x.ndim == 0 or not x.is_floating_point():
            raise ValueError(
                f"{type(self).__name__} needs a float tensor with a batch axis, not {x.dtype} of shape {tuple(x.shape)}"
            )
        random = Randomness(self.source, x)
        if self.draws is not None:
            return tuple(random.to_device(values) for values in self.draws)
        if self.source is not None and _is_recomputing():
            raise RuntimeError(
                f"{type(self).__name__} is being recomputed for a backward pass, and its source cannot be rewound, "
                "so the gradient would be that of other draws. Under activation checkpointing, use PyTorch's own "
                "generator (set_source(model, None)) or set_draws."
            )
        return self.sample(random, x.shape)

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.training:
            return self.perturb(*inputs, *self.draw(inputs[0]))
        return self.infer(*inputs)


def _is_recomputing() -> bool:
    """Return whether this forward pass runs inside a backward pass, as under activation checkpointing.

    The compiler breaks its graph here, as it does at a NumPy source, so compiled code also checks at each call.
    """
    return torch._C._current_graph_task_id() != -1


def random_layers(model: nn.Module) -> dict[str, RandomLayer]:
    """List the layers of a model that draw random numbers.

    Args:
        model: Any module.

    Returns:
        Each `RandomLayer` in it, by its dotted name.

    >>> len(random_layers(build_model("resnet20", method="mixfeat")))
    21
    """
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, RandomLayer)}


def set_source(model: nn.Module, source: Source | None) -> None:
    """Set the source of a model's random layers. They draw from it in execution order.

    Args:
        model: Any module.
        source: A `numpy.random.Generator`, or None for the framework's own generator. Activation checkpointing rewinds
            only the latter, so a layer with a source raises under it.

    >>> layer, outputs = MixFeat(), []
    >>> for _ in range(2):
    ...     set_source(layer, np.random.default_rng(0))
    ...     outputs.append(layer(torch.ones(4, 3)).tolist())
    >>> outputs[0] == outputs[1]
    True
    """
    for layer in random_layers(model).values():
        layer.source = source


def set_draws(model: nn.Module, draws: Mapping[str, Sequence[Any]] | None) -> None:
    """Give a model's random layers fixed draws, which they use at every call.

    Args:
        model: Any module.
        draws: For each name in `random_layers(model)`, what that layer's `sample` would return. None restores
            sampling.

    >>> layer = MixFeat()
    >>> set_draws(layer, {"": ([0.5, 0.0], [0.0, 2.0], [1, 0])})  # a, b and perm
    >>> layer(torch.tensor([1.0, 10.0])).tolist()
    [1.5, 12.0]
    """
    layers = random_layers(model)
    if draws is not None and draws.keys() != layers.keys():
        raise ValueError(f"draws and random layers differ in {sorted(draws.keys() ^ layers.keys())}")
    for name, layer in layers.items():
        layer.draws = None if draws is None else draws[name]


def check_sigma(sigma: float) -> float:
    if not 0 <= sigma < math.inf:
        raise ValueError(f"sigma is a standard deviation and must be finite and not negative; got {sigma}")
    return sigma


def check_alpha(alpha: float) -> float:
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha, of Beta(alpha, alpha), must be finite and above 0; got {alpha}")
    return alpha
