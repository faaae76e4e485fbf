"""Runs a layer under a `ProbeCondition`, and checks each of its calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from parity_tests.backends.base import ForwardPass
from parity_tests.comparison.arrays import check_unmodified
from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, Stage, has_difference, merge_results
from parity_tests.errors import CouldNotCheck
from parity_tests.methods.distributions import CoefficientDistribution
from parity_tests.methods.probes import Probe, ProbeCondition, make_probe
from parity_tests.methods.recovery import DrawSample, MixingDraws
from parity_tests.methods.repetition import CallDraws
from parity_tests.methods.sampler_checks import check_sampler
from parity_tests.scenarios.layer import LayerCaller
from parity_tests.verification.layer.replay import (
    ReferenceFunction,
    Replay,
    mix_with_matrix,
    replay_explicit_draws,
    replay_recovered_draws,
)

ExplicitDraws = dict[str, np.ndarray]  # by role
_CALLS_PER_PROBE = 16  # repeating an input exposes draws that are a function of it
_INITIAL_BACKWARD_COUNT = 36  # after this many calls, only every fourth has a backward pass
_CALLS_PER_LIVE_REPLAY = 8  # the others use the matrix form, which takes a tenth of Chainer's time
_STAGE_TITLES = {
    Stage.OUTPUTS: Title.FORWARD,
    Stage.GRADIENTS: Title.BACKWARD,
    Stage.IN_PLACE_CHANGES: Title.IN_PLACE_CHANGES,
}


class CallRecord(NamedTuple):
    probe: Probe
    y: np.ndarray
    mixing: MixingDraws | None


@dataclass(frozen=True)
class LayerChecker:
    """For a port that samples its own draws. They are recovered, replayed, and then tested statistically."""

    port: LayerCaller
    distribution: CoefficientDistribution
    reference: ReferenceFunction
    rng: np.random.Generator

    def create_probe(self, condition: ProbeCondition) -> Probe:
        return make_probe(condition, self.rng)

    def sample_draws(self, condition: ProbeCondition) -> ExplicitDraws:
        return {}

    def replay_call(self, probe: Probe, y: np.ndarray, draws: ExplicitDraws) -> Replay:
        return replay_recovered_draws(probe, y, self.distribution, self.reference)

    def check_draws(self, records: Sequence[CallRecord]) -> list[Result]:
        mixings = [record.mixing for record in records if record.mixing is not None]
        return check_sampler(DrawSample.from_mixings(mixings, self.distribution), self.distribution, self.rng)

    def read_draws(self, probe: Probe, y: np.ndarray) -> CallDraws | Result:
        """The draws of the call that returned `y`, or the failure if no draws produce it."""
        replay = replace(self, reference=mix_with_matrix).replay_call(probe, y, {})
        if replay.forward.differs:
            return replay.forward
        if replay.mixing is None:  # additive noise
            return CallDraws((y - probe.x.astype(np.float64)).reshape(1, -1)[:, : len(y)])
        a, b, partners = (field[0] for field in DrawSample.from_mixings([replay.mixing], self.distribution))
        variables = [self.distribution.compute_radius(a, b)]
        if self.distribution.is_planar:
            variables += [np.arctan2(abs(b), abs(a)), a, b]  # the angle without the sign of r
        return CallDraws(np.where(partners >= 0, variables, np.nan), partners)

    def check_condition(self, condition: ProbeCondition) -> list[Result]:
        """Results for forward, backward, changes in place, and the draws. Each stage stops at its first failure."""
        results_by_stage: dict[Stage | None, list[Result]] = {stage: [] for stage in _STAGE_TITLES}
        records, matrix_checker = [], replace(self, reference=mix_with_matrix)
        for index, (probe, draws, forward_pass) in enumerate(self._generate_calls(condition)):
            checker = matrix_checker if index % _CALLS_PER_LIVE_REPLAY else self
            has_failed = any(has_difference(results[-1:]) for results in results_by_stage.values())
            backward = (
                condition.requires_grad and not has_failed and (index < _INITIAL_BACKWARD_COUNT or index % 4 == 0)
            )
            y = forward_pass.y.copy()
            replay, call_results = checker.check_call(probe, draws, forward_pass, backward)
            for result in call_results:
                if not has_difference(results_by_stage[result.stage][-1:]):
                    results_by_stage[result.stage].append(result)
            if replay.forward.differs:
                break
            records.append(CallRecord(probe, y, replay.mixing))
        results = [
            merge_results(title, results_by_stage[stage])
            for stage, title in _STAGE_TITLES.items()
            if results_by_stage[stage]
        ]
        if len(records) < condition.call_count:
            return [*results, Result(Title.DRAWS, "skipped", reason=Reason.DRAWS_NOT_RECOVERABLE)]
        return results + self.check_draws(records)

    def check_call(
        self, probe: Probe, draws: ExplicitDraws, forward_pass: ForwardPass, backward: bool = True
    ) -> tuple[Replay, list[Result]]:
        replay = self.replay_call(probe, forward_pass.y, draws)
        input_result = check_unmodified(Title.INPUT, forward_pass.inputs[0], probe.x)
        results = [replace(replay.forward, stage=Stage.OUTPUTS), input_result]
        if backward and replay.check_gradient is not None and input_result.agrees:
            gy = probe.gy.copy(order="K")
            results += [
                replace(replay.check_gradient(forward_pass.backward(gy)[0]), stage=Stage.GRADIENTS),
                check_unmodified(Title.INCOMING_GRADIENT, gy, probe.gy),
                check_unmodified(Title.INPUT, forward_pass.inputs[0], probe.x),
            ]
        return replay, results

    def summarize_condition(self, condition: ProbeCondition, title: Text | None = None) -> Result:
        """`check_condition` as one result. A port may reject an optional condition by raising an exception."""
        title = title or condition.name
        if condition.optional and (reason := self._find_skip_reason(condition)):
            return Result(title, "skipped", reason=reason)
        result = merge_results(title, self.check_condition(condition), ": ")
        return (
            replace(result, cause=Cause.CALL_STATE_OVERWRITTEN)
            if result.differs and condition.defers_backward
            else result
        )

    def _find_skip_reason(self, condition: ProbeCondition) -> Text | None:
        x = self.create_probe(condition).x
        try:
            forward_pass = self.port.run_layer(x, self.sample_draws(condition))
            y = forward_pass.y
            if (y.shape, y.dtype) == (x.shape, x.dtype):
                forward_pass.backward(x.copy(order="K"))
        except CouldNotCheck as error:
            return Reason.PORT_RAISES(error_type=error.cause_type)
        if x.ndim != 4 and y.ndim == 4:
            return Reason.RANK_4_ONLY
        return Reason.FLOAT32_ONLY if x.dtype == np.float64 and y.dtype == np.float32 else None

    def _generate_calls(self, condition: ProbeCondition) -> Iterator[tuple[Probe, ExplicitDraws, ForwardPass]]:
        """Yield each forward pass at once or, if the condition defers backward, all of them after the last."""
        pending = []
        for index in range(condition.call_count):
            if index % _CALLS_PER_PROBE == 0 or condition.defers_backward:
                probe = self.create_probe(condition)
            draws = self.sample_draws(condition)
            pending.append((probe, draws, self.port.run_layer(probe.x, draws, grad=condition.requires_grad)))
            if not condition.defers_backward:
                yield pending.pop()
        yield from pending


class ExplicitDrawsChecker(LayerChecker):
    """For a port that takes its draws as arguments."""

    def sample_draws(self, condition: ProbeCondition) -> ExplicitDraws:
        family = self.distribution.family if self.port.has_any_role("r") else "iid"
        # At the paper's α, nearly every r' is too small to expose a fault.
        draws = CoefficientDistribution(family, 0.5).sample(self.rng, condition.shape[:1])
        return {role: array if role == "perm" else array.astype(condition.dtype) for role, array in draws.items()}

    def replay_call(self, probe: Probe, y: np.ndarray, draws: ExplicitDraws) -> Replay:
        return replay_explicit_draws(probe, y, draws, self.reference)

    def check_draws(self, records: Sequence[CallRecord]) -> list[Result]:
        return []
