"""A setup's learning-rate schedule, run without a training loop."""

import chainer_ref  # noqa: F401  (first: it makes Chainer importable)

# isort: split
import math
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from chainer.training import PRIORITY_READER, get_trigger
from chainer.training.triggers import IntervalTrigger

from parity_tests.errors import CouldNotCheck, wrap_user_errors

# Attributes that hold the number of calls after which a stock scheduler or extension has done its work.
_LENGTH_ATTRIBUTES = ("T_max", "total_iters", "total_steps", "_max_count", "_warmup_iter")
_MILESTONE_ATTRIBUTES = ("milestones", "_milestones", "_time_range", "_step_value")


class Schedule:
    """Schedulers or extensions with their triggers. It also stands in for the `Trainer` that they receive.

    Attributes:
        entries: Each scheduler or extension with its trigger, in the order in which they are called.
        schedulers: The schedulers or extensions, in the order in which they were given.
        has_default_trigger: Some entry was given without a trigger, and runs after every iteration.
        epoch_length: The number of iterations in an epoch.
    """

    def __init__(self, value: Any, optimizer: Any, subject: str) -> None:
        """`value` is a scheduler or extension, a pair of one and its trigger, or a list of these."""
        self._optimizer, self._subject, self._is_initialized = optimizer, subject, False
        self.entries: list[tuple[Any, Any]] = []
        self.has_default_trigger, self.epoch_length = False, 1
        for item in value if isinstance(value, list) else [value]:
            scheduler, trigger = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
            if not (callable(scheduler) or hasattr(scheduler, "step")):
                raise CouldNotCheck(
                    f"{subject} must be a scheduler or an extension, (one of these, trigger), or a list of those; "
                    f"got {type(scheduler).__name__}."
                )
            self.has_default_trigger |= trigger is None and not hasattr(scheduler, "trigger")
            with wrap_user_errors(f"for the trigger {trigger!r}", subject):
                self.entries.append(
                    (scheduler, get_trigger(trigger or getattr(scheduler, "trigger", (1, "iteration"))))
                )
        self.schedulers = [scheduler for scheduler, _ in self.entries]
        self.entries.sort(key=lambda entry: -getattr(entry[0], "priority", PRIORITY_READER))
        self.observation: dict[str, Any] = {}
        self.updater = SimpleNamespace(
            iteration=0,
            epoch=0,
            epoch_detail=0.0,
            previous_epoch_detail=None,
            is_new_epoch=False,
            get_optimizer=lambda name: optimizer,
            get_all_optimizers=lambda: {"main": optimizer},
        )

    @property
    def units(self) -> set[str]:
        """The units in which the triggers count: "iteration", "epoch" or both."""
        return {trigger.unit for _, trigger in self.entries if hasattr(trigger, "unit")}

    @property
    def declared_length(self) -> int:
        """The iteration of the last milestone or end that a trigger or scheduler states, or 0 if none does."""
        lengths = [0.0]
        for scheduler, trigger in self.entries:
            lengths += [point * self._get_unit_length(trigger) for point in getattr(trigger, "points", ())]
            lengths += [count * self._get_period(trigger) for count in _iter_declared_call_counts(scheduler)]
        return math.ceil(max(lengths))

    @property
    def periods(self) -> list[float]:
        """For each entry with an interval trigger, the number of iterations between two of its changes."""
        return [
            self._get_period(trigger) * getattr(scheduler, "step_size", getattr(scheduler, "_step", 1))
            for scheduler, trigger in self.entries
            if isinstance(trigger, IntervalTrigger)
        ]

    def initialize_extensions(self) -> None:
        """Let the extensions set their current values, as when a `Trainer` starts or resumes."""
        self._is_initialized = True
        for scheduler, _ in self.entries:
            if initialize := getattr(scheduler, "initialize", None):
                with wrap_user_errors("when it was initialised", self._subject):
                    initialize(self)

    def run_until_iteration(self, iteration: int) -> None:
        """Do what a training loop does to the schedule until `iteration` iterations are complete."""
        updater, optimizer = self.updater, self._optimizer
        step_count = getattr(optimizer, "t", None)  # an extension may read Chainer's count of steps
        with wrap_user_errors(f"before step {iteration + 1}", self._subject), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")  # the steps in between are skipped
            if not self._is_initialized:
                self.initialize_extensions()
            while updater.iteration < iteration:
                updater.iteration += 1
                updater.previous_epoch_detail = updater.epoch_detail
                updater.epoch_detail = updater.iteration / self.epoch_length
                updater.epoch, remainder = divmod(updater.iteration, self.epoch_length)
                updater.is_new_epoch = remainder == 0
                if step_count is not None:
                    optimizer.t = updater.iteration
                for scheduler, trigger in self.entries:
                    if not trigger(self):
                        continue
                    if callable(getattr(scheduler, "step", None)):
                        scheduler.step()
                    else:
                        scheduler(self)
        if step_count is not None:
            optimizer.t = step_count

    def _get_unit_length(self, trigger: Any) -> int:
        return self.epoch_length if getattr(trigger, "unit", None) == "epoch" else 1

    def _get_period(self, trigger: Any) -> float:
        """In iterations, or 0 if the trigger is not periodic."""
        return trigger.period * self._get_unit_length(trigger) if isinstance(trigger, IntervalTrigger) else 0


def _iter_declared_call_counts(scheduler: Any) -> Iterator[float]:
    yield from (getattr(scheduler, name) for name in _LENGTH_ATTRIBUTES if getattr(scheduler, name, None))
    for name in _MILESTONE_ATTRIBUTES:
        yield from getattr(scheduler, name, None) or ()
    children = getattr(scheduler, "_schedulers", ())  # of a ChainedScheduler, or a SequentialLR with `_milestones`
    for child, start in zip(children, (0, *getattr(scheduler, "_milestones", [0] * len(children))), strict=False):
        yield from (start + count for count in _iter_declared_call_counts(child))
