"""Turns codes and messages into text."""

from typing import Any

from parity_tests.comparison.codes import Cause, Reason
from parity_tests.comparison.messages import Code, Message, Text
from parity_tests.report.templates import TEMPLATES


def render_text(text: Text) -> str:
    if isinstance(text, str):
        return text
    if isinstance(text, Code):
        return TEMPLATES[text].format()
    values = dict(text.values)
    if text.code is Cause.REGISTERED:  # its template is in its entry in `diagnosis`
        return values["template"].format(**{name: _format_setting(value) for name, value in values["fields"].items()})
    if text.code is Reason.PART_FAILED and values["part"] == values["whole"]:  # do not repeat the row's own title
        return render_text(values["reason"])
    return TEMPLATES[text.code].format(**{name: _prepare_value(value) for name, value in values.items()})


class _JoinedList(list[Any]):
    """In a template, `{items}` separates the items with commas, and `{items: and }` with " and "."""

    def __format__(self, separator: str) -> str:
        return (separator or ", ").join(map(str, self))


def _prepare_value(value: Any) -> Any:
    if isinstance(value, list):
        return _JoinedList(map(_prepare_value, value))
    return render_text(value) if isinstance(value, Code | Message) else value


def _format_setting(value: Any) -> str:
    """Format a float as it is written in source code: 1e-05 as 1e-5."""
    return f"{value:.6g}".replace("e-0", "e-") if isinstance(value, float) else str(value)
