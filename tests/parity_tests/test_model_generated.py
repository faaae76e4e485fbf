"""Generated pairs: no correct port differs, nearly all agree, and no mutant agrees or gets a false diagnosis."""

import itertools
from collections import Counter

import pytest

pytest.importorskip("chainer")

from generated_pairs import GeneratedPair, measure_direct_error
from generated_pairs.evaluation import evaluate_correct_pair, evaluate_mutant
from generated_pairs.selection import select_pair_class

pytestmark = pytest.mark.filterwarnings("ignore")
FULL_RUN_SEED = 500_000  # of the figures in docs/validating-models.md


def evaluate_seeds(evaluate, first_seed, count):
    evaluations = list(itertools.islice(filter(None, map(evaluate, itertools.count(first_seed))), count))
    verdict_counts = Counter(evaluation.verdict for evaluation in evaluations)
    print(dict(verdict_counts))
    return evaluations, verdict_counts


@pytest.mark.parametrize(("first_seed", "count"), [(0, 12), pytest.param(FULL_RUN_SEED, 1000, marks=pytest.mark.full)])
def test_correct_pairs_agree(first_seed, count):
    evaluations, verdict_counts = evaluate_seeds(evaluate_correct_pair, first_seed, count)
    assert [evaluation for evaluation in evaluations if evaluation.is_false] == []
    assert verdict_counts["agrees"] >= 0.98 * count


@pytest.mark.parametrize(("first_seed", "count"), [(0, 12), pytest.param(FULL_RUN_SEED, 1000, marks=pytest.mark.full)])
def test_mutants_differ_with_no_false_cause_or_location(first_seed, count):
    evaluations, verdict_counts = evaluate_seeds(evaluate_mutant, first_seed, count)
    assert [evaluation for evaluation in evaluations if evaluation.is_false] == []
    assert verdict_counts["differs"] >= 0.95 * count
    # A verifier that names no cause and no location would have no false one.
    assert sum(bool(evaluation.true_causes) for evaluation in evaluations) >= 0.5 * count
    assert sum(bool(evaluation.true_locations) for evaluation in evaluations) >= 0.5 * count


@pytest.mark.parametrize(
    ("seed", "fault"),
    [
        (201025, "hard-coded crop"),  # the slice selects everything at another size
        (201128, "eps"),  # the outputs stay within float32's tolerance, and the gradients do not
        (201331, "dropout at inference"),  # located without noise, where dropout only rescales
        (203102, "ceil_mode"),  # the larger map looks like the explicit padding that follows it
        (300008, "annealing length"),  # the updates stay within float32's tolerance, and a later gradient does not
        (300195, "branches swapped"),  # swapping the operands of a subtraction negates its result
        (300202, "activation"),  # all inputs of abs are negative, so its detached gradient is -1 times the true one
        (300333, "activation"),  # the next layer has the transposed shape of the halves of a split layer
        (400558, "hard-coded length"),  # its factor of 5/4 equals that of the preceding dropout
        (400782, "dropout at inference"),  # the next layer's activations cannot be aligned, and so are not replaced
        (400799, "activation"),  # it only shifts a BatchNorm's input, which changes the running mean alone
        (401074, "bias"),  # a small error makes the right and the transposed kernel of a later layer both mismatch
        (401125, "frozen"),  # the layer's output has exact zeros, at which the subgradients differ without effect
        (401929, "activation"),  # in a second call, the inputs are in the range where hardtanh is the identity
        (500238, "bias"),  # the layer's input is 0, and so is the port's output
        (500259, "wrong constant"),  # it scales a BatchNorm's input, which changes only the running statistics
        (500405, "activation"),  # ReLU6 in a training setup, whose first steps stay below 6
        (500461, "rate"),  # located without noise, as a factor that is rounded to six digits
        (500939, "second output scaled"),  # the halves of a fused layer have equal mismatches in either order
    ],
)
def test_misleading_mutant_gets_no_false_diagnosis(seed, fault):
    names = [point.name for point in select_pair_class(seed)(seed).mutation_points]
    evaluation = evaluate_mutant(seed, max(index for index, name in enumerate(names) if name == fault))
    assert evaluation.verdict == "differs" and not evaluation.is_false


@pytest.mark.parametrize(
    "seed",
    [
        201244,  # an argmax of saturated logits
        500615,  # a sequence ends in a step of zeros, like its padding
    ],
)
def test_misleading_correct_pair_agrees(seed):
    assert evaluate_correct_pair(seed).verdict == "agrees"


def test_correct_pairs_match_without_the_verifier():
    differences = [measure_direct_error(GeneratedPair(seed)) for seed in range(20)]
    assert max(differences) < 1e-4 and sorted(differences)[10] < 1e-10
