"""Diagnosis of a port's results for a recorded case, with the same code that the in-process verifiers use."""

import numpy as np

from parity_tests.backends.recording import Case
from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.codes import Cause
from parity_tests.comparison.messages import Text
from parity_tests.diagnosis import ncmn, optimizers
from parity_tests.diagnosis.fallback import suppress_errors
from parity_tests.methods.probes import Probe
from parity_tests.verification.layer.replay import mix_with_matrix, replay_explicit_draws


@suppress_errors(None)
def diagnose_case(case: Case, results: Arrays, dtype: str) -> Text | None:
    if missing_keys := [key for key in case.expected if key not in results]:
        return (Cause.MANY_RESULTS_MISSING if missing_keys[4:] else Cause.RESULTS_MISSING)(keys=missing_keys[:4])
    if any(results[key].shape != array.shape for key, array in case.expected.items()):
        return Cause.WRONG_RESULT_SHAPE
    if any(results[key].dtype != dtype for key in case.expected):
        return Cause.MIXED_RESULT_DTYPES
    if not all(np.isfinite(results[key]).all() for key in case.expected):
        return Cause.RESULTS_NOT_FINITE
    float32_results = {key: results[key].astype("float32") for key in case.expected}
    if dtype == "float64" and case.compare_results("", float32_results, "float32").agrees:
        return Cause.RESULTS_UPCAST
    if case.kind in ("mix", "mixfeat"):
        return _diagnose_mixing(case, results, dtype)
    if case.kind in ("nesterov", "ndadam"):
        return optimizers.diagnose_trajectory(case, results, tolerance=1e-11 if dtype == "float64" else 3e-6)
    if case.kind == "batchnorm":
        return _diagnose_batchnorm(case, results)
    if case.kind == "network":
        return None
    return next(filter(None, ncmn.diagnose_ncmn(case, results).values()), None)


def _diagnose_mixing(case: Case, results: Arrays, dtype: str) -> Text | None:
    draws = case.cast_inputs(dtype)
    probe = Probe(draws.pop("x"), draws.pop("gy"), np.empty(0, int))
    replay = replay_explicit_draws(probe, results["y"], draws, mix_with_matrix)
    return (replay.forward if replay.check_gradient is None else replay.check_gradient(results["gx"])).cause


def _diagnose_batchnorm(case: Case, results: Arrays) -> Text | None:
    inputs = case.cast_inputs("float64")
    x, axes = inputs["x"], (0, 2, 3)
    mean, variance, elements_per_channel = x.mean(axes), x.var(axes), x[:, 0].size
    normalized_std = results["y"].std(axes) / abs(inputs["weight"])
    eps = (variance / normalized_std**2 - variance)[variance.argmin()]
    if not np.isclose(eps, case.settings["eps"], 0.01, 0):
        return Cause.BATCH_NORM_EPS(measured=eps, eps=case.settings["eps"])
    if np.allclose(results["running_mean"], 0.9 * mean, 1e-4, 0):
        return Cause.DECAY_USED_AS_MOMENTUM
    unbiased_variance = variance * elements_per_channel / (elements_per_channel - 1)
    variance_by_cause = {
        Cause.INITIAL_RUNNING_VARIANCE: 0.9 + 0.1 * unbiased_variance,
        Cause.BIASED_RUNNING_VARIANCE: 0.1 * variance,
        Cause.INITIAL_AND_BIASED_RUNNING_VARIANCE: 0.9 + 0.1 * variance,
    }
    return next(
        (cause for cause, array in variance_by_cause.items() if np.allclose(results["running_var"], array, 1e-5, 0)),
        None,
    )
