"""A network has many instances of a layer, and switches modes in every epoch. Neither may repeat draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from parity_tests.backends.base import ForwardPass
from parity_tests.comparison.codes import Cause, Note, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, merge_results
from parity_tests.comparison.significance import evaluate_findings
from parity_tests.errors import UserCodeError
from parity_tests.methods.repetition import CallDraws, check_repetition
from parity_tests.scenarios.layer import LayerCaller

_GROUP_COUNT, _CALLS_PER_GROUP = 3, 2
_OTHER_BATCH_SIZE = 7


class LayerInstance(NamedTuple):
    caller: LayerCaller
    run: Callable[[np.ndarray, bool], ForwardPass]  # takes x and `train`


@dataclass(frozen=True)
class IndependenceChecker:
    """For a port that has passed the other checks.

    Attributes:
        create_instance: Takes `passes_optional_seeds` of `LayerCaller`.
        x: The input of every compared call.
        read_draws: The draws of the call with a given output, or the failure if that output is wrong.
        rng: Breaks ties between draws.
    """

    create_instance: Callable[[bool], LayerInstance]
    x: np.ndarray
    read_draws: Callable[[np.ndarray], CallDraws | Result]
    rng: np.random.Generator

    def check_all(self) -> tuple[list[Result], list[Text]]:
        """Return the results and the notes."""
        instance = self.create_instance(False)
        results = [self._check_interruption(instance, train=True)]
        if results[0].agrees and instance.caller.has_inference_mode:
            results.append(self._check_interruption(instance, train=False))
        if not all(result.agrees for result in results) or not instance.caller.is_constructed:
            return results, []
        result = self._check_instances(passes_optional_seeds=False)
        if result.cause is not Cause.INSTANCES_SHARE_SEED:
            return [*results, result], []
        if instance.caller.optional_seed_roles:
            try:
                result = self._check_instances(passes_optional_seeds=True)
            except UserCodeError as error:
                result = Result(result.title, "unchecked", reason=Reason.SEED_REJECTED(error_type=error.cause_type))
        elif instance.caller.has_inaccessible_seed:
            result = Result(result.title, "skipped", reason=Reason.SEED_FIXED_BY_TARGET)
        return [*results, result], [] if result.differs else [Note.INSTANCES_SHARE_DRAWS]

    def _check_interruption(self, instance: LayerInstance, train: bool) -> Result:
        """Separate the groups of calls by a call at inference or, if `train`, by one with another batch size."""
        groups = []
        for _ in range(_GROUP_COUNT):
            instance.run(self.x[:_OTHER_BATCH_SIZE].copy() if train else self.x, train)
            groups.append([self._record_call(instance) for _ in range(_CALLS_PER_GROUP)])
        if train:
            return self._compare_groups(Title.FRESH_AFTER_OTHER_BATCH, groups, Cause.REPEATS_AFTER_OTHER_BATCH)
        return self._compare_groups(Title.FRESH_AFTER_MODE_SWITCH, groups, Cause.REPEATS_AFTER_MODE_SWITCH)

    def _check_instances(self, passes_optional_seeds: bool) -> Result:
        """As in a network, all instances are constructed first, and then called in turn."""
        instances = [self.create_instance(passes_optional_seeds) for _ in range(_GROUP_COUNT)]
        steps = [[self._record_call(instance) for instance in instances] for _ in range(_CALLS_PER_GROUP)]
        groups = list(zip(*steps, strict=True))
        return self._compare_groups(Title.INDEPENDENT_ACROSS_INSTANCES, groups, Cause.INSTANCES_SHARE_SEED)

    def _record_call(self, instance: LayerInstance) -> CallDraws | Result:
        return self.read_draws(instance.run(self.x, True).y)

    def _compare_groups(self, title: Text, groups: Sequence[Sequence[CallDraws | Result]], cause: Text) -> Result:
        if failures := [call for group in groups for call in group if isinstance(call, Result)]:
            return merge_results(title, failures, ": ")
        draws = [[call for call in group if isinstance(call, CallDraws)] for group in groups]
        draw_count = sum(call.values.shape[1] for group in draws for call in group)
        return evaluate_findings(title, draw_count, [check_repetition(draws, cause, self.rng)])
