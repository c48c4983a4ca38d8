"""The `output`, `response` and value of a result. A group's are merged from its members'."""

import re
from collections.abc import Callable, Iterator

from ci_parallel.core.attempts import AttemptOutput
from ci_parallel.core.bounds import MAX_STORED_OUTPUT_BYTES
from ci_parallel.core.errors import MaskedError, StepError
from ci_parallel.core.results import LIST_KINDS, Joints, Kind, Result, Status
from ci_parallel.core.schemas.output import looks_structured
from ci_parallel.core.text import Text, chunks_of, whole
from ci_parallel.core.values import Json, to_text

# Templates read a long text whole; reports read its head and tail.
TextReader = Callable[[Text], str]

# What a stored text has in place of a secret, and at the end of the note on what was cut out.
MASK = "***"
LEFT_OUT = " left out …]"


def as_stored(text: Text) -> str:
    """Reads a text as `whole` does, but turns off the check for altered values.

    It is for callers that make that check themselves.
    """
    return whole(text)


def is_altered(value: Json) -> bool:
    """Whether the value has a secret masked or a part cut out.

    Ask only about a field that a record lists as altered, since any text may hold `***`.
    """
    text = to_text(value)
    return MASK in text or LEFT_OUT in text


def _check_whole(result: Result, field: str, read: TextReader) -> None:
    """Raises MaskedError if a field that a shard stored in altered form is read as data.

    Reports may show such a field as it is.
    """
    if read is whole and result.last_attempt and field in result.last_attempt.altered:
        raise MaskedError(result.key, field)


def value_of(result: Result, read: TextReader = whole) -> Json:
    """Returns the step's entry in its group's output: its error, or else its output or response."""
    if result.error:
        return {"error": result.error.message, "error_type": str(result.error.code)}
    output = output_of(result, read)
    if output is not None:
        return output
    response = response_of(result, read)
    return None if response is None else read(response)


def output_of(result: Result, read: TextReader = whole) -> Json:
    if result.last_attempt:
        _check_whole(result, "output", read)
        is_data = read in (whole, as_stored)
        return result.last_attempt.output if is_data else reported_output(result.last_attempt)
    if not is_merged(result):
        return None
    if result.kind is Kind.STEPS:
        return output_of(result.last_step, read)
    if result.kind in LIST_KINDS:
        values = [value_of(member, read) for member in result.members]
        if unstarted := result.group.unstarted:
            values += [value_of(unstarted.template)] * len(unstarted.positions)
        return values
    return {member.step_id: value_of(member, read) for member in result.members}


def reported_output(attempt: AttemptOutput) -> Json:
    """Returns the output for records and reports. Long JSON that is unparsed becomes a note."""
    response = attempt.response
    is_parsed = isinstance(attempt.given_output, tuple)
    try:
        if is_parsed or response is None or isinstance(response, str):
            return attempt.output
        if response.size > MAX_STORED_OUTPUT_BYTES and looks_structured(response):
            return f"[… {response.size:,} bytes{LEFT_OUT}"
        return attempt.output
    except StepError:  # the response is lost, and says so itself
        return None


def is_note_on_output(output: Json) -> bool:
    return isinstance(output, str) and output.startswith("[… ") and output.endswith(LEFT_OUT)


def response_of(result: Result, read: TextReader = whole) -> Text | None:
    if result.last_attempt:
        _check_whole(result, "response", read)
        return result.last_attempt.response
    if not is_merged(result):
        return None
    if result.kind is Kind.STEPS:
        return response_of(result.last_step, read)
    if result.group.structured:
        return to_text(output_of(result, read))
    if result.group.joints:
        return _joined(result, result.group.joints, read)
    return "".join(labelled_responses(result, read))


def _joined(loop: Result, joints: Joints, read: TextReader) -> str | None:
    """Returns None unless every part has its response, since a text with a gap looks whole."""
    completed = [member for member in loop.members if member.status is Status.COMPLETED]
    if len(completed) != len(joints.separators) - 1:
        return None
    pieces = [joints.separators[0]]
    for member, separator in zip(completed, joints.separators[1:], strict=True):
        if (response := response_of(member, read)) is None:
            return None
        text = read(response).strip("\r\n")
        if is_reply(member) and member.item:
            text = _in_shape_of(member.item.value, text)
        pieces += [text, separator]
    text = "".join(pieces)
    return re.sub(r"\r?\n", "\r\n", text) if joints.has_crlf else text


def _in_shape_of(part: str, reply: str) -> str:
    """Undoes two habits of models: a fence around the reply, and no indent on its first line."""
    fenced = re.fullmatch(r"(`{3,})(?:markdown|md|mdx|text)?\r?\n(.*?)\s*\n\1", reply, re.DOTALL)
    if fenced and not part.lstrip().startswith(("```", "~~~")):
        reply = fenced[2]
    return reply if reply[:1].isspace() else part[: len(part) - len(part.lstrip())] + reply


def is_reply(result: Result) -> bool:
    """Whether the response holds the reply to a prompt."""
    if result.kind is Kind.STEPS and result.members:
        return is_reply(result.last_step)
    return result.kind is Kind.PROMPT or any(map(is_reply, result.members))


def exact_bytes_of(result: Result) -> Iterator[bytes]:
    """The response as a file holds it: for a command, stdout with its final line break."""
    yield from chunks_of(response_of(result) or "")
    while result.kind is Kind.STEPS and result.members and not result.last_attempt:
        result = result.last_step
    if result.last_attempt:
        yield result.last_attempt.process.line_break.encode()


def labelled_responses(result: Result, read: TextReader) -> Iterator[str]:
    """Yields a fan-out's response, one member at a time."""
    gap = ""
    for member in result.members:
        if member.status is not Status.SKIPPED:
            label = member.item.position if member.item else member.step_id
            yield f"{gap}[{label}]:\n{_response_or_error(member, read)}"
            gap = "\n\n"
    if unstarted := result.group.unstarted:
        text = _response_or_error(unstarted.template, read)
        yield gap + "\n\n".join([f"[{position}]:\n{text}" for position in unstarted.positions])


def is_fan_out(result: Result) -> bool:
    """Whether its output has an entry for each member."""
    return result.kind in (*LIST_KINDS, Kind.PARALLEL, Kind.JOIN) and is_merged(result)


def is_merged(result: Result) -> bool:
    """Whether the result's output and response are made from those of its members."""
    started = result.launched_at is not None and result.status is not Status.SKIPPED
    has_members = bool(result.members) or result.kind in LIST_KINDS
    return started and has_members and result.kind is not Kind.PLAN


def _response_or_error(result: Result, read: TextReader) -> str:
    return result.error.message if result.error else read(response_of(result, read) or "")
