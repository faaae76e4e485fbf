"""Compares every output, gradient and piece of state in the result of a scenario."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from parity_tests.backends.execution import run_model
from parity_tests.backends.records import Observation
from parity_tests.comparison.arrays import compare_arrays
from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, Stage, Status
from parity_tests.comparison.tolerances import FLOAT32_EPS, OPERATION_ERROR, compute_perturbation_tolerance, get_max_abs
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.run import ScenarioResult

_STAGE_ORDER = (Stage.OUTPUTS, Stage.GRADIENTS, Stage.STATE)  # a fault in one stage propagates to the later ones
_MAX_RELATIVE_TOLERANCE = 0.01  # agreement within a larger tolerance proves nothing
_PERTURBED_RUN_COUNT = 2
_TIE_RUN_COUNT = 16  # extreme values saturate into ties, which each run leaves as they are about half of the time
# (injected error, assumed error), tried in order. Float32's tolerance is first extrapolated from float64's, and only
# then measured with errors large enough to cross non-differentiable points.
_ERROR_LEVELS = ((OPERATION_ERROR, OPERATION_ERROR), (OPERATION_ERROR, FLOAT32_EPS), (FLOAT32_EPS, FLOAT32_EPS))
_OBJECT_PATH = re.compile(r"(output(\[[^]]*\])*)\.")  # group 1 is the path of an object with attributes


class Quantity(NamedTuple):
    """One array that is compared."""

    stage: Stage
    name: str  # the port's name of a tensor, or the path of an output or input
    is_model_tensor: bool = False

    @property
    def title(self) -> Text:
        if self.stage is Stage.GRADIENTS:
            return (Title.PARAMETER_GRADIENT if self.is_model_tensor else Title.INPUT_GRADIENT)(name=self.name)
        return (Title.OUTPUT if self.stage is Stage.OUTPUTS else Title.STATE_AFTER_CALL)(name=self.name)


QuantityArrays = dict[Quantity, np.ndarray]


@dataclass(frozen=True)
class ScenarioComparison:
    run: ScenarioResult
    results: tuple[Mapping[Quantity, Result], ...]  # for each call
    needed_float32_tolerance: bool  # some array agrees only within float32's tolerance

    def find_first(self, status: Status) -> tuple[int, Quantity] | None:
        """The index of the call, and the quantity, of the first result with `status`."""
        for call_index, results in enumerate(self.results):
            for quantity, result in results.items():
                if result.status == status:
                    return call_index, quantity
        return None

    @property
    def differs(self) -> bool:
        return self.find_first("differs") is not None

    @property
    def is_reference_finite(self) -> bool:
        reasons = (result.reason_code for results in self.results for result in results.values())
        return {Reason.REFERENCE_NOT_FINITE, Reason.REFERENCE_UNDERFLOWS}.isdisjoint(reasons)


def compare_scenario(pair: ModelPair, run: ScenarioResult) -> ScenarioComparison:
    """Where the minimum tolerance is exceeded, this runs the reference again with perturbed arithmetic."""
    comparator = _Comparator(pair, run)
    results = tuple(dict(comparator.compare_call(index)) for index in range(len(run.scenario.calls)))
    return ScenarioComparison(run, results, comparator.needed_float32_tolerance)


def uses_float32(pair: ModelPair, run: ScenarioResult) -> bool:
    return any(observation.used_float32 for observation in run.observations) or pair.has_float32_constants


def collect_call_arrays(pair: ModelPair, run: ScenarioResult, call_index: int) -> tuple[QuantityArrays, QuantityArrays]:
    """The expected and the actual arrays of one call, both in the port's layout."""
    expected = _collect_arrays(pair, run, call_index, run.expected[call_index], is_port=False)
    return expected, _collect_arrays(pair, run, call_index, run.actual[call_index], is_port=True)


