"""Cases for a port that takes its draws: a fixed 3-cycle, and hypothesis's, shrunk to the smallest that fails."""

import contextlib
import math
from dataclasses import replace
from random import Random
from typing import NamedTuple

import numpy as np
from hypothesis import Phase, Verbosity, errors, find, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from parity_tests.comparison.codes import Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, merge_results
from parity_tests.methods.probes import Probe, ProbeCondition
from parity_tests.verification.layer.checker import ExplicitDraws, LayerChecker

_SETTINGS = settings(
    max_examples=60, database=None, deadline=None, verbosity=Verbosity.quiet, phases=(Phase.generate, Phase.shrink)
)


class _Example(NamedTuple):
    probe: Probe
    draws: ExplicitDraws


def check_three_cycle(checker: LayerChecker) -> Result:
    """A 3-cycle is the smallest permutation that is not its own inverse."""
    condition = ProbeCondition("", (3, 2, 4, 5), 1)
    draws = checker.sample_draws(condition) | {"perm": np.array([1, 2, 0])}
    return _check_example(checker, _Example(checker.create_probe(condition), draws), Title.THREE_CYCLE)


def check_generated_cases(checker: LayerChecker, seed: int, general_cause: Text | None) -> Result:
    """`general_cause`, from a random case, is preferred: a shrunk case, with its zeros, would match many causes."""
    passed: list[Result] = []
    failed: list[tuple[_Example, Result]] = []

    def is_failing(example: _Example) -> bool:
        result = _check_example(checker, example, Title.GENERATED_CASES)
        if result.agrees:
            passed.append(result)
        else:
            failed.append((example, result))
        return result.differs

    def run_hypothesis_search(batch_sizes: st.SearchStrategy[int]) -> None:
        roles = tuple(checker.sample_draws(ProbeCondition("", (1,), 1)))
        examples = _draw_example(batch_sizes, roles, checker.distribution.family == "inner")
        with contextlib.suppress(errors.NoSuchExample, errors.Flaky):  # Flaky: the port also samples draws itself
            find(examples, is_failing, settings=_SETTINGS, random=Random(seed))

    run_hypothesis_search(st.integers(1, 6))
    if not failed:
        return merge_results(Title.GENERATED_CASES, passed)
    # Shrinking rarely removes a sample, since that changes the whole permutation.
    for batch_size in range(1, len(failed[-1][0].probe.x)):
        run_hypothesis_search(st.just(batch_size))
        if len(failed[-1][0].probe.x) == batch_size:
            break
    (probe, draws), result = failed[-1]  # hypothesis runs the smallest example last
    arguments = {"x": probe.x.ravel(), "gy": probe.gy.ravel(), **draws}
    listed = [Reason.ARGUMENT(name=name, values=list(array)) for name, array in arguments.items()]
    reason = Reason.SMALLEST_FAILING_CASE(reason=result.reason, shape=probe.x.shape, arguments=listed)
    return replace(result, reason=reason, cause=general_cause or failed[0][1].cause)


def _check_example(checker: LayerChecker, example: _Example, title: Text) -> Result:
    probe, draws = example
    _, results = checker.check_call(probe, draws, checker.port.run_layer(probe.x, draws))
    return merge_results(title, results, ": ")


@st.composite
def _draw_example(
    draw: st.DrawFn, batch_sizes: st.SearchStrategy[int], roles: tuple[str, ...], is_inner: bool
) -> _Example:
    def draw_array(shape: tuple[int, ...], low: float, high: float) -> np.ndarray:
        elements = st.floats(float(np.float32(low)), float(np.float32(high)), width=32, allow_subnormal=False)
        return draw(arrays(np.float32, shape, elements=elements))

    perm = np.array(draw(batch_sizes.flatmap(lambda n: st.permutations(range(n)))))
    shape = (len(perm), *(draw(st.integers(1, 2)) for _ in range(3)))
    ranges = {"theta": (-math.pi, math.pi), "r": (-0.5, 0) if is_inner else (-4, 4)}
    draws = {role: perm if role == "perm" else draw_array(perm.shape, *ranges.get(role, (-4, 4))) for role in roles}
    return _Example(Probe(draw_array(shape, -1e6, 1e6), draw_array(shape, -1e6, 1e6), np.empty(0, int)), draws)
