"""The scenarios of `verify training`, and the hyperparameters that two schedules give at each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.records import ModelCall
from parity_tests.comparison.codes import Title
from parity_tests.comparison.messages import Text
from parity_tests.errors import CouldNotCheck, UserCodeError
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.run import Scenario
from parity_tests.scenarios.model.states import StatePair

LARGE_LOSS_FACTOR = 10**6  # the gradient exceeds any clipping threshold
SMALL_LOSS_FACTOR = 1e-6  # the gradient is near an optimiser's eps
_MAX_SCHEDULE_STEPS = 10**6
_MIN_SCHEDULE_STEPS = 10**4
_LR_FACTOR = 0.1
_STEPS_AROUND_CHANGE = 2  # on each side of it
_SCHEDULED_SETTINGS = ("lr", "momentum", "beta1", "beta2", "eps", "weight_decay")


@dataclass(frozen=True)
class ScheduleTrace:
    """The value of one hyperparameter at each step. A schedule that raised has fewer values than the other."""

    setting: str
    parameter: str  # the port's name of one parameter to which it applies
    expected: np.ndarray
    actual: np.ndarray


def create_steps_scenario(pair: ModelPair, states: StatePair, steps: int) -> Scenario:
    return Scenario(states, [_create_step(pair, Title.AT_STEP(step=n + 1), n) for n in range(steps)])


def create_scaled_loss_scenario(pair: ModelPair, states: StatePair, factor: float) -> Scenario:
    """The first step, with the loss times `factor`."""
    title = Title.WITH_SCALED_LOSS(call=Title.AT_STEP(step=1), factor=factor)
    call = _create_step(pair, title, 0, f", with the loss times {factor:,}", loss_factor=factor)
    return Scenario(states, [call], optional=True)


def create_large_activation_scenario(pair: ModelPair, scale: float) -> Scenario:
    """A forward pass that reaches a clamp, as later training may. Only a whole step has comparable gradients."""
    title = Title.VALUES_NEAR(scale=scale)
    call = pair.inputs.create_call(title, f"values near {scale:g}", True, scale=scale, backward=False)
    return Scenario(pair.sample_states(scale), [call], title=title, optional=True, activation_scale=scale)


def create_lr_change_scenario(pair: ModelPair, states: StatePair) -> Scenario:
    """For setups without a schedule. Some rules are equal only while lr is constant."""
    title = Title.LR_CHANGE(factor=_LR_FACTOR, step=_STEPS_AROUND_CHANGE + 1)
    calls = [
        _create_step(pair, Title.AT_STEP(step=n + 1), n, lr_factor=_LR_FACTOR if n == _STEPS_AROUND_CHANGE else 1.0)
        for n in range(2 * _STEPS_AROUND_CHANGE)
    ]
    return Scenario(states, calls, title=title)


def create_scheduled_change_scenario(pair: ModelPair, states: StatePair, change_index: int, length: int) -> Scenario:
    """The steps around index `change_index` of schedules of `length` steps. Only the schedules run before them."""
    indices = range(max(0, change_index - _STEPS_AROUND_CHANGE), min(length, change_index + _STEPS_AROUND_CHANGE))
    calls = [_create_step(pair, Title.AT_STEP(step=n + 1), n) for n in indices]
    return Scenario(states, calls, title=Title.SCHEDULED_CHANGE(step=change_index + 1))


def _create_step(pair: ModelPair, title: Text, iteration: int, key_suffix: str = "", **options: Any) -> ModelCall:
    has_stock_clipping = "clip" in pair.reference.backend.get_optimizer_settings(pair.reference.optimizer)
    options |= {"update": True, "iteration": iteration, "disable_clipping_eps": has_stock_clipping}
    return pair.inputs.create_call(title, f"at step {iteration + 1}{key_suffix}", True, **options)


def get_declared_length(pair: ModelPair) -> int:
    """The index of the last step that either schedule states as a milestone or end, or 0."""
    return max(model.schedule.declared_length for model in (pair.reference, pair.port))


def choose_schedule_length(pair: ModelPair) -> int:
    """A schedule does not know when training stops, so this goes well past all that it states."""
    periods = [period for model in (pair.reference, pair.port) for period in model.schedule.periods]
    length = max(_MIN_SCHEDULE_STEPS, 2 * get_declared_length(pair), 4 * int(max(periods, default=0)))
    return min(length, _MAX_SCHEDULE_STEPS)


def trace_schedules(pair: ModelPair, length: int) -> list[ScheduleTrace]:
    """Run both schedules alone, and read each hyperparameter that both optimisers have, for each parameter group."""
    reference, port = pair.reference, pair.port
    reference.reset_state()
    port.reset_state()
    names_by_groups: dict[tuple[Any, Any], tuple[str, str]] = {}
    for port_name, entry in pair.weight_map.entries.items():
        for name in entry.reference_names:
            groups = reference.get_parameter_group(name), port.get_parameter_group(port_name)
            if None not in groups and not entry.is_redundant_bias:
                names_by_groups.setdefault(groups, (name, port_name))
    if not names_by_groups:
        raise CouldNotCheck("The schedules cannot be compared: the optimisers have no hyperparam or param_groups.")
    reference_names, port_names = zip(*names_by_groups.values(), strict=True)
    traces = _trace_schedule(reference, reference_names, length), _trace_schedule(port, port_names, length)
    return [
        ScheduleTrace(setting, name, expected[setting], actual[setting])
        for name, expected, actual in zip(port_names, *traces, strict=True)
        for setting in _SCHEDULED_SETTINGS
        if setting in expected and setting in actual
    ]


def _trace_schedule(model: ModelAdapter, names: Sequence[str], length: int) -> list[Mapping[str, np.ndarray]]:
    """For each of the parameters `names`, the values of each setting. One that stops being a number is NaN."""
    groups = [model.get_parameter_group(name) for name in names]
    histories: list[dict[str, list[float]]] = [{} for _ in names]
    with model.target.enable_modules():
        for iteration in range(length):
            try:
                model.schedule.run_until_iteration(iteration)
            except UserCodeError:  # OneCycleLR raises after its last step. `create_steps_scenario` shows other errors.
                break
            for group, history in zip(groups, histories, strict=True):
                settings = model.backend.get_group_settings(model.optimizer, group)
                if iteration == 0:
                    history |= {key: [] for key in _SCHEDULED_SETTINGS if key in settings}
                for key, values in history.items():
                    values.append(settings.get(key, np.nan))
    model.reset_state()
    return [{key: np.array(values, np.float64) for key, values in history.items()} for history in histories]