def _collect_arrays(
    pair: ModelPair, run: ScenarioResult, call_index: int, observation: Observation, is_port: bool
) -> QuantityArrays:
    """A tensor is included if either model gave it a gradient or changed it."""
    expected, actual = run.expected[call_index], run.actual[call_index]
    model = pair.port if is_port else pair.reference
    start_state = model.initial_state | run.scenario.states.get_state(model)
    arrays = {Quantity(Stage.OUTPUTS, path): y for path, y in observation.outputs.items()}
    arrays |= {Quantity(Stage.GRADIENTS, path): observation.input_gradients[path] for path in expected.input_gradients}
    for port_name, entry in pair.weight_map.entries.items():
        names, transform = ((port_name,), lambda array: array) if is_port else (entry.reference_names, entry.transform)
        updated_sources = set(entry.reference_names) - pair.reference.frozen_parameters
        if port_name in actual.gradients or not updated_sources.isdisjoint(expected.gradients):
            gradients = observation.gradients
            parts = (gradients[name] if name in gradients else np.zeros(start_state[name].shape) for name in names)
            arrays[Quantity(Stage.GRADIENTS, port_name, True)] = transform(*parts)
        if port_name in actual.changed_state or any(name in expected.changed_state for name in entry.reference_names):
            parts = (observation.changed_state.get(name, start_state[name]) for name in names)
            array = transform(*parts).astype(np.float64)
            is_zero = entry.is_redundant_bias and not is_port
            arrays[Quantity(Stage.STATE, port_name, True)] = np.zeros_like(array) if is_zero else array
    return dict(sorted(arrays.items(), key=lambda item: _STAGE_ORDER.index(item[0].stage)))


class _Comparator:
    """Caches the perturbed runs of the reference while one result is compared."""

    def __init__(self, pair: ModelPair, run: ScenarioResult) -> None:
        self._pair, self._run = pair, run
        self._perturbed_runs: dict[tuple[float, int], list[QuantityArrays]] = {}  # by error and seed
        self.needed_float32_tolerance = False

    def compare_call(self, call_index: int) -> Iterator[tuple[Quantity, Result]]:
        run = self._run
        observations = run.expected[call_index], run.actual[call_index]
        expected_arrays, actual_arrays = collect_call_arrays(self._pair, run, call_index)
        if structure_results := dict(_compare_output_structure(*observations)):
            yield from structure_results.items()
            # The two models were given different output gradients.
            expected_arrays = {key: array for key, array in expected_arrays.items() if key.stage is not Stage.GRADIENTS}
        magnitudes = [get_max_abs(array) for key, array in expected_arrays.items() if key.stage is Stage.GRADIENTS]
        gradient_magnitude = max([run.scenario.activation_scale, 1.0, *filter(np.isfinite, magnitudes)])
        for quantity, expected in expected_arrays.items():
            actual, is_gradient = actual_arrays.get(quantity), quantity.stage is Stage.GRADIENTS
            if actual is None or (expected.size == 0 and actual.shape == expected.shape):
                continue
            if expected.dtype != actual.dtype and not expected.ndim and not actual.ndim:  # 1 equals 1.0
                expected, actual = expected.astype(np.float64), actual.astype(np.float64)
            if expected.dtype.kind != "f" or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                result = self._compare_exactly(call_index, quantity, actual, expected)
            elif is_gradient and any(observation.used_global_rng_in_backward for observation in observations):
                result = Result(quantity.title, "unchecked", reason=Reason.DRAWN_IN_BACKWARD)
            elif is_gradient and run.scenario.calls[call_index].at_nondifferentiable_points:
                non_finite_values = np.where(np.isfinite(actual) | ~np.isfinite(expected), 0.0, actual)
                result = compare_arrays(quantity.title, non_finite_values, np.zeros(expected.shape))
            else:
                term_magnitude = gradient_magnitude if is_gradient else 0.0
                result = self._compare_floats(call_index, quantity, actual, expected, term_magnitude)
            if (
                result.differs
                and run.scenario.optional
                and any(o.has_underflow for o in run.expected[: call_index + 1])
            ):
                result = self._create_unchecked(quantity, Reason.REFERENCE_UNDERFLOWS)
            yield quantity, result

    def _compare_exactly(self, call_index: int, quantity: Quantity, actual: np.ndarray, expected: np.ndarray) -> Result:
        result = compare_arrays(quantity.title, actual, expected)
        if result.differs and result.count:  # rounding may decide an argmax of nearly equal values
            error = FLOAT32_EPS if uses_float32(self._pair, self._run) else OPERATION_ERROR
            run_count = _TIE_RUN_COUNT if self._run.scenario.optional else _PERTURBED_RUN_COUNT
            perturbed = self._get_perturbed_arrays(error, call_index, quantity, run_count)
            if not all(np.array_equal(array, expected) for array in perturbed):
                return self._create_unchecked(quantity, Reason.ILL_CONDITIONED)
        return result

    def _compare_floats(
        self, call_index: int, quantity: Quantity, actual: np.ndarray, expected: np.ndarray, term_magnitude: float
    ) -> Result:
        # Infinities that both models have, such as masked logits, count as equal.
        shared_infinities = None if np.isfinite(get_max_abs(expected)) else np.isinf(expected) & (expected == actual)

        def mask_infinities(array: np.ndarray) -> np.ndarray:
            return array if shared_infinities is None else np.where(shared_infinities, 0.0, array)

        actual, expected = mask_infinities(actual), mask_infinities(expected)
        if shared_infinities is not None and not np.isfinite(expected).all():
            return self._create_unchecked(quantity, Reason.REFERENCE_NOT_FINITE)
        min_tolerance = compute_perturbation_tolerance(expected, [], OPERATION_ERROR, term_magnitude)
        result = compare_arrays(quantity.title, actual, expected, min_tolerance)
        for injected_error, error in _ERROR_LEVELS:
            is_final = result.agrees or not np.isfinite(result.max_error or 0)
            if is_final or (error == FLOAT32_EPS and not uses_float32(self._pair, self._run)):
                break
            perturbed = self._get_perturbed_arrays(injected_error, call_index, quantity)
            deviations = [(mask_infinities(array) - expected) * (error / injected_error) for array in perturbed]
            tolerance = compute_perturbation_tolerance(expected, deviations, error, term_magnitude)
            result = compare_arrays(quantity.title, actual, expected, tolerance)
            self.needed_float32_tolerance |= result.agrees and error == FLOAT32_EPS
            limit = max(_MAX_RELATIVE_TOLERANCE * get_max_abs(expected), 1e3 * min_tolerance * error / OPERATION_ERROR)
            if not np.isfinite(tolerance) or (result.agrees and tolerance > limit):
                return self._create_unchecked(quantity, Reason.ILL_CONDITIONED)
        if result.differs and (result.max_error or 0) <= 4 * FLOAT32_EPS * get_max_abs(expected):
            return replace(result, status="unchecked", reason=Reason.WITHIN_FLOAT32_ROUNDING)
        return result

    def _get_perturbed_arrays(
        self, error: float, call_index: int, quantity: Quantity, run_count: int = _PERTURBED_RUN_COUNT
    ) -> Iterator[np.ndarray]:
        """The reference's array in each run in which every operation has a random relative error up to `error`."""
        pair, run = self._pair, self._run
        for seed in range(run_count):
            if (error, seed) not in self._perturbed_runs:
                options = replace(run.reference_options, record=False, perturbation=error, perturbation_seed=seed)
                observations = run_model(pair.reference, run.scenario.states.reference, run.scenario.calls, options)
                self._perturbed_runs[error, seed] = [
                    _collect_arrays(pair, run, index, observation, is_port=False)
                    for index, observation in enumerate(observations)
                ]
            yield self._perturbed_runs[error, seed][call_index][quantity]

    def _create_unchecked(self, quantity: Quantity, reason: Reason) -> Result:
        return Result(quantity.title, "unchecked", reason=reason(framework=self._pair.reference.name))


