"""Choice points, where several pairings fit, and the enumeration of other selections for them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

Selections = Mapping[str, int]  # a choice's key -> the index of the selected option; 0 if absent
_WINDOW_SIZE = 3  # consecutive choices that are varied together


class Choice(NamedTuple):
    key: str  # the name of the port's layer or tensor
    option_count: int
    input_fingerprint: str  # equal for layers that received the same input


class ChoiceRecorder:
    """Applies `selections` at each choice point of one trial, and records the choice points."""

    def __init__(self, selections: Selections) -> None:
        self._selections = selections
        self._choices: dict[str, Choice] = {}
        self.input_fingerprint = ""  # of the layer that is being matched

    @property
    def choices(self) -> tuple[Choice, ...]:
        return tuple(self._choices.values())

    def select_option[Option](self, key: str, options: Sequence[Option]) -> Option:
        if len(options) > 1:
            self._choices[key] = Choice(key, len(options), self.input_fingerprint)
        return options[self._selections.get(key, 0) % len(options)]


def group_by_input(choices: Sequence[Choice]) -> list[list[Choice]]:
    """Group the choices of layers that received the same input, latest first."""
    groups = defaultdict(list)
    for choice in reversed(choices):
        groups[choice.input_fingerprint].append(choice)
    return list(groups.values())


def enumerate_alternatives(
    choices: Sequence[Choice], selections: Selections, visited: list[Selections]
) -> Iterator[Selections]:
    """Vary `selections` within each group of equal input, and then within each window of consecutive choices.

    Alternatives in `visited` are omitted, and each one that is yielded is appended to it.
    """
    latest_first = choices[::-1]
    windows = [latest_first[start : start + _WINDOW_SIZE] for start in range(len(choices) - 1)]
    for group in (*group_by_input(choices), *windows):
        for indices in itertools.product(*(range(choice.option_count) for choice in group)):
            overrides = {choice.key: index for choice, index in zip(group, indices, strict=True)}
            alternative = {key: index for key, index in {**selections, **overrides}.items() if index}
            if alternative not in visited:
                visited.append(alternative)
                yield alternative
