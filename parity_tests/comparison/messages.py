"""Messages as data: a code and its values. `report.py` has the wording of each code."""

import enum
from dataclasses import dataclass
from typing import Any


class Code(enum.Enum):
    """The base of the enumerations in `codes.py`. Calling a code attaches values: `Reason.X(shape=(2, 3))`."""

    def __call__(self, **values: Any) -> "Message":
        return Message(self, tuple(values.items()))


@dataclass(frozen=True)
class Message:
    """A code with the values for its template. A value may itself be a message, or a list of messages."""

    code: Code
    values: tuple[tuple[str, Any], ...]


# A plain string is shown as it is: the name of a tensor, a layer, a case or a test.
type Text = Code | Message | str
