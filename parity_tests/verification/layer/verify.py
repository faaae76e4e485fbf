"""`verify_layer`, and the order of its checks."""

from dataclasses import replace
from typing import Any

import numpy as np

from parity_tests.backends.base import Backend
from parity_tests.backends.recording import describe_reference
from parity_tests.backends.registry import get_backend, is_chainer_installed, sort_frameworks
from parity_tests.comparison.codes import Cause, Note, Reason, Section, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, assign_section, has_difference
from parity_tests.errors import CouldNotCheck, try_candidates
from parity_tests.methods.distributions import METHODS, STRENGTH_RANGE, CoefficientDistribution, get_distribution
from parity_tests.methods.probes import (
    AFTER_INFERENCE_CONDITION,
    CONDITIONS,
    INDEPENDENCE_CONDITION,
    MAIN_CONDITION,
    OTHER_STRENGTH_CONDITION,
)
from parity_tests.report import Report, create_report
from parity_tests.report.rendering import render_text
from parity_tests.scenarios.arguments import map_names_to_roles
from parity_tests.scenarios.layer import CallingConvention, LayerCaller
from parity_tests.scenarios.ncmn import NOISE_METHODS
from parity_tests.scenarios.targets import open_port
from parity_tests.verification.independence import IndependenceChecker, LayerInstance
from parity_tests.verification.layer.checker import ExplicitDrawsChecker, LayerChecker
from parity_tests.verification.layer.gaussian import GaussianChecker
from parity_tests.verification.layer.inference import check_inference
from parity_tests.verification.layer.replay import ReferenceFunction, mix_with_chainer, mix_with_matrix
from parity_tests.verification.ncmn import verify_ncmn
from parity_tests.verification.options import build_replay_command, normalize_name
from parity_tests.verification.recording import check_matrix_form

_DRAW_ROLES_BY_NAME = map_names_to_roles(
    r="r radius rho", theta="theta angle phi", a="a", b="b", perm="perm permutation index idx indices"
)


def verify_layer(
    layer: Any,
    sigma: float | None = None,
    *,
    method: str = "mixfeat",
    alpha: float | None = None,
    seed: int = 0,
    framework: str | None = None,
    device: str = "cpu",
) -> Report:
    """Check a layer against the reference.

    Args:
        layer: A class, an instance, a function, or "file.py:Name".
        sigma: Passed to a port that takes one, and expected of one that does not. By default the paper's.
        method: "mixfeat", one of its variants, "gaussian", "mn", "ncmn0", "ncmn1" or "ncmn2".
        alpha: Inner-MixFeat's strength, which it takes instead of `sigma`.
        seed: Seeds the inputs and the global generators.
        framework: "torch", "chainer", "flax", "keras" or "numpy". By default it is detected.
        device: Where a PyTorch port runs.

    Returns:
        The report, if the layer agrees. Otherwise ParityError or CouldNotCheck is raised.

    >>> verify_layer("torch_port:MixFeat", sigma=0.1).verdict
    'agrees'
    """
    method = {normalize_name(name): name for name in (*METHODS, *NOISE_METHODS)}.get(normalize_name(method), method)
    if method in NOISE_METHODS:
        if alpha is not None:
            raise CouldNotCheck(f"The method {method} takes sigma only.")
        return verify_ncmn(layer, method, sigma, seed=seed, framework=framework, device=device)
    distribution, rng = get_distribution(method, sigma, alpha), np.random.default_rng([abs(seed), 0x5EED])
    with open_port(layer, seed, device) as target:
        reference_title, reference = _select_reference()
        checkers = try_candidates(
            sort_frameworks(target.value, framework),
            lambda name: _create_checkers(target.value, get_backend(name, device), distribution, reference, rng),
        )
        results, notes = _run_checkers(checkers, seed)
    options = {"method": None if method == "mixfeat" else method, distribution.option_name: distribution.strength}
    replay = build_replay_command("layer", target, options | {"framework": framework, "device": device, "seed": seed})
    return create_report(target.title, reference_title, results, replay, notes).require()


def _select_reference() -> tuple[Text, ReferenceFunction]:
    if is_chainer_installed():
        return describe_reference(), mix_with_chainer
    if not (result := check_matrix_form()).agrees:
        raise CouldNotCheck(
            f"This installation's own reference differs from its recording: {render_text(result.reason)}."
        )
    return Title.MATRIX_FORM_REFERENCE(reference=describe_reference()), mix_with_matrix


def _create_checkers(
    layer: Any,
    backend: Backend,
    distribution: CoefficientDistribution,
    reference: ReferenceFunction,
    rng: np.random.Generator,
) -> list[LayerChecker]:
    """A checker for each way in which the port can be called. Raises CouldNotCheck if a first call fails."""
    roles_by_name = dict(_DRAW_ROLES_BY_NAME) if distribution.draw_names else {}
    if distribution.family == "inner":
        roles_by_name["alpha"] = "strength"
    convention = CallingConvention(distribution.strength, distribution.draw_names, roles_by_name=roles_by_name)
    port = LayerCaller(layer, backend, convention, rng)
    checker_types: list[type[LayerChecker]] = [GaussianChecker if distribution.family == "gaussian" else LayerChecker]
    roles = distribution.draw_names if port.has_any_role("r") else ("a", "b", "perm")
    if all(map(port.has_any_role, roles)):
        checker_types = [ExplicitDrawsChecker] if port.requires_any(*roles) else [*checker_types, ExplicitDrawsChecker]
    elif port.requires_any(*_DRAW_ROLES_BY_NAME.values()):
        raise CouldNotCheck(
            f"A port that is given its draws takes {', '.join(distribution.draw_names)}, or a, b, perm."
        )
    checkers = [checker_type(port, distribution, reference, rng) for checker_type in checker_types]
    port.run_layer(checkers[0].create_probe(MAIN_CONDITION).x, checkers[0].sample_draws(MAIN_CONDITION))
    return checkers


