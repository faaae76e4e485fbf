"""Separates sampling from applying: a random layer is a small sampler plus a pure function of its draws."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import chainer
from chainer import Variable
from chainer.backends import cuda

from chainer_ref._recomputing import replay_on_recompute

Shape = tuple[int, ...]
Array = Any  # of NumPy or CuPy
Draws = tuple[Array, ...]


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
        source: The source of the raw numbers. None selects the global generator of NumPy or CuPy.
        like: The results are on its device. Their dtype is float64 if its dtype is, and otherwise float32.

    >>> random = Randomness(np.random.default_rng(0), like=np.ones((3,), "f"))
    >>> sorted(random.permutation(3).tolist())
    [0, 1, 2]
    """

    def __init__(self, source: Source | None, like: Variable) -> None:
        self.xp = cuda.get_array_module(like)
        self.source = self.xp.random if source is None else source
        self.dtype = self.xp.promote_types(like.dtype, "float32")

    def uniform(self, shape: Shape) -> Array:
        return self.to_device(self.source.random(shape))

    def normal(self, shape: Shape) -> Array:
        return self.to_device(self.source.standard_normal(shape))

    def permutation(self, n: int) -> Array:
        return self.to_device(self.source.permutation(n))

    def symmetric_beta(self, alpha: float, shape: Shape) -> Array:
        """Sample Beta(α, α) from two uniforms, via Student's t with 2α degrees of freedom."""
        w = self.uniform(shape) ** (1 / alpha)
        t = self.xp.sqrt(1 - w) * self.xp.cos(2 * math.pi * self.uniform(shape))
        return 0.5 + 0.5 * t / self.xp.sqrt(w + t**2)

    def to_device(self, values: Any) -> Array:
        array = self.xp.asarray(values)
        return array.astype(self.dtype) if array.dtype.kind == "f" else array


class RandomLayer(chainer.Chain):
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
    >>> Shift()(np.ones((2, 3), "f")).shape
    (2, 3)
    """

    source: Source | None = None
    draws: Sequence[Any] | None = None

    def sample(self, random: Randomness, shape: Shape) -> Draws:
        """Return the draws for an input of `shape`."""
        raise NotImplementedError

    def perturb(self, *args: Any, **kwargs: Any) -> Variable:
        """Return the output in training, from the inputs followed by the draws. It is deterministic."""
        raise NotImplementedError

    def infer(self, *inputs: Any, **kwargs: Any) -> Variable:
        """Return the output at inference."""
        return inputs[0]

    def draw(self, x: Variable) -> Draws:
        """Return the draws from `set_draws`, or else sample new ones for `x`. `F.forget` reuses them."""
        if x.ndim == 0 or x.dtype.kind != "f":
            raise ValueError(
                f"{type(self).__name__} needs a float array with a batch axis, not {x.dtype} of shape {x.shape}"
            )
        return replay_on_recompute(lambda: self._sample_or_convert_draws(x))

    def _sample_or_convert_draws(self, x: Variable) -> Draws:
        random = Randomness(self.source, x)
        if self.draws is None:
            return self.sample(random, x.shape)
        return tuple(random.to_device(values) for values in self.draws)

    def forward(self, *inputs: Variable) -> Variable:
        inputs = tuple(chainer.as_variable(x) for x in inputs)
        if chainer.config.train:
            return self.perturb(*inputs, *self.draw(inputs[0]))
        return self.infer(*inputs)

    def __call__(self, *inputs: Variable) -> Variable:  # Chainer calls `forward` itself only from v5
        return self.forward(*inputs)


def random_layers(model: chainer.Link) -> dict[str, RandomLayer]:
    """List the layers of a model that draw random numbers.

    Args:
        model: Any link.

    Returns:
        Each `RandomLayer` in it, by its dotted name.

    >>> len(random_layers(build_model("resnet20", method="mixfeat")))
    21
    """
    return {path[1:].replace("/", "."): link for path, link in model.namedlinks() if isinstance(link, RandomLayer)}


def set_source(model: chainer.Link, source: Source | None) -> None:
    """Set the source of a model's random layers. They draw from it in execution order.

    Args:
        model: Any link.
        source: A `numpy.random.Generator`, or None for the framework's own generator.

    >>> layer, outputs = MixFeat(), []
    >>> for _ in range(2):
    ...     set_source(layer, np.random.default_rng(0))
    ...     outputs.append(layer(np.ones((4, 3), "f")).array.tolist())
    >>> outputs[0] == outputs[1]
    True
    """
    for layer in random_layers(model).values():
        layer.source = source


def set_draws(model: chainer.Link, draws: Mapping[str, Sequence[Any]] | None) -> None:
    """Give a model's random layers fixed draws, which they use at every call.

    Args:
        model: Any link.
        draws: For each name in `random_layers(model)`, what that layer's `sample` would return. None restores
            sampling.

    >>> layer = MixFeat()
    >>> set_draws(layer, {"": ([0.5, 0.0], [0.0, 2.0], [1, 0])})  # a, b and perm
    >>> layer(np.array([1.0, 10.0])).array.tolist()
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
