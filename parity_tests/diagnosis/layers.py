"""Faults in the output, state or gradient of one layer whose input is equal in the reference and the port."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity_tests.backends.records import RUNNING_STATISTICS, LayerCall, TensorInfo
from parity_tests.comparison.arrays import Arrays
from parity_tests.diagnosis.convolution import Convolution, Lengths, generate_rearranged_kernels
from parity_tests.diagnosis.registry import (
    KnownCause,
    MessageFields,
    find_setting_mismatch,
    fit_scale_factor,
    is_prediction_confirmed,
    is_reportable_factor,
    register_cause,
)
from parity_tests.diagnosis.spectral_norm import is_other_iteration

OUTPUT_CAUSES: list[KnownCause] = []
STATE_CAUSES: list[KnownCause] = []
GRADIENT_CAUSES: list[KnownCause] = []


@dataclass
class OutputEvidence:
    """One call of a layer in the reference, and the corresponding call in the port."""

    kind: str  # of the reference's layer
    reference_call: LayerCall
    port_call: LayerCall
    weights: Arrays  # the reference's, by role
    port_roles: set[str]
    train: bool
    tolerance: float

    def compare_setting(self, key: str) -> MessageFields:
        expected = {name: value for name, value in self.reference_call.settings.items() if name == key}
        return find_setting_mismatch(expected, self.port_call.settings)

    def is_port_reproduced_by(self, predicted: np.ndarray) -> bool:
        return is_prediction_confirmed(predicted, self.port_call.y, self.reference_call.y, self.tolerance)

    def match_normalization(
        self, divisor: Any, use_batch_statistics: bool | None = None, ddof: int = 0
    ) -> MessageFields:
        """Match if the port's output is the input normalised with the denominator `divisor(variance, eps)`."""
        if self.kind not in ("norm", "layernorm") or self.reference_call.x is None:
            return None
        if use_batch_statistics is None:
            use_batch_statistics = self.train
        mean, variance = self._compute_moments(use_batch_statistics, ddof)
        z = (self.reference_call.x - mean) / divisor(variance, self.reference_call.settings["eps"])
        predicted = z * self._broadcast_weight("weight", 1.0) + self._broadcast_weight("bias", 0.0)
        return {} if self.is_port_reproduced_by(predicted) else None

    def match_wrong_mode(self) -> MessageFields:
        """Match if the port's BatchNorm uses running statistics in training, or batch statistics at inference."""
        if self.kind != "norm":
            return None
        mismatch = self.compare_setting("by batch")
        return mismatch or self.match_normalization(_compute_std, use_batch_statistics=not self.train)

    def estimate_eps(self) -> float | None:
        """Solve for the eps that reproduces the port's output, at the element that is most sensitive to eps."""
        x, y = self.reference_call.x, self.port_call.y
        if self.kind not in ("norm", "layernorm") or x is None or y is None or x.size != y.size:
            return None
        mean, variance = self._compute_moments(self.train, 0)
        z = (y.reshape(x.shape) - self._broadcast_weight("bias", 0.0)) / self._broadcast_weight("weight", 1.0)
        index = np.unravel_index(np.argmax(abs(z) / (variance + 1e-300)), x.shape)
        return float(f"{((x - mean)[index] / z[index]) ** 2 - np.broadcast_to(variance, x.shape)[index]:.3g}")

    @functools.cached_property
    def convolution(self) -> tuple[Convolution, Lengths] | None:
        """The reference's convolution of the first sample, and its padding, if NumPy reproduces its output."""
        x, y, settings = self.reference_call.x, self.reference_call.y, self.reference_call.settings
        if self.kind not in ("conv", "depthwise") or x is None or y is None or "weight" not in self.weights:
            return None
        if self.port_call.x is not None and self.port_call.x.size < x.size:  # the reference pads before the layer
            x = self.port_call.x
        kernel, bias = self.weights["weight"], self.weights.get("bias", np.zeros(1))
        if self.kind == "depthwise" and kernel.shape[1] == x.shape[1]:  # Chainer's (multiplier, in, ...)
            kernel = kernel.swapaxes(0, 1).reshape(-1, 1, *kernel.shape[2:])
        stride, dilation = (tuple(np.broadcast_to(settings.get(key, 1), x.ndim - 2)) for key in ("stride", "dilation"))
        fits_forward = len(kernel) == y.shape[1] and x.shape[1] % kernel.shape[1] == 0
        for is_transposed, fits in ((False, fits_forward), (True, kernel.shape[:2] == (x.shape[1], y.shape[1]))):
            convolution = Convolution(x[0], kernel, bias, stride, dilation, is_transposed)
            if fits and kernel.ndim == x.ndim and (padding := convolution.find_padding(y[0], self.tolerance)):
                return convolution, padding
        return None

    def match_padding(self) -> MessageFields:
        """Match if another padding before the axes reproduces the port's output."""
        if self.convolution is None or (y := self.port_call.y) is None or y.ndim != self.convolution[0].kernel.ndim:
            return None
        convolution, expected = self.convolution
        actual = convolution.find_padding(y[0], self.tolerance)
        return {"actual": actual, "expected": expected} if actual not in (None, expected) else None

    def _compute_moments(self, use_batch_statistics: bool, ddof: int) -> tuple[Any, Any]:
        x: Any = self.reference_call.x
        if self.kind == "norm" and not use_batch_statistics:
            return self._broadcast_weight("running_mean", 0.0), self._broadcast_weight("running_var", 1.0)
        axes = (0, *range(2, x.ndim)) if self.kind == "norm" else (self._get_feature_axis(),)
        return x.mean(axes, keepdims=True), x.var(axes, ddof=ddof, keepdims=True)

    def _broadcast_weight(self, role: str, default: float) -> Any:
        values = np.asarray(self.weights.get(role, default), np.float64)
        return values.reshape(
            *values.shape, *(1,) * (np.asarray(self.reference_call.x).ndim - self._get_feature_axis() - values.ndim)
        )

    def _get_feature_axis(self) -> int:
        """A subclass of Chainer's LayerNormalization may take sequences, with the features on the last axis."""
        shape = np.asarray(self.reference_call.x).shape
        is_last = self.kind == "layernorm" and shape[-1:] == np.asarray(self.weights.get("weight")).shape
        return len(shape) - 1 if is_last else 1


