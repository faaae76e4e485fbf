"""Verifies an optimiser by comparing its trajectories on given gradients with the reference's."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity_tests.backends.base import Backend
from parity_tests.backends.recording import Case
from parity_tests.backends.registry import MIRRORED_FRAMEWORKS, get_backend, sort_frameworks
from parity_tests.comparison.arrays import Arrays, compare_array_dicts
from parity_tests.comparison.codes import Note, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, has_difference
from parity_tests.comparison.tolerances import FLOAT32_EPS, compute_trajectory_tolerance
from parity_tests.diagnosis.optimizers import diagnose_trajectory
from parity_tests.errors import CouldNotCheck, UserCodeError, try_candidates
from parity_tests.report import Report, create_report
from parity_tests.scenarios.arguments import ArgumentBinder
from parity_tests.scenarios.optimizer import OptimizerCaller
from parity_tests.scenarios.optimizer_cases import OptimizerScenario, generate_edge_cases
from parity_tests.scenarios.optimizer_reference import ReferenceOptimizer, create_rule_reference, create_user_reference
from parity_tests.scenarios.reference_target import load_port_target, load_reference_target
from parity_tests.scenarios.targets import open_port
from parity_tests.verification.options import build_replay_command, normalize_name

_RULE_BY_NAME = {"nesterov": "nesterov", "nesterovag": "nesterov", "ndadam": "ndadam"}


def verify_optimizer(
    optimizer: Any, rule: str | None = None, *, chainer: Any = None, framework: str | None = None, device: str = "cpu"
) -> Report:
    """Check an optimiser across drops of the learning rate.

    Args:
        optimizer: A class, a factory, or "file.py:Name".
        rule: "nesterov" (the default) or "ndadam".
        chainer: Instead of a rule, any Chainer optimiser: a class, or a factory that may add hooks.
        framework: "torch" or "chainer". By default it is detected.
        device: Where a PyTorch optimiser runs.

    Returns:
        The report, if the optimiser agrees. Otherwise ParityError or CouldNotCheck is raised.

    >>> verify_optimizer("torch.optim:RMSprop", chainer="chainer.optimizers:RMSprop").verdict
    'agrees'
    """
    if chainer is not None and rule is not None:
        raise CouldNotCheck("Give a rule or a Chainer optimiser, not both.")
    reference_target = None if chainer is None else load_reference_target(chainer)
    if reference_target is not None:
        reference = create_user_reference(reference_target, get_backend("chainer"))
    elif (rule_key := normalize_name(rule or "nesterov")) in _RULE_BY_NAME:
        rule = _RULE_BY_NAME[rule_key]
        reference = create_rule_reference(rule)
    else:
        raise CouldNotCheck(f"Unknown rule {rule!r}. Choose from: nesterov, ndadam. --chainer names any other.")
    with open_port(optimizer, device=device, load=functools.partial(load_port_target, reference=chainer)) as target:

        def try_convention(convention: tuple[str, str]) -> _OptimizerChecker:
            return _create_checker(target.value, get_backend(convention[0], device), convention[1], reference)

        frameworks = sort_frameworks(target.value, framework, MIRRORED_FRAMEWORKS)
        checker = try_candidates(list(itertools.product(frameworks, ("float64", "float32"))), try_convention)
        results = list(checker.run_checks())
    options = {"rule": rule, "chainer": reference_target, "framework": framework, "device": device}
    replay = build_replay_command("optimizer", target, options)
    return create_report(target.title, reference.title, results, replay, [checker.describe_convention()]).require()


def _create_checker(port: Any, backend: Backend, dtype: str, reference: ReferenceOptimizer) -> "_OptimizerChecker":
    """Inspect the port on the main case. Raises CouldNotCheck unless it runs with `backend` and `dtype`."""
    caller = OptimizerCaller(port, backend, reference.main_case, dtype)
    port_settings = backend.get_optimizer_settings(caller.optimizer)
    if reference.is_paper_rule and "lr" not in caller.passed_settings:  # each scenario overwrites the port's rate
        port_settings.pop("lr", None)
    caller.run_steps()
    state_eps = FLOAT32_EPS if caller.has_float32_state() else float(np.finfo(dtype).eps)
    return _OptimizerChecker(
        port, backend, dtype, reference, caller.binder, caller.passed_settings, port_settings, state_eps
    )


@dataclass(frozen=True)
class _OptimizerChecker:
    port: Any
    backend: Backend
    dtype: str
    reference: ReferenceOptimizer
    binder: ArgumentBinder
    passed_settings: set[str]  # those of the main case that the port accepts
    port_settings: dict[str, Any]  # as read from the port's optimiser
    state_eps: float  # of the least precise dtype in the optimiser's state

    def run_checks(self) -> Iterator[Result]:
        main_case, results = self._check_main_case()
        yield from results
        if has_difference(results):
            return
        if (other_case := self.reference.other_case) is not None:
            accepted = {
                key: value for key, value in other_case.settings.items() if key in {*self.passed_settings, "lr"}
            }
            case = replace(other_case, settings=main_case.settings | accepted)
            yield self._check_scenario(OptimizerScenario(Title.OTHER_SETTINGS, case))
        yield from map(self._check_edge_case, generate_edge_cases(main_case))
        if self.backend.has_parameter_groups:
            yield self._check_parameter_groups(main_case)

    def describe_convention(self) -> Text:
        settings = self.reference.main_case.settings
        listed: list[Text] = [Note.SETTING(name=name, value=value) for name, value in settings.items() if name != "lr"]
        if "lr" in settings:
            listed.append(Note.LEARNING_RATES(rates=[f"{lr:g}" for lr in dict.fromkeys(settings["lr"])]))
        return Note.OPTIMIZER_CONVENTION(
            framework=self.backend.name,
            dtype=self.dtype,
            remark=Note.FLOAT32_STATE if self.state_eps == FLOAT32_EPS else "",
            settings=listed,
            passed=sorted(self.passed_settings) or Note.NO_SETTINGS_PASSED,
        )

    def _check_main_case(self) -> tuple[Case, list[Result]]:
        """Return the results, and the case whose settings the further checks use."""
        case = self.reference.main_case
        if not self.reference.is_paper_rule:
            return case, [self._check_scenario(OptimizerScenario(Title.REFERENCE_SETTINGS, case))]
        result = self._check_scenario(OptimizerScenario(Title.PAPER_SETTINGS, case))
        no_decay = OptimizerScenario(
            Title.NO_WEIGHT_DECAY, replace(case, settings=case.settings | {"weight_decay": 0.0})
        )
        if "weight_decay" in self.passed_settings:
            return case, [result, self._check_scenario(no_decay)]
        if result.differs and not self.port_settings.get("weight_decay"):
            # The port neither accepts nor reports a weight decay. Unless it applies one anyway, it is checked without.
            no_decay_result = self._check_scenario(no_decay)
            if no_decay_result.agrees or no_decay_result.cause:
                return no_decay.case, [no_decay_result, self._describe_absent_decay()]
        return case, [result]

    def _describe_absent_decay(self) -> Result:
        for parameter in self.binder.unbound:
            if isinstance(parameter.default, int | float) and not isinstance(parameter.default, bool):
                return Result(Title.WEIGHT_DECAY, "unchecked", reason=Reason.AMBIGUOUS_DECAY(name=parameter.name))
        return Result(Title.WEIGHT_DECAY, "skipped", reason=Reason.PORT_HAS_NONE)

    def _check_parameter_groups(self, main_case: Case) -> Result:
        if "params" not in self.binder.roles:
            return Result(Title.TWO_PARAMETER_GROUPS, "skipped", reason=Reason.PORT_CREATES_GROUPS)
        overrides: dict[str, float] = {"lr_factor": 1.0 if self.reference.couples_parameters else 0.5}
        if self.reference.other_case is not None:
            keys = self.passed_settings & self.port_settings.keys() & {"weight_decay", "momentum", "eps"}
            overrides |= {key: self.reference.other_case.settings[key] for key in keys}
        case = replace(main_case, settings=main_case.settings | {"second group": overrides})
        return self._check_edge_case(OptimizerScenario(Title.TWO_PARAMETER_GROUPS, case, optional=True))

    def _check_edge_case(self, scenario: OptimizerScenario) -> Result:
        try:
            result = self._check_scenario(scenario)
        except UserCodeError as error:
            if not scenario.optional:
                raise
            return Result(scenario.title, "skipped", reason=Reason.OPTIMIZER_RAISES(error_type=error.cause_type))
        if scenario.has_missing_gradients:  # either framework's convention is accepted
            if result.agrees:
                return replace(result, reason=Reason.MISSING_GRADIENTS_ARE_ZERO)
            if (skipping_result := self._check_scenario(scenario, skip_missing=True)).agrees:
                return replace(skipping_result, reason=Reason.MISSING_GRADIENTS_ARE_SKIPPED)
        return result

    def _check_scenario(self, scenario: OptimizerScenario, skip_missing: bool = False) -> Result:
        case = scenario.case
        caller = OptimizerCaller(self.port, self.backend, case, self.dtype)
        if self.reference.is_paper_rule and "lr" not in caller.passed_settings:
            caller.set_learning_rate(case.settings["lr"][0])
        actual = {name: array.astype(np.float64) for name, array in caller.run_steps().items()}
        expected, weight_eps = self.reference.run_case(case, skip_missing), float(np.finfo(self.dtype).eps)
        tolerances = {
            name: compute_trajectory_tolerance(case.inputs[name], trajectory, self.state_eps, weight_eps)
            for name, trajectory in expected.items()
        }
        result = compare_array_dicts(scenario.title, actual, expected, tolerances)
        if result.agrees or skip_missing:
            return result
        result = replace(result, reason=_find_first_differing_step(case, actual, expected, tolerances) or result.reason)
        if scenario.has_missing_gradients:  # the formulas of the known causes do not model them
            return result
        fixed_settings = {key: value for key, value in self.port_settings.items() if key not in caller.passed_settings}
        defaults = self.reference.main_case.settings
        cause = diagnose_trajectory(replace(case, expected=expected), actual, tolerances, fixed_settings, defaults)
        return replace(result, cause=cause)


def _find_first_differing_step(
    case: Case, actual: Arrays, expected: Arrays, tolerances: Mapping[str, np.ndarray]
) -> Text | None:
    for step in range(len(expected["fc.bias"])):
        at_step = ({name: array[step] for name, array in arrays.items()} for arrays in (actual, expected, tolerances))
        if (result := compare_array_dicts("", *at_step)).differs:
            if "lr" in case.settings:
                return Reason.FIRST_AT_STEP_AND_RATE(step=step + 1, lr=case.settings["lr"][step], reason=result.reason)
            return Reason.FIRST_AT_STEP(step=step + 1, reason=result.reason)
    return None