def _compare_output_structure(expected: Observation, actual: Observation) -> Iterator[tuple[Quantity, Result]]:
    """A result for each output that is unreadable, or that only one model has."""
    unreadable = {**expected.unreadable_outputs, **actual.unreadable_outputs}
    for path, type_name in unreadable.items():
        reason = Reason.UNREADABLE_OUTPUT(type_name=type_name)
        yield (
            Quantity(Stage.OUTPUTS, path),
            Result(Title.OUTPUT(name=path.removesuffix(".")), "unchecked", reason=reason),
        )
    unmatched = {path: Reason.MISSING for path in expected.outputs if path not in actual.outputs}
    unmatched |= {path: Reason.NOT_IN_REFERENCE for path in actual.outputs if path not in expected.outputs}
    # An object may store the same result under other attributes, and a dictionary may hold the tensors of a tuple.
    object_paths = tuple(match[1] for path in (*unmatched, *unreadable) if (match := _OBJECT_PATH.match(path)))
    is_repacked = len(expected.outputs) == len(actual.outputs) and _list_containers(expected) != _list_containers(
        actual
    )
    for path, code in unmatched.items():
        quantity = Quantity(Stage.OUTPUTS, path)
        if path.startswith(object_paths) or is_repacked:
            yield quantity, Result(quantity.title, "unchecked", reason=Reason.OTHER_CONTAINER(reason=code))
        else:
            yield quantity, Result(quantity.title, "differs", reason=code, cause=Cause.OTHER_OUTPUTS)


def _list_containers(observation: Observation) -> list[str]:
    """The output paths with their keys and indices removed."""
    return sorted(re.sub(r"'[^']*'", "''", re.sub(r"\[\d+\]", "[]", path)) for path in observation.outputs)
