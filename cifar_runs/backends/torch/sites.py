"""Draws a step's coefficients for all mixing sites at once: a dozen operators per network instead of per site."""

import torch
from torch import Tensor, nn

from cifar_runs.backends.torch.gathers import Gather, apply_gathers, build_gathers
from cifar_runs.backends.torch.source import StaticSource
from torch_port import MixLayer, Randomness, random_layers


class FusedSite(MixLayer):
    """Replaces a mixing layer in a fused network, whose kernels take its draws and do the mixing."""

    def __init__(self, batched_draws: "BatchedDraws") -> None:
        super().__init__()
        self.sample, self.infer = batched_draws.pop_draws, batched_draws.layer.infer  # type: ignore[method-assign]


class GatherSite(MixLayer):
    """Replaces a mixing layer in an unfused network, with one operator in each pass."""

    def __init__(self, batched_draws: "BatchedDraws") -> None:
        super().__init__()
        self.batched_draws, self.infer = batched_draws, batched_draws.layer.infer  # type: ignore[method-assign]

    def forward(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return apply_gathers(x, *self.batched_draws.pop_gathers(x)) if self.training else self.infer(x)


class BatchedDraws:
    """Gives each site, in order of execution, the same draws that it would have taken from `source` itself."""

    def __init__(self, layer: MixLayer, site_count: int, source: StaticSource) -> None:
        self.layer, self.site_count, self.source = layer, site_count, source
        self.pending_draws: list[tuple[Tensor, ...]] = []  # the next site's are last
        self.tables: tuple[Tensor, ...] = ()  # a, b and the permutations, with one row per site
        self.gathers: dict[torch.dtype, list[tuple[Gather, Gather]]] = {}
        counting_source = StaticSource(source.seed, source.batch_size, source.dtype, torch.device("cpu"))
        layer.sample(Randomness(counting_source, torch.empty(0)), (source.batch_size,))
        self.counts_per_site = counting_source.offsets

    def pop_draws(self, random: Randomness, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Return the next site's a, b and permutation."""
        if not self.pending_draws:
            counts = self.counts_per_site
            numbers = {kind: self.source.pop_numbers(kind, (self.site_count, count)) for kind, count in counts.items()}
            self.tables = self.layer.sample(Randomness(_BatchedSource(numbers), random.like), shape[:1])
            self.pending_draws = list(zip(*(table.unbind() for table in self.tables), strict=True))[::-1]
            self.gathers = {}
        return self.pending_draws.pop()

    def pop_gathers(self, x: Tensor) -> tuple[Gather, Gather]:
        """Return the next site's two passes, in the dtype of `x`. Under autocast, sites have two input dtypes."""
        self.pop_draws(Randomness(self.source, x), x.shape)
        if x.dtype not in self.gathers:
            a, b, permutations = self.tables
            self.gathers[x.dtype] = build_gathers(a.to(x.dtype), b.to(x.dtype), permutations)
        return self.gathers[x.dtype][self.site_count - len(self.pending_draws) - 1]


class _BatchedSource:
    """Answers each request with one row per site. That suits the samplers, because they are elementwise."""

    def __init__(self, numbers: dict[str, Tensor]) -> None:
        self.numbers = numbers

    def random(self, size: tuple[int, ...]) -> Tensor:
        return self._pop_columns("uniform", *size)

    def standard_normal(self, size: tuple[int, ...]) -> Tensor:
        return self._pop_columns("normal", *size)

    def permutation(self, n: int) -> Tensor:
        return self._pop_columns("permutation", n)

    def _pop_columns(self, kind: str, count: int) -> Tensor:
        columns, self.numbers[kind] = self.numbers[kind][:, :count], self.numbers[kind][:, count:]
        return columns


def install_batched_draws(model: nn.Module, source: StaticSource, site_type: type[FusedSite | GatherSite]) -> None:
    """Replace the mixing layers of a built-in network, which all have one type. The state's keys do not change."""
    layers = {name: layer for name, layer in random_layers(model).items() if isinstance(layer, MixLayer)}
    if layers:
        batched_draws = BatchedDraws(next(iter(layers.values())), len(layers), source)
        for name in layers:
            model.set_submodule(name, site_type(batched_draws))
