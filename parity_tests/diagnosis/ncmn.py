"""Diagnosis of a port of MN or NCMN: searches for the injected faults that reproduce the port's results."""

import functools
from collections.abc import Iterable

import numpy as np

from parity_tests.backends.recording import Case
from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.codes import Cause
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Stage
from parity_tests.diagnosis.fallback import suppress_errors
from parity_tests.methods.ncmn_formulas import compute_ncmn_results

_FORWARD_FAULTS = {
    "no noise": "the given noise does not reach the output, which is the clean pass's",
    "shared": "statistics are shared between the two passes; the noisy pass needs its own batch statistics",
    "shared noisy": "statistics are shared between the two passes; the clean pass needs its own batch statistics",
    "joint": "statistics are shared between the two passes, as one batch; each pass needs its own",
    "running": "the noisy pass is normalised by the running statistics; it needs its own batch statistics",
    "after shift": "the noise scales BatchNorm's shift too; NCMN-0 acts on the normalised value, before the shift",
    "before bn": "the noise is applied before BatchNorm; NCMN-0 acts on the normalised value",
    "after conv": "the noise is applied to the convolution's output; it belongs on its input",
    "as v": "u is used where v = u - 1 belongs",
    "first only": "the second convolution's input gets no noise",
    "same noise": "both convolutions get the first one's noise",
    "each layer": "the passes are combined after each layer, which is NCMN-1; NCMN-2 combines them once, at the end",
    "no scale": "BatchNorm's learned scale is ignored",
}
_GRADIENT_FAULTS = {
    "not truncated": "the gradient is not truncated: it flows through the noise, and must be the clean pass's",
    "leaks": "the gradient is not truncated: the noisy pass is detached but the difference is not, or the reverse",
    "truncated": "the gradient is truncated, which is NCMN-0; plain MN keeps it",
    "constant statistics": "the clean pass's batch statistics are treated as constants in backward",
    **{fault: _FORWARD_FAULTS[fault] for fault in ("shared noisy", "each layer")},
}
_WRONG_PASS = "running statistics are updated in the wrong pass"
_STATISTICS_FAULTS = {
    "last clean": f"{_WRONG_PASS}: the clean one; the last BatchNorm follows the noisy pass only",
    "last both": f"{_WRONG_PASS}: in both; the last BatchNorm follows the noisy pass only",
    "last reversed": f"{_WRONG_PASS}: in both; the last BatchNorm follows the noisy pass only",
    "last never": "running statistics are never updated",
    "middle clean": f"{_WRONG_PASS}: the middle BatchNorm follows both passes, not the clean one alone",
    "middle noisy": f"{_WRONG_PASS}: the middle BatchNorm follows both passes, not the noisy one alone",
    "middle reversed": f"{_WRONG_PASS} order: the middle BatchNorm follows the clean pass first",
    "middle never": "the middle BatchNorm's running statistics are never updated",
    "biased": "the running variance is updated with the biased variance",
}
_INFERENCE_CAUSES: dict[tuple[str, ...], Cause] = {
    ("inference by batch",): Cause.BATCH_STATISTICS_AT_INFERENCE,
    ("noise at inference",): Cause.NOISE_AT_INFERENCE,
    ("noise at inference", "inference by batch"): Cause.NOISE_AT_INFERENCE,
}

FAULTS = _FORWARD_FAULTS | _GRADIENT_FAULTS | _STATISTICS_FAULTS


def group_result_keys(case: Case) -> dict[Stage, list[str]]:
    """Return the keys of `case.expected`, by the stage that they belong to."""
    keys_by_stage = {
        Stage.OUTPUTS: ["y"],
        Stage.GRADIENTS: [key for key in case.expected if key == "gx" or key.startswith("grad.")],
        Stage.STATE: [key for key in case.expected if "running_" in key],
        Stage.INFERENCE: ["y_inference"],
    }
    return {stage: keys for stage, keys in keys_by_stage.items() if keys}


@suppress_errors(dict.fromkeys(Stage))
def diagnose_ncmn(case: Case, results: Arrays) -> dict[Stage, Text | None]:
    """Return a cause for each stage. Gradients and statistics are diagnosed on top of any forward fault."""
    keys_by_stage = group_result_keys(case)

    @functools.cache
    def predict_results(faults: tuple[str, ...]) -> Arrays:
        return compute_ncmn_results(case, faults)

    def find_faults(stage: Stage, candidates: Iterable[tuple[str, ...]]) -> tuple[str, ...] | None:
        keys = keys_by_stage.get(stage, [])
        if any(key not in results or results[key].shape != case.expected[key].shape for key in keys):
            return None
        for faults in candidates:
            if all(np.allclose(results[key], predict_results(faults)[key], 1e-4, 1e-4) for key in keys):
                return faults
        return None

    forward_faults = find_faults(Stage.OUTPUTS, [(), *((fault,) for fault in _FORWARD_FAULTS)])
    base_faults = forward_faults or ()
    statistics_fault_pairs = [
        (last, middle)
        for last in _STATISTICS_FAULTS
        for middle in _STATISTICS_FAULTS
        if last.startswith("last") and middle.startswith("middle")
    ]
    faults_by_stage = {
        Stage.OUTPUTS: forward_faults,
        Stage.GRADIENTS: find_faults(
            Stage.GRADIENTS, [base_faults, *((*base_faults, fault) for fault in _GRADIENT_FAULTS)]
        ),
        Stage.STATE: find_faults(
            Stage.STATE,
            [
                base_faults,
                *((*base_faults, fault) for fault in _STATISTICS_FAULTS),
                *((*base_faults, *pair) for pair in statistics_fault_pairs),
            ],
        ),
    }
    causes: dict[Stage, Text | None] = {}
    for stage, faults in faults_by_stage.items():
        # A stage with no fault of its own is attributed to the forward fault.
        causes[stage] = (
            Cause.ALL_OF(causes=[FAULTS[fault] for fault in faults[len(base_faults) :] or faults]) if faults else None
        )
    if any(key not in results for key in keys_by_stage[Stage.GRADIENTS]):
        causes[Stage.GRADIENTS] = Cause.NO_NCMN_GRADIENT
    if faults := find_faults(Stage.INFERENCE, [(), *_INFERENCE_CAUSES]):
        causes[Stage.INFERENCE] = _INFERENCE_CAUSES[faults]
    return causes
