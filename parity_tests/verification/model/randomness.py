"""Checks of the models' random numbers that sharing the numbers cannot make."""

from collections import Counter
from dataclasses import replace

import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.execution import run_model
from parity_tests.backends.patching.draws import Coupling
from parity_tests.backends.records import Observation, RunOptions
from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, Stage
from parity_tests.comparison.significance import Finding, compute_paired_p, evaluate_findings
from parity_tests.scenarios.model.comparison import ScenarioComparison
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.run import ScenarioResult

_SAMPLED_ELEMENT_COUNT = 128
_MAX_STATE_SIZE_BY_RUN_COUNT = {96: np.inf, 384: 10**5, 1536: 10**4}  # a small model gets more runs
_PORT_SEED_OFFSET = 10**6


def check_reseeding(run: ScenarioResult) -> Result | None:
    """Shared numbers would hide a generator that is reseeded, so this looks for repeats in its own output."""
    expected, actual = (
        Counter(sample for observation in observations for sample in observation.generator_samples)
        for observations in (run.expected, run.actual)
    )
    repeat_count = actual.total() - len(actual)
    if not repeat_count or len(expected) < expected.total():
        return None
    reason = Reason.PORT_DRAWS_REPEAT(repeat_count=repeat_count, count=actual.total())
    return Result(
        Title.RANDOM_NUMBERS, "differs", actual.total(), reason=reason, cause=Cause.RESEEDS, stage=Stage.RANDOM_NUMBERS
    )


def check_unsaved_randomness(pair: ModelPair, run: ScenarioResult) -> Result | None:
    """A model may keep random numbers from its constructor in a plain attribute, which no checkpoint includes."""
    if run.strategy.recover:
        return None
    call = replace(run.scenario.calls[0], backward=False, update=False)
    options = replace(run.reference_options, record=False)
    for profile, observation in ((pair.reference_profile, run.expected[0]), (pair.port_profile, run.actual[0])):
        if profile.factory.is_instance:
            continue
        state = profile.model.initial_state | run.scenario.states.get_state(profile.model)
        with profile.rebuild_model() as rebuilt_model:
            (rebuilt,) = run_model(rebuilt_model, state, [call], options)
        for path, y in observation.outputs.items():
            if not np.array_equal(y, rebuilt.outputs.get(path, ()), equal_nan=True):
                return Result(Title.MODEL(framework=profile.model.name), "unchecked", reason=Reason.UNSAVED_RANDOMNESS)
    return None


def check_output_distribution(pair: ModelPair, comparison: ScenarioComparison) -> Result:
    """For draws that could not be matched: run each model many times on its own numbers. The result never agrees."""
    run = comparison.run
    call_index, _ = comparison.find_first("differs") or comparison.find_first("unchecked") or (0, None)
    call = replace(run.scenario.calls[call_index], backward=False, update=False, scalar_uniform=None)
    cause = _diagnose_draw_requests(run.expected[call_index], run.actual[call_index])

    def run_twice(model: ModelAdapter, seed: int) -> tuple[Observation, ...]:
        options = RunOptions(Coupling(seed), output_layouts=pair.output_layouts)
        return run_model(model, run.scenario.states.get_state(model), [call, call], options)

    state_size = sum(array.size for array in run.scenario.states.reference.values())
    reference_runs: list[tuple[Observation, ...]] = []
    port_runs: list[tuple[Observation, ...]] = []
    for run_count in (count for count, max_size in _MAX_STATE_SIZE_BY_RUN_COUNT.items() if state_size < max_size):
        seeds = range(len(reference_runs), run_count)
        reference_runs += [run_twice(pair.reference, seed) for seed in seeds]
        port_runs += [run_twice(pair.port, _PORT_SEED_OFFSET + seed) for seed in seeds]
        findings = []
        for path in run.expected[call_index].outputs:
            expected, actual = (
                [[observation.outputs.get(path, np.empty(0)) for observation in calls] for calls in runs]
                for runs in (reference_runs, port_runs)
            )
            if len({y.shape for calls in (*expected, *actual) for y in calls}) == 1 and expected[0][0].size:
                p_value = _compute_same_distribution_p(np.array(expected, np.float64), np.array(actual, np.float64))
                findings.append(Finding(p_value, Reason.OTHER_DISTRIBUTION(call=call.title, name=path), cause))
        if (result := evaluate_findings(Title.RANDOM_NUMBERS, 2 * run_count, findings)).differs:
            return replace(result, stage=Stage.RANDOM_NUMBERS)
    reason = Reason.DRAWS_UNMATCHED(call=call.title, count=len(reference_runs))
    return Result(Title.RANDOM_NUMBERS, "unchecked", reason=reason, stage=Stage.RANDOM_NUMBERS)


def _compute_same_distribution_p(expected: np.ndarray, actual: np.ndarray) -> float:
    """Both arrays have the shape (run, call, ...).

    The statistics are centred on the pooled mean, which does not change if the models' outputs in one run are
    swapped. The paired test requires that symmetry.
    """
    expected, actual = (np.nan_to_num(y.reshape(*y.shape[:2], -1), posinf=0, neginf=0) for y in (expected, actual))
    pooled_mean = (expected.mean(axis=0) + actual.mean(axis=0)) / 2
    sampled = np.random.default_rng(0).permutation(expected.shape[2])[:_SAMPLED_ELEMENT_COUNT]
    # Differences under this are ignored: rounding separates two equal constants in the same direction in every run.
    resolution = 1e-5 * max(abs(pooled_mean).max(), abs(expected).max()) or 1.0

    def compute_statistics(y: np.ndarray) -> list[np.ndarray]:
        deviations = (y - pooled_mean) / resolution
        first, second = deviations[:, 0], deviations[:, 1]
        aggregates = [abs(first).mean(1), abs(first - second).mean(1), abs(first.mean(1)), 1e3 * (y[:, 0] == 0).mean(1)]
        return [np.stack(aggregates, 1), np.hstack([first[:, sampled], abs(first[:, sampled])])]

    p_values = []
    for expected_statistics, actual_statistics in zip(*map(compute_statistics, (expected, actual)), strict=True):
        differences = expected_statistics - actual_statistics
        differences = np.where(abs(differences) > 1, differences, 0)
        p_values += [compute_paired_p(values, np.zeros(values.shape)) for values in (differences, np.sign(differences))]
    return min(1.0, len(p_values) * min(p_values))


def _diagnose_draw_requests(expected: Observation, actual: Observation) -> Text | None:
    """A cause, if the port reuses a key, or the models' requests for random numbers differ only in their dropouts."""
    reuse_counts = [sum(request.reuses_key for request in run.draw_requests) for run in (expected, actual)]
    if reuse_counts[1] > reuse_counts[0] and len(actual.draw_requests) == len(expected.draw_requests):
        return Cause.KEY_REUSED
    expected_requests, actual_requests = Counter(expected.draw_requests), Counter(actual.draw_requests)
    missing, extra = list(expected_requests - actual_requests), list(actual_requests - expected_requests)
    if not all(request.kind == "dropout" for request in (*missing, *extra)):
        return None
    if missing and extra:
        drops_channels = missing[0].shape[:2] == extra[0].shape[:2] and set(extra[0].shape[2:]) == {1}
        return Cause.CHANNEL_DROPOUT if drops_channels else None
    expected_count, actual_count = (
        sum(request.kind == "dropout" for request in observation.draw_requests) for observation in (expected, actual)
    )
    return Cause.DROPOUT_COUNT(actual=actual_count, expected=expected_count) if actual_count != expected_count else None