def _run_checkers(checkers: list[LayerChecker], seed: int) -> tuple[list[Result], list[Text]]:
    """Return the results and the notes."""
    results: list[Result] = []
    for checker in checkers:
        if isinstance(checker, ExplicitDrawsChecker):
            results += assign_section(Section.EXPLICIT_DRAWS, _check_explicit_draws(checker, seed))
        else:
            results += _check_sampled_draws(checker)
    checker = checkers[0]
    if learned_parameters := checker.port.find_learned_parameters():
        reason = Reason.HAS_GRADIENT(name=learned_parameters[0])
        results.append(Result(Title.PARAMETERS, "differs", reason=reason, cause=Cause.LAYER_LEARNS))
    notes = [_describe_convention(checker)]
    if isinstance(checker, ExplicitDrawsChecker):
        results.append(Result(Title.DRAWS, "skipped", reason=Reason.DRAWS_ARE_ARGUMENTS))
    elif not has_difference(results):
        independence_results, independence_notes = _check_independence(checker)
        results += assign_section(Section.OTHER_CONDITIONS, independence_results)
        notes += independence_notes
    return results, notes


def _check_sampled_draws(checker: LayerChecker) -> list[Result]:
    condition = replace(MAIN_CONDITION, call_count=50) if isinstance(checker, GaussianChecker) else MAIN_CONDITION
    main_results = checker.check_condition(condition)
    other_results = _check_other_conditions(checker, main_results)
    if checker.port.strength_parameter is not None and not has_difference(main_results + other_results):
        other_results.append(_check_other_strength(checker))
    return assign_section(Section.MAIN_CONDITION, main_results) + assign_section(
        Section.OTHER_CONDITIONS, other_results
    )


def _check_explicit_draws(checker: LayerChecker, seed: int) -> list[Result]:
    # Imported here, since hypothesis is slow to import.
    from parity_tests.verification.layer.generated_cases import check_generated_cases, check_three_cycle

    general = checker.summarize_condition(replace(MAIN_CONDITION, call_count=4))
    three_cycle = check_three_cycle(checker)
    if three_cycle.differs:
        three_cycle = replace(three_cycle, cause=general.cause or three_cycle.cause)
    results = [general, three_cycle, check_generated_cases(checker, seed, general.cause)]
    return results + _check_other_conditions(checker, results)


def _check_other_conditions(checker: LayerChecker, earlier_results: list[Result]) -> list[Result]:
    results = [check_inference(checker)]
    if has_difference(earlier_results):
        return [*results, Result(Title.OTHER_CONDITIONS, "skipped", reason=Reason.DEPENDS_ON_EARLIER_CHECKS)]
    if results[0].status != "skipped":
        result = checker.summarize_condition(AFTER_INFERENCE_CONDITION)
        if result.differs:
            return [*results, replace(result, cause=result.cause and Cause.EVAL_NOT_UNDONE(cause=result.cause))]
        results.append(result)
    return results + [checker.summarize_condition(condition) for condition in CONDITIONS]


def _check_other_strength(checker: LayerChecker) -> Result:
    original = checker.distribution
    factor = 8 if original.family == "inner" else 2
    strength = original.strength * factor if original.strength < 0.1 else original.strength / factor
    changed = replace(original, strength=float(np.clip(strength, *STRENGTH_RANGE)))
    new_checker = _create_checkers(checker.port.port, checker.port.backend, changed, checker.reference, checker.rng)[0]
    title = Title.OTHER_STRENGTH(option=changed.option_name, value=changed.strength)
    result = new_checker.summarize_condition(OTHER_STRENGTH_CONDITION, title)
    if (
        result.differs
        and replace(new_checker, distribution=original).summarize_condition(OTHER_STRENGTH_CONDITION).agrees
    ):
        return replace(result, cause=Cause.STRENGTH_IGNORED(option=changed.option_name))
    return result


def _check_independence(checker: LayerChecker) -> tuple[list[Result], list[Text]]:
    port, probe = checker.port, checker.create_probe(INDEPENDENCE_CONDITION)

    def create_instance(passes_optional_seeds: bool) -> LayerInstance:
        caller = LayerCaller(port.port, port.backend, port.convention, checker.rng, None, passes_optional_seeds)
        return LayerInstance(caller, lambda x, train: caller.run_layer(x, train=train))

    return IndependenceChecker(
        create_instance, probe.x, lambda y: checker.read_draws(probe, y), checker.rng
    ).check_all()


def _describe_convention(checker: LayerChecker) -> Text:
    framework, parameter = checker.port.backend.name, checker.port.strength_parameter
    strength = checker.distribution.strength
    if isinstance(checker, ExplicitDrawsChecker):
        return Note.CALLED_WITH_DRAWS(framework=framework)
    if parameter is None:
        return Note.CALLED_WITHOUT_STRENGTH(
            framework=framework, option=checker.distribution.option_name, value=strength
        )
    if not checker.port.has_any_role("strength"):
        return Note.CALLED_WITH_ARGUMENT(framework=framework, name=parameter.name, value=strength**2)
    overrides_default = isinstance(parameter.default, int | float) and parameter.default != strength
    code = Note.CALLED_OVERRIDING_DEFAULT if overrides_default else Note.CALLED_WITH_ARGUMENT
    return code(framework=framework, name=parameter.name, value=strength, default=parameter.default)
