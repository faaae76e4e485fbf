"""The convolutions and BatchNorms that a port of NCMN receives from the verifier."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

from parity_tests.comparison.arrays import Arrays


class ConvSpec(NamedTuple):
    """A convolution without a bias, padded by `size // 2`."""

    in_channels: int
    out_channels: int
    size: int
    stride: int


class BatchNormSpec(NamedTuple):
    """A BatchNorm whose running statistics decay by 0.9, and take the unbiased variance."""

    channels: int
    eps: float
    shift_only: bool  # use the mirror's ShiftOnlyBatchNorm


LayerSpecs = Mapping[str, ConvSpec | BatchNormSpec]


class StockLayers(abc.ABC):
    """`layers` has the framework's layers by role. Arrays have PyTorch's layouts, and names such as "bn.weight"."""

    layers: dict[str, Any]

    @abc.abstractmethod
    def get_state(self) -> Arrays: ...

    @abc.abstractmethod
    def set_state(self, state: Arrays) -> None: ...

    @abc.abstractmethod
    def get_gradients(self) -> Arrays: ...

    @abc.abstractmethod
    def clear_gradients(self) -> None: ...

    @abc.abstractmethod
    def set_mode(self, train: bool) -> None: ...
