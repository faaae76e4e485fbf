"""Diagnosis of an optimiser's trajectory. Each fault is a switch in methods/update_rules.py, which simulates it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity_tests.backends.recording import Case
from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.codes import Cause
from parity_tests.comparison.messages import Text
from parity_tests.diagnosis.fallback import suppress_errors
from parity_tests.methods.update_rules import RULES, compute_trajectory
from parity_tests.scenarios.optimizer import SECOND_GROUP

_COMMON_FAULTS = {
    "fixed rate": "the learning rate is read once, so later changes are ignored",
    "late rate": "a new learning rate takes effect one step late",
    "reset": "the state is reset when the learning rate changes",
    "no state": "the state is not kept between steps",
    "no decay": "weight decay is not applied",
    "decoupled": "weight decay is decoupled; the reference adds it to the gradient",
    "double decay": "weight decay is applied twice, or is the gradient of λ‖w‖² rather than of λ‖w‖²/2",
    "coupled": "weight decay is added to the gradient; the reference subtracts it from the parameter",
    "vectors spared": "weight decay skips the vectors (γ, β and biases); the reference decays every parameter",
    "biases spared": "weight decay skips the biases; the reference decays every parameter",
    "bn spared": "weight decay skips BatchNorm's γ and β; the reference decays every parameter",
    "no clipping": "the gradient is not clipped; the reference has a GradientClipping hook",
    "clip each": "each parameter's gradient is clipped separately; GradientClipping bounds the norm of all together",
    "clip first": "the gradient is clipped before weight decay is added; the reference's hooks add it first",
    "clip eps": "clipping divides by the norm plus 1e-6, as clip_grad_norm_ does; Chainer divides by the norm",
}
_MOMENTUM_FAULTS = {
    "lr outside": "lr is outside the momentum buffer, which matters when lr changes; Chainer has v ← μ v - lr g",
    "dampened": "the gradient enters v dampened by 1 - μ",
}
_EPS_FAULTS = {
    "eps in root": "eps is inside the square root",
    "eps twice": "eps is added twice, inside the root and after it",
}
_ADAM_FAULTS = {
    "eps corrected": "eps is added after the bias correction, as in PyTorch's Adam; here it is added to √v",
    "no correction": "Adam's bias correction is missing",
    **_EPS_FAULTS,
}


def _add_rule_hint(faults: dict[str, str], fault: str, class_name: str) -> dict[str, str]:
    return faults | {fault: f"{faults[fault]} (torch_port.{class_name} has Chainer's rule)"}


FAULTS = {
    "sgd": {},
    "momentumsgd": _add_rule_hint(_MOMENTUM_FAULTS, "lr outside", "MomentumSGD"),
    "nesterov": {
        "pytorch": "this is PyTorch's Nesterov rule, whose first step is 1.9 lr g; Chainer's is 2.71 lr g",
        "classical": "this is classical momentum, not Nesterov's",
        "old v": "p is moved by the old v; Chainer updates v first, so that its first step is 2.71 lr g",
        "mu once": "p is moved by μ v; Chainer's rule has μ² v",
        **_MOMENTUM_FAULTS,
    },
    "adagrad": _EPS_FAULTS,
    "rmsprop": _EPS_FAULTS,
    "rmspropgraves": {
        "eps outside root": "eps is outside the square root, as in PyTorch's RMSprop; RMSpropGraves has it inside",
        "not centred": "the second moment is not centred; RMSpropGraves subtracts the squared mean",
        **_MOMENTUM_FAULTS,
    },
    "adam": _add_rule_hint(_ADAM_FAULTS, "eps corrected", "Adam"),
    "ndadam": {
        "adam": "this is plain Adam, with no projection, no normalisation and a second moment for each element",
        "no projection": "the gradient is not projected onto the filter's tangent plane",
        "divided": "the projection divides by ‖w‖²; the reference's does not, though filters start with any norm",
        "no norm": "filters are not normalised after the step",
        "norm first": "filters are normalised before the first step; the reference normalises only after a step",
        "elementwise": "the second moment is kept for each element; ND-Adam keeps one per filter",
        "mean square": "the second moment is the filter's mean square; ND-Adam's is the sum, ‖g‖²",
        "whole tensor": "a whole tensor is treated as one filter; a filter is one output channel",
        "linear as vector": "the linear layer gets plain Adam; the classifier's rows are filters too",
        "filters decay": "weight decay reaches the filters; in ND-Adam it applies only to the vectors",
        **_ADAM_FAULTS,
    },
}
FAULTS = {rule: faults | _COMMON_FAULTS for rule, faults in FAULTS.items()}
_COMMON_CLIP_THRESHOLDS = (0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 40.0, 100.0, 1000.0)
_MAX_STEPS = 50  # simulating every fault on a longer trajectory is too slow


@suppress_errors(None)
def diagnose_trajectory(
    case: Case,
    results: Arrays,
    tolerance: float | Mapping[str, np.ndarray],
    port_settings: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Text | None:
    """Return the cause of the difference between `results` and `case.expected`, or None if it is unknown.

    `port_settings` are the hyperparameters read from the port. `defaults` are the values that the port would use if
    it ignored an argument.
    """

    def is_matching_trajectory(predicted: Arrays) -> bool:
        tolerances = tolerance if isinstance(tolerance, Mapping) else dict.fromkeys(results, tolerance)
        return all((abs(predicted[name] - results[name]) <= tolerances[name]).all() for name in case.expected)

    def is_close(rtol: float, atol: float) -> bool:
        return all(np.allclose(results[name], case.expected[name], rtol, atol) for name in case.expected)

    if not all(np.isfinite(results[name]).all() for name in case.expected):
        return Cause.PARAMETERS_NOT_FINITE
    unchanged_names = {name for name in case.expected if (results[name] == case.inputs[name]).all()}
    if unchanged_names == case.expected.keys():
        return Cause.PARAMETERS_UNCHANGED
    if "second group" in case.settings:
        return Cause.ONLY_FIRST_GROUP_UPDATED if unchanged_names == set(SECOND_GROUP) else None
    expected_settings = case.settings | ({"lr": case.settings["lr"][0]} if "lr" in case.settings else {})
    mismatched_settings = {
        key: value for key, value in (port_settings or {}).items() if expected_settings.get(key, value) != value
    }
    mismatch_messages: list[Text] = [
        Cause.WRONG_HYPERPARAMETER(name=key, actual=value, expected=expected_settings[key])
        for key, value in mismatched_settings.items()
    ]
    if (
        case.kind in RULES
        and len(case.settings["lr"]) <= _MAX_STEPS
        and not is_matching_trajectory(compute_trajectory(case))
    ):
        mismatched_settings.pop("lr", None)
        hypotheses = _iter_hypotheses(case, mismatched_settings, mismatch_messages, defaults or {})
        with np.errstate(all="ignore"):
            for messages, settings, faults in hypotheses:
                if is_matching_trajectory(compute_trajectory(replace(case, settings=case.settings | settings), faults)):
                    return Cause.ALL_OF(causes=messages)
    if mismatch_messages:
        return Cause.ALL_OF(causes=mismatch_messages)
    if is_close(rtol=0, atol=1e-6) and is_close(rtol=1e-6, atol=1e-7):
        return Cause.STATE_ROUNDED_TO_FLOAT32
    return None


def _iter_hypotheses(
    case: Case, mismatched_settings: dict[str, Any], mismatch_messages: list[Text], defaults: Mapping[str, Any]
) -> Iterator[tuple[list[Text], dict[str, Any], tuple[str, ...]]]:
    """Yield (messages, setting overrides, faults) for each hypothesis, the simplest first."""
    for key, value in defaults.items():
        if key != "lr" and case.settings.get(key, value) != value:
            yield [Cause.HYPERPARAMETER_IGNORED(name=key, value=value)], {key: value}, ()
    if "clip" not in case.settings:
        clipping_faults = ((), ("clip eps",), ("clip eps", "clip first"))
        for threshold, faults in itertools.product(_COMMON_CLIP_THRESHOLDS, clipping_faults):
            yield [Cause.EXTRA_CLIPPING(threshold=threshold)], {"clip": threshold}, faults
    messages_by_fault: dict[str, Text] = dict(FAULTS[case.kind])
    if case.settings.get("decay is decoupled"):
        messages_by_fault["decoupled"] = Cause.DECAY_TIMES_LR
    else:
        yield [Cause.DECAY_SUBTRACTED], {"decay is decoupled": True}, ()
    for fault_count in range(4):
        # Triples are limited to the first six faults, to bound the number of simulations.
        candidate_faults = list(messages_by_fault) if fault_count < 3 else list(messages_by_fault)[:6]
        for faults in itertools.combinations(candidate_faults, fault_count):
            yield [messages_by_fault[fault] for fault in faults], {}, faults
            if mismatched_settings:
                yield [*(messages_by_fault[fault] for fault in faults), *mismatch_messages], mismatched_settings, faults
    if "clip" in case.settings:  # last, since a threshold that is never reached is the same as no clipping
        for threshold in _COMMON_CLIP_THRESHOLDS:
            cause = Cause.WRONG_HYPERPARAMETER(name="max_norm", actual=threshold, expected=case.settings["clip"])
            yield [cause], {"clip": threshold}, ()
