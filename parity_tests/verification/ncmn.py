"""Verifies a port of multiplicative noise or NCMN, whose truncated gradient no numerical check can validate."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from parity_tests.backends.recording import Case, describe_reference
from parity_tests.backends.registry import NCMN_FRAMEWORKS, get_backend, sort_frameworks
from parity_tests.comparison.arrays import Arrays, check_unmodified
from parity_tests.comparison.codes import Note, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, Stage, has_difference, merge_results
from parity_tests.diagnosis.fallback import suppress_errors
from parity_tests.diagnosis.mixing import diagnose_malformed_result, diagnose_precision_loss
from parity_tests.diagnosis.ncmn import diagnose_ncmn, group_result_keys
from parity_tests.errors import CouldNotCheck, try_candidates
from parity_tests.methods.ncmn_formulas import compute_ncmn_results
from parity_tests.report import Report, create_report
from parity_tests.scenarios.ncmn import DEFAULT_SIGMA, NOISE_METHODS, NCMNCaller
from parity_tests.scenarios.recorded_cases import load_reference_cases
from parity_tests.scenarios.targets import open_port
from parity_tests.verification.ncmn_noise import SIGMA_RANGE, check_noise_independence, check_sampled_noise
from parity_tests.verification.options import build_replay_command, normalize_name

CallerFactory = Callable[[Case, str], NCMNCaller]  # from a case and a dtype
_STAGE_TITLES = {
    Stage.OUTPUTS: Title.OUTPUTS,
    Stage.GRADIENTS: Title.GRADIENTS,
    Stage.STATE: Title.RUNNING_STATISTICS,
    Stage.INFERENCE: Title.INFERENCE,
}


def verify_ncmn(
    layer: Any,
    method: str,
    sigma: float | None = None,
    *,
    seed: int = 0,
    framework: str | None = None,
    device: str = "cpu",
) -> Report:
    """Check a port of multiplicative noise or of NCMN against the reference.

    The port is constructed from stock layers, as `Port(conv, bn, sigma)`. It is called as `port(x, u)` with given
    noise, and as `port(x)` to sample its own. docs/validating.md describes each form.

    Args:
        layer: A class, a function, or "file.py:Name".
        method: "mn", "ncmn0", "ncmn1" or "ncmn2".
        sigma: The noise's standard deviation. It is passed to a port that takes one; by default 0.35.
        seed: Seeds the inputs and the global generators.
        framework: "torch", "chainer", "flax" or "keras". By default it is detected.
        device: Where a PyTorch port runs.

    Returns:
        The report, if the layer agrees. Otherwise ParityError or CouldNotCheck is raised.

    >>> verify_ncmn("torch_port:NCMN1", "ncmn1").verdict
    'agrees'
    """
    if (kind := normalize_name(method)) not in NOISE_METHODS:
        raise CouldNotCheck(f"Unknown method {method!r}. Choose from: {', '.join(NOISE_METHODS)}.")
    sigma = DEFAULT_SIGMA if sigma is None else float(sigma)
    if not SIGMA_RANGE[0] <= sigma <= SIGMA_RANGE[1]:
        raise CouldNotCheck(f"sigma must be from {SIGMA_RANGE[0]:g} to {SIGMA_RANGE[1]:g}; got {sigma}.")
    with open_port(layer, seed, device) as target:
        paper_case, other_case = load_reference_cases(kind)
        create_caller = _find_calling_convention(target.value, paper_case, sigma, framework, device, seed)
        caller = create_caller(paper_case, "float32")
        results = _check_explicit_noise(caller, create_caller, paper_case, other_case) if caller.accepts_noise else []
        notes: list[Text] = [Note.CALLED_WITH_SIGMA(framework=caller.backend.name, sigma=sigma)]
        if not caller.samples_noise:
            results.append(Result(Title.SAMPLED_NOISE, "skipped", reason=Reason.NOISE_REQUIRED))
        elif any(result.differs and result.stage is Stage.OUTPUTS for result in results):
            results.append(Result(Title.SAMPLED_NOISE, "skipped", reason=Reason.NOISE_NOT_RECOVERABLE))
        else:
            noise_result = check_sampled_noise(lambda case: create_caller(case, "float32"), kind, sigma)
            if not has_difference([*results, noise_result]):
                rng = np.random.default_rng(seed)
                independence_results, independence_notes = check_noise_independence(create_caller, kind, rng)
                results += independence_results
                notes += independence_notes
            results.append(noise_result)
        if not caller.accepts_noise and not has_difference(results):
            parameters = ", ".join(f"{name}=None" for name in NOISE_METHODS[kind].noises)
            raise CouldNotCheck(
                f"The port's own noise is right, but the rest needs given noise: forward(x, {parameters})."
            )
    options = {"method": kind, "sigma": sigma, "framework": framework, "seed": seed, "device": device}
    replay = build_replay_command("layer", target, options)
    return create_report(target.title, describe_reference(), results, replay, notes).require()


def _find_calling_convention(
    port: Any, case: Case, sigma: float, framework: str | None, device: str, seed: int
) -> CallerFactory:
    """Find the first framework and shape of the noise with which the port runs."""
    rng = np.random.default_rng(seed)

    def try_convention(convention: tuple[str, bool]) -> CallerFactory:
        backend, noise_is_4d = get_backend(convention[0], device), convention[1]
        create_caller = functools.partial(NCMNCaller, port, backend, sigma=sigma, rng=rng, noise_is_4d=noise_is_4d)
        caller = create_caller(case, "float32")
        caller.run_layer(caller.inputs["x"], caller.accepts_noise)
        return create_caller

    frameworks = sort_frameworks(port, framework, NCMN_FRAMEWORKS)
    return try_candidates(list(itertools.product(frameworks, (False, True))), try_convention)


def _check_explicit_noise(
    caller: NCMNCaller, create_caller: CallerFactory, paper_case: Case, other_case: Case
) -> list[Result]:
    results = _check_case(caller, paper_case, "float32")
    if has_difference(results):
        return results
    return [
        *results,
        merge_results(Title.SECOND_STEP, _check_case(caller, paper_case, "float32"), ": "),
        _check_further_case(create_caller, other_case, "float32"),
        _check_further_case(create_caller, paper_case, "float64"),
    ]


def _check_case(caller: NCMNCaller, case: Case, dtype: str) -> list[Result]:
    """A result for each stage, and one for changes in place."""
    arrays, read_only = caller.run_case()
    keys_by_stage = group_result_keys(case)
    results = {
        stage: replace(case.compare_results(_STAGE_TITLES[stage], arrays, dtype, keys), stage=stage)
        for stage, keys in keys_by_stage.items()
    }
    if not caller.has_inference_mode:
        results[Stage.INFERENCE] = Result(Title.INFERENCE, "skipped", reason=Reason.NO_TRAINING_FLAG)
    mutation_result = merge_results(
        Title.IN_PLACE_CHANGES, [check_unmodified(name, *pair) for name, pair in read_only.items()]
    )
    if has_difference(results.values()):
        known_causes = diagnose_ncmn(case, arrays)
        if results[Stage.INFERENCE].differs and not known_causes.get(Stage.INFERENCE):
            known_causes = known_causes | {Stage.INFERENCE: _diagnose_inference_with_noise(caller, case)}
        for stage, result in results.items():
            if result.differs:
                cause = _select_cause(case, arrays, dtype, keys_by_stage[stage][0], known_causes.get(stage))
                results[stage] = replace(result, cause=cause)
    if "gx" not in arrays and (mutation_result.differs or results[Stage.OUTPUTS].differs):
        results[Stage.GRADIENTS] = Result(Title.GRADIENTS, "skipped", reason=Reason.FORWARD_MUST_AGREE)
    return [*results.values(), mutation_result]


@suppress_errors(None)
def _diagnose_inference_with_noise(caller: NCMNCaller, case: Case) -> Text | None:
    """The noise that a port samples is unknown, so only given noise can reproduce its output."""
    return diagnose_ncmn(case, {"y_inference": caller.run_inference_with_noise()}).get(Stage.INFERENCE)


def _select_cause(case: Case, arrays: Arrays, dtype: str, key: str, known_cause: Text | None) -> Text | None:
    """A malformed array `key` takes precedence over `known_cause`, and that over a loss of precision."""
    if key not in arrays:
        return known_cause
    expected = case.expected[key].astype(dtype)
    if cause := diagnose_malformed_result(arrays[key], expected) or known_cause:
        return cause
    return (
        diagnose_precision_loss(arrays[key], expected)
        if case.compare_results("", arrays, dtype, [key]).differs
        else None
    )


def _check_further_case(create_caller: CallerFactory, case: Case, dtype: str) -> Result:
    """One result for all of `case`. A port need not support float64, nor a learned scale, which the paper lacks."""
    scale_keys = [f"grad.{name}" for name in case.inputs if name.startswith("bn") and name.endswith("weight")]
    title = dtype if dtype == "float64" else Title.LEARNED_SCALE if scale_keys else Title.OTHER_SHAPES
    try:
        arrays = create_caller(case, dtype).run_case().arrays
    except CouldNotCheck as error:
        if dtype == "float32":
            raise
        return Result(title, "skipped", reason=Reason.PORT_RAISES(error_type=error.cause_type))
    if dtype == "float64" and arrays["y"].dtype != dtype:
        return Result(title, "skipped", reason=Reason.FLOAT32_ONLY)
    if scale_keys and not any(key in arrays for key in scale_keys):
        return Result(title, "skipped", reason=Reason.SCALE_IGNORED)
    if scale_keys and case.compare_results(title, arrays, dtype, [last_key := max(scale_keys)]).differs:
        # The paper does not say whether a learned scale comes before or after the truncation, so both are accepted.
        case = replace(
            case, expected=case.expected | {last_key: compute_ncmn_results(case, ["scale inside"])[last_key]}
        )
    return merge_results(title, _check_case(create_caller(case, dtype), case, dtype), ": ")
