"""A hint is the last line of an error's message, so that it can be shown once or left out."""

_MARKER = "\nhint: "


def with_hint(message: str, hint: str) -> str:
    return message + _MARKER + hint


def split_hint(message: str) -> tuple[str, str]:
    """The message without its hint, and the hint, which may be empty."""
    problem, _, hint = message.partition(_MARKER)
    return problem, hint