def has_different_padding(reference_call: LayerCall, port_call: LayerCall) -> bool:
    expected, actual = ({"padding": call.settings.get("padding")} for call in (reference_call, port_call))
    return find_setting_mismatch(expected, actual) is not None


def _compute_std(variance: np.ndarray, eps: float) -> np.ndarray:
    return np.sqrt(variance + eps)


@register_cause(OUTPUT_CAUSES, "no statistics", "BatchNorm keeps no running statistics (track_running_stats=False)")
def _match_no_statistics(layer: OutputEvidence) -> MessageFields:
    return layer.compare_setting("by batch") if not layer.train and "running_mean" not in layer.port_roles else None


@register_cause(
    OUTPUT_CAUSES, "stuck in eval", "BatchNorm is stuck in eval mode: in training it uses its running statistics"
)
def _match_stuck_in_eval(layer: OutputEvidence) -> MessageFields:
    return layer.match_wrong_mode() if layer.train else None


@register_cause(OUTPUT_CAUSES, "stuck in training", "BatchNorm uses the batch's statistics at inference")
def _match_stuck_in_training(layer: OutputEvidence) -> MessageFields:
    return None if layer.train else layer.match_wrong_mode()


@register_cause(OUTPUT_CAUSES, "eps outside the root", "the normalisation adds eps outside the square root")
def _match_eps_outside_root(layer: OutputEvidence) -> MessageFields:
    return layer.match_normalization(lambda variance, eps: np.sqrt(variance) + eps)


@register_cause(
    OUTPUT_CAUSES, "unbiased variance", "the normalisation divides by the unbiased variance; {reference}'s is biased"
)
def _match_unbiased_variance(layer: OutputEvidence) -> MessageFields:
    return layer.match_normalization(_compute_std, ddof=1)


@register_cause(
    OUTPUT_CAUSES, "std plus eps", "the normalisation divides by the unbiased std plus eps, not by √(variance + eps)"
)
def _match_std_plus_eps(layer: OutputEvidence) -> MessageFields:
    return layer.match_normalization(lambda variance, eps: np.sqrt(variance) + eps, ddof=1)


