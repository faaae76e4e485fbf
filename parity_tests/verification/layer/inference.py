"""At inference a layer is the identity (eq. 3), or inner-MixFeat's constant scale (eq. 9)."""

from dataclasses import replace

import numpy as np

from parity_tests.comparison.arrays import check_unmodified, compare_arrays
from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, merge_results
from parity_tests.diagnosis.mixing import diagnose_forward, diagnose_malformed_result, diagnose_precision_loss
from parity_tests.methods.probes import MAIN_CONDITION, NONNEGATIVE_CONDITION, ProbeCondition, make_random_input
from parity_tests.verification.layer.checker import LayerChecker

_CONDITIONS = (
    *[MAIN_CONDITION] * 12,  # a port may mix in only some calls
    *(replace(MAIN_CONDITION, magnitude=magnitude) for magnitude in (1e12, 1e-12)),
    *(ProbeCondition("", (batch_size, 3, 4, 5), 1) for batch_size in (1, 7)),
    NONNEGATIVE_CONDITION,
)


def check_inference(checker: LayerChecker) -> Result:
    port, scale = checker.port, checker.distribution.inference_scale
    if not port.has_inference_mode:
        return Result(Title.INFERENCE, "skipped", reason=Reason.NO_TRAINING_FLAG)
    results = []
    for index, condition in enumerate(_CONDITIONS):
        x, gy = (make_random_input(condition, checker.rng) for _ in range(2))
        draws, requires_grad = checker.sample_draws(condition), index % 2 == 0
        forward_pass = port.run_layer(x, draws, train=False, grad=requires_grad)
        output_result = _compare_scaled(Title.INFERENCE, forward_pass.y, x, scale)
        if output_result.differs:
            y = forward_pass.y.copy()
            is_random = bool(draws) or not np.array_equal(port.run_layer(x, draws, train=False).y, y, equal_nan=True)
            if is_random and port.may_be_training_only:
                return Result(Title.INFERENCE, "skipped", reason=Reason.TRAINING_ONLY)
            cause = diagnose_malformed_result(y, x) or _diagnose_output(y, x, scale, is_random)
            return replace(output_result, cause=cause)
        input_result = replace(check_unmodified(Title.INPUT, forward_pass.inputs[0], x), title=Title.INFERENCE)
        results += [output_result, input_result]
        if requires_grad and input_result.agrees:
            gradient_result = _compare_scaled(Title.GRADIENT, forward_pass.backward(gy.copy())[0], gy, scale)
            results.append(replace(gradient_result, cause=Cause.WRONG_INFERENCE_GRADIENT))
    return merge_results(Title.INFERENCE, results)


def _compare_scaled(title: Text, actual: np.ndarray | None, x: np.ndarray, scale: float) -> Result:
    # A port may compute eq. 9's scale in float32, from a few gamma functions.
    tolerance = 0.0 if scale == 1 else 16 * np.finfo(np.float32).eps * abs(x)
    return compare_arrays(title, actual, (scale * x).astype(x.dtype), tolerance)


def _diagnose_output(y: np.ndarray, x: np.ndarray, scale: float, is_random: bool) -> Text | None:
    factor = float(np.median(y[x != 0] / x[x != 0]))
    if np.allclose(y, factor * x, 1e-5, 0):
        code = Cause.SCALED_AT_INFERENCE if scale == 1 else Cause.WRONG_INFERENCE_SCALE
        return code(factor=factor, scale=scale)
    if cause := diagnose_precision_loss(y, (scale * x).astype(x.dtype)):
        return cause
    return Cause.ACTIVE_AT_INFERENCE if is_random else diagnose_forward(y, scale * x)
