"""Builds convolutions and BatchNorms with a method's layers around them, as named members of a Sequential."""

from dataclasses import dataclass

from chainer_ref.layers import BatchNorm, Conv, GlobalPool, Layer, Linear, ReLU, ShiftOnlyBatchNorm
from chainer_ref.methods import Method
from chainer_ref.methods.ncmn import NCMN0, MultiplicativeNoise

NamedLayers = dict[str, Layer]


@dataclass(frozen=True)
class LayerFactory:
    method: Method
    paper: str = "mixfeat"

    @property
    def sigma(self) -> float:
        assert self.method.sigma is not None
        return self.method.sigma

    def create_batch_norm(self, channels: int) -> BatchNorm | ShiftOnlyBatchNorm:
        return ShiftOnlyBatchNorm(channels) if self.paper == "ncmn" else BatchNorm(channels)

    def build_conv(self, name: str, in_channels: int, out_channels: int, size: int, stride: int = 1) -> NamedLayers:
        conv = Conv(in_channels, out_channels, size, stride)
        return {**self._build_site(3, f"before_{name}"), name: conv, **self._build_site(4, f"after_{name}")}

    def build_norm(self, name: str, channels: int) -> NamedLayers:
        return self._wrap_with_sites(name, self.create_batch_norm(channels))

    def build_activation(self, index: int, channels: int, relu: bool = True) -> NamedLayers:
        """Build the BN-ReLU that feeds a block's convolution, which is where MN and NCMN-0 act."""
        bn = self.create_batch_norm(channels)
        layers = self._wrap_with_sites(f"bn{index}", NCMN0(bn, self.sigma) if self.method.noise is NCMN0 else bn)
        if relu:
            layers[f"relu{index}"] = ReLU()
        if self.method.noise is MultiplicativeNoise:
            layers[f"noise{index}"] = MultiplicativeNoise(self.sigma)
        return layers

    def build_head(self, channels: int, classes: int) -> NamedLayers:
        layers = {**self.build_norm("bn", channels), "relu": ReLU()}
        if self.paper == "ncmn":  # this convolution is the classifier, so like fc it gets no site
            return {**layers, "conv": Conv(channels, classes, 1), "pool": GlobalPool()}
        return {**layers, "pool": GlobalPool(), "fc": Linear(channels, classes)}

    def _wrap_with_sites(self, name: str, bn: Layer) -> NamedLayers:
        return {**self._build_site(1, f"before_{name}"), name: bn, **self._build_site(2, f"after_{name}")}

    def _build_site(self, location: int, name: str) -> NamedLayers:
        if self.method.site is None or self.method.location != location:
            return {}
        return {name: self.method.site(self.method.alpha if self.method.sigma is None else self.method.sigma)}