@register_cause(
    OUTPUT_CAUSES, "eps added twice", "eps is added twice, as when it is stored with the variance and added again"
)
def _match_eps_added_twice(layer: OutputEvidence) -> MessageFields:
    for divisor in (
        lambda variance, eps: np.sqrt(variance + 2 * eps),
        lambda variance, eps: _compute_std(variance, eps) + eps,
    ):
        if not layer.compare_setting("eps") and layer.match_normalization(divisor) is not None:
            return {}
    return None


@register_cause(OUTPUT_CAUSES, "another eps", "{name} eps is {actual}; the reference has {expected}")
def _match_eps_mismatch(layer: OutputEvidence) -> MessageFields:
    name_field = {"name": {"norm": "BatchNorm", "layernorm": "LayerNorm"}.get(layer.kind, "the layer's")}
    if mismatch := layer.compare_setting("eps"):
        return name_field | mismatch
    port_eps = layer.estimate_eps()
    if port_eps is None or layer.match_normalization(lambda variance, _: np.sqrt(variance + port_eps)) is None:
        return None
    return name_field | {"actual": port_eps, "expected": layer.reference_call.settings["eps"]}


@register_cause(
    OUTPUT_CAUSES,
    "SAME padding",
    "{same_role} has SAME padding, which pads {same} before each axis and the rest after it; {other_role} pads {other} "
    "before it",
)
def _match_same_padding(layer: OutputEvidence) -> MessageFields:
    """With a stride or an even kernel, SAME is shifted against the symmetric padding that gives the same shape."""
    paddings, y = layer.match_padding(), np.asarray(layer.port_call.y)
    if paddings is None or layer.convolution is None or y.shape != np.asarray(layer.reference_call.y).shape:
        return None
    paddings_by_role = ("the port", paddings["actual"]), ("the reference", paddings["expected"])
    for (same_role, same), (other_role, other) in (paddings_by_role, paddings_by_role[::-1]):
        if layer.convolution[0].has_same_padding(same, y[0]):
            return {"same_role": same_role, "same": same, "other_role": other_role, "other": other}
    return None


@register_cause(OUTPUT_CAUSES, "a layer's setting", "the layer's {key} is {actual}; the reference has {expected}")
def _match_setting_mismatch(layer: OutputEvidence) -> MessageFields:
    is_padded_before = np.asarray(layer.reference_call.x).size != np.asarray(layer.port_call.x).size
    keys = ("stride", "dilation") if is_padded_before else ("stride", "dilation", "padding", "padding mode")
    return next(filter(None, map(layer.compare_setting, keys)), None)


@register_cause(
    OUTPUT_CAUSES, "padding offset", "the convolution {verb} {actual} before each axis; the reference {verb} {expected}"
)
def _match_padding_offset(layer: OutputEvidence) -> MessageFields:
    if (paddings := layer.match_padding()) is None or layer.convolution is None:
        return None
    return paddings | {"verb": "crops" if layer.convolution[0].is_transposed else "pads"}


@register_cause(OUTPUT_CAUSES, "transposed kernel", "the port applies the kernel {rearrangement}")
def _match_rearranged_kernel(layer: OutputEvidence) -> MessageFields:
    x, y = np.asarray(layer.reference_call.x), np.asarray(layer.port_call.y)

    def is_port_kernel(kernel: np.ndarray) -> bool:
        if layer.convolution is None:
            return layer.is_port_reproduced_by(
                x.reshape(-1, kernel.shape[1]) @ kernel.T + layer.weights.get("bias", 0.0)
            )
        convolution, padding = layer.convolution
        return replace(convolution, kernel=kernel).find_padding(y[0], layer.tolerance) == padding

    if layer.kind != "linear" and layer.convolution is None:
        return None
    if y.shape != np.asarray(layer.reference_call.y).shape or "weight" not in layer.weights or not x.ndim:
        return None
    candidates = generate_rearranged_kernels(
        layer.convolution[0].kernel if layer.convolution else layer.weights["weight"]
    )
    return next(({"rearrangement": text} for text, kernel in candidates if is_port_kernel(kernel)), None)


@register_cause(
    OUTPUT_CAUSES, "ignored label", "EmbedID gives zeros for its ignore_label {label}; the port gives the stored row"
)
def _match_ignored_label(layer: OutputEvidence) -> MessageFields:
    label = layer.reference_call.settings.get("ignored label")
    if label is not None and layer.is_port_reproduced_by(layer.weights["weight"][layer.reference_call.x]):
        return {"label": label}
    return None


