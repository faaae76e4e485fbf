"""Finds the layers at which a port's results for a network differ. Nothing here changes a verdict.

A layer whose input the port wrote is recomputed from that input, so one fault does not hide the next. Any other
activation is compared with the recorded one, and counts only if it is much further off than those before it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity_tests.backends.recording import ACTIVATION_MODES, Case, CaseLayer, get_activation_key
from parity_tests.backends.records import RUNNING_STATISTICS, Endpoint, LayerCall, TensorInfo
from parity_tests.cases.layer_formulas import compute_batch_statistic, compute_output
from parity_tests.cases.rounded_evidence import RoundedOutputEvidence, RoundedStateEvidence
from parity_tests.comparison.arrays import Arrays, compare_arrays
from parity_tests.comparison.codes import Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, Stage
from parity_tests.comparison.tolerances import get_max_abs
from parity_tests.diagnosis.fallback import suppress_errors
from parity_tests.diagnosis.layers import OUTPUT_CAUSES, STATE_CAUSES
from parity_tests.diagnosis.registry import find_matching_cause

# In multiples of the results' eps, relative to a tensor's largest magnitude:
_DIAGNOSED_ERROR = 4  # above this, a difference is reported if a known cause reproduces it
_LAYER_ERROR = 32  # the most that rounding adds within one layer
_NETWORK_ERROR = 256  # and the most that it adds up to any layer
_MAX_ERROR_GROWTH = 30  # between two activations that are compared


@suppress_errors([])
def localize_case_faults(case: Case, results: Arrays, dtype: str) -> list[Result]:
    """A result for each layer, or path to a layer, that differs, in order of execution."""
    faults: list[Result] = []
    with np.errstate(all="ignore"):
        for train in ACTIVATION_MODES:
            # After a fault in training, the port's running statistics are not those of the recording.
            localizer = _Localizer(case, results, train, float(np.finfo(dtype).eps), np.inf if faults else 0.0)
            training_faults = tuple(faults)
            for fault in (fault for layer in case.layers for fault in localizer.check_layer(layer)):
                known_causes = [other.cause for other in training_faults if other.layer == fault.layer]
                if not known_causes or fault.cause not in (None, *known_causes):
                    faults.append(fault)
    return faults


def sort_result_keys(case: Case) -> list[str]:
    """The keys of the results in the order in which a network computes them, so that the first to differ is nearest."""
    if not case.layers:
        return list(case.expected)
    names = [layer.name for layer in case.layers]
    keys = [f"{name}.{role}" for name in names for role in RUNNING_STATISTICS]
    keys += ["loss", *(f"grad.{name}.{role}" for name in reversed(names) for role in ("weight", "bias")), "gx"]
    return [key for key in dict.fromkeys([*keys, *case.expected]) if key in case.expected]


class _Localizer:
    """Checks the layers of one call, in order. `upstream_error` is the largest relative error of any activation yet."""

    def __init__(self, case: Case, results: Arrays, train: bool, eps: float, upstream_error: float) -> None:
        self._case, self._results, self._train, self._eps = case, results, train, eps
        self._inputs, self._upstream_error = case.cast_inputs("float64"), upstream_error
        self._known_activations = [(self._inputs["x"], self._inputs["x"])]  # (recorded, the port's)

    def check_layer(self, layer: CaseLayer) -> Iterator[Result]:
        recorded_x, x = self._read_activation(layer, "x")
        recorded_y, y = self._read_activation(layer, "y")
        if x is not None and x.shape == recorded_x.shape:  # a port may pad the input before the layer
            result = self._compare_values(Title.INPUT, x, recorded_x, self._get_network_tolerance())
            if result.differs:
                yield self._set_location(result, layer, Title.LAYER_INPUT(layer=layer.name), Stage.LAYER_INPUT)
            self._add_activation(recorded_x, x)
        else:
            x = next((port for other, port in self._known_activations if np.array_equal(other, recorded_x)), None)
        is_input_known = x is not None and x.shape == recorded_x.shape
        tolerance = _LAYER_ERROR * self._eps if is_input_known else self._get_network_tolerance()
        call = LayerCall(layer.name, 0, 0, x if is_input_known else recorded_x, None, layer.settings)
        faults = [] if y is None else [self._check_output(layer, call, y, tolerance)]
        if self._train and layer.kind == "norm":
            state_faults = list(self._check_statistics(layer, call, tolerance))
            faults += state_faults[:1] + [f for f in state_faults[1:] if f.cause not in (None, state_faults[0].cause)]
        for fault in filter(None, faults):
            if is_input_known or fault.cause:
                yield self._set_location(fault, layer, layer.name, Stage.LAYER)
            elif np.isfinite(self._upstream_error):
                yield self._set_location(fault, layer, Title.AT_OR_BEFORE_LAYER(layer=layer.name), Stage.LAYER_INPUT)
                self._upstream_error = np.inf
        if y is not None:
            self._add_activation(recorded_y, y)

    def _check_output(self, layer: CaseLayer, call: LayerCall, y: np.ndarray, tolerance: float) -> Result | None:
        weights = self._collect_weights(layer)
        expected = compute_output(layer.kind, np.asarray(call.x), weights, layer.settings, self._train)
        subject = Title.OUTPUT(name="output")
        if not (result := self._compare_values(subject, y, expected, _DIAGNOSED_ERROR * self._eps)).differs:
            return None
        calls = replace(call, y=expected), replace(call, y=y, settings={})
        prediction_tolerance = min(tolerance, _NETWORK_ERROR * self._eps)
        evidence = RoundedOutputEvidence(layer.kind, *calls, weights, set(weights), self._train, prediction_tolerance)
        if cause := find_matching_cause(OUTPUT_CAUSES, evidence):
            return replace(result, cause=cause)
        return result if (result := self._compare_values(subject, y, expected, tolerance)).differs else None

    def _check_statistics(self, layer: CaseLayer, call: LayerCall, tolerance: float) -> Iterator[Result]:
        for role in RUNNING_STATISTICS:
            name = f"{layer.name}.{role}"
            if (actual := self._read_result(name)) is None:
                continue
            before = self._inputs[name]
            statistic = compute_batch_statistic(role, np.asarray(call.x))
            expected = before + layer.settings["momentum"] * (statistic - before)
            result = self._compare_values(Title.STATE_AFTER_CALL(name=role), actual, expected, tolerance)
            if result.differs:
                tensor = TensorInfo(name, layer.name, role, before.shape, is_parameter=False, is_trainable=False)
                fit_tolerance = _LAYER_ERROR * self._eps * get_max_abs(expected)
                evidence = RoundedStateEvidence(
                    tensor, role, before, expected, actual, call, True, tolerance=fit_tolerance
                )
                yield replace(result, cause=find_matching_cause(STATE_CAUSES, evidence))

    def _collect_weights(self, layer: CaseLayer) -> Arrays:
        """By role. Inference follows the training step, and so uses the running statistics that the port then had."""
        names = {role: f"{layer.name}.{role}" for role in ("weight", "bias", *RUNNING_STATISTICS)}
        weights = {role: self._inputs[name] for role, name in names.items() if name in self._inputs}
        for role in () if self._train else weights.keys() & RUNNING_STATISTICS:
            statistic = self._read_result(names[role])
            weights[role] = self._case.expected[names[role]] if statistic is None else statistic
        return weights

    def _read_result(self, key: str) -> np.ndarray | None:
        is_usable = key in self._results and self._results[key].shape == self._case.expected[key].shape
        return self._results[key].astype(np.float64) if is_usable else None

    def _read_activation(self, layer: CaseLayer, endpoint: Endpoint) -> tuple[np.ndarray, np.ndarray | None]:
        """The recorded activation, and the port's, channels first, if it wrote one."""
        key = get_activation_key(self._train, layer.name, endpoint)
        recorded = self._case.activations[key]
        if key not in self._results:
            return recorded, None
        actual, channel_count = self._results[key].astype(np.float64), recorded.shape[1]
        if actual.ndim == recorded.ndim and actual.shape[1] != channel_count == actual.shape[-1]:
            actual = np.moveaxis(actual, -1, 1)
        return recorded, actual.reshape(recorded.shape) if actual.squeeze().shape == recorded.shape else actual

    def _add_activation(self, recorded: np.ndarray, actual: np.ndarray) -> None:
        self._known_activations.append((recorded, actual))
        error = get_max_abs(actual - recorded) / get_max_abs(recorded) if actual.shape == recorded.shape else np.inf
        self._upstream_error = max(self._upstream_error, np.nan_to_num(error, nan=np.inf, posinf=np.inf))

    def _get_network_tolerance(self) -> float:
        return max(_NETWORK_ERROR * self._eps, _MAX_ERROR_GROWTH * self._upstream_error)

    def _compare_values(
        self, subject: Text, actual: np.ndarray, expected: np.ndarray, relative_tolerance: float
    ) -> Result:
        tolerance = relative_tolerance * get_max_abs(expected)
        if not np.isfinite(tolerance):  # an earlier fault accounts for any difference
            return Result(subject, "skipped")
        return compare_arrays(subject, actual, expected, tolerance)

    def _set_location(self, fault: Result, layer: CaseLayer, title: Text, stage: Stage) -> Result:
        call = Title.IN_TRAINING if self._train else Title.AT_INFERENCE
        reason = Reason.IN_CALL(call=call, subject=fault.title, reason=fault.reason)
        title = Title.PART_OF_CASE(name=self._case.name, part=title)
        return replace(fault, title=title, reason=reason, stage=stage, layer=layer.name)
