"""Hints for names that a GitHub workflow would understand, or would read as an empty string."""

import re
from collections.abc import Sequence

_OUTCOME = (
    "write {step}.status, as in `{step}.status == 'completed'`; "
    "it may also be 'failed', 'cancelled' or 'skipped'"
)
_RESULT_FIELDS = {
    **dict.fromkeys(("outcome", "conclusion", "result"), _OUTCOME),
    "stdout": "write {step}.response",
}


def hint_for_result_field(step: str, name: object) -> str | None:
    """`step` is the dotted name of a result that has no `name`."""
    hint = _RESULT_FIELDS.get(str(name))
    return hint and hint.format(step=step)


def hint_for_optional(path: Sequence[str | int], missing_at: int) -> str | None:
    """For a path that is right, but whose value may be absent."""
    parent = tuple(path[:missing_at])
    is_output = len(parent) > 2 and parent[0] == "step" and parent[-1] == "outputs"
    if is_output or parent == ("env",) or parent[:2] == ("github", "event"):
        # Without the parentheses, a method after it would be read as part of the filter.
        start = "set it, or " if parent == ("env",) else ""
        return f"{start}if it may be absent, write `({spelled(path)} | default(''))`"
    return None


def spelled(path: Sequence[str | int]) -> str:
    """A path as an expression."""
    root, *names = path
    return str(root) + "".join(
        f".{name}" if re.fullmatch(r"\w+(-+\w+)*", str(name)) else f"[{name!r}]" for name in names
    )
