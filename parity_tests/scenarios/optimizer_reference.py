"""The optimiser that a port is compared with: one of the papers' rules, or a user's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from parity_tests.backends.base import Backend
from parity_tests.backends.recording import RECORDING_DIRECTORY, Case, describe_reference, read_cases
from parity_tests.backends.registry import get_backend, is_chainer_installed
from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.codes import Title
from parity_tests.comparison.messages import Text
from parity_tests.errors import CouldNotCheck
from parity_tests.loading.targets import Target
from parity_tests.methods.update_rules import compute_trajectory
from parity_tests.scenarios.optimizer import SECOND_GROUP, OptimizerCaller, get_rule_name
from parity_tests.scenarios.optimizer_cases import STEP_COUNT, create_optimizer_case
from parity_tests.scenarios.recorded_cases import OPTIMIZER_CLASS_NAMES

_RATE_DIVISORS = [1] * 5 + [10] * 4 + [100] * 3  # for each of STEP_COUNT steps


@dataclass(frozen=True)
class ReferenceOptimizer:
    title: Text
    run_single_group: Callable[[Case, bool], Arrays]  # (case, skip_missing)
    main_case: Case
    other_case: Case | None = None  # with other settings; only the papers' rules have one
    couples_parameters: bool = False  # one parameter's update depends on the others, as with a clipping hook

    @property
    def is_paper_rule(self) -> bool:
        return self.other_case is not None

    def run_case(self, case: Case, skip_missing: bool) -> Arrays:
        """The expected trajectories. Those of a second parameter group come from a second run with its settings."""
        expected = self.run_single_group(case, skip_missing)
        if overrides := case.settings.get("second group"):
            settings = case.settings | overrides
            if "lr" in settings:
                settings["lr"] = [overrides["lr_factor"] * lr for lr in settings["lr"]]
            second_run = self.run_single_group(replace(case, settings=settings), skip_missing)
            expected |= {name: second_run[name] for name in SECOND_GROUP}
        return expected


def create_rule_reference(rule: str) -> ReferenceOptimizer:
    """Our Chainer optimiser or, without Chainer, the rule's formula in NumPy."""

    def run_in_chainer(case: Case, skip_missing: bool) -> Arrays:
        backend = get_backend("chainer")
        optimizer_class = getattr(backend.mirror, OPTIMIZER_CLASS_NAMES[rule])
        return OptimizerCaller(optimizer_class, backend, case).run_steps(skip_missing)

    def run_in_numpy(case: Case, skip_missing: bool) -> Arrays:
        return compute_trajectory(case, (), skip_missing)

    _, (_, paper_case, other_case) = read_cases(RECORDING_DIRECTORY, [rule])
    if is_chainer_installed():
        return ReferenceOptimizer(describe_reference(), run_in_chainer, paper_case, other_case)
    if not all(
        case.compare_results("", compute_trajectory(case), "float64").agrees for case in (paper_case, other_case)
    ):
        raise CouldNotCheck("This installation's own formula of the rule differs from its recording.")
    title = Title.NUMPY_RULE_REFERENCE(reference=describe_reference())
    return ReferenceOptimizer(title, run_in_numpy, paper_case, other_case)


def create_user_reference(target: Target, backend: Backend) -> ReferenceOptimizer:
    """The user's optimiser keeps its own settings. Only the learning rate is changed."""

    def run_case(case: Case, skip_missing: bool) -> Arrays:
        with target.enable_modules():
            caller = OptimizerCaller(target.value, backend, case, pass_settings=False)
            if "lr" in case.settings:
                caller.set_learning_rate(case.settings["lr"][0])
            return caller.run_steps(skip_missing)

    case = create_optimizer_case(Case("", "", {}, {}), np.ones(STEP_COUNT))
    with target.enable_modules():
        optimizer = OptimizerCaller(target.value, backend, case).optimizer
    settings = backend.get_optimizer_settings(optimizer)
    if "lr" in settings:
        settings["lr"] = [settings["lr"] / divisor for divisor in _RATE_DIVISORS]
    title = Title.USER_REFERENCE(name=target.title, framework=backend.name, version=backend.version)
    main_case = replace(case, kind=get_rule_name(optimizer), settings=settings)
    return ReferenceOptimizer(title, run_case, main_case, couples_parameters=backend.has_optimizer_hooks(optimizer))
