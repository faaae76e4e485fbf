"""Line wrapping for the labels of tables and figures."""

import re


def wrap_label(text: str, width: int) -> list[str]:
    """Split `text` into lines of about `width` characters, preferably after a comma.

    A line never ends inside a word or next to "=", so a long word or assignment exceeds `width`.
    """
    lines: list[str] = []
    for phrase in re.split(r"(?<=[^=],) +(?=[^ =])", text.strip()):
        for token in [phrase] if len(phrase) <= width else re.split(r"(?<![ =]) +(?![ =])", phrase):
            if lines and len(lines[-1]) + 1 + len(token) <= width:
                lines[-1] += f" {token}"
            else:
                lines.append(token)
    return lines


def fill_label(text: str, width: int) -> str:
    return "\n".join(wrap_label(text, width))
