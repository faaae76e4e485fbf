"""Formatting of text for display."""


def replace_control_characters(text: str) -> str:
    """`text` with line breaks, terminal escapes and other control characters replaced by spaces."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def format_plural(noun: str, count: int) -> str:
    """The form of `noun` that follows `count`: "run" or "runs"."""
    return noun if count == 1 else f"{noun}s"
