"""Verifies one generated pair, and checks the verifier's results against the ground truth."""

from dataclasses import dataclass, field
from unittest import mock

import parity_tests.report
from parity_tests import CouldNotCheck, ParityError
from parity_tests.comparison.codes import Cause
from parity_tests.report.rendering import render_text

from .ground_truth import find_true_locations, get_alternative_location, get_location, is_true_cause
from .selection import find_detectable_mutation, select_pair_class


@dataclass
class Evaluation:
    seed: int
    kind: str
    fault: str | None  # None for a correct pair
    verdict: str
    explanation: str
    true_causes: list = field(default_factory=list)
    false_causes: list = field(default_factory=list)
    true_locations: list = field(default_factory=list)
    false_locations: list = field(default_factory=list)

    @property
    def is_false(self):
        """Whether the report states anything untrue. "Could not check" and an unknown cause state nothing."""
        return self.verdict == ("agrees" if self.fault else "differs") or bool(
            self.false_causes or self.false_locations
        )


def evaluate_correct_pair(seed):
    pair_class = select_pair_class(seed)
    verdict, explanation, _ = verify_pair(pair_class(seed))
    return Evaluation(seed, pair_class.__name__, None, verdict, explanation)


def evaluate_mutant(seed, mutation_index=None):
    """By default the seed selects the mutation. None if no mutation of this seed's pair has a detectable effect."""
    pair_class = select_pair_class(seed)
    if mutation_index is None and (mutation_index := find_detectable_mutation(seed, pair_class)) is None:
        return None
    mutant = pair_class(seed, mutation_index)
    verdict, explanation, results = verify_pair(mutant)
    evaluation = Evaluation(seed, pair_class.__name__, mutant.injected_fault.name, verdict, explanation)
    true_locations = find_true_locations(mutant)
    for result in (result for result in results if result.differs):
        if result.cause not in (None, Cause.FOLLOWS_FROM_ABOVE):
            is_true = is_true_cause(result.cause, mutant.injected_fault.causes)
            (evaluation.true_causes if is_true else evaluation.false_causes).append(render_text(result.cause))
        if location := get_location(result):
            is_true = location in true_locations or get_alternative_location(result) in true_locations
            (evaluation.true_locations if is_true else evaluation.false_locations).append(render_text(result.title))
    return evaluation


def verify_pair(pair):
    """Return the verdict, its explanation, and the typed results, which a `Report` holds only as text."""
    with mock.patch.object(parity_tests.report, "render_result", wraps=parity_tests.report.render_result) as render:
        try:
            report = pair.run_verifier()
        except (ParityError, CouldNotCheck) as error:
            if error.report is None:
                return "could not check", str(error), []
            report = error.report
    assert render.called
    return report.verdict, report.explain(), [call.args[0] for call in render.call_args_list]
