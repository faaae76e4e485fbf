"""Runs a port of MN or NCMN on stock layers and given noise, for one training step and one inference."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from parity_tests.backends.base import Backend, ForwardPass
from parity_tests.backends.recording import Case
from parity_tests.backends.stock_layers import BatchNormSpec, ConvSpec
from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.codes import Title
from parity_tests.comparison.messages import Text
from parity_tests.scenarios.arguments import map_names_to_roles
from parity_tests.scenarios.layer import CallingConvention, LayerCaller

DEFAULT_SIGMA = 0.35


@dataclass(frozen=True)
class NoiseMethod:
    mirror_class: str
    layers: tuple[str, ...]
    noises: tuple[str, ...] = ("u",)


NOISE_METHODS = {
    "mn": NoiseMethod("MultiplicativeNoise", ()),
    "ncmn0": NoiseMethod("NCMN0", ("bn",)),
    "ncmn1": NoiseMethod("NCMN1", ("conv", "bn")),
    "ncmn2": NoiseMethod("NCMN2", ("conv1", "bn1", "conv2", "bn2"), ("u1", "u2")),
}
_ROLES_BY_NAME = map_names_to_roles(
    **{name: name for name in ("conv", "conv1", "conv2")},
    **{f"bn{i}": f"bn{i} norm{i} batchnorm{i} batch_norm{i}" for i in ("", "1", "2")},
    **{f"u{i}": f"u{i} noise{i} mask{i}" for i in ("", "1", "2")},
)


class NCMNResult(NamedTuple):
    arrays: Arrays  # with the keys of `Case.expected`
    read_only: Mapping[Text, tuple[np.ndarray, np.ndarray]]  # (current, original) of what must not change in place


class NCMNCaller:
    """`noise_is_4d` passes the noise as (N, C, 1, 1). `shift_only` uses our BatchNorm where the case has no scale."""

    def __init__(
        self,
        port: Any,
        backend: Backend,
        case: Case,
        dtype: str,
        sigma: float = DEFAULT_SIGMA,
        *,
        rng: np.random.Generator | None = None,
        noise_is_4d: bool = False,
        shift_only: bool = False,
        passes_optional_seeds: bool = False,
    ) -> None:
        self.backend, self.method, self.inputs = backend, NOISE_METHODS[case.kind], case.cast_inputs(dtype)
        self._noise_is_4d = noise_is_4d
        specs = {name: self._describe_layer(name, case, shift_only) for name in self.method.layers}
        self._layers = backend.create_stock_layers(port, specs, dtype)
        self._state = {name: self.inputs.get(name, array) for name, array in self._layers.get_state().items()}
        self._layers.set_state(self._state)
        roles = self.method.layers + self.method.noises
        roles_by_name = {name: role for name, role in _ROLES_BY_NAME.items() if role in roles}
        convention = CallingConvention(sigma, self.method.noises, self.method.layers, roles_by_name)
        self.caller = LayerCaller(
            port, backend, convention, rng or np.random.default_rng(0), self._layers.layers, passes_optional_seeds
        )

    @property
    def accepts_noise(self) -> bool:
        return self._has_noise_parameters or hasattr(self.caller.layer, "draws")

    @property
    def samples_noise(self) -> bool:
        return not self.caller.requires_any(*self.method.noises)

    @property
    def has_inference_mode(self) -> bool:
        if self.method.layers:  # even a function can read its BatchNorm's mode
            return True
        return self.caller.has_inference_mode and not self.caller.may_be_training_only

    @property
    def _has_noise_parameters(self) -> bool:
        return all(map(self.caller.has_any_role, self.method.noises))

    def run_layer(self, x: np.ndarray, pass_noise: bool, train: bool = True) -> ForwardPass:
        noise = {name: self.inputs[name] for name in self.method.noises if pass_noise}
        self._layers.set_mode(train)
        if not noise or self._has_noise_parameters:
            draws = {name: u[..., None, None] if self._noise_is_4d else u for name, u in noise.items()}
            return self.caller.run_layer(x, draws, train)
        layer = self.caller.layer  # our own layers take their noise through the attribute `draws`
        previous_draws, layer.draws = layer.draws, tuple(noise.values())
        try:
            return self.caller.run_layer(x, None, train)
        finally:
            layer.draws = previous_draws

    def run_case(self) -> NCMNResult:
        """Run inference and then a training step, each from the case's state."""
        x, gy = self.inputs["x"], self.inputs["gy"].copy()
        arrays: Arrays = {}
        read_only: dict[Text, tuple[np.ndarray, np.ndarray]] = {}
        self._layers.set_state(self._state)
        self._layers.clear_gradients()
        if self.has_inference_mode:
            inference = self.run_layer(x, pass_noise=not self.samples_noise, train=False)
            arrays["y_inference"] = inference.y.copy()
            read_only[Title.INPUT] = inference.inputs[0], x
            for name, array in self._layers.get_state().items():
                read_only[Title.STATE_AT_INFERENCE(name=name)] = array, self._state[name]
            self._layers.set_state(self._state)
        training = self.run_layer(x, pass_noise=True)
        arrays["y"] = training.y.copy()
        is_input_intact = np.array_equal(training.inputs[0], x)
        if not is_input_intact or not read_only:
            read_only[Title.INPUT] = training.inputs[0], x
        if is_input_intact and (training.y.shape, training.y.dtype) == (gy.shape, gy.dtype):
            if (gx := training.backward(gy)[0]) is not None:
                arrays["gx"] = gx
            read_only[Title.INCOMING_GRADIENT] = gy, self.inputs["gy"]
        arrays |= {f"grad.{name}": g for name, g in self._layers.get_gradients().items() if name in self.inputs}
        arrays |= {name: array for name, array in self._layers.get_state().items() if "running_" in name}
        return NCMNResult(arrays, read_only)

    def run_inference_with_noise(self) -> np.ndarray:
        """The output at inference, from the case's state and with its noise, which a correct port ignores."""
        self._layers.set_state(self._state)
        return self.run_layer(self.inputs["x"], pass_noise=True, train=False).y.copy()

    def _describe_layer(self, name: str, case: Case, shift_only: bool) -> ConvSpec | BatchNormSpec:
        if name.startswith("conv"):
            out_channels, in_channels, kernel_size, _ = self.inputs[f"{name}.weight"].shape
            return ConvSpec(in_channels, out_channels, kernel_size, 1 if name == "conv2" else case.settings["stride"])
        channels = len(self.inputs[f"{name}.bias"])
        return BatchNormSpec(channels, case.settings["eps"], shift_only and f"{name}.weight" not in self.inputs)