@register_cause(
    OUTPUT_CAUSES,
    "power iteration",
    "spectral norm takes σ at another step of the power iteration, so the two are equal only once u has converged. "
    "PyTorch's spectral_norm iterates only in training, and parametrizations.spectral_norm updates u before v",
)
def _match_power_iteration(layer: OutputEvidence) -> MessageFields:
    if "u" not in layer.weights or "u" not in layer.port_roles:
        return None
    actual, expected = np.asarray(layer.port_call.y), np.asarray(layer.reference_call.y)
    return {} if actual.size == expected.size and is_other_iteration(layer.weights, actual, expected) else None


@register_cause(OUTPUT_CAUSES, "scaled output", "the layer's output is {factor} times the reference's", is_fitted=True)
def _match_scaled_output(layer: OutputEvidence) -> MessageFields:
    return _match_scale_factor(np.asarray(layer.port_call.y), np.asarray(layer.reference_call.y))


def _match_scale_factor(actual: np.ndarray, expected: np.ndarray) -> MessageFields:
    """Match a constant factor. Any small difference fits a factor near 1, so the factor must also reproduce it."""
    factor = fit_scale_factor(actual, expected)
    if factor is None or not is_reportable_factor(factor):
        return None
    if np.count_nonzero(expected) == 1:  # any two numbers differ by some factor, so it must have few digits
        factor = float(f"{factor:.3g}")
    return {"factor": factor} if is_prediction_confirmed(factor * expected, actual, expected, 1e-7) else None


@dataclass
class StateEvidence:
    """One state tensor before a call, and after it in both models. `call` is the reference's call of its layer."""

    tensor: TensorInfo
    role: str
    before: np.ndarray
    expected: np.ndarray
    actual: np.ndarray
    call: LayerCall | None
    train: bool
    port_framework: str = "PyTorch"
    port_input: np.ndarray | None = None  # if an earlier fault makes it differ from the input of `call`

    def fit_update(self, is_port: bool) -> tuple[float, int] | None:
        """The batch statistic's weight, and the variance's `ddof`, with which a model updated the running statistic."""
        if self.call is None or self.call.x is None or self.role not in RUNNING_STATISTICS:
            return None
        after = self.actual if is_port else self.expected
        x = self.port_input if is_port and self.port_input is not None else self.call.x
        axes, fits = (0, *range(2, x.ndim)), []
        for ddof in (1, 0):
            statistic = x.mean(axes) if self.role == "running_mean" else x.var(axes, ddof=ddof)
            if momentum := fit_scale_factor(after - self.before, statistic.ravel() - self.before.ravel()):
                fits.append((momentum, ddof))
        if (len(fits) > 1 and self.role == "running_var") or after.size == 1:
            # With one channel, or from a variance of 0, some momentum always fits. So it must have few digits.
            fits = [fit for fit in fits if np.isclose(fit[0], float(f"{fit[0]:.3g}"), 1e-9, 0)]
        return fits[0] if fits else None

    @property
    def description(self) -> str:
        names = {
            "u": "spectral norm's u",
            "running_mean": "BatchNorm's running mean",
            "running_var": "BatchNorm's running variance",
        }
        return names.get(self.role, self.tensor.name)


@register_cause(
    STATE_CAUSES, "state never stored", "{description} is never updated; the reference stores it at each such call"
)
def _match_state_not_updated(state: StateEvidence) -> MessageFields:
    return {"description": state.description} if np.array_equal(state.actual, state.before) else None


@register_cause(
    STATE_CAUSES, "state stored at inference", "{description} is updated {when}; the reference does not update it"
)
def _match_unexpected_update(state: StateEvidence) -> MessageFields:
    when = "in training" if state.train else "at inference"
    return {"description": state.description, "when": when} if np.array_equal(state.expected, state.before) else None


@register_cause(
    STATE_CAUSES,
    "biased running variance",
    "BatchNorm's running variance takes the {actual} batch variance; the reference's takes the {expected} one",
)
def _match_biased_running_variance(state: StateEvidence) -> MessageFields:
    expected, actual = state.fit_update(is_port=False), state.fit_update(is_port=True)
    if expected is None or actual is None or expected[1] == actual[1]:
        return None
    names = "biased", "unbiased"
    return {"actual": names[actual[1]], "expected": names[expected[1]]}


