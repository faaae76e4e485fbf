"""Runs a pair directly to establish whether its models differ, and then verifies it."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from parity_tests import CouldNotCheck, ParityError, verify_model

from .grammar import VOCABULARY_SIZE, PairSpecification
from .network import DIRECT_BATCH_SIZE
from .references import ChainerNetwork, TorchNetwork

MAX_CORRECT_ERROR = 1e-3  # the direct runs are in float32
DIRECT_CALLS = ((True, 1.0), (False, 1.0), (False, 20.0))  # the mode, and the scale of the input


@dataclass
class Evaluation:
    seed: int
    reference: str
    fault: str | None  # None for a correct pair
    direct_error: float
    verdict: str
    explanation: str

    @property
    def is_false(self):
        return self.verdict == ("agrees" if self.fault else "differs")


def create_reference(specification, has_shared_noise=False):
    network_class = ChainerNetwork if specification.reference_framework == "chainer" else TorchNetwork
    return network_class(specification, has_shared_noise)


def create_port(framework, specification, has_shared_noise=False):
    if framework == "flax":
        from .flax_ports import create_flax_network

        return create_flax_network(specification, has_shared_noise)
    from .keras_ports import KerasNetwork

    return KerasNetwork(specification, has_shared_noise)


def collect_direct_arrays(network):
    """The outputs, the input gradient and the changes of the running statistics, without the verifier."""
    specification, rng, model = network.specification, np.random.default_rng(0), network.build_model()
    network.load_weights(model)
    arrays, shape = [], (DIRECT_BATCH_SIZE, *specification.input_shape)
    for train, scale in DIRECT_CALLS:
        x = rng.integers(VOCABULARY_SIZE, size=shape) if specification.takes_ids else rng.normal(0, scale, shape)
        arrays += [array for array in network.run_directly(model, x, train) if array is not None]
    for node in (node for node in network.layer_nodes if node.kind == "batch_norm"):
        (mean, variance), initial = network.get_running_statistics(model, node), network.sample_weights(node)
        arrays += [mean - initial["running_mean"], variance - initial["running_var"]]
    return arrays


def measure_direct_error(framework, specification):
    expected_arrays = collect_direct_arrays(create_reference(specification, has_shared_noise=True))
    actual_arrays = collect_direct_arrays(create_port(framework, specification, has_shared_noise=True))
    return max(
        float(abs(expected - actual).max() / max(abs(expected).max(), 1e-2))
        if expected.shape == actual.shape
        else math.inf
        for expected, actual in zip(expected_arrays, actual_arrays, strict=True)
    )


@functools.cache
def measure_correct_error(framework, seed):
    return measure_direct_error(framework, PairSpecification(seed))


def evaluate_correct_pair(framework, seed):
    """None if float32 rounding is too large for the direct run to confirm that the port is correct."""
    error = measure_correct_error(framework, seed)
    return evaluate_pair(framework, PairSpecification(seed), error) if error < MAX_CORRECT_ERROR else None


def evaluate_mutant(framework, seed):
    """None if no mutation of this seed's pair has an effect of over 100 times the correct port's rounding error."""
    correct = PairSpecification(seed)
    threshold = max(MAX_CORRECT_ERROR, 100 * measure_correct_error(framework, seed))
    for index in np.random.default_rng(seed).permutation(correct.mutation_point_count):
        mutant = PairSpecification(seed, int(index))
        if (error := measure_direct_error(framework, mutant)) > threshold:
            return evaluate_pair(framework, mutant, error)
    return None


def evaluate_pair(framework, specification, direct_error):
    models = {
        f"{specification.reference_framework}_model": create_reference(specification).build_model,
        f"{framework}_model": lambda: create_port(framework, specification).build_model(),
    }
    try:
        report = verify_model(**models, input_shape=specification.input_shape, seed=specification.seed)
        verdict, explanation = report.verdict, report.explain()
    except (ParityError, CouldNotCheck) as error:
        verdict = "differs" if isinstance(error, ParityError) else "could not check"
        explanation = f"{error} {error.__cause__!r}" if error.report is None else error.report.explain()
    fault = specification.injected_fault and specification.injected_fault.name
    return Evaluation(specification.seed, specification.reference_framework, fault, direct_error, verdict, explanation)
