"""The `output`, `response` and value of a result. A group's are merged from its members'."""

from collections.abc import Callable, Iterator

from ci_parallel.core.results import Result, Status
from ci_parallel.core.text import Text, whole
from ci_parallel.core.values import Json, to_text

# Templates read a long text whole; reports read its head and tail.
Reader = Callable[[Text], str]


def value_of(result: Result, read: Reader = whole) -> Json:
    if result.error:
        return {"error": result.error.message, "error_type": str(result.error.code)}
    output = output_of(result, read)
    if output is not None:
        return output
    response = response_of(result, read)
    return None if response is None else read(response)


def output_of(result: Result, read: Reader = whole) -> Json:
    if result.reply:
        return result.reply.output
    if not _is_merged(result):
        return None
    if result.kind == "steps":
        return output_of(result.members[-1], read)
    if result.kind == "for_each":
        return [value_of(member, read) for member in result.members]
    return {member.step_id: value_of(member, read) for member in result.members}


def response_of(result: Result, read: Reader = whole) -> Text | None:
    if result.reply:
        return result.reply.response
    if not _is_merged(result):
        return None
    if result.kind == "steps":
        return response_of(result.members[-1], read)
    if result.structured:
        return to_text(output_of(result, read))
    return "".join(labelled_responses(result, read))


def labelled_responses(result: Result, read: Reader) -> Iterator[str]:
    """A fan-out's response, a member at a time."""
    gap = ""
    for member in result.members:
        if member.status is not Status.SKIPPED:
            label = member.item.position if member.item else member.step_id
            yield f"{gap}[{label}]:\n{_told(member, read)}"
            gap = "\n\n"


def is_fan_out(result: Result) -> bool:
    """Whether its output has an entry for each member."""
    return result.kind in ("for_each", "parallel", "join") and _is_merged(result)


def _is_merged(result: Result) -> bool:
    started = result.launched_at is not None and result.status is not Status.SKIPPED
    has_members = bool(result.members) or result.kind == "for_each"
    return started and has_members and result.kind != "plan"


def _told(result: Result, read: Reader) -> str:
    return result.error.message if result.error else read(response_of(result, read) or "")