@register_cause(
    STATE_CAUSES,
    "momentum",
    "BatchNorm momentum is {port_value}; the reference's is {reference_value} in {port}'s convention, in which it is "
    "the weight of the {weighted} statistic",
)
def _match_momentum_mismatch(state: StateEvidence) -> MessageFields:
    if state.call is None or (update := state.fit_update(is_port=True)) is None:
        return None
    if (mismatch := find_setting_mismatch(state.call.settings, {"momentum": update[0]})) is None:
        return None
    actual, expected = mismatch["actual"], mismatch["expected"]
    if state.port_framework == "PyTorch":
        return mismatch | {"port_value": actual, "reference_value": expected, "weighted": "batch's"}
    return mismatch | {"port_value": 1 - actual, "reference_value": 1 - expected, "weighted": "running"}


@register_cause(
    STATE_CAUSES, "eps in the running variance", "one model adds eps to the running variance too, so it counts twice"
)
def _match_eps_in_running_variance(state: StateEvidence) -> MessageFields:
    if state.role != "running_var" or state.call is None or state.call.x is None or "eps" not in state.call.settings:
        return None
    settings, count = state.call.settings, state.call.x.size / state.actual.size
    excess_in_eps = abs(state.actual - state.expected) / (settings.get("momentum", np.nan) * settings["eps"])
    corrections = (1, count / max(count - 1, 1))  # eps is added after or before Bessel's correction
    return {} if any(np.allclose(excess_in_eps, correction, 1e-3) for correction in corrections) else None


@dataclass
class GradientEvidence:
    """The gradient of a parameter or, if `tensors` is None, of a layer's output.

    `tensors` and `consumers` are (reference, port) pairs. `consumers` names the operations that use the output.
    `is_port_derivative_wrong` tests, by finite differences, that only the port's gradient is not the true derivative.
    """

    expected: np.ndarray
    actual: np.ndarray
    tensors: tuple[TensorInfo, TensorInfo] | None = None
    consumers: tuple[set[str], set[str]] = (set(), set())
    is_port_derivative_wrong: Callable[[], bool] = lambda: False


@register_cause(
    GRADIENT_CAUSES, "frozen", "the parameter is frozen (requires_grad=False, or a buffer); the reference trains it"
)
def _match_frozen(gradient: GradientEvidence) -> MessageFields:
    return {} if gradient.tensors and not gradient.tensors[1].is_trainable else None


@register_cause(GRADIENT_CAUSES, "not frozen", "the parameter is trained; in the reference it is fixed")
def _match_not_frozen(gradient: GradientEvidence) -> MessageFields:
    return {} if gradient.tensors and not gradient.tensors[0].is_trainable else None


@register_cause(GRADIENT_CAUSES, "gradient not finite", "the port's backward pass gives NaN or infinity")
def _match_non_finite_gradient(gradient: GradientEvidence) -> MessageFields:
    return None if np.isfinite(gradient.actual).all() else {}


@register_cause(
    GRADIENT_CAUSES, "no gradient", "no gradient is propagated, as when the path is detached or runs under no_grad"
)
def _match_zero_gradient(gradient: GradientEvidence) -> MessageFields:
    return None if gradient.actual.any() else {}


@register_cause(GRADIENT_CAUSES, "detach", "a detach() or .data downstream of this layer stops a part of the gradient")
def _match_detach(gradient: GradientEvidence) -> MessageFields:
    return {} if "detach" in gradient.consumers[1] and gradient.is_port_derivative_wrong() else None


# After "detach": a piecewise linear function gives a constant factor if all of its inputs are in one interval.
@register_cause(GRADIENT_CAUSES, "scaled gradient", "the gradient is {factor} times the reference's", is_fitted=True)
def _match_scaled_gradient(gradient: GradientEvidence) -> MessageFields:
    return _match_scale_factor(gradient.actual, gradient.expected)


@register_cause(GRADIENT_CAUSES, "a site's backward", "the site's backward is not eq. 2, the transpose of its forward")
def _match_site_backward(gradient: GradientEvidence) -> MessageFields:
    has_only_site = gradient.consumers[0] - {"layer", "add"} == {"mixing"}
    return {} if has_only_site and gradient.is_port_derivative_wrong() else None
