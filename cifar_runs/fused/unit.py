"""The fused unit, y = conv(mix(gain * relu(batch_norm(x)))) + residual, and the interface that computes it.

Feature maps have the shape (N, C, H, W), and are channels-last in memory wherever a backend produces them.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

Moments = Any  # the per-channel mean and variance of feature maps, in a backend's own representation
SavedState = Any  # what a backend's `forward` passes to its `backward`


class Norm(NamedTuple):
    """BatchNorm's parameters, and the statistics that it normalises with."""

    statistics: Any  # from `KernelBackend.compute_statistics`
    weight: Tensor
    bias: Tensor
    eps: float
    uses_batch_statistics: bool  # if so, the gradient of x also flows through the statistics


class Mixing(NamedTuple):
    """h + a * h + b * h[permutation], with one entry per sample in each tensor."""

    a: Tensor
    b: Tensor
    permutation: Tensor


class Unit(NamedTuple):
    """The operations of a unit, in order of execution. Each is optional."""

    norm: Norm | None = None
    noise: Tensor | None = None  # (N, C): NCMN-0's factor on the normalised value; the gradient of x treats it as 1
    relu: bool = False
    gain: Tensor | None = None  # (N, C)
    mixing: Mixing | None = None
    filters: Tensor | None = None  # (K, C, 1, 1) or (K, C, 3, 3), applied with "same" padding
    stride: int = 1
    # A post-activation block's input is relu(x). These two let its shortcut read x, so relu(x) is never stored.
    rectifies_residual: bool = False  # apply a ReLU to the residual
    rectifies_addend: bool = False  # `grad_addend` is a gradient of relu(x); the unit must start with its ReLU

    def get_output_shape(self, x: Tensor) -> tuple[int, int, int, int]:
        batch_size, channels, height, width = x.shape
        channels = channels if self.filters is None else self.filters.shape[0]
        return batch_size, channels, (height - 1) // self.stride + 1, (width - 1) // self.stride + 1


class Gradients(NamedTuple):
    """The gradients of a unit's input and parameters; None for those that it lacks or that were not requested."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    filters: Tensor | None


class KernelBackend(Protocol):
    """Computes units on one kind of device. No method records anything for autograd."""

    def compute_moments(self, x: Tensor) -> Moments:
        """Return the moments of feature maps that `forward` did not produce."""

    def concatenate_moments(self, first: Moments, second: Moments) -> Moments:
        """Return the moments of two feature maps that are concatenated along the channel axis."""

    def compute_statistics(self, bn: nn.BatchNorm2d, moments: Moments | None, count: int, update: bool) -> Any:
        """Return the statistics of a `Norm`: from `moments` of `count` values per channel, or else the running ones.

        With `moments` and `update`, also update the running statistics of `bn`.
        """

    def forward(self, unit: Unit, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Moments, SavedState]:
        """Return y, its moments, and what `backward` needs. A `residual` with fewer channels is added to the first."""

    def backward(
        self, unit: Unit, x: Tensor, saved: SavedState, grad_y: Tensor, grad_addend: Tensor | None, needs_grad_x: bool
    ) -> Gradients:
        """Return the gradients, with `grad_addend` added to that of x. For a norm alone, `saved` may be None."""
